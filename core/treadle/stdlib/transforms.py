"""Rigid transforms: a rotation by the unit quaternion `q`, then a translation by `p`."""

from collections.abc import Iterable
from typing import Any

from treadle.frontend.function import also_named
from treadle.stdlib.constructors import matrix_from_cols, transformation, vector
from treadle.stdlib.norms import length, normalize
from treadle.stdlib.precision import narrow, wide
from treadle.stdlib.products import product
from treadle.stdlib.quaternions import quat_from_matrix, quat_inverse, quat_rotate, quat_to_matrix
from treadle.stdlib.toolkit import (
    FloatMatrix44,
    FloatVector3,
    Quaternion,
    Transformation,
    builtin,
    helper,
    known,
    ref,
)
from treadle.types.aliases import transform
from treadle.types.predicates import type_is_matrix


@builtin
def transform_identity(dtype: type = float) -> Any:
    """The transform that changes nothing."""
    return transformation(0, 0, 0, 0, 0, 0, 1, dtype=dtype)


@builtin
def transform_get_translation(xform: Transformation) -> Any:
    """`xform.p`."""
    return xform.p


@builtin
def transform_get_rotation(xform: Transformation) -> Any:
    """`xform.q`."""
    return xform.q


@builtin
def transform_set_translation(xform: ref[Transformation], p: FloatVector3) -> None:
    """`xform.p = p`."""
    xform.p = p


@builtin
def transform_set_rotation(xform: ref[Transformation], q: Quaternion) -> None:
    """`xform.q = q`."""
    xform.q = q


@builtin
def transform_multiply(a: Transformation, b: Transformation) -> Any:
    """`a * b`: the transform that applies `b`, then `a`."""
    return product(a, b)


@builtin
def transform_inverse(xform: Transformation) -> Any:
    """The transform that undoes `xform`."""
    back = quat_inverse(xform.q)
    return transformation(-quat_rotate(back, xform.p), back)


@also_named(mat="xform")
@builtin
def transform_vector(xform: Transformation | FloatMatrix44, vec: FloatVector3) -> Any:
    """A direction after a transform or a 4x4 matrix, whose translation is ignored."""
    if known(type_is_matrix, xform):
        return xform[:3, :3] * vec
    return quat_rotate(xform.q, vec)


@also_named(mat="xform")
@builtin
def transform_point(xform: Transformation | FloatMatrix44, point: FloatVector3) -> Any:
    """A point after a transform or a 4x4 matrix, whose last row is ignored."""
    whole = wide(xform)
    shift = whole[:3, 3] if known(type_is_matrix, xform) else whole.p
    return narrow(transform_vector(whole, wide(point)) + shift, point)


@helper
def _homogeneous(axes: Any, origin: Any) -> Any:
    return matrix_from_cols(*[vector(axis, 0) for axis in axes], vector(origin, 1))


@builtin
def transform_to_matrix(xform: Transformation) -> Any:
    """The 4x4 matrix that does to column vectors what `xform` does."""
    rotation = quat_to_matrix(xform.q)
    return _homogeneous([rotation[:, k] for k in range(3)], xform.p)


@builtin
def transform_from_matrix(mat: FloatMatrix44) -> Any:
    """The transform of a 4x4 matrix that only rotates and translates."""
    return transformation(mat[:3, 3], quat_from_matrix(mat))


@builtin
def transform_compose(position: FloatVector3, rotation: Quaternion, scale: FloatVector3) -> Any:
    """The 4x4 matrix that scales, then rotates, then translates."""
    turn, stretch = quat_to_matrix(wide(rotation)), wide(scale)
    return narrow(_homogeneous([turn[:, k] * stretch[k] for k in range(3)], wide(position)), position)


@builtin
def transform_decompose(m: FloatMatrix44) -> Any:
    """`(position, rotation, scale)` of a 4x4 matrix that neither shears nor mirrors."""
    axes = [wide(m[:3, k]) for k in range(3)]
    rotation = quat_from_matrix(matrix_from_cols(*[normalize(axis) for axis in axes]))
    return m[:3, 3], narrow(rotation, m), narrow(vector(*[length(axis) for axis in axes]), m)


def transform_expand(t: Iterable[Any]) -> Any:
    """In Python: the float32 transform with these seven components."""
    if len(numbers := tuple(t)) != 7:
        raise ValueError(f"transform_expand() needs 7 numbers, not {len(numbers)}")
    return transform(*numbers)
