"""Copies and fills on any devices, with any strides, in stream order."""

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

from treadle._native import core, ffi, lib
from treadle.runtime import captures, layout, streams
from treadle.runtime.device import CPU, Device, device_at, get_cuda_device, is_cuda_available
from treadle.runtime.layout import Shape
from treadle.runtime.peers import can_access
from treadle.runtime.streams import Event, ScopedStream, Stream, get_stream

_Array = TypeVar("_Array", bound=core.ArrayBase)

_READ_ONLY = "the array is read-only; write to a `clone` of it"


def allocate(
    cls: type[_Array], dtype: Any, shape: Shape, strides: Shape, device: Device, pinned: bool, zeroed: bool
) -> _Array:
    """A new array. Device memory is ready on the current stream."""
    low, high = layout.byte_range(shape, strides, dtype._size_)
    pinned = pinned and device.is_cpu and is_cuda_available()
    new = cls._allocate(dtype, shape, strides, high - low, -low, zeroed, device.ordinal, pinned)
    if trace := captures.current_trace():
        trace.allocated(new, low, high)
    if not zeroed or (new._is_idle and not pinned):
        return new
    if pinned:
        new._fill(bytes(new.dtype._size_))
    if device.is_cuda and new.size:
        get_stream(device)._memset(new._address + low, 0, 1, high - low, writes=(new,))
    elif get_stream(device).is_capturing:  # each launch of the graph starts from zeros
        fill(new, bytes(new.dtype._size_))
    return new


def device_of(address: int) -> Device:
    """The device that holds CUDA memory, or the CPU for pinned memory."""
    get_cuda_device(0)  # says why, if there is no CUDA
    ordinal = ffi.new("int32_t*")
    if not 0 < address < 2**64 or lib.tr_device_of_address(ffi.cast("void*", address), ordinal) != lib.TR_OK:
        raise ValueError(f"{address:#x} is not the address of CUDA memory or of pinned memory")
    return device_at(ordinal[0])


def _dense_like(like: _Array, device: Device, pinned: bool = False) -> _Array:
    strides = layout.dense_strides(like.shape, like.dtype._size_)
    return allocate(type(like), like.dtype, like.shape, strides, device, pinned, zeroed=False)


# ---- The host's turn ----


def wait_for_host(a: core.ArrayBase, only_shares: bool = False) -> None:
    """Wait until nothing that is queued will use this host array. A capture lets it be shared, but not read."""
    if not a._is_idle:
        if not only_shares:
            captures.refuse_host_read()
        streams.wait_for_host_memory(pinned=False)
        _wait_for_device_copies(a)


def _wait_for_queues(source: core.ArrayBase) -> None:
    if source._was_queued:
        streams.synchronize_device(CPU)


