"""HashGrid against brute force."""

from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as wp

VECTORS = {wp.float16: wp.vec3h, wp.float32: wp.vec3, wp.float64: wp.vec3d}


@wp.kernel
def tally(grid: wp.uint64, places: wp.array[Any], radius: Any, visits: wp.array2d[int]):
    i = wp.tid()
    for j in wp.hash_grid_query(grid, places[i], radius):
        visits[i, j] += 1


@wp.kernel
def tally_group(grid: wp.uint64, places: wp.array[wp.vec3], groups: wp.array[int], visits: wp.array2d[int]):
    i = wp.tid()
    query, j = wp.hash_grid_query(grid, places[i], 0.3, groups[i]), 0
    while wp.hash_grid_query_next(query, j):
        visits[i, j] += 1


@wp.kernel
def list_ids(grid: wp.uint64, out: wp.array[int]):
    out[wp.tid()] = wp.hash_grid_point_id(grid, wp.tid())


def cloud(count, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).uniform(-1, 1, (count, 3)).astype(dtype)


def built(points, radius, dim=(8, 8, 8), groups=None):
    dtype = wp.dtype_from_numpy(points.dtype)
    grid = wp.HashGrid(*dim, dtype=dtype)
    grid.build(wp.array(points, dtype=VECTORS[dtype]), radius, groups)
    return grid


def visits_of(grid, places, radius, count):
    visits = wp.zeros((len(places), count), dtype=int)
    wp.launch(tally, len(places), [grid.id, wp.array(places, dtype=VECTORS[grid.dtype]), grid.dtype(radius), visits])
    return visits.numpy()


def sorted_ids(grid, count):
    out = wp.zeros(count, dtype=int)
    wp.launch(list_ids, count, [grid, out])
    return out.numpy()


def in_box(places, points, radius):
    return (np.abs(places[:, None].astype(np.longdouble) - points[None]) <= radius).all(-1)


