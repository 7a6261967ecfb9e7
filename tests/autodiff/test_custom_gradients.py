"""The custom gradients here are wrong on purpose where that shows that they were used."""

from typing import Any

import numpy as np
import pytest
from derivative_checks import scalar_gradient

import treadle as wp

Floats, Ints = wp.array[float], wp.array[int]


@wp.struct
class Spring:
    stiffness: float
    ends: wp.vec2
    rest: Floats


@wp.func
def blend(a: float, b: float):
    return a * b


@wp.func
def blend(a: wp.vec2, b: float):  # noqa: F811
    return a[0] * b, a * b


@wp.func_grad(blend)
def _(a: float, b: float, adj_ret: float):
    wp.adjoint[a] += 100.0 * adj_ret * b
    wp.adjoint[b] += adj_ret * blend(a, 1.0)


@wp.func_grad(blend)
def _(a: wp.vec2, b: float, adj_first: float, adj_second: wp.vec2):
    for k in range(int(b)):
        wp.adjoint[a][k % 2] += 1000.0 * adj_first
    wp.adjoint[b] = wp.dot(a, adj_second)


def test_overloads_and_several_results(device):
    @wp.kernel
    def both(x: Floats, y: Floats):
        first, second = blend(wp.vec2(x[2], x[3]), x[4])
        y[0] = blend(x[0], x[1]) + first + 2.0 * second[1]

    assert scalar_gradient(both, [2, 3, 5, 7, 3]) == [300, 2, 2000, 1000, 14]


@wp.func
def tension(spring: Spring, i: int):
    return spring.stiffness * (spring.ends[1] - spring.ends[0] - spring.rest[i])


@wp.func_grad(tension)
def _(spring: Spring, i: int, adj_ret: float):
    wp.adjoint[spring].stiffness += 7.0 * adj_ret
    wp.adjoint[spring.ends] += wp.vec2(-1.0, 1.0) * spring.stiffness * adj_ret
    wp.adjoint[spring].rest[i] -= spring.rest[i] * adj_ret


@pytest.mark.parametrize("has_gradient", [True, False])
def test_a_struct_whose_array_may_have_no_gradient(device, has_gradient):
    @wp.kernel
    def pull(x: Floats, rest: Floats, y: Floats):
        y[0] += tension(Spring(x[0], wp.vec2(x[1], x[2]), rest), 1)

    rest = wp.array([1.0, 4.0], float, requires_grad=has_gradient)
    assert scalar_gradient(pull, [2, 3, 5], rest, dim=10) == [70, -20, 20]
    assert not has_gradient or rest.grad.numpy().tolist() == [0, -40]


def test_a_generic_function_and_a_reference():
    @wp.func
    def square(x: wp.ref[Any]):
        x = x * x

    @wp.kernel
    def twice(x: Floats, y: Floats):
        value = x[0]
        square(value)
        y[0] = value
        square(y[0])

    wp.launch(twice, 1, [wp.ones(1), wp.zeros(1)])

    @wp.func_grad(square)  # after the first launch
    def _(x: Any):
        wp.adjoint[x] *= 10.0

    assert scalar_gradient(twice, [3.0]) == [100]


@wp.func
def exponentiate(x: Floats, y: Floats, i: int):
    y[i] = wp.exp(x[i])


@wp.func_grad(exponentiate)
def _(x: Floats, y: Floats, i: int):
    wp.adjoint[x][i] += y[i] * wp.adjoint[y][i]


@wp.kernel
def exponentiate_all(x: Floats, y: Floats):
    exponentiate(x, y, wp.tid())


def test_a_gradient_sees_the_output_and_a_reused_buffer_is_still_cleared(device):
    a, b = (wp.array([value], float, requires_grad=True) for value in (0.1, 0.0))
    with wp.Tape() as tape:
        for source, target in [(a, b), (b, a), (a, b)]:
            wp.launch(exponentiate_all, 1, [source, target])
    tape.backward(b)
    np.testing.assert_allclose(a.grad.numpy(), np.exp(0.1 + np.exp(0.1) + np.exp(np.exp(0.1))), rtol=1e-5)


@wp.func
def claim(count: Ints, claimed: Ints, i: int):
    claimed[i] = wp.atomic_add(count, 0, 1)
    return claimed[i]


@wp.func_replay(claim)
def _(count: Ints, claimed: Ints, i: int):
    return claimed[i]


@wp.func_native("claimed[i] = atomic_add(count, 0, 1);", replay_snippet="")
def claim_natively(count: Ints, claimed: Ints, i: int): ...


@wp.kernel
def compact(x: Floats, count: Ints, claimed: Ints, y: Floats):
    i = wp.tid()
    if x[i] > 0.0:
        y[claim(count, claimed, i)] = x[i] * x[i]


@wp.kernel
def compact_natively(x: Floats, count: Ints, claimed: Ints, y: Floats):
    i = wp.tid()
    if x[i] > 0.0:
        claim_natively(count, claimed, i)
        y[claimed[i]] = x[i] * x[i]


@pytest.mark.parametrize("kernel", [compact, compact_natively])
def test_a_replay_stands_in_for_an_atomic(kernel):
    values = np.random.default_rng(0).normal(size=50).astype(np.float32)
    x, y = wp.array(values, requires_grad=True), wp.zeros(50, requires_grad=True)
    count, claimed = wp.zeros(1, int), wp.zeros(50, int)
    with wp.Tape() as tape:
        wp.launch(kernel, 50, [x, count, claimed, y])
    places = claimed.numpy().copy()
    claimed.zero_()
    tape.backward(grads={y: wp.array(np.arange(50), float)})
    np.testing.assert_allclose(x.grad.numpy(), np.where(values > 0, 2 * values * places, 0), rtol=1e-6)
    assert count.numpy()[0] == (values > 0).sum()


