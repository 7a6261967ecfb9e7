import pickle

import numpy as np
import pytest
from mesh_kernels import cast
from mesh_oracles import cube, integers, make_mesh, torus, vectors
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp
from treadle._native import lib
from treadle.geometry.trees import fitting

POINTS, FACES = cube()


def height(mesh):
    """Of the top of a cube."""
    return cast(mesh, np.zeros((100, 3)), np.tile([0.1, 0.2, 1], (100, 1)))["first"]["t"][0]


def test_refit_and_the_setter_move_the_mesh(device):
    mesh = make_mesh(POINTS, FACES)
    id_ = mesh.id
    mesh.points.assign(vectors(POINTS * 4))
    mesh.refit()
    assert height(mesh) == 4
    mesh.points = larger = vectors(POINTS * 8)
    assert (height(mesh), mesh.id) == (8, id_) and mesh.points is larger


@pytest.mark.parametrize("count", [0, 1, 9, 700])
def test_a_build_launches_nothing_and_fits_as_a_refit_does(device, count, monkeypatch):
    """A launch would make the first build of a process wait for the compiler."""
    rng = np.random.default_rng(count)
    points, groups = rng.normal(size=(3 * count, 3)), integers(rng.integers(3, size=count))
    lowers = np.where(rng.random((count, 3)) < 0.1, -np.inf, points[:count])
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "launch", None)
        mesh = make_mesh(points, rng.permutation(3 * count), groups=groups, support_winding_number=True)
        bvh = wp.Bvh(vectors(lowers), vectors(points[count : 2 * count]))
    tables = mesh._published.triangles, mesh._published.tree.boxes, bvh._published.tree.boxes, mesh._published.moments
    built = [table.numpy().copy() for table in tables]
    for table in tables:
        table.zero_()
    mesh.refit()
    bvh.refit()
    for table, expected in zip(tables[:3], built, strict=False):
        assert_array_equal(table.numpy(), expected)
    assert_allclose(tables[3].numpy(), built[3], rtol=1e-4, atol=1e-4)  # The two may round their sums differently.


def test_a_refit_can_be_captured_but_a_build_cannot(device):
    mesh, indices = make_mesh(POINTS, FACES, support_winding_number=True), integers(FACES)
    with wp.ScopedCapture() as capture:
        mesh.refit()
        twin = mesh._with_points(mesh.points)
        with pytest.raises(NotImplementedError, match="capture `refit`"):
            wp.Mesh(mesh.points, indices)
    for size in (2, 16):
        mesh.points.assign(vectors(POINTS * size))
        wp.capture_launch(capture.graph)
        assert height(mesh) == height(twin) == size


def test_a_twin_has_its_own_vertices_and_outlives_the_original(device):
    mesh = make_mesh(POINTS, FACES)
    twin = mesh._with_points(vectors(POINTS * 2))
    assert (height(mesh), height(twin)) == (1, 2) and twin.indices is mesh.indices
    del mesh
    assert height(twin) == 2


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_tensors_are_shared(library):
    convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
    padded = np.zeros((8, 5), np.float32)
    padded[:, :3] = POINTS
    mesh = wp.Mesh(convert(padded)[:, :3], convert(FACES))
    padded *= 2
    mesh.refit()
    assert height(mesh) == 2 and mesh.indices.shape == (36,)


def test_verify_fp_accepts_the_empty_slots_of_a_tree():
    wp.config.verify_fp = True
    mesh = make_mesh(POINTS, FACES, support_winding_number=True)
    wp.Bvh(mesh.points, mesh.points)
    wp.config.verify_fp = False
    assert height(mesh) == 1


