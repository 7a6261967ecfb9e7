"""Sorting the columns of one row on the CPU, with an item each.

Most rows are short, and comparison sorts then spend their time on mispredicted branches. So each column counts those
that precede it instead, many at once in the SIMD lanes, and goes straight to its place.
"""

import operator
from typing import Any

from treadle.algorithms.operands import scratch
from treadle.algorithms.unchecked import load, store
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.stdlib import traversals
from treadle.stdlib.language import where
from treadle.stdlib.scalar import bit_count
from treadle.stdlib.toolkit import Static, helper, known
from treadle.stdlib.traversals import advance, data_of, peek, poke, sweep
from treadle.types.numbers import int32, int64

_LANES = 8
_MOST_RANKED = 256  # The counting takes quadratic time.
_PADDING = 2**31 - 2  # above every column, and not yet the highest int
_size_of = operator.attrgetter("_size_")


def sortable(count: int, dtype: Any, device: Device) -> array:
    """An uninitialised array for `sort_row`, whose lanes read past the end of a row."""
    return scratch(count + _LANES, dtype, device)[:count]


@helper
def sort_row(columns: Any, items: Any, first: int, end: int) -> int:
    """Gives the number of distinct columns. The range is not checked. `items` has at most 8 bytes each."""
    count, is_sorted = _survey(columns, first, end)
    if is_sorted:
        return count
    if end - first <= _LANES:
        return _sort_by_rank(columns, items, first, end, _LANES)
    if end - first <= _MOST_RANKED:
        return _sort_by_rank(columns, items, first, end, 0)
    _shell_sort(columns, items, first, end)
    return _survey(columns, first, end)[0]


@helper
def _step(lane: Any, row: Any, steps: int) -> Any:
    column, following, is_inside = peek(row, lane, int32), peek(row, lane + 1, int32), int(lane) < steps
    return is_inside & (column != following), is_inside & (column > following)


@helper
def _survey(columns: Any, first: int, end: int) -> Any:
    """How many runs of equal columns there are, and whether they rise."""
    count, falls = int(first < end), 0
    for start in range(first, end - 1, _LANES):
        changes, drops = sweep(_LANES, "bits bits", _step, advance(data_of(columns), start, 4), end - 1 - start)
        count, falls = count + bit_count(changes), falls | drops
    return count, falls == 0


@helper
def _load(lane: Any, row: Any, size: int, columns: Any, ranks: Any, start: int) -> None:
    k = int64(start) + lane
    poke(columns, k, where(int(k) < size, peek(row, k, int32), _PADDING))
    poke(ranks, k, 0)


@helper
def _count_preceding(lane: Any, columns: Any, ranks: Any, start: int, others: int) -> None:
    k = int64(start) + lane
    column, rank, lead = peek(columns, k, int32), peek(ranks, k, int32), int(k) - others
    for j in range(_LANES):
        rank += int(peek(advance(columns, others, 4), j, int32) < column + int(j < lead))  # Ties keep their order.
    poke(ranks, k, rank)


@helper
def _collect(lane: Any, ranks: Any, source: Any, target: Any, dtype: Any) -> None:
    """Each place looks for its value. A store to a computed address would hold up the loads of the next row."""
    value = dtype()
    for j in range(_LANES):
        value = where(peek(ranks, j, int32) == int(lane), peek(source, j, dtype), value)
    poke(target, lane, value)


@helper
def _sort_by_rank(columns: Any, items: Any, first: int, end: int, bound: Static[int]) -> int:
    """`bound` is `_LANES` for a row that fits in them, which turns the loops into straight code, and otherwise 0."""
    size, row = end - first, advance(data_of(columns), first, 4)
    padded, ranks = traversals.scratch(4 * _MOST_RANKED), traversals.scratch(4 * _MOST_RANKED)
    ranked_columns, ranked_items = traversals.scratch(4 * _MOST_RANKED), traversals.scratch(8 * _MOST_RANKED)
    for start in range(0, bound if bound else size, _LANES):
        sweep(_LANES, "", _load, row, size, padded, ranks, start)
    for start in range(0, bound if bound else size, _LANES):
        for others in range(0, bound if bound else size, _LANES):
            sweep(_LANES, "", _count_preceding, padded, ranks, start, others)
    if bound:
        source = advance(data_of(items), first, known(_size_of, items.dtype()))
        sweep(_LANES, "", _collect, ranks, padded, ranked_columns, int32)
        sweep(_LANES, "", _collect, ranks, source, ranked_items, items.dtype)
    else:
        for k in range(int64(0), int64(size)):
            poke(ranked_columns, peek(ranks, k, int32), peek(padded, k, int32))
            poke(ranked_items, peek(ranks, k, int32), load(items, int64(first) + k))
    count, previous = 0, -1
    for k in range(int64(0), int64(size)):
        column = peek(ranked_columns, k, int32)
        count, previous = count + int(column != previous), column
        store(columns, int64(first) + k, column)
        store(items, int64(first) + k, peek(ranked_items, k, items.dtype))
    return count


@helper
def _shell_sort(columns: Any, items: Any, first: int, end: int) -> None:
    """With Sedgewick's gaps, which bound the time by n^(4/3). It needs no scratch space."""
    level = 0
    while 4 << 2 * level < (end - first) >> 1:
        level += 1
    for k in range(level, -1, -1):
        gap = (1 << 2 * k) + (3 << k >> 1) + 1 if k else 1
        for i in range(first + gap, end):
            column, place = columns[i], i
            while place - gap >= first and columns[place - gap] > column:
                columns[place] = columns[place - gap]
                items[place], items[place - gap] = items[place - gap], items[place]
                place -= gap
            columns[place] = column
