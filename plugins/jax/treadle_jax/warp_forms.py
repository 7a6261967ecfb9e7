"""Warp's `jax_kernel` and `jax_callable`, as ways to declare an op."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

import treadle as tr


def jax_kernel(
    kernel: tr.Kernel,
    num_outputs: int = 1,
    vmap_method: str | None = "broadcast_all",
    launch_dims: Any = None,
    output_dims: Any = None,
    in_out_argnames: Sequence[str] | None = None,
    module_preload_mode: Any = None,
    enable_backward: bool = False,
    has_side_effect: bool = False,
    block_dim: int | None = None,
) -> Callable[..., list[jax.Array]]:
    """Return `kernel` as a JAX function that gives a list: the arrays in `in_out_argnames`, then the outputs.

    The outputs are the last parameters, and `num_outputs` counts both kinds. `launch_dims` defaults to the shape of the
    first array, and `output_dims`, a shape or a dict of them by name, to `launch_dims`. A call can give either.
    It is always differentiable, and `vmap` runs each item by itself, so the other settings have no effect.
    """
    if not isinstance(kernel, tr.Kernel):
        raise TypeError(f"jax_kernel takes a kernel, not {type(kernel).__name__}")
    return _Form(kernel, num_outputs, launch_dims, output_dims, in_out_argnames, has_side_effect)


def jax_callable(
    func: Callable[..., None],
    num_outputs: int = 1,
    graph_mode: Any = None,
    vmap_method: str | None = "broadcast_all",
    output_dims: Any = None,
    in_out_argnames: Sequence[str] | None = None,
    stage_in_argnames: Sequence[str] | None = None,
    stage_out_argnames: Sequence[str] | None = None,
    graph_cache_max: int | None = 32,
    module_preload_mode: Any = None,
    has_side_effect: bool = False,
) -> Callable[..., list[jax.Array]]:
    """Like `jax_kernel`, for an annotated function that launches kernels. It runs once for each set of shapes."""
    return _Form(func, num_outputs, None, output_dims, in_out_argnames, has_side_effect)


class _Form:
    def __init__(
        self, body: Any, count: int, launch_dims: Any, output_dims: Any, updated: Sequence[str] | None, is_kept: bool
    ) -> None:
        if is_kept:
            raise NotImplementedError(
                "an op has no side effects, so JAX drops one whose results are unused; return what it changes"
            )
        names, updated = list(inspect.signature(body).parameters), list(updated or ())
        if not max(len(updated), 1) <= count <= len(names):
            raise ValueError(f"num_outputs={count} must be from {max(len(updated), 1)} to {len(names)}")
        split = len(names) - count + len(updated)
        self._body, self._inputs, self._outputs = body, names[:split], names[split:]
        self._updated = sorted(updated, key=lambda name: names.index(name) if name in names else -1)
        self._launch_dims, self._output_dims = launch_dims, output_dims
        self._declared = functools.cache(self._declare)
        self.__name__ = body.__name__

    def __call__(
        self, *args: Any, launch_dims: Any = None, output_dims: Any = None, vmap_method: str | None = None
    ) -> list[jax.Array]:
        if len(args) != len(self._inputs):
            raise TypeError(f"`{self.__name__}` takes ({', '.join(self._inputs)}), but got {len(args)} arguments")
        dims = _first_given(launch_dims, self._launch_dims)
        if dims is None:
            arrays = (name for name, each in zip(self._inputs, args, strict=True) if getattr(each, "ndim", 0))
            if (dims := next(arrays, None)) is None and isinstance(self._body, tr.Kernel):
                raise ValueError(f"`{self.__name__}` got no array, so it needs `launch_dims`")
        shapes = _first_given(output_dims, self._output_dims, dims)
        if not isinstance(shapes, Mapping):
            shapes = dict.fromkeys(self._outputs, shapes)
        if missing := [name for name in self._outputs if shapes.get(name) is None]:
            raise ValueError(f"`output_dims` of `{self.__name__}` has no shape for `{missing[0]}`")
        op = self._declared(_hashable(dims), *(_hashable(shapes[name]) for name in self._outputs))
        results = op(*(jax.numpy.asarray(each) if getattr(each, "ndim", 0) else each for each in args))
        results = [jax.numpy.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
        return results[len(self._outputs) :] + results[: len(self._outputs)]

    def _declare(self, dims: Any, *shapes: Any) -> Callable[..., Any]:
        dim = dims if isinstance(self._body, tr.Kernel) else None
        return tr.op(self._body, dict(zip(self._outputs, shapes, strict=True)), dim=dim, inout=self._updated)


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _hashable(shape: Any) -> Any:
    return tuple(shape) if isinstance(shape, list) else shape
