"""Copies of a matrix: as it is, with other scalars or blocks, transposed, or compressed."""

from typing import Any

from treadle.algorithms.cast import convert
from treadle.algorithms.linear import has_floats, is_differentiated, result_of
from treadle.algorithms.operands import as_dtype, scratch
from treadle.frontend.kernel import kernel
from treadle.runtime import layout
from treadle.runtime.array import array
from treadle.runtime.creation import array3d, zeros
from treadle.runtime.launch import launch
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.rows import bsr_row_index, find_blocks, find_rows
from treadle.sparse.sums import assign_masked, with_values
from treadle.sparse.transposition import transposed_by_counting
from treadle.sparse.triplets import assemble
from treadle.stdlib.language import tid
from treadle.stdlib.linalg import transpose
from treadle.types.aliases import vec2i
from treadle.types.composites import matrix
from treadle.types.describe import type_name
from treadle.types.scalars import int32


def bsr_copy(
    A: BsrMatrix,
    scalar_type: Any = None,
    block_shape: tuple[int, int] | None = None,
    structure_only: bool = False,
    topology: str | None = "compact",
) -> BsrMatrix:
    """A copy, perhaps with another scalar type, or with blocks whose sides are multiples or divisors of those of `A`.

    With `structure_only` its blocks are zeros.
    """
    operands = SparseOperands("bsr_copy")
    operands.matrix("A", A)
    if operands.is_masked(topology):
        raise ValueError("a new matrix has no pattern to keep; use `bsr_assign` for the 'masked' topology")
    scalar = A.scalar_type if scalar_type is None else operands.block_type("scalar_type", scalar_type)
    if scalar._shape_:
        raise TypeError(f"{operands.what('scalar_type')} must be a scalar type, not {type_name(scalar)}")
    shape = A.block_shape if block_shape is None else layout.integers(block_shape, operands.what("block_shape"))
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"{operands.what('block_shape')} must be two positive integers, not {block_shape!r}")
    is_scalar = shape == (1, 1) and (block_shape is not None or not A.dtype._shape_)
    return _converted(operands, A, scalar if is_scalar else matrix(shape, scalar), structure_only)


def bsr_assign(dest: BsrMatrix, src: BsrMatrix, structure_only: bool = False, topology: str | None = None) -> None:
    """Like `bsr_copy`, into `dest` and with its block type. The "masked" topology keeps its pattern."""
    operands = SparseOperands("bsr_assign")
    is_masked = operands.is_masked(topology)
    operands.matrix("dest", dest, values_written=is_masked)
    _store(operands, dest, _converted(operands, operands.matrix("src", src), dest.dtype, structure_only), is_masked)


def bsr_transposed(A: BsrMatrix) -> BsrMatrix:
    """A transposed copy."""
    SparseOperands("bsr_transposed").matrix("A", A)
    return _transposed(A, matrix(A.block_shape[::-1], A.scalar_type) if A.dtype._shape_ else A.dtype)


def bsr_set_transpose(dest: BsrMatrix, src: BsrMatrix, topology: str | None = None) -> None:
    """Set `dest` to the transpose of `src`. The "masked" topology keeps its pattern."""
    operands = SparseOperands("bsr_set_transpose")
    is_masked = operands.is_masked(topology)
    operands.matrix("dest", dest, values_written=is_masked)
    height, width = operands.matrix("src", src).block_shape
    operands.check_blocks("dest", dest, (width, height), src.scalar_type)
    _store(operands, dest, _transposed(src, dest.dtype), is_masked)


def bsr_compress(src: BsrMatrix, prune_numerical_zeros: bool = True, inplace: bool = False) -> BsrMatrix:
    """Sort the rows of `src`, add up duplicates and perhaps drop blocks of zeros. `inplace` has no effect."""
    SparseOperands("bsr_compress").matrix("src", src)
    rows, columns, count = _coordinates(src)
    blocks = src.values[: len(rows)]
    src._take(assemble(src.nrow, src.ncol, rows, columns, blocks, src.dtype, count, prune_numerical_zeros))
    return src


def _store(operands: SparseOperands, dest: BsrMatrix, result: BsrMatrix, is_masked: bool) -> None:
    if is_masked:
        operands.check_size("dest", dest, result.nrow, result.ncol)
        assign_masked(dest, result)
    else:
        dest._take(result)


