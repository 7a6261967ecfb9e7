"""Compiled kernels on the pool: faults, printing, signals, threads, forks and exit."""

import contextlib
import io
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import run_python
from queue_kernels import wait_for_flag

import treadle as wp
from treadle.algorithms.unchecked import load, store


@wp.kernel
def triangle(out: wp.array(dtype=int)):
    i = wp.tid()
    total = int(0)
    for k in range(i % 500):
        total += k ^ 1
    out[i] = total


@wp.kernel
def count_into(bins: wp.array(dtype=int)):
    wp.atomic_add(bins, wp.tid() % 7, 1)


@wp.kernel
def gather(index: wp.array(dtype=int), table: wp.array(dtype=int), out: wp.array(dtype=int)):
    i = wp.tid()
    out[i] = table[index[i]]


@wp.kernel
def announce():
    wp.printf("%d a\n", wp.tid())
    wp.printf("%d b\n", wp.tid())


def check_triangle(size):
    out = np.full(size, -1, np.int32)
    wp.launch(triangle, size, [out])
    assert np.array_equal(out, np.cumsum([0, *(np.arange(499) ^ 1)])[np.arange(size) % 500])


@contextlib.contextmanager
def handler_during(handler):
    """Run `handler` as a signal handler, once this process has computed for a moment."""
    saved = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, saved)


@pytest.mark.parametrize("threads", [None, 1, 2, 10**12])
def test_results_do_not_depend_on_threads(threads):
    wp.init()
    wp.config.cpu_threads = threads
    for size in (1, 100_003, 5, 100_003, 777):
        check_triangle(size)
        bins = np.zeros(7, np.int32)
        wp.launch(count_into, size, [bins])
        assert np.array_equal(bins, np.bincount(np.arange(size) % 7, minlength=7))


def test_one_thread_and_one_lane_run_in_order():
    @wp.kernel
    def running_sum(x: wp.array(dtype=int)):
        i = wp.tid()
        x[i + 1] += x[i]

    wp.config.cpu_threads = wp.config.simd_width = 1
    x = np.ones(1_000_001, np.int32)
    wp.launch(running_sum, len(x) - 1, [x])
    assert np.array_equal(x, np.arange(1, len(x) + 1))


def test_lowest_fault_is_raised_and_the_next_launch_works():
    table, out = np.ones(4, np.int32), np.zeros(1_000_000, np.int32)
    for first in (0, 499_990, 999_999):
        index = np.zeros(len(out), np.int32)
        index[first:] = 10 + np.arange(first, len(out))
        with pytest.raises(IndexError, match=rf"(?s)index {first + 10} .*`gather`, thread {first},"):
            wp.launch(gather, len(out), [index, table, out])
    wp.launch(gather, len(out), [np.zeros_like(index), table, out])
    assert out.all()


def test_prints_come_in_thread_order_through_sys_stdout():
    with contextlib.redirect_stdout(io.StringIO()) as text:
        wp.launch(announce, 1000)
    assert text.getvalue() == "".join(f"{i} a\n{i} b\n" for i in range(1000))


def test_more_prints_than_the_buffer_holds(capsys):
    wp.launch(announce, 100_000)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"{i} {c}" for i in range(100_000) for c in "ab")


def test_broken_stdout_stops_the_launch():
    closed = io.StringIO()
    closed.close()
    with contextlib.redirect_stdout(closed), pytest.raises(ValueError, match="closed file"):
        wp.launch(announce, (2**31 - 1, 2**20))
    check_triangle(1000)


@pytest.fixture
def flag():
    """The argument of a kernel that is already compiled, so that a signal lands in the launch itself."""
    flag = np.ones(1, np.int32)
    for dim in (1, 1000):
        wp.launch(wait_for_flag, dim, [flag])
    flag[0] = 0
    return flag


@pytest.mark.parametrize("dim", [1, 1000])
def test_ctrl_c_ends_an_endless_launch(flag, dim):
    with pytest.raises(KeyboardInterrupt), handler_during(lambda: signal.raise_signal(signal.SIGINT)):
        wp.launch(wait_for_flag, dim, [flag])
    check_triangle(100_000)


def test_ctrl_c_ends_endless_walks_along_an_array(flag):
    @wp.kernel
    def walk(flag: wp.array[int], a: wp.array[float], first: wp.int64, end: wp.int64):
        while wp.atomic_add(flag, 0, 0) == 0:
            for i in range(first, end):
                store(a, i, load(a, i) + 1.0)

    with pytest.raises(KeyboardInterrupt), handler_during(lambda: signal.raise_signal(signal.SIGINT)):
        wp.launch(walk, 1, [flag, wp.zeros(1 << 20), 0, 1 << 20])


def test_signal_handler_can_launch_and_change_settings(flag):
    def handler():
        wp.config.cpu_threads = 2  # drops the plan that the outer launch is using
        check_triangle(100_000)
        flag[0] = 1

    with handler_during(handler):
        wp.launch(wait_for_flag, 1000, [flag])
    assert flag[0] == 1


def test_python_runs_beside_a_launch(flag):
    setter = threading.Timer(0.05, flag.fill, [1])
    setter.start()
    wp.launch(wait_for_flag, 1000, [flag])
    setter.join()
    assert flag[0] == 1


def test_eight_python_threads():
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(check_triangle, [3, 20_000, 150, 4000] * 50))) == 200


SCRIPT = """
import os, sys, threading, time
import numpy as np
import treadle as wp

@wp.kernel
def spin(trips: wp.int64, out: wp.array(dtype=int)):
    k = wp.int64(0)
    while k < trips:
        k += wp.int64(1)
        out[wp.tid()] = out[wp.tid()] * 3 + 1

def check():
    out = np.zeros(100_000, np.int32)
    wp.launch(spin, len(out), [3, out])
    assert (out == 13).all()

check()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "pid = os.fork()\ncheck()\nassert pid == 0 or os.waitpid(pid, 0)[1] == 0",
        """
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

slow = SlowExit()
for trips in (2**62, 1):
    def work(trips=trips):
        while True:
            wp.launch(spin, 100_000, [trips, np.zeros(100_000, np.int32)])
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
""",
    ],
    ids=["fork", "exit while daemon threads launch"],
)
def test_process_ends_cleanly(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    assert run_python("-W", "ignore::DeprecationWarning", tmp_path / "script.py").stderr == ""
