"""Closest points and rays on a `Mesh`, with gradients to the query and to the vertices."""

from typing import Any

from treadle.frontend.function import Function, register
from treadle.geometry.mesh import MeshRecord
from treadle.geometry.mesh_access import corners_of, interpolated
from treadle.geometry.trees import searches
from treadle.geometry.trees.triangles import (
    closest_on_triangle,
    furthest_on_triangle,
    ratio,
    ray_time,
    ray_weights,
    sheared,
    turned,
)
from treadle.geometry.trees.walks import bare, checked_root
from treadle.geometry.trees.winding import winding_number
from treadle.runtime.handles import record_of
from treadle.stdlib.constants import INF
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.norms import length, normalize
from treadle.stdlib.random import rand_init, randf
from treadle.stdlib.scalar import abs, max, min
from treadle.stdlib.toolkit import builtin, constant_part, helper, ref
from treadle.stdlib.traversals import data_of
from treadle.types.aliases import vec3
from treadle.types.numbers import float32, int32, uint64
from treadle.types.structs import Struct, struct

_ROUNDING = 2**-21  # of a point that is interpolated, relative to its coordinates


@struct
class MeshQueryPoint(Struct):
    """A point on a mesh: `mesh_eval_position(id, face, u, v)`. Every field is zero unless `result` is true."""

    result: bool
    sign: float  # -1 if the query is inside the mesh, 1 if it is outside, and 0 if that was not asked
    face: int
    u: float
    v: float


@struct
class MeshQueryRay(Struct):
    """Where a ray meets a mesh: `start + t * dir`. Every field is zero unless `result` is true."""

    result: bool
    sign: float  # positive on the front of the face, and negative on its back
    face: int
    t: float
    u: float
    v: float
    normal: vec3


def _also(outputs: Function[..., bool]) -> Any:
    """Makes a built-in of a query that returns a struct, and of its form with output arguments."""
    return lambda f: register(Function(f.__name__, *outputs._overloads, *helper(f)._overloads))


@helper
def _searchable(mesh: MeshRecord) -> Any:
    return bare(mesh.tree), data_of(mesh.triangles)


@helper
def _point_on(mesh: MeshRecord, face: int, locate: Any, point: vec3) -> MeshQueryPoint:
    found = MeshQueryPoint()
    if face >= 0:
        _, u, v = locate(point, *corners_of(mesh, mesh.points, face))
        found = MeshQueryPoint(True, 0.0, face, u, v)
    return found


@helper
def _closest(mesh: MeshRecord, point: vec3, max_dist: float) -> MeshQueryPoint:
    return _point_on(mesh, searches.closest_face(_searchable(mesh), point, max_dist), closest_on_triangle, point)


@helper
def _sign(is_inside: bool) -> float:
    return where(is_inside, float32(-1.0), float32(1.0))


@helper
def _give(found: MeshQueryPoint, inside: ref[float], face: ref[int], u: ref[float], v: ref[float]) -> bool:
    """A miss leaves the outputs as they were."""
    inside, face, u, v = where(found.result, (found.sign, found.face, found.u, found.v), (inside, face, u, v))
    return found.result


# ---- The forms with output arguments ----


@helper
def _point_into(
    id: uint64, point: vec3, max_dist: float, inside: ref[float], face: ref[int], bary_u: ref[float], bary_v: ref[float]
) -> bool:
    return _give(mesh_query_point(id, point, max_dist), inside, face, bary_u, bary_v)


@helper
def _no_sign_into(
    id: uint64, point: vec3, max_dist: float, face: ref[int], bary_u: ref[float], bary_v: ref[float]
) -> bool:
    return _give(mesh_query_point_no_sign(id, point, max_dist), 0.0, face, bary_u, bary_v)


@helper
def _furthest_into(
    id: uint64, point: vec3, min_dist: float, face: ref[int], bary_u: ref[float], bary_v: ref[float]
) -> bool:
    return _give(mesh_query_furthest_point_no_sign(id, point, min_dist), 0.0, face, bary_u, bary_v)


@helper
def _sign_normal_into(
    id: uint64, point: vec3, max_dist: float, inside: ref[float], face: ref[int], bary_u: ref[float],
    bary_v: ref[float], epsilon: float = 1e-3,
) -> bool:  # fmt: skip
    return _give(mesh_query_point_sign_normal(id, point, max_dist, epsilon), inside, face, bary_u, bary_v)


