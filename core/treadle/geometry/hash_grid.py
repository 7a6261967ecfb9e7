"""`HashGrid`: its checks and its memory."""

import math
from typing import Any

import numpy as np

from treadle.geometry.arguments import as_count, require_device
from treadle.geometry.grid_queries import HashGridRecord, bits_of, working_type
from treadle.runtime.array import array
from treadle.runtime.creation import empty
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.handles import Handle
from treadle.runtime.recording import paused
from treadle.runtime.tensors import as_array
from treadle.types import scalars
from treadle.types.aliases import vec3ui
from treadle.types.arrays import ArrayType
from treadle.types.composites import vector
from treadle.types.describe import as_type, type_name
from treadle.types.numbers import float64

_PRECISIONS = (scalars.float16, scalars.float32, scalars.float64)
_MAX_CELLS = 2**31 - 128
_MAX_POINTS = 2**30 - 1  # The sort indexes twice as many with an int32.


class HashGrid(Handle):
    """Finds the points near a position. Space is cut into cubes, which wrap around onto a table of cells.

    Args:
        dim_x, dim_y, dim_z: The table's size. Any size gives right answers for any coordinates; one that covers the
            points gives the fewest false candidates. A cell takes 4 bytes.
        device: Where the grid and its points are.
        dtype: float16, float32 (the default) or float64, for coordinates.
    """

    def __init__(self, dim_x: int, dim_y: int, dim_z: int, device: DeviceLike = None, dtype: Any = None) -> None:
        sizes = {"dim_x": dim_x, "dim_y": dim_y, "dim_z": dim_z}
        self._dim = tuple(as_count(size, f"`{name}` of a HashGrid", 1) for name, size in sizes.items())
        if math.prod(self._dim) > _MAX_CELLS:
            raise ValueError(f"a HashGrid has at most {_MAX_CELLS} cells, but {self._dim} makes {math.prod(self._dim)}")
        self.dtype = as_type(float if dtype is None else dtype)
        if self.dtype not in _PRECISIONS:
            raise TypeError(f"`dtype` of a HashGrid must be float16, float32 or float64, not {type_name(self.dtype)}")
        self.device = get_device(device)
        self._starts = empty(math.prod(self._dim) + 1, int, self.device)
        self._keys = self._order = self._groups = empty(0, int, self.device)
        self._layout: tuple[Any, ...] | None = None
        self._describe(0, 1.0, is_grouped=False)

    def reserve(self, num_points: int, with_groups: bool = False) -> None:
        """Allocate now what builds of up to `num_points` keep. The grid's contents stay as they are."""
        count = as_count(num_points, "`num_points` of a HashGrid", 0)
        if count > _MAX_POINTS:
            raise ValueError(f"a HashGrid takes at most {_MAX_POINTS} points, not {count}")
        if len(self._keys) < 2 * count:  # The second halves are the sort's.
            self._keys, self._order = (empty(2 * count, int, self.device) for _ in range(2))
        if with_groups and len(self._groups) < count:
            self._groups = empty(count, int, self.device)

    def build(self, points: Any, radius: float, groups: Any = None) -> None:
        """Sort `points` into cells, in place of any earlier ones. The grid keeps no reference to them.

        Args:
            points: An array or tensor of 3-vectors of the grid's dtype. One with a NaN is nobody's neighbour.
            radius: The edge of a cell. Queries are fastest if their own radius is about the same.
            groups: An int32 for each point, such as its environment, to which queries can be restricted.
        """
        from treadle.geometry.grid_sort import sort_into_cells  # here, which keeps `import treadle` quick

        points = self._flat("points", points, vector(3, self.dtype))
        count, inverse_width = len(points), self._inverse_of(radius)
        if groups is not None and len(groups := self._flat("groups", groups, scalars.int32)) != count:
            raise ValueError(f"`groups` of HashGrid.build has {len(groups)} elements, but there are {count} points")
        self.reserve(count, with_groups=groups is not None)
        with paused():
            if count:
                buffers = self._keys, self._order, self._starts, self._groups
                sort_into_cells(points, groups, vec3ui(self._dim), float64(inverse_width), *buffers)
            self._describe(count, inverse_width, is_grouped=groups is not None)

    def _describe(self, count: int, inverse_width: float, is_grouped: bool) -> None:
        """Publish the record. Most builds leave it as it is, unless a graph that holds one may have changed it."""
        layout = count, inverse_width, is_grouped, self._order.ptr, self._groups.ptr
        if layout != self._layout or self._captured or self.device.stream.is_capturing:
            order, groups = self._order[:count], self._groups[:count] if is_grouped else None
            bits = bits_of(self.dtype)
            self._publish(HashGridRecord(order, self._starts, groups, self._dim, count, bits, inverse_width))
            self._layout = layout

    def _flat(self, name: str, value: Any, dtype: Any) -> array:
        what = f"`{name}` of HashGrid.build"
        given = as_array(value, ArrayType(dtype, Any), False, what)
        require_device(given, self.device, what)
        if given.ndim != 1 and not given.is_contiguous:
            raise ValueError(f"{what} has {given.ndim} dimensions, so it must be contiguous")
        return given.flatten()

    def _inverse_of(self, radius: Any) -> float:
        if (width := scalars.as_number(radius)) is None:
            raise TypeError(f"`radius` of HashGrid.build must be a number, not {type(radius).__name__}")
        if not 0 < width < math.inf:
            raise ValueError(f"`radius` of HashGrid.build must be positive and finite, not {width}")
        limits = np.finfo(working_type(self.dtype)._numpy_)  # Cells of any size give right answers.
        return min(max(1 / width, float(limits.tiny)), float(limits.max))
