"""The two ways through a tree, in the kernel language. Queries supply the tests on boxes and leaves."""

from typing import Any

from treadle.geometry.trees.tree import DEPTH, WIDTH, Boxes, Tree
from treadle.stdlib.language import cast, where
from treadle.stdlib.scalar import max
from treadle.stdlib.search import lower_bound
from treadle.stdlib.toolkit import fault_unless, helper, primitive
from treadle.stdlib.traversals import advance, data_of, peek, poke, scratch, sweep
from treadle.types.aliases import vec3, vec3ul
from treadle.types.numbers import float32, int32, uint32, uint64
from treadle.types.structs import Struct, struct

NEVER = 2**31 - 1  # the rank of what a search does not want
_SLOT_BITS = WIDTH - 1
_ROW_SIZE, _BOXES_SIZE = 4 * WIDTH, Boxes._size_
# A frame of the stack has a key for each slot, then the node, and the key of the slot to take next.
_FRAME_SIZE, _NODE, _NEXT = 2 * _ROW_SIZE, WIDTH, WIDTH + 1


@helper
def bare(tree: Tree) -> Any:
    """What a walk needs of a tree, as a tuple, since a struct cannot hold bare addresses."""
    return data_of(tree.links), data_of(tree.boxes), data_of(tree.parents), tree.inner_count


@helper
def checked_root(tree: Tree, root: int) -> int:
    count = int32(tree.parents.shape[0])
    fault_unless(root < count, IndexError, "%d is not a root in this tree, which has %d nodes", root, count)
    return max(root, 0)


@helper
def root_of_group(tree: Tree, group: int) -> int:
    root = -1
    if len(tree.groups) > 0:
        position = lower_bound(tree.groups, group)
        root = where(tree.groups[position] == group, tree.group_roots[position], -1)
    return root


@helper
def cell(table: Any, row: Any, slot: Any) -> float:
    return peek(advance(table, row, _ROW_SIZE), slot, float32)


@helper
def cells(table: Any, row: Any, slot: Any) -> vec3:
    """A slot's point, from three rows."""
    return vec3(*[cell(table, row + axis, slot) for axis in range(3)])


@helper
def boxes_of(tree: Any, node: int) -> Any:
    return advance(tree[1], node, _BOXES_SIZE)


@helper
def link(tree: Any, node: int, slot: int) -> int:
    return peek(advance(tree[0], node, _ROW_SIZE), slot, int32)


@helper
def _parent_of(tree: Any, node: int) -> int:
    """The root is its own."""
    return max(peek(tree[2], node, int32), 0)


@helper
def first_leaf(tree: Any) -> int:
    return tree[3]


@helper
def _lowest_bit(bits: Any) -> int:
    return int32(primitive("popcount", ~bits & (bits - 1)))


# ---- Best first. A rank is an int that is lower for what is better. ----


@helper
def rank_of(distance: float) -> int:
    """Floats from 0.0 to infinity are in the order of their bits."""
    return cast(distance, int32)


@helper
def best_first(tree: Any, root: int, bound: int, rank_box: Any, visit: Any, probe: Any, state: Any) -> Any:
    """Visits the leaves whose boxes rank no worse than `bound`, the most promising first, and gives the last state.

    `rank_box(slot, boxes, probe)` gives whether a box matters, and the best rank of anything in it.
    `visit(leaf, bound, probe, state)` gives a new bound and state. A bound below zero ends the walk.
    """
    stack, inner_count = scratch(DEPTH * _FRAME_SIZE), first_leaf(tree)
    node, depth = root, int32(0)
    while depth >= 0:
        key = int32(NEVER)
        if uint32(node) < uint32(inner_count):
            frame = advance(stack, depth, _FRAME_SIZE)
            key = sweep(WIDTH, "min", _new_key, frame, rank_box, boxes_of(tree, node), probe)
        elif node >= 0:
            bound, state = visit(node - inner_count, bound, probe, state)
        while (key > bound | _SLOT_BITS) & (depth > 0):
            depth -= 1
            frame = advance(stack, depth, _FRAME_SIZE)
            node, key = peek(frame, _NODE, int32), peek(frame, _NEXT, int32)
        if key <= bound | _SLOT_BITS:
            frame = advance(stack, depth, _FRAME_SIZE)
            # This overlaps with the loads of the child, and then coming back takes no vector work.
            waiting, later = sweep(WIDTH, "bits min", _waiting_key, frame, bound, key)
            poke(frame, _NODE, node)
            poke(frame, _NEXT, later)
            depth += int32(waiting != 0)  # The frame is kept only if another slot waits.
            node = link(tree, node, key & _SLOT_BITS)
        else:
            depth = int32(-1)
    return state


