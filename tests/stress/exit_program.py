"""Exits while the frameworks on the command line hold Treadle's memory, and daemon threads are using it."""

import atexit
import builtins
import functools
import importlib
import sys
import threading
import time

import numpy as np

held = builtins.held = []  # Built-ins are cleared last.
atexit.register(lambda: print(*[np.from_dlpack(tensor).sum() for tensor in held]))  # It runs after the others.

import op_kernels  # noqa: E402

import treadle as tr  # noqa: E402

SIZE = 20_000
go = threading.Event()


class Slow:
    """A tensor that gives up the GIL while it is being imported, and while it is being dropped."""

    def __init__(self, seconds=0.002):
        self.pause = functools.partial(time.sleep, seconds)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        self.pause()
        return np.zeros(4, np.float32).__dlpack__(**options)

    def __del__(self):
        self.pause()


def repeat(step):
    go.wait()
    while True:
        step()


def forever(step):
    step()
    threading.Thread(target=repeat, args=[step], daemon=True).start()


for name in sys.argv[1:]:
    importlib.import_module(name)
    to_tensor, to_array = getattr(tr, f"to_{name}"), getattr(tr, f"from_{name}")
    held.append(to_tensor(tr.ones(4, float)))
    held.append(to_tensor(tr.clone(to_array(to_tensor(tr.ones(4, float))))))
    held.append(op_kernels.scale(held[-1], 1.0))
    cycle = [to_array(held[-1]), to_tensor(tr.from_dlpack(np.from_dlpack(tr.ones(4, float))))]
    cycle.append(cycle)

x, mesh = tr.ones(SIZE, float, requires_grad=True), op_kernels.triangle_mesh()
origins = np.zeros((SIZE, 3), np.float32)
with tr.Tape() as tape:
    tr.launch(op_kernels.square_kernel, SIZE, [x])
forever(tape.backward)
forever(lambda: tr.launch(op_kernels.heights_kernel, SIZE, [mesh.id, origins, tr.empty(SIZE, float)]))
forever(op_kernels.triangle_mesh)
forever(lambda: tr.from_dlpack(Slow()))
forever(lambda: tr.launch(op_kernels.square_kernel, 4, [Slow()]))
builtins.slow = Slow(seconds=0.1)  # The daemon threads wake while the interpreter is half gone.

if jax := sys.modules.get("jax"):  # This is still running on one of XLA's threads at exit.
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: op_kernels.scale(x, 1.0), x))
    builtins.unfinished = loop(loop(tr.to_jax(tr.ones(SIZE, float))))
go.set()
time.sleep(0.05)
