"""Local variables, and how their values meet after a branch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from treadle.frontend import advice, limits
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.literals import as_loose_as, exact, provisional, reassigned, unify
from treadle.frontend.values import Range, Typed, describe, is_literal, is_scalar, leaves_of, with_leaves, zero
from treadle.ir.nodes import Value

# Jumps are lowered to these variables, whose names no user can write.
LIVE = "<live>"  # no break, continue or return so far
LOOPING = "<looping>"  # no break or return so far
RETURNED = "<returned>"
RESULT = "<result>"
_VALUE = "<value>"


@dataclass(frozen=True)
class Partial:
    """Assigned on some paths only, and zero on the others. An earlier trip of one of `loops` may have assigned it."""

    value: Any
    loops: tuple[Hashable, ...]


@dataclass(frozen=True)
class Conflict:
    """Assigned different types on different paths, which is an error only if it is used."""

    first: Any
    second: Any

    def explain(self) -> str:
        text = f"{describe(self.first)} on one path and {describe(self.second)} on another"
        if any(isinstance(each, str) or callable(each) for each in (self.first, self.second)):
            return f"{text}; strings, functions and types are not run-time values, so use each in its own branch"
        return f"{text}; give both paths one type"


def unwrap(binding: Any) -> Any:
    return binding.value if isinstance(binding, Partial) else binding


def read(ctx: Context, name: str) -> Any:
    if name not in ctx.variables:
        raise Problem(f"`{name}` is used before it is assigned; give it a value first, ahead of any loop or branch")
    binding = ctx.variables[name]
    value = unwrap(binding)
    if isinstance(value, Conflict):
        raise Problem(f"`{name}` is {value.explain()}")
    if isinstance(binding, Partial) and leaves_of(value):
        for loop in binding.loops:
            carry(ctx, loop, name, value)
    return value


def carry(ctx: Context, loop: Hashable, name: str, sample: Any) -> None:
    """Have `loop` hand the variable on from trip to trip, from the next attempt on."""
    carried = ctx.lessons.carried.setdefault(loop, {})
    if name not in carried:
        carried[name] = sample
        ctx.must_retry = True


def assign(ctx: Context, name: str, value: Any) -> None:
    old = unwrap(ctx.variables.get(name))
    if isinstance(value, Typed):  # A variable forgets what subclasses know, such as that this was `tid()`.
        value = with_leaves(value, iter(value.leaves))
    if (isinstance(old, Typed) or is_literal(old)) and not (ctx.is_library and is_literal(old)):
        value = _keeping_type(ctx, name, old, value)
    ctx.variables[name] = value


def _keeping_type(ctx: Context, name: str, old: Any, new: Any) -> Any:
    if (kept := reassigned(ctx, old, new)) is not None:
        return kept
    held = {bool: "a bool", float: "a float", int: "an int"}.get(type(old)) or describe(old)
    if type(old) is int and is_scalar(new) and exact(new).type.is_float:
        held += f" (write {old}.0 to make it a float)"
    remedy = advice.for_reassignment(name, old, new)
    raise Problem(f"`{name}` is {held}, so it cannot be assigned {describe(new)}{remedy}")


def zero_like(value: Any) -> Any:
    if isinstance(value, Typed):
        return as_loose_as(zero(value.type), value)
    if type(value) is tuple:
        return tuple(map(zero_like, value))
    return type(value)(0) if is_literal(value) else value


def align(ctx: Context, first: Any, second: Any, origin: Hashable) -> tuple[Any, Any] | None:
    """The two values with one outline, so that their leaves pair up; None if they have none."""
    if first is second:
        return first, second
    if type(first) is type(second) is tuple:
        pairs = [align(ctx, a, b, (origin, k)) for k, (a, b) in enumerate(zip(first, second, strict=False))]
        if len(first) != len(second) or None in pairs:
            return None
        return tuple(pair[0] for pair in pairs if pair), tuple(pair[1] for pair in pairs if pair)
    if isinstance(first, Typed) or isinstance(second, Typed) or is_literal(first):
        if is_literal(first) and repr(first) == repr(second):
            return first, second
        unified = unify(ctx, (first, second), origin)
        return (unified[0], unified[1]) if unified else None
    return (first, second) if isinstance(first, str) and first == second else None


def enter_region(ctx: Context) -> None:
    ctx.depth += 1
    if ctx.depth > limits.MAX_NESTING:
        raise Problem(f"branches, loops and early exits nest more than {limits.MAX_NESTING} deep here")


def fork(ctx: Context, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Lower an `if` and merge the variables. Gives the merged result of the two callables."""
    before, node, regions, after = ctx.variables, ctx.node, [], []
    enter_region(ctx)
    for lower in (then, otherwise):
        ctx.variables = dict(before)
        with ctx.builder.region() as region:
            result = lower()
        regions.append(region)
        after.append(ctx.variables | {_VALUE: result})
    ctx.depth -= 1
    ctx.node = node

    merged: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    for name in after[0] | after[1]:
        first, second = (_binding_after(ctx, name, variables) for variables in after)
        known = [binding for binding in (first, second) if binding is not _ABSENT]
        if known and all(binding is before.get(name, _ABSENT) for binding in known):
            merged[name] = known[0]
        elif known:
            pair = _merge(ctx, name, first, second)
            if isinstance(pair, Conflict):
                merged[name] = pair
                continue
            pending[name] = pair[0]
            merged[name] = _partial_loops(ctx, name, after)
            for region, value in zip(regions, pair, strict=True):
                region.yields += leaves_of(value)
    leaves = iter(ctx.builder.branch(condition, *regions))
    for name, sample in pending.items():
        value, loops = with_leaves(sample, leaves), merged[name]
        merged[name] = value if loops is None else Partial(value, loops)
    ctx.variables = merged
    if isinstance(result := merged.pop(_VALUE), Conflict):
        raise Problem(f"this expression is {result.explain()}")
    return result


_ABSENT: Any = object()


def _is_over(ctx: Context, name: str, variables: dict[str, Any]) -> bool:
    """After a `return`, only the result and the references matter."""
    return variables.get(RETURNED) is True and name.isidentifier() and name not in ctx.references


def _binding_after(ctx: Context, name: str, variables: dict[str, Any]) -> Any:
    return _ABSENT if _is_over(ctx, name, variables) else variables.get(name, _ABSENT)


def _merge(ctx: Context, name: str, first: Any, second: Any) -> tuple[Any, Any] | Conflict:
    first, second = unwrap(first), unwrap(second)
    for binding in (first, second):
        if isinstance(binding, Conflict):
            return binding
    if first is _ABSENT or second is _ABSENT:
        value = provisional(ctx, second if first is _ABSENT else first, ctx.origin(name))
        if isinstance(value, Range):
            return Conflict(value, None)
        return (zero_like(value), value) if first is _ABSENT else (value, zero_like(value))
    return align(ctx, first, second, ctx.origin(name)) or Conflict(first, second)


def _partial_loops(ctx: Context, name: str, after: list[dict[str, Any]]) -> tuple[Hashable, ...] | None:
    """The loops for `Partial`, or None if every path assigns the variable."""
    if not name.isidentifier():
        return None
    bindings = [
        variables.get(name, Partial(None, ctx.loops)) for variables in after if not _is_over(ctx, name, variables)
    ]
    return max((binding.loops for binding in bindings if isinstance(binding, Partial)), key=len, default=None)
