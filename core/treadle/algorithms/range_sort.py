"""A stable sort of a range of pairs by one CPU thread, which suits what fits in its cache.

The second halves of the keys and values are scratch space, and a range uses the same places there as in the first.
"""

from typing import Any

from treadle.algorithms.radix import count_digits, move_pairs, ordered
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.stdlib import traversals
from treadle.stdlib.constructors import zeros
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import helper
from treadle.stdlib.traversals import peek, poke, sweep
from treadle.types.numbers import int32, int64

_LANES = 8
_MOST_RANKED = 96  # Ranking takes quadratic time.
_DIGIT_BITS = 8
_RADIX = 1 << _DIGIT_BITS


@kernel
def sort_ranges(
    keys: array[Any], values: array[Any], order: Any, starts: array[int], ends: array[int], failed: array[int]
) -> None:
    """Each thread sorts a range, unless `failed[0]` is set. Without ranges, one thread sorts the first half."""
    half = int64(min(len(keys), len(values)) >> 1)
    first, end = int64(0), half
    if starts:
        first, end = max(int64(starts[tid()]), 0), min(int64(ends[tid()]), half)
        if failed[0]:
            return
    if end - first > _MOST_RANKED:
        _sort_by_digits(keys, values, first, end, half, order)
    elif end - first > 1:
        _sort_by_rank(keys, values, first, end, half, order)


@helper
def _copy_range(keys: Any, values: Any, first: int64, end: int64, distance: int64) -> None:
    for i in range(first, end):
        store(keys, i + distance, load(keys, i))
        store(values, i + distance, load(values, i))


# ---- Few pairs: each key counts those that precede it, in the SIMD lanes. There are no branches to mispredict. ----


@helper
def _clear(lane: int64, ranks: Any) -> None:
    poke(ranks, lane, 0)


@helper
def _count_if_before(lane: int64, ranks: Any, sortable: Any, start: int64, other: Any, lead: int) -> None:
    own = peek(sortable, start + lane, type(other))
    poke(ranks, lane, peek(ranks, lane, int32) + int((other < own) | ((other == own) & (lead < int(lane)))))


@helper
def _keep(lane: int64, places: Any, start: int64, ranks: Any) -> None:
    poke(places, start + lane, peek(ranks, lane, int32))


@helper
def _sort_by_rank(keys: Any, values: Any, first: int64, end: int64, half: int64, order: Any) -> None:
    size, word = end - first, keys.dtype
    sortable, places = traversals.scratch(8 * _MOST_RANKED), traversals.scratch(4 * _MOST_RANKED)
    ranks = traversals.scratch(4 * _LANES)
    for k in range(int64(0), size):
        poke(sortable, k, ordered(load(keys, first + k), order) ^ (word(1) << 63))  # for signed comparisons
    for start in range(int64(0), size, int64(_LANES)):
        sweep(_LANES, "", _clear, ranks)
        for k in range(int64(0), size):
            sweep(_LANES, "", _count_if_before, ranks, sortable, start, peek(sortable, k, word), int(k - start))
        sweep(_LANES, "", _keep, places, start, ranks)
    _copy_range(keys, values, first, end, half)
    for k in range(int64(0), size):
        place = first + int64(peek(places, k, int32))
        store(keys, place, load(keys, half + first + k))
        store(values, place, load(values, half + first + k))


# ---- More: a radix sort, which leaves out the digits that are the same in all keys. ----


@helper
def _differing_bits(keys: Any, first: int64, end: int64, order: Any) -> Any:
    bits, reference = keys.dtype(0), ordered(load(keys, first), order)
    for i in range(first, end):
        bits |= ordered(load(keys, i), order) ^ reference
    return bits


@helper
def _sort_by_digits(keys: Any, values: Any, first: int64, end: int64, half: int64, order: Any) -> None:
    unsorted, shift = _differing_bits(keys, first, end, order), 0
    here, there = int64(0), half
    while unsorted != 0:
        while (unsorted >> keys.dtype(shift)) & 1 == 0:
            shift += 1
        places = zeros(_RADIX, dtype=int)
        count_digits(places, keys, first + here, end + here, order, shift, _RADIX - 1)
        place, digit = int(first + there), 0
        while digit < _RADIX:  # A `for` would be unrolled.
            places[digit], place, digit = place, place + places[digit], digit + 1
        move_pairs(places, keys, values, first + here, end + here, order, shift, _RADIX - 1)
        unsorted &= ~(keys.dtype(_RADIX - 1) << keys.dtype(shift))
        here, there = there, here
    if here != 0:
        _copy_range(keys, values, first + half, end + half, -half)
