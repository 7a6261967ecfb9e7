"""The CUDA protocols, against stand-ins for the frameworks. The double fails any test with unordered accesses."""

import ctypes
import gc
import types
import weakref

import numpy as np
import pytest
from stand_ins import SIZE, Library, LikeCuPy, LikeJax, LikeNumba, LikePlugin, LikeTorch, Tensor, dlpack

import treadle as tr
from treadle.interop import Converter, discovery, hookimpl, report_writes

pytestmark = pytest.mark.usefixtures("double", "cuda")

WITH_STREAMS = [LikeTorch, LikeCuPy, LikeNumba, LikePlugin]


@tr.kernel
def add_one(source: tr.array[float], target: tr.array[float]):
    i = tr.tid()
    target[i] = source[i] + 1.0


@tr.struct
class Pair:
    source: tr.array[float]
    target: tr.array[float]


@tr.struct
class Particle:
    alive: tr.bool
    mass: float


@tr.kernel
def add_one_in(pair: Pair):
    i = tr.tid()
    pair.target[i] = pair.source[i] + 1.0


class Plugin:
    library = None

    @hookimpl
    def treadle_owns(self, tensor_type):
        return tensor_type is LikePlugin

    @hookimpl
    def treadle_converter(self):
        return Converter(from_tensor=tr.from_dlpack, to_tensor=tr.to_dlpack)

    @hookimpl
    def treadle_stream_bridge(self):
        return types.SimpleNamespace(current_stream=lambda device: Plugin.library.stream)


@pytest.fixture
def library(double, monkeypatch):
    entry_point = types.SimpleNamespace(name="stand_in", dist=None, value="stand_in", load=Plugin)
    monkeypatch.setattr(discovery, "_entry_points", lambda plugins=[discovery.Plugin(entry_point)]: plugins)
    Plugin.library = Library(double)
    return Plugin.library


def host_waits(double):
    return [name for name in double.calls() if name.endswith("Synchronize")]


def described(a, **changes):
    return types.SimpleNamespace(__cuda_array_interface__=a.__cuda_array_interface__ | changes, owner=a)


# ---- Imports ----


@pytest.mark.parametrize("kind", WITH_STREAMS)
@pytest.mark.parametrize("route", ["tensors", "arrays", "views", "struct", "command", "stream"])
def test_a_launch_goes_between_its_producer_and_its_consumer(double, library, kind, route):
    source, target = kind(library, 0), kind(library, 0)
    arrays = [tr.from_dlpack(source), tr.from_dlpack(target)]
    command, stream = tr.launch(add_one, SIZE, [source, target], record_cmd=True), tr.Stream()
    launch = {
        "tensors": lambda: tr.launch(add_one, SIZE, [source, target]),
        "arrays": lambda: tr.launch(add_one, SIZE, arrays),
        "views": lambda: tr.launch(add_one, SIZE, [a[::-1] for a in arrays]),
        "struct": lambda: tr.launch(add_one_in, SIZE, [Pair(*arrays)]),
        "command": command.launch,
        "stream": lambda: tr.launch(add_one, SIZE, [source, target], stream=stream),
    }[route]
    for value in (1, 2):
        source.fill(value)
        double.calls()
        launch()
        assert not host_waits(double)
        assert double.peek(target.address, SIZE)[0] != value + 1
        source.fill(-1)
        assert target.read() == [value + 1] * SIZE
        library.stream = double.create_stream()  # the library's current stream is looked up anew


@pytest.mark.parametrize("kind", WITH_STREAMS)
def test_copies_and_fills_are_ordered_too(library, kind):
    source, target = kind(library, 3), kind(library, 0)
    a, b = tr.from_dlpack(source), tr.from_dlpack(target)
    source.fill(4)
    tr.copy(b, a)
    b[::2].fill_(1.0)
    assert target.read() == [1, 4] * 4
    source.fill(5)
    assert a.list() == tr.array(source, device="cpu").list() == [5] * SIZE


def test_a_copy_between_devices_is_ordered_with_both_libraries(double, library):
    source, target = LikeTorch(library, 0), LikeTorch(Library(double, 1), 0)
    a, b = tr.from_dlpack(source), tr.from_dlpack(target)
    source.fill(4)
    target.fill(1)
    tr.copy(b, a)
    source.fill(-1)
    assert (b.device, target.read()) == ("cuda:1", [4] * SIZE)


