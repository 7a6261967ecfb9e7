"""Iterators over the boxes of a `Bvh`, or the faces of a `Mesh`, that touch a shape."""

from typing import Any

from treadle.frontend.iterators import iterates
from treadle.geometry.bvh import BvhRecord
from treadle.geometry.mesh import MeshRecord
from treadle.geometry.trees.boxes import least_distance_sq, overlaps, rates_of, ray_span
from treadle.geometry.trees.tree import WIDTH, Tree
from treadle.geometry.trees.triangles import closest_on_triangle, corners_in, leaf_at
from treadle.geometry.trees.walks import (
    Cursor,
    bare,
    boxes_of,
    checked_root,
    cursor_at,
    first_leaf,
    has_ended,
    has_slots,
    link,
    next_leaf,
    node_of,
    root_of_group,
    take_slot,
)
from treadle.runtime.handles import record_of
from treadle.stdlib.constants import INF
from treadle.stdlib.language import where
from treadle.stdlib.scalar import isfinite, max
from treadle.stdlib.toolkit import builtin, constant_part, helper, nondifferentiable, ref
from treadle.stdlib.traversals import data_of, sweep, traversal
from treadle.types.aliases import vec3
from treadle.types.numbers import int32, int64, uint64
from treadle.types.structs import Struct, struct

_BOX, _SPHERE, _RAY = range(3)


@struct
class _Shape(Struct):
    kind: int
    point: vec3  # the lower corner, the centre or the start
    other: vec3  # the upper corner or the direction
    radius: float


@struct
class BvhQuery(Struct):
    """How far a query of a `Bvh` has come. Loop over it with `for`, or pass it to `bvh_query_next`."""

    _id: uint64
    _shape: _Shape
    _cursor: Cursor


@struct
class MeshQuery(Struct):
    """How far a query of a `Mesh` has come. Loop over it with `for`, or pass it to `mesh_query_next`."""

    _id: uint64
    _shape: _Shape
    _cursor: Cursor


MeshQueryAABB = MeshQuery


@helper
def _begin(query_type: type, id: uint64, tree: Tree, root: int, shape: _Shape) -> Any:
    can_touch = (shape.kind == _BOX) | (isfinite(shape.point) & isfinite(shape.other))
    shape.radius = max(shape.radius, 0.0)
    return query_type(id, constant_part(shape), where(can_touch, cursor_at(checked_root(tree, root)), Cursor()))


@helper
def _is_in_sphere(slot: Any, boxes: Any, shape: _Shape) -> bool:
    return least_distance_sq(slot, boxes, shape.point) <= shape.radius * shape.radius


@helper
def _is_on_ray(slot: Any, boxes: Any, ray: Any, max_dist: float) -> bool:
    is_met, t = ray_span(slot, boxes, *ray)
    return is_met & (t <= max_dist) & (t < INF)


@helper
def _open(node: int, probe: Any, state: int) -> Any:
    """`triangles` is an empty tuple for a Bvh, and `ray` for a Mesh, so that each compiles only its own tests."""
    tree, triangles, shape, ray, max_dist = probe
    boxes, wanted = boxes_of(tree, node), int32(0)
    if shape.kind == _BOX:
        wanted = sweep(WIDTH, "bits", overlaps, boxes, shape.point, shape.other)
    elif len(ray) and shape.kind == _RAY:
        wanted = sweep(WIDTH, "bits", _is_on_ray, boxes, ray, max_dist)
    elif len(triangles) and node >= first_leaf(tree):
        wanted = sweep(WIDTH, "bits", _is_face_in_sphere, leaf_at(triangles[0], node - first_leaf(tree)), shape)
    else:
        wanted = sweep(WIDTH, "bits", _is_in_sphere, boxes, shape)
    return wanted, state


@helper
def _is_face_in_sphere(slot: Any, leaf: Any, shape: _Shape) -> bool:
    return closest_on_triangle(shape.point, *corners_in(slot, leaf))[0] <= shape.radius * shape.radius


@helper
def _ray_of(shape: _Shape) -> Any:
    return shape.point, rates_of(shape.other), shape.radius


@traversal
def _next_leaf_of_boxes(tree: Any, shape: _Shape, cursor: Cursor, max_dist: float) -> Cursor:
    return next_leaf(tree, cursor, _open, (tree, (), shape, _ray_of(shape), max_dist), 0)[0]


@traversal
def _next_leaf_of_faces(tree: Any, triangles: Any, shape: _Shape, cursor: Cursor) -> Cursor:
    return next_leaf(tree, cursor, _open, (tree, (triangles,), shape, (), 0.0), 0)[0]


# The rest of a leaf's items take no call.


