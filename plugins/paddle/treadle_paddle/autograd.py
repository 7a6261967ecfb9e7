"""Ops as a `PyLayer`. The module is the plugin's `AutogradAdapter`.

A derivative is another operator that starts again at `apply`, which is why every order works.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import _has_grad, eval_frame_skip_file_prefix

import treadle as tr
from treadle.interop import Operator, TensorSpec, snapshot
from treadle_paddle.convert import dtype_from_paddle, dtype_to_paddle
from treadle_paddle.spent import Sentry
from treadle_paddle.tracer import untraced

_FLOATS = frozenset((paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64))
_SLICEABLE = _FLOATS | {paddle.bool, paddle.int32, paddle.int64}
_COMPARED_BYTES, _SAMPLE_SIZE = 1 << 14, 256
_HAS_GPUS = paddle.is_compiled_with_cuda()
_UNCOPIED = (Tensor, float, int)

# `to_static` breaks its graph at an op, and would go on to translate each of the functions that it then meets.
eval_frame_skip_file_prefix(tuple(os.path.dirname(file) + os.sep for file in (tr.__file__, __file__)))


def wrap(operator: Operator) -> Callable[..., Sequence[Tensor]]:
    return functools.partial(_apply_untraced, operator)


def allocator(spec: TensorSpec, device: tr.Device) -> Callable[[], Tensor] | None:
    dtype = dtype_to_paddle(spec.dtype)
    if dtype_from_paddle(dtype) is not spec.dtype:  # only `to_paddle` can make the wider unsigned tensors
        return None
    place = paddle.CUDAPlace(device.ordinal) if device.is_cuda else paddle.CPUPlace()
    return functools.partial(paddle._C_ops.empty, list(spec.shape), dtype, place)


def apply(operator: Operator, *operands: Any) -> Sequence[Tensor]:
    if not _has_grad():
        return operator.run(*operands)
    operator = operator.watched()
    wrt = [k for k, each in enumerate(operands) if isinstance(each, Tensor) and not each.stop_gradient]
    if not wrt:
        return operator.run(*operands)
    call = _Call(operator, operands, wrt)
    # Given several arguments, `paddle.grad` would demand None for those it does not need, without saying which.
    results = _Layer.apply(call, [operands[k] for k in wrt])
    if call.floats:
        Sentry(results[call.floats[0]], call, operator.name)
    return results


# Nor must `to_static` translate the function of an op, or the libraries that compile a kernel.
_apply_untraced = untraced(apply)


class _Call:
    """What a backward pass needs. It lives for as long as Paddle keeps the layer's context."""

    __slots__ = ("__weakref__", "floats", "operands", "operator", "states", "wrt")

    def __init__(self, operator: Operator, operands: Sequence[Any], wrt: list[int]) -> None:
        self.operator, self.wrt = operator, wrt
        self.operands = [each if isinstance(each, _UNCOPIED) else snapshot(each) for each in operands]
        self.states: dict[int, tuple[int, bytes]] = {}  # of the tensors
        self.floats: list[int] = []  # among the results

    def run(self) -> tuple[Tensor, ...]:
        results = self.operator.run(*self.operands)
        self.states = {k: _state_of(each) for k, each in enumerate(self.operands) if isinstance(each, Tensor)}
        self.floats = [k for k, result in enumerate(results) if result.dtype in _FLOATS]
        return results

    def check_unchanged(self) -> None:
        for k, state in self.states.items():
            if _state_of(self.operands[k]) != state:
                raise tr.GradientError(
                    f"`{self.operator.operand_names[k]}` of op `{self.operator.name}` was modified in place after the "
                    "call, and the gradient needs it as it was; modify a `clone()`, or call `backward` first"
                )


def _state_of(t: Tensor) -> tuple[int, bytes]:
    """The version, and values that would show what that misses: `set_value`, `copy_` and an optimiser's step.

    Those write to the whole tensor, so a sample of a large one will do. Reading from a GPU would wait for it.
    """
    if _HAS_GPUS and not t.place.is_cpu_place():
        return t.inplace_version, b""
    sample = t if t._holder_size() <= _COMPARED_BYTES else _sample_of(t)
    return t.inplace_version, sample.numpy().tobytes()


def _sample_of(t: Tensor) -> Tensor:
    if t.dtype not in _SLICEABLE:
        return paddle.empty([0])
    step = 6 * (t._numel() // (6 * _SAMPLE_SIZE)) + 1  # which meets every component of a vector
    return t.detach().flatten()[::step].contiguous()


class _Layer(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: _Call, _: list[Tensor]) -> tuple[Tensor, ...]:
        results = call.run()
        ctx.call = call
        ctx.materialize_grads = False
        if len(call.floats) < len(results):
            ctx.mark_non_differentiable(*[result for result in results if result.dtype not in _FLOATS])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[list[Tensor | None]]:
        call = ctx.call
        call.check_unchanged()
        of = [k for k in call.floats if cotangents[k] is not None]
        if not of:
            return ([None] * len(call.wrt),)
        return ([*_apply_untraced(call.operator.vjp(call.wrt, of), *call.operands, *[cotangents[k] for k in of])],)
