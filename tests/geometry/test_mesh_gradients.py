"""Gradients against central differences of float64 models, which search every face by brute force."""

import mesh_oracles as oracle
import numpy as np
import pytest
from mesh_kernels import cast
from mesh_oracles import cube, dot, integers, vectors
from numpy.testing import assert_allclose

import treadle as wp
from treadle.tape import Forward

Points = wp.array[wp.vec3]
RNG = np.random.default_rng(0)
CORNERS, FACES = cube()
POINTS, SPEEDS = CORNERS + RNG.uniform(-0.1, 0.1, (8, 3)), RNG.normal(size=(8, 3))


@wp.kernel
def project(mesh: wp.uint64, queries: Points, out: wp.array2d[wp.vec3]):
    i = wp.tid()
    found = wp.mesh_query_point_sign_normal(mesh, queries[i], 10.0)
    closest = wp.mesh_eval_position(mesh, found.face, found.u, found.v)
    out[i, 0] = closest
    out[i, 1] = wp.mesh_eval_velocity(mesh, found.face, found.u, found.v)
    out[i, 2] = wp.vec3(found.sign * wp.length(queries[i] - closest))


def projected(points, speeds, queries):
    """The closest point of a face is the least-squares point of the face, an edge or a corner, if that is in it."""
    rows = []
    for query, face in zip(queries, FACES[oracle.distances(points, FACES, queries).argmin(1)], strict=True):
        options = []
        for part in (face[list(each)] for each in ((0,), (1,), (2,), (0, 1), (1, 2), (2, 0), (0, 1, 2))):
            later = np.linalg.lstsq((points[part[1:]] - points[part[0]]).T, query - points[part[0]])[0]
            if (weights := np.r_[1 - later.sum(), later]).min() >= 0:
                closest = weights @ points[part]
                options.append((np.linalg.norm(closest - query), closest, weights @ speeds[part]))
        distance, closest, speed = min(options, key=lambda option: option[0])
        rows.append([closest, speed, np.full(3, distance)])
    signs = np.where(oracle.winding_numbers(points, FACES, queries) > 0.5, -1, 1)
    return np.array(rows) * np.stack([0 * signs + 1, 0 * signs + 1, signs], 1)[..., None]


@wp.kernel
def shoot(mesh: wp.uint64, starts: Points, directions: Points, out: wp.array2d[wp.vec3]):
    i = wp.tid()
    hit = wp.mesh_query_ray(mesh, starts[i], directions[i], 100.0)
    if hit.result:
        out[i, 0] = wp.vec3(hit.t, hit.u, hit.v)
        out[i, 1] = hit.normal
        out[i, 2] = wp.mesh_eval_face_normal(mesh, hit.face) + wp.mesh_get_velocity(mesh, 3 * hit.face)


def shot(points, speeds, starts, directions, faces=None):
    times = oracle.ray_times(points, FACES, starts, directions)[0]
    is_hit = np.isfinite(times.min(1)) | (faces is not None)
    faces = FACES[times.argmin(1) if faces is None else faces]
    a, b, c = oracle.corners_of(points, faces)
    solved = np.linalg.solve(np.stack([-directions, a - c, b - c], -1), (starts - c)[..., None])[..., 0]
    normal = np.cross(b - a, c - a)
    normal /= np.sqrt(dot(normal, normal))[:, None]
    return np.stack([solved, normal, normal + speeds[faces[:, 0]]], 1) * is_hit[:, None, None]


def slope(model, inputs, steps):
    ahead, behind = ([each + side * 1e-6 * step for each, step in zip(inputs, steps, strict=True)] for side in (1, -1))
    return (model(*ahead) - model(*behind)) / 2e-6


def gradients(model, inputs, seed):
    found = [np.zeros_like(each) for each in inputs]
    for k, gradient in enumerate(found):
        for place in np.ndindex(gradient.shape):
            steps = [np.zeros_like(each) for each in inputs]
            steps[k][place] = 1
            gradient[place] = (slope(model, inputs, steps) * seed).sum()
    return found


