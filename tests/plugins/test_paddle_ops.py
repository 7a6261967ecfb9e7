"""Ops under Paddle's autograd and `to_static`, against the same maths in plain Paddle."""

import gc
import weakref

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled,
    coupled_maths,
    cubes,
    first_heights,
    gather,
    generic,
    heights,
    heights_maths,
    project,
    rollout,
    rollout_maths,
    scale,
    signs,
    square,
    triangle_mesh,
)
from programs import run_python

import treadle as tr

paddle = pytest.importorskip("paddle")
pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.float32([0.5, -1.0, 2.0, 0.25])
W = np.float32([1.0, 3.0, -2.0, 0.5])
A = np.float32(1.5)


def leaf(values):
    return paddle.to_tensor(values, stop_gradient=False)


def assert_close(got, wanted):
    for mine, theirs in zip(got, wanted, strict=True):
        assert isinstance(mine, paddle.Tensor)
        np.testing.assert_allclose(mine.numpy(), np.asarray(theirs), rtol=2e-5, atol=2e-5, strict=True)


def raises_in_backward(message):
    """Paddle wraps the errors of a backward pass."""
    return pytest.raises(OSError, match=f"GradientError(.|\n)*{message}")


def loss_of(f):
    def loss(x, w, a):
        y, total = f(x, w, a)
        return (y * y * w).sum() + 3 * total

    return loss


def backward(loss):
    def run(*leaves):
        value = loss(*leaves)
        value.backward()
        return [value, *(each.grad for each in leaves)]

    return run


def derivative(loss, order):
    def run(*leaves):
        value = loss(*leaves)
        for _ in range(order):
            gradients = paddle.grad(value, leaves, create_graph=True)
            value = sum((each * each).sum() for each in gradients) * 1e-3
        return gradients

    return run


def each_result(f):
    def run(*leaves):
        y, total = f(*leaves)
        return [*paddle.grad(y[1], leaves, retain_graph=True), *paddle.grad(total, leaves)]

    return run


def jacobian(f):
    return lambda x, w, a: [paddle.autograd.jacobian(f(x, w, a)[0], x)[:]]


