"""Bounds on an integer over a whole launch, as expressions of the launch's size and arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from treadle.ir.scalars import I32, I64, U64
from treadle.passes.facts import Facts

_HEADROOM = 2**61  # Sums of two bounds below this cannot overflow.
_MAX_DEPTH = 48  # ops. Indices are simpler than that, and hashes tell nothing.
_ZERO, _ONE = const(I64, 0), const(I64, 1)
LINEAR = frozenset({"add", "sub", "mul", "neg", "cast"})

Margins = tuple[tuple[int, int], ...]  # for each axis, how many threads are left out at its start and at its end


@dataclass(frozen=True)
class Interval:
    """Where `valid` holds, nothing wrapped on the way to the value, and low <= value <= high."""

    low: Value
    high: Value
    valid: Value


class Ranges:
    """Its intervals are values of `facts.builder`."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.builder = facts, facts.builder
        self.trip_counts: dict[Value, Value] = {}  # by the counter of each `for`
        self.narrow(((0, 0),) * len(facts.grid))

    @classmethod
    def of_kernel(cls, kernel: Function, facts: Facts) -> "Ranges":
        """`facts` must be bound to the kernel."""
        ranges = cls(facts)
        ranges.trip_counts = {op.regions[0].params[0]: op.args[0] for op in kernel.body.walk() if op.name == "for"}
        return ranges

    def narrow(self, margins: Margins) -> None:
        """Speak from now on of the threads within these margins."""
        self.margins = margins
        self._derived: dict[Value, Interval | None] = {}

    def of(self, value: Value, depth: int = 0) -> Interval | None:
        if interval := self.derived(value, depth):
            return interval
        is_narrow = value.type.is_int and value.type.size < 8
        return Interval(const(I64, value.type.lowest), const(I64, value.type.highest), TRUE) if is_narrow else None

    def derived(self, value: Value, depth: int = 0) -> Interval | None:
        """Its interval, if that follows from how it is computed and not just from its type."""
        if value not in self._derived:
            interval = self._derive(value, depth + 1) if value.type.is_int and depth < _MAX_DEPTH else None
            self._derived[value] = interval if interval and interval.valid is not FALSE else None
        return self._derived[value]

    def _derive(self, value: Value, depth: int) -> Interval | None:
        pure, op = self.builder.pure, value.op
        if invariant := self.facts.lift(value):
            point = self.point(self.builder.cast(invariant, I64))
            lowest = 0 if value.type is U64 else -_HEADROOM
            return point if value.type.size < 8 else self._within(point, lowest, _HEADROOM)
        if value in self.trip_counts:
            count = self.of(self.trip_counts[value], depth)
            return count and Interval(_ZERO, pure("sub", count.high, _ONE), count.valid)
        if op is None:
            return None
        if op.name == "tid":
            before, after = self.margins[op.attr]
            return Interval(const(I64, before), pure("sub", self.facts.grid[op.attr], const(I64, after + 1)), TRUE)
        if op.name not in (*LINEAR, "select", "and", "or", "xor", "div", "rem"):
            return None
        sources = op.args[op.name == "select" :]
        operands = [interval for arg in sources if (interval := self.of(arg, depth))]
        if len(operands) < len(sources):
            return None
        if op.name == "select":
            return self._choice(op, *operands)
        if op.name not in LINEAR:
            return self._of_naturals(op.name, *operands)
        if op.name == "cast" and value.type.highest >= I32.highest and sources[0].op and sources[0].op.name == "tid":
            return operands[0]  # Every extent fits in an int32.
        result = self.combine(op.name, operands)
        return self._within(result, max(value.type.lowest, -_HEADROOM), min(value.type.highest, _HEADROOM))

    def point(self, invariant: Value) -> Interval:
        return Interval(invariant, invariant, TRUE)

    def combine(self, name: str, operands: Sequence[Interval]) -> Interval:
        """The interval of one of the `LINEAR` ops, in 64 bits."""
        builder, pure = self.builder, self.builder.pure
        if name == "mul":  # The product of the bounds must not overflow either.
            operands = [self._within(each, I32.lowest, I32.highest) for each in operands]
        a, b = operands[0], operands[-1]
        valid = builder.all([a.valid, b.valid])
        if name == "add":
            return Interval(pure("add", a.low, b.low), pure("add", a.high, b.high), valid)
        if name == "sub":
            return Interval(pure("sub", a.low, b.high), pure("sub", a.high, b.low), valid)
        if name == "neg":
            return Interval(pure("neg", a.high), pure("neg", a.low), valid)
        if name == "cast":
            return a
        low, *others = dict.fromkeys(pure("mul", x, y) for x in (a.low, a.high) for y in (b.low, b.high))
        high = low
        for corner in others:
            low, high = builder.minimum(low, corner), builder.maximum(high, corner)
        return Interval(low, high, valid)

    def _choice(self, select: Op, a: Interval, b: Interval) -> Interval:
        """The smaller or the larger of two, as in a clamp, has tighter bounds than just one or the other."""
        builder, (condition, *choices) = self.builder, select.args
        compared = list(condition.op.args) if condition.op and condition.op.name in ("lt", "le") else []
        low = builder.maximum if compared == choices[::-1] else builder.minimum
        high = builder.minimum if compared == choices else builder.maximum
        return Interval(low(a.low, b.low), high(a.high, b.high), builder.all([a.valid, b.valid]))

    def _of_naturals(self, name: str, a: Interval, b: Interval) -> Interval:
        """Division and bitwise ops, for operands that are not negative."""
        builder, pure = self.builder, self.builder.pure
        if name == "and":  # One such operand is enough, and a mask is the one that is fixed.
            mask = self._within(a if a.low is a.high else b, 0, _HEADROOM)
            return replace(mask, low=_ZERO)
        a, b = self._within(a, 0, _HEADROOM // 2), self._within(b, int(name in ("div", "rem")), _HEADROOM // 2)
        valid = builder.all([a.valid, b.valid])
        if name == "div":
            return Interval(pure("div", a.low, b.high), pure("div", a.high, b.low), valid)
        return Interval(_ZERO, pure("sub", b.high, _ONE) if name == "rem" else pure("add", a.high, b.high), valid)

    def _within(self, interval: Interval, lowest: int, highest: int) -> Interval:
        pure = self.builder.pure
        above, below = pure("le", const(I64, lowest), interval.low), pure("le", interval.high, const(I64, highest))
        return replace(interval, valid=self.builder.all([interval.valid, above, below]))
