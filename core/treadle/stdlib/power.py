"""Powers, roots and remainders: `**` and `%` on floats call these."""

from typing import Any

from treadle.stdlib.coefficients import CBRT, EXP, LN2_PARTS, PRECISE_LOG, TWO_THIRDS_PARTS
from treadle.stdlib.constants import INF, LOG2E, NAN
from treadle.stdlib.exponential import log
from treadle.stdlib.floats import (
    bits_of,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    format_of,
    ordered_sum,
    polynomial,
    power_of_two,
    row_for,
    scaled,
    split_exponent,
)
from treadle.stdlib.language import where
from treadle.stdlib.precision import chain, unrounded, wide
from treadle.stdlib.scalar import abs, copysign, rint, sqrt, trunc
from treadle.stdlib.toolkit import Float, builtin, derivative, helper, rare


@builtin
def pow(x: Float, y: Float) -> Float:
    """`x` to the power `y`, which is also `x ** y`. It is NaN if `x` is negative and `y` is not a whole number.

    A constant `y` of -1, 0.5, 1, 2, 3 or 4 compiles to plain arithmetic.
    """
    base, exponent = wide(x), wide(y)
    if exponent in (-1.0, 0.5, 1.0, 2.0, 3.0, 4.0):
        return type(x)(_simple_power(base, exponent))
    return type(x)(_general_power(base, exponent))


@derivative(pow)
def _(x: Any, y: Any, result: Any, dx: Any, dy: Any) -> Any:
    """Where `x` is not positive, the power is constant in `y` or exists only at whole `y`, so that slope is 0."""
    base, exponent, power = wide(x), wide(y), unrounded(result, pow, x, y)
    # Dividing saves a second power, unless that is plain arithmetic or the first has left the range of floats.
    if exponent in (2.0, 3.0, 4.0) or not format_of(power).smallest_normal <= abs(power) < INF:
        lowered = pow(base, exponent - 1.0)
    else:
        lowered = power / base
    along_x = where((exponent == 0.0) & (abs(lowered) == INF), 0.0, exponent * lowered)
    along_y = where(base <= 0.0, 0.0, power * log(base))
    return type(x)(along_x * wide(dx) + along_y * wide(dy))


@helper
def _simple_power(x: Any, y: Any) -> Any:
    square = x * x
    power = where(y < 3.0, where(y == 1.0, x, square), square * where(y == 3.0, x, square))
    return where(y < 1.0, where(y < 0.0, 1.0 / x, where(x == -INF, INF, sqrt(x + 0.0))), power)


@rare  # Without this code, pow() is small enough to be inlined everywhere, and so to see a constant exponent.
def _general_power(x: Any, y: Any) -> Any:
    m, n = split_exponent(abs(x))
    log_high, log_low = _precise_log(m, n)
    high, low = exact_product(y, log_high)
    size = _precise_exp(high, fma(y, log_low, low))

    size = where(abs(high) > format_of(x).exp_limit, where(high > 0.0, INF, 0.0), size)
    size = where((y == 0.0) | (x == 1.0) | ((x == -1.0) & (y == y)), 1.0, size)
    is_whole = rint(y) == y
    is_odd = is_whole & (rint(0.5 * y) != 0.5 * y)
    size = where((x < 0.0) & (x > -INF) & (not is_whole), NAN, size)
    return where(is_odd, flip_sign(size, bits_of(x)), size)


