"""Other libraries' captures, captures that never end, and when memory is read and given back."""

import contextlib
import ctypes
import gc

import numpy as np
import pytest
from cuda_double import DriverError
from stand_ins import SIZE, Library, LikeNumba, LikeTorch

import treadle as wp

RECIPE = r"ScopedStream\(stream_from_torch\(\)\).*capture_begin\(external=True\)"


@wp.kernel
def add(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    x[wp.tid()] += y[wp.tid()]


@pytest.fixture
def library(double, cuda):
    return Library(double)


@contextlib.contextmanager
def captured_by(library):
    """Gives a function that launches the graph afterwards. Ending the capture raises if it was broken."""
    graph = ctypes.c_uint64()

    def replay():
        with library.double.context():
            executable = library.double.get("cuGraphInstantiateWithFlags", graph.value, 0)
        library.call("cuGraphLaunch", executable, library.stream)

    library.call("cuStreamBeginCapture", library.stream, 0)  # in the global mode, as torch does
    try:
        yield replay
    finally:
        library.call("cuStreamEndCapture", library.stream, ctypes.byref(graph))


def drop_an_export(size):
    assert wp.empty(size, dtype=wp.uint8).__cuda_array_interface__


# ---- Captures ----


@pytest.mark.parametrize("kind", [LikeTorch, LikeNumba])
def test_work_is_not_recorded_without_a_graph_to_keep_its_memory(library, kind):
    tensor, own, other = kind(library, 1), wp.ones(SIZE), wp.ones(SIZE)
    wp.synchronize()
    with captured_by(library) as replay:
        with pytest.raises(RuntimeError, match=RECIPE):
            wp.launch(add, SIZE, [tensor, own])
        assert not wp.get_stream().is_capturing
        with wp.ScopedStream(wp.Stream(cuda_stream=library.stream)):
            for work in lambda: wp.launch(add, SIZE, [own, other]), own.zero_, lambda: wp.copy(own, other):
                with pytest.raises(RuntimeError, match=RECIPE):
                    work()
    replay()
    assert tensor.read() == own.numpy().tolist() == [1] * SIZE


def test_a_stream_of_ours_that_another_library_captures(library):
    stream, x = wp.Stream(), wp.ones(SIZE)
    wp.synchronize()
    library.stream = stream.cuda_stream
    with captured_by(library), pytest.raises(RuntimeError, match=RECIPE):
        wp.launch(add, SIZE, [x, x], stream=stream)


def test_wrappers_of_one_handle_share_a_capture(library):
    def wrapper():
        return wp.Stream(cuda_stream=library.stream)

    tensor, own = LikeTorch(library, 1), wp.ones(SIZE)
    wp.synchronize()
    with captured_by(library) as replay:
        wp.capture_begin(stream=wrapper(), external=True)
        for _ in range(2):
            wp.launch(add, SIZE, [tensor, own], stream=wrapper())
        graph = wp.capture_end(stream=wrapper())
    del own
    wp.synchronize()
    replay()
    assert tensor.read() == [3] * SIZE and graph.device == "cuda:0"
    assert len({wrapper(), wrapper()}) == 1 and wp.Stream(cuda_stream=wp.get_stream().cuda_stream) == wp.get_stream()
    assert wp.Stream(cuda_stream=2) != wp.Stream(cuda_stream=2)  # another stream on each thread


@pytest.mark.parametrize(
    "begin",
    ["wp.capture_begin()", "with double.context(): double.call('cuStreamBeginCapture', stream.cuda_stream, 0)"],
    ids=["ours", "theirs"],
)
def test_a_capture_left_open_at_exit_loses_no_reports(double, begin):
    script = f"""
        @wp.kernel
        def report(x: wp.array(dtype=int)):
            wp.printf("hello\\n")
            x[5] = 1

        wp.launch(report, 1, [wp.zeros(1, dtype=int)])
        stream = wp.Stream(cuda_stream=double.create_stream())
        {begin}
    """
    result = double.run_script(script)
    assert result.stdout == "hello\n" and "IndexError" in result.stderr


def test_mistakes_with_the_legacy_stream_name_their_cause(double, library):
    legacy, tensor, x = wp.Stream(cuda_stream=0), LikeTorch(library), wp.ones(SIZE)
    with pytest.raises(RuntimeError, match=r"cannot capture the legacy default stream.*`Stream\(\)`"):
        wp.capture_begin(stream=legacy)
    with wp.ScopedCapture():
        wp.launch(add, SIZE, [x, x])
        with pytest.raises(RuntimeError, match="legacy default stream would break the capture"):
            wp.launch(add, SIZE, [x, x], stream=legacy)
    library.stream = 0
    wp.capture_begin()
    with pytest.raises(DriverError, match="CAPTURE_IMPLICIT"):
        tensor.fill(1)
    with pytest.raises(RuntimeError, match="another library that used the legacy default stream"):
        wp.capture_end()
    double.violations()


def test_a_driver_that_a_parent_process_initialised(double):
    script = "double.fail('cuInit', 'CUDA_ERROR_NOT_INITIALIZED', times=-1)\nwp.get_device('cuda:0')"
    assert "'spawn'" in double.run_script(script, check=False).stderr


def test_verify_cuda_raises_from_the_launch_of_a_graph(cuda):
    x = wp.ones(SIZE)
    with wp.ScopedCapture() as capture:
        wp.launch(add, SIZE + 1, [x, x])
    wp.config.verify_cuda = True
    with pytest.raises(IndexError, match="verify_cuda"):
        wp.capture_launch(capture.graph)


# ---- Order ----


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_download_follows_every_stream_that_used_the_array(cuda, as_graph):
    x = wp.ones(SIZE)
    with wp.ScopedCapture() as capture:
        wp.launch(add, SIZE, [x, x])
    with wp.ScopedStream(wp.Stream()):
        wp.capture_launch(capture.graph) if as_graph else wp.launch(add, SIZE, [x, x])
    assert x[1:].numpy().tolist() == [2] * (SIZE - 1)


def test_a_stream_waits_for_an_allocation_and_not_for_later_work(double, cuda):
    x, y, stream = wp.ones(SIZE), wp.ones(SIZE), wp.Stream()
    wp.synchronize()
    wp.launch(add, SIZE, [x, x])
    later = wp.empty(SIZE)
    wp.launch(add, SIZE, [y, y], stream=stream)
    wp.synchronize_stream(stream)
    assert double.peek(x.ptr, SIZE).tolist() == [1] * SIZE and later.size


# ---- Memory ----


def test_a_backlog_of_exports_leaves_another_librarys_capture_alone(double, library):
    x = wp.ones(SIZE)
    drop_an_export(wp.get_device().total_memory // 16)
    double.calls()
    with captured_by(library):
        wp.empty(SIZE)
        x.__dlpack__(stream=library.stream)
    assert "cuCtxSynchronize" not in double.calls()
    x.__dlpack__(stream=library.stream)
    assert "cuCtxSynchronize" in double.calls()


@pytest.mark.parametrize("beside_a_capture", [False, True])
def test_out_of_memory_takes_back_dropped_exports(double, cuda, beside_a_capture):
    wp.synchronize()
    double.set(memory_limit=double.counts()["bytes"] + 3_000_000)
    drop_an_export(2_000_000)
    with wp.ScopedCapture("cpu") if beside_a_capture else contextlib.nullcontext():
        wp.zeros(1, device="cpu")
        assert wp.empty(2_000_000, dtype=wp.uint8).size == 2_000_000


def test_pinned_memory_is_freed_when_the_host_waits_anyway_or_it_piles_up(double, cuda):
    wp.empty(SIZE, device="cpu", pinned=True)
    gc.collect()
    assert "cuMemFreeHost" not in double.calls()
    wp.synchronize()
    assert double.calls().count("cuMemFreeHost") == 1
    before = double.counts()["pinned_allocations"]
    for _ in range(1500):
        wp.empty(1, dtype=np.uint8, device="cpu", pinned=True)
    assert double.counts()["pinned_allocations"] < before + 1024
