from dataclasses import dataclass

import pytest

from treadle.backends.target import Target, host_target
from treadle.compiler import program


@dataclass(frozen=True)
class Pretending(Target):
    """The emitter makes its choices for other features, and LLVM compiles the result for this processor."""

    pretended: str = ""

    def has(self, feature):
        return feature in self.pretended.split()


@pytest.fixture(params=["avx2 f16c avx512f avx512bw", ""], ids=["avx512", "baseline"])
def other_processor(request, monkeypatch):
    host = host_target()
    if not host.is_x86:
        pytest.skip("the pretended features are x86's")
    monkeypatch.setattr(program, "host_target", lambda: Pretending(host.triple, host.cpu, host.features, request.param))


@pytest.fixture
def specialised(monkeypatch):
    """Each variant that the test's launches compile for the CPU, as it leaves the passes."""
    found, build = [], program.build_for_cpu
    monkeypatch.setattr(program, "build_for_cpu", lambda each, target: found.append(each) or build(each, target))
    return found
