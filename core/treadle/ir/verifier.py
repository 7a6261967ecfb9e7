"""Checks that IR is well formed, so that a fault in a pass is an exception and not a crash in LLVM."""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.ir.scalars import BOOL, I64, PTR, Type


class MalformedIR(Exception):
    pass


def verify(function: Function) -> None:
    for each in function.with_callees():
        _verify_region(each.body, set())


def _verify_region(region: Region, visible: set[Value]) -> None:
    defined = list(region.params)
    visible.update(defined)
    for op in region.ops:
        _verify_uses(op.args, visible, op.name)
        if op.name not in ops.ALL or not _is_well_typed(op):
            raise MalformedIR(f"`{op.name}` cannot map {_types(op.args)} to {_types(op.results)}")
        for inner in op.regions:
            _verify_region(inner, visible)
        defined += op.results
        visible.update(op.results)
    _verify_uses(region.yields, visible, "yield")
    visible.difference_update(defined)


def _verify_uses(values: Sequence[Value], visible: set[Value], user: str) -> None:
    if any(value.const is None and value not in visible for value in values):
        raise MalformedIR(f"`{user}` uses a value that is not defined there")


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _is_well_typed(op: Op) -> bool:
    args, results = _types(op.args), _types(op.results)
    match op.name:
        case "tid" | "extent":
            return not args and results == [I64] and op.attr in range(4)
        case "handles":
            return not args and results == [PTR]
        case "ordered" | "overlapping" | "least":
            return args == results and args[0].is_int
        case "renumber":
            return args == [I64] and not results
        case "threads":
            return not args and not results
        case "local":
            return not args and results == [PTR] and op.attr > 0
        case "heap":
            return args == [I64] and results == [PTR]
        case "print":
            return not results and PTR not in args
        case "extern":
            return all(args[k] is PTR for k in op.attr.written)
        case "cast":
            return len(args) == 1 and results == [op.attr] and PTR not in (args[0], op.attr)
        case "bitcast":
            return args[0].size == results[0].size and BOOL not in (args[0], results[0])
        case "select":
            return args == [BOOL, results[0], results[0]]
        case "offset":
            return args[0] is PTR and args[1].is_int and args[2] is I64
        case "load":
            return args == [PTR] and len(results) == len(op.attr)
        case "store" | "stream" | "accumulate":
            return args[0] is PTR and len(args) == 1 + len(getattr(op.attr, "offsets", op.attr))
        case "atomic":
            return args == [PTR, *results * (2 if op.attr.kind == "cas" else 1)]
        case "index":
            return args[0].is_int and args[1].is_signed and results == args[1:]
        case "require":
            return args[0] is BOOL
        case "call":
            return args == _types(op.attr.body.params) and results == _types(op.attr.body.yields)
        case "if":
            return args == [BOOL] and all(_types(region.yields) == results for region in op.regions)
        case "for" | "while":
            controlled = args[0].is_int if op.name == "for" else args[0] is BOOL
            carried = _types(ops.carried_params(op))
            return controlled and args[1:] == carried == results and _types(op.regions[0].yields) == [BOOL, *results]
    return _is_well_typed_arithmetic(op.name, args)


def _is_well_typed_arithmetic(name: str, args: list[Type]) -> bool:
    type = args[0]
    if type.is_half or any(arg is not type for arg in args):
        return False
    if name in ops.FLOAT:
        return type.is_float
    if name in ops.INTEGER:
        return type.is_int
    if name in ops.BITWISE:
        return type.is_int or type is BOOL
    return name in ops.COMPARISONS or type.is_int or type.is_float
