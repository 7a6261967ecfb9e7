"""The code for processors that the tests do not run on."""

import importlib
import re
from pathlib import Path

import pytest

import treadle as wp
from treadle.backends.target import Target
from treadle.compiler import inspection

APPLICATIONS = "skinning", "ray_march", "elasticity", "polar", "clamped_blur", "particle_to_grid", "dense_layer"
GRAVITON = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "")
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


def test_arm_orders_memory_at_the_atomics_of_a_lock_and_at_no_others(monkeypatch):
    @wp.kernel
    def with_tickets(tickets: wp.array[int], serving: wp.array[int], out: wp.array[int]):
        ticket = wp.atomic_add(tickets, 0, 1)
        while wp.atomic_add(serving, 0, 0) != ticket:
            pass
        out[0] = 3 * out[0] + ticket
        wp.atomic_add(serving, 0, 1)

    @wp.kernel
    def count(bins: wp.array[int], counts: wp.array[int]):
        wp.atomic_add(counts, bins[wp.tid()], 1)

    def orderings(kernel):
        return set(re.findall(r"^\s(?:ld|st)add(a?l?)\s", wp.dump(kernel, "asm"), re.MULTILINE))

    monkeypatch.setattr(inspection, "host_target", lambda: GRAVITON)
    assert orderings(with_tickets) == {"al"}  # acquire and release
    assert orderings(count) == {""}


def test_apple_silicon_gets_code_that_needs_no_library(monkeypatch):
    @wp.kernel
    def everything(x: wp.array[wp.float16], n: wp.array[wp.int64], out: wp.array[wp.float64]):
        i = wp.tid()
        large = wp.zeros(4096, dtype=wp.float64)  # more than a page of stack
        for k in range(i):
            large[k] = wp.sin(wp.float64(x[k])) % wp.float64(n[k] // n[i])
        wp.atomic_max(out, n[i], large[n[i]])

    monkeypatch.setattr(inspection, "host_target", lambda: Target("arm64-apple-darwin23.0.0", "apple-m1", ""))
    text = wp.dump(everything, "asm")
    assert "_run:" in text
    assert {name for name in re.findall(r"^\sbl\s+(\w+)", text, re.MULTILINE) if f"{name}:" not in text} <= {"_bzero"}
