"""Streams, events, and which stream is current."""

import gc
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Self

from treadle._native import core, ffi, lib
from treadle.runtime import captures, reports, waiting
from treadle.runtime.device import CPU, Device, DeviceLike, ScopedDevice, device_at, devices_in_use, get_device
from treadle.runtime.status import check

_HIGH_PRIORITY, _LOW_PRIORITY = -1, 0


class Event:
    """A point in a stream, for other streams or the host to wait for.

    Args:
        device: The device on whose streams it can be recorded.
        cuda_event: The handle of another library's CUDA event to use. That library must keep it valid.
        enable_timing: Let `get_event_elapsed_time` take it.
        interprocess: Refused unless False.
    """

    def __init__(
        self,
        device: DeviceLike = None,
        cuda_event: int | None = None,
        enable_timing: bool = False,
        interprocess: bool = False,
    ) -> None:
        if interprocess:
            raise NotImplementedError("Treadle's events cannot be shared between processes")
        self.device = get_device(device)
        self.enable_timing = bool(enable_timing)
        handle = ffi.cast("void*", 0 if cuda_event is None else _handle("cuda_event", cuda_event))
        made = ffi.new("tr_event**")
        check(lib.tr_event_create(self.device.ordinal, self.enable_timing, handle, made))
        self._native = ffi.gc(made[0], lib.tr_event_release)

    @property
    def cuda_event(self) -> int | None:
        """The driver's handle, or None on the CPU."""
        return int(ffi.cast("uintptr_t", lib.tr_event_handle(self._native))) or None

    @property
    def is_complete(self) -> bool:
        """Whether the work before its last record is done. True if it was never recorded."""
        return check(lib.tr_event_wait(self._native, 0))

    def __repr__(self) -> str:
        return f"<Event on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Event cannot be copied or pickled")


class Stream(core.StreamBase):
    """A queue whose work runs in order, beside Python and beside other streams.

    Args:
        device: Where the work runs.
        priority: -1 for high and 0 for low; others are clamped. It has no effect on the CPU.
        cuda_stream: The handle of another library's CUDA stream to use. It must stay valid for as long as this object
            and the arrays that were used on it live.
        owner: An object that keeps `cuda_stream` valid. It is held for that long, unless the handle has one already.
    """

    def __init__(
        self, device: DeviceLike = None, priority: int = 0, *, cuda_stream: int | None = None, owner: Any = None
    ) -> None:
        if not hasattr(priority, "__index__"):
            raise TypeError(f"a stream's priority must be an integer, not {type(priority).__name__}")
        device = get_device(device)
        if cuda_stream is None:
            self._open_new(device.ordinal, min(max(operator.index(priority), _HIGH_PRIORITY), _LOW_PRIORITY))
        elif device.is_cuda:
            self._open_foreign(device.ordinal, _handle("cuda_stream", cuda_stream), owner)
        else:
            raise ValueError("`cuda_stream` needs a CUDA device, not cpu")
        self._describe(device, owner, is_sole_name=cuda_stream is None)

    @classmethod
    def _default(cls, device: Device) -> Self:
        stream = cls.__new__(cls)
        stream._open_default(device.ordinal)
        stream._describe(device, None, is_sole_name=False)
        return stream

    def _describe(self, device: Device, owner: Any, is_sole_name: bool) -> None:
        self._is_sole_name = is_sole_name  # without this object, nobody can reach the stream
        self.device: Device = device
        self.owner = owner
        self._native = ffi.cast("tr_stream*", self._address)

    @property
    def cuda_stream(self) -> int | None:
        """The driver's handle, or None on the CPU."""
        return int(ffi.cast("uintptr_t", lib.tr_stream_handle(self._native))) if self.device.is_cuda else None

    @property
    def priority(self) -> int:
        """Lower numbers go first."""
        return self._ask(lib.tr_stream_priority)

    @property
    def is_complete(self) -> bool:
        """Whether all queued work is done."""
        return check(lib.tr_stream_wait(self._native, 0))

    @property
    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph, ours or another library's."""
        return bool(self._ask(lib.tr_stream_is_capturing))

    def record_event(self, event: Event | None = None, external: bool = False) -> Event:
        """Mark the end of the work queued so far with `event`, or with a new one, and return it.

        In a CUDA capture, `external` makes each launch of the graph record the event.
        """
        event = Event(self.device) if event is None else _checked(event, Event)
        check(lib.tr_event_record(event._native, self._native, bool(external)))
        return event

    def wait_event(self, event: Event, external: bool = False) -> None:
        """Make later work wait for the event's last record.

        The caller waits instead if this is the CPU's default stream, or if only one of the two is on the CPU. In a CUDA
        capture, `external` makes each launch of the graph wait for the event.
        """
        if not check(lib.tr_stream_wait_event(self._native, _checked(event, Event)._native, bool(external))):
            synchronize_event(event)

    def wait_stream(self, other_stream: "Stream", event: Event | None = None, external: bool = False) -> None:
        """Make later work wait for what is now queued on `other_stream`, by recording `event` or a new one there."""
        self.wait_event(_checked(other_stream, Stream).record_event(event, external), external)

    def __cuda_stream__(self) -> tuple[int, int]:
        if self.cuda_stream is None:
            raise TypeError("a CPU stream is not a CUDA stream")
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return self._address == other._address if isinstance(other, Stream) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return f"<Stream on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be copied or pickled")

    def _ask(self, question: Callable[[Any, Any], int]) -> int:
        answer = ffi.new("int32_t*")
        check(question(self._native, answer))
        return answer[0]

    # Dense transfers on a CUDA stream. `writes` are the arrays that hold the address.

    def _memcpy(self, target: Any, source: Any, size: int) -> None:
        if trace := captures.current_trace():
            trace.copied(target, source, self)
        self._begin_work((source, target))
        to, origin = ffi.cast("void*", target._address), ffi.cast("void*", source._address)
        check(lib.tr_enqueue_memcpy(self._native, to, target.device.ordinal, origin, size))
        self._end_work((source, target), (target,))

    def _memset(self, target: int, value: int, value_size: int, count: int, writes: tuple[Any, ...] = ()) -> None:
        if trace := captures.current_trace():
            trace.set(target, value.to_bytes(value_size, "little"), count, self)
        self._begin_work(writes)
        check(lib.tr_enqueue_memset(self._native, ffi.cast("void*", target), value, value_size, count))
        self._end_work(writes, writes)


