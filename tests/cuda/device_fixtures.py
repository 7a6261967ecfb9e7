"""The pytest plugin that runs tests on each device. docs/testing.md describes its options, fixtures and markers."""

import gc
import tempfile
from pathlib import Path

import cuda_double
import pytest
from mirrored_launch import launch_as_on_the_cpu

import treadle as wp

_DOUBLE = pytest.StashKey[cuda_double.Double]()
_MARKERS = {
    "double": "needs the CUDA driver's double",
    "gpu": "needs a real GPU",
    "cuda": "needs a CUDA device, real or the double's",
    "cpu_only": "`device` is only the CPU",
}
_ON_THE_DOUBLE = "test_cuda_tests_pass_on_the_double"


def pytest_addoption(parser):
    parser.addoption("--cuda-double", action="store_true", help="run the CUDA tests, on the driver's double")


def pytest_configure(config):
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.cuda_double:
        if not cuda_double.COMPILER:
            raise pytest.UsageError("--cuda-double needs a C++ compiler")
        folder = tempfile.TemporaryDirectory(prefix="cuda-double-")
        config.add_cleanup(folder.cleanup)
        builds = config.cache.mkdir("cuda-double") if hasattr(config, "cache") else Path(folder.name)
        config.stash[_DOUBLE] = cuda_double.attach(cuda_double.build(builds), folder.name)
    wp.set_device("cpu")  # A test says so when it wants another.


def _cuda_aliases(config):
    """The double's second device is left to the tests that are about two devices."""
    aliases = [device.alias for device in wp.get_devices() if device.is_cuda]
    return aliases[:1] if config.option.cuda_double else aliases


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and not any("device" in mark.args[0] for mark in marks):
        aliases = [] if metafunc.definition.get_closest_marker("cpu_only") else _cuda_aliases(metafunc.config)
        on_cuda = [pytest.param(alias, marks=pytest.mark.cuda) for alias in aliases]
        metafunc.parametrize("device", ["cpu", *on_cuda], indirect=True)


def _needs(item):
    return {name for name in ("double", "gpu", "cuda") if item.get_closest_marker(name)}


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        for name in {"double", "cuda"} & set(item.fixturenames):
            item.add_marker(name)
    if config.option.cuda_double:
        left_out = {item for item in items if not _needs(item) or "gpu" in _needs(item)}
    elif any(item.name == _ON_THE_DOUBLE for item in items):
        has_gpu = bool(_cuda_aliases(config))
        left_out = {item for item in items if "double" in _needs(item) or (_needs(item) == {"cuda"} and not has_gpu)}
    else:
        left_out = set()
    left_out |= {item for item in items if _needs(item) and "one-lane" in item.name}  # A GPU has no SIMD width.
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: item.name != _ON_THE_DOUBLE)  # The longest test starts first.


def pytest_runtest_setup(item):
    if "double" in _needs(item) and not item.config.option.cuda_double:
        pytest.skip("needs --cuda-double")
    if _needs(item) & {"gpu", "cuda"} and not _cuda_aliases(item.config):
        pytest.skip("needs a GPU" if "gpu" in _needs(item) else "needs a GPU or --cuda-double")


@pytest.fixture(autouse=True)
def driver_rules(request):
    """Fails a test that broke a rule of the driver, and leaves the double fit for the next one."""
    yield
    if double := request.config.stash.get(_DOUBLE, None):
        double.recover()
        double.calls()
        violations = double.violations()
        assert not violations, "\n".join(dict.fromkeys(violations))
        assert double.counts()["context_depth"] == 0, "a context is still current"


@pytest.fixture
def double(request):
    """The driver's double, with an empty call log."""
    double = request.config.stash[_DOUBLE]
    gc.collect()  # or an earlier test's arrays would be freed in the middle of this one
    wp.synchronize()
    double.calls()
    return double


@pytest.fixture
def device(request):
    """Each device in turn, made the default one. A fault that the test leaves unreported fails it."""
    with wp.ScopedDevice(request.param) as device:
        yield device
    wp.synchronize_device(device)


@pytest.fixture
def any_device(device, monkeypatch):
    """`device`, for tests written for the CPU, which pass NumPy arrays and expect a launch to have finished."""
    if device.is_cuda:
        monkeypatch.setattr(wp, "launch", launch_as_on_the_cpu)
    return device


@pytest.fixture
def cuda():
    """The first CUDA device, made the default one."""
    with wp.ScopedDevice("cuda:0") as device:
        yield device
    wp.synchronize_device(device)
