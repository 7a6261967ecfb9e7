"""Lowers expressions. Each rule gives a value, or a place where the expression names one."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from treadle.frontend import access, calls, operators, variables
from treadle.frontend.arrays import Shape
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.library import BUILTINS
from treadle.frontend.literals import boolean, hash_constant, settle, truth
from treadle.frontend.operators import SYMBOLS
from treadle.frontend.places import Place, Size, Variable, value_of
from treadle.frontend.source import free_names
from treadle.frontend.values import Typed, describe, is_literal
from treadle.types import scalars


def text_of(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ast.unparse(node)


def _constant(ctx: Context, node: ast.Constant) -> Any:
    if isinstance(node.value, complex | bytes):
        raise Problem(f"{type(node.value).__name__} constants are not supported in kernels")
    return node.value


def _name(ctx: Context, node: ast.Name) -> Any:
    if node.id not in ctx.variables:
        return ctx.look_up(node.id)
    value = variables.read(ctx, node.id)
    if not isinstance(value, Typed):
        return value
    memory = ctx.memory.get(node.id)
    return memory if memory and memory.type == value.type else Variable(value.type, node.id)


def _attribute(ctx: Context, node: ast.Attribute) -> Any:
    if (value := ctx.outer_attribute(node)) is not None:
        return value
    return access.attribute(ctx, ctx.locate(node.value), node.attr, text_of(node.value))


def _subscript(ctx: Context, node: ast.Subscript) -> Any:
    return access.subscript(ctx, ctx.locate(node.value), _keys(ctx, node), text_of(node.value))


def _keys(ctx: Context, node: ast.Subscript) -> tuple[Any, ...]:
    key = ctx.evaluate(node.slice)
    return key if type(key) is tuple else (key,)


def _slice(ctx: Context, node: ast.Slice) -> slice:
    return slice(*(part and ctx.evaluate(part) for part in (node.lower, node.upper, node.step)))


def plain_value(ctx: Context, node: ast.expr) -> Any:
    """The value of `node` in a form that can be kept or passed on."""
    value = ctx.evaluate(node)
    return value.sizes(ctx.builder) if isinstance(value, Shape) else value


def _tuple(ctx: Context, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
    items: list[Any] = []
    for element in node.elts:
        items += _starred(ctx, element) if isinstance(element, ast.Starred) else [plain_value(ctx, element)]
    return tuple(items)


def _starred(ctx: Context, node: ast.Starred) -> tuple[Any, ...]:
    match node.value:
        case ast.Subscript(slice=ast.Slice() | ast.Tuple(elts=[*_, ast.Slice()])) as sliced:
            return access.slice_items(ctx, ctx.locate(sliced.value), _keys(ctx, sliced), text_of(sliced.value))
    return access.items_of(ctx, ctx.evaluate(node.value))


def operand_of(node: ast.expr, value: Any, symbol: str, other: Any) -> Any:
    """The `value` of `node`, beside `other`. Only a constant that is written out may wrap; a named one must fit."""
    return hash_constant(value, symbol, other) if isinstance(node, ast.Constant) else value


def _binary(ctx: Context, node: ast.BinOp) -> Any:
    symbol, a, b = SYMBOLS[type(node.op)], ctx.evaluate(node.left), ctx.evaluate(node.right)
    a, b = operand_of(node.left, a, symbol, b), operand_of(node.right, b, symbol, a)
    if type(a) is type(b) is int and not free_names(node).isdisjoint(ctx.variables):
        return operators.variable_arithmetic(ctx, symbol, a, b)
    return operators.binary(ctx, symbol, a, b)


def _unary(ctx: Context, node: ast.UnaryOp) -> Any:
    return operators.unary(ctx, SYMBOLS[type(node.op)], ctx.evaluate(node.operand))


def choose(ctx: Context, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A condition that Python knows leaves the other side unread, so that side need not be well typed."""
    leaf = truth(ctx, condition)
    if isinstance(condition, Typed):
        return variables.fork(ctx, leaf, then, otherwise)
    return then() if leaf.const else otherwise()


def _short_circuit(ctx: Context, is_and: bool, terms: Sequence[Callable[[], Any]]) -> Any:
    first = terms[0]()
    first = boolean(truth(ctx, first)) if isinstance(first, Typed) else truth(ctx, first).const
    if len(terms) == 1:
        return first

    def rest() -> Any:
        return _short_circuit(ctx, is_and, terms[1:])

    return choose(ctx, first, rest, lambda: False) if is_and else choose(ctx, first, lambda: True, rest)


def _boolean(ctx: Context, node: ast.BoolOp) -> Any:
    terms = [lambda term=term: ctx.evaluate(term) for term in node.values]
    return _short_circuit(ctx, isinstance(node.op, ast.And), terms)


