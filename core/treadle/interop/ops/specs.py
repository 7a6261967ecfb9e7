"""Tensors without their contents, and the dense arrays that stand for tensors inside an operator."""

import math
from typing import Any, NamedTuple

from treadle.runtime import layout
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.device import Device
from treadle.types import scalars
from treadle.types.describe import type_name


class TensorSpec(NamedTuple):
    """A tensor's shape and its Treadle dtype. Sizes may be a framework's symbolic integers."""

    shape: tuple[Any, ...]
    dtype: Any


def unfolded(spec: TensorSpec, what: str) -> TensorSpec:
    """As frameworks see it: vectors and matrices are trailing axes, and handles are int64."""
    scalar = spec.dtype._scalar_
    if scalar is None:
        raise TypeError(f"{what} is an array of struct {type_name(spec.dtype)}, which only Treadle's arrays can be")
    return TensorSpec((*spec.shape, *spec.dtype._shape_), scalars.int64 if scalar is scalars.handle else scalar)


def size_of(spec: TensorSpec) -> int:
    return math.prod(spec.shape)


def bytes_of(spec: TensorSpec) -> int:
    return size_of(spec) * spec.dtype._size_


def flat_zeros(spec: TensorSpec, device: Device) -> array:
    """Flat, because a batched tensor can have more axes than an array."""
    return zeros(size_of(spec), spec.dtype, device)


def viewed(a: array, spec: TensorSpec) -> array:
    if a.dtype is spec.dtype and a.shape == spec.shape:
        return a
    return a.contiguous()._dense_view(spec.dtype, layout.as_shape(spec.shape))


def viewed_like(a: array, other: array) -> array:
    return viewed(a, TensorSpec(other.shape, other.dtype))


def scalars_of(a: array) -> array:
    """In one dimension."""
    scalar = a.dtype._scalar_
    return viewed(a, TensorSpec((a.size * a.dtype._size_ // scalar._size_,), scalar))


def read_only(a: array) -> array:
    view = array._alias(a.dtype, a.shape, a.strides, a._address, a, False)
    view._grad = a._grad
    return view
