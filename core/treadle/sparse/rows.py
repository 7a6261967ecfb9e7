"""What kernels do with compressed rows: searching them, and keeping a stretch of an array as a heap."""

from typing import Any

from treadle.frontend.function import func
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int64

_NO_ROOM = "the sparse result has %d blocks, but there is room for only %d"


@func
def bsr_row_index(offsets: array[int], row_count: int, block_index: int) -> int:
    """In a kernel: the row that holds a block, or -1 if the block is not in use."""
    row = first_at_least(offsets, 0, row_count + 1, block_index + 1) - 1
    return where(row < row_count, row, -1)


@func
def bsr_block_index(row: int, col: int, bsr_offsets: array[int], bsr_columns: array[int]) -> int:
    """In a kernel: the index of the block at `row` and `col`, or -1 if it is not stored or `row` is negative."""
    if row < 0:
        return -1
    end = bsr_offsets[row + 1]
    index = first_at_least(bsr_columns, bsr_offsets[row], end, col)
    return where(index < end and bsr_columns[index] == col, index, -1)


def find_rows(offsets: array, rows: array) -> None:
    """Write the row of each block, or -1 if it is not in use."""
    rows.fill_(-1)
    launch(_label_blocks, len(offsets) - 1, [offsets, rows])


@kernel
def _label_blocks(offsets: array[int], rows: array[int]) -> None:
    row = tid()
    for block in range(offsets[row], min(offsets[row + 1], len(rows))):
        rows[block] = row


@kernel
def find_blocks(
    offsets: array[int], columns: array[int], rows: array[int], cols: array[int], found: array[int]
) -> None:
    found[tid()] = bsr_block_index(rows[tid()], cols[tid()], offsets, columns)


@kernel
def check_room(blocks: array[Any], room: int, failed: array[int]) -> None:
    if blocks[0] > room:
        failed[0] = 1
        fault_unless(False, ValueError, _NO_ROOM, blocks[0], room)


# An entry is a column and an index in one integer, so that it sorts by both.


@helper
def entry_of(column: int, index: int) -> Any:
    return (int64(column) << 32) | int64(index)


@helper
def column_of(entry: Any) -> int:
    return int(entry >> 32)


@helper
def index_of(entry: Any) -> int:
    return int(entry)


@helper
def sift_down(items: Any, first: int, size: int, node: int, item: Any) -> None:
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
def make_heap(items: Any, first: int, size: int) -> None:
    for node in reversed(range(size >> 1)):
        sift_down(items, first, size, node, items[first + node])
