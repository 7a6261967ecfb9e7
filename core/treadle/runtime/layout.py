"""The arithmetic of shapes and byte strides."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from treadle.types.arrays import MAX_RANK

Shape = tuple[int, ...]

_MAX_BYTES = 2**63 - 1

# A program has few layouts, and working one out takes longer than allocating a small array.
_remembered = functools.lru_cache(maxsize=1024)


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0  # in bytes, from the first element of the array that was viewed


def integers(values: Any, what: str) -> Shape:
    """One integer, or a sequence of them, as a tuple."""
    if type(values) is int:
        return (values,)
    try:
        if type(values) is tuple or (isinstance(values, Iterable) and getattr(values, "ndim", None) != 0):
            return tuple(map(operator.index, values))
        return (operator.index(values),)
    except TypeError:
        raise TypeError(f"{what} must be an integer or a sequence of integers, not {values!r}") from None


def as_shape(values: Any) -> Shape:
    shape = integers(values, "a shape")
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} dimensions, but shape {shape} has {len(shape)}")
    if shape and min(shape) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    return shape


@_remembered
def dense_strides(shape: Shape, element_size: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(element_size)
        element_size *= size or 1
    if element_size > _MAX_BYTES:
        raise OverflowError(f"an array of shape {shape} has more bytes than 64 bits can count")
    return tuple(reversed(strides))


def as_strides(values: Any, shape: Shape, element_size: int) -> Shape:
    """The strides that a user gave, or row-major ones for None."""
    dense = dense_strides(shape, element_size)
    if values is None:
        return dense
    strides = integers(values, "strides")
    if len(strides) != len(shape):
        raise ValueError(f"strides {strides} do not have one entry for each axis of shape {shape}")
    low, high = byte_range(shape, strides, element_size)
    if high - low > _MAX_BYTES:
        raise OverflowError(f"shape {shape} with strides {strides} spans more bytes than 64 bits can count")
    return strides


@_remembered
def byte_range(shape: Shape, strides: Shape, element_size: int) -> tuple[int, int]:
    """The half-open range of bytes that holds every element, relative to the first element."""
    if 0 in shape:
        return 0, 0
    low, high = 0, element_size
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


@_remembered
def may_overlap(shape: Shape, strides: Shape, element_size: int) -> bool:
    """Whether two elements may share memory, as those of a broadcast do."""
    span = element_size
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False


def same_steps(shape: Shape, first: Shape, second: Shape) -> bool:
    """Whether two sets of strides put every element at the same offset."""
    if first == second or 0 in shape:
        return True
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def reshaped(size: int, values: Any) -> Shape:
    """The shape that a user gave for `size` elements, with any -1 worked out."""
    given = shape = integers(values, "a shape")
    if given.count(-1) == 1 and (known := -math.prod(given)) > 0:
        shape = tuple(size // known if n == -1 else n for n in given)
    if math.prod(shape) != size or any(n < 0 for n in shape):
        raise ValueError(f"cannot give {size} elements the shape {given}")
    return as_shape(shape)


def transposed(shape: Shape, strides: Shape, axes: Any) -> Layout:
    rank = len(shape)
    order = range(rank)[::-1] if axes is None else [axis + rank * (axis < 0) for axis in integers(axes, "axes")]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"axes {axes!r} must name each of the array's {rank} axes once")
    return Layout(tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order))


def sliced(shape: Shape, strides: Shape, key: Any) -> Layout:
    """NumPy's basic indexing, except that picking out one element is refused."""
    if shape:  # The usual keys, a row or a range of rows, need no general case.
        if type(key) is slice:
            size, stride, offset = _range_of(key, shape[0], strides[0])
            return Layout((size, *shape[1:]), (stride, *strides[1:]), 0 if 0 in shape else offset)
        if type(key) is int and len(shape) > 1:
            offset = _position(key, 0, shape[0]) * strides[0]
            return Layout(shape[1:], strides[1:], 0 if 0 in shape else offset)
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    unnamed = len(shape) - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * unnamed

    kept, offset, axes = [], 0, enumerate(zip(shape, strides, strict=True))
    for part in parts:
        if part is None:
            kept.append((1, 0))
            continue
        axis, (size, stride) = next(axes)
        if isinstance(part, slice):
            size, stride, start = _range_of(part, size, stride)
            kept.append((size, stride))
            offset += start
        else:
            offset += _position(part, axis, size) * stride
    if shape and not kept and not ellipses:
        raise TypeError(
            "outside a kernel, indexing an array gives views only; read elements from `numpy()` or `list()`"
        )
    return Layout(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), 0 if 0 in shape else offset)


def _range_of(part: slice, size: int, stride: int) -> tuple[int, int, int]:
    """The size, stride and byte offset of a slice of one axis."""
    count = len(picked := range(size)[part])
    return count, stride * picked.step if count > 1 else stride, picked.start * stride if count else 0


def _position(index: Any, axis: int, size: int) -> int:
    if isinstance(index, bool) or not hasattr(index, "__index__") or getattr(index, "ndim", 0) > 0:
        raise TypeError(f"an array is indexed by integers, slices, `...` and None, not by {type(index).__name__}")
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for axis {axis}, which has size {size}")
    return index % size


def check_distinct(shape: Shape, strides: Shape, itemsize: int, what: str) -> None:
    """Threads that write one element each must not meet."""
    if may_overlap(shape, strides, itemsize):
        raise ValueError(f"{what} would be written, but its elements overlap in memory")
