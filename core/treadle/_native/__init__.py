"""The native core: `ffi` and `lib` bind treadle.h, and `core` holds the fastcall functions and types."""

from treadle._native import _core as core

__all__ = ["core", "ffi", "lib"]

ffi, lib = core.ffi, core.lib

if lib.tr_install(core.__name__.encode()) != 0:
    raise ImportError("Treadle's native core failed to start; the cause is printed above")
