"""Atomic adds that run as vectors, as rows, or on each worker's own copy. Whole numbers keep the sums exact."""

from typing import Any

import numpy as np
import pytest
from guard_pages import before_a_guard_page

import treadle as wp

THREADS = 300_003


@wp.kernel
def scatter(values: wp.array[Any], places: wp.array[int], totals: wp.array[Any]):
    i = wp.tid()
    totals[places[i]] += values[i]
    totals[0] -= values[i]


def inputs(dtype, bins):
    rng = np.random.default_rng(bins)
    values = rng.integers(-3, 4, (THREADS, *dtype._shape_)).astype(dtype._numpy_)
    return values, rng.integers(0, bins, THREADS).astype(np.int32)


def expected(values, places, start):
    totals = start.copy()
    np.add.at(totals, places, values)
    totals[0] -= values.sum(0, dtype=values.dtype)
    return totals


@pytest.mark.parametrize("dtype", [wp.int32, wp.float64, wp.vec3, wp.types.vector(7, float)], ids=lambda t: t.__name__)
def test_sums_on_several_workers(dtype):
    for bins, step in [(5, 1), (4000, 1), (50, 2), (7, 1)]:
        values, places = inputs(dtype, bins)
        memory = np.full((bins * step, *dtype._shape_), 9, dtype._numpy_)
        want = memory.copy()
        want[::step] = expected(values, places, memory[::step])
        totals = wp.array(memory, dtype, copy=False)[::step]
        wp.launch(scatter, THREADS, [wp.array(values, dtype), places, totals])
        np.testing.assert_array_equal(memory, want)


def test_what_gains_nothing_keeps_its_bits():
    @wp.struct
    class Cell:
        mass: float
        label: wp.uint32

    @wp.kernel
    def deposit(places: wp.array[int], cells: wp.array[Cell]):
        cells[places[wp.tid()]].mass += 1.0

    cells, places = wp.zeros(9, Cell), np.arange(THREADS, dtype=np.int32) % 8
    cells.numpy()["label"], cells.numpy()["mass"] = 0x7F800001, -0.0  # a signalling NaN, were it a float
    wp.launch(deposit, THREADS, [places, cells])
    assert cells.numpy()["mass"].tolist() == [*np.bincount(places), 0]
    assert np.signbit(cells.numpy()["mass"][8])
    assert (cells.numpy()["label"] == 0x7F800001).all()


def test_two_targets_that_overlap_and_neighbours_that_collide():
    @wp.kernel
    def spread(left: wp.array[float], right: wp.array[float]):
        i = wp.tid()
        left[i] += 1.0
        left[i + 1] += 2.0
        if i % 3 == 0:
            right[i] += 4.0

    memory = np.zeros(THREADS + 2, np.float32)
    wp.launch(spread, THREADS, [memory, memory[2:]])
    want = np.zeros_like(memory)
    want[:-2] += 1
    want[1:-1] += 2
    want[2::3] += 4
    np.testing.assert_array_equal(memory, want)


def test_a_fault_leaves_nothing_behind_for_the_next_launch():
    values, places = inputs(wp.int32, 64)
    bad = places.copy()
    bad[-1] = 64
    with pytest.raises(IndexError):
        wp.launch(scatter, THREADS, [values, bad, np.zeros(64, np.int32)])
    totals = np.zeros(64, np.int32)
    wp.launch(scatter, THREADS, [values, places, totals])
    np.testing.assert_array_equal(totals, expected(values, places, np.zeros(64, np.int32)))


@pytest.mark.parametrize("width", [4, 8, 16])
def test_a_masked_load_does_not_move_past_a_store(width):
    """LLVM 22 folds a blend into the masked load that feeds it, and does the load at the blend."""

    @wp.kernel
    def drain(x: wp.array[float], total: wp.array[float]):
        i = wp.tid()
        if i % 3 != 0:
            old = x[i]
            x[i] = 100.0
            total[0] += old

    wp.config.simd_width, x, total = width, np.ones(19, np.float32), np.zeros(1, np.float32)
    wp.launch(drain, 19, [x, total])
    assert total[0] == 12


@wp.kernel
def spread_to_neighbours(x: wp.array[float], reach: int, out: wp.array[float]):
    i = wp.tid()
    out[i] += x[i]
    out[i + 2] += 2.0 * x[i]
    out[i] += 4.0 * x[i]
    for k in range(reach):
        out[i + k] += 8.0 * x[i]


@pytest.mark.parametrize(("n", "reach", "width"), [(64, 3, 8), (67, 9, 8), (4096, 6, None), (32, 4, 2)])
def test_sums_into_neighbours_stop_at_the_end_of_the_array(n, reach, width):
    wp.config.simd_width = width
    x, out = np.float32(np.arange(n) % 7), before_a_guard_page(n + reach - 1)
    wp.launch(spread_to_neighbours, n, [x, reach, out])
    np.testing.assert_array_equal(out, np.convolve(x, np.pad([5, 0, 2], (0, reach - 3)) + 8))


