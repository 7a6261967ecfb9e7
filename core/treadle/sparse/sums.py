"""Scaling and adding matrices."""

from typing import Any

from treadle.algorithms.linear import apply_multilinear, result_of, scale
from treadle.algorithms.operands import scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import clone, zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.stdlib.language import tid
from treadle.types.scalars import int32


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
    else:
        y._prepare(x.nnz * bool(alpha) + y.nnz * bool(beta))
        y._take(union(x, y, alpha, beta))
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
    count = x._bound()
    result: BsrMatrix = BsrMatrix(
        x.nrow, x.ncol, clone(x._pattern[0]), clone(x.columns[:count]), clone(x.values[:count])
    )
    result.nnz = x.nnz
    return result


def union(x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float) -> BsrMatrix:
    """`alpha * x + beta * y` as a new matrix, with the block type of `y`."""
    device, terms = x.device, [(each, factor) for each, factor in ((x, alpha), (y, beta)) if factor]
    with paused():
        offsets, count = zeros(x.nrow + 1, int32, device), 0
        if terms:
            patterns = [*terms[0][0]._pattern, *terms[-1][0]._pattern]
            launch(_merge_rows, x.nrow, [*patterns, offsets, None])
            scan(offsets, offsets, inclusive=False)
            count = sum(each._capacity for each, _ in terms) if device.is_capturing else offsets[-1:].numpy().item()
        columns = (zeros if device.is_capturing else scratch)(count, int32, device)
        if count:
            launch(_merge_rows, x.nrow, [*patterns, offsets, columns])
    result: BsrMatrix = BsrMatrix(x.nrow, x.ncol, offsets, columns, zeros(count, y.dtype, device))
    result.nnz = min(count, sum(each.nnz for each, _ in terms)) if device.is_capturing else count
    for each, factor in terms:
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


@kernel
def _merge_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    offsets: array[int],
    columns: array[int],
) -> None:
    """Write the columns of both, or without `columns` their number."""
    row = tid()
    i, j, count = x_offsets[row], y_offsets[row], 0
    while i < x_offsets[row + 1] or j < y_offsets[row + 1]:
        in_x = x_columns[i] if i < x_offsets[row + 1] else MAX_EXTENT
        in_y = y_columns[j] if j < y_offsets[row + 1] else MAX_EXTENT
        if columns:
            columns[offsets[row] + count] = min(in_x, in_y)
        i, j, count = i + int(in_x <= in_y), j + int(in_y <= in_x), count + 1
    if not columns:
        offsets[row] = count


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
    i, end, j, term_end = offsets[row], offsets[row + 1], term_offsets[row], term_offsets[row + 1]
    while i < end and j < term_end:
        column, term_column = columns[i], term_columns[j]
        if column == term_column:
            sums[i] = sums[i] + factor * terms[j]
        i, j = i + int(column <= term_column), j + int(term_column <= column)