def test_a_gradient_is_ordered_with_its_array(library):
    a, gradient = tr.zeros(SIZE), LikeTorch(library, 0)
    a.grad = tr.from_dlpack(gradient)
    gradient.fill(2)
    assert a.to("cpu").grad.list() == [2] * SIZE


@pytest.mark.parametrize("kind", [*WITH_STREAMS, LikeJax])
def test_an_import_stays_ready_when_the_library_changes_stream(double, library, kind):
    a = tr.from_dlpack(kind(library, 3))
    library.stream = double.create_stream()
    assert (a.device, a.list()) == ("cuda:0", [3] * SIZE)


def test_a_producer_without_streams_is_given_ours(library):
    tensor, result = LikeJax(library, 1), tr.empty(SIZE)
    other = tr.Stream()
    tr.launch(add_one, SIZE, [tensor, result], stream=other)
    tr.synchronize_stream(other)
    assert result.list() == [2] * SIZE
    with tr.ScopedStream(tr.Stream(cuda_stream=0)):
        tr.from_dlpack(tensor)
    assert tensor.requests == [tr.get_stream().cuda_stream, 1]


@pytest.mark.parametrize("kind", [*WITH_STREAMS, LikeJax])
def test_a_tensor_outlives_the_kernel_that_uses_it(library, kind):
    tensor, result = kind(library, 1), tr.empty(SIZE)
    watch = weakref.ref(tensor)
    tr.launch(add_one, SIZE, [tensor, result])
    del tensor
    gc.collect()
    assert watch() is not None
    assert result.list() == [2] * SIZE
    tr.synchronize()
    assert watch() is None


@pytest.mark.parametrize(("theirs", "waits"), [("legacy", 0), ("ours", 0), ("side", 2)])
def test_order_costs_two_waits_at_most(double, library, theirs, waits):
    library.stream = {"legacy": 0, "ours": tr.get_stream().cuda_stream, "side": library.stream}[theirs]
    source, target = LikeTorch(library, 1), LikeTorch(library, 0)
    double.calls()
    tr.launch(add_one, SIZE, [source, target])
    assert double.calls().count("cuStreamWaitEvent") == waits
    assert target.read() == [2] * SIZE


def test_a_non_blocking_stream_of_ours_is_ordered_with_the_legacy_one(library):
    ours, library.stream = tr.Stream(cuda_stream=library.stream), 0
    source, target = LikeTorch(library, 1), LikeTorch(library, 0)
    tr.launch(add_one, SIZE, [source, target], stream=ours)
    assert target.read() == [2] * SIZE


@pytest.mark.parametrize("kind", WITH_STREAMS)
@pytest.mark.parametrize("on_legacy_stream", [False, True])
def test_a_graph_is_ordered_at_each_launch(library, kind, on_legacy_stream):
    library.stream = 0 if on_legacy_stream else library.stream
    source, target = kind(library, 0), kind(library, 0)
    with tr.ScopedCapture() as capture:
        tr.launch(add_one, SIZE, [source, tr.from_dlpack(target)])
    for value in (1, 2):
        source.fill(value)
        tr.capture_launch(capture.graph)
        assert target.read() == [value + 1] * SIZE


def test_another_librarys_capture_records_a_launch(double, library):
    source, target = LikeTorch(library, 0), LikeTorch(library, 0)
    library.call("cuStreamBeginCapture", library.stream, 0)  # in the global mode, as torch does
    with tr.ScopedStream(tr.Stream(cuda_stream=library.stream)), tr.ScopedCapture(external=True):
        tr.launch(add_one, SIZE, [source, target])
    graph = ctypes.c_uint64()
    library.call("cuStreamEndCapture", library.stream, ctypes.byref(graph))
    with double.context():
        executable = double.get("cuGraphInstantiateWithFlags", graph.value, 0)
    source.fill(4)
    library.call("cuGraphLaunch", executable, library.stream)
    assert target.read() == [5] * SIZE


def test_a_capture_waits_on_the_host_for_a_producer_without_streams(library):
    tensor, result = LikeJax(library, 1), tr.empty(SIZE)
    with tr.ScopedCapture() as capture:
        tr.launch(add_one, SIZE, [tensor, result])
    tr.capture_launch(capture.graph)
    assert result.list() == [2] * SIZE


