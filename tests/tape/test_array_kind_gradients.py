"""Each program runs on Treadle's arrays under a tape, and on NumPy's for finite differences."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as tr
from treadle.tape import Forward

ROWS, COLUMNS = np.array([2, 0, 2, -1], np.int32), np.array([1, 1, 0], np.int32)


def is_numpy(a):
    return isinstance(a, np.ndarray)


def on(a, indices):
    return indices if is_numpy(a) else tr.array(indices, device=a.device)


def put(a, key, values):
    if is_numpy(a):
        a[key] = values
    elif isinstance(values, float):
        a[key].fill_(values)
    else:
        tr.copy(a[key], values)


def arithmetic(x, y):
    return (x * y[1] - 2.0 / (y[:, :1] + 3.0)) ** 2


def in_place(x, y):
    z = x * 1.0
    z *= y
    z[1:] *= z[:-1]
    z *= z
    return z


def repeated_reads(x, y):
    return x[on(x, ROWS)] * y[:, on(y, COLUMNS)]


def repeated_writes(x, y):
    z = x * y
    put(z, on(z, ROWS), y * y)
    return z * z


def repeated_updates(x, y):
    z = x * x
    z[on(z, ROWS)] *= y
    return z


def fills(x, y):
    z = x * y
    w = z * z
    put(z, on(z, ROWS[:3]), 5.0)
    return z * w


def runs(x, y):
    z = x * x
    if is_numpy(z):
        for position, value in zip(range(1, 8), y[ROWS].flat[2:9], strict=True):
            z[ROWS[position // 3], position % 3] = value
    else:
        tr.copy(z[on(z, ROWS)], y[on(y, ROWS)], dest_offset=1, src_offset=2, count=7)
    return z * z


def several_results(x, y):
    if is_numpy(x):
        return np.sin(x) * y[0] + x * y[0]
    first, second = tr.map(lambda a, b: (tr.sin(a) * b, a * b), x, y[0])
    return first + second


@tr.kernel
def add_row_products(view: tr.indexedarray2d[tr.float64], y: tr.array2d[tr.float64], out: tr.indexedarray[tr.float64]):
    i = tr.tid()
    row, product = view[i], tr.float64(1.0)
    for j in range(len(row)):
        product *= row[j] + y[i, j]
    out[i] += product


def kernels(x, y):
    if is_numpy(x):
        return np.bincount(ROWS % 4, (x[np.ix_(ROWS, COLUMNS)] + y).prod(axis=1))
    out = tr.zeros(4, tr.float64, requires_grad=True)
    tr.launch(add_row_products, 4, [x[on(x, ROWS), on(x, COLUMNS)], y, out[on(x, ROWS)]])
    return out


def check(program):
    random = np.random.default_rng(0)
    values = random.uniform(0.5, 1.5, (2, 4, 3))
    weights = random.normal(size=program(*values).shape)
    steps = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
    expected = [np.vdot(weights, program(*(values + step)) - program(*(values - step))) / 2e-6 for step in steps]

    x, y = (tr.array(each, requires_grad=True) for each in values)
    with tr.Tape() as tape:
        result = program(x, y)
    tape.backward(grads={result: tr.array(weights)})
    assert_allclose(result.numpy(), program(*values))
    assert_allclose(np.ravel([x.grad.numpy(), y.grad.numpy()]), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("program", [arithmetic, in_place, repeated_reads, fills, runs, several_results, kernels])
def test_gradients_agree_with_finite_differences(program):
    check(program)


@pytest.mark.parametrize("program", [repeated_writes, repeated_updates])
def test_only_the_write_that_is_kept_has_a_gradient(device, program):
    check(program)


@pytest.mark.parametrize("program", [in_place, repeated_updates, runs])
def test_tangents_agree_with_finite_differences(program):
    values, direction = np.random.default_rng(0).uniform(0.5, 1.5, (2, 2, 4, 3))
    expected = (program(*(values + 1e-6 * direction)) - program(*(values - 1e-6 * direction))) / 2e-6
    x, y = (tr.array(each) for each in values)
    with Forward() as forward:
        forward.seed(x, tr.array(direction[0]))
        forward.seed(y, tr.array(direction[1]))
        result = program(x, y)
    assert_allclose(forward.tangent(result).numpy(), expected, rtol=1e-6)


def test_an_adjoint_launch_takes_the_gradient_of_the_data_or_a_view_of_it():
    x, gradient, seed = tr.array([2.0, 3.0, 4.0], float), tr.zeros(3), np.ones(4, np.float32)
    kernel = tr.map(lambda v: v * v, x[ROWS], return_kernel=True)
    for given in gradient, gradient[ROWS]:
        tr.launch(kernel, 4, [x[ROWS]], [tr.zeros(4)], [given], [tr.array(seed)], adjoint=True)
    assert gradient.list() == [8, 0, 48]


def test_many_repeats_on_many_threads():
    indices = np.random.default_rng(1).integers(0, 1000, 100_000, np.int32)
    x, y = tr.ones(1000, requires_grad=True), tr.zeros(1000, requires_grad=True)
    with tr.Tape() as tape:
        picked = x[indices].contiguous()
        y[indices].assign(picked)
    tape.backward(grads={y: tr.full(1000, 0.5), picked: tr.ones(len(indices))})
    assert_allclose(x.grad.numpy(), np.bincount(indices) + 0.5)
    assert_allclose(x[indices[:5]].grad.numpy(), x.grad.numpy()[indices[:5]])


def fabric_over(bucket):
    attribute = {"type": (True, "f4", 1, 0, ""), "access": 2, "pointers": [bucket.ctypes.data], "counts": [len(bucket)]}
    return tr.fabricarray({"version": 1, "device": "cpu", "attribs": {"a": attribute}}, "a")


@pytest.mark.parametrize("size", [3, 5000])
def test_a_fabric_array_is_a_constant_whose_old_values_are_kept(size):
    bucket = np.full(size, 3.0, np.float32)
    fa, x = fabric_over(bucket), tr.ones(size, requires_grad=True)
    with tr.Tape() as tape:
        y = x * fa
    fa.zero_()
    tape.backward(grads={y: tr.ones(size)})
    assert (x.grad.numpy() == 3).all()
    assert not bucket.any()


@pytest.mark.parametrize("size", [3, 5000])
def test_a_gradient_that_stops_at_a_fabric_array_gives_a_warning(size):
    bucket = np.zeros(size, np.float32)
    fa, x = fabric_over(bucket), tr.ones(size, requires_grad=True)
    with tr.Tape() as tape:
        fa.assign(x)
        y = x * fa
    with pytest.warns(UserWarning, match="the gradient stops"):
        tape.backward(grads={y: tr.ones(size)})


@pytest.mark.parametrize(
    "duplicate",
    [lambda a: tr.array(a[tr.array([0, 1], int)], requires_grad=True), copy.copy, copy.deepcopy],
    ids=["array of an indexed array", "copy", "deepcopy"],
)
def test_other_ways_to_copy_pass_the_gradient_back(device, duplicate):
    x = tr.array([1, 2], float, requires_grad=True)
    x.grad.fill_(10.0)
    with tr.Tape() as tape:
        y = duplicate(x)
    tape.backward(grads={y: [3.0, 4.0]})
    assert (y.list(), x.grad.list()) == ([1, 2], [13, 14])


@pytest.mark.parametrize("read", [tr.indexedarray.numpy, tr.indexedarray.list])
def test_forward_mode_hears_of_an_indexed_array_that_goes_to_the_host(read):
    def function(x):
        with pytest.warns(UserWarning, match="stops where its values go to the host"):
            read(x[tr.array([0], int)])
        return x

    tr.autograd.jvp(function, inputs=[tr.ones(2)], tangents=[[1.0, 1.0]])


def test_the_values_of_an_indexed_array_come_back_from_the_host():
    x = tr.ones(2, requires_grad=True)
    with tr.Tape(), pytest.warns(UserWarning, match="pass through NumPy"):
        tr.array(x[tr.array([0], int)].numpy(), requires_grad=True)
