"""How tensors of scalars become a kernel's arrays and values, and which dtypes its generic parameters then get."""

import math
from collections.abc import Iterable
from typing import Any

from treadle.interop.ops.specs import TensorSpec
from treadle.runtime import host_values
from treadle.runtime.tensor_values import can_be_read_as
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.composites import composite
from treadle.types.describe import accepts, is_composite, is_generic, type_name

SHORT_IDS = (scalars.int32, scalars.uint32)  # all that default JAX has


def as_elements(spec: TensorSpec, wanted: ArrayType, what: str) -> TensorSpec:
    """The array that a tensor is for a parameter."""
    found = spec if spec.dtype._scalar_ is not spec.dtype else _folded(spec, wanted)
    if found is None or not accepts(wanted, ArrayType(found.dtype, len(found.shape))):
        raise TypeError(f"{what} must be {wanted}, but it is {_described(spec)}{_advice(spec, wanted.dtype)}")
    if len(found.shape) > MAX_RANK:
        raise ValueError(f"{what} is {_described(spec)}, but an array has at most {MAX_RANK} dimensions")
    return found


def _folded(spec: TensorSpec, wanted: ArrayType) -> TensorSpec | None:
    pattern = wanted.dtype
    scalar = _viewed_scalar(spec.dtype, getattr(pattern, "_scalar_", None))
    if is_composite(pattern):
        rank = len(pattern._shape_)
    else:
        rank = len(spec.shape) - wanted.ndim if pattern is Any and wanted.ndim is not Any else 0
    if not 0 <= rank <= min(len(spec.shape), 2):
        return None
    if not rank:
        return TensorSpec(spec.shape or (1,) * (wanted.ndim == 1), scalar)
    outer, inner = spec.shape[:-rank] or (1,) * (wanted.ndim == 1), spec.shape[-rank:]
    if not is_composite(pattern):
        dtype = host_values.block_type(tuple(map(int, inner)), scalar)
        return TensorSpec(outer, dtype) if dtype is not scalar else None
    if any(size is not Any and size != given for size, given in zip(pattern._shape_, inner, strict=True)):
        return None
    if 0 in inner or not accepts(pattern._scalar_, scalar):
        return None
    return TensorSpec(outer, composite(pattern._kind_, tuple(map(int, inner)), scalar))


def _viewed_scalar(stored: Any, wanted: Any) -> Any:
    if wanted in scalars.SCALARS and host_values.same_scalars(stored, wanted):
        return wanted
    return wanted if wanted in scalars.ID_TYPES and stored in SHORT_IDS else stored


def as_value(spec: TensorSpec, wanted: Any, what: str) -> tuple[Any, Any]:
    """For a tensor that is one plain value: the dtype in which it is stored, and that which the kernel gets."""
    stored = spec.dtype
    if stored._scalar_ is stored and is_composite(wanted):
        inner = spec.shape[-len(wanted._shape_) :]
        if len(inner) == len(wanted._shape_) and 0 not in inner and (stored in scalars.FLOATS or len(inner) == 1):
            kind = wanted._kind_ if stored in scalars.FLOATS else host_values.block_type((2,), stored)._kind_
            stored = composite(kind, tuple(map(int, inner)), stored)
    declared = stored if is_generic(wanted) else wanted
    is_one = math.prod(spec.shape) * spec.dtype._size_ == stored._size_
    if not is_one or not accepts(wanted, declared) or not can_be_read_as(stored, declared):
        raise TypeError(f"{what} must be one {type_name(wanted)}, but it is {_described(spec)}")
    return stored, declared


def following(pattern: Any, leaders: Iterable[Any]) -> Any:
    """The first dtype that `pattern` accepts among those of `leaders`, their scalars, and blocks of these."""
    for dtype in leaders:
        scalar = dtype._scalar_
        if accepts(pattern, dtype):
            return dtype
        if scalar and accepts(pattern, scalar):
            return scalar
        if is_composite(pattern) and Any not in pattern._shape_ and scalar and accepts(pattern._scalar_, scalar):
            return composite(pattern._kind_, pattern._shape_, scalar)
    return None


def _described(spec: TensorSpec) -> str:
    return f"{type_name(spec.dtype)} of shape {tuple(spec.shape)}"


def _advice(spec: TensorSpec, dtype: Any) -> str:
    scalar = getattr(dtype, "_scalar_", None)
    if scalar in scalars.SCALARS and _viewed_scalar(spec.dtype._scalar_ or scalar, scalar) is not scalar:
        return f"; convert it to {type_name(scalar)}"
    return ""
