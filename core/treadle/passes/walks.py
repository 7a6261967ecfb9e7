"""Checks a loop that walks along arrays, as over a row of a sparse matrix, once and not at each trip.

A small innermost loop gets a second form without those checks, which runs if its first and last indices are in range.
Otherwise the original runs, so a negative index still wraps and a fault still comes at its own trip. Lanes of a gang
could need both forms, so this is for code of one lane.
"""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64, U32
from treadle.passes.prune import prune

_MAX_OPS = 80  # In a longer body the checks matter little, and a second form costs compile time.
_COPYABLE = ops.PURE | ops.CHECKS | {"load", "store", "atomic", "if"}


def check_walks_once(kernel: Function) -> Function:
    if not any(map(_is_candidate, kernel.body.walk())):
        return kernel
    return prune(_Versioner().rewrite(kernel))


def _is_candidate(op: Op) -> bool:
    if op.name != "for" or op.args[0].const is not None or op.args[0].type not in (I32, U32):
        return False
    return all(count < _MAX_OPS and each.name in _COPYABLE for count, each in enumerate(op.regions[0].walk()))


class _Versioner(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.inside: set[Value] = set()
        self.invariants: dict[Value, Value] = {}
        self.trip: Value | None = None
        self.starts: dict[Op | None, Value] = {}  # While the second form is made: the first index of each walk.

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.starts:
            return (self.builder.cast(self._position(op), op.results[0].type),)
        if op.name == "cast" and op.attr is I64 and op.args[0].op in self.starts:
            return (self._position(op.args[0].op),)
        return self._loop(op, args) if _is_candidate(op) else super().copy_op(op, args)

    def _position(self, check: Op | None) -> Value:
        assert self.trip is not None
        return self.builder.pure("add", self.starts[check], self.builder.cast(self.copies[self.trip], I64))

    def _loop(self, loop: Op, args: list[Value]) -> Sequence[Value]:
        builder, body = self.builder, loop.regions[0]
        self.trip, self.inside = body.params[0], {*body.params, *(value for op in body.walk() for value in op.results)}
        self.invariants = {}
        count = builder.cast(args[0], I64)
        starts: dict[Op | None, Value] = {}
        conditions = [builder.pure("le", count, const(I64, ops.BRIEF_TRIPS))]
        for op in body.walk():
            if op.name in ops.PURE and len(fixed := [*filter(None, map(self._fixed, op.args))]) == len(op.args):
                self.invariants[op.results[0]] = builder.pure(op.name, *fixed, attr=op.attr)
            elif op.name == "index" and (start := self._start(op.args[0])) and (size := self._fixed(op.args[1])):
                limit = builder.cast(size, I64)
                if size.type is not I32:  # The index must not wrap on the way either.
                    limit = builder.minimum(limit, const(I64, I32.highest))
                end = builder.pure("add", start, count)
                conditions += [builder.pure("le", const(I64, 0), start), builder.pure("le", end, limit)]
                starts[op] = start
        if not starts:
            return super().copy_op(loop, args)
        is_in_range = builder.all(conditions)
        with builder.region() as unchecked:
            self.starts = starts
            unchecked.yields = list(super().copy_op(loop, args))
            unchecked.ops[-1].attr, self.starts = ops.BRIEF, {}
        with builder.region() as checked:
            checked.yields = list(super().copy_op(loop, args))
        return builder.branch(is_in_range, unchecked, checked)

    def _fixed(self, value: Value) -> Value | None:
        """The value ahead of the loop, if no trip changes it."""
        if value not in self.inside:
            return self.copy_of([value])[0]
        return self.invariants.get(value)

    def _start(self, value: Value) -> Value | None:
        """What a 32-bit value adds to the number of the trip, in 64 bits."""
        if value is self.trip:
            return const(I64, 0)
        if value not in self.inside or (op := value.op) is None or value.type not in (I32, U32):
            return None
        if op.name == "cast":
            return self._start(op.args[0])
        for moving, other in (op.args, op.args[::-1]) if op.name == "add" else ():
            if (start := self._start(moving)) and (term := self._fixed(other)):
                return self.builder.pure("add", start, self.builder.cast(term, I64))
        return None
