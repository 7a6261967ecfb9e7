"""Random numbers. The state is a uint32 that each draw replaces with its hash."""

import math
from typing import Any

from treadle.stdlib.exponential import exp, log
from treadle.stdlib.language import where
from treadle.stdlib.scalar import abs, floor, sqrt
from treadle.stdlib.toolkit import builtin, fault_unless, helper, ref
from treadle.stdlib.trigonometry import cos
from treadle.types.numbers import float64, uint32

_STEP = 2.0**-24  # between the values of `randf`
_LARGEST_RATE = 4.0e9  # Counts stay thousands of deviations below 2**32.
_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_LOG_FACTORIALS = tuple(math.lgamma(k + 1) for k in range(8))


@helper
def pcg(word: Any) -> Any:
    """The PCG hash of a uint32, from Jarzynski and Olano, "Hash Functions for GPU Rendering" (2020)."""
    mixed = word * 747796405 + 2891336453
    shifted = ((mixed >> ((mixed >> 28) + 4)) ^ mixed) * 277803737
    return (shifted >> 22) ^ shifted


@builtin
def rand_init(seed: int, offset: int | None = None) -> uint32:
    """A state for the random functions, which advance it in place. Give each thread its own `offset`."""
    if offset is None:
        return pcg(uint32(seed))
    return pcg(uint32(seed) + pcg(uint32(offset)))


@builtin
def randu(state: ref[uint32], low: uint32 | None = None, high: uint32 | None = None) -> uint32:
    """A random uint32: any, or from `low` up to but not including `high`. An empty range raises ValueError."""
    state = pcg(state)
    if low is None and high is None:
        return state
    assert low is not None and high is not None, "needs both `low` and `high`, or neither"
    fault_unless(low < high, ValueError, "randu() needs low < high, but got %d and %d", low, high)
    return low + state % (high - low)


@builtin
def randi(state: ref[uint32], low: int | None = None, high: int | None = None) -> int:
    """A random int32: any, or from `low` up to but not including `high`. An empty range raises ValueError."""
    if low is None and high is None:
        return int(randu(state))
    assert low is not None and high is not None, "needs both `low` and `high`, or neither"
    fault_unless(low < high, ValueError, "randi() needs low < high, but got %d and %d", low, high)
    return low + int(randu(state) % uint32(high - low))


@builtin
def randf(state: ref[uint32], low: float | None = None, high: float | None = None) -> float:
    """A random multiple `u` of 2**-24 in [0, 1), or `low + (high - low) * u`."""
    unit = float(int(randu(state) >> 8)) * _STEP
    if low is None and high is None:
        return unit
    assert low is not None and high is not None, "needs both `low` and `high`, or neither"
    return low + (high - low) * unit


@builtin
def randn(state: ref[uint32]) -> float:
    """A random number from the normal distribution with mean 0 and variance 1."""
    radius = sqrt(-2.0 * log(randf(state) + _STEP))
    return radius * cos(math.tau * randf(state))


@builtin
def poisson(state: ref[uint32], lam: float) -> uint32:
    """A random count from the Poisson distribution with the mean `lam`. Outside 0 to 4e9, that raises ValueError."""
    fault_unless(0.0 <= lam <= _LARGEST_RATE, ValueError, "poisson() needs a rate from 0 to 4e9, but got %g", lam)
    if lam >= 10.0:
        return _poisson_by_rejection(state, float64(lam))
    count = uint32(0)
    if lam > 0.0:  # Knuth's method: count the factors that keep a product above exp(-lam).
        limit, product = exp(-lam), randf(state)
        while product > limit:
            count += 1
            product *= randf(state)
    return count


@helper
def _poisson_by_rejection(state: ref[uint32], rate: Any) -> uint32:
    """Hörmann's transformed rejection with squeeze (PTRS). Its last test cancels too many digits for float32."""
    b = 0.931 + 2.53 * sqrt(rate)
    a = 0.02483 * b - 0.059
    inverse_alpha, squeeze = 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2.0)
    while True:
        u = float64(randf(state)) - 0.5
        v = float64(randf(state))
        margin = 0.5 - abs(u)
        count = floor((2.0 * a / margin + b) * u + rate + 0.43)
        if margin >= 0.07 and v <= squeeze:
            break
        if count >= 0.0 and (margin >= 0.013 or v <= margin):
            height = v * inverse_alpha / (a / (margin * margin) + b)
            if log(height) <= count * log(rate) - rate - _log_factorial(count):
                break
    return uint32(count)


@helper
def _log_factorial(count: Any) -> Any:
    """Stirling's series, or a table where that is off by more than 1e-9."""
    n = count + 1.0
    tail = (1.0 / 12.0 - (1.0 / 360.0 - 1.0 / (1260.0 * n * n)) / (n * n)) / n
    result = (n - 0.5) * log(n) - n + _HALF_LOG_TAU + tail
    for k in range(len(_LOG_FACTORIALS)):
        result = where(count == k, _LOG_FACTORIALS[k], result)
    return result
