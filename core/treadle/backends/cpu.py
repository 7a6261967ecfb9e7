"""The CPU's module for one kernel variant: `admits` and `run`, as `tr_variant` declares them."""

from collections.abc import Callable

from treadle.backends import atomics, stack
from treadle.backends.emitter import emit_region, enter_kernel, recompute
from treadle.backends.gang import STOP, Gang
from treadle.backends.target import Target
from treadle.backends.text import Body, Operand, i32, i64, pointer
from treadle.backends.threads import ThreadLoops
from treadle.backends.unit import ATTRIBUTES, FAULT, Specialised, Unit

_GRID, _ARGUMENTS = pointer("%grid"), pointer("%arguments")
_GRID_RANK = 32  # byte offset in `tr_grid`
_POLL, _REPORT, _ALONE, _HANDLES = 0, 8, 16, 24  # byte offsets in `tr_worker`


def emit_module(specialised: Specialised, target: Target, suffix: str = "", guard_only: bool = False) -> str:
    """`suffix` ends the names of the two functions. A GPU kernel's guard runs here too, without `run`."""
    unit, scalar_unit = CpuUnit(specialised, target, specialised.width), CpuUnit(specialised, target, 1)
    scalar_unit.declarations = unit.declarations
    if not guard_only:
        params = "ptr %grid, ptr %arguments, i64 %begin, i64 %end, ptr %worker"
        unit.definitions.append(_emit_run(unit, specialised).text(f"i32 @run{suffix}({params}) {ATTRIBUTES}"))
        unit.definitions.append(_sums(specialised, suffix))
    admits = _emit_admits(scalar_unit, specialised)
    unit.definitions.append(admits.text(f"i32 @admits{suffix}(ptr %grid, ptr %arguments) {ATTRIBUTES}"))
    return unit.text(f'"prefer-vector-width"="{32 * target.lanes}" "probe-stack"="inline-asm"')


class CpuUnit(Unit):
    worker = pointer("%worker")

    def report(self, gang: Gang, kind: int, site: int, lanes: Operand, table: Operand, count: int) -> None:
        if kind == FAULT:  # Only the lowest lane's.
            lanes = gang.binary("and", lanes, gang.binary("sub", i64(0), lanes))
        args = [self.worker, i32(kind), i64(site), gang.thread, lanes, table, i64(count)]
        gang.do(f"call void {self.once('report', self._reporter)}({', '.join(map(str, args))})")

    def _reporter(self) -> str:
        body = Body(self.declarations)
        site, thread, lanes, count = (i64(0).named(f"%{name}") for name in ("site", "thread", "lanes", "count"))
        kind, table = i32(0).named("%kind"), pointer("%table")
        row = body.value("ptr", 0, f"alloca i64, {count}")
        with body.each_set_bit(lanes) as lane:
            with body.counting(i64(0), count, 1) as k:
                cell = body.binary("add", body.binary("mul", k, i64(self.width)), lane)
                body.store(body.load("i64", 0, body.word(table, cell)), body.word(row, k))
            report = body.load("ptr", 0, body.advance(self.worker, _REPORT))
            number = self._thread_in(body, thread, lane)
            args = [self.worker, kind, site, number, row, body.convert("trunc", count, "i32")]
            body.do(f"call void {report.name}({', '.join(map(str, args))})")
        body.do("ret void")
        params = ", ".join(map(str, [self.worker, kind, site, thread, lanes, table, count]))
        return body.text(f"internal void @report({params}) cold noinline optsize nounwind")

    def _thread_in(self, body: Body, thread: Operand, lane: Operand) -> Operand:
        if any(op.name == "renumber" for op in self.specialised.kernel.body.ops):
            return body.load("i64", 0, body.word(body.convert("inttoptr", thread, "ptr"), lane))
        return body.binary("add", thread, lane)

    def should_stop(self, gang: Gang) -> Operand:
        poller = self.once("poll_worker", self._poller)
        return gang.value("i1", 0, f"call {self._poll_convention} i1 {poller}({self.worker})")

    @property
    def _poll_convention(self) -> str:
        """One that keeps the loop's registers. If a call can clobber them, LLVM may keep the loop's sums in memory.

        No convention keeps the vector registers of AVX-512.
        """
        return "preserve_allcc" if self.target.is_x86 and not self.target.has("avx512f") else "preserve_mostcc"

    def _poller(self) -> str:
        body = Body(self.declarations)
        poll = body.load("ptr", 0, body.advance(self.worker, _POLL))
        body.do(f"ret {body.compare('ne', body.value('i32', 0, f'call i32 {poll.name}({self.worker})'), i32(0))}")
        # LLVM would end it with `vzeroupper`, and so clear half of each register that it has just restored.
        features = ",".join(filter(None, [self.target.features, "-vzeroupper" * self.target.is_x86]))
        attributes = f'cold noinline nounwind "target-features"="{features}"'
        return body.text(f"internal {self._poll_convention} i1 @poll_worker({self.worker}) {attributes}")

    def handle_table(self, gang: Gang) -> Operand:
        return gang.load("ptr", 0, gang.advance(self.worker, _HANDLES), is_fixed=True)

    def by_sharing(self, gang: Gang, emit: Callable[[bool], list[Operand]]) -> list[Operand]:
        alone = gang.compare("ne", gang.load("i32", 0, gang.advance(self.worker, _ALONE), is_fixed=True), i32(0))
        return gang.either(alone, lambda: emit(True), lambda: emit(False))

    def atomically(self, gang: Gang, orders_memory: bool, emit: Callable[[str], Operand]) -> Operand:
        return emit("seq_cst" if orders_memory else "monotonic")


def _sums(specialised: Specialised, suffix: str) -> str:
    """A `tr_sums`."""
    words = [specialised.size, len(specialised.sums)]
    for array, scalar in specialised.sums:
        words += [specialised.offsets[array.data], len(array.shape), array.item_size, scalar.size, scalar.is_float]
    return f"@sums{suffix} = constant [{len(words)} x i32] [{', '.join(f'i32 {word:d}' for word in words)}]\n"


def _emit_admits(unit: Unit, specialised: Specialised) -> Gang:
    gang = enter_kernel(unit, specialised.guard, _GRID, _ARGUMENTS)
    emit_region(gang, specialised.guard.body)
    same_rank = gang.compare("eq", gang.load("i64", 0, gang.advance(_GRID, _GRID_RANK)), i64(specialised.rank))
    admitted = gang.binary("and", same_rank, gang.operand(specialised.guard.body.yields[0]))
    gang.do(f"ret {gang.convert('zext', admitted, 'i32')}")
    return gang


def _emit_run(unit: Unit, specialised: Specialised) -> Gang:
    gang = enter_kernel(unit, specialised.kernel, _GRID, _ARGUMENTS)
    ThreadLoops(gang, _ARGUMENTS).emit(i64(0).named("%begin"), i64(0).named("%end"))
    for op in gang.sums:
        atomics.flush_sums(gang, op, recompute(gang, op.args[0]))
    for status in (0, 1):
        if status:
            gang.start(STOP)
        stack.release_heap(gang)
        if gang.has_streamed:
            gang.call(None, "llvm.x86.sse.sfence")
        gang.do(f"ret i32 {status}")
    return gang
