"""The allocator, and strided copy and fill against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle._native import ffi, lib


@pytest.mark.parametrize("size", [0, 1, 63, 4096, 5 << 20])
def test_blocks_are_aligned_zeroed_and_counted(size):
    before = lib.tr_get_memory_usage()
    for _ in range(2):  # the second is likely to get the memory that the first dirtied
        block = lib.tr_allocate(size, True)
        assert block != ffi.NULL
        assert int(ffi.cast("uintptr_t", block)) % 64 == 0
        content = np.frombuffer(ffi.buffer(block, size), np.uint8)
        assert not content.any()
        content[:] = 255
        held = lib.tr_get_memory_usage()
        lib.tr_free(block)
        freed = lib.tr_get_memory_usage()
        assert (held.current_bytes - freed.current_bytes, held.current_blocks - freed.current_blocks) == (size, 1)
        assert freed.peak_bytes >= held.current_bytes
    assert freed.total_blocks == before.total_blocks + 2


@pytest.mark.parametrize("size", [2**62, 2**63, 2**64 - 1])
def test_too_large_a_block_is_null(size):
    before = lib.tr_get_memory_usage().total_blocks
    assert lib.tr_allocate(size, False) == lib.tr_allocate(size, True) == ffi.NULL
    assert lib.tr_get_memory_usage().total_blocks == before
    lib.tr_free(ffi.NULL)


def descriptor(view):
    return ffi.new(
        "tr_array*", {"data": ffi.cast("void*", view.ctypes.data), "shape": view.shape, "strides": view.strides}
    )


def copy(target, source):
    assert lib.tr_copy(descriptor(target), descriptor(source), target.ndim, target.itemsize) == lib.TR_OK


def fill(target, element):
    lib.tr_fill(descriptor(target), target.ndim, ffi.from_buffer(element), target.itemsize)


def random_bytes(count):
    return np.random.default_rng(count).integers(0, 256, count, np.uint8)


@st.composite
def placements(draw, shape, size, steps):
    """The offset and strides of a view whose axes have any order, direction and gaps."""
    offset, span, strides = draw(st.integers(0, 2 * size)), size, [0] * len(shape)
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = span * draw(st.sampled_from(steps))
        reach = strides[axis] * max(shape[axis] - 1, 0)
        offset, span = offset - min(reach, 0), span + abs(reach)
    return {"offset": offset, "strides": strides}


SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5]), max_size=4)
SIZES = st.sampled_from([1, 2, 3, 4, 8, 12, 16, 36])
MEMORY = random_bytes(300_000)


@settings(max_examples=300)
@given(st.data(), SHAPES, SIZES, st.booleans())
def test_copy_matches_numpy(data, shape, size, same_memory):
    to = data.draw(placements(shape, size, [1, 1, -1, 2]))
    of = data.draw(placements(shape, size, [1, 1, -1, 2, 0]))
    actual, expected = MEMORY.copy(), MEMORY.copy()
    source = np.ndarray(shape, f"V{size}", actual if same_memory else MEMORY[::-1].copy(), **of)
    np.ndarray(shape, f"V{size}", expected, **to)[...] = source.copy()
    copy(np.ndarray(shape, f"V{size}", actual, **to), source)
    assert np.array_equal(actual, expected)


@settings(max_examples=150)
@given(st.data(), SHAPES, SIZES)
def test_fill_matches_numpy(data, shape, size):
    to = data.draw(placements(shape, size, [1, 1, -1, 2, 0]))
    element = data.draw(st.binary(min_size=size, max_size=size))
    actual, expected = MEMORY.copy(), MEMORY.copy()
    np.ndarray(shape, f"V{size}", expected, **to)[...] = np.void(element)
    fill(np.ndarray(shape, f"V{size}", actual, **to), element)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("size", [4, 12])
@pytest.mark.parametrize(
    "sides",
    [
        lambda a, b: (a, b),
        lambda a, b: (a, b.T),
        lambda a, b: (a[::2, 1:], b[::-2, :-1]),
        lambda a, b: (a.reshape(-1)[::3], b.reshape(-1)[::-3]),
        lambda a, b: (
            a.reshape(7, 7, 143, 143)[1:, :, 1:, ::2],
            b.reshape(7, 143, 7, 143).swapaxes(1, 2)[1:, :, 1:, ::2],
        ),
        lambda a, b: (a, a.T),
        lambda a, b: (a[1:], a[:-1]),
        lambda a, b: (a[:, :-1], a[:, 1:]),
    ],
)
def test_copies_and_fills_large_enough_for_the_pool(sides, size):
    actual, other = random_bytes(2 * 1001**2 * size).view(f"V{size}").reshape(2, 1001, 1001)
    expected = actual.copy()
    target, source = sides(expected, other)
    target[...] = source.copy()
    copy(*sides(actual, other))
    assert actual.tobytes() == expected.tobytes()

    target[...] = np.void(bytes(range(size)))
    fill(sides(actual, other)[0], bytes(range(size)))
    assert actual.tobytes() == expected.tobytes()


def test_broadcast_target_is_written_once():
    cell = np.zeros(1, np.uint8)
    copy(np.lib.stride_tricks.as_strided(cell, (2**40, 3), (0, 0)), np.broadcast_to(np.uint8([1, 2, 3]), (2**40, 3)))
    assert cell[0] == 3


def test_overlap_without_room_for_a_temporary_is_reported():
    endless = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (2**30, 2**30), (1, 1))
    assert lib.tr_copy(descriptor(endless), descriptor(endless), 2, 1) == lib.TR_OUT_OF_MEMORY
