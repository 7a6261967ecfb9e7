"""Builds pool_checks.cpp against the core's sources. `CXXFLAGS=-fsanitize=address,undefined` adds sanitizers."""

import os
import re
import shlex
from pathlib import Path

import pytest
from programs import run, run_cpp_compiler, run_python

SOURCE = Path(__file__).with_name("pool_checks.cpp")
NATIVE = Path(__file__).parents[2] / "native"
CHECKS = re.findall(r'^    \{"(\w+)",', SOURCE.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "pool_checks"
    flags = ["-pthread", f"-I{NATIVE / 'include'}", f"-I{NATIVE / 'src'}"]
    sources = [SOURCE, NATIVE / "src/core/handles.cpp", NATIVE / "src/core/state.cpp", NATIVE / "src/cpu/sums.cpp"]
    run_cpp_compiler(*flags, *shlex.split(os.environ.get("CXXFLAGS", "")), *sources, "-o", path)
    return path


@pytest.mark.parametrize("check", CHECKS)
def test_pool(program, check):
    assert run(program, check).stderr == ""


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, float("inf")),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "400000 100000"}, 4),
        ("0::/not/mounted", {"cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "50", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, 0.5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
        ("3:cpuset:/\nnonsense", {"cpuset/cpu.max": "100 100"}, float("inf")),
    ],
)
def test_cgroup_quota(program, tmp_path, membership, files, cores):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert float(run(program, "quota", tmp_path / "membership", tmp_path).stdout) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_pool_is_sized_by_the_affinity_mask():
    script = """
import os
from treadle._native import lib
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(lib.tr_thread_count())
"""
    assert run_python("-c", script).stdout == "1\n"
