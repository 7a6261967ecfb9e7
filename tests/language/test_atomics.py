import functools
import operator

import numpy as np
import pytest
from language_checks import FLOATS, INTEGERS, NUMBERS, name_of, numpy_type, output_of, refusal, run_body
from numpy.testing import assert_array_equal

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")

THREADS, SLOTS = 45, 3


def filled(shape, value, dtype):
    return wp.full(shape, value, dtype=dtype)


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_arithmetic_atomics_on_every_scalar_type(dtype, every_width):
    @wp.kernel
    def update(x: wp.array[dtype], cells: wp.array2d[dtype], tickets: wp.array2d[dtype]):
        i = wp.tid()
        slot = i % SLOTS
        wp.atomic_add(cells, 0, slot, x[i])
        wp.atomic_sub(cells, 1, slot, x[i])
        wp.atomic_min(cells, 2, slot, x[i] + 48)
        wp.atomic_max(cells, 3, slot, x[i] + 48)
        tickets[0, i] = wp.atomic_add(cells, 4, 0, 1)
        tickets[1, i] = wp.atomic_exch(cells, 4, 1, dtype(i))

    x = np.random.default_rng(0).integers(0, 4, THREADS)
    cells, tickets = filled((5, SLOTS), 50, dtype), wp.zeros((2, THREADS), dtype=dtype)
    wp.launch(update, THREADS, [wp.array(x.astype(numpy_type(dtype)), dtype=dtype), cells, tickets])
    cells, tickets, x = cells.numpy().astype(int), tickets.numpy().astype(int), x.reshape(-1, SLOTS)
    assert_array_equal(cells[:4], [50 + x.sum(0), 50 - x.sum(0), x.min(0) + 48, x.max(0) + 48])
    assert sorted(tickets[0]) == list(range(50, 50 + THREADS))
    assert sorted([*tickets[1], cells[4, 1]]) == [*range(THREADS), 50]


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_one_thread_wins_a_compare_and_swap(dtype, every_width):
    @wp.kernel
    def claim(owner: wp.array[dtype], seen: wp.array[dtype]):
        i = wp.tid()
        seen[i] = wp.atomic_cas(owner, 0, 0, dtype(i + 1))

    owner = wp.zeros(1, dtype=dtype)
    seen = output_of(claim, THREADS, owner, dim=THREADS)
    winner = int(owner.numpy()[0])
    assert seen == [0 if i + 1 == winner else winner for i in range(THREADS)]


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_bitwise_atomics_on_every_integer_type(dtype, every_width):
    @wp.kernel
    def update(x: wp.array[dtype], cells: wp.array[dtype]):
        i = wp.tid()
        wp.atomic_and(cells, 0, x[i] | 65)
        wp.atomic_or(cells, 1, x[i] & 22)
        wp.atomic_xor(cells, 2, x[i])

    x = np.random.default_rng(1).integers(0, 128, THREADS).astype(numpy_type(dtype))
    cells = filled(3, 99, dtype)
    wp.launch(update, THREADS, [x, cells])
    steps = [(operator.and_, x | 65), (operator.or_, x & 22), (operator.xor, x)]
    assert cells.numpy().tolist() == [functools.reduce(combine, values.tolist(), 99) for combine, values in steps]


@pytest.mark.parametrize(
    "dtype", [wp.vec3, wp.vec2h, wp.vec4ub, wp.vec2l, wp.mat22d, wp.quat, wp.transform], ids=name_of
)
def test_atomics_on_composites_work_by_component(dtype, every_width):
    @wp.kernel
    def update(x: wp.array[dtype], cells: wp.array[dtype]):
        i = wp.tid()
        wp.atomic_add(cells, 0, x[i])
        wp.atomic_sub(cells, 1, x[i])
        wp.atomic_min(cells, 2, x[i])
        wp.atomic_max(cells, 3, x[i] * 40)
        cells[4] += x[i]

    x = np.random.default_rng(2).integers(1, 4, (19, *dtype._shape_))
    cells = wp.array(np.full((5, *dtype._shape_), 100), dtype=dtype)
    wp.launch(update, len(x), [wp.array(x, dtype=dtype), cells])
    highest = np.maximum(100, 40 * x.max(0))
    assert_array_equal(cells.numpy(), [100 + x.sum(0), 100 - x.sum(0), x.min(0), highest, 100 + x.sum(0)])


