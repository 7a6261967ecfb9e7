"""`Operator`, as an adapter sees it, and the recipes that replay it."""

import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled,
    coupled_maths,
    heights,
    heights_kernel,
    heights_maths,
    operator_of,
    rollout,
    rollout_body,
    rollout_maths,
    scale,
    triangle_mesh,
)
from programs import run_cpp_compiler
from stand_ins import Library, LikeTorch

import treadle as tr
from treadle.interop import TensorSpec
from treadle.interop.ops import frameworks
from treadle.interop.ops.objects import Stamped
from treadle.interop.ops.recipes import Recipe

X = np.array([0.5, -1.0, 2.0, 0.25], np.float32)
W = np.array([1.0, 3.0, -2.0, 0.5], np.float32)
SPEC = TensorSpec((4,), tr.float32)


def complex_step(f, x, direction):
    return np.imag(f(x + 1e-20j * direction.astype(float))) * 1e20


def test_derivatives_are_the_same_before_and_after_their_shortcut():
    operator = operator_of(coupled)
    for a in 1.0, 2.0, 3.0:
        tangents = [complex_step(lambda x, k=k, a=a: coupled_maths(x, W, a)[k], X, W) for k in (0, 1)]
        for got, wanted in zip(operator.jvp([0], [0, 1]).run(X, W, a, W), tangents, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-12)
        (gradient,) = operator.vjp([0], [0]).run(X, W, a, np.broadcast_to(np.float32(1), (4,)))
        np.testing.assert_allclose(gradient @ W, tangents[0].sum(), rtol=1e-6)


def test_operands_that_share_memory_have_gradients_of_their_own():
    for _ in range(3):
        of_x, of_w = operator_of(coupled).vjp([0, 1], [1]).run(X, X, 1.0, np.ones((), np.float32))
        np.testing.assert_allclose([of_x, of_w], [2 * X * X, X * X])


@pytest.mark.parametrize("op", [coupled, rollout], ids=["natively", "in Python"])
def test_batches_nest_beyond_the_rank_of_an_array(op):
    xs = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 1, 3, 4)
    rest, maths = ((W, 2.0), lambda *args: coupled_maths(*args)[0]) if op is coupled else ((0.3, 2), rollout_maths)
    for batch in xs, xs[None]:
        operator = operator_of(op)
        for _ in batch.shape[:-1]:
            operator = operator.batched([0])
        wanted = np.apply_along_axis(maths, -1, batch, *rest)
        np.testing.assert_allclose(operator.run(batch, *rest)[0], wanted, rtol=1e-6)


def test_a_shared_operand_gets_the_sum_of_its_gradients(device):
    xs = np.stack([X, W, X])
    vjp = operator_of(coupled).batched([0]).vjp([1], [1])
    (gradient,) = vjp.run(tr.array(xs), tr.array(W), 1.0, tr.array(X[:3]))
    np.testing.assert_allclose(gradient.numpy(), X[:3] @ (xs * xs))


def test_fixed_operators_are_equal_when_their_constants_are():
    operator = operator_of(scale)
    (first, tensors), (same, _), (other, _) = (operator.fix(X, a) for a in (0.0, 0.0, -0.0))
    assert first == same and hash(first) == hash(same) and first != other and tensors == [X]
    assert first.vjp([0], [0]) == same.vjp([0], [0]) and first.results(SPEC) == (SPEC,)
    np.testing.assert_array_equal(operator.fix(X, 2.0)[0].batched([0]).run(X[None])[0], [2 * X])


def test_misuse_raises():
    operator = operator_of(scale)
    with pytest.raises(TypeError, match="takes 2 operands, not 1"):
        operator.run(X)
    with pytest.raises(ValueError, match="distinct positions below 2"):
        operator.jvp([2], [0])
    with pytest.raises(TypeError, match="with respect to tensors of floats"):
        operator.vjp([1], [0]).run(X, 2.0, X)
    with pytest.raises(TypeError, match=r"must be float32 of shape \(4,\)"):
        operator.vjp([0], [0]).run(X, 2.0, X[:2])
    with pytest.raises(ValueError, match="needs one leading size"):
        operator.batched([0, 1]).run(X[None], W)


def test_a_derivative_refuses_a_mesh_that_has_changed():
    mesh, vjp, seeds = triangle_mesh(), operator_of(heights).vjp([1], [0]), np.ones(2, np.float32)
    for calls, vertices in (1, TRIANGLE), (3, 2 * TRIANGLE):  # without a shortcut, then with one
        stamped = Stamped(mesh)
        for _ in range(calls):
            (gradient,) = vjp.run(stamped, ORIGINS, seeds)
            np.testing.assert_allclose(gradient[:, 2], -2 * heights_maths(vertices, ORIGINS) ** 0.5, rtol=1e-6)
        mesh.points = tr.array(2 * vertices, dtype=tr.vec3)
        with pytest.raises(tr.GradientError, match="has changed since an op was called with it"):
            vjp.run(stamped, ORIGINS, seeds)


def test_a_gradient_that_a_constant_cannot_get_is_warned_of():
    mesh = triangle_mesh()
    mesh.points.requires_grad = True
    with pytest.warns(UserWarning, match="`mesh` of op `heights_kernel` holds an array that requires a gradient"):
        operator_of(tr.op(heights_kernel, outputs={"heights": 2})).vjp([1], [0]).run(mesh, ORIGINS, X[:2])
    assert not mesh.points.grad.numpy().any()


