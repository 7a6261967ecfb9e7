"""Measures local arrays, which live on the stack and so limit a kernel and the width of its gangs."""

from treadle.ir.nodes import Function


def local_bytes(kernel: Function) -> int:
    """The most local memory that a thread has at once."""
    totals: dict[Function, int] = {}
    for function in kernel.with_callees():
        body = list(function.body.walk())
        deepest = max((totals[op.attr] for op in body if op.name == "call"), default=0)
        totals[function] = deepest + sum(op.attr for op in body if op.name == "local")
    return totals[kernel]
