"""Time sums, scans, sorts and sparse matrices on the CPU beside Warp, NumPy and SciPy, and then at ten times the size.

python benchmarks/primitives.py [NAME...]
"""

import importlib
import json
import math
import resource
import sys

import numpy as np
import scipy.sparse
from timing import best_time, in_new_process

ELEMENTS, ROWS = 4_000_000, 1_000_000


# A workload takes Warp, Treadle or None for NumPy and SciPy. It gives what to time, and how to read its result.


def total(wp, scale, rng):
    x = rng.random(scale * ELEMENTS, np.float32)
    if not wp:
        return x.sum, float
    a = wp.array(x)
    return lambda: wp.utils.array_sum(a), float


def scan(wp, scale, rng, dtype=np.float32):
    x = rng.integers(-9, 10, scale * ELEMENTS, np.int8).astype(dtype)
    if not wp:
        out = np.empty_like(x)
        return lambda: np.cumsum(x, dtype=dtype, out=out), lambda _: out[-1]
    a, out = wp.array(x), wp.array(x)
    return lambda: wp.utils.array_scan(a, out), lambda _: out.numpy()[-1]


def scan_int(wp, scale, rng):
    return scan(wp, scale, rng, np.int32)


def sort(wp, scale, rng):
    """Each run first restores the unsorted pairs."""
    n = scale * ELEMENTS
    x, indices = rng.integers(-(2**31), 2**31, n, np.int32), np.arange(n, dtype=np.int32)
    if not wp:
        return lambda: np.argsort(x, kind="stable"), lambda order: order[n // 3]
    keys, values = wp.empty(2 * n, dtype=int), wp.empty(2 * n, dtype=int)

    def run():
        keys.numpy()[:n], values.numpy()[:n] = x, indices
        wp.utils.radix_sort_pairs(keys, values, n)

    return run, lambda _: values.numpy()[n // 3]


def laplacian(scale):
    """The size and triplets of a five-point stencil, one diagonal after another."""
    side = math.isqrt(scale * ROWS)
    grid = np.arange(side * side, dtype=np.int32).reshape(side, side)
    pairs = [(grid, grid), (grid[1:], grid[:-1]), (grid[:-1], grid[1:])]
    pairs += [(grid[:, 1:], grid[:, :-1]), (grid[:, :-1], grid[:, 1:])]
    rows, columns = (np.concatenate([pair[k].ravel() for pair in pairs]) for k in (0, 1))
    return grid.size, rows, columns, np.where(rows == columns, np.float32(4), np.float32(-1))


def assembly(wp, scale, rng, shuffled=False):
    n, *triplets = laplacian(scale)
    order = rng.permutation(len(triplets[0])) if shuffled else slice(None)
    rows, columns, values = (each[order] for each in triplets)
    if not wp:
        return lambda: scipy.sparse.csr_array((values, (rows, columns)), (n, n)), lambda A: A.indices[n]
    arrays = [wp.array(each) for each in (rows, columns, values)]
    return lambda: wp.sparse.bsr_from_triplets(n, n, *arrays), lambda A: A.columns.numpy()[n]


def assembly_shuffled(wp, scale, rng):
    return assembly(wp, scale, rng, shuffled=True)


def mv(wp, scale, rng):
    A = assembly(wp, scale, rng)[0]()
    x = rng.random(A.shape[1], np.float32)
    if not wp:
        return lambda: A @ x, lambda y: abs(y).mean()
    a, y = wp.array(x), wp.array(x)
    return lambda: wp.sparse.bsr_mv(A, a, y), lambda _: abs(y.numpy()).mean()


WORKLOADS = {each.__name__: each for each in (total, scan, scan_int, sort, mv, assembly, assembly_shuffled)}


def measure(name, library, scale):
    """The best time, a number from the result, and the peak memory of the process."""
    wp = None
    if library != "numpy":
        wp = importlib.import_module(library)
        importlib.import_module(f"{library}.sparse")
        wp.set_device("cpu")
        WORKLOADS[name](wp, 1, np.random.default_rng(0))[0]()  # compiles
    run, read = WORKLOADS[name](wp, int(scale), np.random.default_rng(0))
    check = float(read(run()))
    return 1e3 * best_time(run), check, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(names):
    print("| Workload | Warp, ms | NumPy or SciPy, ms | Treadle, ms | At 10x, ms | Peak MiB | At 10x, MiB |")
    print("|---" * 7 + "|")
    agree = True
    for name in names or WORKLOADS:
        warp, numpy, ours = (
            in_new_process(__file__, "--measure", name, library, "1") for library in ("warp", "numpy", "treadle")
        )
        large = in_new_process(__file__, "--measure", name, "treadle", "10")
        same = math.isclose(ours[1], numpy[1], rel_tol=1e-5)
        agree &= same
        times = " | ".join(f"{each[0]:.4g}" for each in (warp, numpy, ours, large))
        print(f"| {name}{'' if same else ' (differs)'} | {times} | {ours[2]:.0f} | {large[2]:.0f} |", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        sys.exit(main(sys.argv[1:]))
