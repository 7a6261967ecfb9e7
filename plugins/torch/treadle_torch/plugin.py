"""The entry point. It imports torch only when asked for the converter, the bridge or the adapter."""

import sys
from types import ModuleType

from treadle.interop import AutogradAdapter, Converter, StreamBridge, hookimpl
from treadle_torch import tracer


@hookimpl
def treadle_owns(tensor_type: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(tensor_type, torch.Tensor)


@hookimpl
def treadle_converter() -> Converter:
    from treadle_torch.convert import CONVERTER

    return CONVERTER


@hookimpl
def treadle_stream_bridge() -> StreamBridge:
    from treadle_torch import streams

    return streams


@hookimpl
def treadle_autograd_adapter() -> AutogradAdapter:
    from treadle_torch import autograd

    return autograd


@hookimpl
def treadle_bytecode_tracer() -> ModuleType:
    return tracer
