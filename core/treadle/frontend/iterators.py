"""Structs that a `for` loop can iterate over, such as the state of a query."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.frontend import calls
from treadle.frontend.context import Context
from treadle.frontend.function import Function
from treadle.frontend.literals import settle
from treadle.frontend.places import Variable
from treadle.frontend.values import Typed, zero
from treadle.types.describe import as_type

_F = TypeVar("_F", bound=Function[..., Any])
_ITEM = "<item>"


@dataclass(frozen=True)
class Steps:
    next: Function[..., Any]
    item_type: Any

    def advance(self, ctx: Context, name: str) -> tuple[Typed, Typed]:
        """Step the state in the variable `name`. Gives whether there was an item, and that item."""
        ctx.variables[_ITEM] = zero(self.item_type)
        found = call_on(ctx, self.next, name, _ITEM)
        return found, ctx.variables.pop(_ITEM)


@dataclass(frozen=True)
class Runs:
    """Items that come in runs. The loop over a run is a counted one, with nothing in it but `take` and the body."""

    refill: Function[..., Any]  # (state: ref[State]) -> (how many items are ready, whether more may follow those)
    take: Function[..., Any]  # (state: ref[State]) -> Item
    item_type: Any


ITERATIONS: dict[Any, Steps | Runs] = {}  # by the type of the state


def iterates(state_type: Any, item_type: Any = int) -> Callable[[_F], _F]:
    """Make `next(state: ref[State], item: ref[Item]) -> bool` what `for item in state` calls, until it gives False."""

    def register(next_: _F) -> _F:
        ITERATIONS[state_type] = Steps(next_, as_type(item_type))
        return next_

    return register


def iterates_in_runs(state_type: Any, refill: Function[..., Any], take: Function[..., Any], item_type: Any = int) -> None:
    ITERATIONS[state_type] = Runs(refill, take, as_type(item_type))


def call_on(ctx: Context, function: Function[..., Any], *names: str) -> Any:
    """Call it with references to these variables."""
    places = {position: Variable(None, name) for position, name in enumerate(names)}
    return settle(calls.call(ctx, function, tuple(place.read(ctx) for place in places.values()), {}, places))
