"""Derives the numbers behind the transcendental built-ins, and prints core/treadle/stdlib/coefficients.py.

    python scripts/fit_coefficients.py > core/treadle/stdlib/coefficients.py

Each polynomial is a weighted least-squares fit at Chebyshev nodes, which is within a small factor of the minimax
one, and has the lowest degree that meets its tolerance. Its coefficients are rounded one at a time from the lowest,
and the rest are fitted again to make up for each rounding.
"""

import functools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.prec = 320
NODES = 96


@dataclass(frozen=True)
class Precision:
    digits: int
    max_exponent: int

    @property
    def roundoff(self) -> mp.mpf:
        return mp.ldexp(1, -self.digits)

    @property
    def log_range(self) -> mp.mpf:
        """The magnitude of the logarithm of half the smallest subnormal."""
        return (self.max_exponent + self.digits - 2) * mp.ln2

    def round(self, x: mp.mpf, rounding: str = "n") -> float:
        return float(mp.fadd(x, 0, prec=self.digits, rounding=rounding))


PRECISIONS = Precision(24, 128), Precision(53, 1024)
# A point of a fit: the polynomial's argument, its ideal value, and the relative error of the built-in per unit of
# error in that value.
Point = tuple[mp.mpf, mp.mpf, mp.mpf]


def fit(precision: Precision, point: Callable[..., Point], low: float, high: float, tolerance: float) -> list[float]:
    """A polynomial through `point(t)` for t from `low` to `high`, with an error below `tolerance` roundoffs."""
    low, high = mp.mpf(low), mp.mpf(high)
    points = [point(low + (high - low) * mp.cospi(mp.mpf(2 * k + 1) / (4 * NODES)) ** 2) for k in range(NODES)]
    moment = functools.cache(lambda n: mp.fsum(w * w * x**n for x, _, w in points))
    projection = functools.cache(lambda n: mp.fsum(w * w * x**n * y for x, y, w in points))

    def complete(fixed: list[float], count: int) -> list[mp.mpf]:
        free = range(len(fixed), count)
        gram = mp.matrix([[moment(i + j) for j in free] for i in free])
        rest = [projection(i) - mp.fsum(c * moment(i + j) for j, c in enumerate(fixed)) for i in free]
        return list(mp.lu_solve(gram, rest))

    def error(coefficients: list[mp.mpf]) -> mp.mpf:
        return max(abs(w * (mp.fsum(c * x**n for n, c in enumerate(coefficients)) - y)) for x, y, w in points)

    count = next(n for n in range(1, NODES // 2) if error(complete([], n)) < tolerance * precision.roundoff)
    rounded: list[float] = []
    while len(rounded) < count:
        rounded.append(precision.round(complete(rounded, count)[0]))
    return rounded


def odd_series(function: Callable[..., mp.mpf], reach: float) -> Callable[[Precision], list[float]]:
    """The fit of P in function(x) = x + x^3 P(x^2), for x up to `reach`."""

    def point(z: mp.mpf) -> Point:
        x = mp.sqrt(z)
        return z, (function(x) - x) / x**3, x**3 / function(x)

    return lambda precision: fit(precision, point, 0, reach**2, 0.25)


def parts(x: mp.mpf, count: int, rounding: str = "n") -> Callable[[Precision], list[float]]:
    """`x` as a sum of `count` floats."""

    def split(precision: Precision) -> list[float]:
        found: list[float] = []
        for _ in range(count):
            found.append(precision.round(x - mp.fsum(found), rounding))
        return found

    return split


def turn_digits(precision: Precision) -> list[float]:
    """Enough digits for the largest float, then for the leading zeros and the digits of the smallest remainder."""
    count = precision.max_exponent // precision.digits + 4
    base = 2**precision.digits
    with mp.workprec(precision.digits * (count + 1)):
        return [int(mp.floor(base**k / (2 * mp.pi))) % base / base for k in range(1, count + 1)]


QUARTER_TURN_REACH = 0.8  # a little over pi/4, as the nearest quarter turn is found with rounding


def cos(precision: Precision) -> list[float]:
    def point(z: mp.mpf) -> Point:
        value = mp.cos(mp.sqrt(z))
        return z, (value - 1) / z, z / value

    return fit(precision, point, 0, QUARTER_TURN_REACH**2, 0.25)


def exp(precision: Precision) -> list[float]:
    def point(r: mp.mpf) -> Point:
        return r, (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)

    return fit(precision, point, -0.347, 0.347, 0.4)


LOG_REACH = 0.0295  # s^2, for s = (m - 1) / (m + 1) and m = sqrt(2)


def log(precision: Precision) -> list[float]:
    def point(z: mp.mpf) -> Point:
        ratio = 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)
        return z, (ratio - 2) / z, z / ratio

    return fit(precision, point, 0, LOG_REACH, 0.25)


def precise_log(precision: Precision) -> list[float]:
    def point(z: mp.mpf) -> Point:
        ratio = 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)
        return z, (ratio - 2 - 2 * z / 3) / z**2, z**2 / ratio

    return fit(precision, point, 0, LOG_REACH, 0.1 / precision.log_range)


