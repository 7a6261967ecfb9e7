"""A column of numbers is a 1-D array, and each level of fixed-size lists adds an axis."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

import treadle as tr
from treadle.interop import Converter

Column = pa.Array | pa.ChunkedArray


def from_arrow(column: Column, dtype: Any = None, *, copy: bool = False) -> tr.array:
    """Return a read-only array that shares the column's memory, or a writable copy with `copy=True`."""
    if not isinstance(column, Column):
        raise TypeError(f"from_arrow takes a pyarrow Array or ChunkedArray, not {type(column).__name__}")
    return tr.from_dlpack(column, dtype, copy=copy)  # which applies the rules in CONVERTER


def to_arrow(a: tr.array, *, copy: bool = False) -> pa.Array:
    """Return a column that shares the array's memory, or a copy with `copy=True`."""
    if not a.device.is_cpu:
        raise BufferError(f"the array is on {a.device}; move it with `.to('cpu')`")
    values = a.numpy().view(np.int64) if a.dtype is tr.handle else a.numpy()
    if values.dtype.kind not in "iuf":
        raise TypeError(f"Arrow has no type that is stored as {values.dtype} is")
    if values.ndim == 0:
        raise ValueError("a column needs at least one axis")
    if copy:
        values = values.copy()
    elif not values.flags.c_contiguous:
        raise BufferError("an Arrow column is contiguous, and this array is not; pass copy=True for a copy")

    column = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        lists = pa.list_(column.type, values.shape[axis])
        column = pa.Array.from_buffers(lists, math.prod(values.shape[:axis]), [None], children=[column])
    return column


def _prepare(column: Column) -> np.ndarray:
    """The column's memory in a form that Treadle reads."""
    if isinstance(column, pa.ChunkedArray):
        if column.num_chunks > 1:
            raise BufferError(f"the column is in {column.num_chunks} chunks; join them with `combine_chunks()`")
        column = column.chunk(0) if column.num_chunks else pa.array([], column.type)
    shape = [len(column)]
    while pa.types.is_fixed_size_list(column.type) and not column.null_count:
        shape.append(column.type.list_size)
        column = column.flatten()
    if column.null_count:
        raise ValueError("the column has nulls, which a kernel cannot see; use `fill_null` or `drop_null`")
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        raise TypeError(f"a column must hold numbers, or fixed-size lists of them, not {column.type}")
    return column.to_numpy().reshape(shape)


def _materialise(column: Column) -> Column:
    """Treadle calls this where it would copy anyway."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) and column.num_chunks > 1 else column


CONVERTER = Converter(
    from_tensor=from_arrow,
    to_tensor=to_arrow,
    read_only=True,
    prepare=_prepare,
    materialise=_materialise,
)
