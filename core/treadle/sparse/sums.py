"""Scaling and adding matrices."""

from typing import Any

from treadle.algorithms.linear import apply_multilinear, is_differentiated, result_of, scale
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
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.numbers import int32, uint32

_UNSORTED = "column %d is out of order in row %d of a sparse matrix; `bsr_compress` sorts the rows"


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
    # Without derivatives, the pass that writes the columns can add the blocks too.
    is_fused = len(terms) == 2 and not any(is_differentiated(each.values) for each, _ in terms)
    with paused():
        offsets, count = zeros(x.nrow + 1, int32, device), 0
        if terms:
            patterns = [*terms[0][0]._pattern, *terms[-1][0]._pattern, offsets]
            launch(_count_merged, x.nrow, patterns)
            scan(offsets, offsets, inclusive=False)
            count = sum(each._capacity for each, _ in terms) if device.is_capturing else offsets[-1:].numpy().item()
        columns = (zeros if device.is_capturing else scratch)(count, int32, device)
        values = new_blocks(count, y.dtype, x.values, y.values) if is_fused else zeros(count, y.dtype, device)
        result: BsrMatrix = BsrMatrix(x.nrow, x.ncol, offsets, columns, values)
        if count:
            blocks = [x._matrices, y._matrices, x.scalar_type(alpha), x.scalar_type(beta), result._matrices]
            launch(_merge_rows, x.nrow, [*patterns, columns, *blocks, is_fused])
    result.nnz = min(count, sum(each.nnz for each, _ in terms)) if device.is_capturing else count
    for each, factor in [] if is_fused else terms:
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


@helper
def _next_column(columns: Any, index: int, end: int) -> int:
    return columns[uint32(index)] if index < end else MAX_EXTENT


@kernel
def _count_merged(
    x_offsets: array[int], x_columns: array[int], y_offsets: array[int], y_columns: array[int], counts: array[int]
) -> None:
    row = tid()
    i, x_end, j, y_end = x_offsets[row], x_offsets[row + 1], y_offsets[row], y_offsets[row + 1]
    count, previous = 0, -1
    while i < x_end or j < y_end:
        in_x, in_y = _next_column(x_columns, i, x_end), _next_column(y_columns, j, y_end)
        column = min(in_x, in_y)
        fault_unless(previous < column < MAX_EXTENT, ValueError, _UNSORTED, column, row)
        if in_x == column:
            i += 1
        if in_y == column:
            j += 1
        count, previous = count + 1, column
    counts[row] = count


@kernel
def _merge_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    offsets: array[int],
    columns: array[int],
    x: array[Any],
    y: array[Any],
    alpha: Any,
    beta: Any,
    sums: array[Any],
    adds_blocks: bool,
) -> None:
    row = tid()
    i, x_end, j, y_end = x_offsets[row], x_offsets[row + 1], y_offsets[row], y_offsets[row + 1]
    for k in range(offsets[row], offsets[row + 1]):
        in_x, in_y, total = _next_column(x_columns, i, x_end), _next_column(y_columns, j, y_end), sums.dtype()
        columns[k] = min(in_x, in_y)
        if in_x <= in_y:
            total, i = total + alpha * x[uint32(i)] if adds_blocks else total, i + 1
        if in_y <= in_x:
            total, j = total + beta * y[uint32(j)] if adds_blocks else total, j + 1
        if adds_blocks:
            sums[k] = total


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
