"""Prefix sums.

A thread owns a short run of elements. The runs' totals are scanned in the same way, and each run then starts from the
total before it. The order of additions depends only on the length, and rounding errors grow with its logarithm.
"""

import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, duplicate, line_of, written_as_line
from treadle.algorithms.operands import Operands, in_groups, overlap, plain, wide
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, zeros
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.host_values import element_type
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where

_RUN = 16
_SHORT = 1024  # One thread scans this many.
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
        count = len(runs)
        carries = zeros(count + _RUN - count % _RUN, wide(dtype), source.device)  # whole runs, and at least one more
        launch(_total_runs, count, [runs, carries])
        scan(carries, carries, inclusive=False)
        launch(_scan_runs, count, [runs, sums, carries, inclusive, accumulate])
        carry = carries[count:] if len(source) else None
    if len(source):
        views = [a if a.dtype is dtype else a._view(dtype, a.shape, a.strides) for a in (source, target)]
        launch(_scan_short(dtype), 1, [*views, carry, inclusive, accumulate])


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
def _scan_short(dtype: Any) -> Kernel:
    wider = wide(dtype)

    @kernel
    def scan_short(
        values: array[dtype], sums: array[dtype], start: array[wider], inclusive: bool, accumulate: bool
    ) -> None:  # type: ignore[valid-type]
        carry, partial = start[0] if start else wider(), wider()
        for k in range(len(values)):
            before, partial = partial, partial + wider(values[k])
            result = dtype(carry + where(inclusive, partial, before))
            sums[k] = sums[k] + result if accumulate else result
            if k % (2 * _RUN) == 2 * _RUN - 1:
                carry, partial = carry + partial, wider()

    return scan_short
