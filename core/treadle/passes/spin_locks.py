"""Finds kernels whose threads may wait for each other."""

from treadle.ir.nodes import Function, Op
from treadle.passes.prune import used_values


def may_wait_for_a_thread(kernel: Function) -> bool:
    """Whether a `while` looks at the result of an atomic, as a spin lock does. Lanes of one gang would deadlock."""
    looks: dict[Function, bool] = {}
    for function in kernel.with_callees():
        used = used_values(function)

        def observes(op: Op, used: set = used) -> bool:
            if op.name == "call":
                return looks[op.attr]
            if op.name == "atomic" and op.attr.kind == "take":
                return False
            return op.name in ("atomic", "extern") and not used.isdisjoint(op.results)

        body = list(function.body.walk())
        looks[function] = any(map(observes, body))
        if looks[function] and any(any(map(observes, op.regions[0].walk())) for op in body if op.name == "while"):
            return True
    return False
