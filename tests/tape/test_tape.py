import threading
import warnings

import numpy as np
import pytest
from tape_kernels import (
    Floats,
    add_squares,
    blank,
    check,
    double,
    multiply,
    run,
    square,
    square_in_place,
    sum_cubes,
    summed,
    total,
    tracked,
)

import treadle as wp

X = np.array([2.0, 3.0, 4.0])


@wp.kernel
def table(x: Floats, n: int, y: Floats):
    p = 1.0
    for i in range(n):
        p *= x[i]
    y[0] = p

    s = 0.0
    for i in range(n):
        s += x[i]
    y[1] = s * s

    s = 0.0
    k = 0
    while k < n:
        s += x[k] * x[k]
        k += 1
    y[2] = s

    s = 0.0
    for i in range(n):
        s += x[i] * x[i]
        if x[i] > 2.5:
            break
    y[3] = s

    lowest = 100.0
    for i in range(n):
        lowest = wp.min(lowest, x[i])
    y[4] = lowest

    y[5] = x[0]
    y[5] *= x[1]

    v = wp.vec3(x[0], x[1], x[2])
    a = wp.dot(v, v)
    v[0] = 0.0
    y[6] = a + wp.dot(v, v)

    z = x[0] - 5.0
    y[7] = wp.where(z > 0.0, wp.sqrt(z), x[1])

    s = 0.0
    for i in range(1, n):
        s += x[i]
    y[8] = x[0] * x[0] * s

    w = wp.vec2(0.0, 0.0)
    for i in range(3):
        w[1] = w[1] + x[i]
    y[9] = 5.0 * w[1]

    for i in range(n):
        if x[i] > 2.5:
            y[10] = x[i] * x[i]
            return


TABLE = [
    [12, 8, 6],
    [18, 18, 18],
    [4, 6, 8],
    [4, 6, 0],
    [1, 0, 0],
    [3, 2, 0],
    [4, 12, 16],
    [0, 1, 0],
    [28, 4, 4],
    [5, 5, 5],
    [0, 6, 0],
]


def test_loops_exits_and_overwrites(device):
    x, y = tracked(X), blank(len(TABLE))
    with wp.Tape() as tape:
        wp.launch(table, 1, [x, 3], [y])
    for seed, expected in zip(np.eye(len(TABLE)), TABLE, strict=True):
        tape.backward(grads={y: wp.array(seed, dtype=float)})
        check(x.grad, expected)
        tape.zero()


def test_an_update_in_place(device):
    x = tracked(X)
    with wp.Tape() as tape:
        run(square_in_place, x)
    tape.backward(grads={x: wp.ones(3)})
    check(x.grad, 2 * X)
    check(x, X**2)


def test_two_reused_buffers(device):
    a, b = tracked([2.0]), blank(1)
    with wp.Tape() as tape:
        for source, target in (a, b), (b, a), (a, b):
            run(square, source, target)
    for expected in 1024, 2048:
        tape.backward(b)
        check(a.grad, [expected])
        check(a, [16])
        check(b, [256])


def test_inputs_accumulate_outputs_are_zeroed_and_seeds_stay():
    x, y, seed = tracked(X), blank(3), wp.array([1.0, 2.0, 3.0], dtype=float)
    with wp.Tape() as tape:
        run(square, x, y)
    tape.backward(grads={y: seed})
    tape.backward(grads={y: seed})
    check(x.grad, 4 * X * [1, 2, 3])
    check(y.grad, 0)
    check(seed, [1, 2, 3])
    assert tape.gradients == {x: x.grad, y: y.grad}
    tape.zero()
    check(x.grad, 0)
    tape.backward(grads={y: seed})
    tape.reset()
    tape.backward()
    check(x.grad, 0)
    assert tape.launches == []


def test_a_result_without_a_gradient_can_be_seeded():
    x, y, seed = tracked(X), wp.zeros(3), wp.ones(3)
    with wp.Tape() as tape:
        run(square, x, y)
    tape.backward(grads={y: seed})
    check(x.grad, 2 * X)
    check(seed, 1)


def test_a_gradient_that_comes_too_late_for_a_snapshot_is_refused():
    x, y = tracked(X), wp.zeros(3)
    with wp.Tape() as tape:
        run(square, x, y)
    x.zero_()
    with pytest.raises(wp.GradientError, match=r"array `x` of kernel `square` may have been overwritten"):
        tape.backward(grads={y: wp.ones(3)})


