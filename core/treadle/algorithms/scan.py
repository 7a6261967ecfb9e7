"""Prefix sums.

A thread owns a short run of elements. The runs' totals are scanned in the same way, and each run then starts from the
total before it. The order of additions depends only on the length, and rounding errors grow with its logarithm.
Integers have no rounding, so on the CPU they take a shorter way.
"""

import functools
from typing import Any

from treadle._native import lib
from treadle.algorithms.linear import apply_multilinear, duplicate, has_floats, line_of, written_as_line
from treadle.algorithms.operands import Operands, in_groups, overlap, plain, scratch, wide
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.host_values import element_type
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where

_RUN = 16
_SHORT = 1024  # One thread scans this many.
_LEAST_PART = 1 << 11  # runs that repay a thread
_unrolled_kernel = kernel(module_options={"max_unroll": _RUN})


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
        if source.device.is_cpu and not has_floats(source) and not accumulate:
            carry = _scan_in_parts(runs, sums, inclusive)
        else:
            carry = _scan_as_tree(runs, sums, inclusive, accumulate)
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


def _scan_in_parts(runs: array, sums: array, inclusive: bool) -> array:
    """Likewise for integers, whose order of addition is free, so that less memory is read twice.

    There is one part more than threads. The first is scanned while the middle ones are totalled, and then the others.
    """
    threads = min(lib.tr_thread_count(), 1 + len(runs) // _LEAST_PART)
    part, totals = -(-len(runs) // (threads + 1)), scratch(threads + 1, runs.dtype, runs.device)
    for first in 0, 1:
        launch(_scan_part, threads, [runs, sums, totals, part, first, inclusive])
    return totals[-1:]


@_unrolled_kernel
def _scan_part(
    runs: array2d[Any], sums: array2d[Any], totals: array[Any], length: int, first: int, inclusive: bool
) -> None:
    part, total = tid() + first, totals.dtype()
    start, end = part * length, min((part + 1) * length, len(runs))
    if first == 0 and part > 0:
        for i in range(start, end):
            for k in range(_RUN):
                total += runs[i, k]
    else:
        for earlier in range(part):
            total += totals[earlier]
        for i in range(start, end):
            if inclusive:
                for k in range(_RUN):
                    total += runs[i, k]
                    sums[i, k] = total
            else:
                for k in range(_RUN):
                    sums[i, k], total = total, total + runs[i, k]
    if first == 0 or part == len(totals) - 1:
        totals[part] = total


@_unrolled_kernel
def _total_runs(runs: array2d[Any], totals: array[Any]) -> None:
    i = tid()
    total = totals.dtype(runs[i, 0])
    for k in range(1, _RUN):
        total += totals.dtype(runs[i, k])
    totals[i] = total


@_unrolled_kernel
def _scan_runs(runs: array2d[Any], sums: array2d[Any], carries: array[Any], inclusive: bool, accumulate: bool) -> None:
    i = tid()
    carry, partial = carries[i], carries.dtype()
    if accumulate:
        for k in range(_RUN):
            before, partial = partial, partial + carries.dtype(runs[i, k])
            sums[i, k] = sums[i, k] + sums.dtype(carry + where(inclusive, partial, before))
    elif inclusive:
        for k in range(_RUN):
            partial += carries.dtype(runs[i, k])
            sums[i, k] = sums.dtype(carry + partial)
    else:
        for k in range(_RUN):
            before, partial = partial, partial + carries.dtype(runs[i, k])
            sums[i, k] = sums.dtype(carry + before)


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
