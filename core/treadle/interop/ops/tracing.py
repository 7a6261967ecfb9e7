"""Tracing: a capture in which an operator's work is noted as steps over buffers that can later be anywhere.

The arrays are real but never touched. As it is a capture, all code that may run in a graph does the right thing here,
and code that would read an array on the host is refused.
"""

import bisect
import contextlib
import math
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle._native import core
from treadle.compiler.program import Program
from treadle.ir.handle_table import MAX_RECORD_SIZE
from treadle.ir.scalars import PTR
from treadle.passes.coverage import is_overwritten
from treadle.passes.facts import ArrayParameter
from treadle.passes.prune import used_values
from treadle.runtime import captures, graphs, layout
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.plan import Plan
from treadle.runtime.recording import paused
from treadle.runtime.streams import ScopedStream, Stream
from treadle.types.arrays import DATA, DESCRIPTOR_SIZE, SHAPE, STRIDES
from treadle.types.describe import has_pointers
from treadle.types.scalars import uint64

_ADDRESS = struct.Struct("Q")
_NOWHERE = 64  # for an array without elements, so that no guard's answer depends on its neighbours


@dataclass(eq=False)
class Buffer:
    """Memory that was allocated during the trace."""

    start: int
    size: int
    root: "weakref.ref[array]"
    is_written: bool = False
    pinned: array | None = None  # it must stay where it is, since the host filled it or other memory points to it


class Pointer(NamedTuple):
    at: int  # in the step's block
    address: int
    buffer: Buffer | None  # None for memory from before the trace


@dataclass(eq=False)
class Step:
    kind: str  # as in recipe.h
    block: bytearray  # whose pointers are null
    pointers: list[Pointer] = field(default_factory=list)
    written: list[Buffer | None] = field(default_factory=list)  # None also for what pointers in memory reach
    overwritten: list[Buffer] = field(default_factory=list)  # wholly, and not read
    plan: Plan | None = None
    extent: tuple[int, ...] = (1,)
    limits: tuple[int, int] = (0, 0)


class _Accesses:
    """How a kernel uses the pointers in its block."""

    def __init__(self, program: Program) -> None:
        signature, used = program.signature, used_values(program.inlined)
        leaves = zip(program.inlined.body.params, signature.leaves, strict=True)
        self.is_used = {offset: param in used for param, (scalar, offset) in leaves if scalar is PTR}
        self.arrays: dict[int, ArrayParameter] = {}
        for each in signature.arrays.values():
            self.arrays |= dict.fromkeys(signature.leaf_offsets[each.data : each.data + 2], each)
        self.overwritten = {
            offset
            for offset in program.written
            if offset in self.arrays and is_overwritten(program.inlined, self.arrays[offset])
        }
        self.stores_pointers = any(
            signature.leaf_offsets[each.data] in program.written and has_pointers(signature.array_types[name].dtype)
            for name, each in signature.arrays.items()
        )


