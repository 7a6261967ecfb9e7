"""Calling a type in a kernel."""

from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.literals import cast, coerce, common_type, component
from treadle.frontend.values import Typed, adopt, describe, is_composite_value, is_scalar, zero
from treadle.types import scalars
from treadle.types.composites import Quaternion, Transformation, arrange, composite, constructor_arguments
from treadle.types.describe import is_array_type, is_composite, is_generic
from treadle.types.structs import field_arguments, is_struct_type


def construct(ctx: Context, type_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Typed:
    if is_composite(type_):
        return _composite(ctx, type_, args, keywords)
    if type_ not in scalars.SCALARS:
        return _struct(ctx, type_, args, keywords)
    if len(args) + len(keywords) > 1 or keywords.keys() - {"a"}:
        raise Problem(f"{type_.__name__}() takes one number")
    value = args[0] if args else keywords.get("a", 0)
    if isinstance(value, str):  # as in `float("inf")`
        with as_problem():
            value = float(value) if type_ in scalars.FLOATS else int(value)
    return cast(ctx, value, type_)


def _composite(ctx: Context, type_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Typed:
    with as_problem():
        args = constructor_arguments(type_, args, keywords)
    parts = [_flatten(arg, type_) for arg in args]
    if is_generic(type_):
        type_ = _infer(type_, parts)
    if not args:
        return zero(type_)
    with as_problem():
        components = arrange(type_, parts)
    scalar = type_._scalar_
    if len(args) == 1 and is_composite_value(args[0]):
        return Typed(type_, [cast(ctx, each, scalar).leaf for each in components])
    return Typed(type_, [component(ctx, each, scalar, f"a component of {type_.__name__}").leaf for each in components])


def _flatten(value: Any, type_: Any) -> tuple[tuple[int, ...], list[Any]]:
    if is_scalar(value):
        return (), [value]
    if is_composite_value(value):
        return value.shape, value.components()
    if type(value) is tuple and value:
        items = [_flatten(item, type_) for item in value]
        if len({shape for shape, _ in items}) == 1:
            return (len(items), *items[0][0]), [scalar for _, each in items for scalar in each]
    raise Problem(f"{type_._kind_.__name__.lower()} components must be scalars, not {describe(value)}")


def _infer(pattern: Any, parts: list[tuple[tuple[int, ...], list[Any]]]) -> Any:
    """The size and scalar type that `pattern` leaves open, from the arguments."""
    kind, shape, scalar = pattern._kind_, pattern._shape_, pattern._scalar_
    name, components = kind.__name__.lower(), [value for _, each in parts for value in each]
    if Any in shape:
        if len(parts) == 1 and len(parts[0][0]) == len(shape):
            shape = parts[0][0]
        elif len(shape) == 1 and len(components) > 1:
            shape = (len(components),)
        else:
            raise Problem(f"{name}() needs `{'length' if len(shape) == 1 else 'shape'}=` with these arguments")
    if scalar in scalars.GENERIC:
        scalar = common_type(components, needs_float=kind in (Quaternion, Transformation))
        if scalar is None:
            raise Problem(f"{name}() needs `dtype=` when it has no components")
    with as_problem():
        return composite(kind, shape, scalar)


def _struct(ctx: Context, type_: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Typed:
    with as_problem():
        given = type_._defaults_ | field_arguments(type_, args, keywords)
    leaves: list[Any] = []
    for name, field in type_._fields_.items():
        value = given.get(name)
        if name not in given and is_struct_type(field.type) and not is_array_type(field.type):
            value = _struct(ctx, field.type, (), {})
        elif name not in given or (value is None and is_array_type(field.type)):
            value = zero(field.type)
        elif value is type_._defaults_.get(name):
            value = adopt(value, name)
        leaves += coerce(ctx, value, field.type, f"field `{name}` of struct `{type_.__name__}`").leaves
    return Typed(type_, leaves)
