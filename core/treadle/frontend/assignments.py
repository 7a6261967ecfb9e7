"""Lowers `=`, `+=` and their kin."""

import ast
from typing import Any

from treadle.frontend import access, advice, local_arrays, operators, variables
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.expressions import operand_of, plain_value, text_of
from treadle.frontend.literals import coerce, try_coerce
from treadle.frontend.operators import SYMBOLS
from treadle.frontend.overloads import conform
from treadle.frontend.patterns import as_pattern
from treadle.frontend.places import Memory, Place, value_of
from treadle.frontend.values import describe, is_array, is_scalar, zero
from treadle.ir.scalars import BOOL
from treadle.types.describe import is_composite

# On array elements these are atomic, so that threads can accumulate into one.
_ATOMIC_KINDS = {"+": "add", "-": "add", "&": "and", "|": "or", "^": "xor"}


def assign(ctx: Context, target: ast.expr, value: Any) -> None:
    if isinstance(target, ast.Name):
        assign_variable(ctx, target.id, local_arrays.owned(ctx, value))
    elif isinstance(target, ast.Tuple | ast.List):
        if starred := next((element for element in target.elts if isinstance(element, ast.Starred)), None):
            raise Problem(advice.unsupported(starred))
        items = local_arrays.copied(ctx, access.unpack(ctx, value, len(target.elts)))
        for element, item in zip(target.elts, items, strict=True):
            assign(ctx, element, item)
    else:
        _write(ctx, _place(ctx, target), target, value)


def assign_variable(ctx: Context, name: str, value: Any) -> None:
    memory = ctx.memory.get(name)
    if memory and (typed := try_coerce(ctx, value, memory.type)):
        memory.write(ctx, typed)
        value = zero(typed.type)  # only the type is kept here
    variables.assign(ctx, name, value)


def _place(ctx: Context, target: ast.expr) -> Place:
    place = ctx.locate(target)
    if is_array(place):
        raise Problem(f"`{text_of(target)}` is a view of an array; assign to its elements one by one")
    if not isinstance(place, Place):
        whole = ctx.locate(target.value) if isinstance(target, ast.Subscript) else None
        raise Problem(f"`{text_of(target)}` cannot be assigned to{advice.for_tuple(whole)}")
    return place


def _is_slice(target: ast.expr) -> bool:
    return isinstance(target, ast.Subscript) and any(isinstance(node, ast.Slice) for node in ast.walk(target.slice))


def _fitted(ctx: Context, place: Place, target: ast.expr, value: Any) -> Any:
    """A scalar fills a slice, and a tuple gives the components of a vector."""
    if is_composite(place.type) and (type(value) is tuple or (is_scalar(value) and _is_slice(target))):
        return ctx.call(place.type, value)
    return value


def _write(ctx: Context, place: Place, target: ast.expr, value: Any) -> None:
    value = _fitted(ctx, place, target, value)
    place.write(ctx, try_coerce(ctx, value, place.type) or coerce(ctx, value, place.type, f"`{text_of(target)}`"))


def plain(ctx: Context, node: ast.Assign) -> None:
    value = plain_value(ctx, node.value)
    if value is None and isinstance(node.value, ast.Call):
        raise Problem(f"{text_of(node.value.func)}() returns nothing, so there is no value to assign")
    if len(node.targets) > 1:
        value = local_arrays.copied(ctx, value)
    for target in node.targets:
        assign(ctx, target, value)


def annotated(ctx: Context, node: ast.AnnAssign) -> None:
    if node.value is None:
        return
    value = plain_value(ctx, node.value)
    if not ctx.is_library:  # There, annotations are for the type checker.
        annotation = ctx.evaluate(node.annotation)
        with as_problem():
            pattern = as_pattern(annotation)
        value = conform(ctx, pattern, value, f"`{text_of(node.target)}`", preferred=pattern)
    assign(ctx, node.target, value)


def augmented(ctx: Context, node: ast.AugAssign) -> None:
    symbol, target = SYMBOLS[type(node.op)], node.target
    if isinstance(target, ast.Name):
        old = ctx.evaluate(target)
        operand = operand_of(node.value, ctx.evaluate(node.value), symbol, old)
        return assign_variable(ctx, target.id, operators.variable_arithmetic(ctx, symbol, old, operand))
    place = _place(ctx, target)
    operand = operand_of(node.value, ctx.evaluate(node.value), symbol, zero(place.type))
    if symbol in _ATOMIC_KINDS:
        operand = _fitted(ctx, place, target, operand)
    if isinstance(place, Memory) and symbol in _ATOMIC_KINDS and place.type._scalar_:
        leaf_type = place.type._scalar_._ir_
        if not (leaf_type is BOOL if symbol in "+-" else leaf_type.is_float):
            if not (typed := try_coerce(ctx, operand, place.type)):
                raise Problem(f"`{symbol}=` cannot combine {place.type.__name__} and {describe(operand)}")
            place.atomic(ctx, _ATOMIC_KINDS[symbol], operators.unary(ctx, "-", typed) if symbol == "-" else typed)
            return None
    return _write(ctx, place, target, operators.binary(ctx, symbol, value_of(ctx, place), operand))
