"""Works out a gather's addresses in 32 bits, where the array is small enough.

In `grid[i, j, k]` with indices from data, each term would take a 64-bit multiplication in every lane, which AVX2 lacks.
"""

from collections.abc import Sequence

from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64
from treadle.passes.aliasing import Aliasing
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.lanes import UNIFORM, Lanes
from treadle.passes.provenance import offset_chain
from treadle.passes.prune import prune

_ACCESSES = ("load", "store", "stream", "atomic")


def narrow_gathers(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts, width: int) -> Function:
    pointers = {op.args[0] for op in kernel.body.walk() if op.name in _ACCESSES}
    pointers = {pointer for pointer in pointers if any(stride.const is None for _, stride in offset_chain(pointer)[1])}
    if not pointers:
        return kernel
    lanes, aliasing = Lanes.of_kernel(kernel, width, facts.axis), Aliasing(kernel, arrays, facts)
    scattered = {pointer for pointer in pointers if _is_scattered(pointer, lanes)}
    roots, small = {offset_chain(pointer)[0] for pointer in scattered}, set()
    for root in filter(roots.__contains__, aliasing.arrays):
        start, end = aliasing.span(aliasing.arrays[root])
        if facts.holds(facts.builder.pure("le", facts.builder.pure("sub", end, start), const(I64, I32.highest))):
            small.add(root)
    chosen = {pointer for pointer in scattered if offset_chain(pointer)[0] in small}
    return prune(_Narrower(chosen, lanes).rewrite(kernel)) if chosen else kernel


def _is_scattered(pointer: Value, lanes: Lanes) -> bool:
    """Evenly spaced lanes are left alone, since their addresses need no vector at all."""
    return any(stride.const is None and not lanes[index].exact for index, stride in offset_chain(pointer)[1])


class _Narrower(Rewriter):
    def __init__(self, chosen: set[Value], lanes: Lanes) -> None:
        super().__init__()
        self.chosen, self.lanes = chosen, lanes

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in _ACCESSES and op.args[0] in self.chosen:
            args = [self._narrowed(op.args[0]), *args[1:]]
        return super().copy_op(op, args)

    def _narrowed(self, pointer: Value) -> Value:
        """Each term is a distance within the array, and so is their sum."""
        builder, (root, terms) = self.builder, offset_chain(pointer)
        (base,), total = self.copy_of([root]), const(I32, 0)
        for term in terms:
            index, stride = self.copy_of(term)
            if self.lanes[term[0]] == self.lanes[term[1]] == UNIFORM:
                base = builder.pure("offset", base, index, stride)
            else:
                total = builder.pure(
                    "add", total, builder.pure("mul", builder.cast(index, I32), builder.cast(stride, I32))
                )
        return builder.pure("offset", base, total, const(I64, 1))
