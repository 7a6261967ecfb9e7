"""The consumer's side of the CUDA protocols: DLPack's stream argument, and `__cuda_array_interface__`."""

import operator
from typing import Any

import numpy as np

from treadle._native import core
from treadle.runtime import exports, host_values, layout, transfer
from treadle.runtime.array import array
from treadle.runtime.device import Device, get_cuda_device, get_device
from treadle.runtime.streams import Stream, get_stream, synchronize_device, synchronize_stream
from treadle.runtime.tensor_rules import StreamFinder
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK
from treadle.types.describe import is_composite, type_name
from treadle.types.structs import is_struct_type


def request_capsule(tensor: Any, find_stream: StreamFinder | None) -> tuple[Any, Stream | None]:
    """The tensor's DLPack capsule, and our stream if the producer was asked to make it ready on that."""
    kind, ordinal = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (exports.DLPACK_CPU, 0)
    if kind not in (exports.DLPACK_CUDA, exports.DLPACK_MANAGED):
        return _capsule(tensor), None
    device = get_cuda_device(ordinal)
    if find_stream is not None and find_stream(tensor, device) is not None:  # then each use is ordered, both ways
        return _capsule(tensor, stream=exports.NO_ORDER), None
    stream = get_stream(device)
    if stream._graph is None:
        return _capsule(tensor, stream=exports.stream_number(stream)), stream
    outside = Stream(device)  # a graph cannot wait for work outside it, so the host does
    capsule = _capsule(tensor, stream=exports.stream_number(outside))
    synchronize_stream(outside)
    return capsule, None


def _capsule(tensor: Any, **keywords: Any) -> Any:
    try:
        return tensor.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # producers older than DLPack 1.0
        return tensor.__dlpack__(**keywords)


def published_stream(tensor: Any, _: Device) -> int | None:
    """The stream in version 3 of the array interface. It is read for each use, as CuPy's follows its current one."""
    stream = getattr(tensor, "__cuda_array_interface__", {}).get("stream")
    if stream is not None and (type(stream) is not int or not 0 < stream < 2**64):
        raise ValueError(f"`__cuda_array_interface__` names no CUDA stream with {stream!r}; the default one is 1")
    return stream


def import_interface(source: Any, described: Any, dtype: Any) -> array:
    """The memory that a `__cuda_array_interface__` describes, as scalars unless it can only be seen as `dtype`."""
    try:
        version, typestr, (address, read_only) = described["version"], described["typestr"], described["data"]
        shape, address = layout.integers(described["shape"], "its shape"), operator.index(address or 0)
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"the `__cuda_array_interface__` of {type(source).__name__} is malformed: {error!r}") from None
    if version not in range(4):
        raise BufferError(f"version {version} of `__cuda_array_interface__` is not supported")
    if described.get("mask") is not None:
        raise BufferError("a masked CUDA array cannot be shared")
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    stored = _stored_type(np.dtype(typestr), described.get("descr"), dtype)
    strides = layout.as_strides(described.get("strides"), shape, stored._size_)
    device = get_device("cuda") if 0 in shape else transfer.device_of(address)
    if device.is_cpu and described.get("stream") is not None:  # the host has no stream to order with that one
        synchronize_device("cuda")

    def alias(element: Any, axes: slice) -> array:
        place = device.ordinal, device.is_cpu  # host memory that CUDA knows of is pinned
        return array._alias(element, shape[axes], strides[axes], address, source, not read_only, *place)

    if len(shape) <= MAX_RANK or not is_composite(dtype):
        return alias(stored, slice(None))
    # An array cannot hold this many axes, so they are folded before it is made.
    outer = len(shape) - len(dtype._shape_)
    core.import_tensor(alias(stored, slice(outer, None)), dtype)  # refuses axes that do not fit
    return alias(dtype, slice(outer))


def _stored_type(stored: np.dtype, fields: Any, dtype: Any) -> Any:
    if is_struct_type(dtype):
        if stored.str != dtype._numpy_.str or fields not in (None, dtype._numpy_.descr):
            raise TypeError(f"{fields or stored} data cannot be viewed as {type_name(dtype)}, which is {dtype._numpy_}")
        return dtype
    if stored.kind == "V":
        if stored.itemsize == 2 and (dtype is None or dtype._scalar_ is scalars.bfloat16) and _is_plain(fields):
            return scalars.bfloat16
        raise TypeError("structured data can be shared only as a struct dtype with the same layout")
    if not stored.isnative:
        raise TypeError(f"{stored} data has the wrong byte order to be shared")
    return host_values.dtype_from_numpy(stored)


def _is_plain(fields: Any) -> bool:
    return not fields or not any(name for name, *_ in fields)
