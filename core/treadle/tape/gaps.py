"""Finding the arrays that break a chain of gradients, by lacking one between others that have it."""

from typing import TYPE_CHECKING

from treadle._native import core
from treadle.runtime.array import array
from treadle.tape.uses import Recipe

if TYPE_CHECKING:
    from treadle.tape.launches import LaunchRecord


class Gaps:
    """It hears of later work first, as a backward pass goes, and adds to that pass's `warnings`."""

    def __init__(self, warnings: dict[str, None]) -> None:
        self.are_possible = False  # whether any result lacks a gradient
        self._warnings = warnings
        # Without gradients, but read by later work that has one: as arguments, or perhaps through pointers.
        self._wanted, self._perhaps_wanted = _Memory(), _Memory()

    def note_flow(self, target: array, has_gradient: bool, source: array, is_active: bool, what: str) -> None:
        """`target`, which `what` names, was computed from `source`, which `is_active` if it has a gradient."""
        if not has_gradient and not self._is_wanted(target):
            return
        if not is_active:
            self._wanted.add(source)
        elif not has_gradient:
            self._warn(what)

    def note_launch(self, record: "LaunchRecord", recipe: Recipe) -> None:
        use, active = record.use, recipe.active
        for target, source in recipe.gaps:
            if target == use.indirect and target not in active:  # its readers cannot be told apart
                if source in active:
                    self._warnings[f"the gradient stops at {use.labels[target]}, which has none"] = None
                continue
            for _, written in record.members(target)[:1]:
                for _, read in record.members(source)[:1]:
                    self.note_flow(written, target in active, read, source in active, use.labels[target])
        if self.are_possible and record.reach is not None and not record.reach.has_guesses:
            self._note_indirect(record, recipe, [a for a in record.reach.floats if record.gradient_of(a) is None])

    def _note_indirect(self, record: "LaunchRecord", recipe: Recipe, lacking: list[array]) -> None:
        """Nothing says which of the arrays behind pointers a kernel uses, so the other end of a gap must be certain."""
        indirect, active = record.use.indirect, recipe.active
        for target, source in record.use.float_flows:
            is_fed = target == indirect and target in active and source in active
            if is_fed and any(a.writable and a in self._wanted for a in lacking):
                self._warn(f"an array that kernel `{record.name}` may write through a handle or a struct")
            if source == indirect and (target in active or any(self._is_wanted(a) for _, a in record.members(target))):
                for a in lacking:
                    self._perhaps_wanted.add(a)

    def _is_wanted(self, a: array) -> bool:
        return a in self._wanted or a in self._perhaps_wanted

    def _warn(self, what: str) -> None:
        problem = f"the gradient stops at {what}, which lacks requires_grad=True"
        self._warnings[f"{problem} but lies between arrays that have it"] = None


class _Memory:
    """Has an array if that overlaps one that was added, and is a view of the same root."""

    def __init__(self) -> None:
        self._ranges: dict[int, dict[tuple[int, int], None]] = {}

    def add(self, a: array) -> None:
        self._ranges.setdefault(a._root._address, {})[core.address_range(a)] = None

    def __contains__(self, a: array) -> bool:
        if not (ranges := self._ranges.get(a._root._address)):
            return False
        low, high = core.address_range(a)
        return any(start < high and low < end for start, end in reversed(ranges))
