"""Process-wide settings. Assign to them: `treadle.config.cpu_threads = 1`."""

import difflib as _difflib
import os as _os
import sys as _sys
import types as _types
from collections.abc import Callable as _Callable
from typing import Any as _Any

cpu_threads: int | None = None
"""Most threads that a CPU launch uses. None means every core that the process may use."""

simd_width: int | None = None
"""Threads in a SIMD gang: 1, 2, 4, 8, 16, 32 or 64. None lets the compiler choose for the host."""

verify_fp: bool = False
"""Raise FloatingPointError where a kernel computes an infinity or a NaN."""

verify_cuda: bool = False
"""Wait after each CUDA launch, so that it raises its own faults and driver errors. Captured launches are left out."""

print_launches: bool = False
"""Print each launch with its arguments."""

max_unroll: int = 16
"""Most trips of a loop over a constant range that is unrolled."""

enable_backward: bool = True
"""Whether tapes differentiate the kernels of modules that are made from now on. Adjoints cost nothing until used."""

cache_kernels: bool = True
"""Keep compiled kernels on disk."""

kernel_cache_dir: str | None = None
"""Folder of the kernel cache. None means `TREADLE_CACHE_DIR`, or else the user's cache folder."""

kernel_cache_bytes: int = 256 << 20
"""Size that the kernel cache is kept near, by deleting the entries that were used longest ago."""

# Programs written for Warp set these. They are checked and kept, and have no effect.
quiet: bool = False
verbose: bool = False
verbose_warnings: bool = False
log_level: int = 20
mode: str = "release"
optimization_level: int | None = None
lineinfo: bool = False
enable_vector_component_overwrites: bool = False
verify_autograd_array_access: bool = False  # A tape copies what is overwritten, so there is nothing to find.
enable_graph_capture_module_load_by_default: bool = True
load_module_max_workers: int | None = 0
use_precompiled_headers: bool = True
line_directives: bool = True


def _is_count(value: _Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_RULES: dict[str, tuple[_Callable[[_Any], bool], str]] = {
    **{name: _FLAG for name, default in globals().items() if isinstance(default, bool)},
    "cpu_threads": (lambda n: n is None or (_is_count(n) and n > 0), "a positive integer or None"),
    "simd_width": (
        lambda n: n is None or (_is_count(n) and n in (1, 2, 4, 8, 16, 32, 64)),
        "a power of two up to 64, or None",
    ),
    "max_unroll": (_is_count, "a non-negative integer"),
    "kernel_cache_dir": (lambda path: path is None or isinstance(path, str | _os.PathLike), "a path or None"),
    "kernel_cache_bytes": (_is_count, "a non-negative integer"),
    "load_module_max_workers": (lambda n: n is None or _is_count(n), "a non-negative integer or None"),
    "log_level": (_is_count, "a level such as LOG_WARNING"),
    "mode": (lambda mode: mode in ("release", "debug"), "'release' or 'debug'"),
    "optimization_level": (lambda n: n is None or (_is_count(n) and n <= 3), "0 to 3, or None"),
}

# Called after every change, so that the launch path never has to read a setting.
_listeners: list[_Callable[[], None]] = []


class _Settings(_types.ModuleType):
    def __setattr__(self, name: str, value: _Any) -> None:
        if name.startswith("_"):
            return super().__setattr__(name, value)
        if name not in _RULES:
            close = _difflib.get_close_matches(name, _RULES, 1)
            hint = f"; did you mean `{close[0]}`?" if close else ""
            raise AttributeError(f"treadle.config has no setting `{name}`{hint}")
        accepts, expected = _RULES[name]
        if not accepts(value):
            raise ValueError(f"config.{name} must be {expected}, not {value!r}")
        super().__setattr__(name, value)
        for listener in _listeners:
            listener()


_sys.modules[__name__].__class__ = _Settings
