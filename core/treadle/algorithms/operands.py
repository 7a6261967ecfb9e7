"""Checks and views of the arrays that an algorithm is given. Every check runs before anything is written."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

from treadle._native import core
from treadle.frontend.kernel import Kernel
from treadle.runtime import layout
from treadle.runtime.arguments import MAX_EXTENT, launchable_parts
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.streams import get_stream, synchronize_stream
from treadle.runtime.tensors import followed
from treadle.types import scalars
from treadle.types.arrays import ArrayType, IndirectArray
from treadle.types.composites import vector
from treadle.types.describe import type_name

NUMBERS = frozenset([*scalars.INTEGERS, *scalars.FLOATS])

Axis = tuple[int, int]  # size and stride


class Operands:
    """The arguments of one call. Its arrays must all be on one device, and have at most `limit` elements."""

    def __init__(self, function: str, limit: int = MAX_EXTENT) -> None:
        self.function, self._limit = function, limit
        self._device: Device | None = None
        self._first = ""  # the argument that chose it

    def what(self, name: str) -> str:
        return f"`{name}` of {self.function}"

    def array(self, name: str, value: Any, dtype: Any = Any, ndim: Any = Any, written: bool = False) -> array:
        """`value`, which may be any framework's tensor, without a copy."""
        is_ready = type(value) is array and dtype in (Any, value.dtype) and ndim in (Any, value.ndim)
        if not is_ready or (written and not value.writable):
            if isinstance(value, IndirectArray):
                raise TypeError(f"{self.what(name)} cannot be {value!r}; pass its `contiguous()` copy")
            value = followed(value, ArrayType(dtype, ndim), written, self.what(name))
        if value.device is not self._device:
            self.place(name, value.device)
        if written and not value.is_contiguous:
            layout.check_distinct(value.shape, value.strides, value.dtype._size_, self.what(name))
        if value.size > self._limit:
            raise ValueError(f"{self.what(name)} has {value.size} elements, and the limit is {self._limit}")
        return value

    def numbers(self, name: str, value: Any) -> Any:
        """An array of numbers, or of vectors or matrices of them."""
        result = self.array(name, value)
        if result.dtype._scalar_ not in NUMBERS:
            raise TypeError(f"{self.what(name)} must hold numbers, vectors or matrices, not {type_name(result.dtype)}")
        return result

    def integers(self, name: str, value: Any) -> Any:
        """A 1-D array of any integer type."""
        result = self.array(name, value, ndim=1)
        self.check_dtype(name, result, scalars.INTEGERS)
        return result

    def place(self, name: str, device: Device) -> None:
        if self._device is None:
            self._first, self._device = name, device
        elif device is not self._device:
            raise RuntimeError(f"{self.what(name)} is on {device}, but `{self._first}` is on {self._device}")

    def check_dtype(self, name: str, value: Any, allowed: Collection[Any]) -> None:
        if value.dtype not in allowed:
            names = ", ".join(map(type_name, allowed))
            raise TypeError(f"{self.what(name)} must have one of the dtypes {names}, not {type_name(value.dtype)}")

    def check_room(self, name: str, value: Any, needed: int, reason: str) -> None:
        if value.size < needed:
            raise ValueError(f"{self.what(name)} has {value.size} elements, but needs {needed}: {reason}")

    def check_apart(self, **arrays: Any) -> None:
        named = [*arrays.items()]
        for k, (name, value) in enumerate(named):
            for other, earlier in named[:k]:
                if overlap(value, earlier):
                    raise ValueError(f"{self.what(name)} overlaps `{other}` in memory")

    def integer(self, name: str, value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{self.what(name)} must be an integer, not {type(value).__name__}")
        return operator.index(value)

    def count(self, name: str, value: Any, most: int = MAX_EXTENT) -> int:
        if not 0 <= (number := self.integer(name, value)) <= most:
            raise ValueError(f"{self.what(name)} must be from 0 to {most}, not {number}")
        return number

    def refuse_capture(self, device: Device, name: str) -> None:
        if device.is_capturing:
            raise RuntimeError(f"{self.function} cannot return a number while a graph is captured; pass `{name}`")


def overlap(first: array, second: array) -> bool:
    """Whether two arrays may share a byte. Columns of one table do not."""
    (low, high), (other_low, other_high) = core.address_range(first), core.address_range(second)
    if not (low < other_high and other_low < high and first.size and second.size):
        return False
    if first.ndim == 1 and first.strides == second.strides and (period := abs(first.strides[0])):
        return not first.dtype._size_ <= (second._address - first._address) % period <= period - second.dtype._size_
    return True


def merged(shape: Sequence[int], strides: Sequence[int]) -> Axis | None:
    """One axis that visits the same elements in row-major order, if there is one."""
    size, stride = 1, 0
    for extent, step in zip(shape[::-1], strides[::-1], strict=True):
        if size == 1:
            stride = step
        elif extent != 1 and step != size * stride and 0 not in shape:
            return None
        size *= extent
    return size, stride


def strided(a: array, *axes: Axis, offset: int = 0, dtype: Any = None) -> array:
    """A view with any axes, `offset` bytes on."""
    dtype = dtype or a.dtype
    shape, strides = [], []
    for size, stride in axes:
        shape.append(size)
        # The stride of a lone element is arbitrary, and a kernel is compiled again for one that looks like a gap.
        strides.append(stride if size > 1 else dtype._size_)
    return a._view(dtype, tuple(shape), tuple(strides), offset)


def as_line(a: array) -> array | None:
    """A one-dimensional view in row-major order, if the strides allow one."""
    if a.strides == (a.dtype._size_,):
        return a
    axis = merged(a.shape, a.strides)
    return strided(a, axis) if axis else None


def first_of(line: array, count: int) -> array:
    """`line[:count]`, which is often all of it."""
    return line if line.size == count else line[:count]


def as_dtype(a: array, dtype: Any) -> array:
    """A view of the same elements as another type of their size."""
    return a if a.dtype is dtype else a._view(dtype, a.shape, a.strides)


def in_groups(line: array, size: int) -> tuple[array, array]:
    """Views of a 1-D array: its whole groups of `size` elements as rows, and the elements after them."""
    (groups, rest), step = divmod(len(line), size), line.strides[0]
    return strided(line, (groups, size * step), (size, step)), strided(line, (rest, step), offset=groups * size * step)


@functools.cache
def plain(dtype: Any) -> Any:
    """A scalar or vector with the components of `dtype`, so that types of one size share their kernels."""
    return vector(dtype._length_, dtype._scalar_) if dtype._shape_ else dtype


@functools.cache
def wide(dtype: Any) -> Any:
    """The type in which sums of a scalar or vector are kept."""
    if dtype._scalar_ not in (scalars.float16, scalars.bfloat16):
        return dtype
    return vector(dtype._length_, scalars.float32) if dtype._shape_ else scalars.float32


def scratch(shape: int | tuple[int, ...], dtype: Any, device: Device) -> array:
    """An uninitialised array."""
    return array._new(dtype, shape if isinstance(shape, tuple) else (shape,), None, device, False, zeroed=False)


def launch_over(kernel: Kernel, views: Sequence[array]) -> None:
    """Launch a thread for each element of some arrays of one shape, however long their axes are."""
    if views[0].size <= MAX_EXTENT:
        launch(kernel, views[0].shape, views)
        return
    for part in launchable_parts(views[0].shape):
        launch(kernel, views[0][part].shape, [view[part] for view in views])


def raise_faults(device: Device) -> None:
    """Raise what a checking kernel has found. In a graph that happens later, so what follows must guard its writes."""
    if (device.is_cuda or core.streams_in_use()) and not (stream := get_stream(device)).is_capturing:
        synchronize_stream(stream)


def read_integer(line: array, index: int = 0) -> int:
    """Wait for one element of a 1-D array."""
    return int(line[index:][:1]._values()[0] if line.device.is_cuda else line._values()[index])