@helper
def _new_key(slot: Any, frame: Any, rank_box: Any, boxes: Any, probe: Any) -> int:
    """A key is a rank with the slot in its lowest bits, so the least key says where to go, and nothing is sorted."""
    matters, rank = rank_box(slot, boxes, probe)
    key = where(matters, rank & ~_SLOT_BITS | int32(slot), NEVER)
    poke(frame, slot, key)
    return key


@helper
def _waiting_key(slot: Any, frame: Any, bound: int, taken: int) -> Any:
    key = peek(frame, slot, int32)
    key = where(key > taken, key, NEVER)
    return key <= bound | _SLOT_BITS, key


@helper
def best_in_leaf(rank_item: Any, table: Any, leaf: int, bound: int, probe: Any, best: int) -> Any:
    """A `visit` whose state is `leaf * WIDTH + slot` of the best item. `rank_item(slot, table, probe)` ranks one."""
    ranks = scratch(_ROW_SIZE)
    least = sweep(WIDTH, "min", _noted_rank, ranks, rank_item, table, probe)
    slot = _lowest_bit(sweep(WIDTH, "bits", _has_rank, ranks, least))
    return where(least < bound, (least, leaf * WIDTH + slot), (bound, best))


@helper
def _noted_rank(slot: Any, ranks: Any, rank_item: Any, table: Any, probe: Any) -> int:
    rank = rank_item(slot, table, probe)
    poke(ranks, slot, rank)
    return rank


@helper
def _has_rank(slot: Any, ranks: Any, rank: int) -> bool:
    return peek(ranks, slot, int32) == rank


@helper
def item_at(tree: Any, place: int) -> int:
    """The item at `leaf * WIDTH + slot`, or -1 for -1."""
    item = int32(-1)
    if place >= 0:
        item = link(tree, first_leaf(tree), place)
    return item


# ---- In order of slots, with no stack, so that a walk is a plain value that can pause ----


@struct
class Cursor(Struct):
    """All zeros is a walk that has ended. No value makes one leave its tree, if it starts at a node of it."""

    node: int  # or its complement, until the node is opened
    trail: vec3ul  # a byte for the node, then for each ancestor: the slots that are still to be visited


@helper
def cursor_at(root: int) -> Cursor:
    return Cursor(~root, vec3ul())


@helper
def node_of(cursor: Cursor) -> int:
    return where(cursor.node < 0, ~cursor.node, cursor.node)


@helper
def has_ended(cursor: Cursor) -> bool:
    return (cursor.node >= 0) & (cursor.trail[0] | cursor.trail[1] | cursor.trail[2] == 0)


@helper
def has_slots(tree: Any, cursor: Cursor) -> bool:
    """Whether it is in a leaf with slots that are still to be visited."""
    return (cursor.node >= first_leaf(tree)) & (cursor.trail[0] & 255 != 0)


@helper
def take_slot(cursor: Cursor) -> Any:
    """The cursor without the next slot of its node, and that slot."""
    near, middle, far = cursor.trail
    return Cursor(cursor.node, vec3ul(near & (near - 1), middle, far)), _lowest_bit(near)


@helper
def next_leaf(tree: Any, cursor: Cursor, open_node: Any, probe: Any, state: Any) -> Any:
    """Moves a cursor on until it `has_slots` or `has_ended`. Gives it and the state.

    `open_node(node, probe, state)` gives a bit for each slot that is wanted, and a new state.
    """
    while not (has_slots(tree, cursor) | has_ended(cursor)):
        if cursor.node < 0:
            wanted, state = open_node(~cursor.node, probe, state)
            cursor = _entered(cursor, wanted)
        if cursor.trail[0] & 255 == 0:
            cursor = _left(tree, cursor)
        elif cursor.node < first_leaf(tree):
            cursor, slot = take_slot(cursor)
            child = link(tree, cursor.node, slot)
            cursor.node = where(child >= 0, ~child, cursor.node)
    return cursor, state


@helper
def _entered(cursor: Cursor, wanted: int) -> Cursor:
    near, middle, far = cursor.trail
    return Cursor(~cursor.node, vec3ul(near << 8 | uint64(wanted), middle << 8 | near >> 56, far << 8 | middle >> 56))


@helper
def _left(tree: Any, cursor: Cursor) -> Cursor:
    near, middle, far = cursor.trail
    parent = _parent_of(tree, cursor.node)
    return Cursor(parent, vec3ul(near >> 8 | middle << 56, middle >> 8 | far << 56, far >> 8))
