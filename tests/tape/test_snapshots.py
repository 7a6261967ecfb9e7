"""What a tape copies, and when."""

import gc
import itertools
import sys
import warnings

import numpy as np
import pytest
from tape_kernels import (
    Floats,
    blank,
    check,
    double,
    next_row,
    run,
    square,
    sum_cubes,
    summed,
    tracked,
)

import treadle as wp
from treadle._native import core
from treadle.runtime.handles import Handle, record_of

X = np.array([2.0, -1.0])


def blocks():
    return wp.get_memory_usage("cpu").total_blocks


def replay(x):
    with wp.ScopedCapture() as capture:
        x.fill_(10.0)
    wp.capture_launch(capture.graph)


OVERWRITES = {
    "copy": lambda x: wp.copy(x, wp.ones(2)),
    "part": lambda x: x[1:].fill_(10.0),
    "zero": lambda x: x.zero_(),
    "assign": lambda x: x.assign([10.0, 10.0]),
    "launch": lambda x: run(double, wp.ones(2), x),
    "command": lambda x: wp.launch(double, 2, [x, x], record_cmd=True).launch(),
    "graph": replay,
    "another array": lambda x: wp.array(ptr=x.ptr, dtype=wp.uint8, shape=8).zero_(),
}
EXPORTS = {
    "numpy": lambda x: x.numpy().fill(10.0),
    "interface": lambda x: np.asarray(x).fill(10.0),
    "dlpack": lambda x: np.from_dlpack(x).fill(10.0),
}


def check_overwritten(overwrite):
    x, loss = tracked(X), blank(1)
    with wp.Tape() as tape:
        run(sum_cubes, x, loss)
    overwrite(x)
    after = x.list()
    tape.backward(loss)
    check(x.grad, 3 * X**2)
    assert x.list() == after != X.tolist()


@pytest.mark.parametrize("name", OVERWRITES)
def test_an_input_is_overwritten_after_recording(device, name):
    check_overwritten(OVERWRITES[name])


@pytest.mark.parametrize("name", EXPORTS)
def test_an_input_is_changed_through_an_export(name):
    check_overwritten(EXPORTS[name])


def test_nothing_is_copied_unless_it_is_needed_and_overwritten():
    x, y, z, loss, unrelated = tracked(X), blank(2), blank(2), blank(1), wp.ones(2)
    start = blocks()
    with wp.Tape() as tape:
        run(double, x, y)  # linear, so it needs no values
        run(square, y, z)
        run(square, unrelated, unrelated)
        run(sum_cubes, y, loss)
        for overwritten in x, z, unrelated:
            overwritten.zero_()
        assert str(y) and y.list() and loss.numpy()
    assert blocks() == start
    y.zero_()
    y.zero_()
    assert blocks() == start + 1  # which both of its readers share
    tape.backward(loss)
    assert blocks() == start + 1


def test_a_tape_that_is_gone_guards_nothing():
    x, loss = tracked(X), blank(1)
    gc.disable()
    try:
        with wp.Tape() as tape:
            run(sum_cubes, x, loss)
        tape.backward(loss)
        assert core.is_guarded(x) and core.is_guarded(loss.grad)
        del tape
        assert not core.is_guarded(x) and not core.is_guarded(loss.grad)
    finally:
        gc.enable()


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_rows_of_one_array(device, is_overwritten):
    steps, start = 30, np.linspace(0.1, 1.0, 64)
    states = blank((steps + 1, 64))
    states[0].assign(start)
    size, used = states.size * 4, wp.get_memory_usage().current_bytes
    with wp.Tape() as tape:
        for t in range(steps):
            wp.launch(next_row, 64, [states, t])
    assert wp.get_memory_usage().current_bytes == used
    if is_overwritten:
        states.zero_()
        assert wp.get_memory_usage().current_bytes <= used + 2 * size
    states.grad[steps].fill_(1.0)
    tape.backward()
    expected = np.ones(64)
    for _ in range(steps):
        expected, start = expected * np.cos(start), np.sin(start)
    check(states.grad[0], expected)


def test_negative_rows_wrap():
    states = tracked([[0.0], [0.0], [0.5]])
    with wp.Tape() as tape:
        wp.launch(next_row, 1, [states, -1])
    states[2].zero_()
    tape.backward(grads={states[0]: wp.ones(1)})
    check(states.grad, [[0], [0], [np.cos(0.5)]])


# ---- Memory that is reached through pointers ----


@wp.struct
class CellRecord:
    values: Floats


class Cell(Handle):
    def __init__(self, values):
        self.device = values.device
        self._publish(CellRecord(values))


@wp.kernel
def cubes_in_handle(id: wp.uint64, loss: Floats):
    v = record_of(id, CellRecord).values[wp.tid()]
    wp.atomic_add(loss, 0, v * v * v)


@wp.kernel
def cubes_in_structs(cells: wp.array[CellRecord], loss: Floats):
    v = cells[0].values[wp.tid()]
    wp.atomic_add(loss, 0, v * v * v)


@wp.kernel
def square_in_structs(cells: wp.array[CellRecord]):
    values = cells[0].values
    values[wp.tid()] = values[wp.tid()] * values[wp.tid()]


def through_handle(x):
    cell = Cell(x)
    return lambda loss: wp.launch(cubes_in_handle, 2, [cell.id, loss]), cell


def through_structs(x):
    cells = wp.array([CellRecord(x)], dtype=CellRecord)
    return lambda loss: wp.launch(cubes_in_structs, 2, [cells, loss]), cells


