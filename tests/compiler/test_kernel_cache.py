import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import treadle as wp
from treadle.compiler import cache, variants


@pytest.fixture
def folder(tmp_path):
    wp.config.kernel_cache_dir = tmp_path / "cache"
    return tmp_path / "cache"


@pytest.fixture
def launch_anew(monkeypatch, caplog):
    """Launches as a new process would, and says whether that took compiling."""
    caplog.set_level(logging.DEBUG, "treadle")

    def launch(step):
        @wp.kernel
        def fill(out: wp.array(dtype=int)):
            i = wp.tid()
            out[i] = i * step

        monkeypatch.setattr(variants, "_loaded", {})
        caplog.clear()
        out = np.zeros(9, np.int32)
        wp.launch(fill, 9, [out])
        assert out.tolist() == [i * step for i in range(9)]
        return "compiled kernel fill" in caplog.text

    return launch


def test_code_is_reused_only_for_the_same_kernel(folder, launch_anew):
    assert [launch_anew(3), launch_anew(3), launch_anew(4)] == [True, False, True]
    wp.config.simd_width = 2
    assert launch_anew(3)
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[99:]]
)
def test_a_damaged_entry_is_replaced(folder, launch_anew, damage):
    launch_anew(3)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [launch_anew(3), launch_anew(3)] == [True, False]


def test_the_cache_can_be_turned_off(folder, launch_anew):
    wp.config.cache_kernels = False
    assert launch_anew(3) and launch_anew(3)
    assert not folder.exists()


def test_a_folder_that_others_can_write_is_not_trusted(folder, launch_anew, caplog):
    launch_anew(3)
    folder.chmod(0o777)
    assert launch_anew(3)
    assert "other users can write" in caplog.text


def test_an_unusable_folder_only_warns(folder, launch_anew, caplog):
    folder.write_text("a file")
    assert launch_anew(3)
    assert "cannot be used" in caplog.text


def test_clearing_leaves_other_files(folder, launch_anew):
    launch_anew(3)
    (folder / "notes.txt").write_text("mine")
    wp.clear_kernel_cache()
    assert os.listdir(folder) == ["notes.txt"]
    assert launch_anew(3)


def test_the_environment_names_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    assert cache.cache_folder() == tmp_path


def test_processes_share_code_in_silence(tmp_path):
    script = """
import logging, sys, treadle as wp
if sys.argv[1] == "log": logging.basicConfig(level=logging.DEBUG)
@wp.kernel
def total(x: wp.array(dtype=wp.vec3), out: wp.array2d(dtype=float)):
    i = wp.tid()
    s = 0.0
    for j in range(i):
        if x[j][0] > 2.0: break
        a, b = x[j][1], x[j][2]
        s += a + b
    out[0, 0] += s
out = wp.zeros((1, 1))
wp.launch(total, 4, [wp.ones(4, dtype=wp.vec3), out])
assert out.numpy()[0, 0] == 12
"""
    for seed, mode in enumerate(["quiet", "log", "log"]):
        environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        done = subprocess.run([sys.executable, "-c", script, mode], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
