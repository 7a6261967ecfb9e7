"""`Mesh`."""

from typing import Any, NoReturn

import numpy as np

from treadle.geometry.arguments import host_copy, one_for_each, refuse_capture, require_device
from treadle.geometry.trees import tree
from treadle.geometry.trees.tree import Moments, Tree, Triangles
from treadle.runtime.array import array
from treadle.runtime.creation import empty_like
from treadle.runtime.handles import Handle
from treadle.runtime.tensor_rules import rules_of
from treadle.runtime.tensors import as_array
from treadle.types.aliases import vec3
from treadle.types.arrays import ArrayType
from treadle.types.scalars import int32
from treadle.types.structs import Struct, struct


@struct
class MeshArrays(Struct):
    """What `mesh_get` gives, and what `Mesh` means as an annotation."""

    points: array[vec3]
    velocities: array[vec3]
    indices: array[int]


@struct
class MeshRecord(Struct):
    points: array[vec3]
    velocities: array[vec3]
    indices: array[int]
    tree: Tree
    triangles: array[Triangles]  # of each leaf
    moments: array[Moments]  # of each node, for winding numbers


class MeshWithPoints:
    """What `Mesh.with_points` gives for a framework's tensor. Only an op takes it."""

    def __init__(self, mesh: "Mesh", points: Any) -> None:
        self.mesh, self.points = mesh, points

    @property
    def id(self) -> NoReturn:
        raise TypeError(
            "a mesh `with_points` of a tensor has no ID: pass it to an op, or convert the tensor to an array"
        )


