"""Calls as the compilers of bytecode see them: torch's Dynamo, and Paddle's `to_static`.

They cannot trace the loading of a plugin, and no plugin can prepare them before the first call. So an op carries the
marks that Dynamo looks for, which are plain attributes and cost other callers nothing, and pauses Paddle's translator.
"""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle.geometry.mesh import MeshWithPoints
from treadle.interop.ops.frameworks import framework_of

if TYPE_CHECKING:
    from treadle.interop.ops.op import Op

Function = TypeVar("Function", bound=Callable[..., Any])

# By framework. What runs while tracing can return strings, but no function.
_traceable: dict[str, Callable[..., Sequence[Any]]] = {}


def _marked(name: str, value: Any) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        setattr(function, name, value)
        return function

    return mark


def traced_as(stand_in: Callable[..., Any]) -> Callable[[Function], Function]:
    return _marked("_torchdynamo_inline", stand_in)


_run_while_tracing = _marked("_dynamo_marked_constant", True)
_left_out_of_graphs = _marked("_torchdynamo_disable", True)


def untranslated(function: Callable[..., Any], *args: Any) -> Any:
    paddle = sys.modules.get("paddle.base.core")
    if paddle is None:
        return function(*args)
    translator = paddle.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        paddle.set_eval_frame(translator)


def call_traced(op: "Op", /, *args: Any, **kwargs: Any) -> Any:
    args = op._bound(args, kwargs)
    meshes = tuple(k for k, each in enumerate(args) if type(each) is MeshWithPoints)
    operands = [each.mesh if k in meshes else each for k, each in enumerate(args)] + [args[k].points for k in meshes]
    framework, key = _traced_route(op, meshes, tuple(type(each) for each in operands))
    if not framework:
        return _call_untraced(op, args)
    results = _traceable[framework](key, *operands)
    return results[0] if op._is_single else tuple(results)


@_run_while_tracing
def _traced_route(op: "Op", meshes: tuple[int, ...], types: tuple[type, ...]) -> tuple[str, str]:
    """The name of the framework, if it has a way to be traced, and its key for the operator."""
    values = {k for k, name in enumerate(op._names) if types[k] is np.ndarray and op._declaration.takes_value(name)}
    frameworks = {framework_of(each) for k, each in enumerate(types) if k not in values and hasattr(each, "__dlpack__")}
    if len(frameworks) != 1 or not hasattr((framework := frameworks.pop()).adapter, "wrap_traced"):
        return "", ""
    _traceable[framework.name], key = framework.adapter.wrap_traced(op._operator(meshes))
    return framework.name, key


@_left_out_of_graphs
def _call_untraced(op: "Op", args: tuple[Any, ...]) -> Any:
    return op(*args)
