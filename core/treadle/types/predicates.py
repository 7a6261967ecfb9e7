"""Questions about types (`type_is_*`) and about values (`is_*`)."""

from collections.abc import Callable
from typing import Any

from treadle.types import describe, scalars
from treadle.types.composites import Matrix, Quaternion, Transformation, Vector
from treadle.types.structs import is_struct_type


def _normalised(type_: Any) -> Any:
    try:
        return describe.as_type(type_)
    except TypeError:
        return None


def _is_kind(type_: Any, kind: type) -> bool:
    return isinstance(type_, type) and issubclass(type_, kind)


def type_is_int(t: Any) -> bool:
    """Whether `t` is a signed or unsigned integer type."""
    return _normalised(t) in scalars.INTEGERS


def type_is_float(t: Any) -> bool:
    """Whether `t` is a floating-point type."""
    return _normalised(t) in scalars.FLOATS


def type_is_scalar(t: Any) -> bool:
    """Whether `t` is an integer or floating-point type."""
    return type_is_int(t) or type_is_float(t)


def type_is_vector(t: Any) -> bool:
    """Whether `t` is a vector type."""
    return _is_kind(t, Vector)


def type_is_matrix(t: Any) -> bool:
    """Whether `t` is a matrix type."""
    return _is_kind(t, Matrix)


def type_is_quaternion(t: Any) -> bool:
    """Whether `t` is a quaternion type."""
    return _is_kind(t, Quaternion)


def type_is_transformation(t: Any) -> bool:
    """Whether `t` is a transform type."""
    return _is_kind(t, Transformation)


def type_is_composite(t: Any) -> bool:
    """Whether `t` is a vector, matrix, quaternion or transform type."""
    return describe.is_composite(t)


def type_is_value(t: Any) -> bool:
    """Whether `t` is a scalar, bool, handle or composite type."""
    return _normalised(t) in scalars.SCALARS or type_is_composite(t)


def type_is_struct(t: Any) -> bool:
    """Whether `t` was made by `@struct`."""
    return is_struct_type(t) and not describe.is_indirect(t)


def type_is_array(t: Any) -> bool:
    """Whether `t` is the class or an annotation of any kind of array."""
    return describe.is_array_type(t) or hasattr(t, "__treadle_type__")


def _of_value(predicate: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def holds(x: Any) -> bool:
        return predicate(type(x))

    holds.__name__ = holds.__qualname__ = predicate.__name__.removeprefix("type_")
    holds.__doc__ = f"Whether `{predicate.__name__}` holds for the type of `x`."
    return holds


is_int = _of_value(type_is_int)
is_float = _of_value(type_is_float)
is_scalar = _of_value(type_is_scalar)
is_vector = _of_value(type_is_vector)
is_matrix = _of_value(type_is_matrix)
is_quaternion = _of_value(type_is_quaternion)
is_transformation = _of_value(type_is_transformation)
is_composite = _of_value(type_is_composite)
is_value = _of_value(type_is_value)
is_struct = _of_value(type_is_struct)
is_array = _of_value(type_is_array)


def types_equal(a: Any, b: Any) -> bool:
    """Whether `a` and `b` name one type, as `float` and `float32` do."""
    return _normalised(a) is not None and _normalised(a) == _normalised(b)


def type_repr(t: Any) -> str:
    """The name of `t` in messages."""
    return describe.type_name(_normalised(t) or t)


def type_size(t: Any) -> int:
    """The number of components in a value of `t`."""
    return getattr(describe.as_type(t), "_length_", 1)


def type_ctype(dtype: Any) -> Any:
    """The ctypes type with the memory of a scalar or composite type. A half float is a `c_uint16`."""
    if not type_is_value(dtype) or describe.is_generic(concrete := describe.as_type(dtype)):
        raise TypeError(f"{type_repr(dtype)} has no ctypes type")
    return concrete._type_ * concrete._length_ if concrete._shape_ else concrete._type_


def type_size_in_bytes(dtype: Any) -> int:
    """The bytes that a value of `dtype` takes in an array."""
    if describe.is_generic(concrete := describe.as_type(dtype)):
        raise TypeError(f"{describe.type_name(concrete)} is generic, so it has no size")
    return concrete._size_
