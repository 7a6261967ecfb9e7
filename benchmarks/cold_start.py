"""Time a new process from the import of a library to its first gradient. `compare.py` gives it empty caches.

python benchmarks/cold_start.py LIBRARY
"""

import importlib
import json
import sys
import time

import numpy as np

LINKS = 9
POINTS = np.arange(3 * (LINKS + 1), dtype=np.float32).reshape(-1, 3)


def with_dialect(wp):
    @wp.kernel
    def energy(x: wp.array[wp.vec3], total: wp.array[float]):
        i = wp.tid()
        stretch = wp.length(x[i + 1] - x[i]) - 1.0
        wp.atomic_add(total, 0, stretch * stretch + wp.sin(x[i][2]))

    wp.set_device("cpu")
    x, total = wp.array(POINTS, dtype=wp.vec3, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(energy, LINKS, [x, total])
    tape.backward(total)
    return x.grad.numpy()


def with_taichi(ti):
    ti.init(ti.cpu)
    x, total = ti.Vector.field(3, float, len(POINTS), needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def energy():
        for i in range(LINKS):
            total[None] += ((x[i + 1] - x[i]).norm() - 1.0) ** 2 + ti.sin(x[i][2])

    x.from_numpy(POINTS)
    with ti.ad.Tape(total):
        energy()
    return x.grad.to_numpy()


def with_drjit(dr):
    types = importlib.import_module("drjit.llvm.ad")
    x, i = types.Float(POINTS.ravel()), dr.arange(types.UInt, LINKS)
    dr.enable_grad(x)
    here, there = dr.gather(types.Array3f, x, i), dr.gather(types.Array3f, x, i + 1)
    dr.backward(dr.sum((dr.norm(there - here) - 1.0) ** 2 + dr.sin(here.z)))
    return x.grad.numpy()


FIRST_GRADIENTS = {"treadle": with_dialect, "warp": with_dialect, "taichi": with_taichi, "drjit": with_drjit}

if __name__ == "__main__":
    start = time.perf_counter()
    gradient = FIRST_GRADIENTS[sys.argv[1]](importlib.import_module(sys.argv[1]))
    print(json.dumps({"seconds": time.perf_counter() - start, "samples": [gradient.ravel().tolist()]}))