def test_the_tree_does_not_depend_on_the_number_of_threads():
    links = []
    for limit in (1, 0):
        lib.tr_set_thread_limit(limit)
        links.append(make_mesh(*torus(120))._shape.links.numpy())
    assert_array_equal(*links)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": np.int32([0, 1, 2, 0, 1, 8])}, IndexError, "face 1 of a Mesh uses vertex 8, but there are 8"),
        ({"indices": np.int32([0, -1, 2])}, IndexError, "face 0 of a Mesh uses vertex -1"),
        ({"indices": np.int32([0, 1])}, ValueError, r"must have shape \(3 \* faces,\)"),
        ({"indices": np.zeros((3, 4), np.int32)}, ValueError, r"not \(3, 4\)"),
        ({"indices": FACES.astype(np.int64)}, TypeError, "`indices` of a Mesh.*int64"),
        ({"points": np.where(np.arange(8)[:, None] == 5, np.float32("nan"), POINTS)}, ValueError, "vertex 5 .* finite"),
        ({"points": POINTS * np.float32("inf")}, ValueError, "vertex 0 .* finite"),
        ({"points": POINTS.astype(float)}, TypeError, "`points` of a Mesh.*float64"),
        ({"points": None}, TypeError, "`points` of a Mesh"),
        ({"velocities": POINTS[:7]}, ValueError, "`velocities` of a Mesh must have 8 elements"),
        ({"groups": np.int32([0])}, ValueError, "`groups` of a Mesh must have 12 elements"),
        ({"bvh_constructor": "fast"}, ValueError, "not 'fast'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        wp.Mesh(**{"points": POINTS, "indices": FACES} | change)


def test_a_refused_assignment_changes_nothing():
    mesh = make_mesh(POINTS, FACES)
    for name in ("points", "velocities"):
        with pytest.raises(ValueError, match=f"`{name}` of a Mesh must have 8 elements, one for each vertex, not 7"):
            setattr(mesh, name, POINTS[:7] * 2)
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        pickle.dumps(mesh)
    assert height(mesh) == 1 and mesh.velocities is None


def test_arrays_must_share_a_device(cuda):
    with pytest.raises(ValueError, match="`indices` of a Mesh must be on cuda:0"):
        wp.Mesh(vectors(POINTS), FACES)


@wp.func
def first_vertex(mesh: wp.Mesh, face: int) -> wp.vec3:
    return mesh.points[mesh.indices[3 * face]]


@wp.kernel
def read_face(id: wp.uint64, face: int, values: wp.array[wp.vec3]):
    values[0] = wp.mesh_eval_position(id, face, 0.5, 0.125)
    values[1] = wp.mesh_eval_velocity(id, face, 0.5, 0.125)
    values[2] = wp.mesh_eval_face_normal(id, face)
    values[3] = wp.mesh_get_point(id, 3 * face + 1)
    values[4] = wp.mesh_get_velocity(id, 3 * face + 2)
    values[5] = wp.vec3(float(wp.mesh_get_index(id, 3 * face + 2)))
    values[6] = first_vertex(wp.mesh_get(id), face)


def test_kernels_read_vertices_and_velocities(device):
    mesh, values, face, weights = make_mesh(POINTS, FACES), wp.zeros(7, dtype=wp.vec3), FACES[3], [0.5, 0.125, 0.375]
    for velocities in (None, POINTS**2 + POINTS[::-1], None):
        mesh.velocities = None if velocities is None else vectors(velocities)
        wp.launch(read_face, 1, [mesh.id, 3, values])
        corners, speeds = POINTS[face], (0 * POINTS if velocities is None else velocities)[face]
        expected = [weights @ corners, weights @ speeds, (1, 0, 0), corners[1], speeds[2], [face[2]] * 3, corners[0]]
        assert_allclose(values.numpy(), expected)


@pytest.mark.parametrize("face", [-1, 12, 2**32 // 3 + 1])
def test_a_face_that_does_not_exist_raises(face):
    mesh = make_mesh(POINTS, FACES)
    with pytest.raises(IndexError, match=f"there is no face {face} in a mesh of 12 faces"):
        wp.launch(read_face, 1, [mesh.id, face, wp.zeros(7, dtype=wp.vec3)])
