"""Sorting the distinct columns of one row on the CPU, without the mispredicted branches of a comparison sort.

Each of a few columns counts the lower ones, in the SIMD lanes. Many set their bits in a table, which is then read in
order. A summary has a bit for each word of that table.
"""

from typing import Any

from treadle.algorithms.unchecked import load, store
from treadle.stdlib import traversals
from treadle.stdlib.scalar import bit_count
from treadle.stdlib.toolkit import helper
from treadle.stdlib.traversals import peek, poke, sweep
from treadle.types.numbers import int32, int64, uint64

LANES = 16
_FEW = 32  # columns


def table_words(ncol: int) -> int:
    """The length of a table of bits with its summary."""
    return (ncol >> 6) + (ncol >> 12) + 2


@helper
def sort_distinct(found: Any, count: int64, bits: Any, ncol: int, columns: Any, first: int64) -> None:
    """Write `found[:count]` to `columns` from `first` on, unchecked. `found` has `LANES` more elements."""
    if count <= _FEW:
        _place_by_rank(found, count, columns, first)
        return
    low, high = ncol, 0
    for k in range(int64(0), count):
        low, high = min(low, load(found, k)), max(high, load(found, k))
    if int64(high - low) >> 12 > count * count // LANES:  # Reading the summary would take longer.
        _place_by_rank(found, count, columns, first)
    else:
        _place_by_bits(found, count, bits, int64(ncol >> 6) + 1, int64(low), int64(high), columns, first)


@helper
def _begin(lane: int64, ranks: Any, own: Any, found: Any, start: int64) -> None:
    poke(ranks, lane, 0)
    poke(own, lane, load(found, start + lane))


@helper
def _count_if_lower(lane: int64, ranks: Any, own: Any, other: int) -> None:
    poke(ranks, lane, peek(ranks, lane, int32) + int(other < peek(own, lane, int32)))


@helper
def _copy(lane: int64, target: Any, source: Any) -> None:
    poke(target, lane, peek(source, lane, int32))


@helper
def _place_by_rank(found: Any, count: int64, columns: Any, first: int64) -> None:
    ranks, own, places = [traversals.scratch(4 * LANES) for _ in range(3)]
    for start in range(int64(0), count, int64(LANES)):
        sweep(LANES, "", _begin, ranks, own, found, start)
        for k in range(int64(0), count):
            sweep(LANES, "", _count_if_lower, ranks, own, load(found, k))
        sweep(LANES, "", _copy, places, ranks)  # Ranks stay in registers only if no computed index reads them.
        for k in range(start, min(start + LANES, count)):
            store(columns, first + int64(peek(places, k - start, int32)), load(found, k))


@helper
def _set_bit(bits: Any, first_word: int64, bit: int64) -> None:
    word = first_word + (bit >> 6)
    store(bits, word, load(bits, word) | (uint64(1) << uint64(bit)))  # Shift counts are taken modulo the width.


@helper
def _take_word(bits: Any, index: int64) -> uint64:
    word = load(bits, index)
    store(bits, index, uint64(0))
    return word


@helper
def _lowest_bit(word: uint64) -> int64:
    return int64(bit_count(~word & (word - 1)))


@helper
def _place_by_bits(
    found: Any, count: int64, bits: Any, summary: int64, low: int64, high: int64, columns: Any, place: int64
) -> None:
    for k in range(int64(0), count):
        _set_bit(bits, 0, int64(load(found, k)))
        _set_bit(bits, summary, int64(load(found, k)) >> 6)
    for group in range(low >> 12, (high >> 12) + 1):
        words = _take_word(bits, summary + group)
        while words != 0:
            index, words = (group << 6) + _lowest_bit(words), words & (words - 1)
            word = _take_word(bits, index)
            while word != 0:
                store(columns, place, int((index << 6) + _lowest_bit(word)))
                place, word = place + 1, word & (word - 1)