TRANSFORMS = {
    "plain": lambda f: f,
    "number": lambda f: lambda x, w, a: f(x, w, 2.5),
    "backward": lambda f: backward(loss_of(f)),
    "backward of one result": lambda f: backward(lambda *args: f(*args)[1]),
    "backward of one tensor twice": lambda f: lambda x, w, a: backward(lambda x: loss_of(f)(x, x, a))(x),
    "backward with a stopped input": lambda f: lambda x, w, a: backward(lambda w: loss_of(f)(x.detach(), w, 2.0))(w),
    "backward of views": lambda f: backward(lambda x, w, a: loss_of(f)(x[::2], w[2:], a)),
    "grad": lambda f: derivative(loss_of(f), 1),
    "grad of each result": each_result,
    "jacobian": jacobian,
    "second order": lambda f: derivative(loss_of(f), 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_plain_paddle(name):
    transform = TRANSFORMS[name]
    wanted = transform(coupled_maths)(leaf(X), leaf(W), leaf(A))
    for _ in range(3):  # later calls take the native shortcut
        assert_close(transform(coupled)(leaf(X), leaf(W), leaf(A)), wanted)


def test_grad_of_one_input_leaves_the_others_alone():
    x, w = leaf(X), leaf(W)
    assert_close(paddle.grad(coupled(x, w, 1.0)[1], w), [X * X])
    assert x.grad is None and w.grad is None


def test_third_order():
    x = leaf(X)
    value = square(square(x))
    for wanted in 4 * X**3, 12 * X**2, 24 * X:
        (value,) = paddle.grad(value, x, create_graph=True)
        assert_close([value], [wanted])


def test_to_static_follows_shapes_and_numbers():
    def loss(x, w, a, dt):
        y, total = coupled(x * 2, w, a=a)
        return (rollout(y * 0.01, dt, 2) * w).sum() + total

    def plain(x, w, a, dt):
        y, total = coupled_maths(x * 2, w, a)
        return (rollout_maths(y * 0.01, dt, 2) * w).sum() + total

    static = paddle.jit.to_static(loss, full_graph=False, backend=None)
    for size, dt in (4, 0.5), (4, 0.5), (3, 0.25):
        got, wanted = (
            backward(lambda *args, f=f, dt=dt: f(*args, dt))(leaf(X[:size]), leaf(W[:size]), leaf(A))
            for f in (static, plain)
        )
        assert_close(got, wanted)


FIRST_CALL = """
import paddle
from op_kernels import scale

x = paddle.to_tensor([1.0], stop_gradient=False)
paddle.jit.to_static(lambda x: scale(x * 2, 3.0).sum(), full_graph=False, backend=None)(x).backward()
assert x.grad.item() == 6
"""


def test_to_static_before_any_plugin_is_loaded():
    run_python("-c", FIRST_CALL)


def test_a_function_with_a_scalar_tensor():
    got, wanted = (backward(lambda x, t, f=f: f(x, t, 3).sum())(leaf(X), leaf(A / 5)) for f in (rollout, rollout_maths))
    assert_close(got, wanted)


def test_vectors_inout_and_integers():
    def gradients(project, square, gather):
        def loss(points, axis):
            heights, moved = project(points, axis)
            return (gather(square(heights), paddle.to_tensor([1, 0, 0], "int32"), 1) @ moved[:3]).sum()

        return backward(loss)(leaf(np.stack([X, W, X * W], 1)), leaf(X[:3]))

    plain = (lambda p, axis: (p @ axis, p + axis), lambda x: x * x, lambda x, indices, shift: x[indices + shift])
    assert_close(gradients(project, square, gather), gradients(*plain))


def test_dtypes_and_stopped_gradients():
    x = leaf(X)
    sizes, marks = signs(x)
    assert marks.dtype == paddle.uint32 and marks.stop_gradient
    assert tr.from_paddle(marks).list() == [0, 2**32 - 1, 0, 0]
    assert_close(paddle.grad(sizes.sum(), x), [np.sign(X)])
    assert_close([generic(leaf(np.float64(X)), 0.1), scale(leaf(X[:0]), 2.0)], [np.float64(X) * 0.1, X[:0]])
    with paddle.no_grad():
        assert scale(x, 2.0).stop_gradient
    assert scale(x.detach(), 2.0).stop_gradient


CHANGES = {
    "add_": lambda t: t.add_(t),
    "an element": lambda t: t.__setitem__(0, 7.0),
    "a view": lambda t: t[1:].scale_(2.0),
    "zero_": lambda t: t.zero_(),
    "Treadle": lambda t: tr.from_paddle(t.detach()).fill_(7.0),
    "set_value": lambda t: t.set_value(X),
    "copy_": lambda t: t.copy_(paddle.to_tensor(X), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_saved_tensor_that_was_modified_raises(change):
    w = paddle.to_tensor(W * 2)
    total = coupled(leaf(X), w, 1.0)[1]
    CHANGES[change](w)
    with raises_in_backward("`w` of op `coupled_kernel` was modified"):
        total.backward()


def test_a_second_backward_raises_where_paddle_would_crash():
    x = leaf(X)
    y, total = coupled(x, leaf(W), 1.0)
    y.sum().backward(retain_graph=True)
    with raises_in_backward("already been through"):
        total.backward()


@pytest.mark.parametrize("size", [4, 100_000])
def test_an_optimisers_step_before_backward_raises(size):
    w = paddle.create_parameter([size], "float32")
    early, late = square(w).sum(), square(w.reshape([-1])).sum()
    early.backward()
    paddle.optimizer.SGD(0.1, parameters=[w]).step()
    with raises_in_backward("`x` of op `square_kernel` was modified"):
        late.backward()


@pytest.mark.parametrize("retain_graph", [False, True])
def test_grad_after_backward_raises_where_paddle_would_crash(retain_graph):
    x, w = leaf(X), leaf(W)
    y, total = coupled(x, w, 1.0)
    later = (y * w).sum()
    del y
    assert_close(paddle.grad(total, w, retain_graph=True), [X * X])
    total.backward(retain_graph=retain_graph)
    for loss in total, later, later * 2:
        with pytest.raises(tr.GradientError, match="already been through this call of op `coupled_kernel`"):
            paddle.grad(loss, w)
    assert_close(paddle.grad(coupled(x, w, 1.0)[1] + total.detach(), w), [X * X])


def test_an_order_that_cannot_be_given_raises():
    x = leaf(X)
    (first,) = paddle.grad(cubes(x).sum(), x, create_graph=True)
    assert_close([first], [3 * X * X])
    with raises_in_backward("func_grad"):
        paddle.grad((first * x).sum(), x)


def test_meshes_go_as_objects_ids_and_tensors_of_ids():
    meshes, origins = [triangle_mesh(TRIANGLE + np.float32([0, 0, k])) for k in range(3)], paddle.to_tensor(ORIGINS)
    ids = paddle.to_tensor([mesh.id for mesh in meshes])
    wanted = [heights_maths(mesh.points.numpy(), ORIGINS) for mesh in meshes]
    assert_close([heights(meshes[0], origins), heights(meshes[1].id, origins), heights(ids[2], origins)], wanted)
    assert first_heights(ids).tolist() == first_heights(ids.astype("int32")).tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_static", [False, True])
def test_gradients_reach_the_points_of_a_mesh(is_static):
    mesh = triangle_mesh()

    def loss(vertices, origins):
        return heights(mesh.with_points(2 * vertices), origins).sum()

    def plain(vertices, origins):
        a, b, c = 2 * vertices
        normal = paddle.cross(b - a, c - a)
        return (((a - origins) @ normal / normal[2]) ** 2).sum()

    ours = paddle.jit.to_static(loss, full_graph=False, backend=None) if is_static else loss
    assert_close(*(backward(f)(leaf(TRIANGLE), leaf(ORIGINS)) for f in (ours, plain)))


def test_a_mesh_must_not_change_and_is_let_go():
    mesh = triangle_mesh()
    stale = heights(mesh, leaf(ORIGINS)).sum()
    mesh.points.assign(2 * TRIANGLE)
    with raises_in_backward("has changed"):
        stale.backward()
    other = triangle_mesh()
    unused, watch = heights(other, leaf(ORIGINS)), weakref.ref(other)
    del other
    gc.collect()
    assert watch() is not None
    del unused
    gc.collect()
    assert watch() is None


def test_a_mesh_behind_an_id_must_not_change_and_loses_no_gradient_in_silence():
    mesh = triangle_mesh()
    stale = heights(paddle.to_tensor(mesh.id), leaf(ORIGINS)).sum()
    mesh.points.assign(2 * TRIANGLE)
    with raises_in_backward("has changed"):
        stale.backward()
    mesh = tr.Mesh(leaf(TRIANGLE), np.int32([0, 1, 2]))
    with pytest.warns(UserWarning, match="requires a gradient"):
        heights(mesh.id, paddle.to_tensor(ORIGINS))
