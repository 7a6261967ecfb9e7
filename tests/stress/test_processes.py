"""Whole programs: forks, DataLoader workers, and exit while frameworks hold Treadle's memory."""

import importlib.util
import os
from pathlib import Path

import pytest
from programs import run_python

HERE = Path(__file__).parent


def output_of(program, *arguments):
    done = run_python(HERE / program, *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_launch_kernels_and_use_meshes(method):
    assert output_of("loader_program.py", method) == "loaded\n"


def test_a_fork_at_any_point_of_another_threads_first_launch():
    assert output_of("fork_program.py", "300" if os.environ.get("TREADLE_STRESS") else "10") == "forked\n"


def test_exit_while_daemon_threads_work():
    assert output_of("exit_program.py") == "\n"


def test_exit_while_frameworks_hold_our_memory():
    frameworks = [name for name in ("torch", "jax", "paddle") if importlib.util.find_spec(name)]
    assert output_of("exit_program.py", *frameworks).split() == ["4.0"] * 3 * len(frameworks)