def _comparison(ctx: Context, node: ast.Compare) -> Any:
    operands = [plain_value(ctx, node.left)]

    def link() -> Any:
        k = len(operands) - 1
        operands.append(plain_value(ctx, node.comparators[k]))
        return operators.compare(ctx, SYMBOLS[type(node.ops[k])], *operands[-2:])

    return _short_circuit(ctx, True, [link] * len(node.ops))


def _conditional(ctx: Context, node: ast.IfExp) -> Any:
    condition = ctx.evaluate(node.test)
    return choose(ctx, condition, lambda: plain_value(ctx, node.body), lambda: plain_value(ctx, node.orelse))


def _callee(ctx: Context, node: ast.expr) -> Any:
    """As in Warp, a variable that holds data hides no function: `length = length(v)` works."""
    if isinstance(node, ast.Name):
        held = variables.unwrap(ctx.variables.get(node.id))
        is_data = held is None or is_literal(held) or isinstance(held, Typed)
        return (is_data and ctx.function_named(node.id)) or ctx.evaluate(node)
    callee = ctx.evaluate(node)
    if is_literal(callee) and isinstance(node, ast.Attribute) and node.attr in BUILTINS:
        raise Problem(f"`{node.attr}` is not a method; write {node.attr}({text_of(node.value)})")
    if isinstance(node, ast.Attribute) and isinstance(callee, Typed | Shape):
        raise Problem(f"`{text_of(node)}` is not a method; leave out the parentheses")
    return callee


def _call(ctx: Context, node: ast.Call) -> Any:
    callee = _callee(ctx, node.func)
    if callee is BUILTINS["static"]:
        return ctx.static(node)
    args: list[Any] = []
    keywords: dict[str, Any] = {}
    places: dict[Any, Place] = {}

    def argument(source: Any, expression: ast.expr) -> Any:
        located = ctx.locate(expression)
        if isinstance(located, Size) and (callee is scalars.int64 or callee is scalars.uint64):
            return Typed(scalars.int64, (located.wide,))
        if isinstance(located, Place):
            places[source] = located
        elif is_literal(located) and isinstance(expression, ast.Name) and expression.id in ctx.variables:
            places[source] = Variable(None, expression.id)
        return located.sizes(ctx.builder) if isinstance(located, Shape) else value_of(ctx, located)

    for expression in node.args:
        args += _starred(ctx, expression) if isinstance(expression, ast.Starred) else [argument(len(args), expression)]
    for keyword in node.keywords:
        if keyword.arg is None:
            raise Problem("`**` arguments are not supported in kernels")
        keywords[keyword.arg] = argument(keyword.arg, keyword.value)
    return calls.call(ctx, callee, tuple(args), keywords, places)


def _comprehension(ctx: Context, node: ast.ListComp) -> tuple[Any, ...]:
    """Unrolled into a tuple."""
    outer, trips, items = dict(ctx.variables), ctx.trips, []

    def expand(generators: list[ast.comprehension]) -> None:
        if not generators:
            return items.append(plain_value(ctx, node.elt))
        target, position = generators[0].target, ctx.trips
        for k, item in enumerate(access.items_of(ctx, ctx.evaluate(generators[0].iter))):
            ctx.trips = (*position, k)
            names = target.elts if isinstance(target, ast.Tuple) else [target]
            parts = access.unpack(ctx, item, len(names)) if isinstance(target, ast.Tuple) else [item]
            ctx.variables.update(zip(map(text_of, names), parts, strict=True))
            if all(_known_truth(ctx.evaluate(condition)) for condition in generators[0].ifs):
                expand(generators[1:])

    expand(node.generators)
    for generator in node.generators:
        for name in (part.id for part in ast.walk(generator.target) if isinstance(part, ast.Name)):
            ctx.variables.pop(name, None)
            ctx.variables.update({name: outer[name]} if name in outer else {})
    ctx.trips = trips
    return tuple(items)


def _known_truth(condition: Any) -> bool:
    if isinstance(condition, Typed):
        raise Problem("the condition of a comprehension must be known at compile time")
    return bool(condition)


def _formatted(ctx: Context, node: ast.JoinedStr) -> str:
    """For messages: a run-time value stands for the name of its type."""
    parts = [ctx.evaluate(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
    return "".join(
        describe(settle(part)) if isinstance(part, Typed) else getattr(part, "__name__", str(part)) for part in parts
    )


RULES: dict[type, Callable[[Context, Any], Any]] = {
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.Tuple: _tuple,
    ast.List: _tuple,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _comparison,
    ast.IfExp: _conditional,
    ast.Call: _call,
}
LIBRARY_RULES: dict[type, Callable[[Context, Any], Any]] = {
    **RULES,
    ast.ListComp: _comprehension,
    ast.JoinedStr: _formatted,
}
