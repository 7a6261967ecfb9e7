"""`map`: its arguments, and broadcasting."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.frontend.function import Function, is_user_function
from treadle.frontend.kernel import Kernel
from treadle.frontend.map_kernel import Mapping, Operand
from treadle.runtime import elementwise, layout
from treadle.runtime.array import array
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.elementwise import ARRAYS
from treadle.runtime.layout import Shape
from treadle.runtime.map_cache import kernel_for
from treadle.runtime.tensor_rules import is_tensor
from treadle.runtime.tensors import followed, from_dlpack
from treadle.types import scalars
from treadle.types.annotations import annotations_of
from treadle.types.arrays import ArrayType
from treadle.types.describe import as_type, is_composite, type_of
from treadle.types.scalars import DataType

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


def map(
    func: Any,
    *inputs: Any,
    out: Any = None,
    return_kernel: bool = False,
    block_dim: int | None = None,
    device: DeviceLike = None,
) -> Any:
    """Call `func` on each element of some arrays, in one kernel, and return the array of its results.

    Args:
        func: A Treadle function, a built-in, a dtype to convert to, or a Python function or lambda in the kernel
            language. If it returns a tuple, the result is a list of arrays.
        inputs: Arrays of any kind and tensors, which broadcast as in NumPy, and values that go to every call. A plain
            number takes the type that it meets.
        out: The array, or list of arrays, to write to and return. It may overlap the inputs. New ones have a gradient
            if they hold floats and an input has one.
        return_kernel: Return the kernel, and run nothing. It takes the inputs, then the outputs.
        block_dim: As in `launch`.
        device: Where to run. None means the arrays' device.
    """
    if isinstance(func, Kernel) or not callable(func):
        raise TypeError(f"map takes a function first, not {'a kernel' if callable(func) else type(func).__name__}")
    values = [_input(func, position, value) for position, value in enumerate(inputs)]
    arrays: list[Any] = [value for value in values if isinstance(value, ARRAYS)]
    if not arrays:
        raise ValueError("map needs at least one array among its inputs")
    shape = _broadcast([each.shape for each in arrays])
    operands = tuple([_operand(value, shape) for value in values])

    if out is None:
        kernel = kernel_for(func, Mapping(len(shape), operands, None))
        if return_kernel:
            return kernel
        home = next((each.device for each in arrays if each.device.is_cuda), arrays[0].device)
        home = home if device is None else get_device(device)
        outputs = elementwise.new_outputs(kernel, shape, home, any(each.requires_grad for each in arrays))
        elementwise.run(kernel, values, outputs, (), device=home, block_dim=block_dim)
        return outputs if len(outputs) > 1 else outputs[0]

    outputs = _outputs(func, operands, out, shape)
    if return_kernel:
        return kernel_for(func, Mapping(len(shape), operands, tuple([each.__treadle_type__ for each in outputs])))
    gate = elementwise.gate_for(*arrays, *outputs)
    elementwise.write(func, operands, values, outputs, gate, device=device, block_dim=block_dim)
    return out


def is_operand(value: Any) -> bool:
    return isinstance(value, (array, DataType, *_NUMBERS)) or is_tensor(value)


def _input(func: Any, position: int, value: Any) -> Any:
    if isinstance(value, ARRAYS):
        elementwise.check_flat(value)
    elif not is_operand(value):
        raise TypeError(f"input {position} of map must be an array, a tensor or a value, not {type(value).__name__}")
    elif not isinstance(value, (DataType, *_NUMBERS)):
        try:
            return from_dlpack(value, _folded(func, position))  # which, unlike a launch, refuses to drop a gradient
        except (TypeError, ValueError, BufferError) as error:
            error.add_note(f"in input {position} of map")
            raise
    return value


def _folded(func: Any, position: int) -> Any:
    """The vector or matrix type that a parameter asks for, which a tensor's last axes then make."""
    definition = func.func if is_user_function(func) and len(func._overloads) == 1 else func
    if inspect.isfunction(definition) and not isinstance(definition, Function):
        with contextlib.suppress(LookupError, TypeError):
            name = list(inspect.signature(definition).parameters)[position]
            if is_composite(wanted := as_type(annotations_of(definition)[name])):
                return wanted
    return None


def _operand(value: Any, shape: Shape) -> Operand:
    if not isinstance(value, _NUMBERS) or isinstance(value, bool | np.bool_):
        return elementwise.operand_of(value, shape)
    if isinstance(value, float | np.floating):
        return Operand(type_of(value), literal=0.5)
    is_wide = isinstance(value, int) and not -(2**31) <= value < 2**31
    return Operand((scalars.int64 if value < 2**63 else scalars.uint64) if is_wide else type_of(value), literal=1)


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the shapes {' and '.join(str(each) for each in shapes)} cannot be broadcast") from None


def _outputs(func: Any, operands: tuple[Operand, ...], out: Any, shape: Shape) -> list[Any]:
    outputs = [*out] if isinstance(out, list | tuple) else [out]
    if not outputs:
        raise ValueError("`out` is empty; it needs an array for each result")
    for k, output in enumerate(outputs):
        what = f"`out[{k}]` of map" if len(outputs) > 1 else "`out` of map"
        if not isinstance(output, ARRAYS):
            results = kernel_for(func, Mapping(len(shape), operands, None)).outputs
            dtype = results[k].dtype if k < len(results) else Any
            outputs[k] = output = followed(output, ArrayType(dtype, Any), True, what)
        elementwise.check_flat(output)
        if isinstance(output, array) and not output.is_contiguous:
            layout.check_distinct(output.shape, output.strides, output.dtype._size_, what)
        if output.shape != shape:
            raise ValueError(f"the output has the shape {output.shape}, but the inputs broadcast to {shape}")
    return outputs
