"""The CPU's loops over a range of thread numbers, in gangs along the rows of the launch."""

from typing import NamedTuple

from treadle.backends.emitter import emit_region, load_arguments
from treadle.backends.gang import Gang
from treadle.backends.text import Operand, constant, constant_vector, i64
from treadle.ir.nodes import Function, Region
from treadle.ir.scalars import BOOL, I32
from treadle.passes.lanes import Lanes
from treadle.passes.prologue import prologue_and_rest

_DUPLICATION_LIMIT = 1500  # ops, past which a second copy without masks is not worth its compile time
_ANALYSED_ACCESSES = (
    200  # LLVM's analysis of a loop's accesses takes cubic time, unless an opaque call makes it give up.
)
_WEIGHTS = {"index": 20, "atomic": 20}  # A check that is left usually comes with an access lane by lane.


class _Form(NamedTuple):
    lanes: Lanes
    body: Region  # what each thread runs


class ThreadLoops:
    def __init__(self, gang: Gang, arguments: Operand) -> None:
        specialised = gang.unit.specialised
        self.gang, self.interior = gang, specialised.interior
        self.general = self._prepare(specialised.kernel)
        if self.interior:
            load_arguments(gang, self.interior.kernel, arguments)
            self.inner = self._prepare(self.interior.kernel)
        load_arguments(gang, specialised.shape, arguments)
        emit_region(gang, specialised.shape.body)
        self.shape = [gang.operand(extent) for extent in specialised.shape.body.yields]
        self.outer: list[Operand] = []  # the indices of the row in hand
        self.row_start = i64(0)  # the number of its first thread

    def _prepare(self, kernel: Function) -> _Form:
        gang, (prologue, rest) = self.gang, prologue_and_rest(kernel)
        if gang.lanes.function is not kernel:
            gang.lanes = Lanes.of_kernel(kernel, gang.width, gang.lanes.axis)
        emit_region(gang, prologue)
        return _Form(gang.lanes, rest)

    def emit(self, begin: Operand, end: Operand) -> None:
        """The indices of the rows count like an odometer, which spares a division for each."""
        gang, (*outer_extents, length) = self.gang, self.shape
        if not outer_extents:
            return self._row(begin, end)
        row, column = gang.binary("udiv", begin, length), gang.binary("urem", begin, length)
        slots = [gang.variable(i64(0)) for _ in outer_extents]
        for slot, extent in zip(slots[::-1], outer_extents[::-1], strict=True):
            gang.store(gang.binary("urem", row, extent), slot)
            row = gang.binary("udiv", row, extent)
        with gang.counting(gang.binary("sub", begin, column), end, length) as self.row_start:
            self.outer = [gang.load("i64", 0, slot) for slot in slots]
            first = gang.intrinsic("smax", gang.binary("sub", begin, self.row_start), i64(0))
            self._row(first, gang.intrinsic("smin", gang.binary("sub", end, self.row_start), length))
            carry = i64(1)
            for slot, index, extent in zip(slots[::-1], self.outer[::-1], outer_extents[::-1], strict=True):
                following = gang.binary("add", index, carry)
                wraps = gang.compare("eq", following, extent)
                gang.store(gang.select(wraps, i64(0), following), slot)
                carry = gang.convert("zext", wraps, "i64")

    def _row(self, first: Operand, stop: Operand) -> None:
        gang, width = self.gang, self.gang.width
        if self.interior:
            self._row_with_edges(first, stop)
        elif width == 1 or sum(_WEIGHTS.get(op.name, 1) for op in self.general.body.walk()) > _DUPLICATION_LIMIT:
            with gang.counting(first, stop, width) as column:
                self._one_gang(self.general, column, stop)
        else:
            tail = self._full_gangs(self.general, first, stop)
            with gang.when(gang.compare("slt", tail, stop)):
                gang.is_tail = True
                self._one_gang(self.general, tail, stop)

    def _row_with_edges(self, first: Operand, stop: Operand) -> None:
        """Each trip runs the interior's gangs if it has come to them, and then one gang of the kernel as it was."""
        assert self.interior
        gang, (*outer_margins, (before, after)) = self.gang, self.interior.margins
        inner_stop = gang.intrinsic("smin", stop, gang.binary("sub", self.shape[-1], i64(after)))
        for index, extent, (low, high) in zip(self.outer, self.shape, outer_margins, strict=False):
            inside = (
                gang.compare("sge", index, i64(low)),
                gang.compare("slt", gang.binary("add", index, i64(high)), extent),
            )
            inner_stop = gang.select(gang.conjunction(inside), inner_stop, i64(0))
        source, trip, done = gang.block, gang.fresh("edge"), gang.fresh("after")
        gang.jump(trip)
        gang.start(trip)
        (column,), place = gang.open_phis([first], source)
        reach = gang.select(
            gang.compare("sge", column, i64(before)), gang.intrinsic("smax", inner_stop, column), column
        )
        edge = self._full_gangs(self.inner, column, reach)
        with gang.when(gang.compare("slt", edge, stop)):
            self._one_gang(self.general, edge, stop)
        following = gang.binary("add", edge, i64(gang.width))
        gang.close_phis(place, [following])
        gang.branch(gang.compare("slt", following, stop), trip, done)
        gang.start(done)

    def _full_gangs(self, form: _Form, first: Operand, stop: Operand) -> Operand:
        """Gives the column at which they end."""
        gang = self.gang
        tail = gang.binary("sub", stop, gang.binary("and", gang.binary("sub", stop, first), i64(gang.width - 1)))
        with gang.counting(first, tail, gang.width) as column:
            gang.is_followed = gang.compare("slt", gang.binary("add", column, i64(gang.width)), tail)
            self._one_gang(form, column, None)
        gang.is_followed = constant(BOOL, False)
        return tail

    def _one_gang(self, form: _Form, column: Operand, stop: Operand | None) -> None:
        """Lanes from the column `stop` on are masked."""
        gang, width = self.gang, self.gang.width
        gang.lanes, gang.mask = form.lanes, None
        gang.indices, gang.thread = [*self.outer, column], gang.binary("add", self.row_start, column)
        if stop and width > 1:
            left = gang.convert("trunc", gang.binary("sub", stop, column), "i32")
            gang.mask = gang.compare("slt", constant_vector(I32, range(width)), gang.splat(left, width))
        if sum(len(op.attr) for op in form.body.ops if op.name in ("load", "store", "stream")) > _ANALYSED_ACCESSES:
            gang.do('call void asm sideeffect "", ""()')
        emit_region(gang, form.body)
