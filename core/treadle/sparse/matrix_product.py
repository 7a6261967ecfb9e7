"""The product of two matrices.

A row of the product has the union of some rows of `y`. Merging them through a heap needs memory only for the blocks of
`x`, however many terms the product has.
"""

import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, scale
from treadle.algorithms.operands import raise_faults, scratch
from treadle.algorithms.scan import scan
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import clone, zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.rows import check_room, column_of, entry_of, first_at_least, index_of, make_heap, sift_down
from treadle.sparse.sums import union
from treadle.sparse.vector_product import scattering_threads
from treadle.stdlib.language import static, tid
from treadle.stdlib.linalg import transpose
from treadle.types.composites import matrix
from treadle.types.numbers import int32, int64


class bsr_mm_work_arrays:
    """Keeps the pattern of a product, for a later `bsr_mm` with `reuse_topology=True`."""

    def __init__(self) -> None:
        self._pattern: tuple[array, array] | None = None
        self._key: tuple[Any, ...] = ()


def bsr_mm(
    x: BsrMatrix,
    y: BsrMatrix,
    z: BsrMatrix | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    work_arrays: bsr_mm_work_arrays | None = None,
    reuse_topology: bool = False,
    tile_size: int = 0,
    max_new_nnz: int | None = None,
    topology: str | None = None,
) -> BsrMatrix:
    """Set `z` to `alpha * x @ y + beta * z`, and return it. None stands for a new matrix of zeros.

    A graph needs to know the size of the product: from `max_new_nnz`, from the pattern that an earlier call left in
    `work_arrays` with `reuse_topology`, or from the "masked" topology, which keeps the pattern of `z`.
    """
    operands = SparseOperands("bsr_mm")
    is_masked = operands.is_masked(topology)
    scalar = operands.matrix("x", x).scalar_type
    operands.matrix("y", y)
    alpha, beta = operands.factor("alpha", alpha, scalar), operands.factor("beta", beta, scalar)
    shape = x.block_shape[0], y.block_shape[1]
    operands.check_blocks("y", y, (x.block_shape[1], shape[1]), scalar)
    operands.check_size("y", y, x.ncol, y.ncol)
    room = None if max_new_nnz is None else operands.count("max_new_nnz", max_new_nnz)
    if z is not None:
        operands.check_blocks("z", operands.matrix("z", z, values_written=is_masked), shape, scalar)
        operands.check_size("z", z, x.nrow, y.ncol)
    if is_masked:
        if z is None:
            raise ValueError("bsr_mm needs `z` for the 'masked' topology")
        _add_product(z, x, y, alpha, beta)
        return z

    known = _known_pattern(operands, work_arrays, x, y) if reuse_topology else None
    if known is not None:
        room = len(known[1])
    elif room is None and x.device.is_capturing:
        raise RuntimeError("bsr_mm in a graph needs `max_new_nnz`, `reuse_topology` or the 'masked' topology")
    if z is not None and room is not None:
        z._prepare(room + z.nnz * bool(beta))
    with paused():
        failed = zeros(1, int32, x.device)
        offsets, columns = map(clone, known) if known else _product_pattern(x, y, room, failed)
        if work_arrays is not None and not known:
            work_arrays._pattern, work_arrays._key = (clone(offsets), clone(columns)), _key(x, y)
    dtype = z.dtype if z is not None else scalar if shape == (1, 1) else matrix(shape, scalar)
    product: BsrMatrix = BsrMatrix(x.nrow, y.ncol, offsets, columns, zeros(len(columns), dtype, x.device))
    _add_product(product, x, y, alpha, 1)
    if z is None:
        return product
    z._take(union(product, z, 1, beta) if beta else product, failed)
    return z


def _key(x: BsrMatrix, y: BsrMatrix) -> tuple[Any, ...]:
    return x.nrow, x.ncol, y.ncol, x.device


def _known_pattern(operands: SparseOperands, work_arrays: Any, x: BsrMatrix, y: BsrMatrix) -> tuple[array, array]:
    if not isinstance(work_arrays, bsr_mm_work_arrays) or work_arrays._pattern is None:
        raise ValueError(f"{operands.what('reuse_topology')} needs the `work_arrays` of an earlier call")
    if work_arrays._key != _key(x, y):
        raise ValueError(f"{operands.what('work_arrays')} are from a product of other sizes or on another device")
    return work_arrays._pattern