@pytest.mark.parametrize(
    ("device_type", "device", "pinned"), [(2, "cuda:0", False), (13, "cuda:0", False), (3, "cpu", True)]
)
def test_dlpack_devices(device_type, device, pinned):
    memory = tr.array([1, 2], dtype=int, device=device, pinned=pinned)
    producer = dlpack.Producer(np.zeros(2, np.int32), data=memory.ptr, device_type=device_type)
    a = tr.from_dlpack(producer.__dlpack__())
    assert (a.device, a.pinned, a.list()) == (device, pinned, [1, 2])


def test_a_tensor_on_a_missing_device_is_refused():
    producer = dlpack.Producer(np.zeros(2, np.int32), device_type=2, device_id=7)
    with pytest.raises(RuntimeError, match="cuda:7"):
        tr.from_dlpack(producer.__dlpack__())


# ---- The array interface ----


@pytest.mark.filterwarnings("ignore:the capture recorded no work")
def test_the_array_interface_describes_the_array():
    a = tr.zeros((4, 2), tr.vec3)
    expected = {"version": 3, "typestr": "<f4", "shape": (4, 2, 3), "strides": None, "data": (a.ptr, False)}
    assert a.__cuda_array_interface__ == expected | {"stream": tr.get_stream().cuda_stream}
    assert a[::-2].__cuda_array_interface__["strides"] == (-48, 12, 4)
    assert a[:0].__cuda_array_interface__["data"] == (0, False)
    assert not hasattr(tr.zeros(1, device="cpu", pinned=True), "__cuda_array_interface__")
    with tr.ScopedStream(tr.Stream(cuda_stream=0)):
        assert a.__cuda_array_interface__["stream"] == 1
    with tr.ScopedCapture():
        assert a.__cuda_array_interface__["stream"] is None


def test_the_published_stream_has_the_work_and_outlives_its_scope(library):
    with tr.ScopedStream(tr.Stream()):
        a = tr.full(SIZE, 2.0)
        interface = a.__cuda_array_interface__
    gc.collect()
    library.stream = interface["stream"]
    assert library.read(interface["data"][0]) == [2] * SIZE


@pytest.mark.parametrize("dtype", [tr.bool, tr.uint16, tr.bfloat16, tr.float64, tr.vec3, tr.mat22h, Particle])
@pytest.mark.parametrize("shape", [(0,), (3,), (2, 1, 2, 2)])
@pytest.mark.parametrize("version", [2, 3])
def test_the_array_interface_round_trips(dtype, shape, version):
    a = tr.full(shape, Particle(True, 2.0) if dtype is Particle else 1, dtype, device="cuda:1")[..., ::-1]
    tensor = described(a, version=version)
    if version == 2:
        del tensor.__cuda_array_interface__["stream"]
    b = tr.from_dlpack(tensor, dtype)
    assert (b.dtype, b.shape, b.ptr) == (dtype, a.shape, a.ptr)
    assert b.device is a.device or not a.size
    assert b.numpy().tobytes() == a.numpy().tobytes()


def test_the_array_interface_can_describe_pinned_memory(library):
    pinned = tr.zeros(SIZE, device="cpu", pinned=True)
    library.fill(pinned.ptr, 2)
    a = tr.from_dlpack(LikeNumba(library, address=pinned.ptr))
    assert (a.device, a.pinned, a.list()) == ("cpu", True, [2] * SIZE)


def test_read_only_device_memory_is_never_written():
    a = tr.ones(SIZE)
    frozen = tr.from_dlpack(described(a, data=(a.ptr, True)))
    assert frozen.__cuda_array_interface__["data"] == (a.ptr, True)
    for write in [frozen.zero_, lambda: frozen.assign(tr.zeros(SIZE)), lambda: tr.launch(add_one, SIZE, [a, frozen])]:
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert a.list() == [1] * SIZE


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"stream": 0}, ValueError, "names no CUDA stream"),
        ({"stream": -1}, ValueError, "names no CUDA stream"),
        ({"version": 4}, BufferError, "version 4"),
        ({"mask": object()}, BufferError, "masked"),
        ({"data": None}, TypeError, "malformed"),
        ({"data": (0, False)}, ValueError, "not the address"),
        ({"data": (4096, False)}, ValueError, "not the address"),
        ({"shape": (-1,)}, ValueError, "negative"),
        ({"shape": (1,) * 5}, ValueError, "at most 4"),
        ({"strides": (4, 4)}, ValueError, "one entry"),
        ({"strides": (2,)}, ValueError, "misaligned"),
        ({"typestr": ">f4"}, TypeError, "byte order"),
        ({"typestr": "<c8"}, TypeError, "complex64"),
        ({"typestr": "|V8"}, TypeError, "struct dtype"),
    ],
)
def test_a_bad_array_interface_names_its_cause(changes, error, message):
    with pytest.raises(error, match=message):
        tr.from_dlpack(described(tr.zeros(4), **changes))


