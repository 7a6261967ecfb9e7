"""The other programs that tests run: a new Python, NVIDIA's assembler and the C++ compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
CPP_COMPILER = shutil.which(os.environ.get("CXX", "c++"))
TIMEOUT = 600  # seconds: only there to turn a hang into a failure


def environment(**variables):
    """For a new Python, which can then import the helpers that tests share. `PYTHONPATH` is added to, not replaced."""
    paths = [variables.get("PYTHONPATH"), TESTS, TESTS / "interop", os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(os.fspath(path) for path in paths if path)
    return os.environ | {name: os.fspath(value) for name, value in variables.items()}


def run(*command, check=True, **options):
    """Gives the finished process with its output as text. With `check`, its failure fails the test."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def run_python(*arguments, check=True, cwd=None, **variables):
    return run(sys.executable, *arguments, check=check, cwd=cwd, env=environment(**variables))


def run_cpp_compiler(*arguments):
    return run(CPP_COMPILER or pytest.skip("needs a C++ compiler"), "-std=c++17", *arguments)


def run_ptxas(*arguments):
    return run(shutil.which("ptxas") or pytest.skip("ptxas is not installed"), *arguments)


def assert_assembles(ptx, arch, folder, *options):
    (source := folder / "kernel.ptx").write_text(ptx)
    run_ptxas("-O1", f"-arch=sm_{arch}", *options, source, "-o", folder / "kernel.cubin")
