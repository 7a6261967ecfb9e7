"""The array. Its layout and ownership live in a native base class, which launches read without running Python."""

import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from treadle._native import core
from treadle.runtime import construction, exports, host_values, layout, loans, recording, transfer
from treadle.runtime.arithmetic import Arithmetic
from treadle.runtime.array_exports import Exportable
from treadle.runtime.array_gradients import WithGradient
from treadle.runtime.array_references import WithReferences
from treadle.runtime.copying import check_reachable, copy
from treadle.runtime.device import CPU, Device, DeviceLike, get_device
from treadle.runtime.layout import Shape
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType, IndirectArray
from treadle.types.describe import as_type, is_array_type, is_composite, is_generic, type_name
from treadle.types.structs import Struct

if typing.TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Element = TypeVar("_Element", covariant=True, default=Any)
    _Rank = TypeVar("_Rank", covariant=True, default=Any)

    class _InKernels(typing.Generic[_Element, _Rank]):
        """Shows type checkers `array[T]`."""
else:
    _Element = _Rank = Any

    class _InKernels:
        def __class_getitem__(cls, parameters: Any) -> type:
            return object


_SINGLE_VALUES = (int, float, np.generic, scalars.ScalarValue, Struct)


class array(WithGradient, WithReferences, Exportable, Arithmetic, _InKernels[_Element, _Rank]):
    """A strided block of up to four dimensions whose elements are scalars, vectors, matrices or structs.

    There are four ways to make one:

    - `data` is copied and converted to `dtype`. With `copy=False` it is shared, or refused if that cannot be done.
    - `ptr` and `shape` describe memory that the caller owns. `deleter(ptr, capacity)` runs after its last use.
    - `shape` alone allocates without initialising.
    - `dtype` and `ndim` alone annotate a kernel parameter or a struct field, as `array[dtype]` does.

    `requires_grad=True` allocates a zeroed `.grad`, unless `grad` gives one. `pinned=True` gives host memory that
    CUDA can copy asynchronously; it has no effect without a GPU, or on one.
    """

    _capacity: int | None = None
    _links: tuple[Any, ...] = ()  # see shared_gradients.py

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
        named = None if device is None else get_device(device)  # only memory needs the default, which may start CUDA
        if ptr is None and (capacity is not None or deleter is not None):
            raise ValueError("`capacity` and `deleter` describe the memory at `ptr`, which was not given")
        if deleter is not None and not callable(deleter):
            raise TypeError(f"`deleter` must be callable, not {type(deleter).__name__}")
        if isinstance(data, type):
            raise TypeError(f"an array's first argument is its data; for a type, write array(dtype={data.__name__})")
        if data is not None:
            if ptr is not None or strides is not None:
                raise ValueError("`data` cannot be combined with `ptr` or `strides`")
            dtype = None if dtype is Any or dtype is None else host_values.element_type(dtype)
            if copy:
                data = construction.recordable(data, dtype, requires_grad or grad is not None)
                with recording.paused():  # it is recorded below, once it has its gradient
                    self = construction.copy_of(cls, data, dtype, shape, get_device(named), pinned)
            elif (self := construction.share(cls, data, dtype, shape)).device is not (named or self.device):
                raise ValueError(f"copy=False shares memory, but the data is on {self.device}, not on {named}")
        elif ptr is not None:
            self = construction.at_address(
                cls, ptr, host_values.element_type(dtype), shape, strides, capacity, get_device(named), pinned
            )
        elif shape is not None:
            dtype, shape = host_values.element_type(dtype), layout.as_shape(shape)
            self = cls._new(dtype, shape, strides, get_device(named), pinned, zeroed=False)
        elif is_generic(annotation := _array_type(dtype, 1 if ndim is None else ndim)) or ndim == 0:
            return typing.cast(Self, annotation)  # an array of rank 0 cannot be empty
        else:
            self = construction.at_address(
                cls, 0, annotation.dtype, (0,) * annotation.ndim, None, None, named or CPU, False
            )
        if ndim is not None and ndim != self.ndim:
            raise ValueError(f"ndim={ndim} does not match the shape {self.shape}")
        self._with_gradient(requires_grad, retain_grad, grad)
        if copy and data is not None and (recorder := recording.current_tape()) is not None:
            (construction.record_copy if isinstance(data, array) else loans.warn_if_cut)(recorder, self, data)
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
    def _new(cls, dtype: Any, shape: Shape, strides: Any, device: Device, pinned: bool, *, zeroed: bool) -> Self:
        strides = layout.as_strides(strides, shape, dtype._size_)
        return transfer.allocate(cls, dtype, shape, strides, device, pinned, zeroed)

    # ---- Attributes ----

    @property
    def __treadle_type__(self) -> ArrayType:
        return ArrayType(self.dtype, self.ndim)

    @property
    def capacity(self) -> int:
        """The number of bytes from `ptr` to the end of the array's memory."""
        return self._capacity or layout.byte_range(self.shape, self.strides, self.dtype._size_)[1]

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return self.ndim == 0 or len(self) > 0

    def __repr__(self) -> str:
        device = f", device={self.device!r}" if self.device.is_cuda else ""
        return f"array(shape={self.shape}, dtype={type_name(self.dtype)}{device})"

    def __str__(self) -> str:
        return str(self._values())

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
        """A view, which is an `indexedarray` if `key` has arrays of indices. In a kernel, integers give the element."""
        for part in (parts := key if type(key) is tuple else (key,)):
            if getattr(part, "ndim", 0):
                from treadle.runtime.indexed import picked  # which needs this module

                return picked(self, parts)
        return self._view(self.dtype, *layout.sliced(self.shape, self.strides, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        """Only a kernel can assign to an element. `a[key] += b` ends here, when it has already changed the view."""
        if isinstance(value, array | IndirectArray) and _descriptor(value) == _descriptor(self[key]):
            return
        raise TypeError(
            "outside a kernel, an array's elements cannot be assigned by index; use `a[i : i + 1].fill_(value)`, "
            "`a[...].assign(data)`, or `a.numpy()[i] = value` on the CPU"
        )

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
                return self._view(target, *exports.scalar_layout(self))
            if target._shape_ and not source._shape_:
                folded = core.import_tensor(self._view(target._scalar_, self.shape, self.strides), target)
                return self._view(target, folded.shape, folded.strides)
        if target._size_ != source._size_:
            raise TypeError(
                f"an array of {type_name(source)} cannot be viewed as {type_name(target)}: "
                f"their sizes in bytes are {source._size_} and {target._size_}"
            )
        return self._view(target, self.shape, self.strides)

    def contiguous(self) -> "array":
        """Return the array itself if it is contiguous, and otherwise a contiguous copy."""
        return self if self.is_contiguous else self._clone(requires_grad=self.requires_grad)

    def to(self, device: DeviceLike, requires_grad: bool | None = None) -> "array":
        """Return the array on `device`: the same memory if it is there already, or a copy of it and its gradient.

        On a tape, the gradient of a copy starts at zero, and flows back to this array.
        """
        device = get_device(device)
        requires_grad = self.requires_grad if requires_grad is None else requires_grad
        if device is not self.device:
            return self._clone_with_gradient(device, requires_grad)
        if requires_grad == self.requires_grad:
            return self
        view = self[...]
        view.requires_grad = requires_grad
        return view

    # ---- Writing ----

    def fill_(self, value: Any) -> None:
        """Set every element to `value`. A number sets every component of a vector or matrix."""
        element, held = host_values.element_bytes(self.dtype, value), host_values.held_by([value])
        check_reachable(held, self.device)
        self._fill_with(element)
        self._hold(held, is_overwritten=True)

    def zero_(self) -> None:
        """Set every element to zero."""
        self._fill_with(bytes(self.dtype._size_))

    def _fill_with(self, element: bytes) -> None:
        if core.is_guarded(self):
            recording.announce_write(self, None, is_certain=True)
        transfer.fill(self, element)
        if (recorder := recording.current_tape()) is not None:
            recorder._filled(self)

    def assign(self, src: Any) -> None:
        """Copy in another array, or data that `array(src, dtype=self.dtype)` accepts, in row-major order."""
        is_array = isinstance(src, (array, IndirectArray))
        if self.ndim and not is_array and isinstance(src, _SINGLE_VALUES):
            raise TypeError(f"assign takes an array or a sequence, not {src!r}; `fill_` gives every element one value")
        if isinstance(src, (list, tuple, np.ndarray)):
            src = construction.source_for(array, self, src)
        elif not is_array:
            src = array(src, self.dtype, device=self.device, requires_grad=recording.is_followed(src))
        copy(self, src)

    def _clone(self, device: Device | None = None, requires_grad: bool = False) -> "array":
        pinned = self.pinned and device is None
        duplicate = array._new(self.dtype, self.shape, None, device or self.device, pinned, zeroed=False)
        copy(duplicate._with_gradient(requires_grad, False), self)
        return duplicate

    def _clone_with_gradient(self, device: Device, requires_grad: bool) -> "array":
        """On a tape the new gradient starts at zero, since anything in it would flow back to this array."""
        duplicate = self._clone(device, requires_grad)._with_gradient(False, requires_grad and self.retain_grad)
        if requires_grad and self.grad is not None and recording.current_tape() is None:
            copy(duplicate._grad, self.grad)
        return duplicate

    # ---- Descriptors, and the protocols of `copy` and `pickle` ----

    def __ctype__(self) -> "ArrayDescriptor":
        """Return the array as a kernel sees it. `launch` takes the result in place of the array."""
        return ArrayDescriptor(self)

    def __copy__(self) -> "array":
        self._check_self_contained()
        return self._clone_with_gradient(self.device, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "array":
        return self.__copy__()

    def _check_self_contained(self) -> None:
        if self._held():
            raise TypeError("an array of structs that point to other arrays cannot be pickled or deep-copied")
        if self._objects():
            raise TypeError("an array of objects such as meshes cannot be pickled or deep-copied; `clone` shares them")

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_self_contained()
        grad = None if self.grad is None else self.grad._values()
        # Most vector and matrix types have no name to be pickled by, but their instances say how to rebuild them.
        dtype = self.dtype() if is_composite(self.dtype) else self.dtype
        return _unpickle, (self._values(), dtype, self.shape, grad, self.retain_grad, self.device)


class FixedRank:
    """The base of names such as `array2d`, which stand for a kind of array with its `ndim` given."""

    _kind: ClassVar[Any]
    _ndim: ClassVar[int]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._kind(*args, **kwargs, ndim=cls._ndim)

    def __class_getitem__(cls, dtype: Any) -> Any:
        return cls._kind[dtype, cls._ndim]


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


def _descriptor(view: Any) -> bytes:
    return view.__treadle_descriptor__() if isinstance(view, array) else view._bytes


def _array_type(dtype: Any, ndim: Any) -> ArrayType:
    if ndim is not Any and (type(ndim) is not int or not 0 <= ndim <= MAX_RANK):
        raise ValueError(f"ndim must be Any or an integer from 0 to {MAX_RANK}, not {ndim!r}")
    if is_array_type(element := as_type(dtype)):
        raise TypeError("the elements of an array cannot be arrays; put them in a struct")
    return ArrayType(element, ndim)


def _unpickle(
    values: np.ndarray, dtype: Any, shape: Shape, grad: np.ndarray | None, retain_grad: bool, device: Device
) -> array:
    dtype = dtype if isinstance(dtype, type) else type(dtype)
    gradient = None if grad is None else array(grad, dtype, shape, device=device)
    return array(values, dtype, shape, device=device, grad=gradient, retain_grad=retain_grad)
