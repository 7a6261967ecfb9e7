"""Tensors that carry a snapshot from one run of a graph to its backward pass, which saves them like any other."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import treadle as tr
from treadle.interop import Operator, snapshot
from treadle_torch import keys

LIBRARY = torch.library.Library("treadle", "FRAGMENT")
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)  # a replay would skip the Python in a kernel


@dataclasses.dataclass(eq=False)
class Ticket:
    """An operand that can change, such as a Mesh."""

    tensor: Tensor
    key: str  # of a function that gives the object


@dataclasses.dataclass(frozen=True, eq=False)
class Ticketed:
    """What `Operator.watched` is to one call, this is to every run of a graph: each gets its own, in the ticket."""

    operator: Operator
    tensor: Tensor | None
    transforms: tuple[tuple[Any, ...], ...] = ()  # the methods and arguments that have led from the call to `operator`

    @classmethod
    def of(cls, operator: Operator) -> "Ticketed":
        return cls(operator, ticket_for(keys.key_for(operator.watched, operator.name, is_kept=True)).tensor)

    def redeemed(self) -> Operator:
        operator = _carried_by(self.tensor)
        if operator is None:  # The ticket is a copy, as `save_on_cpu` makes, so the run goes unchecked.
            return self.operator
        for method, *arguments in self.transforms:
            operator = getattr(operator, method)(*arguments)
        return operator

    def _transformed(self, method: str, *positions: Iterable[int]) -> "Ticketed":
        arguments = [*map(tuple, positions)]
        operator = getattr(self.operator, method)(*arguments)
        return Ticketed(operator, self.tensor, (*self.transforms, (method, *arguments)))

    # ---- What the adapter asks of an operator ----

    @property
    def result_count(self) -> int:
        return self.operator.result_count

    def run(self, *operands: Any) -> tuple[Tensor, ...]:
        return self.redeemed().run(*operands)

    def watched(self) -> "Ticketed":
        return self

    def jvp(self, wrt: Iterable[int], of: Iterable[int]) -> "Ticketed":
        return self._transformed("jvp", wrt, of)

    def vjp(self, wrt: Iterable[int], of: Iterable[int]) -> "Ticketed":
        return self._transformed("vjp", wrt, of)

    def batched(self, mapped: Iterable[int]) -> "Ticketed":
        return self._transformed("batched", mapped)


def ticket_for(key: str) -> Ticket:
    with torch._C._DisableFuncTorch():  # so that it is valid at every level
        tensor = torch.ops.treadle.snapshot(key)
    _keep_from_recomputing()
    return Ticket(tensor, key)


def _keep_from_recomputing() -> None:
    """An activation checkpoint would take the snapshot again in the backward pass, when it is too late."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    if (mode := get_proxy_mode()) is not None:
        for node in mode.tracer.graph.find_nodes(op="call_function", target=torch.ops.treadle.snapshot.default):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def redeemed(ticket: Tensor) -> Any:
    if (operand := _carried_by(ticket)) is None:
        raise tr.GradientError(
            "the tensors saved for a compiled op were copied, which loses the object that it was given; pass its ID"
        )
    return operand


def _carried_by(ticket: Any) -> Any:
    return getattr(ticket.untyped_storage(), "_treadle_snapshot", None)


def _take_snapshot(key: str) -> Tensor:
    ticket = _blank_ticket(key)
    ticket.untyped_storage()._treadle_snapshot = snapshot(keys.named(key)())
    return ticket


def _blank_ticket(_: str) -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


LIBRARY.define("snapshot(str key) -> Tensor", tags=TAGS)
LIBRARY.impl("snapshot", _take_snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("treadle::snapshot", _blank_ticket, lib=LIBRARY)
