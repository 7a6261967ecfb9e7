"""Lays out a new grid around a set of voxels or leaves."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.grid import check_size, count_bits, unpack_bits
from treadle.geometry.nanovdb.layout import GRID, LEAF, LOWER, TREE, UPPER, GridType, Level

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Topology:
    """The leaves of a grid in the order in which they are stored, with a mask of the active voxels of each."""

    corners: np.ndarray
    active: np.ndarray

    @classmethod
    def of_leaves(cls, voxels: np.ndarray) -> "Topology":
        """The leaves that hold `voxels`, wholly active."""
        corners, _ = _group(voxels)
        return cls(corners, np.full((len(corners), 64), 255, np.uint8))

    @classmethod
    def of_voxels(cls, voxels: np.ndarray) -> "Topology":
        corners, leaves = _group(voxels)
        slots, active = LEAF.slot_of(voxels), np.zeros(len(corners) * 64, np.uint8)
        np.bitwise_or.at(active, leaves * 64 + (slots >> 3), (1 << (slots & 7)).astype(np.uint8))
        return cls(corners, active.reshape(-1, 64))

    def counts(self) -> tuple[int, int, int, int]:
        """The numbers of active voxels, leaves, lower nodes and upper nodes."""
        lowers, uppers = (len(_first_children(self.corners, level)) for level in (LOWER, UPPER))
        return int(count_bits(self.active, "<u8").sum()), len(self.corners), lowers, uppers


def _group(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the leaves that hold `voxels`, depth first, and the number of each voxel's leaf."""
    if len(voxels):
        blocks = [axis >> 3 for axis in voxels.T]
        first, shape = [axis.min() for axis in blocks], [int(np.ptp(axis)) + 1 for axis in blocks]
        if math.prod(shape) <= 4 * len(voxels):  # Marking the leaves in a box leaves much less to sort.
            places = np.ravel_multi_index([axis - low for axis, low in zip(blocks, first, strict=True)], shape)
            numbers = np.bincount(places, minlength=math.prod(shape))
            corners, numbers[numbers > 0] = _sort((np.argwhere(numbers.reshape(shape)) + first) << 3)
            return corners, numbers[places]
    return _sort(voxels)


