"""The native core's statuses as exceptions."""

from treadle._native import ffi, lib


def error_message() -> str:
    """Why this thread's last native call failed."""
    return ffi.string(lib.tr_error_message()).decode(errors="replace")


def check(status: int) -> bool:
    """Raise for a failure. Otherwise return whether the call was ready, which matters only to a wait."""
    if status == lib.TR_OK or status == lib.TR_NOT_READY:
        return status == lib.TR_OK
    raise (MemoryError if status == lib.TR_OUT_OF_MEMORY else RuntimeError)(error_message())
