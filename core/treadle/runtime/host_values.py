"""Python and NumPy values as the contents of arrays. Rounding is allowed; a value that does not fit is an error."""

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.runtime import layout
from treadle.runtime.layout import Shape
from treadle.types import scalars
from treadle.types.composites import MAX_COMPONENTS, Composite, matrix, vector
from treadle.types.describe import as_type, is_composite, is_generic, is_indirect, type_name, type_of
from treadle.types.packing import held_arrays, held_objects, pack
from treadle.types.scalars import Identified
from treadle.types.structs import Struct, is_struct_type


def dtype_from_numpy(numpy_dtype: Any) -> Any:
    """Return the scalar dtype that matches a NumPy dtype."""
    if not (scalar := scalars.of_numpy(numpy_dtype := np.dtype(numpy_dtype))):
        raise TypeError(f"NumPy's {numpy_dtype} has no Treadle dtype")
    return scalar


def dtype_to_numpy(warp_dtype: Any) -> Any:
    """Return the NumPy scalar type that matches a scalar dtype."""
    if (dtype := as_type(warp_dtype)) not in scalars.SCALARS:
        raise TypeError(f"{type_name(dtype)} is not a scalar dtype, and only those have a match in other libraries")
    return dtype._numpy_.type


def element_type(annotation: Any) -> Any:
    """The dtype of an array's elements that a user named."""
    return _element_of_class(annotation) if isinstance(annotation, type) else _element_of(annotation)


def _element_of(annotation: Any) -> Any:
    try:
        dtype = as_type(annotation)
    except TypeError as error:
        library = type(annotation).__module__.partition(".")[0]
        if library in sys.stdlib_module_names or library in ("numpy", "treadle", "__main__"):
            raise
        raise TypeError(f"{error}; `dtype_from_{library}` translates the dtypes of {library}") from None
    if not isinstance(dtype, type) or is_generic(dtype) or is_indirect(dtype):
        raise TypeError(f"an array needs a concrete scalar, vector, matrix or struct dtype, not {type_name(dtype)}")
    return dtype


_element_of_class = functools.lru_cache(maxsize=256)(_element_of)


def block_type(shape: Shape, scalar: Any) -> Any:
    """The vector or matrix type of this shape, or `scalar` if there is none."""
    if len(shape) not in (1, 2) or not 0 < math.prod(shape) <= MAX_COMPONENTS:
        return scalar
    return vector(shape[0], scalar) if len(shape) == 1 else matrix((shape[0], shape[1]), scalar)


def fill_type(value: Any) -> Any:
    """The dtype of an array whose every element is `value`."""
    if not isinstance(value, list | tuple | np.ndarray):
        return type_of(value)
    block = np.asarray(value)
    return block_type(block.shape, dtype_from_numpy(block.dtype))


def element_bytes(dtype: Any, value: Any) -> bytes:
    """One element's memory. A number fills a whole vector or matrix, and 0 clears a struct."""
    what = "the fill value"
    if type(value) is int and value < 0 and dtype._numpy_.kind == "u":  # -1 is a common sentinel
        modulus = 256**dtype._numpy_.itemsize
        value += modulus if -value <= modulus // 2 else 0
    number = scalars.as_number(value)
    if number == 0 and is_struct_type(dtype):
        return bytes(dtype._size_)
    if not is_composite(dtype):
        return pack(dtype, value, what)
    if number is not None:
        return pack(dtype._scalar_, number, what) * dtype._length_
    if isinstance(value, Composite) and type(value) is not dtype and value._length_ == dtype._length_:
        value = np.asarray(value).ravel()
    if isinstance(value, list | tuple | np.ndarray) and np.shape(value) == (dtype._length_,):
        return b"".join(pack(dtype._scalar_, component, what) for component in value)
    return pack(dtype, value, what)


def arrays_in(instances: Any) -> list[Any]:
    """The arrays that the struct instances among `instances` point to."""
    return [held for instance in instances if isinstance(instance, Struct) for _, _, held in held_arrays(instance)]


def held_by(values: Iterable[Any]) -> list[Any]:
    """What an array of these values must keep alive: the arrays in structs, and objects such as meshes."""
    return [each for value in values for each in (*arrays_in([value]), *held_objects(value))]


