"""Atomic adds that run as vectors, as rows, or on each worker's own copy. Whole numbers keep the sums exact."""

from typing import Any

import numpy as np
import pytest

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
