"""Checks the bytes of a grid, and reads its tree into plain tables."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.layout import GRID, LEAF, LEAF_VOXELS, LOWER, TREE, UPPER, GridType, Level, offset_of

_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_STATISTICS = 4  # indices that each node of an index grid may spend on them


@dataclass(frozen=True)
class Feature:
    """An array that is stored after the tree."""

    name: str
    offset: int
    value_size: int
    count: int
    type: GridType


@dataclass(frozen=True)
class Grid:
    """What a checked grid holds, apart from its values. It shares no memory with the grid's bytes.

    A *link* is the number of a child if it is not negative, and else `~word`, where `4 * word` is the offset of a
    tile's value. Tiles that equal the background, and all tiles of an index grid, have the link `background`.
    """

    header: Any  # a GRID
    type: GridType
    background: int
    root_corners: np.ndarray
    root_links: np.ndarray
    links: dict[Level, np.ndarray]  # a row for each node
    corners: dict[Level, np.ndarray]  # the first voxel of each node
    leaves_at: int
    indexed: np.ndarray  # for each leaf, a bit for each voxel that has an index, in uint32 words
    first_indices: np.ndarray  # of each of those words
    voxel_count: int
    features: tuple[Feature, ...]

    def voxels(self) -> np.ndarray:
        """The coordinates of the voxel that has each index."""
        is_indexed = unpack_bits(self.indexed.view(np.uint8))
        counts = is_indexed.sum(axis=1)
        slots = np.broadcast_to(np.arange(LEAF_VOXELS, dtype=np.int16), is_indexed.shape)[is_indexed]
        stored = np.repeat(self.corners[LEAF], counts, axis=0)
        stored += LEAF.corner_of(np.arange(LEAF_VOXELS)).astype(np.int8).take(slots, axis=0)
        if not (skipped := self.first_indices[:, 0] - (np.cumsum(counts) - counts)).any():
            return stored
        found = np.zeros((self.voxel_count, 3), np.int32)
        found[np.arange(len(stored)) + np.repeat(skipped, counts)] = stored
        return found


def corrupt(reason: str) -> ValueError:
    return ValueError(f"corrupt NanoVDB grid: {reason}")


def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def unpack_bits(masks: np.ndarray) -> np.ndarray:
    return np.unpackbits(masks, axis=-1, bitorder="little").view(bool)


def count_bits(masks: np.ndarray, word: str) -> np.ndarray:
    """The set bits in each `word` of some rows of bytes."""
    counts = _BITS_IN_BYTE.take(masks).view(word)
    ones = np.ones(counts.itemsize, np.uint8).view(word)
    return counts * ones >> 8 * (counts.itemsize - 1)  # The highest byte of the product is the sum of all.


def places_of(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the true entries. Where those are few, it is ten times as fast as `np.nonzero`."""
    return np.divmod(np.flatnonzero(chosen), chosen.shape[1])


def is_known(version: int) -> bool:
    return version >> 21 == layout.MAJOR_VERSION


def check_version(version: int) -> None:
    if not is_known(version):
        raise ValueError(f"NanoVDB version {version >> 21} is not supported, only version {layout.MAJOR_VERSION}")


def check_size(size: int) -> None:
    if size > layout.MAX_GRID_BYTES:
        raise ValueError(f"a grid of {size:,} bytes is too large: it must be under 8 GiB")


