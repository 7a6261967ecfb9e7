"""Compiles snippets to PTX with NVIDIA's run-time compiler, which needs neither a GPU nor a host compiler."""

import ctypes
import functools
import re
from dataclasses import dataclass, replace

from treadle.backends import linking
from treadle.compiler import cache
from treadle.compiler.snippets.source import ENTRY, SNIPPET_FILE, Source, headers, indented
from treadle.frontend.diagnostics import Problem

# Relocatable code keeps a function that no kernel calls. Nothing is fused, as in kernels. 940 is a missing `return`.
_OPTIONS = ("-std=c++17", "-default-device", "-rdc=true", "--fmad=false", "--diag-error=940", "--diag-suppress=177,550")
_PROBE = ("-DTREADLE_PROBE",)
_COMPILATION_FAILED = 6  # NVRTC_ERROR_COMPILATION
_FAULT_MARK = "// treadle fault"  # from `fail` in platform.h
_FROM_THE_DRIVER = {"vprintf", "malloc", "free"}
_CAST = re.compile(r"(?<!sizeof)\(\s*(?!const\b)[\w:<>,\s]+([*&])[\s*&]*\)(?=\s*[\w(&*])")
_AFTER_CAST = {"*": "(::treadle::Mutable)", "&": "*(char*)(::treadle::Mutable)&"}


@dataclass(frozen=True)
class Module:
    ptx: str
    accepted: tuple[bool, ...]  # whether each probe compiled


class _Rejected(Exception):
    """The source is wrong. The message is NVRTC's log."""


_built: dict[str, Module] = {}


def build(source: Source, arch: int) -> Module:
    """The PTX of a snippet inside its wrapper, and which of its probes compile."""
    library = _library(source.name)
    key = cache.key_of(source.key, repr((arch, _version(library), _OPTIONS)))
    if key not in _built:
        entry = cache.read(key)
        if entry is None:
            entry = _compile(library, source, arch)
            cache.write(key, entry)
        count = len(source.probes)
        _built[key] = Module(entry[count:].decode(), tuple(map(bool, entry[:count])))
    return _built[key]


def _library(name: str) -> ctypes.CDLL:
    try:
        return _load()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise Problem(
            f"the native function `{name}` needs NVRTC to run on a GPU; install it with "
            f"Treadle's `nvrtc` extra ({reason})"
        ) from None


@functools.cache
def _load() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib("nvrtc").abs_path
    if path is None:
        raise OSError("the file of the loaded library is unknown")
    library = ctypes.CDLL(path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _check(library: ctypes.CDLL, status: int, log: str = "") -> None:
    if status:
        raise Problem(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}{indented(log)}")


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _check(library, library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


def _compile(library: ctypes.CDLL, source: Source, arch: int) -> bytes:
    """One byte for each probe, then the PTX."""
    options = (*_OPTIONS, f"-arch=compute_{arch}")
    try:
        ptx = _run(library, source, options)
    except _Rejected as log:
        raise Problem(f"the snippet of `{source.name}` does not compile for sm_{arch}:{indented(str(log))}") from None
    _require_self_contained(source.name, ptx)

    def accepts(probe: str) -> bool:
        try:
            _run(library, replace(source, snippet=strict, wrapper=probe), options + _PROBE)
        except _Rejected:
            return False
        return True

    # NVRTC has no -Wcast-qual, so each cast goes through a type that refuses what is const.
    strict = _CAST.sub(lambda cast: cast[0] + _AFTER_CAST[cast[1]], source.snippet)
    return bytes(map(accepts, source.probes)) + ptx.encode()


def _require_self_contained(name: str, ptx: str) -> None:
    if missing := sorted(linking.imports(ptx) - _FROM_THE_DRIVER):
        raise Problem(
            f"the snippet of `{name}` declares `{missing[0]}` but does not define it; "
            "on a GPU it is linked with nothing, and has no dynamic shared memory"
        )
    if any(_FAULT_MARK in body for function, body in linking.functions(ptx) if function != ENTRY):
        raise Problem(
            f"on a GPU, the snippet of `{name}` cannot check an index or assert in a function that is not inlined, "
            "such as a recursive one; use a loop, or pass it the array's `data`"
        )


def _spelled(text: str) -> bytes:
    """NVRTC takes other letters than ASCII's in a name only as universal character names."""
    return re.sub(r"(?![\0-\x7f])\w", lambda letter: f"\\U{ord(letter[0]):08x}", text).encode(errors="replace")


def _run(library: ctypes.CDLL, source: Source, options: tuple[str, ...]) -> str:
    def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(texts))(*(_spelled(text) for text in texts))

    def output(what: str) -> str:
        size = ctypes.c_size_t()
        _check(library, library[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
        text = ctypes.create_string_buffer(size.value)
        _check(library, library[f"nvrtcGet{what}"](program, text))
        return text.value.decode(errors="replace")

    if "\0" in source.snippet:  # NVRTC would compile only what comes before it.
        raise _Rejected("it holds a NUL character")
    files, program = {SNIPPET_FILE: f"{source.snippet}\n", **headers()}, ctypes.c_void_p()
    wrapper, included = _spelled(source.wrapper), (len(files), strings(list(files.values())), strings(list(files)))
    _check(library, library.nvrtcCreateProgram(ctypes.byref(program), wrapper, b"wrapper", *included))
    try:
        status = library.nvrtcCompileProgram(program, len(options), strings(list(options)))
        if status == _COMPILATION_FAILED:
            raise _Rejected(output("ProgramLog"))
        _check(library, status, output("ProgramLog"))
        return output("PTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
