"""What an adjoint has to compute. The forward launch has already run, so little of it must happen again."""

from treadle.ir import ops
from treadle.ir.nodes import Function, Op
from treadle.passes.prune import Liveness

# Checks that raise these guard no memory.
_SETTLED_ERRORS = (AssertionError, OverflowError, RuntimeError, ValueError, ZeroDivisionError)


def _is_observable(op: Op) -> bool:
    if op.name == "recall":
        return op.attr.is_effect
    if op.name == "call":
        return op.attr.has_effects
    return op.name in ops.EFFECTS and op.name not in ops.CHECKS


def _is_guard(op: Op) -> bool:
    return op.name == "require" and op.attr.error not in _SETTLED_ERRORS


def liveness(function: Function) -> Liveness:
    return Liveness(function, _is_observable, _is_guard)
