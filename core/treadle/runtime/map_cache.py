"""The kernels of `map`. A lambda is a new object on each call, so it is known by its code and what that refers to."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator
from types import CodeType, ModuleType
from typing import Any

from treadle.compiler.lock import compiling
from treadle.frontend.function import Function
from treadle.frontend.map_kernel import MapKernel, Mapping
from treadle.frontend.source import undecorated
from treadle.ir.printer import format_function
from treadle.types.scalars import DataType

_MAX_KERNELS = 1024
_FIXED_MODULES = ("treadle", "math", "numpy")

_kernels: dict[Hashable, MapKernel] = {}


class _MayChange(Exception):
    """A function refers to an object whose attributes can change while it stays the same object."""


def kernel_for(function: Any, mapping: Mapping) -> MapKernel:
    """A plain Python function sees names as they are now, as it would if Python called it."""
    key: Hashable
    try:
        key = (function if isinstance(function, Function | None) else _identity(function), mapping)
        if known := _kernels.get(key):
            return known
    except _MayChange:
        key = None
    with compiling():
        kernel = MapKernel(function, mapping)
        if key is None:  # Lowering it again is cheap beside compiling it again.
            key = (undecorated(function).__code__, mapping, kernel.parameters, format_function(kernel.lower()))
        if len(_kernels) >= _MAX_KERNELS:
            del _kernels[next(iter(_kernels))]
        return _kernels.setdefault(key, kernel)


def _identity(function: Any) -> Hashable:
    if not inspect.isfunction(plain := undecorated(function)):
        return function
    seen = [plain.__globals__.get(name) for name in _names(plain.__code__)]
    for cell in plain.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            seen.append(cell.cell_contents)
    seen += [plain.__defaults__, tuple((plain.__kwdefaults__ or {}).values())]
    return plain.__code__, plain.__code__.co_filename, _frozen(tuple(seen)), *plain.__annotations__.values()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _frozen(value: Any) -> Any:
    if value is None or isinstance(value, Function) or inspect.isbuiltin(value):
        return value
    if type(value) in (int, float, bool, str):
        return repr(value)  # which keeps 1, 1.0 and True apart, and the two zeros
    if type(value) is tuple:
        return tuple([_frozen(item) for item in value])
    if isinstance(value, ModuleType) and value.__name__ in _FIXED_MODULES:
        return value
    if isinstance(value, type) and issubclass(value, DataType):
        return value
    raise _MayChange
