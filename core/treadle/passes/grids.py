"""Gives a launch rows that suit a gang. Threads keep their numbers and their order.

A kernel that works out its own row and column, as in `tid() // width`, gets them as axes, so that a gang stays in one
row. A last axis that is too short for a gang, such as an image's three channels, joins the axis before it.
"""

from collections.abc import Sequence

from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.scalars import I32, I64, U32
from treadle.passes.facts import Facts
from treadle.passes.interior import Settler
from treadle.passes.ranged import RangedRewriter
from treadle.passes.width import cost_per_thread

_MAX_AXES = 4


def reshape_launch(kernel: Function, facts: Facts, native: int) -> Function:
    """Changes `facts.grid` to match."""
    original = facts.grid
    while len(facts.grid) < _MAX_AXES and (length := _row_length(kernel, facts, native)):
        facts.grid = [*facts.grid[:-1], facts.builder.pure("div", facts.grid[-1], length), length]
        kernel = _Splitter(kernel, facts).run()
    while facts.grid is original and (joined := _join_short_rows(kernel, facts, native)):
        kernel, original = joined, facts.grid
    return kernel


def _row_length(kernel: Function, facts: Facts, native: int) -> Value | None:
    """The largest number by which the kernel divides its last thread index, if that cuts the axis into whole rows."""
    divisions = [op for op in kernel.body.walk() if op.name in ("div", "rem") and op.args[0].type.is_int]
    if not divisions:
        return None
    facts.bind(kernel)
    on_axis = [op for op in divisions if _adds_axis(op.args[0], facts.axis)]
    lengths = [facts.builder.cast(length, I64) for op in on_axis if (length := facts.lift(op.args[1]))]
    if not lengths or not facts.is_large():
        return None
    pure, extent = facts.builder.pure, facts.grid[-1]
    for length in sorted(lengths, key=facts.observe, reverse=True):
        is_long = pure("lt", const(I64, native // 2), length)
        if facts.grants(is_long, pure("lt", length, extent), pure("eq", pure("rem", extent, length), const(I64, 0))):
            return length
    return None


def _adds_axis(value: Value, axis: int) -> bool:
    """Whether it is the thread's index on this axis, perhaps after the start of its row."""
    while (op := value.op) and op.name in ("cast", "add"):
        value = op.args[-1]
    return op is not None and op.name == "tid" and op.attr == axis


class _Splitter(Settler):
    """The last two axes of the grid are one in the kernel that it is given."""

    def __init__(self, kernel: Function, facts: Facts) -> None:
        super().__init__(kernel, facts, room=[0] * len(facts.grid))

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name != "tid" or op.attr != self.facts.axis - 1:
            return super().copy_op(op, args)
        pure, length = self.builder.pure, self.facts.lower(self.facts.grid[-1], self.builder, self.params)
        return (pure("add", pure("mul", pure("tid", attr=op.attr), length), pure("tid", attr=op.attr + 1)),)


def _join_short_rows(kernel: Function, facts: Facts, native: int) -> Function | None:
    grid, pure = facts.grid, facts.builder.pure
    if len(grid) < 2 or not facts.is_large() or not facts.holds(pure("lt", grid[-1], const(I64, 2 * native))):
        return None
    length, joined = int(facts.observe(grid[-1])), pure("mul", grid[-2], grid[-1])
    if length % native == 0 or not facts.grants(
        pure("eq", grid[-1], const(I64, length)), pure("le", joined, const(I64, I32.highest))
    ):
        return None
    cost, facts.grid = cost_per_thread(kernel, facts, native), [*grid[:-2], joined]
    candidate = _Joiner(kernel, facts, length).run()
    if cost_per_thread(candidate, facts, native) < cost or length == 1:
        return candidate
    facts.grid = grid
    return None


class _Joiner(RangedRewriter):
    """The last axis of the grid is two in the kernel that it is given, the second of this `length`."""

    def __init__(self, kernel: Function, facts: Facts, length: int) -> None:
        super().__init__(kernel, facts)
        self.length = length

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder, axis = self.builder, self.facts.axis
        if op.name == "tid" and op.attr >= axis:
            number = builder.cast(builder.pure("tid", attr=axis), U32)
            part = builder.pure("div" if op.attr == axis else "rem", number, const(U32, self.length))
            return (builder.cast(builder.cast(part, I32), I64),)
        if (row := op.args[0].op if _steps_along(op, axis + 1) else None) and _steps_along(row, axis):
            base, _, row_stride = self.copy_of(row.args)
            if self._are_packed(row_stride, args[2]):
                return (builder.pure("offset", base, builder.pure("tid", attr=axis), args[2]),)
        return super().copy_op(op, args)

    def _are_packed(self, row_stride: Value, stride: Value) -> bool:
        pure, rows, items = self.facts.builder.pure, self.facts.lift(row_stride), self.facts.lift(stride)
        if rows is None or items is None:
            return False
        return self.facts.grants(pure("eq", rows, pure("mul", items, const(I64, self.length))))


def _steps_along(op: Op, axis: int) -> bool:
    index = op.args[1].op if op.name == "offset" else None
    return index is not None and index.name == "tid" and index.attr == axis
