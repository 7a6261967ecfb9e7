"""Annotations that wrap a type, and the reading of annotations that were left as strings."""

import inspect
import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True)
class Reference:
    """The type of a parameter that is passed by reference."""

    target: Any


if TYPE_CHECKING:
    ref = Annotated[_T, "by reference"]
else:

    class ref:
        """`ref[T]` annotates a function parameter whose new value the caller sees."""

        def __class_getitem__(cls, target: Any) -> Reference:
            return Reference(target)


def defining_scope(definition: Any) -> dict[str, Any]:
    """The local names of the running code that holds the `def` or `class` statement of `definition`."""
    name = definition.__name__
    code = getattr(definition, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame:
        for constant in frame.f_code.co_consts:
            if isinstance(constant, CodeType) and (constant is code if code else constant.co_name == name):
                return dict(frame.f_locals) if frame.f_locals is not frame.f_globals else frame.f_globals
        frame = frame.f_back
    return {}


def annotations_of(definition: Any) -> dict[str, Any]:
    """The annotations of a function or class, with strings evaluated where they were written."""
    found = inspect.get_annotations(definition)
    if not any(isinstance(annotation, str) for annotation in found.values()):
        return found
    scope = dict(defining_scope(definition))
    if inspect.isfunction(definition):
        for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
            if name not in scope and cell != type(cell)():
                scope[name] = cell.cell_contents
    try:
        return inspect.get_annotations(definition, locals=scope, eval_str=True)
    except NameError as error:
        raise NameError(f"in an annotation of `{definition.__name__}`: {error}") from None
