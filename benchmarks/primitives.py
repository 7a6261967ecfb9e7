"""Time sums, scans, sorts and sparse matrices on the CPU beside Warp, NumPy and SciPy, and then at ten times the size.

python benchmarks/primitives.py [NAME...]
"""

import functools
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


def row_sums(wp, scale, rng):
    x = rng.random((scale * ELEMENTS // 2000, 2000), np.float32)
    if not wp:
        return lambda: x.sum(1), lambda sums: sums[7]
    a = wp.array(x)
    return lambda: wp.utils.array_sum(a, axis=1), lambda sums: sums.numpy()[7, 0]


def scan(wp, scale, rng, dtype=np.float32):
    x = rng.integers(-9, 10, scale * ELEMENTS, np.int8).astype(dtype)
    if not wp:
        out = np.empty_like(x)
        return lambda: np.cumsum(x, dtype=dtype, out=out), lambda _: out[-1]
    a, out = wp.array(x), wp.array(x)
    return lambda: wp.utils.array_scan(a, out), lambda _: out.numpy()[-1]


def scan_int(wp, scale, rng):
    return scan(wp, scale, rng, np.int32)


def sort(wp, scale, rng, dtype=np.int32, segment=None):
    """Each run first restores the unsorted pairs."""
    n, limits = scale * ELEMENTS, np.iinfo(dtype)
    x, indices = rng.integers(limits.min, limits.max, n, dtype), np.arange(n, dtype=np.int32)
    if not wp:
        return lambda: np.argsort(x.reshape(-1, segment or n), kind="stable"), lambda order: order[0, 333]
    keys, values, starts = wp.array(np.tile(x, 2)), wp.empty(2 * n, dtype=int), np.arange(0, n + 1, segment or n)
    segments = wp.array(starts, dtype=int)

    def run():
        keys.numpy()[:n], values.numpy()[:n] = x, indices
        if segment:
            wp.utils.segmented_sort_pairs(keys, values, n, segments)
        else:
            wp.utils.radix_sort_pairs(keys, values, n)

    return run, lambda _: values.numpy()[333]


def sort_int64(wp, scale, rng):
    return sort(wp, scale, rng, np.int64)


def sort_segments(wp, scale, rng):
    return sort(wp, scale, rng, segment=1000)


def run_lengths(wp, scale, rng):
    x = (rng.random(scale * ELEMENTS) < 0.25).cumsum(dtype=np.int32)

    def in_numpy():
        ends = np.append(np.flatnonzero(x[1:] != x[:-1]), len(x) - 1)
        return x[ends], np.diff(ends, prepend=-1)

    if not wp:
        return in_numpy, lambda runs: len(runs[0])
    arrays = [wp.array(x) for _ in range(3)]
    return lambda: wp.utils.runlength_encode(*arrays), int


def laplacian(size):
    """The size and triplets of a five-point stencil, one diagonal after another."""
    side = math.isqrt(size)
    grid = np.arange(side * side, dtype=np.int32).reshape(side, side)
    pairs = [(grid, grid), (grid[1:], grid[:-1]), (grid[:-1], grid[1:])]
    pairs += [(grid[:, 1:], grid[:, :-1]), (grid[:, :-1], grid[:, 1:])]
    rows, columns = (np.concatenate([pair[k].ravel() for pair in pairs]) for k in (0, 1))
    return grid.size, rows, columns, np.where(rows == columns, np.float32(4), np.float32(-1))


def assembly(wp, scale, rng, shuffled=False):
    n, *triplets = laplacian(scale * ROWS)
    order = rng.permutation(len(triplets[0])) if shuffled else slice(None)
    rows, columns, values = (each[order] for each in triplets)
    if not wp:
        return lambda: scipy.sparse.csr_array((values, (rows, columns)), (n, n)), lambda A: A.indices[n]
    arrays = [wp.array(each) for each in (rows, columns, values)]
    return lambda: wp.sparse.bsr_from_triplets(n, n, *arrays), lambda A: A.columns.numpy()[n]


def assembly_shuffled(wp, scale, rng):
    return assembly(wp, scale, rng, shuffled=True)


def matrix(wp, n, rows, columns, values):
    if wp:
        return wp.sparse.bsr_from_triplets(n, n, *[wp.array(each) for each in (rows, columns, values)])
    order = scipy.sparse.csr_array((np.arange(len(rows)), (rows, columns)), (n, n))
    kind = scipy.sparse.bsr_array if values.ndim > 1 else scipy.sparse.csr_array
    return kind((values[order.data], order.indices, order.indptr))


def last_value(A):
    """That of the last row and column."""
    if scipy.sparse.issparse(A):
        return A[-1, -1]
    return A.values.numpy()[A.nnz_sync() - 1]


def mv(wp, scale, rng, transpose=False, side=1):
    n, rows, columns, values = laplacian(scale * ROWS // side**2)
    blocks = values if side == 1 else values[:, None, None] * rng.random((side, side), np.float32)
    A, x = matrix(wp, n, rows, columns, blocks), rng.random(n * side, np.float32)
    if not wp:
        A = A.T if transpose else A
        return lambda: A @ x, lambda y: abs(y).mean()
    a, y = wp.array(x), wp.array(x)
    return lambda: wp.sparse.bsr_mv(A, a, y, transpose=transpose), lambda _: abs(y.numpy()).mean()


def mv_transposed(wp, scale, rng):
    return mv(wp, scale, rng, transpose=True)


def mv_3x3(wp, scale, rng):
    return mv(wp, scale, rng, side=3)


def mm(wp, scale, rng):
    A = matrix(wp, *laplacian(scale * ROWS))
    return (lambda: wp.sparse.bsr_mm(A, A)) if wp else (lambda: A @ A), last_value


def add(wp, scale, rng, is_alike=False):
    """The second matrix has the same pattern, or one with its columns moved on by one."""
    n, rows, columns, values = laplacian(scale * ROWS)
    A, B = (matrix(wp, n, rows, each, values) for each in (columns, columns if is_alike else (columns + 1) % n))
    return lambda: A + B, last_value


def add_alike(wp, scale, rng):
    return add(wp, scale, rng, is_alike=True)


def transpose(wp, scale, rng):
    A = matrix(wp, *laplacian(scale * ROWS))
    return (lambda: wp.sparse.bsr_transposed(A)) if wp else (lambda: A.T.tocsr()), last_value


def small_solve(wp, scale, rng):
    """100 steps of conjugate gradients on 10,000 unknowns, which mostly times the calls."""
    n, rows, columns, values = laplacian(scale * 10_000)
    A, b = matrix(wp, n, rows, columns, values.astype(np.float64)), rng.random(n)
    if wp:
        product, inner, new = functools.partial(wp.sparse.bsr_mv, A), wp.utils.array_inner, wp.array

        @wp.kernel
        def combine(y: wp.array[wp.float64], a: wp.float64, x: wp.array[wp.float64], b: wp.float64):
            y[wp.tid()] = a * x[wp.tid()] + b * y[wp.tid()]

        def update(*arguments):
            wp.launch(combine, n, arguments)
    else:
        inner, new = np.dot, np.array

        def product(x, y):
            y[:] = A @ x

        def update(y, a, x, b):
            y[:] = a * x + b * y

    def solve():
        x, r, p, q = new(0 * b), new(b), new(b), new(b)
        residual = float(inner(r, r))
        for _ in range(100):
            product(p, q)
            step, before = residual / float(inner(p, q)), residual
            update(x, step, p, 1.0)
            update(r, -step, q, 1.0)
            residual = float(inner(r, r))
            update(p, 1.0, r, residual / before)
        return residual

    return solve, float


PRIMITIVES = total, row_sums, scan, scan_int, sort, sort_int64, sort_segments, run_lengths
SPARSE = mv, mv_transposed, mv_3x3, mm, add, add_alike, transpose, assembly, assembly_shuffled, small_solve
WORKLOADS = {each.__name__: each for each in (*PRIMITIVES, *SPARSE)}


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
