"""torch's CUDA streams as Treadle's, and back. The module is the plugin's `StreamBridge`."""

from typing import Any

import torch

import treadle as tr
from treadle_torch.convert import device_from_torch

# torch's allocator goes on using a stream's handle after the last reference to its wrapper, so these are never let go.
_lent: dict[tr.Stream, torch.cuda.Stream] = {}


def current_stream(device: tr.Device) -> int:
    return torch.cuda.current_stream(device.ordinal).cuda_stream


def stream_from(stream_or_device: Any = None) -> tr.Stream:
    """Return a torch CUDA stream as a Treadle stream. A torch device, or None, stands for its current stream."""
    stream = stream_or_device
    if not isinstance(stream, torch.cuda.Stream):
        if not isinstance(stream, torch.device | tr.Device | str | int | None):
            raise TypeError(f"stream_from_torch takes a torch CUDA stream or a device, not {type(stream).__name__}")
        if not torch.cuda.is_available():
            raise RuntimeError("torch has streams only on CUDA, and this torch has no CUDA device")
        stream = torch.cuda.current_stream(str(stream) if isinstance(stream, tr.Device) else stream)
    return tr.Stream(device_from_torch(stream.device), cuda_stream=stream.cuda_stream, owner=stream)


def stream_to(stream_or_device: Any = None) -> torch.cuda.Stream:
    """Return a Treadle CUDA stream as a torch stream. A Treadle device, or None, stands for its current stream."""
    stream = stream_or_device if isinstance(stream_or_device, tr.Stream) else tr.get_stream(stream_or_device)
    if not stream.device.is_cuda:
        raise ValueError("torch has streams only on CUDA, and this is a stream of the CPU")
    if isinstance(stream.owner, torch.cuda.Stream):
        return stream.owner
    if stream.cuda_stream in (0, 1):  # given 0, some versions of ExternalStream make a new stream
        return torch.cuda.default_stream(stream.device.ordinal)
    if stream not in _lent:
        _lent[stream] = torch.cuda.ExternalStream(stream.cuda_stream, stream.device.ordinal)
    return _lent[stream]
