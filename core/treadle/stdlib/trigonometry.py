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
from treadle.stdlib.precision import wide
from treadle.stdlib.scalar import abs, copysign, rint, sqrt
from treadle.stdlib.toolkit import Float, builtin, helper, rare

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


@builtin
def cos(x: Float) -> Float:
    """The cosine of the angle `x`, in radians."""
    quarters, rest = _reduce(abs(wide(x)))
    return type(x)(_sine(quarters + 1, rest, type(quarters)(0)))


@builtin
def tan(x: Float) -> Float:
    """The tangent of the angle `x`, in radians."""
    angle = wide(x)
    quarters, rest = _reduce(abs(angle))
    value = odd_series(rest, rest * rest, TAN)
    return type(x)(flip_sign(where((quarters & 1) == 0, value, -1.0 / value), bits_of(angle)))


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


@builtin
def atan2(y: Float, x: Float) -> Float:
    """The angle from -pi to pi of the point (`x`, `y`), anticlockwise from the x axis."""
    return type(x)(_direction(wide(y), wide(x)))
