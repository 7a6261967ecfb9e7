"""`op` on NumPy's and Treadle's arrays: declarations, calls and mistakes."""

import copy
import inspect
import pickle
from typing import Any

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled,
    coupled_maths,
    first_heights,
    gather,
    generic,
    heights,
    heights_maths,
    project,
    rollout,
    rollout_maths,
    scale,
    scale_kernel,
    square,
    square_kernel,
    step_kernel,
    triangle_mesh,
)

import treadle as tr

X = np.array([0.5, -1.0, 2.0, 0.25], np.float32)
W = np.array([1.0, 3.0, -2.0, 0.5], np.float32)
POINTS = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_numpy_in_gives_numpy_out():
    for a in 2.0, 3, np.float32(4), np.array(5.0), tr.float32(6), 7.0:
        y = scale(X, a)
        assert type(y) is np.ndarray and y.dtype == np.float32
        np.testing.assert_array_equal(y, float(a) * X)


def test_arrays_in_give_arrays_out(device):
    along, moved = project(tr.array(POINTS, dtype=tr.vec3), tr.vec3(0.0, 1.0, 0.0))
    assert (along.dtype, moved.dtype, moved.shape, moved.device) == (tr.float32, tr.vec3, (4,), tr.get_device())
    np.testing.assert_array_equal(along.numpy(), POINTS[:, 1])
    np.testing.assert_array_equal(scale(tr.array(X), tr.array([2.0], dtype=float)).numpy(), 2 * X)


def test_outputs_start_at_zero_on_every_call():
    for a in 1.0, 2.0, 2.0, 3.0:
        y, total = coupled(X, W, a)
        assert total.shape == ()
        for got, wanted in zip((y, total), coupled_maths(X, W, a), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6)


