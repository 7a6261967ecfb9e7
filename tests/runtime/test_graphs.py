"""Capture and replay: on every device, and what is special to the CPU."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from queue_kernels import append_digit, wait_for_flag

import treadle as wp


@wp.kernel
def show(x: wp.array(dtype=int), index: int):
    wp.printf("%d\n", x[index])


@wp.struct
class Holder:
    x: wp.array(dtype=int)


@wp.kernel
def take_from(holder: Holder, out: wp.array(dtype=int)):
    out[0] = holder.x[0]


def values(x):
    wp.synchronize()
    return x.numpy().tolist()


def blocks():
    wp.synchronize()
    gc.collect()
    return wp.get_memory_usage().current_blocks


def test_a_graph_runs_only_when_launched_and_on_any_stream(device):
    x, y = wp.zeros(2, dtype=int), wp.zeros(2, dtype=int)
    command = wp.launch(append_digit, 2, [x, 2], record_cmd=True)
    wp.capture_begin(force_module_load=False)
    assert wp.get_device().is_capturing
    wp.launch(append_digit, 2, [x, 1])
    command.launch()
    wp.copy(y, x)
    graph = wp.capture_end()
    command.set_param_by_name("digit", 9)
    assert not wp.get_stream().is_capturing and graph.device == device and values(x) == [0, 0]
    wp.capture_launch(graph)
    assert values(y) == [12, 12]
    wp.capture_launch(graph, wp.Stream())
    del graph
    assert values(y) == [1212, 1212]


def test_an_empty_graph(device):
    with pytest.warns(RuntimeWarning, match="no work.*does not make it current"), wp.ScopedCapture() as capture:
        pass
    wp.capture_launch(capture.graph)
    assert wp.get_stream().is_capturing is False


def test_a_graph_keeps_its_arrays_and_then_frees_them(device):
    out, before = wp.zeros(1, dtype=int), blocks()
    holder = Holder()
    with wp.ScopedCapture() as capture:
        holder.x = wp.full(1, 4, dtype=int)
        wp.launch(append_digit, 1, [holder.x, 2])
        wp.launch(take_from, 1, [holder, out])
    del holder
    assert blocks() == before + 1
    for _ in range(2):
        wp.capture_launch(capture.graph)
        assert values(out) == [42]
    del capture
    assert blocks() == before


def test_garbage_collection_during_a_capture(device):
    x = wp.zeros(1, dtype=int)
    before = blocks()
    garbage = [wp.zeros(8, dtype=int), wp.Stream(), wp.record_event()]
    with wp.ScopedCapture() as old:
        wp.launch(append_digit, 8, [wp.zeros(8, dtype=int), 1])
    wp.capture_launch(old.graph)
    wp.launch(append_digit, 8, [garbage[0], 1])
    garbage += [old, garbage]
    del old
    with wp.ScopedCapture() as capture:
        wp.launch(append_digit, 1, [x, 1])
        del garbage
        gc.collect()
        wp.launch(append_digit, 1, [x, 2])
    wp.capture_launch(capture.graph)
    assert values(x) == [12] and blocks() == before


def test_an_exception_drops_the_capture(device):
    x = wp.zeros(1, dtype=int)
    with pytest.raises(TypeError, match="digit"), wp.ScopedCapture() as capture:
        wp.launch(append_digit, 1, [x, 1])
        wp.launch(append_digit, 1, [x, "two"])
    wp.launch(append_digit, 1, [x, 3])
    assert capture.graph is None and values(x) == [3]


def test_other_streams_join_through_events(device):
    main, side, x, y = wp.Stream(), wp.Stream(), wp.zeros(1, dtype=int), wp.zeros(1, dtype=int)
    wp.synchronize()
    with wp.ScopedCapture(stream=main) as capture, wp.ScopedStream(main):
        wp.launch(append_digit, 1, [x, 1])
        with wp.ScopedStream(side, sync_exit=True):
            assert side.is_capturing
            wp.launch(append_digit, 1, [x, 2])
        wp.launch(append_digit, 1, [x, 3])
        wp.launch(append_digit, 1, [y, 4], stream=side)  # joined when the capture ends
        with pytest.raises(RuntimeError, match="where it began"):
            wp.capture_end(stream=side)
    assert not side.is_capturing and values(x) == [0]
    wp.capture_launch(capture.graph)
    assert values(x) + values(y) == [123, 4]


def test_a_refused_call_leaves_the_capture_intact(device):
    x, earlier = wp.zeros(1, dtype=int), wp.Stream().record_event()
    with wp.ScopedCapture() as capture:
        inside = wp.record_event()
        for use, message in [
            (wp.capture_begin, "already being captured"),
            (wp.synchronize_stream, "while it is being captured"),
            (lambda: wp.wait_event(earlier), "outside its capture"),
            (lambda: wp.synchronize_event(inside), "recorded during a capture"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                use()
        wp.launch(append_digit, 1, [x, 1])
    with pytest.raises(RuntimeError, match="recorded during a capture"):
        wp.wait_event(inside)
    wp.capture_launch(capture.graph)
    assert values(x) == [1]


def test_the_host_cannot_read_or_wait_during_its_capture(device):
    x = wp.zeros(1, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.launch(append_digit, 1, [x, 1])
        for read in x.numpy, lambda: wp.array(x, dtype=wp.float64), wp.synchronize, wp.synchronize_device:
            with pytest.raises(RuntimeError, match="being captured"):
                read()
    wp.capture_launch(capture.graph)
    assert values(x) == [1]


def test_dropping_a_stream_drops_its_capture(device):
    before, stream = blocks(), wp.Stream()
    wp.capture_begin(stream=stream)
    wp.launch(append_digit, 1, [wp.zeros(1, dtype=int), 1], stream=stream)
    with pytest.warns(RuntimeWarning, match="dropped before `capture_end`"):
        del stream
    assert blocks() == before


def test_mistakes(device):
    with pytest.raises(RuntimeError, match="not being captured"):
        wp.capture_end()
    with pytest.raises(RuntimeError, match="external"):
        wp.capture_begin(external=True)
    with pytest.raises(TypeError, match="takes a Graph"):
        wp.capture_launch(wp.ScopedCapture())
    with pytest.raises(RuntimeError, match="no work of its own"):
        wp.capture_launch(wp.Graph(wp.get_device()))


def test_each_launch_reports(device, capsys):
    x = wp.full(1, 7, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.launch(show, 1, [x, 0])
        wp.launch(show, 1, [x, 3])
    for _ in range(2):
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            wp.capture_launch(capture.graph)
            wp.synchronize()
        assert capsys.readouterr().out == "7\n"


# ---- The CPU ----


def test_a_capture_of_the_default_stream_leaves_other_threads_alone():
    x = np.zeros(1, np.int32)
    with wp.ScopedCapture() as capture, ThreadPoolExecutor(1) as pool:
        wp.launch(append_digit, 1, [x, 1])
        pool.submit(wp.launch, append_digit, 1, [x, 2]).result()
        assert x[0] == 2
    wp.capture_launch(capture.graph)
    assert x[0] == 21


def test_the_capture_of_a_thread_that_has_ended_does_not_hinder_one_with_its_id():
    stream, x, seen = wp.Stream("cpu"), wp.zeros(1, dtype=int), []
    for work in lambda: wp.capture_begin(stream=stream), lambda: seen.append(x.numpy()[0]):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    wp.launch(append_digit, 1, [x, 1], stream=stream)
    wp.capture_end(stream=stream)
    assert seen == [0]


def test_graphs_nest_and_keep_foreign_memory():
    x = np.zeros(1, np.int32)
    alive = weakref.ref(x)
    with wp.ScopedCapture() as inner:
        wp.launch(append_digit, 1, [x, 1])
    with wp.ScopedCapture() as outer:
        wp.capture_launch(inner.graph)
        wp.capture_launch(inner.graph)
    del inner, x
    wp.config.max_unroll += 1
    wp.capture_launch(outer.graph)
    assert alive()[0] == 11
    del outer
    assert alive() is None


def test_each_launch_tells_the_owner_of_its_writes():
    torch = pytest.importorskip("torch")
    x = torch.zeros(1, dtype=torch.int32)
    with wp.ScopedCapture() as capture:
        wp.launch(append_digit, 1, [x, 1])
    versions = [x._version]
    for _ in range(2):
        wp.capture_launch(capture.graph)
        versions.append(x._version)
    assert 0 == versions[0] < versions[1] < versions[2]


def test_ctrl_c_stops_a_replay():
    x = np.zeros(1, np.int32)
    with wp.ScopedCapture() as capture:
        wp.launch(wait_for_flag, 1, [np.zeros(1, np.int32)])
        wp.launch(append_digit, 1, [x, 1])
    saved = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            wp.capture_launch(capture.graph)
    finally:
        signal.signal(signal.SIGALRM, saved)
    assert x[0] == 0
