"""The state of emitting one function for a gang of threads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.backends.masks import MaskBody
from treadle.backends.text import Operand, constant, constant_vector, i32, i64, scalar_type
from treadle.backends.unit import Unit
from treadle.ir.nodes import Op, Value
from treadle.ir.scalars import BOOL, I64, PTR
from treadle.passes.lanes import UNIFORM, Lanes
from treadle.passes.prune import used_values

STOP = "stop"  # the block that leaves the function after a fault or an interrupt


class HeapBlock(NamedTuple):
    """Variables that outlast a thread, so that the next one finds the block at its size."""

    address: Operand
    capacity: Operand  # in bytes for each lane; zero while the block is the one on the stack


class Gang(MaskBody):
    """A value whose lanes are evenly spaced is held as its first lane alone, and any other as a vector.

    Code that can fault or has effects runs only while some lane is active, so it may use uniform values freely.
    """

    def __init__(self, unit: Unit, lanes: Lanes) -> None:
        super().__init__(unit.declarations, widens=not unit.target.has_mask_registers)
        self.unit = unit
        self.target = unit.target
        self.width = lanes.width
        self.lanes = lanes
        self.used = used_values(lanes.function)
        self.held: dict[Value, Operand] = {}
        self.mask: Operand | None = None  # None while every lane is active
        self.is_tail = False  # some lane is known to be inactive
        self.is_followed = constant(
            BOOL, False
        )  # whether the same code runs next for a full gang further along the row
        self.thread = i64(0)  # the number of lane 0's thread, or after `renumber` the address of each lane's
        self.indices: list[Operand] = []
        self.extents: list[Operand] = []
        self.fuel = self.variable(i32(0))
        self.sums: dict[Op, list[Operand]] = {}
        self.has_streamed = False
        self.heap: HeapBlock | None = None  # once the function has used it

    def is_uniform(self, value: Value) -> bool:
        return self.lanes[value] == UNIFORM

    def first_lane(self, value: Value) -> Operand:
        return self.extract(self.operand(value), 0)

    def operand(self, value: Value) -> Operand:
        if value.const is not None:
            return constant(value.type, value.const)
        if value in self.held:
            return self.held[value]
        assert value.op and value.op.name == "offset"  # Memory ops seldom need these whole, so they wait.
        base, index, stride = value.op.args
        return self.advance(self.whole(base), self.distance(index, stride, self.whole))

    def whole(self, value: Value) -> Operand:
        """A scalar if `value` is uniform, else a vector."""
        return self.operand(value) if self.is_uniform(value) else self.vector(value)

    def vector(self, value: Value) -> Operand:
        operand = self.operand(value)
        if operand.count:
            return operand
        spread, stride = self.splat(operand, self.width), self.lanes[value].stride
        if not stride:
            return spread
        steps = constant_vector(I64 if value.type is PTR else value.type, range(0, stride * self.width, stride))
        return self.advance(spread, steps) if value.type is PTR else self.binary("add", spread, steps)

    def like(self, value: Value, model: Value) -> Operand:
        """`value` in the form that `model` is held in."""
        return self.operand(value) if self.lanes[model].exact else self.vector(value)

    def blank(self, model: Value) -> Operand:
        """Zero, in the form that `model` is held in."""
        return Operand(scalar_type(model.type), 0 if self.lanes[model].exact else self.width, "zeroinitializer")

    def distance(
        self, index: Value, stride: Value, fetch: Callable[[Value], Operand], is_active: bool = True
    ) -> Operand:
        """index * stride in 64 bits. Unless it `is_active`, the distance must be right for an inactive lane too."""
        is_checked = is_active and index.op is not None and index.op.name == "index"  # So it widens for free.
        factors = [self.convert("zext" if is_checked else "sext", fetch(index), "i64"), fetch(stride)]
        if factors[0].count != factors[1].count:
            factors = [factor if factor.count else self.splat(factor, self.width) for factor in factors]
        return self.binary("mul", *factors)

    def active(self) -> Operand:
        return self.mask or constant(BOOL, True, self.width if self.width > 1 else 0)

    def among_active(self, condition: Operand) -> Operand:
        return self.binary("and", self.mask, condition) if self.mask else condition

    def lane_by_lane(
        self,
        args: Sequence[Operand],
        elements: Sequence[str],
        emit: Callable[[Operand, list[Operand]], list[Operand]],
    ) -> list[Operand]:
        """A loop over the active lanes in order. `emit` maps a lane and its scalars of `args` to scalar results."""
        if self.width == 1:
            return emit(i64(0), list(args))
        stack = [self.scrap(8 * self.width, ("lanes", k)) for k in range(len(args) + len(elements))]
        for arg, slot in zip(args, stack, strict=False):
            if arg.count:
                self.store(arg, slot, 8)
        outputs = list(zip(elements, stack[len(args) :], strict=True))
        with self.each_set_bit(self.bits(self.active())) as lane:

            def cell(element: str, slot: Operand) -> Operand:
                return self.value("ptr", 0, f"getelementptr {element}, {slot}, {lane}")

            pairs = zip(args, stack, strict=False)
            scalars = [self.load(arg.element, 0, cell(arg.element, slot)) if arg.count else arg for arg, slot in pairs]
            for result, output in zip(emit(lane, scalars), outputs, strict=False):
                self.store(result, cell(*output))
        return [self.freeze(self.load(element, self.width, slot, 8)) for element, slot in outputs]

    def stop_if(self, condition: Operand) -> None:
        after = self.fresh("after")
        self.branch(condition, STOP, after, rare=True)
        self.start(after)
