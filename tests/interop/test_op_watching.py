"""What an op reads besides its tensors: it must not change before a derivative, nor lose a gradient in silence."""

import itertools
import types

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled_kernel,
    first_heights,
    heights,
    heights_kernel,
    heights_maths,
    operator_of,
    rollout,
    scale,
    scale_kernel,
    triangle_mesh,
)

import treadle as tr

pytestmark = pytest.mark.filterwarnings("error")

X = np.float32([1, 2])
SLOPES = -2 * heights_maths(TRIANGLE, ORIGINS) ** 0.5


@tr.struct
class Scene:
    mesh: tr.handle
    weights: tr.array[float]


@tr.kernel
def scene_kernel(scene: Scene, origins: tr.array[tr.vec3], y: tr.array[float]):
    t = tr.mesh_query_ray(scene.mesh, origins[tr.tid()], tr.vec3(0.0, 0.0, 1.0), 100.0).t
    y[tr.tid()] = scene.weights[tr.tid()] * t * t


@tr.kernel
def tops_kernel(meshes: tr.array[tr.handle], origins: tr.array[tr.vec3], y: tr.array[float]):
    y[tr.tid()] = tr.mesh_get(meshes[0]).points[0][2] * origins[tr.tid()][2]


def outer_body(found):
    def body(unused: int, origins: tr.array[tr.vec3], y: tr.array[float]):
        tr.launch(heights_kernel, len(y), [found(), origins, y])

    return tr.op(body, outputs={"y": "origins"})


scenes = tr.op(scene_kernel, outputs={"y": "origins"})
tops = tr.op(tops_kernel, outputs={"y": "origins"})

# From a mesh: an op, the operand that goes before the origins, and the gradient along z.
ROUTES = {
    "object": lambda mesh: (heights, mesh, SLOPES),
    "ID": lambda mesh: (heights, mesh.id, SLOPES),
    "tensor of one ID": lambda mesh: (heights, np.array(mesh.id, np.int32), SLOPES),
    "64-bit IDs": lambda mesh: (tops, np.int64([mesh.id]), [1, 1]),
    "32-bit IDs": lambda mesh: (tops, np.int32([mesh.id]), [1, 1]),
    "struct": lambda mesh: (scenes, Scene(mesh.id, tr.ones(2)), SLOPES),
    "closure": lambda mesh: (outer_body(lambda: mesh.id), 0, SLOPES),
}


def pullback(op, *operands, wrt=1):
    operator = operator_of(op).watched()
    (y,) = operator.run(*operands)
    return lambda: operator.vjp([wrt], [0]).run(*operands, np.ones_like(y))[0]


@pytest.mark.parametrize("route", ROUTES)
def test_a_mesh_that_has_changed_is_refused_however_it_is_reached(route):
    mesh, other = triangle_mesh(), triangle_mesh()
    op, operand, slopes = ROUTES[route](mesh)
    gradient = pullback(op, operand, ORIGINS)
    other.points.assign(2 * TRIANGLE)
    for _ in range(3):  # without a shortcut, then with one
        np.testing.assert_allclose(gradient()[:, 2], slopes, rtol=1e-6)
    mesh.points = tr.array(2 * TRIANGLE, dtype=tr.vec3)
    with pytest.raises(tr.GradientError, match=r"Mesh .* has changed since op"):
        gradient()
    assert pullback(op, operand, ORIGINS)().any()


@pytest.mark.parametrize("route", ROUTES)
def test_a_mesh_that_requires_a_gradient_is_warned_of_however_it_is_reached(route):
    mesh = triangle_mesh()
    mesh.points.requires_grad = True
    op, operand, _ = ROUTES[route](mesh)
    with pytest.warns(UserWarning, match="requires a gradient"):
        pullback(op, operand, ORIGINS)


def test_ids_on_a_gpu_are_read_only_once_something_has_changed(cuda):
    with tr.ScopedDevice(cuda):
        mesh, other = triangle_mesh(), triangle_mesh()
        operator = operator_of(tops).watched()
        operands = tr.array([mesh.id], dtype=tr.handle), tr.array(ORIGINS, dtype=tr.vec3)
        operator.run(*operands)
        other.refit()
        assert operator.vjp([1], [0]).run(*operands, tr.ones(2))[0].numpy()[:, 2].tolist() == [1, 1]
        mesh.refit()
        with pytest.raises(tr.GradientError, match="has changed"):
            operator.vjp([1], [0]).run(*operands, tr.ones(2))


def test_an_array_in_a_struct_must_not_change():
    mesh = triangle_mesh()
    scene = Scene(mesh.id, tr.ones(2))
    gradient = pullback(scenes, scene, ORIGINS)
    scene.weights.fill_(3.0)
    with pytest.raises(tr.GradientError, match="has changed"):
        gradient()


READS = {
    "launch": lambda weights, out: tr.launch(scale_kernel, 2, [weights, 1.0, out]),
    "view": lambda weights, out: tr.launch(scale_kernel, 2, [weights[:2], 1.0, out]),
    "copy": lambda weights, out: tr.copy(out, weights),
    "scan": lambda weights, out: tr.utils.array_scan(weights, out),
    "op": lambda weights, out: tr.copy(out, scale(weights, 1.0)),
}