def _coordinates(A: BsrMatrix) -> tuple[array, array, array]:
    """Rows and columns of blocks, and how many of them are in use."""
    rows = scratch(A._bound(), int32, A.device)
    find_rows(A._pattern[0], rows)
    return rows, A.columns[: len(rows)], A._pattern[0][-1:]


def _transposed(A: BsrMatrix, dtype: Any) -> BsrMatrix:
    is_plain = A.device.is_cpu and not (A.device.is_capturing or is_differentiated(A.values))
    if is_plain and (result := transposed_by_counting(A, dtype)) is not None:
        return result
    rows, columns, count = _coordinates(A)
    blocks = A.values[: len(rows)]
    if min(A.block_shape) > 1:
        blocks = result_of(len(rows), dtype, A.values)
        launch(_transpose_blocks, len(rows), [A.values, blocks])
    result = assemble(A.ncol, A.nrow, columns, rows, as_dtype(blocks, dtype), dtype, count)
    result.nnz = min(result.nnz, A.nnz)
    return result


def _converted(operands: SparseOperands, A: BsrMatrix, dtype: Any, structure_only: bool) -> BsrMatrix:
    if (dtype._shape_ or (1, 1)) != A.block_shape:
        return _reblocked(operands, A, dtype, structure_only)
    count = A._bound()
    if structure_only:
        values = zeros(count, dtype, A.device)
    else:
        values = result_of(count, dtype, A.values)
        convert(values, A.values[:count])
    return with_values(A, values)


def _reblocked(operands: SparseOperands, A: BsrMatrix, dtype: Any, structure_only: bool) -> BsrMatrix:
    old, new = A.block_shape, dtype._shape_ or (1, 1)
    if any(max(sides) % min(sides) for sides in zip(old, new, strict=True)):
        raise ValueError(f"{operands.function} cannot make blocks {old} into {new}: one side must divide the other")
    if any(size % side for size, side in zip(A.shape, new, strict=True)):
        raise ValueError(f"{operands.function} cannot divide a matrix of shape {A.shape} into blocks of shape {new}")
    nrow, ncol = operands.size(A.shape[0] // new[0], A.shape[1] // new[1])

    # Each old block is cut into pieces that lie within one new block.
    count, cuts = A._bound(), [max(side // new_side, 1) for side, new_side in zip(old, new, strict=True)]
    operands.count("the number of new blocks", count * cuts[0] * cuts[1])
    rows, columns, found = (scratch((count, *cuts), int32, A.device) for _ in range(3))
    used, shapes = zeros(1, int32, A.device), [vec2i(old), vec2i(new)]
    launch(_place_pieces, rows.shape, [*A._pattern, *shapes, rows, columns, used])
    result = assemble(nrow, ncol, rows.flatten(), columns.flatten(), None, dtype, used)
    if not structure_only:
        result.values.requires_grad = A.requires_grad and has_floats(result.values)
        launch(find_blocks, rows.size, [*result._pattern, rows.flatten(), columns.flatten(), found.flatten()])
        old_rows, old_columns, _ = _coordinates(A)
        launch(_move_scalars, (count, *old), [old_rows, old_columns, found, A.scalar_values, result.scalar_values])
    return result


@kernel
def _transpose_blocks(blocks: array[Any], transposed: array[Any]) -> None:
    transposed[tid()] = transpose(blocks[tid()])


@kernel
def _place_pieces(
    offsets: array[int],
    columns: array[int],
    old: vec2i,
    new: vec2i,
    piece_rows: array3d[int],
    piece_columns: array3d[int],
    used: array[int],
) -> None:
    block, i, j = tid()
    row = bsr_row_index(offsets, len(offsets) - 1, block)
    piece_rows[block, i, j] = -1 if row < 0 else row * piece_rows.shape[1] // max(new[0] // old[0], 1) + i
    piece_columns[block, i, j] = columns[block] * piece_rows.shape[2] // max(new[1] // old[1], 1) + j
    if block == 0 and i == 0 and j == 0:
        used[0] = offsets[-1] * piece_rows.shape[1] * piece_rows.shape[2]


@kernel
def _move_scalars(
    rows: array[int], columns: array[int], found: array3d[int], source: array3d[Any], target: array3d[Any]
) -> None:
    block, i, j = tid()
    height, width = target.shape[1], target.shape[2]
    if rows[block] >= 0:
        new_i = (rows[block] % height * source.shape[1] + i) % height
        new_j = (columns[block] % width * source.shape[2] + j) % width
        target[found[block, i // height, j // width], new_i, new_j] = target.dtype(source[block, i, j])
