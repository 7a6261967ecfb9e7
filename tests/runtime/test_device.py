import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle as wp


def test_every_way_to_the_cpu_gives_one_object():
    cpu = wp.get_device("cpu")
    others = [wp.get_device(), wp.get_device(cpu), wp.get_preferred_device(), *wp.get_devices()]
    assert all(other is cpu for other in [*others, copy.deepcopy(cpu), pickle.loads(pickle.dumps(cpu))])
    assert (cpu.is_cpu, cpu.is_cuda, cpu.ordinal, str(cpu), repr(cpu)) == (True, False, -1, "cpu", "'cpu'")
    assert cpu == "cpu" and cpu != "cuda:0" and cpu != 0 and {"cpu": 1}[cpu] == 1


def test_availability():
    assert wp.is_cpu_available() and wp.is_device_available(wp.get_device()) and wp.is_device_available("cpu")
    assert not wp.is_cuda_available() and not wp.is_device_available("cuda:0")


@pytest.mark.parametrize("use", [wp.get_device, wp.set_device, wp.ScopedDevice, wp.synchronize_device])
@pytest.mark.parametrize(
    ("ident", "error", "text"),
    [
        ("cuda", RuntimeError, "'cuda' is not available"),
        ("cuda:1", RuntimeError, "'cuda:1' is not available"),
        ("gpu", ValueError, r"unknown device 'gpu'; the devices are \['cpu'\]"),
        (0, TypeError, "not builtins.int"),
    ],
)
def test_bad_device(use, ident, error, text):
    with pytest.raises(error, match=text):
        use(ident)
    assert wp.get_device() == "cpu"


def test_scopes_nest_unwind_and_stay_in_their_thread():
    first, second = wp.Device("first", "First", 0), wp.Device("second", "Second", 1)
    with wp.ScopedDevice(first) as entered, ThreadPoolExecutor(1) as pool:
        assert entered is wp.get_device() is first
        assert pool.submit(wp.get_device).result() == "cpu"
        with pytest.raises(KeyError), wp.ScopedDevice("cpu"):
            wp.set_device(second)
            assert wp.get_device() is second
            raise KeyError
        assert wp.get_device() is first
    assert wp.get_device() == "cpu"


def test_memory_usage_follows_an_array():
    a = wp.empty(1000, dtype=wp.vec3)
    held = wp.get_memory_usage()
    del a
    freed = wp.get_memory_usage("cpu")
    assert (held.current_bytes - freed.current_bytes, held.current_blocks - freed.current_blocks) == (12_000, 1)
    assert freed.peak_bytes >= held.current_bytes and freed.total_blocks == held.total_blocks


def test_command_line_report(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    text = subprocess.check_output([sys.executable, "-m", "treadle"], text=True)
    rows = {label: value.strip() for label, value in (line.split("  ", 1) for line in text.splitlines())}
    assert rows["Treadle"] == wp.__version__ and rows["Devices"] == "cpu"
    assert int(rows["Threads"]) >= 1 and int(rows["SIMD width"].split()[0]) >= 1
    assert rows["Kernel cache"].startswith(str(tmp_path))
    assert all(
        rows[f"Plugin {name}"].startswith(("available: ", "unavailable: ")) for name in ("torch", "jax", "paddle")
    )
