"""Merging the rows of two matrices of one size."""

import functools
from typing import Any

from treadle._native import lib
from treadle.algorithms.operands import as_dtype, raise_faults, read_integer, scratch
from treadle.algorithms.scan import scan
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.rows import check_room, row_range
from treadle.stdlib.language import static, tid
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int32, int64

_UNSORTED = "column %d is out of order in row %d of a sparse matrix; `bsr_compress` sorts the rows"
_NO_ROOM = "row %d of a sparse sum has no room for its blocks"
_SPAN = 128  # rows for a thread on the CPU
_LEAST_SHARED = 1 << 15  # blocks that repay a second pass, so that threads can share the work


def have_one_pattern(x: BsrMatrix, y: BsrMatrix) -> bool:
    """It waits to find out, and brings `nnz` up to date. In a graph the answer is no, since that may change."""
    if x.device.is_capturing or (nnz := x._bound()) != y._bound():
        return False
    differs = zeros(1, int32, x.device)
    for first, second, count in (x.offsets, y.offsets, x.nrow + 1), (x.columns, y.columns, nnz):
        with paused():
            launch(_compare, count, [first, second, differs])
        if read_integer(differs):
            return False
    return True


def merged(x: BsrMatrix, y: BsrMatrix, factors: tuple[float, float] | None) -> tuple[array, array, array | None]:
    """The offsets and columns of the union of two patterns, and with `factors` the values of that sum of `x` and `y`.

    The values have no derivatives. In a graph, the arrays have room for the most blocks that there can be.
    """
    device, nrow, patterns = x.device, x.nrow, [*x._pattern, *y._pattern]
    room, is_capturing = min(x._capacity + y._capacity * (x is not y), MAX_EXTENT), device.is_capturing
    if device.is_cpu and (room < _LEAST_SHARED or lib.tr_thread_count() == 1):
        span, parts, starts = nrow, 1, None
    else:
        span = _SPAN if device.is_cpu else 1
        parts = -(-nrow // span)
        starts = zeros(parts + 1, int64, device)
        launch(_count_merged, parts, [*patterns, span, starts])
        scan(starts, starts, inclusive=False)
        launch(check_room, 1, [starts[parts:], room, scratch(1, int32, device)])
        raise_faults(device)
        room = room if is_capturing else read_integer(starts, parts)

    allocate = zeros if is_capturing else scratch
    offsets, columns = zeros(nrow + 1, int32, device), allocate(room, int32, device)
    values = allocate(room, y.dtype, device) if factors else None
    terms = [as_dtype(x.values, y.dtype), y.values, *factors] if factors else [None, None, 0, 0]
    merge_rows = _merge_kernel(y.dtype if factors else int32, bool(factors))
    launch(merge_rows, parts, [*patterns, span, starts, *terms, offsets, columns, values])
    raise_faults(device)
    if not is_capturing and (count := read_integer(offsets, nrow)) < room:
        columns, values = columns[:count], None if values is None else values[:count]
    return offsets, columns, values


@kernel
def _compare(first: array[int], second: array[int], differs: array[int]) -> None:
    if first[tid()] != second[tid()]:
        differs[0] = 1


@kernel
def _count_merged(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    span: int,
    counts: array[int64],
) -> None:
    count, first_row = int64(0), tid() * span
    for row in range(int64(first_row), int64(first_row + min(span, len(x_offsets) - 1 - first_row))):
        (i, x_end), (j, y_end) = row_range(x_offsets, row, len(x_columns)), row_range(y_offsets, row, len(y_columns))
        while (i < x_end) & (j < y_end):
            in_x, in_y = load(x_columns, i), load(y_columns, j)
            i, j, count = i + int64(in_x <= in_y), j + int64(in_y <= in_x), count + 1
        count += (x_end - i) + (y_end - j)
    counts[tid()] = count


@helper
def _append(columns: Any, place: int64, column: int, previous: int, row: int64) -> int:
    fault_unless(previous < column, ValueError, _UNSORTED, column, row)
    fault_unless(place < int64(len(columns)), ValueError, _NO_ROOM, row)
    store(columns, place, column)
    return column


@functools.cache
def _merge_kernel(block: Any, has_values: bool) -> Kernel:
    scalar: Any = block._scalar_

    @kernel
    def merge_rows(
        x_offsets: array[int],
        x_columns: array[int],
        y_offsets: array[int],
        y_columns: array[int],
        span: int,
        starts: array[int64],
        x: array[block],
        y: array[block],
        alpha: scalar,
        beta: scalar,
        offsets: array[int],
        columns: array[int],
        sums: array[block],
    ) -> None:
        """A thread writes `span` rows one after another, from its place in `starts` or else from 0."""
        k, first_row = starts[tid()] if starts else int64(0), tid() * span
        x_room, y_room = len(x_columns), len(y_columns)
        if static(has_values):
            x_room, y_room = min(x_room, len(x)), min(y_room, len(y))
        for row in range(int64(first_row), int64(first_row + min(span, len(offsets) - 1 - first_row))):
            (i, x_end), (j, y_end), previous = row_range(x_offsets, row, x_room), row_range(y_offsets, row, y_room), -1
            while (i < x_end) & (j < y_end):
                in_x, in_y = load(x_columns, i), load(y_columns, j)
                previous = _append(columns, k, min(in_x, in_y), previous, row)
                if static(has_values):
                    total = block()
                    if in_x <= in_y:
                        total = alpha * load(x, i)
                    if in_y <= in_x:
                        total += beta * load(y, j)
                    store(sums, k, total)
                i, j, k = i + int64(in_x <= in_y), j + int64(in_y <= in_x), k + 1
            for rest in range(i, x_end):
                previous = _append(columns, k, load(x_columns, rest), previous, row)
                if static(has_values):
                    store(sums, k, alpha * load(x, rest))
                k += 1
            for rest in range(j, y_end):
                previous = _append(columns, k, load(y_columns, rest), previous, row)
                if static(has_values):
                    store(sums, k, beta * load(y, rest))
                k += 1
            store(offsets, row + 1, int(k))

    return merge_rows
