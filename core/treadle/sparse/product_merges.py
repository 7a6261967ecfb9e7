"""The pattern of a product of two matrices, where threads cannot have tables of the columns.

A GPU has too many threads for that, and some matrices too many columns. Each row of the product is the union of some
rows of `y`, and here those are merged through a heap, which needs memory only for the blocks of `x`.
"""

from typing import Any

from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import helper
from treadle.types.numbers import int64


@helper
def _entry(column: int, block: int) -> Any:
    """Both in one integer, which is larger for a lower column."""
    return ~((int64(column) << 32) | int64(block))


@helper
def _sift_down(items: Any, first: int, size: int, node: int, item: Any) -> None:
    """Put `item` at `node` of the heap `items[first : first + size]`, and let it sink until the largest is on top."""
    while node < size >> 1:
        child = 2 * node + 1
        child += int(items[first + min(child + 1, size - 1)] > items[first + child])
        if items[first + child] <= item:
            break
        items[first + node] = items[first + child]
        node = child
    items[first + node] = item


@helper
def _make_heap(items: Any, first: int, size: int) -> None:
    for node in reversed(range(size >> 1)):
        _sift_down(items, first, size, node, items[first + node])


@kernel
def merge_rows(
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

    Each block of `x` has a cursor in its row of `y`. The heap has their columns, with the lowest on top.
    """
    row = tid()
    if failed[0]:
        return
    first, size = x_offsets[row], 0
    for block in range(first, x_offsets[row + 1]):
        cursor = y_offsets[x_columns[block]]
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], heaps[first + size] = cursor, _entry(y_columns[cursor], block)
            size += 1
    _make_heap(heaps, first, size)
    count, previous = 0, -1
    while size > 0:
        column, block = int(~heaps[first] >> 32), int(~heaps[first])
        count, previous = count + int(column != previous), column
        if columns:
            columns[offsets[row] + count - 1] = column
        cursor = cursors[block] + 1
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], item = cursor, _entry(y_columns[cursor], block)
        else:
            size, item = size - 1, heaps[first + size - 1]
        _sift_down(heaps, first, size, 0, item)
    if not columns:
        offsets[row] = count
        total[0] += int64(count)
