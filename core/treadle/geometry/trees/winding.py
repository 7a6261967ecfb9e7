"""Winding numbers, after Barill and others, "Fast Winding Numbers for Soups and Clouds" (2018).

Each slot has the moments of the surface under it: its area, its centroid, the integral of its normal, and that of
(x - centroid) times the normal, of which only the symmetric part matters. Far slots are summed by those alone.
"""

from typing import Any

from treadle.geometry.trees.boxes import most_distance_sq
from treadle.geometry.trees.tree import WIDTH, Moments
from treadle.geometry.trees.triangles import corners_in, leaf_at, ratio
from treadle.geometry.trees.walks import boxes_of, cell, cells, cursor_at, first_leaf, next_leaf
from treadle.stdlib.constants import PI
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot, total
from treadle.stdlib.norms import length, length_sq
from treadle.stdlib.scalar import sqrt
from treadle.stdlib.toolkit import Static, components, helper
from treadle.stdlib.traversals import advance, sweep, traversal
from treadle.stdlib.trigonometry import atan2
from treadle.types.aliases import vec3
from treadle.types.numbers import float32, int32

_AREA, _CENTROID, _NORMAL, _SQUARES, _PRODUCTS = 0, 1, 4, 7, 10  # rows
_MOMENTS_SIZE = Moments._size_


@helper
def _squares(a: vec3, b: vec3) -> vec3:
    """The diagonal of `outer(a, b)`."""
    return vec3(*[a[axis] * b[axis] for axis in range(3)])


@helper
def _products(a: vec3, b: vec3) -> vec3:
    """The sums of its opposite entries."""
    return vec3(*[a[i] * b[j] + a[j] * b[i] for i, j in ((0, 1), (1, 2), (2, 0))])


@helper
def moments_of_triangle(a: vec3, b: vec3, c: vec3) -> Any:
    normal = 0.5 * cross(b - a, c - a)
    moments = (length(normal), *((a + b + c) / 3.0), *normal, *vec3(), *vec3())
    return [where(moments[_AREA] > 0.0, each, 0.0) for each in moments]


@helper
def _triple(values: Any, row: Static[int], slot: Static[int]) -> vec3:
    return vec3(*[values[WIDTH * (row + axis) + slot] for axis in range(3)])


@helper
def moments_of_node(node: Moments) -> Any:
    moments = components(node)  # Indexing the matrix would take far longer to compile.
    area = total(moments[:WIDTH])
    centroid, normal, squares, products = vec3(), vec3(), vec3(), vec3()
    for slot in range(WIDTH):
        centroid += ratio(moments[slot], area) * _triple(moments, _CENTROID, slot)
    for slot in range(WIDTH):
        shift, own = _triple(moments, _CENTROID, slot) - centroid, _triple(moments, _NORMAL, slot)
        normal += own
        squares += _triple(moments, _SQUARES, slot) + _squares(shift, own)
        products += _triple(moments, _PRODUCTS, slot) + _products(shift, own)
    return (area, *centroid, *normal, *squares, *products)


@traversal
def winding_number(mesh: Any, moments: Any, point: vec3, accuracy: float) -> float:
    """A slot is far if it is more than `accuracy` times its radius away."""
    tree, triangles = mesh
    probe = (tree, triangles, moments, point, accuracy * accuracy)
    _, angle = next_leaf(tree, cursor_at(0), _add_node, probe, float32(0.0))  # No leaf wants a slot, so it ends.
    return angle / (4 * PI)


@helper
def _add_node(node: int, probe: Any, angle: float) -> Any:
    tree, triangles, moments, point, accuracy_sq = probe
    leaf, near, part = node - first_leaf(tree), int32(0), float32(0.0)
    if leaf >= 0:
        part = sweep(WIDTH, "add", _solid_angle, leaf_at(triangles, leaf), point)
    else:
        own = advance(moments, node, _MOMENTS_SIZE)
        near, part = sweep(WIDTH, "bits add", _far_angle, boxes_of(tree, node), own, point, accuracy_sq)
    return near, angle + part


@helper
def _solid_angle(slot: Any, leaf: Any, point: vec3) -> float:
    """By van Oosterom and Strackee's formula."""
    a, b, c = [corner - point for corner in corners_in(slot, leaf)]
    la, lb, lc = length(a), length(b), length(c)
    volume = dot(a, cross(b - a, c - a))
    angle = 2.0 * atan2(volume, la * lb * lc + dot(a, b) * lc + dot(b, c) * la + dot(c, a) * lb)
    return where((volume != 0.0) & (angle == angle), angle, 0.0)


@helper
def _far_angle(slot: Any, boxes: Any, moments: Any, point: vec3, accuracy_sq: float) -> Any:
    """Whether the slot must be opened, and otherwise its solid angle."""
    centroid, squares = cells(moments, _CENTROID, slot), cells(moments, _SQUARES, slot)
    distance_sq = length_sq(centroid - point)
    has_area = cell(moments, _AREA, slot) > 0.0
    is_far = distance_sq > accuracy_sq * most_distance_sq(slot, boxes, centroid)[1]
    nearness = 1.0 / sqrt(distance_sq)
    way = (centroid - point) * nearness
    spread = dot(squares, _squares(way, way)) + 0.5 * dot(cells(moments, _PRODUCTS, slot), _products(way, way))
    correction = squares[0] + squares[1] + squares[2] - 3.0 * spread
    angle = (dot(cells(moments, _NORMAL, slot), way) + correction * nearness) * nearness * nearness
    return has_area & (not is_far), where(has_area & is_far, angle, 0.0)
