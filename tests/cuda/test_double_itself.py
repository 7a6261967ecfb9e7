"""The double is the only judge of the CUDA runtime on most machines, so it must be seen to catch mistakes."""

import contextlib
import ctypes
import signal
import struct
import threading

import numpy as np
import pytest
from cuda_double import CONSTANTS, DriverError

from treadle.backends import jit

KERNEL = """
target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @probe(ptr byval([8 x i8]) align 8 %parameters) convergent {
entry:
  %data = load ptr, ptr %parameters, align 8
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %own = getelementptr i32, ptr %data, i32 %tid
  BODY
  ret void
}
"""
STORE = "store i32 %tid, ptr %own, align 4"


@pytest.fixture
def driver(double):
    with double.context(0):
        yield double


def launch(driver, body, address, threads, stream=0):
    module = driver.get("cuModuleLoadDataEx", jit.ptx(KERNEL.replace("BODY", body), 80).encode(), 0, 0, 0)
    function = driver.get("cuModuleGetFunction", module, b"probe")
    block = ctypes.create_string_buffer(struct.pack("Q", address))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(block))
    driver.call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, stream, parameters, 0)
    block.raw = bytes(8)  # The launch has its own copy.


def download(driver, address, count, stream=0):
    values = np.empty(count, np.uint32)
    driver.call("cuMemcpyAsync", values.ctypes.data, address, values.nbytes, stream)
    return values.tolist()


def refuses(driver, status, reason, *call):
    with pytest.raises(DriverError, match=status):
        driver.call(*call)
    (violation,) = driver.violations()
    assert reason in violation


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_gives_stale_values_and_is_reported(driver, waits):
    memory, producer, consumer = driver.get("cuMemAlloc", 4), driver.create_stream(), driver.create_stream()
    driver.call("cuMemsetD32Async", memory, 7, 1, producer)
    if waits:
        event = driver.get("cuEventCreate", 0)
        driver.call("cuEventRecord", event, producer)
        driver.call("cuStreamWaitEvent", consumer, event, 0)
    assert download(driver, memory, 1, consumer) == [7 if waits else 0xCDCDCDCD]
    driver.call("cuCtxSynchronize")
    assert ["races with" in each for each in driver.violations()] == ([] if waits else [True])


def test_a_race_is_reported_even_when_the_order_was_lucky(driver):
    memory, streams = driver.get("cuMemAlloc", 4), [driver.create_stream(), driver.create_stream()]
    for stream in streams:
        driver.call("cuMemsetD32Async", memory, 7, 1, stream)
    for stream in streams:
        driver.call("cuStreamSynchronize", stream)
    assert "races with" in driver.violations()[0]


@pytest.mark.parametrize("blocking", [False, True])
def test_the_legacy_stream_waits_only_for_blocking_streams(driver, blocking):
    driver.call("cuMemsetD32Async", driver.get("cuMemAlloc", 4), 7, 1, driver.create_stream(blocking=blocking))
    driver.call("cuStreamSynchronize", 0)
    assert driver.counts()["pending"] == (not blocking)


def test_a_missing_or_wrong_context_is_refused(double):
    stream = double.create_stream(0)
    refuses(double, "INVALID_CONTEXT", "no context is current", "cuStreamSynchronize", stream)
    with double.context(1):
        refuses(double, "INVALID_HANDLE", "another context", "cuStreamSynchronize", stream)


