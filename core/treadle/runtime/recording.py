"""Who records the work of this thread or task, and how tapes hear that memory is about to change."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from treadle._native import core
from treadle.runtime.streams import Stream, get_stream

# Gives an array's gradient or tangent, with the same shape and strides, or None if it has none.
Derivatives = Callable[[Any], Any]

# The tiers of `core.Guard`, as in guards.cpp. Those of the first two have `before_write(array, stream, is_certain)`
# called, in this order, so that a guard on what was read can arm one on what turns out to be needed.
READERS, CONTENTS, VERSIONS, SHADOWS = range(4)


class Call(NamedTuple):
    """A launch whose arguments are converted and cannot change. recording.cpp makes it."""

    extent: tuple[int, ...]
    values: tuple[Any, ...]
    ordinal: int
    stream: Stream | None  # None on a CPU that has never queued anything
    max_blocks: int
    block_dim: int
    block: bytes

    def run(self, plan: Any) -> None:
        """Launch it without being recorded."""
        plan.run(*self[:-1])

    def launch(self, plan: Any, values: Sequence[Any], stream: Stream | None) -> None:
        """Launch another kernel with the same threads."""
        plan.launch(self.extent, values, self.ordinal, stream, self.max_blocks, self.block_dim)


class Recorder(Protocol):
    """A tape, or forward mode."""

    @property
    def _wants_gradient_buffers(self) -> bool:
        """Whether it follows only arrays that have a `.grad`. Otherwise it follows whatever is computed from others."""

    def _record_operation(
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
        """Note work with hand-written derivatives that has just run under `paused()`.

        Args:
            reads: The arrays that the results depend on differentiably.
            writes: Those that were overwritten whole. Their gradients are zeroed afterwards, unless they are read too.
            accumulates: Those that were added to, or partly overwritten.
            needs: Those whose present contents `backward` needs.
            backward: `backward(gradient_of, *needed)` adds to the gradients of `reads`. None refuses reverse mode.
            tangent: `tangent(tangent_of)` sets the tangents of the results, by work that can itself be recorded.
                None refuses forward mode.
        """

    def _adopt(self, tensor: Any, a: Any) -> Any:
        """For the array of a framework's tensor that requires a gradient: one that shares it too. Otherwise None."""

    def _follows(self, a: Any) -> bool:
        """Whether an array has a gradient or a tangent here."""

    def _left(self, a: Any, is_shared: bool) -> None:
        """The host or another library has got an array's values, and can change them if the memory `is_shared`."""

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None: ...

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None: ...

    def _launch(self, plan: Any, call: Call) -> None:
        """Run a launch, or one that stands for it."""

    def _copied(self, target: Any, source: Any, stream: Stream | None = None) -> None: ...

    def _filled(self, target: Any) -> None: ...


_recorder: ContextVar[Any] = ContextVar("treadle_recorder", default=None)

current_tape: Callable[[], Recorder | None] = _recorder.get

# Given the gradients of some arguments, makes a recorder that runs adjoints in place of launches. `tape` sets it.
adjoint_launcher: Callable[[dict[int, Any]], Any]


class recorded_by:
    """Hand the work within a `with` block to a recorder, or to none."""

    __slots__ = ("_recorder", "_token")

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        # Wherever Ctrl-C comes, the count can only end up too high, which costs launches a little time.
        core.count_recorders(self._recorder is not None)
        self._token = _recorder.set(self._recorder)

    def __exit__(self, *exception: object) -> None:
        _recorder.reset(self._token)
        core.count_recorders(-(self._recorder is not None))


def stop_recording(recorder: Any) -> None:
    """Make sure that an outermost recorder is not left in place by an interrupt as it began or ended."""
    if current_tape() is recorder:
        _recorder.set(None)


def is_followed(value: Any) -> bool:
    """Whether a recorder would lose a derivative if this array or tensor were taken for a constant."""
    if (recorder := current_tape()) is None:
        return False
    return recorder._follows(value) if isinstance(value, core.ArrayBase) else getattr(value, "requires_grad", False)


def paused() -> recorded_by:
    """Record nothing within a `with` block."""
    return recorded_by(None)


def before_write(array: Any, stream: Stream | None = None) -> None:
    """Let live tapes copy what they need of this array, ahead of a write on `stream` or the current one."""
    if core.is_guarded(array):
        announce_write(array, stream, is_certain=False)


def announce_write(array: Any, stream: Stream | None, is_certain: bool, replayed: Any = None) -> None:
    """Tell the guards on an array of a write. If it `is_certain`, every element is overwritten.

    Those that were armed while the graph `replayed` was captured are left alone.
    """
    if not array._is_idle and (stream is None or stream.device is not array.device):
        stream = get_stream(array.device)
    with guard_lock:  # or a second writer could go ahead while the copy is under way
        for tier in READERS, CONTENTS:
            for guard in core.guards_over(tier, array):
                if replayed is None or guard.graph is not replayed:
                    guard.before_write(array, stream, is_certain)


def announce_replay(graph: Any, stream: Stream) -> None:
    """Tell the guards that a graph is about to be launched."""
    for snapshot in [*graph._snapshots]:
        snapshot.renew()
    for written in graph._writes.values():
        for array in [written] if isinstance(written, core.ArrayBase) else written._arrays():
            if core.is_guarded(array):
                announce_write(array, stream, is_certain=False, replayed=graph)


def _renew_lock() -> None:
    global guard_lock
    guard_lock = threading.RLock()


guard_lock = threading.RLock()
os.register_at_fork(after_in_child=_renew_lock)
core.configure_recording(current_tape, before_write, Call)
