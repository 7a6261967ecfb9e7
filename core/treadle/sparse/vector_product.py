"""The product of a matrix and a vector."""

import contextlib
import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, duplicate, result_of, scale, written_by_copy
from treadle.algorithms.operands import as_dtype, as_line, overlap, strided
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.rows import column_at, row_range
from treadle.stdlib.language import static, tid
from treadle.stdlib.linalg import outer
from treadle.stdlib.precision import wide
from treadle.types.composites import vector
from treadle.types.describe import type_name
from treadle.types.numbers import int64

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
    height, width = A.block_shape
    sizes = (A.nrow, height), (A.ncol, width)
    (y_blocks, y_side), (x_blocks, x_side) = sizes[::-1] if transpose else sizes

    source = operands.array("x", x)
    is_batch = source.ndim == 2 and (_scalars_in(source) != x_blocks * x_side or algorithm != "auto")
    batch = source.shape[:1] if is_batch else ()
    _check_vector(operands, "x", source, scalar, batch, x_blocks * x_side)
    if y is None:
        target = y = result_of((*batch, y_blocks), _vector(y_side, scalar) if y_side > 1 else scalar, A.values, source)
        beta = 0
    else:
        target = operands.array("y", y, written=True)
        _check_vector(operands, "y", target, scalar, batch, y_blocks * y_side)

    if batch and overlap(source, target):
        source = duplicate(source)
    y_type, x_type = _part_types(A.dtype)[::-1] if transpose else _part_types(A.dtype)
    for each_source, each_target in [(source[k], target[k]) for k in range(*batch)] if batch else [(source, target)]:
        with _written_as(each_target, y_type, is_read=bool(beta)) as results:
            if alpha:
                _multiply(A, _line_of(each_source, x_type), results, alpha, beta, transpose)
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


@functools.cache
def _part_types(block: Any) -> tuple[Any, Any]:
    """The types of the parts of vectors that go with a block's rows, and with its columns."""
    height, width = [vector(side, block._scalar_) for side in block._shape_] or [block, block]
    return height, width


def _as_line(a: array, dtype: Any) -> array | None:
    """A 1-D view of the scalars as elements of `dtype`, if the strides allow it."""
    if a.dtype._size_ == dtype._size_:
        line = as_line(a)
        return None if line is None else as_dtype(line, dtype)
    count = a.size * a.dtype._size_ // dtype._size_
    return strided(a, (count, dtype._size_), dtype=dtype) if a.is_contiguous else None


def _line_of(a: array, dtype: Any) -> array:
    view = _as_line(a, dtype)
    return _line_of(duplicate(a), dtype) if view is None else view


def _written_as(a: array, dtype: Any, is_read: bool) -> contextlib.AbstractContextManager[array]:
    view = _as_line(a, dtype)
    return written_by_copy(a, is_read, dtype) if view is None else contextlib.nullcontext(view)


def scattering_threads(nrow: int, device: Device) -> tuple[int, int]:
    """The threads of a kernel whose rows add to shared places, and the rows of each.

    One CPU thread needs no atomics, which would cost more than the other cores give, and adds in a fixed order.
    """
    return (nrow, 1) if device.is_cuda else (1, nrow)


def _multiply(A: BsrMatrix, x: array, y: array, alpha: float, beta: float, transpose: bool) -> None:
    nrow, device = A.nrow, y.device
    dot_rows, scatter_rows, add_outer_products = _kernels(y.device.is_cuda, A.dtype)

    def product(is_transposed: bool, out: array, keep: float, values: array, v: array, *pattern: array) -> None:
        if is_transposed:
            threads, span = scattering_threads(nrow, device)
            scale(out, keep)
            launch(scatter_rows, threads, [*pattern, values, v, out, alpha, span])
        else:
            launch(dot_rows, nrow, [*pattern, values, v, out, alpha, keep])

    def to_values(grad: array, y_grad: array, _: array, v: array, *pattern: array) -> None:
        by_row, by_column = (v, y_grad) if transpose else (y_grad, v)
        launch(add_outer_products, nrow, [*pattern, by_row, by_column, grad, alpha])

    def to_x(grad: array, y_grad: array, values: array, _: array, *pattern: array) -> None:
        product(not transpose, grad, 1, values, y_grad, *pattern)

    forward = functools.partial(product, transpose)
    apply_multilinear("bsr_mv", forward, [to_values, to_x], y, [A.values, x], A._pattern, beta)


@functools.cache
def _kernels(is_shared: bool, block: Any) -> tuple[Kernel, Kernel, Kernel]:
    """`is_shared` says that many threads scatter to one vector."""
    scalar: Any = block._scalar_
    by_row: Any = _part_types(block)[0]
    by_column: Any = _part_types(block)[1]

    @kernel
    def dot_rows(
        offsets: array[int],
        columns: array[int],
        values: array[block],
        x: array[by_column],
        y: array[by_row],
        alpha: scalar,
        beta: scalar,
    ) -> None:
        row, total = tid(), wide(by_row())
        first, end = row_range(offsets, int64(row), min(len(columns), len(values)))
        for k in range(first, end):
            total += wide(load(values, k)) * wide(load(x, column_at(columns, k, len(x))))
        total *= wide(alpha)
        if beta != 0:
            total += wide(beta) * wide(y[row])
        y[row] = by_row(total)

    @kernel
    def scatter_rows(
        offsets: array[int],
        columns: array[int],
        values: array[block],
        x: array[by_row],
        y: array[by_column],
        alpha: scalar,
        span: int,
    ) -> None:
        for row in range(int64(tid() * span), int64((tid() + 1) * span)):
            scaled = alpha * load(x, row)
            first, end = row_range(offsets, row, min(len(columns), len(values)))
            for k in range(first, end):
                column, term = column_at(columns, k, len(y)), scaled * load(values, k)
                if static(is_shared):
                    y[column] += term
                else:
                    store(y, column, load(y, column) + term)

    @kernel
    def add_outer_products(
        offsets: array[int],
        columns: array[int],
        left: array[by_row],
        right: array[by_column],
        sums: array[block],
        alpha: scalar,
    ) -> None:
        scaled = alpha * left[tid()]
        first, end = row_range(offsets, int64(tid()), min(len(columns), len(sums)))
        for k in range(first, end):
            other = load(right, column_at(columns, k, len(right)))
            store(sums, k, load(sums, k) + (outer(scaled, other) if static(bool(block._shape_)) else scaled * other))

    return dot_rows, scatter_rows, add_outer_products
