"""Inlines the calls where that adds little code, since compile time follows the amount that reaches LLVM."""

from collections import Counter
from collections.abc import Sequence

from treadle.errors import CompileError
from treadle.frontend.limits import MAX_OPS
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value
from treadle.ir.rewrite import Callees, Rewriter
from treadle.ir.scalars import PTR
from treadle.passes.prune import prune

_ALWAYS_SMALL = 40  # ops
_GROWTH_BUDGET = 800  # ops that the extra copies of one function may add


def inline(kernel: Function) -> Function:
    """A pruned copy of `kernel` and its callees."""
    functions = kernel.with_callees()
    calls = Counter(op.attr for function in functions for op in function.body.walk() if op.name == "call")
    copies: Callees = {}
    chosen: set[Function] = set()
    for function in functions:
        copies[function] = copy = prune(_Inliner(copies, chosen).rewrite(function))
        if _is_worth_inlining(copy, calls[function]):
            chosen.add(function)
    return copies[kernel]


def _is_worth_inlining(function: Function, calls: int) -> bool:
    body = list(function.body.walk())
    # A built-in's faults are reported at the line that called it, and local memory must outlive a pointer to it.
    if function.is_builtin and any(op.name in ops.CHECKS for op in body):
        return True
    if any(op.name == "local" for op in body) and any(value.type is PTR for value in function.body.yields):
        return True
    if function.is_traversal:
        return False
    if function.inline is not None:
        return function.inline
    return len(body) <= _ALWAYS_SMALL or len(body) * (calls - 1) <= _GROWTH_BUDGET


class _Inliner(Rewriter):
    def __init__(self, callees: Callees, chosen: set[Function]) -> None:
        super().__init__(callees)
        self.chosen = chosen
        self.sweeps = 0  # around the present op. Their trips can run side by side only if they make no calls.

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name != "call":
            is_sweep = op.attr is ops.SWEEP
            self.sweeps += is_sweep
            results = super().copy_op(op, args)
            self.sweeps -= is_sweep
            return results
        callee = self.callees.get(op.attr, op.attr)
        if op.attr not in self.chosen and not self.sweeps:
            return self.builder.emit("call", args, [result.type for result in op.results], callee)
        if self.builder.op_count > MAX_OPS:
            where = f", at {op.location.excerpt}" if op.location else ""
            raise CompileError(f"inlining `{callee.name}` passes the limit of {MAX_OPS} operations{where}")
        return self.splice(callee.body, args)
