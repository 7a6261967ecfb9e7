"""Scaling and adding matrices."""

import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, is_differentiated, result_of, scale
from treadle.algorithms.operands import as_dtype, first_of, overlap
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import clone, zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix, empty_matrix
from treadle.sparse.merging import have_one_pattern, merged
from treadle.sparse.rows import row_range
from treadle.stdlib.language import tid
from treadle.types.numbers import int64


class bsr_axpy_work_arrays:
    """Accepted by `bsr_axpy`, which keeps nothing between calls."""


def bsr_scale(x: BsrMatrix, alpha: float) -> BsrMatrix:
    """Multiply `x` by `alpha` in place, and return it. Its pattern stays."""
    operands = SparseOperands("bsr_scale")
    operands.matrix("x", x, values_written=True)
    scale(x.values, operands.factor("alpha", alpha, x.scalar_type))
    return x


def bsr_axpy(
    x: BsrMatrix,
    y: BsrMatrix | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    work_arrays: bsr_axpy_work_arrays | None = None,
    topology: str | None = None,
) -> BsrMatrix:
    """Set `y` to `alpha * x + beta * y`, and return it. None stands for a new matrix of zeros.

    The pattern is the union of those whose factor is not zero, or with the "masked" topology that of `y`.
    """
    operands = SparseOperands("bsr_axpy")
    is_masked = operands.is_masked(topology)
    operands.matrix("x", x)
    alpha, beta = operands.factor("alpha", alpha, x.scalar_type), operands.factor("beta", beta, x.scalar_type)
    if y is None:
        if is_masked:
            raise ValueError("bsr_axpy needs `y` for the 'masked' topology")
        return bsr_scale(copy_of(x), alpha)
    _check_alike(operands, x, operands.matrix("y", y, values_written=is_masked or x is y))
    if is_masked or x is y:
        add_masked(y, x, alpha, beta)
    elif not (alpha and beta and have_one_pattern(x, y)):
        y._prepare(x.nnz * bool(alpha) + y.nnz * bool(beta))
        y._take(_union_of_rows(x, y, alpha, beta))
    elif y._fits(y.nrow, y.nnz) and not overlap(x.values, y.values):
        y.values.requires_grad |= x.requires_grad
        launch(_adding_kernels(y.dtype)[0], y.nnz, [as_dtype(x.values, y.dtype), y.values, alpha, beta])
    else:
        y._take(_sum_of_blocks(x, y, alpha, beta))
    return y


def combined(symbol: str, x: BsrMatrix, y: BsrMatrix, alpha: int, beta: int) -> BsrMatrix:
    """The operators `+` and `-`."""
    operands = SparseOperands(f"`x {symbol} y`")
    _check_alike(operands, operands.matrix("x", x), operands.matrix("y", y))
    return union(y, x, operands.factor("the sign", beta, x.scalar_type), alpha)


def _check_alike(operands: SparseOperands, x: BsrMatrix, y: BsrMatrix) -> None:
    operands.check_blocks("y", y, x.block_shape, x.scalar_type)
    operands.check_size("y", y, x.nrow, x.ncol)


def new_blocks(count: int, dtype: Any, *sources: array) -> array:
    """Blocks for a kernel to fill. In a graph it may leave some unused, and those are zeros."""
    blocks = result_of(count, dtype, *sources)
    if blocks.device.is_capturing:
        blocks.zero_()
    return blocks


def copy_of(x: BsrMatrix) -> BsrMatrix:
    return with_values(x, clone(first_of(x.values, x._bound())))


def with_values(x: BsrMatrix, values: array) -> BsrMatrix:
    """A matrix with a copy of the pattern of `x`."""
    result: BsrMatrix = BsrMatrix(x.nrow, x.ncol, clone(x._pattern[0]), clone(first_of(x.columns, len(values))), values)
    result.nnz = x.nnz
    return result


def union(x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float) -> BsrMatrix:
    """`alpha * x + beta * y` as a new matrix, with the block type of `y`."""
    is_alike = alpha and beta and have_one_pattern(x, y)
    return (_sum_of_blocks if is_alike else _union_of_rows)(x, y, alpha, beta)


