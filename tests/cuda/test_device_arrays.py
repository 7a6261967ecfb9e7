"""Arrays on CUDA devices and in pinned memory. The double also fails any test whose accesses are not in order."""

import gc
import threading
import weakref

import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as tr
from treadle.runtime import transfer_kernels

pytestmark = pytest.mark.cuda

PLACES = {
    "cpu": {"device": "cpu"},
    "pinned": {"device": "cpu", "pinned": True},
    "cuda:0": {"device": "cuda:0"},
    "cuda:1": {"device": "cuda:1"},
}


@tr.struct
class Row:
    weights: tr.array[float]
    label: int


@tr.struct
class Mixed:
    flag: tr.bool
    position: tr.vec3h
    mass: tr.float64


@tr.kernel
def double_all(a: tr.array[float]):
    a[tr.tid()] *= 2.0


@tr.kernel
def first_weights(rows: tr.array[Row], out: tr.array[float]):
    i = tr.tid()
    out[i] = rows[i].weights[0]


@tr.func
def first(a: tr.array[float]) -> float:
    return a[0]


def place(name):
    if not tr.is_device_available(PLACES[name]["device"]):
        pytest.skip(f"needs {name}")
    return PLACES[name]


def counting(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


VIEWS = {
    "dense": lambda a: a[1:4],
    "gapped": lambda a: a[::2],
    "reversed": lambda a: a[4:1:-1, ::-1],
}


@pytest.mark.parametrize("source_place", PLACES)
@pytest.mark.parametrize("target_place", PLACES)
def test_copies_between_any_places_with_any_strides(source_place, target_place):
    values = counting(6, 4, 3)
    source = tr.array(values, dtype=tr.vec3, **place(source_place))
    for read in VIEWS.values():
        for write in VIEWS.values():
            target, expected = tr.zeros((6, 4), tr.vec3, **place(target_place)), np.zeros_like(values)
            tr.copy(write(target), read(source))
            write(expected)[...] = read(values)
            assert_array_equal(target.numpy(), expected)


@pytest.mark.parametrize("source_place", PLACES)
@pytest.mark.parametrize("target_place", PLACES)
def test_offset_copies_on_a_given_stream(source_place, target_place):
    source = tr.array(counting(2, 3), **place(source_place)).transpose()
    target = tr.zeros(12, **place(target_place))
    stream = tr.Stream("cuda:0")
    stream.wait_stream(tr.get_stream("cuda:0"))
    tr.copy(target[::2], source, dest_offset=1, src_offset=2, count=3, stream=stream)
    tr.synchronize_stream(stream)
    assert target.list() == [0, 0, 2, 0, 5, 0, 3, 0, 0, 0, 0, 0]


@settings(max_examples=15)
@given(
    hnp.array_shapes(min_dims=1, max_dims=4, max_side=3), st.sampled_from([tr.uint8, tr.vec3h, tr.mat22d]), st.data()
)
def test_strided_copies_on_the_device_match_numpy(shape, dtype, data):
    values = tr.zeros(tuple(2 * n for n in shape), dtype, device="cpu").numpy()
    values[...] = (np.arange(values.size) % 251).reshape(values.shape)
    a = tr.array(values, dtype, device="cuda:0")
    steps = st.tuples(*(st.sampled_from([slice(n), slice(None, None, 2), slice(None, None, -2)]) for n in shape))
    read, write = data.draw(steps), data.draw(steps)
    tr.copy(a[write], a[read])
    values[write] = values[read].copy()
    assert_array_equal(a.numpy(), values)


def test_copies_are_cut_to_fit_a_launch(cuda, monkeypatch):
    monkeypatch.setattr(transfer_kernels, "MAX_EXTENT", 4)
    values = counting(4, 4, 4, 20, 3)
    a = tr.array(values, dtype=tr.vec3)
    key = (slice(None, None, 3), slice(None, None, 3), slice(None, None, -3), slice(None, None, 3))
    assert_array_equal(a[key].numpy(), values[key])
    a[key].fill_(0.5)
    values[key] = 0.5
    assert_array_equal(a.numpy(), values)


def test_the_last_write_to_one_place_wins(cuda):
    a = tr.zeros(5, strides=(0,))
    a.assign(counting(5))
    assert a.list() == [5] * 5


@pytest.mark.parametrize(
    "value",
    [
        tr.uint8(7),
        tr.float16(1.5),
        1.5,
        tr.float64(0.1),
        tr.vec3(2.0),
        tr.vec2(1, 2),
        tr.vec3(1, 2, 3),
        tr.types.vector(4, tr.uint8)(1, 2, 3, 4),
        tr.types.vector(3, tr.uint8)(1, 2, 1),
        Mixed(True, tr.vec3h(1, 2, 3), 4.0),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("key", [slice(1, 4), slice(None, None, -2)])
def test_fills_match_the_cpu(value, key):
    dtype = tr.full(1, value, device="cpu").dtype
    host, device = tr.zeros(5, dtype, device="cpu"), tr.zeros(5, dtype, device="cuda:0")
    host[key].fill_(value)
    device[key].fill_(value)
    assert device.numpy().tobytes() == host.numpy().tobytes() != bytes(host.capacity)


@pytest.mark.parametrize("name", PLACES)
def test_every_constructor_takes_a_place(name):
    where, model = place(name), tr.ones(2, device="cuda:0")
    made = [
        tr.zeros(2, requires_grad=True, **where),
        tr.ones(2, **where),
        tr.full(2, 2.0, **where),
        tr.array([3, 3], dtype=float, **where),
        tr.array(tr.full(2, 4.0, device="cuda:0"), dtype=tr.float64, **where),
        tr.full_like(model, 5.0, **where),
        tr.clone(model, **where),
    ]
    assert [a.list() for a in made] == [[value] * 2 for value in (0, 1, 2, 3, 4, 5, 1)]
    for a in [*made, made[0].grad, made[0][1:], tr.empty(2, **where), tr.zeros_like(made[0]), tr.zeros(0, **where)]:
        assert (a.device, a.pinned) == (where["device"], name == "pinned")
    assert made[0].grad.list() == [0, 0]


def test_to_moves_the_gradient_too():
    a = tr.array(counting(3), device="cpu", requires_grad=True)[::-1]
    a.grad.assign([4, 5, 6])
    moved = a.to("cuda:0")
    assert (moved.device, moved.list(), moved.grad.list()) == ("cuda:0", [3, 2, 1], [4, 5, 6])
    assert moved.to("cuda:0") is moved
    assert moved.to("cpu", requires_grad=False).grad is None


def test_the_host_gets_copies_and_never_the_memory(cuda):
    a = tr.array([1, 2], dtype=float)
    a.numpy()[0] = 9
    assert (str(a), repr(a)) == ("[1. 2.]", "array(shape=(2,), dtype=float32, device='cuda:0')")
    assert np.asarray(a).tolist() == np.from_dlpack(a, device="cpu").tolist() == [1, 2]
    assert not hasattr(a, "__array_interface__")
    for use, error, message in [
        (lambda: np.asarray(a, copy=False), ValueError, "cannot share"),
        (lambda: np.from_dlpack(a, device="cpu", copy=False), BufferError, "cannot be shared"),
        (lambda: memoryview(a), TypeError, "bytes-like"),
        (lambda: a[0], TypeError, "numpy"),
        (lambda: first(a), (ValueError, RuntimeError), "cuda:0"),
        (lambda: tr.launch(double_all, 2, [a], device="cpu"), (ValueError, RuntimeError), "cuda:0"),
    ]:
        with pytest.raises(error, match=message):
            use()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: setattr(tr.zeros(2), "grad", tr.zeros(2, device="cpu")), "gradient must be on the array's device"),
        (lambda: tr.array(tr.zeros(2), device="cpu", copy=False), "is on cuda:0, not on cpu"),
        (lambda: tr.array(ptr=counting(2).ctypes.data, shape=2, dtype=float), "not the address of CUDA memory"),
        (lambda: tr.copy(tr.zeros(2), tr.zeros(2), stream=tr.Stream("cpu")), "needs a CUDA stream"),
        (lambda: tr.array([Row(tr.zeros(1, device="cpu"))]), "on cpu cannot be stored on cuda:0"),
        (lambda: tr.zeros(1, Row, device="cpu").fill_(Row(tr.zeros(1))), "on cuda:0 cannot be stored on cpu"),
        (lambda: tr.array([Row(tr.zeros(1))]).to("cpu"), "on cuda:0 cannot be stored on cpu"),
    ],
)
def test_mixed_up_devices_are_refused(cuda, use, message):
    with pytest.raises(ValueError, match=message):
        use()


