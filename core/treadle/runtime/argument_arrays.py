"""The arrays that a launch's arguments hold or lead to, and the parts of them that it can touch."""

import bisect
import operator
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from treadle._native import core
from treadle.caching import cached_property
from treadle.compiler.program import Program
from treadle.frontend.kernel import Kernel
from treadle.ir.scalars import U64
from treadle.passes import footprints
from treadle.passes.footprints import Box, Footprint
from treadle.runtime import captures, handle_ids, handles
from treadle.runtime.arguments import Packed, pointed_to
from treadle.runtime.array import array
from treadle.runtime.device import device_at, devices_in_use
from treadle.runtime.recording import Call

_MAX_REMEMBERED_BOXES = 1 << 16


class Lookups(NamedTuple):
    """The objects that a launch may look up."""

    possible: list[Any]  # all on its device, if the host cannot tell at once
    named: list[Any]  # those whose IDs the host has seen
    unread: list[array]  # where the IDs of the others are


class ArgumentArrays:
    """Numbers a kernel's arrays, fields of structs included, in the order of its signature."""

    def __init__(self, kernel: Kernel, program: Program) -> None:
        self._program = program
        signature = program.signature
        self.names = tuple(signature.arrays)
        self.offsets = [signature.leaf_offsets[each.data] for each in signature.arrays.values()]
        indices = [bisect.bisect_right(signature.offsets, offset) - 1 for offset in self.offsets]
        # The index of the parameter that holds each, and the field within it if that is a struct.
        self.places = [
            (k, name[len(kernel.parameters[k].name) + 1 :]) for k, name in zip(indices, self.names, strict=True)
        ]
        self.written = tuple(k for k, offset in enumerate(self.offsets) if offset in program.written)
        self._footprints: dict[tuple[int, Any], Boxes] = {}
        self.of: Callable[[Sequence[Any]], tuple[Any, ...]] = self._gather
        if indices and not program.writes_indirectly and not any(field for _, field in self.places):
            self.of = operator.itemgetter(*indices) if len(indices) > 1 else lambda values: (values[indices[0]],)

    def _gather(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([array_in(values[index], field) for index, field in self.places])

    def boxes(self, number: int, kinds: Container[str]) -> "Boxes":
        """Finds the part of the array at that number which ops of these kinds can reach."""
        if (boxes := self._footprints.get((number, kinds))) is None:
            boxes = self._footprints[number, kinds] = Boxes(self._program, self.names[number], kinds)
        return boxes

    def field_offset(self, number: int) -> int:
        """Where the descriptor of an array is in the struct argument that holds it."""
        return self.offsets[number] - self._program.offsets[self.places[number][0]]

    def written_by(self, call: Call) -> list[array]:
        """The parts of the arguments that a launch may write, of those that have a guard."""
        arrays, parts = self.of(call.values), []
        for number, boxes in self._written_boxes:
            if (a := arrays[number]) is not None and core.is_guarded(a):
                parts.append(part_of(a, boxes.find(call.extent, call.block, a)))
        return parts

    @cached_property
    def _written_boxes(self) -> list[tuple[int, "Boxes"]]:
        return [(number, self.boxes(number, footprints.WRITES)) for number in self.written]

    def written_indirectly_by(self, call: Call) -> list[array]:
        arrays = self.of(call.values)
        return [a for a in self.indirect(arrays, self.handles(call, arrays).possible) if a.writable]

    def handles(self, call: Call, arrays: Sequence[Any]) -> Lookups:
        if not self._program.uses_handles:
            return Lookups([], [], [])
        constants, offsets = self._places_of_ids
        named = handles.find([*constants, *(int(U64.from_bytes(call.block, at)) for at in offsets)])
        unread = []
        for a in filter(handle_ids.may_hold_ids, (*arrays, *self.indirect(arrays, []))):
            if handle_ids.is_quick_to_scan(a):
                named += handle_ids.named_in(a)
            else:
                unread.append(a)
        named = [*dict.fromkeys(named)]
        return Lookups(named if named and not unread else handles.live_on(device_at(call.ordinal)), named, unread)

    @cached_property
    def _places_of_ids(self) -> tuple[set[int], list[int]]:
        return handle_ids.constants_in(self._program), handle_ids.offsets_in(self._program)

    def behind_any_handle(self) -> list[array]:
        live = [each for device in devices_in_use() for each in handles.live_on(device)]
        return self.indirect((), live) if self._program.uses_handles else []

    @staticmethod
    def indirect(arrays: Sequence[Any], handles: Sequence[Any]) -> list[array]:
        """The arrays that the launch can reach through pointers that it reads from memory."""
        entries, records = [handle._entry for handle in handles], [handle._record for handle in handles]
        structs = [a for a in arrays if a is not None and a.dtype._scalar_ is None]
        return entries + records + pointed_to(structs + records)


class Boxes:
    """A footprint that remembers its answers, since a rollout asks the same questions in every epoch."""

    def __init__(self, program: Program, name: str, kinds: Container[str]) -> None:
        self._footprint = Footprint(program.inlined, program.signature.arrays[name], kinds)
        self._leaves = [program.signature.leaves[position] for position in self._footprint.leaves]
        self._known: dict[Any, Box | None] = {}
        self.block_size = 0  # as far as the arguments matter
        formats = []
        for scalar, at in self._leaves:
            formats.append(f"{at - self.block_size}x{scalar.size}s")
            self.block_size = at + scalar.size
        self._relevant_bytes = struct.Struct("".join(formats)).unpack_from

    def find(self, extent: tuple[int, ...], block: bytes, a: array) -> Box | None:
        """The box for a launch in which the array is `a`, or None for all of it."""
        if self._footprint.is_whole or ((trace := captures.current_trace()) and trace.numbers_vary):
            return None
        key = extent, a.shape, self._relevant_bytes(block)
        try:
            return self._known[key]
        except KeyError:
            if len(self._known) >= _MAX_REMEMBERED_BOXES:
                self._known.clear()
            leaves = [scalar.from_bytes(block, at) for scalar, at in self._leaves]
            box = self._known[key] = self._footprint.box(extent, leaves, a.shape)
            return box


def array_in(value: Any, field: str) -> Any:
    """The array that a converted argument is, or has in a field."""
    if type(value) is not Packed:
        return value
    if not field:
        return value.arrays[0] if value.arrays else None
    return value.arrays[value.fields.index(field)] if field in value.fields else None


def part_of(a: array, box: Box | None) -> array:
    """A view of the elements in a box, without a gradient."""
    return a if box is None else a._part(box)
