"""The base of passes that change a kernel by what they know of its integers over a launch."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.nodes import Function, Op, Region, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I64
from treadle.passes.facts import Facts
from treadle.passes.prune import prune
from treadle.passes.ranges import LINEAR, Ranges

_ZERO = const(I64, 0)
_Shifted = tuple[Value, int]  # a value, and a number to add to it


class RangedRewriter(Rewriter):
    """`ranges` and `facts.lift` take the new values, so each decision builds on the earlier ones."""

    def __init__(self, kernel: Function, facts: Facts) -> None:
        super().__init__()
        self.kernel, self.facts, self.ranges = kernel, facts, Ranges(facts)
        self.params = [self.builder.param(param.type) for param in kernel.body.params]
        self._counts: dict[Region, Value] = {}
        self._wide: dict[Value, Value] = {}  # by the narrow form of each index that needs no check
        facts.bind(replace(kernel, body=self.builder.current))

    def run(self, arguments: Sequence[Value] | None = None) -> Function:
        self.splice(self.kernel.body, arguments or self.params)
        return prune(replace(self.kernel, body=self.builder.current))

    def splice(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        if region in self._counts:
            self.ranges.trip_counts[arguments[0]] = self._counts[region]
        return super().splice(region, arguments)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "for":
            self._counts[op.regions[0]] = args[0]
        if op.name == "cast" and op.attr is I64 and op.args[0] in self._wide:
            return (self._wide[op.args[0]],)
        return super().copy_op(op, args)

    def unchecked(self, check: Op, index: Value) -> Value:
        """The result of an `index` op, for an index whose interval is valid and in range."""
        wide = self._wide[check.results[0]] = self.widened(index)
        return self.builder.cast(wide, check.results[0].type)

    def widened(self, value: Value) -> Value:
        """A value whose interval is valid, in 64 bits."""
        return self._whole(self._widened(value, {})) if self._is_steady(value, {}) else self.builder.cast(value, I64)

    def _is_expanded(self, value: Value) -> bool:
        is_linear = value.op is not None and value.op.name in LINEAR
        return is_linear and not self.facts.lift(value) and self.ranges.derived(value) is not None

    def _is_steady(self, value: Value, done: dict[Value, bool]) -> bool:
        """Whether it moves evenly with thread indices and counters. Other indices are cheaper at their own width."""
        if value not in done:
            if value.op and self._is_expanded(value):
                done[value] = any(self._is_steady(arg, done) for arg in value.op.args)
            else:
                done[value] = value in self.ranges.trip_counts or (value.op is not None and value.op.name == "tid")
        return done[value]

    def _widened(self, value: Value, done: dict[Value, _Shifted]) -> _Shifted:
        """The same number, computed in 64 bits. Nothing wraps in it, so its lanes are evenly spaced."""
        if value not in done:
            if (op := value.op) and self._is_expanded(value):
                done[value] = self._combined(op.name, [self._widened(arg, done) for arg in op.args])
            else:
                wide = self.builder.cast(value, I64)
                done[value] = (wide, 0) if wide.const is None else (_ZERO, wide.const)
        return done[value]

    def _combined(self, name: str, args: list[_Shifted]) -> _Shifted:
        """Constants move to the outside, so that `a[n + (i + 1)]` is seen to be next to `a[n + i]`."""
        pure, (a, a_shift), (b, b_shift) = self.builder.pure, args[0], args[-1]
        if name == "cast":
            return a, a_shift
        if name == "neg":
            return pure("neg", a), -a_shift
        if name in ("add", "sub"):
            return pure(name, a, b), a_shift + (b_shift if name == "add" else -b_shift)
        if a is _ZERO or b is _ZERO:
            moving, factor = (b, a_shift) if a is _ZERO else (a, b_shift)
            return pure("mul", moving, const(I64, factor)), a_shift * b_shift
        return pure("mul", *map(self._whole, args)), 0

    def _whole(self, shifted: _Shifted) -> Value:
        return self.builder.pure("add", shifted[0], const(I64, shifted[1]))
