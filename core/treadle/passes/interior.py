"""A second form of a kernel, for the threads that are away from the edges of the launch.

Clamps, wraps, tests for the boundary and the checks on `a[i - 1]` all come out the same for nearly every thread. This
pass settles them for a box of threads, which it shrinks by a small margin wherever that settles one more. Gangs inside
the box run a body with none of them, and the others run the kernel as it was.
"""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.frontend.limits import MAX_LOCAL_BYTES
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.scalars import BOOL, I64
from treadle.passes.facts import Facts
from treadle.passes.linear import Sum, Sums
from treadle.passes.local_memory import local_bytes
from treadle.passes.ranged import RangedRewriter
from treadle.passes.ranges import Margins

_MARGIN_SHARE = 8  # An axis is at least this many times as long as each of its margins.
_SHORTEST_ROW = 3  # gangs, since the first and the last are at the edge
_ONE = const(I64, 1)


class Interior(NamedTuple):
    kernel: Function
    margins: Margins


def find_interior(kernel: Function, facts: Facts, native: int) -> tuple[Function, Interior | None]:
    """The kernel for any thread, and one for the interior if that is simpler."""
    if not any(map(_is_question, kernel.body.walk())) or not facts.is_large():
        return kernel, None
    if 2 * local_bytes(kernel) > MAX_LOCAL_BYTES:  # Each form has its own.
        return kernel, None
    room = [int(facts.observe(extent)) // _MARGIN_SHARE for extent in facts.grid]
    if facts.observe(facts.grid[-1]) < _SHORTEST_ROW * native:
        room[-1] = 0
    settler = Settler(kernel, facts, room)
    settled, margins = settler.run(), settler.ranges.margins
    if not any(map(any, margins)):
        return settled, None
    for extent, (before, after) in zip(facts.grid, margins, strict=True):
        facts.grants(facts.builder.pure("le", const(I64, _MARGIN_SHARE * max(before, after)), extent))
    return kernel, Interior(settled, margins)


def _is_question(op: Op) -> bool:
    return (op.name in ops.COMPARISONS or op.name in ("index", "div", "rem")) and op.args[0].type.is_int


class Settler(RangedRewriter):
    """Settles comparisons, checks and divisions. `room` is the widest margin that each axis may get."""

    def __init__(self, kernel: Function, facts: Facts, room: Sequence[int]) -> None:
        super().__init__(kernel, facts)
        self.room, self.sums = room, Sums(self.ranges)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "offset" and self.ranges.derived(args[1]) and self._secure(args[1:2]):
            return (self.builder.pure("offset", args[0], self.widened(args[1]), args[2]),)
        is_open = _is_question(op) or (op.name == "sub" and op.args[0].type.is_int)
        settled = self._settle(op, *args) if is_open and not all(map(self.facts.lift, args)) else None
        return (settled,) if settled else super().copy_op(op, args)

    def _settle(self, op: Op, a: Value, b: Value) -> Value | None:
        if not (self.ranges.derived(a) and self.ranges.derived(b)):
            return None
        left, right = self.sums.of(a), self.sums.of(b)
        if op.name == "index":
            return self.unchecked(op, a) if self._secure((a, b), left, self._gap(left, right)) else None
        if op.name == "sub":
            difference = self.sums.combine("sub", left, right)
            has_cancelled = len(difference.terms) < len(left.terms | right.terms)
            return self._emit(difference, a) if has_cancelled and self._secure((a, b)) else None
        if op.name in ("div", "rem"):
            return None if right.terms else self._divide(op.name, a, b, left, right)
        # Each is the answer if its sum is not negative.
        below, above = self._gap(left, right, op.name != "le"), self._gap(right, left, op.name != "lt")
        for answer, gap in (op.name != "eq", below), (op.name == "ne", above):
            if self._secure((a, b), gap):
                return const(BOOL, answer)
        return None

    def _gap(self, low: Sum, high: Sum, is_strict: bool = True) -> Sum:
        """Not negative if `low` is below `high`."""
        return self.sums.combine("sub", self.sums.combine("sub", high, low), self.sums.number(is_strict))

    def _divide(self, name: str, a: Value, b: Value, dividend: Sum, divisor: Sum) -> Value | None:
        """Whole multiples of the divisor go to the quotient, and the rest must stay between two other multiples."""
        facts, sums, pure, size = self.facts, self.sums, self.facts.builder.pure, divisor.constant
        if facts.observe(size) <= 0:
            return None
        whole = {term: factor for term, factor in dividend.terms.items() if facts.divides(size, factor)}
        rest = Sum(dividend.constant, {term: factor for term, factor in dividend.terms.items() if term not in whole})
        if not (bounds := sums.bounds(rest)):
            return None
        usual = const(I64, int(facts.observe(bounds.low) + facts.observe(bounds.high)) // 2 // facts.observe(size))
        rest = sums.combine("sub", rest, sums.scaled(divisor, usual))
        if not self._secure((a, b), rest, self._gap(rest, divisor), dividend, self._gap(sums.number(0), divisor)):
            return None
        if usual.const and facts.grants(pure("eq", rest.constant, shift := const(I64, facts.observe(rest.constant)))):
            rest = Sum(shift, rest.terms)  # as in `(i + n - 1) % n`, which is then next to `i` for any `n`
        quotient = Sum(
            usual, {term: _ONE if factor is size else pure("div", factor, size) for term, factor in whole.items()}
        )
        return self._emit(quotient if name == "div" else rest, a)

    def _emit(self, total: Sum, model: Value) -> Value:
        """`total` in the type of `model`. Terms may wrap in that type, since their sum does not."""
        builder = self.builder

        def invariant(value: Value) -> Value:
            return builder.cast(self.facts.lower(value, builder, self.params), model.type)

        result = const(model.type, 0)
        for term, factor in total.terms.items():
            result = builder.pure("add", result, builder.pure("mul", builder.cast(term, model.type), invariant(factor)))
        return builder.pure("add", result, invariant(total.constant))

    def _secure(self, sources: Sequence[Value], *naturals: Sum) -> bool:
        """Whether no source wraps and none of `naturals` is negative, after widening the margins if that helps."""
        ranges, pure, before = self.ranges, self.facts.builder.pure, self.ranges.margins
        if all(map(self._make_room, naturals)):
            intervals = [*map(ranges.of, sources), *map(self.sums.bounds, naturals)]
            conditions = [interval.valid for interval in intervals if interval]
            conditions += [pure("le", const(I64, 0), each.low) for each in intervals[len(sources) :] if each]
            if all(intervals) and self.facts.grants(*conditions):
                return True
        if ranges.margins != before:
            ranges.narrow(before)
        return False

    def _make_room(self, natural: Sum) -> bool:
        """If it is negative near the edge of the axis along which it changes most, widen that margin."""
        if not (bounds := self.sums.bounds(natural)):
            return False
        if (shortfall := -int(self.facts.observe(bounds.low))) <= 0:
            return True
        steps = {
            term.op.attr: int(self.facts.observe(factor))
            for term, factor in natural.terms.items()
            if term.op and term.op.name == "tid"
        }
        # A short step that is enough, as in `a[t - 1]` on a flat grid, costs fewer threads than a whole row.
        for axis, step in sorted(steps.items(), key=lambda each: abs(each[1])):
            margins = [list(each) for each in self.ranges.margins]
            margins[axis][step < 0] += -(-shortfall // (abs(step) or 1))
            if margins[axis][step < 0] <= self.room[axis]:
                self.ranges.narrow(tuple((before, after) for before, after in margins))
                return True
        return False
