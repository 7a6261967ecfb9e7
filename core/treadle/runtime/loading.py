"""Compiling kernels ahead of their first launch."""

from collections.abc import Sequence
from types import ModuleType

from treadle.compiler.inspection import compile_modules, modules_under
from treadle.frontend.module import MODULES, Module, as_module
from treadle.runtime.device import DeviceLike, get_device


def load_module(
    module: Module | ModuleType | str | None = None,
    device: DeviceLike | Sequence[DeviceLike] = None,
    recursive: bool = False,
    block_dim: int | None = None,
    max_workers: int | None = None,
) -> None:
    """Compile the kernels of `module` (by default the caller's), and with `recursive` those of its submodules.

    This freezes their globals, and makes code for contiguous arrays; other launches compile theirs when they come.
    `block_dim` and `max_workers` have no effect.
    """
    force_load(device, modules_under(as_module(module), recursive))


def force_load(
    device: DeviceLike | Sequence[DeviceLike] = None,
    modules: Sequence[Module] | None = None,
    block_dim: int | None = None,
    max_workers: int | None = None,
) -> None:
    """Like `load_module`, for each of `modules`, by default all that have kernels."""
    for each in device if isinstance(device, list | tuple) else [device]:
        get_device(each)  # type: ignore[arg-type]
    compile_modules(list(MODULES.values()) if modules is None else [as_module(module) for module in modules])
