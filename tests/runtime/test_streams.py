"""Streams and events: what holds on every device, and what a CPU queue promises."""

import contextvars
import copy
import gc
import signal
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from programs import run_python
from queue_kernels import append_digit, wait_for_flag

import treadle as wp


@wp.kernel
def read_at(x: wp.array(dtype=int), index: int):
    x[0] = x[index]


@wp.kernel
def say(n: int):
    wp.printf("said %d\n", n)


@wp.func
def doubled(x: float):
    return 2.0 * x


class Gate:
    """Holds up a CPU stream until the end of a `with` block."""

    def __init__(self, stream):
        self.flag = np.zeros(1, np.int32)
        wp.launch(wait_for_flag, 1, [self.flag], stream=stream)
        self.passed = stream.record_event()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        while not self.passed.is_complete:  # the kernel writes the flag back as it reads it
            self.flag[0] = 1


@pytest.fixture(autouse=True)
def nothing_left_over():
    yield
    wp.synchronize()


def values(x):
    return x.numpy().tolist()


# ---- On every device ----


def test_events_order_streams(device):
    first, second, x = wp.Stream(), wp.Stream(priority=-1), wp.zeros(3, dtype=int)
    first.wait_stream(wp.get_stream())
    wp.launch(append_digit, 3, [x, 1], stream=first)
    second.wait_event(first.record_event())
    wp.launch(append_digit, 3, [x, 2], stream=second)
    first.wait_stream(second, wp.Event())
    wp.launch(append_digit, 3, [x, 3], record_cmd=True).launch(first)
    wp.wait_stream(first)
    wp.launch(append_digit, 3, [x, 4])
    wp.synchronize_event(wp.record_event())
    assert values(x) == [1234] * 3 and first.is_complete and second.is_complete


def test_a_scope_follows_and_hands_back(device):
    stream, outer, x = wp.Stream(), wp.get_stream(), wp.zeros(1, dtype=int)
    wp.launch(append_digit, 1, [x, 1])
    with wp.ScopedDevice("cpu"), wp.ScopedStream(stream, sync_exit=True) as entered, ThreadPoolExecutor(1) as pool:
        assert entered is wp.get_stream() is stream and wp.get_device() is stream.device
        assert pool.submit(wp.get_stream, device).result() is outer
        wp.launch(append_digit, 1, [x, 2])
    with wp.ScopedStream(None):
        wp.launch(append_digit, 1, [x, 3])
    assert wp.get_stream() is outer and values(x) == [123]


def test_set_stream_lasts_to_the_end_of_its_scope_or_for_the_process(device):
    outer, first, second = wp.get_stream(), wp.Stream(), wp.Stream()
    with pytest.raises(KeyError), wp.ScopedStream(first):
        wp.set_stream(second, sync=True)
        assert wp.get_device().stream is second
        raise KeyError
    assert wp.get_stream() is outer
    wp.set_stream(first)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(wp.get_stream, device).result() is first
    finally:
        wp.set_stream(outer)


@pytest.mark.parametrize(("asked", "got"), [(-7, -1), (-1, -1), (0, 0), (2**70, 0)])
def test_priorities_are_clamped(device, asked, got):
    assert wp.Stream(priority=asked).priority == got


def test_timing(device):
    stream, start, end = wp.Stream(), wp.Event(enable_timing=True), wp.Event(enable_timing=True)
    assert start.is_complete
    with pytest.raises(RuntimeError, match="must have been recorded"):
        wp.get_event_elapsed_time(start, end)
    stream.record_event(start)
    with wp.ScopedStream(stream):
        wp.launch(append_digit, 100, [wp.zeros(100, dtype=int), 1])
    stream.record_event(end)
    assert wp.get_event_elapsed_time(start, end) > 0
    with pytest.raises(RuntimeError, match="enable_timing"):
        wp.get_event_elapsed_time(start, stream.record_event())


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda stream: wp.synchronize(),
        lambda stream: wp.synchronize_device(stream.device),
        lambda stream: wp.synchronize_event(stream.record_event()),
        wp.synchronize_stream,
    ],
)
def test_reports_arrive_at_the_next_synchronisation(device, synchronize, capsys):
    with wp.ScopedStream(wp.Stream()) as stream:
        x = wp.ones(2, dtype=int)
        wp.launch(say, 1, [1])
        wp.launch(read_at, 1, [x, 5])
        wp.launch(read_at, 1, [x, 6])
        wp.launch(say, 1, [2])
        assert capsys.readouterr().out == ""
        with pytest.raises(IndexError, match=r"(?s)index 5 is out of bounds.*kernel `read_at`"):
            synchronize(stream)
        assert capsys.readouterr().out == "said 1\nsaid 2\n"
        wp.launch(append_digit, 2, [x, 7])
        synchronize(stream)
        assert values(x) == [17, 17]


