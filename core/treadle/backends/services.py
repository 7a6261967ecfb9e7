"""Where a kernel talks to the outside: checks, printing, native functions and polling for interrupts."""

from collections.abc import Sequence

from treadle.backends import arithmetic, memory
from treadle.backends.gang import STOP, Gang
from treadle.backends.text import Operand, i32, i64
from treadle.backends.unit import FAULT, PRINT
from treadle.ir import ops
from treadle.ir.nodes import Op, Value
from treadle.ir.scalars import F64, I64, U64, Type
from treadle.passes.provenance import offset_chain

FULL_TANK = 1 << 22  # ops between polls: a millisecond or so
_MOST_UNPOLLED_OPS = 64
_UNPOLLED = ops.PURE | ops.CHECKS | {"load", "store", "if"}


def emit_require(gang: Gang, op: Op) -> list[Operand]:
    reported = [(gang.whole(arg), arg.type) for arg in op.args[1:]]
    fault_if(gang, op, gang.invert(gang.whole(op.args[0])), reported)
    return []


def emit_index(gang: Gang, op: Op) -> list[Operand]:
    index_type, size_type = (arg.type for arg in op.args)
    given, size = (gang.like(arg, op.results[0]) for arg in op.args)
    common = size_type if index_type.size <= size_type.size else I64
    index, limit = arithmetic.cast(gang, given, index_type, common), arithmetic.cast(gang, size, size_type, common)
    reported = [(given, index_type), (gang.whole(op.args[1]), size_type)]
    if index_type.is_signed and not index.count:
        # Negative indices are rare, so wrapping waits for the check to fail, and an address waits for nothing.
        usual = gang.block
        with gang.when(gang.compare("uge", index, limit), rare=True):
            wrapped = gang.binary("add", index, limit)
            fault_if(gang, op, gang.compare("uge", wrapped, index), reported)  # Only a valid index carries.
            rare = gang.block
        (index,) = gang.phis([[(index, usual), (wrapped, rare)]])
    else:
        if index_type.is_signed:
            is_negative = gang.binary("ashr", index, index.filled(common.bits - 1))
            index = gang.binary("add", index, gang.binary("and", is_negative, limit))
        fault_if(gang, op, gang.compare("uge", index, limit), reported)
    return [arithmetic.cast(gang, index, common, size_type)]


def fault_if(gang: Gang, op: Op, fails: Operand, reported: Sequence[tuple[Operand, Type]]) -> None:
    culprits = gang.among_active(fails) if fails.count else gang.active()
    fault, after = gang.fresh("fault"), gang.fresh("after")
    gang.branch(gang.any(culprits) if fails.count else fails, fault, after, rare=True)
    gang.start(fault)
    _report(gang, FAULT, op, gang.bits(culprits), reported)
    gang.jump(STOP)
    gang.start(after)


def emit_print(gang: Gang, op: Op) -> list[Operand]:
    _report(gang, PRINT, op, gang.bits(gang.active()), [(gang.whole(arg), arg.type) for arg in op.args])
    return []


def _report(gang: Gang, kind: int, op: Op, lanes: Operand, reported: Sequence[tuple[Operand, Type]]) -> None:
    """Values are reported as 64-bit integers or doubles."""
    table = gang.scrap(8 * gang.width * max(len(reported), 1), "report")
    for k, (value, type_) in enumerate(reported):
        wide = arithmetic.cast(gang, value, type_, F64 if type_.is_float else I64)
        if gang.width > 1 and not wide.count:
            wide = gang.splat(wide, gang.width)
        gang.store(wide, gang.advance(table, 8 * gang.width * k), 8)
    gang.unit.report(gang, kind, gang.unit.specialised.site_number(op), lanes, table, len(reported))


def emit_extern(gang: Gang, op: Op) -> list[Operand]:
    extern, first_result = op.attr, len(op.args)
    first_reported = first_result + len(op.results)
    frame = gang.scrap(8 * (first_reported + extern.reported + 1), "frame")
    slots = [gang.advance(frame, 8 * k) for k in range(first_reported + extern.reported)]

    def call(lane: Operand, args: list[Operand]) -> list[Operand]:
        for arg, slot in zip(args, slots, strict=False):
            gang.store(arg, slot)
        failed = gang.compare("ne", gang.call(i32(0), extern.symbol, frame), i32(0))
        with gang.when(failed, rare=True):
            reported = [(gang.load("i64", 0, slot), I64) for slot in slots[first_reported:]]
            _report(gang, FAULT, op, gang.binary("shl", i64(1), lane), reported)
        gang.stop_if(failed)
        return [gang.load(element, 0, slot) for element, slot in zip(elements, slots[first_result:], strict=False)]

    elements = [memory.stored_type(result.type) for result in op.results]
    args = [memory.to_stored(gang, gang.whole(arg)) for arg in op.args]
    results = gang.lane_by_lane(args, elements, call)
    return [memory.from_stored(gang, value, result.type) for value, result in zip(results, op.results, strict=True)]


def walks_memory(loop: Op) -> bool:
    """Whether each trip of a small loop goes on to the next element of an array, so that it ends as a copy would."""
    body = loop.regions[0]
    if loop.name != "for" or loop.args[0].type is not U64:  # A narrower index could wrap.
        return False
    inside = [*body.walk()]
    if len(inside) > _MOST_UNPOLLED_OPS or any(op.name not in _UNPOLLED for op in inside):
        return False
    changing = {*body.params, *(value for op in inside for value in op.results)}

    def counts_up(index: Value) -> bool:
        if index.op and index.op.name in ("add", "cast") and index.type.size == 8:
            moving = [arg for arg in index.op.args if arg in changing]
            return len(moving) == 1 and counts_up(moving[0])
        return index is body.params[0]

    terms = [term for op in body.ops if op.name in ("load", "store") for term in offset_chain(op.args[0])[1]]
    return any(stride.const and counts_up(index) for index, stride in terms)


def burn_fuel_ahead(gang: Gang, trips: Operand, amount: int) -> None:
    """For all the trips of a loop at once."""
    counted = gang.convert("trunc", gang.intrinsic("umin", trips, i64(FULL_TANK)), "i32")
    _burn(gang, gang.binary("shl", counted, i32(min(amount, _MOST_UNPOLLED_OPS).bit_length() - 1)))


def burn_fuel(gang: Gang, amount: int) -> None:
    """Count work done, and now and then ask the worker whether to stop."""
    _burn(gang, i32(min(amount, FULL_TANK)))


def _burn(gang: Gang, amount: Operand) -> None:
    left = gang.binary("sub", gang.load("i32", 0, gang.fuel), amount)
    gang.store(left, gang.fuel)
    with gang.when(gang.compare("slt", left, i32(0)), rare=True):
        gang.store(i32(FULL_TANK), gang.fuel)
        gang.stop_if(gang.unit.should_stop(gang))
