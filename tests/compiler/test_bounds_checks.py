"""A check that is made once for a launch must give the verdict that checking each access would."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")

small = st.integers(-4, 6)
extreme = st.sampled_from([2**31 - 1, -(2**31), 2**30, 65536, -65536])


@wp.kernel
def affine(a: int, b: int, c: int, trips: int, x: wp.array(dtype=int), out: wp.array2d(dtype=int)):
    i, j = wp.tid()
    for k in range(trips):
        out[i, j] += x[a * i + b * j - k + c]


@settings(max_examples=400)
@given(
    small | extreme,
    small | extreme,
    st.integers(-9, 60) | extreme,
    st.integers(-1, 3),
    st.integers(0, 150),
    st.integers(1, 4),
    st.integers(1, 20),
)
def test_affine_indices_match_brute_force(a, b, c, trips, size, rows, columns):
    padded = np.full(size + 64, 10**6, np.int32)
    x = padded[32 : 32 + size]
    x[:] = np.arange(size)
    i, j, k = np.indices((rows, columns, max(trips, 0)))
    index = (a * i + b * j - k + c).astype(np.int32)
    out = np.zeros((rows, columns), np.int32)
    if ((index >= -size) & (index < size)).all():
        wp.launch(affine, (rows, columns), [a, b, c, trips, x, out])
        np.testing.assert_array_equal(out, x[index].sum(axis=2))
    else:
        with pytest.raises(IndexError, match=f"axis 0 of `x`, which has size {size}"):
            wp.launch(affine, (rows, columns), [a, b, c, trips, x, out])


@pytest.mark.parametrize("dtype", [wp.int8, wp.uint8, wp.int16, wp.uint32, wp.int64, wp.uint64])
@pytest.mark.parametrize("width", [1, 8])
def test_indices_of_every_integer_type(dtype, width):
    @wp.kernel
    def gather(index: wp.array(dtype=dtype), x: wp.array(dtype=int), out: wp.array(dtype=int)):
        i = wp.tid()
        out[i] = x[index[i]]

    wp.config.simd_width = width
    limits = np.iinfo(wp.dtype_to_numpy(dtype))
    x, out = np.arange(100, dtype=np.int32), np.zeros(21, np.int32)
    index = np.linspace(max(limits.min, -100), 99, 21).astype(limits.dtype)
    wp.launch(gather, 21, [index, x, out])
    np.testing.assert_array_equal(out, x[index])
    for bad in {100, limits.max, *([-101, limits.min] if limits.min else [])}:
        index[13] = bad
        with pytest.raises(IndexError, match=rf"index {bad} is out of bounds[^\n]*\n  in kernel `gather`, thread 13"):
            wp.launch(gather, 21, [index, x, out])


def test_an_index_that_wraps_in_a_narrow_type_is_not_taken_as_affine():
    @wp.kernel
    def cycle(x: wp.array(dtype=int), out: wp.array(dtype=int)):
        i = wp.tid()
        out[i] = x[wp.uint8(i) + wp.uint8(3)]

    x, out = np.arange(1000, dtype=np.int32), np.zeros(600, np.int32)
    wp.launch(cycle, 600, [x, out])
    np.testing.assert_array_equal(out, (np.arange(600) + 3) % 256)


def test_a_guarded_access_is_not_a_fault():
    @wp.kernel
    def difference(x: wp.array(dtype=float), out: wp.array(dtype=float)):
        i = wp.tid()
        if i + 1 < x.shape[0]:
            out[i] = x[i + 1] - x[i]

    x, out = np.arange(37, dtype=np.float32) ** 2, np.zeros(36, np.float32)
    wp.launch(difference, 1000, [x, out])
    np.testing.assert_array_equal(out, np.diff(x))


@pytest.mark.cpu_only
def test_nothing_past_an_array_is_written():
    @wp.kernel
    def fill(out: wp.array(dtype=wp.vec3)):
        out[wp.tid()] = wp.vec3(1.0)

    padded = np.zeros((64, 3), np.float32)
    with pytest.raises(IndexError, match="index 19 "):
        wp.launch(fill, 64, [padded[:19]])
    assert not padded[19:].any()


def test_the_message_shows_kernel_thread_and_line():
    @wp.func(inline=False)
    def following(positions: wp.array(dtype=float), i: int):
        return positions[i + 1]

    @wp.kernel
    def integrate(x: wp.array(dtype=float)):
        i, j = wp.tid()
        following(x, 10 * i + j)

    with pytest.raises(IndexError) as caught:
        wp.launch(integrate, (5, 10), [wp.zeros(40)])
    assert str(caught.value).splitlines() == [
        "index 40 is out of bounds for axis 0 of `positions`, which has size 40",
        "  in kernel `integrate`, thread (3, 9), in function `following`, "
        f"at test_bounds_checks.py:{following.func.__code__.co_firstlineno + 2}",
        "      return positions[i + 1]",
    ]


@pytest.mark.cpu_only
def test_affine_checks_leave_the_code():
    @wp.kernel
    def stencil(u: wp.array2d(dtype=float), order: wp.array(dtype=int), out: wp.array2d(dtype=float)):
        i, j = wp.tid()
        out[i + 1, j + 1] = u[i, 2 * j] + u[i + 2, j + 1] + u[order[i], j]

    assert wp.dump(stencil, "ir").count(" = index[") == 1


def test_a_walk_that_is_checked_once_still_wraps_and_faults_at_its_own_trip():
    @wp.kernel
    def walk(ends: wp.array(dtype=int), x: wp.array(dtype=int), out: wp.array(dtype=int)):
        for k in range(ends[0], ends[1]):
            out[k] = x[k + 1]

    wp.config.simd_width = None
    x = np.arange(1000, dtype=np.int32)
    for first, end in (0, 0), (7, 3), (3, 9), (-4, 5), (990, 999), (0, 999), (990, 1000), (2**31 - 3, 2**31 - 1):
        out, expected = np.zeros((2, 1000), np.int32)
        for k in range(first, min(end, 999)):
            expected[k] = x[k + 1]
        if end <= 999:
            wp.launch(walk, 1, [np.int32([first, end]), x, out])
        else:
            with pytest.raises(IndexError, match=f"index {max(first + 1, 1000)} is out of bounds for axis 0 of `x`"):
                wp.launch(walk, 1, [np.int32([first, end]), x, out])
        np.testing.assert_array_equal(out, expected)
