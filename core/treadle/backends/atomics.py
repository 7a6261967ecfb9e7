"""Atomics: one lane after another in thread order, and as plain updates when the launch has one worker."""

from collections.abc import Callable, Sequence

from treadle.backends import memory
from treadle.backends.gang import WORKER, WORKER_ALONE, Gang
from treadle.backends.text import Operand, constant, i32, scalar_type
from treadle.ir.nodes import Op
from treadle.ir.scalars import Type


def emit_atomic(gang: Gang, op: Op) -> list[Operand]:
    address, kind, offsets = memory.address_of(gang, op.args[0]), op.attr.kind, op.attr.offsets
    types = [result.type for result in op.results]
    is_observed = not gang.used.isdisjoint(op.results)
    if gang.width == 1:
        operands = [gang.operand(arg) for arg in op.args[1:]]
        return _by_worker_count(
            gang, lambda alone: _update(gang, kind, types, offsets, address.base, operands, alone, is_observed)
        )
    vectors = [gang.vector(arg) for arg in op.args[1:]]
    if memory.is_uniform(address) and kind == "add" and not is_observed:
        _add_totals(
            gang, types, offsets, address.base, [_active_only(gang, *pair) for pair in zip(vectors, types, strict=True)]
        )
        return [gang.blank(result) for result in op.results]

    spilled = [spill(gang, vector, slot) for slot, vector in enumerate([memory.lane_pointers(gang, address), *vectors])]
    olds = spilled[1 : 1 + len(types)]  # Each lane's old value takes the place of its operand.

    def each_lane(alone: bool) -> list[Operand]:
        with gang.each_set_bit(gang.bits(gang.active())) as lane:
            pointer, *operands = (each.read(lane) for each in spilled)
            for old, value in zip(
                olds, _update(gang, kind, types, offsets, pointer, operands, alone, is_observed), strict=True
            ):
                if is_observed:
                    old.write(lane, value)
        return []

    _by_worker_count(gang, each_lane)
    return [old.vector() for old in olds]


class Spilled:
    """A vector on the stack, where a loop can pick its lanes."""

    def __init__(self, gang: Gang, element: str, address: Operand) -> None:
        self.gang, self.element, self.address = gang, element, address

    def _lane(self, lane: Operand) -> Operand:
        return self.gang.value("ptr", 0, f"getelementptr {self.element}, {self.address}, {lane}")

    def read(self, lane: Operand) -> Operand:
        return self.gang.load(self.element, 0, self._lane(lane))

    def write(self, lane: Operand, value: Operand) -> None:
        self.gang.store(value, self._lane(lane))

    def vector(self) -> Operand:
        return self.gang.load(self.element, self.gang.width, self.address, 8)


def spill(gang: Gang, vector: Operand, slot: int) -> Spilled:
    address = gang.scrap(8 * gang.width, ("spill", slot))
    gang.store(vector, address, 8)
    return Spilled(gang, vector.element, address)


def _by_worker_count(gang: Gang, emit: Callable[[bool], list[Operand]]) -> list[Operand]:
    alone = gang.compare("ne", gang.load("i32", 0, gang.advance(WORKER, WORKER_ALONE)), i32(0))
    return gang.either(alone, lambda: emit(True), lambda: emit(False))


def _update(
    gang: Gang,
    kind: str,
    types: Sequence[Type],
    offsets: Sequence[int],
    pointer: Operand,
    operands: Sequence[Operand],
    alone: bool,
    is_observed: bool,
) -> list[Operand]:
    olds = []
    for k, (type_, offset) in enumerate(zip(types, offsets, strict=True)):
        field, own = gang.advance(pointer, offset), operands[k :: len(types)]
        if kind == "cas":
            olds.append(_compare_and_swap(gang, type_, field, *own))
        elif alone and kind != "exch":
            olds.append(gang.load(scalar_type(type_), 0, field))
            gang.store(_combined(gang, kind, type_, olds[-1], own[0]), field)
        else:
            prefix = "f" if type_.is_float else "u" * (kind in ("min", "max") and not type_.is_signed)
            order = "seq_cst" if is_observed or kind == "exch" else "monotonic"  # Locks are made of those.
            name = "xchg" if kind == "exch" else prefix + kind
            olds.append(gang.value(own[0].element, 0, f"atomicrmw {name} {field}, {own[0]} {order}"))
    return olds


def _combined(gang: Gang, kind: str, type_: Type, old: Operand, operand: Operand) -> Operand:
    if kind not in ("min", "max"):
        return gang.binary("f" * type_.is_float + kind, old, operand)
    return gang.intrinsic(kind + "num" if type_.is_float else "su"[not type_.is_signed] + kind, old, operand)


def _compare_and_swap(gang: Gang, type_: Type, pointer: Operand, expected: Operand, new: Operand) -> Operand:
    bits = f"i{type_.bits}"
    old, new = gang.convert("bitcast", expected, bits), gang.convert("bitcast", new, bits)
    pair = gang.value(f"{{{bits}, i1}}", 0, f"cmpxchg {pointer}, {old}, {new} seq_cst seq_cst")
    return gang.convert("bitcast", gang.value(bits, 0, f"extractvalue {pair}, 0"), expected.element)


def _nothing(type_: Type, count: int) -> Operand:
    """Adding a negative zero changes no float, not even a zero."""
    return constant(type_, -0.0 if type_.is_float else 0, count)


def _active_only(gang: Gang, vector: Operand, type_: Type) -> Operand:
    return gang.select(gang.mask, vector, _nothing(type_, vector.count)) if gang.mask else vector


def _add_totals(
    gang: Gang, types: Sequence[Type], offsets: Sequence[int], pointer: Operand, sums: list[Operand]
) -> None:
    totals = []
    for vector, type_ in zip(sums, types, strict=True):
        while vector.count > 1:
            half = vector.count // 2
            low, high = (gang.shuffle(vector, None, range(start, start + half)) for start in (0, half))
            vector = _combined(gang, "add", type_, low, high)
        totals.append(gang.extract(vector, 0))
    _by_worker_count(gang, lambda alone: _update(gang, "add", types, offsets, pointer, totals, alone, False))


def emit_accumulate(gang: Gang, op: Op) -> list[Operand]:
    count = gang.width if gang.width > 1 else 0
    if op not in gang.sums:
        gang.sums[op] = [gang.variable(_nothing(value.type, count)) for value in op.args[1:]]
    for value, slot in zip(op.args[1:], gang.sums[op], strict=True):
        term = _active_only(gang, gang.vector(value) if count else gang.operand(value), value.type)
        gang.store(_combined(gang, "add", value.type, gang.load(term.element, count, slot), term), slot)
    return []


def flush_sums(gang: Gang, op: Op, pointer: Operand) -> None:
    types = [value.type for value in op.args[1:]]
    count = gang.width if gang.width > 1 else 0
    sums = [gang.load(scalar_type(type_), count, slot) for type_, slot in zip(types, gang.sums[op], strict=True)]
    _add_totals(gang, types, op.attr, pointer, sums)
