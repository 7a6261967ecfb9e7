"""Gradient buffers that are shared with a framework, which may drop or replace its own at any time."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle._native import core
from treadle.runtime.array import array
from treadle.runtime.layout import Shape, same_steps


class _Link(NamedTuple):
    """It lives on the buffer's root, so it holds the layout of the shared array and not that array."""

    tensor: weakref.ref[Any]
    current: Callable[[Any, array], array]
    layout: tuple[Any, Shape, Shape, int]


def follow(gradient: array, tensor: Any, current: Callable[[Any, array], array]) -> None:
    link = _Link(weakref.ref(tensor), current, (gradient.dtype, gradient.shape, gradient.strides, gradient._address))
    root = gradient._root
    root._links = (*[each for each in root._links if each.tensor() is not None], link) if root._links else (link,)


def reattach(arrays: list[array]) -> None:
    """Point the gradients of these arrays, and so of views too, at the buffers that their frameworks have now."""
    moves: dict[array, list[tuple[array, array]]] = {}  # by root
    for each in arrays:
        if (gradient := each._grad) is None or not (root := gradient._root)._links:
            continue
        if root not in moves:
            moves[root] = [move for link in root._links if (move := _moved(root, link))]
        low, high = core.address_range(gradient)
        for old, new in moves[root]:
            start, end = core.address_range(old)
            if start <= low and high <= end:
                each._grad = new._view(each.dtype, each.shape, gradient.strides, gradient._address - old._address)


def _moved(root: array, link: _Link) -> tuple[array, array] | None:
    if (tensor := link.tensor()) is None:
        return None
    old = array._alias(*link.layout, root, True)
    if (new := link.current(tensor, old)) is old:
        return None
    if new.shape != old.shape or not same_steps(old.shape, old.strides, new.strides):
        raise ValueError(
            f"a tensor whose gradient a tape writes had shape {old.shape} and strides {old.strides} when it was "
            f"converted, but now has {new.shape} and {new.strides}; convert it again"
        )
    follow(new, tensor, link.current)
    return old, new
