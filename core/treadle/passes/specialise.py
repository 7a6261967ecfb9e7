"""Fits a kernel to a launch: strides become constants, and checks that hold for every thread leave the code."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64
from treadle.passes.estimate import is_cheap
from treadle.passes.facts import LARGE_LAUNCH, ArrayParameter, Facts
from treadle.passes.prune import prune, used_values
from treadle.passes.ranges import TRACKED, Ranges

# Rows this short, as in an (n, 3) array, are loaded like vectors.
_SHORT_ROW_BYTES = 64


def specialise(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    facts.bind(kernel)
    specialiser = _Specialiser(kernel, facts)
    builder, used = specialiser.builder, used_values(kernel)
    arguments = [builder.param(param.type) for param in kernel.body.params]
    for array in arrays:
        for position in array.strides:
            if kernel.body.params[position] in used and (stride := _known_stride(array, position, facts)):
                arguments[position] = stride
        if array.is_index_list and kernel.body.params[present := array.strides.stop + 1] in used:
            if facts.holds(facts.params[present]):
                arguments[present] = TRUE
            elif facts.holds(facts.builder.pure("not", facts.params[present])):
                arguments[present] = FALSE
    specialiser.splice(kernel.body, arguments)
    return prune(replace(kernel, body=builder.current))


def _known_stride(array: ArrayParameter, position: int, facts: Facts) -> Value | None:
    pure, stride = facts.builder.pure, facts.params[position]
    if position == array.strides[-1]:
        if facts.holds(pure("eq", stride, known := const(I64, array.item_size))):
            return known
        known = const(I64, 0)  # One element is broadcast.
    elif facts.rank == 1 and facts.holds(
        pure("le", const(I64, LARGE_LAUNCH), facts.extent(0)),
        pure("lt", const(I64, 0), stride),
        pure("le", stride, const(I64, _SHORT_ROW_BYTES)),
    ):
        known = const(I64, facts.observe(stride))
    else:
        return None
    return known if facts.holds(pure("eq", stride, known)) else None


class _Specialiser(Rewriter):
    def __init__(self, kernel: Function, facts: Facts) -> None:
        super().__init__()
        self.facts = facts
        self.ranges = Ranges(kernel, facts)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        facts = self.facts
        if op.name in ("tid", "extent") and op.attr >= facts.rank:
            return (const(I64, int(op.name == "extent")),)
        if op.name == "require" and (condition := facts.lift(op.args[0])) and facts.holds(condition):
            return ()
        if op.name == "if" and all(map(is_cheap, op.regions)):
            sides = [self.splice(region, ()) for region in op.regions]
            return [self.builder.pure("select", args[0], *pair) for pair in zip(*sides, strict=True)]
        if op.name == "index" and (size := facts.lift(op.args[1])):
            return (self._index(op, args, facts.builder.cast(size, I64)),)
        return super().copy_op(op, args)

    def _index(self, op: Op, args: list[Value], size: Value) -> Value:
        pure, builder, result = self.facts.builder.pure, self.builder, op.results[0]
        bounds = self.ranges.of(op.args[0])
        if bounds and self.facts.holds(
            bounds.valid, pure("le", const(I64, 0), bounds.low), pure("lt", bounds.high, size)
        ):
            return builder.cast(self._widened(op.args[0], {}), result.type)
        # At 32 bits, a register holds twice as many indices.
        if args[0].type.size <= 4 and self.facts.holds(pure("le", size, const(I64, I32.highest))):
            return builder.cast(builder.index(args[0], builder.cast(args[1], I32), op.attr), result.type)
        return builder.index(args[0], args[1], op.attr)

    def _widened(self, value: Value, done: dict[Value, Value]) -> Value:
        """The same number, computed in 64 bits. Nothing wraps in it, so its lanes are evenly spaced."""
        op = value.op
        if value not in done:
            if op is None or op.name not in TRACKED or self.facts.lift(value):
                done[value] = self.builder.cast(self.copy_of([value])[0], I64)
            else:
                args = [self._widened(arg, done) for arg in op.args]
                done[value] = args[0] if op.name == "cast" else self.builder.pure(op.name, *args)
        return done[value]
