import gc

import numpy as np
import pytest
from tape_kernels import (
    Floats,
    add_squares,
    blank,
    check,
    multiply,
    run,
    square,
    square_in_place,
    sum_cubes,
    summed,
    tracked,
)

import treadle as wp
from treadle.autograd import checkpoint, gradcheck, gradcheck_tape, hvp, jacobian, jacobian_fd, jacobian_plot, jvp

X, V = np.array([0.5, 1.5, -1.0]), np.array([1.0, 10.0, 100.0])


def plain(values):
    return wp.array(values, dtype=float)


def sixth_powers(x):
    """x[0]**6 + x[1]**6, through a temporary, an update in place, views, copies and a fill."""
    y, loss = wp.zeros(4), wp.zeros(1)
    wp.copy(y[1:], x)
    y[3:].fill_(0.0)
    run(square_in_place, y)
    run(sum_cubes, y[1:], loss)
    return loss


# ---- Forward mode ----


def test_jvp_of_a_kernel(device):
    y = wp.zeros(3)
    results, tangents = jvp(multiply, 3, [plain(X), plain(V)], [y], tangents=[V, None])
    assert results == [y]
    check(y, X * V)
    check(tangents[0], V * V)


def test_jvp_and_hvp_of_a_function(device):
    x, v = tracked(X), plain(V)
    loss, slope = jvp(sixth_powers, inputs=[x], tangents=[v])
    check(loss, [(X[:2] ** 6).sum()])
    check(slope, [6 * X[:2] ** 5 @ V[:2]])
    loss, products = hvp(lambda: sixth_powers(x), tangents={x: v})
    check(loss, [(X[:2] ** 6).sum()])
    check(products[x], 30 * X**4 * V * [1, 1, 0])
    check(x.grad, 0)
    check(v, V)


def test_hvp_couples_its_inputs():
    def function(x, w, unused):
        y, loss = wp.zeros(3), wp.zeros(1)
        run(multiply, x, w, y)
        run(sum_cubes, y, loss)
        return loss

    _, (by_x, by_w, by_number) = hvp(function, inputs=[plain(X), plain(V), 1.0], tangents=[[1, 1, 1], [0, 0, 0], None])
    check(by_x, 6 * X * V**3)
    check(by_w, 9 * X**2 * V**2)
    assert by_number is None


def test_a_constant_overwrites_a_tangent():
    def function(x):
        y = wp.clone(x)
        run(square, wp.ones(1), y[:1])
        wp.copy(y[1:2], wp.ones(1))
        return y, wp.zeros(2, int)

    _, (tangent, nothing) = jvp(function, inputs=[plain(X)], tangents=[V])
    check(tangent, [0, 0, 100])
    assert nothing is None


def test_forward_mode_nests():
    x = tracked(X)

    def slope(x):
        return jvp(sixth_powers, inputs=[x], tangents=[V])[1]

    check(jvp(slope, inputs=[x], tangents=[V])[1], [30 * X[:2] ** 4 @ V[:2] ** 2])
    check(hvp(slope, inputs=[x], tangents=[V])[1][0], 120 * X**3 * V**2 * [1, 1, 0])
    with wp.Tape() as tape:
        _, (tangent,) = jvp(square, 3, [x], [blank(3)], tangents=[V])
        loss = summed(tangent)
    tape.backward(loss)
    check(x.grad, 2 * V)


def test_mistakes_in_forward_mode():
    x = plain(X)
    for tangents, error, text in [
        ([], ValueError, "an item for each of the 1 inputs"),
        ([[1.0, 2.0]], ValueError, "cannot be the tangent of"),
        ({wp.zeros(3, int): V}, TypeError, "only a Treadle array of floats"),
    ]:
        with pytest.raises(error, match=text):
            jvp(sixth_powers, inputs=[x], tangents=tangents)
    with pytest.raises(ValueError, match="needs `dim` and `outputs`"):
        jvp(square, inputs=[x], tangents=[V])
    with pytest.raises(TypeError, match="must return a Treadle array"):
        jvp(lambda x: 1.0, inputs=[x], tangents=[V])
    with pytest.raises(ValueError, match="one result of one float"):
        hvp(wp.clone, inputs=[x], tangents=[V])
    with wp.Tape(), pytest.raises(wp.GradientError, match="cannot itself be differentiated"):
        hvp(sixth_powers, inputs=[x], tangents=[V])
    with pytest.raises(wp.GradientError, match="cannot be differentiated in forward mode"):
        jvp(lambda x: wp.array(x, dtype=wp.float64), inputs=[x], tangents=[V])


