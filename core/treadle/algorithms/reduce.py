"""Sums and inner products.

An input is seen as (before, after, summed). Each pass cuts the summed axis into a few long pieces and adds them element
by element, which suits SIMD lanes and GPU warps alike. Where that axis runs along memory, the CPU needs only one pass
(`line_sums.py`). Either way the order of additions is fixed, and rounding errors grow with the logarithm of the length.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from treadle.algorithms.line_sums import BLOCK, MOST_COMPONENTS, block_kernel, term
from treadle.algorithms.linear import (
    apply_multilinear,
    duplicate,
    is_differentiated,
    line_of,
    result_of,
    written_as_line,
)
from treadle.algorithms.operands import Operands, launch_over, merged, plain, scratch, strided, wide
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import array3d, array4d
from treadle.runtime.launch import launch
from treadle.stdlib.language import static, tid
from treadle.stdlib.toolkit import Static, helper, known

_PIECES = 8
_LIMIT = _PIECES * MAX_EXTENT  # The first pass has a thread for each element of a piece.
_SHORT = 256  # One thread finishes a sum of fewer terms.
_BLOCK = 16  # It adds them in blocks of this many.
_LEAST_LINE = 128  # Shorter lines take a lane each.
_LINE = 16  # elements that fill a cache line, at least


def array_sum(values: Any, out: Any = None, value_count: int | None = None, axis: int | None = None) -> Any:
    """The sum of the first `value_count` elements, in row-major order or along `axis`, which stays with size 1.

    Returns `out`, or a new array if there is an `axis`, or else a NumPy value, for which it waits.
    """
    operands = Operands("array_sum", _LIMIT)
    source = operands.numbers("values", values)
    return _reduce(operands, [source], source.dtype, out, "value_count", value_count, axis)


def array_inner(a: Any, b: Any, out: Any = None, count: int | None = None, axis: int | None = None) -> Any:
    """Like `array_sum`, for the products of corresponding scalars of two arrays of one shape and dtype."""
    operands = Operands("array_inner", _LIMIT)
    first = operands.numbers("a", a)
    second = operands.array("b", b, first.dtype)
    if first.shape != second.shape:
        raise ValueError(f"{operands.what('b')} has shape {second.shape}, but `a` has {first.shape}")
    return _reduce(operands, [first, second], first.dtype._scalar_, out, "count", count, axis)


def _reduce(
    operands: Operands, factors: list[array], dtype: Any, out: Any, count_name: str, count: Any, axis: Any
) -> Any:
    first = factors[0]
    shape, length = (1,), first.size
    if axis is not None:
        if not -first.ndim <= (axis := operands.integer("axis", axis)) < first.ndim:
            raise IndexError(f"{operands.what('axis')} is {axis}, but the input has {first.ndim} dimensions")
        axis %= first.ndim
        shape, length = (*first.shape[:axis], 1, *first.shape[axis + 1 :]), first.shape[axis]  # type: ignore[assignment]
    count = length if count is None else operands.count(count_name, count, length)

    is_for_host = out is None and axis is None
    if is_for_host:
        operands.refuse_capture(first.device, "out")
        if any(map(is_differentiated, factors)):
            message = f"{operands.function} returns a number, which has no gradient; pass an `out` that requires one"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        target = scratch(1, dtype, first.device)
    elif out is None:
        target = out = result_of(shape, dtype, *factors)
    else:
        target = operands.array("out", out, dtype, written=True)
        if target.shape != shape and (target.shape, axis) != ((), None):
            raise ValueError(f"{operands.what('out')} must have shape {shape}, not {target.shape}")

    if count and target.size:
        views = [_around(factor, axis, count) for factor in factors]
        if views[0].dtype._shape_ and not dtype._shape_:
            views = _as_scalars(views)
        before, after, _ = views[0].shape
        adjoints = [_spread] if len(views) == 1 else [_spread_times_second, _spread_times_first]
        with written_as_line(target) as line:
            step = line.strides[0]
            sums = strided(line, (before, after * step), (after, step), (1, 0), dtype=plain(dtype))
            apply_multilinear(operands.function, _add_up, adjoints, sums, views)
    else:
        target.zero_()
    return target._values()[0] if is_for_host else out


def _around(a: array, axis: int | None, count: int) -> array:
    """`a` as (before, after, summed)."""
    if axis is None:
        line = line_of(a)
        return strided(line, (1, 0), (1, 0), (count, line.strides[0]), dtype=plain(a.dtype))
    before, after = (merged(a.shape[part], a.strides[part]) for part in (slice(axis), slice(axis + 1, None)))
    if not (before and after):
        return _around(duplicate(a), axis, count)
    return strided(a, before, after, (count, a.strides[axis]), dtype=plain(a.dtype))


def _as_scalars(factors: list[array]) -> list[array]:
    """The factors of an inner product with their components along the summed axis, if that leaves no gaps."""
    dtype = factors[0].dtype
    if any(each.strides[2] != dtype._size_ for each in factors) or factors[0].size * dtype._length_ > _LIMIT:
        return factors
    scalar, (before, after, length) = dtype._scalar_, factors[0].shape
    shape = before, after, length * dtype._length_
    return [each._view(scalar, shape, (*each.strides[:2], scalar._size_)) for each in factors]


def _launch_order(a: array) -> list[int]:
    """The axes, ending with the one that is best for neighbouring threads: long, and with a short stride."""
    return sorted(range(3), key=lambda k: (min(a.shape[k], _LINE), -abs(a.strides[k])))


def _permuted(a: array, order: Sequence[int]) -> array:
    return strided(a, *[(a.shape[k], a.strides[k]) for k in order])


def _add_up(sums: array, keep: float, *factors: array) -> None:
    if _runs_along_lines(factors[0], sums):
        _add_lines(sums, bool(keep), factors)
        return
    while (length := factors[0].shape[2]) >= _SHORT:
        piece = length // _PIECES
        if piece > _PIECES * 4 * _LINE:  # An odd number of lines, or all pieces would compete for one set of the cache.
            piece -= (piece - _LINE) % (2 * _LINE)
        factors = (_add_pieces(factors, piece, wide(sums.dtype)),)
    views = [_permuted(each, (0, 2, 1)) for each in (factors[0], factors[-1], sums)]  # The lanes' axis goes last.
    launch(_kernels(len(factors) == 2)[1], sums.shape[:2], [*views, bool(keep)])


def _runs_along_lines(a: array, sums: array) -> bool:
    is_line = sums.size == 1 or (a.strides[2] == a.dtype._size_ and a.shape[2] >= _LEAST_LINE)
    return is_line and a.device.is_cpu and a.dtype._size_ <= MOST_COMPONENTS * a.dtype._scalar_._size_


def _add_lines(sums: array, accumulate: bool, factors: Sequence[array]) -> None:
    """Along the last axis."""
    first, is_inner = factors[0], len(factors) == 2
    before, after, length = first.shape
    is_last = length <= BLOCK
    partial = sums if is_last else scratch((before, after, -(-length // BLOCK)), wide(sums.dtype), sums.device)
    add_blocks = block_kernel(first.dtype, partial.dtype, is_inner)
    launch(add_blocks, partial.shape, [first, factors[-1], partial, length, accumulate and is_last])
    if not is_last:
        _add_lines(sums, accumulate, [partial])


def _add_pieces(factors: Sequence[array], piece: int, dtype: Any) -> array:
    before, after, length = factors[0].shape
    order, arguments = _launch_order(factors[0]), []
    for factor in factors:
        axes, step = [*zip((before, after, piece), factor.strides, strict=True)], factor.strides[2]
        pieces = strided(factor, (_PIECES, piece * step), *[axes[k] for k in order])
        axes[2] = (length - _PIECES * piece, step)
        arguments += [pieces, strided(factor, *[axes[k] for k in order], offset=_PIECES * piece * step)]
    partial = scratch(arguments[0].shape[1:], dtype, factors[0].device)
    launch(_kernels(len(factors) == 2)[0], partial.shape, [*arguments[:2], *arguments[-2:], partial])
    return _permuted(partial, [order.index(k) for k in range(3)])


@helper
def _pairwise(terms: Any) -> Any:
    for _ in range(known(int.bit_length, len(terms) - 1)):
        terms = [terms[k] + terms[k + 1] for k in range(0, len(terms), 2)]
    return terms[0]


@helper
def _across_pieces(a: Any, b: Any, i: int, j: int, k: int, is_inner: Static[bool]) -> Any:
    return _pairwise([term(a[piece, i, j, k], b[piece, i, j, k], is_inner) for piece in range(_PIECES)])


@functools.cache
def _kernels(is_inner: bool) -> tuple[Kernel, Kernel]:
    """A pass, and the last one. For a sum, `b` is `a`."""

    @kernel
    def add_pieces(
        a: array4d[Any], a_rest: array3d[Any], b: array4d[Any], b_rest: array3d[Any], partial: array3d[Any]
    ) -> None:
        i, j, k = tid()
        result = _across_pieces(a, b, i, j, k, static(is_inner))
        if i < a_rest.shape[0] and j < a_rest.shape[1] and k < a_rest.shape[2]:
            result += term(a_rest[i, j, k], b_rest[i, j, k], static(is_inner))
        partial[i, j, k] = result

    @kernel
    def add_short(a: array3d[Any], b: array3d[Any], sums: array3d[Any], accumulate: bool) -> None:
        i, k = tid()
        zero = type(term(a.dtype(), a.dtype(), static(is_inner)))()
        result, block = zero, zero
        for j in range(a.shape[1]):
            block += term(a[i, j, k], b[i, j, k], static(is_inner))
            if j % _BLOCK == _BLOCK - 1:
                result, block = result + block, zero
        if accumulate:
            result += type(zero)(sums[i, 0, k])
        sums[i, 0, k] = sums.dtype(result + block)

    return add_pieces, add_short


def _spread(grad: array, out_grad: array, *_: array) -> None:
    _launch_over(_add_to_each, grad, out_grad)


def _spread_times_second(grad: array, out_grad: array, _: array, second: array) -> None:
    _launch_over(_add_product_to_each, grad, out_grad, second)


def _spread_times_first(grad: array, out_grad: array, first: array, _: array) -> None:
    _launch_over(_add_product_to_each, grad, out_grad, first)


def _launch_over(adjoint: Kernel, grad: array, out_grad: array, *others: array) -> None:
    repeated = out_grad._view(out_grad.dtype, grad.shape, (*out_grad.strides[:2], 0))
    views = [_permuted(a, _launch_order(grad)) for a in (grad, repeated, *others)]
    launch_over(adjoint, views)


@kernel
def _add_to_each(grad: array3d[Any], out_grad: array3d[Any]) -> None:
    i, j, k = tid()
    grad[i, j, k] += out_grad[i, j, k]


@kernel
def _add_product_to_each(grad: array3d[Any], out_grad: array3d[Any], other: array3d[Any]) -> None:
    i, j, k = tid()
    grad[i, j, k] += other[i, j, k] * out_grad[i, j, k]
