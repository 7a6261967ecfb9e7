"""The parts that the transcendental functions are made of. They work on float32 and float64 alike.

They use only exactly rounded ops, so a result has the same bits at any SIMD width and on any target.
"""

import math
from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.function import intrinsic
from treadle.stdlib.constants import INF, LN2, NAN
from treadle.stdlib.language import cast, where
from treadle.stdlib.toolkit import Static, helper, primitive, rare
from treadle.types.scalars import float32, float64, int32, uint32, uint64

Table = tuple[tuple[float, ...], tuple[float, ...]]  # one row for float32 and one for float64


class Format:
    """The layout of an IEEE 754 binary float."""

    def __init__(self, word: Any, digits: int) -> None:
        self.word = word  # the unsigned integer of the same size
        self.digits = digits
        self.fraction_bits = digits - 1
        self.sign_position = 8 * word._size_ - 1
        self.sign_bit = 1 << self.sign_position
        self.bias = (1 << (self.sign_position - digits)) - 1
        self.smallest_normal = math.ldexp(1, 1 - self.bias)
        # Adding this rounds to a whole number, and leaves that number in the low bits.
        self.rounder = 1.5 * 2**self.fraction_bits
        # exp() is zero or infinite well before its argument's magnitude reaches this.
        self.exp_limit = 1.25 * (self.bias + digits) * LN2
        self.exp_zero = -(self.bias + digits) * LN2  # Below this, it rounds to zero with a bit to spare.


_FORMATS = {float32: Format(uint32, 24), float64: Format(uint64, 53)}


@intrinsic
def format_of(ctx: Context, x: Any) -> Format:
    return _FORMATS[x.type]


@intrinsic
def row_for(ctx: Context, x: Any, table: tuple[Any, Any]) -> Any:
    """The entry for the type of `x`, out of one for float32 and one for float64."""
    return table[x.type is float64]


@intrinsic
def fma(ctx: Context, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return ctx.call(primitive, "fma", a, b, c)


@intrinsic
def bits_of(ctx: Context, x: Any) -> Any:
    return ctx.call(cast, x, _FORMATS[x.type].word)


@helper
def polynomial(x: Any, table: Static[Table]) -> Any:
    """Horner's rule on pairs of terms, which halves the chain of ops that wait for one another."""
    coefficients = row_for(x, table)
    square = x * x
    paired = len(coefficients) - 2 + len(coefficients) % 2
    total = coefficients[-1] if len(coefficients) % 2 else fma(coefficients[-1], x, coefficients[-2])
    for k in reversed(range(0, paired, 2)):
        total = fma(total, square, fma(coefficients[k + 1], x, coefficients[k]))
    return total


@helper
def odd_series(x: Any, square: Any, table: Static[Table]) -> Any:
    """`x + x**3 * P(x**2)`. The first term is added last, so the others' rounding errors hardly count."""
    return fma(x * square, polynomial(square, table), x)


@helper
def flip_sign(x: Any, word: Any) -> Any:
    """`-x` if the top bit of `word` is set, and otherwise `x`."""
    return cast(bits_of(x) ^ (word & format_of(x).sign_bit), type(x))


@helper
def at_most(x: Any, limit: Any) -> Any:
    """Unlike `min`, this keeps NaN."""
    return where(x > limit, limit, x)


@helper
def exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """`a + b`, and what rounding took from it."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


@helper
def ordered_sum(larger: Any, smaller: Any) -> tuple[Any, Any]:
    """A cheaper `exact_sum`, where the first term is zero or has the larger magnitude."""
    total = larger + smaller
    return total, smaller - (total - larger)


@helper
def exact_product(a: Any, b: Any) -> tuple[Any, Any]:
    """`a * b`, and what rounding took from it."""
    product = a * b
    return product, fma(a, b, -product)


@helper
def rounded_product(a: Any, b: Any) -> tuple[Any, Any]:
    """The whole number nearest to `a * b`: as a float, and in the low bits of a word."""
    rounder = format_of(a).rounder
    shifted = fma(a, b, rounder)
    return shifted - rounder, bits_of(shifted)


@helper
def power_of_two(n: Any) -> Any:
    """`2**n`, for a whole `n` that gives a normal float."""
    form = format_of(n)
    return cast(bits_of(n + (form.rounder + form.bias)) << form.fraction_bits, type(n))


@helper
def scaled(x: Any, n: Any) -> Any:
    """`x * 2**n` for `x` near 1, with gradual underflow. The whole number `n` may be twice as large as any exponent."""
    form = format_of(x)
    both = bits_of(n + (form.rounder + 2 * form.bias))
    first = (both >> 1) << form.fraction_bits
    second = (both << form.fraction_bits) - first
    return x * cast(first, type(x)) * cast(second, type(x))


@helper
def split_exponent(x: Any) -> tuple[Any, Any]:
    """`m` between sqrt(1/2) and sqrt(2), and a whole `n`, with `x == m * 2**n`.

    Where `x` is not positive and finite, `m` is still in that range and `n` is `log2(x)`: infinite or NaN.
    """
    m, n = _split_normal(x)
    first, past = bits_of(type(x)(format_of(x).smallest_normal)), bits_of(type(x)(INF))
    if bits_of(x) - first >= past - first:
        m, n = _split_unusual(x)
    return m, n


@helper
def _split_normal(x: Any) -> tuple[Any, Any]:
    form = format_of(x)
    lowest = bits_of(type(x)(0.5**0.5))
    carried = bits_of(x) + (bits_of(type(x)(1.0)) - lowest)  # carries into the exponent from sqrt(2) up
    fraction = carried & ((1 << form.fraction_bits) - 1)
    return cast(fraction + lowest, type(x)), type(x)(int32(carried >> form.fraction_bits) - form.bias)


@rare
def _split_unusual(x: Any) -> tuple[Any, Any]:
    digits = format_of(x).digits
    m, n = _split_normal(x * 2.0**digits)
    return m, where(x > 0.0, where(x == INF, x, n - digits), where(x == 0.0, -INF, NAN))
