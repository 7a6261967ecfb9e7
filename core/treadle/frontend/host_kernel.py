"""A one-thread kernel around a call from plain Python, so that such calls run the code that kernels run."""

from collections.abc import Iterator
from typing import Any

from treadle.frontend import calls
from treadle.frontend.diagnostics import as_python_error
from treadle.frontend.function import Function, Parameter
from treadle.frontend.kernel import Kernel
from treadle.frontend.literals import settle
from treadle.frontend.lowering import Lowering, lower_directly
from treadle.frontend.module import as_module
from treadle.frontend.overloads import resolve, typed_arguments
from treadle.frontend.values import Typed, leaves_of, with_leaves
from treadle.ir import nodes
from treadle.ir.scalars import PTR
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.structs import lay_out

_OUTPUT = ArrayType(scalars.uint8, 1)


def typed_parts(value: Any) -> Iterator[Typed]:
    if isinstance(value, Typed):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from typed_parts(item)


def _holds_arrays(value: Any) -> bool:
    return any(leaf.type is PTR for leaf in leaves_of(value))


class HostKernel(Kernel):
    """Its parameters are the typed parts of `inputs`, then bytes that receive the typed parts of `outputs`.

    A function's arguments are only samples. An intrinsic may need their values, so only its arrays are parameters.
    """

    def __init__(self, function: Function[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.key, self.is_generic, self.launch_state, self.compiled = function.key, False, None, None
        with as_python_error(self.key):
            self.binding = resolve(function, args, keywords)
            max_unroll = as_module(function.__module__).options["max_unroll"]
            lower_directly(self.binding.overload, max_unroll, self._lower_call)

    def _lower_call(self, ctx: Lowering) -> None:
        builder, overload = ctx.builder, self.binding.overload

        def as_parameter(value: Any) -> Any:
            return with_leaves(value, iter([builder.param(leaf.type) for leaf in leaves_of(value)]))

        changed: dict[str, Any] = {}
        if overload.is_intrinsic:
            self.inputs = {name: value for name, value in self.binding.arguments.items() if _holds_arrays(value)}
            arguments = {name: as_parameter(value) for name, value in self.inputs.items()}
            result = settle(calls.expand(ctx, overload, self.binding.arguments | arguments))
        else:
            self.inputs = typed_arguments(ctx, self.binding)[0]
            result, changed = calls.invoke(
                ctx, overload, {name: as_parameter(value) for name, value in self.inputs.items()}
            )
        self.changed = tuple(changed)
        self.outputs = (result, *changed.values())
        self.is_constant = not builder.current.ops and all(leaf.const is not None for leaf in leaves_of(self.outputs))

        parts = list(typed_parts(self.outputs))
        self.output_offsets, self.output_size, _ = lay_out(part.type for part in parts)
        data, *_ = [builder.param(scalar) for scalar, _ in _OUTPUT._leaves_]
        for part, offset in zip(parts, self.output_offsets, strict=True):
            builder.emit("store", (data, *part.leaves), (), tuple(offset + at for _, at in part.type._leaves_))
        inputs = [Parameter(name, part.type) for name, value in self.inputs.items() for part in typed_parts(value)]
        self.parameters = (*inputs, Parameter("<result>", _OUTPUT))
        self._function = nodes.Function(self.key, builder.current)

    def lower(self) -> nodes.Function:
        return self._function
