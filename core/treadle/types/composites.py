"""Vectors, matrices, quaternions and transforms: fixed-size blocks of one scalar type."""

import contextlib
import copyreg
import math
import operator
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from treadle.ir.scalars import Number
from treadle.types import scalars
from treadle.types.host import Operand
from treadle.types.scalars import DataType, as_number, fit, to_python

MAX_COMPONENTS = 4096

_STRUCT_CODES = {scalars.int64: "q", scalars.uint64: "Q", scalars.handle: "Q"}  # the others are NumPy's

_classes: dict[tuple[Any, ...], Any] = {}


class Composite(DataType, Operand):
    _kind_: ClassVar[Any]  # Vector, Matrix, Quaternion or Transformation
    _length_: ClassVar[int]  # number of scalars
    _named_: ClassVar[dict[str, int | slice]] = {}  # components that are attributes too
    _scalar_: ClassVar[Any] = Any
    _wp_scalar_type_: ClassVar[Any]  # Warp's name for `_scalar_`, which programs read
    _type_: ClassVar[Any]  # of a component, in ctypes
    _packer_: ClassVar[struct.Struct | None] = None  # for the scalars that `struct` converts as `fit` does
    _bytes: bytearray

    def __init_subclass__(cls, shape: tuple[Any, ...] | None = None, dtype: Any = None) -> None:
        if Composite in cls.__bases__:
            cls._kind_ = cls._canonical_ = cls
        if dtype is None:
            return
        cls._shape_, cls._scalar_, cls._canonical_ = shape or cls._shape_, dtype, cls
        cls._wp_scalar_type_, cls._type_ = dtype, getattr(dtype, "_type_", None)
        _classes[cls._kind_, cls._shape_, dtype] = cls
        if Any not in cls._shape_ and dtype not in scalars.GENERIC:
            cls._length_ = math.prod(cls._shape_)
            cls._size_, cls._alignment_, cls._numpy_ = cls._length_ * dtype._size_, dtype._size_, dtype._numpy_
            cls._leaves_ = tuple((dtype._ir_, k * dtype._size_) for k in range(cls._length_))
            if dtype not in (scalars.bool, scalars.bfloat16):
                cls._packer_ = struct.Struct(f"={cls._length_}{_STRUCT_CODES.get(dtype, dtype._numpy_.char)}")

    def __init__(self, *args: Any, **parts: Any) -> None:
        """Give nothing for zeros, one scalar to fill, a value of this shape to cast, or the components in order."""
        cls = type(self)
        if cls._packer_ and len(args) == cls._length_ and not parts:
            with contextlib.suppress(struct.error, OverflowError, TypeError):  # The long way explains these.
                vars(self)["_bytes"] = bytearray(cls._packer_.pack(*args))
                return
        if not hasattr(cls, "_leaves_"):
            raise TypeError(f"{cls.__name__} is generic; choose a size and a scalar type")
        args = constructor_arguments(cls, args, parts)
        if len(args) == 1 and isinstance(args[0], Composite):
            args = (args[0]._cast(cls._scalar_),)
        elif len(args) == 1 and cls._kind_ is Transformation and isinstance(args[0], Sequence) and len(args[0]) == 2:
            args = tuple(args[0])
        flattened = [_flatten(arg, f"{cls.__name__}()") for arg in args]
        numbers = arrange(cls, flattened) if args else [0] * cls._length_
        if not args and cls._kind_ is Transformation:
            numbers[-1] = 1
        self._bytes = bytearray(b"".join([self._encode(number) for number in numbers]))

    @classmethod
    def _from_bytes(cls, data: bytes | bytearray) -> Self:
        value = object.__new__(cls)
        vars(value)["_bytes"] = bytearray(data)
        return value

    def _encode(self, number: Number) -> bytes:
        return self._scalar_._ir_.to_bytes(fit(self._scalar_, number, f"a component of {type(self).__name__}"))

    def _numbers(self) -> list[Number]:
        return [scalar.from_bytes(self._bytes, offset) for scalar, offset in self._leaves_]

    def _cast(self, scalar: Any) -> Any:
        target = scalar._ir_
        data = b"".join(target.to_bytes(target.convert(number)) for number in self._numbers())
        return composite(self._kind_, self._shape_, scalar)._from_bytes(data)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and len(self._shape_) == 1 and 0 <= key < self._length_:
            scalar, offset = self._leaves_[key]
            return to_python(self._scalar_, scalar.from_bytes(self._bytes, offset))
        part, positions = subscript(type(self), key if isinstance(key, tuple) else (key,))
        size = self._scalar_._size_
        if not part._shape_:
            return to_python(part, part._ir_.from_bytes(self._bytes, positions[0] * size))
        return part._from_bytes(b"".join(self._bytes[k * size : (k + 1) * size] for k in positions))

    def __setitem__(self, key: Any, value: Any) -> None:
        part, positions = subscript(type(self), key if isinstance(key, tuple) else (key,))
        encoded = [self._encode(number) for number in arrange(part, [_flatten(value, "the assigned value")])]
        size = self._scalar_._size_
        for position, data in zip(positions, encoded, strict=True):
            self._bytes[position * size : (position + 1) * size] = data

    def __getattr__(self, name: str) -> Any:
        if name not in list(self._named_)[: self._length_]:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`")
        return self[self._named_[name]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._named_:
            self[self._named_[name]] = value
        elif name.startswith("_") or type(self) is not self._canonical_:  # A user's subclass may add attributes.
            super().__setattr__(name, value)
        else:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`")

    def __len__(self) -> int:
        return self._shape_[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Composite | Sequence | np.ndarray):
            return NotImplemented
        try:
            shape, numbers = _flatten(other, "")
        except TypeError:
            return False
        if self._scalar_._ir_.is_float:
            numbers = [self._scalar_._ir_.convert(number) for number in numbers]
        return shape == self._shape_ and numbers == self._numbers()

    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.frombuffer(self._bytes, self._numpy_).reshape(self._shape_).astype(dtype or self._numpy_)

    def __bytes__(self) -> bytes:
        return bytes(self._bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._kind_, self._shape_, self._scalar_, bytes(self._bytes))

    def __str__(self) -> str:
        return str(np.array(self._numbers(), object).reshape(self._shape_).tolist())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


