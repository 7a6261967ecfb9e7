"""What a parameter or result accepts: a type, or one of the combinations here."""

import collections.abc
import inspect
import typing
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar

from treadle.frontend.values import Typed, is_literal
from treadle.types import scalars
from treadle.types.annotations import Reference
from treadle.types.describe import accepts, as_type, optional_array, type_name

_T = TypeVar("_T")


class CompileTime:
    """The pattern of a parameter whose value is known at compile time. Each value gets its own code."""


Static = Annotated[_T, CompileTime]


@dataclass(frozen=True)
class OneOf:
    options: tuple[Any, ...]


def as_pattern(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is inspect.Parameter.empty or annotation is tuple:
        return Any
    if annotation is None or annotation is NoneType:
        return None
    if isinstance(annotation, Reference):
        return Reference(as_pattern(annotation.target))
    if origin in (typing.Union, UnionType) and not optional_array(annotation):
        return OneOf(tuple(map(as_pattern, arguments)))
    if origin is tuple:
        return Any if not arguments or Ellipsis in arguments else tuple(map(as_pattern, arguments))
    if origin is Annotated and arguments[1] is CompileTime:
        return CompileTime
    base = origin or annotation
    if base is str or base is type or (isinstance(base, type) and issubclass(base, collections.abc.Callable)):  # type: ignore[arg-type]
        return CompileTime
    return as_type(annotation)


def matches(pattern: Any, value: Any) -> bool:
    """Whether `pattern` takes `value`, with its literals at their default types."""
    if isinstance(pattern, Reference):
        return matches(pattern.target, value)
    if isinstance(pattern, OneOf):
        return any(matches(option, value) for option in pattern.options)
    if pattern is CompileTime:
        return not isinstance(value, Typed) or value.leaf.const is not None
    if isinstance(pattern, tuple):
        return type(value) is tuple and len(value) == len(pattern) and all(map(matches, pattern, value))
    if is_literal(value):
        return pattern is not None and accepts(pattern, scalars.OF_PYTHON[type(value)])
    if isinstance(value, Typed):
        return pattern is not None and accepts(pattern, value.type)
    return pattern is Any or (pattern is None and value is None)


def pattern_name(pattern: Any) -> str:
    if isinstance(pattern, Reference):
        return f"ref[{pattern_name(pattern.target)}]"
    if isinstance(pattern, OneOf):
        return " or ".join(map(pattern_name, pattern.options))
    if isinstance(pattern, tuple):
        return f"({', '.join(map(pattern_name, pattern))})"
    return "known at compile time" if pattern is CompileTime else type_name(pattern)


def is_reference(pattern: Any) -> bool:
    return isinstance(pattern, Reference)