def test_a_tape_records_an_op_on_arrays():
    x = tr.array(X, requires_grad=True)
    with tr.Tape() as tape:
        _, total = coupled(scale(x, 2.0), tr.array(W), 1.0)
    tape.backward(total)
    np.testing.assert_allclose(x.grad.numpy(), 8 * X * W)


def test_a_graph_captures_an_op_on_arrays_and_refuses_one_on_tensors():
    x = tr.array(X)
    for _ in range(3):
        scale(X, 2.0)
    with tr.ScopedCapture() as capture:
        y = scale(x, 2.0)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            scale(X, 2.0)
    x.assign(W)
    tr.capture_launch(capture.graph)
    np.testing.assert_array_equal(y.numpy(), 2 * W)


class StandInPlugin:
    """With its own adapter and stream bridge."""

    name = "stand_in"

    def __init__(self, library):
        self.library = library

    def answer(self, hook):
        return None if hook == "treadle_converter" else self

    def wrap(self, operator):
        return operator.run

    def allocator(self, spec, device):
        return lambda: LikeTorch(self.library)

    def current_stream(self, device):
        return self.library.stream


def test_work_goes_to_the_frameworks_stream(double, monkeypatch):
    library, op = Library(double), tr.op(rollout_body, outputs={"final": "x"})
    monkeypatch.setattr(frameworks, "_known", {LikeTorch: frameworks._Plugged(StandInPlugin(library))})
    for value in 1.0, 2.0:
        final = op(LikeTorch(library, value), 0.5, 2)
        assert tr.get_stream("cuda:0").is_complete  # The double runs work only when it is waited for.
        np.testing.assert_allclose(final.read(), rollout_maths(value, 0.5, 2))
    tr.synchronize()


def kinds_of_steps(operator, *specs):
    return "".join(step.kind for step in Recipe(operator, specs, tr.get_device("cpu")).steps)


def test_a_recipe_leaves_out_needless_work():
    assert kinds_of_steps(operator_of(scale), SPEC, 2.0) == "l"
    assert kinds_of_steps(operator_of(coupled), SPEC, SPEC, 2.0) == "fl"
    assert kinds_of_steps(operator_of(scale).vjp([0], [0]), SPEC, 2.0, SPEC).count("l") == 1
    assert Recipe(operator_of(rollout), (SPEC, 1.0, 50), tr.get_device("cpu")).scratch_bytes == 2 * 64


@tr.kernel
def skips_some(x: tr.array[float], y: tr.array[float]):
    if x[tr.tid()] < 0.0:
        return
    y[tr.tid()] = 1.0


@tr.kernel
def reads_first(x: tr.array[float], y: tr.array[float]):
    y[tr.tid()] = y[tr.tid()] + x[tr.tid()]


@tr.kernel
def sets_a_component(x: tr.array[float], y: tr.array[tr.vec2]):
    y[tr.tid()][0] = x[tr.tid()]


@tr.kernel
def sets_the_first(x: tr.array[float], y: tr.array[float]):
    y[0] = x[0]


@pytest.mark.parametrize("kernel", [skips_some, reads_first, sets_a_component, sets_the_first])
def test_an_output_is_cleared_unless_it_is_certainly_overwritten(kernel):
    assert kinds_of_steps(operator_of(tr.op(kernel, outputs={"y": "x"})), SPEC) == "fl"


def test_threads_share_an_op():
    def work(a, failures):
        for size in itertools.islice(itertools.cycle((3, 40_000)), 20):
            if not (scale(np.ones(size, np.float32), a) == a).all():
                failures.append(a)

    failures = []
    threads = [threading.Thread(target=work, args=(float(a), failures)) for a in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert not failures


def test_our_xla_structs_match_jaxlibs_header():
    include = Path(pytest.importorskip("jaxlib").__file__).parent / "include"
    source, ours = Path(__file__).with_name("xla_layout.cpp"), Path(__file__).parents[2] / "native/src"
    run_cpp_compiler("-fsyntax-only", "-I", ours, "-isystem", include, source)


@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_a_body_that_computes_on_the_host_warns_that_the_derivative_stops(mode):
    def through_numpy(x: tr.array[float], y: tr.array[float]):
        y.assign(2 * x.numpy())

    derivative = getattr(operator_of(tr.op(through_numpy, outputs={"y": "x"})), mode)
    with pytest.warns(UserWarning, match="stops where its values go to the host"):
        derivative([0], [0]).run(X, W)


def test_a_shortcut_keeps_what_any_numbers_would_overwrite():
    @tr.kernel
    def cube_three(x: tr.array[float], start: int):
        i = start + tr.tid()
        x[i] = x[i] * x[i] * x[i]

    x = np.linspace(2, 3, 40, dtype=np.float32)
    gradient = operator_of(tr.op(cube_three, inout=["x"], dim=3)).vjp([0], [0])
    for start in 0, 0, 0, 1, 30:
        wanted = np.where((start <= np.arange(40)) & (np.arange(40) < start + 3), 3 * x * x, 1)
        np.testing.assert_allclose(gradient.run(x, start, np.ones_like(x))[0], wanted, rtol=1e-6)