class Vector(Composite):
    """A vector. As an annotation, it accepts any length and scalar type."""

    _shape_: ClassVar[tuple[Any, ...]] = (Any,)
    _named_: ClassVar[dict[str, int | slice]] = {"x": 0, "y": 1, "z": 2, "w": 3}


class Matrix(Composite):
    """A row-major matrix. As an annotation, it accepts any shape and scalar type."""

    _shape_: ClassVar[tuple[Any, ...]] = (Any, Any)

    def get_row(self, row: int) -> Any:
        return self[row]

    def get_col(self, column: int) -> Any:
        return self[:, column]

    def set_row(self, row: int, value: Any) -> None:
        self[row] = value

    def set_col(self, column: int, value: Any) -> None:
        self[:, column] = value


class Quaternion(Composite):
    """A quaternion, stored as x, y, z, w."""

    _shape_ = (4,)
    _named_ = Vector._named_


class Transformation(Composite):
    """A rigid transform: the translation `p`, then the rotation `q`."""

    _shape_ = (7,)
    _named_: ClassVar[dict[str, int | slice]] = {"p": slice(0, 3), "q": slice(3, 7)}

    def __getattr__(self, name: str) -> Any:
        part = super().__getattr__(name)
        return quaternion(self._scalar_)(part) if name == "q" else part


class _Unaliased(type):
    """The metaclass of types that no module has a name for, so that `pickle` makes them again."""


def _reduce_type(cls: Any) -> Any:
    return (composite, (cls._kind_, cls._shape_, cls._scalar_)) if cls is cls._canonical_ else cls.__qualname__