@helper
def _sign_parity_into(
    id: uint64, point: vec3, max_dist: float, inside: ref[float], face: ref[int], bary_u: ref[float],
    bary_v: ref[float], n_sample: int = 1, perturbation_scale: float = 0.1,
) -> bool:  # fmt: skip
    found = mesh_query_point_sign_parity(id, point, max_dist, n_sample, perturbation_scale)
    return _give(found, inside, face, bary_u, bary_v)


@helper
def _sign_winding_number_into(
    id: uint64, point: vec3, max_dist: float, inside: ref[float], face: ref[int], bary_u: ref[float],
    bary_v: ref[float], accuracy: float = 2.0, threshold: float = 0.5,
) -> bool:  # fmt: skip
    found = mesh_query_point_sign_winding_number(id, point, max_dist, accuracy, threshold)
    return _give(found, inside, face, bary_u, bary_v)


@helper
def _ray_into(
    id: uint64, start: vec3, dir: vec3, max_t: float, t: ref[float], bary_u: ref[float], bary_v: ref[float],
    sign: ref[float], normal: ref[vec3], face: ref[int], root: int = -1,
) -> bool:  # fmt: skip
    hit = mesh_query_ray(id, start, dir, max_t, root)
    given = (hit.t, hit.u, hit.v, hit.sign, hit.normal, hit.face)
    t, bary_u, bary_v, sign, normal, face = where(hit.result, given, (t, bary_u, bary_v, sign, normal, face))
    return hit.result


# ---- Points ----


@_also(_no_sign_into)
def mesh_query_point_no_sign(id: uint64, point: vec3, max_dist: float) -> MeshQueryPoint:
    """The closest point of a mesh, if it is nearer than `max_dist`. This is the fastest point query.

    With the outputs `face, bary_u, bary_v` after `max_dist`, it returns whether there is one.
    """
    return _closest(record_of(id, MeshRecord), point, max_dist)


@_also(_furthest_into)
def mesh_query_furthest_point_no_sign(id: uint64, point: vec3, min_dist: float) -> MeshQueryPoint:
    """The furthest point of a mesh, which is a vertex, if it is further than `min_dist`.

    With the outputs `face, bary_u, bary_v` after `min_dist`, it returns whether there is one.
    """
    mesh = record_of(id, MeshRecord)
    return _point_on(mesh, searches.furthest_face(_searchable(mesh), point, min_dist), furthest_on_triangle, point)


@_also(_point_into)
def mesh_query_point(id: uint64, point: vec3, max_dist: float) -> MeshQueryPoint:
    """The closest point of a mesh, if it is nearer than `max_dist`, and whether `point` is inside.

    It is inside if two of the rays along +x, +y and +z first meet the back of a face. With the outputs
    `inside, face, bary_u, bary_v` after `max_dist`, this and the other signed queries return whether there is a point.
    """
    mesh = record_of(id, MeshRecord)
    found = _closest(mesh, point, max_dist)
    if found.result:
        found.sign = _sign(searches.is_inside_by_rays(_searchable(mesh), point))
    return found


@_also(_sign_normal_into)
def mesh_query_point_sign_normal(id: uint64, point: vec3, max_dist: float, epsilon: float = 1e-3) -> MeshQueryPoint:
    """Like `mesh_query_point`, but the sign comes from the angle-weighted normal at the closest point.

    That is quicker, and right for a closed mesh that does not cut itself. It bridges cracks of up to `epsilon`
    times the closest face's mean edge.
    """
    mesh = record_of(id, MeshRecord)
    found = _closest(mesh, point, max_dist)
    if found.result:
        corners, u, v, query = constant_part((corners_of(mesh, mesh.points, found.face), found.u, found.v, point))
        a, b, c = corners
        closest, normal = interpolated(corners, u, v), cross(b - a, c - a)
        if min(vec3(u, v, 1.0 - u - v)) <= _ROUNDING:
            reach = _ROUNDING * max(abs(a) + abs(b) + abs(c))
            normal, faces = searches.pseudo_normal(_searchable(mesh), closest, reach)
            if faces < 2:  # Reaching further at once would take in the far side of a thin spike.
                reach += epsilon * (length(b - a) + length(c - b) + length(a - c)) / 3.0
                normal, faces = searches.pseudo_normal(_searchable(mesh), closest, reach)
        found.sign = _sign(dot(normal, query - closest) <= 0.0)
    return found


