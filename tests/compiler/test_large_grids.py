"""Large launches get code for their interior, and rows of another length. Neither may change a result or a fault.

TREADLE_RANDOM_GRIDS=start:stop runs those seeds in place of the quick set.
"""

import os
import runpy

import numpy as np
import pytest
from random_grids import GridKernel

import treadle as wp
from treadle.frontend.limits import MAX_LOCAL_BYTES

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_GRIDS", "0:8").split(":")))
SHAPES = [(64, 80), (71, 67), (130, 41), (1400, 3), (17, 300), (420, 12), (4100, 1)]


def random_launch(rng, rank, shape):
    rows, columns = shape
    dim = {1: (rows * columns,), 2: shape, 3: (2, *shape)}[rank]
    count, size = int(np.prod(dim)), (rows + int(rng.choice([0, 0, 0, 2, -1])), columns + int(rng.choice([0, 0, 1])))
    arrays = {"a": rng.integers(0, 1000, size, np.int32), "flat": rng.integers(0, 1000, np.prod(size), np.int32)}
    arrays |= {"out": np.ones(count, np.int32), "sums": np.zeros(4 * count + 9, np.int32)}
    numbers = {"p": rng.choice([0, 1, 2, 3, 4, -1]), "q": rng.choice([0, 1, 1, 2, 4])}
    numbers |= {"w": rng.choice([columns] * 9 + [7, -columns]), "v": rng.choice([columns, 2 * columns, 5, count])}
    return dim, arrays, {**numbers, "n1": (*dim, 1)[1], "n2": (*dim, 1, 1)[2]}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_grid_kernels_match_numpy(seed, tmp_path):
    generator, rng = GridKernel(seed), np.random.default_rng(seed)
    (tmp_path / "generated.py").write_text(generator.source)
    kernel = runpy.run_path(str(tmp_path / "generated.py"), {"wp": wp})["kernel"]
    wp.config.simd_width = [None, None, 4, 16][seed % 4]
    usual = SHAPES[seed % len(SHAPES)]
    for shape in usual, usual, SHAPES[rng.integers(len(SHAPES))]:  # Later launches must not run code that does not fit.
        dim, arrays, numbers = random_launch(rng, generator.rank, shape)
        expected = {name: array.copy() for name, array in arrays.items()}
        arguments = [*arrays.values(), *map(int, numbers.values())]
        if generator.evaluate(dim, expected, numbers):
            with pytest.raises((IndexError, ZeroDivisionError)):
                wp.launch(kernel, dim, arguments)
            continue
        wp.launch(kernel, dim, arguments)
        for name in ("out", "sums"):
            np.testing.assert_array_equal(arrays[name], expected[name], f"{name} of {tmp_path}, {dim}, {numbers}")


@wp.kernel
def laplace_flat(f: wp.array[float], width: int, height: int, out: wp.array[float]):
    t = wp.tid()
    x, y = t % width, t // width
    left, below = wp.clamp(x - 1, 0, width - 1), (y + 1) % height
    out[t] = f[y * width + left] + f[below * width + x] - 2.0 * f[t]


def test_a_flat_grid_needs_no_division_or_check_inside(specialised):
    f, out = np.arange(64 * 128, dtype=np.float32).reshape(64, 128), np.zeros(64 * 128, np.float32)
    wp.launch(laplace_flat, f.size, [f.ravel(), 128, 64, out])
    np.testing.assert_array_equal(
        out, (np.pad(f, ((0, 0), (1, 0)), "edge")[:, :-1] + np.roll(f, -1, 0) - 2 * f).ravel()
    )
    interior = specialised[-1].interior
    assert interior.margins == ((0, 1), (1, 0))
    assert {op.name for op in interior.kernel.body.walk()}.isdisjoint({"div", "rem", "index", "select"})


def test_short_rows_are_joined_and_faults_still_name_their_thread(specialised):
    @wp.kernel
    def scale(image: wp.array3d[float], gains: wp.array[float], out: wp.array3d[float]):
        i, j, channel = wp.tid()
        assert image[i, j, channel] >= 0.0
        out[i, j, channel] = wp.exp(image[i, j, channel]) * gains[channel]

    padded, gains = np.random.default_rng(0).random((40, 50, 4), np.float32), np.float32([1, 2, 3])
    for image in padded[..., :3].copy(), padded[..., :3]:
        out = np.zeros((40, 50, 3), np.float32)
        wp.launch(scale, out.shape, [image, gains, out])
        np.testing.assert_allclose(out, np.exp(image) * gains, rtol=1e-6)
        image[17, 33, 2] = -1
        with pytest.raises(AssertionError, match=r"thread \(17, 33, 2\)"):
            wp.launch(scale, out.shape, [image, gains, out])
    assert specialised[0].axis == 1


def test_a_lock_that_only_the_edge_takes_does_not_deadlock(specialised):
    @wp.kernel
    def count_edge(lock: wp.array[int], count: wp.array[int], out: wp.array[int]):
        i = wp.tid()
        if i < 4:
            while wp.atomic_cas(lock, 0, 0, 1) != 0:
                pass
            count[0] = count[0] + 1
            wp.atomic_exch(lock, 0, 0)
        out[i] = i * i

    lock, count, out = (np.zeros(size, np.int32) for size in (1, 1, 5000))
    wp.launch(count_edge, len(out), [lock, count, out])
    assert count[0] == 4 and specialised[-1].interior


def test_local_arrays_at_the_edge_count_against_the_stack(specialised):
    @wp.kernel
    def tabulate_edge(out: wp.array[int]):
        i = wp.tid()
        if i < 4:
            table = wp.zeros(20_000, dtype=int)
            table[out[i]] = 7
            out[i] = table[i]
        out[i] = out[i] + i

    out = np.ones(5000, np.int32)
    wp.launch(tabulate_edge, len(out), [out])
    np.testing.assert_array_equal(out[:6], [0, 8, 2, 3, 5, 6])
    assert specialised[-1].width * 80_000 <= MAX_LOCAL_BYTES


def test_an_offset_that_changes_at_each_launch_stops_costing_compiles(specialised):
    @wp.kernel
    def rotate(x: wp.array[int], shift: int, out: wp.array[int]):
        out[wp.tid()] = x[(wp.tid() + shift) % x.shape[0]]

    x, out = np.arange(5000, dtype=np.int32), np.zeros(5000, np.int32)
    for shift in range(1, 40):
        wp.launch(rotate, len(x), [x, shift, out])
        np.testing.assert_array_equal(out, np.roll(x, -shift))
    assert len(specialised) <= 4


def test_a_long_recurrence_in_an_index_gets_a_guard_that_tests_each_thing_once(specialised):
    @wp.kernel
    def rotate(a: wp.array[int], out: wp.array[int], m: int, trips: int):
        i = wp.tid()
        for t in range(trips):
            x, y = i + t, i
            for _ in range(8):
                for _ in range(8):
                    x, y = x * m - y, x + y * m
            out[i] += a[x]

    a = np.arange(8200, dtype=np.int32) ** 2
    for m, expected in (0, a[:8192] + a[1:8193]), (1, 2 * a[0]):  # Whole turns, which for 1 also scale by 2**32.
        out = np.zeros(8192, np.int32)
        wp.launch(rotate, 8192, [a, out, m, 2])
        np.testing.assert_array_equal(out, expected)
    for variant in specialised:
        joins = [op for op in variant.guard.body.ops if op.name == "and"]
        assert len(joins) < len(variant.guard.body.ops) / 2
