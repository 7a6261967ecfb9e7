import numpy as np
import pytest
from derivative_checks import Doubles, check_reverse, f64, uniform

import treadle as wp


@wp.func
def energy(p: wp.vec2d, weights: Doubles, count: int):
    total = p[0]
    for k in range(count):
        total = total * p[1] + weights[k] * wp.sin(p[0])
    return total * total


force_of = wp.grad(energy)


@wp.kernel
def forces(x: Doubles, weights: Doubles, out: Doubles):
    force, _nothing, zero = force_of(wp.vec2d(x[0], x[1]), weights, weights.shape[0])
    by_y, by_x = wp.grad(wp.atan2)(x[0], x[1])
    out[0], out[1], out[2], out[3] = force[0], force[1] + f64(zero), by_y, by_x


def test_values_beside_torch():
    torch = pytest.importorskip("torch")
    x, weights, out = uniform(2), uniform(5), np.zeros(4)
    wp.launch(forces, 1, [x, weights, out])
    p = torch.tensor(x, requires_grad=True)
    total = p[0]
    for weight in weights:
        total = total * p[1] + weight * p[0].sin()
    expected = [torch.autograd.grad(each, p)[0] for each in (total * total, torch.atan2(*p))]
    np.testing.assert_allclose(out, torch.cat(expected), rtol=1e-12)


@pytest.mark.parametrize("x", [[0.7, 0.9], [0.0, 0.9]], ids=["anywhere", "where a cotangent is zero"])
def test_it_is_differentiable(x):
    check_reverse(forces, 1, np.array(x), uniform(5), uniform(4))


def test_it_uses_a_custom_gradient_and_can_be_part_of_one():
    @wp.func
    def cube(x: float):
        return x * x * x

    @wp.func
    def stand_in(x: float):
        return x

    @wp.func_grad(stand_in)
    def _(x: float, adj_ret: float):
        wp.adjoint[x] += wp.grad(cube)(x) * adj_ret

    assert wp.grad(stand_in)(2.0) == 12


def test_what_has_no_gradient():
    @wp.func
    def pair(x: float):
        return wp.vec2(x)

    @wp.func
    def logged(x: float, log: wp.array[float]):
        log[0] = x
        return x

    with pytest.raises(TypeError, match="takes a @func"):
        wp.grad(len)
    with pytest.raises((TypeError, wp.CompileError), match="one float"):
        wp.grad(pair)(1.0)
    with pytest.raises((TypeError, wp.CompileError), match="writes to an array"):
        wp.grad(logged)(1.0, wp.zeros(1))
