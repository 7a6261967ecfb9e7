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
class Iteration:
    next: Function[..., Any]
    item_type: Any

    def advance(self, ctx: Context, name: str) -> tuple[Typed, Typed]:
        """Step the state in the variable `name`. Gives whether there was an item, and that item."""
        ctx.variables[_ITEM] = zero(self.item_type)
        state, item = Variable(None, name), Variable(self.item_type, _ITEM)
        found = calls.call(ctx, self.next, (state.read(ctx), item.read(ctx)), {}, {0: state, 1: item})
        return settle(found), ctx.variables.pop(_ITEM)


_ITERATIONS: dict[Any, Iteration] = {}


def iterates(state_type: Any, item_type: Any = int) -> Callable[[_F], _F]:
    """Make `next(state: ref[State], item: ref[Item]) -> bool` what `for item in state` calls, until it gives False."""

    def register(next_: _F) -> _F:
        _ITERATIONS[state_type] = Iteration(next_, as_type(item_type))
        return next_

    return register


def iteration_of(type_: Any) -> Iteration | None:
    return _ITERATIONS.get(type_)
