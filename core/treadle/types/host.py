"""The way from Python values up to compiled code, so that operators have one implementation.

The runtime sits above the types, so it installs `call_builtin` when it is imported.
"""

from collections.abc import Callable
from typing import Any

call_builtin: Callable[..., Any]


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        if not isinstance(other, Operand | int | float) and getattr(other, "shape", None) != ():
            return NotImplemented
        return call_builtin(name, other, self) if reflected else call_builtin(name, self, other)

    return apply


class Operand:
    """Gives a value the operators that it has in kernels."""

    __slots__ = ()
    __array_priority__ = 100  # so that a NumPy scalar on the left defers to us

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __matmul__, __rmatmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bit_and"), _operator("bit_and", True)
    __or__, __ror__ = _operator("bit_or"), _operator("bit_or", True)
    __xor__, __rxor__ = _operator("bit_xor"), _operator("bit_xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)

    def __neg__(self) -> Any:
        return call_builtin("neg", self)

    def __pos__(self) -> Any:
        return call_builtin("pos", self)

    def __invert__(self) -> Any:
        return call_builtin("invert", self)

    def __abs__(self) -> Any:
        return call_builtin("abs", self)
