"""The pattern of a product of two matrices, each row of which is the union of some rows of `y`.

A CPU thread marks the columns that it meets in a table of its own. A GPU has too many threads for that, and some
matrices too many columns. There the rows are merged through a heap, which needs memory only for the blocks of `x`.
"""

from treadle._native import lib
from treadle.algorithms.operands import raise_faults, scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.launch import launch
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.row_sort import sort_row, sortable
from treadle.sparse.rows import check_room, column_of, entry_of, index_of, make_heap, sift_down
from treadle.stdlib.language import tid
from treadle.types.numbers import int32, int64, uint32

_LEAST_SHARE = 1 << 10  # blocks that repay a thread
_TABLE_PER_BLOCK = 8  # entries that all the tables may have for each block of the operands


def threads_with_tables(x: BsrMatrix, y: BsrMatrix) -> int:
    """How many threads can each have a table of the columns of `y`, which may be none."""
    blocks = x._capacity + y._capacity
    most = min(lib.tr_thread_count(), 1 + blocks // _LEAST_SHARE) if x.device.is_cpu else 0
    return min(most, _TABLE_PER_BLOCK * blocks // max(y.ncol, 1))


def product_pattern(x: BsrMatrix, y: BsrMatrix, room: int | None, failed: array) -> tuple[array, array]:
    """The offsets and columns. If there are more blocks than `room`, it sets `failed[0]` and they describe none."""
    device = x.device
    offsets, total = zeros(x.nrow + 1, int32, device), zeros(1, int64, device)
    if threads := threads_with_tables(x, y):
        unite, work = _mark_rows, [zeros((threads, y.ncol), int32, device), -(-x.nrow // threads)]
    else:
        unite, work = _merge_rows, [scratch(x._capacity, int64, device), scratch(x._capacity, int32, device)]
    dim, inputs = threads or x.nrow, [*x._pattern, *y._pattern, *work, offsets]
    launch(unite, dim, [*inputs, None, total, failed])
    launch(check_room, 1, [total, MAX_EXTENT if room is None else room, failed])
    raise_faults(device)
    scan(offsets, offsets, inclusive=False)
    if device.is_capturing and room is not None:
        (columns := sortable(room, int32, device)).zero_()
    else:
        columns = sortable(total.numpy().item(), int32, device)
    if columns:
        launch(unite, dim, [*inputs, columns, None, failed])
    launch(_clear_if, len(offsets), [offsets, failed])
    return offsets, columns


@kernel
def _mark_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    tables: array2d[int],
    span: int,
    offsets: array[int],
    columns: array[int],
    total: array[int64],
    failed: array[int],
) -> None:
    """Write the columns of `span` rows of the product, or without `columns` their numbers."""
    if failed[0]:
        return
    marks, found = tables[tid()], int64(0)
    for row in range(tid() * span, min((tid() + 1) * span, len(offsets) - 1)):
        first, count = offsets[row], 0
        mark = ~row if columns else row + 1  # No two visits share one, so the table is never cleared.
        for block in range(x_offsets[row], x_offsets[row + 1]):
            inner = uint32(x_columns[block])
            for j in range(y_offsets[inner], y_offsets[inner + 1]):
                column = y_columns[j]
                is_new, marks[uint32(column)] = marks[uint32(column)] != mark, mark
                if columns and is_new:
                    columns[uint32(first + count)] = column
                count += int(is_new)
        if columns:
            sort_row(columns, None, first, first + count)
        else:
            offsets[row], found = count, found + int64(count)
    if not columns:
        total[0] += found


@kernel
def _clear_if(offsets: array[int], failed: array[int]) -> None:
    if failed[0]:
        offsets[tid()] = 0


@kernel
def _merge_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    heaps: array[int64],
    cursors: array[int],
    offsets: array[int],
    columns: array[int],
    total: array[int64],
    failed: array[int],
) -> None:
    """Write the columns of a row of the product, or without `columns` their number.

    Each block of `x` has a cursor in its row of `y`. The heap has their columns, inverted to put the lowest on top.
    """
    row = tid()
    if failed[0]:
        return
    first, size = x_offsets[row], 0
    for block in range(first, x_offsets[row + 1]):
        cursor = y_offsets[x_columns[block]]
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], heaps[first + size] = cursor, ~entry_of(y_columns[cursor], block)
            size += 1
    make_heap(heaps, first, size)
    count, previous = 0, -1
    while size > 0:
        column, block = column_of(~heaps[first]), index_of(~heaps[first])
        count, previous = count + int(column != previous), column
        if columns:
            columns[offsets[row] + count - 1] = column
        cursor = cursors[block] + 1
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], item = cursor, ~entry_of(y_columns[cursor], block)
        else:
            size, item = size - 1, heaps[first + size - 1]
        sift_down(heaps, first, size, 0, item)
    if not columns:
        offsets[row] = count
        total[0] += int64(count)
