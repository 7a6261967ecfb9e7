"""Moves handle lookups out of loops, and shares them.

A record never changes, and any that the table points to during a launch will do, so reading them is as good as a pure
op. The check of an ID stays where it was. A record that is read ahead of its check is the zeros after the table, unless
the ID is good.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.ir import handle_table, ops
from treadle.ir.nodes import Function, Op, Region, Value, const
from treadle.ir.rewrite import Callees, Rewriter, rewrite_with_callees
from treadle.ir.scalars import I64
from treadle.passes.provenance import offset_chain
from treadle.passes.prune import prune


def hoist_lookups(kernel: Function) -> Function:
    return rewrite_with_callees(kernel, _hoisted)


def _hoisted(function: Function, callees: Callees) -> Function:
    guarded = _Guard(callees).rewrite(function)
    _Hoister(guarded).run()
    return prune(_Sharer().rewrite(guarded))


def _is_made_by(value: Value, name: str) -> bool:
    return value.op is not None and value.op.name == name


def _is_in_table(pointer: Value) -> bool:
    return _is_made_by(offset_chain(pointer)[0], "handles")


def is_lookup(op: Op) -> bool:
    """Whether it reads the table or a guarded record, which is safe anywhere and always gives the same."""
    if op.name != "load":
        return False
    source = op.args[0].op
    return _is_in_table(op.args[0]) or (source is not None and source.name == "select" and _is_in_table(source.args[2]))


class _Guard(Rewriter):
    def __init__(self, callees: Callees) -> None:
        super().__init__(callees)
        self.checks: dict[Value, Value] = {}  # by entry: the condition that was last required of it

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        results = super().copy_op(op, args)
        if op.name == "require" and (entry := _checked_entry(args[0])):
            self.checks[entry] = args[0]
        elif op.name == "load" and op.attr == (handle_table.RECORD,) and (is_good := self.checks.pop(args[0], None)):
            end = const(I64, handle_table.SLOTS), const(I64, handle_table.ENTRY_SIZE)
            return [builder.pure("select", is_good, results[0], builder.pure("offset", builder.pure("handles"), *end))]
        return results


def _checked_entry(condition: Value) -> Value | None:
    """The entry in `id matches and entry.kind == kind`."""
    if condition.op and condition.op.name == "and" and (comparison := condition.op.args[1].op):
        load = comparison.args[0].op if comparison.name == "eq" else None
        if load and load.name == "load" and _is_in_table(load.args[0]):
            return load.args[0]
    return None


@dataclass
class _Level:
    is_loop: bool = False
    ops: list[Op] = field(default_factory=list)


class _Hoister:
    """Changes a function in place. Level 0 comes before its body, from where LLVM can lift it out of all threads."""

    def __init__(self, function: Function) -> None:
        self.body = function.body
        self.levels = [_Level()]
        self.depths: dict[Value, int] = dict.fromkeys(self.body.params, 0)  # the level that defines each value
        self.floors: dict[Value, int] = dict(self.depths)  # the outermost that could

    def run(self) -> None:
        self._visit(self.body, is_loop=False)
        self.body.ops[:0] = self.levels[0].ops

    def _visit(self, region: Region, is_loop: bool) -> None:
        depth = len(self.levels)
        self.levels.append(_Level(is_loop))
        if region is not self.body:
            self._define(region.params, depth, depth)
        for op in region.ops:
            for inner in op.regions:
                self._visit(inner, op.name in ops.LOOPS)
            is_movable = is_lookup(op) or (op.name in ops.PURE and op.name != "tid")
            floor = max((self.floors.get(arg, 0) for arg in op.args), default=0) if is_movable else depth
            self.levels[depth].ops.append(op)
            self._define(op.results, depth, floor)
            if is_lookup(op):
                outside_loops = (level for level in range(floor, depth) if self.levels[level + 1].is_loop)
                self._lift(op, 0 if floor == 0 else next(outside_loops, depth))
        region.ops = self.levels.pop().ops

    def _define(self, values: Sequence[Value], depth: int, floor: int) -> None:
        self.depths.update(dict.fromkeys(values, depth))
        self.floors.update(dict.fromkeys(values, floor))

    def _lift(self, op: Op, level: int) -> None:
        """Move it, after all that it needs, unless it is that far out already."""
        depth = self.depths[op.results[0]]
        if depth > level:
            for arg in op.args:
                if arg.op:
                    self._lift(arg.op, level)
            self.levels[depth].ops.remove(op)
            self.levels[level].ops.append(op)
            self.depths.update(dict.fromkeys(op.results, level))


class _Sharer(Rewriter):
    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if not is_lookup(op):
            return super().copy_op(op, args)
        return self.builder.fixed_load(args[0], [result.type for result in op.results], op.attr)
