"""Kernels that read arrays of 16-bit floats from float32 copies, so that their adjoints sum gradients in float32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.compiler.program import Program, program_of
from treadle.compiler.signature import Signature
from treadle.frontend.function import Parameter
from treadle.frontend.kernel import DerivedKernel, Kernel
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import F32, I64
from treadle.passes.coverage import checked_thread_index
from treadle.passes.provenance import offset_chain
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.composites import composite

HALVES = (scalars.float16, scalars.bfloat16)


def widened_type(dtype: Any) -> Any:
    return scalars.float32 if dtype in HALVES else composite(dtype._kind_, dtype._shape_, scalars.float32)


def half_inputs(kernel: Kernel) -> dict[str, frozenset[int]]:
    """Each array of halves that the kernel only reads, and the axes of the launch whose threads share none of it."""
    program = program_of(kernel)
    if half_inputs not in program.derived:
        program.derived[half_inputs] = {} if isinstance(kernel, Widened) else _half_inputs(program)
    return program.derived[half_inputs]


def _half_inputs(program: Program) -> dict[str, frozenset[int]]:
    signature, params = program.signature, program.inlined.body.params
    names = {
        params[array.data]: name
        for name, array in signature.arrays.items()
        if signature.array_types[name].dtype._scalar_ in HALVES
        and signature.leaf_offsets[array.data] not in program.written
    }
    found: dict[str, frozenset[int]] = {}
    for op in program.inlined.reachable_ops() if names else ():
        if op.name == "load" and (chain := offset_chain(op.args[0]))[0] in names:
            indices = [checked_thread_index(index)[0] for index, _ in chain[1]]
            name, axes = names[chain[0]], frozenset(axis for axis in indices if axis is not None)
            found[name] = found.get(name, axes) & axes
    return found


class Widened(DerivedKernel):
    """Takes the primal's arguments, then a float32 copy of each array in `names`."""

    def __init__(self, primal: Kernel, names: Sequence[str]) -> None:
        program = program_of(primal)
        types = program.signature.array_types
        copies = [
            Parameter(f"wide[{name}]", ArrayType(widened_type(types[name].dtype), types[name].ndim)) for name in names
        ]
        parameters = (*primal.parameters, *copies)
        super().__init__(primal, parameters, lambda: _lowered(program, Signature(parameters), names))


def widened(kernel: Kernel, names: tuple[str, ...]) -> Kernel:
    known = program_of(kernel).derived
    return known.get((Widened, names)) or known.setdefault((Widened, names), Widened(kernel, names))


def _lowered(program: Program, signature: Signature, names: Sequence[str]) -> Function:
    rewriter, function = _Widener(), program.lowered
    params = [rewriter.builder.param(scalar) for scalar, _ in signature.leaves]
    addressed = dict(zip(program.signature.arrays, program.signature.as_addressed, strict=True))
    for name in names:
        narrow, wide = addressed[name], signature.arrays[f"wide[{name}]"]
        strides = {params[ours]: params[theirs] for ours, theirs in zip(narrow.strides, wide.strides, strict=True)}
        rewriter.twins[params[narrow.data]] = _Twin(params[wide.data], strides, narrow.item_size)
    rewriter.splice(function.body, params[: len(function.body.params)])
    return replace(function, body=rewriter.builder.current)


class _Twin(NamedTuple):
    """The place in the copy that matches a pointer."""

    pointer: Value
    strides: Mapping[Value, Value]  # the copy's, by the array's
    item_size: int  # the array's

    def stride_for(self, stride: Value) -> Value | None:
        is_within_an_element = stride.const is not None and 0 < stride.const < self.item_size
        return const(I64, 2 * stride.const) if is_within_an_element else self.strides.get(stride)


class _Widener(Rewriter):
    """A pointer that it cannot follow goes on reading the array itself, which has the same values."""

    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[Value, _Twin] = {}

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.name == "call" and any(arg in self.twins for arg in args) and _is_differentiated_by_body(op.attr):
            return self.splice(op.attr.body, args)
        twin = self.twins.get(args[0]) if op.name in ("load", "offset") else None
        if twin and op.name == "load" and all(each.type.is_float and each.type.size == 2 for each in op.results):
            values = builder.emit("load", (twin.pointer,), [F32] * len(op.results), tuple(2 * at for at in op.attr))
            return [builder.cast(value, result.type) for value, result in zip(values, op.results, strict=True)]
        results = super().copy_op(op, args)
        if twin and op.name == "offset" and (stride := twin.stride_for(args[2])) is not None:
            self.twins[results[0]] = twin._replace(pointer=builder.pure("offset", twin.pointer, args[1], stride))
        return results


def _is_differentiated_by_body(callee: Function) -> bool:
    rules = callee.rules
    return not (rules and (rules.is_constant or rules.cut or rules.tangent or rules.has_gradient or rules.replay))
