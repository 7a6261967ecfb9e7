"""A literal takes the type of what it meets, even where that is only known further down."""

import numpy as np
import pytest
from language_checks import FLOATS, INTEGERS, name_of, numpy_type, output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_float_literals_are_rounded_once_to_the_type_they_meet(dtype):
    @wp.kernel
    def scale(x: wp.array[dtype], out: wp.array[dtype]):
        out[0] = x[0] * 0.1
        out[1] = 1 - x[0]
        out[2] = 1.0 / 3.0
        out[3] = wp.max(x[0], 3.3)
        out[4] = wp.where(x[0] > 2, 0.7, 0.2)

    real = numpy_type(dtype).type
    expected = [real(3) * real(0.1), -2, real(1 / 3), real(3.3), real(0.7)]
    assert output_of(scale, 5, wp.full(1, 3.0, dtype=dtype)) == [float(each) for each in expected]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_integer_literals_reach_the_ends_of_each_type(dtype):
    lowest, highest = np.iinfo(numpy_type(dtype)).min, np.iinfo(numpy_type(dtype)).max

    @wp.kernel
    def ends(out: wp.array[dtype]):
        out[0] = out[2] + highest
        out[1] = out[0] + 1

    assert output_of(ends, 3) == [highest, lowest, 0]


def test_a_variable_that_starts_as_a_literal_takes_the_type_that_it_meets_later(every_width):
    @wp.kernel
    def late(x: wp.array[wp.float64], n: int, out: wp.array2d[wp.float64]):
        i = wp.tid()
        total, decay = 0.1, 1.0
        for k in range(n):
            decay *= 0.9
            total += x[k]
        step = 0.3 if i == 0 else 0.7
        if i == 0:
            bias = 0.1
        else:
            bias = 0.2
        chained = decay
        for _ in range(n):
            chained = chained * 0.3 + step
        out[i, 0] = total
        out[i, 1] = decay
        out[i, 2] = bias * x[0]
        out[i, 3] = chained

    def expected(step, bias):
        return [0.1 + 1.0 + 1e-12, 0.9 * 0.9, bias, (0.9 * 0.9 * 0.3 + step) * 0.3 + step]

    assert output_of(late, (2, 4), np.array([1.0, 1e-12]), 2, dim=2) == [expected(0.3, 0.1), expected(0.7, 0.2)]


def test_a_counter_that_starts_as_a_literal_can_be_64_bits():
    @wp.kernel
    def count(x: wp.array[wp.int64], out: wp.array[wp.int64]):
        total = 0
        for k in range(len(x)):
            total += x[k]
        out[0] = total

    assert output_of(count, 1, np.array([2**40, 2**41])) == [3 * 2**40]


def test_a_built_in_of_literals_takes_the_type_that_it_meets():
    @wp.kernel
    def root(out: wp.array[wp.float64]):
        out[0] = wp.sqrt(2.0)

    assert output_of(root, 1) == [2**0.5]


def test_a_literal_that_is_first_assigned_in_a_loop_is_retyped_too():
    @wp.kernel
    def inside(n: int, out: wp.array[wp.float64]):
        for k in range(n):
            if k == 0:
                kept = 0.1
            out[k] = kept

    assert output_of(inside, 2, 2) == [0.1, 0.1]


def test_one_variable_cannot_meet_two_types():
    message = refusal("""
        s = 0.0
        for k in range(n[2]):
            s += 1.0
        a = s * x[0]
        b = s * wp.float64(x[0])
    """)
    assert "float32" in message
    assert "float64" in message


def test_a_variable_that_holds_an_integer_literal_wraps_as_an_int32():
    assert run_body("a = 2147483647\na += 1\nout[0] = float(a)\nb = 65536\nout[1] = float(b * b)")[:2] == [-(2**31), 0]


def test_hash_constants_wrap_with_the_int32_that_they_meet():
    @wp.kernel
    def mix(x: int, out: wp.array[int]):
        out[0] = x * 2654435761
        out[1] = 0xFFFFFFFF & -x
        x ^= 0x80000000
        out[2] = x

    assert output_of(mix, 3, 7) == np.array([7 * 2654435761, -7, 7 + 2**31]).astype(np.int32).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = n[1] / 4000000000", "the constant 4000000000 does not fit in int32"),
        ("y = wp.uint8(n[1]) + 256", "the constant 256 does not fit in uint8"),
        ("y = wp.uint32(n[1]) + -1", "the constant -1 does not fit in uint32"),
        ("y = wp.float16(x[0]) * 1e6", "does not fit in float16"),
        ("y = n[1] * 0.5", "`*` cannot combine int32 and the float 0.5"),
        ("n[0] = 1.0", "`n[0]` must be int32, not the float 1.0"),
        ("y = 0\ny = x[0]", "write 0.0 to make it a float"),
    ],
)
def test_a_literal_never_loses_its_value(body, message):
    assert message in refusal(body)


def test_comparisons_are_by_value_whatever_the_types():
    body = """
        big = wp.uint64(0xFFFFFFFFFFFFFFFF) - wp.uint64(n[0])
        out[0] = float(big > -n[1])
        out[1] = float(wp.uint8(n[3]) < 300 and wp.uint8(n[3]) > -1)
        out[2] = float(n[1] < 1.5 and x[0] > n[1])
        out[3] = float(x[0] < float("inf") and wp.int64(16777217) != x[2] * 4194304.0)
    """
    assert run_body(body) == [1, 1, 1, 1]


@pytest.mark.parametrize("trips", ["10", "n[5] + 5"])
def test_unrolling_does_not_change_a_sum(trips):
    body = f"t = 0.0\nfor i in range({trips}):\n    t += 0.1\nout[0] = t - 1.0"
    assert run_body(body)[0] == np.cumsum(np.full(10, 0.1, np.float32))[-1] - 1


def test_a_truncated_quotient_does_not_become_a_float():
    assert "cannot combine float32 and int32" in refusal("out[0] = x[0] * (1 / 2)")
    assert run_body("out[0] = x[0] * (4 / 2)\nout[1] = float(n[3] * (7 / 2))")[:2] == [3.0, 9.0]


def test_a_sentinel_is_equal_in_either_spelling():
    body = "m = n[0] - 1\nout[0] = float(m == 0xFFFFFFFF)\nout[1] = float(wp.uint32(m) != -1)\n"
    body += "out[2] = float(m < 0xFFFFFFFF)"
    assert run_body(body)[:3] == [1.0, 0.0, 1.0]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("v = wp.vec3()\ny = v.length()", "write length(v)"),
        ("y = wp.vec3().w", "has no attribute `w`"),
        ("y = np.round(x[0])", "use Treadle's `round`"),
        ("y = n[0] ** 2", "floats only"),
        ("y = wp.select(True, 1.0, 2.0)", "use `where(c, if_true, if_false)`"),
    ],
)
def test_habits_from_elsewhere_get_advice(body, advice):
    assert advice in refusal(body, np=np)


def test_a_literal_beyond_int64_is_compared_exactly():
    body = "top = wp.int64(n[0]) + 0x7FFFFFFFFFFFFFFF\nout[0] = float(top < 2**63)\nout[1] = float(2**63 <= top)"
    assert run_body(body)[:2] == [1.0, 0.0]
