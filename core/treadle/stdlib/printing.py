"""`print`, `printf` and the expectations. Values leave the kernel as numbers, and Python formats them."""

import re
from typing import Any

from treadle.frontend import access, indirect, operators
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import intrinsic, register
from treadle.frontend.literals import exact, truth, try_coerce, unify
from treadle.frontend.values import (
    Typed,
    describe,
    is_array,
    is_composite_value,
    is_indirect_array,
    is_scalar,
)
from treadle.ir.nodes import Site, Value, verbatim
from treadle.ir.scalars import BOOL, F64, U32, U64, UNSIGNED
from treadle.types.composites import Transformation
from treadle.types.structs import is_struct_type

_MAX_VALUES = 1024
_CONVERSION = re.compile(r"%([-+ #0]*\d{0,3}(?:\.\d{0,3})?)(?:hh|h|ll|l|z|j|t|L)?(.?)", re.DOTALL)


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _layout(ctx: Context, value: Any, leaves: list[Value], digits: str = "") -> str:
    """The template that shows `value`, whose run-time parts are added to `leaves`."""
    if is_scalar(value):
        leaves.append(exact(value))
        return "%s" if leaves[-1].type is BOOL else f"%{digits}g" if leaves[-1].type.is_float else "%d"
    if is_array(value):
        leaves += value.leaves[2 : 2 + value.type.ndim]
        return f"array(shape={_tuple(['%d'] * value.type.ndim)}, dtype={verbatim(value.type.dtype.__name__)})"
    if is_indirect_array(value):
        leaves += (shape := indirect.outline_of(ctx, value, "").shape)
        kind, dtype = value.type._kind_.__name__, verbatim(value.type.dtype.__name__)
        return f"{kind}(shape={_tuple(['%d'] * len(shape))}, dtype={dtype})"
    if isinstance(value, Typed) and is_struct_type(value.type):
        shown = ", ".join(f"{name}={_layout(ctx, value.field(name), leaves, digits)}" for name in value.type._fields_)
        return f"{verbatim(value.type.__name__)}({shown})"
    if not is_composite_value(value) and not isinstance(value, tuple):
        return verbatim(getattr(value, "__name__", None) or str(value))
    items = [_layout(ctx, item, leaves, digits) for item in access.items_of(ctx, value)]
    if isinstance(value, tuple):
        return _tuple(items)
    if value.type._kind_ is Transformation:
        return f"({' '.join(items[:3])}) ({' '.join(items[3:])})"
    return ("\n" if len(value.shape) == 2 else " ").join(items)


def _limited(leaves: list[Value]) -> list[Value]:
    if len(leaves) > _MAX_VALUES:
        raise Problem(f"at most {_MAX_VALUES} numbers can be shown at once, not {len(leaves)}")
    return leaves


@register
@intrinsic
def print(ctx: Context, value: Any, *more: Any) -> None:
    """Write values of any type and a newline to `sys.stdout`, in thread order."""
    leaves: list[Value] = []
    template = " ".join([_layout(ctx, each, leaves) for each in (value, *more)])
    ctx.builder.emit("print", _limited(leaves), (), Site(template + "\n"))


@register
@intrinsic
def printf(ctx: Context, fmt: str, *args: Any) -> None:
    """Write with a C format, which is checked against the arguments at compile time."""
    if not isinstance(fmt, str):
        raise Problem(f"the format of printf() must be a string, not {describe(fmt)}")
    wanted = sum(match[2] != "%" for match in _CONVERSION.finditer(fmt))
    if wanted != len(args):
        raise Problem(f"the format of printf() has {wanted} conversions, but got {len(args)} values")
    remaining, leaves = iter(args), []

    def translate(match: re.Match[str]) -> str:
        flags, code = match.groups()
        if code == "%":
            return "%%"
        value = next(remaining)
        if code == "s" and isinstance(value, str):
            return verbatim(f"%{flags}s" % value)
        if not code or code not in "diuxXocpfFeEgGs":
            raise Problem(f"printf() does not support the conversion `{match[0]}`")
        if code == "s" or not is_scalar(value) or exact(value).type.is_float != (code in "fFeEgG"):
            raise Problem(f"the conversion `{match[0]}` of printf() cannot show {describe(value)}")
        leaf = exact(value)
        if code in "uxXopc":
            leaf = ctx.builder.cast(leaf, UNSIGNED[1] if code == "c" else U64 if leaf.type.size == 8 else U32)
        leaves.append(leaf)
        return "%#x" if code == "p" else f"%{flags}{code}"

    template = _CONVERSION.sub(translate, fmt)
    ctx.builder.emit("print", _limited(leaves), (), Site(template))


def _expect(ctx: Context, condition: Any, template: str, *values: Any) -> None:
    leaves: list[Value] = []
    is_double = isinstance(values[0], Typed) and values[0].leaf.type is F64
    shown = [_layout(ctx, value, leaves, ".17" if is_double else ".9").replace("\n", "; ") for value in values]
    ctx.builder.require(truth(ctx, condition), _limited(leaves), Site(template.format(*shown), AssertionError))


def _pair(ctx: Context, name: str, a: Any, b: Any) -> list[Typed]:
    if not (pair := unify(ctx, (a, b))) or not pair[0].type._scalar_:
        raise Problem(f"{name}() needs two values of one type, not {describe(a)} and {describe(b)}")
    return pair


@register
@intrinsic
def expect_eq(ctx: Context, a: Any, b: Any) -> None:
    """Raise AssertionError from the launch unless `a` equals `b`."""
    a, b = _pair(ctx, "expect_eq", a, b)
    _expect(ctx, operators.compare(ctx, "==", a, b), "expect_eq failed: {} is not {}", a, b)


@register
@intrinsic
def expect_neq(ctx: Context, a: Any, b: Any) -> None:
    """Raise AssertionError from the launch if `a` equals `b`."""
    a, b = _pair(ctx, "expect_neq", a, b)
    _expect(ctx, operators.compare(ctx, "!=", a, b), "expect_neq failed: both values are {}", a)


@register
@intrinsic
def expect_near(ctx: Context, a: Any, b: Any, tolerance: Any = 1.0e-6) -> None:
    """Raise AssertionError from the launch unless each component of `a` is within `tolerance` of that of `b`."""
    a, b = _pair(ctx, "expect_near", a, b)
    limit = try_coerce(ctx, tolerance, a.type._scalar_)
    if not a.leaf.type.is_float or not limit:
        raise Problem(f"expect_near() needs floats of one type, not {describe((a, b, tolerance))}")
    near: Any = True
    for x, y in zip(a.components(), b.components(), strict=True):
        distance = Typed(x.type, (operators.primitive(ctx.builder, "abs", operators.binary(ctx, "-", x, y).leaf),))
        close = operators.binary(
            ctx, "|", operators.compare(ctx, "<=", distance, limit), operators.compare(ctx, "==", x, y)
        )
        near = operators.binary(ctx, "&", near, close)
    _expect(ctx, near, "expect_near failed: {} and {} differ by more than {}", a, b, limit)
