"""What the host does to arrays while derivatives are recorded: the gradient is right, or the user is told."""

import warnings

import numpy as np
import pytest
from tape_kernels import Floats, blank, check, double, multiply, run, square, summed, total, tracked

import treadle as wp
from treadle.runtime.handles import Handle, record_of

X = np.array([2.0, -1.0], np.float32)


@pytest.fixture(autouse=True)
def no_other_warnings():
    with warnings.catch_warnings(action="error"):
        yield


def blocks():
    return wp.get_memory_usage("cpu").total_blocks


def viewed(view):
    return (a := wp.ones(2)), view(a)


SHARED = {
    "straight": lambda: [np.ones(2, np.float32)] * 2,
    "strided": lambda: [np.ones(4, np.float32)[::2]] * 2,
    "copy=False": lambda: (wp.array(values := np.ones(2, np.float32), copy=False), values),
    "pointer": lambda: (wp.array(ptr=(values := np.ones(2, np.float32)).ctypes.data, dtype=float, shape=2), values),
    "numpy()": lambda: viewed(wp.array.numpy),
    "a view of numpy()": lambda: viewed(lambda a: a[:].numpy()[:]),
    "asarray": lambda: viewed(np.asarray),
    "dlpack": lambda: viewed(np.from_dlpack),
}


@pytest.mark.parametrize("route", SHARED)
def test_numpy_overwrites_an_input_that_it_shared_before(route):
    (w, values), x, y, loss = SHARED[route](), tracked(X), blank(2), blank(1)
    with wp.Tape() as tape:
        for weight in 2, 3, 3, 2:
            values[:] = weight
            run(multiply, x, w, y)
            run(total, y, loss)
    values[:] = 100
    tape.backward(loss)
    check(x.grad, 10)


def test_only_what_is_needed_and_lent_is_copied_and_only_once():
    x, y, w, values = tracked(X), blank(2), wp.ones(2), np.ones(2, np.float32)
    assert w.numpy()[0] == np.from_dlpack(w)[0]  # loans that are over
    view, before = x.numpy(), blocks()  # the gradient of x does not need x
    with wp.Tape():
        run(multiply, x, w, y)
        run(double, values, y)
        assert blocks() == before
        for _ in range(3):
            run(multiply, x, values, y)
        assert blocks() == before + 1
    assert view[0] == 2


@wp.kernel
def gather(x: Floats, table: Floats, y: Floats):
    i = wp.tid()
    y[i] += x[i] * table[int(wp.abs(x[i]))]


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_table_that_is_too_large_to_compare_at_each_launch(is_changed):
    x, y, table = tracked(X), blank(2), np.ones(100_000, np.float32)
    with wp.Tape() as tape:
        run(gather, x, table, y)
        table[2] += is_changed
        run(gather, x, table, y)
    table[:] = 100
    if is_changed:
        with pytest.raises(wp.GradientError, match="`table` of kernel `gather` was changed through NumPy"):
            tape.backward(grads={y: wp.ones(2)})
    else:
        tape.backward(grads={y: wp.ones(2)})
        check(x.grad, 2)


def torch_view(a):
    pytest.importorskip("torch")
    return wp.to_torch(a, requires_grad=False)


@pytest.mark.parametrize("view", [wp.array.numpy, np.asarray, np.from_dlpack, torch_view, "earlier"])
@pytest.mark.parametrize("is_changed", [False, True])
def test_the_host_changes_a_result(view, is_changed):
    x, y = tracked(X), blank(2)
    earlier = y.numpy() if view == "earlier" else None
    with wp.Tape() as tape:
        x.numpy()[0] = 3  # an input, which may change
        run(square, x, y)
        (view(y) if earlier is None else earlier)[0] += is_changed
        loss = summed(y)
        y.zero_()
    if is_changed:
        with pytest.warns(UserWarning, match="computed on the tape and then changed by the host"):
            tape.backward(loss)
    else:
        tape.backward(loss)
        check(x.grad, [6, -2])


@pytest.mark.parametrize("view", [wp.array.numpy, torch_view])
@pytest.mark.parametrize("compute", [lambda x, y: run(double, x, y), lambda x, y: wp.copy(y, x * 2.0)])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_result_changes_through_an_earlier_export(view, compute, is_changed):
    x, y = tracked(X), blank(2)
    earlier = view(y)
    earlier[0] = 5  # before it is a result
    with wp.Tape() as tape:
        compute(x, y)
        if is_changed:
            earlier[0] = 7
        loss = summed(y)
        compute(x, y)
    earlier[0] = 9  # after it was used
    if is_changed:
        with pytest.warns(UserWarning, match="computed on the tape and then changed by the host"):
            tape.backward(loss)
    else:
        tape.backward(loss)
        check(x.grad, 2)


