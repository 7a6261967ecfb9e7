import errno
import logging
import os
import pwd
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from programs import environment, run_python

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


EDITED = """
import types
import treadle as wp

STEP = {step}
CONSTANT, VECTOR, TABLE, SETTINGS = wp.constant(STEP), wp.vec2i(STEP), [STEP], types.SimpleNamespace(step=STEP)

@wp.func
def from_global():
    return STEP

@wp.func
def from_default(step: int = STEP):
    return step

@wp.kernel
def fill(out: wp.array[int]):
    out[0] = {expression}
"""


@pytest.mark.parametrize(
    "expression",
    ["STEP", "CONSTANT", "VECTOR[1]", "wp.static(TABLE[0])", "SETTINGS.step", "from_global()", "from_default()"],
)
def test_a_changed_global_is_seen_by_every_route(folder, tmp_path, monkeypatch, expression):
    script, out = tmp_path / "edited.py", np.zeros(1, np.int32)
    for step in 4, 7:
        script.write_text(EDITED.format(step=step, expression=expression))
        monkeypatch.setattr(variants, "_loaded", {})
        wp.launch(runpy.run_path(os.fspath(script))["fill"], 1, [out])
        assert out[0] == step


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


@pytest.mark.parametrize("chosen", [None, "~/kernels", "~somebody/kernels"])
def test_a_user_with_no_home_folder_only_gets_a_warning(chosen, launch_anew, caplog, monkeypatch, tmp_path):
    for lookup in "getpwuid", "getpwnam":
        monkeypatch.setattr(pwd, lookup, {}.__getitem__)
    for name in "HOME", "XDG_CACHE_HOME", "TREADLE_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    wp.config.kernel_cache_dir = chosen
    assert launch_anew(3)
    assert "set TREADLE_CACHE_DIR" in caplog.text
    wp.clear_kernel_cache()
    assert not list(tmp_path.iterdir())


def test_the_folder_may_be_removed_at_any_time(folder, launch_anew, monkeypatch):
    def remove_then_replace(*paths, replace=os.replace):
        shutil.rmtree(folder)
        replace(*paths)

    launch_anew(3)
    shutil.rmtree(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", remove_then_replace)
        assert launch_anew(3)
    assert [launch_anew(3), launch_anew(3)] == [True, False]


def test_a_read_only_folder_serves_what_it_has(folder, launch_anew, caplog, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    launch_anew(3)
    entries = sorted(folder.iterdir())
    folder.chmod(0o500)
    if os.access(folder, os.W_OK):  # Modes do not stop root.
        monkeypatch.setattr(os, "open", refuse)
        monkeypatch.setattr(os, "utime", refuse)
    assert not launch_anew(3)
    assert launch_anew(4)
    assert "cannot be written" in caplog.text
    assert sorted(folder.iterdir()) == entries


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
        done = run_python("-c", script, mode, TREADLE_CACHE_DIR=tmp_path, PYTHONHASHSEED=str(seed))
        assert (done.stdout, done.stderr) == ("", "")


def test_the_size_stays_near_the_limit_and_what_is_in_use_stays(folder):
    wp.config.kernel_cache_bytes = limit = 1 << 20
    cache.write(kept := cache.key_of("kept"), b"code")
    (folder / "notes.txt").write_text("not an entry")
    sizes = []
    for number in range(1500):
        cache.write(cache.key_of(str(number)), bytes(4000))
        if number % 25 == 0:
            assert cache.read(kept) == b"code"
            sizes.append(sum(path.stat().st_size for path in folder.iterdir()))
    assert limit / 2 < max(sizes) <= limit
    assert (folder / "notes.txt").exists()


MANY_KERNELS = """
import os, resource, signal, sys
import numpy as np, treadle as wp

if sys.argv[1] == "killed":
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[1] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for step in range(6):
    @wp.kernel
    def fill(out: wp.array[int]):
        out[wp.tid()] = wp.tid() * step

    wp.launch(fill, 9, [out := np.zeros(9, np.int32)])
    assert out.tolist() == [i * step for i in range(9)]
"""


def test_processes_that_race_are_killed_or_run_out_of_room(tmp_path):
    (script := tmp_path / "kernels.py").write_text(MANY_KERNELS)
    variables = environment(TREADLE_CACHE_DIR=tmp_path / "cache", PYTHONDONTWRITEBYTECODE="1")

    def run(*fates):
        options = {"env": variables, "stderr": subprocess.PIPE, "text": True}
        started = [subprocess.Popen([sys.executable, script, fate], **options) for fate in fates]
        return [(process.communicate()[1], process.returncode) for process in started]

    (_, killed), (warning, full) = run("killed", "full")
    assert (killed, full, warning.count("cannot be written")) == (-9, 0, 1)
    assert not list((tmp_path / "cache").glob("*.code"))
    assert run("racing", "racing", "racing") == [("", 0)] * 3
    assert len(list((tmp_path / "cache").glob("*.code"))) == 6
    assert run("killed") == [("", 0)]  # It has nothing to write.
