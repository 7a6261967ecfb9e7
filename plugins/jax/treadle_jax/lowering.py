"""The primitive as a custom call to Treadle's native handler."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from treadle.interop import Operator, TensorSpec, XlaCall
from treadle_jax.convert import device_from_jax, dtype_from_jax

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}  # as lowering and as XLA name them
TARGET = "treadle_op"


class _Lease:
    """Keeps a call registered."""

    def __init__(self, call: XlaCall) -> None:
        self.call = call
        weakref.finalize(self, _unused.append, call).atexit = False

    def __call__(self) -> None:
        """Never called. An executable itself holds only callbacks, and can outlive all else that JAX would hold."""


_leases: weakref.WeakValueDictionary[tuple[Any, ...], _Lease] = weakref.WeakValueDictionary()
_lasting: set[_Lease] = set()
_unused: list[XlaCall] = []


def specs_of(operator: Operator, avals: Sequence[Any]) -> tuple[TensorSpec, ...]:
    specs = []
    for name, aval in zip(operator.operand_names, avals, strict=True):
        try:
            specs.append(TensorSpec(aval.shape, dtype_from_jax(aval.dtype)))
        except TypeError:
            raise TypeError(f"`{name}` of op `{operator.name}` is {aval.dtype}, which kernels cannot take") from None
    return tuple(specs)


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def aval_like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """On the same mesh, varying over the same axes, and whole on each device."""
    sharding = aval.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


@functools.cache
def _register(platform: str) -> None:
    jax.ffi.register_ffi_target(TARGET, XlaCall.handler(platform), platform=PLATFORMS[platform])


def _release_unused() -> None:
    """An executable can be dropped while its work is queued, so its calls go only when JAX has nothing under way."""
    waiting = _unused.copy()
    if waiting and all(each.is_ready() for platform in _backends() for each in jax.live_arrays(platform)):
        for call in filter(XlaCall.release, waiting):
            _unused.remove(call)


def _backends() -> set[str]:
    return {"cpu", jax.default_backend()}


def lower(platform: str, ctx: Any, *operands: Any, operator: Operator) -> Sequence[Any]:
    return operator.run_by(functools.partial(_custom_call, platform, ctx), *operands)


def _custom_call(platform: str, ctx: Any, operator: Operator, *operands: Any) -> Sequence[Any]:
    specs = specs_of(operator, ctx.avals_in)
    if not all(isinstance(size, int) for spec in specs for size in spec.shape):
        raise TypeError(f"op `{operator.name}` is compiled for exact shapes, so it cannot take symbolic ones")
    _register(platform)
    if (lease := _leases.get((operator, specs, platform))) is None:
        _release_unused()
        devices = ["cpu"] if platform == "cpu" else [*map(device_from_jax, jax.local_devices(backend=platform))]
        lease = _leases[operator, specs, platform] = _Lease(XlaCall(operator, specs, devices))
    call = lease.call
    if call.holds_memory and not jax.config.jax_compilation_cache_dir:  # JAX would not cache the program
        ctx.module_context.add_host_callback(lease)
    else:
        _lasting.add(lease)
    scratch = [aval_like(ctx.avals_out[0], (call.scratch_bytes,), np.dtype(np.uint8))] if call.scratch_bytes else []
    inner = ctx.replace(avals_in=[ctx.avals_in[k] for k in call.reads], avals_out=[*ctx.avals_out, *scratch])
    results = jax.ffi.ffi_lowering(TARGET)(inner, *(operands[k] for k in call.reads), key=np.int64(call.key))
    return results[: len(ctx.avals_out)]