def test_augmented_assignment_to_memory_loses_no_update_on_many_threads(every_width):
    @wp.struct
    class Tally:
        hits: int
        total: wp.vec2d

    @wp.kernel
    def tally(counts: wp.array[int], bits: wp.array[wp.uint32], tallies: wp.array[Tally]):
        i = wp.tid()
        counts[i % 3] += 1
        counts[3] -= 2
        bits[0] |= wp.uint32(1) << wp.uint32(i % 32)
        tallies[i % 2].hits += 1
        tallies[0].total[i % 2] += 0.5

    counts, bits, tallies = wp.zeros(4, dtype=int), wp.zeros(1, dtype=wp.uint32), wp.zeros(2, dtype=Tally)
    wp.launch(tally, 300_000, [counts, bits, tallies])
    assert counts.numpy().tolist() == [100_000] * 3 + [-600_000]
    assert bits.numpy()[0] == 2**32 - 1
    assert tallies.numpy()["hits"].tolist() == [150_000] * 2
    assert tallies.numpy()["total"][0].tolist() == [75_000] * 2


def test_a_spin_lock_does_not_deadlock():
    @wp.kernel
    def locked(lock: wp.array[int], out: wp.array[int]):
        while wp.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        out[0] = out[0] + wp.tid()
        wp.atomic_exch(lock, 0, 0)

    assert output_of(locked, 1, wp.zeros(1, dtype=int), dim=1000) == [sum(range(1000))]


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_atomic_min_and_max_ignore_nan(dtype):
    @wp.kernel
    def extremes(x: wp.array[dtype], out: wp.array[dtype]):
        wp.atomic_min(out, 0, x[wp.tid()])
        wp.atomic_max(out, 1, x[wp.tid()])

    assert output_of(extremes, 2, wp.array([-2.0, np.nan, 3.0, np.nan], dtype=dtype), dim=4) == [-2, 3]


def test_keywords_views_local_arrays_and_four_indices():
    body = """
        wp.atomic_add(arr=out, i=0, value=2.0)
        wp.atomic_add(out[1:], -3, x[0])
        grid = wp.zeros((2, 2, 2, 2), dtype=float)
        wp.atomic_add(grid, 1, 0, 1, n[1], 3.0)
        out[2] = wp.atomic_cas(grid, i=1, j=0, k=1, l=1, compare=3.0, value=4.0)
        out[3] = grid[1, 0, 1, 1]
    """
    assert run_body(body) == [2, 1.5, 3, 4]


def test_an_atomic_out_of_bounds_names_its_array():
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 of `out`, which has size 4"):
        run_body("wp.atomic_add(out, n[7], 1.0)")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wp.atomic_add(x[0], 0, 1.0)", "takes an array first, not float32"),
        ("wp.atomic_add(out, 0, 0, 1.0)", "takes 1 index and a value"),
        ("wp.atomic_cas(n, 0, 1)", "takes 1 index and two values"),
        ("wp.atomic_add(out, 0, n[0])", "must be float32, not int32"),
        ("wp.atomic_add(out, x[0], 1.0)", "an index must be an integer"),
        ("wp.atomic_or(out, 0, 1.0)", "does not work on elements of float32"),
        ("wp.atomic_exch(wp.zeros(1, dtype=wp.vec2), 0, wp.vec2())", "does not work on elements of vec2f"),
    ],
)
def test_misused_atomics(body, message):
    assert message in refusal(body)
