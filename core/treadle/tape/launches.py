"""A recorded launch: what it needs kept, and how its adjoint is launched."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.passes.footprints import Box
from treadle.runtime import transfer
from treadle.runtime.argument_arrays import part_of
from treadle.runtime.arguments import Packed
from treadle.runtime.array import array
from treadle.runtime.plan import Plan, plan_of, writing_only
from treadle.runtime.recording import Call, Derivatives
from treadle.tape import indirect
from treadle.tape.indirect import Reach
from treadle.tape.records import Record
from treadle.tape.snapshots import Region, Snapshot, Stamp
from treadle.tape.swaps import holding
from treadle.tape.sweep import Sweep, same_layout
from treadle.tape.unseen import Unseen
from treadle.tape.uses import AdjointUse, Recipe, Use
from treadle.types.arrays import DESCRIPTOR_SIZE

_NOTHING: dict[Any, Any] = {}  # shared until a record has something of its own to keep
_NO_ARRAY = bytes(DESCRIPTOR_SIZE)


class LaunchRecord(Record):
    """`kept` has a key for each array that may have been overwritten: its number, or if indirect the array itself.

    The value is a snapshot, or None if none was needed.
    """

    __slots__ = (
        "_adjoint",
        "_graph",
        "_stamps",
        "arrays",
        "call",
        "gradient_of",
        "kept",
        "pairs",
        "reach",
        "stream",
        "use",
    )

    def __init__(self, use: Use, call: Call, arrays: tuple[Any, ...], gradient_of: Derivatives) -> None:
        self.use, self.call, self.arrays, self.gradient_of = use, call, arrays, gradient_of
        self.pairs = core.overlapping_pairs(arrays, use.arrays.written)
        self.reach = Reach(use.arrays, call, arrays) if use.is_indirect else None
        if self.reach is not None and self.reach.arrays:
            self.pairs += self.reach.overlaps(use, arrays)
        self._adjoint: AdjointUse | None = None
        self.stream = call.stream
        self._graph = None if call.stream is None else call.stream._graph
        self.kept: dict[Any, Snapshot | None] = _NOTHING
        self._stamps: dict[array, Stamp] = _NOTHING

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.use.kernel.key

    def reads(self) -> list[tuple[str, array]]:
        return self._labelled(self.use.reads)

    def writes(self) -> list[tuple[str, array]]:
        return self._labelled(self.use.writes)

    def _labelled(self, numbers: frozenset[int]) -> list[tuple[str, array]]:
        return [(self.use.names[k], a) for k, a in enumerate(self.arrays) if k in numbers and a is not None]

    def gradients(self) -> list[Any]:
        if None in self.arrays:
            return [None if a is None else self.gradient_of(a) for a in self.arrays]
        return [*map(self.gradient_of, self.arrays)]

    def _recipe(self, gradients: list[Any]) -> Recipe:
        return self.use.recipe(gradients, self.reach is not None and self.reach.is_active(self.gradient_of), self.pairs)

    # ---- Before something is overwritten ----

    def _adjoint_if_any(self) -> AdjointUse | None:
        self._adjoint = self._recipe(self.gradients()).adjoint_if_any
        return self._adjoint

    def stamp(self, region: Region) -> None:
        self._stamps = self._stamps | {region.array: Stamp(region.watches)}

    def protect_from_itself(self, regions: dict[array, Region]) -> None:
        """Arm snapshots of the old values that the launch is about to destroy."""
        if (adjoint := self._adjoint_if_any()) is None:
            return
        for number in adjoint.endangered:
            for key, a in self.members(number):
                regions[a].find_watches()
                self._keep(key, number, regions[a], adjoint)

    def protect(self, region: Region) -> None:
        """Arm snapshots of what is needed of an array that something else may be about to overwrite."""
        adjoint, a = self._adjoint or self._adjoint_if_any(), region.array
        for number, each in enumerate(self.arrays):
            if each is a and number not in self.kept:
                self._keep(number, number, region, adjoint)
        if self.reach is not None and a in self.reach.arrays and a not in self.kept:
            self._keep(a, self.use.indirect, region, adjoint)

    def protect_early(self, region: Region, unseen: Unseen) -> None:
        """Copy what is needed of an array that may be overwritten without notice."""
        adjoint = self._adjoint or self._adjoint_if_any()
        for number in adjoint.needed if adjoint is not None else ():
            for key, a in self.members(number):
                if a is region.array:
                    if key not in self.kept:
                        self._keep(key, number, region, adjoint)
                    unseen.keep(self.kept[key], self.call.extent, self.use.labels[number])  # type: ignore[arg-type]

    def _keep(self, key: Any, number: int, region: Region, adjoint: AdjointUse | None) -> None:
        snapshot = None
        if adjoint is not None and number in adjoint.needed:
            snapshot = region.snapshot(self._box(number, adjoint), self.stream, self._graph)
        if self.kept is _NOTHING:
            self.kept = {}
        self.kept[key] = snapshot

    def members(self, number: int) -> list[tuple[Any, array]]:
        """The key and the array of everything that has a number."""
        if number == self.use.indirect:
            return [(a, a) for a in self.reach.arrays] if self.reach else []
        return [] if self.arrays[number] is None else [(number, self.arrays[number])]

    def _box(self, number: int, adjoint: AdjointUse) -> Box | None:
        """The part of an array that the adjoint reads, which a custom gradient can make more than the kernel read."""
        if number == self.use.indirect:
            return None
        boxes, block = adjoint.boxes(number), self.call.block
        if boxes.block_size > len(block):
            gradients = [self.arrays[k] for k in adjoint.differentiated]  # which have the same layouts
            descriptors = [_NO_ARRAY if a is None else a.__treadle_descriptor__() for a in gradients]
            block = b"".join([block, bytes(-len(block) % 8), *descriptors])
        return boxes.find(self.call.extent, block, self.arrays[number])

    # ---- Backwards ----

    def backward(self, sweep: Sweep) -> None:
        gradients = self.gradients()
        recipe = self._recipe(gradients)
        if sweep.gaps.are_possible or self.reach:
            sweep.gaps.note_launch(self, recipe)
        for message in recipe.cuts:
            sweep.warnings[message] = None
        if not recipe.has_work:
            return
        if not recipe.is_enabled:
            problem = f"the gradient stops at kernel `{self.name}`, which has enable_backward=False"
            sweep.warnings[f"{problem}, so the gradients of what came before it are incomplete"] = None
            return
        adjoint, call = recipe.adjoint, self.call
        values = [*call.values]
        if sweep.uncleared:
            for _, a in self.writes():
                sweep.wants_cleared(a)
        for number in adjoint.uncleared:
            sweep.uncleared[self.arrays[number]] = self.use.labels[number]
        if self._stamps:
            self._check_versions(adjoint)
        stand_ins = self._stand_ins(sweep, adjoint) if self.kept or adjoint.scratch_groups else _NOTHING
        if stand_ins or self.use.packed_parameters:
            self._substitute(values, stand_ins)
        values += map(gradients.__getitem__, adjoint.differentiated)
        kept = sweep.retains and sweep.before_zeroing((self.arrays[k], gradients[k]) for k in recipe.stored)
        plan = adjoint.kernel.launch_state or plan_of(adjoint.kernel)
        if self.reach is None:
            call.launch(plan, values, None)
        else:
            self._launch_indirect(plan, values, self.reach, recipe, self._rewound(sweep, self.reach, recipe, stand_ins))
        if kept:
            sweep.after_zeroing(kept)

    def _check_versions(self, adjoint: AdjointUse) -> None:
        for number in adjoint.needed:
            for key, a in self.members(number):
                if a in self._stamps:
                    self._stamps[a].check(self.kept.get(key), self.use.labels[number])

    def _saved(self, sweep: Sweep, key: Any, number: int) -> tuple[Box | None, array | None]:
        if key not in self.kept:
            return None, None
        if (snapshot := self.kept[key]) is None:
            raise GradientError(
                f"{self.use.labels[number]} may have been overwritten before the launch's arrays had all their "
                "gradients, so its values were not kept; set requires_grad=True before recording"
            )
        return snapshot.box, sweep.saved(snapshot)

    def _stand_ins(self, sweep: Sweep, adjoint: AdjointUse) -> dict[int, array]:
        """Arrays with the old values, to pass in place of the user's, by number."""
        stand_ins: dict[int, array] = {}
        for number in adjoint.only_read:
            if (a := self.arrays[number]) is None or not a.size:
                continue
            box, saved = self._saved(sweep, number, number)
            if saved is not None and box is None and same_layout(saved, a):
                stand_ins[number] = saved
            elif saved is not None:
                stand_ins |= self._staged(sweep, adjoint, [number])
        for group in adjoint.scratch_groups:
            if numbers := [k for k in group if self.arrays[k] is not None and self.arrays[k].size]:
                stand_ins |= self._staged(sweep, adjoint, numbers)
        return stand_ins

    def _staged(self, sweep: Sweep, adjoint: AdjointUse, numbers: list[int]) -> dict[int, array]:
        """Workspaces that overlap as these arrays do, and have their old values as far as the adjoint reads them."""
        spaces = dict(zip(numbers, sweep.workspaces(numbers[0], [self.arrays[k] for k in numbers]), strict=True))
        for number, space in spaces.items():
            box, values = self._saved(sweep, number, number)
            if values is None:
                box = self._box(number, adjoint)
                values = part_of(self.arrays[number], box)
            transfer.copy(part_of(space, box), values, None)
        return spaces

    def _substitute(self, values: list[Any], stand_ins: dict[int, array]) -> None:
        """Put in the stand-ins, and say that nothing is written, since the adjoint writes only to those."""
        finder = self.use.arrays
        for index in self.use.packed_parameters:
            if type(value := values[index]) is Packed and value.written:
                values[index] = value._replace(written=())
        for number, a in stand_ins.items():
            index, field = finder.places[number]
            values[index] = with_field(values[index], field, finder.field_offset(number), a) if field else a
        for number in self.use.pointers:  # or the launch would take what they point to for written
            index, field = finder.places[number]
            if not field and (a := stand_ins.get(number, self.arrays[number])) is not None:
                values[index] = Packed(a.__treadle_descriptor__(), a, (a,))

    def _launch_indirect(
        self, plan: Plan, values: list[Any], reach: Reach, recipe: Recipe, contents: dict[array, array | None]
    ) -> None:
        """Nothing can stand in for indirect memory, so it gets these `contents` for the length of the launch."""
        gradients = map(self.gradient_of, reach.floats) if self.use.indirect in recipe.active else ()

        def launch() -> None:
            with writing_only([gradient for gradient in gradients if gradient is not None]):
                self.call.launch(plan, values, None)

        indirect.run_with_tangents(reach.tangent_records, launch, map(holding, contents, contents.values()))

    def _rewound(
        self, sweep: Sweep, reach: Reach, recipe: Recipe, stand_ins: dict[int, array]
    ) -> dict[array, array | None]:
        """What indirect arrays must hold for the adjoint. None stands for the present values, which it overwrites."""
        number, adjoint = self.use.indirect, recipe.adjoint
        contents: dict[array, array | None] = {}
        for a in reach.arrays if number in adjoint.needed else ():
            saved = self._saved(sweep, a, number)[1]
            if saved is not None or (number in adjoint.scratch and a.writable):
                contents[a] = saved
        if number in recipe.active:
            for k in self.use.pointers:
                if (a := self.arrays[k]) is not None:
                    snapshot = self.kept.get(k)
                    saved = None if snapshot is None else sweep.saved(snapshot)
                    target = stand_ins.get(k, a)
                    self._repoint(contents, reach, target, target, a, _held_by(saved) or _held_by(a))
            for a in reach.structs:
                structs = contents.get(a) or a
                self._repoint(contents, reach, a, structs, a, _held_by(structs))
        return contents

    def _repoint(
        self,
        contents: dict[array, Any],
        reach: Reach,
        target: array,
        structs: array,
        original: array,
        held: Mapping[int, array],
    ) -> None:
        """Have `target` hold the values of `structs` with the gradients of this pass, if those are others."""
        gradients = [(a, self.gradient_of(a)) for a in held.values()]
        if any(own is not a._grad or (own is not None and id(own) not in held) for a, own in gradients):
            contents[target] = indirect.with_gradients(reach.on_host(structs, original), gradients)


def _held_by(structs: array | None) -> Mapping[int, array]:
    """The arrays and gradients that some structs were made with, by id."""
    return {} if structs is None else structs._root._pointed_to


def with_field(packed: Packed, field: str, offset: int, a: array) -> Packed:
    """A struct argument with another array in one field."""
    descriptor, position = a.__treadle_descriptor__(), packed.fields.index(field)
    data = packed.data[:offset] + descriptor + packed.data[offset + len(descriptor) :]
    return packed._replace(data=data, arrays=(*packed.arrays[:position], a, *packed.arrays[position + 1 :]))


def replaced(use: Use, call: Call, arrays: Iterable[tuple[int, array]]) -> Call:
    """A launch with other array objects for the same memory, which are given by number."""
    values: list[Any] = [*call.values]
    for number, a in arrays:
        values[use.arrays.places[number][0]] = a
    return call._replace(values=tuple(values))
