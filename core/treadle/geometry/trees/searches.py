"""Searches of a mesh's tree. They give faces and signs, which have no derivatives.

Each takes the mesh as `(bare(tree), data_of(triangles))`, and so sees the vertices as they were at the last refit.
A *probe* is what a walk hands to its tests: the triangles, then the query.
"""

from typing import Any

from treadle.geometry.trees.boxes import least_distance_sq, most_distance_sq, rates_of, ray_span
from treadle.geometry.trees.tree import WIDTH
from treadle.geometry.trees.triangles import (
    closest_on_triangle,
    corners_in,
    frame_of,
    furthest_on_triangle,
    is_crossed,
    is_hit,
    leaf_at,
    main_axis,
    ray_time,
    ray_weights,
    sheared_corners_in,
    turned_rows,
)
from treadle.geometry.trees.walks import NEVER, best_first, best_in_leaf, item_at, rank_of
from treadle.stdlib.constants import INF, PI
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.norms import length, length_sq, normalize
from treadle.stdlib.scalar import abs, isfinite
from treadle.stdlib.toolkit import helper, primitive
from treadle.stdlib.traversals import sweep, traversal
from treadle.stdlib.trigonometry import atan2
from treadle.types.aliases import vec3
from treadle.types.numbers import float32, int32, int64

_STOP = -1  # a bound that nothing meets
_INFINITE = 0x7F800000  # the rank of infinity


# ---- Points ----


@traversal
def closest_face(mesh: Any, point: vec3, max_dist: float) -> int:
    bound = where(isfinite(point) & (max_dist > 0.0), rank_of(max_dist * max_dist), _STOP)
    tree, triangles = mesh
    return item_at(tree, best_first(tree, 0, bound, _near_box, _visit_closest, (triangles, point), int32(-1)))


@helper
def _near_box(slot: Any, boxes: Any, probe: Any) -> Any:
    distance = least_distance_sq(slot, boxes, probe[1])
    return distance < INF, rank_of(distance)


@helper
def _visit_closest(leaf: int, bound: int, probe: Any, best: int) -> Any:
    return best_in_leaf(_near_triangle, leaf_at(probe[0], leaf), leaf, bound, probe[1], best)


@helper
def _near_triangle(slot: Any, leaf: Any, point: vec3) -> int:
    return rank_of(abs(closest_on_triangle(point, *corners_in(slot, leaf))[0]))  # NaN ranks after infinity.


@traversal
def furthest_face(mesh: Any, point: vec3, min_dist: float) -> int:
    bound = where(min_dist < 0.0, _INFINITE + 1, _INFINITE - rank_of(min_dist * min_dist))
    bound = where(isfinite(point) & (min_dist == min_dist), bound, _STOP)
    tree, triangles = mesh
    return item_at(tree, best_first(tree, 0, bound, _far_box, _visit_furthest, (triangles, point), int32(-1)))


@helper
def _far_box(slot: Any, boxes: Any, probe: Any) -> Any:
    exists, distance = most_distance_sq(slot, boxes, probe[1])
    return exists & (distance >= 0.0), _INFINITE - rank_of(distance)


@helper
def _visit_furthest(leaf: int, bound: int, probe: Any, best: int) -> Any:
    return best_in_leaf(_far_triangle, leaf_at(probe[0], leaf), leaf, bound, probe[1], best)


@helper
def _far_triangle(slot: Any, leaf: Any, point: vec3) -> int:
    distance = furthest_on_triangle(point, *corners_in(slot, leaf))[0]
    return where(distance >= 0.0, _INFINITE - rank_of(distance), NEVER)


@traversal
def pseudo_normal(mesh: Any, point: vec3, reach: float) -> Any:
    """For the faces within `reach` of a point: the sum of their normals, each times its angle there, and how many."""
    bound = where(isfinite(point) & isfinite(reach), rank_of(reach * reach), _STOP)
    tree, triangles = mesh
    return best_first(tree, 0, bound, _near_box, _visit_normals, (triangles, point, reach * reach), (vec3(), int32(0)))


@helper
def _visit_normals(leaf: int, bound: int, probe: Any, sums: Any) -> Any:
    (triangles, point, reach_sq), (normal, count) = probe, sums
    near, x, y, z = sweep(WIDTH, "bits add add add", _weighted_normal, leaf_at(triangles, leaf), point, reach_sq)
    return bound, (normal + vec3(x, y, z), count + primitive("popcount", near))


