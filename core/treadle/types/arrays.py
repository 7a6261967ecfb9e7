"""The type of an array as kernels see it. The array itself lives in the runtime."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Union

from treadle.ir.scalars import BOOL, I64, PTR
from treadle.types.scalars import DataType, Leaves

MAX_RANK = 4
# Byte offsets in `tr_array`.
DATA, GRAD, SHAPE, STRIDES, WRITABLE, PRESENT, DESCRIPTOR_SIZE = 0, 8, 16, 48, 80, 81, 88


@dataclass(frozen=True, repr=False)
class ArrayType:
    dtype: Any
    ndim: Any = 1

    _size_ = DESCRIPTOR_SIZE
    _alignment_ = 8
    _shape_ = ()
    _scalar_ = None

    @property
    def _leaves_(self) -> Leaves:
        axes = range(0, 8 * self.ndim, 8)
        sizes = [(I64, start + axis) for start in (SHAPE, STRIDES) for axis in axes]
        return ((PTR, DATA), (PTR, GRAD), *sizes, (BOOL, WRITABLE), (BOOL, PRESENT))

    def __or__(self, other: Any) -> Any:
        return Union[self, other]  # noqa: UP007

    def __ror__(self, other: Any) -> Any:
        return Union[other, self]  # noqa: UP007

    def __repr__(self) -> str:
        rank = "" if self.ndim == 1 else f", ndim={getattr(self.ndim, '__name__', self.ndim)}"
        return f"array(dtype={getattr(self.dtype, '__name__', self.dtype)}{rank})"


@dataclass(frozen=True, repr=False)
class FixedArrayType(ArrayType):
    """The type of an array that a kernel made for one thread."""

    shape: Any = Any

    def __repr__(self) -> str:
        shape = "" if self.shape is Any else f", shape={self.shape}"
        return f"fixedarray(dtype={getattr(self.dtype, '__name__', self.dtype)}{shape})"


class IndirectArray(DataType):
    """An array that finds its elements through tables: an indexed or a Fabric array. Its class is its type."""

    _kind_: ClassVar[Any]  # the public class
    dtype: ClassVar[Any]
    ndim: ClassVar[Any]


def fixedarray(dtype: Any = Any, shape: int | Sequence[int] | None = None) -> Any:
    """Annotates a function's parameter or result as an array that a kernel made with `zeros`."""
    if shape is None:
        return FixedArrayType(dtype, Any)
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    return FixedArrayType(dtype, len(sizes), sizes)
