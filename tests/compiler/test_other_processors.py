"""The benchmarks' applications, and their adjoints, become vector code on processors that the tests do not run on."""

import importlib
import re
from pathlib import Path

import pytest

import treadle as wp
from treadle.backends.target import Target
from treadle.compiler import inspection

APPLICATIONS = "skinning", "ray_march", "elasticity", "polar", "clamped_blur", "particle_to_grid", "dense_layer"
PRODUCTS = {
    Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+f16c,+avx512f,+avx512bw"): r"v(mul|add)ps\s.*%zmm",
    Target("aarch64-unknown-linux-gnu", "generic", "+neon"): r"f(mul|add)\s+v\d+\.4s",
}


@pytest.mark.parametrize("name", APPLICATIONS)
def test_applications_and_adjoints_use_vectors(name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.delenv("KERNEL_LIB", raising=False)
    kernel = getattr(importlib.import_module("applications"), name)().kernel
    for target, instruction in PRODUCTS.items():
        monkeypatch.setattr(inspection, "host_target", lambda target=target: target)
        for adjoint in (False, True):
            assert re.search(instruction, wp.dump(kernel, "asm", adjoint=adjoint)), (target.cpu, adjoint)
