"""What a launch accepts, and how it refuses the rest. The native path and the Python one must agree."""

import functools
import inspect
import sys
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import treadle as wp
from treadle.runtime.recording import recorded_by


@wp.kernel
def scale(factor: float, x: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = factor * x[i]


@wp.kernel
def number(out: wp.array4d(dtype=int)):
    i, j, k, m = wp.tid()
    out[i, j, k, m] += 1 + m + 10 * k + 100 * j + 1000 * i


@functools.cache
def storer(dtype):
    @wp.kernel
    def store(before: wp.int8, value: dtype, out: wp.array(dtype=dtype)):
        out[0] = value

    return store


def stored(dtype, value):
    out = wp.zeros(1, dtype=dtype)
    wp.launch(storer(dtype), 1, [-1, value, out])
    return out.numpy()[0]


def floats(*values):
    return np.array(values, np.float32)


def test_every_spelling_of_a_call():
    x = wp.array(floats(1, 2))
    calls = [
        lambda out: wp.launch(scale, 2, [3.0, x, out]),
        lambda out: wp.launch(scale, 2, (3.0, x), (out,)),
        lambda out: wp.launch(outputs=[out], dim=[2], kernel=scale, inputs=[3, x], device="cpu"),
        lambda out: wp.launch(scale, np.int64(2), [np.float32(3), x, out], [], [], [], wp.get_device()),
        lambda out: wp.launch(scale, wp.vec2i(2, 1), iter([wp.float32(3), x, out]), max_blocks=7, block_dim=64),
        lambda out: wp.launch(scale, np.array([2, 1, 1]), outputs=[3.0, x, out], stream=None, record_tape=False),
        lambda out: wp.launch(scale, **{"".join("dim"): 2}, inputs=[3.0, x, out]),
    ]
    for call in calls * 2:
        out = wp.zeros(2, dtype=float)
        assert call(out) is None
        assert out.numpy().tolist() == [3, 6]


def test_signature_is_visible():
    parameters = inspect.signature(wp.launch).parameters
    assert list(parameters)[:4] == ["kernel", "dim", "inputs", "outputs"] and parameters["record_cmd"].default is False
    assert "thread" in wp.launch.__doc__


@given(st.lists(st.integers(0, 5), max_size=4))
def test_grid_of_any_rank(dim):
    out = np.zeros((5, 5, 5, 5), np.int32)
    wp.launch(number, dim, [out])
    expected = np.zeros_like(out)
    for i, j, k, m in np.ndindex(*(*dim, 1, 1, 1, 1)[:4]):
        expected[i, j, k, m] = 1 + m + 10 * k + 100 * j + 1000 * i
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_fit_or_are_refused(name):
    dtype, limits = getattr(wp, name), np.iinfo(name)
    for value in (limits.min, limits.min + 1, 0, 1, limits.max):
        assert stored(dtype, value) == stored(dtype, dtype(value)) == stored(dtype, np.dtype(name).type(value)) == value
    for value in (limits.min - 1, limits.max + 1, 10**30):
        with pytest.raises(OverflowError, match=r"argument `value` of kernel `.*store"):
            stored(dtype, value)
    with pytest.raises(TypeError, match="argument `value`"):
        stored(dtype, 1.5)


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
@given(value=st.floats() | st.floats(width=32) | st.integers(-(2**40), 2**40))
@example(value=3.4028235e38)
@example(value=3.4028236e38)
def test_floats_round_as_numpy_does_or_are_refused(name, value):
    with np.errstate(over="ignore"):
        expected = np.float64(value).astype(name)
    if np.isinf(expected) and np.isfinite(value):
        with pytest.raises(OverflowError, match="argument `value`"):
            stored(getattr(wp, name), value)
    else:
        np.testing.assert_equal(stored(getattr(wp, name), value), expected)


def test_bools_vectors_and_matrices():
    assert [stored(wp.bool, value) for value in (True, False, wp.bool(True), np.False_)] == [True, False, True, False]
    for value in (wp.vec3(1, 2, 3), (1, 2, 3), floats(1, 2, 3)):
        assert stored(wp.vec3, value).tolist() == [1, 2, 3]
    assert stored(wp.mat22d, wp.mat22d(1, 2, 3, 4)).tolist() == [[1, 2], [3, 4]]
    for value in (wp.vec2(1, 2), wp.vec3d(1, 2, 3), (1, 2), None):
        with pytest.raises(TypeError, match=r"argument `value` of kernel .* must be vec3"):
            stored(wp.vec3, value)


def test_block_too_large_for_the_stack():
    wide = wp.types.vector(600, wp.float64)

    @wp.kernel
    def last(v: wide, out: wp.array(dtype=wp.float64)):
        out[0] = v[599]

    out = np.zeros(1)
    for _ in range(2):
        wp.launch(last, 1, [wide(*range(600)), out])
    assert out[0] == 599


def test_handle_and_uint64_are_interchangeable():
    for parameter, given_as in ((wp.handle, wp.uint64), (wp.uint64, wp.handle)):
        out = wp.zeros(1, dtype=given_as)
        wp.launch(storer(parameter), 1, [0, given_as(2**40 + 1), out])
        assert out.numpy()[0] == 2**40 + 1


def test_defaults():
    @wp.kernel
    def offset(out: wp.array(dtype=int), start: int = 5, step: int = 2):
        out[wp.tid()] = start + step * wp.tid()

    out = np.zeros(2, np.int32)
    for arguments, expected in (([], [5, 7]), ([1], [1, 3]), ([1, 9], [1, 10]), ([], [5, 7])):
        wp.launch(offset, 2, [out, *arguments])
        assert out.tolist() == expected


def read_only(a):
    a.flags.writeable = False
    return a


MISALIGNED = np.zeros(3, np.float64).view(np.uint8)[1:9].view(np.float32)
X = floats(1, 2)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"inputs": [1.0, X]}, TypeError, r"`scale` takes 3 arguments \(factor, x, out\), but got 2; it lacks `out`"),
        ({"outputs": [X]}, TypeError, "`scale` takes 3 arguments .* but got 4"),
        ({"inputs": X}, TypeError, "`inputs` of kernel `scale` must be a list"),
        ({"outputs": 1.0}, TypeError, "`outputs` of kernel `scale` must be a list"),
        ({"inputs": [None, X, X]}, TypeError, "argument `factor` of kernel `scale` must be float32, not NoneType"),
        ({"inputs": ["2", X, X]}, TypeError, "argument `factor` of kernel `scale` must be float32, not str"),
        ({"inputs": [1.0, [1.0, 2.0], X]}, TypeError, "argument `x` of kernel `scale`.*list"),
        ({"inputs": [1.0, np.zeros(2), X]}, TypeError, "argument `x` of kernel `scale`.*float64"),
        ({"inputs": [1.0, X[None], X]}, (TypeError, ValueError), "argument `x` of kernel `scale`"),
        ({"inputs": [1.0, X, read_only(X.copy())]}, ValueError, "argument `out` of kernel `scale`.*read-only"),
        ({"inputs": [1.0, MISALIGNED, X]}, ValueError, "argument `x` of kernel `scale`.*aligned"),
        ({"dim": -1}, ValueError, "`dim` of kernel `scale` must not be negative"),
        ({"dim": (0, -1)}, ValueError, "must not be negative"),
        ({"dim": 2.0}, TypeError, "`dim` of kernel `scale` must be an integer"),
        ({"dim": None}, TypeError, "must be an integer"),
        ({"dim": ""}, TypeError, "must be an integer"),
        ({"dim": (1,) * 5}, ValueError, "has 5 axes"),
        ({"dim": 2**31}, ValueError, "split it into axes"),
        ({"dim": (2**30,) * 3}, ValueError, "more than"),
        ({"kernel": floats}, TypeError, "`floats` is not one"),
        ({"device": "cuda:0"}, RuntimeError, "'cuda:0' is not available"),
        ({"block_dim": 2048}, ValueError, "`block_dim` of kernel `scale` must be at most 1024"),
        ({"max_blocks": 1.5}, TypeError, "`max_blocks` of kernel `scale` must be an integer"),
        ({"adj_outputs": [None] * 9, "adjoint": True}, TypeError, "adjoints"),
        ({"stream": object()}, TypeError, "treadle.Stream"),
        ({"input": []}, TypeError, "unexpected keyword argument 'input'"),
    ],
)
def test_mistake_is_named_and_nothing_runs(changes, error, text):
    out = floats(0, 0)
    good = {"kernel": scale, "dim": 2, "inputs": [2.0, X, out]}
    wp.launch(**good)
    out[:] = 0
    with pytest.raises(error, match=text):
        wp.launch(**good | changes)
    assert out.tolist() == [0, 0] and X.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "shape", "scalar", "folds"),
    [
        (wp.vec3, (1, 3), float, True),
        (wp.mat22, (1, 2, 2), float, True),
        (wp.mat22, (2,), float, False),
        (wp.vec3, (1, 4), float, False),
        (wp.vec3, (1, 3), int, False),
    ],
)
def test_an_array_of_scalars_is_told_when_it_can_be_folded(dtype, shape, scalar, folds):
    with pytest.raises(TypeError, match="expected an array of") as raised:
        wp.launch(storer(dtype), 1, [0, dtype(), wp.zeros(shape, scalar)])
    assert ("`view`" in str(raised.value)) == folds


