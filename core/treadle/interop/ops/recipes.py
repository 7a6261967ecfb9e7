"""Recipes: an operator's trace for one set of shapes, in the form that native code replays."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle import config
from treadle._native import core
from treadle.interop.ops import observing, scheduling
from treadle.interop.ops.batching import Batched, Loop
from treadle.interop.ops.specs import TensorSpec, bytes_of, size_of
from treadle.interop.ops.tracing import Buffer, Step, Trace
from treadle.ir.printer import format_function
from treadle.runtime import reports
from treadle.runtime.creation import empty
from treadle.runtime.device import Device, device_at
from treadle.runtime.plan import Plan
from treadle.runtime.streams import Stream, synchronize_stream
from treadle.types.arrays import MAX_RANK

if TYPE_CHECKING:
    from treadle.interop.ops.operator import Operator


class Recipe(core.Recipe):
    """Its buffers are the operands at the positions in `reads`, then the results, then scratch memory.

    Given `patched`, a replay brings its own values for the plain parameters of that plan's kernel.
    """

    def __init__(self, operator: "Operator", specs: Sequence[Any], device: Device, patched: Plan | None = None) -> None:
        wholes = [*specs, *operator.results(*specs)]
        results = range(len(specs), len(wholes))
        loops: list[Loop] = []
        summed: list[int] = []
        # One item is traced, unless there is work to do after the last.
        if isinstance(operator, Batched) and not operator.summed_halves(specs):
            specs, counts = operator.items(specs)
            loops, summed, operator = operator.loops(counts), sorted(operator.summed), operator.item
        trace = Trace(device, numbers_vary=patched is not None)
        with observing.tracing(operator, specs) as self._watch:
            buffers, steps = _traced(trace, operator, specs, summed)
        used = {pointer.buffer for step in steps for pointer in step.pointers}
        self.reads = tuple(k for k in range(len(specs)) if k in buffers and buffers[k] in used)
        passed = [*self.reads, *results]
        places = {buffers[k]: (number, 0) for number, k in enumerate(passed) if k in buffers}
        offsets, self.scratch_bytes = scheduling.laid_out(steps, places)
        places |= {buffer: (len(passed), offset) for buffer, offset in offsets.items()}

        self.kept = [*trace.kept.values(), *(each.pinned for each in used if each and each.pinned is not None)]
        self.is_exclusive = any(buffer not in places for step in steps for buffer in step.written)
        self.plans = {plan: k for k, plan in enumerate(dict.fromkeys(step.plan for step in steps if step.plan))}
        sums = [k for k in (results[k] for k in summed) if k in buffers]
        clears = [scheduling.clearing(buffers[k], bytes_of(wholes[k]), device) for k in sums]
        self.steps = [*clears, *steps]
        item_bytes = [buffers[k].size if k in buffers else 0 for k in passed]
        self._layout = (
            len(clears),
            tuple(
                (count, tuple(moves[k] * size for k, size in zip(passed, item_bytes, strict=True)))
                for count, moves in loops
            ),
            (*(bytes_of(wholes[k]) for k in passed), self.scratch_bytes),
        )
        records = tuple(self._record(step, places, patched) for step in self.steps)
        uses_own_memory = bool(self.kept) or any(plan.program.uses_handles for plan in self.plans)
        is_bound = any(getattr(each, "device", None) is device for each in self.kept)
        flags = device.ordinal, is_bound, uses_own_memory, self.is_exclusive, config.verify_cuda
        super().__init__(tuple(self.plans), records, *self._layout, *flags)

    def _record(self, step: Step, places: dict[Buffer, tuple[int, int]], patched: Plan | None) -> tuple[Any, ...]:
        """As recipe.cpp reads a step."""
        block, relocations = bytearray(step.block), []
        for at, address, buffer in step.pointers:
            if buffer in places:
                number, offset = places[buffer]
                address += offset - buffer.start
                relocations.append((at, number))
            block[at : at + 8] = address.to_bytes(8, "little")
        patches = tuple(_patches(step.plan, patched)) if step.plan and patched else ()
        grid = (*step.extent, 1, 1, 1)[:MAX_RANK], len(step.extent)
        kernel = self.plans[step.plan] if step.plan else 0
        return step.kind, bytes(block), tuple(relocations), patches, kernel, *grid, *step.limits

    def digest(self) -> bytes:
        """The same in every process, as it leaves out addresses."""
        code = [format_function(plan.program.inlined) for plan in self.plans]
        steps = [(step.kind, step.block, step.extent) for step in self.steps]
        return hashlib.blake2b(repr((code, steps, self._layout, self.reads)).encode(), digest_size=8).digest()

    def deliver(self, ordinal: int, stream: int) -> None:
        """XLA's handler calls this when a CUDA device has printed or faulted, and always under `verify_cuda`."""
        device = device_at(ordinal)
        if config.verify_cuda:
            synchronize_stream(Stream(device, cuda_stream=stream))
        reports.deliver(device)


def _traced(
    trace: Trace, operator: "Operator", specs: Sequence[Any], summed: Sequence[int]
) -> tuple[dict[int, Buffer], list[Step]]:
    """The buffer of each operand and result that has any bytes, by position, and the steps that matter."""
    count, device = len(specs), trace.device
    with trace.recording():
        values = [
            empty(size_of(each), each.dtype, device) if isinstance(each, TensorSpec) else each
            for each in (*specs, *operator.results(*specs))
        ]
        positions = [k for k in range(len(values)) if k >= count or isinstance(specs[k], TensorSpec)]
        buffers = {k: buffer for k in positions if values[k].size and (buffer := trace.buffer_at(values[k]._address))}
        for buffer in buffers.values():
            buffer.is_written = True
        for k, result in enumerate(values[count:]):
            if k not in summed:
                result.zero_()
        operator._execute(specs, values[:count], values[count:], device)
    steps = scheduling.pruned(trace.steps, [buffer for k, buffer in buffers.items() if k >= count])
    # Memory that other memory points to cannot move, so a replay copies through it.
    for k, staged in buffers.items():
        if staged.pinned is not None:
            buffers[k] = passed = replace(staged, pinned=None)
            if k < count:
                steps.insert(0, scheduling.copying(staged, passed, device))
            else:
                steps.append(scheduling.copying(passed, staged, device))
    return buffers, steps


def _patches(plan: Plan, source: Plan) -> Iterator[tuple[int, int, int]]:
    """Kernels that are derived from one keep its parameters in order, and put theirs behind."""
    if plan.kernel.func is source.kernel.func:
        pairs = zip(
            plan.kernel.parameters, plan.program.offsets, source.kernel.parameters, source.program.offsets, strict=False
        )
        for parameter, at, original, start in pairs:
            if parameter.type is original.type and isinstance(parameter.type, type):
                yield at, start, parameter.type._size_  # type: ignore[attr-defined]
