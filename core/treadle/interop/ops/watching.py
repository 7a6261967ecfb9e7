"""What a call reads besides its tensors, which its derivatives read again and so need unchanged.

That is the objects that it names and the arrays in its structs. `observing` adds what a function finds by itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle._native import core
from treadle.caching import cached_property
from treadle.errors import GradientError
from treadle.interop.ops import dtypes
from treadle.interop.ops.constants import Fixed
from treadle.interop.ops.objects import Stamped, Version, arrays_of, version_of, warn_of_lost_gradient
from treadle.interop.ops.operator import Operator, Positions
from treadle.interop.ops.specs import TensorSpec
from treadle.ir.scalars import U64
from treadle.runtime import handle_ids, handles
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.runtime.recording import paused
from treadle.runtime.tensor_rules import is_tensor, materialised
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.structs import Struct

if TYPE_CHECKING:
    from treadle.interop.ops.primal import Primal


class Watch:
    """Belongs to one call, and to all its derivatives."""

    has_run = False

    def __init__(self, primal: "Primal") -> None:
        self.primal = primal
        self._versions: dict[array | Handle, Version] = {}
        # IDs on a GPU, each with the version of every object there, since any may be meant.
        self._unread: list[tuple[array, dict[Handle, Version]]] = []

    def run(self, run: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return run(*operands)

    def note_reads(self, operands: Sequence[Any]) -> None:
        """After the call, which may itself have built what it read."""
        primal, self.has_run = self.primal, True
        for k, type_, what in primal.indirect_inputs:
            operand = operands[k]
            for each in (operand,) if isinstance(operand, Handle) else self._behind(operand, type_):
                self._versions[each] = version = version_of(each)
                if version.requires_gradient and k not in primal.with_points:
                    warn_of_lost_gradient(what)
        for each in handles.find(primal.captured_ids) if primal.captured_ids else ():
            self._versions[each] = version = version_of(each)
            if version.requires_gradient:
                warn_of_lost_gradient(f"a global of op `{primal.name}`")

    def repeat(self, run: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Run work that repeats the call's, and raise if that has read something other than the call did."""
        if not (changed := self._changed()):
            return self.run(run, operands)
        suspects = {each: version_of(each) for each in changed}
        results = self.run(run, operands)
        for each, version in suspects.items():
            if not version.is_outdated:  # Otherwise the op builds it anew each time, as it might a hash grid.
                raise GradientError(
                    f"{each!r} has changed since op `{self.primal.name}` read it, or `numpy()` has opened it to "
                    "writes, and the derivative needs it as it was; take the derivative first, or pass what changes "
                    "as a tensor, and a mesh as `mesh.with_points(vertices)`"
                )
        return results

    def _changed(self) -> list[array | Handle]:
        changed = [each for each, version in self._versions.items() if version.is_outdated]
        for ids, versions in self._unread:
            if outdated := {each for each, version in versions.items() if version.is_outdated}:
                changed += outdated.intersection(_objects_in(ids))
        return changed

    def _behind(self, operand: Any, type_: Any) -> list[Any]:
        """The objects and arrays that an operand leads to."""
        if isinstance(operand, Stamped):
            return [operand.handle]
        if isinstance(operand, Struct):
            ids = [int(U64.from_bytes(operand._bytes, at)) for scalar, at in operand._leaves_ if scalar is U64]
            arrays = arrays_of(operand)
            named = [each for a in filter(handle_ids.may_hold_ids, arrays) for each in self._named_in(a)]
            return [*arrays, *handles.find(ids), *named]
        element = type_.dtype if isinstance(type_, ArrayType) else type_
        if operand is None or getattr(element, "_scalar_", None) not in scalars.ID_TYPES:
            return []
        if not is_tensor(operand):
            return handles.find(map(int, operand) if element._shape_ else [int(operand)])
        flat = operand.reshape([-1]) if getattr(operand, "ndim", 0) > MAX_RANK else operand
        with paused():
            return self._named_in(core.as_array(materialised(flat), None, -1, False))

    def _named_in(self, ids: array) -> list[Handle]:
        if ids.device.is_cpu:
            return _objects_in(ids)
        # Reading them would make every call wait for the device.
        self._unread.append((ids, {each: version_of(each) for each in handles.live_on(ids.device)}))
        return []


def _objects_in(ids: array) -> list[Handle]:
    return handles.find(ids._values().ravel().tolist()) if ids.dtype in dtypes.SHORT_IDS else handle_ids.named_in(ids)


class Watched(Operator):
    """An operator for one call, or one of that call's derivatives."""

    def __init__(self, inner: Operator, watch: Watch, is_derivative: bool = False) -> None:
        # There is one for each call, so it leaves out what `Operator` keeps for running by itself.
        self.inner, self._watch, self._is_derivative = inner, watch, is_derivative
        self.name, self.operand_count, self.result_count = inner.name, inner.operand_count, inner.result_count
        self._primal, self._transforms = inner._primal, {}

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        return self.inner.operand_names

    def watched(self) -> Operator:
        return self

    def run(self, *operands: Any) -> tuple[Any, ...]:
        return self._run_watched(self.inner.run, operands)

    def run_by(self, runner: Callable[..., Any], *operands: Any) -> Any:
        return self._run_watched(functools.partial(runner, self.inner), operands)

    def _run_watched(self, run: Callable[..., Any], operands: Sequence[Any]) -> Any:
        watch = self._watch
        if self._is_derivative or watch.has_run:  # A checkpoint runs the call itself again.
            return watch.repeat(run, operands)
        results = watch.run(run, operands)
        watch.note_reads(self.inner.merged(operands) if type(self.inner) is Fixed else operands)
        return results

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return self.inner._results(specs)

    def _transformed(self, method: str, operands: Positions, results: Positions) -> Operator:
        key, is_derivative = (method, operands, results), self._is_derivative or method != "_batched"
        if key not in self._transforms:
            self._transforms[key] = Watched(self.inner._transformed(*key), self._watch, is_derivative)
        return self._transforms[key]
