"""The circular functions and their inverses."""

from typing import Any

from treadle.stdlib.coefficients import ASIN, ATAN, COS, HALF_PI_PARTS, SIN, TAN, TURN_DIGITS
from treadle.stdlib.constants import HALF_PI
from treadle.stdlib.floats import (
    at_most,
    bits_of,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    format_of,
    odd_series,
    polynomial,
    rounded_product,
    row_for,
)
from treadle.stdlib.language import where
from treadle.stdlib.precision import chain, unrounded, wide
from treadle.stdlib.scalar import abs, copysign, max, rint, sqrt
from treadle.stdlib.toolkit import Float, builtin, constant_part, derivative, helper, rare

# Up to these angles, three floats hold enough of pi, and rounding finds a quarter turn that is near enough.
_MODERATE = (2.0**17, 2.0**40)


@helper
def _reduce(angle: Any) -> tuple[Any, Any]:
    """An angle that is not negative as quarter turns, in the low bits of a word, and a rest of at most 0.8."""
    count, quarters = rounded_product(angle, 1 / HALF_PI)
    rest = angle
    for part in row_for(angle, HALF_PI_PARTS):
        rest = fma(count, -part, rest)
    if angle > row_for(angle, _MODERATE):
        quarters, rest = _reduce_huge(angle)
    return quarters, rest


@rare
def _reduce_huge(angle: Any) -> tuple[Any, Any]:
    """Payne and Hanek's reduction: a long multiplication by 1 / (2 pi) that drops whole turns as they appear.

    Quarter turns leave the sum too, so it stays small and its two floats lose nothing that a later cancellation needs.
    """
    form, digits = format_of(angle), row_for(angle, TURN_DIGITS)
    quarters = type(angle)(form.rounder)
    high = low = type(angle)(0.0)
    place = 0
    while (place < len(digits)) & (angle > 0.5 ** (3 * form.digits)):
        digit = type(angle)(digits[0])
        for k in range(1, len(digits)):
            digit = where(place == k, digits[k], digit)
        for turns in exact_product(angle, digit):
            high, error = exact_sum(high, turns - rint(turns))
            whole = rint(4.0 * high)
            quarters += whole
            high, low = exact_sum(high - 0.25 * whole, low + error)
        angle *= 0.5**form.digits
        place += 1
    half_pi = row_for(angle, HALF_PI_PARTS)
    return bits_of(quarters), 4.0 * fma(high, half_pi[0], fma(high, half_pi[1], low * half_pi[0]))


@helper
def _sine(quarters: Any, rest: Any, sign: Any) -> Any:
    """The sine of a reduced angle, negated if the top bit of `sign` is set."""
    square = rest * rest
    value = where((quarters & 1) == 0, odd_series(rest, square, SIN), fma(square, polynomial(square, COS), 1.0))
    return flip_sign(value, sign ^ (quarters << (format_of(rest).sign_position - 1)))


@builtin
def sin(x: Float) -> Float:
    """The sine of the angle `x`, in radians."""
    angle = wide(x)
    quarters, rest = _reduce(abs(angle))
    return type(x)(_sine(quarters, rest, bits_of(angle)))


@derivative(sin)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(cos(wide(x)), dx)


@builtin
def cos(x: Float) -> Float:
    """The cosine of the angle `x`, in radians."""
    quarters, rest = _reduce(abs(wide(x)))
    return type(x)(_sine(quarters + 1, rest, type(quarters)(0)))


@derivative(cos)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(-sin(wide(x)), dx)


@builtin
def tan(x: Float) -> Float:
    """The tangent of the angle `x`, in radians."""
    angle = wide(x)
    quarters, rest = _reduce(abs(angle))
    value = odd_series(rest, rest * rest, TAN)
    return type(x)(flip_sign(where((quarters & 1) == 0, value, -1.0 / value), bits_of(angle)))


@derivative(tan)
def _(x: Any, result: Any, dx: Any) -> Any:
    value = unrounded(result, tan, x)
    return chain(1.0 + value * value, dx)


