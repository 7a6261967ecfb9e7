"""Repeating a call leaves memory flat. `TREADLE_STRESS=1` repeats each a million times, or 100,000 for handles."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import numpy as np
import op_kernels
import pytest

import treadle as tr

IS_FULL_SIZE = bool(os.environ.get("TREADLE_STRESS"))
CALLS, LIVES = (1_000_000, 100_000) if IS_FULL_SIZE else (2000, 200)
ROUNDS = 5
LIBC = ctypes.CDLL(None)

pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc's heap statistics")


class HeapStatistics(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["_0", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9"]]


def memory():
    """The bytes taken from malloc, the blocks taken from Python's allocator, and the resident bytes."""
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 of the names that native code makes for looking attributes up.
    LIBC.mallinfo2.restype = HeapStatistics
    heap, pages = LIBC.mallinfo2(), int(Path("/proc/self/statm").read_text().split()[1])
    return heap.mapped + heap.used, sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")


def assert_flat(step, count):
    """A leak grows in every round, and a cache that is filling does not."""
    step()
    gc.collect()
    gc.freeze()  # With a framework imported, each collection would take half a second.
    readings, blocks = [], []
    for _ in range(ROUNDS + 1):
        for _ in range(count // ROUNDS):
            step()
        readings.append(memory())
        blocks.append(tr.get_memory_usage().current_blocks)
    heap, objects, _ = np.diff(readings, axis=0).min(axis=0) / (count // ROUNDS)
    total = np.subtract(readings[-1], readings[0])
    print(f"{count:,} calls: {total[0]:+,} bytes of heap, {total[1]:+,} objects, {total[2]:+,} resident bytes")
    assert heap < 8
    assert objects < 0.25
    assert blocks[-1] <= blocks[0] + 2  # A framework may let go of an export a call or two later.
    assert not IS_FULL_SIZE or total[2] < 4 << 20


class Framework:
    def __init__(self, name):
        self.name, self.module = name, pytest.importorskip(name)
        self.to_array = tr.from_dlpack if name == "numpy" else getattr(tr, f"from_{name}")
        self.to_tensor = tr.array.numpy if name == "numpy" else getattr(tr, f"to_{name}")

    def ones(self):
        return self.to_tensor(tr.ones(8, float)) + 0  # in the framework's own memory


@pytest.fixture(params=["numpy", "torch", "jax", "paddle"])
def framework(request):
    return Framework(request.param)


def test_conversions(framework):
    tensor, a = framework.ones(), tr.ones(8, float)

    def step():
        framework.to_array(tensor)
        framework.to_tensor(a)

    assert_flat(step, CALLS)


def test_conversions_of_new_memory(framework):
    assert_flat(lambda: framework.to_array(framework.to_tensor(tr.empty(8, float))), CALLS)


def test_launches(framework):
    x, y = framework.ones(), np.zeros(8, np.float32) if framework.name == "jax" else framework.ones()
    assert_flat(lambda: tr.launch(op_kernels.scale_kernel, 8, [x, 2.0, y]), CALLS)


def test_op_calls(framework):
    x = framework.ones()
    assert_flat(lambda: op_kernels.scale(x, 2.0), CALLS)


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"], indirect=True)
def test_op_gradients(framework):
    x, module = framework.ones(), framework.module
    if framework.name == "jax":
        gradient = module.jit(module.grad(lambda x: op_kernels.scale(x, 2.0).sum()))
        return assert_flat(lambda: gradient(x).block_until_ready(), LIVES)
    x.requires_grad_() if framework.name == "torch" else setattr(x, "stop_gradient", False)
    assert_flat(lambda: op_kernels.scale(x, 2.0).sum().backward(), LIVES)


def test_tapes():
    x, ones = tr.ones(8, float, requires_grad=True), tr.ones(8, float)

    def step():
        with tr.Tape() as tape:
            tr.launch(op_kernels.square_kernel, 8, [x])
        tape.backward(grads={x: ones})

    assert_flat(step, LIVES)


def test_failed_launches():
    x, indices, y = tr.zeros(1, float), tr.zeros(1, int), tr.zeros(1, float)

    def step():
        with pytest.raises(IndexError):
            tr.launch(op_kernels.gather_kernel, 1, [x, indices, 5, y])
        with pytest.raises(TypeError):
            tr.launch(op_kernels.gather_kernel, 1, [x, x, 0, y])

    assert_flat(step, LIVES)


def hash_grid(points):
    grid = tr.HashGrid(4, 4, 4)
    grid.build(points, 1.0)
    return grid


HANDLES = {
    "Mesh": lambda points: tr.Mesh(points, tr.array([0, 1, 2], dtype=int)),
    "Bvh": lambda points: tr.Bvh(points, points),
    "HashGrid": hash_grid,
    "Volume": lambda points: tr.Volume.load_from_numpy(np.ones((2, 2, 2), np.float32)),
}


@pytest.mark.parametrize("kind", HANDLES)
def test_handles(kind):
    points = tr.array(op_kernels.TRIANGLE, dtype=tr.vec3)
    assert_flat(lambda: HANDLES[kind](points), LIVES)
