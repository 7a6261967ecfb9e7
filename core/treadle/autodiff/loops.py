"""The adjoint of a loop, by the cheapest of three ways.

1. If the trips' adjoints can run in any order, the loop runs forwards again with them in its body.
2. Otherwise they run from last to first. If each needs only its trip's number, that is all.
3. If they need carried values, those come from checkpoints.

Where a gang's threads made different numbers of trips, all count down from the highest, and each joins in at its own.
The trip's number is then the same in every lane, as it was on the way forwards, so nothing turns into a gather.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.autodiff.activity import Activity
from treadle.autodiff.checkpoints import Checkpoints
from treadle.autodiff.cotangents import Cotangent, settled
from treadle.autodiff.liveness import liveness
from treadle.autodiff.partials import zero_for
from treadle.errors import GradientError
from treadle.ir import ops
from treadle.ir.nodes import TRUE, Function, Op, Region, Site, Value, const
from treadle.ir.scalars import I32, I64, U32

if TYPE_CHECKING:
    from treadle.autodiff.reverse import Reverse

_TOO_LONG = Site("a loop of %d trips is too long to differentiate", GradientError)
# For each op that hands a sum on with a partial of 1, which of its arguments may hold that sum.
_SUM_PATTERNS: dict[str, list[tuple[bool, ...]]] = {
    "add": [(True, False), (False, True)],
    "sub": [(True, False)],
    "fma": [(False, False, True)],
    "cast": [(True,)],
    "select": [(False, True, True)],
    "attach": [(False, True), (True, True)],
}


def adjoin_loop(reverse: "Reverse", op: Op, seeds: list[Cotangent | None]) -> None:
    adjoint = _LoopAdjoint(reverse, op, seeds)
    if adjoint.carried or _order_matters(op, reverse.activity):
        results = adjoint.backwards()
    else:
        results = adjoint.forwards()
    targets = [*(op.args[k + 1] for k in adjoint.carried), *adjoint.outer]
    for value, result in zip(targets, results, strict=True):
        reverse.add(value, reverse.observed([result])[0])
    for k in adjoint.sums:
        reverse.add(op.args[k + 1], seeds[k])


class _LoopAdjoint:
    """Its loop carries the cotangents of the `carried` values, then the total for each `outer` value."""

    def __init__(self, reverse: "Reverse", op: Op, seeds: list[Cotangent | None]) -> None:
        self.reverse, self.builder, self.op, self.seeds = reverse, reverse.builder, op, seeds
        self.body, self.params = op.regions[0], ops.carried_params(op)
        self.control, *self.initial = reverse.copy_of(op.args)
        active = [k for k, param in enumerate(self.params) if param in reverse.activity]
        self.sums = [k for k in active if _is_sum(op, k, reverse.activity)]  # Their cotangents never change.
        self.carried = [k for k in active if k not in self.sums]
        self.outer: list[Value] = []
        self.steps = _steps(op)

    def _trip(self, arguments: list[Value], incoming: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Emit one trip's adjoint. Gives the new carried cotangents, and what it adds to each outer one."""
        builder, yields = self.builder, self.body.yields[1:]
        seeds = [(yields[k], seed) for k in self.sums if (seed := self.seeds[k])]
        seeds += [(yields[k], self.reverse.observed([each])[0]) for k, each in zip(self.carried, incoming, strict=True)]
        found = {v: settled(builder, each) for v, each in self.reverse.adjoin(self.body, arguments, seeds).items()}
        inner = set(self.params)
        self.outer = [value for value in found if value not in inner]
        carried = [found.get(self.params[k]) or zero_for(self.params[k]) for k in self.carried]
        return carried, [found[value] for value in self.outer]

    def forwards(self) -> Sequence[Value]:
        builder = self.builder
        with builder.region([param.type for param in self.body.params]) as region:
            _, terms = self._trip(list(region.params), ())
            totals = [builder.pure("add", builder.param(term.type), term) for term in terms]
            region.yields = [*self.reverse.copy_of(self.body.yields), *totals]
        initial = [*self.initial, *map(zero_for, self.outer)]
        return builder.loop(self.op.name, self.control, initial, region)[len(self.initial) :]

    def backwards(self) -> Sequence[Value]:
        builder, count = self.builder, self._trip_count()
        number, state = Value(I32), [Value(param.type) for param in self.params]
        incoming = [Value(zero_for(self.params[k]).type) for k in self.carried]
        with builder.region() as trip:
            carried, terms = self._trip(self._arguments(number, state), incoming)
            totals = [Value(term.type) for term in terms]
            trip.yields = [*carried, *(builder.pure("add", *pair) for pair in zip(totals, terms, strict=True))]
        needed = self._with_dependencies(state, _pruned(trip))

        initial = [
            settled(builder, seed) if (seed := self.seeds[k]) else zero_for(self.params[k]) for k in self.carried
        ]
        initial += map(zero_for, self.outer)
        trip.params = [number, *(state[k] for k in needed), *incoming, *totals]

        def advance(number: Value, values: Sequence[Value]) -> list[Value]:
            given = dict(zip(needed, values, strict=True))
            following = self._advance(number, [given.get(k, unused) for k, unused in enumerate(state)])
            return [following[k] for k in needed]

        starts = [self.initial[k] for k in needed]
        if not self.reverse.needs_lockstep(self.op):
            return Checkpoints(builder, starts, count).reverse(advance, trip, initial)

        def advance_if_own(number: Value, values: Sequence[Value]) -> list[Value]:
            with builder.region() as own:
                own.yields = advance(number, values)
            return builder.branch(builder.pure("lt", number, count), own, Region(yields=list(values)))

        with builder.region() as trip_if_own:
            trip_if_own.params, trip.params = trip.params, []
            skipped = Region(yields=[*incoming, *totals])
            trip_if_own.yields = builder.branch(builder.pure("lt", number, count), trip, skipped)
        highest = builder.cast(builder.greatest(builder.cast(count, U32)), I32)
        return Checkpoints(builder, starts, highest).reverse(advance_if_own, trip_if_own, initial)

    def _trip_count(self) -> Value:
        builder = self.builder
        if self.op.name == "for" and self.body.yields[0] is TRUE:
            count = builder.cast(builder.maximum(self.control, const(self.control.type, 0)), I64)
        else:
            count = self.reverse.trips[self.op]
        narrow = builder.cast(count, I32)
        builder.require(builder.pure("eq", builder.cast(narrow, I64), count), (count,), _TOO_LONG)
        return narrow

    def _arguments(self, number: Value, state: list[Value]) -> list[Value]:
        """The parameters of the body on one trip. Those that count in even steps need no state."""
        builder, values = self.builder, list(state)
        for k, (name, step) in self.steps.items():
            distance = builder.pure("mul", builder.cast(number, step.type), self.reverse.copy_of([step])[0])
            values[k] = builder.pure(name, self.initial[k], distance)
        return [builder.cast(number, self.control.type), *values] if self.op.name == "for" else values

    def _advance(self, number: Value, state: list[Value]) -> list[Value]:
        return self.reverse.splice(self.body, self._arguments(number, state))[1:]

    def _with_dependencies(self, state: list[Value], live: set[Value]) -> list[int]:
        """The positions of the state that is live, and of all that it is computed from."""
        wanted = [k for k, value in enumerate(state) if value in live]
        if not wanted:
            return []
        with self.builder.region([I32, *(value.type for value in state)]) as trial:
            trial.yields = [TRUE, *self._advance(trial.params[0], trial.params[1:])]
        loop = Op("for", (Value(I32), *state), [value.type for value in state], regions=(trial,))
        found = liveness(Function("", Region(ops=[loop], yields=[loop.results[k] for k in wanted]))).values
        return [k for k, param in enumerate(trial.params[1:]) if param in found]


