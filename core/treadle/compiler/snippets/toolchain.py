"""Runs the system's C++ compiler, and caches and loads what it makes."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from treadle.backends.target import host_target
from treadle.compiler import cache
from treadle.compiler.snippets.source import ENTRY, SNIPPET_FILE, Source, headers, indented
from treadle.frontend.diagnostics import Problem

_COMPILERS = ("c++", "g++", "clang++")
_LANGUAGE = ("-std=c++17", "-Werror=return-type")
# Integers wrap, and nothing is fused, as in kernels. Snippets often read one type's bits as another's.
_BUILD = ("-O2", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden", "-fPIC", "-shared")
_CHECK = ("-fsyntax-only", "-Werror=cast-qual")


@dataclass(frozen=True)
class Library:
    address: int  # of its entry point
    accepted: tuple[bool, ...]  # whether each probe compiled


_loaded: dict[str, Library] = {}


def build(source: Source) -> Library:
    """Load a snippet inside its wrapper, and find out which of its probes compile."""
    name, probes = source.name, source.probes
    options = repr((os.environ.get("CXX"), _LANGUAGE, _BUILD, _CHECK, host_target().triple))
    key = cache.key_of(source.key, options)
    if key not in _loaded:
        try:
            with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
                entry = cache.read(key)
                if entry is None:
                    entry = _compile(source, Path(folder))
                address = _load(entry[len(probes) :], Path(folder, f"{key}.so"))
        except OSError as error:
            raise Problem(f"the snippet of `{name}` cannot be built or loaded: {error}") from None
        cache.write(key, entry)
        _loaded[key] = Library(address, tuple(map(bool, entry[: len(probes)])))
    return _loaded[key]


def _command(name: str) -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Problem(f"the variable CXX is not a command: {error}") from None
    for program, *options in [chosen] if chosen else [[each] for each in _COMPILERS]:
        if path := shutil.which(program):
            return [os.path.abspath(path), *options]
    missing = f"`{chosen[0]}`, which CXX names, was not found" if chosen else "there is no c++, g++ or clang++ on PATH"
    raise Problem(f"the native function `{name}` needs a C++ compiler, but {missing}; install one, or set CXX")


def _compile(source: Source, folder: Path) -> bytes:
    """One byte for each probe, then the shared library."""
    name, probes, command = source.name, source.probes, _command(source.name)
    files = {SNIPPET_FILE: f"{source.snippet}\n", "wrapper.cpp": source.wrapper, **headers()}
    files |= {f"probe{k}.cpp": probe for k, probe in enumerate(probes)}
    for file, text in files.items():
        (folder / file).write_text(text, "utf-8", errors="replace")

    def run(arguments: tuple[str, ...]) -> subprocess.CompletedProcess[bytes]:
        line = [*command, *_LANGUAGE, *arguments]
        return subprocess.run(line, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)

    jobs = [(*_BUILD, "wrapper.cpp", "-o", "library"), *((*_CHECK, f"probe{k}.cpp") for k in range(len(probes)))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        built, *checked = pool.map(run, jobs)
    if built.returncode:
        output = (built.stderr + built.stdout).decode(errors="replace")
        report = indented(output) or f" {command[0]} ended with status {built.returncode}"
        raise Problem(f"the snippet of `{name}` does not compile:{report}")
    if any(check.returncode < 0 for check in checked):  # Being killed is no verdict, so it must not be cached.
        raise Problem(f"{command[0]} was killed while it checked the snippet of `{name}`")
    return bytes(check.returncode == 0 for check in checked) + (folder / "library").read_bytes()


def _load(code: bytes, path: Path) -> int:
    """It loads a private copy, so what runs is what the checksum covered. ctypes never unloads a library."""
    path.write_bytes(code)
    return ctypes.cast(ctypes.CDLL(os.fspath(path))[ENTRY], ctypes.c_void_p).value or 0
