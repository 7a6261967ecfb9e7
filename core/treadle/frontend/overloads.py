"""Picks the overload for a call, and gives its literal arguments their types."""

from dataclasses import dataclass
from typing import Any

from treadle.frontend import advice, local_arrays
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Function, Overload
from treadle.frontend.library import BUILTINS
from treadle.frontend.literals import can_become, coerce, is_firm, is_provisional, settle, stand_in
from treadle.frontend.patterns import CompileTime, OneOf, matches, pattern_name
from treadle.frontend.values import Typed, adopt, describe, is_literal, python_value, zero
from treadle.types import scalars
from treadle.types.annotations import Reference
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_array_type, is_generic, is_indirect


@dataclass
class Binding:
    overload: Overload
    arguments: dict[str, Any]  # by parameter, defaults included
    sources: dict[str, Any]  # the position or keyword that each argument was given at


def resolve(function: Function[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Binding:
    """Exact types beat literals that must adapt, concrete parameters beat generic ones, and later beats earlier."""
    overloads = list(function._overloads[::-1])
    if not overloads[0].is_library and function.key in BUILTINS:
        overloads += BUILTINS[function.key]._overloads
    fitting, reasons = [], []
    for overload in overloads:
        try:
            binding = _bind(overload, args, keywords)
            fitting.append((_cost(binding), binding))
        except Problem as problem:
            reasons.append(problem.message)
    if fitting:
        return min(fitting, key=lambda pair: pair[0])[1]
    if len(overloads) == 1:
        raise Problem(f"{function.key}(): {reasons[0]}")
    given = ", ".join([*map(describe, args), *(f"{name}={describe(value)}" for name, value in keywords.items())])
    options = "".join(f"\n    {overload}" for overload in overloads[::-1])
    raise Problem(f"no overload of `{function.key}` takes ({given}); there are:{options}")


def has_overload(function: Function[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether one of the function's own definitions takes `args`."""
    try:
        return resolve(function, args, {}).overload in function._overloads
    except Problem:
        return False


def _bind(overload: Overload, args: tuple[Any, ...], keywords: dict[str, Any]) -> Binding:
    named = {overload.aliases.get(name, name): name for name in keywords}
    if len(named) < len(keywords):
        raise Problem(f"two of the keywords {', '.join(keywords)} name one parameter")
    try:
        sources = overload.signature.bind(*range(len(args)), **named).arguments
    except TypeError as error:
        names = ", ".join("*" * is_variadic(overload, name) + name for name in overload.signature.parameters)
        raise Problem(f"{error}; it takes {f'({names})' if names else 'no arguments'}") from None
    arguments = {}
    for parameter in overload.parameters:
        source = sources.get(parameter.name)
        if isinstance(source, tuple):
            arguments[parameter.name] = tuple(args[k] for k in source)
        elif source is not None:
            arguments[parameter.name] = args[source] if isinstance(source, int) else keywords[source]
        elif parameter.default is not overload.signature.empty:
            arguments[parameter.name] = adopt(parameter.default, parameter.name)
        else:
            arguments[parameter.name] = ()
    return Binding(overload, arguments, sources)


def _cost(binding: Binding) -> tuple[bool, int, int]:
    overload, adapted, generic = binding.overload, 0, 0
    for parameter in overload.parameters:
        value, pattern = binding.arguments[parameter.name], parameter.type
        if is_variadic(overload, parameter.name):
            continue
        if not matches(pattern, value):
            if not _can_adapt(pattern, value):
                raise _mismatch(f"`{parameter.name}`", pattern, value)
            adapted += 1
        generic += 2 if pattern is Any else is_generic(pattern)
    return overload.is_library, adapted, generic


def _mismatch(what: str, pattern: Any, value: Any) -> Problem:
    remedy = "" if pattern is CompileTime else advice.for_argument(pattern, value)
    return Problem(f"{what} must be {pattern_name(pattern)}, not {describe(value)}{remedy}")


def _options(pattern: Any) -> list[Any]:
    """The scalar types that `pattern` takes, with the defaults first."""
    order = (scalars.int32, scalars.float32, *scalars.SCALARS)
    return [scalar for scalar in order if pattern is not CompileTime and matches(pattern, zero(scalar))]


def _can_adapt(pattern: Any, value: Any) -> bool:
    if isinstance(pattern, tuple):
        pairs = zip(pattern, value, strict=False) if type(value) is tuple and len(value) == len(pattern) else None
        return pairs is not None and all(matches(*pair) or _can_adapt(*pair) for pair in pairs)
    if value is None:
        return (type(pattern) is ArrayType or is_indirect(pattern)) and not is_generic(pattern)
    return any(can_become(value, scalar) for scalar in _options(pattern))


def conform(ctx: Context, pattern: Any, value: Any, what: str, preferred: Any = None) -> Any:
    """`value` as `pattern` wants it. A literal takes the type `preferred` if it may."""
    if isinstance(pattern, Reference):
        pattern = pattern.target
    if not matches(pattern, value) and not _can_adapt(pattern, value):
        raise _mismatch(what, pattern, value)
    if pattern is CompileTime:
        return python_value(value) if isinstance(value, Typed) else value
    if isinstance(pattern, tuple):
        return tuple(conform(ctx, *pair, what, preferred) for pair in zip(pattern, value, strict=True))
    if value is None and is_array_type(pattern):
        return zero(pattern)
    if is_literal(value) or is_provisional(value):
        options = [scalar for scalar in _options(pattern) if can_become(value, scalar)]
        if preferred in options or not matches(pattern, value):
            return coerce(ctx, value, preferred if preferred in options else options[0], what)
    if isinstance(value, Typed) and pattern in (scalars.handle, scalars.uint64):
        return Typed(pattern, value.leaves)
    return value


def typed_arguments(ctx: Context, binding: Binding) -> tuple[dict[str, Any], Typed | None]:
    """The arguments, made firm; and, if a built-in got literals alone, a sample of their provisional type."""
    overload, arguments = binding.overload, dict(binding.arguments)
    generic = [each for each in overload.parameters if _is_numeric_generic(each.type)]
    loose = None
    preferred: dict[str, Any] = {}
    # A built-in works at one scalar type. In a user's function, only parameters with one annotation go together.
    for key in {None if overload.is_library else each.type for each in generic}:
        group = [each for each in generic if overload.is_library or (each.type == key and key is not Any)]
        values = [arguments[each.name] for each in group]
        scalar = _shared_scalar(overload, group, values)
        if scalar is None and overload.is_library:
            integers = [each for each in group if type(arguments[each.name]) is int]
            loose = stand_in(ctx, values, needs_float=not all(matches(each.type, 0) for each in integers))
            scalar = loose and loose.type
        preferred |= {each.name: scalar for each in group}
    for each in overload.parameters:
        value = arguments[each.name]
        if not is_variadic(overload, each.name):
            value = conform(ctx, each.type, value, f"`{each.name}` of {overload.name}()", preferred.get(each.name))
        if type(each.type) is ArrayType:
            value = local_arrays.as_view(value)
        arguments[each.name] = value if each.type is CompileTime else settle(value)
    return arguments, loose


def is_variadic(overload: Overload, name: str) -> bool:
    parameter = overload.signature.parameters[name]
    return parameter.kind is parameter.VAR_POSITIONAL


def _is_numeric_generic(pattern: Any) -> bool:
    if isinstance(pattern, Reference):
        return _is_numeric_generic(pattern.target)
    if isinstance(pattern, OneOf):
        return any(map(_is_numeric_generic, pattern.options))
    return pattern not in (None, CompileTime) and not isinstance(pattern, tuple) and is_generic(pattern)


def _shared_scalar(overload: Overload, group: list[Any], values: list[Any]) -> Any:
    found: dict[Any, str] = {}
    first = None
    for parameter, value in zip(group, values, strict=True):
        if is_firm(value):
            scalar = (value.type.dtype if is_array_type(value.type) else value.type)._scalar_
            first = first or scalar
            if parameter.type is not Any:
                found.setdefault(scalar, f"`{parameter.name}` is {describe(value)}")
    if overload.is_library and len(found) > 1:
        raise Problem(f"{overload.name}() needs one scalar type, but {' and '.join(found.values())}")
    return first
