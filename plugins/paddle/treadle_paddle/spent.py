"""Layers that `backward` has been through.

Paddle then frees a layer's context, whatever `retain_graph` says, and the next pass that meets the layer crashes the
process. A hook on the layer stops a second `backward`. `paddle.grad` copies the whole graph before it runs any hook, so
it has to be stopped at its entry.
"""

import ctypes
import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import eager

import treadle as tr

# Those of the layers that some pass has been through, by the address of the layer's node.
_visited: "weakref.WeakValueDictionary[int, Sentry]" = weakref.WeakValueDictionary()


def _references_leaked_by_grad_fn() -> int:
    leaf = paddle.to_tensor(0.0, place=paddle.CPUPlace(), stop_gradient=False)
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    _ = leaf.grad_fn is None
    return 0 if node is None else sys.getrefcount(node) - before


_LEAKED = _references_leaked_by_grad_fn()
_release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))


def _node_of(t: Tensor) -> Any:
    """`t.grad_fn`, which in Paddle 3.3 comes with a reference too many, and so would keep the whole graph for ever."""
    node = t.grad_fn
    if _LEAKED == 1 and node is not None:
        _release(node)
    return node


class Sentry:
    """The hook of one layer, which lives as long as that does. `context` is anything that only its context holds."""

    __slots__ = ("__weakref__", "_context", "_op_name", "node")

    def __init__(self, result: Tensor, context: object, op_name: str) -> None:
        self.node, self._context, self._op_name = _node_of(result).node_ptr(), weakref.ref(context), op_name
        result._register_grad_hook(self)

    @property
    def is_spent(self) -> bool:
        return self._context() is None

    def __call__(self, _: Any) -> None:
        if self.is_spent:
            raise self.refusal()
        _visited[self.node] = self

    def refusal(self) -> tr.GradientError:
        return tr.GradientError(
            f"`backward` has already been through this call of op `{self._op_name}`, and Paddle allows no pass after "
            "that, even with `retain_graph`; leave `backward` for last, with the losses added up, and before it use "
            "`paddle.grad(..., retain_graph=True)`; or `detach()` what came from the op"
        )


def _refuse_spent_layers(outputs: Sequence[Tensor]) -> None:
    sentries = [each() for each in _visited.valuerefs()]  # a copy, as other threads may be adding
    spent = {sentry.node: sentry for sentry in sentries if sentry is not None and sentry.is_spent}
    pending, seen = [*map(_node_of, outputs)] if spent else [], set()
    while pending:
        node = pending.pop()
        if node is None or (address := node.node_ptr()) in seen:
            continue
        if address in spent:
            raise spent[address].refusal()
        seen.add(address)
        pending += node.next_functions


_run_partial_grad = eager.run_partial_grad


@functools.wraps(_run_partial_grad)
def _run_partial_grad_unless_spent(outputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    _refuse_spent_layers(outputs)
    return _run_partial_grad(outputs, *args, **kwargs)


eager.run_partial_grad = _run_partial_grad_unless_spent
