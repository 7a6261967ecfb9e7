"""The wide tree under a `Bvh` or a `Mesh`: its layout, and building it on the host.

Every node has eight slots. An inner node's slots hold nodes, and a leaf's hold items. Nodes are numbered by level
from the root, with all the leaves last, so that a refit is one launch for each level.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle._native import ffi, lib
from treadle.geometry.arguments import as_count
from treadle.runtime.array import array
from treadle.runtime.creation import empty
from treadle.runtime.device import CPU, Device
from treadle.runtime.recording import paused
from treadle.runtime.status import check
from treadle.types.arrays import ArrayType
from treadle.types.composites import matrix
from treadle.types.scalars import float32, int32
from treadle.types.structs import Struct, struct

WIDTH, DEPTH = lib.TR_TREE_WIDTH, lib.TR_TREE_DEPTH
MAX_ITEMS = 2**28  # so that an int32 can number the slots, even if each leaf has one item
CONSTRUCTORS = ("sah", "median", "lbvh", "cubql")

Groups = np.ndarray | None  # an int32 for each item

# Each has a column for each slot of a node, so that one vector load reads a row.
Boxes: Any = matrix((6, WIDTH), float32)  # lower corners, then upper. An empty slot spans from inf to -inf.
Triangles: Any = matrix((9, WIDTH), float32)  # three corners, or NaN
Moments: Any = matrix((13, WIDTH), float32)  # see winding.py


@struct
class Tree(Struct):
    """Only the library writes these arrays, so searches read them unchecked."""

    links: ArrayType(int32, 2)  # type: ignore[valid-type]  # what each slot holds, or -1
    boxes: array[Boxes]
    parents: array[int32]
    inner_count: int
    groups: array[int32]  # sorted
    group_roots: array[int32]


@dataclass(frozen=True)
class Shape:
    """All of a tree that a refit leaves alone. Several trees can share it."""

    links: array
    parents: array
    groups: array | None
    group_roots: array | None
    levels: tuple[range, ...]  # of inner nodes, from the root
    leaves: range

    def tree_with(self, boxes: array) -> Tree:
        return Tree(self.links, boxes, self.parents, self.leaves.start, self.groups, self.group_roots)


class Built(NamedTuple):
    """A new tree on its device. Its tables are as a refit would leave them."""

    shape: Shape
    boxes: array
    triangles: array | None = None
    moments: array | None = None


def build_over_boxes(lowers: np.ndarray, uppers: np.ndarray, groups: Groups, constructor: str, device: Device) -> Built:
    """The arrays come from `host_copy`."""
    items = _items(len(lowers), lowers, uppers, None, groups, constructor)
    shape, links = _shape_of(items, groups, device)
    boxes = empty(len(links), Boxes, CPU)
    lib.tr_tree_fit(items, _pointer(links), shape.leaves.start, len(links), _floats(boxes), ffi.NULL)
    return _placed(shape, boxes)


def build_over_faces(
    vertices: np.ndarray, corners: np.ndarray, groups: Groups, constructor: str, device: Device, winds: bool
) -> Built:
    """`winds` asks for the moments."""
    items = _items(len(corners) // 3, vertices, vertices, corners, groups, constructor)
    shape, links = _shape_of(items, groups, device)
    nodes = _pointer(links), shape.leaves.start, len(links)
    boxes, triangles = empty(len(links), Boxes, CPU), empty(len(shape.leaves), Triangles, CPU)
    lib.tr_tree_fit(items, *nodes, _floats(boxes), _floats(triangles))
    if not winds:
        return _placed(shape, boxes, triangles)
    moments = empty(len(links), Moments, CPU)
    lib.tr_tree_measure(*nodes, _floats(triangles), _floats(moments))
    return _placed(shape, boxes, triangles, moments)


def _items(
    count: int, lowers: np.ndarray, uppers: np.ndarray, corners: np.ndarray | None, groups: Groups, constructor: str
) -> Any:
    """It does not keep the arrays alive."""
    if count > MAX_ITEMS:
        raise ValueError(f"a tree holds at most {MAX_ITEMS} triangles or boxes, not {count}")
    pointers = [_pointer(each) for each in (lowers, uppers, corners, groups)]
    return ffi.new("tr_tree_input*", [count, *pointers, constructor == "median"])


def _shape_of(items: Any, groups: Groups, device: Device) -> tuple[Shape, np.ndarray]:
    """Also gives the links on the host."""
    made = ffi.new("tr_tree**")
    check(lib.tr_tree_begin(items, made))
    with ffi.gc(made[0], lib.tr_tree_release) as tree:
        levels, leaves = _grow(tree)
        distinct = None if groups is None else np.unique(groups)
        roots = None if distinct is None else np.zeros_like(distinct)
        links, parents = np.empty((leaves.stop, WIDTH), np.int32), np.empty(leaves.stop, np.int32)
        lib.tr_tree_write(tree, _pointer(links), _pointer(parents), _pointer(roots))

    def upload(values: np.ndarray | None) -> Any:
        return None if values is None else array(values, device=device)

    with paused():
        return Shape(upload(links), upload(parents), upload(distinct), upload(roots), levels, leaves), links


def _placed(shape: Shape, *tables: array) -> Built:
    with paused():
        return Built(shape, *(table.to(shape.links.device) for table in tables))


def _floats(table: array) -> Any:
    return ffi.cast("float*", table._address)


def _grow(tree: Any) -> tuple[tuple[range, ...], range]:
    """Python handles Ctrl-C between the levels."""
    levels: list[range] = []
    added, leaves, start = ffi.new("int32_t*"), ffi.new("int32_t*"), 0
    while True:
        check(lib.tr_tree_grow(tree, added, leaves))
        if not added[0]:
            return tuple(levels), range(start, start + leaves[0])
        levels.append(range(start, start + added[0]))
        start += added[0]


def _pointer(values: np.ndarray | None) -> Any:
    if values is None:
        return ffi.NULL
    return ffi.from_buffer("float[]" if values.dtype == np.float32 else "int32_t[]", values)


def checked_constructor(constructor: Any, leaf_size: Any = None) -> str:
    if constructor is not None and constructor not in CONSTRUCTORS:
        raise ValueError(f"the constructor must be None or one of {', '.join(CONSTRUCTORS)}, not {constructor!r}")
    if leaf_size is not None:
        as_count(leaf_size, "the leaf size", 1)
    return constructor or "sah"
