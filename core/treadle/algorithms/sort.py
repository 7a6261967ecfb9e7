"""Stable radix sort, from the lowest digit up.

In each pass a thread owns a chunk of the keys. It counts its digits, a scan turns all counts into positions, and it
moves its pairs there in order.
"""

import functools
import itertools
from typing import Any

from treadle.algorithms.linear import gather, is_differentiated
from treadle.algorithms.operands import Operands, in_groups, scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import array2d
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.constructors import zeros
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import helper
from treadle.types import scalars
from treadle.types.composites import vector
from treadle.types.describe import type_name

KEY_TYPES = (scalars.int32, scalars.uint32, scalars.float32, scalars.int64, scalars.uint64, scalars.float64)
_WORDS: dict[int, Any] = {4: scalars.int32, 8: scalars.int64}

# Pairs move in groups, with all loads first. Many processors hold a load until earlier stores have their addresses.
GROUP = 8
# The most bits in a digit, and the groups in a chunk. A GPU needs many threads, which have little memory each.
_ON_CPU, _ON_GPU = (8, 1 << 13), (6, 1 << 4)


def radix_sort_pairs(keys: Any, values: Any, count: int, begin_bit: int = 0, end_bit: int | None = None) -> None:
    """Sort the first `count` keys in ascending order, and move the values with them. Equal keys keep their order.

    Both arrays need `2 * count` elements, of which the second half is scratch space. Keys are 32 or 64-bit integers or
    floats, and values any type of 4 or 8 bytes. Only the keys' bits from `begin_bit` to below `end_bit` are compared.
    """
    operands = Operands("radix_sort_pairs")
    keys, values, count = checked_pairs(operands, keys, values, count)
    width = 8 * keys.dtype._size_
    end_bit = width if end_bit is None else operands.count("end_bit", end_bit, width)
    begin_bit = operands.count("begin_bit", begin_bit, end_bit)
    if is_differentiated(keys) or is_differentiated(values):  # Gradients follow the pairs.
        order = sorting_order(keys[:count], begin_bit, end_bit)[:count]
        for each in keys[:count], values[:count]:
            gather(each, each, order)
    else:
        sort_pairs(keys, values, count, begin_bit, end_bit)


def checked_pairs(operands: Operands, keys: Any, values: Any, count: Any) -> tuple[array, array, int]:
    """The parts of `keys` and `values` that a sort uses, and `count`."""
    keys = operands.array("keys", keys, ndim=1, written=True)
    values = operands.array("values", values, ndim=1, written=True)
    count = operands.count("count", count)
    operands.check_dtype("keys", keys, KEY_TYPES)
    if values.dtype._size_ not in _WORDS:
        raise TypeError(f"{operands.what('values')} must have elements of 4 or 8 bytes, not {type_name(values.dtype)}")
    for name, each in ("keys", keys), ("values", values):
        operands.check_room(name, each, 2 * count, "twice `count`, since the second half is scratch space")
    keys, values = keys[: 2 * count], values[: 2 * count]
    operands.check_apart(keys=keys, values=values)
    return keys, values, count


def _as_words(a: array) -> array:
    """A view of the bits of 4 or 8-byte elements, so that a few kernels serve every dtype."""
    size = a.dtype._size_
    return a._view(_WORDS[size], a.shape, a.strides)


