"""Compiling kernels ahead of their first launch."""

from collections.abc import Sequence
from types import ModuleType

from treadle._native import ffi, lib
from treadle.compiler.inspection import compile_modules, modules_under
from treadle.compiler.variants import DeviceVariant
from treadle.frontend.module import MODULES, Module, as_module
from treadle.runtime.device import Device, DeviceLike, get_device
from treadle.runtime.status import check

_loaded: dict[tuple[int, str], tuple[int, int]] = {}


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
    wanted = device if isinstance(device, list | tuple) else [device]
    devices = [get_device(each) for each in wanted]  # type: ignore[arg-type]
    modules = list(MODULES.values()) if modules is None else [as_module(module) for module in modules]
    for each in devices:
        variants = compile_modules(modules, each.arch if each.is_cuda else None)
        for variant in variants if each.is_cuda else ():
            load_ptx(each, variant)


def load_ptx(device: Device, variant: DeviceVariant) -> tuple[int, int]:
    """The driver's handle for a variant's kernel, and the most threads in one of its blocks."""
    key = device.ordinal, variant.ptx
    if key not in _loaded:
        kernel = ffi.new("tr_device_kernel*")
        check(lib.tr_load_ptx(device.ordinal, variant.ptx.encode(), variant.entry.encode(), kernel))
        _loaded[key] = int(ffi.cast("uintptr_t", kernel.function)), kernel.max_block
    return _loaded[key]
