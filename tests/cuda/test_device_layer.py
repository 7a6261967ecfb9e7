"""Devices, contexts, launches, memory and failures, as the driver sees them."""

import ctypes
import gc
import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def add_one(x: wp.array(dtype=int)):
    x[wp.tid()] += 1


@wp.kernel
def add(x: wp.array(dtype=int), y: wp.array(dtype=int)):
    x[wp.tid()] += y[wp.tid()]


@wp.struct
class Mixed:
    tiny: wp.int8
    wide: wp.float64
    x: wp.array(dtype=int)


@wp.kernel
def spread(flag: bool, mixed: Mixed, half: wp.float16, v: wp.vec3, big: wp.int64, out: wp.array2d(dtype=wp.float64)):
    i, j = wp.tid()
    if flag:
        total = wp.float64(mixed.tiny) + mixed.wide + wp.float64(half) + wp.float64(big)
        out[i, j] = total + wp.float64(v[j]) + wp.float64(mixed.x[i])


def ints(device="cuda:0", size=4):
    return wp.zeros(size, dtype=int, device=device)


def settle():
    gc.collect()
    wp.synchronize()
    wp.synchronize()


def script(source):
    """`source` after the kernel `add_one`."""
    return inspect.getsource(add_one.func) + inspect.cleandoc(source)


# ---- Devices and contexts ----


def test_properties(double):
    first, second = wp.get_cuda_devices()
    assert wp.get_devices() == ["cpu", "cuda:0", "cuda:1"] and wp.get_preferred_device() is first
    assert (first.arch, second.arch, second.ordinal) == (90, 80, 1) and wp.get_cuda_device(1) is second
    assert first.is_uva and wp.is_mempool_supported(first) and first.sm_count > 0 and first.name
    assert re.fullmatch(r"GPU-\w{8}(-\w{4}){3}-\w{12}", first.uuid) and first.uuid != second.uuid
    assert re.fullmatch(r"\w{8}:\w\w:\w\w", first.pci_bus_id) and first.pci_bus_id != second.pci_bus_id
    assert 0 < first.free_memory <= first.total_memory and wp.get_cuda_driver_version() >= (11, 4)
    assert wp.get_device("cuda") is first
    with wp.ScopedDevice(second):
        assert wp.get_device("cuda") is second
    with pytest.raises(RuntimeError, match=r"'cuda:2' is not available; the devices are \['cpu', 'cuda:0'"):
        wp.get_device("cuda:2")


def test_nothing_is_loaded_or_retained_before_it_is_needed(double):
    double.run_script(
        script("""
        wp.launch(add_one, 1, [np.zeros(1, np.int32)])
        with wp.ScopedStream(wp.Stream("cpu")), wp.ScopedTimer("", synchronize=True):
            wp.launch(add_one, 1, [wp.zeros(1, dtype=int)])
        assert not wp.is_cuda_driver_initialized() and double.calls() == []
        assert wp.get_device() == "cuda:0" and wp.is_cuda_driver_initialized()
        wp.synchronize()
        assert "cuDevicePrimaryCtxRetain" not in double.calls()
        wp.empty(1, device="cuda:1")
        assert [each.has_context for each in wp.get_cuda_devices()] == [False, True]
    """)
    )


@pytest.mark.parametrize(
    ("setup", "settings", "message"),
    [
        ("double.fail('cuInit', times=-1)", {}, "cuInit failed with CUDA_ERROR_UNKNOWN"),
        ("", {"devices": 0}, "NO_DEVICE"),
    ],
)
def test_an_unusable_driver_leaves_the_cpu(double, setup, settings, message):
    source = f"{setup}\nassert wp.zeros(1).device == 'cpu' and not wp.is_cuda_available()\nwp.get_device('cuda:0')"
    last_line = double.run_script(source, check=False, **settings).stderr.splitlines()[-1]
    assert re.match(f"RuntimeError: device 'cuda:0' is not available: .*{message}", last_line)


def test_a_gpu_that_is_too_old_is_not_the_default(double):
    source = script("assert wp.get_device() == 'cpu'\nwp.launch(add_one, 1, [wp.empty(1, dtype=int, device='cuda:0')])")
    assert "CompileError" in double.run_script(source, check=False, arch=70, devices=1).stderr


