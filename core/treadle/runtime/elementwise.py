"""Launches the kernels of `map`, which also copy and fill indexed and Fabric arrays."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from treadle._native import core
from treadle.frontend.map_kernel import MapKernel, Mapping, Operand
from treadle.runtime import host_values, transfer
from treadle.runtime.arguments import MAX_EXTENT, launchable_parts
from treadle.runtime.array import array
from treadle.runtime.copying import copy, copy_all, kept_by, run_of
from treadle.runtime.creation import full
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.layout import Shape
from treadle.runtime.map_cache import kernel_for
from treadle.runtime.recording import current_tape
from treadle.runtime.streams import get_stream
from treadle.types.arrays import IndirectArray
from treadle.types.describe import is_indirect, type_of
from treadle.types.scalars import ID_TYPES

ARRAYS: Any = (array, IndirectArray)


def _byte_ranges(a: Any) -> list[tuple[int, int]]:
    return [core.address_range(a)] if isinstance(a, array) else a._byte_ranges()


def _long_runs(a: Any) -> Sequence[tuple[int, array]]:
    return () if isinstance(a, array) else a._long_runs()


def _can_copy_at_once(a: Any) -> bool:
    return not isinstance(a, array) and a._can_copy_at_once()


def _is_disturbed(source: Any, target: Any) -> bool:
    """Whether one thread's write to `target` may change what another reads of `source`."""
    starts_alike = isinstance(source, array) and isinstance(target, array) and source._address == target._address
    if starts_alike and (source.shape, source.strides) == (target.shape, target.strides):
        return False
    low, high = _byte_ranges(target)[0]
    return any(start < high and low < stop for start, stop in _byte_ranges(source))


def check_flat(a: Any) -> None:
    if len(a.shape) != a.ndim:
        raise TypeError(
            f"the elements of {type(a).__name__} are arrays of different lengths, which only a kernel can read or write"
        )


def operand_of(value: Any, shape: Shape) -> Operand:
    if not isinstance(value, ARRAYS):
        return Operand(type_of(value))
    own = value.shape
    if own == shape:
        return Operand(value.__treadle_type__)
    pairs = enumerate(zip(own, shape[len(shape) - len(own) :], strict=True))
    return Operand(value.__treadle_type__, tuple([axis for axis, (size, wanted) in pairs if size != wanted]))


def new_outputs(kernel: MapKernel, shape: Shape, device: Device, requires_grad: bool) -> list[array]:
    outputs = [array._new(each.dtype, shape, None, device, False, zeroed=False) for each in kernel.outputs]
    for output in outputs if requires_grad else ():
        output.requires_grad = any(scalar.is_float for scalar, _ in output.dtype._leaves_)
    return outputs


def run(kernel: MapKernel, inputs: Sequence[Any], outputs: Sequence[Any], masks: Sequence[array], **where: Any) -> None:
    shape, values = outputs[0].shape, [*inputs, *outputs, *masks]
    if outputs[0].size > MAX_EXTENT and all(isinstance(each, array) for each in values if isinstance(each, ARRAYS)):
        for part in launchable_parts(shape):
            parts = [_part_of(each, part, shape) for each in values]
            launch(kernel, parts[len(inputs)].shape, parts, **where)
    else:
        launch(kernel, shape, values, **where)
    for output in outputs:
        if output.dtype._scalar_ in (None, *ID_TYPES):
            output._hold([kept for source in inputs for kept in _kept_by(source)])


def _part_of(value: Any, part: tuple[slice, ...], shape: Shape) -> Any:
    """What a part of `shape` needs of a value that is broadcast to it."""
    if not isinstance(value, array) or not value.ndim:
        return value
    axes = zip(part[-value.ndim :], shape[-value.ndim :], value.shape, strict=True)
    return value[tuple([cut if size == wanted else slice(None) for cut, wanted, size in axes])]


def _kept_by(source: Any) -> list[Any]:
    return kept_by(source) if isinstance(source, ARRAYS) else host_values.held_by([source])


def _wait_for_host(*arrays: Any) -> None:
    """Unlike a launch, a copy or fill on the CPU waits for the queued work that uses its memory."""
    if arrays[0].device.is_cpu and get_stream(arrays[0].device)._is_immediate:
        for a in arrays:
            for part in [a] if isinstance(a, array) else [held for _, _, held in a._held_arrays()]:
                transfer.wait_for_host(part, only_shares=True)


def gathered(source: Any, requires_grad: bool) -> array:
    """A contiguous copy of an array of any kind, on its device."""
    check_flat(source)
    result = array._new(source.dtype, source.shape, None, source.device, False, zeroed=False)
    result.requires_grad = requires_grad
    if isinstance(source, array):
        copy(result, source)
    elif source._can_copy_at_once():
        source._copy_at_once(result, gathers=True)
    elif runs := source._long_runs():
        for start, items in runs:
            copy_all(run_of(result, start, items.size), items)
    else:
        _wait_for_host(source)
        run(kernel_for(None, Mapping(source.ndim, (Operand(type(source)),), None)), [source], [result], ())
    return result


def staged(source: Any) -> array:
    """A temporary copy, through which a tape can pass gradients."""
    return gathered(source, source.requires_grad and current_tape() is not None)


def _selections(a: Any) -> Sequence[Any]:
    return a._selections() if is_indirect(type(a)) and a.size else ()