copyreg.pickle(_Unaliased, _reduce_type)


def composite(kind: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
    """The one class of this kind, shape and scalar type."""
    scalar = _component_type(dtype)
    try:
        shape = tuple(size if size is Any else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"the size of a {kind.__name__.lower()} is made of integers, not {shape!r}") from None
    if known := _classes.get((kind, shape, scalar)):
        return known
    sizes = [size for size in shape if size is not Any]
    if any(size < 1 for size in sizes) or math.prod(sizes) > MAX_COMPONENTS:
        raise ValueError(f"a {kind.__name__.lower()} has 1 to {MAX_COMPONENTS} components, so not the shape {shape}")
    if kind in (Quaternion, Transformation) and scalar not in (*scalars.FLOATS, *scalars.GENERIC):
        raise TypeError(f"a {kind.__name__.lower()} is made of floats, not of {scalar.__name__}")
    extents = ", ".join("Any" if size is Any else str(size) for size in shape)
    size = {Vector: f"length={extents}, ", Matrix: f"shape=({extents}), "}.get(kind, "")
    name = f"{kind.__name__.lower()}({size}dtype={scalar.__name__})"
    return _Unaliased(name, (kind,), {"__module__": __name__}, shape=shape, dtype=scalar)


def _component_type(dtype: Any) -> Any:
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = scalars.of_numpy(np.dtype(dtype)) or dtype
    for scalar in (*scalars.SCALARS, *scalars.GENERIC, *scalars.OF_PYTHON):
        if dtype is scalar:
            return scalars.OF_PYTHON.get(scalar, scalar)
    raise TypeError(f"components must have a scalar type, not {getattr(dtype, '__name__', dtype)}")


def vector(length: Any, dtype: Any) -> Any:
    """The type of vectors with `length` components of `dtype`. Either can be generic."""
    return composite(Vector, (length,), dtype)


def matrix(shape: Sequence[Any], dtype: Any) -> Any:
    """The type of matrices with `shape` (rows, columns) and components of `dtype`. Each can be generic."""
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"the shape of a matrix is (rows, columns), not {shape!r}")
    return composite(Matrix, tuple(shape), dtype)


def quaternion(dtype: Any = Any) -> Any:
    """The type of quaternions with components of `dtype`."""
    return composite(Quaternion, (4,), dtype)


def transformation(dtype: Any = Any) -> Any:
    """The type of rigid transforms with components of `dtype`."""
    return composite(Transformation, (7,), dtype)


def _rebuild(kind: Any, shape: tuple[int, ...], scalar: Any, data: bytes) -> Any:
    return composite(kind, shape, scalar)._from_bytes(data)


def is_sequence(value: Any) -> bool:
    """Whether it has items in order. Other libraries' vectors, such as USD's, seldom register as a `Sequence`."""
    if isinstance(value, str | bytes | Mapping | type):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _flatten(value: Any, what: str) -> tuple[tuple[int, ...], list[Number]]:
    """The shape of a scalar or of nested sequences, and their numbers in order."""
    if (number := as_number(value)) is not None:
        return (), [number]
    if isinstance(value, Composite):
        return value._shape_, value._numbers()
    if hasattr(value, "tolist") and not isinstance(value, np.generic):  # an array of any library, at any rank
        # A library's scalar may carry a tangent, which nothing here can see.
        if getattr(value, "requires_grad", False) or (getattr(value, "ndim", 1) == 0 and type(value) is not np.ndarray):
            raise TypeError(
                f"{what} takes numbers, not {type(value).__name__}, whose derivative would be lost; use `tolist()`, "
                "or give an op the whole value as one tensor"
            )
        return _flatten(value.tolist(), what)
    if not is_sequence(value):
        raise TypeError(f"{what} takes numbers, not {type(value).__name__}")
    items = [_flatten(item, what) for item in value]
    if len({shape for shape, _ in items}) > 1:
        raise ValueError(f"{what} takes rows of one length")
    return (len(items), *(items[0][0] if items else ())), [number for _, numbers in items for number in numbers]


