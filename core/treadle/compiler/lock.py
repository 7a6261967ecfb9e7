"""One lock around compiling. A fork waits for it, since a child would inherit LLVM in mid-step."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.frontend import limits

_PYTHON_FRAMES_PER_LEVEL = 16
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def compiling() -> Iterator[None]:
    """Also makes room on Python's stack for the nesting that the limits allow."""
    with _lock:
        extra = _PYTHON_FRAMES_PER_LEVEL * (limits.MAX_NESTING + limits.MAX_CALL_DEPTH)
        sys.setrecursionlimit(sys.getrecursionlimit() + extra)
        try:
            yield
        finally:
            sys.setrecursionlimit(sys.getrecursionlimit() - extra)
