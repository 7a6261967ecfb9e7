"""Facts about one launch that its code may rely on, and the guard that admits other launches like it."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.ir import evaluate
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Function, Value, const
from treadle.ir.scalars import I64, Number
from treadle.passes.prune import prune

LARGE_LAUNCH = 4096  # threads, enough to repay code of their own
_ZERO = const(I64, 0)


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
        self.grid = [self.extent(axis) for axis in range(self.rank)]  # what `tid` ranges over, until it is reshaped
        self._extent = extent
        self._observed = None if arguments is None else dict(zip(self.params, arguments, strict=True))
        self._evaluated = 0
        self._demands: list[Value] = []  # of the guard
        self._lifted: dict[Value, Value | None] = {}

    def bind(self, kernel: Function) -> None:
        """Let `lift` take the values of this form of the kernel."""
        self._lifted = dict(zip(kernel.body.params, self.params, strict=True))

    def lift(self, value: Value) -> Value | None:
        """`value` in terms of `params`, if it is the same for every thread of a launch."""
        pending = [value]
        while pending:  # An unrolled loop can make a chain too long for recursion.
            top = pending[-1]
            if top.const is not None or top in self._lifted:
                pending.pop()
            elif (op := top.op) is None or op.name not in evaluate.EVALUABLE:
                self._lifted[top] = self.extent(op.attr) if op and op.name == "extent" else None
            elif (missing := next((arg for arg in op.args if not self._known(arg)), None)) is None:
                self._lifted[top] = self.builder.pure(op.name, *filter(None, map(self._known, op.args)), attr=op.attr)
            elif missing in self._lifted:
                self._lifted[top] = None
            else:
                pending.append(missing)
        return self._known(value)

    def _known(self, value: Value) -> Value | None:
        return value if value.const is not None else self._lifted.get(value)

    def lower(self, value: Value, builder: Builder, params: Sequence[Value]) -> Value:
        """The reverse of `lift`: builds `value` in a function that has these parameters."""
        done = dict(zip(self.params, params, strict=True))

        def copy(each: Value) -> Value:
            if each.op and each not in done:
                done[each] = builder.pure(each.op.name, *map(copy, each.op.args), attr=each.op.attr)
            return done.get(each, each)

        return copy(value)

    @property
    def axis(self) -> int:
        """The one that gangs run along."""
        return len(self.grid) - 1

    def extent(self, axis: int) -> Value:
        return self.builder.pure("extent", attr=axis) if axis < self.rank else const(I64, 1)

    def threads(self) -> Value:
        total = const(I64, 1)
        for axis in range(self.rank):
            total = self.builder.pure("mul", total, self.extent(axis))
        return total

    def is_large(self) -> bool:
        return self.holds(self.builder.pure("le", const(I64, LARGE_LAUNCH), self.threads()))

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
        self._demands.append(condition if answer else self.builder.pure("not", self._conjunction([condition])))
        return answer

    def grants(self, *conditions: Value) -> bool:
        """As `holds`, but after a no the guard admits either answer. For conditions that may change at each launch."""
        condition = self.builder.all(conditions)
        is_observed = self._observed is not None and self.observe(condition)
        return condition is TRUE or bool(is_observed and self.holds(condition))

    def divides(self, divisor: Value, value: Value) -> bool:
        return value is divisor or self.grants(self.builder.pure("eq", self.builder.pure("rem", value, divisor), _ZERO))

    def shape(self) -> Function:
        """A function of the kernel's parameters that gives `grid`."""
        builder = Builder()
        params = [builder.param(param.type) for param in self.params]
        builder.current.yields = [self.lower(extent, builder, params) for extent in self.grid]
        return Function("shape", builder.current)

    def guard(self) -> Function:
        """A function of the kernel's parameters that says whether every answer so far is the same."""
        self.builder.current.yields = [self._conjunction(self._demands)]
        return prune(Function("guard", self.builder.current))

    def _conjunction(self, conditions: Sequence[Value]) -> Value:
        """Each test once. Intervals share theirs in a web of `and`s, which can take LLVM minutes to untangle."""
        tests, seen, pending = [], set(), list(reversed(conditions))
        while pending:
            if (top := pending.pop()) not in seen:
                seen.add(top)
                if top.op and top.op.name == "and":
                    pending += reversed(top.op.args)
                else:
                    tests.append(top)
        return self.builder.all(tests)
