"""The captures that have begun and not ended, and dropping those that nobody can end any more."""

import threading
import warnings
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

from treadle._native import ffi, lib


class _Capture(NamedTuple):
    native_stream: Any
    thread: threading.Thread  # not its ID, which a later thread can have too
    stream: Any  # or a weak reference to it, whose callback drops the capture


# By `Graph`, which the native core only borrows.
_open: dict[Any, _Capture] = {}


# The capture that `op` is making in this context. It is told what a graph is not: see interop/ops/tracing.py.
tracing: ContextVar[Any] = ContextVar("treadle_trace", default=None)
current_trace = tracing.get


def add(graph: Any, stream: Any) -> None:
    """Hold the graph of a capture that is about to begin."""
    held = weakref.ref(stream, lambda _: _abandon(graph)) if stream._is_sole_name else stream
    _open[graph] = _Capture(stream._native, threading.current_thread(), held)


def discard(graph: Any) -> None:
    _open.pop(graph, None)


def refuse_host_read() -> None:
    """Raise if this thread is capturing CPU work, which it would seem to have waited for."""
    if not _open:
        return
    thread = threading.current_thread()
    if any(graph.device.is_cpu and capture.thread is thread for graph, capture in _open.copy().items()):
        raise RuntimeError(
            "cannot wait for cpu or read its arrays while one of its streams is being captured, "
            "since the work is only recorded"
        )


def abort(graph: Any) -> None:
    """End a capture without a result."""
    _abort(_open[graph])


def abort_all() -> None:
    """End every capture without a result, at exit."""
    for capture in _open.copy().values():
        _abort(capture)


def _abandon(graph: Any) -> None:
    if (capture := _open.pop(graph, None)) and _abort(capture):
        message = f"a stream on {graph.device} was dropped before `capture_end`, so its captured work is lost"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _abort(capture: _Capture) -> bool:
    made = ffi.new("tr_graph**")
    status = lib.tr_capture_end(capture.native_stream, made)  # a broken capture ends too
    if made[0]:
        lib.tr_graph_release(made[0])
    return status == lib.TR_OK
