"""Functions that make arrays, and the annotations of a fixed rank."""

import difflib
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.runtime import host_values, layout
from treadle.runtime.array import FixedRank, array
from treadle.runtime.copying import copy
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.recording import paused
from treadle.types.arrays import IndirectArray

if TYPE_CHECKING:
    from treadle.runtime.indirect import Indirect

ShapeLike = int | Iterable[int] | None

_ARRAY_KEYWORDS = frozenset(inspect.signature(array).parameters)


if TYPE_CHECKING:  # An array's rank is not part of its Python type.
    array1d = array
    array2d = array
    array3d = array
    array4d = array
else:

    class array1d(FixedRank):
        """`array` with `ndim=1`. Annotate with `array1d[T]` or `array1d(dtype=T)`."""

        _kind, _ndim = array, 1

    class array2d(FixedRank):
        """`array` with `ndim=2`. Annotate with `array2d[T]` or `array2d(dtype=T)`."""

        _kind, _ndim = array, 2

    class array3d(FixedRank):
        """`array` with `ndim=3`. Annotate with `array3d[T]` or `array3d(dtype=T)`."""

        _kind, _ndim = array, 3

    class array4d(FixedRank):
        """`array` with `ndim=4`. Annotate with `array4d[T]` or `array4d(dtype=T)`."""

        _kind, _ndim = array, 4


def empty(
    shape: ShapeLike = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    retain_grad: bool = False,
    **kwargs: Any,
) -> array:
    """Return an uninitialised array. Other keywords, such as `strides`, go to `array`."""
    if not kwargs:
        return _dense(shape, dtype, device, pinned, zeroed=False)._with_gradient(requires_grad, retain_grad)
    if shape is None:
        shape = kwargs.pop("n", 0)
    elif "n" in kwargs:
        raise TypeError("`n` is another name for `shape`, so give only one of them")
    for keyword in kwargs.keys() - _ARRAY_KEYWORDS:
        hint = "".join(f"; did you mean `{close}`?" for close in difflib.get_close_matches(keyword, _ARRAY_KEYWORDS, 1))
        raise TypeError(f"`zeros`, `ones`, `full` and `empty` have no keyword `{keyword}`{hint}")
    return array(
        None, dtype, shape, device=device, pinned=pinned, requires_grad=requires_grad, retain_grad=retain_grad, **kwargs
    )


def _dense(shape: ShapeLike, dtype: Any, device: DeviceLike, pinned: bool, zeroed: bool) -> array:
    dtype, shape = host_values.element_type(dtype), layout.as_shape(0 if shape is None else shape)
    return array._new(dtype, shape, None, get_device(device), pinned, zeroed=zeroed)


def zeros(
    shape: ShapeLike = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    retain_grad: bool = False,
    **kwargs: Any,
) -> array:
    """Return an array of zeros."""
    if kwargs:
        return full(shape, 0, dtype, device, requires_grad, pinned, retain_grad, **kwargs)
    # The allocator can hand out pages that are already zero, without touching them.
    return _dense(shape, dtype, device, pinned, zeroed=True)._with_gradient(requires_grad, retain_grad)


def ones(
    shape: ShapeLike = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    retain_grad: bool = False,
    **kwargs: Any,
) -> array:
    """Return an array in which every scalar is one."""
    return full(shape, 1, dtype, device, requires_grad, pinned, retain_grad, **kwargs)


def full(
    shape: ShapeLike = None,
    value: Any = 0,
    dtype: Any = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    retain_grad: bool = False,
    **kwargs: Any,
) -> array:
    """Return an array whose every element is `value`, by default with the dtype that `value` has in a kernel."""
    dtype = host_values.fill_type(value) if dtype is None else dtype
    result = empty(shape, dtype, device, requires_grad, pinned, retain_grad, **kwargs)
    with paused():  # a recorded fill would discard the gradient of what is really a new input
        result.fill_(value)
    return result


def _like(
    src: "array | Indirect", device: DeviceLike, requires_grad: bool | None, pinned: bool | None, retain_grad: bool
) -> dict[str, Any]:
    if not isinstance(src, (array, IndirectArray)):
        raise TypeError(f"expected a Treadle array, not {type(src).__name__}; `from_dlpack` makes one from a tensor")
    return {
        "shape": src.shape,
        "dtype": src.dtype,
        "device": src.device if device is None else device,
        "requires_grad": src.requires_grad if requires_grad is None else requires_grad,
        "pinned": src.pinned if pinned is None else pinned,
        "retain_grad": retain_grad,
    }


def empty_like(
    src: "array | Indirect",
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    retain_grad: bool = False,
) -> array:
    """Return an uninitialised array with the shape, dtype and other settings of `src`."""
    return empty(**_like(src, device, requires_grad, pinned, retain_grad))


def zeros_like(
    src: "array | Indirect",
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    retain_grad: bool = False,
) -> array:
    """Return zeros with the shape, dtype and other settings of `src`."""
    return zeros(**_like(src, device, requires_grad, pinned, retain_grad))


def ones_like(
    src: "array | Indirect",
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    retain_grad: bool = False,
) -> array:
    """Return ones with the shape, dtype and other settings of `src`."""
    return ones(**_like(src, device, requires_grad, pinned, retain_grad))


def full_like(
    src: "array | Indirect",
    value: Any,
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    retain_grad: bool = False,
) -> array:
    """Return an array filled with `value`, with the shape, dtype and other settings of `src`."""
    return full(value=value, **_like(src, device, requires_grad, pinned, retain_grad))


def clone(
    src: "array | Indirect",
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    retain_grad: bool = False,
) -> array:
    """Return a contiguous, writable copy of `src`. Its gradient, if it has one, starts at zero."""
    result = empty_like(src, device, requires_grad, pinned, retain_grad)
    copy(result, src)
    return result


def from_numpy(
    arr: np.ndarray,
    dtype: Any = None,
    shape: ShapeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    retain_grad: bool = False,
) -> array:
    """Return a copy of a NumPy array; `from_dlpack` shares instead.

    Without `dtype`, the rows of a 2-D array become vectors, and the last two axes of a 3-D array matrices, if
    they have at most 4096 components. Larger ones stay axes.
    """
    if not isinstance(arr, np.ndarray) and (dtype is None or not isinstance(arr, list | tuple)):
        raise TypeError(f"from_numpy takes a NumPy array, or a list and a dtype, not {type(arr).__name__}")
    if dtype is None:
        dtype = host_values.block_type(arr.shape[1:], host_values.dtype_from_numpy(arr.dtype.newbyteorder("=")))
    return array(arr, dtype, shape, device=device, requires_grad=requires_grad, retain_grad=retain_grad)
