"""The entry point. It imports JAX only when asked for the converter or the adapter."""

import sys

from treadle.interop import AutogradAdapter, Converter, hookimpl


@hookimpl
def treadle_owns(tensor_type: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(tensor_type, (jax.Array, jax.core.Tracer))


@hookimpl
def treadle_converter() -> Converter:
    from treadle_jax.convert import CONVERTER

    return CONVERTER


@hookimpl
def treadle_autograd_adapter() -> AutogradAdapter:
    from treadle_jax import autograd

    return autograd  # type: ignore[return-value]  # it has no allocator, as XLA makes the results
