"""`grad`: the gradient of a function, inside a kernel."""

from typing import Any

from treadle.autodiff.adjoint import gradient_of
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.function import Function, intrinsic
from treadle.frontend.library import STAND_INS, builtin_for
from treadle.frontend.overloads import resolve, typed_arguments
from treadle.frontend.values import Typed, describe, is_array, is_scalar, leaves_of, with_leaves
from treadle.ir.nodes import const


def grad(func: Any) -> Function[..., Any]:
    """A function of the same arguments that gives the gradient of `func`, whose result must be one float.

    With several parameters it gives a tuple, in which an integer has zero and an array None. It can itself be
    differentiated.
    """
    function = func if isinstance(func, Function) else builtin_for(func)
    if function is None or function._overloads[0].is_intrinsic:
        raise TypeError(f"grad() takes a @func or a built-in of numbers, not {getattr(func, '__name__', func)!r}")

    def gradient(ctx: Context, *args: Any) -> Any:
        binding = resolve(function, args, {})
        arguments, _ = typed_arguments(ctx, binding)
        lowered = ctx.lower_callee(binding.overload, arguments)
        if lowered.changed or not (is_scalar(lowered.result) and lowered.result.leaf.type.is_float):
            raise Problem(f"grad() needs `{function.key}` to give one float and change no reference, "
                          f"but it gives {describe(lowered.result)}")  # fmt: skip
        values, derived = tuple(arguments.values()), gradient_of(lowered.function)
        leaves = leaves_of(values)
        found = iter(ctx.builder.emit("call", leaves, [each.type for each in derived.body.yields], derived))
        parts = with_leaves(values, (next(found) if leaf.type.is_float else const(leaf.type, 0) for leaf in leaves))
        parts = tuple(part if isinstance(part, Typed | tuple) and not is_array(part) else None for part in parts)
        return parts if len(parts) > 1 else parts[0]

    gradient.__name__ = f"grad({function.key})"
    return intrinsic(gradient)


@intrinsic
def _grad(ctx: Context, func: Any) -> Any:
    with as_problem():
        return grad(func)


STAND_INS[grad] = _grad