def test_struct_arrays_reach_their_fields_arrays(cuda):
    rows, out = tr.array([Row(tr.full(1, 3.0)), Row(tr.full(1, 4.0))]), tr.zeros(2)
    stream = tr.Stream()
    stream.wait_stream(tr.get_stream())
    tr.launch(first_weights, 2, [rows, out], stream=stream)
    del rows
    gc.collect()
    tr.synchronize_stream(stream)
    assert out.list() == [3, 4]


def test_transfers_do_not_wait_on_the_host(double, cuda):
    pinned = tr.full(4, 3.0, device="cpu", pinned=True)
    a = tr.zeros(8)
    tr.copy(a[::2], pinned)
    a[1::2].fill_(1.0)
    back = tr.clone(a, device="cpu", pinned=True)
    assert double.peek(a.ptr, 8) is None  # even the allocation is still queued
    assert back.list() == [3, 1] * 4


def test_pinned_memory_waits_only_for_its_own_copies(double, cuda):
    staging, a, other = tr.ones(4, device="cpu", pinned=True), tr.empty(4), tr.ones(4)
    tr.synchronize()
    tr.copy(a, staging)
    tr.launch(double_all, 4, [other], stream=tr.Stream())
    staging.fill_(5.0)
    assert (double.peek(a.ptr, 4).tolist(), double.peek(other.ptr, 4).tolist()) == ([1] * 4, [1] * 4)


