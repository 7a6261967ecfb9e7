"""Rules of the real driver that the runtime could break without any sign on a simpler model."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_double import CONSTANTS
from random_work import Program, accumulate

import treadle as wp


@pytest.mark.parametrize("peer_access", [0, 1])
def test_pool_memory_crosses_devices_without_peer_access(double, peer_access):
    double.set(peer_access=peer_access)
    source = wp.array(np.arange(8, dtype=np.float32), device="cuda:0")
    assert source.to("cuda:1").numpy().tolist() == list(range(8))


def test_ctrl_c_interrupts_a_download_that_waits_for_an_endless_kernel(double):
    """The driver's own wait, in a copy to pageable memory, cannot be interrupted."""
    script = """
        import os, signal, threading

        @wp.kernel
        def endless(a: wp.array(dtype=int)):
            while wp.atomic_add(a, 0, 0) == 0:
                pass

        a = wp.zeros(1, dtype=int, device="cuda:0")
        wp.launch(endless, 1, [a], device="cuda:0")
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            a.numpy()
        except KeyboardInterrupt:
            print(a.numpy())
    """
    assert double.run_script(script).stdout == "[0]\n"


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:the capture recorded no work")
def test_random_work_matches_numpy(cuda, seed):
    Program(seed).run(150)


def test_random_work_without_pools_or_peers(double):
    script = """
        from random_work import Program
        for seed in range(10):
            Program(seed).run(150)
    """
    double.run_script(script, memory_pools=0, peer_access=0)


def test_another_librarys_strict_capture_survives_our_work_beside_it(double):
    """Its stream is one that Treadle has never seen, so only calls that are always safe may be made."""
    theirs, graph = double.create_stream(), ctypes.c_uint64()
    with double.context():
        double.call("cuStreamBeginCapture", theirs, CONSTANTS["CU_STREAM_CAPTURE_MODE_GLOBAL"])
        try:
            for _ in range(3):
                a = wp.zeros(100, dtype=int, device="cuda:0")
                wp.launch(accumulate, 100, [a, 1])
                assert a.numpy().tolist() == [1] * 100
                wp.zeros(4, device="cpu", pinned=True)
        finally:
            double.call("cuStreamEndCapture", theirs, ctypes.byref(graph))


def test_threads_work_beside_a_capture(double):
    def work(stream):
        with wp.ScopedStream(stream, sync_enter=False):
            for _ in range(30):
                a = wp.zeros(4, dtype=int)
                with wp.ScopedCapture() as capture:
                    wp.launch(accumulate, 4, [a, 1])
                for _ in range(2):
                    wp.capture_launch(capture.graph)
                assert a.numpy().tolist() == [4] * 4

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [wp.Stream("cuda:0") for _ in range(4)]))
