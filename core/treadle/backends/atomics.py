"""Atomics. Lanes take their turns in thread order, or are combined first where that cannot be told apart."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from treadle.backends import addresses, memory, shuffles
from treadle.backends.gang import Gang
from treadle.backends.text import Operand, constant, scalar_type
from treadle.ir import ops
from treadle.ir.nodes import Op
from treadle.ir.scalars import F32, Type


def emit_atomic(gang: Gang, op: Op) -> list[Operand]:
    address = addresses.address_of(gang, op.args[0])
    is_observed = not gang.used.isdisjoint(op.results)
    if addresses.is_uniform(address) and op.attr.kind in ops.REDUCTIONS and not is_observed:
        _reduce(gang, op, address.base, [_active_only(gang, op, k) for k in range(len(op.results))])
        return [gang.blank(result) for result in op.results]
    if addresses.is_uniform(address) and op.attr.kind == "add" and gang.width > 1 and _types(op)[0].is_int:
        return _take_numbers(gang, op, address.base)
    elements = [scalar_type(result.type) for result in op.results if is_observed]
    # Ahead of the branch, so that later atomics on the same row can share the arithmetic.
    pointers = address.base if addresses.is_uniform(address) else addresses.lane_pointers(gang, address)

    def each_lane(alone: bool) -> list[Operand]:
        if alone and (olds := _update_together(gang, op, address, is_observed)) is not None:
            return olds[: len(elements)]
        args = [pointers, *map(gang.whole, op.args[1:])]
        olds = gang.lane_by_lane(args, elements, lambda _, own: _update(gang, op, own[0], own[1:], alone, is_observed))
        return olds[: len(elements)]

    return gang.unit.by_sharing(gang, each_lane) or [gang.blank(result) for result in op.results]


def _take_numbers(gang: Gang, op: Op, pointer: Operand) -> list[Operand]:
    """A gang draws from a counter once, and shares the numbers out in thread order."""
    terms = [_active_only(gang, op, k) for k in range(len(op.results))]
    running = [shuffles.running_sum(gang, term) for term in terms]
    totals = [gang.extract(each, gang.width - 1) for each in running]
    olds = gang.unit.by_sharing(gang, lambda alone: _update(gang, op, pointer, totals, alone, is_observed=True))
    before = [gang.binary("sub", *pair) for pair in zip(running, terms, strict=True)]
    return [gang.binary("add", gang.splat(old, gang.width), each) for old, each in zip(olds, before, strict=True)]


def _update_together(gang: Gang, op: Op, address: addresses.Address, is_observed: bool) -> list[Operand] | None:
    """With no other worker, whole vectors or rows can be updated. Gives None where that does not apply."""
    kind, types = op.attr.kind, _types(op)
    if gang.width == 1 or gang.is_tail or kind in ("cas", "exch"):
        return None
    values = [gang.vector(arg) for arg in op.args[1:]]
    if kind in ops.REDUCTIONS and not is_observed and len(set(types)) == 1 and not types[0].is_half:
        _fold_in(gang, op, address, values)
        return []
    if not addresses.has_distinct_lanes(address, types, op.attr.offsets):
        return None
    olds = memory.access(gang, address, types, op.attr.offsets)
    news = [combined(gang, kind, *each) for each in zip(types, olds, values, strict=True)]
    memory.access(gang, address, types, op.attr.offsets, news)
    return olds


def _fold_in(gang: Gang, op: Op, address: addresses.Address, values: list[Operand]) -> None:
    type_, fields = _types(op)[0], dict(zip(op.attr.offsets, values, strict=True))
    combine = partial(combined, gang, op.attr.kind, type_)
    update_each = partial(memory.update, gang, address, type_, fields, combine)
    is_sliding = address.stride == type_.size and not (address.base.count or address.terms)
    if is_sliding and len(fields) > 1:
        _fold_into_neighbours(gang, address, op.attr.kind, type_, fields)
    elif gang.mask or not (shared := addresses.if_shared(gang, address)):
        update_each()
    else:  # as when the threads are sorted by the body that they push on
        gang.either(shared[0], lambda: _reduce(gang, op, shared[1], values, alone=True), update_each)


def _fold_into_neighbours(
    gang: Gang, address: addresses.Address, kind: str, type_: Type, values: dict[int, Operand]
) -> None:
    """Sums into `a[i - 1]`, `a[i]` and so on, as in the adjoint of a stencil.

    A load that partly overlaps a recent store waits until that has reached the cache. So the terms are shifted and
    added in registers. What sticks out is padded to a whole vector, which the next gang's load will match exactly.
    """
    first, width, combine = min(values), gang.width, partial(combined, gang, kind, type_)
    shifts = {(offset - first) // type_.size: value for offset, value in values.items()}
    if gang.mask or max(shifts) > width:
        for offset, value in values.items():
            memory.update(gang, address, type_, {offset: value}, combine)
        return
    nothing = _neutral(gang, kind, type_)
    low = high = nothing
    for shift, value in shifts.items():
        window = range(width - shift, 2 * width - shift)
        low = combine(low, gang.shuffle(nothing, value, window))
        high = combine(high, gang.shuffle(value, nothing, window))

    def add_run(start: int, run: Operand) -> None:
        place = gang.advance(address.base, first + start * type_.size)
        gang.store(combine(gang.load(run.element, run.count, place, type_.size), run), place, type_.size)

    add_run(0, low)
    overhang = gang.shuffle(high, None, range(max(shifts)))
    gang.either(gang.is_followed, lambda: add_run(width, high), lambda: add_run(width, overhang))


def _types(op: Op) -> list[Type]:
    return [arg.type for arg in op.args[1 : 1 + len(op.attr.offsets)]]


def _update(
    gang: Gang, op: Op, pointer: Operand, operands: Sequence[Operand], alone: bool, is_observed: bool
) -> list[Operand]:
    """One thread's atomic, on each component."""
    kind, olds = op.attr.kind, []
    for k, (type_, offset) in enumerate(zip(_types(op), op.attr.offsets, strict=True)):
        field, own = gang.advance(pointer, offset), operands[k :: len(op.attr.offsets)]
        if kind == "cas":
            olds.append(_compare_and_swap(gang, type_, field, *own))
        elif alone and kind != "exch":
            olds.append(gang.load(scalar_type(type_), 0, field))
            gang.store(combined(gang, kind, type_, olds[-1], own[0]), field)
        else:
            olds.append(_modify(gang, kind, type_, field, own[0], _may_be_part_of_a_lock(gang, kind, is_observed)))
    return olds


