"""Rough costs, which decide how many lanes and workers a kernel gets. Launches refine them by measuring."""

from collections.abc import Container
from functools import reduce
from operator import add
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region

_NANOSECONDS_PER_OP = 0.15
_CONTENDED_ATOMIC_NANOSECONDS = 6.0
_WEIGHTS = {"div": 6, "rem": 8, "sqrt": 6, "load": 3, "store": 3, "stream": 3, "index": 3, "offset": 0}
_PER_LANE_WEIGHTS = {"atomic": 6, "print": 1000, "extern": 30}
_GUESSED_TRIPS = 8
_SPECULATION_BUDGET = 16


class Work(NamedTuple):
    """Simple ops for one thread."""

    shared: float = 0  # that a gang does together
    per_lane: float = 0
    atomics: float = 0
    memory: float = 0  # the part of `shared` that moves data

    def plus(self, other: "Work") -> "Work":
        return Work(*map(add, self, other))

    def times(self, count: float) -> "Work":
        return Work(*(min(part * count, 1e12) for part in self))

    def nanoseconds(self, lanes: int) -> float:
        return _NANOSECONDS_PER_OP * (1 + self.shared / lanes + self.per_lane)

    def is_bound_by_latency(self) -> bool:
        """Long chains of arithmetic leave the processor waiting, unless a second vector of threads fills the gaps."""
        return self.shared > 12 * (self.memory + self.per_lane + 2)

    def contention_nanoseconds(self) -> float:
        return _CONTENDED_ATOMIC_NANOSECONDS * self.atomics


def work_of(region: Region, callees: dict[Function, Work] | None = None, free: Container[Op] = ()) -> Work:
    callees = {} if callees is None else callees
    return reduce(Work.plus, (_work(op, callees, free) for op in region.ops if op not in free), Work())


def _work(op: Op, callees: dict[Function, Work], free: Container[Op]) -> Work:
    if op.name == "call":
        if op.attr not in callees:
            usual = [each for each in op.attr.body.ops if not (_is_rare(op.attr) and each.name in ops.LOOPS)]
            work = work_of(Region(ops=usual), callees)
            callees[op.attr] = Work(per_lane=work.shared / _GUESSED_TRIPS) if op.attr.is_traversal else work
        return callees[op.attr]
    if op.regions:
        inner = reduce(Work.plus, (work_of(region, callees, free) for region in op.regions), Work(1))
        return inner.times(guess_trips(op)) if op.name in ops.LOOPS else inner
    is_access = op.name in ops.WRITES or op.name == "load"
    width = max(len(op.results), len(op.args) - 1, 1) if is_access else 1
    if op.name in _PER_LANE_WEIGHTS:
        return Work(0, _PER_LANE_WEIGHTS[op.name] * width, width * (op.name == "atomic"))
    weight = _WEIGHTS.get(op.name, 1) * width
    return Work(weight, memory=weight * is_access)


def guess_trips(loop: Op) -> float:
    return min((loop.name == "for" and loop.args[0].const) or _GUESSED_TRIPS, 1e6)


def is_cheap(region: Region) -> bool:
    """Whether running it in vain is harmless, and quicker than jumping over it."""
    for count, op in enumerate(region.walk()):
        if count > _SPECULATION_BUDGET or (op.name not in ops.PURE and op.name != "if"):
            return False
    return work_of(region).shared <= _SPECULATION_BUDGET


def is_unbounded(kernel: Function) -> bool:
    """Whether the time of a thread depends on its data."""
    return any(
        op.name in ("while", "extern", "print") or (op.name == "for" and op.args[0].const is None)
        for function in kernel.with_callees()
        if not _is_rare(function)
        for op in function.body.walk()
    )


def _is_rare(function: Function) -> bool:
    """Whether it is a slow path of a built-in, such as the sine of a huge angle. Its loops are short."""
    return function.is_builtin and function.inline is False
