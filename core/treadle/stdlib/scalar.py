"""Functions of scalars that need no approximation: order, sign, rounding, classification and interpolation."""

from collections.abc import Callable
from typing import Any

from treadle.stdlib.constants import INF, PI
from treadle.stdlib.language import where
from treadle.stdlib.precision import wide
from treadle.stdlib.toolkit import (
    Float,
    FloatMatrix,
    FloatVector,
    Int,
    Quaternion,
    Scalar,
    Transformation,
    Vector,
    builtin,
    components,
    elementwise,
    helper,
    known,
    primitive,
)
from treadle.types.numbers import int32
from treadle.types.predicates import type_is_float, type_is_scalar, type_is_vector


@helper
def _smaller(a: Any, b: Any) -> Any:
    return where(b != b, a, where(a < b, a, b))


@helper
def _larger(a: Any, b: Any) -> Any:
    return where(b != b, a, where(a > b, a, b))


@helper
def _extreme(choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if b is None:
        assert known(type_is_vector, a), f"needs two values, or one vector, not one {a}"
        best = a[0]
        for k in range(1, len(a)):
            best = choose(best, a[k])
        return best
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    return elementwise(choose, a, b)


@builtin
def min(a: Scalar | Vector, b: Scalar | Vector | None = None) -> Any:
    """The smaller of two scalars, or of each pair of components of two vectors, or one vector's smallest component.

    NaN is ignored unless there is nothing else, and a tie gives `b`.
    """
    return _extreme(_smaller, a, b)


@builtin
def max(a: Scalar | Vector, b: Scalar | Vector | None = None) -> Any:
    """The larger of two scalars, or of each pair of components of two vectors, or one vector's largest component.

    NaN is ignored unless there is nothing else, and a tie gives `b`.
    """
    return _extreme(_larger, a, b)


@builtin
def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """`x` limited to the range from `low` to `high`: `min(max(low, x), high)`, so NaN gives `low`."""
    raised = where((x >= low) | (low != low), x, low)
    return where((raised <= high) | (high != high), raised, high)


@helper
def _magnitude(x: Any) -> Any:
    return primitive("abs", x) if known(type_is_float, x) else where(x < 0, -x, x)


@builtin
def abs(x: Scalar | Vector) -> Any:
    """The absolute value of a scalar, or of each component of a vector. The lowest integer of a type wraps."""
    return elementwise(_magnitude, x)


@helper
def _sign(x: Any) -> Any:
    one = type(x)(1)
    return where(x < 0, -one, one)


@builtin
def sign(x: Scalar | Vector) -> Any:
    """-1 where a scalar or a vector's component is below zero, and otherwise 1, even at zero."""
    return elementwise(_sign, x)


@builtin
def copysign(x: Float, y: Float) -> Float:
    """The magnitude of `x` with the sign bit of `y`."""
    return primitive("copysign", x, y)


@builtin
def step(x: Scalar) -> Scalar:
    """1 if `x` is below zero, and otherwise 0."""
    return type(x)(x < 0)


@builtin
def nonzero(x: Scalar) -> Scalar:
    """0 if `x` is zero, and otherwise 1."""
    return type(x)(x != 0)


@builtin
def bit_count(x: Int) -> int32:
    """The number of bits that are set in `x`, in two's complement."""
    return int32(primitive("popcount", x))


@builtin
def sqrt(x: Float) -> Float:
    """The square root of `x`."""
    return primitive("sqrt", x)


@builtin
def floor(x: Float) -> Float:
    """`x` rounded down to a whole number."""
    return primitive("floor", x)


@builtin
def ceil(x: Float) -> Float:
    """`x` rounded up to a whole number."""
    return primitive("ceil", x)


@builtin
def trunc(x: Float) -> Float:
    """`x` rounded towards zero to a whole number."""
    return primitive("trunc", x)


@builtin
def rint(x: Float) -> Float:
    """The whole number nearest to `x`. Halves go to the even one."""
    return primitive("rint", x)


@builtin
def round(x: Float) -> Float:
    """The whole number nearest to `x`. Halves go away from zero."""
    whole = trunc(x)
    return where(abs(x - whole) >= 0.5, whole + copysign(1.0, x), whole)


@builtin
def frac(x: Float) -> Float:
    """The fractional part `x - trunc(x)`, which is negative for negative `x`."""
    return x - trunc(x)


@builtin
def isnan(a: Float | FloatVector | FloatMatrix | Quaternion | Transformation) -> bool:
    """Whether `a`, or any of its components, is NaN."""
    found = False
    for each in components(a):
        found |= each != each
    return found


@builtin
def isinf(a: Float | FloatVector | FloatMatrix | Quaternion | Transformation) -> bool:
    """Whether `a`, or any of its components, is infinite."""
    found = False
    for each in components(a):
        found |= abs(each) == INF
    return found


@builtin
def isfinite(a: Float | FloatVector | FloatMatrix | Quaternion | Transformation) -> bool:
    """Whether `a`, or every one of its components, is neither infinite nor NaN."""
    holds = True
    for each in components(a):
        holds &= abs(each) < INF
    return holds


@builtin
def degrees(x: Float) -> Float:
    """The angle `x`, given in radians, in degrees."""
    return type(x)(wide(x) * (180 / PI))


@builtin
def radians(x: Float) -> Float:
    """The angle `x`, given in degrees, in radians."""
    return type(x)(wide(x) * (PI / 180))


@helper
def _blend(a: Any, b: Any, t: Any) -> Any:
    share = wide(t)
    return type(t)(wide(a) * (1.0 - share) + wide(b) * share)


@builtin
def lerp(
    a: Float | FloatVector | FloatMatrix | Quaternion | Transformation,
    b: Float | FloatVector | FloatMatrix | Quaternion | Transformation,
    t: Float,
) -> Any:
    """`a * (1 - t) + b * t`, on scalars or on each component of two values of one type."""
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    return elementwise(_blend, a, b, t)


@builtin
def smoothstep(a: Float, b: Float, x: Float) -> Float:
    """A cubic that rises from 0 where `x` is `a` to 1 where it is `b`, and is flat outside."""
    start = wide(a)
    t = clamp((wide(x) - start) / (wide(b) - start), 0.0, 1.0)
    return type(x)(t * t * (3.0 - 2.0 * t))


@builtin
def div_approx(
    a: Float | FloatVector | FloatMatrix | Quaternion, b: Float | FloatVector | FloatMatrix | Quaternion
) -> Any:
    """`a / b`, where at least one is a scalar. It allows an approximate result, but is exact on the CPU."""
    assert known(type_is_scalar, a) or known(type_is_scalar, b), f"needs a scalar on one side, not {a} and {b}"
    dividend: Any = a
    return dividend / b
