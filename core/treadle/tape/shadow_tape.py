"""A tape that keeps gradients to itself."""

from collections.abc import Sequence
from typing import Any

from treadle.runtime.array import array
from treadle.runtime.recording import Call, Derivatives
from treadle.runtime.streams import Stream
from treadle.tape.arithmetic import float_leaves
from treadle.tape.launches import LaunchRecord
from treadle.tape.shadows import Shadows, warn_of_host_read
from treadle.tape.tape import Tape
from treadle.tape.uses import Use


class ShadowTape(Tape):
    """Differentiates with respect to the arrays that it is told to `watch`, and leaves every `.grad` alone.

    What is computed from them gets a gradient by itself. `outer` gives the gradients of other arrays, if they count.
    """

    _wants_gradient_buffers = False

    def __init__(self, outer: Derivatives | None = None) -> None:
        super().__init__()
        self._shadows = shadows = Shadows()
        self._outer = outer
        self._gradient_of = shadows.find
        if outer is not None:
            self._gradient_of = lambda a: own if (own := shadows.find(a)) is not None else outer(a)

    def watch(self, a: array, gradient: array | None = None) -> None:
        """Differentiate with respect to `a`, into a new buffer or by adding to `gradient`."""
        self._shadows.ensure(a) if gradient is None else self._shadows.put(a, gradient)
        self._region(a)

    def gradient(self, a: array) -> array:
        """The gradient of an array, with its strides. It is zero if nothing depends on the array."""
        return self._shadows.ensure(a)

    def _record_of(self, use: Use, call: Call, arrays: tuple[Any, ...]) -> LaunchRecord:
        find = self._gradient_of
        record = LaunchRecord(use, call, arrays, find)
        found = self._shadows.spread(use, arrays, record.reach, find)
        # A buffer that later takes values which have gradients had none here.
        indirect = [(a, find(a)) for a in record.reach.floats] if record.reach else []
        record.gradient_of = dict([*zip(arrays, found, strict=True), *indirect]).get
        return record

    def _copied(self, target: array, source: array, stream: Stream | None = None) -> None:
        if self._shadows.spread_to([target], [source], self._gradient_of):
            super()._copied(target, source, stream)
        else:
            self._filled(target)

    def _record_operation(
        self,
        name: str,
        *,
        reads: Sequence[array],
        writes: Sequence[array] = (),
        accumulates: Sequence[array] = (),
        **rest: Any,
    ) -> None:
        if self._shadows.spread_to([*writes, *accumulates], reads, self._gradient_of):
            super()._record_operation(name, reads=reads, writes=writes, accumulates=accumulates, **rest)
        else:
            for a in writes:
                self._filled(a)

    def _adopt(self, tensor: Any, a: array) -> array | None:
        return super()._adopt(tensor, a) if self._outer is not None else None

    def _left(self, a: array, is_shared: bool) -> None:
        if self._outer is not None:  # it stands in for a plain tape
            super()._left(a, is_shared)
        elif float_leaves(a.dtype) and self._follows(a):
            warn_of_host_read(a)

    def _reattach(self) -> None:
        if self._outer is not None:
            super()._reattach()

    def _accepts_loss(self, loss: array) -> bool:
        self._give_gradient(loss)
        return True

    def _give_gradient(self, a: array) -> None:
        self._shadows.ensure(a)
