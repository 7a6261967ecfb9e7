"""The rows of a product of two matrices on the CPU, where each thread marks the columns that it meets in a table."""

import functools
from typing import Any

from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d
from treadle.sparse.distinct_sort import sort_distinct
from treadle.sparse.rows import column_at, row_range
from treadle.stdlib.language import static, tid
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int64, uint64

_CHANGED = "row %d of a sparse product changed while it was computed"


@helper
def stretches(thread: int, nrow: int, span: int, threads: int) -> Any:
    """How many stretches of `span` rows a thread has. Threads take them in turn, which evens out uneven rows."""
    last = (nrow - 1) // span
    return (last - thread) // threads + 1 if nrow and thread <= last else 0


@helper
def stretch(thread: int, turn: int, nrow: int, span: int, threads: int) -> Any:
    """The first row of a thread's stretch and the one after its last, as int64."""
    first = (turn * threads + thread) * span
    return int64(first), int64(first + min(span, nrow - first))


@kernel
def count_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    span: int,
    all_marks: array2d[int],
    counts: array[int],
    total: array[int64],
) -> None:
    """A column's mark is 1 more than the last row that had it, so a table is cleared only once."""
    marks, nrow, blocks = all_marks[tid()], len(x_offsets) - 1, int64(0)
    for turn in range(stretches(tid(), nrow, span, len(all_marks))):
        first_row, end_row = stretch(tid(), turn, nrow, span, len(all_marks))
        for row in range(first_row, end_row):
            (x_first, x_end), mark, count = row_range(x_offsets, row, len(x_columns)), int(row) + 1, 0
            for i in range(x_first, x_end):
                y_first, y_end = row_range(y_offsets, column_at(x_columns, i, len(y_offsets) - 1), len(y_columns))
                for j in range(y_first, y_end):
                    column = column_at(y_columns, j, len(marks))
                    count += int(load(marks, column) != mark)
                    store(marks, column, mark)
            counts[row], blocks = count, blocks + int64(count)
    total[0] += blocks


@functools.cache
def fill_kernel(scalar: Any, has_values: bool) -> Kernel:
    """Writes the columns of the product, and perhaps its values, if they are scalars."""

    @kernel
    def fill_rows(
        x_offsets: array[int],
        x_columns: array[int],
        y_offsets: array[int],
        y_columns: array[int],
        span: int,
        all_marks: array2d[int],
        all_found: array2d[int],
        all_bits: array2d[uint64],
        offsets: array[int],
        columns: array[int],
        failed: array[int],
        x: array[scalar],
        y: array[scalar],
        alpha: scalar,
        all_sums: array2d[scalar],
        values: array[scalar],
    ) -> None:
        """Marks are negative, unlike those that counting left. `all_bits` and `all_sums` start and end as zeros."""
        if failed[0]:
            return
        marks, found, nrow = all_marks[tid()], all_found[tid()], len(x_offsets) - 1
        x_room, y_room = len(x_columns), len(y_columns)
        if static(has_values):
            sums, x_room, y_room = all_sums[tid()], min(x_room, len(x)), min(y_room, len(y))
        for turn in range(stretches(tid(), nrow, span, len(all_marks))):
            first_row, end_row = stretch(tid(), turn, nrow, span, len(all_marks))
            for row in range(first_row, end_row):
                (x_first, x_end), mark, count = row_range(x_offsets, row, x_room), ~int(row), int64(0)
                for i in range(x_first, x_end):
                    y_first, y_end = row_range(y_offsets, column_at(x_columns, i, len(y_offsets) - 1), y_room)
                    if static(has_values):
                        scaled = alpha * load(x, i)
                    for j in range(y_first, y_end):
                        column = column_at(y_columns, j, len(marks))
                        if load(marks, column) != mark:
                            store(marks, column, mark)
                            store(found, count, int(column))
                            count += 1
                        if static(has_values):
                            store(sums, column, load(sums, column) + scaled * load(y, j))
                first, end = row_range(offsets, row, len(columns))
                fault_unless(end - first == count, RuntimeError, _CHANGED, row)
                sort_distinct(found, count, all_bits[tid()], len(marks), columns, first)
                if static(has_values):
                    for k in range(first, end):
                        column = column_at(columns, k, len(marks))
                        store(values, k, load(sums, column))
                        store(sums, column, scalar(0))

    return fill_rows