class Mesh(Handle):
    """A triangle mesh that kernels query through `id`. It shares the memory of its arrays, and lives on their device.

    Args:
        points: The vertices, as vec3s or as any framework's float32 tensor of shape (n, 3). All must be finite.
        indices: Three int32 positions in `points` for each face, flat or in rows.
        velocities: A vec3 for each vertex.
        support_winding_number: Keep what `mesh_query_point_sign_winding_number` needs.
        bvh_constructor: "median" splits at medians. "sah", "lbvh", "cubql" and None all split by surface area.
        bvh_leaf_size: Has no effect: a leaf holds up to eight faces, which are tested at once.
        groups: An int32 for each face. Each group gets a subtree, which `mesh_get_group_root` finds.
    """

    _in_kernels_ = MeshArrays
    _published: Any

    def __init__(
        self,
        points: Any,
        indices: Any,
        velocities: Any = None,
        support_winding_number: bool = False,
        bvh_constructor: str | None = None,
        bvh_leaf_size: int | None = None,
        groups: Any = None,
    ) -> None:
        constructor = tree.checked_constructor(bvh_constructor, bvh_leaf_size)
        points = _with_gradient(points, as_array(points, ArrayType(vec3), False, "`points` of a Mesh"))
        self.device = device = points.device
        refuse_capture(device, "Mesh", "`refit`")
        indices = _flat_indices(indices)
        require_device(indices, device, "`indices` of a Mesh")
        if velocities is not None:
            velocities = self._per_vertex(velocities, len(points), "velocities")
        if groups is not None:
            groups = host_copy(one_for_each(groups, int32, len(indices) // 3, device, "`groups` of a Mesh", "face"))
        vertices, corners = host_copy(points), host_copy(indices)
        _check_geometry(vertices, corners)
        built = tree.build_over_faces(vertices, corners, groups, constructor, device, bool(support_winding_number))
        self._shape, fitted = built.shape, built.shape.tree_with(built.boxes)
        self._publish(MeshRecord(points, velocities, indices, fitted, built.triangles, built.moments))

    def with_points(self, points: Any) -> Any:
        """Return this mesh with other vertices, to pass to an op, which then has gradients with respect to them.

        `points` is any framework's tensor, and may be traced. For a Treadle array the result is a `Mesh`. This mesh
        does not change. Its tree is refitted for each use, so queries slow down if the vertices stray far from its own.
        """
        if isinstance(points, array):
            return self._with_points(points)
        if not hasattr(points, "shape"):
            raise TypeError(f"with_points takes a tensor or an array, not {type(points).__name__}")
        return MeshWithPoints(self, points)

    def _with_points(self, points: Any) -> "Mesh":
        """A mesh with other vertices, which shares this one's faces, velocities and the shape of its tree.

        It reads nothing back from the device: it allocates, launches a refit, and publishes a record.
        """
        twin, own = object.__new__(Mesh), self._published
        twin.device, twin._shape = self.device, self._shape
        points = self._per_vertex(points, len(own.points), "points")
        unfitted = self._shape.tree_with(empty_like(own.tree.boxes))
        moments = None if own.moments is None else empty_like(own.moments)
        record = MeshRecord(points, own.velocities, own.indices, unfitted, empty_like(own.triangles), moments)
        twin._fit(record)
        twin._publish(record)
        return twin

    def refit(self) -> None:
        """Bring the tree up to date after `points` has changed in place. It runs on the device, and can be captured."""
        self._fit(self._published)

    def _fit(self, record: Any) -> None:
        from treadle.geometry.trees import fitting  # Defining kernels would slow down `import treadle`.

        fitting.fit_triangles(self._shape, record.points, record.indices, record.triangles, record.tree.boxes)
        if record.moments is not None:
            fitting.fit_moments(self._shape, record.triangles, record.moments)

    @property
    def points(self) -> array:
        """The vertices. Assigning as many others refits the mesh."""
        return self._published.points

    @points.setter
    def points(self, points: Any) -> None:
        self._replace("points", self._per_vertex(points, len(self.points), "points"))
        self.refit()

    @property
    def velocities(self) -> array | None:
        """The velocity of each vertex, or None. Changing them needs no refit."""
        return self._published.velocities

    @velocities.setter
    def velocities(self, velocities: Any) -> None:
        given = None if velocities is None else self._per_vertex(velocities, len(self.points), "velocities")
        self._replace("velocities", given)

    @property
    def indices(self) -> array:
        """The three vertices of each face, in one dimension."""
        return self._published.indices

    def _per_vertex(self, value: Any, count: int, name: str) -> array:
        return _with_gradient(value, one_for_each(value, vec3, count, self.device, f"`{name}` of a Mesh", "vertex"))

    def _replace(self, field: str, value: array | None) -> None:
        record = self._published.__copy__()
        setattr(record, field, value)
        self._publish(record)


def _with_gradient(value: Any, viewed: array) -> array:
    """A tensor that requires a gradient shares that too, as it would through its library's converter."""
    rules = None if isinstance(value, array) else rules_of(type(value))
    shared = rules.with_gradient(value, vec3) if rules and rules.with_gradient else None
    return viewed if shared is None else shared


def _flat_indices(value: Any) -> array:
    indices = as_array(value, ArrayType(int32, Any), False, "`indices` of a Mesh")
    if indices.ndim == 2 and indices.shape[1] == 3 and indices.is_contiguous:
        return indices.flatten()
    if indices.ndim != 1 or len(indices) % 3:
        raise ValueError(
            f"`indices` of a Mesh must have shape (3 * faces,), or (faces, 3) and be contiguous, not {indices.shape}"
        )
    return indices


def _check_geometry(vertices: np.ndarray, corners: np.ndarray) -> None:
    if not np.isfinite(vertices).all():
        first = int(np.isfinite(vertices).all(axis=1).argmin())
        raise ValueError(f"vertex {first} of a Mesh is {tuple(vertices[first].tolist())}, but all must be finite")
    outside = corners.view(np.uint32) >= len(vertices)
    if outside.any():
        first = int(outside.argmax())
        raise IndexError(f"face {first // 3} of a Mesh uses vertex {corners[first]}, but there are {len(vertices)}")
