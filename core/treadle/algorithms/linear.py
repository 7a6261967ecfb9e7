"""Derivatives of operations that are linear in each operand, and temporaries that gradients pass through.

The adjoint that the compiler derives from a parallel sum or product is right but scatters with atomics. A linear
operation needs none of that: its tangent is itself, and its adjoint is its transpose, which is as cheap.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.algorithms.operands import as_line, overlap, scratch, strided
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.launch import launch
from treadle.runtime.recording import Derivatives, current_tape, paused
from treadle.stdlib.language import tid


def apply_multilinear(
    name: str,
    forward: Callable[..., None],
    adjoints: Sequence[Callable[..., None]],
    out: array,
    operands: Sequence[array],
    constants: Sequence[array] = (),
    keep: float = 0.0,
    works_in_place: bool = False,
) -> None:
    """Set `out` to `f(*operands) + keep * out`, where `f` is linear in each operand. The operands may overlap `out`.

    `forward(out, keep, *operands, *constants)` does that, for operands that are apart from `out` or, if it
    `works_in_place`, the same. `adjoints[k](grad, out_grad, *operands, *constants)` adds to the gradient of operand
    `k`, whose own values it must not read.
    """
    tape = current_tape()
    if not works_in_place or is_differentiated(out):
        operands = [duplicate(each) if overlap(each, out) else each for each in operands]
    if tape is None:
        forward(out, keep, *operands, *constants)
        return
    if keep not in (0, 1):
        scale(out, keep)
        keep = 1
    with paused():
        forward(out, keep, *operands, *constants)
    if not has_floats(out):
        return
    is_active = [*map(is_differentiated, operands)]
    saved = [k for k in range(len(operands)) if any(is_active[:k] + is_active[k + 1 :])]

    def backward(grad_of: Derivatives, *needed: array) -> None:
        arguments = [needed[saved.index(k)] if k in saved else each for k, each in enumerate(operands)]
        arguments += needed[len(saved) :]
        for operand, adjoint, has_gradient in zip(operands, adjoints, is_active, strict=True):
            if has_gradient and (grad := grad_of(operand)) is not None:
                adjoint(grad, grad_of(out), *arguments)

    def tangent(tangent_of: Derivatives) -> None:
        varying = [k for k, each in enumerate(is_active) if each] or [0]
        for k in varying:
            varied = [*operands[:k], tangent_of(operands[k]), *operands[k + 1 :]]
            apply_multilinear(
                name, forward, adjoints, tangent_of(out), varied, constants, 1 if k > varying[0] else keep
            )

    tape._record_operation(
        name,
        reads=operands,
        writes=[] if keep else [out],
        accumulates=[out] if keep else [],
        needs=[*(operands[k] for k in saved), *constants],
        backward=backward,
        tangent=tangent,
    )


def has_floats(a: array) -> bool:
    return _has_float_fields(a.dtype)


@functools.lru_cache(maxsize=256)
def _has_float_fields(dtype: Any) -> bool:
    return any(leaf.is_float for leaf, _ in dtype._leaves_)


def is_differentiated(a: array) -> bool:
    """Whether a tape or forward mode is following the derivatives of an array."""
    return (tape := current_tape()) is not None and has_floats(a) and tape._follows(a)


def result_of(shape: int | tuple[int, ...], dtype: Any, *sources: array) -> array:
    """An uninitialised array, which has a gradient if it will be computed from one that has."""
    result = scratch(shape, dtype, sources[0].device)
    result.requires_grad = has_floats(result) and any(source.requires_grad for source in sources)
    return result


def duplicate(a: array) -> array:
    """A contiguous copy that lasts for one operation, and so needs a gradient only while a tape records."""
    result = result_of(a.shape, a.dtype, a) if current_tape() else scratch(a.shape, a.dtype, a.device)
    copy(result, a)
    return result


def line_of(a: array) -> array:
    """The elements in row-major order, along one axis: a view if the strides allow one, and otherwise a copy."""
    line = as_line(a)
    return duplicate(a).flatten() if line is None else line


def written_as_line(target: array, is_read: bool = False) -> contextlib.AbstractContextManager[array]:
    """Like `line_of`, for an output. A copy is written back afterwards."""
    line = as_line(target)
    return written_by_copy(target, is_read, target.dtype) if line is None else contextlib.nullcontext(line)


@contextlib.contextmanager
def written_by_copy(target: array, is_read: bool, dtype: Any) -> Iterator[array]:
    """A contiguous 1-D array of `dtype`, whose bytes are copied to `target` afterwards."""
    dense = duplicate(target) if is_read else result_of(target.shape, target.dtype, target)
    yield strided(dense, (dense.size * dense.dtype._size_ // dtype._size_, dtype._size_), dtype=dtype)
    copy(target, dense)


def scale(line: array, factor: float) -> None:
    """Multiply in place. Zero clears, whatever was there."""
    if factor == 0:
        line.zero_()
    elif factor != 1:
        launch(_scale_kernel(line.dtype), len(line), [line, factor])


def gather(target: array, source: array, order: array) -> None:
    """`target[i] = source[order[i]]`, differentiably."""
    launch(_gather, len(target), [target, duplicate(source) if overlap(source, target) else source, order])


@functools.cache
def _scale_kernel(dtype: Any) -> Kernel:
    scalar: Any = dtype._scalar_

    @kernel
    def scale_line(line: array[dtype], factor: scalar) -> None:
        line[tid()] = line[tid()] * factor

    return scale_line


@kernel
def _gather(target: array[Any], source: array[Any], order: array[int]) -> None:
    target[tid()] = source[order[tid()]]
