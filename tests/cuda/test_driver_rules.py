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


ALLOCATES = """
    @wp.kernel
    def powers(x: wp.array(dtype=float), trips: int):
        for _ in range(trips):
            x[0] = x[0] * x[1]

    x = wp.ones(2, device="cuda:0", requires_grad=True)
    assert " malloc" in wp.dump(powers, "ptx", adjoint=True, arch=90)
"""


def test_the_heap_grows_only_after_the_capture_that_loads_a_kernel(double):
    script = """
    with wp.ScopedCapture("cuda:0") as capture:
        wp.launch(powers, 1, [x, 3], adjoint=True)
    assert double.counts()["heap_limit"] == 256 << 20
    wp.capture_launch(capture.graph)
    wp.synchronize()
    """
    double.run_script(ALLOCATES + script)


def test_another_librarys_larger_heap_stays(double):
    script = """
    with double.context():
        double.call("cuCtxSetLimit", cuda_double.CONSTANTS["CU_LIMIT_MALLOC_HEAP_SIZE"], 1 << 30)
    wp.launch(powers, 1, [x, 3], adjoint=True)
    assert double.counts()["heap_limit"] == 1 << 30
    """
    double.run_script(ALLOCATES + script)


def test_pinned_memory_is_not_freed_during_another_librarys_capture(double):
    """That free waits for the device."""
    theirs, graph = wp.Stream("cuda:0", cuda_stream=double.create_stream()), ctypes.c_uint64()
    with double.context():
        double.call("cuStreamBeginCapture", theirs.cuda_stream, CONSTANTS["CU_STREAM_CAPTURE_MODE_GLOBAL"])
        try:
            double.calls()
            for _ in range(1100):
                wp.empty(1, dtype=wp.uint8, device="cpu", pinned=True)
            assert "cuMemFreeHost" not in double.calls()
        finally:
            double.call("cuStreamEndCapture", theirs.cuda_stream, ctypes.byref(graph))
    wp.synchronize()
    assert double.calls().count("cuMemFreeHost") >= 1100


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        ("CUDA_ERROR_JIT_COMPILER_NOT_FOUND", "libnvidia-ptxjitcompiler"),
        ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "NVRTC that is no newer"),
        ("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "once before the capture"),
    ],
)
def test_a_kernel_that_the_driver_cannot_load_comes_with_advice(double, status, advice):
    @wp.kernel
    def never_loaded(x: wp.array(dtype=int)):
        x[0] = 20_417

    double.fail("cuModuleLoadDataEx", status)
    with pytest.raises(RuntimeError, match=f"(?s){status}.*{advice}"):
        wp.launch(never_loaded, 1, [wp.zeros(1, dtype=int, device="cuda:0")])
