"""The memory and the kernels that the conformance suite works on."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import treadle as tr

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64")

# Views of a contiguous block of shape (2, 3, 4, 16).
LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rank 0": lambda block: block[0, 0, 0, 0, ...],
    "rank 1": lambda block: block[0, 0, 0],
    "rank 2": lambda block: block[0, 0],
    "rank 4": lambda block: block,
    "one element": lambda block: block[:1, :1, 0, 0],
    "no rows": lambda block: block[0, 0, :0],
    "no columns": lambda block: block[0, 0, :, :0],
    "offset": lambda block: block[1],
    "odd offset": lambda block: block[0, 0, 0, 1:],
    "transposed": lambda block: block[0, 0].T,
    "permuted": lambda block: block[0].transpose(1, 2, 0),
    "stepped": lambda block: block[0, 0, 0, ::3],
    "gaps between rows": lambda block: block[0, 0, :, :5],
    "broadcast": lambda block: np.lib.stride_tricks.as_strided(block, (3, 4), (0, block.itemsize)),
    "reversed": lambda block: block[0, 0, ::-1],
}

_ALIGNMENT = 64  # the most that any library asks for


def random_bits(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Aligned memory of its own, whose owner is its `base`. Floats include NaNs and subnormals."""
    scalar = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    size = math.prod(shape) * scalar.itemsize + _ALIGNMENT
    owner = np.random.default_rng(size).integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
    return np.ndarray(shape, scalar, owner, -owner.ctypes.data % _ALIGNMENT)


def aligned(values: Any, dtype: str = "float32") -> np.ndarray:
    result = random_bits(np.shape(values), dtype)
    result[...] = values
    return result


@tr.kernel
def squared_lengths(points: tr.array[tr.vec3], out: tr.array[float]) -> None:
    i = tr.tid()
    out[i] = tr.dot(points[i], points[i])


@tr.kernel
def weigh(points: tr.array[tr.vec3], weights: tr.array[float], gain: float, total: tr.array[float]) -> None:
    """Every thread reads `weights[0]`, so its gradient is a sum."""
    i = tr.tid()
    total[0] += gain * weights[0] * weights[i] * tr.dot(points[i], points[i])


@tr.kernel
def as_integers(ids: tr.array2d[tr.handle], out: tr.array2d[tr.uint64]) -> None:
    i, j = tr.tid()
    out[i, j] = tr.uint64(ids[i, j])


@tr.kernel
def first_vertices(meshes: tr.array[tr.handle], out: tr.array[tr.vec3]) -> None:
    i = tr.tid()
    out[i] = tr.mesh_get_point(meshes[i], 0)