# ---- Checkpoints ----


@wp.kernel
def relax(x: Floats, rate: Floats, push: Floats, y: Floats):
    i = wp.tid()
    y[i] = x[i] + rate[0] * wp.sin(x[i]) + push[0]


@pytest.mark.parametrize(("steps", "segment", "in_place"), [(0, None, True), (7, None, True), (7, 3, False)])
def test_checkpoints_agree_with_torch(device, steps, segment, in_place):
    torch = pytest.importorskip("torch")
    values = X, [0.3], np.linspace(0.0, 0.1, 7)
    x, rate, pushes = map(tracked, values)

    def step(t, x, cost):
        y = x if in_place else wp.empty_like(x)
        run(relax, x, rate, pushes[t : t + 1], y)
        run(add_squares, y, cost)
        return None if in_place else (y, cost)

    with wp.Tape() as tape:
        last, cost = checkpoint(step, [x, wp.zeros(3)], steps, segment=segment)
        loss = summed(cost)
        run(sum_cubes, last, loss)
    rate.fill_(9.0)
    tape.backward(loss)
    tape.backward(loss)

    leaves = [torch.tensor(each, requires_grad=True) for each in values]
    state, expected = leaves[0], 0 * (leaves[1].sum() + leaves[2].sum())
    for t in range(steps):
        state = state + leaves[1] * torch.sin(state) + leaves[2][t]
        expected = expected + (state**2).sum()
    (expected + (state**3).sum()).backward()
    for a, leaf in zip((x, rate, pushes), leaves, strict=True):
        check(a.grad, 2 * leaf.grad.numpy())
    check(x, X)
    check(rate, 9)


def test_checkpoints_need_memory_for_the_square_root_of_the_steps():
    x, rate, push, most = blank(4096), tracked([0.001]), wp.zeros(1), []

    def step(t, x):
        run(relax, x, rate, push, x)
        most.append(wp.get_memory_usage("cpu").current_bytes)

    gc.collect()
    start = wp.get_memory_usage("cpu").current_bytes
    with wp.Tape() as tape:
        loss = summed(checkpoint(step, x, 400))
    tape.backward(loss)
    check(x.grad[:1], 1.001**400)
    assert len(most) == 800 and max(most) - start < 55 * x.capacity


def test_a_checkpoint_without_a_tape_and_in_forward_mode():
    def function(x):
        return checkpoint(lambda t, x: run(square_in_place, x), x, 2)

    result, tangent = jvp(function, inputs=[plain(X)], tangents=[V])
    check(result, X**4)
    check(tangent, 4 * X**3 * V)


def test_mistakes_in_checkpoints():
    x, outside = tracked(X), blank(3)
    with wp.Tape():
        with pytest.raises(wp.GradientError, match="writes to array `y` of kernel `square`, which outlives"):
            checkpoint(lambda t, x: run(square, x, outside), x, 2)
        with pytest.raises(ValueError, match="took 1 arrays, but returned 2"):
            checkpoint(lambda t, x: (x, x), x, 2)
        with pytest.raises(ValueError, match="must not be negative"):
            checkpoint(print, x, -1)
        with pytest.raises(TypeError, match="`state` must be"):
            checkpoint(print, [1.0], 1)


# ---- Jacobians and checks ----


@wp.kernel
def areas(scale: float, sides: wp.array[wp.vec2], w: Floats, area: Floats, same: Floats):
    i = wp.tid()
    area[i] = sides[i][0] * sides[i][1] * scale * w[i]
    same[i] = w[i]


def area_arguments():
    sides = wp.array([[1, 2], [3, 4]], dtype=wp.vec2, requires_grad=True)
    return 2, [2.0, sides, tracked([1.0, 1.0])], [blank(2), blank(2)]


