"""The error function, its complement and their inverses."""

import math
from typing import Any

from treadle.stdlib.coefficients import ERF, ERFC, ERFINV_CENTRE, ERFINV_TAIL
from treadle.stdlib.constants import INF
from treadle.stdlib.exponential import exp, log, reduce_by_ln2, small_expm1
from treadle.stdlib.floats import at_most, exact_product, fma, format_of, polynomial, scaled
from treadle.stdlib.language import where
from treadle.stdlib.precision import chain, unrounded, wide
from treadle.stdlib.scalar import abs, copysign, sqrt
from treadle.stdlib.toolkit import Float, builtin, derivative, helper

_SLOPE_OF_INVERSE = math.sqrt(math.pi) / 2  # at zero


@helper
def _upper_tail(size: Any) -> Any:
    """`erfc(size)`, where `size` is not negative."""
    size = at_most(size, format_of(size).exp_limit ** 0.5)
    square, square_low = exact_product(size, size)
    n, rest = reduce_by_ln2(-square)
    u = size / (size + 3.0)
    # Two factors near 1 are multiplied without their ones, which keeps more digits.
    first, second = small_expm1(rest - square_low), u * polynomial(u - 0.5, ERFC)
    return scaled((1.0 + (fma(first, second, first) + second)) / fma(size, 2.0, 1.0), n)


@builtin
def erf(x: Float) -> Float:
    """The error function of `x`, which rises from -1 to 1."""
    size = abs(wide(x))
    if size < 1.0:
        value = fma(size, polynomial(size * size, ERF), size)
    else:
        value = 1.0 - _upper_tail(size)
    return copysign(type(x)(value), x)


@builtin
def erfc(x: Float) -> Float:
    """`1 - erf(x)`, without the loss of digits for large `x`."""
    tail = _upper_tail(abs(wide(x)))
    return type(x)(where(x < 0.0, 2.0 - tail, tail))


@helper
def _erf_slope(x: Any) -> Any:
    return exp(-x * x) * (1.0 / _SLOPE_OF_INVERSE)


@derivative(erf)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(_erf_slope(wide(x)), dx)


@derivative(erfc)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(-_erf_slope(wide(x)), dx)


@helper
def _inverse(x: Any, gap: Any) -> Any:
    """`erfinv(x)`, given `1 - |x|` too, which has the digits that `x` lacks near -1 and 1."""
    is_central = gap > 0.01
    w = -log(where(is_central, fma(-gap, gap, 2.0 * gap), gap))
    if is_central:
        return x * fma(w, polynomial(w - 2.0, ERFINV_CENTRE), _SLOPE_OF_INVERSE)
    root = sqrt(w)
    size = fma(root, polynomial(1.0 / sqrt(root) - 0.5, ERFINV_TAIL), root)
    return copysign(where(w == INF, w, size), x)


@builtin
def erfinv(x: Float) -> Float:
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond them."""
    value = wide(x)
    return type(x)(_inverse(value, 1.0 - abs(value)))


@builtin
def erfcinv(x: Float) -> Float:
    """The inverse of `erfc`: infinite at 0 and 2, and NaN beyond them."""
    value = wide(x)
    return type(x)(_inverse(1.0 - value, where(value < 1.0, value, 2.0 - value)))


@helper
def _inverse_slope(inverse: Any) -> Any:
    return exp(inverse * inverse) * _SLOPE_OF_INVERSE


@derivative(erfinv)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(_inverse_slope(unrounded(result, erfinv, x)), dx)


@derivative(erfcinv)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(-_inverse_slope(unrounded(result, erfcinv, x)), dx)