def test_a_timer_can_synchronize(device):
    stream = wp.Stream()
    with wp.ScopedTimer("", print=False, synchronize=True), wp.ScopedStream(stream):
        wp.launch(append_digit, 9, [wp.zeros(9, dtype=int), 1])
    assert stream.is_complete


@pytest.mark.filterwarnings("ignore:the capture recorded no work")
def test_calls_from_python_run_at_once(device):
    with wp.ScopedStream(wp.Stream()):
        assert (doubled(2.0), wp.sqrt(9.0)) == (4.0, 3.0)
        with wp.ScopedCapture():
            assert doubled(3.0) == 6.0


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: wp.Stream(priority=0.5), TypeError, "priority must be an integer"),
        (lambda: wp.Stream("cpu", cuda_stream=1), ValueError, "needs a CUDA device"),
        (lambda: wp.Stream().__init__(), RuntimeError, "only once"),
        (lambda: wp.Event("cpu", cuda_event=8), RuntimeError, "cannot belong to the CPU"),
        (lambda: wp.Event(cuda_event=-1), ValueError, "not a handle"),
        (lambda: wp.Event(interprocess=True), NotImplementedError, "between processes"),
        (lambda: wp.wait_event(wp.Stream()), TypeError, "treadle.Event"),
        (lambda: wp.wait_stream(0), TypeError, "treadle.Stream"),
        (lambda: wp.set_stream(None), TypeError, "treadle.Stream"),
        (lambda: wp.ScopedStream("cpu"), TypeError, "treadle.Stream"),
        (lambda: wp.synchronize_event(None), TypeError, "treadle.Event"),
        (lambda: copy.copy(wp.Stream()), TypeError, "cannot be copied"),
    ],
)
def test_mistakes(device, use, error, message):
    with pytest.raises(error, match=message):
        use()


# ---- CPU queues ----


def test_a_queue_runs_beside_python_and_other_queues():
    held, free, follower = wp.Stream(), wp.Stream(), wp.Stream()
    x, y = np.zeros(1, np.int32), np.zeros(1, np.int32)
    with Gate(held):
        wp.launch(append_digit, 1, [x, 1], stream=held)
        event = held.record_event()
        follower.wait_event(event)
        wp.launch(append_digit, 1, [x, 2], stream=follower)
        wp.launch(append_digit, 1, [y, 3], stream=free)
        free.record_event(event)  # does not change what the follower waits for
        wp.synchronize_event(event)
        assert (x[0], y[0], held.is_complete, follower.is_complete) == (0, 3, False, False)
    wp.synchronize_stream(follower)
    assert x[0] == 12


def test_copies_and_fills_take_their_place_in_the_queue():
    x, y = np.zeros(4, np.int32), np.zeros(4, np.int32)
    with wp.ScopedStream(wp.Stream()) as stream, Gate(stream):
        wp.from_dlpack(x).fill_(1)
        wp.launch(append_digit, 4, [x, 2])
        wp.copy(wp.from_dlpack(y), wp.from_dlpack(x))
        assert not x.any() and not y.any()
    wp.synchronize()
    assert y.tolist() == [12] * 4


def test_queued_work_outlives_its_stream_its_arrays_and_its_plan():
    stream, x = wp.Stream(), np.zeros(1000, np.int32)
    alive = weakref.ref(x)
    with Gate(stream):
        wp.launch(append_digit, 1000, [x, 1], stream=stream)
        wp.config.max_unroll += 1
        del stream, x
        gc.collect()
        wp.empty(1)
        assert alive() is not None
    wp.synchronize()
    assert alive() is None


def test_threads_share_queues():
    streams, counts = [wp.Stream(), wp.Stream()], np.zeros((2, 1), np.int32)

    @wp.kernel
    def increment(x: wp.array(dtype=int)):
        x[0] += 1

    def work(n):
        for step in range(500):
            wp.launch(increment, 1, [counts[n % 2]], stream=streams[n % 2])
            if step % 50 == 0:
                streams[n % 2].wait_stream(streams[1 - n % 2])
                wp.synchronize_stream(streams[n % 2])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    wp.synchronize()
    assert counts.tolist() == [[1000], [1000]]


