"""The entry point. It imports paddle only when asked for the converter, the bridge or the adapter."""

import sys
from types import ModuleType

from treadle.interop import AutogradAdapter, Converter, StreamBridge, hookimpl
from treadle_paddle import tracer


@hookimpl
def treadle_owns(tensor_type: type) -> bool:
    paddle = sys.modules.get("paddle")
    return paddle is not None and issubclass(tensor_type, paddle.Tensor)


@hookimpl
def treadle_converter() -> Converter:
    from treadle_paddle.convert import CONVERTER

    return CONVERTER


@hookimpl
def treadle_stream_bridge() -> StreamBridge:
    from treadle_paddle import streams

    return streams


@hookimpl
def treadle_autograd_adapter() -> AutogradAdapter:
    from treadle_paddle import autograd

    return autograd


@hookimpl
def treadle_bytecode_tracer() -> ModuleType:
    return tracer
