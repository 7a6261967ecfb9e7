"""Reads an element once if the launch cannot change it, and lifts such reads out of loops.

LLVM can do neither, since it does not know which arrays overlap, and sees a gang's read as many. A check stays where it
was, so a lifted read is skipped for an index that is out of range. Reads that serve a whole gang are cheap, and stay.
"""

from collections import Counter
from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import TRUE, Function, Op, Region, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64
from treadle.passes.aliasing import Aliasing
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.lanes import ANY_WIDTH, UNIFORM, Lanes
from treadle.passes.provenance import offset_chain
from treadle.passes.prune import prune


def share_loads(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    """It comes before `specialise`, while a checked index can still be told from one that the library vouches for."""
    found = list(kernel.body.walk())
    counts = Counter(op.args[0] for op in found if op.name == "load")
    lifts = {loop: loads for loop in found if loop.name in ops.LOOPS and (loads := _invariant_loads(loop))}
    repeated = [op for op in found if op.name == "load" and counts[op.args[0]] > 1]
    candidates = repeated + [op for loads in lifts.values() for op in loads]
    if not candidates:
        return kernel
    lanes = Lanes.of_kernel(kernel, ANY_WIDTH, facts.axis)
    roots = {op: offset_chain(op.args[0])[0] for op in candidates if lanes[op.args[0]] != UNIFORM}
    facts.bind(kernel)
    aliasing = Aliasing(kernel, arrays, facts)
    unchanging = set(filter(aliasing.is_unchanging, dict.fromkeys(roots.values())))
    chosen = {op for op, root in roots.items() if root in unchanging}
    return prune(_Sharer(chosen, lifts).rewrite(kernel)) if chosen else kernel


def _invariant_loads(loop: Op) -> list[Op]:
    """Those whose every index is checked, and is the same at each trip."""
    body = loop.regions[0]
    changing, loads = set(body.params), []
    for op in body.walk():
        is_invariant = changing.isdisjoint(op.args)
        if is_invariant and op.name == "load" and _is_checked(op.args[0]):
            loads.append(op)
        if not (is_invariant and (op.name in ops.PURE or (op.name == "index" and op.args[0].type in (I32, I64)))):
            changing.update(op.results, *(region.params for region in op.regions))
    return loads


def _is_checked(pointer: Value) -> bool:
    terms = [index for index, stride in offset_chain(pointer)[1] if index.const is None or stride.const is None]
    return bool(terms) and all(index.op and index.op.name == "index" for index in terms)


class _Sharer(Rewriter):
    def __init__(self, chosen: set[Op], lifts: dict[Op, list[Op]]) -> None:
        super().__init__()
        self.chosen, self.lifts = chosen, lifts
        self.lifted: dict[Op, Sequence[Value]] = {}

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.lifted:
            return self.lifted[op]
        if op in self.chosen:
            return self.builder.fixed_load(args[0], [result.type for result in op.results], op.attr)
        if loads := self.lifts.get(op):
            inside = set(op.regions[0].walk())
            for load in loads:
                if load in self.chosen and load not in self.lifted:
                    self.lifted[load] = self._lift(load, inside)
        return super().copy_op(op, args)

    def _lift(self, load: Op, inside: set[Op]) -> Sequence[Value]:
        builder, conditions, done = self.builder, list[Value](), dict[Value, Value]()

        def ahead(value: Value) -> Value:
            if (op := value.op) is None or op not in inside:
                return self.copy_of([value])[0]
            if value not in done:
                args = [ahead(arg) for arg in op.args]
                done[value] = wrapped(*args) if op.name == "index" else builder.pure(op.name, *args, attr=op.attr)
            return done[value]

        def wrapped(index: Value, size: Value) -> Value:
            index, limit, zero = builder.cast(index, I64), builder.cast(size, I64), const(I64, 0)
            index = builder.pure("select", builder.pure("lt", index, zero), builder.pure("add", index, limit), index)
            conditions.extend([builder.pure("le", zero, index), builder.pure("lt", index, limit)])
            return builder.cast(index, size.type)

        def guarded() -> Sequence[Value]:
            with builder.region() as region:
                region.yields = builder.fixed_load(pointer, types, load.attr)
            return builder.branch(is_in_range, region, Region(yields=[const(each, 0) for each in types]))

        pointer, types = ahead(load.args[0]), [result.type for result in load.results]
        if (is_in_range := builder.all(conditions)) is TRUE:
            return builder.fixed_load(pointer, types, load.attr)
        return builder.once(("lifted", pointer, load.attr, *types), guarded)
