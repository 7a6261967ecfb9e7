"""Every rule that gives a literal its type. Other files ask here, and never look at a value's `origins`.

A number is in one of three states:

- A *literal* is a Python number. It is exact, and takes the type of what it meets.
- A *provisional* value came from literals alone, but had to become IR before it met a type, as at the head of a loop.
  It has a default type, and `origins` that name where it got that. If it then meets another type, those origins learn
  it and the function is lowered again.
- A *firm* value changes its type only by a cast.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from treadle.frontend import advice
from treadle.frontend.context import Context, Retry
from treadle.frontend.diagnostics import DoesNotFit, Problem
from treadle.frontend.values import Typed, describe, is_array, is_indirect_array, is_literal, is_scalar, presence
from treadle.ir import evaluate
from treadle.ir.nodes import Value, const
from treadle.ir.scalars import BOOL, F64, I32, I64, U32, U64, Type
from treadle.types import scalars
from treadle.types.describe import accepts, type_name

_LARGEST_FLOAT32 = 3.4028235e38
_MAX_BITS = 4096


def is_provisional(value: Any) -> bool:
    return isinstance(value, Typed) and bool(value.origins)


def is_firm(value: Any) -> bool:
    return isinstance(value, Typed) and not value.origins


def _holds(type_: Type, number: float) -> bool:
    return type_.lowest <= number <= type_.highest


# Meeting a type


def can_become(value: Any, scalar: Any) -> bool:
    """Whether a literal or a provisional value may take the type `scalar`."""
    if scalar not in scalars.SCALARS:
        return False
    if is_literal(value):
        if type(value) is bool or scalar is scalars.bool:
            return type(value) is bool and scalar is scalars.bool
        return type(value) is int or scalar._ir_.is_float
    return is_provisional(value) and scalar is not scalars.bool and scalar._ir_.is_float == value.leaf.type.is_float


def _typed(number: Any, scalar: Any) -> Typed:
    try:
        return Typed(scalar, (const(scalar._ir_, scalars.fit(scalar, number, "")),))
    except OverflowError:
        raise DoesNotFit(number, scalar.__name__) from None


def try_coerce(ctx: Context, value: Any, type_: Any) -> Typed | None:
    """`value` as a `type_`, without a cast; None if it cannot be one."""
    if isinstance(value, Typed) and accepts(type_, value.type):
        return Typed(type_, value.leaves)
    if not can_become(value, type_):
        return None
    if is_literal(value):
        return _typed(value, type_)
    if value.origins <= ctx.lessons.literal_types.keys():  # Another attempt would learn nothing.
        return None
    ctx.lessons.literal_types.update(dict.fromkeys(value.origins, type_))
    raise Retry


def coerce(ctx: Context, value: Any, type_: Any, what: str) -> Typed:
    """Like `try_coerce`, but it raises an error that begins with `what`."""
    if coerced := try_coerce(ctx, value, type_):
        return coerced
    remedy = advice.for_conversion(type_, value)
    raise Problem(f"{what} must be {type_name(type_)}, not {describe(value)}{remedy}")


def component(ctx: Context, value: Any, scalar: Any, what: str) -> Typed:
    """Like `coerce`, but a constructor also casts a literal of another kind, as in `vec3i(0.0)`."""
    if is_literal(value) and not can_become(value, scalar):
        return cast(ctx, value, scalar)
    return coerce(ctx, value, scalar, what)


def unify(ctx: Context, values: Sequence[Any], origin: Hashable = None) -> list[Typed] | None:
    """`values` at one type, or None if they have none. They are provisional unless one was firm."""
    typed = [value for value in values if isinstance(value, Typed)]
    if not typed:
        if not all(map(is_literal, values)):
            return None
        widest = max(values, key=lambda number: (type(number) is float, abs(number)))
        typed = [provisional(ctx, widest, origin or ctx.origin())]
    firm = list(filter(is_firm, typed))
    target = firm[0].type if firm else max((value.type for value in typed), key=lambda scalar: scalar._size_)
    origins = frozenset() if firm else _origins_of(typed)
    unified = []
    for value in values:
        if not (coerced := try_coerce(ctx, value, target)):
            return None
        unified.append(Typed(target, coerced.leaves, origins))
    return unified


def _origins_of(values: Iterable[Typed]) -> frozenset[Hashable]:
    return frozenset().union(*(value.origins for value in values))


def reassigned(ctx: Context, old: Any, new: Any) -> Any:
    """`new` for a variable that holds the number or typed value `old`; None if that would change its type."""
    if is_literal(old) and is_literal(new):
        keeps_kind = type(old) is type(new) or (type(old), type(new)) == (float, int)
        return type(old)(new) if keeps_kind else None
    if is_literal(old):
        fits = isinstance(new, Typed) and can_become(old, new.type) and new.leaf.type.is_float == (type(old) is float)
        return new if fits else None
    if is_provisional(old):
        pair = unify(ctx, (old, new))
        return pair and pair[1]
    return try_coerce(ctx, new, old.type)


def compared(ctx: Context, a: Any, b: Any, is_equality: bool) -> tuple[Value, Value]:
    """The operands of a comparison, of which at most one is a literal. Their types may still differ."""
    if is_literal(a):
        return _beside(a, b, is_equality), b.leaf
    if is_literal(b):
        return a.leaf, _beside(b, a, is_equality)
    if (is_provisional(a) or is_provisional(b)) and (pair := unify(ctx, (a, b))):
        a, b = pair
    return a.leaf, b.leaf


def _beside(literal: Any, other: Typed, is_equality: bool) -> Value:
    """A literal that does not fit the type that it is compared with keeps its value."""
    type_ = other.leaf.type
    if not can_become(literal, other.type):
        return exact(literal)
    # As in C, -1 and 0xFFFFFFFF are one sentinel.
    is_pattern = is_equality and type_.size >= 4 and -(1 << type_.bits - 1) <= literal < 1 << type_.bits
    return const(type_, literal) if not type_.is_int or _holds(type_, literal) or is_pattern else exact(literal)


def hash_constant(literal: Any, symbol: str, other: Any) -> Any:
    """Hashes write `x * 2654435761` and `x & 0xFFFFFFFF` for an int32. The result wraps, so the constant can too."""
    is_unsigned = type(literal) is int and I32.highest < literal <= U32.highest
    wraps = symbol in ("+", "-", "*", "&", "|", "^") and is_firm(other) and other.type is scalars.int32
    return I32.convert(literal) if is_unsigned and wraps else literal


# Meeting nothing


def settle(value: Any) -> Any:
    """`value` made firm, with every literal in it at its default type."""
    if is_literal(value):
        return _typed(value, scalars.OF_PYTHON[type(value)])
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
        return _typed(value, ctx.lessons.literal_types[origin])
    if type(value) is float:
        scalar: Any = scalars.float64 if _LARGEST_FLOAT32 < abs(value) < math.inf else scalars.float32
    else:
        scalar = scalars.int32 if _holds(I32, value) else scalars.int64 if value <= I64.highest else scalars.uint64
    return Typed(scalar, _typed(value, scalar).leaves, frozenset([origin]))


def refreshed(ctx: Context, sample: Any) -> Any:
    """A sample from an earlier attempt, at the type that its origins have learned since."""
    if type(sample) is tuple:
        return tuple(refreshed(ctx, item) for item in sample)
    for origin in getattr(sample, "origins", ()):
        if origin in ctx.lessons.literal_types:
            return Typed(ctx.lessons.literal_types[origin], sample.leaves)
    return sample


def stand_in(ctx: Context, arguments: Sequence[Any], needs_float: bool) -> Typed | None:
    """A sample of the provisional type that a built-in works at if no argument is firm. None if none is a number."""
    loose = list(filter(is_provisional, arguments))
    if loose:
        return Typed(loose[0].type, loose[0].leaves, _origins_of(loose))
    kinds = {type(value) for value in arguments} & {int, float}
    return provisional(ctx, 0.0 if needs_float or float in kinds else 0, ctx.origin()) if kinds else None


def as_loose_as(value: Typed, source: Typed) -> Typed:
    """`value`, which was computed from `source`, and so is provisional if that is."""
    return Typed(value.type, value.leaves, source.origins)


def common_type(components: Sequence[Any], needs_float: bool) -> Any:
    """The scalar type that `vector(...)` and its kin take from their components, or None if those do not say."""
    if typed := sorted((each for each in components if isinstance(each, Typed)), key=is_provisional):
        return typed[0].type
    kinds = {float} if needs_float else set(map(type, components))
    return next((scalars.OF_PYTHON[kind] for kind in (float, int, bool) if kind in kinds), None)


def exact(value: Any) -> Value:
    """A scalar as IR. A literal gets a type that holds it, since it is only compared or printed."""
    if isinstance(value, Typed):
        return value.leaf
    if type(value) is int:
        return const(next((type_ for type_ in (I64, U64) if _holds(type_, value)), F64), value)
    return const(BOOL if type(value) is bool else F64, value)


# Arithmetic on literals alone

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": evaluate.divide, "//": operator.floordiv,
    "%": lambda a, b: evaluate.remainder(a, b) if type(a) is type(b) is int else math.fmod(a, b),
    "**": lambda a, b: a**b if type(a) is type(b) is int and b >= 0 else math.pow(a, b),
    "&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip


def fold(symbol: str, a: Any, b: Any) -> Any:
    """The result for two literals, at full precision. None leaves the odd cases to typed arithmetic."""
    if type(a) is type(b) is int:
        if symbol in ("/", "//", "%") and b == 0:
            return None
        if symbol == "/" and a % b:  # `x * (1 / 2)` must not become `x * 0.0` in silence.
            return None
        bits = {"<<": b, "**": b * (abs(a) > 1), "*": a.bit_length() + b.bit_length()}.get(symbol, 0)
        if bits > _MAX_BITS:
            raise Problem(f"this integer constant has more than {_MAX_BITS} bits")
    try:
        return _ARITHMETIC[symbol](a, b) if symbol in _ARITHMETIC else None
    except (TypeError, ValueError, ArithmeticError):
        return None


def leaves_int32(result: Any, a: Any, b: Any) -> bool:
    """Whether folding two integers that fit in an int32 gave one that does not. Variables must wrap instead."""
    return type(result) is int and not _holds(I32, result) and max(abs(a), abs(b)) <= -I32.lowest


# Conversions that the source asks for


def cast(ctx: Context, value: Any, scalar: Any) -> Typed:
    if is_literal(value):
        return Typed(scalar, (const(scalar._ir_, value),))
    if not is_scalar(value):
        raise Problem(f"{scalar.__name__}() takes a scalar, not {describe(value)}{advice.for_misused(value)}")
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
