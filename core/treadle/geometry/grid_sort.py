"""Builds a hash grid: a stable sort of its points by cell. It is all kernels, so any device can run and capture it."""

from typing import Any

from treadle.algorithms.sort import sort_pairs
from treadle.frontend.kernel import kernel
from treadle.geometry.grid_queries import cell_along, working_type, wrapped
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where
from treadle.stdlib.scalar import clamp
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import helper, known, scalar_type
from treadle.stdlib.traversals import advance, data_of, peek, poke, sweep
from treadle.types.aliases import vec3ui
from treadle.types.numbers import float64, int32, uint32

_BLOCK_ON_CPU, _BLOCK_ON_GPU = 4096, 64  # cells
_VECTOR = 16  # cells that are written at once
# Up to these, and a few more cells for each point, one pass on one core beats the passes of a parallel sort.
_FEW_POINTS, _FEW_CELLS = 1 << 19, 1 << 18


def sort_into_cells(
    points: array,
    groups: array | None,
    dim: Any,
    inverse_width: Any,
    keys: array,
    order: array,
    starts: array,
    sorted_groups: array,
) -> None:
    """Fill the arrays of a `HashGridRecord`. `keys` is scratch space, as is the second half of `order`."""
    count, cells = len(points), len(starts) - 1
    if groups is not None:  # The second sort is stable, so it leaves each cell in this order.
        launch(_key_by_group, count, [groups, keys, order])
        sort_pairs(keys, order, count, 0, 32)
    launch(_key_by_cell, count, [points, dim, inverse_width, groups is not None, keys, order])
    if points.device.is_cpu and groups is None and count <= _FEW_POINTS and cells <= _FEW_CELLS + 8 * count:
        starts.zero_()
        launch(_count_into_cells, 1, [keys, count, order, starts])
        return
    sort_pairs(keys, order, count, 0, cells.bit_length())
    block = _BLOCK_ON_CPU if points.device.is_cpu else _BLOCK_ON_GPU
    launch(_mark_starts, cells // block + 1, [keys, count, block, starts])
    if groups is not None:
        launch(_gather_groups, count, [groups, order, sorted_groups])


@kernel
def _key_by_group(groups: array[int], keys: array[int], order: array[int]) -> None:
    keys[tid()], order[tid()] = groups[tid()], tid()


@helper
def _cell_of(point: Any, dim: vec3ui, inverse_width: float64) -> uint32:
    """A point with a NaN goes after the last cell, where no query looks."""
    real = known(working_type, scalar_type(point))
    x, y, z = [wrapped(cell_along(real(point[axis]), inverse_width), dim[axis]) for axis in range(3)]
    return where(point == point, (z * dim[1] + y) * dim[0] + x, dim[0] * dim[1] * dim[2])


@kernel
def _key_by_cell(
    points: array[Any], dim: vec3ui, inverse_width: float64, has_order: bool, keys: array[int], order: array[int]
) -> None:
    i = tid()
    if has_order:
        point = points[order[i]]
    else:
        point, order[i] = points[i], i
    keys[i] = int(_cell_of(point, dim, inverse_width))


@kernel
def _count_into_cells(keys: array[int], count: int, order: array[int], starts: array[int]) -> None:
    for i in range(count):
        starts[keys[i]] = starts[keys[i]] + 1  # `+=` would be an atomic
    total = int32(0)
    for cell in range(len(starts)):
        total += starts[cell]
        starts[cell] = total
    for i in reversed(range(count)):
        key = keys[i]
        place = starts[key] - 1
        starts[key], order[place] = place, i


@kernel
def _mark_starts(keys: array[int], count: int, block: int, starts: array[int]) -> None:
    """A cell starts at the number of keys that are below its own. Each thread takes `block` cells."""
    first = tid() * block
    end = first + min(block, len(starts) - first)
    low, high = first_at_least(keys, 0, count, first), first_at_least(keys, 0, count, end - 1)
    _mark_block(data_of(keys), low, high, data_of(starts), first, end)


@helper
def _mark_block(keys: Any, low: int, high: int, starts: Any, cell: int, end: int) -> None:
    for i in range(low, high):
        stop = clamp(peek(keys, i, int32) + 1, cell, end)  # Builds that race can leave any keys.
        _fill(starts, cell, stop, end, i)
        cell = stop
    _fill(starts, cell, end, end, high)


@helper
def _fill(starts: Any, cell: int, stop: int, end: int, start: int) -> None:
    """Sets the cells up to `stop`, and perhaps a few more below `end`, since whole vectors are quicker."""
    is_wanted = True
    while is_wanted & (end - cell >= _VECTOR):
        sweep(_VECTOR, "", _set, advance(starts, cell, 4), start)
        cell += _VECTOR
        is_wanted = cell < stop
    for rest in range(cell, stop):
        poke(starts, rest, start)


@helper
def _set(k: Any, starts: Any, start: int) -> None:
    poke(starts, k, start)


@kernel
def _gather_groups(groups: array[int], order: array[int], in_order: array[int]) -> None:
    in_order[tid()] = groups[order[tid()]]