def folded_shape(shape: Shape, dtype: Any) -> Shape:
    """The shape in elements of a block of scalars. Its last axis may hold several whole vectors or matrices."""
    inner = dtype._shape_
    if not inner:
        return shape
    if shape[-len(inner) :] == inner:
        return shape[: -len(inner)] or (1,)
    if len(shape) > 1 and shape[-1] == 1 < dtype._length_:  # a column vector
        return folded_shape(shape[:-1], dtype)
    if not shape or shape[-1] % dtype._length_:
        raise ValueError(f"data of shape {shape} does not divide into {type_name(dtype)}, which has shape {inner}")
    count = shape[-1] // dtype._length_
    return (shape[:-1] or (1,)) if count == 1 else (*shape[:-1], count)


def shape_for(scalar_shape: Shape, dtype: Any, given: Any, default: Shape | None = None) -> Shape:
    """The shape of an array that is made from a block of scalars."""
    if given is not None:
        return layout.reshaped(math.prod(folded_shape((math.prod(scalar_shape),), dtype)), given)
    return layout.as_shape(folded_shape(scalar_shape, dtype)) if default is None else default


def same_scalars(first: Any, second: Any) -> bool:
    """Whether bits mean the same in both dtypes, as in vec4 and quat. Signed and unsigned integers count as one."""
    a, b = first._numpy_, second._numpy_
    return a is b or a == b or ({a.kind, b.kind} <= {"i", "u"} and a.itemsize == b.itemsize)


def convert(data: Any, dtype: Any) -> tuple[np.ndarray, Any, list[Any]]:
    """`data` in the NumPy form of `dtype` (None infers it), that dtype, and what it must keep alive."""
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"the data is not a rectangular block of values: {error}") from None
    if dtype is None and values.dtype == object and values.size and isinstance(values.flat[0], Struct | Identified):
        dtype = type_of(values.flat[0])
    if is_struct_type(dtype):
        return _records(values, dtype), dtype, held_by(values.flat) if values.dtype == object else []
    if dtype in scalars.ID_TYPES and values.dtype == object:
        ids = [value.id if isinstance(value, Identified) else value for value in values.flat]
        return _cast(np.array(ids, object).reshape(values.shape), dtype), dtype, held_by(values.flat)
    if dtype is None:
        dtype = dtype_from_numpy(values.dtype.newbyteorder("="))
    elif values.dtype.kind == "f" and dtype._numpy_.kind in "iu" and isinstance(data, list | tuple):
        values = np.array(data, object)  # NumPy turns a mix of large integers into floats, which loses bits
    return _cast(values, dtype._scalar_), dtype, []


def _records(values: np.ndarray, dtype: Any) -> np.ndarray:
    if values.dtype == dtype._numpy_:
        return values
    if values.dtype == object or values.size == 0:
        packed = b"".join(pack(dtype, value, "each element") for value in values.flat)
        return np.frombuffer(packed, dtype._numpy_).reshape(values.shape)
    raise TypeError(
        f"an array of {type_name(dtype)} needs its instances or records of {dtype._numpy_}, not {values.dtype}"
    )


def _cast(values: np.ndarray, scalar: Any) -> np.ndarray:
    target = scalar._numpy_
    if values.dtype == target:
        return values
    if scalar is scalars.handle and values.dtype == np.int64:  # how the frameworks carry handles
        return values.view(target)
    if scalars.of_numpy(values.dtype) is scalars.bfloat16:
        values = values.astype(np.float32)
    elif values.dtype == object:
        values = _numbers(values, scalar)
    elif values.dtype.kind not in "biuf":
        raise TypeError(f"{values.dtype} data cannot be converted to {type_name(scalar)}")

    if scalar in scalars.FLOATS:
        return _rounded(values, scalar)
    if target.kind in "iu" and values.size:
        limits = np.iinfo(target)
        for value in values.flat if values.dtype == object else (values.min().item(), values.max().item()):
            if not limits.min - 1 < value < limits.max + 1:  # a fraction is truncated, as in a cast
                raise OverflowError(f"the data holds {value}, which does not fit in {type_name(scalar)}")
    return values.astype(target)


def _numbers(values: np.ndarray, scalar: Any) -> np.ndarray:
    numbers = [scalars.as_number(value) for value in values.flat]
    if None in numbers:
        culprit = values.flat[numbers.index(None)]
        raise TypeError(f"the data holds a {type(culprit).__name__}, which cannot be converted to {type_name(scalar)}")
    return np.array(numbers, np.float64 if scalar in scalars.FLOATS else object).reshape(values.shape)


def _rounded(values: np.ndarray, scalar: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        rounded = values.astype(scalar._numpy_)
        infinite = np.isinf(rounded)
    if infinite.any() and (overflowed := values[infinite & np.isfinite(values)]).size:
        raise OverflowError(f"the data holds {overflowed[0]}, which does not fit in {type_name(scalar)}")
    return rounded
