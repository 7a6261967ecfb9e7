"""Joins the accesses that a thread makes to one element or row, as in `a[i, 0]` and `a[i, 1]`.

A gang pays for each access that is not a plain vector, and little more for further fields of the same one. So a load
moves up to an earlier one, a write moves down to a later one, and what was just read is not read again.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I64, Type
from treadle.passes.aliasing import Aliasing
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.lanes import ANY_WIDTH, Lanes, Spread
from treadle.passes.provenance import fixed_offset, offset_chain
from treadle.passes.prune import prune, used_values

_MAX_SPAN = 256  # bytes from the first field of a joined access to its last
_MAX_CROSSED = 256  # accesses that another may move past, which keeps the pass linear

_Anchors = dict[tuple[Value, Value, Value], tuple[Value, int]]  # by row, index and stride: a pointer and its shift


def join_accesses(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    facts.bind(kernel)
    planner = _Planner(Aliasing(kernel, arrays, facts))
    for region in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]:
        planner.plan(region)
    return prune(_Joiner(planner.groups).rewrite(kernel)) if planner.groups else kernel


@dataclass(eq=False)
class _Access:
    """Fields of one type, at fixed distances from `base`. A load has no values."""

    op: Op
    root: Value
    base: Value
    type: Type
    fields: dict[int, Value | None]

    @property
    def kind(self) -> str:
        return self.op.name


@dataclass(eq=False)
class _Group:
    """Loads that happen at the first of them, or writes that happen at the last."""

    members: list[_Access]
    crossed: list[_Access] = field(default_factory=list)  # since it happened, and not yet known to be harmless

    def offsets(self) -> list[int]:
        return sorted({offset for member in self.members for offset in member.fields})


class _Planner:
    def __init__(self, aliasing: Aliasing) -> None:
        self.aliasing = aliasing
        self.lanes = functools.cache(lambda: Lanes.of_kernel(aliasing.kernel, ANY_WIDTH, aliasing.facts.axis))
        self.used = used_values(aliasing.kernel)
        self.groups: dict[Op, _Group] = {}

    def plan(self, region: Region) -> None:
        reads: dict[Value, _Group] = {}  # by base
        writes: dict[Value, _Group] = {}
        anchors: _Anchors = {}
        for op in region.ops:
            if access := self._describe(op, anchors):
                self._place(access, reads, writes)
                continue
            for inner in Region(ops=[op]).walk():
                has_effects = inner.attr.has_effects if inner.name == "call" else inner.name in ops.EFFECTS
                if has_effects and inner.name != "index":  # A `require` may be what makes a later load safe.
                    reads.clear()
                if has_effects or inner.name in ("load", "call", "while"):
                    writes.clear()

    def _describe(self, op: Op, anchors: _Anchors) -> _Access | None:
        is_sum = op.name == "atomic" and op.attr.kind == "add" and self.used.isdisjoint(op.results)
        if not (op.name in ("load", "store", "stream") or is_sum):
            return None
        root, (base, start) = offset_chain(op.args[0])[0], self._base_of(op.args[0], anchors, is_sum)
        types = {value.type for value in (*op.results, *op.args[1:])}
        if root not in self.aliasing.arrays or len(types) != 1:
            return None
        offsets = [start + offset for offset in (op.attr.offsets if is_sum else op.attr)]
        return _Access(
            op, root, base, types.pop(), dict(zip(offsets, op.args[1:] or [None] * len(offsets), strict=True))
        )

    def _base_of(self, pointer: Value, anchors: _Anchors, is_sum: bool) -> tuple[Value, int]:
        """In `a[3 * i]` and `a[3 * i + 1]`, the first is the base of both.

        In a stencil, one lane's element is another's neighbour. Each access is a plain vector then, and only sums gain.
        """
        base, start = fixed_offset(pointer)
        if not (base.op and base.op.name == "offset" and base.op.args[2].const is not None):
            return base, start
        row, index, stride = base.op.args
        shift = 0
        while index.type is I64 and (op := index.op) and op.name == "add" and op.args[1].const is not None:
            index, shift = op.args[0], shift + op.args[1].const
        spread = self.lanes()[index]
        if spread.stride in (0, 1, -1) and not (is_sum and spread == Spread(1, exact=True)):
            return base, start
        anchor, anchor_shift = anchors.setdefault((row, index, stride), (base, shift))
        return anchor, start + (shift - anchor_shift) * stride.const

    def _place(self, access: _Access, reads: dict[Value, _Group], writes: dict[Value, _Group]) -> None:
        is_load = access.kind == "load"
        own = reads if is_load else writes
        group = own.get(access.base)
        if group and self._can_join(group, access):
            group.members.append(access)
            self.groups.update((member.op, group) for member in group.members)
        else:
            group = own[access.base] = _Group([access])
        if not is_load:  # The earlier writes of its group have moved here too.
            access = replace(access, fields=dict.fromkeys(group.offsets()))
        for others in (writes,) if is_load else (reads, writes):
            for base, other in list(others.items()):
                if len(other.crossed) >= _MAX_CROSSED:
                    del others[base]
                elif other is not group:
                    other.crossed.append(access)

    def _can_join(self, group: _Group, access: _Access) -> bool:
        first, offsets = group.members[0], {*group.offsets(), *access.fields}
        if (first.kind, first.type) != (access.kind, access.type) or max(offsets) - min(offsets) >= _MAX_SPAN:
            return False
        if any((offset - min(offsets)) % access.type.size for offset in offsets):
            return False
        if access.kind == "atomic" and access.type.is_half and not access.fields.keys().isdisjoint(group.offsets()):
            return False
        moving = access.fields if access.kind == "load" else group.offsets()
        if not all(self._commute(access, set(moving), other) for other in group.crossed):
            return False
        if access.kind != "load":
            group.crossed.clear()
        return True

    def _commute(self, access: _Access, offsets: set[int], other: _Access) -> bool:
        """Whether these fields at the base of `access` can change places with `other`."""
        if access.kind == other.kind == "atomic" and access.type is other.type:
            return True
        if other.base is access.base:
            return all(a + access.type.size <= b or b + other.type.size <= a for a in offsets for b in other.fields)
        return other.root is not access.root and self.aliasing.facts.holds(
            *self.aliasing.apart(access.root, [other.root])
        )


class _Joiner(Rewriter):
    def __init__(self, groups: dict[Op, _Group]) -> None:
        super().__init__()
        self.groups = groups
        self.loaded: dict[_Group, dict[int, Value]] = {}

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if not (group := self.groups.get(op)):
            return super().copy_op(op, args)
        first, offsets = group.members[0], tuple(group.offsets())
        base, types = self.copy_of([first.base]), [first.type] * len(offsets)
        if op.name == "load":
            if op is first.op:
                self.loaded[group] = dict(zip(offsets, self.builder.emit("load", base, types, offsets), strict=True))
            own = next(member for member in group.members if member.op is op)
            return [self.loaded[group][offset] for offset in own.fields]
        if op is group.members[-1].op:
            given = [self.copy_of([*filter(None, (each.fields.get(at) for each in group.members))]) for at in offsets]
            if op.name == "atomic":
                totals = [functools.reduce(functools.partial(self.builder.pure, "add"), terms) for terms in given]
                self.builder.emit(op.name, base + totals, types, replace(op.attr, offsets=offsets))
            else:
                self.builder.emit(op.name, base + [values[-1] for values in given], (), offsets)
        return args[1 : 1 + len(op.results)]  # Nothing uses them.
