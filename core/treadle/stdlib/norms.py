"""Lengths of vectors and quaternions, and scaling by them."""

from typing import Any

from treadle.stdlib.language import where
from treadle.stdlib.linalg import dot, total
from treadle.stdlib.precision import narrow, unrounded, wide
from treadle.stdlib.scalar import abs, copysign, sqrt
from treadle.stdlib.toolkit import Float, FloatVector, Quaternion, Vector, builtin, derivative, helper, known
from treadle.types.predicates import type_is_quaternion


@builtin
def length_sq(a: Vector | Quaternion) -> Any:
    """The squared length of a vector or quaternion."""
    return dot(a, a)


@builtin
def length(a: FloatVector | Quaternion) -> Any:
    """The length of a vector or quaternion."""
    return narrow(sqrt(length_sq(wide(a))), a)


@helper
def _reciprocal_or_zero(size: Any) -> Any:
    return where(size == 0.0, 0.0, 1.0 / size)


@derivative(length)
def _(a: Any, result: Any, da: Any) -> Any:
    return narrow(dot(wide(a), wide(da)) * _reciprocal_or_zero(unrounded(result, length, a)), a)


@builtin
def normalize(a: FloatVector | Quaternion) -> Any:
    """`a` scaled to length 1. A zero vector stays zero, and a zero quaternion becomes the identity."""
    x = wide(a)
    size = length(x)
    fallback = type(x)(0, 0, 0, 1) if known(type_is_quaternion, a) else type(x)(0)
    return narrow(where(size > 0.0, x / size, fallback), a)


@derivative(normalize)
def _(a: Any, result: Any, da: Any) -> Any:
    direction, step = unrounded(result, normalize, a), wide(da)
    return narrow((step - direction * dot(direction, step)) * _reciprocal_or_zero(length(wide(a))), a)


@builtin
def norm_l1(v: FloatVector | Quaternion) -> Any:
    """The sum of the absolute values of the components."""
    return narrow(total([abs(each) for each in wide(v)]), v)


@builtin
def norm_l2(v: FloatVector | Quaternion) -> Any:
    """The same as `length(v)`."""
    return length(v)


@builtin
def norm_huber(v: FloatVector | Quaternion, delta: Float | float = 1.0) -> Any:
    """Half the squared length of `v` up to the length `delta`, and `delta * (length(v) - delta / 2)` beyond it."""
    square, knee = length_sq(wide(v)), wide(delta)
    if square <= knee * knee:
        return narrow(0.5 * square, v)
    return narrow(knee * (sqrt(square) - 0.5 * knee), v)


@builtin
def norm_pseudo_huber(v: FloatVector | Quaternion, delta: Float | float = 1.0) -> Any:
    """`delta * sqrt(1 + length_sq(v) / delta**2)`: a length that is smooth at zero, where it is `delta`."""
    knee = wide(delta)
    return narrow(copysign(sqrt(knee * knee + length_sq(wide(v))), knee), v)


@builtin
def smooth_normalize(v: FloatVector | Quaternion, delta: Float | float = 1.0) -> Any:
    """`v / norm_pseudo_huber(v, delta)`: a normalisation that is smooth at zero."""
    x = wide(v)
    return narrow(x / norm_pseudo_huber(x, wide(delta)), v)
