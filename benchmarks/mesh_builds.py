"""Time building and refitting meshes on the CPU, with the library that KERNEL_LIB names.

python benchmarks/mesh_builds.py && KERNEL_LIB=warp python benchmarks/mesh_builds.py
"""

import timeit
from functools import partial

from workloads import bumpy_torus, wp


def milliseconds(work):
    return 1e3 * min(timeit.repeat(work, number=1, repeat=5))


if __name__ == "__main__":
    wp.set_device("cpu")
    print("| Triangles | Build, ms | Refit, ms |\n|---|---|---|")
    for side in (224, 708):
        build = partial(wp.Mesh, *bumpy_torus(side))
        print(f"| {2 * side**2:,} | {milliseconds(build):.3g} | {milliseconds(build().refit):.3g} |")
