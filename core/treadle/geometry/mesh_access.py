"""The vertices and faces of a `Mesh`."""

from typing import Any

from treadle.geometry.mesh import MeshArrays, MeshRecord
from treadle.geometry.trees.walks import root_of_group
from treadle.runtime.handles import record_of
from treadle.stdlib.linalg import cross
from treadle.stdlib.norms import normalize
from treadle.stdlib.toolkit import builtin, fault_unless, helper
from treadle.types.aliases import vec3
from treadle.types.numbers import uint64


@helper
def corners_of(mesh: MeshRecord, values: Any, face: int) -> Any:
    """The values at a face's three vertices. Users can change `indices` at any time, so it is checked."""
    return [values[mesh.indices[3 * face + corner]] for corner in range(3)]


@helper
def interpolated(corners: Any, u: float, v: float) -> vec3:
    return corners[0] * u + corners[1] * v + corners[2] * (1.0 - u - v)


@helper
def _mesh_with(id: uint64, face: int) -> MeshRecord:
    """-1 often stands for a miss, so it must not mean the last face."""
    mesh = record_of(id, MeshRecord)
    count = len(mesh.indices) // 3
    fault_unless((face >= 0) & (face < count), IndexError, "there is no face %d in a mesh of %d faces", face, count)
    return mesh


@builtin
def mesh_get(id: uint64) -> MeshArrays:
    """A mesh's arrays, as the fields `points`, `velocities` and `indices`."""
    mesh = record_of(id, MeshRecord)
    return MeshArrays(mesh.points, mesh.velocities, mesh.indices)


@builtin
def mesh_get_index(id: uint64, index: int) -> int:
    """`indices[index]` of a mesh. Face `f` has the indices from `3 * f` to `3 * f + 2`."""
    return record_of(id, MeshRecord).indices[index]


@builtin
def mesh_get_point(id: uint64, index: int) -> vec3:
    """`points[indices[index]]` of a mesh."""
    mesh = record_of(id, MeshRecord)
    return mesh.points[mesh.indices[index]]


@builtin
def mesh_get_velocity(id: uint64, index: int) -> vec3:
    """`velocities[indices[index]]` of a mesh, or zero if it has no velocities."""
    mesh = record_of(id, MeshRecord)
    vertex = mesh.indices[index]
    return mesh.velocities[vertex] if mesh.velocities else vec3()


@builtin
def mesh_get_group_root(id: uint64, group: int) -> int:
    """The `root` that limits a query to one of a mesh's `groups`, or -1 if there is no such group."""
    return root_of_group(record_of(id, MeshRecord).tree, group)


@builtin
def mesh_eval_position(id: uint64, face: int, bary_u: float, bary_v: float) -> vec3:
    """The point of a face whose vertices have the weights `bary_u`, `bary_v` and `1 - bary_u - bary_v`."""
    mesh = _mesh_with(id, face)
    return interpolated(corners_of(mesh, mesh.points, face), bary_u, bary_v)


@builtin
def mesh_eval_velocity(id: uint64, face: int, bary_u: float, bary_v: float) -> vec3:
    """The velocity at that point, or zero if the mesh has no velocities."""
    mesh = _mesh_with(id, face)
    return interpolated(corners_of(mesh, mesh.velocities, face), bary_u, bary_v) if mesh.velocities else vec3()


@builtin
def mesh_eval_face_normal(id: uint64, face: int) -> vec3:
    """The unit normal on the side from which a face's vertices run anticlockwise, or zero if it has no area."""
    mesh = _mesh_with(id, face)
    a, b, c = corners_of(mesh, mesh.points, face)
    return normalize(cross(b - a, c - a))
