"""The entries of a tape other than launches."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime.array import array
from treadle.runtime.recording import Derivatives
from treadle.runtime.streams import Stream
from treadle.tape import arithmetic
from treadle.tape.snapshots import Region, Snapshot, Stamp, copied, stream_of
from treadle.tape.sweep import Sweep
from treadle.tape.turns import Turn
from treadle.tape.unseen import Unseen, is_settled


class Record:
    """`reads` and `writes` pair labels with arrays, for pictures."""

    __slots__ = ()
    name = ""
    stream: Stream | None = None

    def backward(self, sweep: Sweep) -> None:
        raise NotImplementedError

    def reads(self) -> list[tuple[str, array]]:
        return []

    def writes(self) -> list[tuple[str, array]]:
        return []

    def explains(self) -> Sequence[array]:
        """The arrays for which it gives the derivative of work that the tape did not see."""
        return ()


class Fill(Record):
    name = "fill"

    def __init__(self, target: array, gradient_of: Derivatives) -> None:
        self._target, self._gradient_of = target, gradient_of

    def backward(self, sweep: Sweep) -> None:
        if (gradient := self._gradient_of(self._target)) is None:
            return
        sweep.uncleared.pop(self._target, None)
        kept = sweep.retains and sweep.before_zeroing([(self._target, gradient)])
        gradient.zero_()
        if kept:
            sweep.after_zeroing(kept)

    def writes(self) -> list[tuple[str, array]]:
        return [("array", self._target)]


class Copy(Record):
    name = "copy"

    def __init__(self, target: array, source: array, stream: Stream | None, gradient_of: Derivatives) -> None:
        self._target, self._source, self.stream, self._gradient_of = target, source, stream, gradient_of
        # An array that gets its gradient only later is a new input, and keeps it.
        self._is_result = gradient_of(target) is not None

    def backward(self, sweep: Sweep) -> None:
        target, source = self._target, self._source
        flowing, sum_ = self._gradient_of(target), self._gradient_of(source)
        if flowing is None or sum_ is None:
            what = f"the copy of shape {target.shape} that was made on the tape"
            sweep.gaps.note_flow(target, flowing is not None, source, sum_ is not None, what)
        if flowing is None:
            return
        if sweep.uncleared and sum_ is not None:
            sweep.wants_cleared(target)
        kept = sweep.retains and sweep.before_zeroing([(target, flowing)])
        overlaps = sum_ is not None and core.overlapping_pairs((flowing, sum_), (0,))
        taken = copied(flowing, stream_of(flowing)) if overlaps else flowing
        if overlaps:
            flowing.zero_()
        if sum_ is not None:
            arithmetic.apply(arithmetic.add_gradient, sum_, taken)
        if self._is_result and not overlaps:
            flowing.zero_()
        if kept:
            sweep.after_zeroing(kept)

    def reads(self) -> list[tuple[str, array]]:
        return [("src", self._source)]

    def writes(self) -> list[tuple[str, array]]:
        return [("dest", self._target)]


class Callback(Record):
    """What `Tape.record_func` records."""

    def __init__(self, function: Callable[[], Any], arrays: Sequence[array]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function, self._arrays = function, arrays

    def backward(self, sweep: Sweep) -> None:
        with Turn():  # It may wait for another thread's backward pass.
            self._function()

    def reads(self) -> list[tuple[str, array]]:
        return _numbered("array", self._arrays)

    def explains(self) -> Sequence[array]:
        return self._arrays


class Operation(Record):
    """Work with a hand-written adjoint. `Recorder._record_operation` describes the arguments."""

    def __init__(
        self,
        name: str,
        reads: Sequence[array],
        writes: Sequence[array],
        accumulates: Sequence[array],
        backward: Callable[..., Any] | None,
        gradient_of: Derivatives,
    ) -> None:
        self.name, self._backward, self._gradient_of = name, backward, gradient_of
        self._reads, self._writes, self._results = [*reads], [*writes], [*writes, *accumulates]
        self.is_prepared = True
        self._needs: list[tuple[array, Snapshot, Stamp]] = []
        self.stream = stream_of(self._results[0]) if self._results else None

    def need(self, region: Region, unseen: Unseen) -> None:
        region.find_watches()
        stream = stream_of(region.array)
        snapshot = region.snapshot(None, stream, stream and stream._graph)
        if region.is_lent and is_settled(stream):
            unseen.keep(snapshot, None, f"an array that {self.name} used")
        self._needs.append((region.array, snapshot, Stamp(region.watches)))

    def backward(self, sweep: Sweep) -> None:
        gradient_of = self._gradient_of
        sources = [(a, gradient_of(a) is not None) for a in self._reads if arithmetic.float_leaves(a.dtype)]
        results = [(a, own) for a in self._results if (own := gradient_of(a)) is not None]
        for a in self._results:
            for source, is_active in sources:
                sweep.gaps.note_flow(a, gradient_of(a) is not None, source, is_active, f"a result of {self.name}")
        if not results:
            return
        if not self.is_prepared and self._backward is not None:
            raise GradientError(f"the results of {self.name} need requires_grad=True before it is recorded")
        kept = sweep.before_zeroing(results)
        if self._backward is not None:
            self._backward(gradient_of, *[self._needed(sweep, *need) for need in self._needs])
        elif any(is_active for _, is_active in sources):
            raise GradientError(f"{self.name} cannot be differentiated, but its input and result have gradients")
        for a, own in results:
            if any(a is each for each in self._writes) and not any(a is each for each in self._reads):
                own.zero_()
        sweep.after_zeroing(kept)

    def _needed(self, sweep: Sweep, a: array, snapshot: Snapshot, stamp: Stamp) -> array:
        stamp.check(snapshot, f"an array that {self.name} used")
        saved = sweep.saved(snapshot)
        return a if saved is None else saved

    def reads(self) -> list[tuple[str, array]]:
        return _numbered("input", self._reads)

    def writes(self) -> list[tuple[str, array]]:
        return _numbered("output", self._results)


def _numbered(label: str, arrays: Sequence[array]) -> list[tuple[str, array]]:
    return [(f"{label}_{number}", a) for number, a in enumerate(arrays)]
