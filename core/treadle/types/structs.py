"""`@struct`: named fields laid out as a C struct."""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar, overload

import numpy as np

from treadle.types import arrays
from treadle.types.annotations import annotations_of
from treadle.types.arrays import ArrayType, FixedArrayType
from treadle.types.describe import accepts, as_type, is_array_type, is_composite, is_generic, type_name
from treadle.types.packing import pack, unpack_plain
from treadle.types.scalars import DataType, Identified

_Class = TypeVar("_Class", bound=type)
_OBJECTS = "<objects>"  # in an instance's dict: by field, the objects whose IDs it holds. Copies share it.

# An array field in a NumPy view of structs.
_DESCRIPTOR = np.dtype(
    {
        "names": ["data", "grad", "shape", "strides", "writable", "present"],
        "formats": ["u8", "u8", "4i8", "4i8", "?", "?"],
        "offsets": [arrays.DATA, arrays.GRAD, arrays.SHAPE, arrays.STRIDES, arrays.WRITABLE, arrays.PRESENT],
        "itemsize": arrays.DESCRIPTOR_SIZE,
    }
)


def lay_out(types: Iterable[Any]) -> tuple[list[int], int, int]:
    """The offset of each member of a C struct, then its size and alignment."""
    offsets, end, alignment = [], 0, 1
    for member in types:
        offsets.append(end + -end % member._alignment_)
        end = offsets[-1] + member._size_
        alignment = max(alignment, member._alignment_)
    return offsets, end + -end % alignment, alignment


@dataclass(frozen=True)
class Field:
    label: str
    type: Any
    offset: int
    leaves: range  # its place among the struct's leaves


class _Fields:
    """Read from a class or an instance. Unlike a property, it gives way to a field of the same name."""

    def __get__(self, instance: Any, owner: Any) -> dict[str, Field]:
        return dict(owner._fields_)


_SHADOWABLE = ("to", "vars")  # too useful as the names of fields to be reserved


class Struct(DataType):
    """Fields start at zero or their default. Values in it are live: `s.position.x = 1.0` changes `s`."""

    _fields_: ClassVar[dict[str, Field]]
    _defaults_: ClassVar[dict[str, Any]]

    vars = _Fields()  # by name, each with its `label`, `type` and byte `offset`

    def __new__(cls, *values: Any, **named: Any) -> Self:
        """Every field gets a value here, since a user's own `__init__` may leave some out."""
        self = object.__new__(cls)
        vars(self).update({name: _initial(field.type) for name, field in cls._fields_.items()})
        for name, value in cls._defaults_.items():
            setattr(self, name, copy.copy(value) if isinstance(value, Struct) else value)
        return self

    def __init__(self, *values: Any, **named: Any) -> None:
        for name, value in field_arguments(type(self), values, named).items():
            setattr(self, name, value)

    def __copy__(self) -> Self:
        """As an assignment in a kernel does, this copies values at any depth and shares arrays."""
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, DataType) else value
        return twin

    @classmethod
    def _from_bytes(cls, data: bytes | bytearray) -> Self:
        instance = object.__new__(cls)
        for name, field in cls._fields_.items():
            piece = data[field.offset : field.offset + field.type._size_]
            vars(instance)[name] = None if is_array_type(field.type) else unpack_plain(field.type, piece)
        return instance

    @property
    def _bytes(self) -> bytearray:
        data = bytearray(self._size_)
        for name, field in self._fields_.items():
            value = vars(self)[name]
            if value is not None:
                is_plain_array = isinstance(field.type, ArrayType)
                packed = value.__treadle_descriptor__() if is_plain_array else pack(field.type, value, name)
                data[field.offset : field.offset + field.type._size_] = packed
        return data

    def _held_arrays(self) -> list[tuple[int, str, Any]]:
        held = []
        for name, field in self._fields_.items():
            value = vars(self)[name]
            if isinstance(value, Struct):
                held += [(field.offset + at, f"{name}.{path}", array) for at, path, array in value._held_arrays()]
            elif isinstance(field.type, ArrayType) and value is not None:
                held.append((field.offset, name, value))
        return held

    def _held_objects(self) -> list[Identified]:
        inner = [held for value in vars(self).values() if isinstance(value, Struct) for held in value._held_objects()]
        return [*vars(self).get(_OBJECTS, {}).values(), *inner]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._fields_:
            raise AttributeError(f"struct `{type(self).__name__}` has no field `{name}`")
        wanted, what = self._fields_[name].type, f"field `{name}` of struct `{type(self).__name__}`"
        if is_array_type(wanted):
            given = getattr(value, "__treadle_type__", type(value))
            if value is not None and not accepts(wanted, given):
                is_foreign = hasattr(value, "__dlpack__") and not hasattr(value, "__treadle_type__")
                remedy = "; `from_dlpack`, `from_torch` and their kin share a tensor's memory" * is_foreign
                raise TypeError(f"{what} must be {wanted}, not {type_name(given)}{remedy}")
        elif issubclass(wanted, Struct):
            if not isinstance(value, Struct) or value._canonical_ is not wanted:
                raise TypeError(f"{what} must be {wanted.__name__}, not {type(value).__name__}")
        else:
            given, value = value, unpack_plain(wanted, pack(wanted, value, what))
            if isinstance(given, Identified) or name in vars(self).get(_OBJECTS, ()):
                others = {field: held for field, held in vars(self).get(_OBJECTS, {}).items() if field != name}
                vars(self)[_OBJECTS] = others | {name: given} if isinstance(given, Identified) else others
        vars(self)[name] = value

    def to(self, device: Any) -> Self:
        """A copy whose arrays, at any depth, are on `device`. Those that are there already are shared."""
        return self._with_arrays_on(device)

    def _with_arrays_on(self, device: Any) -> Self:
        twin = copy.copy(self)
        for name, field in self._fields_.items():
            if isinstance(value := vars(self)[name], Struct):
                vars(twin)[name] = value._with_arrays_on(device)
            elif isinstance(field.type, ArrayType) and value is not None:
                vars(twin)[name] = value.to(device)
        return twin

    def __ctype__(self) -> Self:
        """What the ctype setters of a `Launch` take."""
        return self

    def numpy_value(self) -> np.void:
        """This struct as a NumPy record."""
        return np.frombuffer(self._bytes, self._numpy_)[0]

    @classmethod
    def numpy_dtype(cls) -> np.dtype:
        """The NumPy structured dtype with this layout."""
        return cls._numpy_

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={vars(self)[name]!r}' for name in self._fields_)})"


