"""Tests between two edges or two triangles."""

from typing import Any

from treadle.geometry.trees.triangles import ratio
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.norms import length, length_sq
from treadle.stdlib.scalar import abs, clamp, max, min
from treadle.stdlib.toolkit import FloatVector3, builtin, helper
from treadle.types.aliases import vec3, vec3d
from treadle.types.numbers import int32

_ROUNDING = 2**-50  # A smaller gap, as between coplanar triangles along their normal, may be only an error.


@builtin
def closest_point_edge_edge(p1: vec3, q1: vec3, p2: vec3, q2: vec3, epsilon: float) -> vec3:
    """`(s, t, d)`, where `p1 + s * (q1 - p1)` and `p2 + t * (q2 - p2)` are the closest points of two edges, `d` apart.

    An edge whose squared length is at most `epsilon` counts as its first point.
    """
    first, second = [where(length_sq(edge) > epsilon, edge, vec3()) for edge in (q1 - p1, q2 - p2)]
    gap, normal = p2 - p1, cross(first, second)  # Cross products cancel less than dot products for near parallels.
    s = clamp(ratio(dot(cross(gap, second), normal), length_sq(normal)), 0.0, 1.0)
    t = clamp(ratio(dot(s * first - gap, second), length_sq(second)), 0.0, 1.0)
    if (t == 0.0) | (t == 1.0):
        s = clamp(ratio(dot(t * second + gap, first), length_sq(first)), 0.0, 1.0)
    return vec3(s, t, length(gap + t * second - s * first))


@builtin
def intersect_tri_tri(
    v0: FloatVector3, v1: FloatVector3, v2: FloatVector3, u0: FloatVector3, u1: FloatVector3, u2: FloatVector3
) -> int:
    """1 if two triangles have a point in common, and otherwise 0. They may be coplanar or degenerate.

    It computes in float64.
    """
    first, second = [[vec3d(corner) - vec3d(v0) for corner in each] for each in ((v0, v1, v2), (u0, u1, u2))]
    own, others = _edges(first), _edges(second)
    is_apart = _separates(cross(own[0], own[1]), first, second) or _separates(
        cross(others[0], others[1]), first, second
    )
    count = int32(0)
    while not is_apart and count < 9:
        a, b = _pick(own, count // 3), _pick(others, count % 3)
        is_apart = _separates(cross(a, b), first, second)
        count += 1
    # Those axes are enough unless the triangles are coplanar or degenerate. Then the shortest way between them, which
    # always separates, may instead run from a corner to an edge.
    count = 0
    while not is_apart and count < 18:
        corners, around = where(count < 9, (first, second), (second, first))
        k = count % 3
        gap, edge = _pick(corners, count // 3 % 3) - _pick(around, k), _pick(_edges(around), k)
        is_apart = _separates(gap - edge * clamp(ratio(dot(gap, edge), length_sq(edge)), 0.0, 1.0), first, second)
        count += 1
    return int32(not is_apart)


@helper
def _edges(corners: Any) -> Any:
    return [corners[(k + 1) % 3] - corners[k] for k in range(3)]


@helper
def _pick(items: Any, k: int) -> Any:
    return where(k == 0, items[0], where(k == 1, items[1], items[2]))


@helper
def _separates(axis: vec3d, first: Any, second: Any) -> bool:
    a, b = [vec3d(*[dot(axis, corner) for corner in each]) for each in (first, second)]
    size = max(vec3d(*[dot(abs(axis), abs(first[k]) + abs(second[k])) for k in range(3)]))
    return max(min(b) - max(a), min(a) - max(b)) > _ROUNDING * size
