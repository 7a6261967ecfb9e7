"""Points and rays against one triangle. None branches, so a leaf's eight run side by side.

A search and the differentiable evaluation after it use the same function, so they agree.
"""

from typing import Any

from treadle.geometry.trees.boxes import larger, smaller
from treadle.geometry.trees.tree import Triangles
from treadle.geometry.trees.walks import cell, cells
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.norms import length_sq
from treadle.stdlib.scalar import abs
from treadle.stdlib.toolkit import helper, primitive
from treadle.stdlib.traversals import advance
from treadle.types.aliases import vec3
from treadle.types.numbers import float32, int64

_TRIANGLES_SIZE = Triangles._size_
_ROUNDING = 1 + 2**-20


@helper
def leaf_at(triangles: Any, leaf: int) -> Any:
    return advance(triangles, leaf, _TRIANGLES_SIZE)


@helper
def corners_in(slot: Any, leaf: Any) -> Any:
    return [cells(leaf, row, slot) for row in range(0, 9, 3)]


@helper
def ratio(a: Any, b: Any) -> Any:
    """`a / b`, with no infinity in the result or its derivative where `b` is zero."""
    return a / where(b != 0.0, b, type(b)(1.0))


@helper
def _on_segment(point: vec3, edge: vec3) -> Any:
    """How far along an edge from the origin its closest point is, and the squared distance to that."""
    along = smaller(larger(ratio(dot(point, edge), length_sq(edge)), 0.0), 1.0)
    return along, length_sq(point - along * edge)


@helper
def closest_on_triangle(point: vec3, a: vec3, b: vec3, c: vec3) -> Any:
    """The squared distance to the closest point, and its weights for `a` and `b`.

    Every candidate is a point of the triangle, so a degenerate one needs no special case: an edge wins.
    """
    ab, ac, ap, zero = b - a, c - a, point - a, float32(0.0)
    along, distance = _on_segment(ap, ab)
    best = (distance, 1.0 - along, along)
    along, distance = _on_segment(ap, ac)
    best = where(distance < best[0], (distance, 1.0 - along, zero), best)
    along, distance = _on_segment(point - b, c - b)
    best = where(distance < best[0], (distance, zero, 1.0 - along), best)

    normal = cross(ab, ac)
    size, across = length_sq(normal), cross(normal, ap)
    v, w = ratio(dot(across, ac), size), ratio(-dot(across, ab), size)
    u, distance = 1.0 - v - w, length_sq(ap - v * ab - w * ac)
    is_inside = (size > 0.0) & (smaller(smaller(u, v), w) >= 0.0) & (distance <= best[0] * _ROUNDING)
    return where(is_inside, (distance, u, v), best)


@helper
def furthest_on_triangle(point: vec3, a: vec3, b: vec3, c: vec3) -> Any:
    one, zero = float32(1.0), float32(0.0)
    best = (length_sq(a - point), one, zero)
    for other in ((length_sq(b - point), zero, one), (length_sq(c - point), zero, zero)):
        best = where(other[0] > best[0], other, best)
    return best


# ---- Rays, after Woop, Benthin and Wald, "Watertight Ray/Triangle Intersection" (2013) ----
# Space is turned and sheared so that the ray is the z axis. Two triangles then agree exactly on which side of
# the edge that they share it passes, so no ray slips between them.


@helper
def main_axis(direction: vec3) -> int:
    x, y, z = [abs(each) for each in direction]
    return where((x > y) & (x > z), 0, where(y > z, 1, 2))


@helper
def turned(v: vec3, axis: int) -> vec3:
    """`v` with its coordinates in rotation, so that `axis` is last."""
    return where(axis == 0, vec3(v[1], v[2], v[0]), where(axis == 1, vec3(v[2], v[0], v[1]), v))


@helper
def frame_of(start: vec3, direction: vec3, axis: int) -> Any:
    """The ray's origin and shear, once turned."""
    x, y, z = turned(direction, axis)
    return turned(start, axis), vec3(x / z, y / z, 1.0 / z)


@helper
def sheared(corner: vec3, frame: Any) -> vec3:
    """A turned corner as the ray sees it. Its z is the ray's t."""
    start, shear = frame
    x, y, z = corner - start
    return vec3(x - shear[0] * z, y - shear[1] * z, shear[2] * z)


@helper
def turned_rows(axis: int) -> Any:
    return [int64(row) for row in (where(axis == 2, 0, axis + 1), where(axis == 0, 2, axis - 1), axis)]


@helper
def sheared_corners_in(slot: Any, leaf: Any, rows: Any, frame: Any) -> Any:
    """Reading the rows in another order turns the corners for free."""
    return [sheared(vec3(*[cell(leaf, first + row, slot) for row in rows]), frame) for first in range(0, 9, 3)]


@helper
def _edge_function(p: vec3, q: vec3) -> float:
    """By Kahan's difference of products, which keeps its precision where they cancel, as on a long thin triangle."""
    product = p[1] * q[0]
    return primitive("fma", p[0], q[1], -product) + primitive("fma", -p[1], q[0], product)


@helper
def ray_weights(a: vec3, b: vec3, c: vec3) -> Any:
    """The barycentric weights of the ray in a sheared triangle, not yet divided by their sum. Their signs are exact."""
    return _edge_function(b, c), _edge_function(c, a), _edge_function(a, b)


@helper
def ray_time(weights: Any, a: vec3, b: vec3, c: vec3) -> float:
    """NaN for a triangle that the ray sees edge-on."""
    u, v, w = weights
    return (u * a[2] + v * b[2] + w * c[2]) / (u + v + w)


@helper
def is_hit(weights: Any) -> bool:
    """Edges and corners count."""
    u, v, w = weights
    return (smaller(smaller(u, v), w) >= 0.0) | (larger(larger(u, v), w) <= 0.0)


@helper
def is_crossed(weights: Any, a: vec3, b: vec3, c: vec3) -> bool:
    """Like `is_hit` for a ray that is moved aside by an infinitesimal, so that it meets no edge or corner."""
    u, v, w = _moved(weights[0], b, c), _moved(weights[1], c, a), _moved(weights[2], a, b)
    return ((u > 0.0) & (v > 0.0) & (w > 0.0)) | ((u < 0.0) & (v < 0.0) & (w < 0.0))


@helper
def _moved(weight: float, p: vec3, q: vec3) -> float:
    return where(weight != 0.0, weight, where(p[1] != q[1], p[1] - q[1], q[0] - p[0]))
