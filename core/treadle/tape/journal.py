"""What a tape notes while it records."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle._native import core
from treadle.runtime import loans
from treadle.runtime.array import array
from treadle.runtime.plan import Plan
from treadle.runtime.recording import Call, Derivatives, paused
from treadle.runtime.streams import Stream
from treadle.runtime.tensor_rules import rules_of
from treadle.tape import arithmetic
from treadle.tape.aliases import may_be_alias
from treadle.tape.indirect import Reach
from treadle.tape.launches import LaunchRecord, replaced
from treadle.tape.records import Copy, Fill, Operation, Record
from treadle.tape.snapshots import Region, VersionWatch, stream_of
from treadle.tape.unseen import Unseen, is_cheap, is_settled
from treadle.tape.uses import Use, use_of

own_gradient: Derivatives = operator.attrgetter("_grad")


class Journal:
    """The `Recorder` in a tape: its records in order, and the regions of memory that they use."""

    _gradient_of: Derivatives = staticmethod(own_gradient)
    _wants_gradient_buffers = True

    def _clear(self) -> None:
        self.launches: list[Record] = []
        self._regions: dict[array, Region] = {}
        self._watches: dict[Any, VersionWatch] = {}
        self._tensors: dict[int, tuple[Any, array]] = {}  # by the id of a tensor that was passed without converting
        self._unseen = Unseen()
        self._guesses: set[array] = set()  # which launches may or may not have reached through handles

    def _region(self, a: array) -> Region:
        if (region := self._regions.get(a)) is None:
            a._retain()
            region = self._regions[a] = Region(a, self._watches)
        return region

    def _launch(self, plan: Plan, call: Call, runs: bool = True) -> None:
        use, regions = plan.use or use_of(plan), self._regions
        arrays = use.arrays.of(call.values)
        for a in arrays:
            if a not in regions and a is not None:
                call, arrays = self._meet(use, call, arrays)
                break
        record = self._record_of(use, call, arrays)
        indirect = self._regions_of(record.reach) if record.reach else ()
        if record.pairs or use.updated:
            record.protect_from_itself(regions)
        if runs:
            call.run(plan)
        self.launches.append(record)
        for number, is_read, is_written in use.roles:
            if (a := arrays[number]) is not None:
                region = regions[a]
                region.add(record, number in record.kept)
                if is_read:
                    region.is_read = True
                if is_written:
                    region.is_written = True
                if region.is_lent:
                    self._guard_lent(record, region)
                if is_written and (region.is_lent or region.watches):
                    self._watch_result(region, call.extent, call.stream)
        for region in indirect:
            region.add(record, region.array in record.kept)
            region.is_read = True
            region.is_written |= use.indirect in use.writes
            if region.is_lent:
                self._guard_lent(record, region)

    def _regions_of(self, reach: Reach) -> list[Region]:
        if reach.handles is not reach.lookups.named:
            self._guesses.update(reach.floats)
        return [self._region(a) for a in reach.arrays]

    def _guard_lent(self, record: LaunchRecord, region: Region) -> None:
        region.find_watches()  # since the loan may be over
        if region.is_lent and is_settled(record.stream):
            record.protect_early(region, self._unseen)

    def _watch_result(self, region: Region, extent: tuple[int, ...], stream: Stream | None) -> None:
        """Notice if NumPy or a framework changes an array that the last record wrote."""
        if not self._follows(a := region.array):
            return
        if region.is_lent and is_settled(stream) and is_cheap(a, extent):
            self._unseen.watch(a, len(self.launches))
        # A count for more memory than the array's would not say which part changed.
        elif a.is_contiguous and (watches := [each for each in region.watches if each.range == core.address_range(a)]):
            self._unseen.watch(a, len(self.launches), watches)

    def _left(self, a: array, is_shared: bool) -> None:
        if is_shared and a.writable and (self._follows(a) or self._follows(a._root)) and is_settled(stream_of(a)):
            self._unseen.watch(a, len(self.launches))

    def _record_of(self, use: Use, call: Call, arrays: tuple[Any, ...]) -> LaunchRecord:
        return LaunchRecord(use, call, arrays, own_gradient)

    def _meet(self, use: Use, call: Call, arrays: tuple[Any, ...]) -> tuple[Call, tuple[Any, ...]]:
        """Take in new arrays. A framework's tensor that requires a gradient comes to share it."""
        adopted = []
        for number, a in enumerate(arrays):
            if a is None or a in self._regions:
                continue
            tensor = core.source_of(a) if a._grad is None and not use.arrays.places[number][1] else None
            if tensor is not None and (shared := self._adopt(tensor, a)) is not None:
                adopted.append((number, a := shared))
            elif tensor is not None and number in use.reads:
                for result in (arrays[k] for k in use.arrays.written if arrays[k] is not None):
                    loans.warn_if_cut(self, result, tensor)
            self._region(a)
        if adopted:
            call = replaced(use, call, adopted)
            arrays = use.arrays.of(call.values)
        return call, arrays

    def _adopt(self, tensor: Any, a: array) -> array | None:
        known = self._tensors.get(id(tensor))
        if known is None or known[1]._address != a._address:
            rules = rules_of(type(tensor))
            with paused():
                shared = rules and rules.with_gradient and rules.with_gradient(tensor, a.dtype)
            if shared is None:
                return None
            known = self._tensors[id(tensor)] = tensor, shared
        shared = known[1]
        return (
            shared if (shared.dtype, shared.shape) == (a.dtype, a.shape) else shared._view(a.dtype, a.shape, a.strides)
        )

    def _follows(self, a: array) -> bool:
        return self._gradient_of(a) is not None

    def _note(self, record: Record, reads: Sequence[array], writes: Iterable[array]) -> None:
        for a in reads:
            self._region(a).is_read = True
        self.launches.append(record)
        for a in writes:
            (region := self._region(a)).is_written = True
            if reads and core.is_exposed(a):
                region.find_watches()
                self._watch_result(region, a.shape, record.stream or stream_of(a))

    def _copied(self, target: array, source: array, stream: Stream | None = None) -> None:
        if arithmetic.float_leaves(target.dtype) and target.size:
            self._note(Copy(target, source, stream or stream_of(target), self._gradient_of), [source], [target])
        else:  # integers, which may be a view of floats
            self._filled(target)

    def _filled(self, target: array) -> None:
        if self._gradient_of(target) is not None or (self._wants_gradient_buffers and may_be_alias(target)):
            self._note(Fill(target, self._gradient_of), (), [target])

    def _record_operation(
        self,
        name: str,
        *,
        reads: Sequence[array],
        writes: Sequence[array] = (),
        accumulates: Sequence[array] = (),
        needs: Sequence[array] = (),
        backward: Callable[..., Any] | None,
        tangent: Callable[[Derivatives], Any] | None = None,
    ) -> None:
        record = Operation(name, reads, writes, accumulates, backward, self._gradient_of)
        if backward is not None and any(self._gradient_of(a) is not None for a in (*writes, *accumulates)):
            for a in needs:
                record.need(self._region(a), self._unseen)
        elif needs:
            record.is_prepared = False
        self._note(record, reads, (*writes, *accumulates))
