"""Finding plugins by their entry points, as late as possible, with each one's failures kept to itself."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from treadle.errors import PluginError
from treadle.interop import hooks
from treadle.interop.hooks import Converter
from treadle.runtime import tensors
from treadle.runtime.cuda_tensors import StreamFinder

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_log = logging.getLogger("treadle")

# The prefix of a public function's name, then the hook and the member of its answer that provide it.
_FUNCTIONS = {
    "from_": ("treadle_converter", "from_tensor"),
    "to_": ("treadle_converter", "to_tensor"),
    "dtype_from_": ("treadle_converter", "dtype_from"),
    "dtype_to_": ("treadle_converter", "dtype_to"),
    "device_from_": ("treadle_converter", "device_from"),
    "device_to_": ("treadle_converter", "device_to"),
    "stream_from_": ("treadle_stream_bridge", "stream_from"),
    "stream_to_": ("treadle_stream_bridge", "stream_to"),
}


class PluginState(NamedTuple):
    name: str
    available: bool
    detail: str  # the distribution that it came from, or why it is unavailable


class Plugin:
    """One entry point. Answers are kept and failures are not, so installing a missing library takes effect at once."""

    def __init__(self, entry_point: "EntryPoint") -> None:
        self.name = entry_point.name
        self.origin = f"{entry_point.dist.name} {entry_point.dist.version}" if entry_point.dist else entry_point.value
        self._entry_point = entry_point
        self._answers: dict[str, Any] = {}

    @functools.cached_property
    def _manager(self) -> pluggy.PluginManager:
        # A manager of its own, so that one plugin can neither answer for another nor break its calls.
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(self._entry_point.load(), self.name)
        manager.check_pending()
        return manager

    def _call(self, hook: str, **arguments: Any) -> Any:
        try:
            answer = getattr(self._manager.hook, hook)(**arguments)
            if hook == "treadle_converter" and not isinstance(answer, Converter | None):
                raise TypeError(f"{hook} must return a Converter, not {type(answer).__name__}")
        except (Exception, SystemExit) as error:
            raise PluginError(f"plugin `{self.name}` is unavailable: {_reason(error)}") from error
        return answer

    def answer(self, hook: str) -> Any:
        """What a hook without arguments returns, or None if the plugin lacks it."""
        if hook not in self._answers:
            self._answers[hook] = self._call(hook)
        return self._answers[hook]

    def owns(self, tensor_type: type) -> bool:
        try:
            return bool(self._call("treadle_owns", tensor_type=tensor_type))
        except PluginError as error:
            _log.info("%s", error)
            return False

    def state(self) -> PluginState:
        try:
            self._call("treadle_owns", tensor_type=object)
            for hook in ("treadle_converter", "treadle_stream_bridge", "treadle_autograd_adapter"):
                self.answer(hook)
        except PluginError as error:
            return PluginState(self.name, False, _reason(error.__cause__))
        return PluginState(self.name, True, self.origin)


def _reason(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"


@functools.cache
def _entry_points() -> list[Plugin]:
    from importlib.metadata import entry_points  # slow to import, and NumPy users never need it

    return sorted(map(Plugin, entry_points(group=hooks.PROJECT)), key=lambda plugin: plugin.name)


def _plugins() -> dict[str, Plugin]:
    """Each name goes to the first distribution on `sys.path` that uses it."""
    return {plugin.name: plugin for plugin in reversed(_entry_points())}


def plugin_states() -> list[PluginState]:
    """Return the state of every installed plugin. This loads them all, with their libraries."""
    winners = _plugins()
    return [
        plugin.state()
        if winners[plugin.name] is plugin
        else PluginState(plugin.name, False, f"{plugin.origin} uses a name that {winners[plugin.name].origin} has")
        for plugin in _entry_points()
    ]


def plugin_function(name: str) -> Callable[..., Any]:
    """The function that a plugin provides as `treadle.<name>`, such as `from_torch`."""
    missing = f"module 'treadle' has no attribute {name!r}"
    prefix = next((prefix for prefix in _FUNCTIONS if name.startswith(prefix)), None)
    if prefix is None:
        raise AttributeError(missing)
    plugins, plugin_name = _plugins(), name.removeprefix(prefix)
    if plugin_name not in plugins:
        raise AttributeError(f"{missing}: no plugin is named {plugin_name!r}; the plugins are {sorted(plugins)}")
    hook, member = _FUNCTIONS[prefix]
    function = getattr(plugins[plugin_name].answer(hook), member, None)
    if function is None:
        raise AttributeError(f"{missing}: plugin `{plugin_name}` does not provide it")
    return function


def _find_rules(tensor_type: type) -> tensors.TensorRules | None:
    for plugin in _plugins().values():
        # If the owner is broken this raises, since its tensors cannot be shared safely without its rules.
        if plugin.owns(tensor_type) and (converter := plugin.answer("treadle_converter")):
            rules = converter.read_only, converter.prepare, converter.retain, converter.on_write
            return tensors.TensorRules(*rules, _stream_finder(plugin.answer("treadle_stream_bridge")))
    return None


def _stream_finder(bridge: hooks.StreamBridge | None) -> StreamFinder | None:
    return None if bridge is None else lambda _, device: bridge.current_stream(device)


tensors.rule_finders.append(_find_rules)
