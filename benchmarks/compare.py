"""Time Treadle beside the peers that are installed, check that results agree, and write docs/performance.md.

The exit status is 1 if a result differs, or if a peer runs a kernel more than 10% faster.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import report
from cold_start import FIRST_GRADIENTS
from measure import cases_of
from timing import in_new_process

HERE = Path(__file__).parent
PACKAGES = {"treadle": "treadle", "warp": "warp-lang", "numba": "numba", "taichi": "taichi", "drjit": "drjit"}
PACKAGES["embreex"] = "embreex"
CACHE_VARIABLES = "TREADLE_CACHE_DIR", "WARP_CACHE_PATH", "TI_OFFLINE_CACHE_FILE_PATH", "HOME"
TOLERANCE = 5e-3  # of the mean error, relative to the mean size
NOISE = 1.1


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run; the others keep their last figures")
    parser.add_argument(
        "--python", action="append", default=[], metavar="[PEER=]PATH", help="where peers are installed"
    )
    parser.add_argument("--rounds", type=int, default=2, help="processes for each library, taken in turn")
    parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
    options = parser.parse_args()
    options.known = [*cases_of("treadle"), "cold_start", "ceilings"]
    if unknown := set(options.names).difference(options.known):
        parser.error(f"there is no case {min(unknown)}; choose from {' '.join(options.known)}")
    for peer, _, path in (each.rpartition("=") for each in options.python):
        if peer not in ("", *PACKAGES) or not shutil.which(path):
            parser.error(f"--python takes an interpreter, alone or after one of {', '.join(PACKAGES)} and =")
    return options


def find_libraries(interpreters):
    """For each library that is installed, its interpreter and version."""
    given, found = [each.rpartition("=") for each in interpreters], {}
    for library, package in PACKAGES.items():
        own = [path for peer, _, path in given if peer == library]
        for python in own or [sys.executable, *(path for peer, _, path in given if not peer)]:
            command = [python, "-c", f"from importlib.metadata import version; print(version({package!r}))"]
            if version := subprocess.run(command, capture_output=True, text=True).stdout.strip():
                found[library] = python, version
                break
    return found


def measure(library, python, names):
    cases = [name for name in names if name not in ("cold_start", "ceilings")]
    found = in_new_process(HERE / "measure.py", library, *cases, python=python) if cases else {}
    if "cold_start" in names and library in FIRST_GRADIENTS:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(CACHE_VARIABLES, empty)
            found["cold_start"] = in_new_process(HERE / "cold_start.py", library, python=python, **caches)
    return found


def agree(ours, theirs):
    pairs = zip(ours["samples"], theirs["samples"], strict=True)
    return all(np.abs(np.subtract(a, b)).mean() <= TOLERANCE * np.abs(a).mean() for a, b in pairs)


def main(options):
    names, libraries = options.names or options.known, find_libraries(options.python)
    seconds, ceilings, problems = {}, {}, set()
    for _ in range(options.rounds):
        found = {library: measure(library, python, names) for library, (python, _) in libraries.items()}
        for library, results in found.items():
            for name, result in results.items():
                row = seconds.setdefault(name, {})
                row[library] = min(result["seconds"], row.get(library, np.inf))
                if not agree(found["treadle"][name], result) and (name, library) not in report.WRONG_GRADIENTS:
                    problems.add(f"{name}: the result of {library} differs")
        for kind, rate in (in_new_process(HERE / "ceilings.py") if "ceilings" in names else {}).items():
            ceilings[kind] = max(rate, ceilings.get(kind, 0))
    versions = {library: version for library, (_, version) in libraries.items()}
    figures = report.Figures(report.describe_machine(), versions, ceilings, seconds)
    print(report.tables(figures))
    if not (options.print_only or problems):
        report.publish(figures, options.known)
    for name, row in seconds.items():
        if report.group_of(name) in report.KERNEL_GROUPS and row["treadle"] > NOISE * min(row.values()):
            problems.add(f"{name}: {min(row, key=row.get)} is faster")
    return "\n".join(sorted(problems)) or None


if __name__ == "__main__":
    sys.exit(main(parse_options()))
