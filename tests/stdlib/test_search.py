from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as wp
from treadle.types.scalars import FLOATS, INTEGERS

pytestmark = pytest.mark.usefixtures("any_device")


@wp.kernel
def search(items: wp.array[Any], values: wp.array[Any], ranges: wp.array[wp.vec2i], out: wp.array2d[int]):
    i = wp.tid()
    out[0, i] = wp.lower_bound(items, values[i])
    out[1, i] = wp.lower_bound(items, ranges[i][0], ranges[i][1], values[i])


def run(items, values, ranges, dtype=float):
    out = np.zeros((2, len(values)), np.int32)
    wp.launch(search, len(values), [wp.array(items, dtype), wp.array(values, dtype), wp.array(ranges, wp.vec2i), out])
    return out


def expected(items, value, begin, end):
    return begin + min(np.searchsorted(items[begin:end], value), max(end - begin - 1, 0))


def check(items, dtype):
    items, values = np.sort(np.array(items, int)), np.arange(43)
    ranges = np.sort(np.random.default_rng(len(items)).integers(0, len(items) + 1, (len(values), 2)))
    whole, parts = run(items, values, ranges, dtype)
    assert whole.tolist() == [expected(items, value, 0, len(items)) for value in values]
    assert parts.tolist() == [expected(items, value, *bounds) for value, bounds in zip(values, ranges, strict=True)]


@given(st.lists(st.integers(1, 40), max_size=70))
def test_against_searchsorted(items):
    check(items, float)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_every_scalar_type(dtype):
    check([3, 3, 3, 8, 20, 21, 21, 39], dtype)


def test_one_lane():
    wp.config.simd_width = 1
    check([3, 3, 3, 8, 20, 21, 21, 39], float)


@pytest.mark.parametrize(("begin", "end"), [(-1, 2), (2, 1), (0, 4)])
def test_bad_ranges_raise(begin, end):
    with pytest.raises(IndexError, match=rf"(?s)from {begin} to {end} in an array of size 3.*ranges\[i\]\[0\]"):
        run([1, 2, 3], [2], [(begin, end)])


@pytest.mark.cpu_only
def test_literals_and_keywords_from_plain_python():
    items = wp.array([0.1, 0.1 + 1e-12, 0.3, 0.4], wp.float64)
    assert wp.lower_bound(items, 0.1 + 1e-12) == 1
    assert wp.lower_bound(items, value=0.3) == 2
    assert wp.lower_bound(arr=items, arr_begin=1, arr_end=3, value=7) == 2


def test_mistaken_calls():
    items = wp.array([1, 2, 3], int)
    with pytest.raises(TypeError, match=r"takes \(arr, value\) or"):
        wp.lower_bound(items, 0, 2)
    with pytest.raises(TypeError, match="the value of lower_bound"):
        wp.lower_bound(items, 1.5)
    with pytest.raises(TypeError, match="1-D array of scalars"):
        wp.lower_bound(wp.zeros(3, wp.vec3), 1.0)
