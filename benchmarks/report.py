"""The figures of `compare.py`, as tables and a chart in docs/. figures.json keeps them, so a run can renew a few."""

import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import inputs

KEPT = Path(__file__).with_name("figures.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
START, END = "<!-- benchmarks/compare.py writes from here -->", "<!-- to here -->"

TITLES = {"treadle": "Treadle", "warp": "Warp", "numba": "Numba", "taichi": "Taichi", "drjit": "Dr.Jit"}
TITLES["embreex"] = "Embree"
GROUPS_BY_MODULE = {"workloads": "Kernels", "applications": "Applications", "idioms": "Idioms"}
KERNEL_GROUPS = tuple(GROUPS_BY_MODULE.values())
UNITS = {**dict.fromkeys(KERNEL_GROUPS, (1e3, "ms")), "Calls": (1e6, "µs"), "Start": (1, "s")}
# These have a loop of unknown length, whose result goes through a function that is not linear.
WRONG_GRADIENTS = {("ray_march_grad", "warp"), ("dense_layer_grad", "warp"), ("early_exit_grad", "warp")}
NBODY_FLOPS = 18 * inputs.BODIES**2


class Figures(NamedTuple):
    machine: str
    versions: dict[str, str]
    ceilings: dict[str, float]  # bytes and flops, for each second
    seconds: dict[str, dict[str, float]]  # by case, then by library


def describe_machine():
    from treadle.backends.target import host_target

    cpuinfo, target = Path("/proc/cpuinfo"), host_target()
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    processor = f"{model[1] if model else platform.machine()} ({target.cpu}, {32 * target.lanes}-bit vectors)"
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"


def group_of(name):
    from dialect import WORKLOADS

    if workload := WORKLOADS.get(name.removesuffix("_grad")):
        return GROUPS_BY_MODULE[workload.__module__]
    return "Start" if name == "cold_start" else "Calls"


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _ratio(value):
    return f"{value:.0f}x" if value >= 10 else f"{value:.1f}x"


def _table(group, rows):
    scale, unit = UNITS[group]
    libraries = [library for library in TITLES if any(library in row for row in rows.values())]
    lines = [[f"{group}, {unit}", *map(TITLES.get, libraries), "Speed-up on Warp"], ["---"] * (len(libraries) + 2)]
    gains = {name: row["warp"] / row["treadle"] for name, row in rows.items() if "warp" in row}
    for name, row in rows.items():
        cells = {each: _number(scale * row[each]) + " †" * ((name, each) in WRONG_GRADIENTS) for each in row}
        fastest = min(row, key=row.get)
        cells[fastest] = f"**{cells[fastest]}**"
        lines.append([name, *(cells.get(each, "") for each in libraries), _ratio(gains[name]) if name in gains else ""])
    if group in KERNEL_GROUPS and gains:
        lines.append(["Geometric mean", *[""] * len(libraries), _ratio(statistics.geometric_mean(gains.values()))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ceilings(figures):
    lines = ["| Ceiling | Measured | Treadle reaches |", "| --- | --- | --- |"]
    for title, kind, unit, name, amount in (
        ("Memory bandwidth", "bytes", "GB/s", "saxpy", 12 * inputs.SAXPY_SIZE),
        ("Arithmetic, float32", "flops", "GFLOP/s", "nbody", NBODY_FLOPS),
    ):
        row = figures.seconds.get(name)
        reached = f"{amount / row['treadle'] / 1e9:.0f} {unit} in {name}" if row else ""
        lines.append(f"| {title} | {figures.ceilings[kind] / 1e9:.0f} {unit} | {reached} |")
    return "\n".join(lines)


def tables(figures):
    versions = ", ".join(f"{library} {version}" for library, version in figures.versions.items())
    parts = [f"{figures.machine};\n{versions}."]
    for group in UNITS:
        if rows := {name: row for name, row in figures.seconds.items() if group_of(name) == group}:
            parts.append(_table(group, rows))
    return "\n\n".join([*parts, _ceilings(figures)] if figures.ceilings else parts)


def draw(figures, path):
    """Each library's speed on each kernel, relative to Warp's, or to Treadle's if Warp is not installed."""
    import matplotlib.figure
    import matplotlib.ticker

    rows = {name: row for name, row in figures.seconds.items() if group_of(name) in KERNEL_GROUPS}
    unit = "warp" if all("warp" in row for row in rows.values()) else "treadle"
    figure = matplotlib.figure.Figure((8, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for library, marker in zip(TITLES, "o|s^Dv", strict=True):
        points = [(row[unit] / row[library], k) for k, row in enumerate(rows.values()) if library in row]
        if points:
            axes.scatter(
                *zip(*points, strict=True), 60 if library == "treadle" else 26, marker=marker, label=TITLES[library]
            )
    axes.set(xscale="log", xlabel=f"Speed, with {TITLES[unit]} as 1x", ylim=(len(rows), -1), axisbelow=True)
    axes.set_yticks(range(len(rows)), rows)
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=len(TITLES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "treadle"}):
        figure.savefig(path, metadata={"Date": None})


def publish(figures, order):
    """Earlier figures fill the gaps, if they come from the same machine."""
    if KEPT.exists() and (old := Figures(**json.loads(KEPT.read_text()))).machine == figures.machine:
        seconds = {name: old.seconds.get(name, {}) | figures.seconds.get(name, {}) for name in order}
        rows = {name: row for name, row in seconds.items() if row}
        figures = Figures(old.machine, old.versions | figures.versions, old.ceilings | figures.ceilings, rows)
    KEPT.write_text(json.dumps(figures._asdict(), indent=1) + "\n")
    text = PAGE.read_text()
    PAGE.write_text(f"{text.partition(START)[0]}{START}\n\n{tables(figures)}\n\n{END}{text.partition(END)[2]}")
    draw(figures, PAGE.with_suffix(".svg"))
