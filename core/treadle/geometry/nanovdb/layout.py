"""The records of NanoVDB version 32, as NumPy dtypes.

A grid is one block of memory: a header, a root with a table of tiles, then the upper nodes, the lower nodes and the
leaves, each kind in one run. A slot of the root or of a node holds either a child or a *tile*, which is one value for
all the voxels that the child would cover.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.caching import cached_property
from treadle.types import aliases, numbers

# Older releases mark grids and files alike with the first, and every release reads it.
MAGIC, GRID_MAGIC, FILE_MAGIC = b"NanoVDB0", b"NanoVDB1", b"NanoVDB2"
MAJOR_VERSION = 32
VERSION = MAJOR_VERSION << 21 | 6 << 10
FIRST_VERSION_WITH_VALUE_SIZES = MAJOR_VERSION << 21 | 5 << 10
NO_CHECKSUM = 2**64 - 1
HAS_BOUNDS, IS_BREADTH_FIRST = 2, 32
INDEX_CLASS = 8
ALIGNMENT = 32
MAX_GRID_BYTES = 2**33 - ALIGNMENT  # Kernels count four-byte words in an int32.
LEAF_VOXELS = 512


@dataclass(frozen=True)
class Level:
    """A kind of node. It has `2**bits` slots along each axis, and each of them is `2**shift` voxels wide."""

    name: str
    bits: int
    shift: int

    @property
    def slots(self) -> int:
        return 8**self.bits

    def slot_of(self, voxels: np.ndarray) -> np.ndarray:
        x, y, z = ((voxels >> self.shift) & (2**self.bits - 1)).T
        return (x << self.bits | y) << self.bits | z

    def corner_of(self, slots: np.ndarray) -> np.ndarray:
        """The first voxel of each slot, from the first voxel of its node."""
        axes = np.stack([slots >> 2 * self.bits, slots >> self.bits, slots], axis=-1, dtype=np.int32)
        return (axes & (2**self.bits - 1)) << self.shift


UPPER, LOWER, LEAF = Level("upper", 5, 7), Level("lower", 4, 3), Level("leaf", 3, 0)
ROOT_SHIFT = 12


def root_key(voxels: np.ndarray) -> np.ndarray:
    x, y, z = (voxels.astype(np.uint32) >> ROOT_SHIFT).astype(np.uint64).T
    return x << 42 | y << 21 | z


def corner_of_key(keys: np.ndarray) -> np.ndarray:
    axes = np.stack([keys >> 42, keys >> 21, keys], axis=-1) & (2**21 - 1)
    return (axes << ROOT_SHIFT).astype(np.uint32).view(np.int32)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def _record(*, then: tuple[str, Any] | None = None, padded_to: int = ALIGNMENT, **fields: Any) -> np.dtype:
    """A C struct. The field `then` is last, and starts at an aligned place."""
    head = np.dtype(list(fields.items()), align=True)
    members = {name: (head[name], head.fields[name][1]) for name in fields}  # type: ignore[index]
    size = aligned(head.itemsize, padded_to)
    if then:
        members[then[0]] = (np.dtype(then[1]), size)
        size += np.dtype(then[1]).itemsize
    formats, offsets = zip(*members.values(), strict=True)
    return np.dtype({"names": list(members), "formats": formats, "offsets": offsets, "itemsize": size})


def offset_of(record: np.dtype, field: str) -> int:
    return record.fields[field][1]  # type: ignore[index]


def _map(real: str) -> np.dtype:
    return _record(matrix=(real, (3, 3)), inverse=(real, (3, 3)), translation=(real, 3), taper=real, padded_to=1)


GRID = _record(
    magic="S8", checksum="<u8", version="<u4", flags="<u4", index="<u4", count="<u4", size="<u8", name="S256",
    single=_map("<f4"), double=_map("<f8"), world_bounds=("<f8", (2, 3)), voxel_size=("<f8", 3), grid_class="<u4",
    type="<u4", features_at="<i8", feature_count="<u4", index_count="<u8", spare="<u8",
)  # fmt: skip
# It follows GRID. Its offsets count from its own start, and go from the leaves up to the root, as its counts do.
TREE = _record(offsets=("<i8", 4), counts=("<u4", 3), active_tiles=("<u4", 3), active_voxels="<u8")
HEADER_BYTES = GRID.itemsize + TREE.itemsize
FEATURE = _record(at="<i8", count="<u8", value_size="<u4", semantic="<u4", data_class="<u4", type="<u4", name="S256")
# A code for each voxel follows. It stands for `least + code * quantum`, as do the statistics.
QUANTISED_LEAF = _record(
    low=("<i4", 3), extent=("u1", 3), flags="u1", active=("u1", 64), least="<f4", quantum="<f4", lowest="<u2",
    highest="<u2", mean="<u2", deviation="<u2",
)  # fmt: skip

FILE_HEADER = _record(magic="S8", version="<u4", count="<u2", codec="<u2", padded_to=1)
FILE_ENTRY = _record(
    size="<u8", stored_size="<u8", name_key="<u8", active_voxels="<u8", type="<u4", grid_class="<u4",
    world_bounds=("<f8", (2, 3)), bounds=("<i4", (2, 3)), voxel_size=("<f8", 3), name_size="<u4", counts=("<u4", 4),
    active_tiles=("<u4", 3), codec="<u2", version="<u4", padded_to=1,
)  # fmt: skip


@dataclass(frozen=True)
class GridType:
    """What a grid or a feature array holds, and the records that depend on it."""

    code: int
    name: str
    dtype: Any = None

    @property
    def is_index(self) -> bool:
        return self.name in ("Index", "OnIndex", "IndexMask", "OnIndexMask")

    @property
    def indexes_only_active(self) -> bool:
        return self.name in ("OnIndex", "OnIndexMask")

    @property
    def is_supported(self) -> bool:
        return self.is_index or (self.dtype is not None and self.dtype._scalar_._size_ >= 4)

    @cached_property
    def value(self) -> np.dtype:
        return np.dtype("<u8" if self.is_index else (self.dtype._scalar_._numpy_, self.dtype._shape_))

    @property
    def _statistics(self) -> dict[str, Any]:
        real = f"<f{self.value.base.itemsize}"
        return {"lowest": self.value, "highest": self.value, "mean": real, "deviation": real}

    @cached_property
    def root(self) -> np.dtype:
        return _record(bounds=("<i4", (2, 3)), tile_count="<u4", background=self.value, **self._statistics)

    @cached_property
    def root_tile(self) -> np.dtype:
        """`child` counts from the root, and is 0 for a tile."""
        return _record(key="<u8", child="<i8", is_active="<u4", value=self.value)

    @cached_property
    def nodes(self) -> dict[Level, np.dtype]:
        return {UPPER: self._branch(UPPER), LOWER: self._branch(LOWER), LEAF: self._leaf()}

    def _branch(self, level: Level) -> np.dtype:
        """A slot's `child` counts from its node."""
        union = {"names": ["child", "value"], "formats": ["<i8", self.value], "offsets": [0, 0]}
        slot = np.dtype(union | {"itemsize": aligned(self.value.itemsize, 8)})  # type: ignore[call-overload]
        mask = ("u1", level.slots // 8)
        return _record(
            bounds=("<i4", (2, 3)), flags="<u8", active=mask, has_child=mask, **self._statistics,
            then=("slots", (slot, level.slots)),
        )  # fmt: skip

    def _leaf(self) -> np.dtype:
        head: dict[str, Any] = {"low": ("<i4", 3), "extent": ("u1", 3), "flags": "u1", "active": ("u1", 64)}
        if not self.is_index:
            return _record(**head, **self._statistics, then=("values", (self.value, LEAF_VOXELS)))
        second_mask = ("mask", ("u1", 64)) if self.name.endswith("Mask") else None
        return _record(**head, first_index="<u8", running_counts="<u8", then=second_mask)


_NAMES_AND_DTYPES = (
    ("?", None), ("float", numbers.float32), ("double", numbers.float64), ("int16", numbers.int16),
    ("int32", numbers.int32), ("int64", numbers.int64), ("Vec3f", aliases.vec3f), ("Vec3d", aliases.vec3d),
    ("Mask", None), ("Half", numbers.float16), ("uint32", numbers.uint32), ("bool", numbers.bool), ("RGBA8", None),
    ("Float4", None), ("Float8", None), ("Float16", None), ("FloatN", None), ("Vec4f", aliases.vec4f),
    ("Vec4d", aliases.vec4d), ("Index", None), ("OnIndex", None), ("IndexMask", None), ("OnIndexMask", None),
    ("PointIndex", None), ("Vec3u8", aliases.vec3ub), ("Vec3u16", aliases.vec3us), ("uint8", numbers.uint8),
)  # fmt: skip
TYPES = tuple(GridType(code, name, dtype) for code, (name, dtype) in enumerate(_NAMES_AND_DTYPES))
VALUE_TYPES = {each.dtype: each for each in TYPES if each.is_supported and not each.is_index}
FLOAT, INDEX, ON_INDEX = TYPES[1], TYPES[19], TYPES[20]


def type_with_code(code: int) -> GridType:
    return TYPES[code if code < len(TYPES) else 0]
