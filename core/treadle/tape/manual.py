"""`launch(..., adjoint=True)`."""

from typing import Any

from treadle.errors import GradientError
from treadle.runtime.argument_arrays import array_in
from treadle.runtime.array import array
from treadle.runtime.plan import Plan
from treadle.runtime.recording import Call, paused
from treadle.runtime.shared_gradients import reattach
from treadle.runtime.streams import ScopedStream
from treadle.tape.journal import own_gradient
from treadle.tape.launches import LaunchRecord
from treadle.tape.sweep import Sweep, same_layout
from treadle.tape.uses import use_of


class _GivenGradients(LaunchRecord):
    __slots__ = ("given",)
    given: list[Any]

    def gradients(self) -> list[Any]:
        return self.given


class AdjointLauncher:
    """Takes a launch as a recorder would, and runs its adjoint instead. `gradients` are converted, by parameter."""

    def __init__(self, gradients: dict[int, Any]) -> None:
        self._gradients = gradients

    def _launch(self, plan: Plan, call: Call) -> None:
        use = use_of(plan)
        if not (use.kernel.module.options | use.kernel.options)["enable_backward"]:
            raise GradientError(f"kernel `{use.kernel.key}` has enable_backward=False, so it has no adjoint to launch")
        with paused(), ScopedStream(call.stream, sync_enter=False):
            record = _GivenGradients(use, call, use.arrays.of(call.values), own_gradient)
            arrays = [a for a in record.arrays if a is not None]
            reattach([*arrays, *(record.reach.floats if record.reach else ())])
            record.given = [self._gradient(record, number) for number in range(len(record.arrays))]
            sweep = Sweep(retains=any(a._retain_grad for a in arrays))
            record.backward(sweep)
            sweep.restore_retained()

    def _gradient(self, record: LaunchRecord, number: int) -> array | None:
        a, (index, field) = record.arrays[number], record.use.arrays.places[number]
        given = array_in(self._gradients.get(index), field)
        if a is None or given is None:
            return None if a is None else a._grad
        if not same_layout(a, given):
            raise ValueError(
                f"the adjoint of {record.use.labels[number]} must have its shape {a.shape} and strides {a.strides}, "
                f"not {given.shape} and {given.strides}"
            )
        return given
