"""The array. Its layout and ownership live in a native base class, which launches read without running Python."""

import builtins
import math
import operator
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from treadle._native import core
from treadle.runtime import host_values, layout
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.layout import Layout, Shape
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.describe import as_type, is_generic, type_name
from treadle.types.packing import unpack
from treadle.types.structs import is_struct_type

_DLPACK_CPU = (1, 0)

if typing.TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Element = TypeVar("_Element", covariant=True, default=Any)
    _Rank = TypeVar("_Rank", covariant=True, default=Any)

    class _InKernels(typing.Generic[_Element, _Rank]):
        """Shows type checkers `array[T]`, and the assignment to an element that only a kernel can make."""

        def __setitem__(self, key: Any, value: Any) -> None: ...
else:
    _Element = _Rank = Any

    class _InKernels:
        def __class_getitem__(cls, parameters: Any) -> type:
            return object


class array(core.ArrayBase, _InKernels[_Element, _Rank]):
    """A strided block of up to four dimensions whose elements are scalars, vectors, matrices or structs.

    There are four ways to make one:

    - `data` is copied and converted to `dtype`. With `copy=False` it is shared, or refused if that cannot be done.
    - `ptr` and `shape` describe memory that the caller owns. `deleter(ptr, capacity)` runs after its last use.
    - `shape` alone allocates without initialising.
    - `dtype` and `ndim` alone annotate a kernel parameter or a struct field, as `array[dtype]` does.

    `requires_grad=True` allocates a zeroed `.grad`, unless `grad` gives one. `pinned` has no effect without a GPU.
    """

    pinned: ClassVar[bool] = False
    _capacity: int | None = None
    _retain_grad = False

    def __new__(
        cls,
        data: Any = None,
        dtype: Any = Any,
        shape: int | Iterable[int] | None = None,
        strides: Iterable[int] | None = None,
        ptr: int | None = None,
        capacity: int | None = None,
        device: DeviceLike = None,
        pinned: bool = False,
        copy: bool = True,
        deleter: Callable[[int, int], None] | None = None,
        ndim: int | None = None,
        grad: "array | None" = None,
        requires_grad: bool = False,
        retain_grad: bool = False,
    ) -> Self:
        get_device(device)
        if ptr is None and (capacity is not None or deleter is not None):
            raise ValueError("`capacity` and `deleter` describe the memory at `ptr`, which was not given")
        if deleter is not None and not callable(deleter):
            raise TypeError(f"`deleter` must be callable, not {type(deleter).__name__}")
        if data is not None:
            if ptr is not None or strides is not None:
                raise ValueError("`data` cannot be combined with `ptr` or `strides`")
            dtype = None if dtype is Any or dtype is None else host_values.element_type(dtype)
            self = cls._copy_of(data, dtype, shape) if copy else cls._share(data, dtype, shape)
        elif ptr is not None:
            self = cls._at_address(ptr, host_values.element_type(dtype), shape, strides, capacity)
        elif shape is not None:
            self = cls._new(host_values.element_type(dtype), layout.as_shape(shape), strides, zeroed=False)
        elif is_generic(annotation := _array_type(dtype, 1 if ndim is None else ndim)):
            return typing.cast(Self, annotation)
        else:
            self = cls._at_address(0, annotation.dtype, (0,) * annotation.ndim, None, None)
        if ndim is not None and ndim != self.ndim:
            raise ValueError(f"ndim={ndim} does not match the shape {self.shape}")
        self._with_gradient(requires_grad, retain_grad, grad)
        if deleter is not None:  # last, so that a refused call leaves the memory with the caller
            finalizer = weakref.finalize(self, deleter, self._address, self.capacity)
            finalizer.atexit = False  # exported tensors may use the memory until the very end
        return self

    def __class_getitem__(cls, parameters: Any) -> ArrayType:
        """`array[dtype]` or `array[dtype, Literal[ndim]]`."""
        dtype, ndim = parameters if isinstance(parameters, tuple) else (parameters, 1)
        return _array_type(dtype, typing.get_args(ndim)[0] if typing.get_origin(ndim) is typing.Literal else ndim)

    # ---- Construction ----

    @classmethod
    def _new(cls, dtype: Any, shape: Shape, strides: Any = None, *, zeroed: bool) -> Self:
        strides = layout.as_strides(strides, shape, dtype._size_)
        low, high = layout.byte_range(shape, strides, dtype._size_)
        return cls._allocate(dtype, shape, strides, high - low, -low, zeroed)

    @classmethod
    def _at_address(cls, ptr: int, dtype: Any, shape: Any, strides: Any, capacity: int | None) -> Self:
        if shape is None:
            raise ValueError("`ptr` needs a `shape`")
        ptr, shape = operator.index(ptr), layout.as_shape(shape)
        strides = layout.as_strides(strides, shape, dtype._size_)
        needed = layout.byte_range(shape, strides, dtype._size_)[1]
        if not 0 <= ptr < 2**64 or (needed and not ptr):
            raise ValueError(f"ptr={ptr} is not the address of any memory")
        if capacity is not None and capacity < needed:
            raise ValueError(f"shape {shape} with strides {strides} needs {needed} bytes, but capacity={capacity}")
        self = cls._alias(dtype, shape, strides, ptr, None, True)
        self._capacity = capacity
        return self

    @classmethod
    def _copy_of(cls, data: Any, dtype: Any, shape: Any) -> Self:
        if not isinstance(data, array | np.ndarray) and hasattr(data, "__dlpack__"):
            data = _import_any_rank(data, dtype)
        if isinstance(data, array):
            values, dtype, _ = host_values.convert(data.numpy(), dtype or data.dtype)
            held = data._held()
        else:
            values, dtype, held = host_values.convert(data, dtype)
        if shape is None:
            same_elements = isinstance(data, array) and data.dtype is dtype
            shape = data.shape if same_elements else layout.as_shape(host_values.folded_shape(values.shape, dtype))
        else:
            shape = layout.reshaped(math.prod(host_values.folded_shape((values.size,), dtype)), shape)
        self = cls._new(dtype, shape, zeroed=is_struct_type(dtype))  # NumPy skips a struct's padding
        self.numpy().reshape(values.shape)[...] = values
        self._hold(held)
        return self

    @staticmethod
    def _share(data: Any, dtype: Any, shape: Any) -> Any:
        try:
            if not isinstance(data, array):
                data = _import_any_rank(data, dtype, dtype and (dtype._scalar_ or dtype))
            elif dtype not in (None, data.dtype) and not _same_scalars(data.dtype, dtype):
                raise TypeError(f"{type_name(data.dtype)} data cannot be viewed as {type_name(dtype)}")
        except TypeError as error:
            raise TypeError(f"copy=False shares memory, but {error}") from None
        if (
            dtype is not None
            and not data.dtype._shape_
            and data.shape[data.ndim - len(dtype._shape_) :] != dtype._shape_
        ):
            shared = data._dense_view(dtype, host_values.folded_shape(data.shape, dtype))
        else:
            shared = data.view(dtype or data.dtype)
        if shape is not None and (shape := layout.reshaped(shared.size, shape)) != shared.shape:
            shared = shared.reshape(shape)
        return shared

    def _with_gradient(self, requires_grad: bool, retain_grad: bool, grad: "array | None" = None) -> Self:
        if grad is not None:
            self.grad = grad
        elif requires_grad:
            self.requires_grad = True
        if retain_grad:
            self.retain_grad = True
        return self

    def _held(self) -> builtins.list["array"]:
        """The arrays that struct elements in this memory may point to."""
        return [*vars(self._root).get("_pointed_to", {}).values()]

    def _hold(self, arrays: builtins.list["array"]) -> None:
        if arrays:
            buffers = [*arrays, *(held.grad for held in arrays if held.grad is not None)]
            vars(self._root).setdefault("_pointed_to", {}).update({id(held): held for held in buffers})

    # ---- Attributes ----

    @property
    def __treadle_type__(self) -> ArrayType:
        return ArrayType(self.dtype, self.ndim)

    @property
    def capacity(self) -> int:
        """The number of bytes from `ptr` to the end of the array's memory."""
        return self._capacity or layout.byte_range(self.shape, self.strides, self.dtype._size_)[1]

    @property
    def grad(self) -> "array | None":
        """The gradient buffer, which has the same dtype, shape and strides."""
        return self._grad

    @grad.setter
    def grad(self, grad: "array | None") -> None:
        if grad is not None:
            if not isinstance(grad, array):
                raise TypeError(f"a gradient must be a Treadle array or None, not {type(grad).__name__}")
            if grad.dtype is not self.dtype:
                raise TypeError(f"the gradient must have dtype {type_name(self.dtype)}, not {type_name(grad.dtype)}")
            if grad.shape != self.shape or not layout.same_steps(self.shape, self.strides, grad.strides):
                raise ValueError(
                    f"the gradient must have the array's shape {self.shape} and strides {self.strides}, "
                    f"not {grad.shape} and {grad.strides}"
                )
            if not grad.writable:
                raise ValueError("the gradient's memory is read-only")
            self._check_distinct_elements()
        self._grad = grad

    @property
    def requires_grad(self) -> bool:
        """Whether there is a gradient buffer. Setting it allocates or drops one."""
        return self._grad is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if not required:
            self._grad = None
        elif self._grad is None:
            self._check_distinct_elements()
            self._grad = array._new(self.dtype, self.shape, self.strides, zeroed=True)

    @property
    def retain_grad(self) -> bool:
        """Whether a backward pass must leave the gradient in place after reading it."""
        return self._retain_grad and self.requires_grad

    @retain_grad.setter
    def retain_grad(self, retained: bool) -> None:
        if retained and not self.requires_grad:
            raise ValueError("retain_grad=True needs requires_grad=True")
        self._retain_grad = bool(retained)

    def _check_distinct_elements(self) -> None:
        if layout.may_overlap(self.shape, self.strides, self.dtype._size_):
            raise ValueError(
                f"elements of shape {self.shape} and strides {self.strides} overlap, so they cannot each have a "
                "gradient; make the data contiguous first"
            )

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return self.ndim == 0 or len(self) > 0

    def __repr__(self) -> str:
        return f"array(shape={self.shape}, dtype={type_name(self.dtype)})"

    def __str__(self) -> str:
        return str(self.numpy())

    # ---- Views, which carry matching views of the gradient ----

    def _view(self, dtype: Any, shape: Shape, strides: Shape, offset: int = 0) -> "array":
        view = array._alias(dtype, shape, strides, self._address + offset, self, self.writable)
        if (grad := self._grad) is not None:
            view._grad = array._alias(dtype, shape, strides, grad._address + offset, grad, True)
            view._retain_grad = self._retain_grad
        return view

    def _dense_view(self, dtype: Any, shape: Shape) -> "array":
        if not self.is_contiguous:
            raise ValueError(
                f"an array of shape {self.shape} and strides {self.strides} is not contiguous, so it cannot be "
                "reshaped without a copy; call `contiguous()` first"
            )
        return self._view(dtype, shape, layout.dense_strides(shape, dtype._size_))

    def __getitem__(self, key: Any) -> Any:
        """A view. In a kernel, one index for each axis gives the element."""
        return self._view(self.dtype, *layout.sliced(self.shape, self.strides, key))

    def reshape(self, shape: int | Iterable[int]) -> "array":
        """Return a view of a contiguous array with another shape. One size may be -1."""
        return self._dense_view(self.dtype, layout.reshaped(self.size, shape))

    def flatten(self) -> "array":
        """Return a one-dimensional view of a contiguous array."""
        return self if self.ndim == 1 else self._dense_view(self.dtype, (self.size,))

    def transpose(self, axes: Iterable[int] | None = None) -> "array":
        """Return a view with the axes in the given order, or reversed."""
        return self._view(self.dtype, *layout.transposed(self.shape, self.strides, axes))

    def view(self, dtype: Any) -> "array":
        """Return a view as a dtype of the same size, or between vectors or matrices and scalars of their size."""
        source, target = self.dtype, host_values.element_type(dtype)
        if source._scalar_ and target._scalar_ and source._scalar_._size_ == target._scalar_._size_:
            if source._shape_ and not target._shape_:
                return self._view(target, *self._scalar_layout())
            if target._shape_ and not source._shape_:
                folded = core.import_tensor(self._view(target._scalar_, self.shape, self.strides), target)
                return self._view(target, folded.shape, folded.strides)
        if target._size_ != source._size_:
            raise TypeError(
                f"an array of {type_name(source)} cannot be viewed as {type_name(target)}: "
                f"their sizes in bytes are {source._size_} and {target._size_}"
            )
        return self._view(target, self.shape, self.strides)

    def _scalar_layout(self) -> Layout:
        dtype = self.dtype
        if not dtype._shape_:
            return Layout(self.shape, self.strides)
        inner = layout.dense_strides(dtype._shape_, dtype._scalar_._size_)
        return Layout(self.shape + dtype._shape_, self.strides + inner)

    def contiguous(self) -> "array":
        """Return the array itself if it is contiguous, and otherwise a contiguous copy."""
        return self if self.is_contiguous else self._clone()._with_gradient(self.requires_grad, False)

    def to(self, device: DeviceLike, requires_grad: bool | None = None) -> "array":
        """Return the array on `device`. The memory is shared if it is there already."""
        get_device(device)
        if requires_grad is None or requires_grad == self.requires_grad:
            return self
        view = self[...]
        view.requires_grad = requires_grad
        return view

    # ---- Writing ----

    def fill_(self, value: Any) -> None:
        """Set every element to `value`. A number sets every component of a vector or matrix."""
        self._fill(host_values.element_bytes(self.dtype, value))
        self._hold(host_values.arrays_in([value]))

    def zero_(self) -> None:
        """Set every element to zero."""
        self._fill(bytes(self.dtype._size_))

    def assign(self, src: Any) -> None:
        """Copy in another array, or anything that `array(src, dtype=self.dtype)` accepts."""
        copy(self, src if isinstance(src, array) else array(src, dtype=self.dtype))

    def _clone(self) -> "array":
        duplicate = array._new(self.dtype, self.shape, zeroed=False)
        copy(duplicate, self)
        return duplicate

    # ---- Other libraries' views ----

    def _interface(self, typestr: str) -> dict[str, Any]:
        shape, strides, _ = self._scalar_layout()
        data = (self._address, not self.writable)
        return {"version": 3, "typestr": typestr, "shape": shape, "strides": strides, "data": data}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        storage = self.dtype._numpy_
        if self.dtype._scalar_ is scalars.bfloat16:  # NumPy then calls `__array__`
            raise AttributeError("the array interface has no name for bfloat16")
        return self._interface(storage.str) | {"descr": storage.descr}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.numpy()
        return np.array(values, dtype, copy=copy) if copy is not None else np.asarray(values, dtype)

    def numpy(self) -> np.ndarray:
        """Return a NumPy view of the memory. Vectors and matrices add trailing axes, and structs are records."""
        storage = self.dtype._numpy_
        return np.asarray(_Memory(self, self._interface(f"|V{storage.itemsize}"))).view(storage)

    def list(self) -> builtins.list[Any]:
        """Return copies of the elements, in row-major order. The array fields of structs come back as None."""
        if self.dtype._scalar_ is self.dtype:
            return self.numpy().ravel().tolist()
        data, size = self.numpy().tobytes(), self.dtype._size_
        return [unpack(self.dtype, data[start : start + size]) for start in range(0, len(data), size)]

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export as the array API standard describes. Only `copy=True` copies."""
        if stream is not None and stream != -1:
            raise BufferError(f"a CPU array has no streams, so `stream` must be None, not {stream!r}")
        if dl_device is not None and tuple(dl_device) != _DLPACK_CPU:
            raise BufferError(f"a CPU array cannot be exported to DLPack device {tuple(dl_device)}")
        versioned = max_version is not None and bool(max_version[0] >= 1)
        return core.export_dlpack(self._clone() if copy else self, versioned, bool(copy))

    def __ctype__(self) -> "ArrayDescriptor":
        """Return the array as a kernel sees it. `launch` takes the result in place of the array."""
        return ArrayDescriptor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._held():
            raise TypeError("an array of structs that point to other arrays cannot be pickled or deep-copied")
        grad = None if self.grad is None else self.grad.numpy()
        return _unpickle, (self.numpy(), self.dtype, self.shape, grad, self.retain_grad)


class ArrayDescriptor:
    """The addresses and layout of an array, which it keeps alive."""

    __slots__ = ("array",)

    def __init__(self, described: array) -> None:
        self.array = described

    data = property(lambda self: self.array._address)
    grad = property(lambda self: self.array.grad._address if self.array.requires_grad else 0)
    ndim = property(lambda self: self.array.ndim)
    shape = property(lambda self: self.array.shape)
    strides = property(lambda self: self.array.strides)
    __treadle_type__ = property(lambda self: self.array.__treadle_type__)

    def __treadle_descriptor__(self) -> bytes:
        return self.array.__treadle_descriptor__()


class _Memory:
    """Shows NumPy raw elements of any size, and keeps their array alive."""

    def __init__(self, owner: array, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def copy(
    dest: array, src: array, dest_offset: int = 0, src_offset: int = 0, count: int = 0, stream: Any = None
) -> None:
    """Copy `count` elements, or all the rest of `src` for 0. Offsets count elements in row-major order.

    The two may overlap. They need the same shape only if `dest` has several dimensions and is not contiguous.
    """
    if not isinstance(dest, array) or not isinstance(src, array):
        raise TypeError(f"copy takes two Treadle arrays, not {type(dest).__name__} and {type(src).__name__}")
    if stream is not None:
        raise ValueError("a copy between CPU arrays takes no stream")
    if dest.dtype._size_ != src.dtype._size_ or not _same_scalars(src.dtype, dest.dtype):
        raise TypeError(
            f"cannot copy {type_name(src.dtype)} into {type_name(dest.dtype)}; "
            "`array(src, dtype=...)` converts values, and `view` reinterprets bits"
        )
    if min(layout.integers((dest_offset, src_offset, count), "offsets and count")) < 0:
        raise ValueError(f"dest_offset={dest_offset}, src_offset={src_offset} and count={count} must not be negative")
    count = count or max(src.size - src_offset, 0)
    for name, side, offset in (("src", src, src_offset), ("dest", dest, dest_offset)):
        if offset + count > side.size:
            raise ValueError(f"cannot copy {count} elements at offset {offset} of `{name}`, which has {side.size}")

    if dest.shape == src.shape and count == src.size:
        dest._copy_from(src)
    elif dest.ndim > 1 and not dest.is_contiguous:
        raise ValueError(f"`dest` is not contiguous, so it can only take a whole array of its own shape {dest.shape}")
    else:
        source = src if src.ndim == 1 or src.is_contiguous else src._clone()
        target = dest.flatten()[dest_offset : dest_offset + count]
        target._copy_from(source.flatten()[src_offset : src_offset + count])
    if src.dtype._scalar_ is None:
        dest._hold(src._held())


def _same_scalars(first: Any, second: Any) -> bool:
    """Whether bits mean the same in both dtypes, as in vec4 and quat. Signed and unsigned integers count as one."""
    a, b = first._numpy_, second._numpy_
    return a == b or ({a.kind, b.kind} <= {"i", "u"} and a.itemsize == b.itemsize)


def _import_any_rank(tensor: Any, dtype: Any, scalar: Any = None) -> Any:
    """A tensor as an array of scalars, or of `dtype` if it has too many axes for that."""
    return core.import_tensor(tensor, dtype if getattr(tensor, "ndim", 0) > MAX_RANK else scalar)


def _array_type(dtype: Any, ndim: Any) -> ArrayType:
    if ndim is not Any and (type(ndim) is not int or not 0 <= ndim <= MAX_RANK):
        raise ValueError(f"ndim must be Any or an integer from 0 to {MAX_RANK}, not {ndim!r}")
    if isinstance(element := as_type(dtype), ArrayType):
        raise TypeError("the elements of an array cannot be arrays; put them in a struct")
    return ArrayType(element, ndim)


def _unpickle(values: np.ndarray, dtype: Any, shape: Shape, grad: np.ndarray | None, retain_grad: bool) -> array:
    gradient = None if grad is None else array(grad, dtype, shape)
    return array(values, dtype, shape, grad=gradient, retain_grad=retain_grad)
