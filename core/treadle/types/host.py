"""The way from Python values up to compiled code, so that operators have one implementation.

The runtime sits above the types, so it sets `Host.call` when it is imported.
"""

from collections.abc import Callable
from typing import Any


class Host:
    call: Callable[..., Any]  # takes a function or a built-in's name, then its arguments


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        if not isinstance(other, Operand | int | float) and getattr(other, "shape", None) != ():
            return NotImplemented
        return Host.call(name, other, self) if reflected else Host.call(name, self, other)

    return apply


class Operand:
    """Gives a value the operators that it has in kernels."""

    __slots__ = ()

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
        return Host.call("neg", self)

    def __pos__(self) -> Any:
        return Host.call("pos", self)

    def __invert__(self) -> Any:
        return Host.call("invert", self)

    def __abs__(self) -> Any:
        return Host.call("abs", self)
