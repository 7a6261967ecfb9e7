"""Lowers `for` and `while`: unrolled where the trips are few and known, else as IR loops with carried variables."""

import ast
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from treadle.frontend import access, advice, limits, operators, variables
from treadle.frontend.assignments import assign
from treadle.frontend.context import Context
from treadle.frontend.control import block, flag, in_sequence
from treadle.frontend.diagnostics import Problem
from treadle.frontend.expressions import choose
from treadle.frontend.iterators import Iteration, Runs, as_for_loop, call_on, iteration_of, mentions
from treadle.frontend.literals import boolean, provisional, refreshed, settle, truth, unify
from treadle.frontend.source import free_names, is_static_call
from treadle.frontend.values import Range, Typed, constant_of, describe, is_array, is_scalar, leaves_of, with_leaves
from treadle.frontend.variables import LIVE, LOOPING, RESULT, RETURNED, Conflict, Partial, unwrap, zero_like
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Site, Value, const
from treadle.ir.scalars import UNSIGNED

_STOPPED = "<stopped>"  # by a break or return, so that `else` is skipped
_TYPICAL_TRIPS = 4
_FLAGS = (LIVE, LOOPING, RETURNED, RESULT, _STOPPED)


def while_loop(ctx: Context, node: ast.While) -> None:
    if faster := as_for_loop(ctx, node):
        return for_loop(ctx, faster)

    def test() -> Typed:
        return boolean(truth(ctx, ctx.evaluate(node.test)))

    def trip(counter: Value | None) -> Value:
        block(ctx, node.body)
        return truth(ctx, choose(ctx, flag(ctx, LOOPING), test, lambda: False))

    return _lower(ctx, node, partial(_run_time_loop, ctx, node, "while", test().leaf, trip))


def for_loop(ctx: Context, node: ast.For) -> None:
    iterable = ctx.evaluate(node.iter)
    if isinstance(iterable, range):
        iterable = Range(iterable.start, iterable.stop, iterable.step)
    if is_array(iterable):
        raise Problem("an array cannot be iterated over; loop over range(a.shape[0])")
    if is_scalar(iterable):
        raise Problem(f"{describe(iterable)} cannot be iterated over; to count up to it, use range()")
    if iteration := iteration_of(iterable):
        return _lower(ctx, node, partial(_iterator_loop, ctx, node, iterable, iteration))
    if isinstance(iterable, Range) and not _should_unroll(ctx, node, iterable):
        return _lower(ctx, node, partial(_counted_loop, ctx, node, iterable))
    items = access.items_of(ctx, iterable)
    _check_trips(len(items))
    if isinstance(iterable, Range) and not ctx.is_library:  # as if the loop were not unrolled
        type_ = _range_bounds(ctx, iterable)[0].type
        items = tuple(Typed(type_, (const(type_._ir_, item),)) for item in items)
    return _lower(ctx, node, partial(_unrolled_loop, ctx, node, items))


def _lower(ctx: Context, node: ast.For | ast.While, lower_trips: Callable[[], None]) -> None:
    """Give the loop flags of its own, then tell the enclosing code about a `return`, and run the `else`."""
    is_nested = LOOPING in ctx.variables
    ctx.variables[LOOPING] = True
    lower_trips()
    stopped = ctx.variables.pop(_STOPPED)
    del ctx.variables[LOOPING]
    going = operators.unary(ctx, "not", flag(ctx, RETURNED))
    ctx.variables.update({LIVE: going, LOOPING: going} if is_nested else {LIVE: going})
    if node.orelse:

        def finished() -> None:
            ctx.variables[LIVE] = True
            block(ctx, node.orelse)

        choose(ctx, stopped, lambda: None, finished)


def _bind_target(ctx: Context, target: ast.expr, item: Any) -> None:
    for name in _stored_names([target]):
        ctx.variables.pop(name, None)
    assign(ctx, target, item)


