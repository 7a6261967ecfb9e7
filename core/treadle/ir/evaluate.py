"""Pure ops on Python numbers, for constant folding and for facts about a launch."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle.ir.nodes import Function, Op, Value
from treadle.ir.scalars import BOOL, Number, Type


def divide(a: Any, b: Any) -> Number:
    """Division as `div` does it, before rounding or wrapping."""
    if isinstance(a, float) or isinstance(b, float):
        return a / b if b else a * math.copysign(math.inf, b)
    quotient = abs(a) // (abs(b) or 1)
    return -quotient if (a < 0) != (b < 0) else quotient


def remainder(a: int, b: int) -> Number:
    return a - divide(a, b) * (b or 1)


def _rounding(to_integer: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(to_integer(x), x) if math.isfinite(x) else x


# A double holds the exact result of these closely enough that rounding it again to a float is still right.
_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": divide,
    "rem": remainder,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "abs": abs,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "floor": _rounding(math.floor),
    "ceil": _rounding(math.ceil),
    "trunc": _rounding(math.trunc),
    "rint": _rounding(round),
    "copysign": math.copysign,
    "select": lambda condition, then, otherwise: then if condition else otherwise,
    "cast": lambda x: x,
    "offset": lambda pointer, index, stride: pointer + index * stride,
}
_TYPED_RULES: dict[str, Callable[..., Any]] = {
    "not": lambda type, x: not x if type is BOOL else ~x,
    "shl": lambda type, x, count: x << count % type.bits,
    "shr": lambda type, x, count: x >> count % type.bits,
    "popcount": lambda type, x: (x % (1 << type.bits)).bit_count(),
    "clz": lambda type, x: type.bits - (x % (1 << type.bits)).bit_length(),
}
EVALUABLE = frozenset({*_RULES, *_TYPED_RULES, "bitcast"})


def evaluate(name: str, operands: Sequence[Number], source: Type, result: Type) -> Number:
    """The op `name` on operands of which the first has the type `source`."""
    if name == "bitcast":
        return result.from_bytes(source.to_bytes(operands[0]))
    if name in _TYPED_RULES:
        return result.convert(_TYPED_RULES[name](source, *operands))
    return result.convert(_RULES[name](*operands))


def run_ops(ops: Sequence[Op], known: dict[Value, Number], extent: Sequence[int]) -> None:
    """Add to `known` the results of ops that are evaluable or `extent`."""
    for op in ops:
        if op.name == "extent":
            known[op.results[0]] = extent[op.attr]
        else:
            operands = [known.get(arg, arg.const) for arg in op.args]
            known[op.results[0]] = evaluate(op.name, operands, op.args[0].type, op.results[0].type)


def run(function: Function, arguments: Sequence[Number], extent: Sequence[int]) -> list[Number]:
    known = dict(zip(function.body.params, arguments, strict=True))
    run_ops(function.body.ops, known, extent)
    return [known.get(value, value.const) for value in function.body.yields]
