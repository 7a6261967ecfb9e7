"""Python values to the bytes that kernels read, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.types import scalars
from treadle.types.composites import Composite, is_sequence
from treadle.types.describe import accepts, as_type, is_composite, type_name
from treadle.types.scalars import DataType, Identified, ScalarValue, as_number, fit


def pack(dtype: Any, value: Any, what: str) -> bytes:
    """The memory of `value` as a `dtype`. Errors begin with `what`."""
    if issubclass(dtype, ScalarValue):
        if isinstance(value, Identified) and dtype in scalars.ID_TYPES:
            value = value.id
        if (number := as_number(value)) is not None:
            return dtype._ir_.to_bytes(fit(dtype, number, what))
    elif isinstance(value, DataType) and not isinstance(value, ScalarValue):
        if accepts(dtype, as_type(type(value))):
            return bytes(value._bytes)  # type: ignore[attr-defined]
    elif is_composite(dtype) and _holds_components(value):
        try:
            _refuse_tensors_in(value)
            return bytes(dtype(value)._bytes)
        except (TypeError, ValueError, OverflowError) as error:
            kind = OverflowError if isinstance(error, OverflowError) else TypeError
            raise kind(f"{what} must be {type_name(dtype)}: {error}") from None
    raise TypeError(f"{what} must be {type_name(dtype)}, not {type(value).__name__}")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _holds_components(value: Any) -> bool:
    return not _is_tensor(value) and (is_sequence(value) or as_number(value) is not None)


def _refuse_tensors_in(value: Any) -> None:
    """Only a constructor that the user calls reads a tensor. It may carry a tangent, which nothing here can see."""
    for item in value if isinstance(value, Sequence) else ():
        if _is_tensor(item):
            raise TypeError(f"it takes numbers, not {type(item).__name__}, whose derivative would be lost")
        if isinstance(item, tuple | list):
            _refuse_tensors_in(item)


def unpack(dtype: Any, data: bytes | bytearray) -> Any:
    """An instance of `dtype` with a copy of `data`. The array fields of a struct are None."""
    if issubclass(dtype, ScalarValue):
        return dtype(dtype._ir_.from_bytes(data))
    return dtype._from_bytes(data)


def unpack_plain(dtype: Any, data: bytes | bytearray) -> Any:
    """Like `unpack`, but a bool, int32 or float32 is a plain Python number."""
    if issubclass(dtype, ScalarValue):
        return scalars.to_python(dtype, dtype._ir_.from_bytes(data))
    return dtype._from_bytes(data)


def held_arrays(instance: Any) -> list[tuple[int, str, Any]]:
    """The byte offset, dotted name and array of each array field, at any depth, that is not None."""
    return [] if isinstance(instance, ScalarValue | Composite) else instance._held_arrays()


def held_objects(value: Any) -> list[Identified]:
    """The value if it is an object such as a mesh, or those that were assigned to a struct's fields at any depth."""
    if isinstance(value, Identified):
        return [value]
    return value._held_objects() if hasattr(value, "_held_objects") else []
