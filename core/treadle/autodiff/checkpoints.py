"""Visits the states of a loop from last to first, in a buffer whose size does not depend on the number of trips.

Trips are grouped in blocks. The buffer is a stack that holds, for the trip in hand, the state at each number that comes
from clearing low bits of its block's number, and then each state of its block. So a state's slot is the count of set
bits in its block's number plus its place in the block. To step back into another block, the loop runs again from the
nearest state that is held, and stores every state in its slot: those that must stay are never overwritten, since later
numbers have more bits set. Each trip runs about 1 + log2(blocks) / 2 more times, and no positions are stored.
"""

from collections.abc import Callable, Sequence

from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Op, Region, Value, const
from treadle.ir.scalars import I32, I64, PTR

_BLOCK_BYTES = 1024  # A GPU reserves the buffer for every resident thread.
_BLOCK_BITS = range(2, 7)

Advance = Callable[[Value, Sequence[Value]], list[Value]]  # from a trip's number and state to the next state


class Checkpoints:
    def __init__(self, builder: Builder, initial: list[Value], count: Value) -> None:
        self.builder, self.initial, self.count = builder, initial, count
        offsets, self.slot_size = {}, 0
        for k in sorted(range(len(initial)), key=lambda k: -initial[k].type.size):
            offsets[k], self.slot_size = self.slot_size, self.slot_size + initial[k].type.size
        self.offsets = tuple(offsets[k] for k in range(len(initial)))
        self.slot_size += -self.slot_size % max((value.type.size for value in initial), default=1)
        self.bits = max(
            bits for bits in _BLOCK_BITS if bits == _BLOCK_BITS[0] or self.slot_size << bits <= _BLOCK_BYTES
        )

    def _int(self, name: str, *args: Value | int) -> Value:
        return self.builder.pure(name, *(const(I32, arg) if isinstance(arg, int) else arg for arg in args))

    def reverse(self, advance: Advance, trip: Region, carried: Sequence[Value]) -> Sequence[Value]:
        """Run `trip`, which maps (number, state, carried) to carried, for each trip from the last to the first."""
        builder, int_ = self.builder, self._int
        if not self.initial:
            return self._descend(const(I32, 0), self.count, trip, carried)
        last = I32.highest - 1 if self.count.const is None else max(self.count.const - 1, 0)
        slots = min(last + 1, (last >> self.bits).bit_length() + (1 << self.bits))
        (self.buffer,) = builder.emit("local", (), (PTR,), slots * self.slot_size)
        builder.emit("store", (self.buffer, *self.initial), (), self.offsets)

        top = int_("shr", int_("sub", self.count, 1), self.bits)
        with builder.region([I32, *(value.type for value in carried)]) as region:
            done, *values = region.params
            start = int_("shl", int_("sub", top, done), self.bits)
            stop = int_("add", start, builder.minimum(int_("sub", self.count, start), const(I32, 1 << self.bits)))
            held = int_("select", int_("eq", done, 0), 0, int_("and", stop, int_("sub", stop, 1)))
            self._refill(advance, held, int_("sub", stop, 1))
            region.yields = [TRUE, *self._descend(start, stop, trip, values)]
        return builder.loop("for", int_("add", top, 1), carried, region)

    def _slot(self, block_start: Value, number: Value) -> Value:
        index = self._int("add", self._int("popcount", block_start), self._int("sub", number, block_start))
        return self.builder.pure("offset", self.buffer, index, const(I64, self.slot_size))

    def _refill(self, advance: Advance, first: Value, last: Value) -> None:
        builder, int_, types = self.builder, self._int, [value.type for value in self.initial]
        state = builder.emit("load", (self._slot(first, first),), types, self.offsets)
        with builder.region([I32, *types]) as region:
            number = int_("add", first, region.params[0])
            following, reached = advance(number, region.params[1:]), int_("add", number, 1)
            slot = self._slot(int_("and", reached, -1 << self.bits), reached)
            builder.emit("store", (slot, *following), (), self.offsets)
            region.yields = [TRUE, *following]
        builder.loop("for", int_("sub", last, first), state, region)

    def _descend(self, start: Value, stop: Value, trip: Region, carried: Sequence[Value]) -> Sequence[Value]:
        """The body of `trip` moves into a new loop, whose ops come to define its parameters."""
        builder, int_ = self.builder, self._int
        number, state, params = (
            trip.params[0],
            trip.params[1 : 1 + len(self.initial)],
            trip.params[1 + len(self.initial) :],
        )
        last = int_("sub", stop, 1)
        with builder.region([I32]) as region:
            self._define([number], "sub", (last, region.params[0]))
            if state:
                self._define(state, "load", (self._slot(start, number),), self.offsets)
        region.params += params
        region.ops += trip.ops
        region.yields = [TRUE, *trip.yields]
        return builder.loop("for", int_("sub", stop, start), carried, region)

    def _define(self, values: Sequence[Value], name: str, args: Sequence[Value], attr: object = None) -> None:
        op = Op(name, args, attr=attr, location=self.builder.location)
        op.results = tuple(values)
        for value in values:
            value.op = op
        self.builder.current.ops.append(op)
