"""Facts about one launch that its code may rely on, and the guard that admits other launches like it."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.ir import evaluate
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Function, Value, const
from treadle.ir.scalars import I64, Number
from treadle.passes.prune import prune

LARGE_LAUNCH = 4096  # threads, enough to repay code of their own


@dataclass(frozen=True)
class ArrayParameter:
    """Where the leaves of an array argument are among a kernel's parameters."""

    data: int
    shape: range
    strides: range
    item_size: int
    is_index_list: bool = False  # of an indexed array, where None stands for a whole axis


class Facts:
    """Conditions are built with `builder`, from `params`. With no `arguments`, none is taken to hold."""

    def __init__(self, kernel: Function, extent: Sequence[int], arguments: Sequence[Number] | None) -> None:
        self.builder = Builder()
        self.params = [self.builder.param(param.type) for param in kernel.body.params]
        self.rank = len(extent)
        self._extent = extent
        self._observed = None if arguments is None else dict(zip(self.params, arguments, strict=True))
        self._evaluated = 0
        self._guard = TRUE
        self._lifted: dict[Value, Value | None] = {}

    def bind(self, kernel: Function) -> None:
        """Let `lift` take the values of this form of the kernel."""
        self._lifted = dict(zip(kernel.body.params, self.params, strict=True))

    def lift(self, value: Value) -> Value | None:
        """`value` in terms of `params`, if it is the same for every thread of a launch."""
        if value.const is not None:
            return value
        if value not in self._lifted:
            self._lifted[value] = self._lift_op(value)
        return self._lifted[value]

    def _lift_op(self, value: Value) -> Value | None:
        op = value.op
        if op and op.name == "extent":
            return self.extent(op.attr)
        if op is None or op.name not in evaluate.EVALUABLE:
            return None
        args = []
        for arg in op.args:
            if not (lifted := self.lift(arg)):
                return None
            args.append(lifted)
        return self.builder.pure(op.name, *args, attr=op.attr)

    def extent(self, axis: int) -> Value:
        return self.builder.pure("extent", attr=axis) if axis < self.rank else const(I64, 1)

    def threads(self) -> Value:
        total = const(I64, 1)
        for axis in range(self.rank):
            total = self.builder.pure("mul", total, self.extent(axis))
        return total

    def observe(self, value: Value) -> Number:
        assert self._observed is not None
        ops = self.builder.current.ops
        evaluate.run_ops(ops[self._evaluated :], self._observed, self._extent)
        self._evaluated = len(ops)
        return self._observed.get(value, value.const)

    def holds(self, *conditions: Value) -> bool:
        """Whether all hold for this launch. The guard demands the same answer, so a better case gets its own code."""
        condition = self.builder.all(conditions)
        if self._observed is None:
            return condition is TRUE
        answer = bool(self.observe(condition))
        self._guard = self.builder.pure(
            "and", self._guard, condition if answer else self.builder.pure("not", condition)
        )
        return answer

    def guard(self) -> Function:
        """A function of the kernel's parameters that says whether every answer so far is the same."""
        self.builder.current.yields = [self._guard]
        return prune(Function("guard", self.builder.current))
