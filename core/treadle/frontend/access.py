"""Subscripts, attributes and unpacking. Each takes a place or a value, and gives a place where it can."""

import builtins
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.frontend import advice, arrays, indirect, limits
from treadle.frontend.arrays import Array, Shape, checked_index
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.library import adjoint, explain_missing, is_treadle
from treadle.frontend.literals import as_loose_as, unify
from treadle.frontend.places import Memory, Place, Size, Temporary, value_of
from treadle.frontend.values import (
    Range,
    ThreadIndex,
    Typed,
    adopt,
    constant_int,
    constant_of,
    describe,
    is_array,
    is_literal,
)
from treadle.ir.nodes import Site, Value, const, verbatim
from treadle.ir.scalars import I32, I64
from treadle.types import composites, scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.describe import is_array_type, is_composite, is_indirect
from treadle.types.structs import is_struct_type


def _as_place(base: Any) -> Any:
    return Temporary(base.type, base) if isinstance(base, Typed) else base


def subscript(ctx: Context, base: Any, keys: Sequence[Any], name: str) -> Any:
    """`base[keys]`, where `name` is the source text of `base`."""
    base = _as_place(base)
    if isinstance(base, Place):
        if isinstance(base.type, ArrayType):
            view = arrays.select(ctx, Array.of(base.read(ctx), name), keys)
            return view.value() if view.shape else Memory.element(view)
        if is_indirect(base.type):
            return indirect.subscript(ctx, base.read(ctx), keys, name)
        if is_composite(base.type):
            return _component(ctx, base, keys, name)
        base = base.read(ctx)
    elif isinstance(base, Shape) and len(keys) == 1:
        axis = constant_of(keys[0])
        if type(axis) is int and -len(base.array.shape) <= axis < MAX_RANK:
            sizes, what = base.array.shape, f"the size of axis {axis} of `{base.array.name}`"
            return Size(scalars.int32, sizes[axis], what) if axis < len(sizes) else 0
        base = base.sizes(ctx.builder)
    if type(base) is tuple and len(keys) == 1:
        return _tuple_item(ctx, base, keys[0], name)
    if isinstance(base, Mapping | Sequence) and len(keys) == 1:
        key = constant_int(keys[0], f"an index of `{name}`") if isinstance(keys[0], Typed) else keys[0]
        try:
            return adopt(base[key], f"{name}[{key!r}]")
        except (LookupError, TypeError):
            raise Problem(f"`{name}` has no item {key!r}") from None
    if base is adjoint:
        raise Problem(adjoint.misuse)
    raise Problem(f"`{name}` is {describe(base)}, which cannot be indexed like this")


def _constant_slice(key: slice) -> slice:
    parts, what = (key.start, key.stop, key.step), "unless it has the form `k : k + 3`, each part of this slice"
    return slice(*(None if part is None else constant_int(part, what) for part in parts))


def _tuple_item(ctx: Context, items: tuple[Any, ...], key: Any, name: str) -> Any:
    if isinstance(key, slice):
        with as_problem():
            return items[_constant_slice(key)]
    index = constant_of(key)
    if type(index) is int and -len(items) <= index < len(items):
        return items[index]
    if is_literal(key) or not items:
        raise Problem(f"{describe(key)} is not an index of `{name}`, which has {len(items)} items")
    if not (unified := unify(ctx, items)):
        raise Problem(f"a run-time index needs items of one type, but `{name}` is {describe(items)}")
    chosen = checked_index(ctx.builder, key, const(I32, len(items)), 0, name)
    leaves = unified[0].leaves
    for k, item in enumerate(unified[1:], 1):
        here = ctx.builder.pure("eq", chosen, const(I32, k))
        leaves = tuple(ctx.builder.pure("select", here, *pair) for pair in zip(item.leaves, leaves, strict=True))
    return as_loose_as(Typed(unified[0].type, leaves), unified[0])


