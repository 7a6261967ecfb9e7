"""The ways in which `array(...)` gets its memory: from an address, by copying data, or by sharing it."""

import operator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle._native import core
from treadle.runtime import exports, host_values, layout, loans, transfer
from treadle.runtime.copying import check_reachable, copy
from treadle.runtime.device import CPU, Device, is_cuda_available
from treadle.runtime.layout import Shape
from treadle.runtime.recording import current_tape, is_followed, paused
from treadle.runtime.streams import get_stream
from treadle.runtime.tensor_rules import is_tensor, materialised, rules_of
from treadle.types.arrays import MAX_RANK, IndirectArray
from treadle.types.describe import type_name
from treadle.types.structs import is_struct_type

if TYPE_CHECKING:
    from treadle.runtime.array import array

_Array = TypeVar("_Array", bound="array")


def at_address(
    cls: type[_Array],
    ptr: int,
    dtype: Any,
    shape: Any,
    strides: Any,
    capacity: int | None,
    device: Device,
    pinned: bool,
) -> _Array:
    if shape is None:
        raise ValueError("`ptr` needs a `shape`")
    ptr, shape = operator.index(ptr), layout.as_shape(shape)
    strides = layout.as_strides(strides, shape, dtype._size_)
    needed = layout.byte_range(shape, strides, dtype._size_)[1]
    if not 0 <= ptr < 2**64 or (needed and not ptr):
        raise ValueError(f"ptr={ptr} is not the address of any memory")
    if capacity is not None and capacity < needed:
        raise ValueError(f"shape {shape} with strides {strides} needs {needed} bytes, but capacity={capacity}")
    pinned = pinned and device.is_cpu and is_cuda_available()
    if needed and (device.is_cuda or pinned) and (holder := transfer.device_of(ptr)) not in (device, CPU):
        raise ValueError(f"ptr={ptr:#x} is memory of {holder}, not of {device}")
    new = cls._alias(dtype, shape, strides, ptr, None, True, device.ordinal, pinned)
    new._capacity = capacity
    loans.lend(new)
    return new


def copy_of(cls: type[_Array], data: Any, dtype: Any, shape: Any, device: Device, pinned: bool) -> _Array:
    if not isinstance(data, cls | np.ndarray) and is_tensor(data):
        data = _readable(data, dtype)
    if not isinstance(data, cls):
        values, dtype, held = host_values.convert(data, dtype)
        return _of_values(cls, values, dtype, host_values.shape_for(values.shape, dtype, shape), held, device, pinned)

    dtype = dtype or data.dtype
    shape = host_values.shape_for(
        exports.scalar_layout(data).shape, dtype, shape, data.shape if data.dtype is dtype else None
    )
    if dtype._numpy_ != data.dtype._numpy_:
        values, dtype, _ = host_values.convert(data._values(), dtype)
        return _of_values(cls, values, dtype, shape, [], device, pinned)
    new = cls._new(dtype, shape, None, device, pinned, zeroed=False)
    copy(new._dense_view(data.dtype, data.shape), data)
    return new


def recordable(data: Any, dtype: Any, wants_gradient: bool) -> Any:
    """`data`, or where a recorder must follow the copy of it, a plain array that leads back to its gradient."""
    if (recorder := current_tape()) is None or isinstance(data, core.ArrayBase):
        return data
    if isinstance(data, IndirectArray):
        return data.contiguous()  # type: ignore[attr-defined]
    if not wants_gradient or not is_followed(data):
        return data
    shared = recorder._adopt(data, _readable(data, dtype))
    return data if shared is None else shared


def record_copy(recorder: Any, new: "array", source: "array") -> None:
    """Tell a recorder that `new` was made from the values of `source`."""
    if new.dtype._numpy_ == source.dtype._numpy_ or new.dtype._scalar_ is source.dtype._scalar_ is not None:
        recorder._copied(new._dense_view(source.dtype, source.shape), source)
    else:
        what = f"converting {type_name(source.dtype)} to {type_name(new.dtype)} with `array(...)`"
        recorder._record_operation(what, reads=[source], writes=[new], backward=None)


def _readable(tensor: Any, dtype: Any) -> Any:
    """A tensor's values, for one copy. NumPy reads its own interface, as it can convert what cannot be shared."""
    if hasattr(tensor, "__array_interface__") and not hasattr(tensor, "__dlpack__") and not rules_of(type(tensor)):
        return np.asarray(tensor)
    return core.as_array(materialised(tensor), _import_type(tensor, dtype), -1, False)


def _of_values(
    cls: type[_Array], values: np.ndarray, dtype: Any, shape: Shape, held: list["array"], device: Device, pinned: bool
) -> _Array:
    check_reachable(held, device)
    host = on_host(cls, values, dtype, shape, held, pinned and device.is_cpu)
    if device.is_cpu and (host._is_idle or not get_stream(CPU).is_capturing):
        return host
    new = cls._new(dtype, shape, None, device, pinned, zeroed=False)
    copy(new, host)
    return new


def on_host(
    cls: type[_Array], values: np.ndarray, dtype: Any, shape: Shape, held: list["array"], pinned: bool = False
) -> _Array:
    """A copy that is made at once, whatever the current stream."""
    new = cls._new(dtype, shape, None, CPU, pinned, zeroed=False)
    if is_struct_type(dtype):  # NumPy skips the padding
        new._fill(bytes(dtype._size_))
    new._host_view().reshape(values.shape)[...] = values
    new._hold(held)
    return new


def source_for(cls: type[_Array], target: Any, data: Any) -> _Array:
    """A host array of the values in a list or a NumPy array, which is about to be copied into `target`."""
    if (recorder := current_tape()) is None:
        values, dtype, held = host_values.convert(data, target.dtype)
    else:
        loans.warn_if_cut(recorder, target, data)
        with paused():
            values, dtype, held = host_values.convert(data, target.dtype)
    shape = host_values.shape_for(values.shape, dtype, None)
    # If nothing looks at the source after that copy has returned, NumPy's own memory will do.
    is_copied_at_once = recorder is None and isinstance(target, cls) and target._is_idle
    if is_copied_at_once and dtype._scalar_ and not held and values.flags.c_contiguous and values.flags.aligned:
        return cls._alias(dtype, shape, layout.dense_strides(shape, dtype._size_), values.ctypes.data, values, False)
    return on_host(cls, values, dtype, shape, held)


def share(cls: type[_Array], data: Any, dtype: Any, shape: Any) -> Any:
    try:
        if not isinstance(data, cls):
            data = core.import_tensor(data, _import_type(data, dtype, dtype and (dtype._scalar_ or dtype)))
        elif dtype not in (None, data.dtype) and not host_values.same_scalars(data.dtype, dtype):
            raise TypeError(f"{type_name(data.dtype)} data cannot be viewed as {type_name(dtype)}")
    except TypeError as error:
        raise TypeError(f"copy=False shares memory, but {error}") from None
    if dtype is not None and not data.dtype._shape_ and data.shape[data.ndim - len(dtype._shape_) :] != dtype._shape_:
        shared = data._dense_view(dtype, host_values.folded_shape(data.shape, dtype))
    else:
        shared = data.view(dtype or data.dtype)
    if shape is not None and (shape := layout.reshaped(shared.size, shape)) != shared.shape:
        shared = shared.reshape(shape)
    return shared


def _import_type(tensor: Any, dtype: Any, scalar: Any = None) -> Any:
    """A tensor is imported as scalars, or as `dtype` if it has too many axes for that."""
    return dtype if getattr(tensor, "ndim", 0) > MAX_RANK else scalar
