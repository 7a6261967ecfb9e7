"""Runs the trips of one thread's short loop side by side, such as its tests on the eight children of a tree's node."""

from collections.abc import Callable

from treadle.backends.gang import Gang
from treadle.backends.text import Operand, i64
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.ir.scalars import BOOL
from treadle.passes.lanes import UNIFORM, Lanes, Spread

_SUPPORTED = (ops.PURE - {"tid"}) | {"load", "store", "if"}

Fold = tuple[str, Value]  # how a carried value takes in a term from each trip, and that term


def folds_of(gang: Gang, loop: Op) -> list[Fold] | None:
    """None unless `loop` is a sweep and the lanes are free for it. It is then a plain loop, with the same results."""
    body = loop.regions[0]
    if loop.attr is not ops.SWEEP or gang.width > 1 or gang.target.is_gpu:
        return None
    if any(op.name not in _SUPPORTED for op in body.walk()):
        return None
    folds = [_fold(body.params[0], *pair) for pair in zip(ops.carried_params(loop), body.yields[1:], strict=True)]
    return [*filter(None, folds)] if all(folds) else None


def _parts(value: Value | None) -> tuple[str | Value, ...]:
    return (value.op.name, *value.op.args) if value and value.op else ()


def _fold(trip: Value, old: Value, new: Value) -> Fold | None:
    match _parts(new):
        case ("add", first, Value() as term) if first is old and old.type.is_float:
            return "add", term
        case ("select", Value() as test, Value() as term, last) if last is old and old.type.is_signed:
            return ("min", term) if _parts(test) == ("lt", term, old) else None
        case ("or", first, Value() as shifted) if first is old:
            match _parts(shifted):
                case ("shl", Value() as bit, Value() as count) if _parts(count) == ("cast", trip):
                    match _parts(bit):
                        case ("cast", Value() as term) if term.type is BOOL:
                            return "bits", term
    return None


def emit_sweep(gang: Gang, loop: Op, folds: list[Fold], emit_region: Callable[[Gang, Region], None]) -> list[Operand]:
    body, outer = loop.regions[0], gang.lanes
    initial = [gang.operand(arg) for arg in loop.args[1:]]
    gang.held.update(zip(body.params, [i64(0), *initial], strict=True))
    gang.width = loop.args[0].const
    gang.lanes = Lanes(Function("", body), [Spread(1, True), *[UNIFORM] * len(initial)], gang.width, outer.axis)
    emit_region(gang, body)  # The ops that fold are emitted too, but nothing uses them.
    results = [_reduce(gang, kind, old, gang.vector(term)) for (kind, term), old in zip(folds, initial, strict=True)]
    gang.width, gang.lanes = 1, outer
    return results


def _reduce(gang: Gang, kind: str, old: Operand, terms: Operand) -> Operand:
    if kind == "bits":
        return gang.binary("or", old, gang.convert("trunc", gang.bits(terms), old.element))
    if kind == "min":
        return gang.intrinsic("smin", old, gang.call(old, f"llvm.vector.reduce.smin.{terms.suffix}", terms))
    return gang.call(old, f"llvm.vector.reduce.fadd.{terms.suffix}", old, terms)  # in order, as the loop adds
