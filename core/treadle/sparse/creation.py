"""Matrices that are empty or diagonal."""

from typing import Any

import numpy as np

from treadle.algorithms.linear import duplicate, result_of
from treadle.algorithms.operands import overlap
from treadle.algorithms.sort import counting
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import clone, full
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.host_values import fill_type
from treadle.runtime.launch import launch
from treadle.runtime.tensor_rules import is_tensor
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix, empty_matrix
from treadle.sparse.rows import bsr_block_index
from treadle.sparse.triplets import blocks_of
from treadle.stdlib.language import tid
from treadle.types.composites import Composite


def bsr_zeros(
    rows_of_blocks: int,
    cols_of_blocks: int,
    block_type: Any,
    device: DeviceLike = None,
    *,
    topology: str | None = None,
    row_capacity: Any = None,
    nnz_capacity: int | None = None,
) -> BsrMatrix:
    """A matrix without blocks, but with room for `nnz_capacity`. `block_type` is a scalar or matrix type."""
    operands = SparseOperands("bsr_zeros")
    operands.is_masked(topology if row_capacity is None else "padded")
    size, dtype = operands.size(rows_of_blocks, cols_of_blocks), operands.block_type("block_type", block_type)
    room = 0 if nnz_capacity is None else operands.count("nnz_capacity", nnz_capacity)
    return empty_matrix(*size, dtype, get_device(device), room)


def bsr_set_zero(
    bsr: BsrMatrix,
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    *,
    topology: str | None = "compact",
    row_capacity: Any = None,
    nnz_capacity: int | None = None,
) -> None:
    """Remove all blocks and perhaps change the size, or with the "masked" topology set the blocks to zero."""
    operands = SparseOperands("bsr_set_zero")
    is_masked = operands.is_masked(topology if row_capacity is None else "padded")
    operands.matrix("bsr", bsr, values_written=is_masked)
    size = operands.size(
        bsr.nrow if rows_of_blocks is None else rows_of_blocks, bsr.ncol if cols_of_blocks is None else cols_of_blocks
    )
    if is_masked:
        operands.check_size("bsr", bsr, *size)
        bsr.values.zero_()
        return
    room = 0 if nnz_capacity is None else operands.count("nnz_capacity", nnz_capacity)
    bsr._take(empty_matrix(*size, bsr.dtype, bsr.device))
    bsr.notify_nnz_changed(0, room)


def bsr_diag(
    diag: Any = None,
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    block_type: Any = None,
    device: DeviceLike = None,
) -> BsrMatrix:
    """A block-diagonal matrix from an array of blocks, from one block for all, or with zeros of `block_type`.

    It is square if only one size is given, and as large as the array if none is.
    """
    operands = SparseOperands("bsr_diag")
    dtype = None if block_type is None else operands.block_type("block_type", block_type)
    if _is_array(diag):
        diag = blocks_of(operands, "diag", diag, dtype)
        if device is not None:
            operands.place("device", get_device(device))
    elif diag is None and dtype is None:
        raise ValueError("bsr_diag needs `diag` or `block_type`")
    elif rows_of_blocks is None and cols_of_blocks is None:
        raise ValueError("bsr_diag needs `rows_of_blocks` or `cols_of_blocks`, unless `diag` is an array")
    else:
        dtype = dtype or operands.block_type("diag", fill_type(diag))
    return _diagonal(operands, diag, rows_of_blocks, cols_of_blocks, dtype, device)


def bsr_set_diag(A: BsrMatrix, diag: Any, rows_of_blocks: int | None = None, cols_of_blocks: int | None = None) -> None:
    """Like `bsr_diag`, into `A`, which keeps its size if nothing else gives one."""
    operands = SparseOperands("bsr_set_diag")
    operands.matrix("A", A)
    if _is_array(diag):
        diag = blocks_of(operands, "diag", diag, A.dtype)
    elif rows_of_blocks is None and cols_of_blocks is None:
        rows_of_blocks, cols_of_blocks = A.nrow, A.ncol
    A._take(_diagonal(operands, diag, rows_of_blocks, cols_of_blocks, A.dtype, A.device))


def bsr_identity(rows_of_blocks: int, block_type: Any, device: DeviceLike = None) -> BsrMatrix:
    """The identity matrix. Its blocks must be square."""
    operands = SparseOperands("bsr_identity")
    dtype = operands.block_type("block_type", block_type)
    return _diagonal(operands, _unit(operands, dtype), *operands.size(rows_of_blocks, rows_of_blocks), dtype, device)


def bsr_set_identity(A: BsrMatrix, rows_of_blocks: int | None = None) -> None:
    """Make `A` the identity: square with `rows_of_blocks`, and otherwise of its present size."""
    operands = SparseOperands("bsr_set_identity")
    operands.matrix("A", A)
    size = (A.nrow, A.ncol) if rows_of_blocks is None else (rows_of_blocks, rows_of_blocks)
    A._take(_diagonal(operands, _unit(operands, A.dtype), *size, A.dtype, A.device))


def _is_array(diag: Any) -> bool:
    return isinstance(diag, array) or (is_tensor(diag) and not isinstance(diag, Composite | np.generic))


def _unit(operands: SparseOperands, dtype: Any) -> Any:
    if not dtype._shape_:
        return 1
    if len(set(dtype._shape_)) > 1:
        raise ValueError(f"{operands.function} needs square blocks, not those of shape {dtype._shape_}")
    return dtype(np.eye(dtype._shape_[0], dtype=int).tolist())


def _diagonal(operands: SparseOperands, diag: Any, nrow: Any, ncol: Any, dtype: Any, device: DeviceLike) -> BsrMatrix:
    sizes = [size for size in (nrow, ncol) if size is not None] or [len(diag)]
    nrow, ncol = operands.size(sizes[0], sizes[-1])
    count = min(nrow, ncol)
    if isinstance(diag, array):
        operands.check_room("diag", diag, count, "one for each block of the diagonal")
        values = clone(diag[:count])
    else:
        values = full(count, 0 if diag is None else diag, dtype, device)
    return BsrMatrix(nrow, ncol, counting(nrow + 1, values.device, count), counting(count, values.device), values)


def bsr_get_diag(A: BsrMatrix, out: Any = None) -> Any:
    """The blocks of the diagonal, with zeros for those that are not stored."""
    operands = SparseOperands("bsr_get_diag")
    operands.matrix("A", A)
    count = min(A.nrow, A.ncol)
    if out is None:
        target = out = result_of(count, A.dtype, A.values)
    else:
        target = operands.array("out", out, A.dtype, 1, written=True)
        operands.check_room("out", target, count, "one for each block of the diagonal")
    launch(_pick_diagonal, count, [*A._pattern, duplicate(A.values) if overlap(A.values, target) else A.values, target])
    return out


@kernel
def _pick_diagonal(offsets: array[int], columns: array[int], values: array[Any], picked: array[Any]) -> None:
    block = bsr_block_index(tid(), tid(), offsets, columns)
    picked[tid()] = values[block] if block >= 0 else values.dtype()
