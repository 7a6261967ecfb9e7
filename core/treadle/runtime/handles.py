"""Objects that kernels reach through IDs, and the lookup that kernels use."""

import gc
import os
import threading
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from treadle._native import core, ffi, lib
from treadle.errors import HandleError
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import intrinsic
from treadle.frontend.literals import try_coerce
from treadle.frontend.places import Memory
from treadle.frontend.values import describe
from treadle.ir import handle_table as layout
from treadle.ir.nodes import Site, const
from treadle.ir.scalars import I32, I64, PTR, U32, U64, Number
from treadle.runtime import captures, handle_table
from treadle.runtime.array import array
from treadle.runtime.construction import on_host
from treadle.runtime.copying import check_reachable, copy
from treadle.runtime.device import CPU, Device
from treadle.runtime.host_values import arrays_in, convert
from treadle.runtime.recording import paused
from treadle.runtime.status import check
from treadle.runtime.streams import Event
from treadle.types import scalars
from treadle.types.structs import Struct

_live: dict[int, "weakref.ref[Handle]"] = {}
_publishing = threading.RLock()
os.register_at_fork(after_in_child=_publishing._at_fork_reinit)  # type: ignore[attr-defined]


class Handle(scalars.Identified):
    """An object that kernels reach through `id`.

    A subclass sets `device` and calls `_publish`, last in its constructor and again whenever the record changes. The
    record's class is named after the object, as `MeshRecord` is, which is how errors name it.
    """

    device: Device
    _entry: array  # one uint64 in the device's table: the address of the record
    _records: list[array]  # all that the entry may point to, the latest last
    _captured = 0  # how many of those stay for life, because of graphs
    _change: Event | None = None  # follows the last write to the entry, if that was only queued

    @property
    def _record(self) -> array:
        return self._records[-1]

    def _publish(self, record: Any) -> None:
        """Give kernels this record: at once the first time, and later in the order of the current stream.

        Each goes into new memory, and only its address changes, so a launch that races with this sees a whole record.
        """
        arrays = arrays_in([record])
        check_reachable(arrays, self.device)
        for each in arrays:
            each._retain()  # or its library could move the memory
        with paused(), _publishing:
            if "id" in vars(self):
                self._replace_record(record, arrays)
            else:
                self._enter_table(record, arrays)
            self._published, self._published_bytes = record, bytes(record._bytes)

    def _refresh(self) -> None:
        """Publish again if an array of the record has gained, lost or changed its gradient."""
        if self._published._bytes != self._published_bytes:
            self._publish(self._published)

    def _arrays(self) -> list[array]:
        """All the memory that kernels read through the ID."""
        return [self._entry, self._record, *arrays_in([self._published])]

    def _tangent_slots(self) -> array:
        """The addresses of the three tangent records, as uint64s in the device's table."""
        return _view(scalars.uint64, 3, self._entry._address - layout.RECORD + layout.TANGENTS, self, self.device)

    def _enter_table(self, record: Struct, arrays: list[array]) -> None:
        device, type_ = self.device, type(record)
        assert type_._size_ <= layout.MAX_RECORD_SIZE
        self._records = records = [_leased(_place_now(record, device), arrays)]
        id_ = _take_id()
        _live[id_] = weakref.ref(self, lambda _: _live.pop(id_))
        self._entry = _view(scalars.uint64, 1, handle_table.entry_address(device, id_) + layout.RECORD, records, device)
        # The slot must not pass to another object while a write to it is queued.
        weakref.finalize(self._entry, handle_table.retire, device, id_, records).atexit = False
        handle_table.enter(device, id_, _kind_of(type_), self._record._address)
        self.id = id_
        if trace := captures.current_trace():  # its ID may be all that a launch is given
            trace.pointed_to([self])

    def _replace_record(self, record: Struct, arrays: list[array]) -> None:
        device, stream, records = self.device, self.device.stream, self._records
        is_capturing = stream.is_capturing
        if self._change and not is_capturing:  # Two streams could otherwise leave the earlier address there.
            stream.wait_event(self._change)
        records.append(_leased((_place_now if is_capturing else _place_in_order)(record, device), arrays))
        if is_capturing:  # The entry is as it was until the graph runs, and may become like this at any time.
            self._captured = len(records)
            stream._keep(self)
        copy(self._entry, on_host(array, np.array([self._record._address], np.uint64), scalars.uint64, (1,), []))
        if not is_capturing:
            self._change = None if self._entry._is_idle else stream.record_event()
            stream._keep(records[self._captured : -1])
            del records[self._captured : -1]

    def __repr__(self) -> str:
        place = f"{self.id} on {self.device}" if "id" in vars(self) else "that was never made"
        return f"<{type(self).__name__} {place}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled, because its ID belongs to one object in one "
            "process; make another from the same data"
        )


