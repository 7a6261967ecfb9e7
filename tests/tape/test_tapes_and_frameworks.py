import warnings

import numpy as np
import pytest
from tape_kernels import blank, check, run, square, square_in_place, sum_cubes, summed, tracked

import treadle as wp

X = np.array([1.0, 2.0, 3.0], np.float32)


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.convert, self.export = wp.from_torch, wp.to_torch

    def tensor(self, values, is_tracked=True):
        return self.module.tensor(values, requires_grad=is_tracked)

    def optimiser(self, t):
        optimiser = self.module.optim.SGD([t], lr=0.01)
        return optimiser.step, optimiser.zero_grad

    def replace_gradient(self, t, values):
        t.grad = self.module.tensor(values)

    def change(self, t):
        t.detach().mul_(2.0)


class Paddle:
    def __init__(self):
        self.module = pytest.importorskip("paddle")
        self.convert, self.export = wp.from_paddle, wp.to_paddle

    def tensor(self, values, is_tracked=True):
        return self.module.to_tensor(values, stop_gradient=not is_tracked)

    def optimiser(self, t):
        optimiser = self.module.optimizer.SGD(0.01, parameters=[t])
        return optimiser.step, lambda: optimiser.clear_grad(set_to_zero=False)

    def replace_gradient(self, t, values):
        t.grad_ = self.module.to_tensor(values)

    def change(self, t):
        t.detach().scale_(2.0)


@pytest.fixture(params=[Torch, Paddle])
def framework(request):
    return request.param()


def cubes(x):
    loss = blank(1)
    with wp.Tape() as tape:
        wp.launch(sum_cubes, x.shape[0], [x, loss])
    return tape, loss


@pytest.mark.parametrize("route", ["converted", "view", "exported", "straight"])
def test_optimiser_steps(framework, route):
    if route == "exported":
        x = tracked(X)
        t = framework.export(x)
    else:
        t = framework.tensor(X)
        x = t if route == "straight" else framework.convert(t)
        x = x[::-1] if route == "view" else x
    (step, clear), expected = framework.optimiser(t), X
    for _ in range(3):
        clear()
        tape, loss = cubes(x)
        tape.backward(loss)
        np.testing.assert_allclose(t.grad.numpy(), 3 * expected**2, rtol=1e-5)
        step()
        expected = expected - 0.03 * expected**2
    np.testing.assert_allclose(t.detach().numpy(), expected, rtol=1e-5)


def test_a_replaced_gradient_is_added_to_and_the_old_one_is_left(framework):
    t = framework.tensor(X)
    tape, loss = cubes(framework.convert(t))
    old = t.grad.detach()
    framework.replace_gradient(t, X)
    tape.backward(loss)
    assert t.grad.numpy().tolist() == (X + 3 * X**2).tolist() and not old.numpy().any()


@pytest.mark.parametrize("route", ["converted", "exported", "straight"])
def test_a_change_in_place_to_what_is_needed_is_refused(framework, route):
    x = tracked(X)
    t = framework.export(x) if route == "exported" else framework.tensor(X)
    tape, loss = cubes({"exported": x, "straight": t}[route] if route != "converted" else framework.convert(t))
    framework.change(t)
    with pytest.raises(wp.GradientError, match="array `x` of kernel `sum_cubes` was changed in place"):
        tape.backward(loss)


def test_a_change_is_harmless_if_the_values_are_saved_or_not_needed(framework):
    t = framework.tensor(X)
    x = framework.convert(t)
    with wp.Tape() as tape:
        run(square_in_place, x)
        loss = summed(x)
    framework.change(t)
    tape.backward(loss)
    check(x.grad, 2 * X)

    x = tracked(X)
    tape, loss = cubes(x)
    framework.change(framework.export(x))
    tape.backward(loss)
    check(x.grad, 3 * X**2)


def test_our_own_writes_to_other_rows_are_not_changes(framework):
    rows = framework.tensor(np.stack([X, X, X]), is_tracked=False)
    x = tracked(X)
    first, second = (framework.convert(rows[k], requires_grad=False) for k in range(2))
    first.requires_grad = second.requires_grad = True
    with wp.Tape() as tape:
        run(square, x, first)
        run(square, first, second)
        loss = summed(second)
    tape.backward(loss)
    check(x.grad, 4 * X**3)


def test_tensors_as_loss_and_seed(framework):
    x, y, loss = framework.tensor(X), framework.tensor(0 * X), framework.tensor(X[:1] * 0)
    with wp.Tape() as tape:
        wp.launch(square, 3, [x, y])
        wp.launch(sum_cubes, 3, [x, loss])
    tape.backward(loss, grads={y: framework.tensor(X, is_tracked=False)})
    check(tape.gradients[x], 5 * X**2)
    assert x.grad.numpy().tolist() == (5 * X**2).tolist()


@wp.kernel
def energy(points: wp.array[wp.vec3], loss: wp.array[float]):
    p = points[wp.tid()]
    wp.atomic_add(loss, 0, p[0] * p[1] + 4.0 * p[2])


def test_a_leaf_without_a_gradient_yet_as_vectors(framework):
    t, loss = framework.tensor(np.array([[2, -3, 1], [0.5, 7, 9]], np.float32)), blank(1)
    with wp.Tape() as tape:
        run(energy, framework.convert(t, dtype=wp.vec3), loss)
    tape.backward(loss)
    assert t.grad.numpy().tolist() == [[-3, 2, 4], [7, 0.5, 4]]


def test_a_computed_tensor_in_a_launch_warns_that_the_gradient_stops_there(framework):
    doubled = 2 * framework.tensor(X)
    with pytest.warns(UserWarning, match="stops at this tensor.*treadle.op"):
        tape, loss = cubes(doubled)
    tape.backward(loss)
    check(tape.gradients[doubled], 3 * (2 * X) ** 2)
    with warnings.catch_warnings(action="error"):
        cubes(framework.convert(doubled))
        with framework.module.no_grad():
            cubes(doubled)
