"""Conversion of an array's elements to another type."""

import sys
from typing import Any

from treadle.algorithms.linear import duplicate, line_of, written_as_line
from treadle.algorithms.operands import Operands, as_dtype, first_of, launch_over, overlap, strided
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.stdlib.language import tid
from treadle.types.composites import vector
from treadle.types.describe import type_name


def array_cast(in_array: Any, out_array: Any, count: int | None = None) -> None:
    """Convert the first `count` elements of `in_array` as a kernel would, and write them to `out_array`.

    If the arrays differ in rank or their dtypes in shape, the scalars are taken in row-major order.
    """
    operands = Operands("array_cast", sys.maxsize)
    source, target = operands.array("in_array", in_array), operands.array("out_array", out_array, written=True)
    if source.dtype is not target.dtype and None in (source.dtype._scalar_, target.dtype._scalar_):
        raise TypeError(f"array_cast cannot convert {type_name(source.dtype)} to {type_name(target.dtype)}")
    count = source.size if count is None else operands.count("count", count, source.size)
    is_alike = (source.ndim, source.dtype._shape_) == (target.ndim, target.dtype._shape_)
    if is_alike and source.ndim > 1 and source.shape != target.shape:
        raise ValueError(f"{operands.what('out_array')} has shape {target.shape}, but `in_array` has {source.shape}")
    source_length, target_length = (a.dtype._length_ if a.dtype._shape_ else 1 for a in (source, target))
    operands.check_room("out_array", target, -(-count * source_length // target_length), "one place for each scalar")
    if not count:
        return
    values = first_of(line_of(source), count)
    with written_as_line(target, is_read=True) as results:
        if source_length == target_length:
            convert(first_of(results, count), values)
        else:
            with written_as_line(_scalars(results), is_read=True) as line:
                convert(line[: count * source_length], line_of(_scalars(values)))


def convert(target: array, source: array) -> None:
    """Cast between 1-D arrays of one length, whose elements have as many components."""
    if source.dtype is target.dtype:
        copy(target, source)
        return
    if overlap(source, target):
        source = duplicate(source)
    if target.is_contiguous and source.is_contiguous:
        views = [line_of(_scalars(a)) if a.dtype._shape_ else a for a in (target, source)]
    else:
        length = target.dtype._size_ // target.dtype._scalar_._size_
        views = [as_dtype(a, vector(length, a.dtype._scalar_)) for a in (target, source)]
    launch_over(_convert, views)


def _scalars(line: array) -> array:
    scalar = line.dtype._scalar_
    return strided(
        line, (len(line), line.strides[0]), (line.dtype._size_ // scalar._size_, scalar._size_), dtype=scalar
    )


@kernel
def _convert(target: array[Any], source: array[Any]) -> None:
    target[tid()] = target.dtype(source[tid()])
