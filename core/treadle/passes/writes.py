"""Makes writes cheaper where a launch allows it.

An atomic becomes a plain update if no other thread can reach its element, or a reduction in registers if every thread
updates one element. Large outputs that are never read bypass the cache.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle.caching import cached_property
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.nodes import Function, Op, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import F32, I64, UNSIGNED, Type
from treadle.passes.aliasing import Aliasing
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.ownership import Ownership
from treadle.passes.provenance import is_local, offset_chain
from treadle.passes.prune import prune, used_values

_STREAMING_BYTES = 16 << 20  # More than this would not stay in the cache for the next launch anyway.
_MAX_SUMMED_ARRAYS = 16  # as in `tr_sums`


def cheapen_writes(
    kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts, reorder: bool, stream: bool
) -> Function:
    """`reorder` allows float sums to be taken in another order than the threads'; `stream`, bypassing the cache."""
    facts.bind(kernel)
    plan = _Planner(kernel, arrays, facts, reorder).plan(stream)
    return prune(_Applier(plan).rewrite(kernel)) if plan else kernel


class SummedArray(NamedTuple):
    array: ArrayParameter
    scalar: Type


def summed_arrays(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> list[SummedArray]:
    """The targets of the atomics that are left, if each worker could add to copies of them all. Otherwise none."""
    if not any(op.name in ("atomic", "accumulate") for op in kernel.body.walk()):
        return []
    facts.bind(kernel)
    return _Planner(kernel, arrays, facts, reorder=True).summed()


def combine(builder: Builder, kind: str, old: Value, operands: Sequence[Value]) -> Value:
    """What an atomic of this kind leaves in memory."""
    if kind in ("exch", "take"):
        return operands[0]
    if kind == "cas":
        bits = [builder.pure("bitcast", value, attr=UNSIGNED[old.type.size]) for value in (old, operands[0])]
        return builder.pure("select", builder.pure("eq", *bits), operands[1], old)
    if old.type.is_half:
        return builder.cast(combine(builder, kind, builder.cast(old, F32), [builder.cast(operands[0], F32)]), old.type)
    if kind not in ("min", "max"):
        return builder.pure(kind, old, operands[0])
    replaces = builder.pure("lt", operands[0], old) if kind == "min" else builder.pure("lt", old, operands[0])
    if old.type.is_float:  # A NaN gives way to any number.
        replaces = builder.pure("or", replaces, builder.pure("ne", old, old))
    return builder.pure("select", replaces, operands[0], old)


def _store_whole_elements(accesses: list[Op], array: ArrayParameter) -> bool:
    """Bypassing the cache is slow for a part of a line, as when several threads share a matrix."""
    stored = sum(value.type.size for op in accesses for value in op.args[1:])
    return all(op.name == "store" for op in accesses) and stored >= max(array.item_size, 1)


class _Planner(Aliasing):
    def __init__(self, kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts, reorder: bool) -> None:
        super().__init__(kernel, arrays, facts)
        self.reorder = reorder
        self.used = used_values(kernel)

    @cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.kernel, self.facts)

    def plan(self, stream: bool) -> dict[Op, str]:
        plan = {}
        for op in self.kernel.body.walk():
            if op.name == "atomic" and all(map(is_local, self.provenance.roots(op.args[:1]))):
                plan[op] = "plain"
        for root, array in self.arrays.items():
            accesses = self.accesses.get(root, [])
            atomics = [op for op in accesses if op.name == "atomic"]
            if atomics and self.sees_all_memory and self._is_private(root, array, atomics):
                plan |= dict.fromkeys(atomics, "plain")
            elif atomics and self.sees_all_memory and self._is_reduction(root, accesses):
                plan |= {op: "accumulate" for op in atomics if self.facts.lift(op.args[0])}
            elif stream and _store_whole_elements(accesses, array) and self._is_large(array):
                plan |= dict.fromkeys(accesses, "stream")
        return plan

    def summed(self) -> list[SummedArray]:
        found, conditions = [], []
        for root, accesses in self.accesses.items():
            if all(op.name not in ("atomic", "accumulate") for op in accesses):
                continue
            if root not in self.arrays or not all(map(self._only_adds, accesses)):
                return []
            scalar, *others = {value.type for op in accesses for value in op.args[1:]}
            if others or scalar.size < 4:
                return []
            found.append(SummedArray(self.arrays[root], scalar))
            conditions += self.apart(root, [other for other in self.accesses if not self._is_summed(other)])
        is_possible = self.sees_all_memory and len(found) <= _MAX_SUMMED_ARRAYS
        return found if is_possible and self.facts.holds(*conditions) else []

    def _only_adds(self, op: Op) -> bool:
        return op.name in ("atomic", "accumulate") and op.attr.kind == "add" and self.used.isdisjoint(op.results)

    def _is_summed(self, root: Value) -> bool:
        return all(map(self._only_adds, self.accesses[root]))

    def _is_private(self, root: Value, array: ArrayParameter, atomics: list[Op]) -> bool:
        """Whether each thread has elements of its own."""
        if any(op.name == "extern" for op in self.accesses[root]):  # A snippet can hold atomics on any element.
            return False
        others = [other for other, uses in self.accesses.items() if any(op.name in ("atomic", "extern") for op in uses)]
        is_exclusive = self.ownership.is_exclusive(root, array, [op.args[0] for op in atomics])
        return is_exclusive and self.facts.holds(*self.apart(root, others))

    def _is_reduction(self, root: Value, accesses: list[Op]) -> bool:
        """Whether nothing in the launch can tell when the updates happen."""
        for op in accesses:
            if op.name != "atomic" or op.attr.kind not in ops.REDUCTIONS or not self.used.isdisjoint(op.results):
                return False
            if op.results[0].type.is_half or (op.results[0].type.is_float and not self.reorder):
                return False
        kinds: dict[Value, set[str]] = defaultdict(set)  # Kinds commute only with themselves.
        for op in accesses:
            kinds[op.args[0]].add(op.attr.kind)
        if len(set().union(*kinds.values())) > 1 and not self._are_distinct(kinds):
            return False
        pointers = [pointer for op in accesses if (pointer := self.facts.lift(op.args[0]))]
        # A reduction is written at the end even if no thread came to it, and so none checked its index.
        return bool(pointers) and self.facts.holds(*self.apart(root, list(self.accesses)), *self.inside(root, pointers))

    def _are_distinct(self, kinds: dict[Value, set[str]]) -> bool:
        """Whether each pointer sees one kind and names an element of its own, as the two corners of a box do."""
        chains = [offset_chain(pointer)[1] for pointer in kinds]
        is_fixed = all(
            index.const is not None and stride.const is not None for chain in chains for index, stride in chain
        )
        distances = {sum(index.const * stride.const for index, stride in chain) for chain in chains} if is_fixed else ()
        return len(distances) == len(kinds) and all(len(each) == 1 for each in kinds.values())

    def _is_large(self, array: ArrayParameter) -> bool:
        enough = const(I64, _STREAMING_BYTES // array.item_size)
        return self.facts.holds(self.facts.builder.pure("le", enough, self.facts.threads()))


class _Applier(Rewriter):
    def __init__(self, plan: dict[Op, str]) -> None:
        super().__init__()
        self.plan = plan

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder, choice = self.builder, self.plan.get(op)
        if choice is None:
            return super().copy_op(op, args)
        if choice == "stream":
            return builder.emit("stream", args, (), op.attr)
        if choice == "accumulate":
            builder.emit("accumulate", args, (), op.attr)
            return [const(result.type, 0) for result in op.results]  # which are not used
        old = builder.emit("load", args[:1], [result.type for result in op.results], op.attr.offsets)
        new = [combine(builder, op.attr.kind, value, args[1 + k :: len(old)]) for k, value in enumerate(old)]
        builder.emit("store", (args[0], *new), (), op.attr.offsets)
        return old
