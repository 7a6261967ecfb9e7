"""Running an operator at once, through its Python body."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle._native import core
from treadle.interop.ops.frameworks import TREADLE, Framework, common_framework
from treadle.interop.ops.objects import arrays_of, settle, unstamped
from treadle.interop.ops.specs import TensorSpec, flat_zeros, size_of
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.device import Device, ScopedDevice, get_device
from treadle.runtime.handles import Handle
from treadle.runtime.recording import paused
from treadle.runtime.streams import ScopedStream
from treadle.runtime.tensor_rules import is_tensor, materialised
from treadle.runtime.tensor_values import TensorValue
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK

if TYPE_CHECKING:
    from treadle.interop.ops.operator import Operator


def imported(operator: "Operator", operands: Sequence[Any]) -> tuple[Framework, list[Any], list[Any]]:
    """Whose the tensors are, then the operands with a spec for each tensor, and with an array."""
    operator._check_count(operands)
    name, names = operator._primal.name, operator.operand_names
    operands = [each.stored if type(each) is TensorValue else unstamped(each) for each in operands]
    tensors = {k: each for k, each in enumerate(operands) if is_tensor(each)}
    framework = common_framework(name, ((names[k], tensor) for k, tensor in tensors.items()))
    specs, values = list(operands), list(operands)
    with paused():
        for k, tensor in tensors.items():
            specs[k], values[k] = _imported(tensor, framework, f"argument `{names[k]}` of op `{name}`")
    return framework, specs, values


def run(operator: "Operator", operands: Sequence[Any]) -> tuple[Any, ...]:
    framework, specs, values = imported(operator, operands)
    device = common_device(operator, values) or get_device()
    if framework is TREADLE:
        return _run_on_arrays(operator, specs, values, device)
    stream = framework.stream(device)
    if device.is_cpu and stream.is_capturing:
        raise RuntimeError(f"op `{operator.name}` returns finished {framework.name} tensors, so it cannot be captured")
    with paused(), ScopedStream(stream, sync_enter=any(isinstance(each, Handle) for each in values)):
        results = _run_on_tensors(operator, specs, values, device, framework, next(filter(is_tensor, operands)))
    settle(operands)
    return results


def _imported(tensor: Any, framework: Framework, what: str) -> tuple[TensorSpec, array]:
    if framework is TREADLE:
        return TensorSpec(tensor.shape, tensor.dtype), tensor
    shape = tuple(tensor.shape) if getattr(tensor, "ndim", 0) > MAX_RANK else None
    try:
        tensor = materialised(tensor if shape is None else tensor.reshape([-1]))
        # Without an adapter, the converter has to say whether a gradient would be lost.
        a = core.as_array(tensor, None, -1, False) if framework.adapter else core.import_tensor(tensor, None)
    except (TypeError, ValueError, BufferError) as error:
        kind = next(kind for kind in (TypeError, ValueError, BufferError) if isinstance(error, kind))
        raise kind(f"{what}: {error}") from None
    return TensorSpec(a.shape if shape is None else shape, a.dtype), a


def common_device(operator: "Operator", values: Sequence[Any]) -> Device | None:
    named = zip(operator.operand_names, values, strict=True)
    placed = [(name, each.device) for name, each in named if isinstance(each, array | Handle)]
    for name, device in placed:
        if device is not placed[0][1]:
            raise RuntimeError(
                f"op `{operator._primal.name}` runs on one device, but `{placed[0][0]}` is on {placed[0][1]} and "
                f"`{name}` on {device}; move one of them"
            )
    return placed[0][1] if placed else None


def _run_on_arrays(operator: "Operator", specs: list[Any], values: list[Any], device: Device) -> tuple[Any, ...]:
    """This is plain work, which the current tape records and the current stream queues or captures."""
    is_active = any(a.requires_grad for value in values for a in arrays_of(value))
    results = tuple(
        zeros(shape, dtype, device, requires_grad=is_active and dtype._scalar_ in scalars.FLOATS)
        for shape, dtype in operator._results(specs)
    )
    with ScopedDevice(device):
        operator._execute(specs, values, results, device)
    return results


def _run_on_tensors(
    operator: "Operator", specs: list[Any], values: list[Any], device: Device, framework: Framework, like: Any
) -> tuple[Any, ...]:
    wanted = operator.results(*specs)
    makers = [framework.allocator(spec, device) for spec in wanted]
    tensors = [make() if make else None for make in makers]
    results = [
        flat_zeros(spec, device) if tensor is None else _cleared(tensor, spec)
        for tensor, spec in zip(tensors, wanted, strict=True)
    ]
    operator._execute(specs, values, results, device)
    return tuple(
        _converted(result, spec, framework, like) if tensor is None else tensor
        for tensor, result, spec in zip(tensors, results, wanted, strict=True)
    )


def _cleared(tensor: Any, spec: TensorSpec) -> array:
    a = core.as_array(tensor.reshape([-1]) if len(spec.shape) > MAX_RANK else tensor, spec.dtype, -1, True)
    if a.size != size_of(spec) or not a.is_contiguous:
        raise ValueError(f"an adapter's allocator must make a contiguous tensor of shape {spec.shape}")
    a.zero_()
    return a


def _converted(result: array, spec: TensorSpec, framework: Framework, like: Any) -> Any:
    if len(spec.shape) > MAX_RANK:
        return framework.convert(result, like).reshape(list(spec.shape))
    return framework.convert(result.reshape(spec.shape), like)
