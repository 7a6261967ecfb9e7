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


FEATURES = {"avx512": "avx2 f16c avx512f avx512bw", "avx2": "avx2 f16c", "baseline": ""}


@pytest.fixture(params=list(FEATURES))
def other_processor(request, monkeypatch):
    host = host_target()
    if not host.is_x86:
        pytest.skip("the pretended features are x86's")
    other = Pretending(host.triple, host.cpu, host.features, FEATURES[request.param])
    monkeypatch.setattr(program, "host_target", lambda: other)


@pytest.fixture
def specialised(monkeypatch):
    """Each variant that the test's launches compile for the CPU, as it leaves the passes."""
    found, build = [], program.build_for_cpu
    monkeypatch.setattr(program, "build_for_cpu", lambda each, target: found.append(each) or build(each, target))
    return found
