import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import run_python

import treadle as wp


@pytest.fixture
def no_gpu():
    if wp.is_cuda_available():
        pytest.skip("needs a machine without a GPU")


def test_every_way_to_the_cpu_gives_one_object(no_gpu):
    cpu = wp.get_device("cpu")
    others = [wp.get_device(), wp.get_device(cpu), wp.get_preferred_device(), *wp.get_devices()]
    assert all(other is cpu for other in [*others, copy.deepcopy(cpu), pickle.loads(pickle.dumps(cpu))])
    assert (cpu.is_cpu, cpu.is_cuda, cpu.ordinal, str(cpu), repr(cpu)) == (True, False, -1, "cpu", "'cpu'")
    assert cpu == "cpu" and cpu != "cuda:0" and cpu != 0 and {"cpu": 1}[cpu] == 1


def test_availability(no_gpu):
    assert wp.is_cpu_available() and wp.is_device_available(wp.get_device()) and wp.is_device_available("cpu")
    assert not wp.is_cuda_available() and not wp.is_device_available("cuda:0")
    assert (wp.get_cuda_devices(), wp.get_cuda_device_count()) == ([], 0)


def test_the_cpu_has_no_cuda_properties():
    cpu = wp.get_device("cpu")
    assert (cpu.arch, cpu.uuid, cpu.pci_bus_id, cpu.context, cpu.is_uva) == (0, None, None, None, False)
    assert not (wp.is_mempool_supported(cpu) or wp.is_peer_access_supported(cpu, cpu) or cpu.has_context)
    assert 0 < cpu.free_memory <= cpu.total_memory


def test_a_missing_driver_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CUDA_DRIVER", str(tmp_path / "absent.so"))
    script = "import treadle as wp; assert wp.get_device() == 'cpu'; wp.get_device('cuda')"
    result = run_python("-c", script, check=False)
    assert "'cuda' is not available: the CUDA driver could not be loaded" in result.stderr
    assert "absent.so" in result.stderr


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
def test_bad_device(use, ident, error, text, no_gpu):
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
    text = run_python("-m", "treadle").stdout
    rows = {label: value.strip() for label, value in (line.split("  ", 1) for line in text.splitlines())}
    assert rows["Treadle"] == wp.__version__ and rows["Devices"].split(", ") == wp.get_devices()
    assert int(rows["Threads"]) >= 1 and int(rows["SIMD width"].split()[0]) >= 1
    assert rows["Kernel cache"].startswith(str(tmp_path))
    assert all(
        rows[f"Plugin {name}"].startswith(("available: ", "unavailable: ")) for name in ("torch", "jax", "paddle")
    )


def test_the_report_says_when_the_cache_folder_is_refused(tmp_path, monkeypatch):
    from treadle.__main__ import report

    tmp_path.chmod(0o777)
    monkeypatch.setattr(wp.config, "kernel_cache_dir", str(tmp_path))
    monkeypatch.setattr("treadle.__main__.plugin_states", list)
    assert f"{tmp_path} is not used, because other users can write to it" in report()


def test_scoped_peer_access_restores_the_setting(double):
    before = wp.is_peer_access_enabled("cuda:0", "cuda:1")
    with pytest.raises(KeyError), wp.ScopedPeerAccess("cuda:0", "cuda:1", not before):
        assert wp.is_peer_access_enabled("cuda:0", "cuda:1") is not before
        raise KeyError
    assert wp.is_peer_access_enabled("cuda:0", "cuda:1") is before
