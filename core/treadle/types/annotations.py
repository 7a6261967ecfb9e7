"""Annotations that wrap a type, and the reading of annotations that were left as strings."""

import contextlib
import inspect
import sys
from collections import ChainMap
from collections.abc import Iterator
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


def _enclosing_scopes(definition: Any) -> Iterator[dict[str, Any]]:
    """The names of each running function, class body or module whose text holds `definition`, innermost first."""
    name, code = definition.__name__, getattr(definition, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame:
        inner = (constant for constant in frame.f_code.co_consts if isinstance(constant, CodeType))
        if any(each is code if code else each.co_name == name for each in inner):
            yield frame.f_globals if frame.f_locals is frame.f_globals else dict(frame.f_locals)
            code = frame.f_code
        frame = frame.f_back


def defining_scope(definition: Any) -> dict[str, Any]:
    """The local names of the running code that holds the `def` or `class` statement of `definition`."""
    return next(_enclosing_scopes(definition), {})


def annotations_of(definition: Any) -> dict[str, Any]:
    """The annotations of a function or class, with strings evaluated where they were written."""
    found = inspect.get_annotations(definition)
    if not any(isinstance(annotation, str) for annotation in found.values()):
        return found
    captured = {}
    if inspect.isfunction(definition):
        for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                captured[name] = cell.cell_contents
    scope = ChainMap(captured, *_enclosing_scopes(definition))
    try:
        return inspect.get_annotations(definition, locals=scope, eval_str=True)
    except NameError as error:
        raise NameError(f"in an annotation of `{definition.__name__}`: {error}") from None
