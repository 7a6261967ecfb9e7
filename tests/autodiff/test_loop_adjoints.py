import re

import numpy as np
import pytest
from derivative_checks import Doubles, Table, check_reverse, f64, gradients, uniform

import treadle as wp

pytestmark = pytest.mark.usefixtures("device")

# Around the edges of blocks of checkpoints, and different in neighbouring lanes.
TRIPS = np.array([0, 1, 2, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 449, 513, -3], np.int32)


@wp.kernel
def oscillate(x: Doubles, trips: wp.array[int], y: Doubles):
    i = wp.tid()
    p, v = x[i], f64(0.0)
    for k in range(trips[i]):
        v -= 0.01 * wp.sin(p) * x[(i + k) % x.shape[0]]
        p, v = p + 0.1 * v, v * 0.999
    y[i] = p * v


@pytest.mark.parametrize("width", [None, 1])
def test_carried_state_with_trips_of_each_threads_own(width):
    wp.config.simd_width = width
    check_reverse(oscillate, len(TRIPS), uniform(len(TRIPS)), TRIPS, uniform(len(TRIPS)))


def test_a_million_trips():
    @wp.kernel
    def compound(rate: Doubles, trips: int, y: Doubles):
        total = f64(1.0)
        for _ in range(trips):
            total *= rate[0]
        y[0] = total

    trips, rate = (10**6 if wp.get_device().is_cpu else 5000), 1 + 1e-6
    (found, _) = gradients(compound, 1, [np.array([rate]), trips, np.zeros(1)], [np.zeros(1), np.ones(1)])
    np.testing.assert_allclose(found, trips * rate ** (trips - 1), rtol=1e-9)
    code = wp.dump(compound, adjoint=True)
    assert "heap" not in code
    assert sum(map(int, re.findall(r"local\[(\d+)", code))) < 1024


def test_nested_loops_with_exits():
    @wp.kernel
    def search(x: Table, y: Doubles):
        i = wp.tid()
        a, row = x[i % 5, 0], int(0)
        while row < x.shape[0]:
            b = x[row, 1]
            for column in range(x.shape[1]):
                if x[row, column] > 1.4:
                    continue
                b = wp.tanh(b * x[row, column] + a)
                if x[row, column] < 0.52 + 0.01 * f64(i):
                    break
            else:
                if row > i:
                    y[i] = a * b
                    return
            a = a * b + 0.1
            row += 1
        y[i] = a

    check_reverse(search, 11, uniform(9, 20), uniform(11))


def test_a_sum_needs_no_checkpoints_even_in_a_while_with_branches():
    @wp.kernel
    def gather(x: Doubles, following: wp.array[int], y: Doubles):
        i = wp.tid()
        j, total = i, x[i]
        while j >= 0:
            if x[j] > 0.8:
                for k in range(following.shape[0] - j):
                    total += x[j] * x[k]
            total = wp.where(j % 2 == 0, total - x[i] * x[j], total)
            j = following[j]
        y[i] = total * total

    assert "local" not in wp.dump(gather, adjoint=True)
    check_reverse(gather, 10, uniform(10), np.arange(-3, 7, dtype=np.int32), uniform(10))


def test_partial_sums_that_are_used_are_not_taken_for_a_plain_sum():
    @wp.kernel
    def moments(x: Doubles, y: Doubles):
        first, second, doubled = f64(0.0), f64(0.0), x[0]
        for k in range(x.shape[0]):
            first += x[k]
            second += first
            doubled += doubled
            if k == 2:
                first = x[1]
        y[0] = first + second + doubled

    check_reverse(moments, 1, uniform(6), uniform(1))


def test_a_loop_that_needs_only_its_counter_runs_backwards():
    @wp.kernel
    def smooth(x: Doubles, y: Doubles):
        average, k = f64(0.0), int(0)
        while k < x.shape[0]:
            average = 0.5 * average + x[k] * x[k]
            y[k // 2] = average
            k += 1

    assert "local" not in wp.dump(smooth, adjoint=True)
    check_reverse(smooth, 1, uniform(7), uniform(4))


def test_arrays_that_change_places_in_a_loop():
    @wp.kernel
    def alternate(a: Doubles, b: Doubles, y: Doubles):
        source, other, product = a, b, f64(1.0)
        for k in range(a.shape[0]):
            product *= source[k]
            source, other = other, source
        y[0] = product

    check_reverse(alternate, 1, uniform(5), uniform(5, seed=1), uniform(1))


def test_values_that_are_not_chosen_give_no_nan():
    @wp.kernel
    def guarded(x: Doubles, trips: int, y: Doubles):
        root, logarithm = wp.sqrt(x[0]) * x[1], wp.log(x[0])
        total = wp.where(x[0] > 0.0, root, x[1])
        if x[0] > 0.0:
            total += logarithm * x[1]
        last = root
        for k in range(trips):
            if x[0] > 0.0:
                total += root * x[k]
            last = x[2] * 2.0
        y[0] = total + last

    found, _ = gradients(guarded, 1, [np.array([-1.0, 3.0, 4.0]), 2, np.zeros(1)], [np.zeros(3), np.ones(1)])
    assert found.tolist() == [0, 1, 2]


def test_threads_that_leave_at_different_trips_go_back_in_step():
    @wp.kernel
    def composite(opacity: Doubles, limits: Doubles, y: Doubles):
        i, light = wp.tid(), f64(1.0)
        for k in range(opacity.shape[0]):
            light *= 1.0 - opacity[k]
            if light < limits[i]:
                break
        y[i] = light

    limits = 0.99 ** (TRIPS + 0.5)
    check_reverse(composite, len(TRIPS), np.full(450, 0.01), limits, uniform(len(TRIPS)))
    assert " = least " in wp.dump(composite, adjoint=True)
