"""`config.verify_fp`: checks each float that the user's code computes. Built-ins are judged by their results."""

import math
from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Site, Value, const
from treadle.ir.rewrite import Callees, Rewriter, rewrite_with_callees
from treadle.ir.scalars import F32

_SYMBOLS = {"add": "`+`", "sub": "`-`", "mul": "`*`", "div": "`/`", "cast": "a cast"}


def check_finite(kernel: Function) -> Function:
    return rewrite_with_callees(kernel, _checked)


def _checked(function: Function, callees: Callees) -> Function:
    return function if function.is_builtin else _Checker(callees).rewrite(function)


class _Checker(Rewriter):
    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder, results = self.builder, super().copy_op(op, args)
        if op.name == "call":
            culprit = f"{op.attr.name}()" if op.attr.is_builtin else None
        else:
            culprit = _SYMBOLS.get(op.name) or (f"{op.name}()" if op.name in ops.FLOAT else None)
        for result in results:
            if culprit and result.type.is_float:
                value = builder.cast(result, F32) if result.type.is_half else result
                finite = builder.pure("lt", builder.pure("abs", value), const(value.type, math.inf))
                builder.require(finite, (value,), Site(f"{culprit} gave %g", FloatingPointError))
        return results
