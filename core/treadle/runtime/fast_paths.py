"""Native functions that serve the usual calls of a Python function, and pass all others on to it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def behind(make_fast_path: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Replace a function with its fast path, which keeps its name, signature and docstring."""

    def decorate(general: _Function) -> _Function:
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(general).parameters.values()]
        doc = f"{general.__name__}{inspect.Signature(parameters)}\n--\n\n{inspect.getdoc(general)}"
        return make_fast_path(general, general.__name__, doc, general.__module__)

    return decorate
