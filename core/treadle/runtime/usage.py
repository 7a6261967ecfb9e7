"""The allocator's statistics."""

from typing import NamedTuple

from treadle._native import lib
from treadle.runtime.device import DeviceLike, get_device


class MemoryUsage(NamedTuple):
    """Memory that Treadle allocated for arrays. Memory that it only shares with a framework is not counted."""

    current_bytes: int
    peak_bytes: int
    current_blocks: int
    total_blocks: int


def get_memory_usage(device: DeviceLike = None) -> MemoryUsage:
    """Return the bytes in use now and at their peak, and the blocks in use now and ever allocated."""
    device = get_device(device)
    usage = lib.tr_get_memory_usage() if device.is_cpu else lib.tr_device_memory_usage(device.ordinal)
    return MemoryUsage(*(getattr(usage, field) for field in MemoryUsage._fields))