def _initial(type_: Any) -> Any:
    if is_array_type(type_):
        return None
    return type_() if is_struct_type(type_) else unpack_plain(type_, bytes(type_._size_))


def field_arguments(cls: Any, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The fields that a constructor call sets, in Python or in a kernel."""
    if len(values) > len(cls._fields_):
        raise TypeError(f"struct `{cls.__name__}` has {len(cls._fields_)} fields, but got {len(values)} values")
    given = dict(zip(cls._fields_, values, strict=False))
    for name in named:
        if name in given or name not in cls._fields_:
            raise TypeError(f"{cls.__name__}() got an unexpected or repeated field `{name}`")
    return given | named


def is_struct_type(type_: Any) -> bool:
    return isinstance(type_, type) and issubclass(type_, Struct)


@overload
def struct(c: _Class, *, module: Any = None) -> _Class: ...
@overload
def struct(c: None = None, *, module: Any = None) -> Callable[[_Class], _Class]: ...
def struct(c: Any = None, *, module: Any = None) -> Any:
    """Make a class of annotated fields a type for kernel arguments, results, variables and array elements."""
    if c is None:
        return struct
    if not isinstance(c, type):
        raise TypeError(f"@struct decorates a class, not {type(c).__name__}")
    types = _field_types(c)
    cls: Any = type(c.__name__, (c,) if issubclass(c, Struct) else (c, Struct), {"__doc__": c.__doc__})
    cls.__module__, cls.__qualname__ = c.__module__, c.__qualname__
    cls.__annotations__ = inspect.get_annotations(c)
    return set_fields(cls, types, {name: getattr(c, name) for name in types if _has_default(c, name)})


def _has_default(c: type, name: str) -> bool:
    return any(name in vars(base) for base in c.__mro__ if base is not Struct)


def set_fields(cls: Any, types: dict[str, Any], defaults: dict[str, Any] | None = None) -> Any:
    """Make a subclass of `Struct` the type with these fields."""
    offsets, size, alignment = lay_out(types.values())
    fields: dict[str, Field] = {}
    leaves: list[Any] = []
    for (name, type_), offset in zip(types.items(), offsets, strict=True):
        fields[name] = Field(name, type_, offset, range(len(leaves), len(leaves) + len(type_._leaves_)))
        leaves += [(scalar, offset + at) for scalar, at in type_._leaves_]
    formats = [_numpy_format(type_) for type_ in types.values()]
    cls._canonical_, cls._fields_, cls._leaves_ = cls, fields, tuple(leaves)
    cls._defaults_ = defaults or {}
    cls._size_, cls._alignment_ = size, alignment
    cls._numpy_ = np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size})
    return cls


def _field_types(c: type) -> dict[str, Any]:
    types = {name: field.type for name, field in getattr(c, "_fields_", {}).items()}
    for name, annotation in annotations_of(c).items():
        what = f"field `{name}` of struct `{c.__name__}`"
        if hasattr(Struct, name) and name not in _SHADOWABLE:
            raise TypeError(f"{what} has a name that structs reserve")
        try:
            types[name] = as_type(annotation)
        except TypeError as error:
            raise TypeError(f"{what}: {error}") from None
        if isinstance(types[name], FixedArrayType):
            raise TypeError(f"{what} cannot be a fixedarray; use a vector or a matrix")
        if is_generic(types[name]):
            raise TypeError(f"{what} must have a concrete type, not {type_name(types[name])}")
    if not types:
        raise TypeError(f"struct `{c.__name__}` has no annotated fields, such as `mass: float`")
    return types


def _numpy_format(type_: Any) -> Any:
    if isinstance(type_, ArrayType):
        return _DESCRIPTOR
    return (type_._numpy_, type_._shape_) if is_composite(type_) else type_._numpy_