def test_torch_may_write_to_other_rows_of_a_result():
    x, rows = tracked(X), blank((2, 2))
    earlier = torch_view(rows)
    with wp.Tape() as tape:
        run(double, x, rows[0])
        earlier[1] = 7
        loss = summed(rows[0])
    tape.backward(loss)
    check(x.grad, 2)


ALIASES = {
    "dlpack": lambda y: wp.from_dlpack(np.from_dlpack(y)),
    "pointer": lambda y: wp.array(ptr=y.ptr, dtype=float, shape=1),
    "detached": lambda y: y.to(y.device, requires_grad=False),
}
OVERWRITES = {
    "launch": lambda alias: run(double, wp.ones(len(alias)), alias),
    "copy": lambda alias: alias.assign([1.0]),
    "fill": wp.array.zero_,
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_a_result_is_overwritten_through_an_alias_without_a_gradient(alias, overwrite):
    x, y = tracked(X), blank(2)
    with wp.Tape() as tape:
        run(double, x, y)
        OVERWRITES[overwrite](ALIASES[alias](y))
        loss = summed(y)
    with pytest.warns(UserWarning) as caught:
        tape.backward(loss)
    assert any("through another array without a gradient" in str(each.message) for each in caught)


def test_an_alias_may_write_before_a_result_and_between_its_elements():
    x, both = tracked(X), wp.zeros((2, 2))
    y = both[:, 0]
    y.requires_grad = True
    with wp.Tape() as tape:
        both[:, 0].zero_()
        run(double, x, y)
        both[:, 1].fill_(1.0)
        loss = summed(y)
    tape.backward(loss)
    check(x.grad, 2)


def test_record_func_explains_a_change_and_can_run_twice():
    x, y, z = tracked(X), blank(2), blank(2)
    with wp.Tape() as tape:
        run(square, x, y)
        y.numpy()[:] *= 3
        tape.record_func(lambda: y.grad.assign(3 * y.grad.numpy()), [y])
        z.numpy()[:] = 5 * y.numpy()
        tape.record_func(lambda: y.grad.assign(y.grad.numpy() + 5 * z.grad.numpy()), [y, z])
        loss = summed(z)
    for count in 1, 2, 3:
        tape.backward(loss)
        check(x.grad, count * 30 * X)


def test_integers_that_are_copied_over_floats_stop_their_gradient():
    x, y = tracked(X), blank(2)
    with wp.Tape() as tape:
        run(square, x, y)
        wp.copy(y.view(int), wp.zeros(2, int))
        loss = summed(y)
    tape.backward(loss)
    check(x.grad, 0)


@pytest.mark.parametrize("values", [lambda x: x.numpy(), lambda x: [x], lambda x: (x.numpy()[::-1],)])
@pytest.mark.parametrize("make", [tracked, lambda data: blank(2).assign(data)])
def test_values_come_back_from_the_host(device, values, make):
    x = tracked(X)
    with wp.Tape():
        wp.array(values(x))  # no gradient is expected of this
        with pytest.warns(UserWarning, match="pass through NumPy or a list"):
            make(values(x))


def test_a_launch_is_given_the_numpy_view_of_an_array_that_has_a_gradient():
    x = tracked(X)
    with wp.Tape():
        run(double, x.numpy(), wp.zeros(2))  # no gradient is expected of this
        with pytest.warns(UserWarning, match="pass through NumPy"):
            run(double, x.numpy(), blank(2))


def written(write):
    def make(t):
        write(a := blank(2), t)
        return a

    return make


@pytest.mark.parametrize("make", [tracked, written(wp.array.assign), written(wp.copy)])
def test_a_copy_of_a_tensor_passes_its_gradient_back(make):
    t, y = pytest.importorskip("torch").tensor(X, requires_grad=True), blank(2)
    with wp.Tape() as tape:
        run(square, make(t), y)
    tape.backward(grads={y: wp.ones(2)})
    check(t.grad, 2 * X)


@pytest.mark.parametrize("read", [wp.array.numpy, wp.array.list, np.asarray, np.from_dlpack, wp.to_dlpack, torch_view])
@pytest.mark.parametrize("mode", [wp.autograd.jvp, wp.autograd.hvp])
def test_a_function_reads_a_watched_array_on_the_host(read, mode):
    def function(x):
        read(wp.ones(2))
        with pytest.warns(UserWarning, match="stops where its values go to the host"):
            read(x)
        return summed(x)

    mode(function, inputs=[wp.ones(2)], tangents=[X])


@pytest.mark.parametrize("name", ["ndarray", "min_world", "voxel_size", "bg_value"])
def test_a_volume_refuses_a_watched_array(name):
    given = {
        "ndarray": wp.ones((2, 2, 2, 3)),
        "min_world": wp.ones(3),
        "voxel_size": wp.ones(3),
        "bg_value": wp.ones(3),
    }
    with pytest.raises(wp.GradientError, match=f"would cut the gradient of `{name}`"):
        wp.autograd.jvp(lambda: wp.Volume.load_from_numpy(**given), tangents={given[name]: given[name]})


def test_a_graph_is_launched_while_recording():
    x, y = tracked(X), blank(2)
    with wp.ScopedCapture() as capture:
        run(square, x, y)
    with wp.ScopedCapture() as constant:
        wp.ones(2).zero_()
    with wp.Tape():
        wp.capture_launch(constant.graph)
        with pytest.warns(UserWarning, match="launching a graph is not recorded"):
            wp.capture_launch(capture.graph)


def test_the_loss_was_computed_after_the_tape():
    x, y = tracked(X), blank(2)
    with wp.Tape() as tape:
        run(square, x, y)
    tape.backward(y[1:])
    with pytest.warns(UserWarning, match="nothing on this tape computes"):
        tape.backward(summed(y))


# ---- Checkpoints ----


def test_a_step_that_does_not_repeat_itself(device):
    weights = [wp.ones(2)]
    with wp.Tape() as tape:
        loss = summed(wp.autograd.checkpoint(lambda _, x: run(multiply, x, weights[-1], x), tracked(X), 2))
    weights.append(wp.full(2, 1.1))
    with pytest.warns(UserWarning, match="`step` gave other results"):
        tape.backward(loss)


def test_a_step_that_uses_the_algorithms():
    x, constant = tracked(X), np.ones(2, np.float32)

    def step(_, x):
        assert wp.utils.array_sum(constant) == 2
        wp.utils.array_scan(x, x)

    with wp.Tape() as tape:
        loss = summed(wp.autograd.checkpoint(step, x, 2))
    tape.backward(loss)
    check(x.grad, [3, 1])


# ---- Objects that launches do not name ----


@wp.struct
class StoreRecord:
    values: Floats


class Store(Handle):
    def __init__(self, values):
        self.device = values.device
        self._publish(StoreRecord(values))


@wp.struct
class Slot:
    weight: float
    id: wp.uint64


@wp.func
def add_square(id: wp.uint64, i: int, loss: Floats):
    value = record_of(id, StoreRecord).values[i]
    wp.atomic_add(loss, 0, value * value)


@wp.kernel
def by_ids(ids: wp.array[wp.uint64], loss: Floats):
    add_square(ids[0], wp.tid(), loss)


@wp.kernel
def by_slots(slots: wp.array[Slot], loss: Floats):
    add_square(slots[0].id, wp.tid(), loss)


@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("kernel", [by_ids, by_slots])
@pytest.mark.parametrize("is_captured", [False, True])
def test_zero_leaves_unrelated_objects_alone(device, count, kernel, is_captured):
    x, other, loss = tracked(X), tracked(X), blank(1)
    stores = Store(x), Store(other)
    value, dtype = (stores[0].id, wp.uint64) if kernel is by_ids else (Slot(1.0, stores[0].id), Slot)
    ids = wp.full(count, value, dtype)
    other.grad.fill_(7.0)
    with wp.Tape() as tape:
        wp.launch(kernel, 2, [ids, loss])
    tape.backward(loss)
    check(x.grad, 2 * X)
    assert x in tape.gradients and other not in tape.gradients
    if is_captured:
        with wp.ScopedCapture() as capture:
            tape.zero()
        wp.capture_launch(capture.graph)
    else:
        tape.zero()
    check(x.grad, 0)
    check(other.grad, 7)


def test_ids_that_are_constants_or_signed():
    arrays, loss = [tracked(X) for _ in range(3)], blank(1)
    stores = [Store(a) for a in arrays]
    constant = wp.uint64(stores[0].id)

    @wp.kernel
    def three(signed: wp.int64, plain: wp.uint64, loss: Floats):
        add_square(constant, wp.tid(), loss)
        add_square(wp.uint64(signed), wp.tid(), loss)
        add_square(plain, wp.tid(), loss)

    with wp.Tape() as tape:
        wp.launch(three, 2, [stores[1].id, stores[2].id, loss])
    for a in arrays:
        a.zero_()
    tape.backward(loss)
    for a in arrays:
        check(a.grad, 2 * X)
