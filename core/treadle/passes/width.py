"""Chooses how many threads run together as a gang."""

from collections.abc import Sequence

from treadle.frontend.limits import MAX_LOCAL_BYTES
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, const
from treadle.ir.scalars import I64
from treadle.passes import estimate
from treadle.passes.facts import LARGE_LAUNCH, Facts
from treadle.passes.lanes import UNIFORM, Lanes
from treadle.passes.local_memory import local_bytes
from treadle.passes.provenance import is_local, offset_chain
from treadle.passes.spin_locks import may_wait_for_a_thread

_MAX_DOUBLED_OPS = 2000  # Twice the width takes about twice as long to compile.
_MAX_CHAIN_OPS = 128  # A longer body has enough to do while it waits, and no registers to spare.
_LOOPING_LAUNCH = 1024  # threads. A loop's trips wait for each other, which a second vector of threads hides.
_LIGHT_OPS = 1000
_MAX_FIELDS = 256  # of one element. Moving more in every lane takes LLVM many seconds.
_IDLE_LANES = 1.5  # how much longer a loop takes when lanes leave it at different times
_MISPREDICTION = 4  # what a branch on data costs one thread, in simple ops


def choose_width(forms: Sequence[Function], facts: Facts, native: int, wanted: int | None) -> int:
    """One that suits the last of a kernel's `forms`, which most threads run, and is safe for all of them.

    `native` lanes fill a vector register. `wanted` is the user's choice.
    """
    if native == 1 or any(map(may_wait_for_a_thread, forms)):
        return 1
    if not any(op.name == "tid" for op in forms[-1].body.walk()):
        return 1
    width = wanted or (1 if any(map(_moves_huge_elements, forms)) else _fastest(forms[-1], facts, native))
    while width > 1 and width * sum(map(local_bytes, forms)) > MAX_LOCAL_BYTES:
        width //= 2
    return width


def cost_per_thread(kernel: Function, facts: Facts, native: int) -> float:
    """In simple ops, at the better of one lane and a register's worth, of which short rows leave some empty."""
    length, lanes = int(facts.observe(facts.grid[-1])), Lanes.of_kernel(kernel, native, facts.axis)
    alone, together = _Costs(lanes, {}).of(kernel.body, is_masked=length < 2 * native)
    return min(alone, together * (length + -length % native) / length)


def _moves_huge_elements(kernel: Function) -> bool:
    return any(op.name in ("load", "store", "stream") and len(op.attr) > _MAX_FIELDS for op in kernel.reachable_ops())


