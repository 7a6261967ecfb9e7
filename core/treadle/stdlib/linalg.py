"""Vectors and matrices."""

from typing import Any

from treadle.stdlib.toolkit import Quaternion, Vector, builtin


@builtin
def dot(a: Vector | Quaternion, b: Vector | Quaternion) -> Any:
    """The dot product of two vectors or quaternions."""
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    total = a[0] * b[0]
    for k in range(1, len(a)):
        total += a[k] * b[k]
    return total