@pytest.mark.parametrize("write", [lambda x, y: run(square, x, y), lambda x, y: (run(square, x, y), wp.copy(y, y))])
def test_retain_grad(device, write):
    x, y, z = tracked(X), blank(3, retain_grad=True), blank(3)
    with wp.Tape() as tape:
        run(double, x, y)  # overwritten, so it must get nothing
        write(x, y)
        run(square, y, z)
        loss = summed(z)
    for count in 1, 2:
        tape.backward(loss)
        check(x.grad, count * 4 * X**3)
        check(y.grad, count * 2 * X**2)
        check(z.grad, 0)


def test_mistakes_are_refused():
    x, tape = tracked(X), wp.Tape()
    with tape, pytest.raises(RuntimeError, match="cannot be nested"), wp.Tape():
        pass
    for loss in x, wp.zeros(1, wp.vec2, requires_grad=True):
        with pytest.raises(RuntimeError, match="must hold one number"):
            tape.backward(loss)
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        tape.backward(wp.zeros(1))
    with pytest.raises(TypeError, match="must be a Treadle array"):
        tape.backward(1.0)
    with pytest.raises(TypeError, match="must be a dict"):
        tape.backward(grads=[x])
    with pytest.raises(ValueError, match="as the gradient of"):
        tape.backward(grads={x: wp.ones(2)})
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        tape.record_func(print, [wp.zeros(1)])


def test_a_launch_that_fails_is_not_recorded():
    with wp.Tape() as tape, pytest.raises(IndexError):
        wp.launch(square, 3, [tracked(X), blank(2)])
    assert tape.launches == []


# ---- A second backward pass ----


def through_an_accumulator():
    x, middle, y = tracked(X), blank(3), blank(3)
    with wp.Tape() as tape:
        run(add_squares, x, middle)
        run(add_squares, middle, y)
    return tape, x, middle, y


@pytest.mark.parametrize("looks", [False, True])
def test_what_an_accumulator_has_left_is_not_a_seed(device, looks):
    tape, x, middle, y = through_an_accumulator()
    for count in 1, 2, 3:
        tape.backward(grads={y: wp.ones(3)})
        check(x.grad, count * 4 * X**3)
        if looks:
            check(middle.grad, count * 2 * X**2)


@pytest.mark.parametrize(
    "seed", [lambda g: g.fill_(1.0), lambda g: g.assign([1.0] * 3), lambda g: g.numpy().fill(1.0)]
)  # fmt: skip
def test_seeds_that_are_written_into_grad(seed):
    tape, x, _, y = through_an_accumulator()
    for count in 1, 2, 3:
        seed(y.grad)
        tape.backward()
        check(x.grad, count * 4 * X**3)


def test_a_seed_that_is_written_over_a_leftover():
    tape, x, middle, y = through_an_accumulator()
    tape.backward(grads={y: wp.ones(3)})
    x.grad.zero_()
    middle.grad[:1].fill_(8.0)  # which it holds already
    middle.grad.numpy()[1] = 1.0
    tape.backward(grads={y: wp.zeros(3)})
    check(x.grad, 2 * X * [8, 1, 0])


def test_two_losses_in_turn():
    x, first, second = tracked(X), blank(1), blank(1)
    with wp.Tape() as tape:
        run(total, x, first)
        run(sum_cubes, x, second)
    tape.backward(first)
    tape.backward(second)
    check(x.grad, 1 + 3 * X**2)


def test_tapes_chain_through_the_gradients_between_them():
    x, middle, y = tracked(X), blank(3), blank(3)
    with wp.Tape() as earlier:
        run(add_squares, x, middle)
    with wp.Tape() as later:
        run(square, middle, y)
    for count in 1, 2:
        later.backward(grads={y: wp.ones(3)})
        earlier.backward()
        check(x.grad, count * 4 * X**3)


def test_an_exception_in_backward_leaves_memory_intact():
    x, failures = tracked(X), [ZeroDivisionError()]

    def fail_once():
        if failures:
            raise failures.pop()

    with wp.Tape() as tape:
        run(square_in_place, x)
        tape.record_func(fail_once, [x])
        run(square_in_place, x)
        loss = summed(x)
    with pytest.raises(ZeroDivisionError):
        tape.backward(loss)
    check(x, X**4)
    tape.zero()
    tape.backward(loss)
    check(x.grad, 4 * X**3)


# ---- Copies, fills, views and structs ----


def assigned(x):
    y = blank(3)
    y.assign(x)
    return y


def shifted(x):
    y = wp.clone(x)
    wp.copy(y, y, dest_offset=1, count=2)
    return y


def partly(x, change):
    y = wp.clone(x)
    change(y[1:])
    return y


