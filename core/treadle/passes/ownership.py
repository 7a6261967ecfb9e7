"""Whether the threads of a launch each have elements of their own, as in `a[i + 1]`, `a[i, k]` or `a[3 * i + 2]`."""

from collections.abc import Sequence

from treadle.ir.nodes import Function, Value, const
from treadle.ir.scalars import I64
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.linear import Sum, Sums
from treadle.passes.provenance import offset_chain
from treadle.passes.ranges import Ranges


class Ownership:
    """`facts` must be bound to the kernel."""

    def __init__(self, kernel: Function, facts: Facts) -> None:
        self.facts, self.builder, self.ranges = facts, facts.builder, Ranges.of_kernel(kernel, facts)
        self.sums = Sums(self.ranges)

    def is_exclusive(self, root: Value, array: ArrayParameter, pointers: Sequence[Value]) -> bool:
        """Whether no two threads can reach one element through these pointers."""
        indices = [self._indices(root, array, pointer) for pointer in pointers]
        shared = [stride for stride in indices[0] if all(stride in each for each in indices)]
        told_apart = {axis for stride in shared for axis in self._axes([each[stride] for each in indices])}
        return told_apart.issuperset(range(self.facts.rank)) and self.facts.holds(self._has_distinct_elements(array))

    def _indices(self, root: Value, array: ArrayParameter, pointer: Value) -> dict[Value | None, Value]:
        """By the stride of each axis. None of them if an axis has two, which add up, as in a slice."""
        base, terms = offset_chain(pointer)
        found = {self.facts.lift(stride): index for index, stride in terms}
        has_one_each = base is root and len(found) == len(terms)
        return found if has_one_each and all(stride and self._is_axis(stride, array) for stride in found) else {}

    def _is_axis(self, stride: Value, array: ArrayParameter) -> bool:
        """Whether it is one of the array or within an element, unlike the stride of `a[k::2]`."""
        strides = [self.facts.params[position] for position in array.strides]
        if stride.const is None:
            return stride in strides
        is_within_an_element = 0 < stride.const <= array.item_size
        return is_within_an_element or any(self.facts.grants(self.builder.pure("eq", each, stride)) for each in strides)

    def _axes(self, indices: list[Value]) -> list[int]:
        """The launch's axes that can be read off these indices on one axis of an array.

        They are like digits: each thread index has a factor that is larger than all that the lower ones can add.
        """
        builder, pure = self.builder, self.builder.pure
        parts = [self._split(self.sums.of(index)) for index in indices]
        factors, rests = parts[0][0], [self.sums.bounds(rest) for _, rest in parts]
        intervals = [each for each in [*rests, *map(self.ranges.derived, indices)] if each]
        if not factors or any(other != factors for other, _ in parts) or len(intervals) < 2 * len(indices):
            return []
        low, high = intervals[0].low, intervals[0].high
        for rest in intervals[1 : len(rests)]:
            low, high = builder.minimum(low, rest.low), builder.maximum(high, rest.high)
        reach, conditions = pure("sub", high, low), [each.valid for each in intervals]
        for axis in sorted(factors, reverse=True):
            step = builder.maximum(factors[axis], pure("neg", factors[axis]))
            conditions.append(pure("lt", reach, step))
            reach = pure("add", reach, pure("mul", step, pure("sub", self.facts.extent(axis), const(I64, 1))))
        return list(factors) if self.facts.holds(*conditions) else []

    def _split(self, total: Sum) -> tuple[dict[int, Value], Sum]:
        """The factor of each thread index, and the rest."""
        axes = {term: term.op.attr for term in total.terms if term.op and term.op.name == "tid"}
        rest = {term: factor for term, factor in total.terms.items() if term not in axes}
        return {axis: total.terms[term] for term, axis in axes.items()}, Sum(total.constant, rest)

    def _has_distinct_elements(self, array: ArrayParameter) -> Value:
        builder, params = self.builder, self.facts.params
        conditions, inner = [], const(I64, array.item_size)
        for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
            conditions.append(builder.pure("le", inner, params[stride]))
            inner = builder.pure("mul", params[size], params[stride])
        return builder.all(conditions)