# ---- DLPack exports ----


@pytest.mark.parametrize("ours_blocks", [True, False])
@pytest.mark.parametrize("stream", [None, 1, 2, "side"])
def test_an_export_is_ready_on_the_consumers_stream(double, library, stream, ours_blocks):
    stream = library.stream if stream == "side" else stream
    library.stream = stream or 0
    with tr.ScopedStream(tr.Stream() if ours_blocks else tr.Stream(cuda_stream=double.create_stream())):
        capsule = tr.full(SIZE, 2.0).__dlpack__(stream=stream)
    tensor = dlpack.peek(capsule, dlpack.Legacy).tensor
    assert not host_waits(double)
    assert (tensor.device_type, tensor.device_id, library.read(tensor.data)) == (2, 0, [2] * SIZE)


def test_an_export_follows_the_arrays_own_producer(double, library):
    tensor, consumer = LikeTorch(library, 0), Library(double)
    a = tr.from_dlpack(tensor)
    tensor.fill(3)
    a.__dlpack__(stream=consumer.stream)
    assert consumer.read(a.ptr) == [3] * SIZE


def test_the_stream_argument(double):
    a = tr.zeros(SIZE)
    double.calls()
    a.__dlpack__(stream=-1)
    assert "cuStreamWaitEvent" not in double.calls()
    for stream, error in [(0, ValueError), (-2, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError)]:
        with pytest.raises(error, match="stream"):
            a.__dlpack__(stream=stream)
    with pytest.raises(BufferError, match="DLPack device"):
        a.__dlpack__(dl_device=(2, 1))


def test_exported_memory_is_not_freed_under_its_consumer(double, library):
    managed = dlpack.consume(tr.zeros(SIZE).__dlpack__(stream=library.stream), dlpack.Legacy)
    address = managed.tensor.data
    library.fill(address, 1)
    dlpack.delete(managed)
    assert tr.ones(SIZE).list() == [1] * SIZE
    assert double.peek(address, SIZE) is not None
    for _ in range(2):
        tr.synchronize()
    assert double.peek(address, SIZE) is None


@pytest.mark.parametrize("kind", [LikeTorch, LikePlugin])
def test_a_tensor_that_a_plugin_made_stays_in_order(library, kind):
    a = tr.zeros(SIZE)
    a.__dlpack__(stream=library.stream)
    tensor = kind(library, address=a.ptr)
    report_writes(a, tensor)
    tensor.fill(2)
    tr.launch(add_one, SIZE, [a, a])
    assert tensor.read() == [3] * SIZE


def test_pinned_exports_are_finished_and_say_what_they_are():
    pinned = tr.empty(SIZE, device="cpu", pinned=True)
    tr.copy(pinned, tr.full(SIZE, 2.0))
    assert np.from_dlpack(pinned).tolist() == [2] * SIZE
    assert (pinned.__dlpack_device__(), tr.zeros(1, device="cuda:1").__dlpack_device__()) == ((3, 0), (2, 1))
    capsules = [pinned.__dlpack__(dl_device=wanted) for wanted in (None, (1, 0), (3, 0))]
    assert [dlpack.peek(capsule, dlpack.Legacy).tensor.device_type for capsule in capsules] == [1, 1, 3]
    assert tr.from_dlpack(capsules[0]).pinned


def test_the_double_notices_a_missing_wait(double, library):
    """So the other tests would."""
    tensor = Tensor(library, 1)
    tr.array(ptr=tensor.address, shape=SIZE, dtype=float).numpy()
    tr.synchronize()
    assert double.violations()
