"""Operators as `torch.library` ops, for tracers and for tensors that only the dispatcher understands.

A graph holds only tensors, numbers and strings. So there is one op for each count of tensors and results, such as
`treadle::call_2_1`, and its key names a `_Site`, which has the operator and its constants.
"""

import dataclasses
import functools
import itertools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad

import treadle as tr
from treadle.interop import Operator, TensorSpec, snapshot
from treadle_torch.convert import dtype_from_torch, exact_dtype

Differentiable = Callable[..., Sequence[Tensor]]  # takes an operator, then its operands

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)  # a replay would skip the Python in a kernel
_NOT_PLAIN = (DispatchKey.Python, DispatchKey.Meta, DispatchKey.ZeroTensor, DispatchKey.Negative)

_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_in_graphs: list[Any] = []  # nothing tells when a graph is gone
_serials = itertools.count()


def is_plain(operand: Any) -> bool:
    """Whether Treadle can take it as it is."""
    if not isinstance(operand, Tensor):
        return not isinstance(operand, SymInt | SymFloat | SymBool | Ticket)
    if torch._C._functorch.is_functorch_wrapped_tensor(operand) or torch._C._functorch.is_legacy_batchedtensor(operand):
        return False
    return not (operand.is_meta or any(map(torch._C._dispatch_keys(operand).has, _NOT_PLAIN)))


def key_for(value: Any, label: str, *, is_kept: bool) -> str:
    """Keys repeat from run to run, so that Inductor's cache hits, except in graphs that another process may load."""
    key = f"{label} {uuid.uuid4() if torch.compiler.is_exporting() else next(_serials)}"
    _named[key] = value
    if is_kept:
        _in_graphs.append(value)
    return key


def named(key: str) -> Any:
    if (value := _named.get(key)) is None:
        raise RuntimeError(f"a graph calls the Treadle op {key!r}, which runs only in the process that traced it")
    return value


@dataclasses.dataclass(eq=False)
class Ticket:
    """An object that can change, such as a Mesh. Each run of a graph takes a snapshot, which `tensor` carries."""

    tensor: Tensor
    key: str  # of a function that gives the object


def ticket_for(key: str) -> Ticket:
    with torch._C._DisableFuncTorch():  # so that it is valid at every level
        return Ticket(torch.ops.treadle.snapshot(key), key)


def _take_snapshot(key: str) -> Tensor:
    ticket = _blank_ticket(key)
    ticket.untyped_storage()._treadle_snapshot = snapshot(named(key)())
    return ticket


def _blank_ticket(_: str) -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _redeemed(ticket: Tensor) -> Any:
    try:
        return ticket.untyped_storage()._treadle_snapshot
    except AttributeError:
        raise tr.GradientError(
            "the tensors saved for a compiled op were copied, which loses the object that it was given; pass its ID"
        ) from None


_LIBRARY.define("snapshot(str key) -> Tensor", tags=_TAGS)
_LIBRARY.impl("snapshot", _take_snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("treadle::snapshot", _blank_ticket, lib=_LIBRARY)


class _Site:
    """A call, without what varies between runs of a graph: its tensors, tickets and symbolic integers."""

    def __init__(self, operator: Operator, operands: Sequence[Any], results: Sequence[TensorSpec]) -> None:
        self.operator = operator
        self.tensors = [k for k, each in enumerate(operands) if isinstance(each, Tensor)]
        self.tickets = {k: each.key for k, each in enumerate(operands) if isinstance(each, Ticket)}
        self.integers = [k for k, each in enumerate(operands) if isinstance(each, SymInt)]
        varying = {*self.tensors, *self.tickets, *self.integers}
        self.constants = [None if k in varying else snapshot(each) for k, each in enumerate(operands)]
        self.results = [(len(shape), exact_dtype(dtype)) for shape, dtype in results]

    def operands(self, tensors: Sequence[Tensor], integers: Sequence[Any], *, is_real: bool) -> list[Any]:
        operands = [*self.constants]
        for k, tensor in zip((*self.tensors, *self.tickets), tensors, strict=True):
            operands[k] = tensor
        for k, key in self.tickets.items():
            operands[k] = _redeemed(operands[k]) if is_real else Ticket(operands[k], key)
        for k, integer in zip(self.integers, integers, strict=False):
            operands[k] = integer
        return operands


def call(operator: Operator, operands: Sequence[Any], differentiable: Differentiable) -> tuple[Tensor, ...]:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if torch._C._is_tracing():
        raise RuntimeError(f"`torch.jit.trace` cannot record op `{operator.name}`; use `torch.export` or `compile`")
    operands = [_specialised(each) for each in operands]
    results = operator.results(*map(_described, operands))
    site = _Site(operator, operands, results)
    # Inductor caches by a graph's text, so that has to hold the sizes and dtypes of the results.
    label = f"{operator.name} -> {', '.join(f'{dtype} {rank}-d' for rank, dtype in site.results)};"
    key = key_for(site, label, is_kept=get_proxy_mode() is not None)
    tensors = [operands[k] for k in site.tensors] + [operands[k].tensor for k in site.tickets]
    integers = [operands[k] for k in site.integers] + [size for result in results for size in result.shape]
    return _as_tuple(_op(len(tensors), len(results), differentiable)(*tensors, integers, key))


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
    _LIBRARY.define(f"{name}({tensors}, SymInt[] integers, str key) -> ({results})", tags=_TAGS)
    op = getattr(torch.ops.treadle, name).default
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, functools.partial(_run_with_autograd, op, differentiable), "Autograd")
    torch.library.register_fake(op, _run_fake, lib=_LIBRARY)
    return op


def _run(*arguments: Any) -> Any:
    *tensors, integers, key = arguments
    site = named(key)
    return _as_returned(site.operator.run(*site.operands(tensors, integers, is_real=True)))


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
        operands = site.operands(tensors, integers, is_real=all(map(is_plain, tensors[len(site.tensors) :])))
        return _as_returned(differentiable(site.operator, *operands))
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _as_returned(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)