def cbrt(precision: Precision) -> list[float]:
    def point(m: mp.mpf) -> Point:
        return m - 1, mp.cbrt(m), 1 / mp.cbrt(m)

    return fit(precision, point, 0.707, 1.415, 0.2 / mp.sqrt(precision.roundoff))


def erf(precision: Precision) -> list[float]:
    def point(z: mp.mpf) -> Point:
        ratio = mp.erf(mp.sqrt(z)) / mp.sqrt(z)
        return z, ratio - 1, 1 / ratio

    return fit(precision, point, 0, 1, 0.25)


def erfc(precision: Precision) -> list[float]:
    def point(u: mp.mpf) -> Point:
        x = 3 * u / (1 - u)
        value = mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)
        return u - 0.5, (value - 1) / u, u / value

    reach = mp.sqrt(precision.log_range)
    return fit(precision, point, 0, reach / (reach + 3), 0.15)


def erfinv_centre(precision: Precision) -> list[float]:
    def point(w: mp.mpf) -> Point:
        x = mp.sqrt(-mp.expm1(-w))
        ratio = mp.erfinv(x) / x
        return w - 2, (ratio - precision.round(mp.sqrt(mp.pi) / 2)) / w, w / ratio

    return fit(precision, point, 0, 4, 0.8)


def erfinv_tail(precision: Precision) -> list[float]:
    def point(u: mp.mpf) -> Point:
        ratio = mp.findroot(lambda y: mp.log(mp.erfc(y)) + u**-4, u**-2) * u**2
        return u - 0.5, ratio - 1, 1 / ratio

    return fit(precision, point, precision.log_range**-0.25, 4.6**-0.25, 0.25)


TABLES = {
    "HALF_PI_PARTS": ("pi / 2 as a sum", parts(mp.pi / 2, 3)),
    "LN2_PARTS": ("log(2) as a sum", parts(mp.ln2, 2)),
    "LOG10_2_PARTS": ("log10(2) as a sum of positive terms", parts(mp.log10(2), 2, "d")),
    "TWO_THIRDS_PARTS": ("2 / 3 as a sum", parts(mp.mpf(2) / 3, 2)),
    "TURN_DIGITS": ("The digits of 1 / (2 pi) in base 2^24 or 2^53, each divided by the base", turn_digits),
    "SIN": ("sin(x) = x + x^3 P(x^2) for |x| <= 0.8", odd_series(mp.sin, QUARTER_TURN_REACH)),
    "COS": ("cos(x) = 1 + x^2 P(x^2) for |x| <= 0.8", cos),
    "TAN": ("tan(x) = x + x^3 P(x^2) for |x| <= 0.8", odd_series(mp.tan, QUARTER_TURN_REACH)),
    "ASIN": ("asin(x) = x + x^3 P(x^2) for |x| <= 1/2", odd_series(mp.asin, 0.5)),
    "ATAN": ("atan(x) = x + x^3 P(x^2) for |x| <= 1/2", odd_series(mp.atan, 0.5)),
    "SINH": ("sinh(x) = x + x^3 P(x^2) for |x| <= 1", odd_series(mp.sinh, 1)),
    "EXP": ("exp(x) = 1 + x + x^2 P(x) for |x| <= log(2) / 2", exp),
    "LOG": ("log(m) = 2 s + s^3 P(s^2), where s = (m - 1) / (m + 1), for 1/2 <= m^2 <= 2", log),
    "PRECISE_LOG": ("log(m) = 2 s + 2/3 s^3 + s^5 P(s^2) likewise, with the extra digits that pow needs", precise_log),
    "CBRT": ("cbrt(m) = P(m - 1) for 1/2 <= m^2 <= 2, to half the digits", cbrt),
    "ERF": ("erf(x) = x + x P(x^2) for |x| <= 1", erf),
    "ERFC": ("erfc(x) = exp(-x^2) (1 + u P(u - 1/2)) / (1 + 2 x), where u = x / (x + 3), for x >= 0", erfc),
    "ERFINV_CENTRE": ("erfinv(x) = x (sqrt(pi) / 2 + w P(w - 2)), where w = -log(1 - x^2) <= 4", erfinv_centre),
    "ERFINV_TAIL": ("erfcinv(x) = sqrt(w) (1 + P(w^(-1/4) - 1/2)), where w = -log(x) >= 4.6", erfinv_tail),
}


def main() -> None:
    print('"""Written by scripts/fit_coefficients.py; do not edit.\n')
    print("Each table is a pair: for float32, and for float64. A polynomial P starts with its constant term.")
    print('"""\n\n# fmt: off')
    for name, (meaning, derive) in TABLES.items():
        print(f"\n# {meaning}\n{name} = (")
        for precision in PRECISIONS:
            row = f"{tuple(derive(precision))},"
            print(textwrap.fill(row, 120, initial_indent=" " * 4, subsequent_indent=" " * 5, break_on_hyphens=False))
        print(")")


if __name__ == "__main__":
    main()
