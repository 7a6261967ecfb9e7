import numpy as np
import pytest
from mesh_oracles import dot, segment_distances
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import treadle as wp


@wp.kernel
def measure_edges(ends: wp.array2d[wp.vec3], results: wp.array[wp.vec3]):
    i = wp.tid()
    results[i] = wp.closest_point_edge_edge(ends[i, 0], ends[i, 1], ends[i, 2], ends[i, 3], 1e-12)


@wp.kernel
def intersect(c: wp.array2d[wp.vec3], results: wp.array[int]):
    i = wp.tid()
    results[i] = wp.intersect_tri_tri(c[i, 0], c[i, 1], c[i, 2], c[i, 3], c[i, 4], c[i, 5])


@pytest.mark.parametrize("kind", ["general", "lattice", "nearly parallel"])
def test_edges_are_as_close_as_they_can_be(kind):
    rng = np.random.default_rng(0)
    ends = (rng.integers(-1, 2, (2000, 4, 3)) if kind == "lattice" else rng.uniform(-1, 1, (2000, 4, 3))).astype("f4")
    if kind == "nearly parallel":
        ends[:, 3] = ends[:, 2] + (ends[:, 1] - ends[:, 0]) + 10.0 ** rng.uniform(-8, -2, (2000, 3))
    results = np.zeros((2000, 3), np.float32)
    wp.launch(measure_edges, 2000, [ends, results])

    (p1, q1, p2, q2), low, high = np.moveaxis(ends.astype(float), 1, 0), np.zeros((2000, 1)), np.ones((2000, 1))
    for _ in range(60):  # The distance to the second edge is convex along the first.
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        least, other = (segment_distances(p1 + s * (q1 - p1), p2, q2)[:, None] for s in (left, right))
        low, high = np.where(least > other, left, low), np.where(least > other, high, right)
    gap = p1 + results[:, :1] * (q1 - p1) - p2 - results[:, 1:2] * (q2 - p2)
    assert_allclose(results[:, 2], least[:, 0], atol=2e-6)
    assert_allclose(results[:, 2], np.sqrt(dot(gap, gap)), atol=2e-6)
    assert 0 <= results[:, :2].min() <= results[:, :2].max() <= 1


def share_a_point(corners):
    weights = np.vstack([corners.T * [1, 1, 1, -1, -1, -1], np.repeat(np.eye(2), 3, axis=1)])
    return linprog(np.zeros(6), A_eq=weights, b_eq=[0, 0, 0, 1, 1]).success


@pytest.mark.parametrize("kind", ["general", "lattice", "coplanar", "collinear"])
def test_triangles_meet_when_a_linear_program_says_so(kind):
    rng = np.random.default_rng(1)
    corners = rng.uniform(-1, 1, (150, 6, 3)) if kind == "general" else rng.integers(-1, 2, (150, 6, 3))
    if kind in ("coplanar", "collinear"):
        axes = 2 if kind == "coplanar" else 1
        corners = rng.integers(-4, 5, (150, 6, axes)) @ rng.integers(-3, 4, (150, axes, 3))
    results = np.zeros(150, np.int32)
    wp.launch(intersect, 150, [corners.astype(np.float32), results])
    assert_array_equal(results, [share_a_point(each) for each in corners])
    assert 0 < results.mean() < 1


def test_triangles_may_be_float64():
    first = [wp.vec3d(0, 0, 0), wp.vec3d(1, 0, 0), wp.vec3d(0, 1, 0)]
    for lift, expected in ((1e-12, 0), (-1e-12, 1)):
        assert wp.intersect_tri_tri(*first, wp.vec3d(0.2, 0.2, lift), wp.vec3d(0, 0, 1), wp.vec3d(1, 0, 1)) == expected
