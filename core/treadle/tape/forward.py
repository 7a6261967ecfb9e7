"""Forward mode: a recorder that replaces each launch with one that also computes tangents."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

from treadle.compiler import derivatives
from treadle.errors import GradientError
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.plan import Plan, plan_of
from treadle.runtime.recording import Call, Derivatives, recorded_by
from treadle.runtime.streams import Stream
from treadle.tape import indirect
from treadle.tape.arithmetic import float_leaves
from treadle.tape.indirect import Reach, TangentRecords
from treadle.tape.shadows import Shadows, warn_of_host_read
from treadle.tape.uses import Use, use_of

_MAX_LEVELS = 2  # for which a handle's entry has room


class Forward:
    """Carries tangents through the launches, copies and fills within a `with` block.

    A tape or another `Forward` around it records the work on the tangents too, which gives second derivatives.
    """

    def __init__(self) -> None:
        self._shadows = Shadows()
        self._outer: Any = None
        self._entry: recorded_by | None = None

    @property
    def _wants_gradient_buffers(self) -> bool:
        return self._outer is not None and self._outer._wants_gradient_buffers

    def __enter__(self) -> Self:
        if self._entry is not None:
            raise RuntimeError("this forward pass is already under way")
        self._outer = recording.current_tape()
        self._shadows.has_gradients = self._wants_gradient_buffers
        self._entry = recorded_by(self)
        self._entry.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        entry, self._entry, self._outer = self._entry, None, None
        if entry is not None:
            entry.__exit__()

    def outside(self) -> recorded_by:
        """Leave the work within a `with` block to the recorder around this one."""
        return recorded_by(self._outer)

    def seed(self, a: array, tangent: array) -> None:
        """Make `tangent`, which has the same layout, the tangent of an array. Writes to the array change it."""
        self._shadows.put(a, tangent)

    def tangent(self, a: array) -> array:
        """The tangent of an array, with its strides. It is zero if the array depends on no seed."""
        return self._shadows.ensure(a)

    # ---- As a recorder ----

    def _launch(self, plan: Plan, call: Call) -> None:
        use, find = use_of(plan), self._shadows.find
        arrays = use.arrays.of(call.values)
        reach = Reach(use.arrays, call, arrays) if use.is_indirect else None
        tangents = self._shadows.spread(use, arrays, reach, find)
        active = {k for k, tangent in enumerate(tangents) if tangent is not None}
        if reach is not None and reach.is_active(find):
            active.add(use.indirect)
        for message in use.cuts(active):
            warnings.warn(message, stacklevel=2)
        # An array that is None or empty has no tangent, but the kernel's code cannot know that.
        while active and (missing := {k for k, sources in use.flows.items() if k not in active and active & sources}):
            if use.indirect in missing:
                warnings.warn(f"the tangent stops at {use.labels[use.indirect]}, which holds no floats", stacklevel=2)
            active |= missing
        with self.outside():
            if active.isdisjoint(use.writes):
                call.run(plan) if self._outer is None else self._outer._launch(plan, call)
                return
            level = _level_of(use.kernel)
            records: TangentRecords = {}
            if reach is not None and use.indirect in active:
                records = self._link_structs(use, arrays, reach, tangents, level)
                active |= use.pointers
            kernel = derivatives.tangent_of(use.kernel, use.named(active), level)
            values = [*call.values, *(tangents[use.names.index(name)] for name in kernel.differentiated)]
            launch = functools.partial(call.launch, plan_of(kernel), values, call.stream)
            if records:
                indirect.run_with_tangents(records, launch)
            else:
                launch()

    def _link_structs(
        self, use: Use, arrays: Sequence[Any], reach: Reach, tangents: list[Any], level: int
    ) -> TangentRecords:
        """Give every struct that points to arrays a tangent that points to theirs. Returns those of the handles."""
        if reach.handles and level >= _MAX_LEVELS:
            raise GradientError(f"forward mode through a handle goes at most {_MAX_LEVELS} levels deep")
        direct = [k for k in use.pointers if arrays[k] is not None]
        structs = {a: self.tangent(a) for a in (*reach.structs, *(arrays[k] for k in direct))}
        for a, tangent in structs.items():
            indirect.point_at_tangents(reach, tangent, a, self._shadows.find)
        for k in direct:
            tangents[k] = structs[arrays[k]]
        records = {handle: {0: handle._record} | reach.tangent_records.get(handle, {}) for handle in reach.handles}
        return {
            handle: reach.tangent_records.get(handle, {})
            | {bits | 1 << level: self.tangent(record) for bits, record in own.items()}
            for handle, own in records.items()
        }

    def _copied(self, target: array, source: array, stream: Stream | None = None) -> None:
        with self.outside():
            if self._outer is not None:
                self._outer._copied(target, source, stream)
            if self._shadows.spread_to([target], [source], self._shadows.find):
                copy(self.tangent(target), self.tangent(source), stream=stream)
            elif (tangent := self._shadows.find(target)) is not None:
                tangent.zero_()

    def _adopt(self, tensor: Any, a: array) -> array | None:
        return None if self._outer is None else self._outer._adopt(tensor, a)

    def _follows(self, a: array) -> bool:
        return self._shadows.find(a) is not None or (self._outer is not None and self._outer._follows(a))

    def _left(self, a: array, is_shared: bool) -> None:
        if float_leaves(a.dtype) and self._shadows.find(a) is not None:
            warn_of_host_read(a)
        elif self._outer is not None:
            self._outer._left(a, is_shared)

    def _filled(self, target: array) -> None:
        with self.outside():
            if self._outer is not None:
                self._outer._filled(target)
            if (tangent := self._shadows.find(target)) is not None:
                tangent.zero_()

    def _record_operation(
        self,
        name: str,
        *,
        reads: Sequence[array],
        writes: Sequence[array] = (),
        accumulates: Sequence[array] = (),
        tangent: Callable[[Derivatives], Any] | None = None,
        **rest: Any,
    ) -> None:
        with self.outside():
            if self._outer is not None:
                self._outer._record_operation(
                    name, reads=reads, writes=writes, accumulates=accumulates, tangent=tangent, **rest
                )
            results, find = [*writes, *accumulates], self._shadows.find
            is_active = self._shadows.spread_to(results, reads, find)
            if tangent is not None and any(find(a) is not None for a in results):
                tangent(lambda a: self.tangent(a) if float_leaves(a.dtype) else None)
            elif is_active and any(float_leaves(a.dtype) for a in results):
                raise GradientError(f"{name} cannot be differentiated in forward mode")
            else:
                for a in writes:
                    if (own := find(a)) is not None:
                        own.zero_()

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        if self._outer is not None:
            self._outer.record_scope_begin(scope_name, metadata)

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        if self._outer is not None:
            self._outer.record_scope_end(remove_scope_if_empty)


def _level_of(kernel: Any) -> int:
    """How many times the kernel has been through forward mode already."""
    primal = getattr(kernel, "primal", None)
    return 0 if primal is None else isinstance(kernel, derivatives.Tangent) + _level_of(primal)