def gathered(x):
    y = blank(6)
    wp.copy(y, x.reshape((3, 1))[::-1], dest_offset=1)
    return y[1:4]


@pytest.mark.parametrize(
    ("transform", "taken"),
    [
        (wp.clone, [0, 1, 2]),
        (assigned, [0, 1, 2]),
        (lambda x: wp.array(x, requires_grad=True), [0, 1, 2]),
        (lambda x: x.to("cpu").to(x.device), [0, 1, 2]),
        (lambda x: x[::-1].contiguous(), [2, 1, 0]),
        (gathered, [2, 1, 0]),
        (shifted, [0, 0, 1]),
        (lambda x: partly(x, wp.array.zero_), [0]),
        (lambda x: partly(x, lambda part: part.fill_(7.0)), [0]),
        (lambda x: partly(x, lambda part: part.assign([7.0, 8.0])), [0]),
    ],
)
def test_copies_and_fills(device, transform, taken):
    x, weights, y = tracked(X), wp.array([1.0, 10.0, 100.0], dtype=float), blank(3)
    with wp.Tape() as tape:
        run(multiply, transform(x), weights, y)
        loss = summed(y)
    for count in 1, 2:
        tape.backward(loss)
        check(x.grad, count * np.bincount(taken, [1, 10, 100][: len(taken)], 3))


def test_arrays_that_are_made_on_the_tape_are_inputs():
    with wp.Tape() as tape:
        made = [wp.ones(3, requires_grad=True), tracked([1.0] * 3), wp.clone(wp.ones(3))]
        made[2].requires_grad = True
        loss = blank(1)
        for x in made:
            run(sum_cubes, x, loss)
    tape.backward(loss)
    for x in made:
        check(x.grad, 3)


def test_one_array_as_several_arguments(device):
    x = tracked(X)
    with wp.Tape() as tape:
        run(multiply, x, x, x)
        run(multiply, x[:1], x[1:2], x[2:])
        loss = summed(x[::2])
    tape.backward(loss)
    check(x.grad, [4 + 36, 24, 0])
    check(x, [4, 9, 36])


@wp.struct
class Inner:
    weights: Floats


@wp.struct
class State:
    values: Floats
    inner: Inner
    gain: float


@wp.kernel
def advance(state: State, shift: wp.vec2):
    i = wp.tid()
    state.values[i] = state.gain * shift[0] * state.values[i] * state.inner.weights[i]


def test_arguments_are_copied_when_they_are_recorded(device):
    x, w, shift = tracked(X), tracked([1.0, 2.0, 3.0]), wp.vec2(5.0, 0.0)
    state = State(x, Inner(w), 2.0)
    with wp.Tape() as tape:
        wp.launch(advance, 3, [state, shift])
        loss = summed(x)
    adjoint = tape.get_adjoint(state)
    state.gain, state.values, shift[0] = 0.0, None, 0.0
    w.zero_()
    tape.backward(loss)
    check(adjoint.values, [10, 20, 30])
    check(adjoint.inner.weights, 10 * X)


@wp.struct
class Particle:
    position: wp.vec2
    kind: int
    mass: wp.float64


@wp.kernel
def weigh(particles: wp.array[Particle], loss: Floats):
    p = particles[wp.tid()]
    wp.atomic_add(loss, 0, float(p.mass) * p.position[1] * float(p.kind))


def test_copies_of_structs():
    particles, loss = wp.array([Particle(wp.vec2(1.0, 2.0), 3, 5.0)], dtype=Particle, requires_grad=True), blank(1)
    with wp.Tape() as tape:
        run(weigh, wp.clone(particles), loss)
    tape.backward(loss)
    (gradient,) = particles.grad.list()
    assert (list(gradient.position), gradient.kind, gradient.mass) == ([0, 15], 0, 6)


# ---- Cut gradients ----


@pytest.mark.parametrize("step", [lambda a, b: run(double, a, b), lambda a, b: wp.copy(b, a)])
def test_a_missing_gradient_in_a_chain_gives_one_warning(step):
    x, first, second = tracked(X), wp.zeros(3), wp.zeros(3)
    with wp.Tape() as tape:
        for _ in range(3):
            run(square, x, first)
            step(first, second)
            loss = summed(second[:])
    with pytest.warns(UserWarning, match="stops at array `y` of kernel `square`, which lacks requires_grad") as caught:
        tape.backward(loss)
        tape.backward(loss)
    assert [each.filename for each in caught] == [__file__]