@pytest.mark.parametrize("read", READS)
def test_an_array_that_a_function_closes_over(read):
    weights, scratch = tr.array(np.float32([3, 0])), tr.zeros(2, requires_grad=True)

    def body(x: tr.array[float], y: tr.array[float]):
        READS[read](weights, scratch)
        tr.copy(y, x * scratch)

    op = tr.op(body, outputs={"y": "x"})
    gradient = pullback(op, X, wrt=0)
    op(X)  # which writes to `scratch` again
    assert gradient()[0] == 3
    weights.fill_(5.0)
    with pytest.raises(tr.GradientError, match="has changed"):
        gradient()
    weights.requires_grad = True
    with pytest.warns(UserWarning, match="from outside the arguments of op `body` holds an array that requires"):
        pullback(op, X, wrt=0)


def test_an_object_that_the_function_builds_each_time_may_change():
    mesh = triangle_mesh()

    def refitted():
        mesh.points.assign(TRIANGLE)
        mesh.refit()
        return mesh.id

    op = outer_body(refitted)
    gradient = pullback(op, 0, ORIGINS)
    op(0, ORIGINS)
    np.testing.assert_allclose(gradient()[:, 2], SLOPES, rtol=1e-6)


@pytest.mark.parametrize("make", [np.float32, lambda values: tr.array(values, dtype=float)])
def test_a_function_must_find_the_same_arrays_again(make):
    state = types.SimpleNamespace(weights=make([3, 4]), scratch=tr.zeros(2), total=None)

    def body(x: tr.array[float], y: tr.array[float]):
        state.total, unused = tr.zeros(1), tr.array(np.random.default_rng().random(2), dtype=float)
        tr.copy(state.scratch, unused)
        tr.launch(coupled_kernel, 2, [state.scratch, unused, 0.0, tr.empty(2), tr.zeros(1)])
        tr.launch(coupled_kernel, 2, [x, state.weights, 1.0, tr.empty(2), state.total])
        tr.copy(y, state.total)

    gradient = pullback(tr.op(body, outputs={"y": 1}), X, wrt=0)
    state.weights = make([3, 4])
    assert gradient().tolist() == [6, 16]
    state.weights = make([5, 6])
    with pytest.raises(tr.GradientError, match="found another in its place"):
        gradient()


def test_a_function_must_find_the_same_objects_again_unless_it_makes_them():
    meshes = [triangle_mesh()]
    found = pullback(outer_body(lambda: meshes[-1].id), 0, ORIGINS)
    made = pullback(outer_body(lambda: meshes.append(triangle_mesh()) or meshes[-1].id), 0, ORIGINS)
    np.testing.assert_allclose(made()[:, 2], SLOPES, rtol=1e-6)
    with pytest.raises(tr.GradientError, match=r"read <Mesh .*found another in its place"):
        found()


def test_a_function_must_give_its_kernels_the_same_numbers_again():
    settings, counter = types.SimpleNamespace(factor=2.0), itertools.count(1.0)

    def configured(x: tr.array[float], y: tr.array[float]):
        tr.launch(scale_kernel, 2, [x, settings.factor, y])

    def counting(x: tr.array[float], y: tr.array[float]):
        tr.launch(scale_kernel, 2, [x, next(counter), y])

    gradients = [pullback(tr.op(body, outputs={"y": "x"}), X, wrt=0) for body in (configured, counting)]
    assert gradients[0]().tolist() == [2, 2]
    settings.factor = 3.0
    for gradient in gradients:
        with pytest.raises(tr.GradientError, match="gave kernel `scale_kernel` other numbers"):
            gradient()
    assert pullback(rollout, X, np.array(0.1, np.float32), 3)() < 0


def test_only_a_kernel_that_reads_nothing_else_goes_unwatched():
    mesh, plain, indirect = triangle_mesh(), operator_of(scale), operator_of(first_heights)
    plain.run(X, 2.0)
    indirect.run(np.int64([mesh.id]))
    assert plain.watched() is plain
    assert indirect.watched() is not indirect


def test_assigning_to_the_name_of_a_result_is_warned_of():
    def replaces(x: tr.array[float], y: tr.array[float]):
        y = x + x  # noqa: F841

    def reshapes(x: tr.array[float], y: tr.array[float]):
        y = y.flatten()
        y += x

    with pytest.warns(UserWarning, match="assigns to the name `y`"):
        tr.op(replaces, outputs={"y": "x"})
    assert tr.op(reshapes, outputs={"y": "x"})(X).tolist() == [1, 2]


def test_a_function_may_build_objects_and_use_checkpoints():
    def halve(_, a):
        return scale(a, 0.5)

    def body(factor: float, origins: tr.array[tr.vec3], y: tr.array[float]):
        mesh = triangle_mesh()
        found = tr.zeros(2, requires_grad=True)
        tr.launch(heights_kernel, 2, [mesh.id, origins, found])
        tr.launch(scale_kernel, 2, [tr.autograd.checkpoint(halve, found, 2), factor, y])

    gradient = pullback(tr.op(body, outputs={"y": "origins"}), 4.0, ORIGINS)
    np.testing.assert_allclose(gradient()[:, 2], SLOPES, rtol=1e-6)
