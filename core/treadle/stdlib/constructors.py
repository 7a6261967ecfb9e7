"""Constructors that work out their type from their arguments, and arrays that a kernel makes itself."""

import math
from typing import Any

from treadle.frontend import access, limits, local_arrays
from treadle.frontend.arrays import Array, index_leaf
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.function import intrinsic, register
from treadle.frontend.library import STAND_INS
from treadle.frontend.literals import coerce
from treadle.frontend.values import Typed, constant_int, describe, is_composite_value
from treadle.ir.nodes import const
from treadle.ir.scalars import I64, PTR
from treadle.types import composites, scalars
from treadle.types.arrays import MAX_RANK, FixedArrayType
from treadle.types.describe import as_type, is_generic, type_name


def _pattern(kind: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
    """What is None is left for the arguments to decide."""
    sizes = tuple(Any if size is None else constant_int(size, "a size") for size in shape)
    with as_problem():
        return composites.composite(kind, sizes, Any if dtype is None else dtype)


@register
@intrinsic
def vector(ctx: Context, *args: Any, length: int | None = None, dtype: Any = None) -> Any:
    """A vector from its components, from one scalar and `length`, or from another vector, which `dtype` casts."""
    return ctx.call(_pattern(composites.Vector, (length,), dtype), *args)


@register
@intrinsic
def matrix(ctx: Context, *args: Any, shape: tuple[int, int] | None = None, dtype: Any = None) -> Any:
    """A matrix of `shape` from its components row by row or from one scalar; or another matrix, which `dtype` casts."""
    if shape is not None and (type(shape) is not tuple or len(shape) != 2):
        raise Problem(f"the shape of a matrix is (rows, columns), not {describe(shape)}")
    _refuse_vectors(args)
    return ctx.call(_pattern(composites.Matrix, shape or (None, None), dtype), *args)


def _refuse_vectors(args: tuple[Any, ...]) -> None:
    if any(is_composite_value(arg) and len(arg.shape) == 1 for arg in args):
        raise Problem(
            "matrix() does not take vectors; use matrix_from_rows(), matrix_from_cols() or transform_compose()"
        )


@register
@intrinsic
def quaternion(
    ctx: Context,
    *args: Any,
    x: Any = None,
    y: Any = None,
    z: Any = None,
    w: Any = None,
    ijk: Any = None,
    real: Any = None,
    quat: Any = None,
    dtype: Any = None,
) -> Any:
    """A quaternion from `x`, `y`, `z` and `w`, from the 3-vector `ijk` and `real`, or from `quat` cast to `dtype`."""
    parts = _given(x=x, y=y, z=z, w=w, ijk=ijk, real=real, quat=quat)
    args, dtype = _split_dtype(args, dtype)
    return ctx.call(_pattern(composites.Quaternion, (4,), dtype), *args, **parts)


@register
@intrinsic
def transformation(ctx: Context, *args: Any, p: Any = None, q: Any = None, dtype: Any = None) -> Any:
    """A transform from a translation `p` and a rotation `q`, from seven scalars, or from another one."""
    args, dtype = _split_dtype(args, dtype)
    return ctx.call(_pattern(composites.Transformation, (7,), dtype), *args, **_given(p=p, q=q))


def _split_dtype(args: tuple[Any, ...], dtype: Any) -> tuple[tuple[Any, ...], Any]:
    """`dtype` may also follow the components, without its name."""
    return (args[:-1], args[-1]) if dtype is None and args and isinstance(args[-1], type) else (args, dtype)


def _given(**parts: Any) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if part is not None}


# In a kernel, `types.vector(...)` and its kin make values.
STAND_INS.update({getattr(composites, each.key): each for each in (vector, matrix, quaternion, transformation)})


@register
@intrinsic
def identity(ctx: Context, n: int, dtype: Any) -> Any:
    """The `n` by `n` identity matrix."""
    size = constant_int(n, "`n` of identity()")
    type_ = _pattern(composites.Matrix, (size, size), _element_type(dtype))
    return Typed(type_, [const(type_._scalar_._ir_, k % (size + 1) == 0) for k in range(size * size)])


def _stack(name: str, vectors: tuple[Any, ...]) -> tuple[Any, list[tuple[Any, ...]]]:
    if not vectors or not all(is_composite_value(each) and each.type._kind_ is composites.Vector for each in vectors):
        raise Problem(f"{name}() takes vectors, not {describe(vectors)}")
    if len({each.type for each in vectors}) > 1:
        raise Problem(f"{name}() needs vectors of one length and scalar type, not {describe(vectors)}")
    return vectors[0].type._scalar_, [each.leaves for each in vectors]


def _from_rows(scalar: Any, rows: list[tuple[Any, ...]]) -> Typed:
    return Typed(_pattern(composites.Matrix, (len(rows), len(rows[0])), scalar), [leaf for row in rows for leaf in row])


@register
@intrinsic
def matrix_from_rows(ctx: Context, *rows: Any) -> Any:
    """The matrix whose rows are these vectors."""
    return _from_rows(*_stack("matrix_from_rows", rows))


@register
@intrinsic
def matrix_from_cols(ctx: Context, *columns: Any) -> Any:
    """The matrix whose columns are these vectors."""
    scalar, leaves = _stack("matrix_from_cols", columns)
    return _from_rows(scalar, list(zip(*leaves, strict=True)))


def _element_type(dtype: Any) -> Any:
    with as_problem():
        element = as_type(dtype)
    if is_generic(element) or hasattr(element, "ndim"):
        raise Problem(f"`dtype` must be a concrete type that is not an array, not {type_name(element)}")
    return element


def _axes(ctx: Context, shape: Any) -> tuple[Any, ...]:
    axes = access.items_of(ctx, shape) if type(shape) is tuple or is_composite_value(shape) else (shape,)
    if not 1 <= len(axes) <= MAX_RANK:
        raise Problem(f"an array has 1 to {MAX_RANK} axes, not {len(axes)}")
    return axes


@register
@intrinsic
def zeros(ctx: Context, shape: Any, dtype: Any = float) -> Any:
    """In a kernel: an array of zeros that belongs to this thread. Its shape must be known at compile time."""
    element = _element_type(dtype)
    sizes = [constant_int(size, "the shape of a local array") for size in _axes(ctx, shape)]
    if min(sizes) < 1 or math.prod(sizes) * element._size_ > limits.MAX_LOCAL_BYTES:
        raise Problem(
            f"a local array has 1 to {limits.MAX_LOCAL_BYTES} bytes, so it cannot have the shape {tuple(sizes)}"
        )
    return local_arrays.zeros(ctx, FixedArrayType(element, len(sizes), tuple(sizes)))


@register
@intrinsic
def array(ctx: Context, ptr: Any, shape: Any, dtype: Any) -> Any:
    """In a kernel: a contiguous array at the address `ptr`. Nothing checks that the memory is there."""
    builder = ctx.builder
    data = builder.pure("bitcast", coerce(ctx, ptr, scalars.uint64, "`ptr`").leaf, attr=PTR)
    sizes = [builder.maximum(builder.cast(index_leaf(size), I64), const(I64, 0)) for size in _axes(ctx, shape)]
    return Array.contiguous(builder, _element_type(dtype), data, sizes).value()