def check(kernel, model, *arguments, forward=False):
    inputs = [np.float32(each).astype(float) for each in (POINTS, SPEEDS, *arguments)]
    arrays, count = [vectors(each, requires_grad=True) for each in inputs], len(inputs[-1])
    mesh, out = wp.Mesh(arrays[0], integers(FACES), arrays[1]), wp.zeros((count, 3), dtype=wp.vec3, requires_grad=True)
    rng = np.random.default_rng(1)
    if forward:
        steps = [rng.normal(size=each.shape) for each in inputs]
        with Forward() as mode:
            for array, step in zip(arrays, steps, strict=True):
                mode.seed(array, vectors(step))
            wp.launch(kernel, count, [mesh.id, *arrays[2:], out])
        return assert_allclose(mode.tangent(out).numpy(), slope(model, inputs, steps), atol=1e-4)
    with wp.Tape() as tape:
        wp.launch(kernel, count, [mesh.id, *arrays[2:], out])
    assert_allclose(out.numpy(), model(*inputs), atol=1e-5)
    seed = rng.normal(size=(count, 3, 3))
    tape.backward(grads={out: wp.array(seed, dtype=wp.vec3)})
    for array, expected in zip(arrays, gradients(model, inputs, seed), strict=True):
        assert_allclose(array.grad.numpy(), expected, atol=1e-4)


QUERIES = {
    "faces": [(0.5, -0.3, 1.4), (-0.7, 0.2, -0.4)],
    "edges": [(1.6, 1.5, 0.2), (-0.3, -1.7, 1.6)],
    "vertices": [(1.6, 1.5, 1.7), (-1.5, 1.7, -1.6)],
}
RAYS = (
    [(0.1, 0.2, 3), (3, 0.4, -0.3), (0.1, 0.2, 0.3), (0, 3, 0)],
    [(0.2, -0.3, -2), (-1, 0, 0), (0.3, 1, 0.1), (0, 1, 0)],
)


@pytest.mark.parametrize("feature", QUERIES)
def test_closest_points(feature):
    check(project, projected, QUERIES[feature])


def test_rays(device):
    check(shoot, shot, *RAYS)


def test_forward_mode():
    check(project, projected, np.concatenate([*QUERIES.values()]), forward=True)
    check(shoot, shot, *RAYS, forward=True)


def test_a_ray_through_an_edge_or_a_vertex_has_the_gradient_of_the_face_that_it_hit():
    points = np.float32(POINTS)
    starts, directions = (
        np.array([2 * points[7], points[3] + points[7]]),
        np.array([-points[7], -points[3] - points[7]]),
    )
    faces = cast(oracle.make_mesh(points, FACES), starts, directions)["first"]["face"]
    check(shoot, lambda *inputs: shot(*inputs, faces), starts, directions)


