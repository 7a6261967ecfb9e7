"""Operators as `torch.library` ops, for tracers and for tensors that only the dispatcher understands.

There is one op for each count of tensors and results, such as `treadle::call_2_1`. Its key names a `_Site`, which has
the operator and its constants. Its tensors are the operator's, then the tickets of operands, then the operator's own.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad

from treadle.interop import Operator, TensorSpec, snapshot
from treadle_torch.convert import dtype_from_torch, exact_dtype
from treadle_torch.keys import key_for, named
from treadle_torch.tickets import LIBRARY, TAGS, Ticket, Ticketed, redeemed

Differentiable = Callable[..., Sequence[Tensor]]  # takes an operator, then its operands

_NOT_PLAIN = (DispatchKey.Python, DispatchKey.Meta, DispatchKey.ZeroTensor, DispatchKey.Negative)


def is_plain(operand: Any) -> bool:
    """Whether Treadle can take it as it is."""
    if not isinstance(operand, Tensor):
        return not isinstance(operand, SymInt | SymFloat | SymBool | Ticket)
    if torch._C._functorch.is_functorch_wrapped_tensor(operand) or torch._C._functorch.is_legacy_batchedtensor(operand):
        return False
    return not (operand.is_meta or any(map(torch._C._dispatch_keys(operand).has, _NOT_PLAIN)))


class _Site:
    """A call, without what varies between runs of a graph: its tensors, tickets and symbolic integers."""

    def __init__(self, operator: Operator | Ticketed, operands: Sequence[Any], results: Sequence[TensorSpec]) -> None:
        self._operator = dataclasses.replace(operator, tensor=None) if isinstance(operator, Ticketed) else operator
        self.tensors = [k for k, each in enumerate(operands) if isinstance(each, Tensor)]
        self.tickets = {k: each.key for k, each in enumerate(operands) if isinstance(each, Ticket)}
        self.integers = [k for k, each in enumerate(operands) if isinstance(each, SymInt)]
        varying = {*self.tensors, *self.tickets, *self.integers}
        self.constants = [None if k in varying else snapshot(each) for k, each in enumerate(operands)]
        self.results = [(len(shape), exact_dtype(dtype)) for shape, dtype in results]

    def operator(self, tensors: Sequence[Tensor], *, is_real: bool) -> Any:
        if not isinstance(self._operator, Ticketed):
            return self._operator
        ticketed = dataclasses.replace(self._operator, tensor=tensors[-1])
        return ticketed.redeemed() if is_real else ticketed

    def operands(self, tensors: Sequence[Tensor], integers: Sequence[Any], *, is_real: bool) -> list[Any]:
        operands = [*self.constants]
        for k, tensor in zip((*self.tensors, *self.tickets), tensors, strict=False):
            operands[k] = tensor
        for k, key in self.tickets.items():
            operands[k] = redeemed(operands[k]) if is_real else Ticket(operands[k], key)
        for k, integer in zip(self.integers, integers, strict=False):
            operands[k] = integer
        return operands


def is_recording_a_graph() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def call(called: Operator | Ticketed, operands: Sequence[Any], differentiable: Differentiable) -> tuple[Tensor, ...]:
    operator, last = (called.operator, [called.tensor]) if isinstance(called, Ticketed) else (called, [])
    if torch._C._is_tracing():
        raise RuntimeError(f"`torch.jit.trace` cannot record op `{operator.name}`; use `torch.export` or `compile`")
    operands = [_specialised(each) for each in operands]
    results = results_of(operator, operands)
    site = _Site(called, operands, results)
    # Inductor caches by a graph's text, so that has to hold the sizes and dtypes of the results.
    label = f"{operator.name} -> {', '.join(f'{dtype} {rank}-d' for rank, dtype in site.results)};"
    key = key_for(site, label, is_kept=is_recording_a_graph())
    tensors = [operands[k] for k in site.tensors] + [operands[k].tensor for k in site.tickets] + last
    integers = [operands[k] for k in site.integers] + [size for result in results for size in result.shape]
    return _as_tuple(_op(len(tensors), len(results), differentiable)(*tensors, integers, key))


def results_of(operator: Operator, operands: Sequence[Any]) -> tuple[TensorSpec, ...]:
    return operator.results(*[_described(_specialised(each)) for each in operands])


def _specialised(operand: Any) -> Any:
    """Reading a symbol makes the graph depend on its value. Only an integer by itself can stay a symbol."""
    if type(operand) in (list, tuple):
        return type(operand)(int(each) if isinstance(each, SymInt) else _specialised(each) for each in operand)
    if isinstance(operand, SymBool):
        return bool(operand)
    return float(operand) if isinstance(operand, SymFloat) else operand


def _described(operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return TensorSpec(tuple(operand.shape), dtype_from_torch(operand.dtype))
    return named(operand.key)() if isinstance(operand, Ticket) else operand


@functools.cache
def _op(tensor_count: int, result_count: int, differentiable: Differentiable) -> Any:
    name = f"call_{tensor_count}_{result_count}"
    tensors, results = ", ".join(f"Tensor t{k}" for k in range(tensor_count)), ", ".join(["Tensor"] * result_count)
    LIBRARY.define(f"{name}({tensors}, SymInt[] integers, str key) -> ({results})", tags=TAGS)
    op = getattr(torch.ops.treadle, name).default
    LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, functools.partial(_run_with_autograd, op, differentiable), "Autograd")
    torch.library.register_fake(op, _run_fake, lib=LIBRARY)
    return op


def _run(*arguments: Any) -> Any:
    *tensors, integers, key = arguments
    site = named(key)
    return _as_returned(site.operator(tensors, is_real=True).run(*site.operands(tensors, integers, is_real=True)))


def _run_fake(*arguments: Any) -> Any:
    *tensors, integers, key = arguments
    site = named(key)
    sizes = iter(integers[len(site.integers) :])
    return _as_returned(
        [tensors[0].new_empty([*itertools.islice(sizes, rank)], dtype=dtype) for rank, dtype in site.results]
    )


def _run_with_autograd(op: Any, differentiable: Differentiable, *arguments: Any) -> Any:
    *tensors, integers, key = arguments
    if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)):
        site = named(key)
        is_real = all(map(is_plain, tensors[len(site.tensors) :])) and not is_recording_a_graph()
        operands = site.operands(tensors, integers, is_real=is_real)
        return _as_returned(differentiable(site.operator(tensors, is_real=is_real), *operands))
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _as_returned(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)
