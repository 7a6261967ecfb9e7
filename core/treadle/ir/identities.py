"""Rewrites that the builder applies to each new pure op. All are exact: float results keep their bits."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from treadle.ir.nodes import FALSE, TRUE, Value, const
from treadle.ir.scalars import BOOL, Type

if TYPE_CHECKING:
    from treadle.ir.builder import Builder


def _is(value: Value, number: int) -> bool:
    return not value.type.is_float and value.const == number


def _operand(value: Value, name: str) -> Value | None:
    return value.op.args[0] if value.op and value.op.name == name else None


def _add(builder: "Builder", a: Value, b: Value) -> Value | None:
    return a if _is(b, 0) else b if _is(a, 0) else None


def _sub(builder: "Builder", a: Value, b: Value) -> Value | None:
    return a if _is(b, 0) else const(a.type, 0) if a is b and a.type.is_int else None


def _mul(builder: "Builder", a: Value, b: Value) -> Value | None:
    return a if b.const == 1 or _is(a, 0) else b if a.const == 1 or _is(b, 0) else None


def _and(builder: "Builder", a: Value, b: Value) -> Value | None:
    return a if b is TRUE or a is b or _is(a, 0) else b if a is TRUE or _is(b, 0) else None


def _or(builder: "Builder", a: Value, b: Value) -> Value | None:
    return a if a is TRUE or a is b or _is(b, 0) else b if b is TRUE or _is(a, 0) else None


def _select(builder: "Builder", condition: Value, then: Value, otherwise: Value) -> Value | None:
    if condition is TRUE or then is otherwise:
        return then
    if condition is FALSE:
        return otherwise
    if opposite := _operand(condition, "not"):
        return builder.pure("select", opposite, otherwise, then)
    if then.type is BOOL and then.const is not None:
        if then.const:
            return builder.pure("or", condition, otherwise)
        return builder.pure("and", builder.pure("not", condition), otherwise)
    if otherwise is FALSE:
        return builder.pure("and", condition, then)
    if otherwise is TRUE:
        return builder.pure("or", builder.pure("not", condition), then)
    return None


def _reflexive(answer: Value) -> Callable[..., Value | None]:
    """An integer compared with itself, as in the tests for NaN of a generic `min`."""
    return lambda builder, a, b: answer if a is b and not a.type.is_float else None


def simplify_cast(builder: "Builder", value: Value, target: Type) -> Value | None:
    if value.type is target:
        return value
    inner = _operand(value, "cast")
    if inner and inner.type.is_int and value.type.is_int and target.is_int:
        keeps_value = value.type.lowest <= inner.type.lowest and inner.type.highest <= value.type.highest
        if keeps_value or target.size <= value.type.size:
            return builder.cast(inner, target)
    return None


IDENTITIES: dict[str, Callable[..., Value | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": lambda builder, a, b: a if b.const == 1 else None,
    "eq": _reflexive(TRUE),
    "ne": _reflexive(FALSE),
    "lt": _reflexive(FALSE),
    "and": _and,
    "or": _or,
    "not": lambda builder, a: _operand(a, "not"),
    "neg": lambda builder, a: _operand(a, "neg"),
    "shl": lambda builder, a, count: a if _is(count, 0) else None,
    "shr": lambda builder, a, count: a if _is(count, 0) else None,
    "select": _select,
    "offset": lambda builder, pointer, index, stride: pointer if _is(index, 0) or _is(stride, 0) else None,
}
