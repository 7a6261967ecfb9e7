"""Sums and comparisons of whole gradients, for any dtype and strides. Only floats take part."""

import functools
from collections.abc import Iterator
from typing import Any

from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.launch import launch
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
def _kernel(function: Any) -> Kernel:
    return kernel(function)


def apply(function: Any, target: array, other: array) -> None:
    """Run one of the functions above over two arrays of one shape and dtype."""
    if target.device is not other.device:
        other = other._clone(target.device)
    is_dense = target.is_contiguous and other.is_contiguous
    for first, second in zip(_float_views(target, is_dense), _float_views(other, is_dense), strict=True):
        launch(_kernel(function), first.shape, [first, second])


def _float_views(a: array, is_dense: bool) -> Iterator[array]:
    def view(scalar: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> array:
        unused = MAX_RANK - len(shape)
        return array._alias(scalar, (1,) * unused + shape, (0,) * unused + strides, a._address + offset, a, a.writable)

    floats = float_leaves(a.dtype)
    if floats and a.dtype._scalar_ is not None:
        scalar = floats[0][0]
        if is_dense and a.size * len(floats) <= MAX_EXTENT:
            yield view(scalar, 0, (a.size * len(floats),), (scalar._size_,))
            return
        if len(floats) > 1 and a.ndim < MAX_RANK:
            yield view(scalar, 0, (*a.shape, len(floats)), (*a.strides, scalar._size_))
            return
    for scalar, offset in floats:
        yield view(scalar, offset, a.shape, a.strides)


@functools.cache
def float_leaves(dtype: Any) -> tuple[tuple[Any, int], ...]:
    """The type and byte offset of each float in an element."""
    if is_struct_type(dtype):
        fields = [field for field in dtype._fields_.values() if not isinstance(field.type, ArrayType)]
        return tuple((scalar, field.offset + at) for field in fields for scalar, at in float_leaves(field.type))
    return tuple((dtype._scalar_, at) for _, at in dtype._leaves_) if dtype._scalar_ in scalars.FLOATS else ()
