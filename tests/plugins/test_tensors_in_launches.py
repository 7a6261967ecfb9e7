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


@tr.kernel
def increment(x: tr.array[float]):
    x[tr.tid()] += 1.0


def recorded(kernel, t):
    return tr.launch(kernel, dim=len(t), inputs=[t], record_cmd=True).launch


def captured(kernel, t):
    with tr.ScopedCapture() as capture:
        tr.launch(kernel, dim=len(t), inputs=[t])
    return lambda: tr.capture_launch(capture.graph)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kernel", [increment, double])
@pytest.mark.parametrize("defer", [recorded, captured])
def test_torch_cannot_free_the_memory_of_a_later_launch(defer, kernel, requires_grad):
    t = torch.ones(100_000, requires_grad=requires_grad)
    run, storage = defer(kernel, t), weakref.ref(t.untyped_storage())
    with pytest.raises(RuntimeError, match="not resizable"):
        t.detach().resize_(200_000)
    t.data = torch.zeros(1)
    run()
    assert torch.empty(0).set_(storage()).tolist() == [2] * 100_000


@pytest.mark.parametrize("work", [lambda t: tr.launch(increment, dim=2, inputs=[t]), tr.array])
def test_torch_cannot_free_the_memory_of_queued_work(work):
    t = torch.ones(2)
    with tr.ScopedStream(tr.Stream("cpu")):
        work(t)
    with pytest.raises(RuntimeError, match="not resizable"):
        t.resize_(1000)
    tr.synchronize()


@tr.struct
class Holder:
    values: tr.array[float]


@tr.kernel
def clear_held(holders: tr.array[Holder]):
    holders[0].values[tr.tid()] = 0.0


@tr.kernel
def read_held(holders: tr.array[Holder], out: tr.array[float]):
    out[0] = holders[0].values[0]


def test_a_write_through_an_array_of_structs_gives_a_new_version():
    first, second = torch.ones(2), torch.ones(2)
    holders = tr.array([Holder(tr.from_torch(first))])
    tr.launch(read_held, dim=1, inputs=[holders, tr.zeros(1)])
    assert first._version == 0
    tr.launch(clear_held, dim=2, inputs=[holders])
    assert (first._version, first.tolist()) == (1, [0, 0])

    replay = captured(clear_held, holders)
    holders.fill_(Holder(tr.from_torch(second)))
    assert second._version == 0
    replay()
    assert (second._version, second.tolist()) == (1, [0, 1])


@tr.kernel
def double_one(x: tr.array(dtype=tr.vec3, ndim=0)):
    x[()] = 2.0 * x[()]


def test_a_lone_vector_fits_a_parameter_of_rank_zero():
    t = torch.ones(3)
    tr.launch(double_one, dim=1, inputs=[t])
    assert t.tolist() == [2, 2, 2]
