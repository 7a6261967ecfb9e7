"""Tests on the box in one slot of a node."""

from typing import Any

from treadle.geometry.walks import cell, cells
from treadle.stdlib.constants import INF
from treadle.stdlib.language import where
from treadle.stdlib.toolkit import helper
from treadle.types.aliases import vec3
from treadle.types.numbers import float32, int64

_LOWER, _UPPER = 0, 3  # rows
_ROUNDING = 1 + 2**-20  # more than rounding can move one end of a ray's span past the other


@helper
def larger(a: float, b: float) -> float:
    """One instruction, unlike `max`. It gives `b` if either is NaN."""
    return where(a > b, a, b)


@helper
def smaller(a: float, b: float) -> float:
    return where(a < b, a, b)


@helper
def overlaps(slot: Any, boxes: Any, low: vec3, high: vec3) -> bool:
    lower, upper = cells(boxes, _LOWER, slot), cells(boxes, _UPPER, slot)
    holds = True
    for axis in range(3):
        holds &= (lower[axis] <= high[axis]) & (low[axis] <= upper[axis])
    return holds


@helper
def least_distance_sq(slot: Any, boxes: Any, point: vec3) -> float:
    below, above = cells(boxes, _LOWER, slot) - point, point - cells(boxes, _UPPER, slot)
    x, y, z = [larger(0.0, larger(below[axis], above[axis])) for axis in range(3)]
    return x * x + y * y + z * z


@helper
def most_distance_sq(slot: Any, boxes: Any, point: vec3) -> Any:
    """Whether the slot has a box, and the squared distance to its furthest corner."""
    below, above = point - cells(boxes, _LOWER, slot), cells(boxes, _UPPER, slot) - point
    x, y, z = [larger(below[axis], above[axis]) for axis in range(3)]
    return x >= 0.0, x * x + y * y + z * z


@helper
def slabs_of(start: vec3, direction: vec3, radius: float) -> Any:
    """A ray as `ray_span` wants it, with `radius` added around each box.

    For each axis: the rate, then the row and the origin for the plane that the ray meets first, and for the other.
    """
    return [_slab(axis, start[axis], 1.0 / direction[axis], radius) for axis in range(3)]


@helper
def _slab(axis: int, start: float, rate: float, radius: float) -> Any:
    lower, upper = (int64(_LOWER + axis), start + radius), (int64(_UPPER + axis), start - radius)
    return rate, where(rate < 0.0, upper, lower), where(rate < 0.0, lower, upper)


@helper
def ray_span(slot: Any, boxes: Any, slabs: Any) -> Any:
    """Whether a ray meets the box, and the least t from 0.0 at which it does."""
    enters, leaves = float32(0.0), float32(INF)
    for rate, first, second in slabs:  # A ray that lies in a plane gives NaN, which limits nothing.
        enters = larger((cell(boxes, first[0], slot) - first[1]) * rate, enters)
        leaves = smaller((cell(boxes, second[0], slot) - second[1]) * rate, leaves)
    return enters <= leaves * _ROUNDING, enters
