import math

import accuracy
import ml_dtypes
import numpy as np
import pytest
from accuracy import BINARY, ORACLES, evaluate

import treadle as tr
from treadle.compiler.program import program_of

pytestmark = pytest.mark.usefixtures("any_device")

each_function = pytest.mark.parametrize("name", ORACLES)
each_precision = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_same_bits(got, expected):
    """NaNs may differ among themselves."""
    assert got.dtype == expected.dtype
    word = f"u{got.itemsize}"
    np.testing.assert_array_equal(*(np.where(each != each, 1, each.view(word)) for each in (got, expected)))
    np.testing.assert_array_equal(got != got, expected != expected)


@tr.func
def remainder(x: tr.Float, y: tr.Float):
    return x % y


@each_function
@each_precision
def test_the_error_is_within_4_ulps(name, dtype):
    arguments = accuracy.samples(name, dtype, 250)
    errors = accuracy.errors_against_mpmath(name, *arguments)
    assert errors.max() <= 4, [each[errors.argmax()] for each in arguments]


@each_function
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_float_is_rounded_once(name, dtype):
    every = np.arange(2**16).astype(np.uint16).view(dtype)
    arguments = (every, np.random.default_rng(0).permutation(every))[: 1 + (name in BINARY)]
    with np.errstate(invalid="ignore"):  # C treats a signalling NaN differently in pow().
        arguments = [np.where(np.isnan(each), dtype(np.nan), each) for each in arguments]
    got = evaluate(getattr(tr, name), *arguments)
    assert accuracy.ulps(got, accuracy.in_float64(name, *arguments), 0, ml_dtypes.finfo(dtype)).max() < 0.501


@each_function
@each_precision
def test_one_lane_and_plain_python_give_the_same_bits(name, dtype):
    function, scalar = getattr(tr, name), tr.dtype_from_numpy(dtype)
    arguments = accuracy.samples(name, dtype, 2000)
    order = np.random.default_rng(0).permutation(len(arguments[0]))  # so that a gang mixes rare and usual paths
    arguments = [each[order] for each in arguments]
    expected = evaluate(function, *arguments)
    from_python = [float(function(*(scalar(each[k]) for each in arguments))) for k in range(100)]
    assert_same_bits(np.array(from_python, dtype), expected[:100])
    tr.config.simd_width = 1
    assert_same_bits(evaluate(function, *arguments), expected)


@each_function
@pytest.mark.cpu_only
def test_integers_and_vectors_are_refused(name):
    for value, described in (tr.int32(1), "int32"), (tr.uint8(1), "uint8"), (True, "bool"), (tr.vec2(), "vec2f"):
        with pytest.raises(TypeError, match=rf"{name}\(\): `[xy]` must be Float, not .*{described}"):
            getattr(tr, name)(*[value] * (1 + (name in BINARY)))


@each_precision
def test_results_that_a_float_can_hold_are_exact(dtype):
    def check(function, expected, *arguments):
        assert_same_bits(evaluate(function, *(np.array(each, dtype) for each in arguments)), np.array(expected, dtype))

    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check(tr.log2, exponents, np.ldexp(1.0, exponents))
    check(tr.pow, np.ldexp(1.0, exponents), np.full(len(exponents), 2), exponents)
    check(tr.log10, range(11), [10**k for k in range(11)])
    check(tr.cbrt, range(-255, 256), np.arange(-255, 256) ** 3)
    powers = [(x**y, x, y) for x in range(-99, 100) for y in range(53) if abs(x) ** y < 2 ** (info.nmant + 1)]
    check(tr.pow, *zip(*powers, strict=True))
    check(tr.pow, np.arange(100) ** 3, np.arange(100) ** 2, np.full(100, 1.5))
    for function in tr.cos, tr.cosh, tr.exp, tr.erfc:
        check(function, [1], [0])
    least = info.minexp - info.nmant  # The smallest positive float is 2 to this power.
    powers_of_two = np.array([least, least - 0.9, least - 1.1, least - 2.1, 5 * least, -np.inf])
    check(tr.exp, [info.smallest_subnormal] * 2 + [0] * 4, powers_of_two * np.log(2))
    check(tr.sin, [1, -1], [np.pi / 2, -np.pi / 2])
    check(tr.acos, [np.pi, np.pi, np.pi / 2, 0, 0], [-2, -1, 0, 1, 2])
    check(tr.atan2, np.arange(-3, 5) * (np.pi / 4), [-1, -1, -1, 0, 1, 1, 1, 0], [-1, 0, 1, 1, 1, 0, -1, -1])


