"""Backward passes on different threads take turns if they share memory, since adjoints add to it with plain updates.

A thread gives up its turn before it waits for another, so no two can wait for each other.
"""

import os
import threading
from collections.abc import Callable, Iterable

from treadle._native import core
from treadle.caching import cached_property
from treadle.runtime.array import array


class Turn:
    """Within a `with` block, no other thread has a turn on the same memory. By default it has none.

    `arrays` is called only if another thread has a turn too.
    """

    def __init__(self, arrays: Callable[[], Iterable[array]] = tuple) -> None:
        self._arrays = arrays

    def __enter__(self) -> None:
        self._outer = _give_up()
        self._take()

    def __exit__(self, *exception: object) -> None:
        _give_up()
        if self._outer is not None:
            self._outer._take()

    def _take(self) -> None:
        with _changed:
            while _holders and any(self._overlaps(other) for other in [*_holders.values()]):
                _changed.wait()
            _holders[threading.get_ident()] = self

    @cached_property
    def _ranges(self) -> list[tuple[int, int]]:
        return sorted({core.address_range(a) for a in self._arrays() if a.size})

    def _overlaps(self, other: "Turn") -> bool:
        ours, theirs = self._ranges, other._ranges
        i = j = 0
        while i < len(ours) and j < len(theirs):
            if ours[i][1] <= theirs[j][0]:
                i += 1
            elif theirs[j][1] <= ours[i][0]:
                j += 1
            else:
                return True
        return False


def _give_up() -> Turn | None:
    if (turn := _holders.pop(threading.get_ident(), None)) is not None:
        with _changed:
            _changed.notify_all()
    return turn


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _holders.clear()


_changed = threading.Condition()
_holders: dict[int, Turn] = {}  # by thread
os.register_at_fork(after_in_child=_forget_other_threads)