# The rules below serve Python and kernels alike: they move components about without looking at them.

_KEYWORD_FORMS: dict[tuple[Any, ...], tuple[tuple[str, ...], ...]] = {
    (Quaternion, (4,)): (("ijk", "real"), ("quat",)),
    (Vector, (6,)): (("w", "v"), ("wx", "wy", "wz", "vx", "vy", "vz")),  # a spatial vector
}


def constructor_arguments(cls: Any, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments in order. A transform's missing `p` is zero, and its missing `q` is the identity."""
    for form in _KEYWORD_FORMS.get((cls._kind_, cls._shape_), ()):
        if keywords and set(keywords) == set(form[len(args) :]):
            return (*args, *(keywords[name] for name in form[len(args) :]))
    is_transform = cls._kind_ is Transformation
    names = list(cls._named_)[len(args) : getattr(cls, "_length_", None)]
    if unknown := [name for name in keywords if name not in names]:
        raise TypeError(f"{cls.__name__}() got an unexpected or repeated argument `{unknown[0]}`")
    if is_transform and (keywords or (len(args) == 1 and _leading_size(args[0]) == 3)):
        keywords = {"p": (0, 0, 0), "q": (0, 0, 0, 1)} | keywords
    elif not keywords:
        return tuple(args)
    if missing := [name for name in names if name not in keywords]:
        raise TypeError(f"{cls.__name__}() is missing the argument `{missing[0]}`")
    return (*args, *(keywords[name] for name in names))


def _leading_size(value: Any) -> int | None:
    if (shape := getattr(value, "shape", None)) is not None:  # an array's, or that of a value inside the compiler
        return shape[0] if shape else None
    return len(value) if is_sequence(value) else None


def arrange(cls: Any, parts: Sequence[tuple[tuple[int, ...], Sequence[Any]]]) -> list[Any]:
    """The components of a `cls` from the shape and components of each argument."""
    shapes = [shape for shape, _ in parts]
    components = [component for _, each in parts for component in each]
    length = math.prod(cls._shape_)
    if shapes == [()]:
        return components * length
    if len(components) != length:
        raise ValueError(f"{cls.__name__} has {length} components, but got {len(components)}")
    if shapes == [(1, *cls._shape_)]:  # what `numpy()` gives for an array of one element
        return components
    if len(cls._shape_) == 2:
        fits = shapes in ([cls._shape_], [(length,)], [()] * length, [cls._shape_[1:]] * cls._shape_[0])
    else:
        fits = all(len(shape) < 2 for shape in shapes)
    if len(shapes) == 2 and cls._kind_ is Transformation:
        fits = shapes == [(3,), (4,)]
    if not fits:
        raise ValueError(f"{cls.__name__} cannot be made from values of shape {', '.join(map(str, shapes))}")
    return components


def subscript(cls: Any, keys: Sequence[Any]) -> tuple[Any, list[int]]:
    """The type of `value[keys]` for constant integers and slices, and the positions of its components."""
    if len(keys) > len(cls._shape_):
        raise IndexError(f"{cls.__name__} takes at most {len(cls._shape_)} indices, but got {len(keys)}")
    shape, positions = [], [0]
    for axis, size in enumerate(cls._shape_):
        key = keys[axis] if axis < len(keys) else slice(None)
        if isinstance(key, slice):
            chosen = range(size)[key]
            if not chosen:
                raise IndexError(f"the slice of {cls.__name__} is empty")
            shape.append(len(chosen))
        elif -size <= (index := operator.index(key)) < size:
            chosen = range(index % size, index % size + 1)
        else:
            raise IndexError(f"index {index} is out of bounds for axis {axis} of {cls.__name__}, which has size {size}")
        positions = [position * size + k for position in positions for k in chosen]
    if not shape:
        return cls._scalar_, positions
    return composite(Vector if len(shape) == 1 else Matrix, tuple(shape), cls._scalar_), positions
