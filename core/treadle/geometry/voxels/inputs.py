"""What users describe a new volume with, checked and turned into what the builder takes."""

import math
from typing import Any

import numpy as np

from treadle.errors import GradientError
from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.grid import check_size
from treadle.geometry.nanovdb.layout import LEAF, GridType
from treadle.geometry.voxels.sampling import NO_GRADIENT
from treadle.runtime.array import array
from treadle.runtime.host_values import dtype_from_numpy, element_bytes
from treadle.runtime.recording import is_followed
from treadle.runtime.tensors import as_array
from treadle.types import aliases, scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import type_name, type_of

_INT32 = np.iinfo(np.int32)
_FLOAT32 = np.finfo(np.float32)


def on_host(values: Any, what: str) -> np.ndarray:
    """An array, a tensor of any framework and device, or nested lists of numbers."""
    if not isinstance(values, array | np.ndarray) and hasattr(values, "__dlpack__"):
        values = as_array(values, ArrayType(Any, Any), False, f"`{what}`")
    try:
        found = values._values() if isinstance(values, array) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"`{what}` is not an array of numbers: {error}") from None
    if not np.can_cast(found.dtype, np.float64):
        raise TypeError(f"`{what}` must hold real numbers, not {found.dtype if found.ndim else repr(values)}")
    return found


def _constant(values: Any, what: str) -> np.ndarray:
    """`on_host` for numbers on which samples of the volume depend smoothly."""
    if is_followed(values):
        raise GradientError(f"making a volume would cut the gradient of `{what}`: {NO_GRADIENT}")
    return on_host(values, what)


def _finite(values: Any, what: str, *shapes: tuple[int, ...]) -> np.ndarray:
    found = _constant(values, what).astype(np.float64)
    if found.shape not in shapes:
        raise ValueError(f"`{what}` must have the shape {' or '.join(map(str, shapes))}, not {found.shape}")
    if not (np.abs(found) <= _FLOAT32.max).all():
        raise ValueError(f"`{what}` must be finite in float32, but is {found.tolist()}")
    return found


class Frame:
    """The affine map from index space to world space."""

    def __init__(self, voxel_size: Any, transform: Any, translation: Any, what: str = "translation") -> None:
        if (voxel_size is None) == (transform is None):
            raise ValueError("give either `voxel_size` or `transform`, and not both")
        if transform is None:
            sizes = _finite(voxel_size, "voxel_size", (), (3,))
            if (sizes < _FLOAT32.tiny).any():
                raise ValueError(f"`voxel_size` must be positive, but is {sizes.tolist()}")
            self.matrix = np.eye(3) * sizes
        else:
            self.matrix = _finite(transform, "transform", (3, 3), (9,)).reshape(3, 3)
            lengths = np.linalg.norm(self.matrix, axis=0)
            if (lengths < _FLOAT32.tiny).any() or np.linalg.matrix_rank(self.matrix / lengths) < 3:
                raise ValueError(f"`transform` must have an inverse, but is {self.matrix.tolist()}")
        self.inverse = _finite(np.linalg.inv(self.matrix), "the inverse of transform", (3, 3))
        self.translation = _finite(translation, what, (3,))

    def nearest_voxels(self, points: np.ndarray) -> np.ndarray:
        """Whole floats. The arithmetic is a kernel's, so that sampling at a point finds the voxel made for it."""
        real = np.float64 if points.dtype == np.float64 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            shifted, inverse = points.astype(real) - self.translation.astype(real), self.inverse.astype(real)
            exact = sum(shifted[:, axis, None] * inverse[:, axis] for axis in range(3))
            whole = np.trunc(exact)
            return whole + np.trunc(2 * (exact - whole))


def chosen_points(points: Any, mask: Any, frame: Frame, what: str) -> np.ndarray:
    """The coordinates of the voxels at `points`, which may not fit in an int32. Floats are in world space."""
    found = on_host(points, what)
    if found.shape == (0,):
        found = found.reshape(0, 3)
    if found.ndim != 2 or found.shape[1] != 3 or found.dtype == bool:
        raise ValueError(f"`{what}` must be 3-vectors or N x 3 numbers, not {found.dtype} of shape {found.shape}")
    if mask is not None:
        if (wanted := on_host(mask, "point_mask")).shape != found.shape[:1]:
            raise ValueError(f"`point_mask` must have the shape {found.shape[:1]}, not {wanted.shape}")
        found = found[wanted != 0]
    return found if found.dtype.kind in "iu" else frame.nearest_voxels(found)