def test_arguments_go_by_position_or_name_and_have_defaults():
    @tr.kernel
    def shifted(y: tr.array[float], x: tr.array[float], by: float = 1.0):
        y[tr.tid()] = x[tr.tid()] + by

    shift = tr.op(shifted, outputs={"y": "x"})
    assert str(inspect.signature(shift)) == "(x, by=1.0)" and shift.__name__ == "shifted"
    np.testing.assert_array_equal(shift(X), X + 1)
    np.testing.assert_array_equal(shift(by=2.0, x=X), X + 2)
    for call, message in [
        (lambda: shift(), "lacks `x`"),
        (lambda: shift(X, 1.0, 2.0), "got 3 arguments"),
        (lambda: shift(X, x=X), "a second `x`"),
        (lambda: shift(X, y=X), "unexpected `y`"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_shapes_count_elements():
    for axis in (0.0, 0.0, 1.0), np.array([0.0, 0.0, 1.0]), tr.vec3(0.0, 0.0, 1.0):
        along, moved = project(POINTS, axis)
        np.testing.assert_array_equal(along, POINTS[:, 2])
        np.testing.assert_array_equal(moved, POINTS + np.float32([0, 0, 1]))


def test_shapes_and_dim_can_be_functions_of_inputs():
    @tr.kernel
    def powers(x: tr.array[tr.vec3], count: int, y: tr.array2d[float]):
        i, k = tr.tid()
        y[i, k] = x[i][0] * float(k)

    table = tr.op(powers, outputs={"y": lambda x, count: (len(x), count)})
    for count in 2, 3, 2, 3, 2, 3:
        np.testing.assert_array_equal(table(POINTS, count), POINTS[:, :1] * np.arange(count))
    half = tr.op(scale_kernel, outputs={"y": "x"}, dim=lambda x: x.size // 2)
    for _ in range(3):
        np.testing.assert_array_equal(half(X, 1.0), [0.5, -1, 0, 0])
    with pytest.raises(ValueError, match="none negative"):
        table(POINTS, -1)
    with pytest.raises(TypeError, match="depends on `count`, so that must be a Python number"):
        table(tr.array(POINTS, dtype=tr.vec3), tr.array([2], dtype=int))


def test_inout_returns_an_updated_copy():
    x = X.copy()
    for _ in range(3):
        np.testing.assert_array_equal(square(x), X * X)
    np.testing.assert_array_equal(x, X)


def test_strided_read_only_and_empty_inputs():
    for x in X[::2], X[::-1], np.broadcast_to(X[:1], (5,)), X[:0]:
        for _ in range(3):
            np.testing.assert_array_equal(scale(x, 2.0), 2 * x)


@pytest.mark.parametrize("x", [X.astype(np.float64) / 3, np.arange(4), POINTS], ids=["float64", "int64", "vec3"])
def test_generic_kernels_follow_their_inputs(x):
    for a in (2, 3, 4) if x.dtype.kind == "i" else (0.1, 0.2, 3):
        y = generic(x, a)
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(y, x * a)


def test_an_overload_gives_the_dtype_of_an_output():
    @tr.kernel
    def convert(x: tr.array[Any], y: tr.array[Any]):
        y[tr.tid()] = y.dtype(x[tr.tid()])

    tr.overload(convert, [tr.array[float], tr.array[tr.int16]])
    y = tr.op(convert, outputs={"y": "x"})(X)
    assert y.dtype == np.int16 and y.tolist() == [0, -1, 2, 0]


def test_a_function_makes_several_launches(device):
    wanted = rollout_maths(X, 0.3, 3)
    np.testing.assert_allclose(rollout(tr.array(X), 0.3, 3).numpy(), wanted, rtol=1e-6)
    np.testing.assert_allclose(rollout(tr.array(X), tr.array([0.3], dtype=float), 3).numpy(), wanted, rtol=1e-6)
    np.testing.assert_allclose(rollout(X, 0.3, 3), wanted, rtol=1e-6)
    with pytest.raises(TypeError, match="`steps` was passed to the op as a tensor"):
        rollout(tr.array(X), 0.3, tr.array([3], dtype=int))


def test_an_op_can_call_another():
    def twice(x: tr.array[float], a: float, y: tr.array[float]):
        tr.copy(y, scale(scale(x, a), -a))

    y = tr.op(twice, outputs={"y": "x"})(tr.array(X), tr.array([2.0], dtype=float))
    np.testing.assert_array_equal(y.numpy(), -4 * X)


def test_a_scalar_tensor_converts_as_a_number_would():
    x, indices = tr.array(X), tr.array([0, 1], dtype=int)
    assert gather(x, indices, tr.array([2], dtype=tr.int64)).list() == [2.0, 0.25]
    with pytest.raises(OverflowError, match="`shift` must be int32, and 4294967296 does not fit"):
        gather(x, indices, tr.array([2**32], dtype=tr.int64))
    with pytest.raises(TypeError, match="`shift` of op `gather_kernel` must be one int32, but it is float32"):
        gather(x, indices, tr.array([2.0], dtype=float))
    with pytest.raises(TypeError, match=r"must be one float32, but it is float32 of shape \(4,\)"):
        scale(x, x)


def test_meshes_go_as_objects_ids_or_with_other_points():
    low, high = triangle_mesh(), triangle_mesh(2 * TRIANGLE)
    for mesh, vertices in [(low, TRIANGLE), (high, 2 * TRIANGLE), (low, TRIANGLE)]:
        for given in mesh, mesh.id, low.with_points(vertices), low.with_points(tr.array(vertices, dtype=tr.vec3)):
            np.testing.assert_allclose(heights(given, ORIGINS), heights_maths(vertices, ORIGINS), rtol=1e-6)
    for dtype in np.int32, np.int64, np.uint64:
        assert first_heights(np.array([high.id, low.id], dtype)).tolist() == [2.0, 1.0]
    with pytest.raises(ValueError, match=r"`mesh\.points` of op `heights_kernel` has 2 vertices, but the mesh has 3"):
        heights(low.with_points(TRIANGLE[:2]), ORIGINS)
    with pytest.raises(TypeError, match=r"`mesh\.points` is from NumPy and `origins` from Treadle"):
        heights(low.with_points(TRIANGLE), tr.array(ORIGINS, dtype=tr.vec3))


def test_inputs_are_never_modified():
    def clobber(x: tr.array[float], y: tr.array[float]):
        tr.launch(step_kernel, 4, [y, 1.0, x])

    x = X.copy()
    with pytest.raises(ValueError, match="writes to `y`, but an op never changes an input"):
        tr.op(scale_kernel, outputs={"x": "y"})(2.0, x)
    with pytest.raises(ValueError, match="read-only"):
        tr.op(clobber, outputs={"y": "x"})(x)
    np.testing.assert_array_equal(x, X)


def test_a_fault_raises_with_its_line():
    indices = np.zeros(2, np.int32)
    for shift in 0, 1, 2:
        assert gather(X, indices, shift).tolist() == [X[shift]] * 2
    with pytest.raises(IndexError, match=r"index 4 is out of bounds(.|\n)*y\[i\] = x\[indices\[i\] \+ shift\]"):
        gather(X, indices, 4)
    with pytest.raises(TypeError, match=r"`shift` .* must be int32"):
        gather(X, indices, 1.5)
    with pytest.raises(OverflowError, match="`shift`"):
        gather(X, indices, 2**40)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: scale(X.astype(np.float64), 1.0), TypeError, "`x` of op .* float64 of shape .*convert it to float32"),
        (lambda: scale(POINTS, 1.0), TypeError, r"`x` of op .* shape \(4, 3\)"),
        (lambda: scale([1.0], 1.0), TypeError, "`x` of op .* must be a tensor, not list"),
        (lambda: scale(None, 1.0), TypeError, "is that of `x`, which is None"),
        (lambda: scale(X.astype(complex), 1.0), TypeError, "`x` of op `scale_kernel`"),
        (lambda: project(POINTS.T, 1.0), TypeError, "`points` of op .* must be array"),
        (lambda: coupled(X, tr.array(W), 1.0), TypeError, "`w` is from Treadle and `x` from NumPy"),
        (lambda: tr.op(scale_kernel, outputs={"y": (2, 2)})(X, 1.0), ValueError, "cannot have the shape"),
        (lambda: tr.op(scale_kernel), ValueError, "would return nothing"),
        (lambda: tr.op(scale_kernel, outputs=["y"]), TypeError, "maps parameter names to shapes"),
        (lambda: tr.op(scale_kernel, outputs={"z": "x"}), ValueError, "no parameter `z`"),
        (lambda: tr.op(scale_kernel, outputs={"y": "z"}), ValueError, "names `z`"),
        (lambda: tr.op(scale_kernel, outputs={"y": lambda z: 1}), ValueError, "names `z`"),
        (lambda: tr.op(scale_kernel, outputs={"y": 1.5}), TypeError, "must be an integer"),
        (lambda: tr.op(scale_kernel, outputs={"a": 1}), TypeError, "not annotated as an array"),
        (lambda: tr.op(square_kernel, outputs={"x": 1}, inout=["x"]), ValueError, "named twice"),
        (lambda: tr.op(print, outputs={"x": 1}), TypeError, "a kernel or a Python function"),
    ],
)
def test_mistakes_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_mixing_devices_names_the_arguments(cuda):
    with pytest.raises(RuntimeError, match="`x` is on cuda:0 and `w` on cpu"):
        coupled(tr.array(X), tr.array(W, device="cpu"), 1.0)