def _component(ctx: Context, base: Place, keys: Sequence[Any], name: str) -> Place:
    shape, builder = base.type._shape_, ctx.builder
    fixed: list[Any] = list(keys)
    index, shifts = const(I32, 0), [0]
    for axis, (key, size) in enumerate(zip(keys, shape, strict=False)):
        fixed[axis], moving, count = _axis_key(ctx, key, size, axis, name)
        if moving:
            index = builder.pure("add", builder.pure("mul", index, const(I32, count)), moving)
            step = shape[1] if axis < len(shape) - 1 else 1
            shifts = [shift + k * step for shift, k in itertools.product(shifts, range(count))]
    with as_problem():
        type_, positions = composites.subscript(base.type, fixed)
    if len(shifts) == 1:
        return base.part(type_, positions)
    return base.choose(ctx, type_, index, [[position + shift for position in positions] for shift in shifts])


def _axis_key(ctx: Context, key: Any, size: int, axis: int, name: str) -> tuple[Any, Value | None, int]:
    """The constant part of a key; then how far it moves at run time, and how many values that can take."""
    builder = ctx.builder
    if isinstance(key, slice):
        length = _moving_slice_length(key)
        if length is None or not 0 < length <= size:
            return _constant_slice(key), None, 1
        start = builder.cast(key.start.leaf, I64)
        inside = [builder.pure("le", const(I64, 0), start), builder.pure("le", start, const(I64, size - length))]
        where = f"axis {axis} of `{verbatim(name)}`, which has size {size}"
        site = Site(f"a slice of length {length} at %d is out of bounds for {where}", IndexError)
        builder.require(builder.all(inside), (start,), site)
        return slice(0, length), builder.cast(start, I32), size - length + 1
    index = arrays.index_leaf(key).const
    # Inside a branch, a constant that is out of bounds may never be reached.
    if index is not None and (-size <= index < size or ctx.depth == 0):
        return index, None, 1
    return 0, checked_index(builder, key, const(I32, size), axis, name), size


def _moving_slice_length(key: slice) -> int | None:
    """n for the slice `i : i + n` with a run-time `i`."""
    if key.step is None and isinstance(key.start, Typed) and isinstance(key.stop, Typed):
        op = key.stop.leaf.op
        if op and op.name == "add" and key.start.leaf in op.args and key.start.leaf.type.is_int:
            return op.args[op.args[0] is key.start.leaf].const
    return None


def attribute(ctx: Context, base: Any, field: str, name: str) -> Any:
    """`base.field`, where `name` is the source text of `base`."""
    base = _as_place(base)
    if not isinstance(base, Place):
        return _python_attribute(base, field, name)
    type_ = base.type
    if isinstance(type_, ArrayType):
        array = Array.of(base.read(ctx), name)
        return _total_size(ctx, array) if field == "size" else arrays.attribute(ctx, array, field)
    if is_indirect(type_):
        return _indirect_attribute(ctx, base.read(ctx), field, name)
    if is_struct_type(type_):
        return _struct_attribute(base, field, name)
    if field == "dtype":
        return type_._scalar_
    if is_composite(type_) and field in ("length", "shape"):
        return _size_attribute(type_, field)
    if is_composite(type_) and field in list(type_._named_)[: type_._length_]:
        with as_problem():
            part, positions = composites.subscript(type_, [type_._named_[field]])
        return base.part(composites.quaternion(type_._scalar_) if field == "q" else part, positions)
    raise Problem(f"`{name}` is {type_.__name__}, which has no attribute `{field}`{advice.for_attribute(field, name)}")


def _total_size(ctx: Context, array: Array) -> Size:
    return Size(scalars.int32, array.count(ctx.builder), f"the size of `{array.name}`")


def _struct_attribute(base: Place, field: str, name: str) -> Any:
    type_ = base.type
    if field in type_._fields_:
        return base.part(type_._fields_[field].type, type_._fields_[field].leaves)
    if not hasattr(type_, field):
        raise Problem(f"struct `{type_.__name__}` has no field `{field}`; it has {', '.join(type_._fields_)}")
    if hasattr(type(member := getattr(type_, field)), "__get__"):
        raise Problem(f"`{field}` is a method or property, which kernels cannot use; write a @func that takes `{name}`")
    return adopt(member, f"{name}.{field}")


def _indirect_attribute(ctx: Context, value: Typed, field: str, name: str) -> Any:
    if field in ("dtype", "ndim"):
        return getattr(value.type, field)
    outline = indirect.outline_of(ctx, value, name)
    if field == "size":
        return _total_size(ctx, outline)
    if field == "shape":
        return Shape(outline)
    kind = value.type._kind_.__name__
    raise Problem(f"{kind} has no attribute `{field}` in a kernel; it has shape, size, ndim and dtype")