def test_sums_of_threads_that_are_sorted_by_their_target():
    @wp.kernel
    def push(bodies: wp.array[int], x: wp.array[wp.vec3], force: wp.array[wp.vec3], mass: wp.array[float]):
        force[bodies[wp.tid()]] += x[wp.tid()]
        mass[bodies[wp.tid()]] += x[wp.tid()][1]

    wp.config.simd_width = 8
    bodies = np.repeat(np.int32([3, -1, 0, 2, 3]), [40, 17, 1, 64, 9])
    x, force, mass = np.float32(np.arange(3 * len(bodies)).reshape(-1, 3)), np.zeros((5, 3), "f"), np.zeros(5, "f")
    wp.launch(push, len(bodies), [bodies, x, force, mass])
    expected = np.zeros_like(force)
    np.add.at(expected, bodies, x)
    np.testing.assert_array_equal(force, expected)
    np.testing.assert_array_equal(mass, expected[:, 1])


@pytest.mark.parametrize("threads", [1, None])
def test_a_counter_hands_out_each_number_once(threads):
    @wp.kernel
    def reserve(sizes: wp.array[int], counter: wp.array[int], starts: wp.array[int]):
        if sizes[wp.tid()] > 0:
            starts[wp.tid()] = wp.atomic_add(counter, 0, sizes[wp.tid()])

    wp.config.cpu_threads, wp.config.simd_width = threads, 8
    sizes, counter = np.random.default_rng(0).integers(0, 4, 300_003, np.int32), np.int32([7])
    wp.launch(reserve, len(sizes), [sizes, counter, starts := np.zeros_like(sizes)])
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    order = np.arange(len(starts)) if threads == 1 else np.argsort(starts)
    np.testing.assert_array_equal(starts[order], 7 + np.cumsum(sizes[order]) - sizes[order])
    assert counter[0] == 7 + sizes.sum()


@pytest.mark.parametrize(("step", "is_private"), [(5, True), (4, True), (3, False), (0, False)])
def test_threads_own_their_runs_of_a_flat_array_only_if_those_are_apart(step, is_private, specialised):
    @wp.kernel
    def mark_runs(step: int, length: int, out: wp.array[int]):
        for k in range(length):
            out[wp.tid() * step + k] += 1

    n = 50_000
    wp.launch(mark_runs, n, [6, 4, np.zeros(6 * n, np.int32)])  # Its code must not serve runs that overlap.
    wp.launch(mark_runs, n, [step, 4, out := np.zeros(6 * n, np.int32)])
    np.testing.assert_array_equal(out, np.bincount((np.arange(n)[:, None] * step + np.arange(4)).ravel(), None, 6 * n))
    assert all(op.name != "atomic" for op in specialised[-1].kernel.body.walk()) == is_private


@pytest.mark.parametrize("dtype", [wp.vec3i, wp.vec4])
def test_scattered_extremes_and_integer_sums_with_collisions(dtype):
    @wp.kernel
    def tally(bins: wp.array[int], x: wp.array[dtype], least: wp.array[dtype], total: wp.array[dtype]):
        i = wp.tid()
        wp.atomic_min(least, bins[i], x[i])
        if i % 5 != 0:
            wp.atomic_add(total, bins[i], x[i])

    wp.config.simd_width, rng = 8, np.random.default_rng(0)
    bins = np.concatenate([rng.integers(0, 9, 200), np.full(43, 4)]).astype(np.int32)
    x = rng.integers(-99, 99, (len(bins), dtype._length_)).astype(np.asarray(dtype()).dtype)
    found, expected = np.zeros((2, 2, 9, x.shape[1]), x.dtype)
    wp.launch(tally, len(bins), [bins, x, *found])
    np.minimum.at(expected[0], bins, x)
    np.add.at(expected[1], bins, x * (np.arange(len(x)) % 5 != 0)[:, None])
    np.testing.assert_array_equal(found, expected)


def test_slices_with_steps_do_not_hide_that_threads_share_elements(specialised):
    @wp.kernel
    def count_twice(counts: wp.array[int]):
        wp.atomic_add(counts[0::2], wp.tid(), 1)
        wp.atomic_add(counts[2::2], wp.tid(), 1)

    counts = np.zeros(202, np.int32)
    wp.launch(count_twice, 100, [counts])
    np.testing.assert_array_equal(counts[::2], [1, *[2] * 99, 1])
    assert [op.name for op in specialised[-1].kernel.body.walk()].count("atomic") == 2
