"""Prefix sums on the CPU, which is bound by memory: its threads take long parts, and read most of them only once.

A part is made of blocks, and a block of runs. A run of scalars is scanned across the SIMD lanes. The totals of blocks
are added in a tree, so where the parts meet makes no difference to the result.
"""

import functools
from typing import Any

from treadle._native import lib
from treadle.algorithms.operands import scratch, wide
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib import traversals
from treadle.stdlib.constructors import zeros
from treadle.stdlib.language import static, tid
from treadle.stdlib.toolkit import Static, components, helper
from treadle.stdlib.traversals import peek, poke, sweep
from treadle.types.numbers import int64

_RUN_BITS = 3
_RUN = 1 << _RUN_BITS
_BLOCK = 64 * _RUN
_LEAST_PART = 128  # blocks that repay a thread
_DIGIT, _LEVELS = 4, 6  # The tree of blocks has so many bits at each of so many levels.
_SET, _ADD, _TOTAL = range(3)  # what becomes of the running sums: stored, added to the output, or dropped


def scan_in_parts(source: array, target: array, inclusive: bool, accumulate: bool) -> None:
    """There is one part more than threads: the first is scanned while the middle ones are totalled."""
    dtype, blocks = source.dtype, -(-len(source) // _BLOCK)
    scan_part = _part_kernel(dtype, inclusive, _ADD if accumulate else _SET)
    if blocks < 2 * _LEAST_PART or (threads := min(lib.tr_thread_count(), blocks // _LEAST_PART)) == 1:
        launch(scan_part, 1, [source, target, None, blocks, 0])
        return
    totals = scratch(blocks, wide(dtype), source.device)
    for first_part in 0, 1:
        launch(scan_part, threads, [source, target, totals, -(-blocks // (threads + 1)), first_part])


@helper
def _put(sums: Any, index: int64, result: Any, use: Static[int]) -> None:
    if use != _TOTAL:
        store(sums, index, load(sums, index) + sums.dtype(result) if use == _ADD else sums.dtype(result))


@helper
def _scan_in_turn(
    values: Any, sums: Any, start: int64, end: int64, carry: Any, inclusive: Static[bool], use: Static[int]
) -> Any:
    """Gives the total of the elements from `start` to below `end`."""
    partial = type(carry)()
    for i in range(start, end):
        before, partial = partial, partial + type(carry)(load(values, i))
        _put(sums, i, carry + (partial if inclusive else before), use)
    return partial


# A run lies in the upper half of a window, after zeros. LLVM keeps the window in registers, and shifts by shuffles.


@helper
def _clear(lane: int64, window: Any, zero: Any) -> None:
    poke(window, lane, zero)


@helper
def _enter(lane: int64, window: Any, values: Any, start: int64, dtype: Any) -> None:
    poke(window, _RUN + lane, dtype(load(values, start + lane)))


@helper
def _add_shifted(lane: int64, target: Any, window: Any, shift: Static[int], dtype: Any) -> None:
    poke(target, _RUN + lane, peek(window, _RUN + lane, dtype) + peek(window, _RUN - shift + lane, dtype))


@helper
def _leave(
    lane: int64, window: Any, totals: Any, sums: Any, start: int64, carry: Any, shift: Static[int], use: Static[int]
) -> None:
    before = peek(totals, lane, type(carry))
    _put(sums, start + lane, carry + (before + peek(window, _RUN - shift + lane, type(carry))), use)
    poke(totals, lane, before + peek(window, 2 * _RUN - 1, type(carry)))


@helper
def _scan_across_lanes(
    values: Any, sums: Any, first: int64, runs: int, carry: Any, inclusive: Static[bool], use: Static[int]
) -> Any:
    """Gives the total of the runs. Each lane keeps a copy of it, which spares a broadcast."""
    totals, windows = traversals.scratch(_RUN * 8), [traversals.scratch(2 * _RUN * 8) for _ in range(_RUN_BITS + 1)]
    sweep(_RUN, "", _clear, totals, type(carry)())
    for run in range(runs):
        start = first + int64(run) * _RUN
        for window in windows:
            sweep(2 * _RUN, "", _clear, window, type(carry)())
        sweep(_RUN, "", _enter, windows[0], values, start, type(carry))
        for step in range(_RUN_BITS):
            sweep(_RUN, "", _add_shifted, windows[step + 1], windows[step], 1 << step, type(carry))
        sweep(_RUN, "", _leave, windows[-1], totals, sums, start, carry, 0 if inclusive else 1, use)
    return peek(totals, 0, type(carry))


@helper
def _scan_block(values: Any, sums: Any, block: int, carry: Any, inclusive: Static[bool], use: Static[int]) -> Any:
    """Gives its total."""
    first, total = block * _BLOCK, type(carry)()
    size = min(len(values) - first, _BLOCK)
    if len(components(carry)) == 1:
        total = _scan_across_lanes(values, sums, int64(first), size // _RUN, carry, inclusive, use)
        rest = first + (size & -_RUN)
        return total + _scan_in_turn(values, sums, int64(rest), int64(first + size), carry + total, inclusive, use)
    for start in range(0, size, 2 * _RUN):  # The components of a vector do not wait for each other as it is.
        end = first + min(start + 2 * _RUN, size)
        total += _scan_in_turn(values, sums, int64(first + start), int64(end), carry + total, inclusive, use)
    return total


@helper
def _add_block(levels: Any, block: int, total: Any) -> None:
    """Count a block in. As in an odometer, a level that is full passes its sum on."""
    levels[0] += total
    level = 1
    while (block + 1) & ((1 << _DIGIT * level) - 1) == 0:
        levels[level], levels[level - 1] = levels[level] + levels[level - 1], type(total)()
        level += 1


@helper
def _sum_of(levels: Any) -> Any:
    total = levels[1]
    for level in range(2, _LEVELS):
        total += levels[level]
    return total + levels[0]


@functools.cache
def _part_kernel(dtype: Any, inclusive: bool, use: int) -> Kernel:
    wider: Any = wide(dtype)

    @kernel
    def scan_part(values: array[dtype], sums: array[dtype], totals: array[wider], length: int, first_part: int) -> None:
        """Parts have `length` blocks. From part 0, it writes the `totals` of blocks, and from part 1 it reads them."""
        part, blocks = tid() + first_part, (len(values) - 1) // _BLOCK + 1
        start, end = min(part * length, blocks), min((part + 1) * length, blocks)
        if first_part == 0 and part > 0:
            for block in range(start, end):
                totals[block] = _scan_block(values, sums, block, wider(), True, _TOTAL)
            return
        levels = zeros(_LEVELS, dtype=wider)
        for block in range(start):
            _add_block(levels, block, totals[block])
        for block in range(start, end):
            total = _scan_block(values, sums, block, _sum_of(levels), static(inclusive), static(use))
            _add_block(levels, block, total)
            if totals and first_part == 0:
                totals[block] = total

    return scan_part