def test_uploads_follow_the_current_cpu_stream():
    host, a = tr.ones(1 << 16, device="cpu"), tr.empty(1 << 16, device="cuda:0")
    with tr.ScopedStream(tr.Stream("cpu")):
        for _ in range(10):
            tr.launch(double_all, host.size, [host])
        tr.copy(a, host)
    assert_array_equal(a.numpy(), 1024)


def test_borrowed_memory_outlives_the_work_on_it(double, cuda):
    address, deleted = tr.ones(4), []
    a = tr.array(ptr=address.ptr, shape=4, dtype=float, deleter=lambda *_: deleted.append(True))
    source = tr.full(4, 2.0, device="cpu", pinned=True)
    watch = weakref.ref(source)
    tr.copy(a, source)
    del a, source
    assert (deleted, watch() is None) == ([], False)
    tr.synchronize()
    assert (deleted, watch(), address.list()) == ([True], None, [2] * 4)


def test_memory_is_freed_from_any_thread(double, cuda):
    before = double.counts()
    stream, result = tr.Stream(), tr.empty(4)
    with tr.ScopedStream(stream):
        arrays = [tr.full(4, 2.0), tr.ones(4, device="cpu", pinned=True)]
        tr.copy(result, arrays[0])
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()
    tr.synchronize()
    assert result.list() == [2] * 4
    del result
    tr.synchronize()
    assert all(double.counts()[name] == before[name] for name in ("allocations", "pinned_allocations"))


def test_running_out_of_memory_is_recoverable(double, cuda):
    double.set(memory_limit=double.counts()["bytes"] + (1 << 20))
    with pytest.raises(MemoryError, match="cannot allocate"):
        tr.zeros(1 << 20)
    assert tr.ones(2).list() == [1, 1]


@pytest.mark.parametrize("name", ["cpu", "cuda:0"])
def test_a_graph_replays_every_kind_of_write(name):
    source, result = tr.zeros(8, device="cpu", pinned=True), tr.zeros((2, 8), device="cpu", pinned=True)
    with tr.ScopedDevice(name), tr.ScopedCapture() as capture:
        a, constant = tr.zeros(8), tr.array([1, 2], dtype=float)
        tr.copy(a[:4], source[::2])
        a[4:6].view(tr.vec2).fill_(tr.vec2(5, 6))
        tr.launch(double_all, 2, [constant])
        a[7:].assign(constant[1:])
        tr.copy(result.transpose()[:, 1], tr.clone(a[::-1]))
        a.fill_(-1.0)
    del a, constant
    gc.collect()
    for start in (10, 20):
        source.assign(start + np.arange(8))
        tr.capture_launch(capture.graph)
        assert result[1].list() == [4, 0, 6, 5, start + 6, start + 4, start + 2, start]


@pytest.mark.filterwarnings("ignore:the capture recorded no work")
def test_a_graph_copies_between_devices(double, request):
    source, target = tr.zeros(4, device="cuda:1"), tr.zeros(4, device="cuda:0")
    with tr.ScopedCapture("cuda:0"), pytest.raises(ValueError, match="set_peer_access_enabled"):
        tr.copy(target, source)
    tr.set_peer_access_enabled("cuda:1", "cuda:0", True)
    request.addfinalizer(lambda: tr.set_peer_access_enabled("cuda:1", "cuda:0", False))
    with tr.ScopedCapture("cuda:0") as capture:
        tr.copy(target[::-2], source[::2])
    source.assign([1, 2, 3, 4])
    tr.synchronize()
    tr.capture_launch(capture.graph)
    assert target.list() == [0, 3, 0, 1]


def test_what_a_graph_cannot_replay_is_refused_and_spoils_nothing(cuda):
    a, host = tr.ones(4), tr.zeros(8, device="cpu")
    with tr.ScopedCapture() as capture:
        with pytest.raises(RuntimeError, match="being captured"):
            a.numpy()
        for target, source in [(a, host[::2]), (host[::2], a), (a, host.reshape((2, 4))[:, ::2])]:
            with pytest.raises(ValueError, match="pinned"):
                tr.copy(target, source)
        tr.copy(host[:4], a)
    assert not host.numpy().any()
    tr.capture_launch(capture.graph)
    assert host.list() == [1] * 4 + [0] * 4


def test_a_forked_child_reads_host_arrays_that_were_uploaded(double):
    double.run_script("""
        import os
        host = wp.ones(4, device="cpu")
        host.to("cuda:0")
        if not (child := os.fork()):
            os._exit(host.list() != [1] * 4)
        assert os.waitpid(child, 0)[1] == 0
    """)
