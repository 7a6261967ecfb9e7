"""`Volume`: a sparse grid in the NanoVDB layout."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from treadle.geometry import volume_recipe
from treadle.geometry.arguments import host_copy, refuse_capture
from treadle.geometry.nanovdb import files, layout
from treadle.geometry.nanovdb.build import Topology, build_grid
from treadle.geometry.nanovdb.grid import Feature, read_grid, read_header, text_of
from treadle.geometry.nanovdb.layout import HEADER_BYTES, LEAF, LEAF_VOXELS, LOWER, UPPER
from treadle.geometry.volume_recipe import Recipe, as_status, capacity
from treadle.geometry.voxels import inputs, sampling
from treadle.geometry.voxels.tables import make_record
from treadle.runtime.array import array as Array
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.handles import Handle
from treadle.runtime.host_values import element_type
from treadle.runtime.recording import paused
from treadle.runtime.tensors import as_array
from treadle.types.aliases import mat33f, vec3f, vec3i
from treadle.types.arrays import ArrayType
from treadle.types.describe import has_pointers, type_name
from treadle.types.scalars import int32, uint8

VoxelSize = float | Sequence[float]


class Volume(Handle):
    """A sparse grid of values or of indices, which kernels read through `id` with the `volume_*` built-ins.

    `data` holds the bytes of a NanoVDB grid, and is shared if `copy` is false. Its tree is checked and read once, so
    later writes to those bytes change only values. Most volumes come from the `allocate` and `load` methods.
    """

    CLOSEST = sampling.CLOSEST
    LINEAR = sampling.LINEAR

    REBUILD_SUCCESS = volume_recipe.SUCCESS
    REBUILD_LEAF_CAPACITY_EXCEEDED = volume_recipe.TOO_MANY_LEAVES
    REBUILD_LOWER_CAPACITY_EXCEEDED = volume_recipe.TOO_MANY_LOWER_NODES
    REBUILD_UPPER_CAPACITY_EXCEEDED = volume_recipe.TOO_MANY_UPPER_NODES
    REBUILD_VOXEL_CAPACITY_EXCEEDED = volume_recipe.TOO_MANY_VOXELS
    REBUILD_INVALID_INPUT = volume_recipe.INVALID

    RebuildInfo = volume_recipe.RebuildInfo

    class ActiveStats(NamedTuple):
        voxel_count: int
        leaf_node_count: int
        lower_node_count: int
        upper_node_count: int

    class GridInfo(NamedTuple):
        name: str
        size_in_bytes: int
        grid_index: int
        grid_count: int
        type_str: str
        translation: vec3f
        transform_matrix: mat33f

    class FeatureArrayInfo(NamedTuple):
        name: str
        ptr: int
        value_size: int
        value_count: int
        type_str: str

    _recipe: Recipe | None = None

    def __init__(self, data: Any, copy: bool = True) -> None:
        given = as_array(data, ArrayType(Any, Any), False, "the `data` of a Volume")
        _refuse_capture(given.device)
        with paused():
            given = given._clone() if copy else given
        if not given.is_contiguous or given._address % 8:
            raise ValueError("with copy=False, the `data` of a Volume must be contiguous and aligned to 8 bytes")
        given._retain()
        self._adopt(_part(given, uint8, 0, given.size * given.dtype._size_))

    def _adopt(self, data: Array, on_host: np.ndarray | None = None) -> None:
        with paused():
            if on_host is None:  # Other grids may follow, and need not be downloaded.
                on_host = data[: int(read_header(data[:HEADER_BYTES]._values())["size"])]._values()
            grid = read_grid(on_host)
            self.device = data.device
            self._publish(make_record(grid, data))
        self._data, self._grid = data, grid

    @classmethod
    def _from_bytes(cls, grids: np.ndarray, device: DeviceLike) -> Self:
        _refuse_capture(device)
        self = cls.__new__(cls)
        self._adopt(Array(grids, uint8, device=device), grids)
        return self

    # ---- Allocating ----

    @classmethod
    def allocate(
        cls,
        min: Sequence[float],
        max: Sequence[float],
        voxel_size: VoxelSize,
        bg_value: Any = 0.0,
        translation: Any = (0.0, 0.0, 0.0),
        points_in_world_space: bool = False,
        device: DeviceLike = None,
    ) -> Self:
        """Make a volume of the tiles that meet the box from `min` to `max`, inclusive. See `allocate_by_tiles`."""
        frame = inputs.Frame(voxel_size, None, translation) if points_in_world_space else None
        tiles = inputs.tiles_of_box(min, max, frame, inputs.background_of(bg_value)[0])
        return cls.allocate_by_tiles(tiles, voxel_size, bg_value, translation, device)

    @classmethod
    def allocate_by_tiles(
        cls,
        tile_points: Any,
        voxel_size: VoxelSize | None = None,
        bg_value: Any = 0.0,
        translation: Any = (0.0, 0.0, 0.0),
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_tiles: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: Any = None,
        point_mask: Any = None,
    ) -> Self:
        """Make a volume with a tile of 8 x 8 x 8 voxels wherever there is a point that `point_mask` does not zero.

        Integer points are in index space, and floats in world space, which is `transform @ index + translation`.
        `voxel_size` stands for a diagonal `transform`. Every voxel starts as `bg_value`, whose type becomes the
        volume's; None makes an index grid. `rebuildable`, or any of the limits, allows `rebuild`.
        """
        limits = {"max_tiles": max_tiles, "max_lower_nodes": max_lower_nodes, "max_upper_nodes": max_upper_nodes}
        frame, room = (
            inputs.Frame(voxel_size, transform, translation),
            capacity("tiles", tile_points, rebuildable, limits),
        )
        recipe = Recipe(frame, *inputs.background_of(bg_value), room)
        return cls._from_points(recipe, tile_points, point_mask, "tile_points", status, device)

    @classmethod
    def allocate_by_voxels(
        cls,
        voxel_points: Any,
        voxel_size: VoxelSize | None = None,
        translation: Any = (0.0, 0.0, 0.0),
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_active_voxels: int | None = None,
        max_leaf_nodes: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: Any = None,
        point_mask: Any = None,
    ) -> Self:
        """Make an index grid, which numbers the voxels that have a point. See `allocate_by_tiles`."""
        limits = {"max_active_voxels": max_active_voxels, "max_leaf_nodes": max_leaf_nodes}
        limits |= {"max_lower_nodes": max_lower_nodes, "max_upper_nodes": max_upper_nodes}
        frame = inputs.Frame(voxel_size, transform, translation)
        recipe = Recipe(frame, layout.ON_INDEX, 0, capacity("voxels", voxel_points, rebuildable, limits))
        return cls._from_points(recipe, voxel_points, point_mask, "voxel_points", status, device)

    @classmethod
    def _from_points(cls, recipe: Recipe, points: Any, mask: Any, what: str, status: Any, device: DeviceLike) -> Self:
        _refuse_capture(device)
        flags = as_status(status)
        grid, outcome = recipe.build(points, mask, what, flags is not None)
        self = cls._from_bytes(grid, device)
        self._recipe = recipe
        if flags is not None:
            flags.fill_(outcome)
        return self

    def rebuild(self, points: Any, status: Any = None, point_mask: Any = None) -> Any:
        """Allocate anew from `points`, with the same ID, transform and background, and return `status`.

        Points that exceed a limit or are not finite raise ValueError and change nothing. With `status`, a uint32
        array of one element, they instead leave the volume empty and set `REBUILD_*` flags there.
        """
        if not (self._recipe and self.is_rebuildable):
            raise RuntimeError("this Volume cannot be rebuilt; allocate it with rebuildable=True")
        _refuse_capture(self.device)
        flags = as_status(status)
        grid, outcome = self._recipe.build(points, point_mask, "points", flags is not None)
        self._adopt(Array(grid, uint8, device=self.device), grid)
        if flags is not None:
            flags.fill_(outcome)
        return status

    # ---- Loading and saving ----

    @classmethod
    def load_from_numpy(
        cls,
        ndarray: Any,
        min_world: Any = (0.0, 0.0, 0.0),
        voxel_size: VoxelSize = 1.0,
        bg_value: Any = 0.0,
        device: DeviceLike = None,
    ) -> Self:
        """Make a volume whose voxel `i, j, k` is `ndarray[i, j, k]`, and whose voxel 0, 0, 0 is at `min_world`.

        It holds vec3f if there is a fourth axis, int32 if `bg_value` is an int, and else float32.
        """
        frame = inputs.Frame(voxel_size, None, min_world, "min_world")
        type_, background, blocks = inputs.dense_blocks(ndarray, bg_value)
        topology = Topology.of_leaves(np.indices(blocks.shape[:3], np.int32).reshape(3, -1).T << 3)
        values = blocks[*(topology.corners >> 3).T].reshape(-1, LEAF_VOXELS, *background.shape)
        return cls._from_bytes(build_grid(topology, type_, background, frame.matrix, frame.translation, values), device)

    @classmethod
    def load_from_nvdb(cls, file_or_buffer: Any, device: DeviceLike = None) -> Self:
        """Load the first grid of a `.nvdb` file, given as a path, a binary file or bytes. See `load_next_grid`.

        Quantised grids become grids of float32.
        """
        return cls._from_bytes(files.read_file(file_or_buffer), device)

    @classmethod
    def load_from_address(cls, grid_ptr: int, buffer_size: int = 0, device: DeviceLike = None) -> Self:
        """Share the grid at `grid_ptr`, which the caller keeps alive. `buffer_size` defaults to the grid's size."""
        if not grid_ptr:
            raise ValueError("`grid_ptr` is null")
        if not buffer_size:
            header = Array(ptr=grid_ptr, dtype=uint8, shape=HEADER_BYTES, device=device)
            buffer_size = int(read_header(header._values())["size"])
        return cls(Array(ptr=grid_ptr, dtype=uint8, shape=buffer_size, device=device), copy=False)

    def load_next_grid(self) -> Self | None:
        """Return the grid that follows this one in its file or buffer, sharing its memory, or None."""
        header = self._grid.header
        if header["index"] + 1 == header["count"] or header["size"] == self._data.size:
            return None
        return type(self)(self._data[int(header["size"]) :], copy=False)

    def save_to_nvdb(self, path: Any, codec: Literal["none", "zip", "blosc"] = "none") -> Any:
        """Write this grid and those that follow it, and return `path`. A failure leaves any old file as it was."""
        files.write_file(path, files.split(host_copy(self._data)), codec)
        return path

    # ---- What it holds ----

    def array(self) -> Array:
        """Return the bytes of this grid and of those that follow it, without a copy."""
        return self._data

    @property
    def dtype(self) -> Any:
        """The type of the values, or None for an index grid."""
        return self._grid.type.dtype

    @property
    def is_index(self) -> bool:
        return self._grid.type.is_index

    @property
    def is_rebuildable(self) -> bool:
        return self.get_rebuild_info().kind is not None

    def get_rebuild_info(self) -> volume_recipe.RebuildInfo:
        return self._recipe.capacity if self._recipe else self.RebuildInfo()

    def get_active_stats(self) -> ActiveStats:
        """Return the numbers of voxels and nodes that there are now, whatever the room for rebuilds."""
        grid = self._grid
        return self.ActiveStats(grid.voxel_count, *(len(grid.corners[level]) for level in (LEAF, LOWER, UPPER)))

    def get_grid_info(self) -> GridInfo:
        header = self._grid.header
        return self.GridInfo(
            name=text_of(header["name"]),
            size_in_bytes=int(header["size"]),
            grid_index=int(header["index"]),
            grid_count=int(header["count"]),
            type_str=self._grid.type.name,
            translation=vec3f(header["single"]["translation"]),
            transform_matrix=mat33f(header["single"]["matrix"]),
        )

    def get_voxel_size(self) -> tuple[float, float, float]:
        """Return the diagonal of a voxel, in world space."""
        return tuple(self._grid.header["voxel_size"].tolist())

    def get_voxel_count(self) -> int:
        """Return the number of voxels that have an index, or the most that a rebuild may make."""
        return self.get_rebuild_info().max_voxel_count or self._grid.voxel_count

    def get_tile_count(self) -> int:
        """Return the number of tiles of 8 x 8 x 8 voxels, or the most that a rebuild may make."""
        return self.get_rebuild_info().max_leaf_node_count or len(self._grid.corners[LEAF])

    def get_voxels(self, out: Any = None) -> Any:
        """Return `get_voxel_count()` rows: the coordinates of the voxels in the order of their indices, then zeros."""
        return self._coordinates(self._grid.voxels(), self.get_voxel_count(), out)

    def get_tiles(self, out: Any = None) -> Any:
        """Return `get_tile_count()` rows: the coordinates of the first voxel of each tile, then zeros."""
        return self._coordinates(self._grid.corners[LEAF], self.get_tile_count(), out)

    def _coordinates(self, found: np.ndarray, count: int, out: Any) -> Any:
        padded = np.pad(found, ((0, count - len(found)), (0, 0)))
        if out is None:
            return Array(padded, device=self.device)
        target = as_array(out, ArrayType(Any, Any), True, "`out`")
        rows = target.view(int32) if target.dtype is vec3i else target
        if rows.dtype is not int32 or rows.shape[1:] != (3,):
            raise TypeError(f"`out` must hold vec3i, or rows of three int32, not {target!r}")
        if len(rows) < count:
            raise ValueError(f"`out` must have at least {count:,} rows, not {len(rows):,}")
        rows[:count].assign(padded)
        return out

    # ---- Feature arrays ----

    def get_feature_array_count(self) -> int:
        """Return the number of arrays that are stored after the tree, which NanoVDB calls blind data."""
        return len(self._grid.features)

    def _feature(self, index: int) -> Feature:
        if not 0 <= operator.index(index) < (count := self.get_feature_array_count()):
            raise IndexError(f"there is no feature array {index}: the Volume has {count}")
        return self._grid.features[index]

    def get_feature_array_info(self, feature_index: int) -> FeatureArrayInfo:
        found = self._feature(feature_index)
        address = self._data._address + found.offset
        return self.FeatureArrayInfo(found.name, address, found.value_size, found.count, found.type.name)

    def feature_array(self, feature_index: int, dtype: Any = None) -> Array:
        """Return a view of a feature array. `dtype` defaults to the stored type, or to uint8 if that is unknown."""
        found = self._feature(feature_index)
        dtype = (found.type.dtype or uint8) if dtype is None else element_type(dtype)
        if has_pointers(dtype):
            raise TypeError(f"a feature array cannot hold {type_name(dtype)}, which has array fields")
        count, rest = divmod(size := found.count * found.value_size, dtype._size_)
        if rest:
            raise TypeError(f"the {size:,} bytes of feature array {feature_index} are not whole {type_name(dtype)}s")
        return _part(self._data, dtype, found.offset, count)


def _part(whole: Array, dtype: Any, offset: int, count: int) -> Array:
    """A view of other elements, with no gradient."""
    return Array._alias(dtype, (count,), (dtype._size_,), whole._address + offset, whole, whole.writable)


def _refuse_capture(device: DeviceLike) -> None:
    refuse_capture(get_device(device), "Volume", "the launches that use it")
