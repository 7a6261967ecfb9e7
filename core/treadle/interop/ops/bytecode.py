"""Calls as a compiler of Python's bytecode sees them.

It cannot trace the loading of a plugin, so each plugin's `BytecodeTracer` prepares it when the first op is declared.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle.interop import discovery
from treadle.interop.ops.frameworks import framework_of
from treadle.interop.ops.objects import meshes_with_points, with_points_last

if TYPE_CHECKING:
    from treadle.interop.ops.op import Op

# By framework. What runs while tracing can return strings, but no function.
_traceable: dict[str, Callable[..., Sequence[Any]]] = {}


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


call_untraced: Callable[..., Any] = _call


@functools.cache
def prepare_tracers(call: Callable[..., Any]) -> None:
    """`call` is the method that calls an op."""
    global call_untraced
    for tracer in discovery.bytecode_tracers():
        call_untraced = tracer.untraced(call_untraced)
        if hasattr(tracer, "trace_instead"):
            tracer.trace_instead(call, _call_traced)
            tracer.run_while_tracing(_traced_route)


def _call_traced(op: "Op", /, *args: Any, **kwargs: Any) -> Any:
    args = op._bound(args, kwargs)
    meshes = meshes_with_points(args)
    operands = with_points_last(args, meshes)
    framework, key = _traced_route(op, meshes, tuple(type(each) for each in operands))
    if not framework:
        return call_untraced(op, *args)
    results = _traceable[framework](key, *operands)
    return results[0] if op._is_single else tuple(results)


def _traced_route(op: "Op", meshes: tuple[int, ...], types: tuple[type, ...]) -> tuple[str, str]:
    """The name of the framework, if it has a way to be traced, and its key for the operator."""
    values = op._spelled_by_numpy(types)
    frameworks = {framework_of(each) for k, each in enumerate(types) if k not in values and hasattr(each, "__dlpack__")}
    framework = frameworks.pop() if len(frameworks) == 1 else None
    if framework is None or not hasattr(framework.adapter, "wrap_traced"):
        return "", ""
    _traceable[framework.name], key = framework.adapter.wrap_traced(op._operator(meshes))
    return framework.name, key
