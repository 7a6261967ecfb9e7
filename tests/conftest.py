import gc
import os
import signal

import hypothesis
import pytest

from treadle import config
from treadle.backends import jit

pytest_plugins = ["device_fixtures"]

# A shell's background job ignores Ctrl-C, and the tests that interrupt an endless kernel would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, and no deadline, since a first launch compiles.
hypothesis.settings.register_profile(
    "treadle",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("treadle")


def pytest_collection_finish():
    """The frameworks are imported by now, and each full collection would spend half a second on their objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def temporary_kernel_cache(tmp_path_factory):
    """Keep this run, and the processes that it starts, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture
def unoptimised(monkeypatch):
    """Skip LLVM's optimiser, which takes most of the time of a test that compiles much and runs little."""

    def object_code(text, target):
        llvm = jit._llvm()
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=0, reloc="pic", codemodel="small"
        )
        module = llvm.parse_assembly(text)
        module.data_layout = str(machine.target_data)
        module.verify()
        return machine.emit_object(module)

    monkeypatch.setattr(jit, "object_code", object_code)


@pytest.fixture(autouse=True)
def restore_settings():
    """Let a test assign to `config` freely."""
    saved = {name: getattr(config, name) for name in config._RULES}
    yield
    for name, value in saved.items():
        if getattr(config, name) != value:
            setattr(config, name, value)