def _may_be_part_of_a_lock(gang: Gang, kind: str, is_observed: bool) -> bool:
    """Such an atomic also orders other memory accesses. One that releases a waiting thread need not use its result."""
    return kind == "exch" or (kind != "take" and (is_observed or gang.unit.has_waiting_threads))


def _modify(gang: Gang, kind: str, type_: Type, pointer: Operand, operand: Operand, orders_memory: bool) -> Operand:
    prefix = "f" if type_.is_float else "u" * (kind in ("min", "max") and not type_.is_signed)
    instruction = f"atomicrmw {'xchg' if kind in ('exch', 'take') else prefix + kind} {pointer}, {operand}"
    return gang.unit.atomically(
        gang, orders_memory, lambda order: gang.value(operand.element, 0, f"{instruction} {order}")
    )


def _compare_and_swap(gang: Gang, type_: Type, pointer: Operand, expected: Operand, new: Operand) -> Operand:
    old, new = (gang.convert("bitcast", operand, f"i{type_.bits}") for operand in (expected, new))
    seen = gang.unit.atomically(gang, True, lambda order: gang.compare_and_swap(pointer, old, new, order))
    return gang.convert("bitcast", seen, expected.element)


def combined(gang: Gang, kind: str, type_: Type, old: Operand, operand: Operand) -> Operand:
    if kind == "take":
        return operand
    if kind not in ("min", "max"):
        return gang.binary("f" * type_.is_float + kind, old, operand)
    return gang.intrinsic(kind + "num" if type_.is_float else "su"[not type_.is_signed] + kind, old, operand)


