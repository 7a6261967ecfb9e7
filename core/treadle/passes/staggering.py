"""Reorders sums into neighbouring elements, such as those in the adjoint of a stencil.

A gang adds a whole vector to `a[i, j]`. One at `a[i, j + 1]` overlaps it, so its load waits until that store has
reached the cache, and so does all that comes after. If the rows take turns, they wait at the same time.
"""

from collections import Counter

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value
from treadle.passes.lanes import UNIFORM, Lanes
from treadle.passes.prune import used_values


def stagger_sums(kernel: Function, width: int, axis: int) -> None:
    """Changes `kernel` in place, so it must be a pass's own copy."""
    if sum(op.name == "atomic" for op in kernel.body.walk()) < 3:
        return
    used, lanes = used_values(kernel), Lanes.of_kernel(kernel, width, axis)
    for region in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]:
        ordered: list[Op] = []
        held: list[Op] = []
        for op in region.ops:
            if sliding_row(op, lanes) and used.isdisjoint(op.results):
                held.append(op)
                continue
            if op.name not in ops.PURE:
                ordered += _by_turns(held)
                held.clear()
            ordered.append(op)
        region.ops = ordered + _by_turns(held)


def sliding_row(op: Op, lanes: Lanes) -> Value | None:
    """For a sum into neighbouring elements of a row that the whole gang shares, that row."""
    pointer = op.args[0].op if op.name == "atomic" and op.attr.kind == "add" else None
    if (
        pointer
        and pointer.name == "offset"
        and lanes[pointer.args[0]] == UNIFORM
        and lanes[pointer.args[1]].stride == 1
    ):
        return pointer.args[0]
    return None


def _by_turns(sums: list[Op]) -> list[Op]:
    seen, turns = Counter[Value | None](), {}
    for op in sums:
        row = op.args[0].op.args[0] if op.args[0].op else None
        turns[op] = seen[row]
        seen[row] += 1
    return sorted(sums, key=turns.__getitem__)
