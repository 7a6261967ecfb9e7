"""Sums along lines of memory on the CPU. A thread adds up a block of a line, with a partial sum in each SIMD lane."""

import functools
from typing import Any

from treadle.algorithms.operands import wide
from treadle.algorithms.unchecked import load
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.creation import array3d
from treadle.stdlib import traversals
from treadle.stdlib.language import static, tid
from treadle.stdlib.linalg import total
from treadle.stdlib.operators import mul
from treadle.stdlib.toolkit import Static, components, elementwise, helper, known, scalar_type
from treadle.stdlib.traversals import peek, poke, sweep
from treadle.types.numbers import int64

BLOCK = 1 << 14
MOST_COMPONENTS = 4  # Larger elements have enough independent additions without lanes.
_STEPS = 16  # terms that a lane adds in turn, before their sum joins the others


@helper
def term(a: Any, b: Any, is_inner: Static[bool]) -> Any:
    """What an element gives to a sum, or two of them to an inner product."""
    wider = known(wide, a)
    if is_inner:
        return total(components(elementwise(mul, wider(a), wider(b))))
    return wider(a)


# Partial sums have a row of lanes for each component.


@helper
def _partial(partials: Any, lane: int64, zero: Any, lanes: Static[int]) -> Any:
    return type(zero)(*[peek(partials, k * lanes + lane, scalar_type(zero)) for k in range(len(components(zero)))])


@helper
def _set_partial(lane: int64, partials: Any, value: Any, lanes: Static[int]) -> None:
    for k in range(len(components(value))):
        poke(partials, k * lanes + lane, components(value)[k])


@helper
def _add_term(
    lane: int64, partials: Any, a: Any, b: Any, start: int64, is_inner: Static[bool], lanes: Static[int]
) -> None:
    value = term(load(a, start + lane), load(b, start + lane), is_inner)
    _set_partial(lane, partials, _partial(partials, lane, value, lanes) + value, lanes)


@helper
def _add_partial(lane: int64, partials: Any, others: Any, shift: Static[int], zero: Any, lanes: Static[int]) -> None:
    value = _partial(partials, lane, zero, lanes) + _partial(others, lane + shift, zero, lanes)
    _set_partial(lane, partials, value, lanes)


@helper
def _add_block(a: Any, b: Any, first: int64, size: int, is_inner: Static[bool], lanes: Static[int]) -> Any:
    zero, steps = type(term(a.dtype(), a.dtype(), is_inner))(), size // lanes
    outer, inner = [traversals.scratch(8 * lanes * len(components(zero))) for _ in range(2)]
    sweep(lanes, "", _set_partial, outer, zero, lanes)
    for step in range(0, steps, _STEPS):
        sweep(lanes, "", _set_partial, inner, zero, lanes)
        for k in range(step, min(step + _STEPS, steps)):
            sweep(lanes, "", _add_term, inner, a, b, first + int64(k) * lanes, is_inner, lanes)
        sweep(lanes, "", _add_partial, outer, inner, 0, zero, lanes)
    for halving in range(1, known(int.bit_length, lanes) - 1):
        sweep(lanes >> halving, "", _add_partial, outer, outer, lanes >> halving, zero, lanes)
    rest = zero
    for i in range(first + int64(steps * lanes), first + int64(size)):
        rest += term(load(a, i), load(b, i), is_inner)
    return _partial(outer, 0, zero, lanes) + _partial(outer, 1, zero, lanes) + rest


@functools.cache
def block_kernel(dtype: Any, result: Any, is_inner: bool) -> Kernel:
    """Adds up the blocks along the last axis. For a sum, `b` is `a`."""
    lanes = 8 if dtype._shape_ else 32 if dtype._size_ <= 4 else 16

    @kernel
    def add_blocks(
        a: array3d[dtype], b: array3d[dtype], sums: array3d[result], length: int64, accumulate: bool
    ) -> None:
        i, k, block = tid()
        first = int64(block) * BLOCK
        size = int(min(length - first, BLOCK))
        value = _add_block(a[i, k], b[i, k], first, size, static(is_inner), static(lanes))
        sums[i, k, block] = result(value + type(value)(sums[i, k, block]) if accumulate else value)

    return add_blocks
