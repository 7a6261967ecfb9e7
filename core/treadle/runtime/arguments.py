"""Checks and conversions of what is passed to a launch. The native fast path leaves every mistake to these."""

import inspect
import itertools
import math
import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.frontend.kernel import Kernel
from treadle.runtime.array import array
from treadle.runtime.tensor_rules import is_tensor
from treadle.runtime.tensors import as_array
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.composites import Composite
from treadle.types.describe import is_generic, is_indirect
from treadle.types.packing import held_arrays, held_objects, pack
from treadle.types.scalars import DataType
from treadle.types.structs import is_struct_type

MAX_EXTENT = 2**31 - 1
MAX_THREADS = 2**62 - 1
MAX_BLOCK_DIM = 1024


class PointedTo(NamedTuple):
    """Stands for the arrays that an array of structs points to at the time of a write, which may be a replay."""

    structs: array

    def _arrays(self) -> list[array]:
        return [held for held in pointed_to([self.structs]) if held.writable]

    def _notify_written(self) -> None:
        for held in self._arrays():
            held._notify_written()


def pointed_to(arrays: Iterable[array]) -> list[array]:
    """The arrays that the struct elements of these may lead to, at any depth, without their gradients."""
    pending, found = [held for each in arrays for held in each._held()], {}
    while pending:
        if id(held := pending.pop()) not in found:
            found[id(held)] = held
            pending += held._held()
    gradients = {id(held._grad) for held in found.values()}
    return [held for key, held in found.items() if key not in gradients]


class Packed(NamedTuple):
    """An argument as the kernel reads it. The native half knows the fields by position."""

    data: bytes
    original: Any
    arrays: tuple[array, ...] = ()  # keep the memory that `data` points to valid
    written: tuple[array | PointedTo, ...] = ()
    fields: tuple[str, ...] = ()  # the names of `arrays` in a struct
    objects: tuple[Any, ...] = ()  # the meshes and the like that were passed in place of their IDs


def describe_argument(kernel: Kernel, index: int) -> str:
    return f"argument `{kernel.parameters[index].name}` of kernel `{kernel.key}`"


def launchable_parts(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Slices that cut an array of this shape into as few parts as a launch can have a thread for each element of."""
    cuts = [[slice(start, start + MAX_EXTENT) for start in range(0, size, MAX_EXTENT)] for size in shape]
    return itertools.product(*cuts)


def extent_of(kernel: Kernel, dim: Any) -> tuple[int, ...]:
    """`dim` as a tuple of valid extents."""
    what = f"`dim` of kernel `{kernel.key}`"
    has_axes = isinstance(dim, Sequence | Composite) or (isinstance(dim, np.ndarray) and dim.ndim > 0)
    try:
        extent = tuple(map(operator.index, dim if has_axes and not isinstance(dim, str | bytes) else (dim,)))
    except TypeError:
        raise TypeError(f"{what} must be an integer or a sequence of integers, not {dim!r}") from None
    if len(extent) > MAX_RANK:
        raise ValueError(f"{what} has {len(extent)} axes, but a launch has at most {MAX_RANK}")
    if any(size < 0 for size in extent):
        raise ValueError(f"{what} must not be negative, but is {dim!r}")
    if any(size > MAX_EXTENT for size in extent):
        raise ValueError(f"{what} is {dim!r}, but `tid()` is an int32: split it into axes of at most {MAX_EXTENT}")
    if math.prod(filter(None, extent)) > MAX_THREADS:
        raise ValueError(f"{what} is {dim!r}, which is more than {MAX_THREADS} threads")
    return extent


def block_limits(kernel: Kernel, max_blocks: Any, block_dim: Any) -> tuple[int, int]:
    """`max_blocks` and `block_dim` as integers, where zero asks for the default."""
    limits = []
    for name, value in ("max_blocks", max_blocks), ("block_dim", 0 if block_dim is None else block_dim):
        if not hasattr(value, "__index__"):
            raise TypeError(f"`{name}` of kernel `{kernel.key}` must be an integer, not {type(value).__name__}")
        limits.append(max(operator.index(value), 0))
    if limits[1] > MAX_BLOCK_DIM:
        raise ValueError(f"`block_dim` of kernel `{kernel.key}` must be at most {MAX_BLOCK_DIM}, not {block_dim}")
    return min(limits[0], MAX_EXTENT), limits[1]


def listed(kernel: Kernel, name: str, values: Any) -> list[Any]:
    """`inputs` or `outputs` as a list. A lone array or vector is refused, though it could be iterated over."""
    if type(values) in (list, tuple):
        return [*values]
    if values is None:
        return []
    if not isinstance(values, Iterable) or isinstance(values, str | dict | set | DataType) or is_tensor(values):
        raise TypeError(f"`{name}` of kernel `{kernel.key}` must be a list of arguments, not {type(values).__name__}")
    return list(values)


def with_defaults(kernel: Kernel, values: list[Any]) -> list[Any]:
    """One value for each parameter."""
    parameters = kernel.parameters
    if len(values) == len(parameters):
        return values
    rest = parameters[len(values) :]
    missing = [f"`{parameter.name}`" for parameter in rest if parameter.default is inspect.Parameter.empty]
    if rest and not missing:
        return values + [parameter.default for parameter in rest]
    takes = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
    names = f" ({', '.join(parameter.name for parameter in parameters)})" if parameters else ""
    lacks = f"; it lacks {', '.join(missing)}" if missing else ""
    raise TypeError(f"kernel `{kernel.key}` takes {takes}{names}, but got {len(values)}{lacks}")


def with_own_arrays(kernel: Kernel, values: list[Any]) -> list[Any]:
    """`values` with a Treadle array for each foreign tensor that decides the type of a generic parameter."""
    own = values.copy()
    for index, (parameter, value) in enumerate(zip(kernel.parameters, values, strict=True)):
        if isinstance(value, array) or value is None or not is_generic(parameter.type):
            continue
        if isinstance(parameter.type, ArrayType):
            own[index] = as_array(value, parameter.type, False, describe_argument(kernel, index))
        elif parameter.type is Any and is_tensor(value):
            own[index] = as_array(value, ArrayType(Any, Any), False, describe_argument(kernel, index))
    return own


def pack_argument(type_: Any, value: Any, what: str, offset: int, written_offsets: Container[int]) -> Packed:
    """Convert the argument at `offset` in the block. The kernel may write to the arrays at `written_offsets`."""
    if isinstance(type_, ArrayType):
        if value is None:
            return Packed(bytes(type_._size_), None)
        is_written = offset in written_offsets
        view = as_array(value, type_, is_written, what)
        return Packed(view.__treadle_descriptor__(), value, (view,), (view,) if is_written else ())

    if value is None and is_indirect(type_):
        return Packed(bytes(type_._size_), None)
    data, objects = pack(type_, value, what), tuple(held_objects(value))
    if not is_struct_type(type_):
        return Packed(data, value, objects=objects)
    fields = held_arrays(value)
    for at, name, view in fields:
        if offset + at in written_offsets and not view.writable:
            raise ValueError(f"field `{name}` of {what} is read-only, but the kernel writes to it")
    written = tuple(view for at, _, view in fields if offset + at in written_offsets)
    return Packed(
        data, value, tuple(view for _, _, view in fields), written, tuple(name for _, name, _ in fields), objects
    )