def as_voxels(coordinates: np.ndarray, what: str) -> np.ndarray:
    if coordinates.dtype != np.int32:
        wide = coordinates.astype(np.float64)
        if not (fits := ((wide >= _INT32.min) & (wide <= _INT32.max)).all(axis=1)).all():
            raise ValueError(f"`{what}` gives the voxel {coordinates[~fits][0].tolist()}, which is not three int32s")
    return coordinates.astype(np.int32, copy=False)


def tiles_of_box(low: Any, high: Any, frame: Frame | None, type_: GridType) -> np.ndarray:
    """A voxel in each tile that meets a box, which is in world space if there is a `frame`."""
    box = np.stack([_finite(low, "min", (3,)), _finite(high, "max", (3,))])
    if (box[0] > box[1]).any():
        raise ValueError(f"`min` must not exceed `max`, but they are {box[0].tolist()} and {box[1].tolist()}")
    whole = np.trunc(box) if frame is None else np.rint((box - frame.translation) / frame.matrix.diagonal())
    first, last = as_voxels(whole, "min` or `max") >> 3
    counts = (last - first + 1).tolist()
    check_size(math.prod(counts) * type_.nodes[LEAF].itemsize)
    return (np.indices(counts, np.int32).reshape(3, -1).T + first) << 3


def background_of(value: Any) -> tuple[GridType, Any]:
    """The type of grid that a `bg_value` asks for, and the value as NumPy stores it."""
    if value is None:
        return layout.INDEX, 0
    if isinstance(value, list | tuple | np.ndarray):
        dtype: Any = {(3,): aliases.vec3f, (4,): aliases.vec4f}.get(on_host(value, "bg_value").shape)
    elif isinstance(value, np.generic):
        dtype = dtype_from_numpy(value.dtype)
    else:
        dtype = type_of(value) if isinstance(value, int | float | scalars.DataType) else None
    if dtype not in layout.VALUE_TYPES:
        names = ", ".join(map(type_name, layout.VALUE_TYPES))
        raise TypeError(f"`bg_value` must be None, 3 or 4 numbers, or one of {names}, not {value!r}")
    return layout.VALUE_TYPES[dtype], np.frombuffer(element_bytes(dtype, value), layout.VALUE_TYPES[dtype].value)[0]


def dense_blocks(data: Any, bg_value: Any) -> tuple[GridType, Any, np.ndarray]:
    """The type and background of a grid of `data`, and its values by tile and then by voxel, with padding."""
    values = _constant(data, "ndarray")
    if values.ndim != 3 and values.shape[3:] != (3,):
        raise ValueError(f"`ndarray` must have the shape (X, Y, Z) or (X, Y, Z, 3), not {values.shape}")
    given = _constant(getattr(bg_value, "value", bg_value), "bg_value")
    if given.shape not in ((), values.shape[3:]):
        raise ValueError(f"`bg_value` of shape {given.shape} does not suit an `ndarray` of shape {values.shape}")
    if values.ndim == 4:
        type_, background = background_of(np.broadcast_to(given, 3).tolist())
    else:
        type_, background = background_of(int(given) if isinstance(bg_value, int) else float(given))
    counts = [-(-size // 8) for size in values.shape[:3]]
    check_size(math.prod(counts) * type_.nodes[LEAF].itemsize)
    padded = np.full([*(8 * count for count in counts), *values.shape[3:]], background)
    inside = padded[*map(slice, values.shape)]
    with np.errstate(invalid="ignore"):
        inside[...] = values
    if type_.dtype is scalars.int32 and (inside != values).any():
        raise ValueError(
            f"an int `bg_value` makes a volume of int32, which cannot hold {values[inside != values][0]}; "
            f"give bg_value={float(bg_value)} for float32"
        )
    blocks = padded.reshape(counts[0], 8, counts[1], 8, counts[2], 8, *values.shape[3:])
    return type_, background, np.moveaxis(blocks, (1, 3), (3, 4))
