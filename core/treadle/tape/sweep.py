"""What the records of one backward pass share."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle._native import core
from treadle.runtime import layout
from treadle.runtime.array import array
from treadle.runtime.streams import Stream
from treadle.tape import arithmetic
from treadle.tape.gaps import Gaps
from treadle.tape.snapshots import Snapshot, copied, follow, stream_of
from treadle.types import scalars

_ALIGNMENT = 64


class Sweep:
    def __init__(self, retains: bool) -> None:
        self.retains = retains  # whether any array has `retain_grad`
        self.warnings: dict[str, None] = {}
        self.gaps = Gaps(self.warnings)
        self.uncleared: dict[array, str] = {}  # the arrays that snippets overwrote later, and what to call them
        self._retained: list[tuple[array, array]] = []
        self._workspaces: dict[Any, list[array]] = {}
        self._followed: set[Stream] = set()

    def follow(self, stream: Stream | None) -> None:
        """Make the current stream of a device wait for another, once."""
        if stream is not None and stream not in self._followed:
            self._followed.add(stream)
            follow(stream.device.stream, stream)

    def saved(self, snapshot: Snapshot) -> array | None:
        if snapshot.part._is_idle:
            return snapshot.copy
        self.follow(snapshot.stream)
        return snapshot.saved(snapshot.part.device.stream._graph is not None)

    def workspaces(self, key: Any, arrays: Sequence[array]) -> list[array]:
        """Uninitialised arrays with these layouts, which overlap as these do. They last until `key` is used again."""
        start = min(core.address_range(a)[0] for a in arrays) // _ALIGNMENT * _ALIGNMENT
        key = (key, *[(a.dtype, a.shape, a.strides, a._address - start, a.device) for a in arrays])
        if key not in self._workspaces:
            size = max(core.address_range(a)[1] for a in arrays) - start
            memory = array._new(scalars.uint8, (size,), None, arrays[0].device, False, zeroed=False)
            self._workspaces[key] = [
                array._alias(a.dtype, a.shape, a.strides, memory._address + a._address - start, memory, True)
                for a in arrays
            ]
        return self._workspaces[key]

    # ---- retain_grad. Adjoints always zero what was stored to, so what they take is put back at the end. ----

    def before_zeroing(self, pairs: Iterable[tuple[array, array]]) -> list[tuple[array, array]]:
        """Copies of the gradients to be retained, given (array, gradient) pairs."""
        kept = {(own._address, own.shape, own.strides): own for a, own in pairs if a._retain_grad}
        return [(own, copied(own, stream_of(own))) for own in kept.values()]

    def after_zeroing(self, kept: list[tuple[array, array]]) -> None:
        for gradient, before in kept:
            arithmetic.apply(arithmetic.subtract_gradient, before, gradient)
            same = next((sum_ for own, sum_ in self._retained[-8:] if own is gradient), None)
            if same is None:
                self._retained.append((gradient, before))
            else:
                arithmetic.apply(arithmetic.add_gradient, same, before)

    def restore_retained(self) -> None:
        for gradient, taken in self._retained:
            arithmetic.apply(arithmetic.add_gradient, gradient, taken)

    def wants_cleared(self, a: array) -> None:
        """Note work whose result was `a`, and which takes whatever is in its gradient for its own."""
        arrays = [*self.uncleared]
        for _, position in core.overlapping_pairs((a, *arrays), (0,)):
            problem = f"a snippet overwrites {self.uncleared[arrays[position - 1]]}, which held an earlier result"
            self.warnings[f"{problem}, so its gradient counts twice; zero the element's in the adj_snippet"] = None


def same_layout(a: array, other: array) -> bool:
    return a.shape == other.shape and layout.same_steps(a.shape, a.strides, other.strides)