def test_repeated_or_missing_argument():
    with pytest.raises(TypeError, match="multiple values for argument 'dim'"):
        wp.launch(scale, 2, [1.0, X, X], dim=2)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'dim'"):
        wp.launch(scale, inputs=[1.0, X, X])


def test_read_only_input_and_unused_none_are_fine():
    out = floats(0, 0)
    wp.launch(scale, 2, [2.0, read_only(X.copy()), out])
    wp.launch(scale, 0, [9.0, None, out])
    wp.launch(scale, (2, 0), [9.0, floats(), out])
    assert out.tolist() == [2, 4]
    with pytest.raises(Exception, match=r"`x`.*None|None.*`x`"):
        wp.launch(scale, 2, [2.0, None, out])


def test_one_kernel_serves_every_layout():
    base = np.arange(40, dtype=np.float32)
    for x in (base[:10], base[::4], base[9::-1], np.broadcast_to(base[3], 10), base[:10]):
        out = np.zeros(20, np.float32)
        wp.launch(scale, 10, [2.0, x, out[::2]])
        assert np.array_equal(out[::2], 2 * x) and not out[1::2].any()


def test_arguments_are_released():
    x, out, factor = floats(1, 2), wp.zeros(2, dtype=float), np.float32(2)
    before = [sys.getrefcount(value) for value in (x, out, factor)]
    for _ in range(10):
        wp.launch(scale, 2, [factor, x, out])
        with pytest.raises(TypeError):
            wp.launch(scale, 2, [factor, x, "out"])
        with pytest.raises(IndexError):
            wp.launch(scale, 3, [factor, x, out])
    assert [sys.getrefcount(value) for value in (x, out, factor)] == before


