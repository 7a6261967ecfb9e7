"""JAX arrays as Treadle arrays, and back."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import treadle as tr
from treadle.interop import Converter

_ALIGNMENT = 64  # of the memory that XLA uses in place

# A dead JAX array leaves an object behind until JAX next computes or Python next collects, and a loop of conversions
# causes neither. This is what JAX calls at those times. It is private, and all is correct without it.
_release_dead_arrays = getattr(sys.modules.get("jaxlib._jax"), "collect_garbage", lambda: None)


def from_jax(jax_array: jax.Array, dtype: Any = None, *, copy: bool = False) -> tr.array:
    """Return a read-only array that shares the JAX array's memory, or a writable copy with `copy=True`.

    `dtype` folds trailing axes into vectors or matrices, or views integers with the other signedness or as handles.
    """
    if not isinstance(jax_array, jax.Array):
        raise TypeError(f"from_jax takes a jax.Array, not {type(jax_array).__name__}")
    return tr.from_dlpack(jax_array, dtype, copy=copy)


def to_jax(warp_array: tr.array, *, copy: bool = False) -> jax.Array:
    """Return a JAX array that shares the array's memory, or a copy with `copy=True`.

    JAX takes its arrays to be immutable and reads them asynchronously, so do not write to shared memory afterwards.
    """
    if not isinstance(warp_array, tr.array):
        raise TypeError(f"to_jax takes a Treadle array, not {type(warp_array).__name__}")
    storage = warp_array.__numpy_dtype__
    if storage.itemsize == 8 and not storage.names and not jax.config.jax_enable_x64:
        raise TypeError(
            f"JAX would narrow {tr.types.type_repr(warp_array.dtype)} to 32 bits; "
            'enable x64 with `jax.config.update("jax_enable_x64", True)`, or convert the array first'
        )
    if copy or not warp_array.size:
        warp_array = tr.clone(warp_array, requires_grad=False)  # JAX's own copy=True still shares aligned memory
    elif cause := _why_jax_cannot_share(warp_array):
        raise BufferError(f"JAX cannot share this array's memory, as {cause}; pass copy=True for a copy")
    _release_dead_arrays()
    return jax.dlpack.from_dlpack(_Unpinned(warp_array) if warp_array.pinned else warp_array, copy=False)


class _Unpinned:
    """Shows pinned memory as the CPU's. JAX would otherwise give it to its CUDA back end, which it may lack."""

    def __init__(self, a: tr.array) -> None:
        self.__dlpack__ = a.__dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def _why_jax_cannot_share(a: tr.array) -> str | None:
    if not a.is_contiguous:
        if any(stride < 0 and size > 1 for stride, size in zip(a.strides, a.shape, strict=True)):
            return f"its strides {a.strides} include a negative one"
        if not a.transpose(np.argsort(a.strides)[::-1]).is_contiguous:
            return f"its strides {a.strides} leave gaps or repeat elements"
    if a.ptr and a.ptr % _ALIGNMENT:
        return f"its address is not aligned to {_ALIGNMENT} bytes"
    return None


def dtype_from_jax(jax_dtype: Any) -> Any:
    """Return the scalar dtype that matches a JAX dtype."""
    return tr.dtype_from_numpy(jnp.dtype(jax_dtype))


def dtype_to_jax(warp_dtype: Any) -> Any:
    """Return the JAX scalar type that matches a scalar dtype. Handles travel as int64."""
    return jnp.int64 if warp_dtype is tr.handle else getattr(jnp, np.dtype(tr.dtype_to_numpy(warp_dtype)).name)


def device_from_jax(jax_device: jax.Device) -> tr.Device:
    """Return the Treadle device that matches a JAX device."""
    if not isinstance(jax_device, jax.Device):
        raise TypeError(f"device_from_jax takes a jax.Device, not {type(jax_device).__name__}")
    if jax_device.platform == "gpu" and "cuda" in jax_device.client.platform_version:
        return tr.get_device(f"cuda:{jax_device.local_hardware_id}")  # JAX's own numbers count other processes' devices
    return tr.get_device("cpu" if jax_device.platform == "cpu" else str(jax_device))


def device_to_jax(warp_device: tr.DeviceLike) -> jax.Device:
    """Return the JAX device that matches a Treadle device."""
    device = tr.get_device(warp_device)
    if device.is_cpu:
        return jax.local_devices(backend="cpu")[0]
    for candidate in jax.local_devices(backend="cuda"):
        if candidate.local_hardware_id == device.ordinal:
            return candidate
    raise RuntimeError(f"JAX does not use {device} in this process")


def _prepare(jax_array: jax.Array) -> jax.Array:
    if isinstance(jax_array, jax.core.Tracer):
        raise TypeError(
            "a JAX tracer has no memory to share; pass it to an `op` as an argument, or call Treadle outside `jit`, "
            "`grad` and `vmap`"
        )
    if jax_array.is_deleted():
        raise RuntimeError("the JAX array has been deleted or donated")
    return jax_array


def _materialise(jax_array: jax.Array) -> jax.Array:
    """The shards of an array, gathered on one of their devices."""
    devices = _prepare(jax_array).devices()
    return jax_array if len(devices) == 1 else jax.device_put(jax_array, min(devices, key=lambda device: device.id))


CONVERTER = Converter(
    from_tensor=from_jax,
    to_tensor=to_jax,
    dtype_from=dtype_from_jax,
    dtype_to=dtype_to_jax,
    device_from=device_from_jax,
    device_to=device_to_jax,
    read_only=True,
    prepare=_prepare,
    materialise=_materialise,
)
