"""Sparse matrices of blocks in compressed rows, with differentiable values."""

from treadle.sparse.assignment import bsr_assign, bsr_compress, bsr_copy, bsr_set_transpose, bsr_transposed
from treadle.sparse.creation import (
    bsr_diag,
    bsr_get_diag,
    bsr_identity,
    bsr_set_diag,
    bsr_set_identity,
    bsr_set_zero,
    bsr_zeros,
)
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.matrix_product import bsr_mm, bsr_mm_work_arrays
from treadle.sparse.rows import bsr_block_index, bsr_row_index
from treadle.sparse.scipy_bridge import bsr_from_scipy, bsr_to_scipy
from treadle.sparse.sums import bsr_axpy, bsr_axpy_work_arrays, bsr_scale
from treadle.sparse.triplets import bsr_from_triplets, bsr_set_from_triplets
from treadle.sparse.vector_product import bsr_mv

__all__ = [
    "BsrMatrix", "bsr_assign", "bsr_axpy", "bsr_axpy_work_arrays", "bsr_block_index", "bsr_compress", "bsr_copy",
    "bsr_diag", "bsr_from_scipy", "bsr_from_triplets", "bsr_get_diag", "bsr_identity", "bsr_mm", "bsr_mm_work_arrays",
    "bsr_mv", "bsr_row_index", "bsr_scale", "bsr_set_diag", "bsr_set_from_triplets", "bsr_set_identity",
    "bsr_set_transpose", "bsr_set_zero", "bsr_to_scipy", "bsr_transposed", "bsr_zeros",
]  # fmt: skip
