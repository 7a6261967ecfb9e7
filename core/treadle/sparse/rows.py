"""What kernels do with compressed rows: walking and searching them.

Users can write any numbers into a pattern. So a kernel checks each row's range and each column as it reads them, and
then needs no checks for the elements that they select.
"""

from typing import Any

from treadle.algorithms.unchecked import load
from treadle.frontend.function import func
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int64, uint32

_NO_ROOM = "the sparse result has %d blocks, but there is room for only %d"
_BAD_OFFSETS = "row %d of a sparse matrix has the offsets %d and %d, but they must rise from 0 to at most %d"
_BAD_COLUMN = "block %d of a sparse matrix has column %d, but there are %d"


@helper
def row_range(offsets: Any, row: int64, capacity: int) -> Any:
    """The first block of a row that exists and the one after its last, as int64."""
    first, end = int64(uint32(load(offsets, row))), int64(uint32(load(offsets, row + 1)))
    if first > end or end > int64(capacity):
        fault_unless(False, ValueError, _BAD_OFFSETS, row, int(first), int(end), capacity)
    return first, end


@helper
def column_at(columns: Any, block: int64, ncol: int) -> int64:
    """The column of a block from `row_range`."""
    column = int64(uint32(load(columns, block)))
    if column >= int64(ncol):
        fault_unless(False, IndexError, _BAD_COLUMN, block, int(column), ncol)
    return column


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
