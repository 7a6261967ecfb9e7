"""Whose tensors a call was given, and how that library makes more."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from treadle.interop import discovery
from treadle.interop.ops.specs import TensorSpec
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.streams import Stream, get_stream


class Framework:
    """As it stands, one that gets Treadle's arrays back."""

    adapter: Any = None

    def __init__(self, name: str) -> None:
        self.name = name

    def allocator(self, spec: TensorSpec, device: Device) -> Callable[[], Any] | None:
        """Makes uninitialised, contiguous tensors. Without it, results are arrays that go through `convert`."""
        return None

    def convert(self, result: array, like: Any) -> Any:
        namespace = getattr(like, "__array_namespace__", None)
        return namespace().from_dlpack(result) if namespace else result

    def stream(self, device: Device) -> Stream:
        return Stream._default(device) if device.is_cpu else get_stream(device)


class _NumPy(Framework):
    def allocator(self, spec: TensorSpec, device: Device) -> Callable[[], Any]:
        return functools.partial(np.empty, spec.shape, spec.dtype._numpy_)


class _Plugged(Framework):
    def __init__(self, plugin: discovery.Plugin) -> None:
        super().__init__(plugin.name)
        self.adapter = plugin.answer("treadle_autograd_adapter")
        self._converter = plugin.answer("treadle_converter")
        self._bridge = plugin.answer("treadle_stream_bridge")

    def allocator(self, spec: TensorSpec, device: Device) -> Callable[[], Any] | None:
        return self.adapter.allocator(spec, device) if hasattr(self.adapter, "allocator") else None

    def convert(self, result: array, like: Any) -> Any:
        return self._converter.to_tensor(result) if self._converter else super().convert(result, like)

    def stream(self, device: Device) -> Stream:
        if device.is_cpu or self._bridge is None:
            return super().stream(device)
        return Stream(device, cuda_stream=self._bridge.current_stream(device))


TREADLE = Framework("Treadle")
_NUMPY = _NumPy("NumPy")
_plugged = functools.cache(_Plugged)
_unplugged = functools.cache(Framework)
_known: dict[type, Framework] = {}


def framework_of(tensor_type: type) -> Framework:
    return _known.get(tensor_type) or _known.setdefault(tensor_type, _find(tensor_type))


def _find(tensor_type: type) -> Framework:
    if issubclass(tensor_type, array):
        return TREADLE
    if tensor_type is not np.ndarray and (plugin := discovery.owner_of(tensor_type)):
        return _plugged(plugin)
    return _NUMPY if issubclass(tensor_type, np.ndarray) else _unplugged(tensor_type.__module__.partition(".")[0])


def common_framework(op_name: str, tensors: Iterable[tuple[str, Any]]) -> Framework:
    """`tensors` has the name of each. A call without any is Treadle's."""
    found = {framework_of(type(tensor)): what for what, tensor in reversed(list(tensors))}
    if len(found) > 1:
        (first, one), (second, other), *_ = sorted(found.items(), key=lambda item: item[1])
        raise TypeError(
            f"op `{op_name}` takes the tensors of one framework, but `{one}` is from {first.name} and `{other}` from "
            f"{second.name}; convert one of them"
        )
    return next(iter(found), TREADLE)
