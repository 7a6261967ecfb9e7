"""Sorting triplets by row and then by column, into an order that does not depend on the number of threads."""

from typing import Any, NamedTuple

from treadle._native import lib
from treadle.algorithms.operands import in_groups, raise_faults, scratch
from treadle.algorithms.radix import GROUP
from treadle.algorithms.scan import scan
from treadle.algorithms.sort import sort_pairs
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.launch import launch
from treadle.sparse.row_sort import sort_row, sortable
from treadle.stdlib.language import tid, where
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int32, int64, uint32

_BAD_TRIPLET = "triplet %d has row %d and column %d, which is outside a matrix of %d x %d blocks"
_BAD_COUNT = "`count` is %d, but there are %d triplets"
_LEAST_CHUNK = 1 << 14  # triplets that repay a thread


class Groups(NamedTuple):
    """Sorted triplets. The arrays of triplets end with those that were left out."""

    starts: array  # of each row among the triplets
    offsets: array  # of each row among the distinct blocks
    columns: array
    items: array


def select_rows(
    nrow: int, ncol: int, rows: array, columns: array, nonzero: array | None, count: array | None, failed: array
) -> array:
    """Check the first `count[0]` triplets, and give their rows. The rest, and the zeros of `nonzero`, get `nrow`."""
    if count is not None:
        launch(_check_count, 1, [count, len(rows), failed])
    selected, values = scratch(len(rows), int32, rows.device), rows if nonzero is None else nonzero
    launch(_select, len(rows), [nrow, ncol, rows, columns, values, nonzero is not None, count, selected, failed])
    raise_faults(rows.device)
    return selected


def group_triplets(nrow: int, ncol: int, rows: array, columns: array, items: array) -> Groups:
    """Sort triplets whose rows are from `select_rows`, with an item each."""
    offsets = zeros(nrow + 1, int32, rows.device)
    groups = (_sort_all if rows.device.is_cuda else _sort_each_row)(ncol, rows, columns, items, offsets)
    scan(offsets, offsets, inclusive=False)
    return groups


@kernel
def _check_count(count: array[int], total: int, failed: array[int]) -> None:
    if not 0 <= count[0] <= total:
        failed[0] = 1
        fault_unless(False, ValueError, _BAD_COUNT, count[0], total)


@kernel
def _select(
    nrow: int,
    ncol: int,
    rows: array[Any],
    columns: array[Any],
    values: array[Any],
    prunes: bool,
    count: array[int],
    selected: array[int],
    failed: array[int],
) -> None:
    i = tid()
    row, column = rows[i], columns[i]
    is_given = i < count[0] if count else True
    is_inside = (row >= 0) & (row < nrow) & (column >= 0) & (column < ncol)
    is_kept = is_given & is_inside & (not prunes or values[i] != values.dtype())
    selected[i] = where(is_kept, int(row), nrow)
    if is_given and not is_inside:
        failed[0] = 1
        fault_unless(False, IndexError, _BAD_TRIPLET, i, row, column, nrow, ncol)


# ---- On the CPU: one pass of a radix sort whose digit is the row, after which each row is sorted in the cache. ----


