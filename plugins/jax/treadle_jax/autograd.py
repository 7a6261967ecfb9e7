"""Ops as one JAX primitive. Its rules only ask the operator for another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from treadle.interop import Operator
from treadle_jax import lowering
from treadle_jax.convert import dtype_to_jax
from treadle_jax.warp_forms import jax_callable, jax_kernel

functions = {"jax_kernel": jax_kernel, "jax_callable": jax_callable}

call_p = Primitive("treadle_op")
call_p.multiple_results = True


def wrap(operator: Operator) -> Callable[..., Sequence[Any]]:
    def call(*operands: Any) -> Sequence[Any]:
        fixed, tensors = operator.fix(*operands, as_tensor=_unless_narrowed)
        return _bind(fixed, tensors)

    return call


def _unless_narrowed(floats: np.ndarray) -> np.ndarray | None:
    """As an operand, a number can change without another compilation."""
    return floats if jax.dtypes.canonicalize_dtype(floats.dtype) == floats.dtype else None


def _bind(operator: Operator, tensors: Sequence[Any]) -> Sequence[Any]:
    avals = [*map(jax.typeof, tensors)]
    axes = frozenset().union(*map(lowering.varying_axes, avals))
    return call_p.bind(
        *[_placed(each, aval, axes) for each, aval in zip(tensors, avals, strict=True)], operator=operator
    )


def _placed(tensor: Any, aval: Any, axes: frozenset[Any]) -> Any:
    # A kernel may read any element. XLA gathers shards by itself, unless their sharding is part of their type.
    if any(aval.sharding.spec):
        tensor = jax.sharding.reshard(tensor, aval.sharding.update(spec=jax.sharding.PartitionSpec()))
    # In `shard_map`, operands must vary over the same axes. The transpose of this cast sums a shared one's gradient.
    if missing := axes - lowering.varying_axes(aval):
        tensor = jax.lax.pcast(tensor, tuple(missing), to="varying")
    return tensor


@functools.partial(jax.jit, static_argnums=0)
def _jitted(operator: Operator, *tensors: Any) -> Sequence[Any]:
    return call_p.bind(*tensors, operator=operator)


@call_p.def_impl
def _run(*tensors: Any, operator: Operator) -> Sequence[Any]:
    named = zip(operator.operand_names, tensors, strict=True)
    placed = [(name, each.devices()) for name, each in named if getattr(each, "committed", False)]
    for name, devices in placed:
        if devices != placed[0][1]:
            raise RuntimeError(
                f"op `{operator.name}` needs its tensors in one place, but `{placed[0][0]}` is on {placed[0][1]} and "
                f"`{name}` on {devices}; move one of them"
            )
    with jax.disable_jit(False):  # which would come back here
        if jax.debug_nans.value or jax.debug_infs.value:
            return _run_debugged(operator, tensors)
        return operator.run_by(_jitted, *tensors)


def _run_debugged(operator: Operator, tensors: Sequence[Any]) -> Sequence[Any]:
    """To find where a bad value came from, `jit` runs its function again step by step, which would also come back."""
    with jax.debug_nans(False), jax.debug_infs(False):
        results = operator.run_by(_jitted, *tensors)
    for kind, is_checked, test in ("nan", jax.debug_nans.value, np.isnan), ("inf", jax.debug_infs.value, np.isinf):
        if is_checked and any(test(each).any() for each in filter(_is_float, results)):
            raise FloatingPointError(f"invalid value ({kind}) encountered in op `{operator.name}`")
    return results


@call_p.def_abstract_eval
def _result_types(*avals: Any, operator: Operator) -> list[Any]:
    found = []
    for shape, scalar in operator.results(*lowering.specs_of(operator, avals)):
        dtype = np.dtype(dtype_to_jax(scalar))
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(
                f"op `{operator.name}` returns {dtype}, which JAX would narrow to 32 bits; "
                'enable x64 with `jax.config.update("jax_enable_x64", True)`'
            )
        found.append(lowering.aval_like(avals[0], shape, dtype))
    return found


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


def _is_traced(values: Sequence[Any]) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in values)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operator: Operator) -> tuple[Sequence[Any], list[Any]]:
    watched = operator if _is_traced(primals) else operator.watched()
    results = watched.run_by(lambda plain, *tensors: _bind(plain, tensors), *primals)
    if not _is_traced(results):  # A program runs many times, and `watched` knows of one.
        operator = watched
    wrt = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_float(primals[k])]
    of = [k for k, result in enumerate(results) if _is_float(result)]
    found = _bind(operator.jvp(wrt, of), [*primals, *(tangents[k] for k in wrt)]) if wrt and of else ()
    known = dict(zip(of, found, strict=False))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [known.get(k, zero) for k, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *operands: Any, operator: Operator) -> list[Any]:
    """The operator is linear in the undefined operands, so its vjp at any point is its transpose."""
    wrt = [k for k, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    of = [k for k, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    if not of:
        return [None] * len(operands)
    point = [ad.zeros_like_aval(each.aval) if k in wrt else each for k, each in enumerate(operands)]
    gradients = dict(zip(wrt, _bind(operator.vjp(wrt, of), [*point, *(cotangents[k] for k in of)]), strict=True))
    return [gradients.get(k) for k in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, operator: Operator) -> tuple[Sequence[Any], list[int]]:
    mapped = [k for k, axis in enumerate(axes) if axis is not None]
    moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    return _bind(operator.batched(mapped), moved), [0] * operator.result_count


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.primitive_batchers[call_p] = _batch
for _platform in lowering.PLATFORMS:
    mlir.register_lowering(call_p, functools.partial(lowering.lower, _platform), platform=_platform)
