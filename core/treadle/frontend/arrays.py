"""Arrays inside kernels: the address of an element, views, and attributes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.frontend import advice
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.values import Typed, describe, is_scalar
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Site, Value, const, verbatim
from treadle.ir.scalars import I32, I64, PTR, U64
from treadle.types import scalars
from treadle.types.arrays import ArrayType

_ZERO, _ONE, _NULL = const(I64, 0), const(I64, 1), const(PTR, 0)


@dataclass(frozen=True)
class Array:
    """The leaves of an array by name, and the expression that gave it."""

    dtype: Any
    data: Value
    grad: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    writable: Value
    present: Value
    name: str

    @classmethod
    def of(cls, value: Typed, name: str) -> "Array":
        data, grad, *sizes, writable, present = value.leaves
        rank = value.type.ndim
        return cls(value.type.dtype, data, grad, tuple(sizes[:rank]), tuple(sizes[rank:]), writable, present, name)

    @classmethod
    def contiguous(cls, builder: Builder, dtype: Any, data: Value, shape: Sequence[Value]) -> "Array":
        strides = [const(I64, dtype._size_)]
        for size in shape[:0:-1]:
            strides.insert(0, builder.pure("mul", strides[0], size))
        return cls(dtype, data, _NULL, tuple(shape), tuple(strides), TRUE, TRUE, "")

    def value(self) -> Typed:
        leaves = (self.data, self.grad, *self.shape, *self.strides, self.writable, self.present)
        return Typed(ArrayType(self.dtype, len(self.shape)), leaves)

    def count(self, builder: Builder) -> Value:
        return functools.reduce(functools.partial(builder.pure, "mul"), self.shape, _ONE)

    def size(self, builder: Builder, axis: int) -> Typed:
        """The length of an axis as an int32, which is what kernels count in."""
        return narrow(builder, self.shape[axis], f"the size of axis {axis} of `{self.name}`")


@dataclass(frozen=True)
class Shape:
    """`a.shape` before it is indexed, so that only the axes in use must fit in an int32."""

    array: Array

    def sizes(self, builder: Builder) -> tuple[Typed, ...]:
        return tuple(self.array.size(builder, axis) for axis in range(len(self.array.shape)))


def narrow(builder: Builder, size: Value, what: str) -> Typed:
    site = Site(f"{verbatim(what)} is %d, which does not fit in int32", OverflowError)
    narrowed = builder.cast(size, I32)
    builder.require(builder.pure("eq", builder.cast(narrowed, I64), size), (size,), site)
    return Typed(scalars.int32, (narrowed,))


def index_leaf(key: Any) -> Value:
    if type(key) is int and I64.lowest <= key <= I64.highest:
        return const(I64, key)
    if isinstance(key, Typed) and is_scalar(key) and key.leaf.type.is_int:
        return key.leaf
    raise Problem(f"an index must be an integer of at most 64 bits, not {describe(key)}{advice.for_index(key)}")


def checked_index(builder: Builder, key: Any, size: Value, axis: int, name: str) -> Value:
    template = f"index %d is out of bounds for axis {axis} of `{verbatim(name)}`, which has size %d"
    return builder.index(index_leaf(key), size, Site(template, IndexError, array=name))


def check_key_count(name: str, dtype: Any, rank: int, keys: Sequence[Any]) -> None:
    if len(keys) > rank:
        counts = f"{rank} dimension{'s' * (rank != 1)}, but got {len(keys)} indices"
        raise Problem(f"`{name}` has {counts}{advice.for_extra_indices(dtype)}")


def select(ctx: Context, array: Array, keys: Sequence[Any]) -> Array:
    """`array[keys]` as a view, which has rank 0 if `keys` name one element."""
    builder, rank = ctx.builder, len(array.shape)
    check_key_count(array.name, array.dtype, rank, keys)
    data, grad, shape, strides = array.data, array.grad, [], []
    for axis, (key, size, stride) in enumerate(zip(keys, array.shape, array.strides, strict=False)):
        if isinstance(key, slice):
            first, length, step = _slice_bounds(builder, key, size)
            shape.append(length)
            strides.append(builder.pure("mul", stride, step))
        else:
            first = checked_index(builder, key, size, axis, array.name)
        data = builder.pure("offset", data, first, stride)
        if len(keys) < rank or any(isinstance(key, slice) for key in keys):
            grad = builder.pure("offset", grad, first, stride)
    if grad is not array.grad:
        grad = builder.pure("select", builder.pure("eq", array.grad, _NULL), _NULL, grad)
    rest = slice(len(keys), None)
    return replace(
        array, data=data, grad=grad, shape=(*shape, *array.shape[rest]), strides=(*strides, *array.strides[rest])
    )


def at(builder: Builder, array: Array, positions: Sequence[Value]) -> Array:
    """`select` for positions along the leading axes that are known to be in range."""
    data, grad, count = array.data, array.grad, len(positions)
    for position, stride in zip(positions, array.strides, strict=False):
        data = builder.pure("offset", data, position, stride)
        if count < len(array.shape):
            grad = builder.pure("offset", grad, position, stride)
    if grad is not array.grad:
        grad = builder.pure("select", builder.pure("eq", array.grad, _NULL), _NULL, grad)
    return replace(array, data=data, grad=grad, shape=array.shape[count:], strides=array.strides[count:])


def _slice_bounds(builder: Builder, key: slice, size: Value) -> tuple[Value, Value, Value]:
    """The first index, length and step of a slice, with Python's clamping."""
    pure = builder.pure
    step = _ONE if key.step is None else builder.cast(index_leaf(key.step), I64)
    builder.require(pure("ne", step, _ZERO), (), Site("the step of a slice cannot be zero", ValueError))
    backwards = pure("lt", step, _ZERO)
    lowest = pure("neg", builder.cast(backwards, I64))
    highest = pure("add", size, lowest)

    def bound(given: Any, default: Value) -> Value:
        if given is None:
            return default
        index = builder.cast(index_leaf(given), I64)
        wrapped = pure("select", pure("lt", index, _ZERO), pure("add", index, size), index)
        return builder.minimum(builder.maximum(wrapped, lowest), highest)

    start = bound(key.start, pure("select", backwards, highest, lowest))
    stop = bound(key.stop, pure("select", backwards, lowest, highest))
    span = pure("select", backwards, pure("sub", start, stop), pure("sub", stop, start))
    magnitude = builder.cast(pure("select", backwards, pure("neg", step), step), U64)
    later = builder.cast(pure("div", builder.cast(pure("sub", span, _ONE), U64), magnitude), I64)
    return start, pure("select", pure("lt", _ZERO, span), pure("add", later, _ONE), _ZERO), step


def attribute(ctx: Context, array: Array, name: str) -> Any:
    builder = ctx.builder
    match name:
        case "shape":
            return Shape(array)
        case "ndim":
            return len(array.shape)
        case "dtype":
            return array.dtype
        case "ptr":
            return Typed(scalars.uint64, (builder.pure("bitcast", array.data, attr=U64),))
        case "strides":
            return tuple(narrow(builder, stride, f"a stride of `{array.name}`") for stride in array.strides)
    raise Problem(f"an array has no attribute `{name}` in a kernel; it has shape, size, ndim, strides, dtype and ptr")