def in_cells(places, points, radius, width, dim):
    """Exactly the candidates, where `width` is a power of two."""
    low, high, cells = (np.floor(each / width) for each in (places - radius, places + radius, points))
    return ((cells[None] - low[:, None]) % dim <= (high - low)[:, None]).all(-1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("dim", [(8, 8, 8), (3, 1, 70)])
def test_the_candidates_are_the_points_of_the_cells_in_reach(device, dtype, dim):
    points, places = cloud(150, 0, dtype), 1.5 * cloud(43, 1, dtype)
    grid = built(points, 0.25, dim)
    for radius in (0.0, 0.25, 0.625, 50.0):
        expected = in_cells(places.astype(float), points.astype(float), radius, 0.25, dim)
        np.testing.assert_array_equal(visits_of(grid, places, radius, 150), expected)


@given(
    dtype=st.sampled_from([np.float32, np.float64]),
    dim=st.tuples(*[st.integers(1, 9)] * 3),
    centre=st.sampled_from([0.0, -7.3, 1e4, -3e9, 1e15, 2e19, -1e37]),
    spread=st.sampled_from([0.0, 1e-20, 1.0, 300.0, 1e30]),
    width=st.sampled_from([1e-300, 0.013, 0.3, 7.0, 1e300]),
    reach=st.floats(0, 2),
    count=st.integers(1, 60),
)
def test_no_neighbour_is_missed_or_repeated(dtype, dim, centre, spread, width, reach, count):
    points, radius = (centre + spread * cloud(count, count, float)).astype(dtype), dtype(reach * spread)
    grid = built(points, width, dim)
    order = sorted_ids(grid, count)
    assert sorted(order) == list(range(count))
    visits = visits_of(grid, points[order], radius, count)
    assert visits.max() == 1
    assert (visits >= in_box(points[order], points, radius)).all()


@pytest.mark.parametrize("dim", [(5, 6, 7), (200, 200, 200)])  # which the CPU sorts in different ways
def test_points_are_sorted_by_cell_and_then_by_index(dim):
    points = cloud(3000)
    x, y, z = (np.floor(points * 8).astype(int) % dim).T
    grid = built(points, 0.125, dim)
    np.testing.assert_array_equal(sorted_ids(grid, 3000), np.lexsort((x, y, z)))
    expected = in_cells(points[:40].astype(float), points.astype(float), 0.125, 0.125, dim)
    np.testing.assert_array_equal(visits_of(grid, points[:40], 0.125, 3000), expected)


def test_groups_are_kept_apart(device):
    points, labels = cloud(120), np.random.default_rng(0).choice([-(2**31), -1, 0, 7, 2**31 - 1], 120).astype(np.int32)
    asked = np.where(np.arange(120) % 10, labels, 3).astype(np.int32)
    grid = built(points, 0.5, (3, 4, 2), wp.array(labels))

    def grouped_visits():
        visits = wp.zeros((120, 120), dtype=int)
        wp.launch(tally_group, 120, [grid, wp.array(points, dtype=wp.vec3), wp.array(asked), visits])
        return visits.numpy()

    everyone = in_cells(points, points, np.float32(0.3), 0.5, (3, 4, 2))
    np.testing.assert_array_equal(visits_of(grid, points, 0.3, 120), everyone)
    np.testing.assert_array_equal(grouped_visits(), everyone & (asked[:, None] == labels))
    grid.build(wp.array(points, dtype=wp.vec3), 0.5)
    np.testing.assert_array_equal(grouped_visits(), everyone)


def test_a_group_can_be_a_literal_and_queries_work_from_python():
    grid, index = built(np.zeros((3, 3), np.float32), 1.0, groups=np.int32([4, 0, 4])), wp.int32()
    query = wp.hash_grid_query(grid, wp.vec3(), 1, group=4)
    assert [(wp.hash_grid_query_next(query, index), int(index)) for _ in range(3)] == [(True, 0), (True, 2), (False, 2)]


@wp.func
def first_odd(query: wp.HashGridQuery):
    for j in query:
        if j % 2 == 1:
            return j
    return -1


@wp.kernel
def walk(grid: wp.uint64, places: wp.array[wp.vec3], out: wp.array2d[int]):
    i = wp.tid()
    query, digest = wp.hash_grid_query(grid, places[i], 0.2), 0
    out[i, 0] = first_odd(query)
    for j in query:
        if j % 3 == 0:
            continue
        if j % 11 == 1:
            break
        digest = (digest * 31 + j) % 1009
    else:
        out[i, 1] = 1
    out[i, 2] = digest
    k = -5
    while wp.hash_grid_query_next(query, k):
        out[i, 3] += k
    out[i, 4] = k
    pairs = wp.hash_grid_query(grid, places[i], 0.2)
    for a in pairs:
        b = 0
        if wp.hash_grid_query_next(pairs, b):
            out[i, 5] += a * b


def walk_in_python(candidates):
    out, rest = [next((j for j in candidates if j % 2), -1), 0, 0], iter(candidates)
    for j in rest:
        if j % 3 and j % 11 == 1:
            break
        out[2] = (out[2] * 31 + j) % 1009 if j % 3 else out[2]
    else:
        out[1] = 1
    rest = list(rest)
    return [
        *out,
        sum(rest),
        [-5, *rest][-1],
        sum(a * b for a, b in zip(candidates[::2], candidates[1::2], strict=False)),
    ]


@pytest.mark.parametrize("width", [1, 8])
def test_exits_and_resuming_keep_the_order_of_candidates(device, width):
    points = np.abs(cloud(200)) + np.float32(0.25)  # so that nothing wraps
    grid = built(points, 0.25)
    order, out = sorted_ids(grid, 200), wp.zeros((77, 6), dtype=int)
    places = np.concatenate([points[order[:50]], points[:26], np.full((1, 3), np.nan, np.float32)])
    wp.config.simd_width = width
    wp.launch(walk, 77, [grid, wp.array(places, dtype=wp.vec3), out])
    is_candidate = in_cells(places, points, np.float32(0.2), 0.25, 8)
    assert out.numpy().tolist() == [walk_in_python(order[row[order]].tolist()) for row in is_candidate]


def test_an_empty_grid_misses(device):
    grid, points = wp.HashGrid(4, 4, 4), cloud(5)
    steps = [lambda: None, lambda: grid.reserve(100), lambda: grid.build(wp.array(points, dtype=wp.vec3), 1.0)]
    steps += [lambda: grid.reserve(1000, with_groups=True), lambda: grid.build(wp.zeros(0, dtype=wp.vec3), 1.0)]
    for step, is_empty in zip(steps, [True, True, False, False, True], strict=True):
        step()
        assert visits_of(grid, points, 10.0, 5).sum() == (0 if is_empty else 25)
        assert (sorted_ids(grid, 1) == -1) == is_empty


def test_nan_is_nobodys_neighbour_and_infinity_is_far(device):
    points = np.float32([[0, 0, 0], [np.nan, 0, 0], [0, 0, np.nan], [np.inf, 0, 0], [0, -np.inf, 0]])
    grid = built(points, 1.0, (7, 7, 7))
    assert sorted(sorted_ids(grid, 5)) == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(visits_of(grid, points, 0.1, 5), np.diag([1, 0, 0, 1, 1]))
    assert visits_of(grid, points[:1], np.inf, 5).tolist() == [[1, 0, 0, 1, 1]]
    assert not visits_of(grid, points, np.nan, 5).any()
    assert not visits_of(grid, points[:1], -1.0, 5).any()


def test_coincident_points_are_all_found():
    assert visits_of(built(np.ones((50_000, 3), np.float32), 0.1), np.ones((1, 3)), 0.0, 50_000).all()


def test_rebuilding_follows_the_count_and_the_radius(device):
    grid = wp.HashGrid(8, 8, 8)
    for seed, (count, width) in enumerate([(30, 0.25), (30, 0.25), (90, 0.25), (10, 0.25), (10, 0.5)]):
        points = cloud(count, seed)
        grid.build(wp.array(points, dtype=wp.vec3), width)
        np.testing.assert_array_equal(visits_of(grid, points, 0.25, count), in_cells(points, points, 0.25, width, 8))


def test_a_captured_build_is_replayed_with_new_points(device):
    grid, points, visits = wp.HashGrid(8, 8, 8), wp.zeros(60, dtype=wp.vec3), wp.zeros((60, 60), dtype=int)
    with wp.ScopedCapture() as capture:
        grid.build(points, 0.25)
        visits.zero_()
        wp.launch(tally, 60, [grid.id, points, 0.25, visits])
    for seed in range(2):
        points.assign(values := cloud(60, seed))
        wp.capture_launch(capture.graph)
        np.testing.assert_array_equal(visits.numpy(), in_cells(values, values, 0.25, 0.25, 8))
        other = cloud(100)  # A build in between moves the grid's memory.
        grid.build(wp.array(other, dtype=wp.vec3), 0.5)
        np.testing.assert_array_equal(visits_of(grid, other, 0.25, 100), in_cells(other, other, 0.25, 0.5, 8))


def test_a_build_never_waits_for_the_device(double, cuda):
    grid, points = built(cloud(50), 0.25), wp.array(cloud(80), dtype=wp.vec3)
    double.calls()
    grid.build(points, 0.25)
    assert not [name for name in double.calls() if name.endswith("Synchronize")]


def test_tensors_of_any_layout_are_taken():
    points, grid = cloud(40), wp.HashGrid(8, 8, 8)
    expected = sorted_ids(built(points, 0.25), 40)
    for form in (points, points.reshape(4, 10, 3), np.repeat(points, 2, 0)[::2]):
        grid.build(form, 0.25)
        np.testing.assert_array_equal(sorted_ids(grid, 40), expected)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda grid: wp.HashGrid(4, 0, 4), ValueError, "`dim_y` of a HashGrid must be at least 1"),
        (lambda grid: wp.HashGrid(4, 4, 4.0), TypeError, "`dim_z` of a HashGrid must be an integer"),
        (lambda grid: wp.HashGrid(2048, 2048, 2048), ValueError, "at most .* cells"),
        (lambda grid: wp.HashGrid(4, 4, 4, dtype=int), TypeError, "must be float16, float32 or float64"),
        (lambda grid: grid.reserve(-1), ValueError, "`num_points`"),
        (lambda grid: grid.reserve(2**31), ValueError, "at most .* points"),
        *[
            (lambda grid, r=r: grid.build(cloud(3), r), ValueError, "positive and finite")
            for r in (0, -1, np.nan, np.inf)
        ],
        (lambda grid: grid.build(cloud(3), "1"), TypeError, "must be a number"),
        (lambda grid: grid.build(None, 1), TypeError, "`points` of HashGrid.build"),
        (lambda grid: grid.build(cloud(3, 0, float), 1), TypeError, "`points` of HashGrid.build"),
        (lambda grid: grid.build(cloud(3), 1, np.zeros(2, np.int32)), ValueError, "2 elements, but there are 3"),
        (lambda grid: grid.build(cloud(3), 1, np.zeros(3, np.int64)), TypeError, "`groups` of HashGrid.build"),
        (lambda grid: sorted_ids(grid, 6), IndexError, "got the index 5, but the grid has 5 points"),
        (
            lambda grid: wp.launch(tally, 1, [grid, wp.zeros(1, wp.vec3d), wp.float64(1), wp.zeros((1, 5), int)]),
            TypeError,
            "holds float32 points, but the query is in float64",
        ),
    ],
)
def test_mistakes_raise_and_leave_the_grid_as_it_was(mistake, error, message):
    grid = built(cloud(5), 0.5)
    with pytest.raises(error, match=message):
        mistake(grid)
    assert visits_of(grid, cloud(1), 10.0, 5).all()


def test_points_on_another_device_are_refused(cuda):
    with pytest.raises(ValueError, match="must be on cuda:0, where its object is, not on cpu"):
        wp.HashGrid(4, 4, 4).build(cloud(3), 1.0)
