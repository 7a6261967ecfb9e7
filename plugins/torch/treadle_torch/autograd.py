"""Ops under torch's autograd and `torch.func`. The module is the plugin's `AutogradAdapter`.

A call takes the cheapest of three routes that is right for it:

- Plain eager calls run the operator at once, inside `_Eager` if they need a gradient.
- Under `torch.func`, `_Composable` takes off one transform at a time.
- Whatever needs the dispatcher goes through `library`: tracers, dual tensors, and tensors without plain memory.

Each derivative or batch is another operator that starts again at `apply`, which is why every order works.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad

import treadle as tr
from treadle.interop import Operator, TensorSpec, snapshot
from treadle_torch import library, tracer
from treadle_torch.convert import exact_dtype
from treadle_torch.tickets import Ticketed

_NUMBERS = frozenset((float, int, bool, type(None)))
_empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # Inductor's, which takes a third of the time of `empty`


def wrap(operator: Operator) -> Callable[..., Sequence[Tensor]]:
    return functools.partial(apply, operator)


def wrap_traced(operator: Operator) -> tuple[Callable[..., Sequence[Tensor]], str]:
    from treadle_torch import dynamo  # which takes a second to import

    return dynamo.call, dynamo.hold(operator)


def allocator(spec: TensorSpec, device: tr.Device) -> Callable[[], Tensor]:
    dtype = exact_dtype(spec.dtype)
    if device.is_cuda:
        return functools.partial(torch.empty, spec.shape, dtype=dtype, device=str(device))
    strides, step = [], 1
    for size in reversed(spec.shape):
        strides.append(step)
        step *= max(size, 1)
    return functools.partial(_empty_on_cpu, tuple(spec.shape), tuple(reversed(strides)), dtype)


def apply(operator: Operator, *operands: Any) -> Sequence[Tensor]:
    if _are_functorch_transforms_active():
        return _Composable.apply(_watched(operator, operands), *operands)
    if not (_len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0):
        try:
            if not is_grad_enabled():
                return operator.run(*operands)
            if _any_requires_grad(*operands):
                return _apply_eager(operator.watched(), *_unwrapped(operands))
            return operator.watched().run(*operands)  # as something else that it reads may require a gradient
        except Exception:
            # Treadle refuses a tensor without plain memory before it runs anything. Asking first would cost more.
            if all(map(library.is_plain, operands)):
                raise
    return library.call(_watched(operator, operands) if is_grad_enabled() else operator, operands, _Composable.apply)


# Where Dynamo has given up on the caller, it would go on to compile each function that Treadle calls.
tracer.untraced(apply)
_frames = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(apply.__code__, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))


def _watched(operator: Operator, operands: Sequence[Any]) -> Any:
    if not (_len_torch_dispatch_stack() and library.is_recording_a_graph()):
        return operator.watched()
    if operator.watched() is not operator:
        library.results_of(operator, operands)  # after which it may know that it reads only its tensors
    return operator if operator.watched() is operator else Ticketed.of(operator)


def _unwrapped(operands: Sequence[Any]) -> list[Any]:
    """A tensor that outlives its transform, as with `torch.func.vjp`, is still in a wrapper that hides its graph."""
    return [unwrap_if_dead(each) if type(each) is Tensor else each for each in operands]


def _save(ctx: Any, operator: Operator, operands: Sequence[Any]) -> list[Tensor | None]:
    tensors, constants = [*operands], {}
    for k, each in enumerate(operands):
        if type(each) is Tensor:
            continue
        if type(each) in _NUMBERS:
            tensors[k], constants[k] = None, each
        elif not isinstance(each, Tensor):
            tensors[k], constants[k] = None, snapshot(each)
    ctx.call = operator, constants
    ctx.save_for_backward(*tensors)
    return tensors


def _saved(ctx: Any) -> tuple[Operator, list[Any]]:
    (operator, constants), operands = ctx.call, [*ctx.saved_tensors]
    for k in constants:
        operands[k] = constants[k]
    return operator, operands


def _gradients(ctx: Any, operator: Operator, operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
    gradients: list[Tensor | None] = [None] * (1 + len(operands))
    wrt = [k for k, is_needed in enumerate(ctx.needs_input_grad, -1) if is_needed]
    of = [k for k, each in enumerate(cotangents) if each is not None]
    if wrt and of:
        found = apply(operator.vjp(wrt, of), *operands, *[_dense(cotangents[k]) for k in of])
        for k, gradient in zip(wrt, found, strict=True):
            gradients[1 + k] = gradient
    return tuple(gradients)


def _dense(cotangent: Tensor) -> Tensor:
    return cotangent.to_dense() if cotangent.is_sparse else cotangent  # as a sparse embedding's is


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, *operands: Any) -> tuple[Tensor, ...]:
        _save(ctx, operator, operands)
        ctx.set_materialize_grads(False)
        return operator.run(*operands)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *_saved(ctx), cotangents)


# `Function.apply` adds to this only the care for `torch.func` that `apply` has taken.
_apply_eager = super(torch.autograd.Function, _Eager).apply


class _Composable(torch.autograd.Function):
    """`torch.func` needs `setup_context`, which makes a call several times dearer."""

    @staticmethod
    def forward(operator: Operator, *operands: Any) -> tuple[Tensor, ...]:
        if not (_len_torch_dispatch_stack() or _is_tracing()) and all(map(library.is_plain, operands)):
            return operator.run(*operands)
        with torch._C._AutoDispatchBelowAutograd():
            return library.call(operator, operands, _Composable.apply)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0], inputs[1:]))
        ctx.set_materialize_grads(False)
        ctx.floats = [k for k, result in enumerate(output) if result.is_floating_point()]
        ctx.mark_non_differentiable(*[result for result in output if not result.is_floating_point()])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, operands = _saved(ctx)
        return _gradients(ctx, operator, _unwrapped(operands), cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Tensor | None, ...]:
        # Forward mode is off in here, so outer levels would not see a torch function. They do see `apply`.
        operator, operands = _saved(ctx)
        wrt = [k for k, each in enumerate(tangents) if isinstance(each, Tensor) and each.is_floating_point()]
        known = {}
        if ctx.floats:
            found = apply(operator.jvp(wrt, ctx.floats), *operands, *[tangents[k] for k in wrt])
            known = dict(zip(ctx.floats, found, strict=True))
        return tuple(map(known.get, range(operator.result_count)))

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], operator: Operator, *operands: Any) -> tuple[Sequence[Tensor], int]:
        mapped = {k: axis for k, axis in enumerate(axes[1:]) if isinstance(axis, int)}
        moved = [each.movedim(mapped[k], 0) if k in mapped else each for k, each in enumerate(operands)]
        return apply(operator.batched(mapped), *moved), 0
