"""Who records the work of this thread or task, and how tapes hear that memory is about to change."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

# Gives an array's gradient or tangent, with the same shape and strides, or None if it has none.
Derivatives = Callable[[Any], Any]


class Recorder(Protocol):
    """A tape, or forward mode."""

    def record_operation(
        self,
        name: str,
        *,
        reads: Sequence[Any],
        writes: Sequence[Any] = (),
        accumulates: Sequence[Any] = (),
        needs: Sequence[Any] = (),
        backward: Callable[..., Any] | None,
        tangent: Callable[[Derivatives], Any] | None = None,
    ) -> None:
        """Note work with hand-written derivatives that has just run under `paused()`."""


_recorder: ContextVar[Any] = ContextVar("treadle_recorder", default=None)

current_tape: Callable[[], Recorder | None] = _recorder.get


class paused:
    """Record nothing within a `with` block."""

    def __enter__(self) -> None:
        self._token = _recorder.set(None)

    def __exit__(self, *exception: object) -> None:
        _recorder.reset(self._token)


def before_write(array: Any, stream: Any = None) -> None:
    """Let live tapes copy what they need of this array, ahead of a write on `stream` or the current one."""
