import math
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import treadle as tr

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("any_device")]


def triples(dtype):
    """Three rows: every combination of awkward values, and then random bits."""
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 0.5, 0.5 - float(info.eps) / 4, 1, 2.5, 3.5, 2**info.nmant + 1, float(info.max), np.inf]
        awkward = np.array([*sizes, *(-float(size) for size in sizes), float(info.smallest_subnormal), np.nan])
    else:
        info = np.iinfo(dtype)
        awkward = np.array([info.min, info.min + 1, max(info.min, -1), 0, 1, 2, info.max], dtype)
    noise = np.frombuffer(np.random.default_rng(0).bytes(3 * 501 * np.dtype(dtype).itemsize), dtype).reshape(3, -1)
    noise = np.where(noise != noise, dtype(0), noise)
    return np.concatenate([np.reshape(np.meshgrid(*[awkward.astype(dtype)] * 3), (3, -1)), noise], axis=1)


def run(kernel, rows, count, dtype=None):
    """The kernel's `count` rows of results, which must not depend on the SIMD width."""
    results = []
    for width in None, 1:
        tr.config.simd_width = width
        out = tr.zeros((count, rows.shape[1]), dtype=tr.dtype_from_numpy(dtype or rows.dtype))
        tr.launch(kernel, rows.shape[1], [tr.array(rows, dtype=tr.dtype_from_numpy(rows.dtype)), out])
        results.append(out.numpy())
    assert_equal(*results)
    return results[0]


def assert_equal(got, expected, signed_zeros=True):
    for k, (row, wanted) in enumerate(zip(got, expected, strict=True)):
        wanted = np.asarray(wanted).astype(row.dtype)
        if row.dtype in FLOATS:
            row, wanted = row.astype(np.float64), wanted.astype(np.float64)
            assert not signed_zeros or (np.signbit(row) == np.signbit(wanted))[row == 0].all(), f"row {k}"
        np.testing.assert_array_equal(row, wanted, f"row {k}")


@tr.kernel
def order_and_sign(rows: tr.array2d[Any], out: tr.array2d[Any]):
    i = tr.tid()
    a, b, c = rows[0, i], rows[1, i], rows[2, i]
    v, w = tr.vector(a, b, c), tr.vector(c, a, b)
    out[0, i], out[1, i], out[2, i] = tr.min(a, b), tr.max(a, b), tr.clamp(a, b, c)
    out[3, i], out[4, i], out[5, i], out[6, i] = tr.min(v), tr.max(v), tr.min(v, w)[2], tr.max(v, w)[0]
    out[7, i], out[8, i], out[9, i], out[10, i] = tr.abs(a), tr.sign(a), tr.step(a), tr.nonzero(a)
    out[11, i], out[12, i] = tr.abs(v)[1], tr.sign(v)[2]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_order_and_sign(dtype):
    rows = triples(dtype)
    a, b, c = wide = rows.astype(np.float64) if dtype in FLOATS else rows
    got = run(order_and_sign, rows, 13)
    extremes = [np.fmin(a, b), np.fmax(a, b), np.fmin(np.fmax(b, a), c), np.fmin.reduce(wide), np.fmax.reduce(wide)]
    assert_equal(got[:7], [*extremes, np.fmin(c, b), np.fmax(a, c)], signed_zeros=False)
    assert_equal(got[7:], [abs(a), np.where(a < 0, -1, 1), a < 0, a != 0, abs(b), np.where(c < 0, -1, 1)])


def test_a_tie_gives_the_second_argument():
    for function in tr.min, tr.max:
        assert math.copysign(1, function(0.0, -0.0)) == -1
        assert math.copysign(1, function(-0.0, 0.0)) == 1


