"""Derivatives that are kept beside arrays, by address, so that views and aliases find the same ones."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime import recording
from treadle.runtime.array import array
from treadle.runtime.recording import Derivatives
from treadle.tape.arithmetic import float_leaves
from treadle.tape.indirect import Reach
from treadle.tape.sweep import same_layout
from treadle.tape.uses import Use


def warn_of_host_read(a: array) -> None:
    """Where the whole of a function is differentiated, nothing else would say that part of it was missed."""
    message = f"the derivative of {a!r} stops where its values go to the host or to another library"
    warnings.warn(f"{message}; compute with kernels, or read it outside the function", stacklevel=5)


class _Shadow(core.Guard):
    """A buffer with the layout of an array. It goes when that array's memory does."""

    __slots__ = ("buffer", "high", "keeper", "low", "origin", "owner")

    def __init__(self, a: array, buffer: array, owner: object, keeper: Any) -> None:
        self.buffer, self.origin, self.owner, self.keeper = buffer, a._address, owner, keeper
        self.low, self.high = core.address_range(a)
        self.arm(recording.SHADOWS, a)

    def view(self, a: array) -> array:
        buffer, offset = self.buffer, a._address - self.origin
        if not offset and a.dtype is buffer.dtype and a.shape == buffer.shape and a.strides == buffer.strides:
            return buffer
        return buffer._view(a.dtype, a.shape, a.strides, offset)


class Shadows:
    """With `has_gradients`, each buffer has a `.grad` of its own."""

    def __init__(self, has_gradients: bool = False) -> None:
        self.has_gradients = has_gradients
        self._token = object()
        self._whole: dict[int, _Shadow] = {}  # by the id of the root that each covers
        self._parts: list[_Shadow] = []

    def find(self, a: array) -> array | None:
        if (shadow := self._whole.get(id(a._root))) is not None:
            return shadow.view(a)
        low, high = core.address_range(a)
        for shadow in core.guards_over(recording.SHADOWS, a):
            if shadow.owner is not self._token:
                continue
            if shadow.low <= low and high <= shadow.high:
                return shadow.view(a)
            if a.is_contiguous or shadow.buffer.is_contiguous:
                raise GradientError(
                    f"{a!r} shares only part of its memory with an array that is being differentiated; convert the "
                    "whole tensor once, and take views of that array"
                )
        return None

    def ensure(self, a: array) -> array:
        """The derivative of an array, which starts at zero."""
        if (found := self.find(a)) is not None:
            return found
        root = a._root
        (low, high), (start, end) = core.address_range(a), core.address_range(root)
        whole = root if start <= low and high <= end else a
        buffer = self._zeros_like(whole)
        if self.has_gradients:
            buffer._grad = self._zeros_like(whole)
        return self._add(whole, buffer).view(a)

    def put(self, a: array, buffer: array) -> None:
        if buffer.dtype is not a.dtype or buffer.device is not a.device or not same_layout(a, buffer):
            raise ValueError(f"a derivative of {a!r} must have its dtype, device, shape and strides")
        self._add(a, buffer)

    @staticmethod
    def _zeros_like(a: array) -> array:
        return array._new(a.dtype, a.shape, a.strides, a.device, a.pinned, zeroed=True)

    def _add(self, a: array, buffer: array) -> _Shadow:
        if a._root is not a:
            self._parts.append(shadow := _Shadow(a, buffer, self._token, a))
            return shadow
        key, owner = id(a), weakref.ref(self)

        def forget(_: Any) -> None:
            if (shadows := owner()) is not None:
                del shadows._whole[key]

        # Another library's memory outlives our array for it, and may come back as another.
        keeper = a if core.is_exposed(a) else weakref.ref(a, forget)
        shadow = self._whole[key] = _Shadow(a, buffer, self._token, keeper)
        return shadow

    def spread(self, use: Use, arrays: Sequence[Any], reach: Reach | None, find: Derivatives) -> list[Any]:
        """Give derivatives to what a launch computes from arrays that have them. Returns those of `arrays`."""
        while True:
            found = [None if a is None or k not in use.floats else find(a) for k, a in enumerate(arrays)]
            active = {k for k, each in enumerate(found) if each is not None}
            if reach is not None and reach.is_active(find):
                active.add(use.indirect)
            if not active:
                return found
            reached = [k for k, sources in use.flows.items() if k in use.floats and not active.isdisjoint(sources)]
            targets = [arrays[k] for k in reached if k not in active and k != use.indirect and arrays[k] is not None]
            if reach is not None and use.indirect in reached:
                targets += [a for a in reach.floats if a.writable and find(a) is None]
            if not any(a.size for a in targets):
                return found
            for a in targets:
                self.ensure(a)

    def spread_to(self, results: Sequence[array], sources: Sequence[array], find: Derivatives) -> bool:
        """Give derivatives to `results` if any of `sources` has one, and say whether it does."""
        if is_active := any(float_leaves(a.dtype) and find(a) is not None for a in sources):
            for a in results:
                if float_leaves(a.dtype) and find(a) is None:
                    self.ensure(a)
        return is_active