def _pruned(region: Region) -> set[Value]:
    found = liveness(Function("", region))
    found.sweep(region)
    return found.values


def _steps(loop: Op) -> dict[int, tuple[str, Value]]:
    """For each integer that every trip changes by one amount, how and by what."""
    body, steps = loop.regions[0], {}
    inside = {*body.params, *(result for op in body.ops for result in op.results)}
    for k, param in enumerate(ops.carried_params(loop)):
        op = body.yields[k + 1].op
        if param.type.is_int and op and op.name in ("add", "sub") and op.args[0] is param and op.args[1] not in inside:
            steps[k] = (op.name, op.args[1])
    return steps


def _order_matters(loop: Op, activity: Activity) -> bool:
    """Whether one trip's adjoint can read a gradient in memory that another's changes."""
    read, changed = [], []
    for op in loop.regions[0].walk():
        if op in activity.ops and (op.name == "shadow_store" or (op.name == "opaque" and op.attr.sinks)):
            return True
        if op.name == "shadow_add":
            read.append(op.args[0])
        elif op.name == "shadow_load" and op in activity.ops:
            changed.append(op.args[0])
        elif op.name == "opaque":
            changed += [op.args[k] for k in op.attr.sources]
    return activity.may_alias(read, changed)


def _is_sum(loop: Op, k: int, activity: Activity) -> bool:
    """Whether the loop only adds to its kth carried value, and no derivative depends on the partial sums."""
    return _hands_on(loop, {ops.carried_params(loop)[k]}, activity)


def _hands_on(loop: Op, holders: set[Value], activity: Activity) -> bool:
    if not _only_adds(loop.regions[0], holders, activity):
        return False
    pairs = zip(ops.carried_params(loop), loop.regions[0].yields[1:], strict=True)
    return all((param in holders) == (value in holders) for param, value in pairs if param in activity)


def _only_adds(region: Region, holders: set[Value], activity: Activity) -> bool:
    """`holders` grows by each value that holds the sum."""
    for op in filter(activity.ops.__contains__, region.ops):
        uses = tuple(arg in holders for arg in op.args)
        if op.name == "if":
            if not all(_only_adds(side, holders, activity) for side in op.regions):
                return False
            for k, result in enumerate(op.results):
                sides = {side.yields[k] in holders for side in op.regions}
                if result in activity and len(sides) > 1:
                    return False
                holders.update([result] * (sides == {True}))
        elif op.name in ops.LOOPS:
            entering = [k for k, is_held in enumerate(uses[1:]) if is_held]
            holders.update(ops.carried_params(op)[k] for k in entering)
            if not _hands_on(op, holders, activity):
                return False
            holders.update(op.results[k] for k in entering)
        elif uses in _SUM_PATTERNS.get(op.name, ()):
            holders.add(op.results[0])
        elif any(uses[op.name == "attach" :]):
            return False
    return True
