"""What an expression evaluates to: a `Typed` value, a literal, a tuple of these, or any other Python object."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.frontend.diagnostics import Problem
from treadle.ir.nodes import Value, const
from treadle.ir.scalars import PTR
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import as_type, is_composite, is_indirect, type_name
from treadle.types.packing import held_arrays, pack, unpack_plain
from treadle.types.scalars import DataType

NO_ORIGINS: frozenset[Hashable] = frozenset()


class Typed:
    """A scalar, composite, struct or array, as one IR value for each of its type's leaves.

    Only a scalar that came from literals alone has `origins`; `literals.py` explains them.
    """

    __slots__ = ("leaves", "origins", "type")

    def __init__(self, type: Any, leaves: Sequence[Value], origins: frozenset[Hashable] = NO_ORIGINS) -> None:
        self.type = type
        self.leaves = tuple(leaves)
        self.origins = origins

    @property
    def leaf(self) -> Value:
        return self.leaves[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type._shape_

    def field(self, name: str) -> "Typed":
        """A field of a struct."""
        field = self.type._fields_[name]
        return Typed(field.type, self.leaves[field.leaves.start : field.leaves.stop])

    def components(self) -> list["Typed"]:
        return [Typed(self.type._scalar_, (leaf,)) for leaf in self.leaves]


class ThreadIndex(Typed):
    """The result of `tid()`: the leading index, or one index for each name that it is unpacked into."""

    __slots__ = ()


@dataclass(frozen=True)
class Range:
    start: Any
    stop: Any
    step: Any
    backwards: bool = False


def is_literal(value: Any) -> bool:
    return type(value) in (int, float, bool)


def is_scalar(value: Any) -> bool:
    return is_literal(value) or (isinstance(value, Typed) and value.type._scalar_ is value.type)


def is_composite_value(value: Any) -> bool:
    return isinstance(value, Typed) and is_composite(value.type)


def is_array(value: Any) -> bool:
    return isinstance(value, Typed) and isinstance(value.type, ArrayType)


def is_indirect_array(value: Any) -> bool:
    return isinstance(value, Typed) and is_indirect(value.type)


def presence(array: Typed) -> Value:
    """Whether an array of any kind is not None. An indirect one goes by the first array among its fields."""
    type_ = array.type
    while is_indirect(type_):
        type_ = next(iter(type_._fields_.values())).type
    return array.leaves[len(type_._leaves_) - 1]


def constant_of(value: Any) -> Any:
    """The number in a literal or a constant scalar, or None."""
    if is_literal(value):
        return value
    return value.leaf.const if is_scalar(value) else None


def constant_int(value: Any, what: str) -> int:
    number = constant_of(value)
    if type(number) is not int:
        raise Problem(f"{what} must be an integer that is known at compile time, not {describe(value)}")
    return number


def zero(type_: Any) -> Typed:
    return Typed(type_, [const(scalar, 0) for scalar, _ in type_._leaves_])


def describe(value: Any) -> str:
    if isinstance(value, Typed):
        return type_name(value.type)
    if is_literal(value):
        return f"the {type(value).__name__} {value!r}"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, type):
        return f"the type {value.__name__}"
    if isinstance(value, str):
        return f"the string {value!r}"
    if callable(value) and hasattr(value, "__name__"):
        return f"the function `{value.__name__}`"
    return "None" if value is None else f"a {type(value).__name__}"


def is_outer_array(captured: Any) -> bool:
    """Whether a Python object is an array of Treadle's or of another library."""
    return hasattr(type(captured), "__dlpack__")


def adopt(captured: Any, name: str) -> Any:
    """A Python object that a kernel refers to as `name`, frozen as it is now."""
    if isinstance(captured, type) or is_literal(captured):
        return captured
    if isinstance(captured, enum.Enum):
        return adopt(captured.value, name)
    if isinstance(captured, DataType):
        if held_arrays(captured):
            raise Problem(f"`{name}` holds arrays, so it cannot be captured; pass it as an argument")
        type_ = as_type(type(captured))
        data = pack(type_, captured, name)
        return Typed(type_, [const(scalar, scalar.from_bytes(data, offset)) for scalar, offset in type_._leaves_])
    if (number := scalars.as_number(captured)) is not None:
        return number
    if is_outer_array(captured):
        raise Problem(f"`{name}` is an array, so it cannot be captured; pass it as an argument")
    if type(captured) in (tuple, list):
        return tuple(adopt(item, name) for item in captured)
    return captured


def python_value(value: Typed) -> Any:
    """The Python object for a value whose leaves are all constant, or None."""
    if any(leaf.const is None or leaf.type is PTR for leaf in value.leaves):
        return None
    data = bytearray(value.type._size_)
    for leaf, (scalar, offset) in zip(value.leaves, value.type._leaves_, strict=True):
        data[offset : offset + scalar.size] = scalar.to_bytes(leaf.const)
    return unpack_plain(value.type, data)


@dataclass(frozen=True)
class Known:
    """In an outline, an object that is known at compile time."""

    value: Any
    kind: type  # keeps 1, 1.0 and True apart


def outline(value: Any) -> Any:
    """`value` without its leaves: what a function is specialised on."""
    if isinstance(value, Typed):
        return value.type
    return tuple(map(outline, value)) if type(value) is tuple else Known(value, type(value))


def leaves_of(value: Any) -> list[Value]:
    if isinstance(value, Typed):
        return list(value.leaves)
    return [leaf for item in value for leaf in leaves_of(item)] if type(value) is tuple else []


def with_leaves(value: Any, leaves: Iterator[Value]) -> Any:
    """`value` with its leaves taken in order from `leaves`."""
    if isinstance(value, Typed):
        return Typed(value.type, [next(leaves) for _ in value.leaves], value.origins)
    return tuple([with_leaves(item, leaves) for item in value]) if type(value) is tuple else value
