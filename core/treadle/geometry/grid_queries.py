"""Neighbour queries on a `HashGrid`."""

from typing import Any

from treadle.frontend.iterators import Runs, iterates
from treadle.runtime.array import array
from treadle.runtime.handles import record_of
from treadle.stdlib.language import where
from treadle.stdlib.scalar import floor
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import (
    Float,
    FloatVector3,
    builtin,
    fault_unless,
    helper,
    known,
    primitive,
    ref,
    scalar_type,
)
from treadle.stdlib.traversals import data_of, peek
from treadle.types import scalars
from treadle.types.aliases import vec3ui
from treadle.types.numbers import float64, uint32, uint64
from treadle.types.structs import Struct, struct

_LAST_GROUP = 2**31 - 1
_WRONG_PRECISION = "the HashGrid holds float%d points, but the query is in float%d"
_NO_SUCH_POINT = "hash_grid_point_id() got the index %d, but the grid has %d points"


@struct
class HashGridRecord(Struct):
    """Cells are numbered with x fastest, so the points of a row of cells are one run of `order`."""

    order: array[int]  # the indices of the points, sorted by cell, then by group, then by index
    starts: array[int]  # where each cell begins in `order`, and then where the points with a NaN do
    groups: array[int]  # that of each point in `order`, or None
    dim: vec3ui
    count: int
    bits: int  # of a coordinate
    inverse_width: float64


@struct
class HashGridQuery(Struct):
    """The state of a loop over the points in a box of cells. `hash_grid_query` makes one."""

    # Only integers, so that a loop over it can be run again for its derivative, and it can dangle from nothing.
    _grid: uint64
    _position: uint32  # in `order`, in the present run
    _end: uint32
    _first: vec3ui  # the box's lowest cell
    _span: vec3ui
    _done: vec3ui  # where the next run begins in the box
    _group: int
    _is_grouped: bool


def bits_of(scalar: Any) -> int:
    return 8 * scalar._size_


def working_type(scalar: Any) -> Any:
    return scalars.float64 if scalar is scalars.float64 else scalars.float32


def _cell_numbers(real: Any) -> tuple[Any, float]:
    """Their type, and the farthest cell. Those beyond count as that one, so that differences fit."""
    return (scalars.int64, 2.0**61) if real is scalars.float64 else (scalars.int32, 2.0**29)


@helper
def cell_along(x: Any, inverse_width: Any) -> Any:
    """It never decreases as `x` grows, however that rounds, so the cells between two bounds hold all between them."""
    whole, farthest = known(_cell_numbers, x)
    return whole(max(min(floor(x * type(x)(inverse_width)), farthest), -farthest))


@helper
def wrapped(cell: Any, dim: uint32) -> uint32:
    size = type(cell)(dim)
    if abs(cell) >= size:  # Dividing is slow, and seldom needed.
        cell %= size
    return uint32(where(cell < 0, cell + size, cell))


@builtin
def hash_grid_query(id: uint64, point: FloatVector3, max_dist: Float, group: int | None = None) -> HashGridQuery:
    """The candidates for neighbours of `point`, for a `for` loop or for `hash_grid_query_next`.

    They are the indices of the points in every cell that the box `point ± max_dist` touches, each once. Some are
    farther than `max_dist`, so test the distance. If the grid was built with groups, an int32 `group` leaves out the
    points of all others. A NaN in the arguments gives no candidates. `point` must have the precision of the grid.
    """
    grid = record_of(id, HashGridRecord)
    bits = known(bits_of, scalar_type(point))
    fault_unless(grid.bits == bits, TypeError, _WRONG_PRECISION, grid.bits, bits)
    real = known(working_type, scalar_type(point))
    query = HashGridQuery(id)
    has_candidates = grid.count > 0
    for axis in range(3):
        low, high = real(point[axis]) - real(max_dist), real(point[axis]) + real(max_dist)
        has_candidates = has_candidates and low <= high
        first, last = cell_along(low, grid.inverse_width), cell_along(high, grid.inverse_width)
        query._first[axis] = wrapped(first, grid.dim[axis])
        once_around = type(last)(grid.dim[axis])  # More would visit a cell twice.
        query._span[axis] = uint32(min(last - first + 1, once_around))
    query._span[2] = where(has_candidates, query._span[2], 0)
    if group is not None:
        query._group, query._is_grouped = group, len(grid.groups) > 0
    return query


@helper
def _start_of(grid: HashGridRecord, cell: uint32) -> uint32:
    """A clamp is cheaper than a check, and as safe if a stored query was written over."""
    return peek(data_of(grid.starts), min(cell, grid.dim[0] * grid.dim[1] * grid.dim[2]), uint32)


@helper
def _run_of_group(groups: Any, begin: int, end: int, group: int) -> tuple[uint32, uint32]:
    begin = first_at_least(groups, begin, end, group)
    if group < _LAST_GROUP:
        end = first_at_least(groups, begin, end, group + 1)
    return uint32(begin), uint32(end)


@helper
def _start_run(query: ref[HashGridQuery]) -> None:
    """Move on to the rest of a row of cells, as far as the grid's edge. For a group, that is to one cell."""
    grid = record_of(query._grid, HashGridRecord)
    unwrapped = query._first + query._done
    x, y, z = [min(unwrapped[axis], unwrapped[axis] - grid.dim[axis]) for axis in range(3)]
    length = where(query._is_grouped, 1, min(query._span[0] - query._done[0], grid.dim[0] - x))
    cell = (z * grid.dim[1] + y) * grid.dim[0] + x
    begin, end = _start_of(grid, cell), _start_of(grid, cell + length)
    if query._is_grouped:
        begin, end = _run_of_group(grid.groups, int(begin), int(end), query._group)
    query._position, query._end = begin, end

    query._done[0] += length
    for axis in range(2):
        carries = query._done[axis] >= query._span[axis]
        query._done[axis] = where(carries, 0, query._done[axis])
        query._done[axis + 1] += uint32(carries)


@helper
def _has_runs(query: HashGridQuery) -> bool:
    return query._done[2] < query._span[2]


@helper
def _refill(query: ref[HashGridQuery]) -> tuple[uint32, bool]:
    if query._position >= query._end and _has_runs(query):
        _start_run(query)
    return max(query._position, query._end) - query._position, _has_runs(query)


@helper
def _take(query: ref[HashGridQuery]) -> int:
    position = primitive("overlapping", query._position)
    query._position += 1
    return record_of(query._grid, HashGridRecord).order[position]


@iterates(HashGridQuery, runs=Runs(_refill, _take))
@builtin
def hash_grid_query_next(query: ref[HashGridQuery], index: ref[int]) -> bool:
    """Set `index` to the query's next candidate. When there is none, it returns False and leaves `index` alone."""
    while query._position >= query._end and _has_runs(query):
        _start_run(query)
    is_found = query._position < query._end
    if is_found:
        index = _take(query)  # noqa: F841
    return is_found


@builtin
def hash_grid_point_id(id: uint64, index: int) -> int:
    """The index of the point that comes at `index` when they are sorted by cell, or -1 if the grid has no points.

    Threads that take their points in this order share their neighbours, which is faster.
    """
    grid = record_of(id, HashGridRecord)
    if grid.count == 0:
        return -1
    fault_unless(uint32(index) < uint32(grid.count), IndexError, _NO_SUCH_POINT, index, grid.count)
    return primitive("ordered", grid.order[uint32(index)])