def dealing_threads(total: int, places: int) -> int:
    """The threads that deal out `total` items. Each needs a cursor for each of the `places` that they go to."""
    return max(min(lib.tr_thread_count(), total // max(places, _LEAST_CHUNK)), 1)


def counts_to_cursors(table: array) -> array:
    """Turn each thread's row of counts into where its items go, and give where those of each place start."""
    starts = scratch(table.shape[1], int32, table.device)
    launch(_add_counts, len(starts), [table, starts])
    scan(starts, starts, inclusive=False)
    launch(_write_cursors, len(starts), [table, starts])
    return starts


def _sort_each_row(ncol: int, rows: array, columns: array, items: array, counts: array) -> Groups:
    total, nrow, device = len(rows), len(counts) - 1, rows.device
    threads = dealing_threads(total, nrow)
    chunk, cursors = -(-total // (threads * GROUP)), zeros((threads, nrow + 1), int32, device)
    triplets = [view for each in (rows, columns, items) for view in in_groups(each, GROUP)]
    launch(_count_rows, threads, [*triplets[:2], chunk, cursors])
    starts = counts_to_cursors(cursors)
    groups = Groups(starts, counts, sortable(total, int32, device), sortable(total, items.dtype, device))
    launch(_deal, threads, [*triplets, chunk, cursors, groups.columns, groups.items])
    launch(_sort_row, nrow, [*groups])
    return groups


@helper
def _load_group(groups: Any, index: int) -> Any:
    return [groups[index, k] for k in range(GROUP)]


@helper
def _claim(cursors: Any, row: Any) -> int:
    """Advance a cursor that no other thread has, and give its old place."""
    place = cursors[row]
    cursors[row] = place + 1
    return place


@kernel
def _count_rows(rows: array2d[int], last_rows: array[int], chunk: int, table: array2d[int]) -> None:
    counts = table[tid()]
    for group in range(tid() * chunk, min((tid() + 1) * chunk, len(rows))):
        for row in _load_group(rows, group):
            _claim(counts, uint32(row))
    if tid() == len(table) - 1:
        for i in range(len(last_rows)):
            _claim(counts, last_rows[i])


@kernel
def _add_counts(table: array2d[int], totals: array[int]) -> None:
    total = 0
    for thread in range(len(table)):
        total += table[thread, tid()]
    totals[tid()] = total


@kernel
def _write_cursors(table: array2d[int], starts: array[int]) -> None:
    cursor = starts[tid()]
    for thread in range(len(table)):
        table[thread, tid()], cursor = cursor, cursor + table[thread, tid()]


@helper
def _deal_group(cursors: Any, rows: Any, columns: Any, items: Any, dealt_columns: Any, dealt_items: Any) -> None:
    places = [uint32(_claim(cursors, uint32(row))) for row in rows]
    for k in range(len(rows)):
        dealt_columns[places[k]] = int(columns[k])
    for k in range(len(rows)):
        dealt_items[places[k]] = items[k]


@kernel
def _deal(
    rows: array2d[int],
    last_rows: array[int],
    columns: array2d[Any],
    last_columns: array[Any],
    items: array2d[Any],
    last_items: array[Any],
    chunk: int,
    table: array2d[int],
    dealt_columns: array[int],
    dealt_items: array[Any],
) -> None:
    cursors = table[tid()]
    for group in range(tid() * chunk, min((tid() + 1) * chunk, len(rows))):
        loaded = _load_group(rows, group), _load_group(columns, group), _load_group(items, group)
        _deal_group(cursors, loaded[0], loaded[1], loaded[2], dealt_columns, dealt_items)
    if tid() == len(table) - 1:
        for i in range(len(last_rows)):
            _deal_group(cursors, (last_rows[i],), (last_columns[i],), (last_items[i],), dealt_columns, dealt_items)


@kernel
def _sort_row(starts: array[int], counts: array[int], columns: array[int], items: array[Any]) -> None:
    counts[tid()] = sort_row(columns, items, starts[tid()], starts[tid() + 1])


# ---- On a GPU: a radix sort of all triplets, since sorting a long row would take its one thread too long. ----


def _sort_all(ncol: int, rows: array, columns: array, items: array, counts: array) -> Groups:
    total, nrow, device, shift = len(rows), len(counts) - 1, rows.device, ncol.bit_length()
    keys, order = scratch(2 * total, int64, device), scratch(2 * total, int32, device)
    starts = scratch(nrow + 1, int32, device)
    groups = Groups(starts, counts, scratch(total, int32, device), scratch(total, items.dtype, device))
    launch(_make_keys, total, [rows, columns, nrow, shift, keys, order])
    sort_pairs(keys, order, total, 0, shift + nrow.bit_length())
    launch(_find_starts, nrow + 1, [keys[:total], shift, starts])
    launch(_reorder, total, [order, columns, items, groups.columns, groups.items])
    launch(_count_row, nrow, [*groups[:3]])
    return groups


@kernel
def _make_keys(
    rows: array[int], columns: array[Any], nrow: int, shift: int, keys: array[int64], order: array[int]
) -> None:
    i = tid()
    keys[i] = (int64(rows[i]) << int64(shift)) | where(rows[i] < nrow, int64(columns[i]), 0)
    order[i] = i


@kernel
def _find_starts(keys: array[int64], shift: int, starts: array[int]) -> None:
    starts[tid()] = first_at_least(keys, 0, len(keys), int64(tid()) << int64(shift))


@kernel
def _reorder(
    order: array[int], columns: array[Any], items: array[Any], sorted_columns: array[int], sorted_items: array[Any]
) -> None:
    i = tid()
    sorted_columns[i], sorted_items[i] = int(columns[order[i]]), items[order[i]]


@kernel
def _count_row(starts: array[int], counts: array[int], columns: array[int]) -> None:
    count, previous = 0, -1
    for k in range(starts[tid()], starts[tid() + 1]):
        count, previous = count + int(columns[k] != previous), columns[k]
    counts[tid()] = count
