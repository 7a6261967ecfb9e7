"""Fits a kernel to a launch: strides become constants, and checks that hold for every thread leave the code."""

from collections.abc import Sequence

from treadle.ir.nodes import FALSE, TRUE, Function, Op, Value, const
from treadle.ir.scalars import I32, I64
from treadle.passes.estimate import is_cheap
from treadle.passes.facts import LARGE_LAUNCH, ArrayParameter, Facts
from treadle.passes.prune import used_values
from treadle.passes.ranged import RangedRewriter

# Rows this short, as in an (n, 3) array, are loaded like vectors.
_SHORT_ROW_BYTES = 64


def specialise(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    specialiser, used = _Specialiser(kernel, facts), used_values(kernel)
    arguments = list(specialiser.params)
    for array in arrays:
        for position in array.strides:
            if kernel.body.params[position] in used and (stride := _known_stride(array, position, facts)):
                arguments[position] = stride
        if array.is_index_list and kernel.body.params[present := array.strides.stop + 1] in used:
            if facts.holds(facts.params[present]):
                arguments[present] = TRUE
            elif facts.holds(facts.builder.pure("not", facts.params[present])):
                arguments[present] = FALSE
    return specialiser.run(arguments)


def _known_stride(array: ArrayParameter, position: int, facts: Facts) -> Value | None:
    pure, stride = facts.builder.pure, facts.params[position]
    if position == array.strides[-1]:
        if facts.holds(pure("eq", stride, known := const(I64, array.item_size))):
            return known
        known = const(I64, 0)  # One element is broadcast.
    elif len(array.strides) > facts.rank and facts.holds(
        pure("le", const(I64, LARGE_LAUNCH), facts.threads()),
        pure("lt", const(I64, 0), stride),
        pure("le", stride, const(I64, _SHORT_ROW_BYTES)),
    ):
        known = const(I64, facts.observe(stride))
    else:
        return None
    return known if facts.holds(pure("eq", stride, known)) else None


class _Specialiser(RangedRewriter):
    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        facts = self.facts
        if op.name in ("tid", "extent") and op.attr >= facts.rank:
            return (const(I64, int(op.name == "extent")),)
        if op.name == "require" and (condition := facts.lift(args[0])) and facts.holds(condition):
            return ()
        if op.name == "if" and all(map(is_cheap, op.regions)):
            sides = [self.splice(region, ()) for region in op.regions]
            return [self.builder.pure("select", args[0], *pair) for pair in zip(*sides, strict=True)]
        if op.name == "index" and (size := facts.lift(args[1])):
            return (self._index(op, args, facts.builder.cast(size, I64)),)
        return super().copy_op(op, args)

    def _index(self, op: Op, args: list[Value], size: Value) -> Value:
        pure, builder, result = self.facts.builder.pure, self.builder, op.results[0]
        bounds = self.ranges.of(args[0])
        if bounds and self.facts.holds(
            bounds.valid, pure("le", const(I64, 0), bounds.low), pure("lt", bounds.high, size)
        ):
            return self.unchecked(op, args[0])
        # At 32 bits, a register holds twice as many indices.
        if args[0].type.size <= 4 and self.facts.holds(pure("le", size, const(I64, I32.highest))):
            return builder.cast(builder.index(args[0], builder.cast(args[1], I32), op.attr), result.type)
        return builder.index(args[0], args[1], op.attr)
