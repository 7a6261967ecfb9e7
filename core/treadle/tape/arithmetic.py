"""Sums and comparisons of whole gradients, for any dtype and strides. Only floats take part."""

import functools
import math
from typing import Any, NamedTuple

from treadle.frontend.kernel import Kernel, kernel, overload
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.runtime.layout import Shape, dense_strides, same_steps
from treadle.stdlib.language import tid
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.structs import is_struct_type

_Floats: Any = ArrayType(Any, MAX_RANK)


def add_gradient(target: _Floats, other: _Floats) -> None:
    i, j, k, m = tid()
    target[i, j, k, m] = target[i, j, k, m] + other[i, j, k, m]


def subtract_gradient(target: _Floats, other: _Floats) -> None:
    i, j, k, m = tid()
    target[i, j, k, m] = target[i, j, k, m] - other[i, j, k, m]


def split_gradient(target: _Floats, other: _Floats) -> None:
    """Where the two are equal the value stays only in `other`, and elsewhere only in `target`."""
    i, j, k, m = tid()
    if target[i, j, k, m] == other[i, j, k, m]:
        target[i, j, k, m] = target.dtype(0)
    else:
        other[i, j, k, m] = other.dtype(0)


@functools.cache
def _kernel(function: Any, scalar: Any) -> Kernel:
    return overload(kernel(function), [ArrayType(scalar, MAX_RANK)] * 2)


def apply(function: Any, target: array, other: array) -> None:
    """Run one of the functions above over two arrays of one shape and dtype."""
    if target.device is not other.device:
        other = other._clone(target.device)
    for scalar, offset, shape, strides, others in _passes(target.dtype, target.shape, target.strides, other.strides):
        first = array._alias(scalar, shape, strides, target._address + offset, target, target.writable)
        second = array._alias(scalar, shape, others, other._address + offset, other, other.writable)
        launch(_kernel(function, scalar), shape, (first, second))


class _Pass(NamedTuple):
    """Floats of one type, as a block of four dimensions in each of two arrays."""

    scalar: Any
    offset: int
    shape: Shape
    target_strides: Shape
    other_strides: Shape


@functools.lru_cache(maxsize=256)
def _passes(dtype: Any, shape: Shape, target_strides: Shape, other_strides: Shape) -> list[_Pass]:
    """As few as cover every float."""
    floats, strides = float_leaves(dtype), [target_strides, other_strides]
    if floats and dtype._scalar_ is not None:
        step, count, dense = dtype._scalar_._size_, math.prod(shape) * len(floats), dense_strides(shape, dtype._size_)
        if count <= MAX_EXTENT and all(same_steps(shape, each, dense) for each in strides):
            floats, shape, strides = floats[:1], (count,), [(step,), (step,)]
        elif len(floats) > 1 and len(shape) < MAX_RANK:
            floats, shape, strides = floats[:1], (*shape, len(floats)), [(*each, step) for each in strides]
    unused = MAX_RANK - len(shape)
    padded = [(0,) * unused + each for each in strides]
    return [_Pass(scalar, offset, (1,) * unused + shape, *padded) for scalar, offset in floats]


@functools.cache
def float_leaves(dtype: Any) -> tuple[tuple[Any, int], ...]:
    """The type and byte offset of each float in an element."""
    if is_struct_type(dtype):
        fields = [field for field in dtype._fields_.values() if not isinstance(field.type, ArrayType)]
        return tuple((scalar, field.offset + at) for field in fields for scalar, at in float_leaves(field.type))
    return tuple((dtype._scalar_, at) for _, at in dtype._leaves_) if dtype._scalar_ in scalars.FLOATS else ()
