"""Tests on the box in one slot of a node."""

from typing import Any

from treadle.geometry.trees.walks import cell, cells
from treadle.stdlib.constants import INF
from treadle.stdlib.language import where
from treadle.stdlib.scalar import copysign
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
def rates_of(direction: vec3) -> vec3:
    return vec3(*[1.0 / each for each in direction])


@helper
def ray_span(slot: Any, boxes: Any, start: vec3, rates: vec3, margin: Any = None) -> Any:
    """Whether a ray meets the box, grown by `margin`, and the least t from 0.0 at which it does."""
    enters, leaves = float32(0.0), float32(INF)
    for axis in range(3):
        flip = _UPPER * int64(rates[axis] < 0.0)
        near, far = [cell(boxes, axis + row, slot) - start[axis] for row in (flip, _UPPER - flip)]
        if margin is not None:
            near, far = near - copysign(margin, rates[axis]), far + copysign(margin, rates[axis])
        # A ray that lies in one of the planes gives NaN, which limits nothing.
        enters, leaves = larger(near * rates[axis], enters), smaller(far * rates[axis], leaves)
    return enters <= leaves * _ROUNDING, enters