@_also(_sign_parity_into)
def mesh_query_point_sign_parity(
    id: uint64, point: vec3, max_dist: float, n_sample: int = 1, perturbation_scale: float = 0.1
) -> MeshQueryPoint:
    """Like `mesh_query_point`, but inside means that half of `n_sample` rays cross an odd number of faces.

    The faces may be wound either way. The rays go along (1, 1, 1), plus fixed offsets of up to `perturbation_scale`.
    """
    mesh = record_of(id, MeshRecord)
    found = _closest(mesh, point, max_dist)
    if found.result:
        state, odd = rand_init(0), int32(0)
        for _ in range(n_sample):
            direction = vec3(*[1.0 + perturbation_scale * randf(state, -1.0, 1.0) for _ in range(3)])
            odd += searches.count_crossings(_searchable(mesh), 0, searches.aim(point, direction, INF)) & 1
        found.sign = _sign(odd >= n_sample - odd)
    return found


@_also(_sign_winding_number_into)
def mesh_query_point_sign_winding_number(
    id: uint64, point: vec3, max_dist: float, accuracy: float = 2.0, threshold: float = 0.5
) -> MeshQueryPoint:
    """Like `mesh_query_point`, but inside means a winding number above `threshold`, which suits meshes with holes.

    Parts of the mesh that are `accuracy` times their radius away are approximated. A mesh that was made without
    `support_winding_number` gets the sign of `mesh_query_point`.
    """
    mesh = record_of(id, MeshRecord)
    found = _closest(mesh, point, max_dist)
    if found.result:
        if mesh.moments:
            found.sign = _sign(winding_number(_searchable(mesh), data_of(mesh.moments), point, accuracy) > threshold)
        else:
            found.sign = _sign(searches.is_inside_by_rays(_searchable(mesh), point))
    return found


# ---- Rays ----


@_also(_ray_into)
def mesh_query_ray(id: uint64, start: vec3, dir: vec3, max_t: float, root: int = -1) -> MeshQueryRay:
    """The first hit of `start + t * dir` on a mesh, for `0 <= t < max_t`. No ray slips between neighbouring faces.

    `root` limits it to a group. With the outputs `t, bary_u, bary_v, sign, normal, face` after `max_t`, it returns
    whether there is a hit.
    """
    mesh, hit = record_of(id, MeshRecord), MeshQueryRay()
    ray = searches.aim(start, dir, max_t)
    face = searches.first_face_hit(_searchable(mesh), checked_root(mesh.tree, root), ray)
    if face >= 0:
        a, b, c = corners_of(mesh, mesh.points, face)
        axis, frame = ray[2:]
        seen = [sheared(turned(corner, axis), frame) for corner in (a, b, c)]
        weights = ray_weights(*seen)
        area = weights[0] + weights[1] + weights[2]
        u, v = ratio(weights[0], area), ratio(weights[1], area)
        sign = where(turned(dir, axis)[2] < 0.0, area, -area)  # A ray that runs down its axis sees the face mirrored.
        hit = MeshQueryRay(True, sign, face, ray_time(weights, *seen), u, v, normalize(cross(b - a, c - a)))
    return hit


@builtin
def mesh_query_ray_anyhit(id: uint64, start: vec3, dir: vec3, max_t: float, root: int = -1) -> bool:
    """Whether `mesh_query_ray` would hit. It stops at the first face that it finds."""
    mesh = record_of(id, MeshRecord)
    return searches.is_any_face_hit(_searchable(mesh), checked_root(mesh.tree, root), searches.aim(start, dir, max_t))


@builtin
def mesh_query_ray_count_intersections(id: uint64, start: vec3, dir: vec3, root: int = -1) -> int:
    """How many faces a ray crosses for `t >= 0`. Passing through a shared edge or vertex counts once."""
    mesh = record_of(id, MeshRecord)
    return searches.count_crossings(_searchable(mesh), checked_root(mesh.tree, root), searches.aim(start, dir, INF))