def test_the_callers_context_is_left_as_it_was(double):
    def work():
        x = ints()
        with wp.ScopedCapture("cuda:0") as capture:
            wp.launch(add_one, 4, [x])
        wp.capture_launch(capture.graph)
        double.fail("cuLaunchKernel")
        with pytest.raises(RuntimeError, match="cuLaunchKernel"):
            wp.launch(add_one, 4, [x])
        assert x.numpy().tolist() == [1] * 4
        return double.get("cuCtxGetCurrent")

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == 0
    for device in wp.get_cuda_devices():
        with double.context(device.ordinal) as context:
            assert work() == context == device.context


def test_a_forked_child_is_refused(double):
    double.run_script(
        script("""
        import os, pytest
        x, stream = wp.zeros(4, dtype=int), wp.Stream()
        wp.launch(add_one, 4, [x])
        if (child := os.fork()) == 0:
            double.calls()
            launch = lambda: wp.launch(add_one, 4, [x])
            for use in wp.Stream, wp.synchronize_device, x.numpy, launch, lambda: wp.empty(1):
                with pytest.raises(RuntimeError, match="forked after CUDA was initialised.*spawn"):
                    use()
            del x, stream
            wp.launch(add_one, 1, [wp.zeros(1, dtype=int, device="cpu")])
            wp.synchronize()
            sys.exit(len(double.calls()))
        assert os.waitpid(child, 0)[1] == 0 and x.numpy().tolist() == [1] * 4
    """)
    )


# ---- Launches ----


def test_arguments_may_take_4032_bytes(cuda):
    def kernel_with(count):
        @wp.kernel
        def last(out: wp.array2d(dtype=int), values: wp.types.vector(count, int)):
            i, j = wp.tid()
            out[i, j] = values[count - 1] + 3 * i + j

        return last

    out, count = wp.zeros((2, 3), int), (4032 - 88) // 4
    wp.launch(kernel_with(count), out.shape, [out, range(count)])
    assert out.numpy().ravel().tolist() == [count - 1 + k for k in range(6)]
    with pytest.raises(wp.CompileError, match="a GPU takes 4032"):
        wp.launch(kernel_with(count + 1), out.shape, [out, range(count + 1)])


def test_argument_layout(cuda):
    mixed, out = Mixed(), wp.zeros((2, 3), dtype=wp.float64)
    mixed.tiny, mixed.wide, mixed.x = -3, 0.25, wp.array([100, 200], dtype=int)
    wp.launch(spread, (2, 3), [True, mixed, 0.5, (10, 20, 30), 2**40, out])
    assert np.array_equal(out.numpy(), np.add.outer([100, 200], [10, 20, 30]) + 2**40 - 2.25)


@pytest.mark.parametrize(
    ("dim", "options", "shape"),
    [
        (1, {}, (1, 32)),
        (1000, {}, (4, 256)),
        (1000, {"block_dim": 33}, (16, 64)),
        (1000, {"block_dim": np.int8(64), "max_blocks": 3}, (3, 64)),
        (1000, {"block_dim": -1, "max_blocks": 2**70}, (4, 256)),
    ],
)
def test_blocks(double, dim, options, shape):
    x = ints(size=dim)
    command = wp.launch(add_one, dim, [x], record_cmd=True, **options)
    for launch in command.launch, lambda: wp.launch(add_one, dim, [x], **options):
        launch()
        wp.synchronize()
        assert (double.counts()["last_blocks"], double.counts()["last_block_size"]) == shape
    assert (x.numpy() == 2).all() and command.device == "cuda:0"


def test_a_block_fits_the_kernels_own_limit(double):
    @wp.kernel
    def subtract_nine(x: wp.array(dtype=int)):
        x[wp.tid()] -= 9

    double.set(max_threads=96)
    x = ints(size=500)
    wp.launch(subtract_nine, 500, [x], block_dim=1024)
    assert (x.numpy() == -9).all() and double.counts()["last_block_size"] == 96


def test_a_repeated_launch_only_launches(double):
    x = ints()
    wp.launch(add_one, 4, [x])
    double.calls()
    wp.launch(add_one, 4, [x], device="cuda:0")
    wp.launch(add_one, 0, [x])
    assert [name for name in double.calls() if not name.startswith(("cuCtx", "cuThread"))] == [
        "cuStreamIsCapturing",
        "cuLaunchKernel",
    ]