@helper
def _precise_log(m: Any, n: Any) -> tuple[Any, Any]:
    """`log(m * 2**n)` as a sum of two floats, since the exponent multiplies its error by up to 745."""
    excess = m - 1.0
    inverse = 1.0 / (m + 1.0)
    s = excess * inverse
    s_low = fma(-s, excess, fma(s, -2.0, excess)) * inverse

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(s, square)
    two_thirds = row_for(m, TWO_THIRDS_PARTS)
    factor, factor_low = ordered_sum(two_thirds[0], fma(square, polynomial(square, PRECISE_LOG), two_thirds[1]))
    tail, low = exact_product(cube, factor)
    low = fma(fma(s, square_low, cube_low), factor, fma(cube, factor_low, low))
    low = fma(s_low, 2.0 * fma(square, square, square + 1.0), low)  # times the series' slope

    ln2 = row_for(m, LN2_PARTS)
    whole, whole_low = exact_product(n, ln2[0])
    series, series_low = ordered_sum(2.0 * s, tail)
    high, sum_low = ordered_sum(whole, series)
    return high, (low + series_low) + (fma(n, ln2[1], whole_low) + sum_low)


@helper
def _precise_exp(high: Any, low: Any) -> Any:
    """`exp(high + low)`, with so little error before its last rounding that an exact power comes out exact."""
    ln2 = row_for(high, LN2_PARTS)
    n = rint(high * LOG2E)
    rest, rest_low = exact_sum(fma(n, -ln2[0], high), fma(n, -ln2[1], low))
    head, head_low = ordered_sum(1.0, rest)
    return scaled(head + fma(rest * rest, polynomial(rest, EXP), fma(rest_low, head, head_low)), n)


@builtin
def cbrt(x: Float) -> Float:
    """The cube root of `x`, which is negative for negative `x`."""
    size = abs(wide(x))
    m, n = split_exponent(size)
    thirds = rint(n * (1.0 / 3.0))
    spare = fma(thirds, -3.0, n)  # -1, 0 or 1
    guess = polynomial(m - 1.0, CBRT) * where(
        spare == 0.0, 1.0, where(spare < 0.0, 2.0 ** (-1.0 / 3.0), 2.0 ** (1.0 / 3.0))
    )
    square, square_low = exact_product(guess, guess)
    excess = fma(square_low, guess, fma(square, guess, -m * power_of_two(spare)))
    root = (guess - excess / (3.0 * square)) * power_of_two(thirds)  # One step of Newton's doubles the digits.
    return copysign(type(x)(where(abs(n) < INF, root, size)), x)


@derivative(cbrt)
def _(x: Any, result: Any, dx: Any) -> Any:
    root = unrounded(result, cbrt, x)
    return chain((1.0 / 3.0) / (root * root), dx)


@builtin
def fmod(x: Float, y: Float) -> Float:
    """What is left of `x` after taking out `y` a whole number of times. It has the sign of `x`."""
    dividend, divisor = abs(wide(x)), abs(wide(y))
    rest = _short_remainder(dividend, divisor)
    if dividend / divisor >= 2.0 ** format_of(rest).fraction_bits:
        rest = _long_remainder(dividend, divisor)
    return copysign(type(x)(rest), x)


@derivative(fmod)
def _(x: Any, y: Any, result: Any, dx: Any, dy: Any) -> Any:
    """The count comes from the result, since `x / y` can round up to the next whole number."""
    count = rint((wide(x) - wide(result)) / wide(y))
    return type(x)(wide(dx) - count * wide(dy))


@helper
def _short_remainder(dividend: Any, divisor: Any) -> Any:
    """For a quotient whose whole part fits in a float. Rounding can only make that one too large."""
    rest = fma(-trunc(dividend / divisor), divisor, dividend)
    return where(dividend < divisor, dividend, where(rest < 0.0, rest + divisor, rest))


@rare
def _long_remainder(dividend: Any, divisor: Any) -> Any:
    """Long division, in the largest base that `_short_remainder` can take."""
    base = 2.0 ** format_of(divisor).fraction_bits
    multiple = divisor
    while (multiple * base <= dividend) & (divisor > 0.0) & (dividend < INF):
        multiple *= base
    while multiple > divisor:
        dividend = _short_remainder(dividend, multiple)
        multiple *= 1.0 / base
    return _short_remainder(dividend, divisor)
