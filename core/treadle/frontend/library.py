"""The built-ins by name. The standard library fills this in when it is imported."""

import builtins
import difflib
import math
from typing import Any

import numpy as np

BUILTINS: dict[str, Any] = {}
# Python functions and classes that mean a built-in when a kernel calls them, such as `zeros`.
STAND_INS: dict[Any, Any] = {}

_UNSUPPORTED_FAMILIES = {"tile": "tiles", "untile": "tiles", "launch_tiled": "tiles", "texture": "textures"}
_SYNONYMS = {
    "fabs": "abs", "absolute": "abs", "power": "pow",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
}  # fmt: skip
_NUMPY_DIFFERS = ("array", "round", "sign")  # The built-ins of these names do something else.


class Adjoints:
    """In a `func_grad`, `adjoint[x]` is the gradient of the parameter `x`."""

    misuse = "adjoint[...] takes a parameter, and works only in the body of a function with @func_grad"

    def __getitem__(self, parameter: Any) -> Any:
        raise TypeError(self.misuse)

    def __setitem__(self, parameter: Any, value: Any) -> None:
        raise TypeError(self.misuse)

    def __repr__(self) -> str:
        return "treadle.adjoint"


adjoint = Adjoints()


def builtin_for(callee: Any) -> Any:
    """The built-in that a Python callable such as `abs`, `math.sin` or `numpy.sin` means in a kernel, or None."""
    name = getattr(callee, "__name__", "")
    modules = (builtins, math) if name in _NUMPY_DIFFERS else (builtins, math, np)
    if any(vars(module).get(name) is callee for module in modules):
        return BUILTINS.get(_SYNONYMS.get(name, name))
    return next((builtin for stand_in, builtin in STAND_INS.items() if stand_in is callee), None)


def unsupported_feature(name: str) -> str | None:
    """Why a name of Warp's is missing from Treadle, if that is on purpose."""
    if name == "select":
        return "`select(c, if_false, if_true)` is not available; use `where(c, if_true, if_false)`"
    if name == "optim":
        return "`optim` is not available; use the optimisers of torch, JAX or Paddle, through `op`"
    for prefix, family in _UNSUPPORTED_FAMILIES.items():
        if name.lower().startswith(prefix):
            return f"`{name}` is not available: Treadle does not support {family}"
    return None


def is_treadle(module: Any) -> bool:
    return getattr(module, "__name__", None) == "treadle"


def explain_missing(owner: Any, name: str, owner_name: str) -> str:
    if is_treadle(owner) and (reason := unsupported_feature(name)):
        return reason
    close = difflib.get_close_matches(name, dir(owner), 1)
    return f"`{owner_name}` has no attribute `{name}`" + (f"; did you mean `{close[0]}`?" if close else "")
