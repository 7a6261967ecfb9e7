"""Graphs: work that is captured from a stream once, and launched many times."""

import contextlib
import warnings
import weakref
from typing import Any, NoReturn, Self

from treadle import config
from treadle._native import core, ffi, lib
from treadle.runtime import captures, handles, recording, reports
from treadle.runtime.device import Device, DeviceLike
from treadle.runtime.loading import force_load
from treadle.runtime.status import check
from treadle.runtime.streams import Stream, stream_on, verify


class Graph:
    """Captured work, for `capture_launch`. `capture_end` makes one.

    It keeps its arrays alive, and reads and writes them anew at each launch. All other arguments are fixed.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._native: Any = None
        self._has_work = self._uses_handles = False  # the native half sets these, the second only on CUDA
        self._kept: dict[int, Any] = {}  # by id, as is `_writes`
        self._writes: dict[int, Any] = {}
        self._snapshots: weakref.WeakSet[Any] = weakref.WeakSet()  # that tapes took of values which each launch renews

    def __repr__(self) -> str:
        return f"<Graph on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Graph cannot be copied or pickled")

    # The native half calls these two during the capture.

    def _keep(self, owner: Any) -> None:
        self._kept[id(owner)] = owner

    def _note_write(self, array: Any) -> None:
        self._writes[id(array)] = array

    def _complete(self, native: Any) -> None:
        self._native = ffi.gc(native, lib.tr_graph_release)
        # Only on CUDA can other libraries have queued work on an array.
        arrays = [each for each in self._kept.values() if isinstance(each, core.ArrayBase) and each.device.is_cuda]
        self._launch_arguments = int(ffi.cast("uintptr_t", native)), tuple(arrays), tuple(self._writes.values())


def capture_begin(
    device: DeviceLike = None,
    stream: Stream | None = None,
    force_module_load: bool | None = None,
    external: bool = False,
) -> None:
    """Begin to record the launches, copies and fills on a stream, instead of running them.

    Args:
        device, stream: The stream to capture, by default the device's current one. This does not make it current.
        force_module_load: First compile and load every kernel. Otherwise each is loaded when it is captured.
        external: Take part in a CUDA capture that another library has begun and will end.
    """
    stream = stream_on(device, stream)
    if force_module_load:
        force_load(stream.device)
    graph = Graph(stream.device)
    captures.add(graph, stream)
    try:
        stream._begin_capture(graph, external)
    except Exception:
        captures.discard(graph)
        raise


def capture_end(device: DeviceLike = None, stream: Stream | None = None) -> Graph:
    """End the capture that began on this stream, and return its graph.

    The graph of an external capture cannot be launched: keep it for as long as the other library's, for its arrays.
    """
    return _warn_if_empty(_end(stream_on(device, stream)))


def _warn_if_empty(graph: Graph) -> Graph:
    if not graph._has_work:
        message = (
            "the capture recorded no work. Capturing a stream does not make it current: "
            "use `ScopedStream`, or pass `stream=` to each launch and copy"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return graph


def _end(stream: Stream) -> Graph:
    graph: Graph = stream._graph
    made = ffi.new("tr_graph**")
    try:
        check(lib.tr_capture_end(stream._native, made))
    finally:
        if stream._graph is not graph:
            captures.discard(graph)
    if made[0]:
        graph._complete(made[0])
    elif graph._uses_handles:  # Another library's replays take no lease, and may look up any of these.
        graph._keep(handles.live_on(graph.device))
    core.release_finished()
    return graph


def capture_launch(graph: Graph, stream: Stream | None = None) -> None:
    """Launch a graph on `stream`, by default the current stream of its device."""
    if not isinstance(graph, Graph):
        raise TypeError(f"capture_launch takes a Graph, not {type(graph).__name__}")
    if graph._native is None:
        raise RuntimeError(
            "the graph has no work of its own: it is not from `capture_end`, or its capture was external"
        )
    stream = stream_on(graph.device, stream)
    if recording.current_tape() is not None and any(map(recording.is_followed, graph._kept.values())):
        message = "launching a graph is not recorded, so derivatives stop at it; record its capture, or its launches"
        warnings.warn(message, stacklevel=2)
    if graph._snapshots or core.is_guarded(graph):
        recording.announce_replay(graph, stream)
    try:
        stream._launch_graph(graph, *graph._launch_arguments)
    finally:
        if stream._is_immediate:
            reports.deliver(graph.device)
    if config.verify_cuda:
        verify(stream, "a graph")


class ScopedCapture:
    """`capture_begin` and `capture_end` around a `with` block. Afterwards `graph` holds the result.

    If the block raises, the capture is dropped, `graph` is None, and the stream works as before.
    """

    def __init__(
        self,
        device: DeviceLike = None,
        stream: Stream | None = None,
        force_module_load: bool | None = None,
        external: bool = False,
    ) -> None:
        self.device = device
        self.stream = stream
        self.force_module_load = force_module_load
        self.external = external
        self.graph: Graph | None = None

    def __enter__(self) -> Self:
        self.graph = None
        self._captured = stream_on(self.device, self.stream)
        capture_begin(None, self._captured, self.force_module_load, self.external)
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.graph = _warn_if_empty(_end(self._captured))
            return
        with contextlib.suppress(RuntimeError, MemoryError):  # the block's exception is the cause, and says more
            _end(self._captured)