def test_the_host_cannot_touch_device_memory(double):
    script = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with double.context():
            ctypes.string_at(double.get("cuMemHostAlloc", 4, 0), 4)
            print("pinned", flush=True)
            ctypes.string_at(double.get("cuMemAlloc", 4), 4)
    """
    result = double.run_script(script, check=False)
    assert (result.stdout, result.returncode) == ("pinned\n", -signal.SIGSEGV)


def test_only_a_pageable_source_is_read_before_the_copy_returns(driver):
    pageable, pinned, memory = ctypes.c_uint32(1), driver.get("cuMemHostAlloc", 4, 0), driver.get("cuMemAlloc", 8)
    sources = [pageable, ctypes.c_uint32.from_address(pinned)]
    for offset, source in zip((0, 4), sources, strict=True):
        source.value = 1
        driver.call("cuMemcpyAsync", memory + offset, ctypes.addressof(source), 4, 0)
        source.value = 2
    assert download(driver, memory, 2) == [1, 2]


@pytest.mark.parametrize("mistake", ["pinned", "past the end", "misaligned", "after it is freed", "peer access"])
def test_a_bad_access_by_a_kernel_breaks_the_context(driver, mistake):
    host = np.zeros(32, np.int32)
    with driver.context(int(mistake == "peer access")):
        memory = driver.get("cuMemAlloc", 4 * 32)
    address = {"pinned": host.ctypes.data, "past the end": memory + 4, "misaligned": memory + 1}.get(mistake, memory)
    launch(driver, STORE, address, 32)
    if mistake == "after it is freed":
        driver.call("cuMemFree", memory)
    refuses(driver, "_ADDRESS", mistake, "cuCtxSynchronize")
    with pytest.raises(DriverError, match="_ADDRESS"):
        driver.get("cuMemAlloc", 4)
    assert not host.any()


def test_a_shuffle_exchanges_values_within_each_warp(driver):
    body = """%other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %tid, i32 5, i32 31)
        store i32 %other, ptr %own, align 4"""
    launch(driver, body, memory := driver.get("cuMemAlloc", 4 * 64), 64)
    assert download(driver, memory, 64) == [thread ^ 5 for thread in range(64)]


def test_a_thread_can_spin_until_another_warp_acts(driver):
    body = """br label %spin
        spin:
        %seen = cmpxchg ptr %data, i32 %tid, i32 %tid monotonic monotonic
        %is_mine = extractvalue {i32, i1} %seen, 1
        br i1 %is_mine, label %done, label %spin
        done:
        %old = atomicrmw add ptr %data, i32 1 monotonic"""
    driver.call("cuMemsetD32Async", memory := driver.get("cuMemAlloc", 4), 0, 1, 0)
    launch(driver, body, memory, 128)
    assert download(driver, memory, 1) == [128]


def test_a_graph_replays_its_work_and_its_allocations(driver):
    stream, result = driver.create_stream(), driver.get("cuMemAlloc", 16)
    driver.call("cuStreamBeginCapture", stream, CONSTANTS["CU_STREAM_CAPTURE_MODE_GLOBAL"])
    scratch = driver.get("cuMemAllocAsync", 16, stream)
    driver.call("cuMemsetD32Async", scratch, 3, 4, stream)
    driver.call("cuMemcpyAsync", result, scratch, 16, stream)
    driver.call("cuMemFreeAsync", scratch, stream)
    driver.call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64()))
    assert driver.counts()["pending"] == 0
    executable = driver.get("cuGraphInstantiateWithFlags", graph, 0)
    for _ in range(2):
        driver.call("cuGraphLaunch", executable, stream)
    assert download(driver, result, 4, stream) == [3] * 4
    assert driver.peek(scratch, 4) is None


@pytest.mark.parametrize(
    ("mode", "elsewhere", "prohibited"),
    [("GLOBAL", True, True), ("THREAD_LOCAL", True, False), ("THREAD_LOCAL", False, True), ("RELAXED", False, False)],
)
def test_capture_modes_decide_which_threads_may_allocate(driver, mode, elsewhere, prohibited):
    def allocate():
        with driver.context(), contextlib.suppress(DriverError):
            driver.get("cuMemAlloc", 4)

    stream, graph = driver.create_stream(), ctypes.c_uint64()
    driver.call("cuStreamBeginCapture", stream, CONSTANTS[f"CU_STREAM_CAPTURE_MODE_{mode}"])
    if elsewhere:
        (thread := threading.Thread(target=allocate)).start()
        thread.join()
    else:
        allocate()
    with pytest.raises(DriverError, match="INVALIDATED") if prohibited else contextlib.nullcontext():
        driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    assert len(driver.violations()) == prohibited == (not graph.value)


def test_failures_are_injected_and_memory_runs_out(driver):
    driver.fail("cuMemAlloc", "CUDA_ERROR_ECC_UNCORRECTABLE", skip=1)
    driver.get("cuMemAlloc", 4)
    with pytest.raises(DriverError, match="ECC"):
        driver.get("cuMemAlloc", 4)
    driver.set(memory_limit=1 << 20)
    with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
        driver.get("cuMemAlloc", 1 << 20)
    assert driver.calls()[-3:] == ["cuMemAlloc"] * 3
