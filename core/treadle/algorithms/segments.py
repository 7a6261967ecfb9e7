"""Sorting within segments.

The CPU gives each segment a thread. A GPU's threads are too slow for that, so it sorts everything twice: by key, and
then by segment. That takes linear time, however uneven the segments are.
"""

from typing import Any

from treadle.algorithms.linear import gather, is_differentiated
from treadle.algorithms.operands import Operands, raise_faults, scratch
from treadle.algorithms.radix import as_words, order_of
from treadle.algorithms.range_sort import sort_ranges
from treadle.algorithms.scan import scan
from treadle.algorithms.sort import checked_pairs, numbered_keys, sort_pairs, sorting_order
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.language import tid, where
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int32, int64

_BAD_SEGMENT = "segment %d of segmented_sort_pairs is from %d to %d, but needs 0 <= start <= end <= count = %d"
_SHARED_ELEMENT = "segments of segmented_sort_pairs overlap at element %d"


def segmented_sort_pairs(
    keys: Any, values: Any, count: int, segment_start_indices: Any, segment_end_indices: Any = None
) -> None:
    """Like `radix_sort_pairs`, within each of some ranges that do not overlap. Other elements stay as they are.

    Without `segment_end_indices`, each segment ends where the next starts, so n indices describe n - 1 segments.
    """
    operands = Operands("segmented_sort_pairs")
    keys, values, count = checked_pairs(operands, keys, values, count)
    starts = operands.integers("segment_start_indices", segment_start_indices)
    if segment_end_indices is None:
        starts, ends = starts[:-1], starts[1:]
    else:
        ends = operands.integers("segment_end_indices", segment_end_indices)
        if len(ends) != len(starts):
            raise ValueError(f"{operands.what('segment_end_indices')} has {len(ends)} ends for {len(starts)} starts")
    if not len(starts):
        return
    is_followed = is_differentiated(keys) or is_differentiated(values)
    with paused():
        starts, ends, failed = _checked_segments(starts, ends, count, may_overlap=segment_end_indices is not None)
        if keys.device.is_cuda:
            order = _order_by_two_sorts(keys[:count], starts, ends, failed)
        elif is_followed:
            moved, order = numbered_keys(keys[:count])
            _sort_each(moved, order, starts, ends, failed)
        else:
            _sort_each(keys, values, starts, ends, failed)
            return
    for each in keys[:count], values[:count]:
        gather(each, each, order)


def _checked_segments(starts: array, ends: array, count: int, may_overlap: bool) -> tuple[array, array, array]:
    """The starts and ends as int32, and an array whose one element is set if they are wrong."""
    device = starts.device
    firsts, lasts, failed = *(scratch(len(starts), int32, device) for _ in range(2)), zeros(1, int32, device)
    launch(_check_segments, len(starts), [starts, ends, count, firsts, lasts, failed])
    if may_overlap:
        launch(_check_depths, count, [_depths(firsts, lasts, count), failed])
    raise_faults(device)
    return firsts, lasts, failed


def _depths(starts: array, ends: array, count: int) -> array:
    """The number of segments that each element is in."""
    depths = zeros(count + 1, int32, starts.device)
    launch(_step_depths, len(starts), [starts, ends, depths])
    scan(depths, depths, inclusive=True)
    return depths


def _sort_each(keys: array, values: array, starts: array, ends: array, failed: array) -> None:
    order = order_of(keys.dtype, 0, 8 * keys.dtype._size_)
    launch(sort_ranges, len(starts), [as_words(keys), as_words(values), order, starts, ends, failed])


def _order_by_two_sorts(keys: array, starts: array, ends: array, failed: array) -> array:
    count = len(keys)
    labels = scratch(count, int32, keys.device)  # They rise, and only the elements of one segment share one.
    launch(_mark_gaps, count, [_depths(starts, ends, count), labels])
    launch(_mark_starts, len(starts), [starts, ends, labels])
    scan(labels, labels, inclusive=True)
    order, sorted_labels = sorting_order(keys, 0, 8 * keys.dtype._size_), scratch(2 * count, int32, keys.device)
    launch(_labels_in_order, count, [labels, order, failed, sorted_labels])
    sort_pairs(sorted_labels, order, count, 0, count.bit_length())
    return order


@kernel
def _check_segments(
    starts: array[Any], ends: array[Any], count: int, firsts: array[int], lasts: array[int], failed: array[int]
) -> None:
    start, end = int64(starts[tid()]), int64(ends[tid()])
    firsts[tid()], lasts[tid()] = int(start), int(end)
    if not 0 <= start <= end <= int64(count):
        failed[0] = 1
        fault_unless(False, ValueError, _BAD_SEGMENT, tid(), start, end, count)


@helper
def _is_filled(start: int, end: int, count: int) -> bool:
    """In a graph, work goes on after a wrong segment was found."""
    return 0 <= start < end <= count


@kernel
def _step_depths(starts: array[int], ends: array[int], steps: array[int]) -> None:
    if _is_filled(starts[tid()], ends[tid()], len(steps) - 1):
        steps[starts[tid()]] += 1
        steps[ends[tid()]] -= 1


@kernel
def _check_depths(depths: array[int], failed: array[int]) -> None:
    if depths[tid()] > 1:
        failed[0] = 1
        fault_unless(False, ValueError, _SHARED_ELEMENT, tid())


@kernel
def _mark_gaps(depths: array[int], heads: array[int]) -> None:
    heads[tid()] = int(depths[tid()] == 0)


@kernel
def _mark_starts(starts: array[int], ends: array[int], heads: array[int]) -> None:
    if _is_filled(starts[tid()], ends[tid()], len(heads)):
        heads[starts[tid()]] = 1


@kernel
def _labels_in_order(labels: array[int], order: array[int], failed: array[int], result: array[int]) -> None:
    i = order[tid()]
    result[tid()] = where(failed[0] == 0, labels[i], i)  # Sorting by index puts every pair back.
