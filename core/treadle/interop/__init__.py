"""What a plugin needs in order to connect a tensor library to Treadle."""

from treadle.interop.discovery import PluginState, plugin_states
from treadle.interop.hooks import AutogradAdapter, Converter, StreamBridge, hookimpl, report_writes

__all__ = [
    "AutogradAdapter",
    "Converter",
    "PluginState",
    "StreamBridge",
    "hookimpl",
    "plugin_states",
    "report_writes",
]
