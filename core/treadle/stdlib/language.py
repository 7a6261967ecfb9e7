"""Built-ins that are part of the language itself, and so work on the compiler's values."""

import builtins
from typing import Any, TypeVar

from treadle.frontend import access, indirect, variables
from treadle.frontend.arrays import Array
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.function import also_named, intrinsic, register
from treadle.frontend.library import BUILTINS, STAND_INS
from treadle.frontend.literals import settle, truth
from treadle.frontend.values import (
    Range,
    ThreadIndex,
    Typed,
    describe,
    is_array,
    is_composite_value,
    is_indirect_array,
    leaves_of,
    with_leaves,
)
from treadle.ir.builder import Builder
from treadle.ir.nodes import Value, const
from treadle.ir.scalars import BOOL, UNSIGNED, Type
from treadle.types.describe import as_type, has_pointers, is_generic, type_name, type_of

_T = TypeVar("_T")


@register
@intrinsic
def tid(ctx: Context) -> Any:
    """The index of this thread. Unpack it for a launch with several axes: `i, j = tid()`."""
    if not ctx.is_kernel:
        raise Problem("tid() works only in the body of a kernel; add @kernel here, or pass the index as an argument")
    first = access.thread_index(ctx, 0)
    return ThreadIndex(first.type, first.leaves)


@register
@intrinsic
def block_dim(ctx: Context) -> int:
    """The number of threads in a block, which is 1 on the CPU."""
    return 1


@also_named(arr="cond")
@register
@intrinsic
def where(ctx: Context, cond: Any, value_if_true: Any, value_if_false: Any) -> Any:
    """One of two values of one type, which are both computed. An array as `cond` is true unless it is None."""
    condition = truth(ctx, cond)
    if not (pair := variables.align(ctx, value_if_true, value_if_false, ctx.origin())):
        raise Problem(f"where() needs two values of one type, not {describe((value_if_true, value_if_false))}")
    leaves = zip(leaves_of(pair[0]), leaves_of(pair[1]), strict=True)
    return with_leaves(pair[0], (ctx.builder.pure("select", condition, a, b) for a, b in leaves))


@register
@intrinsic
def cast(ctx: Context, a: Any, dtype: Any) -> Any:
    """The bytes of a scalar, a composite or a struct without arrays, as another such type of the same size."""
    with as_problem():
        target = as_type(dtype)
    value = settle(a)
    if not isinstance(value, Typed) or is_generic(target) or has_pointers(value.type) or has_pointers(target):
        raise Problem(f"cast() needs concrete types without arrays, not {describe(a)} and {type_name(target)}")
    if value.type._size_ != target._size_:
        sizes = f"{describe(value)} has {value.type._size_} bytes and {target.__name__} has {target._size_}"
        raise Problem(f"cast() needs numbers of one size, but {sizes}; to convert a value, call the type")
    sources = {offset: leaf for (_, offset), leaf in zip(value.type._leaves_, value.leaves, strict=True)}
    return Typed(target, [_bytes_as(ctx.builder, sources, *leaf) for leaf in target._leaves_])


def _bytes_as(builder: Builder, sources: dict[int, Value], type_: Type, offset: int) -> Value:
    """The `type_` at a byte `offset` among scalars that are given by theirs. Padding reads as zero."""
    whole = sources.get(offset)
    if whole is not None and whole.type.size == type_.size and BOOL not in (whole.type, type_):
        return whole if whole.type is type_ else builder.pure("bitcast", whole, attr=type_)
    word = UNSIGNED[type_.size]
    bits = const(word, 0)
    for start in builtins.range(offset - 7, offset + type_.size):
        if (leaf := sources.get(start)) is None or start + leaf.type.size <= offset:
            continue
        own = UNSIGNED[leaf.type.size]
        piece = builder.cast(leaf, own) if leaf.type is BOOL else builder.pure("bitcast", leaf, attr=own)
        piece = builder.pure("shr", piece, const(own, 8 * max(offset - start, 0)))
        piece = builder.pure("shl", builder.cast(piece, word), const(word, 8 * max(start - offset, 0)))
        bits = builder.pure("or", bits, piece)
    return builder.cast(bits, BOOL) if type_ is BOOL else builder.pure("bitcast", bits, attr=type_)


@register
@intrinsic
def len(ctx: Context, a: Any) -> int:
    """The length of a vector, quaternion, transform or tuple, or the first dimension of a matrix or array."""
    if is_array(a) or is_indirect_array(a):
        outline = Array.of(a, "the array") if is_array(a) else indirect.outline_of(ctx, a, "the array")
        length: Any = outline.size(ctx.builder, 0)
        return length
    if is_composite_value(a):
        return a.shape[0]
    if isinstance(a, tuple | str | dict):
        return builtins.len(a)
    raise Problem(f"{describe(a)} has no length")


@register
@intrinsic
def range(ctx: Context, *bounds: Any) -> Any:
    """The integers that a `for` loop counts through: `range(stop)`, `range(start, stop)` or with a step too."""
    if not 1 <= builtins.len(bounds) <= 3:
        raise Problem("range() takes one to three integers")
    if any(isinstance(bound, float) for bound in bounds):
        raise Problem(f"range() takes integers, not {describe(bounds)}")
    start, stop, step = (0, bounds[0], 1) if builtins.len(bounds) == 1 else (*bounds, 1)[:3]
    return Range(start, stop, step)


@register
@intrinsic
def reversed(ctx: Context, items: Any) -> Any:
    """A range or a tuple, from its end."""
    if isinstance(items, Range):
        return Range(items.start, items.stop, items.step, not items.backwards)
    return access.items_of(ctx, items)[::-1]


@register
@intrinsic
def type(ctx: Context, value: Any) -> Any:
    """The type of a value, which can be called to make another: `type(x)(0.5)`."""
    if not isinstance(settled := settle(value), Typed):
        raise Problem(f"type() takes a value, not {describe(value)}")
    return settled.type


def static(expr: _T) -> _T:
    """Evaluate any Python expression at compile time.

    It sees names as they are when the kernel is defined, and the variable of a loop over a constant range, which is
    then unrolled. In `if static(...)`, only the side that is taken is compiled.
    """
    return expr


def constant(x: _T) -> _T:
    """Check that `x` can be a constant in kernels, and give it back. Plain globals work too."""
    if not isinstance(x, str) and hasattr(type_of(x), "ndim"):
        raise TypeError("an array cannot be a constant; pass it to the kernel as an argument")
    return x


@intrinsic
def _constant(ctx: Context, x: Any) -> Any:
    return x


BUILTINS["static"] = static
STAND_INS[constant] = _constant
