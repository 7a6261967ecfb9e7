"""A recorded launch, which can be changed and run again."""

import ctypes
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle.frontend.kernel import Kernel
from treadle.runtime import recording
from treadle.runtime.arguments import Packed, block_limits, describe_argument, extent_of, listed, pack_argument
from treadle.runtime.device import Device, DeviceLike, device_at, get_device
from treadle.runtime.plan import plan_of
from treadle.runtime.streams import Stream, stream_on
from treadle.runtime.tensors import as_array
from treadle.types.arrays import ArrayType
from treadle.types.describe import has_pointers, is_indirect
from treadle.types.indirect import Indexed
from treadle.types.packing import unpack


class Launch:
    """A launch whose arguments are already converted. `launch(..., record_cmd=True)` makes one.

    It keeps its arrays alive, and copies every other argument when it is set. One that is made directly has no threads
    until `set_dim`, and zero or None for each argument without a default. With `adjoint` it runs the kernel's adjoint.
    """

    def __init__(
        self,
        kernel: Kernel,
        device: DeviceLike = None,
        *,
        max_blocks: int = 0,
        block_dim: int | None = None,
        adjoint: bool = False,
    ) -> None:
        if not isinstance(kernel, Kernel) or kernel.is_generic:
            raise TypeError("Launch takes a kernel that is not generic; `launch(..., record_cmd=True)` takes any")
        self.kernel = kernel
        self.adjoint = bool(adjoint)
        self._is_recorded = True
        self._gradients: dict[int, Packed] = {}
        self._ordinal = None if device is None else get_device(device).ordinal
        self._max_blocks, self._block_dim = block_limits(kernel, max_blocks, block_dim)
        self._extent: tuple[int, ...] = (0,)
        self._arguments = [self._pack(index, _initial(parameter)) for index, parameter in enumerate(kernel.parameters)]

    @property
    def device(self) -> Device:
        """The device that was asked for, or else that of the arrays."""
        return device_at(plan_of(self.kernel).place(None, self._arguments) if self._ordinal is None else self._ordinal)

    def launch(self, stream: Stream | None = None) -> None:
        """Launch the kernel on `stream`, by default the device's current one."""
        if stream is not None:
            stream_on(None if self._ordinal is None else self.device, stream)
        plan = self.kernel.launch_state or plan_of(self.kernel)
        if self._is_recorded and not self.adjoint:
            plan.launch(self._extent, self._arguments, self._ordinal, stream, self._max_blocks, self._block_dim)
            return
        with recording.recorded_by(recording.adjoint_launcher(self._gradients) if self.adjoint else None):
            plan.launch(self._extent, self._arguments, self._ordinal, stream, self._max_blocks, self._block_dim)

    def set_dim(self, dim: int | Sequence[int]) -> None:
        """Set the number of threads along each axis."""
        self._extent = extent_of(self.kernel, dim)

    def set_param_at_index(self, index: int, value: Any, adjoint: bool = False) -> None:
        """Set the argument at a position, or with `adjoint` its gradient."""
        index = self._checked(index)
        if adjoint:
            self._set_gradient(index, value)
        else:
            self._arguments[index] = self._pack(index, value)

    def set_param_by_name(self, name: str, value: Any, adjoint: bool = False) -> None:
        """Set the argument of a name."""
        self.set_param_at_index(self._index_of(name), value, adjoint)

    def set_params(self, values: Sequence[Any]) -> None:
        """Set the leading arguments. If one of them is refused, none changes."""
        self._set_leading(values, self._pack)

    def set_param_at_index_from_ctype(self, index: int, value: Any, adjoint: bool = False) -> None:
        """Like `set_param_at_index`, but `value` may also be a ctypes object with the parameter's layout."""
        index = self._checked(index)
        if adjoint:
            self._set_gradient(index, value)
        else:
            self._arguments[index] = self._pack_ctype(index, value)

    def set_param_by_name_from_ctype(self, name: str, value: Any) -> None:
        """Like `set_param_by_name`, but `value` may also be a ctypes object with the parameter's layout."""
        self.set_param_at_index_from_ctype(self._index_of(name), value)

    def set_params_from_ctypes(self, values: Sequence[Any]) -> None:
        """Like `set_params`, but a value may also be a ctypes object with its parameter's layout."""
        self._set_leading(values, self._pack_ctype)

    def _set_gradient(self, index: int, value: Any) -> None:
        if not self.adjoint:
            raise ValueError(f"this launch of kernel `{self.kernel.key}` was made without adjoint=True")
        type_ = self.kernel.parameters[index].type
        if value is None or not has_pointers(type_):  # nothing could read the gradient of a value
            self._gradients.pop(index, None)
            return
        what = f"the adjoint of {describe_argument(self.kernel, index)}"
        if is_indirect(type_) and issubclass(type_, Indexed):  # only its data has a gradient
            data = value.data if isinstance(value, type_) else value
            value = type_._kind_(as_array(data, type_._fields_["data"].type, True, what))
        self._gradients[index] = packed = pack_argument(type_, value, what, 0, range(type_._size_))
        for each in packed.arrays:
            each._retain()

    def _set_leading(self, values: Sequence[Any], pack: Callable[[int, Any], Packed]) -> None:
        values = listed(self.kernel, "values", values)
        if len(values) > len(self._arguments):
            raise TypeError(f"kernel `{self.kernel.key}` has {len(self._arguments)} parameters, but got {len(values)}")
        self._arguments[: len(values)] = [pack(index, value) for index, value in enumerate(values)]

    def _pack(self, index: int, value: Any) -> Packed:
        packed = plan_of(self.kernel).pack(index, value)
        for each in packed.arrays:
            each._retain()  # or its library could move the memory before the launch
        return packed

    def _pack_ctype(self, index: int, value: Any) -> Packed:
        type_ = self.kernel.parameters[index].type
        if isinstance(value, ctypes._SimpleCData):
            value = value.value
        elif isinstance(value, ctypes.Structure | ctypes.Array) and not isinstance(type_, ArrayType):
            what = describe_argument(self.kernel, index)
            if has_pointers(type_):
                raise TypeError(f"{what} holds arrays, which raw bytes cannot keep alive: pass the struct itself")
            if ctypes.sizeof(value) != type_._size_:
                raise TypeError(f"{what} has {type_._size_} bytes, but the ctypes object has {ctypes.sizeof(value)}")
            value = unpack(type_, bytes(value))
        return self._pack(index, value)

    def _checked(self, index: int) -> int:
        count = len(self._arguments)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"kernel `{self.kernel.key}` has {count} parameters, so none has index {index}")
        return operator.index(index) % count

    def _index_of(self, name: str) -> int:
        names = [parameter.name for parameter in self.kernel.parameters]
        if name not in names:
            raise ValueError(
                f"kernel `{self.kernel.key}` has no parameter `{name}`; it has {', '.join(names) or 'none'}"
            )
        return names.index(name)


def _initial(parameter: Any) -> Any:
    if parameter.default is not inspect.Parameter.empty:
        return parameter.default
    return None if isinstance(parameter.type, ArrayType) else unpack(parameter.type, bytes(parameter.type._size_))
