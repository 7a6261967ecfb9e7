"""Giving memory other contents for the length of some work, where no argument can stand in for it.

The contents come back whatever ends the work: an error, Ctrl-C at any point, or a fork by another thread.
"""

import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from treadle.runtime import transfer
from treadle.runtime.array import array
from treadle.tape.snapshots import copied, stream_of
from treadle.tape.unseen import is_settled


class Swap(NamedTuple):
    target: array
    during: array | None  # None only undoes what the work writes
    afterwards: array


def holding(a: array, values: array | None) -> Swap:
    """The swap that gives an array these values, and then its present ones again."""
    target = a if a.writable else array._alias(a.dtype, a.shape, a.strides, a._address, a, True)
    return Swap(target, values, copied(a, stream_of(a)))


def run_swapped(swaps: Iterable[Swap], work: Callable[[], object]) -> None:
    """This is a call and not a `with` block, since Ctrl-C can come between such a block and its `__exit__`."""
    made = _Made()
    try:
        for swap in swaps:
            made.make(swap)
        contextvars.copy_context().run(work)  # so that an interrupt leaves no variable set either
    finally:
        try:
            made.undo()
        finally:
            made.undo()  # what an interrupt left of that


class _Made:
    """The swaps of one piece of work that are still to be undone."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._swaps: list[tuple[Swap, bool]] = []  # and whether the host makes its copies at once
        _under_way[id(self)] = self

    def make(self, swap: Swap) -> None:
        self._swaps.append((swap, is_settled(stream_of(swap.target))))
        if swap.during is not None:
            transfer.copy(swap.target, swap.during, None)

    def undo(self) -> None:
        while self._swaps:
            swap, _ = self._swaps[-1]
            transfer.copy(swap.target, swap.afterwards, None)
            self._swaps.pop()

    def undo_if_orphaned(self) -> None:
        """A forked child has no other thread, and no stream that still runs."""
        while self._swaps and self._thread != threading.get_ident():
            swap, is_at_once = self._swaps.pop()
            if is_at_once:
                swap.target._copy_from(swap.afterwards)


def _undo_other_threads() -> None:
    for made in reversed([*_under_way.values()]):
        made.undo_if_orphaned()


_under_way: weakref.WeakValueDictionary[int, _Made] = weakref.WeakValueDictionary()  # the innermost last
os.register_at_fork(after_in_child=_undo_other_threads)
