"""Expands a grid of quantised floats into a grid of float32, which differs from it only in its leaves."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.grid import Parts, check_memory, check_size, corrupt, places_of, read_header, unpack_bits
from treadle.geometry.nanovdb.layout import FEATURE, FLOAT, GRID, LEAF, LEAF_VOXELS, LOWER, QUANTISED_LEAF, TREE

_BITS = {"Float4": 4, "Float8": 8, "Float16": 16, "FloatN": None}  # of a code, unless each leaf has its own number
_WIDTH_SHIFT = 5  # The flags of a FloatN leaf have the logarithm of that number from this bit up.


def is_quantised(grid: np.ndarray) -> bool:
    return layout.type_with_code(int(read_header(grid)["type"])).name in _BITS


def expanded(grid: np.ndarray) -> np.ndarray:
    """It checks only what it reads. `read_grid` checks the result like any other grid."""
    header, parts = read_header(grid), Parts(grid)
    parts.take("header", 0, GRID, 1)
    tree = parts.take("tree header", GRID.itemsize, TREE, 1)[0]
    leaves_at, lowers_at = (GRID.itemsize + int(offset) for offset in tree["offsets"][:2])
    lowers = parts.take("lower nodes", lowers_at, FLOAT.nodes[LOWER], int(tree["counts"][1]))
    end = int(header["features_at"]) if header["feature_count"] else len(grid)
    parts.take("feature table", end, FEATURE, int(header["feature_count"]))
    nodes, slots = places_of(unpack_bits(lowers["has_child"]))
    if len(nodes) == 0:
        return _retyped(grid.copy(), 0, header)
    if not layout.HEADER_BYTES <= lowers_at <= leaves_at - lowers.nbytes <= end - lowers.nbytes:
        raise corrupt("its quantised leaves do not follow its lower nodes")

    parents_at = lowers_at + nodes * lowers.itemsize
    starts, numbers = np.unique(parents_at + lowers["slots"]["child"][nodes, slots], return_inverse=True)
    growth = len(starts) * FLOAT.nodes[LEAF].itemsize - (end - leaves_at)
    check_size(len(grid) + growth)
    check_memory(len(grid) + growth)
    leaves = _leaves(grid[leaves_at:end], starts - leaves_at, _BITS[layout.TYPES[header["type"]].name])
    result = np.concatenate([grid[:leaves_at], leaves.view(np.uint8), grid[end:]])
    children = np.frombuffer(result, lowers.dtype, len(lowers), lowers_at)["slots"]["child"]
    children[nodes, slots] = leaves_at + numbers * leaves.itemsize - parents_at
    return _retyped(result, growth, header)


def _retyped(grid: np.ndarray, growth: int, old: Any) -> np.ndarray:
    header = grid[: GRID.itemsize].view(GRID)
    header["type"], header["size"], header["checksum"] = FLOAT.code, len(grid), layout.NO_CHECKSUM
    if count := int(old["feature_count"]):
        header["features_at"] += growth
        if old["version"] < layout.FIRST_VERSION_WITH_VALUE_SIZES:  # Its offsets count from the start of the grid.
            np.frombuffer(grid, FEATURE, count, int(header["features_at"][0]))["at"] += growth
    return grid


def _leaves(data: np.ndarray, starts: np.ndarray, bits: int | None) -> np.ndarray:
    """The quantised leaves at `starts`, which are sorted, as leaves of floats."""
    if starts[0] < 0 or starts[-1] > len(data) - QUANTISED_LEAF.itemsize:
        raise corrupt("a link leads outside its leaf nodes")
    heads = sliding_window_view(data, QUANTISED_LEAF.itemsize)[starts].view(QUANTISED_LEAF)[:, 0]
    widths = np.full(len(starts), bits) if bits else 1 << (heads["flags"] >> _WIDTH_SHIFT).astype(int)
    codes_at = starts + QUANTISED_LEAF.itemsize
    if widths.max() > 16 or (codes_at + widths * LEAF_VOXELS // 8 > [*starts[1:], len(data)]).any():
        raise corrupt("its quantised leaves overlap, or have too many bits")

    leaves = np.zeros(len(starts), FLOAT.nodes[LEAF])
    for field in ("low", "extent", "active"):
        leaves[field] = heads[field]
    leaves["flags"] = heads["flags"] & (2**_WIDTH_SHIFT - 1)
    for width in np.unique(widths).tolist():
        chosen = widths == width
        leaves["values"][chosen] = _codes(sliding_window_view(data, width * LEAF_VOXELS // 8)[codes_at[chosen]], width)
    with np.errstate(over="ignore", invalid="ignore"):
        leaves["values"] *= heads["quantum"][:, None]
        leaves["values"] += heads["least"][:, None]
        for field in ("lowest", "highest", "mean"):
            leaves[field] = heads[field] * heads["quantum"] + heads["least"]
        leaves["deviation"] = heads["deviation"] * heads["quantum"]
    return leaves


def _codes(packed: np.ndarray, width: int) -> np.ndarray:
    """Unpacks rows of codes, which start at the lowest bit."""
    if width == 16:
        return packed.view("<u2")
    shifts = np.arange(0, 8, width, dtype=np.uint8)
    return (packed[..., None] >> shifts & (2**width - 1)).reshape(len(packed), LEAF_VOXELS)
