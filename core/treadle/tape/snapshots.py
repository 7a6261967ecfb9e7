"""Keeping the values that a backward pass needs, by copying them only just before they are overwritten."""

from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.passes.footprints import Box
from treadle.runtime import loans, recording, streams, transfer
from treadle.runtime.argument_arrays import part_of
from treadle.runtime.array import array
from treadle.runtime.streams import Stream
from treadle.runtime.tensor_rules import rules_of

_NO_CHANGES: dict[Any, int] = {}


class VersionWatch(core.Guard):
    """Counts a framework's changes to a tensor, which come without warning. Our own writes raise its version too."""

    def __init__(self, tensor: Any, version: Any, low: int, high: int) -> None:
        self._tensor, self._version, self._own = tensor, version, 0
        self.range = low, high
        self.arm(recording.VERSIONS, low, high)

    def changes(self) -> int:
        return self._version(self._tensor) - self._own

    def before_own_write(self) -> None:
        self._own -= self._version(self._tensor)

    def after_own_write(self) -> None:
        self._own += self._version(self._tensor)


class Stamp:
    """How often frameworks had changed an array's memory at some moment."""

    __slots__ = ("counts", "watches")

    def __init__(self, watches: tuple[VersionWatch, ...]) -> None:
        self.watches, self.counts = watches, [watch.changes() for watch in watches]

    def check(self, snapshot: "Snapshot | None", what: str) -> None:
        then = snapshot.changes if snapshot is not None and snapshot.copy is not None else {}
        if [then[watch] if watch in then else watch.changes() for watch in self.watches] != self.counts:
            raise GradientError(
                f"{what} was changed in place by its framework after it was recorded, and the gradient needs the old "
                "values; call `backward` first, or change a copy"
            )


class Snapshot(core.Guard):
    """A part of an array as it is now. `graph` is the capture in which it was read, if any."""

    __slots__ = ("__weakref__", "_read_on", "_watches", "box", "captured", "changes", "copy", "graph", "part", "stream")

    def __init__(self, a: array, box: Box | None, stream: Stream | None, graph: Any, watches: Any) -> None:
        self.part, self.box, self.graph = part_of(a, box), box, graph
        self._read_on, self._watches = stream, watches
        self.captured: array | None = None
        self.renew()

    def renew(self) -> None:
        self.copy: array | None = None
        self.stream: Stream | None = None
        self.arm(recording.CONTENTS, self.part)

    def before_write(self, written: array, stream: Stream | None, is_certain: bool) -> None:
        if stream is not None and stream._graph is not None and stream._graph is not self.graph:
            # The write may never happen, so only a backward pass that is captured after it can use this copy.
            if self.captured is None:
                self.captured = copied(self.part, stream)
            return
        if stream is not None and self._read_on is not None:
            follow(stream, self._read_on)
        self.fill(copied(self.part, stream), stream)
        if stream is not None and stream._graph is not None:
            self.captured = self.copy
        elif self.graph is not None:
            self.graph._snapshots.add(self)

    def fill(self, copy: array, stream: Stream | None) -> None:
        self.copy, self.stream = copy, stream
        self.changes = {watch: watch.changes() for watch in self._watches} if self._watches else _NO_CHANGES
        self.disarm()

    def saved(self, is_capturing: bool) -> array | None:
        """The copy, or None if the array itself still has the values."""
        if is_capturing and (self.graph is not None or self.copy is None):
            return self.captured
        return self.copy


class Region(core.Guard):
    """An array on one tape. Only when something is about to write to it do its records work out what they need."""

    __slots__ = ("_shared", "_watches_by_storage", "array", "is_lent", "is_read", "is_written", "pending", "watches")
    graph = None

    def __init__(self, a: array, watches_by_storage: dict[Any, VersionWatch]) -> None:
        self.array = a
        self.pending: list[Any] = []
        self.watches: tuple[VersionWatch, ...] = ()
        self.is_read = self.is_written = self.is_lent = False
        self._watches_by_storage = watches_by_storage
        self._shared: dict[Any, Snapshot] = {}

    def add(self, record: Any, is_protected: bool) -> None:
        """Call `record.protect(self)` before the next write, unless that has been seen to."""
        if not is_protected:
            if not self.pending:
                self.arm(recording.READERS, self.array)
                if core.is_exposed(self.array):
                    self.find_watches()
            self.pending.append(record)
        if self.watches:
            record.stamp(self)

    def find_watches(self) -> None:
        """Find out who else can write to the array, and whether they leave a trace."""
        if core.is_exposed(a := self.array):
            self.watches = tuple(filter(None, map(self._watch_on, core.partners_of(a))))
            self.is_lent = a.device.is_cpu and loans.is_lent(a, bool(self.watches))

    def _watch_on(self, tensor: Any) -> VersionWatch | None:
        rules = rules_of(type(tensor))
        if rules is None or rules.version is None:
            return None
        storage = rules.storage_range and rules.storage_range(tensor)
        low, high = storage or core.address_range(self.array._root)
        key = type(tensor).__module__.partition(".")[0], low, high
        if key not in self._watches_by_storage:
            self._watches_by_storage[key] = VersionWatch(tensor, rules.version, low, high)
        return self._watches_by_storage[key]

    def before_write(self, written: array, stream: Stream | None, is_certain: bool) -> None:
        for record in self.pending:  # which stay pending if this is interrupted
            record.protect(self)
        self.pending = []
        self.disarm()

    def snapshot(self, box: Box | None, stream: Stream | None, graph: Any) -> Snapshot:
        """Records that read the same values share one."""
        known = self._shared.get((box, graph))
        if known is None or known.copy is not None or known.captured is not None:
            known = self._shared[box, graph] = Snapshot(self.array, box, stream, graph, self.watches)
        return known


def copied(a: array, stream: Stream | None) -> array:
    """A contiguous copy that no guard or recorder hears of. Without a stream, `a` is on the host and not in use."""
    if stream is not None:
        duplicate = transfer.temporary(a, stream)
        transfer.copy(duplicate, a, stream)
    else:
        duplicate = a._duplicate()
    if a.dtype._scalar_ is None and (held := a._root._pointed_to):
        duplicate._pointed_to = dict(held)
    return duplicate


def stream_of(a: array) -> Stream | None:
    return None if a._is_idle else a.device.stream


def follow(later: Stream, earlier: Stream) -> None:
    """Order two streams, unless a graph would have to wait for work outside it, or the other way round."""
    if later != earlier and later._graph is earlier._graph:
        streams._follow(later, earlier)
