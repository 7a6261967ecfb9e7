"""Reverse mode for a function that has no side effects: each region runs forwards, then its ops' adjoints backwards.

Nothing is saved between a region's first run and its adjoint. The adjoint runs the region again.
"""

import functools
from collections.abc import Iterable, Sequence

from treadle.autodiff import loops
from treadle.autodiff.activity import Activity
from treadle.autodiff.cotangents import Cotangent, observed, settled, summed
from treadle.autodiff.marks import SHADOW_ACCESSES
from treadle.autodiff.partials import PARTIALS, scaled, widened, zero_for
from treadle.ir import ops
from treadle.ir.nodes import FALSE, TRUE, Atomic, Function, Op, Region, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I64
from treadle.passes.lanes import ANY_WIDTH, Lanes

Cotangents = dict[Value, Cotangent]


class Reverse(Rewriter):
    def __init__(self, activity: Activity, is_differentiable: bool) -> None:
        super().__init__()
        self.activity = activity
        self.is_differentiable = is_differentiable  # A cotangent of zero may then have a derivative, so it counts.
        self.cotangents: Cotangents = {}  # by the original value; one that is absent is zero
        self.trips: dict[Op, Value] = {}  # that the latest copy of each loop made

    def adjoint_of(self, function: Function, inputs: Sequence[Value]) -> Function:
        """It has the same parameters, seeds each result with 1, and gives the cotangent of each of `inputs`."""
        builder, body = self.builder, function.body
        last_axis = max((op.attr for op in body.walk() if op.name == "tid"), default=0)
        self._lanes = functools.cache(lambda: Lanes.of_kernel(function, ANY_WIDTH, last_axis))
        seeds = [(value, Cotangent(const(widened(value.type), 1), TRUE, True)) for value in body.yields]
        found = self.adjoin(body, [builder.param(param.type) for param in body.params], seeds)
        totals = [settled(builder, found[value]) if value in found else zero_for(value) for value in inputs]
        builder.current.yields = [builder.cast(total, value.type) for total, value in zip(totals, inputs, strict=True)]
        return Function(f"{function.name}_adjoint", builder.current)

    def observed(self, values: Sequence[Value]) -> list[Cotangent]:
        found = observed(self.builder, values)
        return [each._replace(counts=TRUE) for each in found] if self.is_differentiable else found

    def needs_lockstep(self, loop: Op) -> bool:
        """Whether neighbouring threads can make different numbers of trips.

        Not for code that is differentiated in its turn, whose trips must be the same whenever it runs again.
        """
        return not self.is_differentiable and self._lanes().diverges(loop)

    # ---- Forwards ----

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "attach":
            return args[:1]
        if op.name in SHADOW_ACCESSES or op.name == "opaque":
            return [const(result.type, 0) for result in op.results]
        if op.name in ops.LOOPS and op in self.activity.ops:
            return self._counted_loop(op, args[0], args[1:])
        return super().copy_op(op, args)

    def _counted_loop(self, op: Op, control: Value, initial: list[Value]) -> Sequence[Value]:
        builder, body = self.builder, op.regions[0]
        with builder.region([*(param.type for param in body.params), I64]) as copy:
            *params, trips = copy.params
            copy.yields = [*self.splice(body, params), builder.pure("add", trips, const(I64, 1))]
        *results, self.trips[op] = builder.loop(op.name, control, [*initial, const(I64, 0)], copy)
        return results

    # ---- Backwards ----

    def adjoin(
        self, region: Region, arguments: Sequence[Value], seeds: Iterable[tuple[Value, Cotangent]]
    ) -> Cotangents:
        """Emit `region` and then its adjoint. Gives the cotangents of its parameters and of the outer values."""
        self.splice(region, arguments)
        outer, self.cotangents = self.cotangents, {}
        location = self.builder.location
        for value, seed in seeds:
            self.add(value, seed)
        for op in reversed(region.ops):
            if op in self.activity.ops:
                self.builder.location = op.location
                self._adjoin_op(op, [self.cotangents.pop(result, None) for result in op.results])
        found, self.cotangents, self.builder.location = self.cotangents, outer, location
        return found

    def add(self, value: Value, cotangent: Cotangent | None) -> None:
        if cotangent and value in self.activity and cotangent.counts is not FALSE:
            known = self.cotangents.get(value)
            self.cotangents[value] = summed(self.builder, known, cotangent) if known else cotangent

    def _adjoin_op(self, op: Op, seeds: list[Cotangent | None]) -> None:
        if op.name == "if":
            self._branch(op, seeds)
        elif op.name in ops.LOOPS:
            loops.adjoin_loop(self, op, seeds)
        elif op.name == "opaque":
            self._call_gradient(op, seeds)
        elif op.name == "shadow_load":
            self._accumulate(op, seeds)
        elif op.name in SHADOW_ACCESSES:
            self._collect(op)
        elif seeds[0]:
            self._arithmetic(op, seeds[0])

    def _arithmetic(self, op: Op, seed: Cotangent) -> None:
        builder, args = self.builder, self.copy_of(op.args)
        if op.name == "attach":
            self.add(op.args[1], seed)
        elif op.name == "select":
            for arg, is_chosen in zip(op.args[1:], (args[0], builder.pure("not", args[0])), strict=True):
                self.add(arg, Cotangent(seed.value, builder.pure("and", seed.counts, is_chosen), False))
        else:
            partials = PARTIALS[op.name](builder, *self.copy_of(op.results), *args)
            for arg, partial in zip(op.args, partials, strict=False):
                if arg in self.activity:
                    is_settled = seed.is_settled and isinstance(partial, int)
                    self.add(arg, Cotangent(scaled(builder, seed.value, partial, arg), seed.counts, is_settled))

    def _branch(self, op: Op, seeds: list[Cotangent | None]) -> None:
        builder, sides, found = self.builder, [], []
        for region in op.regions:
            with builder.region() as side:
                pairs = [(value, seed) for value, seed in zip(region.yields, seeds, strict=True) if seed]
                found.append(self.adjoin(region, (), pairs))
            sides.append(side)
        reached = list(found[0] | found[1])
        for side, cotangents in zip(sides, found, strict=True):
            for value in reached:
                side.yields += cotangents[value][:2] if value in cotangents else (zero_for(value), FALSE)
        merged = iter(builder.branch(self.copy_of(op.args)[0], *sides))
        for value in reached:
            is_settled = all(each[value].is_settled for each in found if value in each)
            self.add(value, Cotangent(next(merged), next(merged), is_settled))

    def _accumulate(self, op: Op, seeds: list[Cotangent | None]) -> None:
        builder = self.builder
        terms = {
            offset: builder.cast(settled(builder, seed), result.type)
            for offset, result, seed in zip(op.attr, op.results, seeds, strict=True)
            if seed
        }
        if terms:
            types = [term.type for term in terms.values()]
            builder.emit("atomic", (*self.copy_of(op.args), *terms.values()), types, Atomic("add", tuple(terms)))

    def _collect(self, op: Op) -> None:
        """What a store overwrote has no effect, so its adjoint leaves zeros. Threads that share one get it once."""
        builder, (shadow,), values = self.builder, self.copy_of(op.args[:1]), op.args[1:]
        types = [value.type for value in values]
        if op.name == "shadow_store":
            zeros = [const(type_, 0) for type_ in types]
            loaded = builder.emit("atomic", (shadow, *zeros), types, Atomic("take", op.attr))
        else:
            loaded = builder.emit("load", (shadow,), types, op.attr)
        for value, seed in zip(values, self.observed(loaded), strict=True):
            self.add(value, seed)

    def _call_gradient(self, op: Op, seeds: list[Cotangent | None]) -> None:
        builder = self.builder
        given = [
            builder.cast(settled(builder, seed), result.type) if seed else const(result.type, 0)
            for result, seed in zip(op.results, seeds, strict=True)
        ]
        plain = Rewriter()
        plain.builder = builder
        returned = plain.splice(op.attr.gradient.body, [*self.copy_of(op.args), *given])
        # Without memory, a result that does not count has no effect, whatever the function makes of its zeros.
        counts = TRUE if op.attr.sinks else FALSE
        for seed in filter(None, seeds):
            counts = builder.pure("or", counts, seed.counts)
        for arg, value in zip([arg for arg in op.args if arg.type.is_float], returned, strict=True):
            self.add(arg, Cotangent(builder.cast(value, zero_for(arg).type), counts, False))