@helper
def _plus_quarter_turns(angle: Any, quarters: Any) -> Any:
    half_pi = row_for(angle, HALF_PI_PARTS)
    return fma(quarters, half_pi[0], fma(quarters, half_pi[1], angle))


@helper
def _small_arc(x: Any) -> tuple[Any, Any]:
    """Whether `|x|` is over 1/2, and then `acos(|x|)`, or else `asin(|x|)`."""
    size = at_most(abs(x), 1.0)
    is_steep = size > 0.5
    square = where(is_steep, fma(size, -0.5, 0.5), size * size)  # of the sine of half of acos(size)
    return is_steep, odd_series(where(is_steep, 2.0 * sqrt(square), size), square, ASIN)


@builtin
def asin(x: Float) -> Float:
    """The angle from -pi/2 to pi/2 whose sine is `x`. An `x` beyond -1 or 1 counts as that bound."""
    sine = wide(x)
    is_steep, arc = _small_arc(sine)
    return type(x)(copysign(where(is_steep, _plus_quarter_turns(-arc, 1.0), arc), sine))


@builtin
def acos(x: Float) -> Float:
    """The angle from 0 to pi whose cosine is `x`. An `x` beyond -1 or 1 counts as that bound."""
    cosine = wide(x)
    is_steep, arc = _small_arc(cosine)
    arc = copysign(arc, cosine)
    quarters = where(is_steep, 1.0 - copysign(1.0, cosine), 1.0)
    return type(x)(_plus_quarter_turns(where(is_steep, arc, -arc), quarters))


@helper
def _asin_slope(x: Any) -> Any:
    """It is 0 beyond the bounds, and also at them, where the cosine of the angle between equal directions lands."""
    return where(abs(x) >= 1.0, 0.0, 1.0 / sqrt(fma(-x, x, 1.0)))


@derivative(asin)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(_asin_slope(wide(x)), dx)


@derivative(acos)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(-_asin_slope(wide(x)), dx)


@helper
def _direction(y: Any, x: Any) -> Any:
    """The angle of a point, as a small angle from the nearest axis or diagonal."""
    is_steep = abs(y) > abs(x)
    short, long = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    is_diagonal = (short > 0.0) & (not short < long - short)
    shrink = where(long > 1.0, 0.5, type(x)(1.0))  # or the sum could overflow
    across = where(is_diagonal, (short - long) * shrink, short)
    along = where(is_diagonal, fma(short, shrink, long * shrink), long)
    slope = where(short == long, 0.0, across / along)  # two zeros and two infinities included
    arc = odd_series(slope, slope * slope, ATAN)
    quarters = where(is_diagonal, 0.5, type(x)(is_steep))
    arc = flip_sign(where(is_steep, -arc, arc), bits_of(x))
    quarters = where(copysign(1.0, x) < 0.0, 2.0 - quarters, quarters)
    return copysign(_plus_quarter_turns(arc, quarters), y)


@builtin
def atan(x: Float) -> Float:
    """The angle from -pi/2 to pi/2 whose tangent is `x`."""
    return type(x)(_direction(wide(x), 1.0))


@derivative(atan)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(1.0 / (1.0 + wide(x) * wide(x)), dx)


@builtin
def atan2(y: Float, x: Float) -> Float:
    """The angle from -pi to pi of the point (`x`, `y`), anticlockwise from the x axis."""
    return type(x)(_direction(wide(y), wide(x)))


@derivative(atan2)
def _(y: Any, x: Any, result: Any, dy: Any, dx: Any) -> Any:
    """`(x dy - y dx) / (x**2 + y**2)`, or 0 at the origin. Any scale cancels; this one keeps the squares in range."""
    size = max(abs(wide(x)), abs(wide(y)))
    scale = constant_part(1.0 / max(size, format_of(size).smallest_normal))
    u, v = wide(x) * scale, wide(y) * scale
    weight = where(size == 0.0, 0.0, scale / (u * u + v * v))
    return type(x)(u * weight * wide(dy) - v * weight * wide(dx))
