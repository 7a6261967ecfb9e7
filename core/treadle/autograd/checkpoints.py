"""Long rollouts in little memory, by running each stretch again in the backward pass."""

import gc
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime.array import array
from treadle.runtime.creation import clone
from treadle.runtime.plan import Plan
from treadle.runtime.recording import Call, Derivatives, current_tape, paused, recorded_by
from treadle.tape import ShadowTape, Tape, arithmetic, indirect
from treadle.tape.swaps import holding, run_swapped
from treadle.tape.uses import use_of
from treadle.types import scalars

State = list[array]

_DRIFT = {scalars.float16: 3e-2, scalars.float32: 1e-3, scalars.float64: 1e-6}  # of the largest value, in one segment
_NOT_REPEATED = (
    "`step` gave other results when `checkpoint` ran it again, so the gradient is not that of the rollout; "
    "it must depend only on `number`, the state, and objects that stay as they are until `backward`"
)


def checkpoint(
    step: Callable[..., Any], state: array | Sequence[array], steps: int, *, segment: int | None = None
) -> Any:
    """Return the state after `steps` calls of `step(number, *state)`.

    On a tape, only the state at the start of each segment is kept, and `backward` runs one segment at a time again. So
    memory grows as the square root of `steps`, for one more forward pass.

    Args:
        step: Updates the state in place and returns None, or returns the next state. It may read other arrays, which
            get their gradients, but write only to the state and to arrays that it makes. It must do the same each time.
        state: An array or a list of arrays, which are not modified.
        segment: The steps between checkpoints. None means the square root of `steps`.
    """
    first = [state] if isinstance(state, array) else _checked(state, "`state`")
    if operator.index(steps) < 0 or (segment is not None and operator.index(segment) < 1):
        raise ValueError(f"steps={steps} must not be negative, and segment={segment} must be positive or None")
    if isinstance(tape := current_tape(), Tape):
        last = _Rollout(step, steps, segment or math.isqrt(steps) or 1).record(tape, first)
    else:
        last = _advance(step, [clone(a) for a in first], range(steps))
    return last[0] if isinstance(state, array) else last


def _checked(state: Any, what: str) -> State:
    if not isinstance(state, list | tuple) or not all(isinstance(a, array) for a in state):
        raise TypeError(f"{what} must be a Treadle array or a list of them, not {state!r}")
    return [*state]


def _advance(step: Callable[..., Any], state: State, numbers: range) -> State:
    for number in numbers:
        if (result := step(number, *state)) is not None:
            following = [result] if isinstance(result, array) else _checked(result, "the result of `step`")
            if len(following) != len(state):
                raise ValueError(f"`step` took {len(state)} arrays, but returned {len(following)}")
            state = following
    return state


def _copies(state: State) -> State:
    return [clone(a, requires_grad=False) for a in state]


def _is_repeat(a: array, first: array) -> bool:
    """Up to rounding, since atomics add in any order. A capture has no values to compare."""
    if a.dtype._scalar_ not in _DRIFT or a.device.is_capturing:
        return True
    if a.shape != first.shape:
        return False
    with np.errstate(all="ignore"):
        now, then = a._values(), first._values()
        scale = np.abs(then).max(initial=0, where=np.isfinite(then))
        return not (np.abs(now - then) > _DRIFT[a.dtype._scalar_] * scale).any()


