"""Each case is a function that Python runs too, on inputs that send neighbouring lanes different ways."""

import numpy as np
import pytest
from language_checks import assert_runs_as_python, output_of, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("every_width", "any_device")

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def elif_chain_with_early_returns(n: int):
    if n < 0:
        return -n
    elif n < 5:
        n += 100
    elif n == 7:
        return 0
    else:
        n *= 2
    return n + 1


@case
def short_circuits_and_chained_comparisons(n: int):
    hits = 0
    if n > 0 and 100 // n > 9:
        hits += 1
    if n <= 0 or 100 // n < 9:
        hits += 10
    if 2 < n <= 8 != n:
        hits += 100
    if n in (1, 4, 9) or (n not in (0, 12) and not n < 11):
        hits += 1000
    return hits if n != 3 else -hits


@case
def break_and_continue_in_nested_loops(n: int):
    total = 0
    for i in range(n):
        if i == 2:
            continue
        for j in range(i, 12):
            if j > i + 3:
                break
            if (i + j) % 3 == 0:
                continue
            total += i * j
        if total > 300:
            break
        total += 1
    return total


@case
def return_from_nested_loops(n: int):
    for i in range(1, 6):
        j = 0
        while j < n:
            if i * j == 12:
                return 100 * i + j
            j += 2
    return -1


@case
def loop_else(n: int):
    result = 0
    for i in range(n):
        if i == 9:
            break
    else:
        result += 1
    k = n
    while k > 0:
        k -= 4
        if k == 1:
            break
    else:
        result += 10
    for item in (3, 5):
        if item == n:
            break
    else:
        result += 100
    return result


@case
def exits_in_the_else_of_an_inner_loop(n: int):
    total = 0
    for i in range(6):
        for j in range(n):
            if j == i + 4:
                break
        else:
            if i == 1:
                continue
            if i == 4:
                break
        total += 1 << i
    return total


@case
def first_assigned_just_before_a_break(n: int):
    k = 0
    while True:
        k += 1
        if k * k > n:
            found = k * 7
            break
    return found


@case
def first_assigned_after_a_continue(n: int):
    for i in range(max(n, 2)):
        if i % 3 != 1:
            continue
        last = i * 10
    return last


@case
def first_assigned_in_an_earlier_trip(n: int):
    total = 0
    for i in range(n):
        if i % 4 == 0:
            kept = i + 1
        total += kept
    return total


@case
def first_assigned_in_an_inner_loop_that_later_has_no_trip(n: int):
    total = 0
    for i in range(max(n, 1)):
        for j in range(3 - i):
            seen = 10 * i + j
        total += seen
    return total


@case
def first_assigned_after_a_break_that_a_later_trip_takes(n: int):
    for i in range(30):
        if i > max(n, 0):
            break
        square = i * i
    return square


@case
def first_assigned_in_one_of_two_inner_loops(n: int):
    for i in range(3):
        if n % 2 == 0:
            for j in range(abs(n) + 2):
                if j == 1 and i == 0:
                    found = n + 50
        else:
            j = 0
            while j < 4:
                j += 1
                if j + i == 2:
                    found = n + j
    return found


@case
def swaps_and_rotations(n: int):
    a, b, c = 0, 1, 2
    for _ in range(n):
        a, b = b, a + b
        a, b, c = c, a, b
    return a + 3 * b + 5 * c


@case
def tuples_carried_by_a_loop(n: int):
    state = (0, (1, 2))
    for i in range(n):
        state = (state[1][0], (state[1][1], state[0] + i))
    first, (second, third) = state
    return first + 10 * second + 100 * third


@case
def ranges_with_steps(n: int):
    code = 0
    for i in range(n, -4, -3):
        code = code * 3 + i
    for i in range(-2, 9, n * n + 1):
        code += i
    for i in reversed(range(1, n, 4)):
        code = code * 2 + i
    for i in reversed(range(3)):
        code = code * 2 + i
    return code


@case
def bounds_are_read_once(n: int):
    trips = 0
    for i in range(n):
        n -= 1
        i += 5
        trips += i
    return trips * 100 + n


@case
def range_kept_in_a_variable(n: int):
    steps = range(n)
    total = 0
    for i in steps:
        for j in steps:
            total += i ^ j
    return total


@case
def ranges_at_the_ends_of_int32(n: int):
    trips = 0
    for _ in range(2147483640, 2147483647, max(n, 1)):
        trips += 1
    for _ in range(-2147483648, 2147483647, 1 << 29):
        trips += 100
    return trips


@case
def flags_that_start_as_literals(n: int):
    done, count = False, 0
    while not done:
        count += 1
        done = count >= n
    return count


@case
def collatz(n: int):
    n, steps = abs(n) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@case
def unrolled_loop_with_exits(n: int):
    total = 0
    for weight in (1, 10, 100, 1000):
        if n == weight:
            return -weight
        if n + 1 == weight:
            continue
        if n * 10 < weight:
            break
        total += weight
    return total


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_control_flow_means_what_it_does_in_python(function):
    assert_runs_as_python(function)


def test_a_variable_is_zero_on_paths_that_do_not_assign_it():
    @wp.kernel
    def partial(out: wp.array[wp.vec2]):
        i = wp.tid()
        if i % 2 == 1:
            v = wp.vec2(float(i), 1.0)
        for k in range(i - 1):
            extra = wp.vec2(0.0, float(k + 1))
        out[i] = v + extra

    assert output_of(partial, 4, dim=4) == [[0, 0], [1, 1], [0, 1], [3, 3]]


def test_a_kernel_can_return_early():
    @wp.kernel
    def odd_only(out: wp.array[int]):
        i = wp.tid()
        if i % 2 == 0:
            return
        out[i] = i

    assert output_of(odd_only, 19, dim=19) == [i % 2 * i for i in range(19)]


def test_a_guard_keeps_an_index_from_faulting():
    @wp.kernel
    def guarded(x: wp.array[int], out: wp.array[int]):
        i = wp.tid()
        out[i] = x[i] if i < len(x) and x[i] > 1 else -1

    assert output_of(guarded, 11, np.arange(4, dtype=np.int32), dim=11) == [-1, -1, 2, 3] + [-1] * 7


def test_thread_indices_in_four_dimensions():
    @wp.kernel
    def number(out: wp.array4d[int]):
        i, j, k, m = wp.tid()
        out[i, j, k, m] = ((i * 3 + j) * 2 + k) * 11 + m

    shape = (2, 3, 2, 11)
    assert output_of(number, shape, dim=shape) == np.arange(132).reshape(shape).tolist()


def test_a_zero_step_raises():
    with pytest.raises(ValueError, match="step of a range cannot be zero"):
        run_body("for i in range(0, 3, n[0]):\n    out[0] = 1.0")


def test_a_function_that_ends_without_its_result_raises():
    before = "@wp.func\ndef positive(v: float):\n    if v > 0.0:\n        return v"
    assert run_body("out[0] = positive(x[0])", before)[0] == 1.5
    with pytest.raises(RuntimeError, match="`positive` reached its end without returning"):
        run_body("out[0] = positive(x[1])", before)
