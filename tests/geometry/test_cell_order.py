"""Threads that search around their own points run in the order of the grid's cells."""

import numpy as np
import pytest

import treadle as wp

RADIUS, COUNT = 0.25, 301
Points, Ints = wp.array[wp.vec3], wp.array[int]


@wp.kernel
def count_near(grid: wp.uint64, places: Points, points: Points, at: Ints, clock: Ints, log: Ints, out: Ints):
    i, count = wp.tid(), 0
    log[wp.atomic_add(clock, 0, 1)] = i
    for j in wp.hash_grid_query(grid, places[i], RADIUS):
        count += int(wp.length(points[j] - places[i]) < RADIUS)
    out[at[i]] = count


def search(places, points, in_grid, at=None):
    """Checks the counts, and gives the threads in the order in which they ran."""
    wp.config.cpu_threads = 1
    grid, (clock, log, out) = wp.HashGrid(8, 8, 8), np.zeros((3, COUNT), np.int32)
    grid.build(in_grid, RADIUS)
    at = np.arange(COUNT, dtype=np.int32) if at is None else at
    wp.launch(count_near, COUNT, [grid, places, points, at, clock, log, out])
    np.testing.assert_array_equal(out, (np.linalg.norm(places[:, None] - in_grid, axis=-1) < RADIUS).sum(1))
    return log.tolist()


@pytest.fixture
def points():
    return np.random.default_rng(0).uniform(-1, 1, (COUNT, 3)).astype(np.float32)


def test_threads_follow_the_cells_and_those_with_a_nan_come_last(points):
    x, y, z = (np.floor(points / RADIUS) % 8).T
    points[[5, 200]], z[[5, 200]], y[[5, 200]], x[[5, 200]] = np.nan, 8, 0, 0
    assert search(points, points, points) == np.lexsort((x, y, z)).tolist()


@pytest.mark.parametrize("in_grid", [100, 0])
def test_a_grid_of_another_size_leaves_the_order_alone(points, in_grid):
    assert search(points, points, points[:in_grid]) == list(range(COUNT))


def test_threads_that_search_around_other_points_keep_their_order(points):
    assert search(-points, points, points) == list(range(COUNT))


def test_a_fault_names_the_thread_that_made_it(points):
    at = np.arange(COUNT, dtype=np.int32)
    at[123] = 999
    with pytest.raises(IndexError, match=r"(?s)index 999 .* thread 123,"):
        search(points, points, points, at)