def test_modules_load_ahead_on_request(double):
    @wp.kernel(module="unique")
    def triple(x: wp.array(dtype=int)):
        x[wp.tid()] *= 3

    x = ints("cuda:1", 1024)
    wp.load_module(triple.module, device="cuda:1")
    assert "cuModuleLoadDataEx" in double.calls()
    wp.launch(triple, 1024, [x])
    assert "cuModuleLoadDataEx" not in double.calls()


def test_arrays_on_the_wrong_device(double):
    host, first, second, mixed = np.zeros(4, np.int32), ints(), ints("cuda:1"), Mixed()
    mixed.x = second
    out = wp.zeros((1, 1), dtype=wp.float64, device="cuda:0")
    for kernel, inputs, options, message in [
        (add, [host, first], {}, "`x` of kernel `add` is on cpu, but the kernel runs on cuda:0, where argument `y` is"),
        (add, [first, second], {}, "`y` of kernel `add` is on cuda:1.*set_peer_access_enabled"),
        (add_one, [first], {"device": "cpu"}, r"is on cuda:0, but the kernel runs on cpu; copy it with `.to\('cpu'\)`"),
        (add_one, [host], {"stream": wp.Stream("cuda:0")}, "is on cpu.*set_device"),
        (add_one, [host], {"device": "cuda:0", "record_cmd": True}, "is on cpu"),
        (spread, [True, mixed, 0, 0, 0, out], {"device": "cuda:0"}, "field `x` of argument `mixed` .* is on cuda:1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            wp.launch(kernel, 1, inputs, **options)
    with pytest.raises(ValueError, match="stream belongs to cuda:1, but the device is cuda:0"):
        wp.launch(add_one, 1, [first], device="cuda:0", stream=wp.Stream("cuda:1"))


def test_a_call_from_python_refuses_device_memory(cuda):
    @wp.func
    def head(x: wp.array(dtype=int)):
        return x[0]

    with pytest.raises(RuntimeError, match="is on cuda:0"):
        head(ints())


def test_peer_access(double):
    x, y = ints(), wp.full(4, 5, dtype=int, device="cuda:1")
    assert wp.is_peer_access_supported("cuda:1", "cuda:0") and not wp.is_peer_access_enabled("cuda:1", "cuda:0")
    for _ in range(2):
        wp.set_peer_access_enabled("cuda:1", "cuda:0", True)
    assert wp.is_peer_access_enabled("cuda:1", "cuda:0") and not wp.is_peer_access_enabled("cuda:0", "cuda:1")
    wp.get_stream("cuda:0").wait_stream(wp.get_stream("cuda:1"))
    wp.launch(add, 4, [x, y])
    del y
    assert x.numpy().tolist() == [5] * 4
    for _ in range(2):
        wp.set_peer_access_enabled("cuda:1", "cuda:0", False)
    double.set(peer_access=0)
    with pytest.raises(RuntimeError, match="cuda:0 cannot access the memory of cuda:1"):
        wp.set_peer_access_enabled("cuda:1", "cuda:0", True)


def test_verify_cuda_raises_from_the_launch(cuda, capsys):
    wp.config.verify_cuda = wp.config.print_launches = True
    x = wp.empty(4, dtype=int)
    with pytest.raises(IndexError, match="out of bounds") as caught:
        wp.launch(add_one, 5, [x])
    assert "`add_one`" in caught.value.__notes__[0] and capsys.readouterr().out.endswith("dim=5 device=cuda:0\n")
    with wp.ScopedCapture():
        wp.launch(add_one, 5, [x])


def test_ctrl_c_ends_an_endless_kernel(double):
    double.run_script(
        script("""
        import pytest, signal

        @wp.kernel
        def wait_for_flag(flag: wp.array(dtype=int)):
            while wp.atomic_add(flag, 0, 0) == 0:
                pass

        x = wp.zeros(1, dtype=int)
        wp.launch(wait_for_flag, 1, [x])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            wp.synchronize()
        assert caught.value.__notes__ == ["the queued work on cuda:0 was cancelled"]
        wp.launch(add_one, 1, [x])
        assert x.numpy().tolist() == [1]
    """)
    )


# ---- Streams and memory ----


def test_an_allocation_precedes_and_a_free_follows_every_stream(double):
    first, second, out = wp.Stream("cuda:0"), wp.Stream("cuda:0"), ints()
    settle()
    before = double.counts()["allocations"]
    x = wp.empty(4, dtype=int, device="cuda:0")
    with wp.ScopedStream(first, sync_enter=False):
        x.fill_(3)
    second.wait_stream(first)
    wp.launch(add, 4, [out, x], stream=second)
    del x, first, second
    assert double.counts()["pending"] > 0
    wp.synchronize()
    assert out.numpy().tolist() == [3] * 4 and double.counts()["allocations"] == before


def test_nothing_leaks(double):
    def work(x):
        with wp.ScopedStream(wp.Stream("cuda:0"), sync_exit=True), wp.ScopedCapture() as capture:
            wp.launch(add, 4, [x, ints()])
        with wp.ScopedStream(wp.Stream("cuda:0"), sync_exit=True):
            wp.capture_launch(capture.graph)
            wp.launch(add_one, 4, [x])
        wp.empty(4, device="cpu", pinned=True)
        del capture
        settle()
        return [double.counts().get(name) for name in ("allocations", "pinned_allocations", "streams", "executables")]

    x = ints()
    assert work(x) == work(x) == work(x)


def test_a_foreign_stream_and_its_owner(double):
    class Owner:
        def __del__(self):
            released.append(True)

    handle, released = double.create_stream(0), []
    with pytest.raises(RuntimeError, match="not in the primary context of cuda:1"):
        wp.Stream("cuda:1", cuda_stream=handle)
    with wp.ScopedStream(wp.Stream("cuda:0", cuda_stream=handle, owner=Owner())) as stream:
        x = ints()
        wp.launch(add_one, 4, [x])
        assert x.numpy().tolist() == [1] * 4 and stream.__cuda_stream__() == (0, handle)
    assert double.counts()["last_stream"] == handle
    del stream
    settle()
    assert not released  # the array's free still needs the stream
    del x
    settle()
    assert released


def test_the_host_bridges_cpu_and_cuda_streams(double):
    queue, stream, x = wp.Stream("cpu"), wp.get_stream("cuda:0"), ints()
    wp.launch(add_one, 4, [x])
    queue.wait_stream(stream)
    assert double.peek(x.ptr, 4, np.int32).tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="event of cpu cannot be recorded on a stream of cuda:0"):
        stream.record_event(wp.Event("cpu"))


def test_out_of_memory_collects_garbage_before_it_raises(double):
    settle()
    double.set(memory_limit=double.counts()["bytes"] + 3_000_000)
    gc.disable()
    try:
        for _ in range(3):
            cycle = [wp.empty(500_000, device="cuda:0")]
            cycle.append(cycle)
            del cycle
    finally:
        gc.enable()
    with pytest.raises(MemoryError, match=r"4000000 bytes on cuda:0.*CUDA_ERROR_OUT_OF_MEMORY"):
        wp.empty(1_000_000, device="cuda:0")
    assert ints().numpy().tolist() == [0] * 4


def test_a_device_without_pools(double):
    source = script("""
        assert not wp.is_mempool_supported("cuda:0")
        out, stream = wp.zeros(4, dtype=int), wp.Stream()
        with wp.ScopedStream(stream, sync_exit=True):
            x = wp.ones(4, dtype=int)
            wp.launch(add_one, 4, [x])
            wp.copy(out, x)
            with wp.ScopedCapture() as capture:
                del x
                wp.launch(add_one, 4, [wp.zeros(4, dtype=int)])
            wp.capture_launch(capture.graph)
        del capture
        assert out.numpy().tolist() == [2] * 4
        wp.synchronize()
        wp.synchronize()
        assert double.counts()["allocations"] == 1 and "cuMemAllocAsync" not in double.calls()
    """)
    double.run_script(source, memory_pools=0)


# ---- Capture ----


def test_a_cuda_capture_refuses_what_would_break_it(double):
    x = ints()
    with wp.ScopedCapture("cuda:0") as old:
        wp.launch(add_one, 4, [x])
    with wp.ScopedCapture("cuda:0") as capture:
        with pytest.raises(RuntimeError, match="while one of its streams is being captured"):
            wp.synchronize()
        with pytest.raises(RuntimeError, match="cannot be launched during a capture"):
            wp.capture_launch(old.graph)
        with pytest.raises(RuntimeError, match="cannot join a capture on cuda:0"):
            wp.Stream("cuda:1").wait_stream(wp.get_stream("cuda:0"))
        wp.launch(add_one, 4, [x])
    with pytest.raises(ValueError, match="belongs to cpu"):
        wp.capture_launch(capture.graph, wp.Stream("cpu"))
    wp.capture_launch(capture.graph)
    wp.synchronize()
    assert x.numpy().tolist() == [1] * 4


def test_a_graph_waits_for_the_allocation_of_its_arrays(double):
    x, stream = wp.empty(4, dtype=int, device="cuda:0"), wp.Stream("cuda:0")
    with wp.ScopedStream(stream, sync_enter=False):
        with wp.ScopedCapture() as capture:
            x.fill_(6)
        wp.capture_launch(capture.graph)
        assert x.numpy().tolist() == [6] * 4


def test_external_events_time_each_launch_of_a_graph(cuda):
    x, start, end = ints(), wp.Event(enable_timing=True), wp.Event(enable_timing=True)
    with wp.ScopedCapture() as capture:
        wp.record_event(start, external=True)
        wp.launch(add_one, 4, [x])
        wp.record_event(end, external=True)
    wp.capture_launch(capture.graph)
    assert wp.get_event_elapsed_time(start, end) > 0


def test_taking_part_in_another_librarys_strict_capture(double):
    handle, x, garbage = double.create_stream(0), ints(), [ints(), wp.empty(1, device="cpu", pinned=True)]
    wp.synchronize()
    with double.context(0), wp.ScopedStream(wp.Stream("cuda:0", cuda_stream=handle), sync_enter=False) as stream:
        double.call("cuStreamBeginCapture", handle, 0)
        with pytest.raises(RuntimeError, match="external=True"):
            wp.capture_begin()
        with wp.ScopedCapture(external=True) as capture:
            garbage.clear()
            wp.launch(add, 4, [x, wp.full(4, 8, dtype=int)])
        assert stream.is_capturing
        graph = ctypes.c_uint64()
        double.call("cuStreamEndCapture", handle, ctypes.byref(graph))
        double.call("cuGraphLaunch", double.get("cuGraphInstantiateWithFlags", graph.value, 0), handle)
        assert x.numpy().tolist() == [8] * 4
    with pytest.raises(RuntimeError, match="its capture was external"):
        wp.capture_launch(capture.graph)


# ---- Failures ----


@pytest.mark.parametrize(
    "name",
    [
        "cuCtxGetCurrent",
        "cuCtxPushCurrent",
        "cuCtxSynchronize",
        "cuEventCreate",
        "cuEventElapsedTime",
        "cuEventRecordWithFlags",
        "cuFuncGetAttribute",
        "cuGraphInstantiateWithFlags",
        "cuGraphLaunch",
        "cuLaunchKernel",
        "cuMemAllocAsync",
        "cuMemHostAlloc",
        "cuMemcpyAsync",
        "cuModuleGetFunction",
        "cuModuleLoadDataEx",
        "cuStreamBeginCapture",
        "cuStreamCreateWithPriority",
        "cuStreamIsCapturing",
        "cuStreamQuery",
        "cuStreamWaitEvent",
    ],
)
def test_a_failed_call_raises_and_the_next_attempt_works(double, name, monkeypatch):
    def work():
        with wp.ScopedStream(wp.Stream("cuda:0")):
            x, start = ints(), wp.record_event(wp.Event(enable_timing=True))
            wp.empty(1, device="cpu", pinned=True)
            with wp.ScopedCapture() as capture:
                wp.launch(add_one, 4, [x])
            wp.capture_launch(capture.graph)
            wp.get_event_elapsed_time(start, start)
            wp.synchronize()
            return x.numpy().tolist()

    settle()
    monkeypatch.setattr("treadle.runtime.loading._loaded", {})
    add_one.launch_state = None
    double.fail(name)
    with pytest.raises(RuntimeError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
        work()
    assert work() == [1] * 4


def test_a_failed_free_raises_at_the_next_synchronisation(double):
    settle()
    double.fail("cuMemFreeAsync")
    ints()
    with pytest.raises(RuntimeError, match="while releasing a resource, cuMemFreeAsync failed"):
        wp.synchronize()
    wp.synchronize()


def test_a_broken_context_raises_and_the_process_still_exits(double):
    source = script("""
        x, stream = wp.zeros(4, dtype=int), wp.Stream()
        wp.launch(add_one, 4, [x])
        double.break_context(0)
        wp.synchronize()
    """)
    result = double.run_script(source, check=False)
    assert result.returncode == 1 and "CUDA_ERROR_ILLEGAL_ADDRESS" in result.stderr
