import gc
import weakref
from typing import Any

import numpy as np
import pytest

import treadle as tr

jax = pytest.importorskip("jax")
paddle = pytest.importorskip("paddle")
torch = pytest.importorskip("torch")

POINTS = np.arange(111, dtype=np.float32).reshape(37, 3)
MUTABLE = [np.array, torch.tensor, paddle.to_tensor]


@tr.kernel
def squared_lengths(points: tr.array[tr.vec3], out: tr.array[float]):
    i = tr.tid()
    out[i] = tr.dot(points[i], points[i])


@tr.kernel
def double(x: tr.array[Any]):
    i = tr.tid()
    x[i] = x[i] + x[i]


@tr.kernel
def double_vectors(x: tr.array[tr.types.vector(Any, tr.Float)]):
    i = tr.tid()
    x[i] = x[i] + x[i]


@pytest.mark.parametrize("source", [*MUTABLE, jax.numpy.array])
@pytest.mark.parametrize("target", MUTABLE)
def test_any_mix_of_libraries(source, target):
    points, out = source(POINTS)[::2], target(np.zeros(19, np.float32))
    watch = weakref.ref(points)
    tr.launch(squared_lengths, dim=19, inputs=[points], outputs=[out])
    assert out.tolist() == (POINTS[::2] ** 2).sum(axis=1).tolist()
    del points
    gc.collect(generation=0)
    assert watch() is None


@pytest.mark.parametrize("make", MUTABLE)
def test_generic_kernels_follow_the_tensor(make):
    integers, rows = make(np.arange(3)), make(np.ones((2, 5)))
    tr.launch(double, dim=3, inputs=[integers])
    tr.launch(double_vectors, dim=2, inputs=[rows])
    assert (integers.tolist(), rows.tolist()) == ([0, 2, 4], [[2] * 5] * 2)


@pytest.mark.parametrize(
    "route", [lambda t: t, tr.from_torch, lambda t: tr.from_torch(t)[:], lambda t: tr.from_torch(t, return_ctype=True)]
)
def test_only_written_torch_tensors_get_a_new_version(route):
    points, out = torch.ones(2, 3, requires_grad=True), torch.zeros(2)
    for launches in (1, 2):
        tr.launch(squared_lengths, dim=2, inputs=[points, route(out)])
        assert (points._version, out._version, out.tolist()) == (0, launches, [3, 3])
    assert points.grad is None


def test_a_launch_leaves_a_torch_tensor_resizable():
    t = torch.ones(2)
    tr.launch(double, dim=2, inputs=[t])
    assert t.resize_(1000)[:2].tolist() == [2, 2]


@pytest.mark.parametrize("route", [lambda x: x, tr.from_jax, np.asarray])
def test_a_kernel_cannot_write_to_a_jax_array(route):
    out = jax.numpy.zeros(37)
    with pytest.raises(ValueError, match=r"`out`.*read-only"):
        tr.launch(squared_lengths, dim=37, inputs=[POINTS, route(out)])
    assert not out.any()


@pytest.mark.parametrize(
    ("points", "error", "message"),
    [
        (torch.ones(2, 3, dtype=torch.float64), TypeError, "float64"),
        (torch.ones(2, 4), ValueError, r"\(2, 4\)"),
        (torch.ones(3, 2).T, ValueError, "contiguous"),
        (torch.ones(2, 2, 3), TypeError, "2-dimensional"),
        (torch.ones(2, 3, dtype=torch.complex64).conj().imag, BufferError, "wrong sign"),
        (torch.ones(2, 3, device="meta"), BufferError, "meta"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(points, error, message):
    with pytest.raises(error, match=f"`points`.*{message}"):
        tr.launch(squared_lengths, dim=2, inputs=[points, torch.zeros(2)])
