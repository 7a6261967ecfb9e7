"""The operators of every kind of array. Each is a `map` of the built-in that the operator means in a kernel."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.frontend.library import BUILTINS
from treadle.runtime.recording import current_tape
from treadle.runtime.tensor_rules import is_tensor

_NUMPY_RESULT = "with a NumPy operand the result is NumPy's, and has no gradient; convert the operand with `array`"


def _map(name: str, *operands: Any, out: Any = None) -> Any:
    # Not at the top, since mapping needs arrays, and arrays need this module.
    from treadle.runtime import mapping

    if not all(map(mapping.is_operand, operands)):
        return NotImplemented
    return mapping.map(BUILTINS[name], *operands, out=out)


def _binary(name: str, on_host: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator's plain, reflected and in-place methods."""

    def plain(self: Any, other: Any) -> Any:
        if not isinstance(other, np.ndarray):
            return _map(name, self, other)
        # With NumPy's array on the left the result is NumPy's, so it is with that array on the right too.
        if self.requires_grad and current_tape() is not None:
            warnings.warn(_NUMPY_RESULT, RuntimeWarning, stacklevel=2)
        return on_host(self.numpy(), other)

    def reflected(self: Any, other: Any) -> Any:
        # `tensor += a` would end here too, and replace the tensor where it meant to change it.
        return NotImplemented if is_tensor(other) else _map(name, other, self)

    def in_place(self: Any, other: Any) -> Any:
        return _map(name, self, other, out=self)

    return plain, reflected, in_place


class Arithmetic:
    __slots__ = ()

    __array_priority__ = -1.0  # above NumPy's scalars, which then leave `np.float32(2) * a` to us

    __add__, __radd__, __iadd__ = _binary("add", operator.add)
    __sub__, __rsub__, __isub__ = _binary("sub", operator.sub)
    __mul__, __rmul__, __imul__ = _binary("mul", operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary("div", operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floordiv", operator.floordiv)
    __mod__, __rmod__, __imod__ = _binary("mod", operator.mod)
    __pow__, __rpow__, __ipow__ = _binary("pow", operator.pow)

    def __neg__(self) -> Any:
        return _map("neg", self)

    def __pos__(self) -> Any:
        return _map("pos", self)