def _checked(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        found = type(value)
        raise TypeError(f"expected a treadle.{kind.__name__}, not {found.__module__}.{found.__name__}")
    return value


def _handle(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer handle, not {type(value).__name__}")
    if not 0 <= operator.index(value) < 2**64:
        raise ValueError(f"`{name}` is {value}, which is not a handle")
    return operator.index(value)


# ---- The current stream. Both tables are by ordinal, and the launch path reads them. ----

_process_streams: dict[int, Stream] = {}
_scoped_streams: ContextVar[dict[int, Stream]] = ContextVar("treadle_streams", default={})  # noqa: B039 (never mutated)

# For each enclosing `ScopedStream`: the stream that it replaced, and `_scoped_streams` outside it. This is not in the
# object, since threads may share one.
_outside: ContextVar[tuple[tuple[Stream, dict[int, Stream]], ...]] = ContextVar("treadle_outer_streams", default=())


def get_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that work on `device` goes to when none is given."""
    return get_device(device).stream


def stream_on(device: DeviceLike, stream: Stream | None) -> Stream:
    """The stream for a call that takes both: `stream`, which must fit `device`, or else the device's current one."""
    if stream is None:
        return get_stream(device)
    _checked(stream, Stream)
    if device is not None and get_device(device) != stream.device:
        raise ValueError(f"the stream belongs to {stream.device}, but the device is {get_device(device)}")
    return stream


def set_stream(stream: Stream, device: DeviceLike = None, sync: bool = False) -> None:
    """Make `stream` current on its device: until the end of that device's enclosing `ScopedStream`, or else for the
    whole process. With `sync`, it first waits for the stream that it replaces.
    """
    device = stream_on(device, _checked(stream, Stream)).device
    if sync:
        _follow(stream, device.stream)
    if device.ordinal in _scoped_streams.get():
        _scoped_streams.set(_scoped_streams.get() | {device.ordinal: stream})
    else:
        _process_streams[device.ordinal] = stream


def _follow(later: Stream, earlier: Stream) -> None:
    # A graph cannot wait for work outside it, and its launches are ordered by their own streams.
    if later != earlier and (not later.is_capturing or earlier.is_capturing):
        later.wait_stream(earlier)


class ScopedStream:
    """Make `stream` current, and its device the default, within a `with` block, for this thread or task only.

    Args:
        stream: None changes nothing.
        sync_enter: Make `stream` wait for the stream that it replaces.
        sync_exit: At the end, make that stream wait for `stream`.
    """

    def __init__(self, stream: Stream | None, sync_enter: bool = True, sync_exit: bool = False) -> None:
        self.stream: Stream | None = None if stream is None else _checked(stream, Stream)
        self.device = None if stream is None else stream.device
        self.sync_enter = sync_enter
        self.sync_exit = sync_exit

    def __enter__(self) -> Stream | None:
        if self.stream is None:
            return None
        device = self.stream.device
        self.saved_stream = saved = device.stream
        if self.sync_enter:
            _follow(self.stream, saved)
        ScopedDevice(device).__enter__()
        outer = _scoped_streams.get()
        _outside.set((*_outside.get(), (saved, outer)))
        _scoped_streams.set(outer | {device.ordinal: self.stream})
        return self.stream

    def __exit__(self, *exception: object) -> None:
        if self.stream is None:
            return
        *rest, (saved, outer) = _outside.get()
        _outside.set(tuple(rest))
        _scoped_streams.set(outer)
        ScopedDevice(self.stream.device).__exit__()
        if self.sync_exit and (saved.is_capturing or not self.stream.is_capturing):
            _follow(saved, self.stream)


def record_event(event: Event | None = None, external: bool = False) -> Event:
    """`Stream.record_event` on the default device's current stream."""
    return get_stream().record_event(event, external)


def wait_event(event: Event, external: bool = False) -> None:
    """`Stream.wait_event` on the default device's current stream."""
    get_stream().wait_event(event, external)


def wait_stream(other_stream: Stream, event: Event | None = None, external: bool = False) -> None:
    """`Stream.wait_stream` on the default device's current stream."""
    get_stream().wait_stream(other_stream, event, external)


# ---- Synchronising. Each call prints what the device's kernels have printed, and raises their first fault. ----


def synchronize() -> None:
    """Wait for the work on every device."""
    captures.refuse_host_read()
    devices = devices_in_use()
    for device in devices:  # all of them, before a fault of one is raised
        waiting.wait(device, lib.tr_device_wait, device.ordinal)
    for device in devices:
        reports.deliver(device)


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the work on every stream of a device. On CUDA that includes other libraries' streams."""
    device = get_device(device)
    if device.is_cpu:
        captures.refuse_host_read()
    waiting.synchronize(device, lib.tr_device_wait, device.ordinal)


def synchronize_stream(stream_or_device: Stream | DeviceLike = None) -> None:
    """Wait for the work on a stream, or on a device's current stream."""
    stream = stream_or_device if isinstance(stream_or_device, Stream) else get_stream(stream_or_device)
    waiting.synchronize(stream.device, lib.tr_stream_wait, stream._native)


def synchronize_event(event: Event) -> None:
    """Wait for the work before the event's last record."""
    waiting.synchronize(_checked(event, Event).device, lib.tr_event_wait, event._native)


def get_event_elapsed_time(start_event: Event, end_event: Event, synchronize: bool = True) -> float:
    """Return the milliseconds between two events that were made with `enable_timing=True`.

    Without `synchronize`, both must have happened already.
    """
    for event in _checked(start_event, Event), _checked(end_event, Event):
        if synchronize:
            synchronize_event(event)
    milliseconds = ffi.new("double*")
    check(lib.tr_event_elapsed(start_event._native, end_event._native, milliseconds))
    return milliseconds[0]


def verify(stream: Stream, what: str) -> None:
    """For `config.verify_cuda`: raise the faults of `what`, which has just been launched on a CUDA stream."""
    if stream.device.is_cuda and not stream.is_capturing:
        try:
            synchronize_stream(stream)
        except Exception as error:
            error.add_note(f"config.verify_cuda found this after launching {what}")
            raise


def wait_for_host_memory(pinned: bool) -> None:
    """Wait for all queued work that could use some host memory, leaving out devices that are being captured."""
    if not core.queues_in_use():
        return
    for device in devices_in_use() if pinned else [CPU]:
        if device.is_cpu or not lib.tr_device_is_capturing(device.ordinal):
            waiting.synchronize(device, lib.tr_device_wait, device.ordinal)


# ---- Services to the native half ----


def _first_stream(ordinal: int) -> Stream:
    return _process_streams.setdefault(ordinal, Stream._default(device_at(ordinal)))


def _reclaim(stream: Stream) -> None:
    """Free what memory can be freed: that of garbage, and that which queued work is about to be done with."""
    gc.collect()
    ordinal = stream.device.ordinal
    if not lib.tr_device_is_capturing(ordinal):
        for _ in range(2):  # the first wait lets go of arrays, whose frees are queued in turn
            waiting.wait(stream.device, lib.tr_device_wait, ordinal)


core.configure_streams(_scoped_streams.get, _process_streams, _first_stream, _reclaim)
