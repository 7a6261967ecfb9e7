"""Stream order with the real frameworks. Each test skips unless its framework and Treadle both have a real GPU.

A test keeps one side busy for a long time before it writes, so a missing wait reads stale values every time. Everything
is run once beforehand, since compiling a kernel, loading it and growing an allocator can each hide a missing wait.
"""

import gc
import os

import numpy as np
import pytest

import treadle as tr

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

SIZE = 1 << 16
DELAY = 4_000_000  # trips of a dependent loop: tens of milliseconds
ROUNDS = (1.0, 2.0, 3.0)  # the first warms up


@tr.kernel
def slowly_add_one(source: tr.array[float], delay: int, target: tr.array[float]):
    i = tr.tid()
    state = tr.uint32(i)
    for _ in range(delay):
        state = (state ^ (state >> tr.uint32(7))) * tr.uint32(1664525) + tr.uint32(1)
    # The load depends on the loop, so it comes late too. Every element of `source` has one value.
    target[i] = source[int(state % tr.uint32(SIZE))] + 1.0


def add_one(source, target, delay=0):
    tr.launch(slowly_add_one, SIZE, [source, delay], [target], device="cuda:0")


class Torch:
    def __init__(self):
        self.torch = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("torch has no CUDA device")
        self.to_array, self.to_tensor = tr.from_torch, tr.to_torch
        self.new_stream, self.using, self.wait = torch.cuda.Stream, torch.cuda.stream, torch.cuda.synchronize

    def full(self, value):
        return self.torch.full((SIZE,), value, device="cuda:0")

    def fill(self, tensor, value):
        tensor.fill_(value)

    def handle(self, stream):
        return stream.cuda_stream

    def values(self, tensor):
        return tensor.cpu().numpy()


class CuPy:
    def __init__(self):
        self.cupy = cupy = pytest.importorskip("cupy")
        self.to_array, self.to_tensor = tr.from_dlpack, cupy.from_dlpack
        self.wait = cupy.cuda.Device(0).synchronize

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def full(self, value):
        return self.cupy.full(SIZE, value, np.float32)

    def fill(self, tensor, value):
        tensor.fill(value)

    def handle(self, stream):
        return stream.ptr

    def values(self, tensor):
        return tensor.get()


class Paddle:
    def __init__(self):
        self.paddle = paddle = pytest.importorskip("paddle")
        if not paddle.is_compiled_with_cuda():
            pytest.skip("Paddle was built without CUDA")
        self.to_array, self.to_tensor, self.using = tr.from_paddle, tr.to_paddle, paddle.device.stream_guard

    def new_stream(self):
        return self.paddle.device.Stream("gpu:0")

    def wait(self):
        self.paddle.device.synchronize("gpu:0")

    def full(self, value):
        return self.paddle.full([SIZE], value, "float32")

    def fill(self, tensor, value):
        tensor.fill_(value)

    def handle(self, stream):
        return stream.stream_base.raw_stream

    def values(self, tensor):
        self.wait()  # `numpy()` need not follow the current stream
        return tensor.numpy()


@pytest.fixture(params=[Torch, CuPy, Paddle])
def framework(request, cuda):
    return request.param()


@pytest.fixture
def side(framework):
    """Puts the framework on a stream of its own, and gives that as a Treadle stream."""
    stream = framework.new_stream()
    with framework.using(stream):
        yield tr.Stream("cuda:0", cuda_stream=framework.handle(stream), owner=stream)
        framework.wait()


@pytest.fixture
def stall(cuda):
    """Keeps a stream busy with work that shares nothing with the test's."""
    source, target = tr.zeros(SIZE), tr.zeros(SIZE)
    tr.synchronize()
    return lambda stream: tr.launch(slowly_add_one, SIZE, [source, DELAY], [target], stream=stream)


def assert_all(values, expected):
    np.testing.assert_array_equal(values, np.full(SIZE, expected, np.float32))