def _should_unroll(ctx: Context, node: ast.For, bounds: Range) -> bool:
    start, stop, step = numbers = [constant_of(bound) for bound in (bounds.start, bounds.stop, bounds.step)]
    if None in numbers or step == 0:
        return False
    trips = max(0, -((start - stop) // step))
    inner = [each for statement in node.body for each in ast.walk(statement)]
    targets = _stored_names([node.target])
    if ctx.is_library or any(is_static_call(each) and free_names(each) & targets for each in inner):
        _check_trips(trips)
        return True
    has_exit = any(isinstance(each, ast.Break | ast.Continue | ast.Return) for each in inner)
    most = min(ctx.max_unroll, limits.MAX_STATIC_TRIPS)
    # Room is left for the loops inside, which gain more from being unrolled.
    copies = trips * ctx.unrolled * _TYPICAL_TRIPS ** _loop_depth(node.body)
    return trips == 0 or (trips <= most and copies <= max(limits.MAX_NESTED_TRIPS, most) and not has_exit)


def _loop_depth(statements: Sequence[ast.stmt]) -> int:
    depths = (
        isinstance(each, ast.For | ast.While) + _loop_depth(each.body + each.orelse)
        for each in statements
        if isinstance(each, ast.For | ast.While | ast.If)
    )
    return max(depths, default=0)


def _check_trips(trips: int) -> None:
    if trips > limits.MAX_STATIC_TRIPS:
        raise Problem(f"this loop must be unrolled, but has {trips} trips; the limit is {limits.MAX_STATIC_TRIPS}")


def _unrolled_loop(ctx: Context, node: ast.For, items: Sequence[Any]) -> None:
    trips, unrolled = ctx.trips, ctx.unrolled
    if not ctx.is_library:  # As in a run-time loop, a variable that changes stops being an exact literal.
        for name in _stored_names(node.body) & ctx.variables.keys():
            binding = ctx.variables[name]
            ctx.variables[name] = _like(binding, provisional(ctx, unwrap(binding), ctx.origin(name)))

    def trip(k: int) -> None:
        ctx.trips, ctx.unrolled = (*trips, k), unrolled * len(items)
        ctx.variables[LIVE] = True
        _bind_target(ctx, node.target, items[k])
        block(ctx, node.body)

    in_sequence(ctx, [partial(trip, k) for k in range(len(items))], guard=LOOPING)
    ctx.trips, ctx.unrolled = trips, unrolled
    ctx.variables[_STOPPED] = operators.unary(ctx, "not", flag(ctx, LOOPING))


def _range_bounds(ctx: Context, bounds: Range) -> list[Typed]:
    given = (bounds.start, bounds.stop, bounds.step)
    unified = unify(ctx, given)
    if not unified or not unified[0].leaf.type.is_int:
        written = tuple(bound for bound in given if type(bound) is not int)
        shown = " and ".join(map(describe, written))
        raise Problem(f"range() needs integers of one type, not {shown}{advice.for_range(*written)}")
    return [settle(bound) for bound in unified]


def _counted_loop(ctx: Context, node: ast.For, bounds: Range) -> None:
    builder = ctx.builder
    typed = _range_bounds(ctx, bounds)
    start, stop, step = (bound.leaf for bound in typed)
    count = _trip_count(builder, start, stop, step)
    if bounds.backwards:
        last = builder.pure("sub", builder.cast(count, start.type), const(start.type, 1))
        start, step = builder.pure("add", start, builder.pure("mul", last, step)), builder.pure("neg", step)

    def trip(counter: Value | None) -> Value:
        assert counter
        index = builder.pure("add", start, builder.pure("mul", builder.cast(counter, start.type), step))
        _bind_target(ctx, node.target, Typed(typed[0].type, (index,)))
        block(ctx, node.body)
        return truth(ctx, ctx.variables[LOOPING])

    _forget_target_unless(ctx, node, typed[0].type)
    _run_time_loop(ctx, node, "for", count, trip)


def _iterator_loop(ctx: Context, node: ast.For, state: Typed, iteration: Iteration) -> None:
    """As in Python, an iterator in a variable is used up."""
    name = hidden = f"<iterator {len(ctx.loops)}>"
    if isinstance(node.iter, ast.Name) and node.iter.id in ctx.variables.keys() - ctx.memory.keys():
        name = node.iter.id
    ctx.variables[name] = state

    def visit(item: Typed) -> None:
        _bind_target(ctx, node.target, item)
        block(ctx, node.body)

    def step(counter: Value | None) -> Value:
        found, item = iteration.advance(ctx, name)
        choose(ctx, found, partial(visit, item), lambda: None)
        return ctx.builder.pure("and", found.leaf, truth(ctx, ctx.variables[LOOPING]))

    def take(runs: Runs, counter: Value | None) -> Value:
        visit(call_on(ctx, runs.take, name))
        return truth(ctx, ctx.variables[LOOPING])

    def run(runs: Runs, counter: Value | None) -> Value:
        count, has_more = call_on(ctx, runs.refill, name)
        _run_time_loop(ctx, node, "for", count.leaf, partial(take, runs), also_carried={name})
        ctx.variables[LOOPING] = operators.unary(ctx, "not", ctx.variables.pop(_STOPPED))
        return ctx.builder.pure("and", has_more.leaf, truth(ctx, ctx.variables[LOOPING]))

    _forget_target_unless(ctx, node, iteration.item_type)
    trip = partial(run, iteration.runs) if iteration.runs and not mentions(node.body, name) else step
    _run_time_loop(ctx, node, "while", TRUE, trip, also_carried={name})
    ctx.variables.pop(hidden, None)


def _forget_target_unless(ctx: Context, node: ast.For, type_: Any) -> None:
    """A loop may reuse the name of a variable of another type."""
    for name in _stored_names([node.target]):
        old = unwrap(ctx.variables.get(name))
        if type(old) is not int and getattr(old, "type", None) is not type_:
            ctx.variables.pop(name, None)


def _trip_count(builder: Builder, start: Value, stop: Value, step: Value) -> Value:
    if start.const == 0 and step.const == 1:
        return stop
    pure, nothing, unsigned = builder.pure, const(step.type, 0), UNSIGNED[step.type.size]
    builder.require(pure("ne", step, nothing), (), Site("the step of a range cannot be zero", ValueError))
    backwards = pure("lt", step, nothing)
    low, high = pure("select", backwards, stop, start), pure("select", backwards, start, stop)
    span = builder.cast(pure("sub", high, low), unsigned)  # which may not fit in the signed type
    if step.const not in (1, -1):
        magnitude, one = builder.cast(pure("select", backwards, pure("neg", step), step), unsigned), const(unsigned, 1)
        span = pure("add", pure("div", pure("sub", span, one), magnitude), one)
    return pure("select", pure("lt", low, high), span, const(unsigned, 0))


def _stored_names(nodes: Sequence[ast.AST]) -> set[str]:
    """The variables that these nodes assign to, whole or in part. Calls may assign to more, by reference."""
    names = set()
    for node in (each for root in nodes for each in ast.walk(root)):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return names


def _run_time_loop(
    ctx: Context,
    node: ast.For | ast.While,
    kind: str,
    control: Value,
    trip: Callable[[Value | None], Value],
    also_carried: Collection[str] = (),
) -> None:
    builder, outer_loops = ctx.builder, ctx.loops
    ctx.node = node
    loop = ctx.origin()
    learned = ctx.lessons.carried.get(loop, {})
    for name, sample in learned.items():
        binding = ctx.variables.get(name, Partial(zero_like(refreshed(ctx, sample)), outer_loops))
        ctx.variables[name] = binding
    before = dict(ctx.variables)
    names = _stored_names([*node.body, getattr(node, "target", node)]) | {*learned, *also_carried}
    initial = {name: provisional(ctx, unwrap(before[name]), ctx.origin(name)) for name in before if name in names}

    variables.enter_region(ctx)
    ctx.loops = (*outer_loops, loop)
    with builder.region([control.type] if kind == "for" else []) as body:
        counter = body.params[0] if body.params else None
        for name, value in initial.items():
            params = [builder.param(leaf.type) for leaf in leaves_of(value)]
            ctx.variables[name] = _like(before[name], with_leaves(value, iter(params)))
        body.yields = [trip(counter)]
        ctx.node = node
        ctx.variables[_STOPPED] = operators.unary(ctx, "not", flag(ctx, LOOPING))
        after = ctx.variables
        final = {name: _next_value(ctx, name, value, after.get(name, value)) for name, value in initial.items()}
        # What the body defines outlives it, and is zero if there was no trip.
        for name, binding in after.items():
            if name in (RETURNED, RESULT, _STOPPED) or (name not in before and name not in _FLAGS):
                value = provisional(ctx, unwrap(binding), ctx.origin(name))
                final[name] = Conflict(value, None) if isinstance(value, Range) else value
                initial[name] = zero_like(final[name])
                for leaf in leaves_of(final[name]):
                    builder.param(leaf.type)
            elif name not in initial and name not in _FLAGS and binding is not before[name]:
                variables.carry(ctx, loop, name, binding)
        body.yields += leaves_of(tuple(final.values()))
    ctx.loops = outer_loops
    ctx.depth -= 1

    results = iter(builder.loop(kind, control, leaves_of(tuple(initial.values())), body))
    ctx.variables = before
    for name, value in final.items():
        result = with_leaves(value, results)
        if name in _FLAGS:
            ctx.variables[name] = False if name != RESULT and constant_of(value) is False else result
        elif name in before:
            ctx.variables[name] = _like(before[name], result)
        else:  # If the last trip may skip the assignment, a later read needs this loop to carry the variable.
            ctx.variables[name] = Partial(
                result, after[name].loops if isinstance(after[name], Partial) else outer_loops
            )


def _like(binding: Any, value: Any) -> Any:
    return Partial(value, binding.loops) if isinstance(binding, Partial) else value


def _next_value(ctx: Context, name: str, initial: Any, binding: Any) -> Any:
    value = unwrap(binding)
    if isinstance(initial, Conflict):
        return initial
    if pair := variables.align(ctx, initial, value, ctx.origin(name)):
        return pair[1]
    raise Problem(
        f"`{name}` is {describe(initial)} before this loop and {describe(value)} inside it; it must keep its type"
    )