def _fastest(kernel: Function, facts: Facts, native: int) -> int:
    names = {op.name for op in kernel.reachable_ops()}
    if "overlapping" in names:  # Lanes help a neighbour search only in convoys, which get longer with each lane.
        return native if "least" in names and _has_rows_of(facts, native) else 1
    if any(op.attr is ops.SWEEP for op in kernel.body.walk()):  # It has its own use for the lanes.
        return 1
    lanes = Lanes.of_kernel(kernel, native, facts.axis)
    alone, together = _Costs(lanes, {}).of(kernel.body, is_masked=False)
    # Lanes cannot help a kernel that mostly gathers, or whose rows leave most of them empty.
    needed = int(native * together / max(alone, 1)) + 1
    is_arithmetic = _without_shared_loads(kernel.body, lanes).is_bound_by_latency()
    # A few light threads are over in a microsecond either way, and one lane compiles in a third of the time.
    threads = 2 * native if alone <= _LIGHT_OPS and not estimate.is_unbounded(kernel) else 0
    if needed > native or not _has_rows_of(facts, needed if is_arithmetic else max(needed, native // 2), threads):
        return 1
    size = sum(1 for _ in kernel.reachable_ops())
    has_loops = any(op.name in ops.LOOPS and not _fills_local_array(op) for op in kernel.body.walk())
    gains = is_arithmetic or has_loops or (size <= _MAX_CHAIN_OPS and _gathers_and_scatters(kernel, lanes))
    threads = _LOOPING_LAUNCH if has_loops else LARGE_LAUNCH
    return 2 * native if gains and size <= _MAX_DOUBLED_OPS and _fills(facts, 2 * native, threads) else native


def _without_shared_loads(region: Region, lanes: Lanes) -> estimate.Work:
    """A load that serves the whole gang, as of a parameter, costs no more in a wider one, and nor does a reduction."""
    shared = {op for op in region.walk() if op.name in ("load", "accumulate") and lanes[op.args[0]] == UNIFORM}
    return estimate.work_of(region, free=shared)


def _gathers_and_scatters(kernel: Function, lanes: Lanes) -> bool:
    """In a short body, each of those steps waits for the last."""
    atomics = [op for op in kernel.body.walk() if op.name == "atomic" and op.results[0].type.is_float]
    return any(not lanes[index].exact for op in atomics for index, _ in offset_chain(op.args[0])[1])


def _fills(facts: Facts, width: int, threads: int) -> bool:
    """Whether the launch has that many threads, in rows that leave few lanes of this width empty."""
    pure, length = facts.builder.pure, facts.grid[-1]
    is_long = pure("le", const(I64, 4 * width), length)
    is_whole = pure("eq", pure("rem", length, const(I64, width)), const(I64, 0))
    return facts.holds(pure("or", is_long, is_whole), pure("le", const(I64, threads), facts.threads()))


def _has_rows_of(facts: Facts, length: int, threads: int = 0) -> bool:
    pure = facts.builder.pure
    return facts.holds(pure("le", const(I64, length), facts.grid[-1]), pure("le", const(I64, threads), facts.threads()))


def _fills_local_array(op: Op) -> bool:
    steps = op.regions[0].ops if op.name == "for" and op.args[0].const else []
    return bool(steps) and all(
        step.name in ("offset", "load", "store") and is_local(offset_chain(step.args[0])[0]) for step in steps
    )


class _Costs:
    """Simple ops for each thread: run alone, and run in a full gang."""

    def __init__(self, lanes: Lanes, callees: dict[Lanes, tuple[float, float]]) -> None:
        self.lanes = lanes
        self.callees = callees

    def of(self, region: Region, is_masked: bool) -> tuple[float, float]:
        costs = [self._op(op, is_masked) for op in region.ops]
        return sum(alone for alone, _ in costs), sum(together for _, together in costs)

    def _op(self, op: Op, is_masked: bool) -> tuple[float, float]:
        if op.name == "call" and op.attr.is_traversal:  # Its inside is the same at any width.
            return len(op.args), len(op.args) + len(op.results)
        if op.name == "call":
            callee = self.lanes.callee(op)
            if callee not in self.callees:
                self.callees[callee] = _Costs(callee, self.callees).of(op.attr.body, is_masked)
            return self.callees[callee]
        if _fills_local_array(op):  # Its trips are known, and would outweigh those that are only guessed.
            return 0, 0
        if op.regions:
            diverges = self.lanes.diverges(op)
            alone, together = map(sum, zip(*(self.of(each, is_masked or diverges) for each in op.regions), strict=True))
            if op.name == "if":
                return alone + _MISPREDICTION * diverges, together
            trips = estimate.guess_trips(op)
            return (alone + 2) * trips, together * trips * (_IDLE_LANES if diverges else 1)
        if op.name in ("load", "store", "stream"):
            fields = len(op.attr)
            return fields, self._access(op, fields, is_masked)
        work = estimate.work_of(Region(ops=[op]))
        if op.name == "index":  # One thread only compares and branches.
            return 1, work.shared / self.lanes.width
        if op.name == "atomic" and self.lanes[op.args[0]] == UNIFORM:  # Its lanes are added up first.
            return work.per_lane, 2 * work.per_lane / self.lanes.width
        return work.shared + work.per_lane, work.shared / self.lanes.width + work.per_lane

    def _access(self, op: Op, fields: int, is_masked: bool) -> float:
        root, terms = offset_chain(op.args[0])
        moving = [(self.lanes[index], stride.const) for index, stride in terms if self.lanes[index] != UNIFORM]
        if self.lanes[root].exact and all(spread.stride and stride for spread, stride in moving):
            return fields * (1 if fields == 1 else 3) / self.lanes.width * (1 + is_masked * (fields > 1))
        is_even = self.lanes[root].exact and all(spread.exact for spread, _ in moving)
        return fields + (0.5 if is_even and not is_masked else 2 + 2 * is_masked)
