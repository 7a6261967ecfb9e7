"""Removes ops, results and carried values that nothing observable depends on."""

from collections.abc import Callable, Sequence
from itertools import compress

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value


def _is_observable(op: Op) -> bool:
    # A `while` may never end, and must not appear to.
    if op.name == "call":
        return op.attr.has_effects
    return op.name in ops.EFFECTS or op.name == "while"


def prune(function: Function) -> Function:
    """Changes `function` in place, so it must be a pass's own copy. Its callees must have been pruned."""
    Liveness(function, _is_observable).sweep(function.body)
    function.has_effects = not function.is_traversal and any(map(_is_observable, function.body.walk()))
    return function


class Liveness:
    """An op that `is_guard` stays only if the region around it does."""

    def __init__(
        self, function: Function, is_observable: Callable[[Op], bool], is_guard: Callable[[Op], bool] | None = None
    ) -> None:
        self.parents: dict[Op, Op] = {}
        self.carried: dict[Value, tuple[Op, int]] = {}
        self.ops: set[Op] = set()
        self.values: set[Value] = set()
        self.guards: dict[Op, list[Op]] = {}
        self.pending = list(function.body.yields)
        for op in function.body.walk():
            self.parents.update({inner: op for region in op.regions for inner in region.ops})
            if op.name in ops.LOOPS:
                self.carried.update({param: (op, k) for k, param in enumerate(ops.carried_params(op))})
            if is_observable(op):
                self._keep(op)
            elif is_guard and is_guard(op):
                parent = self.parents.get(op)
                if parent is None or parent in self.ops:
                    self._keep(op)
                else:
                    self.guards.setdefault(parent, []).append(op)
        while self.pending:
            if (value := self.pending.pop()) not in self.values:
                self._need(value)

    def _keep(self, op: Op | None) -> None:
        while op and op not in self.ops:
            self.ops.add(op)
            self.pending += op.args[:1] if op.regions else op.args
            if op.name in ops.LOOPS:
                self.pending.append(op.regions[0].yields[0])
            for guard in self.guards.pop(op, ()):
                self._keep(guard)
            op = self.parents.get(op)

    def _need(self, value: Value) -> None:
        self.values.add(value)
        op = value.op
        self._keep(op)
        if value in self.carried:
            loop, k = self.carried[value]
            self.pending += [loop.args[k + 1], loop.regions[0].yields[k + 1]]
        elif op and op.name == "if":
            k = op.results.index(value)
            self.pending += [region.yields[k] for region in op.regions]
        elif op and op.name in ops.LOOPS:
            self.pending.append(ops.carried_params(op)[op.results.index(value)])

    def sweep(self, region: Region) -> None:
        region.ops = [op for op in region.ops if op in self.ops]
        for op in region.ops:
            if op.name in ops.LOOPS:
                body, used = op.regions[0], self._used(ops.carried_params(op))
                op.args, op.results = tuple(compress(op.args, [True, *used])), tuple(compress(op.results, used))
                body.params = list(compress(body.params, [True] * (op.name == "for") + used))
                body.yields = list(compress(body.yields, [True, *used]))
            elif op.name in ("if", "load"):
                used = self._used(op.results)
                op.results = tuple(compress(op.results, used))
                op.attr = op.attr and tuple(compress(op.attr, used))
                for branch in op.regions:
                    branch.yields = list(compress(branch.yields, used))
            for inner in op.regions:
                self.sweep(inner)

    def _used(self, values: Sequence[Value]) -> list[bool]:
        return [value in self.values for value in values]


def used_values(function: Function) -> set[Value]:
    used = set(function.body.yields)
    for op in function.body.walk():
        used.update(op.args)
        for region in op.regions:
            used.update(region.yields)
    return used
