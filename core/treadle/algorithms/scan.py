"""Prefix sums.

The elements are cut into short runs. The runs' totals are scanned in the same way, and each run then starts from the
total before it. The order of additions depends only on the length, and rounding errors grow with its logarithm. A GPU
gives each run a thread. The CPU is bound by memory, so its threads take long parts, and read most of them only once.
"""

import functools
from typing import Any

from treadle._native import lib
from treadle.algorithms.linear import apply_multilinear, duplicate, line_of, written_as_line
from treadle.algorithms.operands import Operands, in_groups, overlap, plain, scratch, wide
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.host_values import element_type
from treadle.runtime.launch import launch
from treadle.stdlib.constructors import zeros as local_zeros
from treadle.stdlib.language import static, tid, where
from treadle.stdlib.toolkit import helper

_RUN = 16
_SHORT = 1024  # One thread scans this many.
_BLOCK = 32  # runs. Parts on the CPU are whole blocks.
_LEAST_PART = 64  # blocks that repay a thread
_DIGIT, _LEVELS = 4, 6  # The totals of blocks are added in a tree with so many bits at each of so many levels.


def array_scan(in_array: Any, out_array: Any, inclusive: bool = True, temp_storage: Any = None) -> None:
    """Write the running sums of `in_array`, in row-major order, to `out_array`, which may be the same array.

    An exclusive scan leaves each element out of its own sum. `temp_storage` is not used.
    """
    operands = Operands("array_scan")
    source = operands.numbers("in_array", in_array)
    target = operands.array("out_array", out_array, source.dtype, written=True)
    if target.size != source.size:
        raise ValueError(f"{operands.what('out_array')} has {target.size} elements, but `in_array` has {source.size}")
    if not source.size:
        return

    def forward(out: array, keep: float, values: array) -> None:
        scan(values, out, bool(inclusive), accumulate=bool(keep))

    def backward(grad: array, out_grad: array, values: array) -> None:
        scan(out_grad[::-1], grad[::-1], bool(inclusive), accumulate=True)

    with written_as_line(target) as sums:
        values = line_of(source)
        in_place = (values._address, values.strides) == (sums._address, sums.strides)
        if not in_place and overlap(values, sums):
            values = duplicate(values)
        apply_multilinear("array_scan", forward, [backward], sums, [values], works_in_place=True)


def array_scan_temp_storage_size(count: int, dtype: Any, device: DeviceLike = None) -> int:
    """The bytes of `temp_storage` that `array_scan` needs, which is none."""
    Operands("array_scan_temp_storage_size").count("count", count)
    element_type(dtype), get_device(device)
    return 0


def scan(source: array, target: array, inclusive: bool, accumulate: bool = False) -> None:
    """`array_scan` of 1-D arrays that are the same or apart, without checks. Call it under `paused()`."""
    dtype, carry, is_in_place = plain(source.dtype), None, source is target
    if len(source) > _SHORT:
        runs, source = in_groups(source, _RUN, dtype)
        sums, target = (runs, source) if is_in_place else in_groups(target, _RUN, dtype)
        carry = (_scan_in_parts if source.device.is_cpu else _scan_as_tree)(runs, sums, inclusive, accumulate)
    if len(source):
        views = [a if a.dtype is dtype else a._view(dtype, a.shape, a.strides) for a in (source, target)]
        launch(_scan_short(dtype, wide(dtype)), 1, [*views, carry, inclusive, accumulate])


def _scan_as_tree(runs: array, sums: array, inclusive: bool, accumulate: bool) -> array:
    """Gives an array that starts with the total."""
    count = len(runs)
    carries = zeros(count + _RUN - count % _RUN, wide(runs.dtype), runs.device)  # whole runs, and at least one more
    launch(_total_runs, count, [runs, carries])
    scan(carries, carries, inclusive=False)
    launch(_scan_runs, count, [runs, sums, carries, inclusive, accumulate])
    return carries[count:]


