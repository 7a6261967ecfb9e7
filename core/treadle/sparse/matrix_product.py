"""The product of two matrices."""

import functools
from typing import Any

from treadle.algorithms.linear import apply_multilinear, is_differentiated, scale
from treadle.algorithms.operands import as_dtype, raise_faults
from treadle.algorithms.unchecked import load, store
from treadle.frontend.kernel import Kernel, kernel
from treadle.runtime.array import array
from treadle.runtime.creation import array2d, clone, zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.product_pattern import product_pattern, span_of, threads_with_tables
from treadle.sparse.product_tables import stretch, stretches
from treadle.sparse.rows import column_at, row_range
from treadle.sparse.sums import union
from treadle.sparse.vector_product import scattering_threads
from treadle.stdlib.language import static, tid
from treadle.stdlib.linalg import transpose
from treadle.stdlib.search import first_at_least
from treadle.stdlib.toolkit import fault_unless
from treadle.types.composites import matrix
from treadle.types.numbers import int32, int64

_NEW_BLOCK = "`reuse_topology` of bsr_mm needs the same patterns as before, but the product has a new block at %d, %d"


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
    if work_arrays is not None and not isinstance(work_arrays, bsr_mm_work_arrays):
        raise TypeError(f"{operands.what('work_arrays')} must be bsr_mm_work_arrays, not {type(work_arrays).__name__}")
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
    dtype = z.dtype if z is not None else scalar if shape == (1, 1) else matrix(shape, scalar)
    is_plain = alpha and not (is_differentiated(x.values) or is_differentiated(y.values))
    with paused():
        failed = zeros(1, int32, x.device)
        if known:
            offsets, columns, values = clone(known[0]), clone(known[1]), None
        else:
            offsets, columns, values = product_pattern(x, y, room, failed, alpha if is_plain else None)
        if work_arrays is not None and not known:
            work_arrays._pattern, work_arrays._key = (clone(offsets), clone(columns)), _key(x, y)
    blocks = zeros(len(columns), dtype, x.device) if values is None else as_dtype(values, dtype)
    product: BsrMatrix = BsrMatrix(x.nrow, y.ncol, offsets, columns, blocks)
    if values is None:
        _add_product(product, x, y, alpha, 1, failed if known else None)
    else:
        blocks.requires_grad = x.requires_grad or y.requires_grad
    if known:
        raise_faults(x.device)
    if z is None:
        return product
    z._take(union(product, z, 1, beta) if beta else product, failed)
    return z


def _key(x: BsrMatrix, y: BsrMatrix) -> tuple[Any, ...]:
    return x.nrow, x.ncol, y.ncol, x.device


def _known_pattern(operands: SparseOperands, work_arrays: Any, x: BsrMatrix, y: BsrMatrix) -> tuple[array, array]:
    if work_arrays is None or work_arrays._pattern is None:
        raise ValueError(f"{operands.what('reuse_topology')} needs the `work_arrays` of an earlier call")
    if work_arrays._key != _key(x, y):
        raise ValueError(f"{operands.what('work_arrays')} are from a product of other sizes or on another device")
    return work_arrays._pattern


def _add_product(
    z: BsrMatrix, x: BsrMatrix, y: BsrMatrix, alpha: float, beta: float, failed: array | None = None
) -> None:
    """`z = alpha * x @ y + beta * z`, for the blocks that `z` has. With `failed`, it must have them all."""
    if not alpha:
        scale(z.values, beta)
        return
    nrow, ncol, device, factor, tables = x.nrow, y.ncol, x.device, x.scalar_type(alpha), threads_with_tables(x, y)

    def add_terms(updated: str, *arrays: array) -> None:
        threads = scattering_threads(nrow, device)[0] if updated == "y" else tables or nrow
        if nrow:
            places = zeros((threads, ncol), int32, device) if tables else None
            arguments = [*arrays, factor, span_of(nrow, threads), threads, places, failed]
            launch(_terms_kernel(updated, bool(tables)), threads, arguments)

    def forward(sums: array, keep: float, left: array, right: array, *patterns: array) -> None:
        scale(sums, keep)
        add_terms("z", *patterns, left, right, sums)

    def to_x(grad: array, sums_grad: array, _: array, right: array, *patterns: array) -> None:
        add_terms("x", *patterns, grad, right, sums_grad)

    def to_y(grad: array, sums_grad: array, left: array, _: array, *patterns: array) -> None:
        add_terms("y", *patterns, left, grad, sums_grad)

    z.values.requires_grad |= x.requires_grad or y.requires_grad
    patterns = [*x._pattern, *y._pattern, *z._pattern]
    apply_multilinear("bsr_mm", forward, [to_x, to_y], z._matrices, [x._matrices, y._matrices], patterns, beta)


@functools.cache
def _terms_kernel(updated: str, has_tables: bool) -> Kernel:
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
        threads: int,
        all_places: array2d[int],
        failed: array[int],
    ) -> None:
        nrow, x_room, y_room = len(z_offsets) - 1, min(len(x_columns), len(x)), min(len(y_columns), len(y))
        for turn in range(stretches(tid(), nrow, span, threads)):
            first_row, end_row = stretch(tid(), turn, nrow, span, threads)
            for row in range(first_row, end_row):
                first, end = row_range(z_offsets, row, min(len(z_columns), len(z)))
                if static(has_tables):  # A place counts from 1, and what earlier rows left there lies before this one.
                    places = all_places[tid()]
                    for k in range(first, end):
                        store(places, column_at(z_columns, k, len(places)), int(k) + 1)
                x_first, x_end = row_range(x_offsets, row, x_room)
                for i in range(x_first, x_end):
                    scaled, k = alpha * load(x, i), first
                    y_first, y_end = row_range(y_offsets, column_at(x_columns, i, len(y_offsets) - 1), y_room)
                    if static(updated == "x"):
                        gradient = load(x, i)
                    for j in range(y_first, y_end):
                        if static(has_tables):
                            k = int64(load(places, column_at(y_columns, j, len(places)))) - 1
                            is_stored = k >= first
                        else:
                            k = int64(first_at_least(z_columns, int(k), int(end), load(y_columns, j)))
                            is_stored = k < end and load(z_columns, k) == load(y_columns, j)
                        if is_stored:
                            if static(updated == "z"):
                                store(z, k, load(z, k) + scaled @ load(y, j))
                            elif static(updated == "x"):
                                gradient += (alpha * load(z, k)) @ transpose(load(y, j))
                            elif static(has_tables):  # which means the CPU, and so one thread
                                store(y, j, load(y, j) + transpose(scaled) @ load(z, k))
                            else:
                                y[j] += transpose(scaled) @ load(z, k)
                        elif failed:
                            failed[0] = 1
                            fault_unless(False, ValueError, _NEW_BLOCK, row, load(y_columns, j))
                    if static(updated == "x"):
                        store(x, i, gradient)

    return add_terms
