"""What one thread does in a pass of a radix sort: count the digits of a range of keys, and move its pairs.

Keys and values are seen as integers of their size, so that a few kernels serve every dtype.
"""

import functools
from typing import Any

from treadle.algorithms.operands import as_dtype
from treadle.algorithms.unchecked import load, store
from treadle.runtime.array import array
from treadle.stdlib import traversals
from treadle.stdlib.toolkit import helper
from treadle.stdlib.traversals import peek, poke, sweep
from treadle.types import scalars
from treadle.types.composites import vector
from treadle.types.numbers import int32, int64, uint32

WORDS: dict[int, Any] = {4: scalars.int32, 8: scalars.int64}
# Pairs move in groups, with all loads first. Many processors hold a load until earlier stores have their addresses.
GROUP = 8


def as_words(a: array) -> array:
    return as_dtype(a, WORDS[a.dtype._size_])


@functools.cache
def order_of(dtype: Any, begin_bit: int, end_bit: int) -> Any:
    """Three masks: the bits to flip in every key, those to flip in negative ones too, and those that are compared."""
    word, lowest = WORDS[dtype._size_], -(1 << (8 * dtype._size_ - 1))
    kind, compared = dtype._numpy_.kind, (1 << end_bit) - (1 << begin_bit)
    signed = compared + 2 * lowest if compared >= -lowest else compared
    return vector(3, word)(0 if kind == "u" else lowest, ~lowest if kind == "f" else 0, signed)


@helper
def ordered(key: Any, order: Any) -> Any:
    """The bits of a key that are compared. As unsigned integers, these are in the order of the keys."""
    always, if_negative, compared = order
    return (key ^ always ^ (if_negative & (key >> 63))) & compared  # Shift counts are taken modulo the width.


@helper
def _digit(key: Any, order: Any, shift: int, mask: int) -> int:
    return int(ordered(key, order) >> type(key)(shift)) & mask


@helper
def _note_digit(lane: int64, digits: Any, keys: Any, start: int64, order: Any, shift: int, mask: int) -> None:
    poke(digits, lane, _digit(load(keys, start + lane), order, shift, mask))


@helper
def _group_of_digits(keys: Any, start: int64, order: Any, shift: int, mask: int) -> Any:
    digits = traversals.scratch(4 * GROUP)
    sweep(GROUP, "", _note_digit, digits, keys, start, order, shift, mask)
    return [peek(digits, k, int32) for k in range(GROUP)]


@helper
def _claim(places: Any, digit: int) -> int:
    place = load(places, uint32(digit))
    store(places, uint32(digit), place + 1)
    return place


@helper
def count_digits(counts: Any, keys: Any, first: int64, end: int64, order: Any, shift: int, mask: int) -> None:
    """Add to `counts`, which is longer than `mask`. The range is not checked."""
    rest = end - ((end - first) & (GROUP - 1))
    for start in range(first, rest, int64(GROUP)):
        for digit in _group_of_digits(keys, start, order, shift, mask):
            _claim(counts, digit)
    for i in range(rest, end):
        _claim(counts, _digit(load(keys, i), order, shift, mask))


@helper
def _move(places: Any, digits: Any, keys: Any, values: Any, start: int64) -> None:
    pairs = [(load(keys, start + k), load(values, start + k)) for k in range(len(digits))]
    claimed = [uint32(_claim(places, digit)) for digit in digits]
    for k in range(len(digits)):  # Checked, since another thread may have changed the keys after they were counted.
        keys[claimed[k]] = pairs[k][0]
    for k in range(len(digits)):
        store(values, claimed[k], pairs[k][1])


@helper
def move_pairs(
    places: Any, keys: Any, values: Any, first: int64, end: int64, order: Any, shift: int, mask: int
) -> None:
    """Move each pair of a range to the next of the `places` for its digit, elsewhere in two arrays of one length."""
    rest = end - ((end - first) & (GROUP - 1))
    for start in range(first, rest, int64(GROUP)):
        _move(places, _group_of_digits(keys, start, order, shift, mask), keys, values, start)
    for i in range(rest, end):
        _move(places, (_digit(load(keys, i), order, shift, mask),), keys, values, i)
