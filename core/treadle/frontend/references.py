"""Arguments for `ref[T]` parameters.

A variable is copied in and out, so that it stays in registers. Where that could be noticed, because the argument is
in memory or is passed twice, a user's function gets its address.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from treadle.frontend.context import Context, Retry
from treadle.frontend.diagnostics import Problem
from treadle.frontend.overloads import Binding
from treadle.frontend.patterns import is_reference
from treadle.frontend.places import Memory, Part, Place, Temporary, Variable


def targets_of(binding: Binding, places: Mapping[Any, Place]) -> dict[str, Place]:
    """What each reference parameter refers to."""
    targets = {}
    for parameter in binding.overload.parameters:
        if is_reference(parameter.type):
            place = places.get(binding.sources.get(parameter.name))
            if place and not isinstance(place.root(), Temporary):
                targets[parameter.name] = place
            elif not binding.overload.is_library:  # `randf(rand_init(seed))` may drop the new state
                raise Problem(f"`{parameter.name}` of {binding.overload.name}() is a reference, so it needs a variable")
    return targets


def addresses(ctx: Context, targets: dict[str, Place], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that must be passed by address."""
    for (name, first), (_, second) in itertools.combinations(targets.items(), 2):
        root = first.root()
        if isinstance(root, Variable) and root.name not in ctx.lessons.in_memory and _may_overlap(first, second):
            ctx.lessons.in_memory[root.name] = root.type or arguments[name].type
            raise Retry
    return {name: place.address() for name, place in targets.items() if isinstance(place, Memory)}


def _may_overlap(first: Place, second: Place) -> bool:
    if isinstance(first, Part) and isinstance(second, Part) and first.whole == second.whole:
        return not set(first.positions).isdisjoint(second.positions)
    return first.root() == second.root()