def _sum_of_blocks(x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float) -> BsrMatrix:
    """For two matrices with one pattern."""
    values = result_of(y.nnz, y.dtype, x.values, y.values)
    launch(_adding_kernels(y.dtype)[1], y.nnz, [as_dtype(x.values, y.dtype), y.values, alpha, beta, values])
    return with_values(y, values)


def _union_of_rows(x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float) -> BsrMatrix:
    device, terms = x.device, [(each, factor) for each, factor in ((x, alpha), (y, beta)) if factor]
    if not terms:
        return empty_matrix(x.nrow, x.ncol, y.dtype, device)
    # Without derivatives, the pass that writes the columns can add the blocks too.
    is_fused = len(terms) == 2 and not any(is_differentiated(each.values) for each, _ in terms)
    with paused():
        offsets, columns, values = merged(terms[0][0], terms[-1][0], (alpha, beta) if is_fused else None)
    blocks = zeros(len(columns), y.dtype, device) if values is None else values
    result: BsrMatrix = BsrMatrix(x.nrow, x.ncol, offsets, columns, blocks)
    if device.is_capturing:
        result.nnz = min(result.nnz, sum(each.nnz for each, _ in terms))
    for each, factor in terms:
        blocks.requires_grad |= each.requires_grad
        if not is_fused:
            add_masked(result, each, factor)
    return result


def add_masked(y: BsrMatrix, x: BsrMatrix, alpha: float, beta: float = 1) -> None:
    """`y = alpha * x + beta * y`, for the blocks that `y` has."""
    if not alpha:
        scale(y.values, beta)
        return
    factor = x.scalar_type(alpha)

    def forward(sums: array, keep: float, terms: array, *patterns: array) -> None:
        scale(sums, keep)
        launch(_add_matching, y_rows, [*patterns[:2], sums, *patterns[2:], terms, factor])

    def backward(grad: array, sums_grad: array, _: array, *patterns: array) -> None:
        launch(_add_matching, y_rows, [*patterns[2:], grad, *patterns[:2], sums_grad, factor])

    y_rows = y.nrow
    y.values.requires_grad |= x.requires_grad
    apply_multilinear("bsr_axpy", forward, [backward], y._matrices, [x._matrices], [*y._pattern, *x._pattern], beta)


def assign_masked(dest: BsrMatrix, source: BsrMatrix, failed: array | None = None) -> None:
    """Set the blocks that `dest` has to those of `source`, unless `failed[0]` is set when the work runs."""
    if failed is None or not dest.device.is_capturing:
        add_masked(dest, source, 1, 0)
    else:
        result = copy_of(dest)
        add_masked(result, source, 1, 0)
        dest._take_values(result.values, failed)


@functools.cache
def _adding_kernels(block: Any) -> tuple[Kernel, Kernel]:
    scalar: Any = block._scalar_

    @kernel
    def update_blocks(x: array[block], y: array[block], alpha: scalar, beta: scalar) -> None:
        y[tid()] = alpha * x[tid()] + beta * y[tid()]

    @kernel
    def add_blocks(x: array[block], y: array[block], alpha: scalar, beta: scalar, sums: array[block]) -> None:
        sums[tid()] = alpha * x[tid()] + beta * y[tid()]

    return update_blocks, add_blocks


@kernel
def _add_matching(
    offsets: array[int],
    columns: array[int],
    sums: array[Any],
    term_offsets: array[int],
    term_columns: array[int],
    terms: array[Any],
    factor: Any,
) -> None:
    row = tid()
    i, end = row_range(offsets, int64(row), min(len(columns), len(sums)))
    j, term_end = row_range(term_offsets, int64(row), min(len(term_columns), len(terms)))
    while (i < end) & (j < term_end):
        column, term_column = load(columns, i), load(term_columns, j)
        if column == term_column:
            store(sums, i, load(sums, i) + factor * load(terms, j))
        i, j = i + int64(column <= term_column), j + int64(term_column <= column)
