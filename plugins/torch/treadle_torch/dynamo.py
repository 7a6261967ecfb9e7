"""What `torch.compile` sees of an op: one call in its graph, into which only AOTAutograd looks."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import SymFloat, Tensor

from treadle.interop import snapshot
from treadle_torch import keys, tickets
from treadle_torch.autograd import apply


def call(key: str, *operands: Any) -> Sequence[Tensor]:
    """Dynamo traces this. A graph cannot hold an object, so each becomes a string, its key."""
    device = next(each.device for each in operands if isinstance(each, Tensor))
    values = [torch.as_tensor(each, device=device) if isinstance(each, np.ndarray) else each for each in operands]
    return _call_in_graph(key, *[each if _fits_graph(each) else hold(each) for each in values])


def _fits_graph(operand: Any) -> bool:
    if isinstance(operand, (list, tuple)):
        return all(_fits_graph(each) for each in operand)
    return operand is None or isinstance(operand, (Tensor, int, float))


class _Held:
    def __init__(self, value: Any) -> None:
        self.can_change = snapshot(value) is not value and not isinstance(value, list | tuple)
        # Dynamo's guards drop a graph with its objects, and a snapshot keeps them for the backward pass.
        self._get = weakref.ref(value) if self.can_change else lambda: value

    def __call__(self) -> Any:
        if (value := self._get()) is None:
            raise ReferenceError("an object that was passed to an op is gone; keep it for as long as the graph runs")
        return value


@torch.compiler.assume_constant_result
def hold(value: Any) -> str:
    return keys.key_for(_Held(value), type(value).__name__, is_kept=True)


@torch.compiler.allow_in_graph
def _call_in_graph(key: str, *arguments: Any) -> Sequence[Tensor]:
    operator, operands = keys.named(key)(), [*arguments]
    like = next(each for each in arguments if isinstance(each, Tensor))
    for k, each in enumerate(arguments):
        if isinstance(each, str):
            held = keys.named(each)
            is_traced = torch._C._len_torch_dispatch_stack() > 0
            operands[k] = tickets.ticket_for(each) if held.can_change and is_traced else snapshot(held())
        elif isinstance(each, SymFloat) and operator.takes_float_tensor(k):
            # Used as a number, each new value would compile the graph again.
            operands[k] = torch.ones((), dtype=torch.float64, device=like.device) * each
    return apply(operator, *operands)
