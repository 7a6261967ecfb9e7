import itertools
import operator

import numpy as np
import pytest
from language_checks import FLOATS, INTEGERS, NUMBERS, name_of, numpy_type, output_of, refusal, run_body
from numpy.testing import assert_array_equal

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


def all_pairs(values, dtype):
    a, b = zip(*itertools.product(values, values), strict=True)
    return np.array(a, numpy_type(dtype)), np.array(b, numpy_type(dtype))


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integer_operators_wrap_python_integers(dtype, every_width):
    @wp.kernel
    def apply(xs: wp.array[dtype], ys: wp.array[dtype], out: wp.array2d[dtype]):
        i = wp.tid()
        a, b, row = xs[i], ys[i], out[i]
        row[0], row[1], row[2], row[3], row[4] = a + b, a - b, a * b, -a, ~a
        row[5], row[6], row[7], row[8], row[9] = a & b, a | b, a ^ b, a << (b & 7), a >> (b & 7)
        row[10] = dtype(int(a < b) + 2 * int(a <= b) + 4 * int(a == b) + 8 * int(a != b) + 16 * int(a > b))
        if b != 0:
            row[11], row[12], row[13] = a / b, a // b, a % b

    info = np.iinfo(numpy_type(dtype))
    values = [n for n in (info.min, info.min + 1, -7, -2, -1, 0, 2, 7, info.max - 1, info.max) if n >= info.min]
    xs, ys = all_pairs(values, dtype)

    def expected(a, b):
        order = (a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != b) + 16 * (a > b)
        exact = [a + b, a - b, a * b, -a, ~a, a & b, a | b, a ^ b, a << (b & 7), a >> (b & 7), order]
        exact += [truncated(a, b), a // b, a - truncated(a, b) * b] if b else [0, 0, 0]
        return [(n - info.min) % 2**info.bits + info.min for n in exact]

    assert output_of(apply, (len(xs), 14), xs, ys, dim=len(xs)) == list(map(expected, xs.tolist(), ys.tolist()))


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_float_operators_match_numpy(dtype, every_width):
    @wp.kernel
    def apply(xs: wp.array[dtype], ys: wp.array[dtype], out: wp.array2d[dtype]):
        i = wp.tid()
        a, b = xs[i], ys[i]
        out[0, i], out[1, i], out[2, i], out[3, i] = a + b, a - b, a * b, a / b
        out[4, i], out[5, i], out[6, i] = a // b, a % b, -a
        out[7, i], out[8, i], out[9, i], out[10, i] = dtype(a < b), dtype(a >= b), dtype(a != b), dtype(not a)

    a, b = all_pairs([-np.inf, -7.5, -0.1, 0.0, 1e-5, 2.0, 300.0, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = [a + b, a - b, a * b, a / b, np.floor(a / b), np.fmod(a, b), -a, a < b, a >= b, a != b, a == 0]
    got = output_of(apply, (11, len(a)), wp.array(a, dtype=dtype), wp.array(b, dtype=dtype), dim=len(a))
    assert_array_equal(got, [row.astype(float) for row in expected])


@pytest.mark.parametrize("source", NUMBERS, ids=name_of)
def test_conversions_between_all_scalar_types(source):
    targets = (*NUMBERS, wp.bool)

    @wp.kernel
    def convert(x: wp.array[source], out: wp.array2d[wp.float64]):
        i = wp.tid()
        for k in range(wp.static(len(targets))):
            out[k, i] = wp.float64(wp.static(targets[k])(x[i]))

    x = np.array([0, 0.75, 1, 100.5, 127] if source in FLOATS else [0, 1, -1, -100, 257, 30001]).astype(
        numpy_type(source)
    )
    with np.errstate(over="ignore"):
        expected = [x.astype(numpy_type(target)).astype(float).tolist() for target in targets]
    assert output_of(convert, (len(targets), len(x)), wp.array(x, dtype=source), dim=len(x)) == expected


def test_a_float_saturates_a_wide_integer_and_then_wraps(every_width):
    @wp.kernel
    def convert(x: wp.array[float], out: wp.array[wp.vec3l]):
        i = wp.tid()
        out[i] = wp.vec3l(wp.int64(int(x[i])), wp.int64(wp.uint8(x[i])), wp.int64(wp.uint32(x[i])))

    x = np.array([-1.9, 300.0, 1e20, -np.inf, np.nan], np.float32)
    expected = [[-1, 255, 2**32 - 1], [300, 44, 300], [2**31 - 1, 255, 2**32 - 1], [-(2**31), 0, 2**31], [0, 0, 0]]
    assert output_of(convert, 5, x, dim=5) == expected


@pytest.mark.parametrize(
    ("source", "target"),
    [(wp.float32, wp.uint32), (wp.int64, wp.float64), (wp.float16, wp.int16), (wp.uint16, wp.bfloat16)],
    ids=name_of,
)
def test_cast_keeps_the_bits(source, target, every_width):
    @wp.kernel
    def reinterpret(x: wp.array[source], out: wp.array[target]):
        out[wp.tid()] = wp.cast(x[wp.tid()], target)

    x = np.array([1, 3, 1000, 16000]).astype(numpy_type(source))
    assert output_of(reinterpret, 4, x, dim=4) == x.view(numpy_type(target)).tolist()


def test_where_picks_values_of_any_type(every_width):
    @wp.struct
    class Pair:
        count: wp.uint8
        v: wp.vec2

    @wp.kernel
    def pick(a: wp.array[float], b: wp.array[float], absent: wp.array[float], out: wp.array[wp.vec4]):
        i = wp.tid()
        pair = wp.where(i % 2, Pair(1, wp.vec2(2.0)), Pair(3, wp.vec2(4.0)))
        out[i] = wp.vec4(float(pair.count), pair.v.y, wp.where(i < 2, a, b)[0], wp.where(absent, 1.0, 2.0))

    got = output_of(pick, 3, wp.full(1, 5.0), wp.full(1, 6.0), None, dim=3)
    assert got == [[3, 4, 5, 2], [1, 2, 5, 2], [3, 4, 6, 2]]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"]
)  # fmt: skip
def test_augmented_assignment_to_every_kind_of_place(name):
    symbol = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and_": "&", "or_": "|", "xor": "^"}
    symbol = (symbol | {"lshift": "<<", "rshift": ">>"})[name]
    body = f"""
        a, v, s = n[7] * 3, wp.vec2i(21), Box(21)
        n[0] = 21
        a {symbol}= n[3]
        v[n[1]] {symbol}= n[3]
        s.k {symbol}= n[3]
        n[0] {symbol}= n[3]
        out[0], out[1], out[2], out[3] = float(a), float(v.y), float(s.k), float(n[0])
    """
    assert run_body(body, "@wp.struct\nclass Box:\n    k: int") == [getattr(operator, name)(21, 3)] * 4


def test_operators_on_composites_are_by_component():
    @wp.kernel
    def apply(a: wp.vec3i, b: wp.vec3i, out: wp.array[wp.vec3i]):
        out[0], out[1], out[2], out[3], out[4], out[5] = a + b, a - b, -a, 2 * a, a / 2, a % b
        out[6], out[7], out[8], out[9], out[10], out[11] = a & b, a | b, a ^ b, ~a, a << b, 60 / b

    a, b = np.array([9, -7, 4]), np.array([2, 3, 5])
    expected = [a + b, a - b, -a, 2 * a, np.fix(a / 2), np.fmod(a, b), a & b, a | b, a ^ b, ~a, a << b, 60 // b]
    assert_array_equal(output_of(apply, 12, a, b), expected)


def test_operators_have_names():
    body = """
        out[0] = wp.add(x[0], wp.mul(wp.neg(x[1]), wp.div(x[2], wp.pos(2.0))))
        out[1] = float(wp.sub(wp.floordiv(-n[7], 2), wp.mod(n[7], 4)))
        out[2] = float(wp.bit_xor(wp.bit_or(wp.lshift(n[1], 4), wp.rshift(n[6], 1)), wp.bit_and(wp.invert(n[1]), 7)))
        out[3] = float(wp.unot(n[0]))
    """
    assert run_body(body) == [6.5, -7, (16 | 3) ^ 6, 1]


def test_powers():
    assert run_body("out[0] = x[2] ** 0.5\nout[1] = x[1] ** 2\nout[2] = float(2**10)") == [2, 6.25, 1024, 0]


COMPLEX = """
    @wp.struct
    class Complex:
        re: float
        im: float

    @wp.func
    def add(a: Complex, b: Complex):
        return Complex(a.re + b.re, a.im + b.im)

    @wp.func
    def neg(a: Complex):
        return Complex(-a.re, -a.im)

    @wp.func
    def mul(a: Complex, b: float):
        return Complex(a.re * b, a.im * b)

    @wp.func
    def mul(a: wp.vec2, b: wp.vec2):
        return wp.cw_mul(a, b)

    @wp.func
    def mul(a: int, b: float):
        return float(a) * b
"""


def test_users_give_operators_a_meaning_for_other_operands():
    body = """
        z = -(Complex(1.0, 2.0) + Complex(3.0, 4.0)) * 2.0
        z += Complex(0.0, 0.5)
        out[0] = z.im
        out[1] = (wp.vec2(2.0, 3.0) * wp.vec2(4.0, 5.0))[1]
        out[2] = n[3] * x[0]
        out[3] = x[0] * x[2]
    """
    assert run_body(body, COMPLEX) == [-11.5, 15, 4.5, 6]
    assert "`*` cannot combine float32 and int32; typed values are never" in refusal("y = x[0] * n[0]", COMPLEX)