@helper
def _weighted_normal(slot: Any, leaf: Any, point: vec3, reach_sq: float) -> Any:
    a, b, c = corners_in(slot, leaf)
    normal = cross(b - a, c - a)
    nearest = (length_sq(a - point), dot(b - a, c - a))
    for corner, cosine in ((b, dot(c - b, a - b)), (c, dot(a - c, b - c))):
        nearest = where(length_sq(corner - point) < nearest[0], (length_sq(corner - point), cosine), nearest)
    angle = where(nearest[0] <= reach_sq, atan2(length(normal), nearest[1]), PI)
    is_near = closest_on_triangle(point, a, b, c)[0] <= reach_sq
    return is_near & (length_sq(normal) > 0.0), *where(is_near, angle * normalize(normal), vec3())


# ---- Rays ----


@helper
def aim(start: vec3, direction: vec3, max_t: float) -> Any:
    """A ray as the searches want it. A whole gang can work this out at once, before its threads part."""
    axis = main_axis(direction)
    bound = where(isfinite(start) & isfinite(direction) & (max_t > 0.0), rank_of(max_t), _STOP)
    return bound, (start, rates_of(direction)), axis, frame_of(start, direction, axis)


@helper
def _cast(mesh: Any, root: int, ray: Any, visit: Any, state: Any) -> Any:
    (tree, triangles), (bound, line, axis, frame) = mesh, ray
    return best_first(tree, root, bound, _ray_box, visit, (triangles, line, turned_rows(axis), frame), state)


@helper
def _ray_box(slot: Any, boxes: Any, probe: Any) -> Any:
    is_met, t = ray_span(slot, boxes, *probe[1])
    return is_met, rank_of(t)


@helper
def _ray_triangle(slot: Any, leaf: Any, probe: Any) -> int:
    rows, frame = probe[2:]
    corners = sheared_corners_in(slot, leaf, rows, frame)
    weights = ray_weights(*corners)
    t = ray_time(weights, *corners)
    return where(is_hit(weights) & (t >= 0.0), rank_of(abs(t)), NEVER)


@traversal
def first_face_hit(mesh: Any, root: int, ray: Any) -> int:
    return item_at(mesh[0], _cast(mesh, root, ray, _visit_first, int32(-1)))


@helper
def _visit_first(leaf: int, bound: int, probe: Any, best: int) -> Any:
    return best_in_leaf(_ray_triangle, leaf_at(probe[0], leaf), leaf, bound, probe, best)


@traversal
def is_any_face_hit(mesh: Any, root: int, ray: Any) -> bool:
    return _cast(mesh, root, ray, _visit_any, False)


@helper
def _visit_any(leaf: int, bound: int, probe: Any, was_hit: bool) -> Any:
    hits = sweep(WIDTH, "bits", _is_hit_before, leaf_at(probe[0], leaf), probe, bound) != 0
    return where(hits, _STOP, bound), was_hit | hits


@helper
def _is_hit_before(slot: Any, leaf: Any, probe: Any, bound: int) -> bool:
    return _ray_triangle(slot, leaf, probe) < bound


@traversal
def count_crossings(mesh: Any, root: int, ray: Any) -> int:
    return _cast(mesh, root, ray, _visit_all, int32(0))


@helper
def _visit_all(leaf: int, bound: int, probe: Any, count: int) -> Any:
    return bound, count + primitive("popcount", sweep(WIDTH, "bits", _crosses, leaf_at(probe[0], leaf), probe))


@helper
def _crosses(slot: Any, leaf: Any, probe: Any) -> bool:
    rows, frame = probe[2:]
    corners = sheared_corners_in(slot, leaf, rows, frame)
    weights = ray_weights(*corners)
    return is_crossed(weights, *corners) & (ray_time(weights, *corners) >= 0.0)


@traversal
def is_inside_by_rays(mesh: Any, point: vec3) -> bool:
    """Whether two of the rays along +x, +y and +z first meet the back of a face."""
    axis, backs = int32(0), int32(0)
    while (backs < 2) & (axis - backs < 2):
        direction = vec3(*[float32(axis == each) for each in range(3)])
        place = _cast(mesh, 0, aim(point, direction, INF), _visit_first, int32(-1))
        if place >= 0:
            a, b, c = corners_in(int64(place % WIDTH), leaf_at(mesh[1], place // WIDTH))
            backs += int32(dot(cross(b - a, c - a), direction) > 0.0)
        axis += 1
    return backs >= 2
