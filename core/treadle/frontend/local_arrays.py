"""Arrays that belong to one thread. They are values: assigning one copies it, and passing one does not."""

import math
from collections.abc import Callable
from typing import Any

from treadle.frontend.arrays import Array
from treadle.frontend.context import Context
from treadle.frontend.places import Memory
from treadle.frontend.values import Typed, leaves_of, zero
from treadle.ir.nodes import TRUE, Value, const
from treadle.ir.scalars import I64, PTR
from treadle.types.arrays import ArrayType, FixedArrayType


class _Unnamed(Typed):
    """A new local array, which its first variable can have without a copy."""

    __slots__ = ()


def _is_local(value: Any) -> bool:
    return isinstance(value, Typed) and isinstance(value.type, FixedArrayType)


def _element(ctx: Context, dtype: Any, data: Value, index: Value) -> Memory:
    return Memory.at(dtype, ctx.builder.pure("offset", data, index, const(I64, dtype._size_)))


def _filled(ctx: Context, type_: FixedArrayType, item: Callable[[Value], Typed]) -> tuple[Value, ...]:
    builder, count = ctx.builder, math.prod(type_.shape)
    (data,) = builder.emit("local", (), (PTR,), count * type_.dtype._size_)
    with builder.region([I64]) as body:
        _element(ctx, type_.dtype, data, body.params[0]).write(ctx, item(body.params[0]))
        body.yields = [TRUE]
    builder.loop("for", const(I64, count), (), body)
    return Array.contiguous(builder, type_.dtype, data, [const(I64, size) for size in type_.shape]).value().leaves


def zeros(ctx: Context, type_: FixedArrayType) -> Typed:
    return _Unnamed(type_, _filled(ctx, type_, lambda index: zero(type_.dtype)))


def copied(ctx: Context, value: Any) -> Any:
    """`value` with a copy of each local array in it."""
    if type(value) is tuple:
        return tuple([copied(ctx, item) for item in value])
    if not _is_local(value):
        return value
    type_, data = value.type, value.leaf
    return Typed(type_, _filled(ctx, type_, lambda index: _element(ctx, type_.dtype, data, index).read(ctx)))


def owned(ctx: Context, value: Any) -> Any:
    """`value` for a variable to keep. Each assignment has its own memory, which a later trip of a loop reuses."""
    if isinstance(value, _Unnamed):
        return value
    # The items of a tuple may have swapped places, so all are read before any is overwritten.
    return copied(ctx, copied(ctx, value) if type(value) is tuple else value)


def as_view(value: Any) -> Any:
    return Typed(ArrayType(value.type.dtype, value.type.ndim), value.leaves) if _is_local(value) else value


def view_leaves(value: Any) -> list[bool]:
    """For each leaf of `value`, whether it is a pointer that assigning the value would share, not copy."""
    if type(value) is tuple:
        return [is_view for item in value for is_view in view_leaves(item)]
    return [leaf.type is PTR and not _is_local(value) for leaf in leaves_of(value)]
