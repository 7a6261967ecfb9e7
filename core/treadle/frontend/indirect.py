"""Indexed and Fabric arrays inside kernels. Every step from a position to an element is checked."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.frontend import arrays
from treadle.frontend.arrays import Array, checked_index
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.places import Memory
from treadle.frontend.values import Typed, presence
from treadle.ir.nodes import TRUE, Value, const
from treadle.ir.scalars import I64, PTR
from treadle.types.indirect import INDEX_FIELDS, Fabric, Indexed

_ZERO, _ONE, _NULL = const(I64, 0), const(I64, 1), const(PTR, 0)


def _item(ctx: Context, array: Array, key: Any) -> Memory:
    return Memory.element(arrays.select(ctx, array, [key]))


def _member(place: Memory, name: str) -> Memory:
    field = place.type._fields_[name]
    return place.part(field.type, field.leaves)


def outline_of(ctx: Context, value: Typed, name: str) -> Array:
    """An array without memory that has the shape of `value`. Only the outer axis of an array of arrays has a size."""
    if issubclass(value.type, Indexed):
        data = Array.of(value.field("data"), name)
        lists = [Array.of(value.field(field), name) for field in INDEX_FIELDS[: value.type.ndim]]
        pairs = zip(lists, data.shape, strict=True)
        shape = tuple(ctx.builder.pure("select", each.present, each.shape[0], size) for each, size in pairs)
    elif issubclass(value.type, Fabric):
        shape = value.field("_count").leaves
    else:
        shape = Array.of(value.field("indices"), name).shape
    return Array(value.type.dtype, _NULL, _NULL, shape, (), TRUE, presence(value), name)


def subscript(ctx: Context, value: Typed, keys: Sequence[Any], name: str) -> Any:
    """The place of an element, or with fewer keys an array of lower rank."""
    arrays.check_key_count(name, value.type.dtype, value.type.ndim, keys)
    if not keys or any(isinstance(key, slice) for key in keys):
        raise Problem(f"`{name}` is {value.type.__name__}, which takes only integer indices in a kernel")
    if issubclass(value.type, Indexed):
        return _select(ctx, value, keys, name)
    if issubclass(value.type, Fabric):
        return _find(ctx, value, keys, name, name)
    position = _item(ctx, Array.of(value.field("indices"), name), keys[0]).read(ctx)
    return _find(ctx, value.field("fa"), [position, *keys[1:]], f"{name}.fa", name)


def _select(ctx: Context, value: Typed, keys: Sequence[Any], name: str) -> Any:
    builder, data = ctx.builder, Array.of(value.field("data"), name)
    lists = [value.field(field) for field in INDEX_FIELDS[: value.type.ndim]]
    positions = []
    for axis, (key, listed, size) in enumerate(zip(keys, lists, data.shape, strict=False)):
        indices = Array.of(listed, name)
        # Each side has its own checks, so that those of a whole axis can leave the code as they do for an array.
        with builder.region() as picked:
            position = checked_index(builder, key, indices.shape[0], axis, name)
            index = Memory.element(arrays.at(builder, indices, [position])).read(ctx)
            picked.yields = [checked_index(builder, index, size, axis, f"{name}.data")]
        with builder.region() as whole:
            whole.yields = [checked_index(builder, key, size, axis, name)]
        positions += builder.branch(indices.present, picked, whole)
    view = arrays.at(builder, data, positions)
    if not view.shape:
        return Memory.element(view)
    leaves = [leaf for part in (view.value(), *lists[len(keys) :]) for leaf in part.leaves]
    return Typed(value.type._of(data.dtype, len(view.shape)), leaves)


def _find(ctx: Context, value: Typed, keys: Sequence[Any], outer_name: str, name: str) -> Any:
    builder, buckets = ctx.builder, Array.of(value.field("buckets"), name)
    position = checked_index(builder, keys[0], value.field("_count").leaf, 0, outer_name)
    position = builder.pure("add", position, value.field("_first").leaf)
    bucket = Memory.element(arrays.at(builder, buckets, [_bucket_number(ctx, buckets, position)]))
    within = builder.pure("sub", position, _member(bucket, "start").read(ctx).leaf)

    def entry(field: str) -> Memory:
        items = Array.of(_member(bucket, field).read(ctx), name)
        dense = replace(items, strides=(const(I64, items.dtype._size_),), writable=TRUE)
        return Memory.element(arrays.at(builder, dense, [within]))

    if value.type.ndim == 1:
        return entry("items")
    address = builder.pure("bitcast", entry("items").read(ctx).leaf, attr=PTR)
    inner = Array.contiguous(builder, value.type.dtype, address, [builder.cast(entry("lengths").read(ctx).leaf, I64)])
    if len(keys) == 1:
        return inner.value()
    last = checked_index(builder, keys[1], inner.shape[0], 1, name)
    return Memory.element(replace(arrays.at(builder, inner, [last]), name=name))


def _bucket_number(ctx: Context, buckets: Array, position: Value) -> Value:
    """A binary search with the same number of steps for every position, so that lanes never part."""
    builder, pure = ctx.builder, ctx.builder.pure
    with builder.region([I64, I64]) as step:
        low, length = step.params
        half = pure("shr", length, _ONE)
        middle, rest = pure("add", low, half), pure("sub", length, half)
        start = _member(Memory.element(arrays.at(builder, buckets, [middle])), "start").read(ctx).leaf
        step.yields = [pure("lt", _ONE, rest), pure("select", pure("le", start, position), middle, low), rest]
    return builder.loop("while", pure("lt", _ONE, buckets.shape[0]), [_ZERO, buckets.shape[0]], step)[0]
