"""The product of a matrix and a vector."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from treadle.algorithms.linear import apply_multilinear, duplicate, result_of, scale
from treadle.algorithms.operands import as_line, overlap, strided
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.stdlib.language import tid
from treadle.stdlib.linalg import outer
from treadle.stdlib.precision import wide
from treadle.types.composites import vector
from treadle.types.describe import type_name
from treadle.types.numbers import uint32

_ALGORITHMS = ("auto", "loop", "rows", "columns")
_vector = functools.cache(vector)


def bsr_mv(
    A: BsrMatrix,
    x: Any,
    y: Any = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    transpose: bool = False,
    work_buffer: Any = None,
    tile_size: int = 0,
    algorithm: str = "auto",
) -> Any:
    """Set `y` to `alpha * A @ x + beta * y`, or the same with the transpose of `A`, and return it.

    The vectors may hold scalars or vectors of any length, and may be the same array. A 2-D `x` with a whole vector in
    each row is a batch. An operand whose factor is zero is not read. The last three arguments have no effect.
    """
    operands = SparseOperands("bsr_mv")
    scalar = operands.matrix("A", A).scalar_type
    alpha, beta = operands.factor("alpha", alpha, scalar), operands.factor("beta", beta, scalar)
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"{operands.what('algorithm')} must be one of {_ALGORITHMS}, not {algorithm!r}")
    y_length, x_length = A.shape[::-1] if transpose else A.shape
    y_side, x_side = A.block_shape[::-1] if transpose else A.block_shape

    source = operands.array("x", x)
    is_batch = source.ndim == 2 and (_scalars_in(source) != x_length or algorithm != "auto")
    batch = source.shape[:1] if is_batch else ()
    _check_vector(operands, "x", source, scalar, batch, x_length)
    if y is None:
        dtype = _vector(y_side, scalar) if y_side > 1 else scalar
        target = y = result_of((*batch, y_length // y_side), dtype, A.values, source)
        beta = 0
    else:
        target = operands.array("y", y, written=True)
        _check_vector(operands, "y", target, scalar, batch, y_length)

    if overlap(source, target):
        source = duplicate(source)
    pairs = [(source[k], target[k]) for k in range(*batch)] if batch else [(source, target)]
    for each_source, each_target in pairs:
        with _written_as_vectors(each_target, y_side, is_read=bool(beta)) as results:
            if alpha and A._capacity:
                _multiply(A, _vectors_of(each_source, x_side), results, scalar(alpha), beta, transpose)
            else:
                scale(results, beta)
    return y


def _scalars_in(a: array) -> int:
    return a.size * (a.dtype._length_ if a.dtype._shape_ else 1)


def _check_vector(
    operands: SparseOperands, name: str, a: array, scalar: Any, batch: tuple[int, ...], length: int
) -> None:
    if a.dtype._scalar_ is not scalar:
        raise TypeError(f"{operands.what(name)} must hold {type_name(scalar)}, as `A` does, not {type_name(a.dtype)}")
    if batch and (a.ndim != 2 or a.shape[0] != batch[0]):
        raise ValueError(f"{operands.what(name)} must have a row for each of {batch[0]} vectors, not shape {a.shape}")
    if _scalars_in(a) != length * (batch[0] if batch else 1):
        found = f"shape {a.shape} of {type_name(a.dtype)}"
        raise ValueError(f"{operands.what(name)} must have {length} scalars{' in each row' * len(batch)}, not {found}")


def _as_vectors(a: array, side: int) -> array | None:
    """A view with one vector for each block, if the strides allow it."""
    dtype, line = _vector(side, a.dtype._scalar_), as_line(a)
    if line is not None and a.dtype._size_ == dtype._size_:
        return line._view(dtype, line.shape, line.strides)
    return strided(a, (_scalars_in(a) // side, dtype._size_), dtype=dtype) if a.is_contiguous else None


def _vectors_of(a: array, side: int) -> array:
    view = _as_vectors(a, side)
    return _vectors_of(duplicate(a), side) if view is None else view


@contextlib.contextmanager
def _written_as_vectors(a: array, side: int, is_read: bool) -> Iterator[array]:
    if (view := _as_vectors(a, side)) is not None:
        yield view
        return
    dense = duplicate(a) if is_read else result_of(a.shape, a.dtype, a)
    yield _vectors_of(dense, side)
    copy(a, dense)


def scattering_threads(nrow: int, device: Device) -> tuple[int, int]:
    """The threads of a kernel whose rows add to shared places, and the rows of each.

    One CPU thread needs no atomics, which would cost more than the other cores give, and adds in a fixed order.
    """
    return (nrow, 1) if device.is_cuda else (1, nrow)


def _multiply(A: BsrMatrix, x: array, y: array, alpha: Any, beta: float, transpose: bool) -> None:
    nrow, (threads, span) = A.nrow, scattering_threads(A.nrow, A.device)

    def product(is_transposed: bool, out: array, keep: float, values: array, v: array, *pattern: array) -> None:
        if is_transposed:
            scale(out, keep)
            launch(_scatter_rows, threads, [*pattern, values, v, out, alpha, span])
        else:
            launch(_dot_rows, nrow, [*pattern, values, v, out, alpha, type(alpha)(keep)])

    def forward(*arguments: Any) -> None:
        product(transpose, *arguments)

    def to_values(grad: array, y_grad: array, _: array, v: array, *pattern: array) -> None:
        by_row, by_column = (v, y_grad) if transpose else (y_grad, v)
        launch(_add_outer_products, nrow, [*pattern, by_row, by_column, grad, alpha])

    def to_x(grad: array, y_grad: array, values: array, _: array, *pattern: array) -> None:
        product(not transpose, grad, 1, values, y_grad, *pattern)

    apply_multilinear("bsr_mv", forward, [to_values, to_x], y, [A._matrices, x], A._pattern, beta)


@kernel
def _dot_rows(
    offsets: array[int], columns: array[int], values: array[Any], x: array[Any], y: array[Any], alpha: Any, beta: Any
) -> None:
    row = tid()
    total = wide(y.dtype())
    for k in range(offsets[row], offsets[row + 1]):
        total += wide(values[k]) * wide(x[uint32(columns[k])])  # An unsigned index is cheaper to check.
    total *= wide(alpha)
    if beta != 0:
        total += wide(beta) * wide(y[row])
    y[row] = y.dtype(total)


@kernel
def _scatter_rows(
    offsets: array[int], columns: array[int], values: array[Any], x: array[Any], y: array[Any], alpha: Any, span: int
) -> None:
    for row in range(tid() * span, (tid() + 1) * span):
        scaled = alpha * x[row]
        for k in range(offsets[row], offsets[row + 1]):
            y[columns[k]] += scaled * values[k]


@kernel
def _add_outer_products(
    offsets: array[int], columns: array[int], by_row: array[Any], by_column: array[Any], sums: array[Any], alpha: Any
) -> None:
    row = tid()
    scaled = alpha * by_row[row]
    for k in range(offsets[row], offsets[row + 1]):
        sums[k] = sums[k] + outer(scaled, by_column[columns[k]])
