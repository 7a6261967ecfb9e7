"""Finding plugins by their entry points, as late as possible, with each one's failures kept to itself."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from treadle.caching import cached_property
from treadle.errors import PluginError
from treadle.interop import hooks
from treadle.interop.hooks import Converter
from treadle.runtime.tensor_rules import StreamFinder, TensorRules, rule_finders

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
_HOOKS = (
    "treadle_owns",
    "treadle_converter",
    "treadle_stream_bridge",
    "treadle_autograd_adapter",
    "treadle_bytecode_tracer",
)
_CORE_NAMES = ("dlpack", "numpy")  # Treadle has a `from_` function of its own for each


class PluginState(NamedTuple):
    name: str
    available: bool
    detail: str  # the distribution that it came from, or why it is unavailable


class Plugin:
    """One entry point. A failed hook is called again, so that installing a missing library takes effect at once."""

    def __init__(self, entry_point: "EntryPoint") -> None:
        self.name = entry_point.name
        self.origin = f"{entry_point.dist.name} {entry_point.dist.version}" if entry_point.dist else entry_point.value
        self._entry_point = entry_point
        self._answers: dict[str, Any] = {}
        self._lost_rules: PluginError | None = None  # why some type went without this plugin's rules
        self._published: list[tuple[dict[str, Any], str]] = []

    @cached_property
    def _manager(self) -> pluggy.PluginManager:
        # A manager of its own, so that one plugin can neither answer for another nor break its calls.
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(self._entry_point.load(), self.name)
        manager.check_pending()
        if not any(getattr(manager.hook, hook).get_hookimpls() for hook in _HOOKS):
            raise TypeError(f"{self._entry_point.value} implements no hook; mark each with @treadle.interop.hookimpl")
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
            self._disable(error, tensor_type)
            return False

    def _disable(self, error: PluginError, tensor_type: type) -> None:
        """A type's rules are looked up once, so from now on this plugin's tensors may be unprotected."""
        if self._lost_rules is None:
            self._lost_rules = error
            _log.warning("%s; %s and other tensors are shared without its rules", error, tensor_type.__qualname__)
        while self._published:
            namespace, name = self._published.pop()
            namespace.pop(name, None)

    def _check_rules(self) -> None:
        if self._lost_rules is not None:
            raise PluginError(*self._lost_rules.args) from self._lost_rules.__cause__
        self._call("treadle_owns", tensor_type=object)

    def publish(self, prefix: str, namespace: dict[str, Any]) -> Callable[..., Any]:
        """One of the plugin's functions, which is put in `namespace` so that later uses cost nothing."""
        self._check_rules()
        (hook, member), name = _FUNCTIONS[prefix], prefix + self.name
        if (function := getattr(self.answer(hook), member, None)) is None:
            raise AttributeError(f"{_missing(name)}: plugin `{self.name}` does not provide it")
        namespace[name] = function
        self._published.append((namespace, name))
        return function

    def function_names(self) -> list[str]:
        """Without loading the plugin. Until it has answered, only the two that every converter has are certain."""
        return [
            prefix + self.name
            for prefix, (hook, member) in _FUNCTIONS.items()
            if (getattr(self._answers[hook], member, None) if hook in self._answers else prefix in ("from_", "to_"))
        ]

    @property
    def name_problem(self) -> str | None:
        if self.name in _CORE_NAMES:
            return f"its name is unusable, as Treadle has a `from_{self.name}` of its own"
        if not f"from_{self.name}".isidentifier():
            return f"its name is unusable, as `from_{self.name}` is not an identifier"
        return None

    def state(self) -> PluginState:
        if self.name_problem:
            return PluginState(self.name, False, self.name_problem)
        try:
            self._check_rules()
            for hook in _HOOKS[1:]:
                self.answer(hook)
        except PluginError as error:
            return PluginState(self.name, False, _reason(error.__cause__))
        return PluginState(self.name, True, self.origin)


def _reason(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"


def _missing(name: str) -> str:
    return f"module 'treadle' has no attribute {name!r}"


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


def _named_plugins() -> dict[str, Plugin]:
    return {name: plugin for name, plugin in _plugins().items() if not plugin.name_problem}


def function_names() -> list[str]:
    """The names that `provide` knows, as far as that can be told without loading a plugin."""
    return [name for plugin in _named_plugins().values() for name in plugin.function_names()]


def provide(name: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """The function that a plugin adds to the `namespace` of `treadle`, such as `from_torch`.

    Those of an unavailable plugin exist, and raise when they are called, so that `hasattr` never does.
    """
    prefix = next((prefix for prefix in _FUNCTIONS if name.startswith(prefix)), None)
    if prefix is None:
        return _own_function(name)
    if name == "from_ptr" and "ptr" not in _plugins():
        raise AttributeError(f"{_missing(name)}, which Warp has deprecated; use `array(ptr=, shape=, dtype=)`")
    plugins, plugin_name = _named_plugins(), name.removeprefix(prefix)
    if (plugin := plugins.get(plugin_name)) is None:
        raise AttributeError(f"{_missing(name)}: no plugin is named {plugin_name!r}; the plugins are {sorted(plugins)}")

    def retry(*args: Any, **kwargs: Any) -> Any:
        return plugin.publish(prefix, namespace)(*args, **kwargs)

    try:
        return plugin.publish(prefix, namespace)
    except PluginError as error:
        retry.__name__, retry.__qualname__, retry.__doc__ = name, name, f"Raises PluginError: {error}"
        return retry


def _own_function(name: str) -> Callable[..., Any]:
    """One that the adapter of a plugin named x offers under a name that begins with `x_`."""
    plugin = _named_plugins().get(name.partition("_")[0]) if name.strip("_") == name and "_" in name else None
    try:
        functions = getattr(plugin and plugin.answer("treadle_autograd_adapter"), "functions", {})
    except PluginError as error:
        raise AttributeError(f"{_missing(name)}: {error}") from error
    if name not in functions:
        raise AttributeError(_missing(name))
    return functions[name]


def owner_of(tensor_type: type) -> Plugin | None:
    """The plugin that serves ops for a type. One that has an autograd adapter comes before others."""
    owners = [plugin for plugin in _plugins().values() if plugin.owns(tensor_type)]
    return max(owners, key=lambda plugin: plugin.answer("treadle_autograd_adapter") is not None, default=None)


def bytecode_tracers() -> list[hooks.BytecodeTracer]:
    """A broken plugin has none, and says why when it is used."""
    found = []
    for plugin in _plugins().values():
        with contextlib.suppress(PluginError):
            found.append(plugin.answer("treadle_bytecode_tracer"))
    return [tracer for tracer in found if tracer is not None]


def _find_rules(tensor_type: type) -> list[TensorRules]:
    # If an owner is broken this raises, since its tensors cannot be shared safely without its rules.
    return [
        TensorRules(
            read_only=converter.read_only,
            prepare=converter.prepare,
            check_conversion=converter.check_conversion,
            retain=converter.retain,
            on_write=converter.on_write,
            current_stream=_stream_finder(plugin.answer("treadle_stream_bridge")),
            materialise=converter.materialise,
            version=converter.version,
            storage_range=converter.storage_range,
            with_gradient=converter.with_gradient,
        )
        for plugin in _plugins().values()
        if plugin.owns(tensor_type) and (converter := plugin.answer("treadle_converter"))
    ]


def _stream_finder(bridge: hooks.StreamBridge | None) -> StreamFinder | None:
    return None if bridge is None else lambda _, device: bridge.current_stream(device)


rule_finders.append(_find_rules)