def _sort(voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, y, z = ((voxels >> layout.ROOT_SHIFT).astype(np.int64) + 2**19).T
    _, uppers = np.unique(x << 40 | y << 20 | z, return_inverse=True)
    paths = (uppers * UPPER.slots + UPPER.slot_of(voxels)) * LOWER.slots + LOWER.slot_of(voxels)
    distinct, leaves = np.unique(paths, return_inverse=True)
    corners = np.empty((len(distinct), 3), np.int32)
    corners[leaves] = voxels
    return corners & ~7, leaves


def _first_children(corners: np.ndarray, level: Level) -> np.ndarray:
    """Where in `corners` each node of `level` begins."""
    parents = corners >> (level.shift + level.bits)
    return np.flatnonzero(np.concatenate([[len(corners) > 0], (parents[1:] != parents[:-1]).any(axis=1)]))


def build_grid(
    topology: Topology,
    type_: GridType,
    background: Any,
    matrix: np.ndarray,
    translation: np.ndarray,
    values: Any = None,
) -> np.ndarray:
    """The bytes of a grid. `values` has a row for each leaf, and defaults to the background."""
    voxel_count, leaf_count, lower_count, upper_count = topology.counts()
    runs = [
        (GRID, 1),
        (TREE, 1),
        (type_.root, 1),
        (type_.root_tile, upper_count),
        (type_.nodes[UPPER], upper_count),
        (type_.nodes[LOWER], lower_count),
        (type_.nodes[LEAF], leaf_count),
    ]
    starts = [0, *itertools.accumulate(record.itemsize * count for record, count in runs)]
    _, tree_at, root_at, _, uppers_at, lowers_at, leaves_at, size = starts
    check_size(size)
    data = np.zeros(size, np.uint8)
    header, tree, root, tiles, uppers, lowers, leaves = (
        data[start:end].view(record) for (record, _), (start, end) in zip(runs, itertools.pairwise(starts), strict=True)
    )

    bounds = _fill_leaves(leaves, topology, type_, background if values is None else values)
    bounds = _fill_branches(lowers, LOWER, background, bounds, leaves_at - lowers_at, leaves.itemsize)
    bounds = _fill_branches(uppers, UPPER, background, bounds, lowers_at - uppers_at, lowers.itemsize)
    tiles["key"] = layout.root_key(bounds[:, 0])
    tiles["child"] = uppers_at - root_at + np.arange(upper_count) * uppers.itemsize
    root["bounds"] = bounds[:, 0].min(axis=0, initial=_INT32.max), bounds[:, 1].max(axis=0, initial=_INT32.min)
    root["tile_count"], root["background"] = upper_count, background
    tree["offsets"] = [at - tree_at for at in (leaves_at, lowers_at, uppers_at, root_at)]
    tree["counts"], tree["active_voxels"] = (leaf_count, lower_count, upper_count), voxel_count

    header["magic"], header["version"], header["checksum"] = layout.MAGIC, layout.VERSION, layout.NO_CHECKSUM
    header["flags"], header["type"] = layout.HAS_BOUNDS | layout.IS_BREADTH_FIRST, type_.code
    header["count"], header["size"], header["features_at"] = 1, size, size
    if type_.is_index:
        header["grid_class"], header["index_count"] = layout.INDEX_CLASS, voxel_count + 1
    for transform in (header["single"], header["double"]):
        transform["matrix"], transform["inverse"] = matrix, np.linalg.inv(matrix)
        transform["translation"], transform["taper"] = translation, 1
    header["voxel_size"] = matrix.sum(axis=1)
    if leaf_count:
        box = np.array(list(itertools.product(*(root["bounds"][0] + [[0], [1]]).T))) @ matrix.T + translation
        header["world_bounds"] = box.min(axis=0), box.max(axis=0)
    return data


def _fill_leaves(leaves: np.ndarray, topology: Topology, type_: GridType, values: Any) -> np.ndarray:
    """Returns the bounds of the active voxels of each leaf."""
    planes = topology.active.view("<u8")  # a word for each x, with a byte for each y and a bit for each z
    rows = np.bitwise_or.reduce(planes, axis=1)[:, None].view(np.uint8)
    occupied = np.stack([planes != 0, rows != 0, unpack_bits(np.bitwise_or.reduce(rows, axis=1)[:, None])], axis=1)
    low, high = occupied.argmax(axis=-1), 7 - occupied[..., ::-1].argmax(axis=-1)
    leaves["low"], leaves["extent"], leaves["flags"] = topology.corners + low, high - low, layout.HAS_BOUNDS
    leaves["active"] = topology.active
    if type_.is_index:
        running = count_bits(topology.active, "<u8").cumsum(axis=1, dtype=np.uint64)
        leaves["first_index"] = 1 + running[:, -1].cumsum() - running[:, -1]
        leaves["running_counts"] = (running[:, :-1] << np.arange(0, 63, 9, dtype=np.uint64)).sum(axis=1)
    else:
        leaves["values"] = values
    return (topology.corners[:, None] + np.stack([low, high], axis=1)).astype(np.int32)


def _fill_branches(
    nodes: np.ndarray, level: Level, background: Any, child_bounds: np.ndarray, distance: int, child_size: int
) -> np.ndarray:
    """`distance` is from the first node to the first child, in bytes. Returns the bounds of each node."""
    low, high = child_bounds[:, 0], child_bounds[:, 1]
    firsts, children, slots = _first_children(low, level), np.arange(len(low)), level.slot_of(low)
    parents = np.searchsorted(firsts, children, side="right") - 1
    nodes["slots"]["value"] = background
    nodes["slots"]["child"][parents, slots] = distance + children * child_size - parents * nodes.itemsize
    np.bitwise_or.at(nodes["has_child"], (parents, slots >> 3), (1 << (slots & 7)).astype(np.uint8))
    nodes["bounds"] = np.stack([np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)], axis=1)
    return nodes["bounds"]
