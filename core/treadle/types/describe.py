"""From annotations and values to types, and the matching of generic types."""

import enum
import functools
import inspect
import typing
from dataclasses import replace
from types import NoneType, UnionType
from typing import Any

import numpy as np

from treadle.ir.scalars import PTR
from treadle.types import scalars
from treadle.types.arrays import ArrayType, FixedArrayType, IndirectArray
from treadle.types.composites import Composite
from treadle.types.scalars import DataType


def as_type(annotation: Any) -> Any:
    """The dtype, array type or generic type that `annotation` stands for."""
    if isinstance(annotation, type):
        if issubclass(annotation, DataType) and annotation._canonical_:
            return annotation._canonical_
        if annotation in scalars.OF_PYTHON:
            return scalars.OF_PYTHON[annotation]
        if hasattr(annotation, "_in_kernels_"):  # a class of Python's, such as Mesh, that a struct stands for
            return annotation._in_kernels_
        if hasattr(annotation, "__treadle_type__") or is_indirect(annotation):
            raise TypeError("an array needs the type of its elements, as in array[float] or array(dtype=Any)")
        if issubclass(annotation, enum.Enum) and issubclass(annotation, int):
            return scalars.int32
        if issubclass(annotation, np.generic) and annotation not in (np.generic, np.number, np.floating, np.integer):
            annotation = np.dtype(annotation)
    if isinstance(annotation, np.dtype):
        if scalar := scalars.of_numpy(annotation):
            return scalar
    elif annotation is Any or isinstance(annotation, typing.TypeVar):
        return annotation
    elif isinstance(annotation, ArrayType):
        return replace(annotation, dtype=as_type(annotation.dtype))
    elif array_type := optional_array(annotation):
        return array_type
    elif typing.get_origin(annotation) is typing.Annotated:
        return as_type(annotation.__metadata__[0])
    elif isinstance(described := getattr(annotation, "__treadle_type__", None), ArrayType):
        return described
    raise TypeError(f"{type_name(annotation)} is not a type that kernels can use{_remedy(annotation)}")


def _remedy(annotation: Any) -> str:
    class_ = typing.get_origin(annotation) or annotation
    if class_ is list or hasattr(class_, "__dlpack__") or type_name(class_).startswith("array"):
        return "; an array needs the type of its elements, as in array[float] or array2d[vec3]"
    if isinstance(annotation, DataType):
        return "; leave out the parentheses"
    if type(annotation) is int:
        return "; a shape of several axes is a tuple, as in zeros((3, 4))"
    is_record = isinstance(class_, type) and not issubclass(class_, DataType) and inspect.get_annotations(class_)
    return "; a class of fields needs @struct" if is_record else ""


def optional_array(annotation: Any) -> Any:
    """The array type in `array[T] | None`, which says no more than `array[T]`, as any array may be None."""
    options = [each for each in typing.get_args(annotation) if each is not NoneType]
    is_optional = typing.get_origin(annotation) in (typing.Union, UnionType) and len(options) == 1
    is_array = is_optional and (type(options[0]) is ArrayType or is_indirect(options[0]))
    return options[0] if is_array and not is_generic(options[0]) else None


def type_of(value: Any) -> Any:
    """The type that `value` has in a kernel. A Python int is an int32, and a Python float a float32."""
    if not isinstance(value, type):
        for python_type in (bool, int, float):
            if isinstance(value, python_type) and not isinstance(value, np.generic):
                return scalars.OF_PYTHON[python_type]
        if isinstance(value, DataType | np.generic):
            return as_type(type(value))
        if isinstance(value, scalars.Identified):
            return scalars.handle
        if isinstance(described := getattr(value, "__treadle_type__", None), ArrayType):
            return described
    raise TypeError(f"a value of type {type(value).__name__} cannot be used in a kernel")


def type_name(type_: Any) -> str:
    if typing.get_origin(type_) in (typing.Union, UnionType):
        return " or ".join(map(type_name, typing.get_args(type_)))
    if typing.get_origin(type_):
        return repr(type_)
    return getattr(type_, "__name__", None) or repr(type_)


def is_composite(type_: Any) -> bool:
    return isinstance(type_, type) and issubclass(type_, Composite)


def is_indirect(type_: Any) -> bool:
    return isinstance(type_, type) and issubclass(type_, IndirectArray)


@functools.lru_cache(maxsize=256)
def has_pointers(type_: Any) -> bool:
    """Whether it is an array, or has one among its fields at any depth."""
    return any(scalar is PTR for scalar, _ in type_._leaves_)


def is_array_type(type_: Any) -> bool:
    """Whether `type_` is an array of any kind, and so may be None."""
    return isinstance(type_, ArrayType) or is_indirect(type_)


def is_generic(type_: Any) -> bool:
    if isinstance(type_, ArrayType):
        return type_.ndim is Any or is_generic(type_.dtype)
    return not hasattr(type_, "_leaves_")


def accepts(pattern: Any, type_: Any) -> bool:
    """Whether a parameter of the possibly generic type `pattern` takes a value of `type_`."""
    if pattern is type_ or pattern is Any:
        return True
    if isinstance(pattern, typing.TypeVar):
        return pattern not in scalars.GENERIC or type_ in scalars.GENERIC[pattern]
    if isinstance(pattern, FixedArrayType):
        return (
            isinstance(type_, FixedArrayType)
            and pattern.shape in (Any, type_.shape)
            and accepts(pattern.dtype, type_.dtype)
        )
    if isinstance(pattern, ArrayType):
        return (
            isinstance(type_, ArrayType) and pattern.ndim in (Any, type_.ndim) and accepts(pattern.dtype, type_.dtype)
        )
    if is_indirect(pattern):
        is_same_kind = is_indirect(type_) and pattern._kind_ is type_._kind_
        return is_same_kind and pattern.ndim in (Any, type_.ndim) and accepts(pattern.dtype, type_.dtype)
    if is_composite(pattern):
        return (
            is_composite(type_)
            and pattern._kind_ is type_._kind_
            and all(wanted in (Any, size) for wanted, size in zip(pattern._shape_, type_._shape_, strict=True))
            and accepts(pattern._scalar_, type_._scalar_)
        )
    return pattern in (scalars.handle, scalars.uint64) and type_ in (scalars.handle, scalars.uint64)
