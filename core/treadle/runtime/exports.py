"""What other libraries see of an array: DLPack, and the array interfaces of NumPy and CUDA."""

import operator
from typing import Any

from treadle._native import core
from treadle.runtime import layout, transfer
from treadle.runtime.layout import Layout
from treadle.runtime.streams import Stream, get_stream

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, DLPACK_MANAGED = 1, 2, 3, 13

# Both protocols forbid the stream 0, and name the legacy default stream so.
LEGACY_STREAM = 1
NO_ORDER = -1


def stream_number(stream: Stream) -> int:
    return stream.cuda_stream or LEGACY_STREAM


def scalar_layout(a: core.ArrayBase) -> Layout:
    """The layout with the axes of a vector or matrix dtype at its end."""
    dtype = a.dtype
    if not dtype._shape_:
        return Layout(a.shape, a.strides)
    return Layout(a.shape + dtype._shape_, a.strides + layout.dense_strides(dtype._shape_, dtype._scalar_._size_))


def interface(a: core.ArrayBase, typestr: str) -> dict[str, Any]:
    shape, strides = scalar_layout(a)[:2] if a.dtype._shape_ else (a.shape, a.strides)
    return {"version": 3, "typestr": typestr, "shape": shape, "strides": strides, "data": (a._address, not a.writable)}


def cuda_interface(a: core.ArrayBase) -> dict[str, Any]:
    if a.device.is_cpu:
        raise AttributeError("a CPU array has no `__cuda_array_interface__`")
    storage, stream = a.dtype._numpy_, get_stream(a.device)
    described = interface(a, storage.str)  # bfloat16 is "<V2", as in torch
    if storage.names:
        described["descr"] = storage.descr
    if a.is_contiguous:
        described["strides"] = None
    if not a.size:
        described["data"] = (0, not a.writable)
    core.expose(a)
    a._lend(stream)
    if stream.is_capturing:  # waiting for the stream would spoil the capture
        return described | {"stream": None}
    vars(a._root).setdefault("_published_streams", set()).add(stream)  # the handle must last as long as the array
    return described | {"stream": stream_number(stream)}


def dlpack_device(a: core.ArrayBase) -> tuple[int, int]:
    if a.device.is_cuda:
        return DLPACK_CUDA, a.device.ordinal
    return DLPACK_PINNED if a.pinned else DLPACK_CPU, 0


def dlpack(a: core.ArrayBase, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    versioned = max_version is not None and bool(max_version[0] >= 1)
    if a._is_idle and stream is None and dl_device is None and not copy:  # the usual case, kept short
        return core.export_dlpack(a, versioned, False, False)
    wanted = None if dl_device is None else tuple(dl_device)
    if wanted == (DLPACK_CPU, 0):
        if a.device.is_cuda and copy is not False:
            return capsule(transfer.download(a), stream, versioned, True)
        wanted = None if a.device.is_cpu else wanted
    if wanted not in (None, dlpack_device(a)):
        raise BufferError(f"an array on {a.device} cannot be shared with DLPack device {wanted}")
    exported = transfer.cloned(a, a.device, a.pinned) if copy else a
    return capsule(exported, stream, versioned, bool(copy), as_pinned=wanted == (DLPACK_PINNED, 0))


def capsule(a: core.ArrayBase, stream: Any, versioned: bool, copied: bool, as_pinned: bool = False) -> Any:
    """A DLPack capsule whose memory is ready on the consumer's `stream`.

    Pinned memory goes as CPU memory unless `as_pinned`, as torch's does, since not every consumer takes it otherwise.
    """
    if not a._is_idle:
        core.expose(a)  # now, so that the consumer also waits for a tape's copy
    if not a._is_idle and a.device.is_cuda:
        consumer = _consumer(stream)
        a._lend(get_stream(a.device), None if consumer == NO_ORDER else consumer)
    elif stream is not None and stream != NO_ORDER:
        raise BufferError(f"a CPU array is ready when it is exported, so `stream` must be None, not {stream!r}")
    elif not a._is_idle:
        transfer.wait_for_host(a, only_shares=True)
        a._lend()
    return core.export_dlpack(a, versioned, copied, as_pinned)


def _consumer(stream: Any) -> int:
    if stream is None:
        return LEGACY_STREAM
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(f"`stream` must be the integer handle of a CUDA stream or None, not {type(stream).__name__}")
    handle = operator.index(stream)
    if handle != NO_ORDER and not 0 < handle < 2**64:
        raise ValueError(f"stream={handle} names no CUDA stream; the legacy default one is 1 or None, and -1 is none")
    return handle
