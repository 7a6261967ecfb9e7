"""Assembly from triplets of row, column and value."""

from typing import Any

from treadle.algorithms.linear import apply_multilinear, duplicate, has_floats, is_differentiated
from treadle.algorithms.operands import as_dtype, read_integer, scratch
from treadle.algorithms.sort import counting
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.sparse.checks import SparseOperands
from treadle.sparse.grouping import group_triplets, select_rows
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.sums import assign_masked, new_blocks
from treadle.stdlib.language import tid, where
from treadle.stdlib.precision import wide
from treadle.types.composites import matrix
from treadle.types.describe import type_name
from treadle.types.numbers import int32


def bsr_from_triplets(
    rows_of_blocks: int, cols_of_blocks: int, rows: Any, columns: Any, values: Any, prune_numerical_zeros: bool = True
) -> BsrMatrix:
    """A matrix with `values[i]` at block `rows[i]`, `columns[i]`. Duplicates are added up.

    `values` holds scalars or matrices, or has three dimensions of scalars. Values of zero are left out if
    `prune_numerical_zeros`, unless they need a gradient. An index outside the matrix raises `IndexError`.
    """
    operands = SparseOperands("bsr_from_triplets")
    size, blocks = operands.size(rows_of_blocks, cols_of_blocks), blocks_of(operands, "values", values, None)
    rows, columns = _indices(operands, rows, columns, blocks)
    return assemble(*size, rows, columns, blocks, blocks.dtype, prunes=prune_numerical_zeros)


def bsr_set_from_triplets(
    dest: BsrMatrix,
    rows: Any,
    columns: Any,
    values: Any = None,
    count: Any = None,
    prune_numerical_zeros: bool = True,
    topology: str | None = None,
) -> None:
    """Like `bsr_from_triplets`, into `dest`. Without `values`, the blocks are zeros.

    `count` is an array whose one element says how many triplets to use. The "masked" topology keeps the pattern.
    """
    operands = SparseOperands("bsr_set_from_triplets")
    is_masked = operands.is_masked(topology)
    operands.matrix("dest", dest, values_written=is_masked)
    blocks = None if values is None else blocks_of(operands, "values", values, dest.dtype)
    rows, columns = _indices(operands, rows, columns, blocks)
    if count is not None and len(count := operands.array("count", count, int32, 1)) != 1:
        raise ValueError(f"{operands.what('count')} must have one element, not {len(count)}")
    if not is_masked:
        dest._prepare(len(rows))
    failed = zeros(1, int32, dest.device)
    result = assemble(dest.nrow, dest.ncol, rows, columns, blocks, dest.dtype, count, prune_numerical_zeros, failed)
    if is_masked:
        assign_masked(dest, result, failed)
    else:
        dest._take(result, failed)


def blocks_of(operands: SparseOperands, name: str, values: Any, dtype: Any) -> array:
    """A 1-D array of blocks, from one or from a 3-D array of scalars. `dtype` is None if any will do."""
    blocks = operands.numbers(name, values)
    if blocks.ndim == 3 and not blocks.dtype._shape_ and all(blocks.shape[1:]):
        dense = blocks if blocks.is_contiguous else duplicate(blocks)
        found = matrix(blocks.shape[1:], blocks.dtype)
        blocks = dense._view(found, dense.shape[:1], (found._size_,))
    elif blocks.ndim != 1:
        raise ValueError(
            f"{operands.what(name)} must be 1-D, or 3-D with scalar elements, but has shape {blocks.shape}"
        )
    found = operands.block_type(name, blocks.dtype)
    if dtype is None or dtype is found:
        return blocks
    if (found._scalar_, found._shape_ or (1, 1)) != (dtype._scalar_, dtype._shape_ or (1, 1)):
        raise TypeError(f"{operands.what(name)} must hold blocks of {type_name(dtype)}, not of {type_name(found)}")
    return as_dtype(blocks, dtype)


