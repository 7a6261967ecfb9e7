"""Loads and stores. Neighbouring lanes on neighbouring elements use whole vectors, and others go lane by lane."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from treadle.backends import shuffles
from treadle.backends.addresses import (
    MAX_INTERLEAVE,
    Address,
    address_of,
    expected_stride,
    is_evenly_spaced,
    is_uniform,
    lane_pointers,
)
from treadle.backends.gang import Gang
from treadle.backends.text import Operand, constant, i32, i64, scalar_type
from treadle.ir.nodes import Op, Value
from treadle.ir.scalars import BOOL, PTR, Type
from treadle.passes.lookups import is_lookup

_STREAM_ALIGNMENT = 16


def stored_type(type_: Type) -> str:
    return "i8" if type_ is BOOL else scalar_type(type_)


def to_stored(gang: Gang, value: Operand) -> Operand:
    return gang.convert("zext", value, "i8") if value.element == "i1" else value


def from_stored(gang: Gang, value: Operand, type_: Type) -> Operand:
    return gang.compare("ne", value, value.filled(0)) if type_ is BOOL else value


def emit_load(gang: Gang, op: Op) -> list[Operand]:
    address, types = address_of(gang, op.args[0]), [result.type for result in op.results]
    if is_uniform(address):
        fields = zip(types, op.attr, strict=True)
        loaded = [
            gang.load(stored_type(t), 0, gang.advance(address.base, offset), t.size, is_lookup(op))
            for t, offset in fields
        ]
    else:
        loaded = _access(gang, _Access(gang, types, op.attr, None), address)
    return [from_stored(gang, value, type_) for value, type_ in zip(loaded, types, strict=True)]


def emit_store(gang: Gang, op: Op) -> list[Operand]:
    address, values = address_of(gang, op.args[0]), op.args[1:]
    if is_uniform(address):  # The last thread wins, as it would one by one.
        last = i64(gang.width - 1)
        if gang.mask:
            last = gang.binary("sub", i64(63), gang.intrinsic("ctlz", gang.bits(gang.mask), constant(BOOL, True)))
        for value, offset in zip(values, op.attr, strict=True):
            scalar = gang.extract(to_stored(gang, gang.whole(value)), last)
            gang.store(scalar, gang.advance(address.base, offset), value.type.size)
        return []
    vectors = [to_stored(gang, gang.vector(value)) for value in values]
    return _access(
        gang, _Access(gang, [value.type for value in values], op.attr, vectors, op.name == "stream"), address
    )


def access(
    gang: Gang, address: Address, types: Sequence[Type], offsets: Sequence[int], values: list[Operand] | None = None
) -> list[Operand]:
    """Load these fields, or store `values` in them."""
    return _access(gang, _Access(gang, types, offsets, values), address)


def update(
    gang: Gang,
    address: Address,
    type_: Type,
    values: dict[int, Operand],
    combine: Callable[[Operand, Operand], Operand],
) -> None:
    """Combine `values`, by offset, into memory that no other worker touches. Lanes that may collide take turns."""
    _access(gang, _Access(gang, [type_] * len(values), list(values), list(values.values()), combine=combine), address)


@dataclass
class _Access:
    """The fields that each lane loads, or stores if there are `values`."""

    gang: Gang
    types: Sequence[Type]
    offsets: Sequence[int]
    values: list[Operand] | None
    streams: bool = False
    combine: Callable[[Operand, Operand], Operand] | None = None  # what is there with the new value

    def field(self, k: int) -> "_Access":
        return _Access(
            self.gang, self.types[k : k + 1], [0], self.values and self.values[k : k + 1], combine=self.combine
        )

    def fits_block(self, stride: int) -> bool:
        """Whether one run of memory, shuffled, serves all lanes. A store must not touch any gap."""
        size, start = self.types[0].size, min(self.offsets)
        if self._has_run_for_each_field(stride):
            return True
        if stride <= 0 or stride % size or max(self.offsets) - start >= stride:
            return False
        if any(type_.size != size or type_ is PTR for type_ in self.types):
            return False
        if stride > 4 * size and self._rows():
            return False
        if self.values:
            return len(self.offsets) == stride // size <= MAX_INTERLEAVE
        return stride // size <= min(MAX_INTERLEAVE, 4 * len(self.offsets))

    def _has_run_for_each_field(self, stride: int) -> bool:
        """As where each lane takes a column of a matrix. The runs must not overlap, or the lanes' order would show."""
        gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(self.offsets))]
        is_packed = all(type_.size == stride and type_ is not PTR for type_ in self.types)
        return is_packed and min(gaps, default=0) >= self.gang.width * stride

    def block(self, base: Operand, stride: int, mask: Operand | None) -> list[Operand]:
        if self._has_run_for_each_field(stride):
            runs = [(self.field(k), self.gang.advance(base, offset)) for k, offset in enumerate(self.offsets)]
            return [value for field, run in runs for value in field.block(run, stride, mask)]
        gang, size, start = self.gang, self.types[0].size, min(self.offsets)
        base, step = gang.advance(base, start), stride // size
        slots = [(offset - start) // size for offset in self.offsets]
        element = stored_type(self.types[0])
        if self.values:
            fields = [
                gang.convert("bitcast", value, element)
                for _, value in sorted(zip(slots, self.values, strict=True), key=lambda pair: pair[0])
            ]
            self._write(shuffles.interleave(gang, fields), base, mask)
            return []
        count = (gang.width - 1) * step + max(slots) + 1
        reach = range(max(slots) + 1)
        run = (
            _load_masked(gang, element, base, size, step, mask, reach)
            if mask
            else gang.load(element, count, base, size)
        )
        fields = [gang.shuffle(run, None, range(slot, count, step)) if step > 1 else run for slot in slots]
        return [gang.convert("bitcast", field, stored_type(t)) for field, t in zip(fields, self.types, strict=True)]

    def _write(self, run: Operand, base: Operand, mask: Operand | None) -> None:
        gang, size, step = self.gang, self.types[0].size, run.count // self.gang.width
        if self.combine:
            whole = (run.element, run.count, base, size)
            old = _load_masked(gang, run.element, base, size, step, mask, range(step)) if mask else gang.load(*whole)
            run = self.combine(gang.shuffle(old, None, range(run.count)), run)
        if mask:
            for k, (place, part_mask) in enumerate(_masked_parts(gang, base, size, step, mask, range(step))):
                part = gang.shuffle(run, None, range(k * gang.width, (k + 1) * gang.width))
                gang.call(None, f"llvm.masked.store.{part.suffix}.p0", part, place, i32(size), part_mask)
        elif self.streams and gang.width * size >= _STREAM_ALIGNMENT:
            gang.has_streamed = True
            misalignment = gang.binary("and", gang.convert("ptrtoint", base, "i64"), i64(_STREAM_ALIGNMENT - 1))
            gang.either(
                gang.compare("eq", misalignment, i64(0)),
                lambda: gang.do(f"store {run}, {base}, align {_STREAM_ALIGNMENT}, !nontemporal !1"),
                lambda: gang.store(run, base, size),
            )
        else:
            gang.store(run, base, size)

    def scattered(self, address: Address) -> list[Operand]:
        gang, start = self.gang, min(self.offsets)
        rows = self._rows()
        if not rows and not self.combine and all(gang.target.gathers(type_.size) for type_ in self.types):
            whole = lane_pointers(gang, address)
            return [each for k, at in enumerate(self.offsets) for each in self._in_hardware(k, gang.advance(whole, at))]
        pointers = self._each_pointer(address, start)
        if self.values:
            self._scatter(pointers, start, rows)
            return []
        loaded: dict[int, Operand] = {}
        for row in rows:
            runs = [gang.load("float", len(row), gang.advance(pointer, row[0] - start), 4) for pointer in pointers]
            loaded.update(zip(row, shuffles.transpose(gang, runs), strict=False))
        for type_, offset in zip(self.types, self.offsets, strict=True):
            if offset not in loaded:
                loaded[offset] = Operand(stored_type(type_), gang.width, "poison")
                for lane, pointer in enumerate(pointers):
                    scalar = gang.load(stored_type(type_), 0, gang.advance(pointer, offset - start), type_.size)
                    loaded[offset] = gang.insert(loaded[offset], scalar, lane)
        fields = zip(self.types, self.offsets, strict=True)
        return [gang.convert("bitcast", loaded[offset], stored_type(type_)) for type_, offset in fields]

    def _scatter(self, pointers: list[Operand], start: int, rows: list[range]) -> None:
        gang, values = self.gang, dict(zip(self.offsets, self.values or (), strict=True))
        pieces = {}
        for row in rows:
            fields = [gang.convert("bitcast", values[offset], "float") for offset in row]
            groups = shuffles.transpose_groups(gang, [*fields, fields[-1]][:4])
            groups = [gang.intrinsic("arithmetic.fence", group) for group in groups]  # LLVM finds worse shuffles.
            lanes = [(groups[lane % 4], lane - lane % 4) for lane in range(gang.width)]
            pieces[row[0], 4] = [gang.shuffle(group, None, range(at, at + len(row))) for group, at in lanes]
        for type_, offset in zip(self.types, self.offsets, strict=True):
            if not any(offset in row for row in rows):
                pieces[offset, type_.size] = [gang.extract(values[offset], lane) for lane in range(gang.width)]
        for lane, pointer in enumerate(pointers):  # In thread order, for lanes that share an element.
            for (offset, alignment), each in pieces.items():
                place, piece = gang.advance(pointer, offset - start), each[lane]
                if self.combine:
                    piece = self.combine(gang.load(piece.element, piece.count, place, alignment), piece)
                gang.store(piece, place, alignment)

    def _rows(self) -> list[range]:
        """The offsets of runs of three or four 32-bit fields, which each lane can move at once."""
        if self.gang.width < 4 or (self.combine and not self.types[0].is_float):  # Rows are moved as floats.
            return []
        offsets = {offset for offset, type_ in zip(self.offsets, self.types, strict=True) if type_.size == 4}
        rows: list[range] = []
        for offset in sorted(offsets):
            if not rows or offset >= rows[-1].stop:
                # A last run of three is cheaper as four, overlapping the run before.
                candidates = (
                    range(offset, offset + 16, 4),
                    range(offset - 4, offset + 12, 4),
                    range(offset, offset + 12, 4),
                )
                whole = [row for row in candidates if offsets.issuperset(row)]
                rows += [row for row in whole if row[0] == offset or not self.combine][:1]
        return rows

    def _in_hardware(self, k: int, pointers: Operand) -> list[Operand]:
        gang, size = self.gang, i32(self.types[k].size)
        blank = Operand(stored_type(self.types[k]), gang.width, "zeroinitializer")
        suffix = f"{blank.suffix}.{pointers.suffix}"
        if self.values:
            gang.call(None, f"llvm.masked.scatter.{suffix}", self.values[k], pointers, size, gang.active())
            return []
        return [gang.call(blank, f"llvm.masked.gather.{suffix}", pointers, size, gang.active(), blank)]

    def _each_pointer(self, address: Address, start: int) -> list[Operand]:
        gang = self.gang
        is_plain = not address.base.count and len(address.terms) <= 1 and address.scale == 1
        if is_plain and (not gang.mask or self._can_repeat_a_lane(address)):
            # Scalar addressing modes do the arithmetic for free.
            pointers = [gang.advance(address.base, start + lane * address.stride) for lane in range(gang.width)]
            for index, stride in address.terms:
                whole = {value: gang.whole(value) for value in (index, stride)}
                if gang.mask:
                    whole[index] = gang.select(gang.mask, whole[index], _valid_index(gang, index))
                for lane in range(gang.width):
                    picked = {value: gang.extract(operand, lane) for value, operand in whole.items()}
                    pointers[lane] = gang.advance(pointers[lane], gang.distance(index, stride, picked.__getitem__))
            return pointers
        vector = gang.advance(lane_pointers(gang, address), start)
        if gang.mask:  # Inactive lanes use a scrap of stack, which is cheaper than a branch for each.
            vector = gang.select(gang.mask, vector, gang.splat(gang.scrap(max(self.offsets) - start + 8), gang.width))
        return [gang.extract(vector, lane) for lane in range(gang.width)]

    def _can_repeat_a_lane(self, address: Address) -> bool:
        """Whether inactive lanes may simply read an element that is known to exist."""
        is_indexed = len(address.terms) == 1 and self.gang.is_uniform(address.terms[0][1])
        return is_indexed and not address.stride and not self.values


def _valid_index(gang: Gang, index: Value) -> Operand:
    """In every lane. No memory op runs unless some lane is active."""
    lanes = gang.vector(index)
    if index.op and index.op.name == "index":
        return lanes.filled(0)
    first_active = gang.intrinsic("cttz", gang.bits(gang.active()), constant(BOOL, True))
    return gang.splat(gang.extract(lanes, first_active), gang.width)


def _masked_parts(
    gang: Gang, base: Operand, size: int, step: int, mask: Operand, reach: range
) -> Iterator[tuple[Operand, Operand]]:
    """The address and the mask of each vector in a run that has `step` scalars for each lane.

    Those past a lane's `reach` are left out, since the array may end there.
    """
    lanes, width = gang.portable(mask), gang.width
    for first in range(0, step * width, width):
        owners = [at // step if at % step in reach else width for at in range(first, first + width)]
        yield gang.advance(base, first * size), gang.mask_from(gang.shuffle(lanes, lanes.filled(0), owners))


def _load_masked(gang: Gang, element: str, base: Operand, size: int, step: int, mask: Operand, reach: range) -> Operand:
    blank = Operand(element, gang.width, "zeroinitializer")
    # Without the freeze, LLVM 22 may do the load at a blend of its result, even if a store lies between.
    parts = [
        gang.freeze(gang.call(blank, f"llvm.masked.load.{blank.suffix}.p0", place, i32(size), part_mask, blank))
        for place, part_mask in _masked_parts(gang, base, size, step, mask, reach)
    ]
    return shuffles.concatenate(gang, parts)


def _access(gang: Gang, access: _Access, address: Address) -> list[Operand]:
    if address.scale > 1 and not address.stride and not address.terms:
        return _local_vectors(gang, access, address)
    if address.scale > 1:
        results = []
        for k, (type_, offset) in enumerate(zip(access.types, access.offsets, strict=True)):
            base = gang.advance(address.base, offset * gang.width)
            results += access.field(k).scattered(
                Address(base, address.stride + type_.size, address.terms, address.scale)
            )
        return results

    stride = expected_stride(gang, address)
    if stride is None or not access.fits_block(stride):
        return access.scattered(address)
    size, mask = access.types[0].size, gang.mask
    is_slow = bool(access.values) and gang.target.has_slow_masked_stores
    can_mask = gang.target.masks_memory(size) and not (is_slow and stride > size)
    if gang.is_tail and not can_mask:
        return access.scattered(address)
    base, conditions = address.base, [gang.all(mask)] if mask and not can_mask else []
    for index, term_stride in address.terms:
        conditions.append(is_evenly_spaced(gang, index))
        base = gang.advance(base, gang.distance(index, term_stride, gang.first_lane, is_active=False))
    whole, masked = (functools.partial(access.block, base, stride, each) for each in (None, mask))

    def block() -> list[Operand]:
        if not (mask and can_mask):
            return whole()
        is_worth_a_test = (is_slow or stride > size) and not (gang.is_tail or gang.target.has_mask_registers)
        return gang.either(gang.all(mask), whole, masked) if is_worth_a_test else masked()

    return (
        gang.either(gang.conjunction(conditions), block, lambda: access.scattered(address)) if conditions else block()
    )


def _local_vectors(gang: Gang, access: _Access, address: Address) -> list[Operand]:
    """No other gang can see this memory, so a masked store is a load, a blend and a store."""
    loaded = []
    for k, (type_, offset) in enumerate(zip(access.types, access.offsets, strict=True)):
        field = gang.advance(address.base, offset * gang.width)
        old = gang.freeze(gang.load(stored_type(type_), gang.width, field, type_.size))
        if access.values:
            gang.store(gang.select(gang.active(), access.values[k], old), field, type_.size)
        else:
            loaded.append(old)
    return loaded