@each_precision
def test_results_stay_in_their_function_s_range(dtype):
    x = np.concatenate([accuracy.samples("sin", dtype, 20_000)[0], np.linspace(-30, 30, 200_001, dtype=dtype)])
    x = x[np.isfinite(x)]
    for function in tr.sin, tr.cos, tr.tanh, tr.erf:
        assert np.abs(evaluate(function, x)).max() == 1
    assert evaluate(tr.cosh, x).min() == 1


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("width", [None, 1])
def test_the_remainder_is_exact(dtype, width):
    tr.config.simd_width = width
    rng, count = np.random.default_rng(0), 20_000
    with np.errstate(all="ignore"):
        divisors = accuracy.any_floats(rng, dtype, count)
        near_multiples = (np.rint(2.0 ** rng.uniform(0, 60, count)) * divisors.astype(np.float64)).astype(dtype)
        specials = np.meshgrid(*[accuracy.special_values(np.float64 if dtype is np.float64 else np.float32)] * 2)
        x = np.concatenate([accuracy.any_floats(rng, dtype, count), near_multiples, specials[0].ravel().astype(dtype)])
        y = np.concatenate([divisors, divisors, specials[1].ravel().astype(dtype)])
        assert_same_bits(evaluate(remainder, x, y), np.fmod(x.astype(np.float64), y.astype(np.float64)).astype(dtype))


@pytest.mark.parametrize("exponent", [-1.0, 0.5, 1.0, 2.0, 3.0, 4.0])
def test_a_simple_constant_exponent_leaves_plain_arithmetic(exponent):
    @tr.kernel
    def power(x: tr.array[float], out: tr.array2d[float]):
        i = tr.tid()
        for k in range(12):  # enough copies that a large function would not be inlined
            out[k, i] = (x[i] * float(k + 1)) ** exponent

    x = accuracy.samples("cbrt", np.float32, 100)[0]
    out = np.zeros((12, len(x)), np.float32)
    tr.launch(power, len(x), [x, out])
    assert_same_bits(out[0], evaluate(tr.pow, x, np.full_like(x, exponent)))
    assert "call" not in tr.dump(power, "ir")


def test_python_s_own_names_mean_the_built_ins():
    @tr.kernel
    def mixed(x: tr.array[tr.float64]):
        x[0] = math.sin(x[0]) + pow(x[0], 2.5) + math.fmod(x[0], 0.25) + math.atan2(1.0, x[0]) * tr.exp(1.0)

    x = np.array([0.7])
    tr.launch(mixed, 1, [x])
    assert x[0] == pytest.approx(math.sin(0.7) + 0.7**2.5 + 0.7 % 0.25 + math.atan2(1, 0.7) * math.e, rel=1e-15)


def test_verify_fp_ignores_the_infinities_inside_a_built_in():
    @tr.kernel
    def edges(x: tr.array[float]):
        zero = x[0]
        x[1] = tr.tan(zero) + tr.atan2(zero, zero) + tr.cbrt(zero) + tr.pow(zero, zero) + zero**2.0
        x[2] = tr.log(x[2])

    tr.config.verify_fp = True
    x = np.array([0, 0, 1], np.float32)
    tr.launch(edges, 1, [x])
    assert x.tolist() == [0, 1, 0]
    with pytest.raises(FloatingPointError):
        tr.launch(edges, 1, [x])


def test_a_slow_path_does_not_make_a_small_launch_look_long():
    @tr.kernel
    def sine(x: tr.array[float]):
        x[tr.tid()] = tr.sin(x[tr.tid()]) % 0.3

    assert not program_of(sine).specialise((1,), tr.zeros(1, dtype=float).__treadle_descriptor__()).has_loops


@pytest.mark.parametrize("value", [-0.0, 0.3, -2.5, 1e-42, 1e30, math.inf, math.nan])
def test_constant_arguments_give_the_same_bits(value):
    functions = (tr.sin, tr.acos, tr.exp, tr.log, tr.cbrt, tr.erfcinv)

    @tr.kernel
    def folded(out: tr.array[float]):
        for k in range(len(functions)):
            out[k] = tr.static(functions[k])(value)

    out = np.zeros(len(functions), np.float32)
    tr.launch(folded, 1, [out])
    assert_same_bits(out, np.concatenate([evaluate(each, np.array([value], np.float32)) for each in functions]))
