"""Other libraries' tensors as arrays. The protocols are native; this is what they ask of Python."""

from typing import Any

import numpy as np

from treadle._native import core
from treadle.runtime import cuda_tensors, exports, fast_paths, host_values, loans
from treadle.runtime.array import ArrayDescriptor, array
from treadle.runtime.device import device_at
from treadle.runtime.recording import current_tape
from treadle.runtime.tensor_rules import TensorRules, materialised, rules_of
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.composites import composite
from treadle.types.describe import accepts, is_composite, is_generic, type_name
from treadle.types.structs import is_struct_type


@fast_paths.behind(core.fast_from_dlpack)
def from_dlpack(source: Any, dtype: Any = None, *, copy: bool = False) -> array:
    """Return an array that shares the memory of a tensor, a buffer or a DLPack capsule, and keeps it alive.

    `dtype` folds trailing axes into vectors or matrices, or views integers with the other signedness or as handles.
    `copy=True` gives a contiguous, writable copy of the values on the same device instead.
    """
    if not copy:
        return core.import_tensor(source, dtype)
    if type(source).__name__ == "PyCapsule" or isinstance(source, array):  # which `as_array` does not convert
        return core.import_tensor(source, dtype)._clone()
    return core.as_array(materialised(source), dtype, -1, False)._clone()


@fast_paths.behind(core.fast_to_dlpack)
def to_dlpack(wp_array: array) -> Any:
    """Return a legacy DLPack capsule that shares the array's memory. It can be imported once.

    Such a capsule cannot say that memory is read-only, and CUDA memory is made ready only for the legacy default
    stream, so prefer handing the array itself to a `from_dlpack`.
    """
    if not isinstance(wp_array, array):
        raise TypeError(f"expected a Treadle array, not {type(wp_array).__name__}")
    capsule = exports.capsule(wp_array, None, False, False)
    loans.note_host_use(wp_array, is_shared=True)
    return capsule


def as_array(value: Any, wanted: ArrayType, written: bool, what: str) -> array:
    """`value` as an array of a possibly generic type, for one call or until `_retain`. Errors begin with `what`."""
    try:
        dtype = _inferred_dtype(value, wanted) if is_generic(wanted.dtype) else wanted.dtype
        result: array = core.as_array(value, dtype, -1 if wanted.ndim is Any else wanted.ndim, written)
    except (TypeError, ValueError, BufferError) as error:
        kind = next(kind for kind in (TypeError, ValueError, BufferError) if isinstance(error, kind))
        raise kind(f"{what}: {error}") from None
    if not accepts(wanted, result.__treadle_type__):
        raise TypeError(f"{what} must be {wanted}, not {result.__treadle_type__}")
    return result


def followed(value: Any, wanted: ArrayType, written: bool, what: str) -> array:
    """`as_array` for work that a tape records. If a tensor requires a gradient, the result then shares that too."""
    result = as_array(value, wanted, written, what)
    if result is value or result.requires_grad or (tape := current_tape()) is None:
        return result
    return result if (shared := tape._adopt(value, result)) is None else shared


def _inferred_dtype(value: Any, wanted: ArrayType) -> Any:
    """The vector or matrix type that a foreign tensor's trailing axes make. None stands for the value's own dtype."""
    pattern = wanted.dtype
    if isinstance(value, array | ArrayDescriptor) or not is_composite(pattern):
        return None
    tensor = core.as_array(value, None, -1, False)
    shape = tensor.shape[-len(pattern._shape_) :]
    if len(shape) < len(pattern._shape_) or any(
        size not in (Any, n) for size, n in zip(pattern._shape_, shape, strict=True)
    ):
        raise TypeError(f"data of shape {tensor.shape} cannot be viewed as {type_name(pattern)}")
    return composite(pattern._kind_, shape, tensor.dtype)


# ---- Services to the native half ----

_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = 0, 1, 2, 4, 5, 6
_CODE_OF_KIND = {"i": _INT, "u": _UINT, "f": _FLOAT, "b": _BOOL}
_DLPACK_TYPES = {
    scalar: (_BFLOAT if scalar is scalars.bfloat16 else _CODE_OF_KIND[scalar._numpy_.kind], 8 * scalar._size_)
    for scalar in scalars.SCALARS
    if scalar is not scalars.handle
}
_SCALARS = {dlpack_type: scalar for scalar, dlpack_type in _DLPACK_TYPES.items()}


def _describe_dtype(annotation: Any) -> tuple[Any, ...]:
    dtype = host_values.element_type(annotation)
    is_handle = dtype._scalar_ is scalars.handle
    # Handles travel as int64, since Paddle and torch can do little with uint64.
    stored = _DLPACK_TYPES.get(scalars.int64 if is_handle else dtype._scalar_, (0, 0))
    shape = dtype._shape_
    return dtype, type_name(dtype), dtype._size_, dtype._alignment_, stored, len(shape), (*shape, 0, 0)[:2], is_handle


def _dtype_of_scalar(code: int, bits: int) -> Any:
    if (code, bits) not in _SCALARS:
        name = f"complex{bits}" if code == _COMPLEX else f"{bits}-bit values of DLPack type code {code}"
        raise TypeError(f"Treadle has no dtype for {name}")
    return _SCALARS[code, bits]


def _describe_tensor_type(tensor_type: type) -> TensorRules:
    return rules_of(tensor_type) or TensorRules(current_stream=cuda_tensors.published_stream)


def _import_interface(source: Any, dtype: Any) -> array:
    if not hasattr(source, "__array_interface__"):
        if (described := getattr(source, "__cuda_array_interface__", None)) is not None:
            return cuda_tensors.import_interface(source, described, dtype)
        raise TypeError(f"expected an array or a tensor, not {type(source).__name__}")
    values = np.asarray(source)
    if is_struct_type(dtype):
        if values.dtype != dtype._numpy_:
            raise TypeError(f"{values.dtype} data cannot be viewed as {type_name(dtype)}, which is {dtype._numpy_}")
    elif not values.dtype.isnative:
        raise TypeError(f"{values.dtype} data has the wrong byte order to be shared; `array(data)` makes a copy")
    elif values.dtype.names:
        raise TypeError("structured data can be shared only as a struct dtype with the same layout")
    else:
        scalar = host_values.dtype_from_numpy(values.dtype)
        # An array cannot hold more axes than this, so they are folded before it is made.
        if values.ndim > MAX_RANK and is_composite(dtype) and dtype._scalar_ is scalar:
            bits = core.import_tensor(values.view(f"u{values.itemsize}"), _unsigned_twin(dtype))
            return bits.view(dtype)
        dtype = scalar
    return array._alias(dtype, values.shape, values.strides, values.ctypes.data, values, values.flags.writeable)


def _unsigned_twin(dtype: Any) -> Any:
    return host_values.block_type(dtype._shape_, _SCALARS[_UINT, 8 * dtype._scalar_._size_])


core.configure_arrays(
    array,
    ArrayDescriptor,
    device_at,
    _describe_dtype,
    _dtype_of_scalar,
    _describe_tensor_type,
    cuda_tensors.request_capsule,
    _import_interface,
)