def _size_attribute(type_: Any, field: str) -> Any:
    return type_._shape_ if field == "shape" else getattr(type_, "_length_", Any)


def _python_attribute(base: Any, field: str, name: str) -> Any:
    if field == "dtype" and is_literal(base):
        return scalars.OF_PYTHON[type(base)]
    if field == "value" and is_literal(base):  # It was the member of an enum, perhaps in a variable or a tuple.
        return base
    if field == "dtype" and isinstance(base, type) and (scalar := getattr(base, "_scalar_", None)):
        return scalar
    if field in ("length", "shape") and is_composite(base):
        return _size_attribute(base, field)
    if field in ("int", "float") and is_treadle(base):  # Warp has these two only in kernels.
        return getattr(builtins, field)
    if isinstance(base, Shape | Range) or is_literal(base):
        raise Problem(f"`{name}` has no attribute `{field}` in a kernel")
    try:
        return adopt(getattr(base, field), f"{name}.{field}")
    except AttributeError:
        raise Problem(explain_missing(base, field, name) + advice.for_tuple(base)) from None


def items_of(ctx: Context, value: Any) -> tuple[Any, ...]:
    """What a tuple, shape, vector or matrix (by rows) consists of."""
    if isinstance(value, tuple):  # A named tuple's items are still Python's.
        return value if type(value) is tuple else adopt(tuple(value), type(value).__name__)
    if is_array(value):
        raise Problem("an array cannot be unpacked; `*a[0:3]` and `*a[i : i + 3]` give the elements of a slice")
    if isinstance(value, Shape):
        return value.sizes(ctx.builder)
    if isinstance(value, Typed) and is_composite(value.type):
        return tuple(value_of(ctx, subscript(ctx, value, [k], "")) for k in range(value.shape[0]))
    if isinstance(value, Range):
        bounds = (constant_int(bound, "each bound of this range") for bound in (value.start, value.stop, value.step))
        with as_problem():
            items = tuple(range(*bounds)[: limits.MAX_STATIC_TRIPS + 1])
        if len(items) > limits.MAX_STATIC_TRIPS:
            raise Problem(f"this range must be unrolled, but has more than {limits.MAX_STATIC_TRIPS} items")
        return items[:: -1 if value.backwards else 1]
    raise Problem(f"{describe(value)} cannot be unpacked or iterated over")


def slice_items(ctx: Context, base: Any, keys: Sequence[Any], name: str) -> tuple[Any, ...]:
    """What `base[keys]` consists of. The elements of an array's slice are read one by one, so each must be there."""
    type_: Any = getattr(base, "type", None)
    *leading, last = keys
    if not (is_array_type(type_) and isinstance(last, slice) and len(keys) == type_.ndim):
        return items_of(ctx, value_of(ctx, subscript(ctx, base, keys, name)))
    indices = _slice_indices(ctx, last)
    return tuple(value_of(ctx, subscript(ctx, base, (*leading, index), name)) for index in indices)


def _slice_indices(ctx: Context, key: slice) -> Sequence[Any]:
    if (length := _moving_slice_length(key)) is not None:
        start = key.start.leaf
        steps = items_of(ctx, Range(0, length, 1))
        return [Typed(key.start.type, (ctx.builder.pure("add", start, const(start.type, k)),)) for k in steps]
    known = _constant_slice(key)
    start, step = known.start or 0, 1 if known.step is None else known.step
    if known.stop is None or min(start, known.stop) < 0 or (step < 0 and known.start is None):
        raise Problem("to be unpacked, the slice of an array needs an end and bounds that are not negative: `*a[0:3]`")
    return items_of(ctx, Range(start, known.stop, step))


def unpack(ctx: Context, value: Any, count: int) -> tuple[Any, ...]:
    if isinstance(value, ThreadIndex):
        if count > MAX_RANK:
            raise Problem(f"tid() has at most {MAX_RANK} indices, not {count}")
        return tuple(thread_index(ctx, axis) for axis in range(count))
    items = items_of(ctx, value)
    if len(items) != count:
        raise Problem(f"{len(items)} values cannot be unpacked into {count} names")
    return items


def thread_index(ctx: Context, axis: int) -> Typed:
    return Typed(scalars.int32, (ctx.builder.cast(ctx.builder.pure("tid", attr=axis), I32),))
