"""Paddle's CUDA streams as Treadle's, and back. The module is the plugin's `StreamBridge`."""

from typing import Any

import paddle

import treadle as tr
from treadle_paddle.convert import device_from_paddle, device_to_paddle

# Paddle's allocator goes on using a stream's handle after the last reference to its wrapper, so these are never let go.
_lent: dict[tr.Stream, paddle.device.Stream] = {}


def current_stream(device: tr.Device) -> int:
    return paddle.device.current_stream(device_to_paddle(device)).stream_base.raw_stream


def stream_from(stream_or_device: Any = None) -> tr.Stream:
    """Return a Paddle CUDA stream as a Treadle stream. A place, a name or None stands for its current stream."""
    stream = stream_or_device
    if not isinstance(stream, paddle.device.Stream):
        place = paddle.device.get_device() if stream is None else stream
        device = place if isinstance(place, tr.Device) else device_from_paddle(place)
        _check_cuda(device)
        stream = paddle.device.current_stream(device_to_paddle(device))
    base = stream.stream_base
    return tr.Stream(f"cuda:{base.place.get_device_id()}", cuda_stream=base.raw_stream, owner=stream)


def stream_to(stream_or_device: Any = None) -> paddle.device.Stream:
    """Return a Treadle CUDA stream as a Paddle stream. A Treadle device, or None, stands for its current stream."""
    stream = stream_or_device if isinstance(stream_or_device, tr.Stream) else tr.get_stream(stream_or_device)
    _check_cuda(stream.device)
    if isinstance(stream.owner, paddle.device.Stream):
        return stream.owner
    if stream not in _lent:
        _lent[stream] = paddle.device.get_stream_from_external(stream.cuda_stream, device_to_paddle(stream.device))
    return _lent[stream]


def _check_cuda(device: tr.Device) -> None:
    if not device.is_cuda:
        raise ValueError("Paddle has streams only on CUDA, not on the CPU")
    if not paddle.is_compiled_with_cuda():
        raise RuntimeError("Paddle has streams only on CUDA, and this Paddle was built without it")