@tr.kernel
def rounding(rows: tr.array2d[Any], out: tr.array2d[Any]):
    i = tr.tid()
    a, b = rows[0, i], rows[1, i]
    out[0, i], out[1, i], out[2, i], out[3, i] = tr.floor(a), tr.ceil(a), tr.trunc(a), tr.rint(a)
    out[4, i], out[5, i], out[6, i], out[7, i] = tr.round(a), tr.frac(a), tr.copysign(a, b), tr.sqrt(a)
    out[8, i], out[9, i] = tr.div_approx(a, b), tr.div_approx(tr.vector(b, a), b)[1]
    out[10, i] = tr.div_approx(a, tr.quaternion(a, a, b, a))[2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_exact_arithmetic(dtype):
    rows = triples(dtype)
    a, b, _ = rows.astype(np.float64)
    halves_away = np.where(abs(a) % 1 == 0.5, a + np.copysign(0.5, a), np.rint(a))
    expected = [np.floor(a), np.ceil(a), np.trunc(a), np.rint(a), halves_away, a - np.trunc(a), np.copysign(a, b)]
    assert_equal(run(rounding, rows, 11), [*expected, np.sqrt(a), a / b, a / b, a / b])


@tr.kernel
def classify(rows: tr.array2d[Any], out: tr.array2d[bool]):
    i = tr.tid()
    a, b, c = rows[0, i], rows[1, i], rows[2, i]
    v, q, m = tr.vector(a, b, c), tr.quaternion(a, a, b, c), tr.matrix(a, b, b, c, shape=(2, 2))
    out[0, i], out[1, i], out[2, i], out[3, i] = tr.isnan(a), tr.isnan(v), tr.isnan(q), tr.isnan(m)
    out[4, i], out[5, i], out[6, i], out[7, i] = tr.isinf(a), tr.isinf(v), tr.isinf(q), tr.isinf(m)
    out[8, i], out[9, i], out[10, i], out[11, i] = tr.isfinite(a), tr.isfinite(v), tr.isfinite(q), tr.isfinite(m)


@pytest.mark.parametrize("dtype", FLOATS)
def test_classification(dtype):
    rows = triples(dtype)
    nan, inf, finite = np.isnan(rows), np.isinf(rows), np.isfinite(rows)
    expected = [nan[0], *[nan.any(0)] * 3, inf[0], *[inf.any(0)] * 3, finite[0], *[finite.all(0)] * 3]
    assert_equal(run(classify, rows, 12, np.bool_), expected)


@tr.kernel
def formulas(rows: tr.array2d[Any], out: tr.array2d[Any]):
    i = tr.tid()
    a, b, t = rows[0, i], rows[1, i], rows[2, i]
    out[0, i], out[1, i], out[2, i], out[3, i] = tr.degrees(a), tr.radians(a), tr.smoothstep(a, b, t), tr.lerp(a, b, t)
    v, p, q = tr.vector(t, t, a), tr.quaternion(t, t, t, a), tr.quaternion(t, t, t, b)
    out[4, i], out[5, i] = tr.lerp(v, tr.vector(t, t, b), t)[2], tr.lerp(p, q, t)[3]
    out[6, i] = tr.lerp(tr.matrix(a, shape=(2, 3)), tr.matrix(b, shape=(2, 3)), t)[1, 2]
    out[7, i] = tr.lerp(tr.transformation(v, p), tr.transformation(v, q), t)[6]


@pytest.mark.parametrize("dtype", FLOATS)
def test_angles_and_interpolation(dtype):
    rows = np.random.default_rng(0).uniform(-2, 2, (3, 1001)).astype(dtype)
    a, b, t = rows.astype(np.float64)
    ramp = np.clip((t - a) / (b - a), 0, 1)
    expected = [np.degrees(a), np.radians(a), 3 * ramp**2 - 2 * ramp**3, *[a + (b - a) * t] * 5]
    inner_epsilon = np.finfo(np.float64 if dtype is np.float64 else np.float32).eps
    got = run(formulas, rows, 8).astype(np.float64)
    np.testing.assert_allclose(got, expected, rtol=float(ml_dtypes.finfo(dtype).eps), atol=8 * inner_epsilon)


def test_interpolation_reaches_its_ends_exactly():
    assert [tr.lerp(1e8, 0.5, t) for t in (0.0, 1.0)] == [1e8, 0.5]
    assert [tr.smoothstep(1.0, 1.0, x) for x in (0.0, 1.0, 2.0)] == [0, 0, 1]


@tr.kernel
def count_bits(rows: tr.array2d[Any], out: tr.array2d[int]):
    out[0, tr.tid()] = tr.bit_count(rows[0, tr.tid()])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bit_count(dtype):
    rows = triples(dtype)
    expected = [(int(each) % 256**rows.itemsize).bit_count() for each in rows[0]]
    assert_equal(run(count_bits, rows, 1, np.int32), [expected])


def test_plain_python_gives_the_same_results():
    assert (tr.round(2.5), tr.rint(2.5), tr.frac(-7.5), tr.floor(-0.5), tr.ceil(0.5)) == (3, 2, -0.5, -1, 1)
    assert (tr.sign(0), tr.step(-1), tr.step(0), tr.nonzero(-3), tr.clamp(5, 1, 2)) == (1, 1, 0, 1, 2)
    assert (tr.min(tr.nan, 1.0), tr.max(1.0, tr.nan), tr.min(tr.vec3(3, tr.nan, 2))) == (1, 1, 2)
    assert tr.abs(tr.vec2i(-1, 2)) == tr.vec2i(1, 2)
    assert tr.bit_count(tr.int8(-1)) == 8
    assert tr.isinf(tr.mat22(1, 2, 3, tr.inf))


def test_constants_keep_their_digits_in_float64():
    expected = {
        "e": math.e, "pi": math.pi, "half_pi": math.pi / 2, "tau": math.tau, "phi": 2 * math.cos(math.pi / 5),
        "ln2": math.log(2), "ln10": math.log(10), "log2e": math.log2(math.e), "log10e": math.log10(math.e),
        "inf": math.inf, "nan": math.nan,
    }  # fmt: skip
    for name, value in expected.items():
        assert getattr(tr, name) is getattr(tr, name.upper())
        assert getattr(tr, name) == pytest.approx(value, rel=2e-16, abs=0, nan_ok=True)

    @tr.kernel
    def scale(x: tr.array[tr.float64]):
        x[0] = min(abs(x[0]), 1.0) * tr.pi

    x = np.array([-2.0])
    tr.launch(scale, 1, [x])
    assert x[0] == math.pi


FLOAT_ONLY = {
    "floor": 1, "ceil": 1, "trunc": 1, "rint": 1, "round": 1, "frac": 1, "sqrt": 1, "degrees": 1, "radians": 1,
    "isnan": 1, "isinf": 1, "isfinite": 1, "copysign": 2, "div_approx": 2, "lerp": 3, "smoothstep": 3,
}  # fmt: skip
NUMERIC = {"abs": 1, "sign": 1, "step": 1, "nonzero": 1, "min": 2, "max": 2, "clamp": 3}


@pytest.mark.parametrize(("name", "arity"), (FLOAT_ONLY | NUMERIC).items())
@pytest.mark.cpu_only
def test_other_types_are_refused(name, arity):
    value = tr.int16(1) if name in FLOAT_ONLY else tr.bool(True)
    with pytest.raises(TypeError, match=rf"{name}\(\): `\w` must be (Float|Scalar).*, not .*{type(value).__name__}"):
        getattr(tr, name)(*[value] * arity)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (tr.bit_count, (tr.float32(1),), "must be Int, not float32"),
        (tr.min, (1.0,), "needs two values, or one vector"),
        (tr.max, (tr.vec2(), tr.vec3()), "two values of one type, not vec2f and vec3f"),
        (tr.max, (tr.vec2(), 1.0), "two values of one type, not vec2f and float32"),
        (tr.min, (tr.float32(1), tr.float64(1)), "needs one scalar type"),
        (tr.lerp, (tr.vec4(), tr.quat(), 0.5), "two values of one type, not vec4f and quatf"),
        (tr.div_approx, (tr.vec2(), tr.vec2()), "needs a scalar on one side"),
    ],
)
@pytest.mark.cpu_only
def test_mismatched_arguments_are_refused(function, arguments, message):
    with pytest.raises(TypeError, match=message):
        function(*arguments)