class _DeviceCopies:
    """The queued copies to or from some host memory, so that the host can wait for those and for nothing later."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.last: dict[Stream, Event] = {}
        self.are_captured = False

    @staticmethod
    def of(a: core.ArrayBase) -> "_DeviceCopies | None":
        copies = vars(a._root).get("_device_copies")
        return copies if copies and copies.process == os.getpid() else None  # a forked child has none


def _note_device_copy(a: core.ArrayBase, stream: Stream) -> None:
    copies = vars(a._root)["_device_copies"] = _DeviceCopies.of(a) or _DeviceCopies()
    if stream.is_capturing:
        copies.are_captured = True
        return
    for other, event in [*copies.last.items()]:
        if other is not stream and event.is_complete:
            copies.last.pop(other, None)
    copies.last[stream] = stream.record_event()


def _wait_for_device_copies(a: core.ArrayBase) -> None:
    if copies := _DeviceCopies.of(a):
        if copies.are_captured:
            streams.wait_for_host_memory(pinned=True)
        for event in [*copies.last.values()]:
            streams.synchronize_event(event)


def download(a: _Array) -> _Array:
    """A finished, contiguous host copy of a device array."""
    stream = get_stream(a.device)
    if stream.is_capturing:
        raise RuntimeError(f"the host cannot read an array on {a.device} while that device's stream is being captured")
    host = _dense_like(a, CPU)
    copy(host, a, stream)
    return host


# ---- Copies ----


def copy(target: _Array, source: _Array, stream: Stream | None) -> None:
    """Copy between arrays of one shape and element size, as if the source were read in full first."""
    if target._is_idle and source._is_idle:
        return target._copy_from(source)
    if target.device.is_cpu and source.device.is_cpu:
        return _copy_on_host(target, source, stream if stream and stream.device.is_cpu else get_stream(CPU))
    if not target.writable:
        raise ValueError(_READ_ONLY)
    if stream is None:
        stream = get_stream(target.device if target.device.is_cuda else source.device)
    elif stream.device.is_cpu:
        raise ValueError(f"a copy from {source.device} to {target.device} needs a CUDA stream, not one of the CPU")
    if not target.size:
        return None
    if target.device is source.device:
        with handed_over(stream, stream_for(target.device, stream)) as own:
            return _copy_on_device(target, source, own)
    if target.device.is_cuda and source.device.is_cuda:
        return (_capture_between_devices if stream.is_capturing else _copy_between_devices)(target, source, stream)

    host, device = (source, target.device) if source.device.is_cpu else (target, source.device)
    if stream.is_capturing and not host.is_contiguous and not host.pinned:
        raise ValueError("a graph can copy between a device and a strided CPU array only if that array is pinned")
    if not (queue := get_stream(CPU))._is_immediate and not queue.is_capturing:
        streams.synchronize_stream(queue)
    if host is source and not stream.is_capturing:
        _wait_for_queues(source)
    with handed_over(stream, stream_for(device, stream)) as own:
        return (_upload if host is source else _download)(target, source, own)


def cloned(source: _Array, device: Device, pinned: bool) -> _Array:
    """A contiguous copy, in the order of the current stream."""
    duplicate = _dense_like(source, device, pinned)
    copy(duplicate, source, None)
    return duplicate


def gathered(source: _Array, stream: Stream | None, destination: Device = CPU) -> _Array:
    """A contiguous copy that is on its way to `destination`, for a `copy` on the same stream."""
    if (device := source.device if source.device.is_cuda else destination).is_cuda:
        packed = temporary(source, stream_for(device, stream or get_stream(device)))
    else:
        packed = _dense_like(source, CPU)
    copy(packed, source, stream)
    return packed


def _copy_on_host(target: _Array, source: _Array, stream: Stream) -> None:
    if not stream.is_capturing:
        _wait_for_device_copies(target)
        _wait_for_device_copies(source)
    if stream._is_immediate:
        _wait_for_queues(source)
        target._copy_from(source)
        return
    if trace := captures.current_trace():
        trace.copied(target, source, stream)
    target._copy_from(source, stream)


def _copy_on_device(target: _Array, source: _Array, stream: Stream) -> None:
    if _may_overlap(target, source):
        source = gathered(source, stream)
    if target.is_contiguous and source.is_contiguous:
        _memcpy(target, source, stream)
    else:
        _kernels().copy(target, source, stream)


def _copy_between_devices(target: _Array, source: _Array, stream: Stream) -> None:
    # One plain copy crosses over, which needs no peer access. It is in order on a stream of each device.
    with handed_over(stream, stream_for(target.device, stream)) as receiver:
        landing = target if target.is_contiguous else temporary(target, receiver)
        landing._wait_for_partners(receiver)
        with handed_over(receiver, stream_for(source.device, stream)) as sender:
            _memcpy(landing, source if source.is_contiguous else gathered(source, sender), sender)
        landing._hold_back_partners(receiver)
        if landing is not target:
            _kernels().copy(target, landing, receiver)


def _capture_between_devices(target: _Array, source: _Array, stream: Stream) -> None:
    # A capture has streams of one device only, and the driver cannot record a copy that it would stage.
    for a in target, source:
        if not can_access(stream.device, a.device):
            raise ValueError(
                f"a graph on {stream.device} can copy an array on {a.device} only after "
                f"`set_peer_access_enabled({a.device!r}, {stream.device!r}, True)`"
            )
    _kernels().copy(target, source, stream)


def _upload(target: _Array, source: _Array, stream: Stream) -> None:
    if not source.is_contiguous and not source.pinned:
        _wait_for_device_copies(source)
        packed = _dense_like(source, CPU)
        packed._copy_from(source)
        return _upload(target, packed, stream)
    if target.is_contiguous and source.is_contiguous:
        _memcpy(target, source, stream)
    elif not source.is_contiguous:
        _kernels().copy(target, source, stream)  # kernels can reach pinned memory
    else:
        landing = temporary(target, stream)
        _memcpy(landing, source, stream)
        _kernels().copy(target, landing, stream)
    return _note_device_copy(source, stream)


def _download(target: _Array, source: _Array, stream: Stream) -> None:
    if not target.pinned and not stream.is_capturing:
        stream._follow_users(source)
        streams.synchronize_stream(stream)  # or the driver would wait, deaf to Ctrl-C and to the kernels' prints
    if target.is_contiguous:
        _memcpy(target, source if source.is_contiguous else gathered(source, stream), stream)
    elif target.pinned:
        _kernels().copy(target, source, stream)
    else:
        packed = _dense_like(target, CPU)
        _download(packed, source, stream)
        _wait_for_device_copies(target)
        return target._copy_from(packed)
    if target.pinned or stream.is_capturing:
        return _note_device_copy(target, stream)
    return streams.synchronize_stream(stream)  # the driver usually waits for pageable memory, but does not promise to


def _memcpy(target: _Array, source: _Array, stream: Stream) -> None:
    stream._memcpy(target, source, target.size * target.dtype._size_)


def temporary(like: _Array, stream: Stream) -> _Array:
    with ScopedStream(stream, sync_enter=False):
        return _dense_like(like, stream.device)


def _may_overlap(first: _Array, second: _Array) -> bool:
    (low, high), (other_low, other_high) = core.address_range(first), core.address_range(second)
    return low < other_high and other_low < high


def stream_for(device: Device, preferred: Stream) -> Stream:
    return preferred if preferred.device is device else get_stream(device)


@contextlib.contextmanager
def handed_over(stream: Stream, worker: Stream) -> Iterator[Stream]:
    """Give the work that is queued on `worker` within the block a place in the order of `stream`."""
    if worker is stream:
        yield worker
        return
    worker.wait_stream(stream)
    try:
        yield worker
    finally:
        stream.wait_stream(worker)


# ---- Fills ----


def fill(target: core.ArrayBase, element: bytes) -> None:
    """Give every element these bytes, on the current stream."""
    if target._is_idle:
        return target._fill(element)
    stream = get_stream(target.device)
    if target.device.is_cpu:
        if not stream.is_capturing:
            _wait_for_device_copies(target)
        elif trace := captures.current_trace():
            trace.filled(target, element, stream)
        return target._fill(element) if stream._is_immediate else target._fill(element, stream)
    if not target.writable:
        raise ValueError(_READ_ONLY)
    return _fill_on_device(target, element, stream) if target.size else None


def _fill_on_device(target: core.ArrayBase, element: bytes, stream: Stream) -> None:
    # The widest word that the element repeats and that its places are aligned to.
    sizes = [size for size in (8, 4, 2, 1) if element == element[:size] * (len(element) // size)]
    sizes = [size for size in sizes if all(n % size == 0 for n in (target._address, *target.strides))]
    if target.is_contiguous and sizes and sizes[-1] <= 4:
        size = next(size for size in sizes if size <= 4)
        count = target.size * len(element) // size
        stream._memset(target._address, int.from_bytes(element[:size], "little"), size, count, writes=(target,))
    elif sizes:
        _kernels().fill(target, element[: sizes[0]], stream)
    else:
        host = allocate(type(target), target.dtype, (), (), CPU, pinned=False, zeroed=False)
        host._fill(element)
        one = temporary(host, stream)
        _memcpy(one, host, stream)
        everywhere = one._alias(one.dtype, target.shape, (0,) * target.ndim, one._address, one, False)
        _kernels().copy(target, everywhere, stream)


def _kernels() -> ModuleType:
    # Not at the top, since launching needs arrays, and arrays need this module.
    from treadle.runtime import transfer_kernels

    return transfer_kernels
