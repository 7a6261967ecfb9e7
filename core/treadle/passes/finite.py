"""`config.verify_fp`: checks each float that the user's code computes. Built-ins are judged by their results."""

import math
from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Site, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import F32

_SYMBOLS = {"add": "`+`", "sub": "`-`", "mul": "`*`", "div": "`/`", "cast": "a cast"}


def check_finite(kernel: Function) -> Function:
    checked: dict[Function, Function] = {}
    for function in kernel.with_callees():
        checked[function] = function if function.is_builtin else _Checker(checked).rewrite(function)
    return checked[kernel]


class _Checker(Rewriter):
    def __init__(self, checked: dict[Function, Function]) -> None:
        super().__init__()
        self.checked = checked

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.name == "call":
            results: Sequence[Value] = builder.emit(
                "call", args, [each.type for each in op.results], self.checked[op.attr]
            )
            culprit = f"{op.attr.name}()" if op.attr.is_builtin else None
        else:
            results = super().copy_op(op, args)
            culprit = _SYMBOLS.get(op.name) or (f"{op.name}()" if op.name in ops.FLOAT else None)
        for result in results:
            if culprit and result.type.is_float:
                value = builder.cast(result, F32) if result.type.is_half else result
                finite = builder.pure("lt", builder.pure("abs", value), const(value.type, math.inf))
                builder.require(finite, (value,), Site(f"{culprit} gave %g", FloatingPointError))
        return results
