"""Memory that kernels reach through pointers in other memory: in handles' records, and in arrays of structs."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from treadle._native import core
from treadle.runtime import handle_ids, transfer
from treadle.runtime.argument_arrays import ArgumentArrays
from treadle.runtime.arguments import pointed_to
from treadle.runtime.array import array
from treadle.runtime.construction import on_host
from treadle.runtime.recording import Call, Derivatives, before_write, paused
from treadle.tape.arithmetic import float_leaves
from treadle.tape.swaps import Swap, run_swapped
from treadle.tape.uses import Pairs, Use
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import has_pointers
from treadle.types.structs import is_struct_type

# For each handle, its tangent records by the set of forward levels that they belong to, as bits.
TangentRecords = dict[Any, dict[int, array]]

_installed: ContextVar[TangentRecords] = ContextVar("treadle_tangent_records", default={})  # noqa: B039 (never mutated)
_table_lock = threading.RLock()  # all threads share a handle's entry
os.register_at_fork(after_in_child=_table_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Reach:
    """What one launch can reach indirectly. It keeps those objects alive."""

    def __init__(self, finder: ArgumentArrays, call: Call, arrays: Sequence[Any]) -> None:
        self.lookups = finder.handles(call, arrays)
        self.handles = self.lookups.possible
        with paused():
            for handle in self.handles:
                handle._refresh()
        installed = _installed.get()
        self.tangent_records = {handle: installed[handle] for handle in self.handles if handle in installed}
        tangents = [record for records in self.tangent_records.values() for record in records.values()]
        self.arrays = dict.fromkeys([*finder.indirect(arrays, self.handles), *tangents, *pointed_to(tangents)])
        self._behind: dict[Any, list[array]] = {}  # for each handle, if some may not be used
        self.has_guesses = bool(self.handles) and self.handles is not self.lookups.named
        if self.has_guesses:
            self._behind = {handle: finder.indirect((), [handle]) for handle in self.handles}
            self._behind_arguments = finder.indirect(arrays, ())
        # What records hold is known without reading them, which a capture would not allow.
        self.records: dict[array, bytes] = {handle._record: handle._published_bytes for handle in self.handles}
        self.records |= {record: vars(record).get("_record_bytes", bytes(record.dtype._size_)) for record in tangents}
        self.floats = [a for a in self.arrays if float_leaves(a.dtype) and a not in self.records]
        self.structs = [a for a in self.arrays if has_pointers(a.dtype)]

    def guesses(self, scanned: dict[array, list[Any]]) -> set[array]:
        """Those of its arrays that no ID leads to after all. `scanned` remembers the objects that arrays name."""
        if not self.has_guesses:
            return set()
        named = {*self.lookups.named}
        for a in self.lookups.unread:
            named.update(scanned[a] if a in scanned else scanned.setdefault(a, handle_ids.named_in(a)))
        used = [self._behind[handle] for handle in self.handles if handle in named]
        return set().union(*self._behind.values()).difference(self._behind_arguments, *used)

    def is_active(self, derivative_of: Derivatives) -> bool:
        return any(derivative_of(a) is not None for a in self.floats)

    def overlaps(self, use: Use, arguments: tuple[Any, ...]) -> Pairs:
        """Pairs each argument with indirect memory if they overlap and one of them is written."""
        numbers = tuple(range(len(arguments))) if use.indirect in use.writes else use.arrays.written
        pairs = core.overlapping_pairs((*arguments, *self.arrays), numbers)
        return tuple({(number, use.indirect): None for number, other in pairs if other >= len(arguments)})

    def on_host(self, structs: array, original: array) -> array:
        """A host copy of `structs`, which has the values that `original` had at the launch."""
        known = self.records.get(original)
        values = structs._values() if known is None else np.frombuffer(known, structs.dtype._numpy_)
        return on_host(array, values, structs.dtype, structs.shape, [])


def run_with_tangents(records: TangentRecords, work: Callable[[], object], swaps: Iterable[Swap] = ()) -> None:
    """Let the launches of `work` find these tangent records, while any other `swaps` are made too."""
    outer = _installed.get()

    def with_records() -> None:
        _installed.set(outer | records)
        work()

    slots = [
        Swap(handle._tangent_slots(), _addresses(own), _addresses(outer.get(handle, {})))
        for handle, own in records.items()
    ]
    with _table_lock if records else contextlib.nullcontext():
        try:
            run_swapped(itertools.chain(swaps, slots), with_records)
        finally:
            for handle, own in records.items():
                if not handle._record._is_idle:
                    handle.device.stream._keep((own, outer.get(handle)))  # no launch has them as arguments


def _addresses(records: dict[int, array]) -> array:
    """What the tangent slots of a handle's entry hold for these records."""
    addresses = np.array([records[bits]._address if bits in records else 0 for bits in (1, 2, 3)], np.uint64)
    return on_host(array, addresses, scalars.uint64, (3,), [])


def with_gradients(host: array, gradients: list[tuple[array, array | None]]) -> array:
    """Give the array fields of some structs these gradients."""
    for fields in _descriptors(host._host_view(), host.dtype):
        fields["grad"] = 0
        for a, own in gradients:
            if own is not None:
                fields["grad"][_describes(fields, a)] = own._address
    return host


def point_at_tangents(reach: Reach, tangent: array, structs: array, tangent_of: Derivatives) -> None:
    """Make the array fields in the tangent of some structs describe the tangents of theirs."""
    pairs = [(a, own) for a in structs._held() if (own := tangent_of(a)) is not None]
    is_record = structs in reach.records
    if is_record:  # whose own numbers have no tangents, so that nothing has to be read
        reach.records[tangent] = vars(tangent).get("_record_bytes", bytes(tangent.dtype._size_))
    host, primal = reach.on_host(tangent, tangent), reach.on_host(structs, structs)._host_view()
    before = _bytes_of(host)
    for fields, given in zip(*(_descriptors(each, structs.dtype) for each in (host._host_view(), primal)), strict=True):
        fields[...] = given
        fields["data"] = fields["grad"] = 0
        for a, own in pairs:
            where = _describes(given, a)
            fields["data"][where], fields["writable"][where] = own._address, True
            fields["grad"][where] = own._grad._address if own.requires_grad else 0
    if (after := _bytes_of(host)) != before:
        before_write(tangent)
        transfer.copy(tangent, host, None)
        tangent._hold([own for _, own in pairs])
        if is_record:
            vars(tangent)["_record_bytes"] = after


def _bytes_of(host: array) -> bytes:
    return host._host_view().tobytes()


def _descriptors(values: np.ndarray, dtype: Any) -> Iterator[np.ndarray]:
    for name, field in dtype._fields_.items():
        if isinstance(field.type, ArrayType):
            yield values[name]
        elif is_struct_type(field.type):
            yield from _descriptors(values[name], field.type)


def _describes(fields: np.ndarray, a: array) -> np.ndarray:
    return (fields["data"] == a._address) & (fields["shape"][..., : a.ndim] == a.shape).all(-1)
