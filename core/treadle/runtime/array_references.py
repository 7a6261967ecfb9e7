"""The part of `array` that keeps alive what its elements refer to: the arrays in structs, and objects with IDs."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from treadle._native import core
from treadle.runtime import captures
from treadle.types.scalars import Identified

if TYPE_CHECKING:
    from treadle.runtime.array import array

_NOTHING: Mapping[int, Any] = MappingProxyType({})


class WithReferences(core.ArrayBase):
    # Both are by `id`, and only those of a root count.
    _pointed_to: Mapping[int, "array"] = _NOTHING
    _identified: Mapping[int, Identified] = _NOTHING

    def _held(self) -> list["array"]:
        """The arrays that struct elements in this memory may point to, and their gradients."""
        return [*self._root._pointed_to.values()]

    def _objects(self) -> list[Any]:
        """The meshes and the like that were stored in this memory in place of their IDs."""
        return [*self._root._identified.values()]

    def _hold(self, kept: list[Any], is_overwritten: bool = False) -> None:
        """Keep arrays and objects alive. If all of the memory `is_overwritten`, they replace the old ones."""
        if not kept:
            return
        if trace := captures.current_trace():
            trace.pointed_to(kept)
        root = self._root
        replaces = is_overwritten and root is self
        if objects := {id(each): each for each in kept if isinstance(each, Identified)}:
            root._identified = objects if replaces else {**root._identified, **objects}
        if arrays := [each for each in kept if id(each) not in objects]:
            buffers = {id(each): each for each in (*arrays, *(a.grad for a in arrays if a.grad is not None))}
            # A stale ID raises, but a stale pointer would crash, and a stream or a graph may still have old ones.
            if replaces and self._is_idle:
                root._pointed_to = buffers
            else:
                vars(root).setdefault("_pointed_to", {}).update(buffers)
