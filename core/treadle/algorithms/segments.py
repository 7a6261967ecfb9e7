"""Sorting within segments, and finding runs. Both number the stretches of an array with a scan."""

from typing import Any

from treadle.algorithms.linear import duplicate, gather
from treadle.algorithms.operands import Operands, overlap, raise_faults, scratch
from treadle.algorithms.scan import scan
from treadle.algorithms.sort import checked_pairs, sort_pairs, sorting_order
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.language import tid, where
from treadle.stdlib.toolkit import fault_unless
from treadle.types import scalars
from treadle.types.numbers import int64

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
    # Two sorts of everything take linear time, however uneven the segments are.
    with paused():
        labels, failed = _label_segments(starts, ends, count)
        order = sorting_order(keys[:count], 0, 8 * keys.dtype._size_)
        sorted_labels = scratch(2 * count, scalars.int32, keys.device)
        launch(_labels_in_order, count, [labels, order, failed, sorted_labels])
        sort_pairs(sorted_labels, order, count, 0, count.bit_length())
    for each in keys[:count], values[:count]:
        gather(each, each, order)


def _label_segments(starts: array, ends: array, count: int) -> tuple[array, array]:
    """A rising label for each element, which only those of one segment share; and whether the segments are wrong."""
    depths, labels, failed = (zeros(size, scalars.int32, starts.device) for size in (count + 1, count + 1, 1))
    launch(_mark_segments, len(starts), [starts, ends, depths, labels, failed])
    scan(depths, depths, inclusive=True)
    launch(_mark_gaps, count, [depths, labels, failed])
    raise_faults(starts.device)
    scan(labels, labels, inclusive=True)
    return labels, failed


@kernel
def _mark_segments(
    starts: array[Any], ends: array[Any], depth_steps: array[int], heads: array[int], failed: array[int]
) -> None:
    start, end, count = int64(starts[tid()]), int64(ends[tid()]), int64(len(heads) - 1)
    if not 0 <= start <= end <= count:
        failed[0] = 1
        fault_unless(False, ValueError, _BAD_SEGMENT, tid(), start, end, count)
    elif start < end:
        heads[start] = 1
        depth_steps[start] += 1
        depth_steps[end] -= 1


@kernel
def _mark_gaps(depths: array[int], heads: array[int], failed: array[int]) -> None:
    i = tid()
    if depths[i] == 0:
        heads[i] = 1
    if depths[i] > 1:
        failed[0] = 1
        fault_unless(False, ValueError, _SHARED_ELEMENT, i)


@kernel
def _labels_in_order(labels: array[int], order: array[int], failed: array[int], result: array[int]) -> None:
    i = order[tid()]
    result[tid()] = where(failed[0] == 0, labels[i], i)  # Sorting by index puts every pair back.


def runlength_encode(
    values: Any, run_values: Any, run_lengths: Any, run_count: Any = None, value_count: int | None = None
) -> Any:
    """Write the value and the length of each run of equal neighbours among the first `value_count` values.

    Returns the number of runs, or `run_count` with that number in its first element.
    """
    operands = Operands("runlength_encode")
    source = operands.integers("values", values)
    count = len(source) if value_count is None else operands.count("value_count", value_count, len(source))
    outputs = {
        "run_values": operands.array("run_values", run_values, source.dtype, 1, written=True),
        "run_lengths": operands.array("run_lengths", run_lengths, scalars.int32, 1, written=True),
    }
    for name, output in outputs.items():
        operands.check_room(name, output, count, "every value may be a run")
        outputs[name] = output[:count]
    if run_count is None:
        operands.refuse_capture(source.device, "run_count")
        total = scratch(1, scalars.int32, source.device)
    else:
        total = operands.array("run_count", run_count, scalars.int32, 1, written=True)[:1]
        operands.check_room("run_count", total, 1, "it receives the number of runs")
    operands.check_apart(**outputs, run_count=total)

    with paused():
        if count:
            source, (distinct, lengths) = source[:count], outputs.values()
            _encode(duplicate(source) if overlap(source, distinct) else source, distinct, lengths, total)
        else:
            total.zero_()
    return int(total.numpy()[0]) if run_count is None else run_count


def _encode(values: array, run_values: array, run_lengths: array, total: array) -> None:
    count = len(values)
    runs, ends = (scratch(count, scalars.int32, values.device) for _ in range(2))
    runs[:1].zero_()
    launch(_mark_changes, count - 1, [values, runs])
    scan(runs, runs, inclusive=True)
    launch(_end_runs, count, [values, runs, run_values, ends])
    launch(_measure_runs, count, [runs, ends, run_lengths, total])


@kernel
def _mark_changes(values: array[Any], changes: array[int]) -> None:
    i = tid()
    changes[i + 1] = int(values[i + 1] != values[i])


@kernel
def _end_runs(values: array[Any], runs: array[int], run_values: array[Any], ends: array[int]) -> None:
    i = tid()
    if i == len(runs) - 1 or runs[i + 1] != runs[i]:
        run_values[runs[i]], ends[runs[i]] = values[i], i + 1


@kernel
def _measure_runs(runs: array[int], ends: array[int], run_lengths: array[int], total: array[int]) -> None:
    run = tid()
    if run == 0:
        run_lengths[0], total[0] = ends[0], runs[-1] + 1
    elif run <= runs[-1]:
        run_lengths[run] = ends[run] - ends[run - 1]
