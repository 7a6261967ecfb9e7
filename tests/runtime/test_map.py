import math
import operator
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as shapes
from numpy.testing import assert_allclose, assert_array_equal

import treadle as tr

X = np.array([1.0, 2.0, 4.0], np.float32)
SCALE = 2.0


@given(shapes.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3))
def test_broadcasting_agrees_with_numpy(case):
    a, b = (np.arange(math.prod(shape), dtype=np.float32).reshape(shape) for shape in case.input_shapes)
    result = tr.array(a) - tr.array(b)
    assert result.shape == case.result_shape
    assert_array_equal(result.numpy(), a - b)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_operators(name):
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    a = tr.array(X)
    assert_allclose(plain(a, 3).numpy(), plain(X, 3), 1e-6)
    assert_allclose(plain(np.float32(3), a).numpy(), plain(3, X), 1e-6)
    assert in_place(a, 3) is a
    assert_allclose(a.numpy(), plain(X, 3), 1e-6)


def test_operators_mean_what_they_do_in_kernels(device):
    assert (tr.array([-7, 7], int) / 2).list() == [-3, 3]
    assert (-(+tr.array(X))).list() == [-1, -2, -4]
    assert (tr.mat22(0, 1, 2, 0) * tr.array([[1, 2]], tr.vec2)).list() == [tr.vec2(2, 2)]


