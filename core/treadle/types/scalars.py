"""The scalar dtypes, and the base class of every dtype."""

import builtins
import ctypes
import operator
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from treadle.ir import scalars as ir
from treadle.types.host import Operand

# Annotations of generic parameters. The bound lets a type checker accept any arithmetic on them.
Scalar = TypeVar("Scalar", bound=Any)
Float = TypeVar("Float", bound=Any)
Int = TypeVar("Int", bound=Any)

Leaves = tuple[tuple[ir.Type, int], ...]


class DataType:
    """A dtype is a subclass of this, and its instances are Python's copies of kernel values."""

    __slots__ = ()

    _size_: ClassVar[int]
    _alignment_: ClassVar[int]
    _shape_: ClassVar[tuple[Any, ...]] = ()
    _scalar_: ClassVar[Any] = None
    _numpy_: ClassVar[np.dtype]
    _leaves_: ClassVar[Leaves]  # the IR type and byte offset of each scalar in it
    _canonical_: ClassVar[Any] = None  # the dtype that a user's subclass stands for


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(self: "ScalarValue", other: Any) -> Any:
        if isinstance(other, float) and self._ir_.is_float:
            other = self._ir_.convert(other)
        return compare(self.value, other.value if isinstance(other, ScalarValue) else other)

    return apply


class _AsNumpy:
    """Lets NumPy 2.4 and newer take a scalar type as a `dtype`. Without it, they make arrays of objects."""

    def __get__(self, instance: object, owner: Any) -> np.dtype:
        return owner._numpy_


class ScalarValue(DataType, Operand):
    """Calling a scalar dtype is a cast: the same conversion as in a kernel."""

    __slots__ = ("value",)
    _ir_: ClassVar[ir.Type]
    _type_: ClassVar[Any]  # in ctypes, which has no half floats
    _length_ = 1
    __numpy_dtype__ = _AsNumpy()

    def __init_subclass__(cls, stored_as: ir.Type | None = None, numpy: Any = None) -> None:
        if stored_as:
            cls._ir_ = stored_as
            cls._size_ = cls._alignment_ = stored_as.size
            cls._scalar_ = cls._canonical_ = cls
            if numpy:
                cls._numpy_ = np.dtype(numpy)
            cls._leaves_ = ((stored_as, 0),)
            cls._type_ = ctypes.c_uint16 if stored_as.is_half else np.ctypeslib.as_ctypes_type(cls._numpy_)

    def __init__(self, x: Any = 0) -> None:
        number = as_number(x)
        if number is None:
            raise TypeError(f"{type(self).__name__}() takes a number, not {type(x).__name__}")
        self.value: Any = self._ir_.convert(number)

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __trunc__(self) -> int:
        return int(self.value)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value, digits)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value})"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __str__(self) -> str:
        return str(self.value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value, self._numpy_).astype(dtype or self._numpy_)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


class _Integer(ScalarValue):
    def __index__(self) -> int:
        return self.value


def as_number(value: Any) -> ir.Number | None:
    """The Python number in a Python, NumPy or Treadle scalar; None for anything else."""
    if type(value) in (float, int, builtins.bool):
        return value
    if isinstance(value, ScalarValue):
        return value.value
    if isinstance(value, builtins.bool | np.bool_):
        return builtins.bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating) or is_numpy_number(value):
        return float(value)
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype != object:
        return as_number(value[()])
    return None


class _NumpyBfloat16:
    """Importing ml_dtypes can take longer than all the rest of a cold start, so it waits until it is needed."""

    def __get__(self, instance: object, owner: type) -> np.dtype:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)


# fmt: off
class bool(ScalarValue, stored_as=ir.BOOL, numpy=np.bool_): ...
class int8(_Integer, stored_as=ir.I8, numpy=np.int8): ...
class int16(_Integer, stored_as=ir.I16, numpy=np.int16): ...
class int32(_Integer, stored_as=ir.I32, numpy=np.int32): ...
class int64(_Integer, stored_as=ir.I64, numpy=np.int64): ...
class uint8(_Integer, stored_as=ir.U8, numpy=np.uint8): ...
class uint16(_Integer, stored_as=ir.U16, numpy=np.uint16): ...
class uint32(_Integer, stored_as=ir.U32, numpy=np.uint32): ...
class uint64(_Integer, stored_as=ir.U64, numpy=np.uint64): ...
class float16(ScalarValue, stored_as=ir.F16, numpy=np.float16): ...
class bfloat16(ScalarValue, stored_as=ir.BF16): _numpy_ = _NumpyBfloat16()  # noqa: E701
class float32(ScalarValue, stored_as=ir.F32, numpy=np.float32): ...
class float64(ScalarValue, stored_as=ir.F64, numpy=np.float64): ...
# fmt: on


class handle(_Integer, stored_as=ir.U64, numpy=np.uint64):
    """The 64-bit ID of an object. It is interchangeable with `uint64`."""


class Identified:
    """An object, such as a mesh, that stands for its `id` wherever a `handle` or a `uint64` is wanted."""

    id: int


ID_TYPES: tuple[Any, ...] = (handle, uint64)
INTEGERS: tuple[Any, ...] = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATS: tuple[Any, ...] = (float16, bfloat16, float32, float64)
SCALARS: tuple[Any, ...] = (bool, *INTEGERS, *FLOATS, handle)

OF_PYTHON: dict[Any, Any] = {builtins.bool: bool, int: int32, float: float32}
_OF_NUMPY: dict[np.dtype, Any] = {scalar._numpy_: scalar for scalar in SCALARS if scalar not in (handle, bfloat16)}
# The scalars that each generic annotation stands for.
GENERIC: dict[Any, tuple[Any, ...]] = {Any: SCALARS, Scalar: (*INTEGERS, *FLOATS), Float: FLOATS, Int: INTEGERS}


def of_numpy(dtype: np.dtype) -> Any:
    """The scalar dtype that matches one of NumPy's, or None."""
    return _OF_NUMPY.get(dtype) or (
        bfloat16 if dtype.type.__name__ == "bfloat16" and dtype == bfloat16._numpy_ else None
    )


def is_numpy_number(value: Any) -> builtins.bool:
    """Whether it is a NumPy scalar of a type that kernels have."""
    return isinstance(value, np.generic) and of_numpy(value.dtype) is not None


def fit(scalar: Any, number: ir.Number, what: str) -> ir.Number:
    """`number` as a `scalar` where no cast was asked for, so rounding is the only loss allowed."""
    target = scalar._ir_
    if isinstance(number, float) and not target.is_float:
        raise TypeError(f"{what} must be {scalar.__name__}, but {number!r} is a float")
    converted = target.convert(number)
    overflowed = abs(converted) == np.inf != abs(number) if target.is_float else converted != number
    if overflowed:
        raise OverflowError(f"{what} must be {scalar.__name__}, and {number!r} does not fit in it")
    return converted


def to_python(scalar: Any, number: ir.Number) -> Any:
    """A plain number where that keeps the type (bool, int32, float32), else an instance of `scalar`."""
    return number if scalar in (float32, int32, bool) else scalar(number)