def sort_pairs(keys: array, values: array, count: int, begin_bit: int, end_bit: int) -> None:
    """`radix_sort_pairs` without checks."""
    if count < 2 or begin_bit == end_bit:
        return
    most_bits, chunk = _ON_GPU if keys.device.is_cuda else _ON_CPU
    count_digits, move_pairs = _kernels(1 << most_bits)
    passes, chunks = -((begin_bit - end_bit) // most_bits), -(-count // (chunk * GROUP))
    edges = [begin_bit + (end_bit - begin_bit) * k // passes for k in range(passes + 1)]
    flips = _flips(keys.dtype)
    here, there = ([_as_words(a[start : start + count]) for a in (keys, values)] for start in (0, count))
    table = scratch(chunks << most_bits, scalars.int32, keys.device)
    with paused():
        for shift, stop in itertools.pairwise(edges):
            counts = table[: chunks << (stop - shift)]
            by_digit = counts.reshape((-1, chunks))
            pairs = [*in_groups(here[0], GROUP), *in_groups(here[1], GROUP)]
            launch(count_digits, chunks, [*pairs[:2], chunk, flips, shift, by_digit])
            scan(counts, counts, inclusive=False)
            launch(move_pairs, chunks, [*pairs, chunk, flips, shift, by_digit, *there])
            here, there = there, here
        if passes % 2:
            for target, source in zip(there, here, strict=True):
                copy(target, source)


def sorting_order(keys: array, begin_bit: int, end_bit: int) -> array:
    """The indices of the keys in sorted order, followed by as much scratch space."""
    count = len(keys)
    with paused():
        moved, order = scratch(2 * count, keys.dtype, keys.device), counting(2 * count, keys.device)
        copy(moved, keys)
        sort_pairs(moved, order, count, begin_bit, end_bit)
    return order


def counting(length: int, device: Device, most: int = MAX_EXTENT) -> array:
    """0, 1, 2 and so on, but none above `most`."""
    numbers = scratch(length, scalars.int32, device)
    launch(_count_up, length, [numbers, most])
    return numbers


@kernel
def _count_up(numbers: array[int], most: int) -> None:
    numbers[tid()] = min(tid(), most)


@functools.cache
def _flips(dtype: Any) -> Any:
    """The bits to flip in every key, and also in negative ones, for keys to order as unsigned integers do."""
    word, lowest = _WORDS[dtype._size_], -(1 << (8 * dtype._size_ - 1))
    kind = dtype._numpy_.kind
    return vector(2, word)(0 if kind == "u" else lowest, ~lowest if kind == "f" else 0)


@helper
def _digit(key: Any, flips: Any, shift: int, mask: int) -> int:
    always, if_negative = flips
    # Shift counts are taken modulo the width, so 63 spreads the sign at both widths.
    return int((key ^ always ^ (if_negative & (key >> 63))) >> type(key)(shift)) & mask


@helper
def load_group(groups: Any, index: int) -> Any:
    return [groups[index, k] for k in range(GROUP)]


@helper
def _count(counts: Any, keys: Any, flips: Any, shift: int, mask: int) -> None:
    for digit in [_digit(key, flips, shift, mask) for key in keys]:
        counts[digit] += 1


@helper
def claim(places: Any, digit: Any) -> int:
    """Advance a cursor that no other thread has, and give its old place."""
    place = places[digit]
    places[digit] = place + 1
    return place


@helper
def _move(places: Any, keys: Any, values: Any, flips: Any, shift: int, mask: int, targets: Any) -> None:
    claimed = [claim(places, digit) for digit in [_digit(key, flips, shift, mask) for key in keys]]
    for k in range(len(keys)):
        targets[0][claimed[k]] = keys[k]
    for k in range(len(keys)):
        targets[1][claimed[k]] = values[k]


@functools.cache
def _kernels(radix: int) -> tuple[Kernel, Kernel]:
    """The two halves of a pass, for digits below `radix`.

    The table has a row for each digit and a column for each thread. The last thread takes the keys after the groups.
    """

    @kernel
    def count_digits(
        keys: array2d[Any], last_keys: array[Any], chunk: int, flips: Any, shift: int, table: array2d[int]
    ) -> None:
        counts = zeros(radix, dtype=int)
        mask, first = (len(table) - 1) & (radix - 1), tid() * chunk
        for group in range(first, min(first + chunk, len(keys))):
            _count(counts, load_group(keys, group), flips, shift, mask)
        if tid() == table.shape[1] - 1:
            for i in range(len(last_keys)):
                _count(counts, (last_keys[i],), flips, shift, mask)
        for digit in range(len(table)):
            table[digit, tid()] = counts[digit]

    @kernel
    def move_pairs(
        keys: array2d[Any],
        last_keys: array[Any],
        values: array2d[Any],
        last_values: array[Any],
        chunk: int,
        flips: Any,
        shift: int,
        table: array2d[int],
        moved_keys: array[Any],
        moved_values: array[Any],
    ) -> None:
        places = zeros(radix, dtype=int)
        mask, first, targets = (len(table) - 1) & (radix - 1), tid() * chunk, (moved_keys, moved_values)
        for digit in range(len(table)):
            places[digit] = table[digit, tid()]
        for group in range(first, min(first + chunk, len(keys))):
            _move(places, load_group(keys, group), load_group(values, group), flips, shift, mask, targets)
        if tid() == table.shape[1] - 1:
            for i in range(len(last_keys)):
                _move(places, (last_keys[i],), (last_values[i],), flips, shift, mask, targets)

    return count_digits, move_pairs
