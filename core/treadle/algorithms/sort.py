"""Stable radix sort, from the lowest digit up.

In each pass a thread owns a chunk of the keys. It counts its digits, a scan turns all counts into positions, and it
moves its pairs there in order.
"""

import functools
import itertools
from typing import Any

from treadle.algorithms.linear import gather, has_floats
from treadle.algorithms.operands import Operands, scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import array2d
from treadle.runtime.launch import launch
from treadle.runtime.recording import current_tape, paused
from treadle.stdlib.constructors import zeros
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import helper
from treadle.types import scalars
from treadle.types.describe import type_name

KEY_TYPES = (scalars.int32, scalars.uint32, scalars.float32, scalars.int64, scalars.uint64, scalars.float64)
_WORDS: dict[int, Any] = {4: scalars.int32, 8: scalars.int64}

# The most bits in a digit, and the keys in a chunk. A GPU needs many threads, which have little memory each.
_ON_CPU, _ON_GPU = (11, 1 << 17), (6, 1 << 7)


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
    if current_tape() and (has_floats(keys) or has_floats(values)):  # Gradients follow the pairs.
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
    passes, chunks = -((begin_bit - end_bit) // most_bits), -(-count // chunk)
    edges = [begin_bit + (end_bit - begin_bit) * k // passes for k in range(passes + 1)]
    flips = _flips(keys.dtype)
    here, there = ([_as_words(a[start : start + count]) for a in (keys, values)] for start in (0, count))
    table = scratch(chunks << most_bits, scalars.int32, keys.device)
    with paused():
        for shift, stop in itertools.pairwise(edges):
            counts = table[: chunks << (stop - shift)]
            by_digit = counts.reshape((-1, chunks))
            launch(count_digits, chunks, [here[0], chunk, *flips, shift, by_digit])
            scan(counts, counts, inclusive=False)
            launch(move_pairs, chunks, [*here, chunk, *flips, shift, by_digit, *there])
            here, there = there, here
        if passes % 2:
            for target, source in zip(there, here, strict=True):
                copy(target, source)


def sorting_order(keys: array, begin_bit: int, end_bit: int) -> array:
    """The indices of the keys in sorted order, followed by as much scratch space."""
    count = len(keys)
    moved, order = (scratch(2 * count, dtype, keys.device) for dtype in (keys.dtype, scalars.int32))
    with paused():
        copy(moved, keys)
        launch(_count_up, count, [order])
        sort_pairs(moved, order, count, begin_bit, end_bit)
    return order


@kernel
def _count_up(numbers: array[int]) -> None:
    numbers[tid()] = tid()


@functools.cache
def _flips(dtype: Any) -> tuple[Any, Any]:
    """The bits to flip in every key, and also in negative ones, for keys to order as unsigned integers do."""
    word, lowest = _WORDS[dtype._size_], -(1 << (8 * dtype._size_ - 1))
    kind = dtype._numpy_.kind
    return word(0 if kind == "u" else lowest), word(~lowest if kind == "f" else 0)


@helper
def _digit(key: Any, always: Any, if_negative: Any, shift: int) -> int:
    # Shift counts are taken modulo the width, so this one spreads the sign at both widths.
    return int((key ^ always ^ (if_negative & (key >> 63))) >> type(key)(shift))


@functools.cache
def _kernels(radix: int) -> tuple[Kernel, Kernel]:
    """The two halves of a pass, for digits below `radix`. The table has a row for each digit of this pass."""

    @kernel
    def count_digits(
        keys: array[Any], chunk: int, always: Any, if_negative: Any, shift: int, table: array2d[int]
    ) -> None:
        counts, mask = zeros(radix, dtype=int), (len(table) - 1) & (radix - 1)
        first = tid() * chunk
        for i in range(first, first + min(chunk, len(keys) - first)):
            counts[_digit(keys[i], always, if_negative, shift) & mask] += 1
        for digit in range(len(table)):
            table[digit, tid()] = counts[digit]

    @kernel
    def move_pairs(
        keys: array[Any],
        values: array[Any],
        chunk: int,
        always: Any,
        if_negative: Any,
        shift: int,
        table: array2d[int],
        moved_keys: array[Any],
        moved_values: array[Any],
    ) -> None:
        places, mask = zeros(radix, dtype=int), (len(table) - 1) & (radix - 1)
        for digit in range(len(table)):
            places[digit] = table[digit, tid()]
        first = tid() * chunk
        for i in range(first, first + min(chunk, len(keys) - first)):
            key, value = keys[i], values[i]
            digit = _digit(key, always, if_negative, shift) & mask
            place = places[digit]
            places[digit] = place + 1
            moved_keys[place], moved_values[place] = key, value

    return count_digits, move_pairs
