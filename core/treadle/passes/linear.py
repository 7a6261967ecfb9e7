"""Integers as sums of multiples, in which terms cancel that intervals alone would add up."""

from dataclasses import dataclass

from treadle.ir.nodes import Value, const
from treadle.ir.scalars import I64
from treadle.passes.ranges import LINEAR, Interval, Ranges

_ZERO, _ONE = const(I64, 0), const(I64, 1)


@dataclass(frozen=True)
class Sum:
    """`constant` plus each of a kernel's values in `terms` times its factor. Those two are the same for a launch."""

    constant: Value
    terms: dict[Value, Value]


class Sums:
    """A value's sum is equal to it wherever its interval is valid. Constants and factors are of `facts.builder`."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges, self.facts, self.builder = ranges, ranges.facts, ranges.builder

    def of(self, value: Value, done: dict[Value, Sum] | None = None) -> Sum:
        done = {} if done is None else done
        if value not in done:
            done[value] = self._expand(value, done)
        return done[value]

    def _expand(self, value: Value, done: dict[Value, Sum]) -> Sum:
        if invariant := self.facts.lift(value):
            return Sum(self.builder.cast(invariant, I64), {})
        if (op := value.op) and op.name in LINEAR and self.ranges.derived(value):
            a, b = self.of(op.args[0], done), self.of(op.args[-1], done)
            if op.name in ("add", "sub"):
                return self.combine(op.name, a, b)
            if op.name == "neg":
                return self.combine("sub", self.number(0), a)
            if op.name == "cast":
                return a
            if not (a.terms and b.terms):
                return self.scaled(a, b.constant) if a.terms else self.scaled(b, a.constant)
        return Sum(_ZERO, {value: _ONE})

    def number(self, number: int) -> Sum:
        return Sum(const(I64, number), {})

    def combine(self, name: str, a: Sum, b: Sum) -> Sum:
        pure, terms = self.builder.pure, dict(a.terms)
        for term, factor in b.terms.items():
            terms[term] = pure(name, terms.get(term, _ZERO), factor)
            if term in a.terms and self.facts.grants(pure("eq", terms[term], _ZERO)):
                del terms[term]
        return Sum(pure(name, a.constant, b.constant), terms)

    def scaled(self, a: Sum, by: Value) -> Sum:
        pure = self.builder.pure
        return Sum(pure("mul", a.constant, by), {term: pure("mul", factor, by) for term, factor in a.terms.items()})

    def bounds(self, a: Sum) -> Interval | None:
        ranges, total = self.ranges, self.ranges.point(a.constant)
        for term, factor in a.terms.items():
            if not (interval := ranges.of(term)):
                return None
            if factor.const in (1, -1):
                total = ranges.combine("add" if factor is _ONE else "sub", [total, interval])
            else:
                total = ranges.combine("add", [total, ranges.combine("mul", [interval, ranges.point(factor)])])
        return total
