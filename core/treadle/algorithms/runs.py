"""Run-length encoding."""

from typing import Any

from treadle._native import lib
from treadle.algorithms.linear import duplicate
from treadle.algorithms.operands import Operands, first_of, overlap, read_integer, scratch
from treadle.algorithms.scan import scan
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.language import tid
from treadle.stdlib.scalar import bit_count
from treadle.stdlib.toolkit import helper, primitive
from treadle.stdlib.traversals import sweep
from treadle.types import scalars
from treadle.types.aliases import vec2i
from treadle.types.numbers import int64, uint32

_WORD = 32  # elements whose ends of runs are found at once
_LEAST_PART = 1 << 17  # elements that repay a thread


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
        outputs[name] = first_of(output, count)
    if run_count is None:
        operands.refuse_capture(source.device, "run_count")
        total = scratch(1, scalars.int32, source.device)
    else:
        total = operands.array("run_count", run_count, scalars.int32, 1, written=True)[:1]
        operands.check_room("run_count", total, 1, "it receives the number of runs")
    operands.check_apart(**outputs, run_count=total)

    with paused():
        if count:
            _encode(first_of(source, count), outputs["run_values"], outputs["run_lengths"], total)
        else:
            total.zero_()
    return read_integer(total) if run_count is None else run_count


def _encode(values: array, run_values: array, run_lengths: array, total: array) -> None:
    if any(overlap(values, output) for output in (run_values, run_lengths, total)):
        values = duplicate(values)
    (_encode_in_parts if values.device.is_cpu else _encode_by_scan)(values, run_values, run_lengths, total)


# ---- On the CPU, a thread writes the runs that end in its part, after the earlier parts have been counted. ----


def _encode_in_parts(values: array, run_values: array, run_lengths: array, total: array) -> None:
    parts = min(lib.tr_thread_count(), len(values) // _LEAST_PART) or 1
    span, summaries = -(-len(values) // parts), scratch(parts - 1, vec2i, values.device) if parts > 1 else None
    if parts > 1:
        launch(_count_runs, parts - 1, [values, span, summaries])
    launch(_write_runs, parts, [values, span, summaries, run_values, run_lengths, total])


@helper
def _differs_from_next(lane: int64, values: Any, start: int64) -> bool:
    return load(values, start + lane) != load(values, start + lane + 1)


@helper
def _ends_of_runs(values: Any, start: int64, end: int64) -> uint32:
    """A bit for each element from `start` to below `end` that ends a run, as far as a word goes."""
    if start + _WORD < end:
        return uint32(sweep(_WORD, "bits", _differs_from_next, values, start))
    ends = uint32(0)
    for i in range(start, end):
        ends |= uint32(i + 1 == int64(len(values)) or load(values, i) != load(values, i + 1)) << uint32(i - start)
    return ends


@kernel
def _count_runs(values: array[Any], span: int, summaries: array[vec2i]) -> None:
    """A summary has the number of runs that end in a part, and the place after the last of them or else 0."""
    first, runs, last_end = int64(tid()) * int64(span), 0, 0
    end = min(first + int64(span), int64(len(values)))
    for start in range(first, end, int64(_WORD)):
        ends = _ends_of_runs(values, start, end)
        runs += bit_count(ends)
        if ends != 0:
            last_end = int(start) + _WORD - int(primitive("clz", ends))
    summaries[tid()] = vec2i(runs, last_end)


@kernel
def _write_runs(
    values: array[Any],
    span: int,
    summaries: array[vec2i],
    run_values: array[Any],
    lengths: array[int],
    total: array[int],
) -> None:
    first, run, run_start = int64(tid()) * int64(span), int64(0), int64(0)
    end = min(first + int64(span), int64(len(values)))
    for part in range(tid()):
        run, run_start = run + int64(summaries[part][0]), max(run_start, int64(summaries[part][1]))
    for start in range(first, end, int64(_WORD)):
        ends = _ends_of_runs(values, start, end)
        for _ in range(bit_count(ends)):
            last = start + int64(bit_count(~ends & (ends - 1)))
            store(run_values, run, load(values, last))  # There are no more runs than elements before them.
            store(lengths, run, int(last + 1 - run_start))
            run, run_start, ends = run + 1, last + 1, ends & (ends - 1)
    if first < end == int64(len(values)):
        total[0] = int(run)


# ---- On a GPU, a scan numbers the runs. ----


def _encode_by_scan(values: array, run_values: array, run_lengths: array, total: array) -> None:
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
