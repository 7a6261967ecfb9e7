"""The entry point. It imports JAX only when asked for the converter."""

import sys

from treadle.interop import Converter, hookimpl


@hookimpl
def treadle_owns(tensor_type: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and issubclass(tensor_type, (jax.Array, jax.core.Tracer))


@hookimpl
def treadle_converter() -> Converter:
    from treadle_jax.convert import CONVERTER

    return CONVERTER
