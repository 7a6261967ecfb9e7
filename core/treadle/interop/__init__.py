"""What a plugin needs in order to connect a tensor library to Treadle."""

from treadle.interop.discovery import PluginState, plugin_states
from treadle.interop.hooks import AutogradAdapter, Converter, StreamBridge, follow_gradient, hookimpl, report_writes
from treadle.interop.ops.objects import snapshot
from treadle.interop.ops.operator import Operator
from treadle.interop.ops.specs import TensorSpec
from treadle.interop.ops.xla import XlaCall

__all__ = [
    "AutogradAdapter",
    "Converter",
    "Operator",
    "PluginState",
    "StreamBridge",
    "TensorSpec",
    "XlaCall",
    "follow_gradient",
    "hookimpl",
    "plugin_states",
    "report_writes",
    "snapshot",
]