def _product_pattern(x: BsrMatrix, y: BsrMatrix, room: int | None, failed: array) -> tuple[array, array]:
    device = x.device
    offsets, total = zeros(x.nrow + 1, int32, device), zeros(1, int64, device)
    merging = [*x._pattern, *y._pattern, scratch(x._capacity, int64, device), scratch(x._capacity, int32, device)]
    launch(_merge_rows, x.nrow, [*merging, offsets, None, total, failed])
    launch(check_room, 1, [total, MAX_EXTENT if room is None else room, failed])
    raise_faults(device)
    scan(offsets, offsets, inclusive=False)
    columns = zeros(room, int32, device) if device.is_capturing else scratch(total.numpy().item(), int32, device)
    launch(_merge_rows, x.nrow, [*merging, offsets, columns, None, failed])
    launch(_clear_if, len(offsets), [offsets, failed])
    return offsets, columns


@kernel
def _clear_if(offsets: array[int], failed: array[int]) -> None:
    if failed[0]:
        offsets[tid()] = 0


@kernel
def _merge_rows(
    x_offsets: array[int],
    x_columns: array[int],
    y_offsets: array[int],
    y_columns: array[int],
    heaps: array[int64],
    cursors: array[int],
    offsets: array[int],
    columns: array[int],
    total: array[int64],
    failed: array[int],
) -> None:
    """Write the columns of a row of the product, or without `columns` their number.

    Each block of `x` has a cursor in its row of `y`. The heap has their columns, inverted to put the lowest on top.
    """
    row = tid()
    if failed[0]:
        return
    first, size = x_offsets[row], 0
    for block in range(first, x_offsets[row + 1]):
        cursor = y_offsets[x_columns[block]]
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], heaps[first + size] = cursor, ~entry_of(y_columns[cursor], block)
            size += 1
    make_heap(heaps, first, size)
    count, previous = 0, -1
    while size > 0:
        column, block = column_of(~heaps[first]), index_of(~heaps[first])
        count, previous = count + int(column != previous), column
        if columns:
            columns[offsets[row] + count - 1] = column
        cursor = cursors[block] + 1
        if cursor < y_offsets[x_columns[block] + 1]:
            cursors[block], item = cursor, ~entry_of(y_columns[cursor], block)
        else:
            size, item = size - 1, heaps[first + size - 1]
        sift_down(heaps, first, size, 0, item)
    if not columns:
        offsets[row] = count
        total[0] += int64(count)


def _add_product(z: BsrMatrix, x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float) -> None:
    """`z = alpha * x @ y + beta * z`, for the blocks that `z` has."""
    if not alpha:
        scale(z.values, beta)
        return
    nrow, factor = x.nrow, x.scalar_type(alpha)
    threads, span = scattering_threads(nrow, x.device)

    def forward(sums: array, keep: float, left: array, right: array, *patterns: array) -> None:
        scale(sums, keep)
        launch(_terms_kernel("z"), nrow, [*patterns, left, right, sums, factor, 1])

    def to_x(grad: array, sums_grad: array, _: array, right: array, *patterns: array) -> None:
        launch(_terms_kernel("x"), nrow, [*patterns, grad, right, sums_grad, factor, 1])

    def to_y(grad: array, sums_grad: array, left: array, _: array, *patterns: array) -> None:
        launch(_terms_kernel("y"), threads, [*patterns, left, grad, sums_grad, factor, span])

    z.values.requires_grad |= x.requires_grad or y.requires_grad
    patterns = [*x._pattern, *y._pattern, *z._pattern]
    apply_multilinear("bsr_mm", forward, [to_x, to_y], z._matrices, [x._matrices, y._matrices], patterns, beta)


@functools.cache
def _terms_kernel(updated: str) -> Kernel:
    """Visits each three blocks that a term of the product joins, and adds to one of them from the other two."""

    @kernel
    def add_terms(
        x_offsets: array[int],
        x_columns: array[int],
        y_offsets: array[int],
        y_columns: array[int],
        z_offsets: array[int],
        z_columns: array[int],
        x: array[Any],
        y: array[Any],
        z: array[Any],
        alpha: Any,
        span: int,
    ) -> None:
        for row in range(tid() * span, (tid() + 1) * span):
            end = z_offsets[row + 1]
            for i in range(x_offsets[row], x_offsets[row + 1]):
                k = z_offsets[row]
                for j in range(y_offsets[x_columns[i]], y_offsets[x_columns[i] + 1]):
                    k = first_at_least(z_columns, k, end, y_columns[j])
                    if k < end and z_columns[k] == y_columns[j]:
                        if static(updated == "z"):
                            z[k] = z[k] + (alpha * x[i]) @ y[j]
                        elif static(updated == "x"):
                            x[i] = x[i] + (alpha * z[k]) @ transpose(y[j])
                        else:
                            y[j] += transpose(alpha * x[i]) @ z[k]

    return add_terms
