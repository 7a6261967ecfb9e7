"""Refitting, as launches, so that it runs on any device and can be captured. Each thread fits one slot."""

from typing import Any

from treadle.frontend.kernel import kernel
from treadle.geometry.trees.boxes import larger, smaller
from treadle.geometry.trees.tree import WIDTH, Boxes, Moments, Shape, Triangles
from treadle.geometry.trees.winding import moments_of_node, moments_of_triangle
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.constants import INF, NAN
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import components, helper
from treadle.types.aliases import vec3
from treadle.types.arrays import ArrayType
from treadle.types.scalars import int32

Links: Any = ArrayType(int32, 2)


def fit_boxes(shape: Shape, lowers: array, uppers: array, boxes: array) -> None:
    _fit(_copy_boxes, shape.leaves, shape, lowers, uppers, boxes)
    _fit_upwards(_join_boxes, shape, boxes)


def fit_triangles(shape: Shape, points: array, indices: array, triangles: array, boxes: array) -> None:
    _fit(_refit_faces, shape.leaves, shape, points, indices, triangles, boxes)
    _fit_upwards(_join_boxes, shape, boxes)


def fit_moments(shape: Shape, triangles: array, moments: array) -> None:
    _fit(_measure_triangles, shape.leaves, shape, triangles, moments)
    _fit_upwards(_join_moments, shape, moments)


def _fit_upwards(join: Any, shape: Shape, table: array) -> None:
    for level in reversed(shape.levels):
        _fit(join, level, shape, table)


def _fit(fit_slot: Any, nodes: range, shape: Shape, *arrays: array) -> None:
    with paused():
        launch(fit_slot, (len(nodes), WIDTH), [nodes.start, shape.links, *arrays], device=shape.links.device)


@helper
def _set_column(table: Any, node: int, slot: int, values: Any) -> None:
    for row in range(len(values)):
        table[node][row, slot] = values[row]


@helper
def _extreme(pick: Any, start: float, values: Any) -> float:
    """It passes over NaN, so that one bad vertex hides no other face."""
    for value in values:
        start = pick(value, start)
    return start


@helper
def _box_around(lowers: Any, uppers: Any) -> Any:
    lower = [_extreme(smaller, INF, [each[axis] for each in lowers]) for axis in range(3)]
    return (*lower, *[_extreme(larger, -INF, [each[axis] for each in uppers]) for axis in range(3)])


@helper
def _box_of_node(boxes: Boxes) -> Any:
    values = components(boxes)  # Indexing each would take far longer to compile, and every program with a tree does.
    rows = [values[WIDTH * row : WIDTH * (row + 1)] for row in range(6)]
    return [_extreme(smaller, INF, row) for row in rows[:3]] + [_extreme(larger, -INF, row) for row in rows[3:]]


@helper
def _copy_box(node: int, slot: int, links: Any, lowers: Any, uppers: Any, boxes: Any) -> None:
    item, lower, upper = links[node, slot], vec3(NAN), vec3(NAN)
    if item >= 0:
        lower, upper = lowers[item], uppers[item]
    _set_column(boxes, node, slot, _box_around((lower,), (upper,)))


@helper
def _copy_triangle(first: int, leaf: int, slot: int, links: Any, mesh: Any, triangles: Any, boxes: Any) -> None:
    points, indices = mesh
    face, a, b, c = links[first + leaf, slot], vec3(NAN), vec3(NAN), vec3(NAN)
    if face >= 0:
        a, b, c = [points[indices[3 * face + corner]] for corner in range(3)]
    _set_column(triangles, leaf, slot, (*a, *b, *c))
    _set_column(boxes, first + leaf, slot, _box_around((a, b, c), (a, b, c)))


@helper
def _join_box(node: int, slot: int, links: Any, boxes: Any) -> None:
    child = links[node, slot]
    _set_column(boxes, node, slot, _box_of_node(boxes[child]) if child >= 0 else _box_around((), ()))


@helper
def _measure_triangle(first: int, leaf: int, slot: int, triangles: Any, moments: Any) -> None:
    corners = [vec3(*[triangles[leaf][row + axis, slot] for axis in range(3)]) for row in (0, 3, 6)]
    _set_column(moments, first + leaf, slot, moments_of_triangle(*corners))


@helper
def _join_moment(node: int, slot: int, links: Any, moments: Any) -> None:
    child, nothing = links[node, slot], moments_of_triangle(vec3(), vec3(), vec3())
    _set_column(moments, node, slot, moments_of_node(moments[child]) if child >= 0 else nothing)


# The work is in helpers, where `config.verify_fp` does not object to the infinities and NaNs of empty slots.


@kernel
def _copy_boxes(first: int, links: Links, lowers: array[vec3], uppers: array[vec3], boxes: array[Boxes]) -> None:
    leaf, slot = tid()
    _copy_box(first + leaf, slot, links, lowers, uppers, boxes)


@kernel
def _refit_faces(
    first: int, links: Links, points: array[vec3], indices: array[int], triangles: array[Triangles], boxes: array[Boxes]
) -> None:
    leaf, slot = tid()
    _copy_triangle(first, leaf, slot, links, (points, indices), triangles, boxes)


@kernel
def _join_boxes(first: int, links: Links, boxes: array[Boxes]) -> None:
    node, slot = tid()
    _join_box(first + node, slot, links, boxes)


@kernel
def _measure_triangles(first: int, links: Links, triangles: array[Triangles], moments: array[Moments]) -> None:
    leaf, slot = tid()
    _measure_triangle(first, leaf, slot, triangles, moments)


@kernel
def _join_moments(first: int, links: Links, moments: array[Moments]) -> None:
    node, slot = tid()
    _join_moment(first + node, slot, links, moments)
