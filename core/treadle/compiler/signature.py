"""Where a kernel's parameters are in its argument block, and among its IR parameters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.frontend.function import Parameter
from treadle.ir.scalars import Number
from treadle.passes.facts import ArrayParameter
from treadle.types.arrays import ArrayType
from treadle.types.indirect import Indexed
from treadle.types.structs import is_struct_type, lay_out


class Signature:
    def __init__(self, parameters: Sequence[Parameter], layouts: Mapping[str, str] | None = None) -> None:
        """`layouts` maps each array that is addressed with another's shape and strides to that other."""
        self.offsets, self.size, _ = lay_out(parameter.type for parameter in parameters)
        self.leaves: list[tuple[Any, int]] = []
        self.arrays: dict[str, ArrayParameter] = {}  # by dotted name, fields of structs included
        self.array_types: dict[str, ArrayType] = {}
        for parameter, offset in zip(parameters, self.offsets, strict=True):
            for name, type_, array in _arrays_in(parameter.type, parameter.name, len(self.leaves)):
                self.arrays[name], self.array_types[name] = array, type_
            self.leaves += [(scalar, offset + at) for scalar, at in parameter.type._leaves_]
        self.leaf_offsets = [offset for _, offset in self.leaves]
        addressed = dict(self.arrays)
        for name, model in (layouts or {}).items():
            addressed[name] = replace(addressed[model], data=addressed[name].data)
        self.as_addressed = list(addressed.values())

    def decode(self, block: bytes) -> list[Number]:
        return [scalar.from_bytes(block, offset) for scalar, offset in self.leaves]

    def is_none(self, name: str, block: bytes) -> bool:
        """Whether the array called `name` was passed as None."""
        return name in self.arrays and not self.decode(block)[self.arrays[name].strides.stop + 1]

    def typical_arguments(self, extent: Sequence[int]) -> list[Number]:
        """Large, contiguous, separate arrays; and ones for every other leaf."""
        arguments: list[Number] = [scalar.convert(1) for scalar, _ in self.leaves]
        for number, array in enumerate(self.arrays.values(), 1):
            arguments[array.data], stride = number << 56, array.item_size
            for size, position in zip(array.shape[::-1], array.strides[::-1], strict=True):
                arguments[size], arguments[position] = 4 * max(extent), stride
                stride *= 4 * max(extent)
        return arguments


def _arrays_in(
    type_: Any, name: str, first_leaf: int, is_index_list: bool = False
) -> Iterator[tuple[str, ArrayType, ArrayParameter]]:
    if isinstance(type_, ArrayType):
        shape = range(first_leaf + 2, first_leaf + 2 + type_.ndim)
        strides = range(shape.stop, shape.stop + type_.ndim)
        yield name, type_, ArrayParameter(first_leaf, shape, strides, type_.dtype._size_, is_index_list)
    elif is_struct_type(type_):
        for field_name, field in type_._fields_.items():
            picks = issubclass(type_, Indexed) and field_name != "data"
            yield from _arrays_in(field.type, f"{name}.{field_name}", first_leaf + field.leaves.start, picks)
