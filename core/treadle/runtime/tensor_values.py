"""Plain arguments whose values are in an array: the traced and differentiable scalars of an op."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from treadle.compiler.indirection import reading_from_memory
from treadle.frontend.kernel import Kernel
from treadle.runtime.array import array
from treadle.runtime.creation import empty
from treadle.runtime.plan import instance_for
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import type_name

_Values: Any = ArrayType(Any)


def add(a: Any, b: Any, result: _Values) -> None:
    result[0] = a + b


def subtract(a: Any, b: Any, result: _Values) -> None:
    result[0] = a - b


def multiply(a: Any, b: Any, result: _Values) -> None:
    result[0] = a * b


def divide(a: Any, b: Any, result: _Values) -> None:
    result[0] = a / b


_kernel_of = functools.cache(Kernel)


def _arithmetic(body: Callable[..., None], is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: "TensorValue", other: Any) -> Any:
        from treadle.runtime.launch import launch  # which imports this module

        if self.dtype not in scalars.FLOATS:
            raise TypeError(f"{self._what}, and only floats of that kind take arithmetic outside a kernel")
        if not isinstance(other, TensorValue):
            if (number := scalars.as_number(other)) is None:
                return NotImplemented
            other = self.dtype(number)
        result = empty(1, self.dtype, self.stored.device, requires_grad=self.stored.requires_grad)
        result.requires_grad |= isinstance(other, TensorValue) and other.stored.requires_grad
        launch(_kernel_of(body), 1, [other, self, result] if is_reflected else [self, other, result])
        return TensorValue(self.name, result, self.dtype)

    return apply


class TensorValue:
    """What an op's function gets for a number or vector that was passed as a tensor. `launch` takes it as a `dtype`."""

    def __init__(self, name: str, stored: array, dtype: Any) -> None:
        self.name, self.stored, self.dtype = name, stored, dtype

    __add__, __radd__ = _arithmetic(add), _arithmetic(add, True)
    __sub__, __rsub__ = _arithmetic(subtract), _arithmetic(subtract, True)
    __mul__, __rmul__ = _arithmetic(multiply), _arithmetic(multiply, True)
    __truediv__, __rtruediv__ = _arithmetic(divide), _arithmetic(divide, True)

    def __neg__(self) -> Any:
        return self * -1

    @property
    def _what(self) -> str:
        return f"`{self.name}` was passed to the op as a tensor"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self._what}, so only kernels can read it: give it to `launch`, or call the op with a Python number "
            "(under `jax.jit`, a static argument)"
        )

    __bool__ = __int__ = __float__ = __index__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<{type_name(self.dtype)} `{self.name}`, in a tensor>"


def with_tensor_values(kernel: Kernel, values: list[Any]) -> tuple[Kernel, list[Any]]:
    """The kernel and arguments for a launch that was given some `TensorValue`."""
    if kernel.is_generic:
        kernel, _ = instance_for(kernel, [each.dtype() if type(each) is TensorValue else each for each in values])
    stored = {}
    for parameter, value in zip(kernel.parameters, values, strict=True):
        if type(value) is TensorValue:
            if not can_be_read_as(value.dtype, parameter.type):
                what = f"argument `{parameter.name}` of kernel `{kernel.key}`"
                raise TypeError(f"{what} must be {type_name(parameter.type)}, not {type_name(value.dtype)}")
            stored[parameter.name] = value.stored.dtype
    return reading_from_memory(kernel, stored), [each.stored if type(each) is TensorValue else each for each in values]


def can_be_read_as(stored: Any, wanted: Any) -> bool:
    """Whether a value converts as a Python number would: floats round, and never become integers."""
    if stored is wanted or not stored._scalar_ or not wanted._scalar_ or stored._shape_ != wanted._shape_:
        return stored is wanted
    if wanted._scalar_ is scalars.bool:
        return stored._scalar_ is scalars.bool
    return wanted._scalar_ in scalars.FLOATS or stored._scalar_ not in scalars.FLOATS
