"""The wide tree under a `Bvh` or a `Mesh`: its layout, and building its shape on the host.

Every node has eight slots. An inner node's slots hold nodes, and a leaf's hold items. Nodes are numbered by level
from the root, with all the leaves last, so that a refit is one launch for each level.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle._native import ffi, lib
from treadle.runtime.array import array
from treadle.runtime.creation import empty
from treadle.runtime.device import Device
from treadle.runtime.status import check
from treadle.runtime.tensors import as_array
from treadle.types.arrays import ArrayType
from treadle.types.composites import matrix
from treadle.types.scalars import float32, int32
from treadle.types.structs import Struct, struct

WIDTH, DEPTH = lib.TR_TREE_WIDTH, lib.TR_TREE_DEPTH
MAX_ITEMS = 2**28  # so that an int32 can number the slots, even if each leaf has one item
CONSTRUCTORS = ("sah", "median", "lbvh", "cubql")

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

    def unfitted_tree(self) -> Tree:
        boxes = empty(self.leaves.stop, dtype=Boxes, device=self.links.device)
        return Tree(self.links, boxes, self.parents, self.leaves.start, self.groups, self.group_roots)


def build_shape(
    lowers: np.ndarray,
    uppers: np.ndarray,
    corners: np.ndarray | None,
    groups: np.ndarray | None,
    constructor: str,
    device: Device,
) -> Shape:
    """A tree over boxes, or over items that each span three of them. The arrays come from `host_copy`."""
    count = len(lowers) if corners is None else len(corners) // 3
    if count > MAX_ITEMS:
        raise ValueError(f"a tree holds at most {MAX_ITEMS} triangles or boxes, not {count}")
    pointers = [_pointer(each) for each in (lowers, uppers, corners, groups)]
    made = ffi.new("tr_tree**")
    check(lib.tr_tree_begin(ffi.new("tr_tree_input*", [count, *pointers, constructor == "median"]), made))
    with ffi.gc(made[0], lib.tr_tree_release) as tree:
        levels, leaves = _grow(tree)
        distinct = None if groups is None else np.unique(groups)
        roots = None if distinct is None else np.zeros_like(distinct)
        links, parents = np.empty((leaves.stop, WIDTH), np.int32), np.empty(leaves.stop, np.int32)
        lib.tr_tree_write(tree, _pointer(links), _pointer(parents), _pointer(roots))
    placed: Any = [each if each is None else array(each, device=device) for each in (links, parents, distinct, roots)]
    return Shape(*placed, levels=levels, leaves=leaves)  # type: ignore[misc]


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


# ---- The arguments that `Bvh` and `Mesh` have in common ----


def host_copy(values: array) -> np.ndarray:
    """Contiguous, and out of the reach of other threads, so that it stays as it was checked."""
    return np.array(values._values(), order="C")


def one_for_each(value: Any, dtype: Any, count: int, device: Device, what: str, each: str) -> array:
    """`value` as an array of `count` elements on `device`."""
    given = as_array(value, ArrayType(dtype), False, what)
    if given.device is not device:
        raise ValueError(f"{what} must be on {device}, like the other arrays, not on {given.device}")
    if len(given) != count:
        raise ValueError(f"{what} must have {count} elements, one for each {each}, not {len(given)}")
    return given


def checked_constructor(constructor: Any, leaf_size: Any = None) -> str:
    if constructor is not None and constructor not in CONSTRUCTORS:
        raise ValueError(f"the constructor must be None or one of {', '.join(CONSTRUCTORS)}, not {constructor!r}")
    if leaf_size is not None and not (isinstance(leaf_size, int | np.integer) and leaf_size >= 1):
        raise ValueError(f"the leaf size must be an integer of at least 1, not {leaf_size!r}")
    return constructor or "sah"


def refuse_capture(device: Device, name: str) -> None:
    if device.is_capturing:
        raise NotImplementedError(
            f"a {name} is built on the host, which a graph cannot capture; build it first, and capture `refit`"
        )
