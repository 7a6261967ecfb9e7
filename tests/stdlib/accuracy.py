"""Measures the error of the transcendental built-ins, in units in the last place.

The tests use small samples. `python tests/stdlib/accuracy.py [name ...]` uses large ones, and prints the worst errors.
"""

import functools
import math
import sys
from typing import Any

import mpmath
import numpy as np
import scipy.special

import treadle as tr

mp = mpmath.mp.clone()
mp.prec = 100


def _erfcinv(x):
    if x > 1:
        return -_erfcinv(2 - x)
    if x > 1e-3:
        return mp.erfinv(1 - x)
    y = mp.mpf(float(scipy.special.erfcinv(max(float(x), 1e-320))))
    for _ in range(5):  # Newton's method on the logarithm, which is nearly straight
        tail = mp.erfc(y)
        y += mp.log(tail / x) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y


# For each built-in, an oracle in float64 that knows the special values, and one with digits to spare.
ORACLES = {
    "sin": (np.sin, mp.sin),
    "cos": (np.cos, mp.cos),
    "tan": (np.tan, mp.tan),
    "asin": (lambda x: np.arcsin(np.clip(x, -1, 1)), lambda x: mp.asin(max(-1, min(x, 1)))),
    "acos": (lambda x: np.arccos(np.clip(x, -1, 1)), lambda x: mp.acos(max(-1, min(x, 1)))),
    "atan": (np.arctan, mp.atan),
    "atan2": (np.arctan2, mp.atan2),
    "sinh": (np.sinh, mp.sinh),
    "cosh": (np.cosh, mp.cosh),
    "tanh": (np.tanh, mp.tanh),
    "exp": (np.exp, mp.exp),
    "log": (np.log, mp.log),
    "log2": (np.log2, lambda x: mp.log(x, 2)),
    "log10": (np.log10, mp.log10),
    "pow": (np.power, mp.power),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "erf": (scipy.special.erf, mp.erf),
    "erfc": (scipy.special.erfc, lambda x: mp.erfc(max(-30, min(x, 30)))),
    # SciPy gives the zeros of these two the wrong sign.
    "erfinv": (lambda x: np.copysign(scipy.special.erfinv(x), x), mp.erfinv),
    "erfcinv": (lambda x: np.copysign(scipy.special.erfcinv(x), 1 - x), _erfcinv),
}
BINARY = ("atan2", "pow")


@functools.cache
def _kernel_of(function, arity):
    @tr.kernel
    def apply(arguments: tr.array2d[Any], out: tr.array[Any]):
        i = tr.tid()
        if tr.static(arity == 1):
            out[i] = function(arguments[0, i])
        else:
            out[i] = function(arguments[0, i], arguments[1, i])

    return apply


def evaluate(function, *arguments):
    rows = tr.array(np.stack(arguments), dtype=tr.dtype_from_numpy(arguments[0].dtype))
    out = tr.zeros_like(rows[0])
    tr.launch(_kernel_of(function, len(arguments)), len(out), [rows, out])
    return out.numpy()


def in_float64(name, *arguments):
    with np.errstate(all="ignore"):
        return ORACLES[name][0](*(each.astype(np.float64) for each in arguments))


def ulps(got, high, low, info):
    """The error of `got` against `high + low`. It is infinite where a sign, an infinity or a NaN differs."""
    with np.errstate(all="ignore"):
        exponent = np.where(high == 0, info.minexp, np.frexp(high)[1] - 1).clip(info.minexp)
        got, rounded = got.astype(np.float64), high.astype(got.dtype).astype(np.float64)
        errors = np.abs(np.ldexp((got - high) - low, info.nmant - exponent))
    errors[~np.isfinite(errors) | (np.signbit(got) != np.signbit(high))] = np.inf
    errors[(np.isinf(got) & (got == rounded)) | (np.isnan(got) & np.isnan(high))] = 0
    return errors


def errors_against_mpmath(name, *arguments):
    high = in_float64(name, *arguments)
    low = np.zeros_like(high)
    # mpmath has no signed zeros, and takes long over results that are far out of range.
    ordinary = np.isfinite(high) & ((high != 0) | (name == "erfc"))
    ordinary &= np.all([np.isfinite(each) & (each != 0) for each in arguments], axis=0)
    if name == "erfcinv":  # SciPy halves the argument, so it gives up on the smallest.
        ordinary |= (arguments[0] > 0) & (arguments[0] < 1)
    for k in np.flatnonzero(ordinary):
        exact = ORACLES[name][1](*(mp.mpf(float(each[k])) for each in arguments))
        high[k] = float(exact)
        low[k] = float(exact - high[k])
    return ulps(evaluate(getattr(tr, name), *arguments), high, low, np.finfo(arguments[0].dtype))


