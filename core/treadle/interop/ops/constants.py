"""Operators that hold their constants, for frameworks whose graphs carry only tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.caching import cached_property
from treadle.interop.ops.objects import frozen, unstamped
from treadle.interop.ops.operator import Operator, Positions
from treadle.interop.ops.specs import TensorSpec
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.tensor_rules import is_tensor
from treadle.types import scalars
from treadle.types.describe import is_generic
from treadle.types.packing import pack
from treadle.types.scalars import DataType


class Fixed(Operator):
    def __init__(self, inner: Operator, constants: Mapping[int, Any]) -> None:
        super().__init__(inner.name, inner.operand_count - len(constants), inner.result_count, inner._primal)
        self.inner, self.constants = inner, constants
        self.free = [k for k in range(inner.operand_count) if k not in constants]
        self._key = inner, tuple((k, key_of(value)) for k, value in constants.items())
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        names = self.inner.operand_names
        return tuple(names[k] for k in self.free)

    def merged(self, operands: Sequence[Any]) -> list[Any]:
        self._check_count(operands)
        merged = list(operands)
        for k, value in self.constants.items():
            merged.insert(k, value)
        return merged

    def run(self, *operands: Any) -> tuple[Any, ...]:
        return self.inner.run(*self.merged(operands))

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return self.inner._results(self.merged(specs))

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        self.inner._execute(self.merged(specs), self.merged(operands), results, device)

    def _jvp(self, wrt: Positions, of: Positions) -> Operator:
        return Fixed(self.inner.jvp([self.free[k] for k in wrt], of), self.constants)

    def _vjp(self, wrt: Positions, of: Positions) -> Operator:
        return Fixed(self.inner.vjp([self.free[k] for k in wrt], of), self.constants)

    def _batched(self, mapped: Positions, summed: Positions) -> Operator:
        return Fixed(self.inner.batched([self.free[k] for k in mapped]), self.constants)


def fix(
    operator: Operator, operands: Sequence[Any], as_tensor: Callable[[Any], Any] | None
) -> tuple[Operator, list[Any]]:
    if isinstance(operator, Fixed):
        operands, operator = operator.merged(operands), operator.inner
    constants, tensors = {}, []
    for k, value in enumerate(operands):
        if is_tensor(value):
            tensors.append(value)
        elif (
            as_tensor
            and (floats := _floats(operator, k, value)) is not None
            and (made := as_tensor(floats)) is not None
        ):
            tensors.append(made)
        else:
            constants[k] = frozen(unstamped(value))
    return (Fixed(operator, constants) if constants else operator), tensors


def float_type(operator: Operator, position: int) -> Any:
    """Integers stay constants, as they bound loops and indices. A function may use any number in Python."""
    if isinstance(operator, Fixed):
        return float_type(operator.inner, operator.free[position])
    declaration = operator._primal.declaration
    if not declaration.is_kernel or position >= len(declaration.inputs):
        return None
    name = declaration.inputs[position]
    type_ = declaration.parameters[name].type
    if name in declaration.shaping or is_generic(type_) or type_._scalar_ not in scalars.FLOATS:
        return None
    return type_


def _floats(operator: Operator, position: int, value: Any) -> np.ndarray | None:
    if (type_ := float_type(operator, position)) is None:
        return None
    declaration = operator._primal.declaration
    what = declaration.what(declaration.inputs[position])
    return np.frombuffer(pack(type_, value, what), type_._numpy_).reshape(type_._shape_)


def key_of(value: Any) -> tuple[Any, ...]:
    if type(value) in (list, tuple):
        return type(value), *map(key_of, value)
    if (number := scalars.as_number(value)) is not None:
        return type(value), repr(number)  # which tells -0.0 from 0.0, and makes NaN equal to itself
    if isinstance(value, DataType):
        return type(value), bytes(value._bytes)  # type: ignore[attr-defined]
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"a constant of a compiled op must be hashable, and {type(value).__name__} is not") from None
    return type(value), value
