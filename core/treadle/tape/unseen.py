"""Writes that come without notice, as NumPy's do. The only way to find them is to look at the memory."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle._native import core, ffi
from treadle.errors import GradientError
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.streams import Stream
from treadle.tape.snapshots import Snapshot, VersionWatch, copied

if TYPE_CHECKING:
    from treadle.tape.records import Record

# How much memory may be looked through for each launch, without costing much more than the launch does.
_BYTES_PER_LAUNCH, _BYTES_PER_THREAD = 1 << 18, 256


def is_settled(stream: Stream | None) -> bool:
    """Whether work on this stream is over when its call returns, so that the host can look at the results."""
    return stream is None or (stream.device.is_cpu and stream._is_immediate)


def is_cheap(a: array, extent: tuple[int, ...]) -> bool:
    return a.size * a.dtype._size_ <= _BYTES_PER_LAUNCH + _BYTES_PER_THREAD * math.prod(extent)


def _contents(a: array) -> Any:
    if a.is_contiguous:
        return ffi.buffer(ffi.cast("char*", a._address), a.size * a.dtype._size_)
    return a._host_view().tobytes()


class _Suspect(core.Guard):
    """Memory that is taken to stay as it is. That is checked before Treadle writes to it, or when recording ends."""

    graph = None

    def __init__(self, a: array, what: str = "", position: int = 0) -> None:
        self.array, self.what, self.position = a, what, position
        self._checksum: int | None = None
        self.has_changed = False

    def expect(self, values: array) -> None:
        if self._checksum is None:
            self._checksum = self._checksum_of(values)
            self.arm(recording.CONTENTS, self.array)

    def _checksum_of(self, values: array) -> int:
        return zlib.crc32(_contents(values))

    @property
    def is_open(self) -> bool:
        return self._checksum is not None

    def close(self) -> None:
        if self._checksum is not None:
            self.has_changed |= self._checksum_of(self.array) != self._checksum
            self._checksum = None
        self.disarm()

    def before_write(self, written: array, stream: Stream | None, is_certain: bool) -> None:
        self.close()


class _CountedSuspect(_Suspect):
    """One that only frameworks can change, whose counts of their writes save looking at it."""

    def __init__(self, a: array, position: int, watches: Sequence[VersionWatch]) -> None:
        super().__init__(a, position=position)
        self._watches = watches

    def _checksum_of(self, values: array) -> int:
        return sum(watch.changes() for watch in self._watches)


class _EarlyCopy(core.Guard):
    """The values that some launches read. It is current until Treadle writes to the array."""

    graph = None

    def __init__(self, part: array, what: str) -> None:
        self.values, self.suspect, self.is_current = copied(part, None), _Suspect(part, what), True
        self.arm(recording.CONTENTS, part)

    def before_write(self, written: array, stream: Stream | None, is_certain: bool) -> None:
        self.is_current = False
        self.disarm()


class Unseen:
    """What one tape does about memory that is lent out."""

    def __init__(self) -> None:
        self._copies: dict[Any, _EarlyCopy] = {}  # by layout, since a launch converts a NumPy array anew each time
        self._reads: dict[_Suspect, None] = {}  # too large to compare at each launch
        self._results: dict[array, _Suspect] = {}  # the latest for each
        self._edits: list[_Suspect] = []  # those that changed

    def keep(self, snapshot: Snapshot, extent: tuple[int, ...] | None, what: str) -> None:
        """Fill a snapshot now. Those of the same values share one copy."""
        if snapshot.copy is not None or not (part := snapshot.part).size:
            return
        key = part._address, part.dtype, part.shape, part.strides
        known = self._copies.get(key)
        if known is not None and known.is_current and extent is not None and not is_cheap(part, extent):
            known.suspect.expect(known.values)
            self._reads[known.suspect] = None
        elif known is None or _contents(part) != _contents(known.values):
            known = self._copies[key] = _EarlyCopy(part, what)
        snapshot.fill(known.values, None)

    def watch(self, a: array, position: int, watches: Sequence[VersionWatch] = ()) -> None:
        """Notice if an array with a gradient changes after the first `position` records, by `watches` or by looking."""
        if (earlier := self._results.get(a)) is not None:
            if earlier.is_open and (watches or type(earlier) is _Suspect):
                return
            self._finish(earlier)
        suspect = _CountedSuspect(a, position, watches) if watches else _Suspect(a, position=position)
        self._results[a] = suspect
        suspect.expect(a)

    def _finish(self, result: _Suspect) -> None:
        result.close()
        if result.has_changed:
            self._edits.append(result)

    def close(self) -> None:
        """Recording is over, so later writes matter no more."""
        for suspect in self._reads:
            suspect.close()
        while self._results:
            self._finish(self._results.popitem()[1])
        for early in self._copies.values():
            early.disarm()
        self._copies.clear()

    def check(self, records: Sequence["Record"]) -> list[str]:
        """Raises if values were lost, and gives a warning for each result that the host changed."""
        self.close()
        for suspect in self._reads:
            if suspect.has_changed:
                raise GradientError(
                    f"{suspect.what} was changed through NumPy or a pointer while the tape recorded, and is too large "
                    "to be compared at each launch; write to it with `assign` or a kernel, or pass a new array"
                )
        if not self._edits:
            return []
        computed = defaultdict(list)
        explained = [a for record in records for a in record.explains()]
        for position, record in enumerate(records):
            for _, a in record.writes() if record.reads() else ():
                computed[a._root._address].append((position, a))
        return [
            f"{edit.array!r} was computed on the tape and then changed by the host or another library, which the "
            "gradient ignores; change it with a kernel, `fill_` or `assign`, or give the change a derivative with "
            "`record_func`"
            for edit in self._edits
            if _overlaps(edit.array, [a for at, a in computed[edit.array._root._address] if at < edit.position])
            and not _overlaps(edit.array, explained)
        ]


def _overlaps(a: array, others: list[array]) -> bool:
    return bool(core.overlapping_pairs((a, *others), (0,)))
