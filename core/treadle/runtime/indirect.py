"""What indexed and Fabric arrays share in Python. Their elements are reached through tables."""

import builtins
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from treadle.runtime import elementwise, host_values, loans
from treadle.runtime.arithmetic import Arithmetic
from treadle.runtime.array import array
from treadle.runtime.copying import check_reachable
from treadle.runtime.device import Device, DeviceLike, get_device
from treadle.runtime.layout import Shape
from treadle.runtime.recording import paused
from treadle.runtime.tensor_rules import is_tensor
from treadle.runtime.tensors import from_dlpack
from treadle.types import scalars
from treadle.types.describe import type_name
from treadle.types.indirect import IndirectStruct
from treadle.types.packing import unpack
from treadle.types.structs import Struct


class Selection(NamedTuple):
    """An array of indices into an axis that has `size` positions."""

    axis: int
    indices: array
    size: int


class Indirect(IndirectStruct, Arithmetic):
    is_contiguous = False

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def device(self) -> Device: ...
        @property
        def pinned(self) -> bool: ...
        @property
        def requires_grad(self) -> bool: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """`__new__` does the work, since the class of an instance depends on the arguments."""

    @classmethod
    def _made(cls, dtype: Any, ndim: int, **state: Any) -> Self:
        instance = object.__new__(cls._of(dtype, ndim))
        vars(instance).update(state)
        return instance

    def _selections(self) -> Sequence[Selection]:
        return ()

    def _differentiable_part(self) -> array | None:
        """The array that has the derivatives of the elements, if any can."""
        return None

    def _block(self, ranges: Sequence[slice]) -> Self:
        """The view of a range of positions along each axis."""
        raise NotImplementedError

    def _long_runs(self) -> Sequence[tuple[int, array]]:
        """The start and memory of each contiguous run of elements, if they are few enough to copy one by one."""
        return ()

    def _can_copy_at_once(self) -> bool:
        """Whether the host can move the elements itself, with `_copy_at_once`."""
        return False

    def _copy_at_once(self, line: array, gathers: bool) -> None:
        """Copy into a contiguous array of other memory if it `gathers`, and otherwise out of that."""
        raise NotImplementedError

    def _byte_ranges(self) -> builtins.list[tuple[int, int]]:
        """Ranges of addresses that cover the elements, then each array of indices."""
        raise NotImplementedError

    def _held(self) -> builtins.list[array]:
        return []

    def _objects(self) -> builtins.list[Any]:
        return []

    def _hold(self, kept: builtins.list[Any], is_overwritten: bool = False) -> None:
        """Borrowed memory keeps nothing alive."""

    @property
    def __treadle_type__(self) -> Any:
        return type(self)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        device = f", device={self.device!r}" if self.device.is_cuda else ""
        return f"{self._kind_.__name__}(shape={self.shape}, dtype={type_name(self.dtype)}{device})"

    def __str__(self) -> str:
        return str(self.numpy()) if len(self.shape) == self.ndim else repr(self)

    def contiguous(self) -> array:
        """Return a copy of the elements as an ordinary array."""
        return elementwise.gathered(self, self.requires_grad)

    def to(self, device: DeviceLike) -> Any:
        """Return the array itself if it is on `device`, and otherwise a contiguous copy there."""
        return self if (device := get_device(device)) is self.device else self.contiguous().to(device)

    def _values(self) -> array:
        with paused():
            return elementwise.gathered(self, requires_grad=False)

    def numpy(self) -> np.ndarray:
        """Return a copy of the elements."""
        values = self._values().numpy()
        if (data := self._differentiable_part()) is not None:
            loans.note_origin(data, values)
            loans.note_host_use(data, is_shared=False)
        return values

    def list(self) -> builtins.list[Any]:
        """Return copies of the elements, in row-major order."""
        if (data := self._differentiable_part()) is not None:
            loans.note_host_use(data, is_shared=False)
        return self._values().list()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"NumPy cannot share the elements of {self!r}; it needs a copy")
        return np.asarray(self.numpy(), dtype)

    def fill_(self, value: Any) -> None:
        """Set every element to `value`. A number sets every component of a vector or matrix."""
        element = unpack(self.dtype, host_values.element_bytes(self.dtype, value))
        check_reachable(held := host_values.held_by([value]), self.device)
        elementwise.fill(self, value if isinstance(value, Struct) else element)
        self._hold(held)

    def zero_(self) -> None:
        """Set every element to zero."""
        elementwise.fill(self, unpack(self.dtype, bytes(self.dtype._size_)))

    def assign(self, src: Any) -> None:
        """Copy in another array, or data that `array(src, dtype=self.dtype)` accepts."""
        array.assign(self, src)  # type: ignore[arg-type]


def shared(value: Any, dtype: Any, what: str) -> array:
    """An array, or one that shares the memory of a tensor."""
    if isinstance(value, array):
        return value
    if not is_tensor(value):
        raise TypeError(f"{what} must be an array or a tensor, not {type(value).__name__}")
    return from_dlpack(value, dtype)


def index_array(value: Any, device: Device, what: str) -> array:
    indices = shared(value, None, what)
    if indices.dtype is not scalars.int32:
        hint = "; `array(indices, dtype=int)` converts them" if indices.dtype in scalars.INTEGERS else ""
        raise TypeError(f"{what} must be int32, not {type_name(indices.dtype)}{hint}")
    if indices.ndim != 1:
        raise ValueError(f"{what} must have one dimension, but have the shape {indices.shape}")
    if indices.device is not device:
        raise ValueError(f"{what} are on {indices.device}, but the data is on {device}")
    return indices


def check_described(source: Any, dtype: Any, ndim: int | None) -> None:
    """`dtype` and `ndim` are optional beside data, and must then agree with it."""
    if dtype not in (None, Any) and host_values.element_type(dtype) is not source.dtype:
        raise TypeError(f"dtype={type_name(dtype)} does not match the data, which holds {type_name(source.dtype)}")
    if ndim not in (None, source.ndim):
        raise ValueError(f"ndim={ndim} does not match the data, which has {source.ndim}")
