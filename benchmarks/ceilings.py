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


def bytes_per_second():
    """Read and written by the C library's copy, on every core."""
    cores = os.cpu_count()
    source, target = np.ones((2, cores, COPIED_BYTES // cores), np.uint8)
    with ThreadPoolExecutor(cores) as pool:
        return 2 * source.nbytes / best_time(lambda: list(pool.map(np.copyto, target, source)))


def flops_per_second():
    out = tr.ones(THREADS, Chains, device="cpu")
    seconds = best_time(lambda: tr.launch(multiply_and_add, THREADS, [0.5, out], device="cpu"))
    return 2 * CHAINS * TRIPS * THREADS / seconds


if __name__ == "__main__":
    print(json.dumps({"bytes": bytes_per_second(), "flops": flops_per_second()}))
