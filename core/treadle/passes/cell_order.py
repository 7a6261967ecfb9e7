"""Runs the threads of a neighbour search in the order of the grid's cells, as `hash_grid_point_id` would.

A launch's threads may run in any order. Where each searches around its own element of an array, and reads its
candidates from that same array, those are almost surely the grid's points. Handing the thread numbers out in the
grid's order then puts neighbours in one gang, where they share cache lines and can form convoys.
"""

from collections.abc import Iterator, Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64, U32
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.lookups import is_lookup
from treadle.passes.provenance import offset_chain

_SHOW_THE_ORDER = ("print", "extern")
_KEEP_THE_VALUE = ("cast", "index")


def follow_cell_order(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    """It needs `hoist_lookups` first, which puts the record of a grid that all threads share before all else."""
    if facts.rank != 1 or any(op.name in ("ordered", *_SHOW_THE_ORDER) for op in kernel.reachable_ops()):
        return kernel
    if any(op.name == "tid" for callee in kernel.with_callees() if callee is not kernel for op in callee.body.walk()):
        return kernel
    for read in filter(_reads_candidate, kernel.body.walk()):
        order, ((position, stride),) = offset_chain(read.args[0])
        assert position.op
        count = position.op.args[1]
        is_known_first = order.op is count.op is stride.op and any(op is order.op for op in _leading_lookups(kernel))
        if is_known_first and _searches_own_points(kernel, read.results[0], arrays, facts):
            return _Renumberer(order, count, stride).rewrite(kernel)
    return kernel


def _source(index: Value) -> Value:
    while index.op and index.op.name in _KEEP_THE_VALUE:
        index = index.op.args[0]
    return index


def _reads_candidate(op: Op) -> bool:
    """Whether it is the checked `order[position]` of a hash grid, whose `order` has each point's number once."""
    terms = offset_chain(op.args[0])[1] if op.name == "load" else []
    check = terms[0][0].op if len(terms) == 1 else None
    return bool(check and check.name == "index" and (hint := check.args[0].op) and hint.name == "overlapping")


def _leading_lookups(kernel: Function) -> Iterator[Op]:
    """Those that come before any use of a thread's number, a fault's report included."""
    for op in kernel.body.ops:
        if op.name in ("tid", "call", *ops.EFFECTS) or op.regions:
            return
        if is_lookup(op):
            yield op


def _searches_own_points(kernel: Function, candidate: Value, arrays: Sequence[ArrayParameter], facts: Facts) -> bool:
    """Whether an array with an element for each thread is read both at the thread's number and at `candidate`."""
    at_thread, at_candidate = set(), set()
    for op in kernel.body.walk():
        root, terms = offset_chain(op.args[0]) if op.name == "load" else (None, [])
        for index in (_source(index) for index, _ in terms[:1]):
            if index is candidate:
                at_candidate.add(root)
            elif index.op and index.op.name == "tid":
                at_thread.add(root)
    own, others = (
        [array for array in arrays if kernel.body.params[array.data] in roots] for roots in (at_thread, at_candidate)
    )
    pure, params = facts.builder.pure, facts.params
    for first in own:
        for second in [first] if first in others else others:  # One array may be passed twice.
            is_same = pure("eq", *(pure("bitcast", params[each.data], attr=I64) for each in (first, second)))
            if facts.holds(is_same, pure("eq", params[first.shape[0]], facts.extent(0))):
                return True
    return False


class _Renumberer(Rewriter):
    def __init__(self, order: Value, count: Value, stride: Value) -> None:
        super().__init__()
        self.table = order, count, stride
        self.number: Value | None = None

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "tid" and op.attr == 0:
            assert self.number
            return [self.number]
        results = super().copy_op(op, args)
        if op is self.table[0].op:
            copies = dict(zip(op.results, results, strict=True))
            self.number = self._renumber(*(copies[value] for value in self.table))
        return results

    def _renumber(self, order: Value, count: Value, stride: Value) -> Value:
        builder, pure = self.builder, self.builder.pure
        thread, threads = pure("tid", attr=0), pure("extent", attr=0)
        with builder.region() as in_order:
            (point,) = builder.emit("load", [pure("offset", order, thread, stride)], [I32], (0,))
            # A build that races with the launch may leave anything there, and the thread's own indices are unchecked.
            last = builder.cast(pure("sub", threads, const(I64, 1)), U32)
            in_order.yields = [builder.cast(builder.minimum(builder.cast(point, U32), last), I64)]
        with builder.region() as unchanged:
            unchanged.yields = [thread]
        (number,) = builder.branch(pure("eq", count, threads), in_order, unchanged)
        builder.emit("renumber", [number])
        return pure("ordered", number)