def test_conversion_that_empties_the_list():
    class Two:
        def __index__(self):
            inputs.clear()
            return 2

    out = floats(0, 0)
    wp.launch(scale, 2, [1.0, X, out])
    inputs = [3.0, floats(1, 2), out]
    wp.launch(scale, Two(), inputs)
    assert out.tolist() == [3, 6]


@wp.struct
class Buffers:
    source: wp.array(dtype=float)
    target: wp.array(dtype=float)


@wp.struct
class Job:
    gain: float
    buffers: Buffers


@wp.kernel
def run_job(skip: wp.int8, job: Job):
    i = wp.tid()
    job.buffers.target[i] = job.gain * job.buffers.source[i]


def test_struct_that_holds_arrays():
    out = floats(0, 0)
    job = Job(3.0, Buffers(wp.from_dlpack(read_only(X.copy())), wp.from_dlpack(out)))
    wp.launch(run_job, 2, [0, job])
    assert out.tolist() == [3, 6]
    job.buffers.target = job.buffers.source
    with pytest.raises(ValueError, match=r"field `buffers\.target` of argument `job` of kernel `run_job` is read-only"):
        wp.launch(run_job, 2, [0, job])
    with pytest.raises(TypeError, match="argument `job` of kernel `run_job` must be Job, not Buffers"):
        wp.launch(run_job, 2, [0, job.buffers])


@wp.struct
class Assorted:
    flag: bool
    job: Job
    count: wp.uint64
    turn: wp.quatd
    vars: wp.array(dtype=float)
    small: wp.int8


@wp.kernel
def run_assorted(skip: wp.int8, given: Assorted):
    given.job.buffers.target[0] = given.job.buffers.source[0]