@pytest.mark.parametrize("route", [through_handle, through_structs])
@pytest.mark.parametrize("is_late", [False, True])
def test_indirect_memory_is_overwritten(device, route, is_late):
    x, loss = wp.array(X, dtype=float, requires_grad=not is_late), blank(1)
    launch, owner = route(x)
    x.requires_grad = True
    with wp.Tape() as tape:
        launch(loss)
    x.fill_(10.0)
    owner.fill_(CellRecord(wp.ones(2))) if route is through_structs else owner._publish(CellRecord(wp.ones(2)))
    del launch, owner
    for count in 1, 2:
        tape.backward(loss)
        check(x.grad, count * 3 * X**2)
        check(x, 10)


@pytest.mark.parametrize("route", [through_handle, through_structs])
def test_an_array_without_a_gradient_is_read_indirectly(route):
    x, middle, loss = tracked(X), wp.zeros(2), blank(1)
    launch, _owner = route(middle)
    with wp.Tape() as tape:
        run(square, x, middle)
        launch(loss)
    with pytest.warns(UserWarning, match="stops at array `y` of kernel `square`"):
        tape.backward(loss)


@wp.struct
class Step:
    source: Floats
    factor: Floats
    target: Floats


@wp.kernel
def scale_in_structs(steps: wp.array[Step]):
    i = wp.tid()
    steps[0].target[i] = steps[0].factor[i] * steps[0].source[i]


def test_an_array_without_a_gradient_is_written_indirectly():
    x, factor = tracked(X), wp.full(2, 3.0)

    def differentiate(last):
        middle = blank(2)
        with wp.Tape() as tape:
            for source, target in (x, middle), (middle, last):
                wp.launch(scale_in_structs, 2, [wp.array([Step(source, factor, target)], dtype=Step)])
            loss = summed(last)
        tape.backward(loss)

    with warnings.catch_warnings(action="error"):  # the constant is no gap
        differentiate(blank(2))
    check(x.grad, 9)
    with pytest.warns(UserWarning, match="stops at an array that kernel `scale_in_structs` may write"):
        differentiate(wp.zeros(2))


def interrupted(work, at):
    """Whether `work` made `at` calls in the module that swaps memory. That one raises as Ctrl-C would."""
    calls = itertools.count(1)

    def profile(frame, event, argument):
        is_inside = frame.f_globals["__name__"] == "treadle.tape.swaps"
        if is_inside and event in ("call", "c_return") and next(calls) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("route", [through_handle, through_structs])
def test_indirect_memory_gets_its_contents_back_after_ctrl_c(route):
    x, loss = tracked(X), blank(1)
    launch, _owner = route(x)
    with wp.Tape() as tape:
        launch(loss)
    x.fill_(10.0)
    at = 1
    while interrupted(lambda: tape.backward(loss), at):
        check(x, 10)
        tape.zero()
        at += 1
    assert at > 10
    check(x.grad, 3 * X**2)


def test_indirect_memory_is_updated_in_place(device):
    x = tracked(X)
    cells = wp.array([CellRecord(x)], dtype=CellRecord)
    with wp.Tape() as tape:
        wp.launch(square_in_structs, 2, [cells])
        loss = summed(x)
        run(sum_cubes, x, loss)
    wp.launch(square_in_structs, 2, [cells])
    tape.backward(loss)
    check(x.grad, 2 * X + 6 * X**5)
    check(x, X**4)


@wp.kernel
def square_from_handle(id: wp.uint64, y: Floats):
    v = record_of(id, CellRecord).values[wp.tid()]
    y[wp.tid()] = v * v


def test_an_argument_that_a_handle_also_leads_to():
    x = tracked(X)
    cell = Cell(x)
    with wp.Tape() as tape:
        wp.launch(square_from_handle, 2, [cell, x])
    tape.backward(grads={x: wp.ones(2)})
    check(x.grad, 2 * X)


@wp.kernel
def cubes_in_handles(ids: wp.array[wp.uint64], loss: Floats):
    v = record_of(ids[0], CellRecord).values[wp.tid()]
    wp.atomic_add(loss, 0, v * v * v)


def test_ids_in_an_array(device):
    x, other, loss = tracked(X), tracked(X), blank(1)
    cells = Cell(x), Cell(other)
    with wp.Tape() as tape:
        wp.launch(cubes_in_handles, 2, [wp.array([cells[0].id], dtype=wp.uint64), loss])
    del cells
    x.zero_()
    tape.backward(loss)
    check(x.grad, 3 * X**2)
    check(other.grad, 0)


@wp.kernel
def clear_handle(id: wp.uint64):
    cell = record_of(id, CellRecord)
    cell.values[wp.tid()] = 10.0


@pytest.mark.parametrize("is_captured", [False, True])
def test_an_input_is_overwritten_through_a_handle(is_captured):
    def overwrite(x):
        cell = Cell(x)
        if not is_captured:
            return wp.launch(clear_handle, 2, [cell.id])
        with wp.ScopedCapture() as capture:
            wp.launch(clear_handle, 2, [cell.id])
        return wp.capture_launch(capture.graph)

    check_overwritten(overwrite)


@pytest.mark.parametrize("route", [through_handle, through_structs])
def test_tangents_of_indirect_memory(device, route):
    x, loss = wp.array(X, dtype=float), wp.zeros(1)
    launch, _ = route(x)

    def function(x):
        launch(loss)
        return loss

    direction = wp.array([1.0, 10.0], dtype=float)
    _, slope = wp.autograd.jvp(function, inputs=[x], tangents=[direction])
    check(slope, [3 * X**2 @ [1, 10]])
    _, (product,) = wp.autograd.hvp(function, inputs=[x], tangents=[direction])
    check(product, 6 * X * [1, 10])