class Trace(graphs.Graph):
    def __init__(self, device: Device, numbers_vary: bool) -> None:
        super().__init__(device)
        self.numbers_vary = numbers_vary  # Replays give kernels other numbers, so no step may be chosen by these.
        self.steps: list[Step] = []
        self.kept: dict[int, Any] = {}  # what the steps need besides their buffers
        self._buffers: list[Buffer] = []  # by address

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        stream = Stream._default(self.device) if self.device.is_cpu else Stream(self.device)
        with paused(), ScopedStream(stream, sync_enter=False), contextlib.ExitStack() as undo:
            undo.callback(captures.tracing.reset, captures.tracing.set(self))
            undo.callback(core.set_tracing, self, False)
            core.set_tracing(self, True)
            undo.callback(captures.discard, self)
            captures.add(self, stream)
            stream._begin_capture(self, False)
            undo.callback(captures.abort, self)  # the graph itself is of no use
            yield

    def buffer_at(self, address: int) -> Buffer | None:
        place = bisect.bisect(self._buffers, address, key=_start) - 1
        found = self._buffers[place] if place >= 0 else None
        return found if found and address < found.start + found.size and found.root() is not None else None

    # ---- What the runtime reports ----

    def allocated(self, new: array, low: int, high: int) -> None:
        if new.device is self.device and high > low:
            start, end = new._address + low, new._address + high
            first, last = (bisect.bisect_left(self._buffers, address, key=_start) for address in (start, end))
            self._buffers[first:last] = [Buffer(start, end - start, weakref.ref(new))]  # any that were there are gone
            if has_pointers(new.dtype):
                self.pointed_to([new])

    def pointed_to(self, held: list[Any]) -> None:
        """Memory now holds the addresses of these arrays, or the IDs of these objects."""
        for each in held:
            self.kept[id(each)] = each
            if isinstance(each, array):
                for buffer in filter(None, (self.buffer_at(a._address) for a in (each, each.grad) if a is not None)):
                    buffer.pinned = self.kept[id(buffer)] = buffer.root()

    def launched(self, plan: Plan, extent: tuple[int, ...], block: bytes, max_blocks: int, block_dim: int) -> None:
        program = plan.program
        accesses = program.derived.get(_Accesses) or program.derived.setdefault(_Accesses, _Accesses(program))
        step = Step("l", bytearray(block), plan=plan, extent=extent, limits=(max_blocks, block_dim))
        for at, is_used in accesses.is_used.items():
            place = accesses.arrays[at]
            shape = struct.unpack_from(
                f"{len(place.shape)}q", block, program.signature.leaf_offsets[place.data] + SHAPE
            )
            (address,) = _ADDRESS.unpack_from(block, at)
            _ADDRESS.pack_into(step.block, at, _NOWHERE if address and is_used and 0 in shape else 0)
            if address and is_used and 0 not in shape:
                buffer = self._point(step, at, address, at in program.written)
                if buffer and accesses.stores_pointers:
                    buffer.pinned = buffer.root()
                if buffer and at in accesses.overwritten and _padded(shape) == _padded(extent):
                    strides = struct.unpack_from(f"{len(shape)}q", block, at + STRIDES)
                    is_dense = layout.same_steps(shape, strides, layout.dense_strides(shape, place.item_size))
                    if is_dense and math.prod(shape) * place.item_size == buffer.size:
                        step.overwritten.append(buffer)
        if program.writes_indirectly:
            step.written.append(None)
        self._add(step)

    def copied(self, target: array, source: array, stream: Stream) -> None:
        self._transfer("c", target, source, b"", stream)

    def filled(self, target: array, element: bytes, stream: Stream) -> None:
        self._transfer("f", target, target, element, stream)

    def set(self, address: int, element: bytes, count: int, stream: Stream) -> None:
        """A fill on CUDA."""
        if stream._graph is self:
            self._add(self._dense("f", address, None, count, len(element), self.device, element))

    def _keep(self, owner: Any) -> None:
        if not isinstance(owner, array) or (owner.size and self.buffer_at(owner._address) is None):
            self.kept[id(owner)] = owner

    def _note_write(self, written: Any) -> None:
        if not isinstance(written, array) or not written.size:
            return
        if not self.steps or {None, self.buffer_at(written._address)}.isdisjoint(self.steps[-1].written):
            raise RuntimeError("this work is not a launch, a copy or a fill, so a compiled op cannot repeat it")

    # ---- Steps ----

    def _transfer(self, kind: str, target: array, source: array, element: bytes, stream: Stream) -> None:
        if stream._graph is not self or not target.size:
            return
        size = target.dtype._size_
        if not element and source.device.is_cpu and (source.dtype is uint64 or has_pointers(source.dtype)):
            self._pin_addresses_in(source)
        if self.device.is_cuda or (target.is_contiguous and source.is_contiguous):
            origin = None if element else source._address
            return self._add(self._dense(kind, target._address, origin, target.size, size, target.device, element))
        descriptors = [bytes(SHAPE) + each.__treadle_descriptor__()[SHAPE:] for each in (target, source)]
        step = Step(kind, bytearray(b"".join([*descriptors, struct.pack("3q", target.ndim, size, -1), element])))
        if not element:
            self._point(step, DESCRIPTOR_SIZE + DATA, source._address, False)
        self._point(step, DATA, target._address, True)
        return self._add(step)

    def _pin_addresses_in(self, host: array) -> None:
        """Tapes write addresses into records and the handle table. A number that only looks like one is harmless."""
        buffer = self.buffer_at(host._address)
        if host.size * host.dtype._size_ <= MAX_RECORD_SIZE and not (buffer and buffer.is_written):
            for (word,) in _ADDRESS.iter_unpack(host._host_view().tobytes()):
                if found := self.buffer_at(word):
                    found.pinned = found.root()
                    self.kept[id(found.pinned)] = found.pinned

    def _dense(
        self, kind: str, target: int, source: int | None, count: int, size: int, home: Device, element: bytes
    ) -> Step:
        step = Step(kind, dense_transfer(count, size, home, element))
        if source is not None:
            self._point(step, DESCRIPTOR_SIZE + DATA, source, False)
        if (buffer := self._point(step, DATA, target, True)) and buffer.size == count * size:
            step.overwritten.append(buffer)
        return step

    def _point(self, step: Step, at: int, address: int, is_written: bool) -> Buffer | None:
        buffer = self.buffer_at(address)
        step.pointers.append(Pointer(at, address, buffer))
        if is_written:
            step.written.append(buffer)
        return buffer

    def _add(self, step: Step) -> None:
        buffers = [pointer.buffer for pointer in step.pointers]
        step.overwritten = [buffer for buffer in step.overwritten if buffers.count(buffer) == 1]
        for buffer in filter(None, step.written):
            buffer.is_written = True
        for buffer in filter(None, buffers):
            if not buffer.is_written:
                buffer.pinned = buffer.root()
        self.steps.append(step)


def dense_transfer(count: int, size: int, home: Device, element: bytes = b"") -> bytearray:
    """The block of a copy or a fill of neighbouring elements."""
    descriptor = bytes(SHAPE) + struct.pack("8q??6x", count, 0, 0, 0, size, 0, 0, 0, True, True)
    return bytearray(2 * descriptor + struct.pack("3q", 1, size, home.ordinal) + element)


def _start(buffer: Buffer) -> int:
    return buffer.start


def _padded(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1, 1, 1)[:4]
