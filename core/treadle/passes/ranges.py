"""Bounds on an integer over a whole launch, as expressions of the launch's size and arguments."""

from dataclasses import dataclass

from treadle.ir.nodes import TRUE, Function, Value, const
from treadle.ir.scalars import I32, I64, U64
from treadle.passes.facts import Facts

_HEADROOM = 2**61  # Sums of two bounds below this cannot overflow.
TRACKED = frozenset({"add", "sub", "mul", "neg", "cast"})


@dataclass(frozen=True)
class Interval:
    """Where `valid` holds, nothing wrapped on the way to the value, and low <= value <= high."""

    low: Value
    high: Value
    valid: Value


class Ranges:
    def __init__(self, kernel: Function, facts: Facts) -> None:
        self.facts = facts
        self.builder = facts.builder
        self.trip_counts = {op.regions[0].params[0]: op.args[0] for op in kernel.body.walk() if op.name == "for"}
        self.known: dict[Value, Interval | None] = {}

    def of(self, value: Value) -> Interval | None:
        if value not in self.known:
            self.known[value] = self._compute(value) if value.type.is_int else None
        return self.known[value]

    def _compute(self, value: Value) -> Interval | None:
        builder, op = self.builder, value.op
        zero, one = const(I64, 0), const(I64, 1)
        if invariant := self.facts.lift(value):
            wide = builder.cast(invariant, I64)
            point = Interval(wide, wide, TRUE)
            return (
                point if value.type.size < 8 else self._within(point, 0 if value.type is U64 else -_HEADROOM, _HEADROOM)
            )
        if value in self.trip_counts:
            count = self.of(self.trip_counts[value])
            return count and Interval(zero, builder.pure("sub", count.high, one), count.valid)
        if op and op.name == "tid":
            return Interval(zero, builder.pure("sub", self.facts.extent(op.attr), one), TRUE)
        if op is None or op.name not in TRACKED:
            return None
        operands = [interval for arg in op.args if (interval := self.of(arg))]
        if len(operands) < len(op.args):
            return None
        source = op.args[0]
        if op.name == "cast" and value.type.highest >= I32.highest and source.op and source.op.name == "tid":
            return operands[0]  # Every extent fits in an int32.
        result = self._combine(op.name, operands)
        return self._within(result, max(value.type.lowest, -_HEADROOM), min(value.type.highest, _HEADROOM))

    def _combine(self, name: str, operands: list[Interval]) -> Interval:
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

    def _within(self, interval: Interval, lowest: int, highest: int) -> Interval:
        pure = self.builder.pure
        above, below = pure("le", const(I64, lowest), interval.low), pure("le", interval.high, const(I64, highest))
        return Interval(interval.low, interval.high, self.builder.all([interval.valid, above, below]))
