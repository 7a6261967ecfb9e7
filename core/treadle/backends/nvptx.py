"""The GPU's module for one kernel variant: the same emitter at one lane, inside a grid-stride loop.

`tr_device_header` and `tr_device_log` in treadle.h describe what it sees of the runtime.
"""

import functools
from collections.abc import Callable

from treadle.backends import atomics, stack
from treadle.backends.emitter import emit_region, enter_kernel, recompute
from treadle.backends.gang import STOP, Gang
from treadle.backends.target import Target
from treadle.backends.text import Body, Operand, constant, i32, i64, pointer
from treadle.backends.unit import ATTRIBUTES, FAULT, Specialised, Unit
from treadle.errors import CompileError
from treadle.ir.nodes import Op
from treadle.ir.scalars import BOOL, PTR, Type
from treadle.passes.lanes import UNIFORM, Lanes
from treadle.passes.provenance import offset_chain

_WARP = 32
_WHOLE_WARP = i32(-1)
_MAX_PARAMETER_BYTES = 4096
# Positions of 64-bit words in `tr_device_header`, in `tr_device_log` and in a report.
_GRID_WORDS, _LOG, _TAG, _HANDLES, _HEADER_WORDS = 5, 5, 6, 7, 8
_STOP, _FAULTED, _HEAD, _TAIL, _DROPPED, _CLAIMED, _FAULT = range(7)
_PRINTS, _PRINT_WORDS = _FAULT + 2048, 1 << 20
_REPORT_VALUES = 9
_RELAXED = 'syncscope("device") monotonic'


def emit_module(specialised: Specialised, target: Target, name: str = "kernel") -> str:
    size = 8 * _HEADER_WORDS + specialised.size + -specialised.size % 8
    if size > _MAX_PARAMETER_BYTES:
        limit = _MAX_PARAMETER_BYTES - 8 * _HEADER_WORDS
        raise CompileError(
            f"kernel `{specialised.kernel.name}` has {specialised.size} bytes of arguments; a GPU takes {limit}"
        )
    unit = GpuUnit(specialised, target)
    header = f"ptx_kernel void @{name}(ptr byval([{size} x i8]) align 8 %parameters) {ATTRIBUTES}"
    unit.definitions.append(_emit_kernel(unit).text(header))
    for symbol in {op.attr.symbol for op in specialised.kernel.reachable_ops() if op.name == "extern"}:
        unit.declarations[symbol] += f" {ATTRIBUTES}"  # It may hold a barrier, so LLVM must not duplicate its calls.
    return unit.text("convergent")


def _special(body: Body, register: str) -> Operand:
    return body.call(i32(0), f"llvm.nvvm.read.ptx.sreg.{register}")


def _as_global(body: Body, address: Operand) -> Operand:
    """Tells LLVM that this is neither stack nor shared memory, which gives cheaper loads."""
    return body.convert("addrspacecast", body.convert("addrspacecast", address, "ptr addrspace(1)"), "ptr")


def _emit_kernel(unit: "GpuUnit") -> Gang:
    kernel, parameters = unit.specialised.kernel, pointer("%parameters")
    gang = enter_kernel(unit, kernel, parameters, pointer("%arguments"))
    gang.allocas.append(f"  %arguments = getelementptr i64, {parameters}, i64 {_HEADER_WORDS}")
    gang.do(f"{unit.worker.name} = load {unit.worker.type}, {parameters}, align 8")
    for param in kernel.body.params:
        if param.type is PTR and param in gang.held:
            gang.held[param] = _as_global(gang, gang.held[param])
    place, size, block, blocks = (
        gang.convert("zext", _special(gang, f"{name}.x"), "i64") for name in ("tid", "ntid", "ctaid", "nctaid")
    )
    first = gang.binary("add", gang.binary("mul", block, size), place)
    threads = functools.reduce(functools.partial(gang.binary, "mul"), gang.extents)
    with gang.counting(first, threads, gang.binary("mul", blocks, size)) as thread:
        gang.thread, gang.indices, rest = thread, [], thread
        for extent in gang.extents[:0:-1]:
            gang.indices.insert(0, gang.binary("urem", rest, extent))
            rest = gang.binary("udiv", rest, extent)
        gang.indices.insert(0, rest)
        emit_region(gang, kernel.body)
    for op in gang.sums:
        atomics.flush_sums(gang, op, recompute(gang, op.args[0]))
    gang.jump(STOP)
    gang.start(STOP)
    stack.release_heap(gang)
    gang.do("ret void")
    return gang


