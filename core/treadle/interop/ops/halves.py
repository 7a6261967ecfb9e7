"""Gradients of 16-bit floats. In its own type, a sum of ones stops growing at 2048, or for bfloat16 at 256."""

from treadle._native import core
from treadle.compiler.widening import half_inputs, widened, widened_type
from treadle.interop.ops.kernels import convert
from treadle.interop.ops.specs import scalars_of
from treadle.runtime.array import array
from treadle.runtime.creation import empty
from treadle.runtime.launch import launch
from treadle.runtime.plan import Plan, plan_of
from treadle.runtime.recording import Call
from treadle.tape import ShadowTape


class WideningTape(ShadowTape):
    """Where threads may read the same halves, it gives the launch a float32 copy, whose gradient is rounded once."""

    def _launch(self, plan: Plan, call: Call, runs: bool = True) -> None:
        if not (runs and (shared := self._shared_halves(plan, call))):
            return super()._launch(plan, call, runs)
        copies = [*map(_wide_copy, shared.values())]
        return call.launch(plan_of(widened(plan.kernel, tuple(shared))), [*call.values, *copies], call.stream)

    def _shared_halves(self, plan: Plan, call: Call) -> dict[str, array]:
        if not (private_axes := half_inputs(plan.kernel)):
            return {}
        arrays, axes = plan.arrays.of(call.values), {axis for axis, size in enumerate(call.extent) if size > 1}
        changing = {k for _, k in core.overlapping_pairs(arrays, plan.arrays.written)}
        return {
            name: a
            for k, (name, a) in enumerate(zip(plan.arrays.names, arrays, strict=True))
            if not axes <= private_axes.get(name, axes) and a is not None and k not in changing
            if a.size and self._gradient_of(a) is not None
        }


def _wide_copy(a: array) -> array:
    wide = empty(a.shape, widened_type(a.dtype), a.device)
    narrow = scalars_of(a)
    launch(convert, narrow.size, [narrow, scalars_of(wide)], device=a.device)
    return wide