def check_memory(size: int) -> None:
    """A small file can unpack to any size, and the system would sooner end the process than refuse it memory."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 2 * size > memory:  # Loading makes one copy.
        raise ValueError(f"the NanoVDB file is too large: it unpacks to {size:,} bytes, and there are {memory:,}")


def read_header(data: np.ndarray) -> Any:
    """A copy of the GRID at the start of `data`, which need not hold the rest."""
    if len(data) < layout.HEADER_BYTES:
        raise corrupt(f"its header needs {layout.HEADER_BYTES} bytes, but there are only {len(data)}")
    header = data[: GRID.itemsize].copy().view(GRID)[0]
    if header["magic"] not in (layout.MAGIC, layout.GRID_MAGIC):
        raise ValueError(f"this is not a NanoVDB grid: it starts with {data[:8].tobytes()!r}")
    check_version(int(header["version"]))
    size = int(header["size"])
    check_size(size)
    if size < layout.HEADER_BYTES or size % 8:
        raise corrupt(f"its size cannot be {size} bytes")
    if header["index"] >= header["count"]:
        raise corrupt(f"it claims to be number {header['index']} of {header['count']} grids")
    return header


def whole_grid(data: np.ndarray) -> np.ndarray:
    """The bytes of the first grid in `data`."""
    if (size := int(read_header(data)["size"])) > len(data):
        raise corrupt(f"it has {size:,} bytes, but only {len(data):,} are there")
    return data[:size]


def read_grid(data: np.ndarray) -> Grid:
    """The first grid in `data`, or a ValueError that says what is wrong with it."""
    header, parts = read_header(data), Parts(whole_grid(data))
    type_ = layout.type_with_code(int(header["type"]))
    if not type_.is_supported:
        supported = ", ".join(each.name for each in layout.TYPES if each.is_supported)
        raise ValueError(f"grids of NanoVDB type {header['type']} ({type_.name}) are not supported, only {supported}")
    for precision in ("single", "double"):
        if not all(np.isfinite(header[precision][part]).all() for part in ("matrix", "inverse", "translation")):
            raise corrupt("its transform is not finite")

    parts.take("header", 0, GRID, 1)
    tree = parts.take("tree header", GRID.itemsize, TREE, 1)[0].copy()
    *starts, root_at = (GRID.itemsize + int(offset) for offset in tree["offsets"])
    runs = {
        level: _Run(level, at, parts.take(f"{level.name} nodes", at, type_.nodes[level], int(count)))
        for level, at, count in zip((LEAF, LOWER, UPPER), starts, tree["counts"], strict=True)
    }
    root = parts.take("root", root_at, type_.root, 1)
    tiles_at = root_at + type_.root.itemsize
    tiles = parts.take("root tiles", tiles_at, type_.root_tile, int(root["tile_count"][0])).copy()
    features = _features(parts, header)
    parts.check_apart()

    linker = _Linker(type_, root_at + offset_of(type_.root, "background"), root["background"][0])
    root_corners, root_links, upper_corners = linker.of_root(root_at, tiles_at, tiles, runs[UPPER])
    upper_links, lower_corners = linker.of_branches(runs[UPPER], upper_corners, runs[LOWER])
    lower_links, leaf_corners = linker.of_branches(runs[LOWER], lower_corners, runs[LEAF])
    indexed, first_indices, voxel_count = _indices(type_, runs, len(tiles))
    return Grid(
        header=header,
        type=type_,
        background=linker.background,
        root_corners=root_corners,
        root_links=root_links,
        links={UPPER: upper_links, LOWER: lower_links},
        corners={UPPER: upper_corners, LOWER: lower_corners, LEAF: leaf_corners},
        leaves_at=runs[LEAF].at if len(leaf_corners) else 0,
        indexed=indexed,
        first_indices=first_indices,
        voxel_count=voxel_count,
        features=features,
    )


class Parts:
    """Hands out runs of records that lie inside the grid."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.taken: list[tuple[int, int, str]] = []

    def take(self, what: str, at: int, record: np.dtype, count: int) -> np.ndarray:
        if count == 0:
            return np.zeros(0, record)
        end = at + count * record.itemsize
        if at < 0 or end > len(self.data):
            raise corrupt(f"bytes {at:,} to {end:,}, for its {what}, are outside its {len(self.data):,} bytes")
        if at % 8:
            raise corrupt(f"the offset {at:,} of its {what} is not aligned")
        self.taken.append((at, end, what))
        return self.data[at:end].view(record)

    def check_apart(self) -> None:
        for (_, end, first), (start, _, second) in itertools.pairwise(sorted(self.taken)):
            if start < end:
                raise corrupt(f"its {first} and its {second} overlap")


