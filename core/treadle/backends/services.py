"""Where a kernel talks to the outside: checks, printing, native functions and polling for interrupts."""

from collections.abc import Sequence

from treadle.backends import arithmetic, memory
from treadle.backends.atomics import spill
from treadle.backends.gang import STOP, WORKER, WORKER_POLL, WORKER_REPORT, Gang, Unit
from treadle.backends.text import Body, Operand, i32, i64, pointer
from treadle.ir.nodes import Op
from treadle.ir.scalars import F64, I64, Type

FAULT, PRINT = 0, 1
FULL_TANK = 1 << 22  # ops between polls: a millisecond or so


def emit_require(gang: Gang, op: Op) -> list[Operand]:
    reported = [(gang.whole(arg), arg.type) for arg in op.args[1:]]
    _fault_if(gang, op, gang.invert(gang.whole(op.args[0])), reported)
    return []


def emit_index(gang: Gang, op: Op) -> list[Operand]:
    index_type, size_type = (arg.type for arg in op.args)
    given, size = (gang.like(arg, op.results[0]) for arg in op.args)
    common = size_type if index_type.size <= size_type.size else I64
    index, limit = arithmetic.cast(gang, given, index_type, common), arithmetic.cast(gang, size, size_type, common)
    if index_type.is_signed:
        is_negative = gang.binary("ashr", index, index.filled(common.bits - 1))
        index = gang.binary("add", index, gang.binary("and", is_negative, limit))
    _fault_if(gang, op, gang.compare("uge", index, limit), [(given, index_type), (gang.whole(op.args[1]), size_type)])
    return [arithmetic.cast(gang, index, common, size_type)]


def _fault_if(gang: Gang, op: Op, fails: Operand, reported: Sequence[tuple[Operand, Type]]) -> None:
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
    table = gang.scrap(8 * (gang.width + 1) * max(len(reported), 2), "report")
    for k, (value, type_) in enumerate(reported):
        wide = arithmetic.cast(gang, value, type_, F64 if type_.is_float else I64)
        gang.store(wide if wide.count else gang.splat(wide, gang.width), gang.advance(table, 8 * gang.width * k), 8)
    args = [WORKER, i32(kind), i64(gang.unit.site_number(op)), gang.thread, lanes, table, i64(len(reported))]
    gang.do(f"call void @{_reporter(gang.unit)}({', '.join(map(str, args))})")


def _reporter(unit: Unit) -> str:
    """Reports a row of the table for each lane, or for the first lane alone after a fault."""
    if "report" not in unit.symbols:
        unit.symbols["report"] = "report"
        body, table, count = Body(unit.declarations), pointer("%table"), i64(0).named("%count")
        row = body.advance(table, body.binary("mul", count, i64(8 * unit.width)))
        lanes = i64(0).named("%lanes")
        first = body.binary("and", lanes, body.binary("sub", i64(0), lanes))
        with body.each_set_bit(
            body.select(body.compare("eq", i32(0).named("%kind"), i32(FAULT)), first, lanes)
        ) as lane:
            with body.counting(i64(0), count, 1) as k:
                cell = body.binary("add", body.binary("mul", k, i64(unit.width)), lane)
                value = body.load("i64", 0, body.advance(table, body.binary("mul", cell, i64(8))))
                body.store(value, body.advance(row, body.binary("mul", k, i64(8))))
            _call_report(
                body,
                i32(0).named("%kind"),
                i64(0).named("%site"),
                body.binary("add", i64(0).named("%thread"), lane),
                row,
                body.convert("trunc", count, "i32"),
            )
        body.do("ret void")
        params = "ptr %worker, i32 %kind, i64 %site, i64 %thread, i64 %lanes, ptr %table, i64 %count"
        unit.definitions.append(body.text(f"internal void @report({params}) cold noinline optsize nounwind"))
    return "report"


def _call_report(body: Body, *args: Operand) -> None:
    report = body.load("ptr", 0, body.advance(WORKER, WORKER_REPORT))
    body.do(f"call void {report.name}({', '.join(map(str, (WORKER, *args)))})")


def emit_extern(gang: Gang, op: Op) -> list[Operand]:
    extern, values = op.attr, (*op.args, *op.results)
    frame = gang.scrap(8 * (len(values) + extern.reported + 1), "frame")
    slots = [gang.advance(frame, 8 * k) for k in range(len(values) + 1)]
    vectors = [memory.to_stored(gang, gang.vector(arg)) for arg in op.args]
    vectors += [Operand(memory.stored_type(result.type), gang.width, "zeroinitializer") for result in op.results]
    spilled = [spill(gang, vector, slot) for slot, vector in enumerate(vectors)]
    with gang.each_set_bit(gang.bits(gang.active())) as lane:
        for each, slot in zip(spilled, slots, strict=False):
            gang.store(each.read(lane), slot)
        failed = gang.compare("ne", gang.call(i32(0), extern.symbol, frame), i32(0))
        with gang.when(failed, rare=True):
            thread = gang.binary("add", gang.thread, lane)
            _call_report(gang, i32(FAULT), i64(gang.unit.site_number(op)), thread, slots[-1], i32(extern.reported))
        gang.stop_if(failed)
        for each, slot in zip(spilled[len(op.args) :], slots[len(op.args) :], strict=False):
            each.write(lane, gang.load(each.element, 0, slot))
    results = zip(spilled[len(op.args) :], op.results, strict=True)
    return [
        memory.from_stored(gang, each.vector() if gang.width > 1 else each.read(i64(0)), result.type)
        for each, result in results
    ]


def burn_fuel(gang: Gang, amount: int) -> None:
    """Count work done, and now and then ask the worker whether to stop."""
    left = gang.binary("sub", gang.load("i32", 0, gang.fuel), i32(min(amount, FULL_TANK)))
    gang.store(left, gang.fuel)
    with gang.when(gang.compare("slt", left, i32(0)), rare=True):
        gang.store(i32(FULL_TANK), gang.fuel)
        gang.stop_if(gang.value("i1", 0, f"call preserve_mostcc i1 @{_poller(gang.unit)}({WORKER})"))


def _poller(unit: Unit) -> str:
    """Its calling convention keeps the loop's registers, so the loop need not spill around it."""
    if "poll" not in unit.symbols:
        unit.symbols["poll"] = "poll_worker"
        body = Body(unit.declarations)
        poll = body.load("ptr", 0, body.advance(WORKER, WORKER_POLL))
        body.do(f"ret {body.compare('ne', body.value('i32', 0, f'call i32 {poll.name}({WORKER})'), i32(0))}")
        unit.definitions.append(
            body.text("internal preserve_mostcc i1 @poll_worker(ptr %worker) cold noinline nounwind")
        )
    return "poll_worker"