@pytest.mark.parametrize("converted", [False, True])
def test_a_launch_follows_its_producer_and_the_host_goes_on(framework, side, stall, converted):
    tensor, result = framework.full(0.0), tr.zeros(SIZE)
    source = framework.to_array(tensor) if converted else tensor
    for value in ROUNDS:
        stall(side)
        framework.fill(tensor, value)
        add_one(source, result)
        assert value == ROUNDS[0] or not side.is_complete
        assert_all(result.numpy(), value + 1)


@pytest.mark.parametrize("converted", [False, True])
def test_the_next_consumer_follows_a_launch(framework, side, converted):
    tensor = framework.full(0.0)
    target = framework.to_array(tensor) if converted else tensor
    for value in ROUNDS:
        add_one(tr.full(SIZE, value), target, DELAY)
        doubled = tensor * 2
        assert value == ROUNDS[0] or not tr.get_stream().is_complete
        assert_all(framework.values(doubled), 2 * (value + 1))


def test_the_default_streams_are_in_order(framework):
    source, target = framework.full(0.0), framework.full(0.0)
    for value in ROUNDS:
        framework.fill(source, value)
        add_one(source, target, DELAY)
        framework.fill(source, -1.0)
        assert_all(framework.values(target * 2), 2 * (value + 1))


def test_a_dropped_tensor_is_not_reused_under_a_kernel(framework, side):
    result = tr.zeros(SIZE)
    for value in ROUNDS:
        add_one(framework.full(value), result, DELAY)
        others = [framework.full(-1.0) for _ in range(4)]
        assert_all(result.numpy(), value + 1)
        del others


def test_an_export_is_ready_on_the_consumers_stream(framework, side):
    for value in ROUNDS:
        result = tr.zeros(SIZE)
        add_one(tr.full(SIZE, value), result, DELAY)
        assert_all(framework.values(framework.to_tensor(result) * 2), 2 * (value + 1))


def test_a_dropped_export_is_not_reused_under_the_consumer(framework, side, stall):
    for value in ROUNDS:
        tensor = framework.to_tensor(tr.full(SIZE, value))
        stall(side)
        doubled = tensor * 2
        del tensor
        gc.collect()
        others = [tr.full(SIZE, -1.0) for _ in range(4)]
        assert_all(framework.values(doubled), 2 * value)
        del others


def test_a_graph_of_tensors_is_ordered_at_each_launch(framework, side, stall):
    source, target = framework.full(0.0), framework.full(0.0)
    with tr.ScopedCapture("cuda:0") as capture:
        add_one(source, target, DELAY)
    for value in ROUNDS:
        stall(side)
        stall(side)
        framework.fill(source, value)
        tr.capture_launch(capture.graph)
        assert_all(framework.values(target * 2), 2 * (value + 1))


@pytest.mark.parametrize("make", [Torch, Paddle])
def test_streams_convert_both_ways(make):
    framework, name = make(), make.__name__.lower()
    stream_from, stream_to = getattr(tr, f"stream_from_{name}"), getattr(tr, f"stream_to_{name}")
    theirs = framework.new_stream()
    assert (stream_from(theirs).cuda_stream, stream_from(theirs).device) == (framework.handle(theirs), "cuda:0")
    assert framework.handle(stream_to(stream_from(theirs))) == framework.handle(theirs)
    with framework.using(theirs):
        assert stream_from().cuda_stream == framework.handle(theirs)
    assert framework.handle(stream_to()) == tr.get_stream().cuda_stream

    ours = tr.Stream()
    with tr.ScopedStream(ours), framework.using(stream_to(ours)):
        source, target = framework.full(1.0), framework.full(0.0)
        add_one(source, target, DELAY)
        assert_all(framework.values(target * 2), 4)