def test_rays_that_are_not_finite_spoil_no_gradient():
    rays = [(0, 0, 0), (np.nan, 0, 0), (5, 5, 5)], [(0, 0, 0), (0, 0, 1), (np.inf, 0, 0)]
    points, starts, directions = arrays = [vectors(each, requires_grad=True) for each in (POINTS, *rays)]
    mesh = wp.Mesh(points, integers(FACES), vectors(SPEEDS, requires_grad=True))
    out = wp.zeros((3, 3), dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(shoot, 3, [mesh, starts, directions, out])
    tape.backward(grads={out: wp.ones_like(out)})
    assert not any(each.grad.numpy().any() for each in arrays)


def test_a_query_on_a_degenerate_face_has_finite_gradients():
    points, queries = vectors([(0, 0, 0), (2, 0, 0), (5, 5, 5)], requires_grad=True), vectors([(0.5, 1, 0), (5, 5, 6)])
    mesh, out = wp.Mesh(points, integers([0, 1, 1, 2, 2, 2])), wp.zeros((2, 3), dtype=wp.vec3, requires_grad=True)
    queries.requires_grad = True
    mesh.velocities = vectors(np.zeros((3, 3)), requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(project, 2, [mesh.id, queries, out])
    tape.backward(grads={out: wp.array(np.tile([[1, 0, 0], [0, 0, 0], [0, 0, 0]], (2, 1, 1)), dtype=wp.vec3)})
    assert_allclose(queries.grad.numpy(), [(1, 0, 0), (0, 0, 0)])
    assert_allclose(points.grad.numpy(), [(0, -0.5, 0), (0, 0.5, 0), (1, 0, 0)])


@pytest.mark.parametrize("move", ["in place", "setter", "twin"])
def test_each_launch_is_differentiated_on_the_mesh_as_it_was(move):
    first, second = (vectors(each, requires_grad=True) for each in (POINTS, -2 * POINTS[:, [1, 0, 2]]))
    queries, seed = np.array(QUERIES["faces"]), np.ones((2, 3, 3))
    outs = [wp.zeros((2, 3), dtype=wp.vec3, requires_grad=True) for _ in range(2)]
    mesh = wp.Mesh(wp.zeros(8, dtype=wp.vec3, requires_grad=True), integers(FACES), vectors(SPEEDS, requires_grad=True))
    with wp.Tape() as tape:
        for points, out in zip((first, second), outs, strict=True):
            if move == "in place":
                mesh.points.assign(points)
                mesh.refit()
            elif move == "setter":
                mesh.points = points
            used = mesh._with_points(points) if move == "twin" else mesh
            wp.launch(project, 2, [used, vectors(queries, requires_grad=True), out])
    tape.backward(grads={out: wp.array(seed, dtype=wp.vec3) for out in outs})
    for points in (first, second):
        (expected,) = gradients(lambda p: projected(p, SPEEDS, queries), [points.numpy().astype(float)], seed)
        assert_allclose(points.grad.numpy(), expected, atol=1e-4)


def test_gradients_reach_torch_vertices_that_were_given_directly():
    torch = pytest.importorskip("torch")
    points, speeds = (torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in (POINTS, SPEEDS))
    mesh, out = wp.Mesh(points, FACES, speeds), wp.zeros((2, 3), dtype=wp.vec3, requires_grad=True)
    queries, seed = np.array(QUERIES["edges"]), np.ones((2, 3, 3))
    with wp.Tape() as tape:
        wp.launch(project, 2, [mesh, vectors(queries, requires_grad=True), out])
    tape.backward(grads={out: wp.array(seed, dtype=wp.vec3)})
    expected = gradients(lambda *inputs: projected(*inputs, queries), [POINTS, SPEEDS], seed)
    assert_allclose([points.grad.numpy(), speeds.grad.numpy()], expected, atol=1e-4)


def test_a_loop_over_nearby_faces_and_their_edges():
    @wp.kernel
    def repel(id: wp.uint64, ends: Points, out: wp.array[float]):
        mesh, product = wp.mesh_get(id), 1.0
        for face in wp.mesh_query_aabb(id, ends[0], ends[1]):
            a, b = mesh.points[mesh.indices[3 * face]], wp.mesh_get_point(id, 3 * face + 1)
            product *= wp.closest_point_edge_edge(ends[0], ends[1], a, b, 1e-9)[2]
        out[0] = product

    def model(points, ends):
        is_near = ((points[FACES].min(1) <= ends[1]) & (ends[0] <= points[FACES].max(1))).all(1)
        along = ends[0] + np.linspace(0, 1, 2001)[:, None, None] * (ends[1] - ends[0])
        return oracle.segment_distances(along, *oracle.corners_of(points, FACES[is_near])[:2]).min(0).prod()

    inputs = [POINTS, np.array([(0.2, 0.3, 0.4), (1.5, 1.4, 0.7)])]
    (points, ends), out = (vectors(each, requires_grad=True) for each in inputs), wp.zeros(1, requires_grad=True)
    mesh = wp.Mesh(points, integers(FACES))
    with wp.Tape() as tape:
        wp.launch(repel, 1, [mesh.id, ends, out])
    tape.backward(out)
    assert out.numpy()[0] == pytest.approx(model(*inputs), rel=1e-5)
    for array, expected in zip((points, ends), gradients(model, inputs, 1), strict=True):
        assert_allclose(array.grad.numpy(), expected, atol=3e-3)
