"""Calls of functions, built-ins and types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.frontend import advice, constructors, references
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Function, Overload
from treadle.frontend.library import builtin_for
from treadle.frontend.literals import as_loose_as
from treadle.frontend.overloads import is_variadic, resolve, typed_arguments
from treadle.frontend.places import Place
from treadle.frontend.values import describe, is_scalar, leaves_of, with_leaves
from treadle.ir import nodes
from treadle.types.describe import as_type


@dataclass(frozen=True)
class Lowered:
    """A function for one set of argument types. It yields its result, then the references that it changed."""

    function: nodes.Function
    result: Any  # a sample: only its outline counts
    changed: tuple[str, ...]


def call(
    ctx: Context, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any], places: Mapping[Any, Place]
) -> Any:
    """`places` has the arguments that can be assigned to, by position or keyword."""
    if not isinstance(callee, Function):
        if function := builtin_for(callee):
            callee = function
        else:
            return constructors.construct(ctx, _callable_type(callee), args, keywords)
    binding = resolve(callee, args, keywords)
    overload = binding.overload
    if overload.is_intrinsic:
        return expand(ctx, overload, binding.arguments)
    targets = references.targets_of(binding, places)
    # A later argument may have changed them, as in `randf(state, 0.0, randf(state))`.
    binding.arguments |= {name: place.read(ctx) for name, place in targets.items()}
    arguments, loose = typed_arguments(ctx, binding)
    if not overload.is_library:
        arguments |= references.addresses(ctx, targets, arguments)
    result, changed = invoke(ctx, overload, arguments)
    for name in filter(targets.__contains__, changed):
        targets[name].write(ctx, changed[name])
    if loose and is_scalar(result) and result.type is loose.type:
        return as_loose_as(result, loose)
    return result


def invoke(ctx: Context, overload: Overload, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Emit a call. Gives its result, and the new value of each reference that it changes."""
    lowered: Lowered = ctx.lower_callee(overload, arguments)
    types = [value.type for value in lowered.function.body.yields]
    leaves = leaves_of(tuple(arguments.values()))
    if overload.is_library:  # A built-in does some work on each component, which counts towards the limit.
        ctx.builder.op_count += len(leaves)
    results = iter(ctx.builder.emit("call", leaves, types, lowered.function))
    return with_leaves(lowered.result, results), {
        name: with_leaves(arguments[name], results) for name in lowered.changed
    }


def expand(ctx: Context, overload: Overload, arguments: dict[str, Any]) -> Any:
    """An intrinsic gets its arguments as they are, literals included."""
    args: list[Any] = []
    keywords = {}
    for name, value in arguments.items():
        parameter = overload.signature.parameters[name]
        if parameter.kind is parameter.KEYWORD_ONLY:
            keywords[name] = value
        else:
            args += value if is_variadic(overload, name) else [value]
    return overload.func(ctx, *args, **keywords)


def _callable_type(callee: Any) -> Any:
    if isinstance(callee, type) and callee is not Any:
        try:
            return as_type(callee)
        except TypeError:
            remedy = advice.for_python_callable(callee, callee.__name__)
            raise Problem(f"the Python class `{callee.__name__}` cannot be called in a kernel{remedy}") from None
    if hasattr(callee, "launch_state"):
        raise Problem(f"`{callee.key}` is a kernel, so it cannot be called; make it a function with @func")
    if callable(callee):
        name = getattr(callee, "__name__", type(callee).__name__)
        remedy = advice.for_python_callable(callee, name)
        raise Problem(f"`{name}` is plain Python, so a kernel cannot call it{remedy}")
    raise Problem(f"{describe(callee)} cannot be called")
