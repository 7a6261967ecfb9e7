"""The built-ins by name. The standard library fills this in when it is imported."""

import builtins
import difflib
import math
from typing import Any

BUILTINS: dict[str, Any] = {}
# Python functions and classes that mean a built-in when a kernel calls them, such as `zeros`.
STAND_INS: dict[Any, Any] = {}

_UNSUPPORTED_FAMILIES = {"tile": "tiles", "untile": "tiles", "launch_tiled": "tiles", "texture": "textures"}
_MATH_NAMES = {"fabs": "abs"}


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
    """The built-in that a Python callable such as `abs` or `math.sin` means in a kernel, or None."""
    name = getattr(callee, "__name__", "")
    if getattr(builtins, name, None) is callee or getattr(math, name, None) is callee:
        return BUILTINS.get(_MATH_NAMES.get(name, name))
    return next((builtin for stand_in, builtin in STAND_INS.items() if stand_in is callee), None)


def unsupported_feature(name: str) -> str | None:
    """Why a name of Warp's is missing from Treadle, if that is on purpose."""
    if name == "select":
        return "`select(c, if_false, if_true)` is not available; use `where(c, if_true, if_false)`"
    for prefix, family in _UNSUPPORTED_FAMILIES.items():
        if name.lower().startswith(prefix):
            return f"`{name}` is not available: Treadle does not support {family}"
    return None


def explain_missing(owner: Any, name: str, owner_name: str) -> str:
    if getattr(owner, "__name__", None) == "treadle" and (reason := unsupported_feature(name)):
        return reason
    close = difflib.get_close_matches(name, dir(owner), 1)
    return f"`{owner_name}` has no attribute `{name}`" + (f"; did you mean `{close[0]}`?" if close else "")
