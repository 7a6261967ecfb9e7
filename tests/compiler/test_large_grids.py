"""Large launches get code for their interior, and rows of another length. Neither may change a result or a fault.

TREADLE_RANDOM_GRIDS=start:stop runs those seeds in place of the quick set.
"""

import os
import runpy

import numpy as np
import pytest
from random_grids import GridKernel

import treadle as wp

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