def special_values(dtype):
    info = np.finfo(dtype)
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, 1 - info.epsneg, 1 + info.eps, 2 - info.eps]
    sizes = np.array([0, 0.5, 1, 2, 3, 4, 5, 2.5, 2**info.nmant + 1, 2.0 ** (info.nmant + 1), np.inf, *ends], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def any_floats(rng, dtype, count):
    """Every bit pattern but NaN's is equally likely, and so is every binade."""
    values = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(values), dtype(0), values)


@functools.cache
def nearest_to_quarter_turns(dtype):
    """For each binade, a float that is about as near to a multiple of pi/2 as any, from a continued fraction."""
    info, found = np.finfo(dtype), []
    with mp.workprec(info.maxexp + 400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant):
            rest, before, denominator = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
            while (following := int(1 / rest) * denominator + before) < 2 ** (info.nmant + 1):
                rest, before, denominator = mp.frac(1 / rest), denominator, following
            found.append(math.ldexp(denominator, exponent))
    return np.array(found, dtype)


def _single_arguments(name, rng, dtype, count):
    info = np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    nudges = signs * 2.0 ** rng.uniform(-info.nmant - 1, -1, count)
    groups = [
        special_values(dtype),
        any_floats(rng, dtype, count),
        info.smallest_subnormal * 2.0 ** rng.uniform(0, info.nmant + 1, count // 8),
        rng.uniform(-1, 2, count),
        signs * 2.0 ** rng.uniform(-8, 5, count),
        rng.choice([-1, 0.5, 1, 1, 2], count) * (1 + nudges),
    ]
    if name in ("sin", "cos", "tan"):
        multiples = np.rint(2.0 ** rng.uniform(0, info.nmant, count)) * (np.pi / 2)
        groups += [nearest_to_quarter_turns(dtype), multiples, signs * 2.0 ** rng.uniform(0, 60, count)]
    if name in ("exp", "sinh", "cosh", "erfc"):
        ends = np.log(np.array([info.smallest_subnormal, info.smallest_normal, info.max], np.float64))
        powers = np.concatenate(
            [rng.choice(ends, count) + rng.uniform(-1, 1, count), rng.uniform(-1.5, 1.5, count) * ends[2]]
        )
        groups.append(np.sqrt(np.abs(powers)) if name == "erfc" else powers)
    return np.concatenate(groups).astype(dtype)


def samples(name, dtype, count):
    """Seeded arguments: special values, every binade, and the places where `name` is hard to get right."""
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    first = _single_arguments(name, rng, dtype, count)
    if name not in BINARY:
        return (first,)
    with np.errstate(all="ignore"):
        if name == "pow":  # Most results are in range.
            second = rng.uniform(info.minexp - info.nmant - 4, info.maxexp + 4, len(first)) / np.log2(np.abs(first))
            second[::3] *= rng.uniform(1, 4, len(second[::3]))
            second = np.where(first < 0, np.rint(second), second)
            second[::5] = rng.choice([-2, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4, 5], len(second[::5]))
        else:
            second = first * rng.uniform(-3, 3, len(first))
        second[::7] = rng.permutation(first)[::7]
        pairs = np.meshgrid(special_values(dtype), special_values(dtype))
        return tuple(np.append(pair, rest).astype(dtype) for pair, rest in zip(pairs, (first, second), strict=True))


def _worst_in_float32(name):
    """Against float64: every 61st float and all from 1/4 to 4, or 16 million pairs."""
    if name in BINARY:
        batches = [samples(name, np.float32, 4_000_000)]
    else:
        spans = [(start, start + 2**25, 61) for start in range(0, 2**32, 2**25)]
        spans += [(start, start + 2**20, 1) for start in range(125 << 23, 129 << 23, 2**20)]
        batches = ([np.arange(*span).astype(np.uint32).view(np.float32)] for span in spans)
    return max(
        ulps(evaluate(getattr(tr, name), *batch), in_float64(name, *batch), 0, np.finfo(np.float32)).max()
        for batch in batches
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ORACLES:
        double = errors_against_mpmath(name, *samples(name, np.float64, 20_000)).max()
        print(f"{name:8} float32 {_worst_in_float32(name):.2f}  float64 {double:.2f}", flush=True)