def test_jacobians(device):
    dim, inputs, outputs = area_arguments()
    expected = {(1, 0): [[[4, 2], [0, 0]], [[0, 0], [8, 6]]], (1, 1): 0, (2, 0): [[4, 0], [0, 24]], (2, 1): np.eye(2)}
    exact, rough = jacobian(areas, dim, inputs, outputs), jacobian_fd(areas, dim, inputs, outputs, eps=0.25)
    assert exact.keys() == rough.keys() == expected.keys() and exact[1, 0].dtype is wp.vec2
    for pair, matrix in expected.items():
        check(exact[pair], matrix)
        check(rough[pair], matrix)
    check(inputs[1], [[1, 2], [3, 4]])
    check(inputs[1].grad, 0)
    check(outputs[0], 0)


def test_masks_and_limits():
    mask = [("w", "area"), (2, 1)]
    exact = jacobian(areas, *area_arguments(), input_output_mask=mask, max_outputs_per_var=1)
    rough = jacobian_fd(areas, *area_arguments(), input_output_mask=mask, max_inputs_per_var=1, eps=0.25)
    assert [*exact] == [*rough] == [(2, 0), (2, 1)]
    check(exact[2, 0], [[4, 0], [np.nan, np.nan]])
    check(rough[2, 0], [[4, np.nan], [0, np.nan]])
    with pytest.raises(ValueError, match="has no input 'v'; its inputs are scale, sides, w"):
        jacobian(areas, *area_arguments(), input_output_mask=[("v", 0)])
    with pytest.raises(ValueError, match="lost in rounding"):
        jacobian_fd(areas, *area_arguments(), eps=1e-12)
    with pytest.raises(ValueError, match="requires_grad=True"):
        jacobian(square, 3, [plain(X)], [blank(3)])


@wp.func
def misleading(x: float):
    return x * x


@wp.func_grad(misleading)
def _(x: float, adj: float):
    wp.adjoint[x] += 3.0 * x * adj


@wp.kernel
def mislead(x: Floats, y: Floats):
    y[wp.tid()] = misleading(x[wp.tid()])


def test_gradcheck(capsys):
    def in_place(x):
        run(square_in_place, x)
        return x

    x = tracked(X)
    assert gradcheck(areas, *area_arguments(), max_inputs_per_var=3, max_outputs_per_var=1, show_summary=False)
    assert gradcheck(in_place, inputs=[x], show_summary=False)
    check(x, X)
    assert capsys.readouterr().out == ""
    assert not gradcheck(mislead, 3, [x], [blank(3)], raise_exception=False)
    assert "FAIL" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"scalar 1 of `y` by scalar 1 of `x` is 4.5, but finite differences give"):
        gradcheck(mislead, 3, [x], [blank(3)])


def test_gradcheck_tape(capsys):
    x, y = tracked(X), blank(3)
    with wp.Tape() as tape:
        run(square, wp.ones(3), y)
        run(mislead, x, y)
        run(square_in_place, y)
    assert gradcheck_tape(tape, blacklist_kernels=["mislead"])
    assert capsys.readouterr().out.count("passed") == 1
    assert gradcheck_tape(tape, skip_to_launch_index=2) and gradcheck_tape(tape, whitelist_kernels=["square"])
    assert not gradcheck_tape(tape, reverse_launches=True, skip_to_launch_index=1, raise_exception=False)
    check(y, X**4)


def test_jacobian_plot():
    pytest.importorskip("matplotlib").use("agg")
    dim, inputs, outputs = area_arguments()
    jacobians = jacobian(areas, dim, inputs, outputs, input_output_mask=[(1, 0), (2, 1)])
    figure = jacobian_plot(jacobians, areas, inputs, show_plot=False, log_scale=True)
    drawn = {(axes.get_xlabel(), axes.get_ylabel()): axes.images[0].get_array() for axes in figure.axes if axes.images}
    assert drawn.keys() == {("sides", "area"), ("w", "same")}
    assert drawn["sides", "area"][1, 2] == pytest.approx(np.log10(8))


@wp.struct
class State:
    values: wp.array[float]


@wp.kernel
def advance(before: State, after: State, scale: float = 3.0):
    i = wp.tid()
    after.values[i] = scale * before.values[i] * before.values[i]


def test_gradcheck_covers_the_arrays_in_structs(capsys):
    before, after = State(tracked([1.0, 2.0])), State(blank(2))
    assert wp.autograd.gradcheck(advance, 2, [before], [after], eps=1e-2)
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["before.values", "after.values"]
    assert (before.values.list(), after.values.list()) == ([1, 2], [0, 0])
