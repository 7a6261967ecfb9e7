"""Every pair of libraries shares the same bits at the same address, or says why it cannot."""

import gc
import itertools
import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from library_views import (
    has_no_negative_step,
    is_dense_and_aligned,
    jax_values,
    jax_view,
    paddle_values,
    paddle_view,
    torch_values,
    torch_view,
)

import treadle as tr

jax = pytest.importorskip("jax")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [np.dtype(name) for name in ["bool", *INTEGERS, "float16", ml_dtypes.bfloat16, "float32", "float64"]]


class Library(NamedTuple):
    """`view` and `values` go from and to NumPy without Treadle's converters."""

    view: Callable
    values: Callable
    to_treadle: Callable
    from_treadle: Callable
    can_share: Callable = lambda values: True


LIBRARIES = {
    "numpy": Library(np.asarray, np.asarray, tr.from_dlpack, tr.array.numpy),
    "treadle": Library(lambda values: tr.array(values, copy=False), np.asarray, lambda a: a, tr.from_dlpack),
    "torch": Library(torch_view, torch_values, tr.from_torch, tr.to_torch, has_no_negative_step),
    "paddle": Library(paddle_view, paddle_values, tr.from_paddle, tr.to_paddle, has_no_negative_step),
    "jax": Library(jax_view, jax_values, tr.from_jax, tr.to_jax, lambda v: not v.size or is_dense_and_aligned(v)),
}


@st.composite
def layouts(draw, source):
    """A dtype, and a shape, strides and offset in elements that `source` can hold."""
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 4, 5, 0]), max_size=4))
    steps = (
        [1]
        if source == "jax" or draw(st.booleans())
        else [1, 2, 0]
        if source in ("torch", "paddle")
        else [1, 2, 0, -1, -3]
    )
    strides, span, offset = [0] * len(shape), 1, 0
    for axis in draw(st.permutations(range(len(shape)))):
        step = draw(st.sampled_from(steps))
        strides[axis] = step * span
        offset += -strides[axis] * max(shape[axis] - 1, 0) if step < 0 else 0
        span *= max(abs(step) * shape[axis], 1)
    skipped = draw(st.sampled_from([0, 64] if source == "jax" else [0, 64, 1, 3]))
    return draw(st.sampled_from(DTYPES)), shape, strides, offset + skipped, span + skipped


def make_values(dtype, shape, strides, offset, length):
    """Random bits in that layout, counted from a 64-byte boundary, and the owner of the memory."""
    size = dtype.itemsize
    owner = np.random.default_rng(length).integers(0, 2 if dtype == np.bool_ else 256, length * size + 64, np.uint8)
    start = -owner.ctypes.data % 64 + offset * size
    return np.ndarray(shape, dtype, owner, start, [stride * size for stride in strides]), owner


def assert_same(values, expected, address=None):
    assert (values.dtype, values.shape, values.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    assert address is None or not values.size or values.ctypes.data == address


def is_released(watch):
    """Each library in a chain may let go one step later, and JAX only when it is next used."""
    for attempt in range(8):
        if watch() is None:
            return True
        jax.device_put(0).block_until_ready()
        gc.collect(generation=min(attempt, 2))
    return False


@pytest.mark.parametrize(("source", "target"), list(itertools.product(LIBRARIES, repeat=2)))
@settings(max_examples=40)
@given(data=st.data())
def test_there_and_back(source, target, data):
    here, there = LIBRARIES[source], LIBRARIES[target]
    values, owner = make_values(*data.draw(layouts(source)))
    expected, address, watch, shareable = values.copy(), values.ctypes.data, weakref.ref(owner), there.can_share(values)
    with jax.enable_x64(True):
        tensor = here.view(values)
        del values, owner
        if not shareable:
            with pytest.raises(BufferError, match=r"(negative|gaps|aligned).*copy=True"):
                there.from_treadle(here.to_treadle(tensor))
            assert_same(there.values(there.from_treadle(here.to_treadle(tensor), copy=True)), expected)
        else:
            tensor = there.from_treadle(here.to_treadle(tensor))
            assert_same(there.values(tensor), expected, address)
            tensor = here.from_treadle(there.to_treadle(tensor))
            gc.collect(generation=0)
            assert watch() is not None or math.prod(expected.shape) == 0
            assert_same(here.values(tensor), expected, address)
    del tensor
    assert is_released(watch)
