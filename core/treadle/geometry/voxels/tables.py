"""How kernels find a voxel.

They do not follow the offsets in a NanoVDB grid, which the user can write over, but private tables of the links that
were checked when the volume was made. Only values come from the grid itself, so no access here needs a check.

Where it is no larger than the grid, a *directory* has a link for each block of 8 x 8 x 8 voxels in the box that holds
anything, and one load finds a leaf. Other grids keep the three levels of the tree.
"""

import math
from typing import Any

import numpy as np

from treadle.frontend.arrays import Array
from treadle.frontend.context import Context
from treadle.frontend.function import intrinsic
from treadle.frontend.literals import settle
from treadle.frontend.places import Memory
from treadle.frontend.values import Typed
from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.grid import Grid, places_of
from treadle.geometry.nanovdb.layout import LEAF, LOWER, ROOT_SHIFT, UPPER
from treadle.ir.nodes import const
from treadle.ir.scalars import I64, U32
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.stdlib.language import where
from treadle.stdlib.scalar import clamp
from treadle.stdlib.toolkit import Static, helper, known, primitive, rare
from treadle.types.aliases import mat33d, mat33f, vec2i, vec3d, vec3f, vec3i
from treadle.types.numbers import int32, uint8, uint32, uint64
from treadle.types.structs import struct

_SMALL_DIRECTORY = 2**20  # links; it is kept whatever the size of the grid


@struct
class _Tree:
    background: int32
    root_count: int32
    root_keys: array[uint64]  # sorted
    root_links: array[int32]
    upper_links: array[int32]
    lower_links: array[int32]


@struct
class VolumeRecord:
    grid: array[uint8]
    type: int32
    values_at: int32  # of the first leaf, in words
    voxel_count: int32
    indices: array[vec2i]  # for each 32 voxels, which of them have an index, and the first index

    has_directory: bool
    directory: array[int32]
    first_block: vec3i
    block_counts: vec3i
    tree: _Tree  # if there is no directory

    matrix: mat33f
    inverse: mat33f
    translation: vec3f
    matrix64: mat33d
    inverse64: mat33d
    translation64: vec3d


def make_record(grid: Grid, data: array) -> Any:
    """The record of `grid`, whose bytes are `data`."""

    def upload(values: np.ndarray, dtype: Any = int32) -> array:
        """A miss reads the first entry and ignores it, so there is always one."""
        entries = values.reshape(-1, *dtype._shape_)
        return array(entries, dtype, device=data.device) if len(entries) else zeros(1, dtype, data.device)

    record: Any = VolumeRecord()
    record.grid, record.type = data, grid.type.code
    if not grid.type.is_index:
        record.values_at = (grid.leaves_at + layout.offset_of(grid.type.nodes[LEAF], "values")) // 4
    record.voxel_count = grid.voxel_count
    record.indices = upload(np.stack([grid.indexed.view(np.int32), grid.first_indices], axis=-1), vec2i)
    for suffix, transform in (("", grid.header["single"]), ("64", grid.header["double"])):
        for part in ("matrix", "inverse", "translation"):
            setattr(record, part + suffix, transform[part])
    if found := _directory(grid):
        record.has_directory, record.first_block, record.block_counts = True, found[0], found[1].shape
        record.directory = upload(found[1])
    else:
        keys = layout.root_key(grid.root_corners)
        order = np.argsort(keys)
        tree = record.tree
        tree.background, tree.root_count = grid.background, len(keys)
        tree.root_keys, tree.root_links = upload(keys[order], uint64), upload(grid.root_links[order])
        tree.upper_links, tree.lower_links = upload(grid.links[UPPER]), upload(grid.links[LOWER])
    return record


