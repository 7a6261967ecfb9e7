"""Prefix sums.

The elements are cut into short runs. The runs' totals are scanned in the same way, and each run then starts from the
total before it. The order of additions depends only on the length, and rounding errors grow with its logarithm. A GPU
gives each run a thread. `scan_parts.py` has the CPU's way.
"""

import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, duplicate, line_of, written_as_line
from treadle.algorithms.operands import Operands, as_dtype, in_groups, overlap, plain, wide
from treadle.algorithms.scan_parts import scan_in_parts
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.host_values import element_type
from treadle.runtime.launch import launch
from treadle.runtime.recording import current_tape
from treadle.stdlib.language import tid, where

_RUN = 16
_SHORT = 1024  # One thread scans this many.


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
    if current_tape() is None and source.ndim == target.ndim == 1 and (source is target or not overlap(source, target)):
        scan(source, target, bool(inclusive))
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
    if (dtype := plain(source.dtype)) is not source.dtype:
        source, target = as_dtype(source, dtype), as_dtype(target, dtype)
    if source.device.is_cpu:
        if len(source):
            scan_in_parts(source, target, inclusive, accumulate)
        return
    carry = None
    if len(source) > _SHORT:
        (runs, source), (sums, target) = in_groups(source, _RUN), in_groups(target, _RUN)
        carry = _scan_as_tree(runs, sums, inclusive, accumulate)
    if len(source):
        launch(_scan_short(dtype, wide(dtype)), 1, [source, target, carry, inclusive, accumulate])


def _scan_as_tree(runs: array, sums: array, inclusive: bool, accumulate: bool) -> array:
    """Gives an array that starts with the total."""
    count = len(runs)
    carries = zeros(count + _RUN - count % _RUN, wide(runs.dtype), runs.device)  # whole runs, and at least one more
    launch(_total_runs, count, [runs, carries])
    scan(carries, carries, inclusive=False)
    launch(_scan_runs, count, [runs, sums, carries, inclusive, accumulate])
    return carries[count:]


@kernel
def _total_runs(runs: array2d[Any], totals: array[Any]) -> None:
    total = totals.dtype()
    for k in range(_RUN):
        total += totals.dtype(runs[tid(), k])
    totals[tid()] = total


@kernel
def _scan_runs(runs: array2d[Any], sums: array2d[Any], carries: array[Any], inclusive: bool, accumulate: bool) -> None:
    run, partial = tid(), carries.dtype()
    for k in range(_RUN):
        before, partial = partial, partial + carries.dtype(runs[run, k])
        result = sums.dtype(carries[run] + where(inclusive, partial, before))
        sums[run, k] = sums[run, k] + result if accumulate else result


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
