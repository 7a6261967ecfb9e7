"""Recipes for eager calls on CPU tensors, so that a call whose shapes were seen before runs no Python of ours."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle import config
from treadle._native import core
from treadle.interop.ops import eager
from treadle.interop.ops.frameworks import TREADLE, framework_of
from treadle.interop.ops.specs import TensorSpec
from treadle.ir.scalars import PTR
from treadle.runtime.device import CPU
from treadle.runtime.handles import Handle
from treadle.runtime.plan import Plan, plan_of
from treadle.runtime.tensor_rules import is_tensor
from treadle.types.arrays import MAX_RANK
from treadle.types.scalars import DataType, Identified

if TYPE_CHECKING:
    from treadle.interop.ops.operator import Operator

_CAPACITY = 256  # sets of shapes for one operator
_SEEN, _REFUSED = "seen", "refused"

# For each type that a shortcut can take, whether it is a tensor, or else the name of an attribute to take in its place.
KNOWN_TYPES: dict[type, bool | str] = {}

_users: "weakref.WeakSet[Operator]" = weakref.WeakSet()


class Shortcut(NamedTuple):
    """shortcuts.cpp reads it by position."""

    recipe: Any
    makers: tuple[Callable[[], Any], ...]
    reads: tuple[int, ...]
    plan: Plan
    constants: tuple[int, ...]  # the position of an operand, then of its parameter, and so on


def run_without(operator: "Operator", operands: tuple[Any, ...], key: bytes | None) -> tuple[Any, ...]:
    """Run a call that has no shortcut, or make one.

    Tracing costs as much as several calls, so shapes that never come again are spared it. A batch is worth it at once.
    """
    known = operator._shortcuts
    if key is None:
        if not operator._primal.declaration.is_kernel or not _learn_types(operands):
            return eager.run(operator, operands)
        return operator.run(*operands)
    if len(known) >= _CAPACITY:
        known.clear()
    state = known.get(key, _SEEN if operator._is_batch else None)
    if state is _SEEN:
        known[key] = _shortcut(operator, operands) or _REFUSED
        _users.add(operator)
        return operator.run(*operands)
    results = eager.run(operator, operands)
    known.setdefault(key, _SEEN)
    return results


def _learn_types(operands: Sequence[Any]) -> bool:
    count = len(KNOWN_TYPES)
    for each in operands:
        if type(each) in KNOWN_TYPES:
            continue
        if is_tensor(each):
            if framework_of(type(each)) is not TREADLE:  # whose work a tape may want to see
                KNOWN_TYPES[type(each)] = True
        elif isinstance(each, Identified):
            KNOWN_TYPES[type(each)] = "id"
        elif isinstance(each, int | float | tuple | list | np.generic | None) or (
            isinstance(each, DataType) and all(scalar is not PTR for scalar, _ in each._leaves_)
        ):
            KNOWN_TYPES[type(each)] = False
    return len(KNOWN_TYPES) > count


def _shortcut(operator: "Operator", operands: Sequence[Any]) -> Shortcut | None:
    from treadle.interop.ops.recipes import Recipe

    primal = operator._primal
    declaration = primal.declaration
    if not declaration.is_kernel or primal.with_points or config.print_launches:  # a function may do anything
        return None
    framework, specs, _ = eager.imported(operator, operands)
    specs = [each.id if isinstance(each, Handle) else each for each in specs]
    wanted = operator.results(*specs)
    makers = tuple(framework.allocator(spec, CPU) for spec in wanted)
    if not all(makers) or any(len(spec.shape) > MAX_RANK for spec in wanted):
        return None
    if len(specs) + len(wanted) > core.MAX_SHORTCUT_VALUES:
        return None
    plan = plan_of(primal.kernel_for(declaration.resolve(operator._item_specs(specs))))
    recipe = Recipe(operator, specs, CPU, plan)
    if recipe.kept or recipe.is_exclusive:
        return None
    parameters = list(declaration.parameters)
    plain = [
        k
        for k, name in enumerate(declaration.inputs)
        if not isinstance(specs[k], TensorSpec) and not declaration.takes_array(name)
    ]
    constants = tuple(place for k in plain for place in (k, parameters.index(declaration.inputs[k])))
    return Shortcut(recipe, makers, recipe.reads, plan, constants)  # type: ignore[arg-type]


def _forget() -> None:
    for operator in [*_users]:
        operator._shortcuts.clear()


config._listeners.append(_forget)