def test_constants_and_side_results_give_no_warning():
    x, constant, side, y = tracked(X), wp.zeros(3), wp.zeros(3), blank(3)
    with wp.Tape() as tape, warnings.catch_warnings(action="error"):
        run(square, wp.ones(3), constant)
        run(square, x, side)
        run(multiply, x, constant, y)
        tape.backward(summed(y))
    check(x.grad, 1)


@pytest.mark.parametrize("level", ["kernel", "module", "config"])
def test_enable_backward(level):
    wp.config.enable_backward = level != "config"
    options = {"kernel": {"enable_backward": False}, "module": {}, "config": {}}[level]
    kernel = wp.kernel(module="unique", **options)(square.func)
    if level == "module":
        wp.set_module_options({"enable_backward": False}, kernel.module)
    x, y = tracked(X), blank(3)
    with wp.Tape() as tape:
        run(kernel, x, y)
    with pytest.warns(UserWarning, match="stops at kernel `square`, which has enable_backward=False"):
        tape.backward(grads={y: wp.ones(3)})
    check(x.grad, 0)
    with pytest.raises(wp.GradientError, match="enable_backward=False"):
        run(kernel, x, y, adjoint=True)


def test_a_conversion_of_dtype_is_refused():
    x = wp.array(X, dtype=wp.float64, requires_grad=True)
    with wp.Tape() as tape:
        loss = summed(wp.array(x, dtype=float, requires_grad=True))
    with pytest.raises(wp.GradientError, match="converting float64 to float32"):
        tape.backward(loss)


# ---- Launching ----


def test_record_tape_and_recorded_commands():
    x, y, z = tracked(X), blank(3), blank(3)
    command = wp.launch(square, 3, [x, y], record_cmd=True)
    with wp.Tape() as tape:
        command.launch()
        command.set_params([y, z])
        command.launch()
        run(double, x, y, record_tape=False)
        wp.launch(double, 3, [y, x], record_cmd=True, record_tape=False).launch()
    assert len(tape.launches) == 2
    tape.backward(grads={z: wp.ones(3)})
    check(x.grad, 4 * X**3)


def test_record_launch_and_record_func():
    x, y = tracked(X), blank(3)
    run(square, x, y)
    tape = wp.Tape()
    tape.record_launch(square, 3, 0, [x], [y], "cpu")
    tape.record_func(lambda: y.grad.fill_(2.0), [y])
    tape.backward()
    check(x.grad, 4 * X)


def test_adjoint_launches(device):
    x, y, dx, dy = wp.array(X, dtype=float), wp.zeros(3), wp.zeros(3), wp.ones(3)
    wp.launch(square, 3, [x], [y], adj_inputs=[dx], adj_outputs=[dy], adjoint=True)
    check(dx, 2 * X)
    check(dy, 0)
    check(y, 0)

    x = tracked(X)
    command = wp.launch(square, 3, [x], [y], adj_inputs=[None], adjoint=True, record_cmd=True)
    command.set_param_by_name("y", wp.ones(3), adjoint=True)
    command.launch()
    check(x.grad, 2 * X)
    with pytest.raises(ValueError, match="adjoint of array `x` of kernel `square` must have its shape"):
        wp.launch(square, 3, [x, y], adj_inputs=[wp.zeros(2), dy], adjoint=True)
    with pytest.raises(TypeError, match="but got 3 adjoints"):
        wp.launch(square, 3, [x, y], adj_inputs=[dx, dy, dy], adjoint=True)
    with pytest.raises(ValueError, match="without adjoint=True"):
        wp.Launch(square).set_param_at_index(0, dx, adjoint=True)


def test_an_adjoint_launch_with_a_struct():
    state = State(wp.array(X, dtype=float), Inner(wp.ones(3)), 2.0)
    adjoint = State(wp.ones(3), Inner(wp.zeros(3)))
    wp.launch(advance, 3, [state, wp.vec2(5.0)], adj_inputs=[adjoint, wp.vec2()], adjoint=True)
    check(adjoint.values, 10)
    check(adjoint.inner.weights, 10 * X)
    check(state.values, X)


def test_each_thread_has_its_own_tape():
    shared, barrier, found = wp.array(X, dtype=float), threading.Barrier(3), {}

    def work(k):
        x = tracked([float(k)] * 3)
        with wp.Tape() as tape:
            barrier.wait()
            for _ in range(2):
                run(multiply, x, shared, x)
            loss = summed(x)
            barrier.wait()
        shared.zero_()
        tape.backward(loss)
        found[k] = len(tape.launches), x.grad.list()

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict.fromkeys(range(3), (3, [4, 9, 16]))


