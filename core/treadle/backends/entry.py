"""The LLVM module of one kernel variant: `admits` and `run`, as `tr_variant` declares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.backends import atomics, memory, services
from treadle.backends.emitter import ATTRIBUTES, emit_region, recompute
from treadle.backends.gang import STOP, Gang, Unit
from treadle.backends.target import Target
from treadle.backends.text import Operand, constant_vector, i32, i64, pointer
from treadle.ir.nodes import Function, Op
from treadle.ir.scalars import I32
from treadle.passes.lanes import UNIFORM, Lanes

_GRID, _ARGUMENTS = pointer("%grid"), pointer("%arguments")
_GRID_RANK = 32  # byte offset in `tr_grid`
_DUPLICATION_LIMIT = 1500  # ops, past which a second copy without masks is not worth its compile time


@dataclass(frozen=True)
class Specialised:
    """A kernel that is ready to emit."""

    kernel: Function
    guard: Function  # whether the kernel is right for a launch of this rank
    offsets: Sequence[int]  # of each parameter in the argument block
    rank: int
    width: int
    site_number: Callable[[Op], int]


def emit_module(specialised: Specialised, target: Target, suffix: str = "") -> str:
    """`suffix` ends the names of the two functions."""
    unit = Unit(target, specialised.width, specialised.site_number)
    run = _emit_run(unit, specialised)
    admits = _emit_admits(Unit(target, 1, unit.site_number, unit.declarations), specialised)
    attributes = f'nounwind "prefer-vector-width"="{32 * target.lanes}" "probe-stack"="inline-asm"'
    return "\n".join(
        [
            f'target triple = "{target.triple}"\n',
            admits.text(f"i32 @admits{suffix}(ptr %grid, ptr %arguments) {ATTRIBUTES}"),
            run.text(f"i32 @run{suffix}(ptr %grid, ptr %arguments, i64 %begin, i64 %end, ptr %worker) {ATTRIBUTES}"),
            *unit.definitions,
            *unit.declarations.values(),
            f"attributes {ATTRIBUTES} = {{ {attributes} }}",
            '!0 = !{!"branch_weights", i32 1, i32 100000}',
            "!1 = !{i32 1}\n",
        ]
    )


def _begin(unit: Unit, function: Function, specialised: Specialised) -> Gang:
    params = function.body.params
    gang = Gang(unit, Lanes(function, [UNIFORM] * len(params), unit.width, specialised.rank - 1))
    gang.extents = [gang.load("i64", 0, gang.advance(_GRID, 8 * axis)) for axis in range(specialised.rank)]
    for param, offset in zip(params, specialised.offsets, strict=True):
        if param in gang.used:
            stored = gang.load(memory.stored_type(param.type), 0, gang.advance(_ARGUMENTS, offset))
            gang.held[param] = memory.from_stored(gang, stored, param.type)
    return gang


def _emit_admits(unit: Unit, specialised: Specialised) -> Gang:
    gang = _begin(unit, specialised.guard, specialised)
    emit_region(gang, specialised.guard.body)
    same_rank = gang.compare("eq", gang.load("i64", 0, gang.advance(_GRID, _GRID_RANK)), i64(specialised.rank))
    admitted = gang.binary("and", same_rank, gang.operand(specialised.guard.body.yields[0]))
    gang.do(f"ret {gang.convert('zext', admitted, 'i32')}")
    return gang


def _emit_run(unit: Unit, specialised: Specialised) -> Gang:
    gang = _begin(unit, specialised.kernel, specialised)
    gang.store(i32(services.FULL_TANK), gang.fuel)
    begin, end = i64(0).named("%begin"), i64(0).named("%end")
    if specialised.rank == 1:
        _emit_row(gang, [], i64(0), begin, end)
    else:
        _emit_rows(gang, begin, end)
    for op in gang.sums:
        atomics.flush_sums(gang, op, recompute(gang, op.args[0]))
    for status in (0, 1):
        if status:
            gang.start(STOP)
        if gang.has_streamed:
            gang.call(None, "llvm.x86.sse.sfence")
        gang.do(f"ret i32 {status}")
    return gang


def _emit_rows(gang: Gang, begin: Operand, end: Operand) -> None:
    """Gangs run along the last axis. The other indices count like an odometer, which spares a division per row."""
    *outer_extents, length = gang.extents
    row, column = gang.binary("udiv", begin, length), gang.binary("urem", begin, length)
    slots = [gang.variable(i64(0)) for _ in outer_extents]
    for slot, extent in zip(slots[::-1], outer_extents[::-1], strict=True):
        gang.store(gang.binary("urem", row, extent), slot)
        row = gang.binary("udiv", row, extent)
    with gang.counting(gang.binary("sub", begin, column), end, length) as row_start:
        indices = [gang.load("i64", 0, slot) for slot in slots]
        first = gang.intrinsic("smax", gang.binary("sub", begin, row_start), i64(0))
        _emit_row(gang, indices, row_start, first, gang.intrinsic("smin", gang.binary("sub", end, row_start), length))
        carry = i64(1)
        for slot, index, extent in zip(slots[::-1], indices[::-1], outer_extents[::-1], strict=True):
            following = gang.binary("add", index, carry)
            wraps = gang.compare("eq", following, extent)
            gang.store(gang.select(wraps, i64(0), following), slot)
            carry = gang.convert("zext", wraps, "i64")


def _emit_row(gang: Gang, outer: list[Operand], row_start: Operand, first: Operand, stop: Operand) -> None:
    body, width = gang.lanes.function.body, gang.width

    def emit_gang(column: Operand, is_masked: bool) -> None:
        gang.indices, gang.thread = [*outer, column], gang.binary("add", row_start, column)
        if is_masked:
            left = gang.convert("trunc", gang.binary("sub", stop, column), "i32")
            gang.mask = gang.compare("slt", constant_vector(I32, range(width)), gang.splat(left, width))
        emit_region(gang, body)

    if width == 1 or sum(1 for _ in body.walk()) > _DUPLICATION_LIMIT:
        with gang.counting(first, stop, width) as column:
            emit_gang(column, is_masked=width > 1)
        return
    tail = gang.binary("sub", stop, gang.binary("and", gang.binary("sub", stop, first), i64(width - 1)))
    with gang.counting(first, tail, width) as column:
        emit_gang(column, is_masked=False)
    with gang.when(gang.compare("slt", tail, stop)):
        gang.is_tail = True
        emit_gang(tail, is_masked=True)
