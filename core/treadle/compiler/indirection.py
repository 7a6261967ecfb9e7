"""Kernels that read some of their plain parameters from memory, where the host cannot see the values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.compiler.program import program_of
from treadle.frontend.function import Parameter
from treadle.frontend.kernel import DerivedKernel, Kernel
from treadle.ir.builder import Builder
from treadle.ir.nodes import Function, Site, Value, const, verbatim
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import Type
from treadle.types.arrays import ArrayType


def reading_from_memory(kernel: Kernel, stored: Mapping[str, Any]) -> Kernel:
    """A concrete kernel that takes, for each name in `stored`, a one-element array of that dtype."""
    known, key = program_of(kernel).derived, (reading_from_memory, *stored.items())
    if key not in known:
        parameters = [
            Parameter(each.name, ArrayType(stored[each.name])) if each.name in stored else each
            for each in kernel.parameters
        ]
        known.setdefault(key, DerivedKernel(kernel, parameters, lambda: _lowered(kernel, parameters)))
    return known[key]


def _lowered(kernel: Kernel, parameters: Sequence[Parameter]) -> Function:
    function, rewriter = program_of(kernel).lowered, Rewriter()
    builder, arguments = rewriter.builder, []
    for declared, passed in zip(kernel.parameters, parameters, strict=True):
        leaves = [builder.param(scalar) for scalar, _ in passed.type._leaves_]
        arguments += leaves if passed is declared else _loaded(builder, leaves[0], passed.type.dtype, declared)
    rewriter.splice(function.body, arguments)
    return replace(function, body=builder.current)


def _loaded(builder: Builder, data: Value, dtype: Any, parameter: Parameter) -> list[Value]:
    types, offsets = zip(*dtype._leaves_, strict=True)
    values = builder.emit("load", (data,), types, offsets)
    pairs = zip(values, parameter.type._leaves_, strict=True)
    return [_converted(builder, value, wanted, parameter) for value, (wanted, _) in pairs]


def _converted(builder: Builder, value: Value, wanted: Type, parameter: Parameter) -> Value:
    stored = value.type
    if stored.is_int and wanted.is_int and stored.size != wanted.size:  # one width is the same bits, as in arrays
        low, high = const(stored, max(stored.lowest, wanted.lowest)), const(stored, min(stored.highest, wanted.highest))
        fits = builder.all([builder.pure("le", low, value), builder.pure("le", value, high)])
        what = verbatim(f"argument `{parameter.name}` must be {parameter.type.__name__}")
        builder.require(fits, (value,), Site(f"{what}, and %d does not fit in it", OverflowError))
    return builder.cast(value, wanted)
