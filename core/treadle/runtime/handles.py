"""Objects that kernels reach through IDs, and the lookup that kernels use."""

import gc
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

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
from treadle.types import scalars
from treadle.types.structs import Struct

_live: dict[int, "weakref.ref[Handle]"] = {}


class Handle(scalars.Identified):
    """An object that kernels reach through `id`.

    A subclass sets `device` and calls `_publish`, last in its constructor and again whenever the record changes. The
    record's class is named after the object, as `MeshRecord` is, which is how errors name it.
    """

    device: Device
    _record: array  # one element, at one address for life

    def _publish(self, record: Any) -> None:
        """Give kernels this record: at once the first time, and later in the order of the current stream."""
        arrays = arrays_in([record])
        check_reachable(arrays, self.device)
        for each in arrays:
            each._retain()  # or its library could move the memory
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
        """The record, and every array that kernels reach through it."""
        return [self._record, *arrays_in([self._published])]

    def _tangent_slots(self) -> array:
        """The addresses of the three tangent records, as uint64s in the device's table."""
        address = handle_table.entry_address(self.device, self.id) + layout.TANGENTS
        return array._alias(scalars.uint64, (3,), (8,), address, self, True, self.device.ordinal, False)

    def _enter_table(self, record: Struct, arrays: list[array]) -> None:
        device, type_ = self.device, type(record)
        assert type_._size_ <= layout.MAX_RECORD_SIZE
        self._record = _allocate_record(type_, device)
        self._record._hold(arrays)
        self._captured: dict[int, array] = {}
        handle_table.write_now(device, self._record._address, bytes(record._bytes))
        id_, owner = _take_id(), (self._record, self._captured)
        _live[id_] = weakref.ref(self, lambda _: _bury(device, id_, owner))
        handle_table.enter(device, id_, _kind_of(type_), self._record._address)
        self.id = id_
        if trace := captures.current_trace():  # its ID may be all that a launch is given
            trace.pointed_to([self])

    def _replace_record(self, record: Struct, arrays: list[array]) -> None:
        device, stream, type_ = self.device, self.device.stream, self._record.dtype
        earlier = self._record._held()
        source = on_host(array, convert([record], type_)[0], type_, (1,), [])
        with paused():
            copy(self._record, source)
        vars(self._record).pop("_pointed_to", None)
        self._record._hold(arrays)
        if stream.is_capturing:  # The record is as it was until the graph runs, and may become like this at any time.
            self._captured.update({id(each._root): each for each in (*earlier, *self._record._held())})
            stream._keep(self)
        else:
            stream._keep(handle_table.WhenDropped(lambda: handle_table.after_lookups(device, earlier)))

    def __repr__(self) -> str:
        place = f"{self.id} on {self.device}" if "id" in vars(self) else "that was never made"
        return f"<{type(self).__name__} {place}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} cannot be copied or pickled, because its ID belongs to one object in one "
            "process; make another from the same data"
        )


def _allocate_record(type_: Any, device: Device) -> array:
    if device.is_cpu:
        return array._new(type_, (1,), None, CPU, False, zeroed=False)
    made = ffi.new("tr_block**")
    check(lib.tr_block_allocate_now(device.ordinal, type_._size_, made))
    block = ffi.gc(made[0], lambda block: lib.tr_block_free(block, False))
    address = int(ffi.cast("uintptr_t", lib.tr_block_data(block)))
    return array._alias(type_, (1,), (type_._size_,), address, block, True, device.ordinal, False)


def _take_id() -> int:
    core.release_finished()
    try:
        return handle_table.take_id()
    except MemoryError:
        gc.collect()
    return handle_table.take_id()


def _bury(device: Device, id_: int, owner: Any) -> None:
    del _live[id_]
    handle_table.retire(device, id_, owner)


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
