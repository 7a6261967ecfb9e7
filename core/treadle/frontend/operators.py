"""Arithmetic and comparisons, by their symbols."""

import ast
import operator
from typing import Any

from treadle.frontend import advice, literals
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import is_user_function
from treadle.frontend.literals import as_loose_as, boolean, provisional, truth, try_coerce, unify
from treadle.frontend.overloads import has_overload
from treadle.frontend.values import (
    Typed,
    describe,
    is_array,
    is_composite_value,
    is_indirect_array,
    is_literal,
    is_scalar,
)
from treadle.ir.builder import Builder
from treadle.ir.nodes import Site, Value, const
from treadle.ir.scalars import BOOL, F32, F64, I32, I64, U32, U64
from treadle.types.describe import as_type

SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.MatMult: "@", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.UAdd: "+", ast.USub: "-", ast.Invert: "~", ast.Not: "not",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip

# A user's function of this name gives the operator a meaning for other operands.
_FUNCTION_NAMES = {
    "+": "add", "-": "sub", "*": "mul", "@": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow",
    "&": "bit_and", "|": "bit_or", "^": "bit_xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_BITWISE = {"&": "and", "|": "or", "^": "xor"}
_SHIFTS = {"<<": "shl", ">>": "shr"}
_COMPARISONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_DIVISION_BY_ZERO = Site("integer division or modulo by zero", ZeroDivisionError)


def primitive(builder: Builder, name: str, *leaves: Value) -> Value:
    """A pure op. Half floats are computed as float32 and rounded back."""
    type_ = leaves[0].type
    if not type_.is_half:
        return builder.pure(name, *leaves)
    result = builder.pure(name, *(builder.cast(leaf, F32) for leaf in leaves))
    return result if result.type is BOOL else builder.cast(result, type_)


def binary(ctx: Context, symbol: str, a: Any, b: Any) -> Any:
    try:
        return _built_in_binary(ctx, symbol, a, b)
    except Problem:
        if not (function := _user_operator(ctx, _FUNCTION_NAMES[symbol], a, b)):
            raise
    return ctx.call(function, a, b)


def _built_in_binary(ctx: Context, symbol: str, a: Any, b: Any) -> Any:
    if is_literal(a) and is_literal(b) and (folded := literals.fold(symbol, a, b)) is not None:
        return folded
    if is_scalar(a) and is_scalar(b):
        if (pair := unify(ctx, (a, b))) and (leaf := _on_scalars(ctx, symbol, *pair)):
            return as_loose_as(Typed(pair[0].type, (leaf,)), pair[0])
    elif result := _on_composites(ctx, symbol, a, b):
        return result
    elif symbol == "+" and type(a) is type(b) and type(a) in (tuple, str):
        return a + b
    remedy = advice.for_operands(symbol, a, b, [each.type for each in (a, b) if literals.is_provisional(each)])
    raise Problem(f"`{symbol}` cannot combine {describe(a)} and {describe(b)}{remedy}")


def variable_arithmetic(ctx: Context, symbol: str, a: Any, b: Any) -> Any:
    """Like `binary` where an operand is a variable: one that holds an integer literal wraps, as an int32 does."""
    result = binary(ctx, symbol, a, b)
    if literals.leaves_int32(result, a, b) and not ctx.is_library:
        return binary(ctx, symbol, provisional(ctx, a, ctx.origin()), b)
    return result


def _on_scalars(ctx: Context, symbol: str, a: Typed, b: Typed) -> Value | None:
    builder, x, y = ctx.builder, a.leaf, b.leaf
    if symbol in _BITWISE:
        return None if x.type.is_float else builder.pure(_BITWISE[symbol], x, y)
    if x.type.is_float:
        if symbol in _ARITHMETIC:
            return primitive(builder, _ARITHMETIC[symbol], x, y)
        if symbol == "//":
            return primitive(builder, "floor", primitive(builder, "div", x, y))
        return ctx.call({"%": "fmod", "**": "pow"}[symbol], a, b).leaf if symbol in ("%", "**") else None
    if not x.type.is_int:
        return None
    if symbol in ("/", "//", "%"):
        return _divide_integers(builder, symbol, x, y)
    if symbol in _SHIFTS:  # As in C, narrow integers are shifted at 32 bits.
        wide = x.type if x.type.size >= 4 else I32 if x.type.is_signed else U32
        return builder.cast(builder.pure(_SHIFTS[symbol], builder.cast(x, wide), builder.cast(y, wide)), x.type)
    return builder.pure(_ARITHMETIC[symbol], x, y) if symbol in _ARITHMETIC else None


def _divide_integers(builder: Builder, symbol: str, x: Value, y: Value) -> Value:
    nothing = const(x.type, 0)
    builder.require(builder.pure("ne", y, nothing), (), _DIVISION_BY_ZERO)
    if symbol == "%":
        return builder.pure("rem", x, y)
    quotient = builder.pure("div", x, y)
    if symbol == "/" or not x.type.is_signed:
        return quotient
    rest = builder.pure("sub", x, builder.pure("mul", quotient, y))
    rounded_up = builder.all(
        [builder.pure("ne", rest, nothing), builder.pure("lt", builder.pure("xor", rest, y), nothing)]
    )
    return builder.pure("sub", quotient, builder.cast(rounded_up, x.type))


def _on_composites(ctx: Context, symbol: str, a: Any, b: Any) -> Typed | None:
    if is_composite_value(a) and is_composite_value(b):
        if symbol in ("*", "@"):
            return ctx.call("product", a, b) if a.type._scalar_ is b.type._scalar_ else None
        if a.type is not b.type or symbol in ("/", "//", "**"):
            return None
        whole, pairs = a, zip(a.components(), b.components(), strict=True)
    elif is_composite_value(a) and symbol in ("*", "/", "%") and (factor := try_coerce(ctx, b, a.type._scalar_)):
        whole, pairs = a, zip(a.components(), [factor] * len(a.leaves), strict=True)
    elif is_composite_value(b) and symbol in ("*", "/") and (factor := try_coerce(ctx, a, b.type._scalar_)):
        whole, pairs = b, zip([factor] * len(b.leaves), b.components(), strict=True)
    else:
        return None
    leaves = [leaf for x, y in pairs if (leaf := _on_scalars(ctx, symbol, x, y))]
    return Typed(whole.type, leaves) if leaves else None


def _user_operator(ctx: Context, name: str, *operands: Any) -> Any:
    """The user's function that gives an operator a meaning for operands that have none, or None."""
    function: Any = None if ctx.is_library else ctx.function_named(name)
    return function if is_user_function(function) and has_overload(function, operands) else None


def unary(ctx: Context, symbol: str, value: Any) -> Any:
    if symbol == "not":
        condition = ctx.builder.pure("not", truth(ctx, value))
        return boolean(condition) if isinstance(value, Typed) else condition.const
    if type(value) is int and symbol == "~":
        return ~value
    if type(value) in (int, float) and symbol != "~":
        return -value if symbol == "-" else value
    if isinstance(value, Typed) and value.type._scalar_:
        kind = value.leaf.type
        if symbol == "+":
            return value
        if (symbol == "-" and kind is not BOOL) or (symbol == "~" and not kind.is_float):
            name = "neg" if symbol == "-" else "not"
            return as_loose_as(Typed(value.type, [primitive(ctx.builder, name, leaf) for leaf in value.leaves]), value)
    if function := _user_operator(ctx, {"-": "neg", "+": "pos", "~": "invert"}[symbol], value):
        return ctx.call(function, value)
    raise Problem(f"`{symbol}` cannot be applied to {describe(value)}")


def compare(ctx: Context, symbol: str, a: Any, b: Any) -> Any:
    builder = ctx.builder
    if symbol in ("!=", "is not", "not in"):
        return unary(ctx, "not", compare(ctx, {"!=": "==", "is not": "is", "not in": "in"}[symbol], a, b))
    if symbol == "in" and type(b) is tuple:
        found: Any = False
        for item in b:
            found = binary(ctx, "|", found, compare(ctx, "==", a, item))
        return found
    if symbol in ("is", "==") and (a is None or b is None):
        other = b if a is None else a
        return unary(ctx, "not", other) if is_array(other) or is_indirect_array(other) else other is None
    if is_literal(a) and is_literal(b) and symbol in _COMPARISONS:
        return _COMPARISONS[symbol](a, b)
    if is_scalar(a) and is_scalar(b) and symbol in _COMPARISONS:
        x, y = _at_one_type(builder, *literals.compared(ctx, a, b, is_equality=symbol == "=="))
        if symbol in (">", ">="):
            x, y = y, x
        return boolean(primitive(builder, "eq" if symbol == "==" else "le" if "=" in symbol else "lt", x, y))
    if symbol == "==" and is_composite_value(a) and is_composite_value(b) and a.type is b.type:
        return boolean(builder.all([primitive(builder, "eq", x, y) for x, y in zip(a.leaves, b.leaves, strict=True)]))
    if symbol == "==" and type(a) is type(b) is tuple:
        equal: Any = len(a) == len(b)
        for x, y in zip(a, b, strict=False):
            equal = binary(ctx, "&", equal, compare(ctx, "==", x, y))
        return equal
    if symbol in ("is", "==") and not isinstance(a, Typed) and not isinstance(b, Typed):
        return _as_type_if_any(a) == _as_type_if_any(b)
    raise Problem(f"`{symbol}` cannot compare {describe(a)} and {describe(b)}{advice.for_comparison(a, b)}")


def _as_type_if_any(value: Any) -> Any:
    try:
        return as_type(value)
    except TypeError:
        return value


def _at_one_type(builder: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Scalars of different types are compared by value, in a type that holds both."""
    if x.type is y.type:
        return x, y
    if x.type.is_float or y.type.is_float:
        return builder.cast(x, F64), builder.cast(y, F64)
    if U64 not in (x.type, y.type):
        return builder.cast(x, I64), builder.cast(y, I64)
    # No type holds both, but a negative number is below every uint64.
    other = builder.cast(y if x.type is U64 else x, I64)
    negative = builder.pure("lt", other, const(I64, 0))
    x, y = (builder.pure("select", negative, const(U64, v.type is U64), builder.cast(v, U64)) for v in (x, y))
    return x, y
