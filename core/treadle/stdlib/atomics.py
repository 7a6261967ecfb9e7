"""Atomic updates of array elements. Each takes the array, one index for each axis, then its operands."""

# ruff: noqa: E741  (`l` is the name of the fourth index in Warp)

import ast
from typing import Any

from treadle.frontend import access, operators
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import intrinsic, register
from treadle.frontend.literals import coerce
from treadle.frontend.places import Memory
from treadle.frontend.values import Typed, describe, is_array, is_indirect_array
from treadle.ir.scalars import BOOL


def _update(ctx: Context, name: str, arr: Any, *given: Any) -> Typed:
    kind, title = "add" if name == "sub" else name, f"atomic_{name}()"
    if not is_array(arr) and not is_indirect_array(arr):
        raise Problem(f"{title} takes an array first, not {describe(arr)}; write {title[:-1]}a, i, value)")
    arguments, rank, dtype = tuple(each for each in given if each is not None), arr.type.ndim, arr.type.dtype
    count = 2 if kind == "cas" else 1
    if len(arguments) != rank + count:
        expected = f"{rank} {'index' if rank == 1 else 'indices'} and {'two values' if count == 2 else 'a value'}"
        raise Problem(f"{title} on {describe(arr)} takes {expected}, but got {describe(arguments)}")
    scalar = dtype._scalar_ and dtype._scalar_._ir_
    is_bitwise, is_swap = kind in ("and", "or", "xor"), kind in ("cas", "exch")
    if scalar in (None, BOOL) or (is_bitwise and scalar.is_float) or (is_swap and dtype._shape_):
        raise Problem(f"{title} does not work on elements of {dtype.__name__}")
    call = ctx.node
    text = ast.unparse(call.args[0]) if isinstance(call, ast.Call) and call.args else "arr"
    element = access.subscript(ctx, arr, arguments[:rank], text)
    if not isinstance(element, Memory):
        raise Problem(f"{title} takes integer indices")
    operands = [coerce(ctx, value, dtype, f"the value of {title}") for value in arguments[rank:]]
    return element.atomic(ctx, kind, *([operators.unary(ctx, "-", operands[0])] if name == "sub" else operands))


@register
@intrinsic
def atomic_add(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Add `value` to `arr[i, ...]`, and give the old element. `arr[i] += value` does the same."""
    return _update(ctx, "add", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_sub(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Subtract `value` from `arr[i, ...]`, and give the old element. `arr[i] -= value` does the same."""
    return _update(ctx, "sub", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_min(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Lower each component of `arr[i, ...]` to at most `value`, and give the old element."""
    return _update(ctx, "min", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_max(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Raise each component of `arr[i, ...]` to at least `value`, and give the old element."""
    return _update(ctx, "max", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_and(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Apply `arr[i, ...] &= value` to integers, and give the old element."""
    return _update(ctx, "and", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_or(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Apply `arr[i, ...] |= value` to integers, and give the old element."""
    return _update(ctx, "or", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_xor(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Apply `arr[i, ...] ^= value` to integers, and give the old element."""
    return _update(ctx, "xor", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_exch(ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Replace the scalar `arr[i, ...]` with `value`, and give the old one."""
    return _update(ctx, "exch", arr, i, j, k, l, value)


@register
@intrinsic
def atomic_cas(
    ctx: Context, arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, compare: Any = None, value: Any = None
) -> Any:
    """Replace the scalar `arr[i, ...]` with `value` if it has the bits of `compare`, and give the old one."""
    return _update(ctx, "cas", arr, i, j, k, l, compare, value)
