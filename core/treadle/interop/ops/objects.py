"""Noticing that a mesh or the like has changed between an op and its derivative, which would read the new state."""

from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.types.scalars import Identified


class _Watch(core.Guard):
    __slots__ = ("changes",)
    graph = None

    def __init__(self, a: array, changes: list[bool]) -> None:
        self.changes = changes
        self.arm(recording.READERS, a)

    def before_write(self, *_: Any) -> None:
        self.changes.append(True)
        self.disarm()


class Stamped(Identified):
    """An object as it was when an op was called."""

    def __init__(self, handle: Handle) -> None:
        state = vars(handle).get("_watched")
        if state is None or state[0]:
            changes: list[bool] = []
            state = vars(handle)["_watched"] = changes, [_Watch(a, changes) for a in handle._arrays() if a.size]
        self.handle, self._changes = handle, state[0]

    def settle(self) -> None:
        """After the call. An op that has itself rebuilt the object does so again for its derivative."""
        if self._changes:
            self._changes = []

    @property
    def id(self) -> int:  # type: ignore[override]
        return self.unchanged().id

    def unchanged(self) -> Handle:
        if self._changes:
            raise GradientError(
                f"{self.handle!r} has changed since an op was called with it, and the derivative needs it as it was; "
                "take the derivative first, use another object, or pass a mesh as `mesh.with_points(vertices)`"
            )
        return self.handle


def unstamped(operand: Any) -> Any:
    return operand.unchanged() if type(operand) is Stamped else operand
