"""Constants that hold arrays, such as meshes and structs, and the ways in which they could spoil a derivative."""

import copy
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.geometry.mesh import MeshWithPoints
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.runtime.tensor_rules import rules_of
from treadle.types.packing import held_arrays
from treadle.types.scalars import INTEGERS, DataType, Identified, ScalarValue
from treadle.types.structs import Struct


class Version:
    """Some arrays as they are now. It notices Treadle's writes, and those that a library counts."""

    def __init__(self, arrays: list[array]) -> None:
        self._is_written = False
        self._guards = [_Guard(a, self) for a in arrays if a.size]
        self._floats = [a for a in arrays if a.dtype._scalar_ not in INTEGERS]
        # Sharing an array with a further tensor counts as a write, so these stay complete.
        tensors = [(tensor, rules_of(type(tensor))) for a in arrays for tensor in core.partners_of(a)]
        self._counts = [(rules.version, t, rules.version(t)) for t, rules in tensors if rules and rules.version]
        self._checks = [(rules.check_conversion, t) for t, rules in tensors if rules and rules.check_conversion]

    @property
    def is_outdated(self) -> bool:
        for version, tensor, count in self._counts:
            self._is_written |= version(tensor) != count
        return self._is_written

    def note_write(self) -> None:
        self._is_written, self._guards = True, []

    @property
    def requires_gradient(self) -> bool:
        for a in self._floats:
            if a._grad is not None:
                return True
        try:
            for check, tensor in self._checks:
                check(tensor)
        except BufferError:
            return True
        return False


def warn_of_lost_gradient(what: str) -> None:
    warnings.warn(
        f"{what} holds an array that requires a gradient, but only an op's tensor arguments get one; pass a mesh as "
        "`mesh.with_points(vertices)` and other tensors by themselves, or detach them",
        stacklevel=2,
    )


class _Guard(core.Guard):
    __slots__ = ("owner",)
    graph = None

    def __init__(self, a: array, owner: Version) -> None:
        self.owner = weakref.ref(owner)
        self.arm(recording.READERS, a)

    def before_write(self, *_: Any) -> None:
        self.disarm()
        if (owner := self.owner()) is not None:
            owner.note_write()


def version_of(value: Any) -> Version:
    """Calls share that of an object until it changes, as finding and guarding its arrays takes time."""
    if not isinstance(value, Handle):
        return Version(arrays_of(value))
    version = getattr(value, "_version", None)
    if version is None or version.is_outdated:
        version = value._version = Version(value._arrays())  # type: ignore[attr-defined]
    return version


class Stamped(Identified):
    """An object as it was when an op was called. A derivative repeats that work, so it must not have changed."""

    def __init__(self, handle: Handle) -> None:
        self.handle, self._version = handle, version_of(handle)

    def settle(self) -> None:
        """After the call. An op that has itself rebuilt the object does so again for its derivative."""
        if self._version.is_outdated:
            self._version = Version([])

    @property
    def id(self) -> int:  # type: ignore[override]
        return self.unchanged().id

    def unchanged(self) -> Handle:
        if self._version.is_outdated:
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


def meshes_with_points(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple(k for k, each in enumerate(args) if type(each) is MeshWithPoints)


def with_points_last(args: Sequence[Any], meshes: tuple[int, ...]) -> tuple[Any, ...]:
    """The operands of a call: its arguments, with a plain mesh at each position in `meshes`, then their points."""
    plain = [each.mesh if k in meshes else each for k, each in enumerate(args)]
    return (*plain, *[args[k].points for k in meshes])