def _with_safe_indices(target: Any) -> Any:
    """`target` with copies of any of its indices that lie in the memory that they are about to write."""
    exposed = [each.indices for each in _selections(target) if _is_disturbed(each.indices, target)]
    if not exposed:
        return target
    fields = {
        name: staged(part) if any(part is each for each in exposed) else part for name, part in vars(target).items()
    }
    return target._made(target.dtype, target.ndim, **fields)


def check_indices(*arrays: Any) -> None:
    """So that a bad index stops the work before anything is written."""
    for a in arrays:
        for selection in _selections(a):
            _index_kernels().check(selection)


def gate_for(*arrays: Any) -> array | None:
    """A queued stream goes on after a fault. There, check the indices, and give a bool to mask all writes with."""
    selections = [selection for a in arrays for selection in _selections(a)]
    if not selections or get_stream(selections[0].indices.device)._is_immediate:
        return None
    return _index_kernels().gate(selections)


def _as_masks(gate: array | None, shape: Shape) -> list[array]:
    """Of the first axis."""
    return [] if gate is None else [gate._view(gate.dtype, shape[:1], (0,))]


def write(
    function: Any,
    operands: Sequence[Operand],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    gate: array | None,
    **where: Any,
) -> None:
    """Map into existing arrays, as if every input were read first. Where an index repeats, its last value stays."""
    shape, types = outputs[0].shape, tuple([each.__treadle_type__ for each in outputs])
    if len(outputs) > 1 and any(isinstance(each, IndirectArray) for each in outputs):
        return _write_separately(function, operands, inputs, outputs, gate, **where)
    operands, inputs, outputs = list(operands), list(inputs), [_with_safe_indices(each) for each in outputs]
    for k, source in enumerate(inputs):
        if isinstance(source, ARRAYS) and any(_is_disturbed(source, target) for target in outputs):
            inputs[k] = staged(source)
            operands[k] = operands[k]._replace(type=inputs[k].__treadle_type__)
    selections, gates = _selections(outputs[0]), _as_masks(gate, shape)
    masked = tuple([each.axis for each in selections] + [0] * len(gates))
    kernel = kernel_for(function, Mapping(len(shape), tuple(operands), types, masked))
    if 0 in shape:
        return None
    if gate is None:
        check_indices(*inputs)
    masks = [_index_kernels().last_occurrences(each) for each in selections]
    return run(kernel, inputs, outputs, masks + gates, **where)


def _write_separately(
    function: Any,
    operands: Sequence[Operand],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    gate: array | None,
    **where: Any,
) -> None:
    """Each output has repeats of its own, so they cannot share the choice of which threads run."""
    shape, device = outputs[0].shape, outputs[0].device
    results = [array._new(each.dtype, shape, None, device, False, zeroed=False) for each in outputs]
    for result, output in zip(results, outputs, strict=True):
        result.requires_grad = output.requires_grad and current_tape() is not None
    write(function, operands, inputs, results, gate, **where)
    if gate is None:
        check_indices(*outputs)
    for output, result in zip(outputs, results, strict=True):
        move(output, result, gate)
        output._hold(kept_by(result))


def move(target: Any, source: Any, gate: array | None) -> None:
    """Copy between arrays of any kinds that have one shape and device, and whose elements have the same bits."""
    _wait_for_host(target, source)
    if source.dtype is not target.dtype:
        source = source if isinstance(source, array) else staged(source)
        source = source._view(target.dtype, source.shape, source.strides)
    if gate is not None or not _move_in_runs(target, source):
        write(None, [Operand(source.__treadle_type__)], [source], [target], gate)


def _move_in_runs(target: Any, source: Any) -> bool:
    """Do what `move` does without a kernel, if each side is made of few enough runs of elements."""
    if isinstance(target, array) and isinstance(source, array):
        copy_all(target, source)
    elif _can_copy_at_once(target):
        is_ready = isinstance(source, array) and source.is_contiguous and not _is_disturbed(source, target)
        target._copy_at_once(source if is_ready else staged(source), gathers=False)
    elif _can_copy_at_once(source):
        if isinstance(target, array) and target.is_contiguous and target.writable and not _is_disturbed(source, target):
            source._copy_at_once(target, gathers=True)
        else:
            move(target, staged(source), None)
    elif runs := _long_runs(target):
        source = source if isinstance(source, array) and not _is_disturbed(source, target) else staged(source)
        for start, items in runs:
            copy_all(items, run_of(source, start, items.size))
    elif isinstance(target, array) and (runs := _long_runs(source)) and not _is_disturbed(source, target):
        for start, items in runs:
            copy_all(run_of(target, start, items.size), items)
    else:
        return False
    return True


def fill(target: Any, element: Any) -> None:
    check_flat(target)
    if runs := target._long_runs():
        for _, items in runs:
            items.fill_(element)
        return
    if target._can_copy_at_once():
        target._copy_at_once(full(target.shape, element, target.dtype, target.device), gathers=False)
        return
    _wait_for_host(target)
    if not (gates := _as_masks(gate_for(target), target.shape)):
        check_indices(target)
    kernel = kernel_for(None, Mapping(target.ndim, (Operand(target.dtype),), (type(target),), (0,) * len(gates)))
    run(kernel, [element], [_with_safe_indices(target)], gates)


def _index_kernels() -> ModuleType:
    # Not at the top, since defining kernels reads their source, and few programs need these.
    from treadle.runtime import index_kernels

    return index_kernels