class _Rollout:
    def __init__(self, step: Callable[..., Any], steps: int, segment: int) -> None:
        self._step = step
        self._segments = [range(start, min(start + segment, steps)) for start in range(0, steps, segment)]
        self._checkpoints: list[State] = []

    def record(self, tape: Tape, first: State) -> State:
        observer = _Observer(tape)
        with paused():
            last = self._run(observer, first)
            parameters = observer.survivors()
            for a in last:
                a.requires_grad = tape._wants_gradient_buffers and bool(arithmetic.float_leaves(a.dtype))

        def backward(gradient_of: Derivatives, *needed: array) -> None:
            # `step` reaches the parameters themselves, so nothing can stand in for those that were overwritten.
            swaps = (holding(a, values) for a, values in zip(parameters, needed, strict=True) if values is not a)
            run_swapped(swaps, lambda: self._reverse_all(first, last, gradient_of))

        reads = [*first, *parameters, *observer.differentiated()]
        tape._record_operation("checkpoint", reads=reads, writes=last, needs=parameters, backward=backward)
        return last

    def _run(self, observer: "_Observer", state: State) -> State:
        for numbers in self._segments:
            self._checkpoints.append(_copies(state))
            state = _copies(state)  # as in the backward pass, each segment starts with arrays that are apart
            with recorded_by(observer):
                state = _advance(self._step, state, numbers)
        self._checkpoints.append(_copies(state))
        return _copies(state)

    def _reverse_all(self, first: State, last: State, gradient_of: Derivatives) -> None:
        gradients = [gradient_of(a) for a in last]
        for segment in reversed(range(len(self._segments))):
            gradients = self._reverse(segment, gradients, gradient_of)
        for a, gradient in zip(first, gradients, strict=True):
            if gradient is not None and (sum_ := gradient_of(a)) is not None:
                arithmetic.apply(arithmetic.add_gradient, sum_, gradient)

    def _reverse(self, segment: int, seeds: list[Any], outer: Derivatives) -> list[Any]:
        """The gradients of the state at the start of a segment, from those at its end."""
        tape, numbers, state = ShadowTape(outer), self._segments[segment], _copies(self._checkpoints[segment])
        floats = [a for a in state if arithmetic.float_leaves(a.dtype)]
        for a in floats:
            tape.watch(a)
        with tape:
            end = _copies(_advance(self._step, state, numbers))
        if not all(map(_is_repeat, end, self._checkpoints[segment + 1])):
            warnings.warn(_NOT_REPEATED, stacklevel=2)
        tape.backward(grads={a: seed for a, seed in zip(end, seeds, strict=True) if seed is not None})
        return [tape.gradient(a) if a in floats else None for a in state]


class _Observer:
    """A recorder that keeps nothing alive. What outlives the rollout was therefore there before it, or was kept."""

    _wants_gradient_buffers = False

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._read: weakref.WeakKeyDictionary[array, None] = weakref.WeakKeyDictionary()  # roots, as is `_written`
        self._written: weakref.WeakKeyDictionary[array, str] = weakref.WeakKeyDictionary()
        self._with_gradients: weakref.WeakSet[array] = weakref.WeakSet()
        self._foreign: dict[Any, array] = {}  # a launch converts a tensor anew each time

    def _note(self, a: array, what: str, is_written: bool) -> None:
        root = a._root
        if (tensor := core.source_of(root)) is not None:
            root = self._foreign.setdefault(core.address_range(root), root)
            if a._grad is None and (shared := self._tape._adopt(tensor, a._root)) is not None:
                self._with_gradients.add(shared)
        if is_written:
            self._written.setdefault(root, what)
        else:
            self._read[root] = None
            if a._grad is not None:
                self._with_gradients.add(a)

    def survivors(self) -> list[array]:
        """The arrays that the steps only read. Raises if they wrote to any that cannot be thrown away."""
        if self._written:
            gc.collect()
        for what in [*self._written.values()][:1]:
            raise GradientError(
                f"`step` writes to {what}, which outlives the checkpoint, so running it again would not be harmless; "
                "make that array part of the state, or create it within `step`"
            )
        return [*self._read]

    def differentiated(self) -> list[array]:
        return [*self._with_gradients]

    def _launch(self, plan: Plan, call: Call) -> None:
        use = use_of(plan)
        arrays = use.arrays.of(call.values)
        for number, a in enumerate(arrays):
            if a is not None:
                self._note(a, use.labels[number], number in use.writes)
        if use.is_indirect:
            for a in indirect.Reach(use.arrays, call, arrays).arrays:
                self._note(a, use.labels[use.indirect], use.indirect in use.writes and a.writable)
        call.run(plan)

    def _left(self, a: array, is_shared: bool) -> None:
        """The backward pass hears of it, when it runs the step again."""

    def _copied(self, target: array, source: array, stream: Any = None) -> None:
        self._record_operation("a copy", reads=[source], writes=[target])

    def _adopt(self, tensor: Any, a: array) -> array | None:
        return self._tape._adopt(tensor, a)

    def _follows(self, a: array) -> bool:
        return self._tape._follows(a)

    def _filled(self, target: array) -> None:
        self._record_operation("a fill", reads=[], writes=[target])

    def _record_operation(
        self,
        name: str,
        *,
        reads: Sequence[array],
        writes: Sequence[array] = (),
        accumulates: Sequence[array] = (),
        needs: Sequence[array] = (),
        **derivatives: Any,
    ) -> None:
        for a in (*reads, *needs):
            self._note(a, name, is_written=False)
        for a in (*writes, *accumulates):
            self._note(a, f"the result of {name}", is_written=True)

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        """The rollout is one record, so it has no scopes."""

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """See `record_scope_begin`."""
