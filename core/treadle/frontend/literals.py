"""A literal takes the type of what it meets. Typed values never change theirs without a cast."""

from collections.abc import Hashable, Sequence
from typing import Any

from treadle.frontend.context import Context, Retry
from treadle.frontend.diagnostics import DoesNotFit, Problem
from treadle.frontend.values import Typed, describe, is_array, is_indirect_array, is_literal, is_scalar, presence
from treadle.ir.nodes import Value, const
from treadle.ir.scalars import BOOL
from treadle.types import scalars
from treadle.types.describe import accepts, type_name


def can_become(value: Any, scalar: Any) -> bool:
    """Whether a literal, or a value made of literals alone, may take the type `scalar`."""
    if scalar not in scalars.SCALARS:
        return False
    if is_literal(value):
        if type(value) is bool or scalar is scalars.bool:
            return type(value) is bool and scalar is scalars.bool
        return type(value) is int or scalar._ir_.is_float
    if not isinstance(value, Typed) or not value.origins:
        return False
    return scalar is not scalars.bool and scalar._ir_.is_float == value.leaf.type.is_float


def typed_literal(number: Any, scalar: Any) -> Typed:
    try:
        return Typed(scalar, (const(scalar._ir_, scalars.fit(scalar, number, "")),))
    except OverflowError:
        raise DoesNotFit(number, scalar.__name__) from None


def try_coerce(ctx: Context, value: Any, type_: Any) -> Typed | None:
    if isinstance(value, Typed) and accepts(type_, value.type):
        return Typed(type_, value.leaves)
    if not can_become(value, type_):
        return None
    if is_literal(value):
        return typed_literal(value, type_)
    if value.origins <= ctx.lessons.literal_types.keys():  # Another attempt would learn nothing.
        return None
    ctx.lessons.literal_types.update(dict.fromkeys(value.origins, type_))
    raise Retry


def coerce(ctx: Context, value: Any, type_: Any, what: str) -> Typed:
    """`value` as a `type_`, without a cast."""
    if coerced := try_coerce(ctx, value, type_):
        return coerced
    hint = f"; convert it with {type_name(type_)}(...)" if is_scalar(value) and type_ in scalars.SCALARS else ""
    raise Problem(f"{what} must be {type_name(type_)}, not {describe(value)}{hint}")


def settle(value: Any) -> Any:
    """`value` with every literal in it at its default type for good."""
    if is_literal(value):
        return typed_literal(value, scalars.OF_PYTHON[type(value)])
    if isinstance(value, Typed):
        return Typed(value.type, value.leaves)
    return tuple(map(settle, value)) if type(value) is tuple else value


def provisional(ctx: Context, value: Any, origin: Hashable) -> Any:
    """`value` with every literal in it at the type that it is known to meet, or else at a default for now."""
    if type(value) is tuple:
        return tuple(provisional(ctx, item, (origin, k)) for k, item in enumerate(value))
    if not is_literal(value):
        return value
    if type(value) is bool:
        return settle(value)
    if origin in ctx.lessons.literal_types:
        return typed_literal(value, ctx.lessons.literal_types[origin])
    if type(value) is float:
        scalar: Any = scalars.float64 if 3.4e38 < abs(value) < float("inf") else scalars.float32
    else:
        scalar = scalars.int32 if -(2**31) <= value < 2**31 else scalars.int64 if value < 2**63 else scalars.uint64
    return Typed(scalar, typed_literal(value, scalar).leaves, frozenset([origin]))


def unify(ctx: Context, values: Sequence[Any], origin: Hashable = None) -> list[Typed] | None:
    """`values` at one type, or None if they have none."""
    typed = [value for value in values if isinstance(value, Typed)]
    if not typed:
        if not all(map(is_literal, values)):
            return None
        widest = max(values, key=lambda number: (type(number) is float, abs(number)))
        typed = [provisional(ctx, widest, origin or ctx.origin())]
    firm = [value for value in typed if not value.origins]
    target = firm[0].type if firm else max((value.type for value in typed), key=lambda scalar: scalar._size_)
    origins = frozenset() if firm else frozenset().union(*(value.origins for value in typed))
    unified = []
    for value in values:
        if not (coerced := try_coerce(ctx, value, target)):
            return None
        unified.append(Typed(target, coerced.leaves, origins))
    return unified


def cast(ctx: Context, value: Any, scalar: Any) -> Typed:
    if is_literal(value):
        return Typed(scalar, (const(scalar._ir_, value),))
    if not is_scalar(value):
        raise Problem(f"{scalar.__name__}() takes a scalar, not {describe(value)}")
    return Typed(scalar, (ctx.builder.cast(value.leaf, scalar._ir_),))


def truth(ctx: Context, value: Any) -> Value:
    """A scalar is true unless it is zero, and an array unless it is None."""
    if is_array(value) or is_indirect_array(value):
        return presence(value)
    if is_scalar(value):
        return cast(ctx, value, scalars.bool).leaf
    if value is None or isinstance(value, str):
        return const(BOOL, bool(value))
    raise Problem(f"a condition must be a scalar, not {describe(value)}")


def boolean(leaf: Value) -> Typed:
    return Typed(scalars.bool, (leaf,))
