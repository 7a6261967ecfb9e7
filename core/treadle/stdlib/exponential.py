"""The exponential, the hyperbolic functions and the logarithms."""

from typing import Any

from treadle.stdlib.coefficients import EXP, LN2_PARTS, LOG, LOG10_2_PARTS, SINH
from treadle.stdlib.constants import LN2, LOG2E, LOG10E
from treadle.stdlib.floats import (
    at_most,
    fma,
    format_of,
    odd_series,
    polynomial,
    power_of_two,
    rounded_product,
    row_for,
    scaled,
    split_exponent,
)
from treadle.stdlib.language import where
from treadle.stdlib.precision import chain, unrounded, wide
from treadle.stdlib.scalar import abs, copysign
from treadle.stdlib.toolkit import Float, builtin, derivative, helper

_TANH_IS_ONE = 20.0  # from here on, even in float64


@helper
def reduce_by_ln2(x: Any) -> tuple[Any, Any]:
    """A whole `n` and a rest of at most `log(2) / 2`, with `x == n * log(2) + rest`."""
    high, low = row_for(x, LN2_PARTS)
    n, _ = rounded_product(x, LOG2E)
    return n, fma(n, -low, fma(n, -high, x))


@helper
def small_expm1(x: Any) -> Any:
    """`exp(x) - 1`, for `|x| <= log(2) / 2`."""
    return fma(x * x, polynomial(x, EXP), x)


@helper
def _split_exp(x: Any) -> tuple[Any, Any]:
    """`m` near 1 and a whole `n`, with `exp(x) == m * 2**n`."""
    n, rest = reduce_by_ln2(x)
    return fma(fma(polynomial(rest, EXP), rest, 1.0), rest, 1.0), n


@builtin
def exp(x: Float) -> Float:
    """e to the power `x`."""
    power = wide(x)
    # The tail of a Gaussian is common, and processors are slow to multiply their way down to zero.
    is_zero = power < format_of(power).exp_zero
    m, n = _split_exp(at_most(where(is_zero, 0.0, power), format_of(power).exp_limit))
    return type(x)(where(is_zero, 0.0, scaled(m, n)))


@derivative(exp)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(unrounded(result, exp, x), dx)


@helper
def _half_exp(size: Any) -> Any:
    """`exp(size) / 2`, which is finite for a little longer than `exp(size)`."""
    m, n = _split_exp(at_most(size, format_of(size).exp_limit))
    return scaled(m, n - 1.0)


@builtin
def sinh(x: Float) -> Float:
    """The hyperbolic sine of `x`."""
    size = abs(wide(x))
    half = _half_exp(size)
    return copysign(type(x)(where(size < 1.0, odd_series(size, size * size, SINH), half - 0.25 / half)), x)


@builtin
def cosh(x: Float) -> Float:
    """The hyperbolic cosine of `x`."""
    half = _half_exp(abs(wide(x)))
    return type(x)(half + 0.25 / half)


@derivative(sinh)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(cosh(wide(x)), dx)


@derivative(cosh)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(sinh(wide(x)), dx)


@helper
def _expm1_of_twice(size: Any) -> Any:
    n, rest = reduce_by_ln2(2.0 * at_most(size, _TANH_IS_ONE))
    scale = power_of_two(n)
    return fma(small_expm1(rest), scale, scale - 1.0)


@builtin
def tanh(x: Float) -> Float:
    """The hyperbolic tangent of `x`."""
    expm1 = _expm1_of_twice(abs(wide(x)))
    return copysign(type(x)(expm1 / (expm1 + 2.0)), x)


@derivative(tanh)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(_tanh_slope(wide(x)), dx)


@helper
def _tanh_slope(x: Any) -> Any:
    """`1 - tanh(x)**2`, which in that form loses all its digits as `tanh(x)` nears 1. It shares the work of `tanh`."""
    expm1 = _expm1_of_twice(abs(x))
    return where(abs(x) > _TANH_IS_ONE, 0.0, 4.0 * (expm1 + 1.0) / ((expm1 + 2.0) * (expm1 + 2.0)))


@derivative(_tanh_slope)
def _(x: Any, result: Any, dx: Any) -> Any:
    return -2.0 * tanh(x) * result * dx


@helper
def _split_log(x: Any) -> tuple[Any, Any]:
    """A whole `n` and a small rest, with `log(x) == n * log(2) + rest`."""
    m, n = split_exponent(x)
    excess = m - 1.0
    s = excess / (m + 1.0)
    square = s * s
    # 2 s is excess - s * excess, and that form starts with an exact term.
    return n, fma(s, fma(square, polynomial(square, LOG), -excess), excess)


@builtin
def log(x: Float) -> Float:
    """The natural logarithm of `x`: minus infinity at zero, and NaN below it."""
    n, rest = _split_log(wide(x))
    return type(x)(fma(n, LN2, rest))


@derivative(log)
def _(x: Any, result: Any, dx: Any) -> Any:
    return dx / x


@builtin
def log2(x: Float) -> Float:
    """The logarithm of `x` to base 2, which is exact for powers of 2."""
    n, rest = _split_log(wide(x))
    return type(x)(fma(rest, LOG2E, n))


@derivative(log2)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(LOG2E / wide(x), dx)


@builtin
def log10(x: Float) -> Float:
    """The logarithm of `x` to base 10, which is exact for powers of 10."""
    n, rest = _split_log(wide(x))
    high, low = row_for(n, LOG10_2_PARTS)
    return type(x)(fma(n, high, fma(n, low, rest * LOG10E)))


@derivative(log10)
def _(x: Any, result: Any, dx: Any) -> Any:
    return chain(LOG10E / wide(x), dx)
