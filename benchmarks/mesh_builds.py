"""Time building and refitting meshes on the CPU, with the library that KERNEL_LIB names.

python benchmarks/mesh_builds.py && KERNEL_LIB=warp python benchmarks/mesh_builds.py
"""

from functools import partial

from dialect import wp
from timing import best_time
from workloads import bumpy_torus


def milliseconds(work):
    return 1e3 * best_time(work)


if __name__ == "__main__":
    wp.set_device("cpu")
    print("| Triangles | Build, ms | Refit, ms |\n|---|---|---|")
    for side in (224, 708):
        build = partial(wp.Mesh, *bumpy_torus(side=side))
        print(f"| {2 * side**2:,} | {milliseconds(build):.3g} | {milliseconds(build().refit):.3g} |")
