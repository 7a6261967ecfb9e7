"""Time cases in one library, and print the seconds and a sample of each result as JSON. `compare.py` runs this.

python benchmarks/measure.py LIBRARY [NAME...]
"""

import importlib
import json
import os
import sys

import numpy as np
from timing import best_time

SAMPLE_SIZE = 4096


def cases_of(library):
    """By name, a function that gives what to time, and a function that reads its results as NumPy arrays."""
    if library not in ("treadle", "warp"):
        return importlib.import_module(f"peers.{library}").CASES
    os.environ["KERNEL_LIB"] = library
    dialect, *_ = map(importlib.import_module, ("dialect", "workloads", "applications", "idioms", "calls"))
    dialect.wp.set_device("cpu")
    return dialect.CASES


def sample(result):
    values = np.asarray(result, float).ravel()
    return values[np.random.default_rng(0).integers(0, values.size, SAMPLE_SIZE)].tolist()


def main(library, *names):
    found = {}
    for name, make in cases_of(library).items():
        if not names or name in names:
            run, read = make()
            found[name] = {"seconds": best_time(run), "samples": [sample(each) for each in read()]}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
