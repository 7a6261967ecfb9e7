"""Builds a hash grid: a stable sort of its points by cell. It is all kernels, so any device can run and capture it."""

from typing import Any

from treadle.algorithms.sort import sort_pairs
from treadle.frontend.kernel import kernel
from treadle.geometry.grid_queries import cell_along, working_type, wrapped
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib.language import tid, where
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import helper, known, scalar_type
from treadle.types.aliases import vec3ui
from treadle.types.numbers import float64, uint32

_BLOCK = 64  # cells, the most whose starts one thread writes
_FEW_POINTS, _FEW_CELLS = 1 << 19, 1 << 22  # Up to these, one pass on one core beats the passes of a parallel sort.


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
    if points.device.is_cpu and groups is None and count <= _FEW_POINTS and cells <= _FEW_CELLS:
        starts.zero_()
        launch(_count_into_cells, 1, [keys, count, order, starts])
        return
    sort_pairs(keys, order, count, 0, cells.bit_length())
    launch(_mark_starts_up_to_points, count, [keys, starts])
    launch(_mark_starts_after_points, cells // _BLOCK + 1, [keys, count, starts])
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
def _count_into_cells(keys: array[int], count: int, order: array[int], starts: array[uint32]) -> None:
    for i in range(count):
        starts[keys[i]] = starts[keys[i]] + 1  # `+=` would be an atomic
    total = uint32(0)
    for cell in range(len(starts)):
        total += starts[cell]
        starts[cell] = total
    for i in reversed(range(count)):
        key = keys[i]
        place = starts[key] - 1
        starts[key], order[place] = place, i


# Between them, these two write each start once, and no thread crosses a long stretch of empty cells.


@kernel
def _mark_starts_up_to_points(keys: array[int], starts: array[uint32]) -> None:
    i = tid()
    previous = keys[i - 1] if i > 0 else -1
    for cell in range(max(previous + 1, keys[i] & -_BLOCK), keys[i] + 1):
        starts[cell] = uint32(i)


@kernel
def _mark_starts_after_points(keys: array[int], count: int, starts: array[uint32]) -> None:
    first = tid() * _BLOCK
    later = first_at_least(keys, 0, count, first + _BLOCK)
    previous = keys[later - 1] if later > 0 else -1
    for cell in range(max(previous + 1, first), min(first + _BLOCK, len(starts))):
        starts[cell] = uint32(later)


@kernel
def _gather_groups(groups: array[int], order: array[int], in_order: array[int]) -> None:
    in_order[tid()] = groups[order[tid()]]