def test_plain_numbers_take_the_type_that_they_meet():
    wide = tr.array(X, tr.float64)
    assert (wide * 0.1).list() == [0.1, 0.2, 0.4]
    assert (tr.ones(1, tr.int64) + 2**40).list() == [2**40 + 1]
    assert (tr.ones(1, tr.uint8) + 255).list() == [0]
    assert tr.map(lambda x, n, s: x * s + tr.float64(n // 2), wide, 3, 0.1).list() == [1.1, 1.2, 1.4]
    assert tr.map(lambda x, n: x * n, tr.array(X), 2).list() == [2, 4, 8]
    assert tr.map(lambda x, on: x if on else -x, tr.array(X), False).list() == [-1, -2, -4]


def test_numbers_are_arguments_of_one_kernel():
    a, out = tr.array(X), tr.zeros(3)
    kernel = tr.map(tr.mul, a, 2.0, return_kernel=True)
    assert tr.map(tr.mul, a[1:], 5.0, return_kernel=True) is kernel
    tr.launch(kernel, 3, [a, 3.0], [out])
    assert out.list() == [3, 6, 12]


@tr.func
def split(x: float, base: tr.float64 = 2.0):
    return int(x), tr.float64(x) / base


def test_every_kind_of_function():
    def longer(x):
        if x > 1.5:
            return tr.vec2(x, 0.0)
        return tr.vec2(0.0, x)

    a = tr.array(X)
    assert tr.map(longer, a).numpy().tolist() == [[0, 1], [2, 0], [4, 0]]
    assert tr.map(tr.clamp, a, 1.5, 3).list() == [1.5, 2, 3]
    assert_allclose(tr.map(math.sin, a).numpy(), np.sin(X), 1e-6)
    assert tr.map(max, a, 3.0).list() == [3, 3, 4]
    assert tr.map(tr.float16, a).dtype is tr.float16
    assert tr.map(tr.vec2, a, 0.0).numpy().tolist() == [[1, 0], [2, 0], [4, 0]]
    assert tr.map(tr.where, tr.map(lambda x: x > 1.5, a), a, 0).list() == [0, 2, 4]
    assert [each.list() for each in tr.map(split, a, 10)] == [[1, 2, 4], [0.1, 0.2, 0.4]]


def test_lambdas_that_share_a_line_or_span_several():
    a = tr.array(X)
    first, second, nested = (lambda x: x + 1.0), (lambda x: x + 2.0), (lambda k: lambda x: x + k)(3.0)
    assert [tr.map(f, a).list()[0] for f in (first, second, nested)] == [2, 3, 4]
    spread = tr.map(
        lambda x, y=10.0: (
            x,
            y,
        ),
        a,
    )
    assert spread[1].list() == [10, 10, 10]


def test_python_functions_see_names_as_they_are_now(monkeypatch):
    a, settings, kernels = tr.ones(1), types.SimpleNamespace(), []
    for value in 1.0, 3.0, 1.0:
        monkeypatch.setitem(globals(), "SCALE", value)
        settings.scale = value
        for f in (lambda x: x * SCALE), (lambda x: x * value), (lambda x: x * settings.scale):  # noqa: B023
            assert tr.map(f, a).list() == [value]
            kernels.append(tr.map(f, a, return_kernel=True))
    assert kernels[:3] == kernels[6:]


def test_outputs_may_overlap_inputs(device):
    values = np.arange(40, dtype=np.float32)
    a = tr.array(values)
    for each in a, values:
        each[1:] += each[:-1]
        each -= each[::-1]
        each *= each[3:4]
    assert_array_equal(a.numpy(), values)


def test_several_outputs_of_any_kind():
    a, b, picks = tr.array(X), tr.zeros(3), np.array([2, 0, 2], np.int32)
    out = [b, a]
    assert tr.map(lambda x, y: (x, y), a, b, out=out) is out
    assert (a.list(), b.list()) == ([0, 0, 0], [1, 2, 4])
    tr.map(lambda x: (x, -x), b, out=[a[picks], b])
    assert (a.list(), b.list()) == ([2, 0, 4], [-1, -2, -4])


def test_an_indexed_update_is_buffered_as_in_numpy():
    a, values, picks = tr.array(X), X.copy(), np.array([2, 0, 2], np.int32)
    a[picks] += tr.array(X)
    values[picks] += X
    assert_array_equal(a.numpy(), values)
    with pytest.raises(TypeError, match="cannot be assigned"):
        a[picks] = tr.array(X)


def test_tensors_are_inputs_and_outputs():
    def flip(v: tr.vec3):
        return tr.vec3(v.z, v.y, v.x)

    out = np.zeros((1, 3), np.float32)
    assert tr.map(flip, X[None], out=out) is out
    assert out.tolist() == [[4, 2, 1]]
    a = tr.array(X)
    a += X
    assert a.list() == [2, 4, 8]
    assert type(a + X) is type(X + a) is np.ndarray


def test_torch_tensors_keep_their_gradients_and_identity():
    torch = pytest.importorskip("torch")
    a, tensor = tr.array(X), torch.ones(3)
    assert (a + tensor).list() == [2, 3, 5]
    tr.copy(tensor, a[torch.tensor([2, 2, 0], dtype=torch.int32)])
    assert tensor.tolist() == [4, 4, 1]
    with pytest.raises(TypeError):
        tensor += a
    with pytest.raises(BufferError, match="requires a gradient"):
        a * tensor.requires_grad_()


def test_only_float_results_inherit_gradients():
    whole, part = tr.map(split, tr.array(X, requires_grad=True), 10)
    assert (whole.requires_grad, part.requires_grad, (tr.array(X) * 2).requires_grad) == (False, True, False)


def test_a_graph_replays_a_map(device):
    a = tr.array(X)
    with tr.ScopedCapture() as capture:
        a += a * 2.0
    tr.capture_launch(capture.graph)
    tr.capture_launch(capture.graph)
    assert a.list() == [9, 18, 36]


def nothing(x):
    pass


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: tr.map(tr.add, a, tr.ones(2), out=a), ValueError, r"\(3,\) and \(2,\) cannot be broadcast"),
        (lambda a: operator.iadd(a, tr.ones((2, 3))), ValueError, r"shape \(3,\), but .* \(2, 3\)"),
        (lambda a: operator.iadd(a, tr.ones(3, int)), TypeError, "float32 and int32"),
        (lambda a: tr.map(int, a, out=a), TypeError, "gives int32, but its output array holds float32"),
        (lambda a: tr.map(split, a, out=a), TypeError, "`out` has 1 array"),
        (lambda a: tr.map(tr.neg, a, out=[]), ValueError, "empty"),
        (lambda a: tr.map(tr.neg, a, out=3), TypeError, "`out` of map"),
        (lambda a: tr.map(tr.neg, a, out=np.broadcast_to(X[:1], 3)), ValueError, "read-only"),
        (lambda a: tr.map(tr.add, 1, 2, out=a), ValueError, "at least one array"),
        (lambda a: tr.map(tr.add, a, "1"), TypeError, "input 1 .* not str"),
        (lambda a: tr.map(3, a), TypeError, "function first"),
        (lambda a: tr.map(np.sinc, a), TypeError, "plain Python"),
        (lambda a: tr.map(nothing, a), TypeError, "returns None"),
        (lambda a: tr.map(lambda x, y: x, a), TypeError, "'y'"),
        (lambda a: tr.map(lambda x: x.w, a), tr.CompileError, r"no attribute `w`\n.*test_map\.py"),
        (lambda a: tr.map(eval("lambda x: x"), a), tr.CompileError, "kept no source"),
        (lambda a: a + None, TypeError, "unsupported operand"),
        (lambda a: tr.ones(1, tr.uint8) + 256, OverflowError, "256"),
        (lambda a: tr.ones(1, int) // 0, ZeroDivisionError, "zero"),
    ],
)
def test_mistakes_are_named_and_change_nothing(use, error, message):
    a = tr.array(X)
    with pytest.raises(error, match=message):
        use(a)
    assert_array_equal(a.numpy(), X)


def test_a_numpy_operand_warns_that_it_ends_the_gradient():
    with tr.Tape(), pytest.warns(RuntimeWarning, match="the result is NumPy's"):
        assert (tr.ones(3, requires_grad=True) * X).tolist() == X.tolist()


def test_an_output_whose_elements_overlap_is_refused():
    memory = tr.zeros(1)
    repeated = tr.array(ptr=memory.ptr, shape=3, strides=(0,), dtype=float, device="cpu")
    with pytest.raises(ValueError, match="`out` of map would be written, but its elements overlap"):
        repeated += 1
    assert memory.list() == [0]