def test_a_function_with_a_replay_keeps_its_own_derivative():
    @wp.func
    def cached_cube(x: float, cache: Floats):
        cache[0] = x * x * x
        return x * x * x

    @wp.func_replay(cached_cube)
    def _(x: float, cache: Floats):
        return cache[0] + 1.0

    @wp.kernel
    def sixth_power(x: Floats, cache: Floats, y: Floats):
        cube = cached_cube(x[0], cache)
        y[0] = cube * cube

    assert scalar_gradient(sixth_power, [2.0], wp.zeros(1)) == [2 * 9 * 12]


def test_adjoint_snippets():
    @wp.func_native(
        "return a * v[0] * x[i];",
        "adj_a += v[0] * x[i] * adj_ret; adj_v[0] += a * x[i] * adj_ret; adj_x[i] += a * v[0] * adj_ret;",
    )
    def product(a: float, v: wp.vec2, x: Floats, i: int) -> float: ...

    @wp.kernel
    def products(x: Floats, constants: Floats, y: Floats):
        y[0] = product(x[0], wp.vec2(x[1], 0.0), x, 2) + product(x[0], wp.vec2(1.0), constants, 1)

    assert scalar_gradient(products, [2, 3, 5], wp.array([0.0, 100.0], float)) == [115, 10, 6]


def test_mistakes_in_a_declaration():
    with pytest.raises(TypeError, match="`sin` is not one"):
        wp.func_grad(wp.sin)
    with pytest.raises(TypeError, match=r"(?s)must have the parameters of.*tension\(spring: Spring, i: int32\)"):

        @wp.func_grad(tension)
        def _(spring: float, i: int, adj_ret: float): ...

    with pytest.raises(TypeError, match="must have the parameters of"):

        @wp.func_replay(claim)
        def _(count: Ints): ...

    with pytest.raises(TypeError, match="only in the body"):
        wp.adjoint[0]


def test_mistakes_in_a_gradient_name_its_line():
    @wp.func
    def double(x: float):
        return 2.0 * x

    @wp.kernel
    def doubled(x: Floats, y: Floats):
        y[0] = double(x[0])

    @wp.func_grad(double)
    def _(x: float, adj_ret: wp.vec3): ...

    with pytest.raises(wp.CompileError, match=r"must take \(float32, float32\), not \(float32, vec3f\)"):
        scalar_gradient(doubled, [1.0])

    @wp.func_grad(double)
    def _(x: float, adj_ret: float):
        wp.adjoint[adj_ret] += x

    with pytest.raises(wp.CompileError, match=r"(?s)takes a parameter of the forward function.*adjoint\[adj_ret\] \+="):
        scalar_gradient(doubled, [1.0])


def test_adjoint_outside_a_gradient():
    @wp.kernel
    def peek(x: Floats):
        x[0] = wp.adjoint[x][0]

    with pytest.raises(wp.CompileError, match="func_grad"):
        wp.launch(peek, 1, [wp.zeros(1)])


@wp.func
def exponential(x: Floats, i: int, y: Floats):
    y[i] = wp.exp(x[i])


@wp.func_grad(exponential)
def _(x: Floats, i: int, y: Floats):
    wp.adjoint[x][i] += y[i] * wp.adjoint[y][i]


@wp.kernel
def exponentials(x: Floats, y: Floats):
    exponential(x, wp.tid(), y)


@wp.kernel
def exponentials_in_place(x: Floats, unused: Floats):
    exponential(x, wp.tid(), x)


@pytest.mark.parametrize("kernel", [exponentials, exponentials_in_place])
def test_a_custom_gradient_whose_output_is_its_input_is_refused(kernel):
    x = wp.ones(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(kernel, 1, [x, x])
    with pytest.raises(wp.GradientError, match="writes to memory that it also takes as an input"):
        tape.backward(x)


@pytest.mark.parametrize("decorator", [wp.func_grad, wp.func_replay])
def test_a_rule_that_comes_too_late_warns(decorator):
    @wp.func
    def clear(x: Floats):
        x[0] = 0.0

    @wp.kernel
    def calls(x: Floats):
        clear(x)

    wp.dump(calls, "ir", adjoint=True)
    with pytest.warns(UserWarning, match="`clear` has been differentiated already"):

        @decorator(clear)
        def _(x: Floats):
            pass


@pytest.mark.parametrize(("store", "clearing"), [("=", ""), ("=", "adj_y[0] = 0;"), ("+=", "")])
def test_a_snippet_overwrites_an_earlier_result(store, clearing, recwarn):
    @wp.func_native(f"y[0] {store} 2 * x[0];", f"adj_x[0] += 2 * adj_y[0]; {clearing}")
    def twice(x: Floats, y: Floats): ...

    @wp.kernel
    def calls(x: Floats, y: Floats):
        twice(x, y)

    x, y = wp.ones(1, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.copy(y, x)
        wp.launch(calls, 1, [x, y])
    tape.backward(y)
    if (store, clearing) == ("=", ""):
        assert "its gradient counts twice" in str(recwarn.pop().message)
    else:
        assert x.grad.list() == [2 if clearing else 3]
    assert not recwarn