# ---- Streams and graphs ----


def test_streams(device):
    x, stream, other = tracked(X), wp.Stream(), wp.Stream()
    stream.wait_stream(wp.get_stream())
    with wp.Tape() as tape:
        run(square_in_place, x, stream=stream)
        with wp.ScopedStream(stream):
            loss = blank(1)
            run(sum_cubes, x, loss)
    other.wait_stream(stream)
    with wp.ScopedStream(other):
        x.zero_()
    tape.backward(loss)
    check(x.grad, 6 * X**5)


def test_both_passes_in_one_graph(device):
    x, y, loss, tape = tracked(X), blank(3), blank(1), wp.Tape()
    with wp.ScopedCapture() as capture:
        with tape:
            loss.zero_()
            wp.copy(y, x)
            run(square_in_place, y)
            run(sum_cubes, y, loss)
        tape.zero()
        tape.backward(loss)
    for values in X, X / 2:
        x.assign(values)
        wp.capture_launch(capture.graph)
        check(x.grad, 6 * values**5)
        check(y, values**2)


@pytest.mark.parametrize("captures_backward", [False, True])
def test_a_captured_forward_pass_with_its_backward_pass_apart(device, captures_backward):
    x, y, loss = tracked(X), blank(3), blank(1)
    with wp.ScopedCapture() as forward, wp.Tape() as tape:
        run(square, x, y)
        run(sum_cubes, y, loss)
    x.assign(X + 1)
    if captures_backward:
        with wp.ScopedCapture() as backward:
            tape.backward(loss)
    for values in X, X / 2:
        x.assign(values)
        tape.zero()
        wp.capture_launch(forward.graph)
        wp.capture_launch(backward.graph) if captures_backward else tape.backward(loss)
        check(x.grad, 6 * values**5)


# ---- Pictures ----


def test_visualize(tmp_path):
    x, a, b = tracked(X), blank(3), blank(3)
    with wp.Tape() as tape:
        run(double, x, a)
        tape.record_scope_begin("empty")
        tape.record_scope_end()
        with wp.ScopedTimer('the "rollout"', print=False):
            for _ in range(4):
                run(square, a, b)
                wp.copy(a, b)
        loss = summed(a)
    text = tape.visualize(tmp_path / "tape.dot", array_labels={x: "start"}, track_outputs=[loss])
    assert (tmp_path / "tape.dot").read_text() == text
    assert text.count('label="square"') == 1 and "repeated 4 times" in text and "empty" not in text
    assert r'label="the \"rollout\""' in text and r'label="start\nfloat32 (3,)"' in text
    assert text.count("{") == text.count("}")
    plain = tape.visualize(simplify_graph=False, hide_readonly_arrays=True, ignore_graph_scopes=True)
    assert plain.count('label="square"') == 4 and "cluster" not in plain
    assert plain.count("->") == 2 * len(tape.launches) - 1
    with pytest.raises(ValueError, match="graph_direction"):
        tape.visualize(graph_direction="LR; x")


def test_gradients_has_an_entry_for_a_struct():
    @wp.struct
    class Holder:
        values: Floats

    holder = Holder()
    holder.values = tracked([1.0, 2.0])
    with wp.Tape() as tape:
        loss = summed(holder.values)
    tape.backward(loss)
    check(tape.gradients[holder].values, 1)
    with pytest.raises(KeyError):
        tape.gradients[blank(2)]


def test_seeds_for_the_same_elements_add_up(device):
    x, y = tracked([1.0, 2.0]), blank(2)
    with wp.Tape() as tape:
        run(square, x, y)
    tape.backward(y[:1], grads={y: [10.0, 10.0], y[::-1]: [200.0, 100.0]})
    check(x.grad, [2 * 111, 4 * 210])


def test_a_seed_is_read_before_any_gradient_changes(device):
    x, y, z = tracked([1.0, 2.0]), blank(2), blank(2)
    with wp.Tape() as tape:
        run(square, x, y)
        wp.copy(z, x)
    y.grad.fill_(10.0)
    tape.backward(grads={y: wp.ones(2), z: y.grad})
    check(x.grad, [12, 14])


def test_what_a_pass_has_left_can_seed_the_next(device):
    x, y = tracked([1.0, 2.0]), blank(2)
    with wp.Tape() as tape:
        run(square_in_place, x)
        wp.copy(y, x)
    tape.backward(grads={y: wp.ones(2)})
    tape.backward(grads={y: x.grad})
    check(x.grad, [2 + 4, 4 + 16])
