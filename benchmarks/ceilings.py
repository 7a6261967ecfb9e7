"""The most that this machine's cores can move and compute. Prints JSON.

python benchmarks/ceilings.py
"""

import functools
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


@tr.kernel
def add(first: tr.array[float], second: tr.array[float], target: tr.array[float]):
    target[tr.tid()] = first[tr.tid()] + second[tr.tid()]


def bytes_per_second():
    """The best of the C library's copy and of kernels that copy, read and add, each on every core."""
    cores = os.cpu_count()
    source, target = np.ones((2, cores, COPIED_BYTES // cores), np.uint8)
    with ThreadPoolExecutor(cores) as pool:
        rates = [2 * source.nbytes / best_time(lambda: list(pool.map(np.copyto, target, source)))]
    a, b, c = (tr.ones(source.nbytes // 4, float, device="cpu") for _ in range(3))
    for kernel, arrays in (move, [a, b]), (read, [a, b, c[:1]]), (add, [a, b, c]):
        moved = sum(4 * array.size for array in arrays)
        rates.append(moved / best_time(functools.partial(tr.launch, kernel, len(a), arrays)))
    return max(rates)


def flops_per_second():
    out = tr.ones(THREADS, Chains, device="cpu")
    seconds = best_time(lambda: tr.launch(multiply_and_add, THREADS, [0.5, out], device="cpu"))
    return 2 * CHAINS * TRIPS * THREADS / seconds


if __name__ == "__main__":
    print(json.dumps({"bytes": bytes_per_second(), "flops": flops_per_second()}))
