"""Time indexed arrays, Fabric arrays and array arithmetic on the CPU, beside Warp and NumPy, and print a table.

python benchmarks/array_kinds.py [ELEMENTS]
"""

import functools
import operator
import sys

import numpy as np
import warp
from timing import best_time

import treadle

BUCKETS = 64


def fabric_over(wp, values):
    buckets = np.array_split(values, BUCKETS)
    pointers, counts = [each.ctypes.data for each in buckets], [len(each) for each in buckets]
    attribute = {"type": (True, "f4", 1, 0, ""), "access": 2, "pointers": pointers, "counts": counts}
    return wp.fabricarray({"version": 1, "device": "cpu", "attribs": {"a": attribute}}, "a")


def with_kernels(wp, values, shuffled):
    a, b, out, few = wp.array(values), wp.array(values), wp.zeros(len(values)), wp.ones(8)
    picked, buckets = a[wp.array(shuffled)], fabric_over(wp, values)
    return {
        "`a * b + a`": lambda: a * b + a,
        "`a += b`": lambda: operator.iadd(out, b),
        "`a + b`, 8 elements": lambda: few + few,
        "`map` of `x * y + sin(x)`": lambda: wp.map(lambda x, y: x * y + wp.sin(x), a, b, out=out),
        "Gather, shuffled": lambda: wp.copy(out, picked),
        "Scatter, shuffled": lambda: wp.copy(picked, b),
        "Fill, shuffled": lambda: picked.fill_(1.0),
        f"Copy from {BUCKETS} buckets": lambda: wp.copy(out, buckets),
    }


def with_numpy(values, shuffled):
    a, b, out, few = values.copy(), values.copy(), np.zeros_like(values), np.ones(8, np.float32)
    return [
        lambda: a * b + a,
        lambda: operator.iadd(out, b),
        lambda: few + few,
        lambda: np.add(a * b, np.sin(a), out=out),
        lambda: np.take(a, shuffled, out=out),
        lambda: operator.setitem(a, shuffled, b),
        lambda: operator.setitem(a, shuffled, 1.0),
        functools.partial(np.concatenate, np.array_split(values, BUCKETS), out=out),
    ]


def main(count):
    random = np.random.default_rng(0)
    values, shuffled = random.random(count, np.float32), random.permutation(count).astype(np.int32)
    warp.config.log_level = warp.LOG_WARNING
    for wp in warp, treadle:
        wp.set_device("cpu")
    theirs, ours = (with_kernels(wp, values, shuffled) for wp in (warp, treadle))
    print("| Operation | Warp, ms | NumPy, ms | Treadle, ms |\n|---|---|---|---|")
    for name, plain in zip(ours, with_numpy(values, shuffled), strict=True):
        print(
            f"| {name} | {' | '.join(f'{1e3 * best_time(work):.3g}' for work in (theirs[name], plain, ours[name]))} |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4_000_000)