@pytest.mark.parametrize("make", [Torch, Paddle])
def test_gradients_are_shared(make):
    framework = make()
    a = tr.ones(SIZE, requires_grad=True)
    tensor = framework.to_tensor(a)
    (3 * tensor).sum().backward()
    assert_all(a.grad.numpy(), 3)
    assert framework.to_array(tensor).grad.ptr == a.grad.ptr


def test_treadle_runs_on_torchs_default_stream():
    framework = Torch()
    source, target = framework.full(1.0), framework.full(0.0)
    with tr.ScopedStream(tr.stream_from_torch()):
        add_one(source, target, DELAY)
        assert tr.stream_to_torch() == framework.torch.cuda.default_stream(0)
    assert_all(framework.values(target), 2)


def test_a_torch_graph_captures_a_launch():
    framework = Torch()
    source, target = framework.full(0.0), framework.full(0.0)
    add_one(source, target)
    tr.synchronize()
    graph = framework.torch.cuda.CUDAGraph()
    with framework.torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="external=True"):
            add_one(source, target)
        with tr.ScopedStream(tr.stream_from_torch()), tr.ScopedCapture(external=True) as capture:
            middle = tr.empty(SIZE)
            add_one(source, middle)
            add_one(middle, target)
    del middle  # the Graph keeps it
    for value in ROUNDS:
        framework.fill(source, value)
        graph.replay()
        assert_all(framework.values(target), value + 2)
    del capture


def test_torch_takes_pinned_memory_and_the_array_interface():
    torch = Torch().torch
    pinned = tr.full(SIZE, 2.0, device="cpu", pinned=True)
    assert tr.to_torch(pinned).is_pinned()
    assert torch.from_dlpack(pinned).data_ptr() == pinned.ptr
    a = tr.clone(pinned, device="cuda:0")
    tensor = torch.as_tensor(a, device="cuda:0")
    assert tensor.data_ptr() == a.ptr
    assert_all(tensor.cpu().numpy(), 2)


def test_cupy_waits_for_the_stream_in_the_array_interface():
    framework = CuPy()
    for value in ROUNDS:
        result = tr.zeros(SIZE)
        with tr.ScopedStream(tr.Stream()), framework.new_stream():
            add_one(tr.full(SIZE, value), result, DELAY)
            tensor = framework.cupy.asarray(result)
            assert tensor.data.ptr == result.ptr
            assert_all(framework.values(tensor * 2), 2 * (value + 1))


@pytest.fixture
def jax(cuda):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for the others
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device")
    return jax


def test_a_launch_follows_a_jax_computation(jax):
    @jax.jit
    def slowly_full(value, identity):
        product = identity
        for _ in range(40):
            product = product @ identity
        return jax.numpy.full(SIZE, value * product[0, 0], np.float32)

    identity, result = jax.numpy.eye(4096, dtype=np.float32), tr.zeros(SIZE)
    for stream in (tr.get_stream(), tr.Stream()):
        for value in ROUNDS:
            stream.wait_stream(tr.get_stream())
            tr.launch(slowly_add_one, SIZE, [slowly_full(value, identity), 0], [result], stream=stream)
            tr.synchronize_stream(stream)
            assert_all(result.numpy(), value + 1)


def test_a_dropped_jax_array_is_not_reused_under_a_kernel(jax):
    result = tr.zeros(SIZE)
    for value in ROUNDS:
        add_one(jax.numpy.full(SIZE, value, np.float32), result, DELAY)
        others = [jax.numpy.full(SIZE, -1.0, np.float32) for _ in range(4)]
        assert_all(result.numpy(), value + 1)
        del others


def test_jax_follows_a_launch(jax):
    for value in ROUNDS:
        result = tr.zeros(SIZE)
        add_one(tr.full(SIZE, value), result, DELAY)
        shared = tr.to_jax(result)
        assert_all(np.asarray(shared * 2), 2 * (value + 1))
        assert shared.unsafe_buffer_pointer() == result.ptr
    assert tr.device_from_jax(shared.device) is result.device
    assert tr.device_to_jax(result.device) == shared.device