def _scan_in_parts(runs: array, sums: array, inclusive: bool, accumulate: bool) -> array:
    """Likewise. There is one part more than threads: the first is scanned while the middle ones are totalled."""
    blocks = -(-len(runs) // _BLOCK)
    threads = min(lib.tr_thread_count(), 1 + blocks // _LEAST_PART)
    part, totals = -(-blocks // (threads + 1)), scratch(blocks + 1, wide(runs.dtype), runs.device)
    for first in 0, 1:
        launch(_scan_part(inclusive, accumulate), threads, [runs, sums, totals, part, first])
    return totals[-1:]


@helper
def _total_of(run: Any, total: Any) -> Any:
    for k in range(_RUN):
        total += type(total)(run[k])
    return total


@helper
def _scan_run(run: Any, sums: Any, carry: Any, inclusive: bool, accumulate: bool) -> Any:
    """Gives the total of the run."""
    partial = type(carry)()
    for k in range(_RUN):
        before, partial = partial, partial + type(carry)(run[k])
        result = sums.dtype(carry + where(inclusive, partial, before))
        sums[k] = sums[k] + result if accumulate else result
    return partial


@helper
def _add_block(levels: Any, block: int, total: Any) -> None:
    """Count a block in. As in an odometer, a level that is full passes its sum on."""
    levels[0] += total
    level = 1
    while (block + 1) % (1 << _DIGIT * level) == 0:
        levels[level], levels[level - 1] = levels[level] + levels[level - 1], type(total)()
        level += 1


@helper
def _sum_of(levels: Any) -> Any:
    total = levels[0]
    for level in range(1, _LEVELS):
        total += levels[level]
    return total


@functools.cache
def _scan_part(inclusive: bool, accumulate: bool) -> Kernel:
    @kernel
    def scan_part(runs: array2d[Any], sums: array2d[Any], totals: array[Any], length: int, first: int) -> None:
        """`totals` gets that of each block ahead of the last part, and ends with the total of all."""
        part, zero, blocks = tid() + first, totals.dtype(), len(totals) - 1
        start, end = min(part * length, blocks), min((part + 1) * length, blocks)
        only_totals = first == 0 and part > 0
        levels = local_zeros(_LEVELS, dtype=totals.dtype)
        for block in range(start * first):
            _add_block(levels, block, totals[block])
        for block in range(start, end):
            carry, total = _sum_of(levels), zero
            for i in range(block * _BLOCK, min((block + 1) * _BLOCK, len(runs))):
                if only_totals:
                    total += _total_of(runs[i], zero)
                else:
                    total += _scan_run(runs[i], sums[i], carry + total, static(inclusive), static(accumulate))
            _add_block(levels, block, total)
            if first == 0:
                totals[block] = total
        if start < end == blocks and not only_totals:
            totals[blocks] = _sum_of(levels)

    return scan_part


@kernel
def _total_runs(runs: array2d[Any], totals: array[Any]) -> None:
    totals[tid()] = _total_of(runs[tid()], totals.dtype())


@kernel
def _scan_runs(runs: array2d[Any], sums: array2d[Any], carries: array[Any], inclusive: bool, accumulate: bool) -> None:
    _scan_run(runs[tid()], sums[tid()], carries[tid()], inclusive, accumulate)


@functools.cache
def _scan_short(dtype: Any, wider: Any) -> Kernel:
    @kernel
    def scan_short(
        values: array[dtype], sums: array[dtype], start: array[wider], inclusive: bool, accumulate: bool
    ) -> None:
        carry, partial = start[0] if start else wider(), wider()
        for k in range(len(values)):
            before, partial = partial, partial + wider(values[k])
            result = dtype(carry + where(inclusive, partial, before))
            sums[k] = sums[k] + result if accumulate else result
            if k % (2 * _RUN) == 2 * _RUN - 1:
                carry, partial = carry + partial, wider()

    return scan_short