def _view(dtype: Any, count: int, address: int, owner: Any, device: Device) -> array:
    return array._alias(dtype, (count,), (dtype._size_,), address, owner, True, device.ordinal, False)


def _place_now(record: Struct, device: Device) -> array:
    """A copy of the record on the device, made outside the order of any stream and outside any capture."""
    type_ = type(record)
    if device.is_cpu:
        memory = array._new(type_, (1,), None, CPU, False, zeroed=False)
    else:
        made = ffi.new("tr_block**")
        check(lib.tr_block_allocate_now(device.ordinal, type_._size_, made))
        block = ffi.gc(made[0], lambda block: lib.tr_block_free(block, False))
        memory = _view(type_, 1, int(ffi.cast("uintptr_t", lib.tr_block_data(block))), block, device)
    handle_table.write_now(device, memory._address, bytes(record._bytes))
    return memory


def _place_in_order(record: Struct, device: Device) -> array:
    """A copy that is made on the current stream, so that the host waits for nothing."""
    type_ = type(record)
    memory = array._new(type_, (1,), None, device, False, zeroed=False)
    copy(memory, on_host(array, convert([record], type_)[0], type_, (1,), []))
    return memory


def _leased(memory: array, arrays: list[array]) -> array:
    """A view of a record. When that goes, the record and its arrays stay for the launches that may have found them."""
    record = _view(memory.dtype, 1, memory._address, memory, memory.device)
    memory._hold(arrays)
    weakref.finalize(record, handle_table.after_lookups, memory.device, memory).atexit = False
    return record


def _take_id() -> int:
    core.release_finished()
    try:
        return handle_table.take_id()
    except MemoryError:
        gc.collect()
    return handle_table.take_id()


def find(ids: Iterable[int]) -> list[Handle]:
    """The live objects that have any of these IDs. Other numbers are ignored."""
    return [found for id_ in set(ids) if (reference := _live.get(id_)) and (found := reference()) is not None]


def live_on(device: Device) -> list[Handle]:
    return [each for each in find([*_live]) if each.device is device and "id" in vars(each)]


# ---- In kernels ----


def _kind_of(record_type: Any) -> int:
    """A number that is the same in every process, since cached code holds it."""
    return zlib.crc32(f"{record_type.__module__}.{record_type.__qualname__}".encode()) | 1


@dataclass(frozen=True)
class _Lookup(Site):
    """Its template is the name of the class that was expected."""

    def explain(self, values: Sequence[Number]) -> tuple[type[Exception], str]:
        id_, wanted = int(values[0]), self.template
        found = next(iter(find([id_])), None)
        if found is None:
            reason = "it was never set" if id_ == 0 else "no object has it"
            if handle_table.was_issued(id_):
                reason = "its object is gone. An ID does not keep its object alive, so keep the object itself"
        elif (name := _name_of(found._record.dtype)) != wanted:
            reason = f"it belongs to a {name}"
        else:
            return HandleError, f"the {wanted} with ID {id_} is on {found.device}, but the kernel ran on another device"
        return HandleError, f"{id_} is not the ID of a {wanted}: {reason}"


def _name_of(record_type: Any) -> str:
    return record_type.__name__.strip("_").removesuffix("Record")


@intrinsic
def record_of(ctx: Context, id: Any, record_type: Any) -> Any:
    """The record of the object with this ID, as a place. It raises HandleError unless there is one of this type.

    Fields that are not used cost nothing, so it can be assigned to a variable.
    """
    builder, name = ctx.builder, _name_of(record_type)
    if not (typed := try_coerce(ctx, id, scalars.uint64)):
        raise Problem(f"the ID of a {name} must be a uint64 or a handle, not {describe(id)}")
    pure, wanted = builder.pure, typed.leaf
    slot = pure("and", builder.cast(wanted, I32), const(I32, layout.SLOTS - 1))
    entry = pure("offset", pure("handles"), slot, const(I64, layout.ENTRY_SIZE))
    found, kind = builder.emit("load", (entry,), (U32, U32), (layout.ID, layout.KIND))
    matches = [pure("eq", builder.cast(found, U64), wanted), pure("eq", kind, const(U32, _kind_of(record_type)))]
    builder.require(builder.all(matches), (wanted,), _Lookup(name, HandleError))
    (record,) = builder.emit("load", (entry,), (PTR,), (layout.RECORD,))
    return replace(Memory.at(record_type, record), name=name)
