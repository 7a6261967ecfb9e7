"""Telling seeds from what an earlier backward pass left behind.

The gradient of an array that a tape writes has two meanings. Going in, it is the seed for the array's last value.
Coming out, it is the gradient of its first value, which is not zero if the array was added to or updated in place. A
second pass must add to that, and must not propagate it.
"""

import contextlib
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from treadle._native import core
from treadle.runtime import recording, streams, transfer
from treadle.runtime.array import array
from treadle.runtime.recording import Derivatives
from treadle.runtime.streams import Stream
from treadle.tape import arithmetic
from treadle.tape.snapshots import Region, copied, stream_of
from treadle.tape.sweep import same_layout

in_backward: ContextVar[bool] = ContextVar("treadle_in_backward", default=False)


class Leftover(core.Guard):
    """A gradient as a backward pass left it. It is copied only if something may change it."""

    __slots__ = ("__weakref__", "_copy", "_is_added_to", "_is_gone", "gradient", "graph", "is_read")

    def __init__(self, gradient: array, is_read: bool, graph: Any) -> None:
        self.gradient, self.is_read, self.graph = gradient, is_read, graph
        self.renew()
        if graph is not None:
            graph._snapshots.add(self)
        elif core.is_exposed(gradient):
            self._take_copy()

    def renew(self) -> None:
        self._copy: array | None = None
        self._is_gone = self._is_added_to = False
        self.arm(recording.CONTENTS, self.gradient)

    def _take_copy(self) -> array:
        if self._copy is None:
            own = self.gradient
            self._copy = array._new(own.dtype, own.shape, own.strides, own.device, False, zeroed=False)
            transfer.copy(self._copy, own, None)
        return self._copy

    def before_write(self, written: array, stream: Stream | None, is_certain: bool) -> None:
        if stream is not None and stream._graph is not None:
            return
        own = self.gradient
        (low, high), (start, end) = core.address_range(own), core.address_range(written)
        covers = (written.is_contiguous or same_layout(written, own)) and start <= low and high <= end
        if is_certain and covers:
            self._is_gone, self._copy = True, None
            self.disarm()
            return
        with recording.paused(), streams.ScopedStream(stream, sync_enter=False):
            copy = self._take_copy()
            self._is_added_to |= in_backward.get()
            if is_certain and low <= start and end <= high:
                address = copy._address + written._address - own._address
                array._alias(written.dtype, written.shape, written.strides, address, copy, True).zero_()

    def set_aside(self, has_seeds: bool) -> array | None:
        """Take what is left out of the gradient, so that only seeds remain, and return it."""
        gradient, copy = self.gradient, self._copy
        if self._is_gone:
            return None
        if copy is not None and self._is_added_to:  # by the tape of what came later, whose result is the seed
            arithmetic.apply(arithmetic.subtract_gradient, gradient, copy)
        elif not self.is_read and not has_seeds:  # what a final result has left is its seed, and there is no other
            return None
        elif copy is not None:
            arithmetic.apply(arithmetic.split_gradient, gradient, copy)
        else:
            copy = copied(gradient, stream_of(gradient))
            gradient.zero_()
        return copy


class Leftovers:
    """What one tape's last backward pass left in the gradients of the arrays that it writes."""

    def __init__(self) -> None:
        self._each: list[Leftover] = []

    def note(self, regions: Collection[Region], gradient_of: Derivatives) -> None:
        """A backward pass has just ended."""
        read = {region.array._root._address for region in regions if region.is_read}
        is_queued = core.streams_in_use()
        self._each = [
            Leftover(gradient, a._root._address in read, a.device.stream._graph if is_queued else None)
            for region in regions
            if region.is_written and (gradient := gradient_of(a := region.array)) is not None
        ]

    def gradients(self) -> list[array]:
        return [leftover.gradient for leftover in self._each]

    def drop(self) -> list[Leftover]:
        dropped, self._each = self._each, []
        for leftover in dropped:
            leftover.disarm()
        return dropped

    def set_aside(self, stack: contextlib.ExitStack, seeded: list[array]) -> None:
        """Take them out of the gradients until `stack` unwinds. `seeded` are the gradients that get new seeds."""
        for leftover in self.drop():
            gradient = leftover.gradient
            if (stream := stream_of(gradient)) is not None and stream._graph is not None:
                continue
            left = leftover.set_aside(has_seeds=bool(seeded))
            if left is not None and (leftover.is_read or not core.overlapping_pairs((gradient, *seeded), (0,))):
                stack.callback(arithmetic.apply, arithmetic.add_gradient, gradient, left)
