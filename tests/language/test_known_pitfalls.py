"""Small programs that compilers of this kind have got wrong."""

import itertools

import numpy as np
import pytest
from language_checks import output_of

import treadle as wp

pytestmark = pytest.mark.usefixtures("every_width", "any_device")


def test_floor_division_rounds_down_for_every_sign():
    @wp.kernel
    def divide(pairs: wp.array[wp.vec2i], out: wp.array[int]):
        i = wp.tid()
        out[i] = pairs[i].x // pairs[i].y

    pairs = list(itertools.product([-(2**31), -13, -12, -1, 0, 12, 13], [-4, 3, 5]))
    assert output_of(divide, len(pairs), np.int32(pairs), dim=len(pairs)) == [a // b for a, b in pairs]


def test_constants_inside_float64_keep_double_precision():
    tenth = wp.constant(0.1)

    @wp.kernel
    def constants(out: wp.array[wp.float64]):
        out[0], out[1] = wp.float64(0.7), wp.float64(tenth)
        out[2], out[3] = wp.float64(1.0 / 3.0), wp.float64(2.0 + 1.0e-10)

    assert output_of(constants, 4) == [0.7, 0.1, 1.0 / 3.0, 2.0 + 1.0e-10]


def test_the_variable_of_an_unrolled_loop_can_drive_a_later_loop():
    @wp.kernel
    def digits(out: wp.array[int]):
        code = int(0)
        for k in range(1, 4):
            code = code * 10 + k
        k = int(9)
        while k > 4:
            code = code * 10 + k
            k -= 2
        out[0], out[1] = code, k

    assert output_of(digits, 2) == [123975, 3]


def test_a_value_that_was_read_is_not_changed_by_a_later_write():
    @wp.kernel
    def swap(a: wp.array2d[int]):
        i = wp.tid()
        first = a[i, 0]
        a[i, 0] = a[i, 1]
        a[i, 1] = first

    a = np.arange(22, dtype=np.int32).reshape(11, 2)
    wp.launch(swap, 11, [a])
    assert a.tolist() == [[k + 1, k] for k in range(0, 22, 2)]


def test_the_index_of_an_augmented_assignment_is_computed_once():
    @wp.kernel
    def append(cursor: wp.array[int], out: wp.array[int]):
        out[wp.atomic_add(cursor, 0, 1)] += 1

    assert output_of(append, 12, wp.zeros(1, dtype=int), dim=11) == [1] * 11 + [0]