@dataclass(frozen=True)
class _Run:
    level: Level
    at: int
    nodes: np.ndarray

    def adopt(self, offsets: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the nodes at `offsets`, which must name each once, and `corners` in the nodes' order."""
        count, name = len(self.nodes), self.level.name
        if len(offsets) != count:
            raise corrupt(f"it has {count:,} {name} nodes, but {len(offsets):,} links to them")
        numbers, rest = np.divmod(offsets - (self.at if count else 0), self.nodes.itemsize)
        if rest.any() or (numbers < 0).any() or (numbers >= count).any():
            raise corrupt(f"a link leads outside its {name} nodes")
        if (np.bincount(numbers, minlength=count) != 1).any():
            raise corrupt(f"one of its {name} nodes has two parents")
        ordered = np.empty_like(corners)
        ordered[numbers] = corners
        return numbers, ordered


class _Linker:
    def __init__(self, type_: GridType, background_at: int, background: np.ndarray) -> None:
        self.type = type_
        self.background = ~(background_at // 4)
        self.bits = f"u{type_.value.base.itemsize}"  # so that NaN equals itself, and 0.0 differs from -0.0
        self.background_bits = np.array(background).view(self.bits)

    def _differ(self, values: np.ndarray) -> np.ndarray:
        differ = values.view(self.bits) != self.background_bits
        return (differ.any(axis=-1) if self.type.value.shape else differ) & (not self.type.is_index)

    def of_root(self, root_at: int, at: int, tiles: np.ndarray, children: _Run) -> tuple[np.ndarray, ...]:
        corners = layout.corner_of_key(tiles["key"])
        if (layout.root_key(corners) != tiles["key"]).any() or len(np.unique(tiles["key"])) < len(tiles):
            raise corrupt("a key in its root is out of range, or is repeated")
        offsets = at + offset_of(tiles.dtype, "value") + np.arange(len(tiles)) * tiles.itemsize
        links = np.where(self._differ(tiles["value"]), ~(offsets // 4), self.background).astype(np.int32)
        has_child = tiles["child"] != 0
        links[has_child], child_corners = children.adopt(root_at + tiles["child"][has_child], corners[has_child])
        return corners, links, child_corners

    def of_branches(self, run: _Run, corners: np.ndarray, children: _Run) -> tuple[np.ndarray, np.ndarray]:
        nodes, table, start = run.nodes, run.nodes["slots"], run.at if len(run.nodes) else 0
        has_child = unpack_bits(nodes["has_child"])
        links = np.full(has_child.shape, self.background, np.int32)
        rows, slots = places_of(self._differ(table["value"]) & ~has_child)
        offsets = start + rows * nodes.itemsize + offset_of(nodes.dtype, "slots") + slots * table.itemsize
        links[rows, slots] = ~(offsets // 4)
        rows, slots = places_of(has_child)
        offsets = start + rows * nodes.itemsize + table["child"][rows, slots]
        links[rows, slots], child_corners = children.adopt(offsets, corners[rows] + run.level.corner_of(slots))
        return links, child_corners


def _indices(type_: GridType, runs: dict[Level, _Run], root_tiles: int) -> tuple[np.ndarray, np.ndarray, int]:
    leaves = runs[LEAF].nodes
    shape = (len(leaves), LEAF_VOXELS // 32)
    if type_.indexes_only_active:
        masks = np.array(leaves["active"])
        counts = count_bits(masks, "<u4").astype(np.int64)
    else:
        masks, counts = np.full((len(leaves), 64), 255, np.uint8), np.full(shape, 32)
    totals = counts.sum(axis=1)
    if type_.is_index:
        # The stored indices start at 1, after the background's.
        firsts = np.where(totals > 0, leaves["first_index"].astype(np.int64) - 1, 0)
        most = root_tiles + _STATISTICS + sum(len(run.nodes) * (run.level.slots + _STATISTICS) for run in runs.values())
        order = np.flatnonzero(totals)[np.argsort(firsts[totals > 0])]
        if (firsts < 0).any() or (firsts > most).any() or (np.diff(firsts[order]) < totals[order][:-1]).any():
            raise corrupt("the indices of its leaves overlap, or are out of range")
    else:
        firsts = np.arange(len(leaves)) * LEAF_VOXELS
    if (voxel_count := int((firsts + totals).max(initial=0))) >= 2**31:
        raise ValueError(f"a grid of {voxel_count:,} voxels is too large: their indices must fit in an int32")
    return masks.view("<u4"), (firsts[:, None] + counts.cumsum(axis=1) - counts).astype(np.int32), voxel_count


def _features(parts: Parts, header: Any) -> tuple[Feature, ...]:
    table_at, found = int(header["features_at"]), []
    entries = parts.take("feature table", table_at, layout.FEATURE, int(header["feature_count"]))
    for number, entry in enumerate(entries):
        type_, at, count = layout.type_with_code(int(entry["type"])), int(entry["at"]), int(entry["count"])
        if header["version"] >= layout.FIRST_VERSION_WITH_VALUE_SIZES:
            at, value_size = table_at + number * entries.itemsize + at, int(entry["value_size"])
        else:
            value_size = type_.dtype._size_ if type_.dtype else 1
        if value_size == 0 and count > 0:
            raise corrupt(f"the values of feature array {number} have no size")
        parts.take(f"feature array {number}", at, np.dtype(np.uint8), count * value_size)
        found.append(Feature(text_of(entry["name"]), at if count else 0, value_size, count, type_))
    return tuple(found)
