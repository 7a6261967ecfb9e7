"""Refuses kernels that would leave the address of a local array in memory, where it would outlive its thread."""

from treadle.errors import CompileError
from treadle.ir.nodes import Function, Op, Value
from treadle.ir.scalars import PTR
from treadle.passes.provenance import Provenance, is_local


def refuse_escapes(kernel: Function) -> None:
    flows: dict[Function, Provenance] = {}
    flows[kernel] = Provenance(kernel, flows)
    stored: dict[Function, dict[Value, Op]] = {}  # the roots that each function stores, and where
    for function in kernel.with_callees():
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
                at = store.location
                where = f"\n  in {at.function}, at {at.file}:{at.line}\n      {at.text}" if at else ""
                raise CompileError(f"a local array ends with its thread, so it cannot be stored in memory{where}")
