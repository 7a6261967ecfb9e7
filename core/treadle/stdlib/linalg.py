"""Vectors and matrices of any size."""

from typing import Any

from treadle.stdlib.constructors import matrix_from_cols, vector
from treadle.stdlib.language import where
from treadle.stdlib.precision import narrow, wide
from treadle.stdlib.scalar import sqrt
from treadle.stdlib.toolkit import (
    FloatVector,
    Matrix,
    Quaternion,
    Vector,
    Vector3,
    builtin,
    known,
)
from treadle.types.predicates import type_is_quaternion


@builtin
def dot(a: Vector | Quaternion, b: Vector | Quaternion) -> Any:
    """The dot product of two vectors or quaternions."""
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    x, y = wide(a), wide(b)
    total = x[0] * y[0]
    for k in range(1, len(a)):
        total += x[k] * y[k]
    return narrow(total, a)


@builtin
def cross(a: Vector3, b: Vector3) -> Any:
    """The cross product of two 3-vectors."""
    x, y = wide(a), wide(b)
    return narrow(vector(x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]), a)


@builtin
def length_sq(a: Vector | Quaternion) -> Any:
    """The squared length of a vector or quaternion."""
    return dot(a, a)


@builtin
def length(a: FloatVector | Quaternion) -> Any:
    """The length of a vector or quaternion."""
    return narrow(sqrt(length_sq(wide(a))), a)


@builtin
def normalize(a: FloatVector | Quaternion) -> Any:
    """`a` scaled to length 1. A zero vector stays zero, and a zero quaternion becomes the identity."""
    x = wide(a)
    size = length(x)
    fallback = type(x)(0, 0, 0, 1) if known(type_is_quaternion, a) else type(x)(0)
    return narrow(where(size > 0.0, x / size, fallback), a)


@builtin
def transpose(a: Matrix) -> Any:
    """The matrix whose columns are the rows of `a`."""
    return matrix_from_cols(*[a[k] for k in range(len(a))])
