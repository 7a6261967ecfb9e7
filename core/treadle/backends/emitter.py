"""Emits regions for a gang: the dispatch on ops, and branches, loops and calls under a mask."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from treadle.backends import arithmetic, atomics, memory, services, stack, sweeps
from treadle.backends.gang import STOP, Gang
from treadle.backends.text import Operand, i32, i64, type_text
from treadle.backends.unit import ATTRIBUTES, Unit
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.passes.estimate import is_cheap
from treadle.passes.lanes import Lanes
from treadle.passes.prune import used_values

_SHORT_LOOP = 256  # trips that need no poll


def enter_kernel(unit: Unit, function: Function, grid: Operand, arguments: Operand) -> Gang:
    """Begin a function whose parameters are those of the kernel."""
    specialised = unit.specialised
    gang = Gang(unit, Lanes.of_kernel(function, unit.width, specialised.axis))
    gang.store(i32(services.FULL_TANK), gang.fuel)
    gang.extents = [gang.load("i64", 0, gang.advance(grid, 8 * axis)) for axis in range(specialised.rank)]
    load_arguments(gang, function, arguments)
    return gang


def load_arguments(gang: Gang, function: Function, arguments: Operand) -> None:
    """Make ready to emit this form of the kernel too."""
    gang.used |= used_values(function)
    for param, offset in zip(function.body.params, gang.unit.specialised.offsets, strict=True):
        if param in gang.used:
            stored = gang.load(memory.stored_type(param.type), 0, gang.advance(arguments, offset))
            gang.held[param] = memory.from_stored(gang, stored, param.type)


def emit_region(gang: Gang, region: Region) -> None:
    for op in region.ops:
        if op.name != "offset" or gang.is_uniform(op.results[0]):
            gang.held.update(zip(op.results, _EMITTERS.get(op.name, _pure)(gang, op), strict=True))


def _pure(gang: Gang, op: Op) -> list[Operand]:
    result = op.results[0]
    args = [gang.like(arg, result) for arg in op.args]
    if op.name == "select" and gang.is_uniform(op.args[0]):
        args[0] = gang.operand(op.args[0])
    if op.name == "offset":
        return [gang.advance(args[0], gang.distance(op.args[1], op.args[2], gang.operand))]
    return [arithmetic.emit_pure(gang, op, args)]


def recompute(gang: Gang, value: Value) -> Operand:
    """A value that is the same for a whole launch, at a place that its definition does not dominate."""
    done: set[Op] = set()

    def visit(op: Op | None) -> None:
        if op and op not in done:
            done.add(op)
            for arg in op.args:
                visit(arg.op)
            emit_region(gang, Region(ops=[op]))

    visit(value.op)
    return gang.operand(value)


def _branch(gang: Gang, op: Op) -> list[Operand]:
    def side(region: Region) -> list[Operand]:
        emit_region(gang, region)
        return [gang.like(value, result) for value, result in zip(region.yields, op.results, strict=True)]

    condition, (then, otherwise) = gang.whole(op.args[0]), op.regions
    if not gang.lanes.diverges(op):
        return gang.either(condition, partial(side, then), partial(side, otherwise))

    def under_mask(region: Region, emit: Callable[[], list[Operand]], if_skipped: list[Operand]) -> list[Operand]:
        outer = gang.mask
        gang.mask = gang.among_active(condition if region is then else gang.invert(condition))
        outcome = emit() if is_cheap(region) else gang.either(gang.any(gang.mask), emit, if_skipped.copy)
        gang.mask = outer
        return outcome

    def blend() -> list[Operand]:
        pairs = zip(side(last), earlier, strict=True)
        return [gang.select(condition, *(pair if last is then else pair[::-1])) for pair in pairs]

    # The side that may be skipped goes last, so that its blends are skipped with it. A cheap side has no effects.
    first, last = (otherwise, then) if is_cheap(otherwise) else (then, otherwise)
    earlier = under_mask(first, partial(side, first), [gang.blank(result) for result in op.results])
    return under_mask(last, blend, earlier)


def _loop(gang: Gang, op: Op) -> list[Operand]:
    """Lanes that have left go on computing, harmlessly, while a second set of registers keeps their results.

    That keeps blends off the loop's critical path, and a counter that is uniform inside stays a scalar.
    """
    if (folds := sweeps.folds_of(gang, op)) is not None:
        return sweeps.emit_sweep(gang, op, folds, emit_region)
    body, params, outer = op.regions[0], ops.carried_params(op), gang.mask
    diverges, is_counted = gang.lanes.diverges(op), op.name == "for"
    kept = [k for k, result in enumerate(op.results) if diverges and result in gang.used]
    control = gang.whole(op.args[0])

    def below_count(counter: Operand) -> Operand:
        counter = gang.splat(counter, gang.width) if control.count else counter
        return gang.compare("slt" if op.args[0].type.is_signed else "ult", counter, control)

    def next_mask(mask: Operand | None, conditions: list[Operand]) -> tuple[Operand, list[Operand]]:
        """Whether any lane goes on, and the mask of those that do if the loop needs one."""
        tests = [condition for condition in conditions if not condition.count]
        if diverges:
            for condition in conditions:
                mask = gang.binary("and", mask or condition, condition) if condition.count else mask
            tests += [gang.any(mask)] if mask and len(tests) < len(conditions) else []
        return gang.conjunction(tests), [mask or gang.active()] if diverges else []

    if is_prepaid := not diverges and services.walks_memory(op):
        services.burn_fuel_ahead(gang, control, len(body.ops) + 4)
    zero = Operand(control.element, 0, "0")
    enters, mask = next_mask(outer, [below_count(zero) if is_counted else control])
    initial = [gang.like(arg, param) for arg, param in zip(op.args[1:], params, strict=True)]
    initial += [gang.vector(op.args[k + 1]) for k in kept] + mask + [zero] * is_counted
    source, head, after = gang.block, gang.fresh("loop"), gang.fresh("after")
    gang.branch(enters, head, after)

    gang.start(head)
    current, place = gang.open_phis(initial, source)
    gang.held.update(zip(params, current, strict=False))
    if is_counted:
        gang.held[body.params[0]] = current[-1]
    if diverges:
        gang.mask = current[len(params) + len(kept)]
    if not (is_prepaid or _is_short(op)):
        services.burn_fuel(gang, len(body.ops) + 4)
    emit_region(gang, body)
    following = [gang.like(value, param) for value, param in zip(body.yields[1:], params, strict=True)]
    following += [
        gang.select(gang.active(), gang.vector(body.yields[k + 1]), old)
        for k, old in zip(kept, current[len(params) :], strict=False)
    ]
    counter = [gang.binary("add", current[-1], zero.named(1))] if is_counted else []
    repeats, mask = next_mask(gang.mask, [gang.whole(body.yields[0]), *map(below_count, counter)])
    following += mask + counter
    gang.close_phis(place, following)
    last = gang.block
    gang.branch(repeats, head, after)

    gang.start(after)
    gang.mask = outer
    positions = {k: len(params) + n for n, k in enumerate(kept)} if diverges else {k: k for k in range(len(params))}
    merged = gang.phis([[(initial[n], source), (following[n], last)] for n in positions.values()])
    final = dict(zip(positions, merged, strict=True))
    return [final.get(k) or gang.blank(result) for k, result in enumerate(op.results)]


def _least(gang: Gang, op: Op) -> list[Operand]:
    values = gang.whole(op.args[0])
    if not values.count:
        return [values]
    values = gang.select(gang.active(), values, values.filled(-1))
    return [gang.call(Operand(values.element, 0, "0"), f"llvm.vector.reduce.umin.{values.suffix}", values)]


def _renumber(gang: Gang, op: Op) -> list[Operand]:
    numbers = gang.vector(op.args[0])
    table = gang.variable(numbers.filled(0))
    gang.store(numbers, table)
    gang.thread = gang.convert("ptrtoint", table, "i64")
    return []


def _is_short(loop: Op) -> bool:
    trips = ops.BRIEF_TRIPS if loop.attr is ops.BRIEF else loop.args[0].const if loop.name == "for" else None
    return trips is not None and trips <= _SHORT_LOOP and not any(op.name in ops.LOOPS for op in loop.regions[0].walk())


def _call(gang: Gang, op: Op) -> list[Operand]:
    lanes = gang.lanes.callee(op)
    args = [memory.to_stored(gang, gang.whole(arg)) for arg in op.args]
    results = [replace(gang.blank(result), element=memory.stored_type(result.type)) for result in op.results]
    if op.attr.is_traversal:
        scalars = [replace(result, count=0) for result in results]
        elements = [result.element for result in results]
        values = gang.lane_by_lane(args, elements, lambda lane, own: _invoke(gang, lanes, own, None, scalars))
    else:
        values = _invoke(gang, lanes, args, gang.mask, results)
    return [memory.from_stored(gang, value, result.type) for value, result in zip(values, op.results, strict=True)]


def _invoke(
    gang: Gang, lanes: Lanes, args: list[Operand], mask: Operand | None, results: list[Operand]
) -> list[Operand]:
    """A callee takes the fuel, and returns what is left, or a negative number to stop, before its results."""
    args = [*args, gang.portable(mask)] if mask else args
    symbol = _define(gang.unit, lanes, args, mask is not None)
    passed = ", ".join(map(str, [gang.unit.worker, gang.thread, gang.load("i32", 0, gang.fuel), *args]))
    returned = gang.value(_record(results), 0, f"call fastcc {_record(results)} @{symbol}({passed})")
    fuel, *values = (
        gang.convert("bitcast", gang.value(_carrier(each), each.count, f"extractvalue {returned}, {k}"), each.element)
        for k, each in enumerate([i32(0), *results])
    )
    gang.store(fuel, gang.fuel)
    gang.stop_if(gang.compare("slt", fuel, i32(0)))
    return values


def _record(results: Sequence[Operand]) -> str:
    return f"{{{', '.join(['i32', *(type_text(_carrier(result), result.count) for result in results)])}}}"


def _carrier(result: Operand) -> str:
    """LLVM would return some single floats on the x87 stack, which changes NaNs and which it mixes up with AVX-512."""
    return result.element if result.count else {"float": "i32", "double": "i64"}.get(result.element, result.element)


def _define(unit: Unit, lanes: Lanes, args: list[Operand], is_masked: bool) -> str:
    if (lanes, is_masked) in unit.symbols:
        return unit.symbols[lanes, is_masked]
    symbol = unit.symbols[lanes, is_masked] = f"function{len(unit.symbols)}"
    gang, body = Gang(unit, lanes), lanes.function.body
    params = [arg.named(f"%arg{k}") for k, arg in enumerate(args)]
    gang.thread = i64(0).named("%thread")
    gang.store(i32(0).named("%fuel"), gang.fuel)
    gang.held.update(
        {value: memory.from_stored(gang, param, value.type) for value, param in zip(body.params, params, strict=False)}
    )
    gang.mask = gang.mask_from(params[-1]) if is_masked else None
    if any(op.name == "call" for op in body.walk()):  # A tree of calls can take as long as a loop.
        services.burn_fuel(gang, len(body.ops))
    emit_region(gang, body)
    results = [memory.to_stored(gang, gang.operand(value)) for value in body.yields]
    record = blank = Operand(_record(results), 0, "zeroinitializer")
    for k, result in enumerate([gang.load("i32", 0, gang.fuel), *results]):
        carried = gang.convert("bitcast", result, _carrier(result))
        record = gang.value(record.element, 0, f"insertvalue {record}, {carried}, {k}")
    gang.do(f"ret {record}")
    gang.start(STOP)
    gang.do(f"ret {gang.value(blank.element, 0, f'insertvalue {blank}, i32 -1, 0')}")
    header = f"{blank.type} @{symbol}({', '.join(map(str, [unit.worker, gang.thread, 'i32 %fuel', *params]))})"
    unit.definitions.append(gang.text(f"internal fastcc {header} noinline {ATTRIBUTES}"))
    return symbol


_EMITTERS: dict[str, Callable[[Gang, Op], list[Operand]]] = {
    "tid": lambda gang, op: [gang.indices[op.attr]],
    "extent": lambda gang, op: [gang.extents[op.attr]],
    "handles": lambda gang, op: [gang.unit.handle_table(gang)],
    **dict.fromkeys(ops.HINTS, lambda gang, op: [gang.operand(op.args[0])]),
    "least": _least,
    "renumber": _renumber,
    "local": stack.emit_local,
    "heap": stack.emit_heap,
    "load": memory.emit_load,
    "store": memory.emit_store,
    "stream": memory.emit_store,
    "atomic": atomics.emit_atomic,
    "accumulate": atomics.emit_accumulate,
    "index": services.emit_index,
    "require": services.emit_require,
    "print": services.emit_print,
    "extern": services.emit_extern,
    "call": _call,
    "if": _branch,
    "for": _loop,
    "while": _loop,
}