def _directory(grid: Grid) -> tuple[np.ndarray, np.ndarray] | None:
    """The first block and the links of a directory, unless it is too large. Its outer two layers are background."""
    is_tile = (grid.root_links < 0) & (grid.root_links != grid.background)
    cubes = [(grid.root_corners[is_tile] >> 3, 2 ** (ROOT_SHIFT - 3), grid.root_links[is_tile])]
    for level in (UPPER, LOWER):
        links = grid.links[level]
        nodes, slots = places_of((links != grid.background) & ((links < 0) | (level is LOWER)))
        corners = grid.corners[level][nodes] + level.corner_of(slots)
        cubes.append((corners >> 3, 2 ** (level.shift - 3), links[nodes, slots]))
    ends = [end for blocks, width, _ in cubes if len(blocks) for end in (blocks.min(0), blocks.max(0) + width - 1)]
    first, last = (np.min(ends, axis=0) - 2, np.max(ends, axis=0) + 2) if ends else np.indices((2, 3))[0]
    shape = (last - first + 1).tolist()
    if math.prod(shape) > max(_SMALL_DIRECTORY, int(grid.header["size"]) // 4):
        return None
    directory = np.full(shape, grid.background, np.int32)
    for blocks, width, links in cubes:
        if width == 1:
            directory[*(blocks - first).T] = links
        else:
            for block, link in zip(blocks - first, links, strict=True):
                directory[*(slice(start, start + width) for start in block)] = link
    return first, directory


# ---- In kernels ----


def _place(ctx: Context, table: Typed, position: Any, step: int, dtype: Any) -> Memory:
    whole = Array.of(table, "the volume's grid")
    unsigned = ctx.builder.cast(settle(position).leaf, U32)  # which widens for free
    pointer = ctx.builder.pure("offset", whole.data, unsigned, const(I64, step))
    return Memory(dtype, pointer, tuple(offset for _, offset in dtype._leaves_), whole.writable, whole.name)


@intrinsic
def _entry(ctx: Context, table: Any, index: Any) -> Any:
    """`table[index]`, unchecked."""
    return _place(ctx, table, index, table.type.dtype._size_, table.type.dtype).read(ctx)


@intrinsic
def _load(ctx: Context, table: Any, word: Any, dtype: Any) -> Any:
    return _place(ctx, table, word, 4, dtype).read(ctx)


@intrinsic
def _store(ctx: Context, grid: Any, word: Any, value: Any) -> None:
    _place(ctx, grid, word, 4, value.type).write(ctx, value)


@helper
def slot_in_leaf(i: int, j: int, k: int) -> int:
    return (i & 7) << 6 | (j & 7) << 3 | k & 7


@helper
def _slot(i: int, j: int, k: int, node: int, bits: Static[int], shift: Static[int]) -> int:
    for coordinate in (i, j, k):
        node = node << bits | (coordinate >> shift) & (2**bits - 1)
    return node


@rare
def _lower_node(tree: _Tree, i: int, j: int, k: int) -> int:
    """The link to the lower node that holds a voxel, or to a tile."""
    x, y, z = [uint64(uint32(each) >> ROOT_SHIFT) for each in (i, j, k)]
    key = x << 42 | y << 21 | z
    first, count = int32(0), tree.root_count
    while count > 1:
        half = count >> 1
        first = where(_entry(tree.root_keys, first + half) <= key, first + half, first)
        count -= half
    link = where(_entry(tree.root_keys, first) == key, _entry(tree.root_links, first), tree.background)
    if link >= 0:
        link = _entry(tree.upper_links, _slot(i, j, k, link, UPPER.bits, UPPER.shift))
    return link


@helper
def _descend(tree: _Tree, node: int, i: int, j: int, k: int) -> int:
    link = _entry(tree.lower_links, where(node < 0, 0, _slot(i, j, k, node, LOWER.bits, LOWER.shift)))
    return where(node < 0, node, link)


@helper
def _block(volume: VolumeRecord, coordinate: int, axis: Static[int]) -> int:
    """This axis's part of a place in the directory. It avoids the last layer, so that another link follows."""
    block = clamp((coordinate >> 3) - volume.first_block[axis], 0, volume.block_counts[axis] - 2)
    for later in range(axis + 1, 3):
        block *= volume.block_counts[later]
    return block


@helper
def link_at(volume: VolumeRecord, i: int, j: int, k: int) -> int:
    if volume.has_directory:
        return _entry(volume.directory, _block(volume, i, 0) + _block(volume, j, 1) + _block(volume, k, 2))
    return _descend(volume.tree, _lower_node(volume.tree, i, j, k), i, j, k)


@rare
def _walk_around(tree: _Tree, i: int, j: int, k: int) -> Any:
    """Nearly all cells lie in one lower node, and need one walk from the root."""
    corners = [(i + (n >> 2), j + (n >> 1 & 1), k + (n & 1)) for n in range(8)]
    nodes: Any = (_lower_node(tree, i, j, k),)
    for coordinate in (k, j, i):
        beyond = nodes
        if (coordinate + 1) & (2**UPPER.shift - 1) == 0:
            beyond = [_lower_node(tree, *corner) for corner in corners[len(nodes) : 2 * len(nodes)]]
        nodes = (*nodes, *beyond)
    return [_descend(tree, nodes[n], *corners[n]) for n in range(8)]


@helper
def links_around(volume: VolumeRecord, i: int, j: int, k: int) -> Any:
    """The links of the corners of the cell that starts at a voxel. Corner `n` is `n >> 2, n >> 1 & 1, n & 1` on."""
    if volume.has_directory:
        xs, ys = [[_block(volume, (i, j)[axis] + step, axis) for step in range(2)] for axis in range(2)]
        pairs = [_load(volume.directory, xs[n >> 1] + ys[n & 1] + _block(volume, k, 2), vec2i) for n in range(4)]
        return [where(k & 7 == 7, pairs[n >> 1][n & 1], pairs[n >> 1][0]) for n in range(8)]
    return _walk_around(volume.tree, i, j, k)


def _words(dtype: Any) -> tuple[int, int]:
    """The sizes of a leaf and of a value."""
    return layout.VALUE_TYPES[dtype].nodes[LEAF].itemsize // 4, dtype._size_ // 4


@helper
def _word_in_leaf(volume: VolumeRecord, leaf: int, slot: int, dtype: Any) -> int:
    leaf_words, value_words = known(_words, dtype)
    return volume.values_at + leaf * leaf_words + slot * value_words


@helper
def value_at(volume: VolumeRecord, link: int, slot: int, dtype: Any) -> Any:
    """`dtype` must be the grid's."""
    return _load(volume.grid, where(link < 0, ~link, _word_in_leaf(volume, link, slot, dtype)), dtype)


@helper
def store_at(volume: VolumeRecord, link: int, slot: int, value: Any) -> None:
    """The type of `value` must be the grid's."""
    if link >= 0:
        _store(volume.grid, _word_in_leaf(volume, link, slot, type(value)), value)


@helper
def index_at(volume: VolumeRecord, link: int, slot: int) -> int:
    mask, first = _entry(volume.indices, where(link < 0, 0, link << 4 | slot >> 5))
    bit = 1 << (slot & 31)
    return where((link >= 0) & (mask & bit != 0), first + primitive("popcount", mask & (bit - 1)), -1)
