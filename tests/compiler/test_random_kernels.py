"""Random kernels give the same bits at every SIMD width, and the values that plain Python gives.

TREADLE_RANDOM_KERNELS=start:stop runs those seeds in place of the quick set.
"""

import os
import runpy

import numpy as np
import numpy_oracle
import pytest
from mirrored_launch import launch_as_on_the_cpu
from random_kernels import BINS, COMPOSITES, SLOTS, Generator

import treadle as wp

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_KERNELS", "0:20").split(":")))


def random_values(rng, type_, shape):
    if type_ == "Pair":
        values = np.zeros(shape, numpy_oracle.PAIR)
        for field, part in (("count", "int32"), ("point", "vec3"), ("small", "uint8")):
            values[field] = random_values(rng, part, shape)
        return values
    scalar, inner = COMPOSITES.get(type_, (type_, ()))
    dtype, shape = numpy_oracle.DTYPES[scalar], shape + inner
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        anything = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.2, anything, rng.integers(-9, 9, shape).astype(dtype))
    return (rng.normal(size=shape) * 4).astype(dtype)


def make_launch(seed, generator):
    """Sizes are not multiples of any width, and some arrays have gaps."""
    rng = np.random.default_rng(seed)
    dim = (int(rng.choice([37, 67])),) if generator.rank == 1 else (3, int(rng.choice([3, 19])))
    n = int(np.prod(dim))
    arguments = [
        np.int32(n),
        np.int32(dim[-1]),
        rng.permutation(n).astype(np.int32),
        random_values(rng, "float32", (n, 3)),
    ]
    arguments += [np.zeros(BINS, np.int32), np.zeros(3, np.int32), np.zeros(n, np.float32)]
    for type_ in generator.types:
        for shape in (n,), (n,), (n, SLOTS):
            step = int(rng.choice([1, 1, 1, 2, -1]))
            arguments.append(random_values(rng, type_, (n * abs(step), *shape[1:]))[::step])
    return dim, arguments


def run(kernel, dim, arguments, width):
    wp.config.simd_width = width
    views = [
        wp.array(
            ptr=value.ctypes.data,
            dtype=p.type.dtype,
            shape=value.shape[: p.type.ndim],
            strides=value.strides[: p.type.ndim],
        )
        if value.ndim
        else value
        for p, value in zip(kernel.parameters, arguments, strict=True)
    ]
    wp.launch(kernel, dim, views)
    return arguments


def assert_same(kernel, actual, expected):
    for parameter, a, b in zip(kernel.parameters, actual, expected, strict=True):
        for x, y in [(a[field], b[field]) for field in a.dtype.names] if a.dtype.names else [(a, b)]:
            if x.dtype.kind not in "iub":
                x, y = x.astype(np.float64), y.astype(np.float64)
                np.testing.assert_array_equal(np.signbit(x) & (x == x), np.signbit(y) & (y == y), parameter.name)
            np.testing.assert_array_equal(x, y, parameter.name)


def load(generator, folder):
    path = folder / "generated.py"
    path.write_text(generator.source)
    return runpy.run_path(str(path), {"wp": wp})["kernel"]


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_kernels_match_plain_python(seed, tmp_path):
    generator = Generator(seed)
    kernel = load(generator, tmp_path)
    dim, expected = make_launch(seed, generator)
    numpy_oracle.run(generator.source, dim, expected)
    for width in (1, [8, 8, 4, 16][seed % 4]):
        assert_same(kernel, run(kernel, *make_launch(seed, generator), width), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_code_for_the_gpu_matches_plain_python(seed, tmp_path, cuda):
    generator = Generator(seed)
    kernel = load(generator, tmp_path)
    dim, expected = make_launch(seed, generator)
    numpy_oracle.run(generator.source, dim, expected)
    dim, actual = make_launch(seed, generator)
    launch_as_on_the_cpu(kernel, dim, actual, block_dim=32, max_blocks=seed % 2)
    assert_same(kernel, actual, expected)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_code_for_other_processors_matches_plain_python(seed, tmp_path, other_processor):
    generator = Generator(10**6 + seed)
    kernel = load(generator, tmp_path)
    dim, expected = make_launch(seed, generator)
    numpy_oracle.run(generator.source, dim, expected)
    assert_same(kernel, run(kernel, *make_launch(seed, generator), (4, 16)[seed // 4 % 2]), expected)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_any_kernel_is_the_same_in_lanes(seed, tmp_path):
    generator = Generator(-1 - seed, inexact=True)
    kernel = load(generator, tmp_path)
    one_lane = run(kernel, *make_launch(seed, generator), 1)
    assert_same(kernel, run(kernel, *make_launch(seed, generator), 8), one_lane)
