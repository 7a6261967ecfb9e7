"""Memory and values that leave for the host or another library, where no recorder sees what becomes of them."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle._native import core
from treadle.runtime.recording import current_tape
from treadle.runtime.tensor_rules import rules_of


class HostMemory:
    """Shows NumPy raw elements of any size, and keeps their array alive. `lender` is whose `numpy()` it is."""

    lender: Any = None

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _memory_of(values: Any) -> HostMemory | None:
    while isinstance(values, np.ndarray):
        values = values.base
    return values if type(values) is HostMemory else None


def lend(a: Any, values: np.ndarray | None = None) -> None:
    """Note that NumPy has an array's values for as long as `values` or a view of them lasts, or else for good."""
    if (memory := _memory_of(values)) is not None:
        memory.lender = a
    if a.device.is_cpu and a.writable:
        loans = vars(a._root).setdefault("_loans", set())
        loans.add(weakref.ref(memory or a._root, loans.discard))


def note_origin(a: Any, values: np.ndarray) -> None:
    """Note that `values`, the `numpy()` of a temporary array, are copies of elements of `a`."""
    if (memory := _memory_of(values)) is not None:
        memory.lender = a


def hand_over(a: Any, values: Any) -> None:
    """End the loan of `values`, which only a library that counts its writes has now."""
    if (memory := _memory_of(values)) is not None:
        vars(a._root).get("_loans", set()).discard(weakref.ref(memory))


def is_lent(a: Any, is_versioned: bool) -> bool:
    """Whether something can write to a CPU array without a trace. A library that `is_versioned` leaves one."""
    if vars(a._root).get("_loans"):
        return True
    if is_versioned:
        return False
    rules = [rules_of(type(tensor)) for tensor in core.partners_of(a)]
    return core.is_exported(a) or any(each is None or not each.read_only for each in rules)


def note_host_use(a: Any, is_shared: bool) -> None:
    """Tell the recorder that an array's values have left, and with them its memory if that `is_shared`."""
    if (recorder := current_tape()) is not None:
        recorder._left(a, is_shared)


def warn_if_cut(recorder: Any, target: Any, data: Any) -> None:
    """Warn if `target` has just got its values by way of the host from arrays that have derivatives."""
    if recorder._wants_gradient_buffers and not target.requires_grad:
        return
    if (source := next(filter(recorder._follows, _sources_of(data)), None)) is not None:
        message = f"the derivative of {source!r} stops where its values pass through NumPy or a list"
        warnings.warn(f"{message}; use `copy` or `clone` to keep it", stacklevel=3)


def _sources_of(data: Any) -> Iterator[Any]:
    if isinstance(data, core.ArrayBase):
        yield data
    elif isinstance(data, list | tuple):
        for item in data if data and isinstance(data[0], core.ArrayBase | np.ndarray) else ():
            yield from _sources_of(item)
    elif (memory := _memory_of(data)) is not None and memory.lender is not None:
        yield memory.lender
