"""Modules group kernels, so that they can share options and be compiled ahead of their first launch."""

import sys
import weakref
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from treadle import config

if TYPE_CHECKING:
    from treadle.frontend.kernel import Kernel

# Warp's options with their defaults. Only `max_unroll` and `enable_backward` have an effect.
_DEFAULTS: dict[str, Any] = {
    "enable_backward": True, "fast_math": False, "fuse_fp": True, "lineinfo": False, "block_dim": 256,
    "compile_time_trace": False, "strip_hash": False, "deterministic_max_records": 0,
    **dict.fromkeys(["mode", "optimization_level", "cuda_output", "cpu_compiler_flags", "default_grid_stride"]),
    **dict.fromkeys(["enable_mathdx_gemm", "enable_mathdx_solver", "enable_mathdx_fft"]),
}  # fmt: skip


class Module:
    """The kernels of one Python module, and their options."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.options: dict[str, Any] = _DEFAULTS | {
            "max_unroll": config.max_unroll,
            "enable_backward": config.enable_backward,
        }
        self._definitions: dict[tuple[str, str], tuple[CodeType, weakref.WeakKeyDictionary[Kernel, None]]] = {}

    def add(self, kernel: "Kernel") -> None:
        """Kernels that one `def` made stay side by side. Another `def` of the name, as in a notebook, replaces them."""
        name, code = (kernel.key, kernel.func.__qualname__), kernel.func.__code__
        if name not in self._definitions or self._definitions[name][0] is not code:
            self._definitions[name] = (code, weakref.WeakKeyDictionary())
        self._definitions[name][1][kernel] = None

    def live_kernels(self) -> list["Kernel"]:
        return [kernel for _, kernels in list(self._definitions.values()) for kernel in list(kernels)]

    def __repr__(self) -> str:
        return f"<treadle module {self.name}>"


MODULES: dict[str, Module] = {}


def get_module(name: str) -> Module:
    """The module called `name`, which is made if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"a module's name is a string, not {type(name).__name__}")
    return MODULES.get(name) or MODULES.setdefault(name, Module(name))


def as_module(module: Module | ModuleType | str | None) -> Module:
    """None stands for the module of whoever called the caller."""
    if module is None:
        return get_module(sys._getframe(2).f_globals.get("__name__", "__main__"))
    if isinstance(module, Module):
        return module
    return get_module(module.__name__ if isinstance(module, ModuleType) else module)


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name == "max_unroll":
            if type(value) is not int or value < 0:
                raise ValueError(f"max_unroll must be a non-negative integer, not {value!r}")
        elif name not in _DEFAULTS:
            raise ValueError(f"there is no module option `{name}`; there are max_unroll, {', '.join(_DEFAULTS)}")
    return dict(options)


def get_module_options(module: Module | ModuleType | str | None = None) -> dict[str, Any]:
    """The options of `module`, by default the caller's."""
    return as_module(module).options


def set_module_options(options: dict[str, Any], module: Module | ModuleType | str | None = None) -> None:
    """Change options of `module`, by default the caller's. They apply to kernels that have not been launched yet."""
    as_module(module).options.update(checked_options(options))
