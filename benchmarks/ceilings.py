"""The most that this machine's cores can move and compute. Prints JSON.

python benchmarks/ceilings.py
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import best_time

import treadle as tr

COPIED_BYTES = 256 << 20
CHAINS, TRIPS, THREADS = 6, 2048, 1 << 13  # Twice six chains fill the pipelines, and still fit in the registers.
Chains = tr.types.vector(CHAINS, float)


@tr.kernel
def multiply_and_add(factor: float, out: tr.array[Chains]):
    i = tr.tid()
    values = out[i]
    for _ in range(TRIPS):
        values = values * factor + Chains(factor)
    out[i] = values


@tr.kernel
def move(source: tr.array[float], target: tr.array[float]):
    target[tr.tid()] = source[tr.tid()]


@tr.kernel
def read(first: tr.array[float], second: tr.array[float], total: tr.array[float]):
    total[0] += first[tr.tid()] + second[tr.tid()]


def bytes_per_second():
    """The best of the C library's copy, a kernel that copies and one that only reads, each on every core."""
    cores = os.cpu_count()
    source, target = np.ones((2, cores, COPIED_BYTES // cores), np.uint8)
    with ThreadPoolExecutor(cores) as pool:
        times = [best_time(lambda: list(pool.map(np.copyto, target, source)))]
    a, b, total = (tr.ones(size, float, device="cpu") for size in (source.nbytes // 4, source.nbytes // 4, 1))
    times += [
        best_time(lambda: tr.launch(move, len(a), [a, b])),
        best_time(lambda: tr.launch(read, len(a), [a, b, total])),
    ]
    return 2 * source.nbytes / min(times)


def flops_per_second():
    out = tr.ones(THREADS, Chains, device="cpu")
    seconds = best_time(lambda: tr.launch(multiply_and_add, THREADS, [0.5, out], device="cpu"))
    return 2 * CHAINS * TRIPS * THREADS / seconds


if __name__ == "__main__":
    print(json.dumps({"bytes": bytes_per_second(), "flops": flops_per_second()}))
