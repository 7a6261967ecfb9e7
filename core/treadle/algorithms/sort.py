"""Stable radix sort, from the lowest digit up.

In each pass a thread owns a chunk of the keys. It counts its digits, a scan turns all counts into positions, and it
moves its pairs there in order. On the CPU, a short array has one thread for all of that (`range_sort.py`).
"""

import functools
from typing import Any

from treadle.algorithms.linear import gather, is_differentiated
from treadle.algorithms.operands import Operands, first_of, read_integer, scratch
from treadle.algorithms.radix import WORDS, as_words, count_digits, move_pairs, order_of, ordered
from treadle.algorithms.range_sort import sort_ranges
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.atomics import atomic_or
from treadle.stdlib.constructors import zeros as local_zeros
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import helper
from treadle.types import scalars
from treadle.types.describe import type_name
from treadle.types.numbers import int64

KEY_TYPES = (scalars.int32, scalars.uint32, scalars.float32, scalars.int64, scalars.uint64, scalars.float64)

# The most bits in a digit, and the keys in a chunk. A GPU needs many threads, which have little memory each.
_ON_CPU, _ON_GPU = (8, 1 << 16), (6, 1 << 7)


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
    if values.dtype._size_ not in WORDS:
        raise TypeError(f"{operands.what('values')} must have elements of 4 or 8 bytes, not {type_name(values.dtype)}")
    for name, each in ("keys", keys), ("values", values):
        operands.check_room(name, each, 2 * count, "twice `count`, since the second half is scratch space")
    keys, values = first_of(keys, 2 * count), first_of(values, 2 * count)
    operands.check_apart(keys=keys, values=values)
    return keys, values, count


def sort_pairs(keys: array, values: array, count: int, begin_bit: int, end_bit: int) -> None:
    """`radix_sort_pairs` without checks."""
    if count < 2 or begin_bit == end_bit:
        return
    order = order_of(keys.dtype, begin_bit, end_bit)
    keys, values = as_words(first_of(keys, 2 * count)), as_words(first_of(values, 2 * count))
    with paused():
        if keys.device.is_cpu and count <= _ON_CPU[1]:
            launch(sort_ranges, 1, [keys, values, order, None, None, None])
        else:
            _sort_in_chunks(keys, values, order, *_bits_to_sort(keys, order, begin_bit, end_bit))


def _bits_to_sort(keys: array, order: Any, begin_bit: int, end_bit: int) -> tuple[int, int]:
    """Where the host need not wait to find out, it leaves out the low and high bits that are the same in all keys."""
    if not keys._is_idle:
        return begin_bit, end_bit
    found = zeros(1, keys.dtype, keys.device)
    launch(_find_differing_bits, len(keys) // 2, [keys, order, found])
    bits = read_integer(found) % (1 << end_bit)
    return ((bits & -bits).bit_length() - 1, bits.bit_length()) if bits else (0, 0)


def _sort_in_chunks(keys: array, values: array, order: Any, begin_bit: int, end_bit: int) -> None:
    most_bits, chunk = _ON_GPU if keys.device.is_cuda else _ON_CPU
    count_chunks, move_chunks = _kernels(1 << most_bits)
    count, passes = len(keys) // 2, -((begin_bit - end_bit) // most_bits)
    chunks = -(-count // chunk)
    table = scratch(chunks << most_bits, scalars.int32, keys.device)
    here, there = 0, count
    for k in range(passes):
        shift, stop = (begin_bit + (end_bit - begin_bit) * edge // passes for edge in (k, k + 1))
        counts = table[: chunks << (stop - shift)]
        by_digit = counts.reshape((-1, chunks))
        launch(count_chunks, chunks, [keys, here, chunk, order, shift, by_digit])
        scan(counts, counts, inclusive=False)
        launch(move_chunks, chunks, [keys, values, here, there, chunk, order, shift, by_digit])
        here, there = there, here
    if here:
        for each in keys, values:
            copy(each[:count], each[count:])


def numbered_keys(keys: array) -> tuple[array, array]:
    """A copy of the keys and their indices, each followed by as much scratch space. Call it under `paused()`."""
    moved = scratch(2 * len(keys), keys.dtype, keys.device)
    copy(moved, keys)
    return moved, counting(len(moved), keys.device)


def sorting_order(keys: array, begin_bit: int, end_bit: int) -> array:
    """The indices of the keys in sorted order, followed by as much scratch space."""
    with paused():
        moved, order = numbered_keys(keys)
        sort_pairs(moved, order, len(keys), begin_bit, end_bit)
    return order


def counting(length: int, device: Device, most: int = MAX_EXTENT) -> array:
    """0, 1, 2 and so on, but none above `most`."""
    numbers = scratch(length, scalars.int32, device)
    launch(_count_up, length, [numbers, most])
    return numbers


@kernel
def _count_up(numbers: array[int], most: int) -> None:
    numbers[tid()] = min(tid(), most)


@kernel
def _find_differing_bits(keys: array[Any], order: Any, found: array[Any]) -> None:
    atomic_or(found, 0, ordered(keys[tid()], order) ^ ordered(keys[0], order))


@helper
def _chunk_of(keys: Any, half: int, chunk: int, thread: int) -> Any:
    """The range of a thread's keys, in the half of the array that starts at `half`."""
    first = int64(thread) * int64(chunk)
    return int64(half) + first, int64(half) + min(first + int64(chunk), int64(len(keys) >> 1))


@functools.cache
def _kernels(radix: int) -> tuple[Kernel, Kernel]:
    """The two steps of a pass, for digits below `radix`. The table has a row for each digit and a column a thread."""

    @kernel
    def count_chunks(keys: array[Any], here: int, chunk: int, order: Any, shift: int, table: array2d[int]) -> None:
        counts, (first, end) = local_zeros(radix, dtype=int), _chunk_of(keys, here, chunk, tid())
        count_digits(counts, keys, first, end, order, shift, len(table) - 1)
        for digit in range(len(table)):
            table[digit, tid()] = counts[digit]

    @kernel
    def move_chunks(
        keys: array[Any],
        values: array[Any],
        here: int,
        there: int,
        chunk: int,
        order: Any,
        shift: int,
        table: array2d[int],
    ) -> None:
        places, (first, end) = local_zeros(radix, dtype=int), _chunk_of(keys, here, chunk, tid())
        for digit in range(len(table)):
            places[digit] = there + table[digit, tid()]
        move_pairs(places, keys, values, first, end, order, shift, len(table) - 1)

    return count_chunks, move_chunks
