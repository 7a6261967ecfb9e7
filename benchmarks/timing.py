"""What the CPU benchmarks share."""

import json
import math
import os
import subprocess
import sys
import time
import timeit

_SHORTEST_SAMPLE = 1e-3  # seconds, so that reading the clock does not count


def best_time(run, patience=0.3):
    """The seconds of the quickest call in `patience` seconds of calls, after one that may compile."""
    run()
    calls = math.ceil(_SHORTEST_SAMPLE / timeit.timeit(run, number=1))
    times, end = [], time.perf_counter() + patience
    while len(times) < 3 or time.perf_counter() < end:
        times.append(timeit.timeit(run, number=calls) / calls)
    return min(times)


def in_new_process(script, *arguments, python=sys.executable, **environment):
    """The JSON in the last line that a script prints."""
    done = subprocess.run([python, script, *arguments], env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script} {' '.join(arguments)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
