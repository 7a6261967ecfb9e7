"""Structs that a `for` loop can iterate over, such as the state of a query."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.frontend import calls
from treadle.frontend.context import Context
from treadle.frontend.function import Function
from treadle.frontend.literals import settle
from treadle.frontend.places import Variable
from treadle.frontend.values import Typed, zero
from treadle.frontend.variables import unwrap
from treadle.types.describe import as_type

_F = TypeVar("_F", bound=Function[..., Any])
_ITEM = "<item>"


@dataclass(frozen=True)
class Runs:
    """A faster way to the same items: a counted loop for each run, with nothing in it but `take` and the body."""

    refill: Function[..., Any]  # (state: ref[State]) -> (how many items are ready, whether more may follow those)
    take: Function[..., Any]  # (state: ref[State]) -> Item


@dataclass(frozen=True)
class Iteration:
    next: Function[..., Any]
    item_type: Any
    runs: Runs | None

    def advance(self, ctx: Context, name: str) -> tuple[Typed, Typed]:
        """Step the state in the variable `name`. Gives whether there was an item, and that item."""
        ctx.variables[_ITEM] = zero(self.item_type)
        found = call_on(ctx, self.next, name, _ITEM)
        return found, ctx.variables.pop(_ITEM)


_ITERATIONS: dict[Any, Iteration] = {}  # by the type of the state


def iterates(state_type: Any, item_type: Any = int, runs: Runs | None = None) -> Callable[[_F], _F]:
    """Make `next(state: ref[State], item: ref[Item]) -> bool` what `for item in state` calls, until it gives False."""

    def register(next_: _F) -> _F:
        _ITERATIONS[state_type] = Iteration(next_, as_type(item_type), runs)
        return next_

    return register


def iteration_of(state: Any) -> Iteration | None:
    return _ITERATIONS.get(state.type) if isinstance(state, Typed) else None


def mentions(statements: list[ast.stmt], name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for each in statements for node in ast.walk(each))


def as_for_loop(ctx: Context, node: ast.While) -> ast.For | None:
    """`for item in state`, if the loop is `while next(state, item)` and can go in runs."""
    match node.test:
        case ast.Call(func=callee, args=[ast.Name() as state, ast.Name() as item], keywords=[]):
            iteration = iteration_of(unwrap(ctx.variables.get(state.id)))
        case _:
            return None
    if not (iteration and iteration.runs) or {state.id, item.id} & ctx.memory.keys() or mentions(node.body, state.id):
        return None
    held = unwrap(ctx.variables.get(item.id))
    if getattr(settle(held), "type", None) is not iteration.item_type or ctx.evaluate(callee) is not iteration.next:
        return None
    loop = ast.For(ast.copy_location(ast.Name(item.id, ast.Store()), item), state, node.body, node.orelse)
    return vars(node).setdefault("as_for_loop", ast.copy_location(loop, node))  # Lessons name loops by their nodes.


def call_on(ctx: Context, function: Function[..., Any], *names: str) -> Any:
    """Call it with references to these variables."""
    places = {position: Variable(None, name) for position, name in enumerate(names)}
    return settle(calls.call(ctx, function, tuple(place.read(ctx) for place in places.values()), {}, places))
