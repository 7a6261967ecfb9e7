"""IDs, and their entries in each device's table.

There are no locks, because objects die at any point of any thread: each step on shared state is atomic under the GIL.
"""

import contextlib
import itertools
import struct
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from treadle._native import core, ffi, lib
from treadle.ir import handle_table as layout
from treadle.runtime.device import Device
from treadle.runtime.status import check

_ID_LIMIT = 1 << 31  # JAX narrows int64 to int32 unless it is told not to.

# IDs are unique across devices, so one that strays to another device matches nothing there.
_unused_slots = itertools.count()
_free_ids: deque[int] = deque()  # the next ID of each freed slot
_repeated_ids: deque[int] = deque()  # of slots that have run out of generations: the last resort
_latest_ids: dict[int, int] = {}  # by slot


def take_id() -> int:
    """An ID whose slot is free. It is never small, so a count or an index is not mistaken for one."""
    id_ = _next_id()
    _latest_ids[id_ % layout.SLOTS] = id_
    return id_


def was_issued(id_: int) -> bool:
    return layout.SLOTS <= id_ <= _latest_ids.get(id_ % layout.SLOTS, 0)


def _next_id() -> int:
    with contextlib.suppress(IndexError):
        return _free_ids.popleft()
    if (slot := next(_unused_slots)) < layout.SLOTS:
        return layout.SLOTS + slot
    with contextlib.suppress(IndexError):
        return _repeated_ids.popleft()
    raise MemoryError(
        f"the handle table is full: at most {layout.SLOTS} meshes, trees, grids and volumes can be alive at once"
    )


def give_back(id_: int) -> None:
    if id_ + layout.SLOTS < _ID_LIMIT:
        _free_ids.append(id_ + layout.SLOTS)
    else:
        _repeated_ids.append(id_ % layout.SLOTS + layout.SLOTS)


def entry_address(device: Device, id_: int) -> int:
    table = ffi.new("tr_handle_entry**")
    check(lib.tr_handles_table(device.ordinal, table))
    return int(ffi.cast("uintptr_t", table[0] + id_ % layout.SLOTS))


def write_now(device: Device, address: int, data: bytes) -> None:
    """Write outside the order of any stream, and outside any capture."""
    check(lib.tr_write_now(device.ordinal, ffi.cast("void*", address), data, len(data)))


def enter(device: Device, id_: int, kind: int, record_address: int) -> None:
    """Make the ID valid. The pointers go first, so that a running launch never finds the ID without them."""
    entry = entry_address(device, id_)
    write_now(device, entry + layout.RECORD, struct.pack("4Q", record_address, 0, 0, 0))
    write_now(device, entry + layout.ID, struct.pack("2I", id_, kind))


def retire(device: Device, id_: int, owner: Any) -> None:
    """Make the ID invalid after the launches queued so far, and hold `owner` for as long as any launch can reach it."""

    def invalidate() -> None:
        try:
            write_now(device, entry_address(device, id_) + layout.ID, bytes(8))
        except RuntimeError:  # The device has failed, or belongs to the parent process. Nothing runs on it any more.
            return
        # Launches that were queued in the meantime may have found the ID.
        after_lookups(device, WhenDropped(lambda: give_back(id_), owner))

    core.release_finished()
    after_lookups(device, WhenDropped(invalidate, owner))


def after_lookups(device: Device, owner: Any) -> None:
    """Hold `owner` until the launches that use handles, and are now queued or running on the device, are done."""
    core.outlive_lookups(device.ordinal, owner)


class WhenDropped:
    """Calls `action` when its last holder lets go, and holds `owner` until then."""

    __slots__ = ("action", "owner")

    def __init__(self, action: Callable[[], None], owner: Any = None) -> None:
        self.action, self.owner = action, owner

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.action()
