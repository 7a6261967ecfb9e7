"""Unrolls loops in which each thread walks along a row of its own, as in `w[j, k]` for a thread `j` and a trip `k`.

A gang would gather one number from each row at every trip. Four trips together take four from each row with one load,
once `joins.py` has joined them. Sums that all lanes add to one row, as in the adjoint, are shared in the same way.
"""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import TRUE, Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64, U32
from treadle.passes.lanes import ANY_WIDTH, UNIFORM, Lanes
from treadle.passes.prune import prune

_TRIPS = 4
_ITEM_BYTES = 4
_MAX_OPS = 60  # In a longer body the gathers matter little, and the copies cost compile time.
_COPYABLE = ops.PURE | {"load", "store", "atomic"}


def unroll_row_walks(kernel: Function, axis: int) -> Function:
    loops = {op: steps for op in kernel.body.walk() if _is_candidate(op) and (steps := _steps(op))}
    if not loops:
        return kernel
    lanes = Lanes.of_kernel(kernel, ANY_WIDTH, axis)
    chosen = {loop: steps for loop, steps in loops.items() if not lanes.diverges(loop) and _gains(loop, steps, lanes)}
    return prune(_Unroller(chosen).rewrite(kernel)) if chosen else kernel


def _is_candidate(op: Op) -> bool:
    if op.name != "for" or op.attr or op.args[0].type not in (I32, U32) or op.regions[0].yields[0] is not TRUE:
        return False
    return len(op.regions[0].ops) <= _MAX_OPS and all(each.name in _COPYABLE for each in op.regions[0].ops)


def _steps(loop: Op) -> set[Value]:
    """The pointers that move on by one number at each trip."""
    body = loop.regions[0]
    changing, counting, steps = set(body.params), set[Value](), set[Value]()
    for op in body.ops:
        moving = [arg for arg in op.args if arg in changing]
        if moving or op.name not in ops.PURE:
            changing.update(op.results)
        if len(moving) != 1:
            continue
        if op.name == "cast" and op.attr is I64 and moving[0] is body.params[0]:
            counting.update(op.results)
        elif op.name in ("add", "offset") and moving[0] in counting:
            if op.name == "add":
                counting.update(op.results)
            elif op.args[2].const == _ITEM_BYTES:
                steps.update(op.results)
    return steps


def _gains(loop: Op, steps: set[Value], lanes: Lanes) -> bool:
    def is_own_row(pointer: Value) -> bool:
        assert pointer.op
        row, index, _ = pointer.op.args
        return lanes[row] != UNIFORM or lanes[index].stride not in (0, 1)

    walks = [op for op in loop.regions[0].ops if op.name not in ops.PURE and op.args[0] in steps]
    sliding = [op for op in walks if not is_own_row(op.args[0]) and lanes[op.args[0]] != UNIFORM]
    if sliding:  # Each is a plain vector already, but a sum waits for the one that it overlaps.
        return any(op.name == "atomic" for op in sliding)
    return any(op.name == "atomic" or is_own_row(op.args[0]) for op in walks)


class _Unroller(Rewriter):
    def __init__(self, loops: dict[Op, set[Value]]) -> None:
        super().__init__()
        self.loops = loops
        self.ahead: dict[Op | None, Value] = {}  # for the copy in hand: each step, as a fixed distance from the first

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.ahead:
            return (self.ahead[op],)
        return self._loop(op, args[0], args[1:]) if op in self.loops else super().copy_op(op, args)

    def _loop(self, loop: Op, count: Value, initial: list[Value]) -> Sequence[Value]:
        builder, pure, body = self.builder, self.builder.pure, loop.regions[0]
        types, trips = [param.type for param in body.params], const(count.type, _TRIPS)
        with builder.region(types) as unrolled:
            first = pure("mul", unrolled.params[0], trips)
            values = self.splice(body, [first, *unrolled.params[1:]])[1:]
            starts = {step.op: self.copies[step] for step in self.loops[loop]}
            for k in range(1, _TRIPS):
                distance = const(I64, k), const(I64, _ITEM_BYTES)
                self.ahead = {op: pure("offset", start, *distance) for op, start in starts.items()}
                values = self.splice(body, [pure("add", first, const(count.type, k)), *values])[1:]
            unrolled.yields, self.ahead = [TRUE, *values], {}
        rounds = pure("div", builder.maximum(count, const(count.type, 0)), trips)
        done = pure("mul", rounds, trips)
        values = list(builder.loop("for", rounds, initial, unrolled))
        with builder.region(types) as rest:
            rest.yields = self.splice(body, [pure("add", done, rest.params[0]), *rest.params[1:]])
        return builder.loop("for", pure("sub", count, done), values, rest)