def python_calls(run):
    """The names of the Python functions that `run` leads to."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        run()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("count", [7, 2**64 - 1])
def test_a_struct_is_packed_natively_as_python_would(count):
    source, target = wp.ones(2, requires_grad=True), wp.zeros(2)
    given = Assorted(True, Job(0.1, Buffers(source, target)), count, wp.quatd(1.0, 2.0, 3.0, 4.0), None, -3)
    calls = []
    with recorded_by(SimpleNamespace(_launch=lambda plan, call: calls.append((plan, call)))):
        wp.launch(run_assorted, 1, [0, given])
    ((plan, call),) = calls
    native, expected = call.values[1], plan.pack(1, given)
    assert (native.data, native.fields, native.objects) == (expected.data, expected.fields, expected.objects)
    assert [*map(id, (native.original, *native.arrays, *native.written))] == [*map(id, (given, source, target, target))]
    assert call.block.endswith(expected.data)


def test_structs_and_generic_kernels_stay_in_native_code():
    job, values = Job(3.0, Buffers(wp.ones(2), wp.zeros(2))), wp.zeros(2)
    for run in lambda: wp.launch(run_job, 2, [0, job]), lambda: wp.launch(add_to, 2, [1.0], [values]):
        run()
        assert not {"launch", "pack"} & set(python_calls(run))
    assert values.numpy().tolist() == [2, 2]


def test_recorded_struct_keeps_its_arrays():
    source, out = floats(1, 2), floats(0, 0)
    watch = weakref.ref(source)
    job = Job(3.0, Buffers(wp.from_dlpack(source), wp.from_dlpack(out)))
    command = wp.launch(run_job, 2, [0, job], record_cmd=True)
    job.buffers.source = source = None
    command.launch()
    assert watch() is not None and out.tolist() == [3, 6]
    del command
    assert watch() is None


@wp.kernel
def add_to(amount: Any, values: wp.array(dtype=Any)):
    values[wp.tid()] += amount


def test_generic_kernel_follows_its_arguments():
    for _ in range(2):
        cases = [(1, np.ones(2, np.int32)), (1.0, floats(1, 1)), (np.float64(1), np.ones(2))]
        for amount, values in [*cases, (wp.vec2(1.0), wp.ones(2, dtype=wp.vec2))]:
            wp.launch(add_to, 2, [amount, values])
            assert (np.asarray(values) == 2).all()
    with pytest.raises(TypeError, match="`values`"):
        wp.launch(add_to, 2, [1.0, [1.0, 2.0]])
    with pytest.raises(ValueError, match=r"argument `values` .*read-only"):
        wp.launch(add_to, 2, [1.0, read_only(floats(1, 1))])


def test_torch_tensors_are_written_in_place_and_marked():
    torch = pytest.importorskip("torch")
    x, out = torch.tensor([1.0, 2.0]), torch.zeros(2)

    def versions_move(launch):
        before = x._version, out._version
        launch()
        return x._version > before[0], out._version > before[1]

    def faulting():
        with pytest.raises(IndexError):
            wp.launch(scale, 3, [2.0, x, out])

    job = Job(2.0, Buffers(wp.from_torch(x), wp.from_torch(out)))
    for launch in (
        faulting,
        lambda: wp.launch(scale, 2, [2.0, x, out]),
        wp.launch(scale, 2, [2.0, x, out], record_cmd=True).launch,
        lambda: wp.launch(run_job, 2, [0, job]),
        lambda: wp.launch(add_to, 2, [1.0, out]),
    ):
        assert versions_move(launch) == (False, True)
    assert out.tolist() == [3, 5]


def test_jax_and_paddle_tensors():
    jnp, paddle = pytest.importorskip("jax.numpy"), pytest.importorskip("paddle")
    x, out = jnp.array([1.0, 2.0]), paddle.zeros([2])
    wp.launch(scale, 2, [2.0, x, out])
    wp.launch(add_to, 2, [1.0, out])
    assert out.tolist() == [3, 5]
    with pytest.raises(ValueError, match=r"argument `out` of kernel `scale`.*read-only"):
        wp.launch(scale, 2, [2.0, out, x])


def test_print_launches(capsys):
    out = wp.zeros(2, dtype=float)
    command = wp.launch(scale, 2, [2.0, X, out], record_cmd=True)
    for enabled in (False, True, False):
        wp.config.print_launches = enabled
        wp.launch(scale, 2, [2.0, X, out])
        command.launch()
    arguments = "factor=2.0, x=ndarray(shape=(2,), dtype=float32), out=array(shape=(2,), dtype=float32)"
    assert capsys.readouterr().out.splitlines() == [f"launch scale({arguments}) dim={d} device=cpu" for d in (2, (2,))]
