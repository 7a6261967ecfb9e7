"""Constants that hold arrays, such as meshes and structs, and the ways in which they could spoil a derivative."""

import copy
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.runtime.tensor_rules import rules_of
from treadle.types.packing import held_arrays
from treadle.types.scalars import DataType, Identified, ScalarValue
from treadle.types.structs import Struct


class _Changes:
    """Notices the next write to any of some arrays."""

    def __init__(self, arrays: list[array]) -> None:
        self.arrays, self.has_changed = arrays, False
        self.guards = [_Guard(a, self) for a in arrays if a.size]


class _Guard(core.Guard):
    __slots__ = ("owner",)
    graph = None

    def __init__(self, a: array, owner: _Changes) -> None:
        self.owner = weakref.ref(owner)
        self.arm(recording.READERS, a)

    def before_write(self, *_: Any) -> None:
        self.disarm()
        if (owner := self.owner()) is not None:
            owner.has_changed, owner.arrays, owner.guards = True, [], []


def _changes_of(handle: Handle) -> _Changes:
    """Calls share it until the object changes, as finding and guarding its arrays takes time."""
    changes = vars(handle).get("_watched")
    if changes is None or changes.has_changed:
        changes = vars(handle)["_watched"] = _Changes(handle._arrays())
    return changes


class Version:
    """An array or an object as it is now. It notices Treadle's writes, and those that a library counts."""

    def __init__(self, value: array | Handle) -> None:
        self._changes = _changes_of(value) if isinstance(value, Handle) else _Changes([value])
        self.arrays = self._changes.arrays
        tensors = [(tensor, rules_of(type(tensor))) for a in self.arrays for tensor in core.partners_of(a)]
        self._counts = [(rules.version, t, rules.version(t)) for t, rules in tensors if rules and rules.version]

    @property
    def is_outdated(self) -> bool:
        return self._changes.has_changed or any(version(tensor) != count for version, tensor, count in self._counts)


class Stamped(Identified):
    """An object as it was when an op was called. A derivative repeats that work, so it must not have changed."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self._changes = handle, _changes_of(handle)

    def settle(self) -> None:
        """After the call. An op that has itself rebuilt the object does so again for its derivative."""
        if self._changes.has_changed:
            self._changes = _Changes([])

    @property
    def id(self) -> int:  # type: ignore[override]
        return self.unchanged().id

    def unchanged(self) -> Handle:
        if self._changes.has_changed:
            raise GradientError(
                f"{self.handle!r} has changed since an op was called with it, or `numpy()` has opened its arrays to "
                "writes, and the derivative needs it as it was; take the derivative first, use another object, or "
                "pass a mesh as `mesh.with_points(vertices)`"
            )
        return self.handle


def snapshot(constant: Any) -> Any:
    """Return an operand that stands for a constant as it is now, to keep for a derivative.

    Lists, vectors, matrices and structs are copied. A mesh or the like is watched, and an operator raises
    `GradientError` if it has changed. Anything else, such as a snapshot, is returned as it is.
    """
    return Stamped(constant) if isinstance(constant, Handle) else frozen(constant)


def frozen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(frozen, value))
    return copy.copy(value) if isinstance(value, DataType) and not isinstance(value, ScalarValue) else value


def settle(operands: Iterable[Any]) -> None:
    for each in operands:
        if type(each) is Stamped:
            each.settle()


def unstamped(operand: Any) -> Any:
    return operand.unchanged() if type(operand) is Stamped else operand


def arrays_of(value: Any) -> list[array]:
    if isinstance(value, Struct):
        return [held for _, _, held in held_arrays(value)]
    return value._arrays() if isinstance(value, Handle) else [value] * isinstance(value, array)


def warn_of_lost_gradient(arrays: list[array], what: str) -> None:
    if any(a.requires_grad or any(map(_is_tracked, core.partners_of(a) or ())) for a in arrays):
        warnings.warn(
            f"{what} holds an array that requires a gradient, but only an op's tensor arguments get one; pass a mesh "
            "as `mesh.with_points(vertices)` and other tensors by themselves, or detach them",
            stacklevel=2,
        )


def _is_tracked(tensor: Any) -> bool:
    rules = rules_of(type(tensor))
    try:
        if rules and rules.check_conversion:
            rules.check_conversion(tensor)
    except BufferError:
        return True
    return False