def test_ctrl_c_cancels_the_queued_work():
    stream, follower, x = wp.Stream(), wp.Stream(), np.zeros(1, np.int32)
    wp.launch(wait_for_flag, 1, [np.zeros(1, np.int32)], stream=stream)
    follower.wait_stream(stream)
    wp.launch(append_digit, 1, [x, 1], stream=follower)
    saved = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            wp.synchronize_stream(follower)
    finally:
        signal.signal(signal.SIGALRM, saved)
    assert caught.value.__notes__ == ["the queued work on cpu was cancelled"]
    wp.launch(append_digit, 1, [x, 2], stream=stream)
    wp.synchronize()
    assert x[0] == 2


def run_script(source):
    prelude = "import os, sys\nfrom test_streams import *\nwp.set_device('cpu')\n"
    return run_python("-c", prelude + textwrap.dedent(source), PYTHONPATH=Path(__file__).parent)


def test_exit_reports_what_nobody_waited_for_and_ends_endless_work():
    result = run_script("""
        stream = wp.Stream()
        wp.launch(say, 1, [1], stream=stream)
        wp.launch(read_at, 1, [wp.zeros(1, dtype=int), 5], stream=stream)
        Gate(stream)
        wp.capture_begin()
    """)
    assert result.stdout == "said 1\n"
    assert "cancelled the unfinished work on cpu" in result.stderr and "index 5 is out of bounds" in result.stderr


def test_a_forked_child_learns_of_lost_work_and_goes_on():
    run_script("""
        busy, idle, x = wp.Stream(), wp.Stream(), np.zeros(1, np.int32)
        wp.launch(append_digit, 1, [x, 1], stream=idle)
        with Gate(busy):  # This starts its thread, which could otherwise hold a sanitizer's own lock at the fork.
            pass
        wp.synchronize()
        with Gate(busy):
            wp.launch(append_digit, 1, [x, 2], stream=busy)
            if (child := os.fork()) == 0:
                with pytest.raises(RuntimeError, match="ran only in the parent"):
                    wp.synchronize()
                for stream in busy, idle:
                    wp.launch(append_digit, 1, [x, 3], stream=stream)
                    wp.synchronize_stream(stream)
                os._exit(0 if x[0] == 133 else 1)
            assert os.waitpid(child, 0)[1] == 0
        wp.synchronize()
        assert x[0] == 12
    """)


@wp.kernel
def slowly_store(x: wp.array(dtype=int), trips: int):
    state = wp.uint32(1)
    for _ in range(trips):
        state = (state ^ (state >> wp.uint32(7))) * wp.uint32(1664525) + wp.uint32(1)
    x[0] = wp.where(state == wp.uint32(0), 2, 1)


@pytest.mark.parametrize("copy_to", [wp.clone, lambda x, device: wp.array(x[:], device=device)])
def test_a_copy_of_a_cpu_array_follows_the_queues_that_used_it(device, copy_to):
    x = wp.zeros(1, dtype=int, device="cpu")
    wp.launch(slowly_store, 1, [x, 30_000_000], stream=wp.Stream("cpu"))
    assert copy_to(x, device).numpy().tolist() == [1]


def test_threads_can_share_a_scope_and_leave_it_in_any_order():
    stream = wp.Stream("cpu")
    scope = wp.ScopedStream(stream)
    first, second = contextvars.Context(), contextvars.Context()  # as two threads or tasks have
    for context in first, second:
        context.run(scope.__enter__)
    first.run(scope.__exit__)
    assert first.run(wp.get_stream, "cpu") != stream and second.run(wp.get_stream) == stream
    second.run(scope.__exit__)
    assert second.run(wp.get_stream, "cpu") != stream


def test_exports_wait_only_once_there_are_queues():
    run_script("""
        from treadle._native import core

        x = wp.zeros(1, dtype=int)
        with wp.ScopedCapture() as capture:
            wp.launch(append_digit, 1, [x, 1])
            shared = wp.from_dlpack(wp.to_dlpack(x))
        wp.capture_launch(capture.graph)
        assert shared.numpy()[0] == 1 and not core.queues_in_use()
        x.zero_()
        wp.launch(slowly_store, 1, [x, 30_000_000], stream=wp.Stream())
        values = wp.from_dlpack(wp.to_dlpack(x))._host_view()
        assert values[0] == 1
    """)