def _indices(operands: SparseOperands, rows: Any, columns: Any, blocks: array | None) -> tuple[array, array]:
    rows, columns = operands.integers("rows", rows), operands.integers("columns", columns)
    for name, each in ("columns", columns), ("values", blocks):
        if each is not None and len(each) != len(rows):
            raise ValueError(f"{operands.what(name)} has {len(each)} elements, but `rows` has {len(rows)}")
    return rows, columns


def assemble(
    nrow: int,
    ncol: int,
    rows: array,
    columns: array,
    blocks: array | None,
    dtype: Any,
    count: array | None = None,
    prunes: bool = False,
    failed: array | None = None,
) -> BsrMatrix:
    """`bsr_from_triplets` of checked arrays. A wrong index also sets `failed[0]`."""
    device, total = rows.device, len(rows)
    # A value of zero can have a derivative that is not.
    nonzero = (
        blocks if prunes and blocks is not None and not (blocks.requires_grad or is_differentiated(blocks)) else None
    )
    # Small blocks are sorted along with their columns. Otherwise their indices are, and the blocks move only once.
    moves_blocks = blocks is not None and dtype._size_ <= 8 and not is_differentiated(blocks)
    with paused():
        failed = zeros(1, int32, device) if failed is None else failed
        rows = select_rows(nrow, ncol, rows, columns, nonzero, count, failed)
        items = blocks if blocks is not None and moves_blocks else counting(total, device)
        groups = group_triplets(nrow, ncol, rows, columns, items)
        nnz = total if device.is_capturing else read_integer(groups.offsets, nrow)
        is_distinct = nnz == total and not device.is_capturing
        block_columns = (
            groups.columns if is_distinct else (zeros if device.is_capturing else scratch)(nnz, int32, device)
        )
        if not is_distinct:
            launch(_write_columns, nrow, [*groups[:3], block_columns])

    if blocks is None:
        values = zeros(nnz, dtype, device)
    elif not moves_blocks:
        values = new_blocks(nnz, dtype, blocks)
        apply_multilinear("bsr_from_triplets", _add_duplicates, [_return_gradients], values, [blocks], groups)
    elif is_distinct:
        values = groups.items
        values.requires_grad = has_floats(blocks) and blocks.requires_grad
    else:
        values = new_blocks(nnz, dtype, blocks)
        launch(_sum_duplicates, nrow, [*groups[:3], None, groups.items, values])
    return BsrMatrix(nrow, ncol, groups.offsets, block_columns, values)


def _add_duplicates(values: array, keep: float, blocks: array, *groups: array) -> None:
    launch(_sum_duplicates, len(groups[0]) - 1, [*groups, blocks, values])


def _return_gradients(grad: array, values_grad: array, _: array, *groups: array) -> None:
    launch(_spread_to_duplicates, len(groups[0]) - 1, [*groups, values_grad, grad])


@kernel
def _write_columns(starts: array[int], offsets: array[int], columns: array[int], distinct: array[int]) -> None:
    row = tid()
    block, previous = offsets[row] - 1, -1
    for k in range(starts[row], starts[row + 1]):
        block, previous = block + int(columns[k] != previous), columns[k]
        distinct[block] = previous


@kernel
def _sum_duplicates(
    starts: array[int],
    offsets: array[int],
    columns: array[int],
    order: array[int],
    blocks: array[Any],
    values: array[Any],
) -> None:
    row = tid()
    block, previous, total = offsets[row] - 1, -1, wide(values.dtype())
    for k in range(starts[row], starts[row + 1]):
        term, is_new = wide(blocks[order[k] if order else k]), columns[k] != previous
        block, previous, total = block + int(is_new), columns[k], where(is_new, term, total + term)
        values[block] = values.dtype(total)


@kernel
def _spread_to_duplicates(
    starts: array[int],
    offsets: array[int],
    columns: array[int],
    order: array[int],
    values_grad: array[Any],
    grad: array[Any],
) -> None:
    row = tid()
    block, previous = offsets[row] - 1, -1
    for k in range(starts[row], starts[row + 1]):
        block, previous = block + int(columns[k] != previous), columns[k]
        grad[order[k]] = grad[order[k]] + values_grad[block]
