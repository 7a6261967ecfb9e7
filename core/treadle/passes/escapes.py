"""Refuses kernels that would leave the address of a local array where it would outlive the array."""

from treadle.errors import CompileError
from treadle.ir.nodes import Function, Op, Value, located
from treadle.ir.scalars import PTR
from treadle.passes.provenance import Provenance, is_local


def refuse_escapes(kernel: Function) -> None:
    flows: dict[Function, Provenance] = {}
    flows[kernel] = Provenance(kernel, flows)
    stored: dict[Function, dict[Value, Op]] = {}  # the roots that each function stores, and where
    for function in kernel.with_callees():
        returned = flows[function].roots([function.body.yields[k] for k in function.views])
        for root in filter(is_local, returned):  # The next call would reuse its memory.
            raise _refusal(f"`{function.name}` cannot return a view of its own local array", root.op)
        stored[function] = {}
        for op in function.body.walk():
            if op.name == "store":
                pointers = [(value, op) for value in op.args[1:] if value.type is PTR]
            elif op.name == "call":
                pairs = zip(op.attr.body.params, op.args, strict=True)
                pointers = [(arg, stored[op.attr][param]) for param, arg in pairs if param in stored[op.attr]]
            else:
                continue
            for pointer, store in pointers:
                stored[function] |= dict.fromkeys(flows[function].roots([pointer]), store)
        for root, store in stored[function].items():
            if is_local(root):
                raise _refusal("a local array ends with its thread, so it cannot be stored in memory", store)


def _refusal(message: str, op: Op | None) -> CompileError:
    return CompileError(located(message, op.location if op else None))
