"""Does once, ahead of a worker's threads, what they would all do alike.

LLVM lifts plain arithmetic out of the loop over threads, but not a call, a branch or a load, as in `pow(beta, step)` or
`inverse(camera[0])`.
"""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.ir.scalars import PTR
from treadle.passes.aliasing import Aliasing
from treadle.passes.estimate import is_unbounded, work_of
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.provenance import offset_chain

_MAX_CALL_OPS = 10_000  # A call may come from a branch that no thread takes.


def split_prologue(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> None:
    """Changes `kernel` in place, so it must be a pass's own copy. No pass may follow, since it would drop the mark."""
    mover = _Mover(kernel, arrays, facts)
    mover.visit(kernel.body)
    if any(op.name not in ops.PURE for op in mover.moved):
        mover.remove_from(kernel.body)
        kernel.body.ops = [*mover.moved, Op("threads", ()), *kernel.body.ops]


def prologue_and_rest(kernel: Function) -> tuple[Region, Region]:
    found = kernel.body.ops
    mark = next((k for k, op in enumerate(found) if op.name == "threads"), -1)
    return Region(ops=found[: max(mark, 0)]), Region(ops=found[mark + 1 :])


class _Mover:
    def __init__(self, kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> None:
        self.kernel, self.arrays, self.facts = kernel, arrays, facts
        self.shared: set[Value] = set(kernel.body.params)
        self.moved: dict[Op, None] = {}
        self.aliasing: Aliasing | None = None

    def visit(self, region: Region) -> None:
        """A load is worth moving only if every thread makes it."""
        for op in region.ops:
            if self._is_shared(op, set()) or (region is self.kernel.body and op.name == "load" and self._is_fixed(op)):
                self.moved[op] = None
                self.shared.update(op.results)
                continue
            for inner in op.regions:
                self.visit(inner)

    def remove_from(self, region: Region) -> None:
        region.ops = [op for op in region.ops if op not in self.moved]
        for op in region.ops:
            for inner in op.regions:
                self.remove_from(inner)

    def _is_known(self, value: Value, inside: set[Value]) -> bool:
        return value.const is not None or value in self.shared or value in inside

    def _is_shared(self, op: Op, inside: set[Value]) -> bool:
        """Whether it gives all threads the same, and is harmless and brief even if none would have come to it."""
        if not all(self._is_known(arg, inside) for arg in op.args):
            return False
        if op.name == "call":
            return _is_arithmetic(op.attr) and work_of(Region(ops=[op])).shared <= _MAX_CALL_OPS
        if op.name != "if":
            return op.name in ops.PURE and op.name != "tid"
        for region in op.regions:
            for inner in region.ops:
                if not self._is_shared(inner, inside):
                    return False
                inside.update(inner.results)
        return all(self._is_known(value, inside) for region in op.regions for value in region.yields)

    def _is_fixed(self, load: Op) -> bool:
        """It would move ahead of its checks, and its pointer need not depend on them: a zero stride drops the index."""
        if load.args[0] not in self.shared or not self.facts.is_large():
            return False
        if self.aliasing is None:
            self.facts.bind(self.kernel)
            self.aliasing = Aliasing(self.kernel, self.arrays, self.facts)
        root, pointer = offset_chain(load.args[0])[0], self.facts.lift(load.args[0])
        if pointer is None or not self.aliasing.is_unchanging(root):
            return False
        return self.facts.holds(*self.aliasing.inside(root, [pointer]))


def _is_arithmetic(function: Function) -> bool:
    if function.has_effects or function.is_traversal or is_unbounded(function):
        return False
    has_pointers = any(param.type is PTR for param in function.body.params)
    return not has_pointers and all(op.name != "handles" for op in function.reachable_ops())