def declared():
    return tr.op(scale_kernel, outputs={"y": "x"})


from_a_factory = declared()


class Layer:
    op = declared()


def test_an_op_is_copied_and_pickled_as_a_function_is():
    for op in scale, rollout, from_a_factory, Layer.op:
        assert pickle.loads(pickle.dumps(op)) is op
    assert pickle.dumps(scale, 0) == b"cop_kernels\nscale\np0\n."  # which names nothing of Treadle's
    local = declared()
    assert copy.copy(local) is copy.deepcopy(local) is local
    with pytest.raises(pickle.PicklingError, match=r"op `scale_kernel` is pickled by its name.*at the top level"):
        pickle.dumps(local)


def test_a_required_keyword_may_follow_a_default():
    def body(x: tr.array[float], a: float = 2.0, *, b: float, y: tr.array[float]):
        tr.launch(scale_kernel, len(x), [x, a * b, y])

    op = tr.op(body, outputs={"y": "x"})
    assert repr(op) == "<treadle op body(x, a=2.0, b) -> y>"
    np.testing.assert_array_equal(op(X, b=3.0), 6 * X)


def test_the_op_of_a_method_follows_a_deep_copy_of_its_object():
    class Model:
        def __init__(self):
            self.op, self.factor = tr.op(self.body, outputs={"y": "x"}), 2.0

        def body(self, x: tr.array[float], y: tr.array[float]):
            tr.launch(scale_kernel, len(x), [x, self.factor, y])

    model = Model()
    twin = copy.deepcopy(model)
    twin.factor = 3.0
    np.testing.assert_array_equal([model.op(X), twin.op(X)], [2 * X, 3 * X])
    assert copy.deepcopy(model.op) is model.op


@tr.kernel
def total_kernel(x: tr.array[float], total: tr.array[float]):
    total[0] += x[tr.tid()]


@pytest.mark.parametrize("shape", [(), 1, (1,)])
def test_a_sum_without_dim_warns_that_it_runs_one_thread(shape):
    with pytest.warns(UserWarning, match="runs only one thread.*`total`"):
        assert tr.op(total_kernel, outputs={"total": shape})(np.ones(5, np.float32)) == 1


@pytest.mark.filterwarnings("error")
def test_one_thread_that_is_meant_gives_no_warning():
    @tr.kernel
    def last_kernel(x: tr.array[float], last: tr.array[float]):
        last[0] = x[-1]

    x = np.float32([1, 2, 3])
    assert tr.op(last_kernel, outputs={"last": ()})(x) == 3
    assert tr.op(total_kernel, outputs={"total": ()}, dim=1)(x) == 1
    assert tr.op(total_kernel, outputs={"total": "x"})(x[:1]) == 1


def test_launching_an_op_says_that_it_is_an_op():
    with pytest.raises(TypeError, match=r"<treadle op scale_kernel.* is not one"):
        tr.launch(scale, 1, [])
