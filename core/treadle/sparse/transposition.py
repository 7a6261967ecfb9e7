"""Transposing on the CPU: one pass of a counting sort by column, after which the new rows are in order as they are."""

from typing import Any

from treadle.algorithms.linear import has_floats
from treadle.algorithms.operands import as_dtype, raise_faults, read_integer, scratch
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.grouping import counts_to_cursors, dealing_threads
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.rows import column_at, row_range
from treadle.stdlib.language import tid
from treadle.stdlib.linalg import transpose
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import helper, known
from treadle.types.numbers import int32, int64, uint32


def transposed_by_counting(A: BsrMatrix, dtype: Any) -> BsrMatrix | None:
    """The transpose, without derivatives and not in a graph. None if the columns of a row do not rise."""
    device, nnz = A.device, A._bound()
    threads = dealing_threads(nnz, A.ncol)
    columns, values = scratch(nnz, int32, device), scratch(nnz, dtype, device)
    with paused():
        table, is_irregular = zeros((threads, A.ncol + 1), int32, device), zeros(1, int32, device)
        launch(_count_columns, threads, [*A._pattern, nnz, table])
        offsets = counts_to_cursors(table)
        blocks = A._matrices if dtype._shape_ else as_dtype(A.values, dtype)
        launch(_deal_blocks, threads, [*A._pattern, blocks, table, columns, values, is_irregular])
    raise_faults(device)
    if read_integer(is_irregular) or read_integer(offsets, A.ncol) != nnz:
        return None
    values.requires_grad = has_floats(values) and A.requires_grad
    return BsrMatrix(A.ncol, A.nrow, offsets, columns, values)


@helper
def _first_row(offsets: Any, nnz: int, thread: int, threads: int) -> int64:
    """Threads get about as many blocks each."""
    nrow = len(offsets) - 1
    share = int(int64(nnz) * int64(thread) // int64(threads))
    return int64(nrow if thread == threads else first_at_least(offsets, 0, nrow, share))


@kernel
def _count_columns(offsets: array[int], columns: array[int], nnz: int, table: array2d[int]) -> None:
    counts = table[tid()]
    first = load(offsets, _first_row(offsets, nnz, tid(), len(table)))
    end = load(offsets, _first_row(offsets, nnz, tid() + 1, len(table)))
    for block in range(int64(max(first, 0)), int64(min(end, nnz))):
        column = column_at(columns, block, len(counts) - 1)
        store(counts, column, load(counts, column) + 1)


@helper
def _flipped(block: Any) -> Any:
    return transpose(block) if known(_is_matrix, block) else block


def _is_matrix(dtype: Any) -> bool:
    return bool(dtype._shape_)


@kernel
def _deal_blocks(
    offsets: array[int],
    columns: array[int],
    blocks: array[Any],
    table: array2d[int],
    new_columns: array[int],
    new_blocks: array[Any],
    is_irregular: array[int],
) -> None:
    cursors, nnz = table[tid()], len(new_columns)
    for row in range(_first_row(offsets, nnz, tid(), len(table)), _first_row(offsets, nnz, tid() + 1, len(table))):
        (first, end), previous = row_range(offsets, row, nnz), int64(-1)
        for block in range(first, end):
            column = column_at(columns, block, len(cursors) - 1)
            place = load(cursors, column)
            if column <= previous or uint32(place) >= uint32(nnz):
                is_irregular[0] = 1
                return
            store(cursors, column, place + 1)
            store(new_columns, uint32(place), int(row))
            store(new_blocks, uint32(place), _flipped(load(blocks, block)))
            previous = column