class GpuUnit(Unit):
    # The header is passed by value: taking its address would copy every argument to local memory.
    worker = Operand(f"[{_HEADER_WORDS} x i64]", 0, "%worker")

    def __init__(self, specialised: Specialised, target: Target) -> None:
        super().__init__(specialised, target, 1)
        kernel = specialised.kernel
        self.across_warp = Lanes.of_kernel(kernel, _WARP, specialised.rank - 1)
        self.kernel_ops = set(kernel.body.walk())

    def header(self, body: Body, word: int) -> Operand:
        return body.value("i64", 0, f"extractvalue {self.worker}, {word}")

    def _log(self, body: Body, word: Operand | int) -> Operand:
        log = _as_global(body, body.convert("inttoptr", self.header(body, _LOG), "ptr"))
        return body.word(log, i64(word) if isinstance(word, int) else word)

    def handle_table(self, gang: Gang) -> Operand:
        return _as_global(gang, gang.convert("inttoptr", self.header(gang, _HANDLES), "ptr"))

    def _peek(self, body: Body, word: int) -> Operand:
        return body.value("i64", 0, f"load volatile i64, {self._log(body, word)}, align 8")

    def should_stop(self, gang: Gang) -> Operand:
        return gang.compare("ne", gang.binary("or", self._peek(gang, _STOP), self._peek(gang, _FAULTED)), i64(0))

    def report(self, gang: Gang, kind: int, site: int, lanes: Operand, table: Operand, count: int) -> None:
        name = "report_fault" if kind == FAULT else "report_print"
        args = [self.worker, i64(site), gang.thread, table, i64(count)]
        gang.do(f"call void {self.once(name, lambda: self._reporter(name, kind))}({', '.join(map(str, args))})")

    def _reporter(self, name: str, kind: int) -> str:
        body, table = Body(self.declarations), pointer("%table")
        site, thread, count = (i64(0).named(f"%{each}") for each in ("site", "thread", "count"))
        length = body.binary("add", count, i64(_REPORT_VALUES))
        start = self._claim_fault(body) if kind == FAULT else self._reserve_print(body, length)

        def write(position: Operand, value: Operand) -> None:
            word = body.binary("and", body.binary("add", start, position), i64(_PRINT_WORDS - 1))
            address = self._log(body, body.binary("add", word, i64(_FAULT if kind == FAULT else _PRINTS)))
            body.do(f"store volatile {value}, {address}, align 8")

        grid = [self.header(body, word) for word in range(_GRID_WORDS)]
        for position, value in enumerate([self.header(body, _TAG), site, thread, *grid], 1):
            write(i64(position), value)
        with body.counting(i64(0), count, 1) as k:
            write(body.binary("add", k, i64(_REPORT_VALUES)), body.load("i64", 0, body.word(table, k)))
        body.call(None, "llvm.nvvm.membar.sys")
        write(i64(0), length)
        body.jump("done")
        body.start("done")
        body.do("ret void")
        return body.text(
            f"internal void @{name}({self.worker}, {site}, {thread}, {table}, {count}) cold noinline {ATTRIBUTES}"
        )

    def _leave_unless(self, body: Body, condition: Operand) -> None:
        after = body.fresh("after")
        body.branch(condition, after, "done")
        body.start(after)

    def _claim_fault(self, body: Body) -> Operand:
        """Looking first spares a million failing threads an atomic each across the bus."""
        self._leave_unless(body, body.compare("eq", self._peek(body, _FAULTED), i64(0)))
        seen = body.compare_and_swap(self._log(body, _FAULTED), i64(0), i64(1), _RELAXED)
        self._leave_unless(body, body.compare("eq", seen, i64(0)))
        return i64(0)

    def _reserve_print(self, body: Body, length: Operand) -> Operand:
        """Claims room first and a position second, so that no thread retries, and a full ring gets no hole."""

        def add(word: int, amount: Operand) -> Operand:
            return body.value("i64", 0, f"atomicrmw add {self._log(body, word)}, {amount} {_RELAXED}")

        tail = self._peek(body, _TAIL)
        end = body.binary("add", add(_CLAIMED, length), length)
        is_full = body.compare("ugt", body.binary("sub", end, tail), i64(_PRINT_WORDS))
        with body.when(is_full):
            add(_CLAIMED, body.binary("sub", i64(0), length))
            add(_DROPPED, i64(1))
        self._leave_unless(body, body.invert(is_full))
        return add(_HEAD, length)

    def by_sharing(self, gang: Gang, emit: Callable[[bool], list[Operand]]) -> list[Operand]:
        return emit(False)

    def atomically(self, gang: Gang, orders_memory: bool, emit: Callable[[str], Operand]) -> Operand:
        """The fences are explicit, because older LLVM drops an atomic's ordering on this target."""
        if orders_memory:
            gang.call(None, "llvm.nvvm.membar.gl")
        result = emit(_RELAXED)
        if orders_memory:
            gang.call(None, "llvm.nvvm.membar.gl")
        return result

    def with_neighbours(
        self, gang: Gang, op: Op, pointer: Operand, values: list[Operand], apply: Callable[[list[Operand]], object]
    ) -> None:
        """A whole warp that updates one address combines its values, and its first lane applies them."""

        def together() -> None:
            totals = [
                _warp_total(gang, op.attr.kind, arg.type, value) for arg, value in zip(op.args[1:], values, strict=True)
            ]
            with gang.when(gang.compare("eq", _special(gang, "laneid"), i32(0))):
                apply(totals)

        def apart() -> None:
            apply(values)

        if op.name == "accumulate":  # Every thread of the block gets here, with the same address.
            return together()
        if not self._is_likely_shared(op):
            return apart()

        def is_one_address() -> list[Operand]:
            address = gang.convert("ptrtoint", pointer, "i64")
            same = gang.compare("eq", address, _shuffled(gang, "idx", address, 0))
            return [gang.call(same, "llvm.nvvm.vote.all.sync", _WHOLE_WARP, same)]

        is_whole = gang.compare("eq", gang.call(i32(0), "llvm.nvvm.activemask"), _WHOLE_WARP)
        gang.either(gang.either(is_whole, is_one_address, lambda: [constant(BOOL, False)])[0], together, apart)
        return None

    def _is_likely_shared(self, op: Op) -> bool:
        root, terms = offset_chain(op.args[0])
        parts = [root, *(part for term in terms for part in term)]
        return op in self.kernel_ops and all(self.across_warp[part] == UNIFORM for part in parts)


def _shuffled(gang: Gang, mode: str, value: Operand, lane: int) -> Operand:
    """The integer `value` of another lane of the warp. Shuffles move 32 bits at a time."""

    def move(part: Operand) -> Operand:
        return gang.call(part, f"llvm.nvvm.shfl.sync.{mode}.i32", _WHOLE_WARP, part, i32(lane), i32(_WARP - 1))

    if value.element != "i64":
        return gang.convert("trunc", move(gang.convert("zext", value, "i32")), value.element)
    low, high = (
        gang.convert("zext", move(gang.convert("trunc", gang.binary("lshr", value, i64(shift)), "i32")), "i64")
        for shift in (0, 32)
    )
    return gang.binary("or", low, gang.binary("shl", high, i64(32)))


def _warp_total(gang: Gang, kind: str, type_: Type, value: Operand) -> Operand:
    for distance in (16, 8, 4, 2, 1):
        other = _shuffled(gang, "bfly", gang.convert("bitcast", value, f"i{type_.bits}"), distance)
        value = atomics.combined(gang, kind, type_, value, gang.convert("bitcast", other, value.element))
    return value
