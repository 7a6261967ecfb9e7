"""The plugin's `BytecodeTracer`, for `to_static`. It does not import Paddle."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any) -> Any:
        core = sys.modules.get("paddle.base.core")
        if core is None:
            return function(*args)
        translator = core.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            core.set_eval_frame(translator)

    return call
