"""Time the CPU workloads on Warp and on Treadle, check that the results agree, and print a table.

python benchmarks/beside_warp.py [NAME...]
"""

import json
import math
import os
import subprocess
import sys
import time

ROUNDS = 2


def measure(names):
    """For each workload, the best time of a launch and the mean size of its output."""
    import numpy as np
    from workloads import WORKLOADS, wp

    wp.set_device("cpu")
    results = {}
    for name in names or WORKLOADS:
        kernel, dim, arguments = WORKLOADS[name]()
        wp.launch(kernel, dim, arguments)
        check, times = float(np.abs(arguments[-1].numpy().astype(float)).mean()), []
        while len(times) < 4 or sum(times) < 0.5:
            start = time.perf_counter()
            wp.launch(kernel, dim, arguments)
            times.append(time.perf_counter() - start)
        results[name] = (min(times), check)
    return results


def in_new_process(library, names):
    command = [sys.executable, __file__, "--measure", *names]
    done = subprocess.run(command, env=os.environ | {"KERNEL_LIB": library}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main(names):
    rounds = [[in_new_process(library, names) for library in ("warp", "treadle")] for _ in range(ROUNDS)]
    print("| Workload | Warp, ms | Treadle, ms | Speed-up |\n|---|---|---|---|")
    agree = True
    for name in rounds[0][0]:
        (theirs, expected), (ours, actual) = (min(each[side][name] for each in rounds) for side in (0, 1))
        same = math.isclose(expected, actual, rel_tol=2e-3)
        agree &= same
        print(f"| {name} | {1e3 * theirs:.3g} | {1e3 * ours:.3g} | {f'{theirs / ours:.1f}x' if same else 'differs'} |")
    return 0 if agree else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2:])))
    else:
        sys.exit(main(sys.argv[1:]))