@nondifferentiable
def _next_box(tree: Any, shape: _Shape, cursor: Cursor, max_dist: float) -> Any:
    item = int32(-1)
    while (item < 0) & (not has_ended(cursor)):
        if not has_slots(tree, cursor):
            cursor = _next_leaf_of_boxes(tree, shape, cursor, max_dist)
        if has_slots(tree, cursor):
            cursor, slot = take_slot(cursor)
            item = link(tree, cursor.node, slot)
            if (shape.kind == _RAY) & (max_dist != INF):  # It may have shrunk since the leaf was opened.
                item = where(_is_on_ray(int64(slot), boxes_of(tree, cursor.node), _ray_of(shape), max_dist), item, -1)
    return cursor, item


@nondifferentiable
def _next_face(tree: Any, triangles: Any, shape: _Shape, cursor: Cursor) -> Any:
    face = int32(-1)
    while (face < 0) & (not has_ended(cursor)):
        if not has_slots(tree, cursor):
            cursor = _next_leaf_of_faces(tree, triangles, shape, cursor)
        if has_slots(tree, cursor):
            cursor, slot = take_slot(cursor)
            face = link(tree, cursor.node, slot)
    return cursor, face


@builtin
def bvh_query_aabb(id: uint64, low: vec3, high: vec3, root: int = -1) -> BvhQuery:
    """The boxes that overlap or touch the box from `low` to `high`. `root` limits it to a group."""
    return _begin(BvhQuery, id, record_of(id, BvhRecord).tree, root, _Shape(_BOX, low, high, 0.0))


@builtin
def bvh_query_sphere(id: uint64, center: vec3, radius: float, root: int = -1) -> BvhQuery:
    """The boxes that are within `radius` of `center`."""
    return _begin(BvhQuery, id, record_of(id, BvhRecord).tree, root, _Shape(_SPHERE, center, vec3(), radius))


@builtin
def bvh_query_ray(id: uint64, start: vec3, dir: vec3, root: int = -1) -> BvhQuery:
    """The boxes that `start + t * dir` meets for `t >= 0`, in no particular order."""
    return bvh_query_capsule(id, start, dir, 0.0, root)


@builtin
def bvh_query_capsule(id: uint64, start: vec3, dir: vec3, radius: float, root: int = -1) -> BvhQuery:
    """Like `bvh_query_ray`, with each box grown by `radius` on every side."""
    return _begin(BvhQuery, id, record_of(id, BvhRecord).tree, root, _Shape(_RAY, start, dir, radius))


@iterates(BvhQuery)
@builtin
def bvh_query_next(query: ref[BvhQuery], index: ref[int], max_dist: float = INF) -> bool:
    """Sets `index` to the next box of a query, and returns whether there was one.

    A ray skips the boxes that it meets after `t = max_dist`, which may shrink from call to call.
    """
    tree = record_of(query._id, BvhRecord).tree
    checked_root(tree, node_of(query._cursor))  # A query can be stored, and outlive a rebuild.
    query._cursor, item = _next_box(bare(tree), query._shape, query._cursor, max_dist)
    index = where(item >= 0, item, index)
    return item >= 0


@builtin
def bvh_get_group_root(id: uint64, group: int) -> int:
    """The `root` that limits a query to one of a tree's `groups`, or -1 if there is no such group."""
    return root_of_group(record_of(id, BvhRecord).tree, group)


@builtin
def mesh_query_aabb(id: uint64, low: vec3, high: vec3) -> MeshQuery:
    """The faces whose bounding boxes overlap or touch the box from `low` to `high`."""
    return _begin(MeshQuery, id, record_of(id, MeshRecord).tree, -1, _Shape(_BOX, low, high, 0.0))


@builtin
def mesh_query_sphere(id: uint64, center: vec3, radius: float) -> MeshQuery:
    """The faces that come within `radius` of `center`."""
    return _begin(MeshQuery, id, record_of(id, MeshRecord).tree, -1, _Shape(_SPHERE, center, vec3(), radius))


@iterates(MeshQuery)
@builtin
def mesh_query_next(query: ref[MeshQuery], index: ref[int]) -> bool:
    """Sets `index` to the next face of a query, and returns whether there was one."""
    mesh = record_of(query._id, MeshRecord)
    checked_root(mesh.tree, node_of(query._cursor))
    query._cursor, face = _next_face(bare(mesh.tree), data_of(mesh.triangles), query._shape, query._cursor)
    index = where(face >= 0, face, index)
    return face >= 0


@builtin
def mesh_query_aabb_next(query: ref[MeshQuery], index: ref[int]) -> bool:
    """Another name for `mesh_query_next`."""
    return mesh_query_next(query, index)
