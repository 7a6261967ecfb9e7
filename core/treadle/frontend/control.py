"""Lowers blocks, branches and exits. A jump clears flags, and the statements after it run under those flags."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.expressions import choose, plain_value
from treadle.frontend.literals import truth
from treadle.frontend.overloads import conform
from treadle.frontend.values import Typed, constant_of
from treadle.frontend.variables import LIVE, LOOPING, RESULT, RETURNED, fork
from treadle.ir.nodes import Site, verbatim


def flag(ctx: Context, name: str) -> Any:
    """A flag's value: a Python bool where it is known."""
    value = ctx.variables[name]
    known = constant_of(value)
    ctx.variables[name] = value = value if known is None else known
    return value


def in_sequence(ctx: Context, steps: Sequence[Callable[[], None]], guard: str = LIVE) -> None:
    """Run the steps for as long as the flag `guard` holds."""
    for k, step in enumerate(steps):
        condition = flag(ctx, guard)
        if condition is False:
            return
        if condition is not True:
            fork(ctx, condition.leaf, partial(_resume, ctx, steps[k:], guard), partial(_skip, ctx, guard))
            return
        step()


def _resume(ctx: Context, steps: Sequence[Callable[[], None]], guard: str) -> None:
    ctx.variables.update({guard: True, RETURNED: False})
    if LOOPING in ctx.variables:
        ctx.variables[LOOPING] = True
    ctx.variables.pop(RESULT, None)
    in_sequence(ctx, steps, guard)


def _skip(ctx: Context, guard: str) -> None:
    ctx.variables[guard] = False
    if LOOPING not in ctx.variables:  # Outside loops, only a `return` gets here.
        ctx.variables[RETURNED] = True


def block(ctx: Context, statements: Sequence[ast.stmt]) -> None:
    in_sequence(ctx, [partial(ctx.execute, statement) for statement in statements])


def branch(ctx: Context, node: ast.If) -> None:
    choose(ctx, ctx.evaluate(node.test), partial(block, ctx, node.body), partial(block, ctx, node.orelse))


def leave_loop(ctx: Context, node: ast.Break) -> None:
    ctx.variables.update({LIVE: False, LOOPING: False})


def next_trip(ctx: Context, node: ast.Continue) -> None:
    ctx.variables[LIVE] = False


def leave_function(ctx: Context, node: ast.Return) -> None:
    value = plain_value(ctx, node.value) if node.value else None
    if ctx.is_kernel and value is not None:
        raise Problem("a kernel cannot return a value; write it to an array")
    pattern = ctx.result_type()
    ctx.variables.update({LIVE: False, RETURNED: True, RESULT: conform(ctx, pattern, value, "the result", pattern)})
    if LOOPING in ctx.variables:
        ctx.variables[LOOPING] = False


def assertion(ctx: Context, node: ast.Assert) -> None:
    """In a built-in, an assertion that fails at compile time refuses the call."""
    condition = ctx.evaluate(node.test)
    leaf = truth(ctx, condition)
    if leaf.const:
        return
    message = _message(ctx, node)
    if ctx.is_library and not isinstance(condition, Typed):
        raise Problem(message)
    ctx.builder.require(leaf, (), Site(verbatim(message), AssertionError))


def _message(ctx: Context, node: ast.Assert) -> str:
    """A user's f-string is shown as it is written, since only Python could fill it in."""
    if node.msg is None:
        return f"assertion failed: {ast.unparse(node.test)}"
    is_formatted = isinstance(node.msg, ast.JoinedStr) and not ctx.is_library
    message = ast.unparse(node.msg) if is_formatted else ctx.evaluate(node.msg)
    if not isinstance(message, str):
        raise Problem("the message of an `assert` must be a string")
    return message