def _neutral(gang: Gang, kind: str, type_: Type) -> Operand:
    """What changes nothing. For floats, a negative zero keeps the sign of a zero, and `min` and `max` ignore NaN."""
    if type_.is_float:
        number = -0.0 if kind == "add" else math.nan
    else:
        number = {"min": type_.highest, "max": type_.lowest, "and": -1}.get(kind, 0)
    return constant(type_, number, gang.width if gang.width > 1 else 0)


def _active_only(gang: Gang, op: Op, k: int) -> Operand:
    value = op.args[k + 1]
    operand = gang.vector(value) if gang.width > 1 else gang.operand(value)
    return gang.select(gang.mask, operand, _neutral(gang, op.attr.kind, value.type)) if gang.mask else operand


def _fold(gang: Gang, kind: str, type_: Type, operand: Operand, count: int) -> Operand:
    while operand.count > count:
        half = operand.count // 2
        low, high = (gang.shuffle(operand, None, range(start, start + half)) for start in (0, half))
        operand = combined(gang, kind, type_, low, high)
    return operand


def _is_row_of_sums(gang: Gang, op: Op) -> bool:
    offsets = op.attr.offsets
    is_row = 2 <= len(offsets) <= 4 and offsets == tuple(range(offsets[0], offsets[-1] + 1, 4))
    return is_row and op.attr.kind == "add" and set(_types(op)) == {F32} and gang.width >= 4


def _reduce_row(gang: Gang, op: Op, pointer: Operand, operands: list[Operand], alone: bool) -> None:
    """The sums of up to four vectors share their shuffles, and end up side by side, as memory has them."""
    operands = [_fold(gang, "add", F32, operand, gang.target.lanes) for operand in operands]
    totals = _fold(gang, "add", F32, shuffles.sum_groups(gang, operands), 4)

    def update(is_alone: bool) -> list[Operand]:
        if not is_alone:
            return _update(gang, op, pointer, [gang.extract(totals, k) for k in range(len(operands))], False, False)[:0]
        place, row = gang.advance(pointer, op.attr.offsets[0]), gang.shuffle(totals, None, range(len(operands)))
        gang.store(gang.binary("fadd", gang.load("float", row.count, place, 4), row), place, 4)
        return []

    _by_sharing(gang, alone, update)


def _by_sharing(gang: Gang, alone: bool, emit: Callable[[bool], list[Operand]]) -> list[Operand]:
    return emit(True) if alone else gang.unit.by_sharing(gang, emit)


def _reduce(gang: Gang, op: Op, pointer: Operand, operands: list[Operand], alone: bool = False) -> None:
    """Applies all the lanes' operands to one element. `alone` says that no other worker is running."""
    if _is_row_of_sums(gang, op):
        return _reduce_row(gang, op, pointer, operands, alone)
    pairs = zip(operands, _types(op), strict=True)
    totals = [gang.extract(_fold(gang, op.attr.kind, type_, operand, 1), 0) for operand, type_ in pairs]

    def apply(values: list[Operand]) -> None:
        _by_sharing(gang, alone, lambda is_alone: _update(gang, op, pointer, values, is_alone, False)[:0])

    gang.unit.with_neighbours(gang, op, pointer, totals, apply)


def emit_accumulate(gang: Gang, op: Op) -> list[Operand]:
    if op not in gang.sums:
        gang.sums[op] = [gang.variable(_neutral(gang, op.attr.kind, type_)) for type_ in _types(op)]
    for k, (type_, slot) in enumerate(zip(_types(op), gang.sums[op], strict=True)):
        term = _active_only(gang, op, k)
        gang.store(combined(gang, op.attr.kind, type_, gang.load(term.element, term.count, slot), term), slot)
    return []


def flush_sums(gang: Gang, op: Op, pointer: Operand) -> None:
    count = gang.width if gang.width > 1 else 0
    slots = zip(_types(op), gang.sums[op], strict=True)
    _reduce(gang, op, pointer, [gang.load(scalar_type(type_), count, slot) for type_, slot in slots])
