"""The pattern of a product of two matrices: its blocks are counted, and then its columns are written."""

from typing import Any, NamedTuple

from treadle._native import lib
from treadle.algorithms.operands import as_dtype, raise_faults, read_integer, scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.launch import launch
from treadle.sparse.distinct_sort import LANES, table_words
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.product_merges import merge_rows
from treadle.sparse.product_tables import count_rows, fill_kernel
from treadle.sparse.rows import check_room
from treadle.stdlib.language import tid
from treadle.types.numbers import int32, int64, uint64

_LEAST_SHARE = 1 << 10  # blocks that repay a thread
_TABLE_PER_BLOCK = 8  # entries that all the tables may have for each block of the operands
_TURNS = 64  # stretches of rows for each thread


class Product(NamedTuple):
    offsets: array
    columns: array
    values: array | None  # if they came with the pattern


def threads_with_tables(x: BsrMatrix, y: BsrMatrix) -> int:
    """How many threads can each have a table of the columns of `y`, which may be none."""
    blocks = x._capacity + y._capacity
    most = min(lib.tr_thread_count(), 1 + blocks // _LEAST_SHARE) if x.device.is_cpu else 0
    return min(most, _TABLE_PER_BLOCK * blocks // max(y.ncol, 1))


def span_of(nrow: int, threads: int) -> int:
    """The rows in each of the stretches that threads take in turn."""
    return max(nrow // (threads * _TURNS), 1)


def product_pattern(x: BsrMatrix, y: BsrMatrix, room: int | None, failed: array, alpha: Any = None) -> Product:
    """If there are more blocks than `room`, it sets `failed[0]` and the offsets describe none.

    With `alpha`, the values of `alpha * x @ y` come too where that is quicker. They have no derivatives.
    """
    device, patterns, values = x.device, [*x._pattern, *y._pattern], None
    offsets, total = zeros(x.nrow + 1, int32, device), zeros(1, int64, device)
    if threads := threads_with_tables(x, y):
        work = [span_of(x.nrow, threads), zeros((threads, y.ncol), int32, device)]
        launch(count_rows, threads, [*patterns, *work, offsets, total])
    else:
        work = [scratch(x._capacity, int64, device), scratch(x._capacity, int32, device)]
        launch(merge_rows, x.nrow, [*patterns, *work, offsets, None, total, failed])
    launch(check_room, 1, [total, MAX_EXTENT if room is None else room, failed])
    raise_faults(device)
    scan(offsets, offsets, inclusive=False)
    is_bounded = room is not None and device.is_capturing
    allocate, count = (zeros, room or 0) if is_bounded else (scratch, read_integer(total))
    columns = allocate(count, int32, device)

    if count and threads:
        has_values = alpha is not None and x.block_size == y.block_size == 1
        values = allocate(count, x.scalar_type, device) if has_values else None
        work += [scratch((threads, y.ncol + LANES), int32, device)]
        work += [zeros((threads, table_words(y.ncol)), uint64, device)]
        fill_rows = fill_kernel(x.scalar_type if has_values else int32, has_values)
        launch(fill_rows, threads, [*patterns, *work, offsets, columns, failed, *_terms(x, y, alpha, threads, values)])
    elif count:
        launch(merge_rows, x.nrow, [*patterns, *work, offsets, columns, None, failed])
    if is_bounded:
        launch(_clear_if, len(offsets), [offsets, failed])
    return Product(offsets, columns, values)


def _terms(x: BsrMatrix, y: BsrMatrix, alpha: Any, threads: int, values: array | None) -> list[Any]:
    """The arguments that `fill_kernel` needs for values."""
    if values is None:
        return [None, None, 0, None, None]
    sums = zeros((threads, y.ncol), values.dtype, values.device)
    return [as_dtype(x.values, values.dtype), as_dtype(y.values, values.dtype), alpha, sums, values]


@kernel
def _clear_if(offsets: array[int], failed: array[int]) -> None:
    if failed[0]:
        offsets[tid()] = 0
