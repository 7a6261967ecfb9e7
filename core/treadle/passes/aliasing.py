"""Which ops reach each array argument, and the conditions under which a launch's arrays do not overlap."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.scalars import I64, PTR
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.provenance import Provenance, behind_handles, is_local


class Aliasing:
    def __init__(self, kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> None:
        self.kernel, self.facts = kernel, facts
        self.arrays = {kernel.body.params[array.data]: array for array in arrays}
        self.provenance = Provenance(kernel)
        self.accesses: dict[Value, list[Op]] = defaultdict(list)
        for op in kernel.body.walk():
            pointers = op.args if op.name in ("call", "extern") else op.args[: op.name in (*ops.WRITES, "load")]
            for root in self.provenance.roots([arg for arg in pointers if arg.type is PTR]):
                self.accesses[root].append(op)
        self.sees_all_memory = not any(self._hidden_accesses())

    def _hidden_accesses(self) -> Iterator[Op]:
        """Those that may reach an array argument under another name, or that a callee makes to one.

        Reads through handles do not count: a launch that changes what it queries has no defined result anyway.
        """
        queried = behind_handles(self.provenance)
        for function in self.kernel.with_callees():
            flows, params = self.provenance.of(function), set(function.body.params)
            for op in function.body.walk():
                if op.name == "load":
                    known = params | queried
                elif op.name in ops.WRITES or op.name == "extern":
                    known = params if function is self.kernel else set()
                else:
                    continue
                pointers = [arg for arg in (op.args if op.name == "extern" else op.args[:1]) if arg.type is PTR]
                if not all(root in known or is_local(root) for root in flows.roots(pointers)):
                    yield op
        for root, accesses in self.accesses.items():  # what callees are handed
            if root not in self.arrays and root not in queried and not is_local(root):
                yield from accesses

    def is_unchanging(self, root: Value) -> bool:
        """Whether it is an array that no write of the launch reaches."""
        if root not in self.arrays or root in self.provenance.written or not self.sees_all_memory:
            return False
        return self.facts.holds(*self.apart(root, [other for other in self.arrays if other in self.provenance.written]))

    def apart(self, root: Value, others: Iterable[Value]) -> list[Value]:
        pure, conditions = self.facts.builder.pure, []
        start, end = self.span(self.arrays[root])
        for other in others:
            if other is not root and other in self.arrays:
                other_start, other_end = self.span(self.arrays[other])
                conditions.append(pure("or", pure("le", end, other_start), pure("le", other_end, start)))
        return conditions

    def inside(self, root: Value, addresses: Iterable[Value]) -> list[Value]:
        """That these values of `facts.builder` point into the array, so that they can be used ahead of any check."""
        pure, array = self.facts.builder.pure, self.arrays[root]
        start, end = self.span(array)
        conditions = [pure("lt", const(I64, 0), self.facts.params[size]) for size in array.shape]
        for address in addresses:
            number = pure("bitcast", address, attr=I64) if address.type is PTR else address
            conditions += [pure("le", start, number), pure("lt", number, end)]
        return conditions

    def span(self, array: ArrayParameter) -> tuple[Value, Value]:
        builder, params, zero = self.facts.builder, self.facts.params, const(I64, 0)
        start = builder.pure("bitcast", params[array.data], attr=I64)
        end = builder.pure("add", start, const(I64, array.item_size))
        for size, stride in zip(array.shape, array.strides, strict=True):
            reach = builder.pure("mul", builder.pure("sub", params[size], const(I64, 1)), params[stride])
            start = builder.pure("add", start, builder.minimum(reach, zero))
            end = builder.pure("add", end, builder.maximum(reach, zero))
        return start, end
