"""Conversion to and from SciPy's compressed matrices. SciPy is imported only here, when it is needed."""

from typing import Any

import numpy as np

from treadle.runtime.array import array
from treadle.runtime.creation import clone
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.tensors import from_dlpack
from treadle.sparse.checks import SparseOperands
from treadle.sparse.matrix import BsrMatrix
from treadle.sparse.triplets import blocks_of


def bsr_from_scipy(matrix: Any, device: DeviceLike = "cpu", *, copy: bool = False) -> BsrMatrix:
    """A SciPy matrix or array as a `BsrMatrix`: with scalar blocks, unless its format is BSR.

    On the CPU, the values of a CSR or BSR matrix with sorted rows and no duplicates are shared unless `copy` is set,
    and so are its indices if they are int32. Any other matrix is converted, and is left as it was.
    """
    import scipy.sparse

    operands, home = SparseOperands("bsr_from_scipy"), get_device(device)
    if not scipy.sparse.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(
            f"{operands.what('matrix')} must be a 2-D sparse matrix of SciPy's, not {type(matrix).__name__}"
        )
    if matrix.format not in ("csr", "bsr"):
        matrix = matrix.tocsr()
    height, width = getattr(matrix, "blocksize", (1, 1))
    nrow, ncol = operands.size(matrix.shape[0] // height, matrix.shape[1] // width)
    if not _check_pattern(operands.function, nrow, ncol, matrix.indptr, matrix.indices, len(matrix.data)):
        matrix = matrix.copy()
        matrix.has_canonical_format = matrix.has_sorted_indices = False  # SciPy may remember an earlier answer.
        matrix.sum_duplicates()
    nnz = operands.count("matrix.nnz", int(matrix.indptr[-1]))
    parts = [from_dlpack(np.ascontiguousarray(each, np.int32)) for each in (matrix.indptr, matrix.indices[:nnz])]
    parts.append(blocks_of(operands, "matrix.data", from_dlpack(np.ascontiguousarray(matrix.data[:nnz])), None))
    is_shared = home.is_cpu and not copy
    result: BsrMatrix = BsrMatrix(nrow, ncol, *(parts if is_shared else [clone(each, home) for each in parts]))
    result._is_shared = is_shared
    return result


def bsr_to_scipy(A: BsrMatrix, *, copy: bool = False) -> Any:
    """`A` as a `csr_array` if its blocks are scalars, and otherwise as a `bsr_array`.

    On the CPU they share memory unless `copy` is set, until an operation gives `A` a new pattern.
    """
    import scipy.sparse

    SparseOperands("bsr_to_scipy").matrix("A", A)
    nnz = A.nnz_sync()
    offsets, columns, values = (array.numpy(each) for each in (A._pattern[0], A.columns[:nnz], A.values[:nnz]))
    _check_pattern("bsr_to_scipy", A.nrow, A.ncol, offsets, columns, len(values))  # SciPy's routines trust it.
    kind = scipy.sparse.bsr_array if A.dtype._shape_ else scipy.sparse.csr_array
    result = kind((values, columns, offsets), shape=A.shape, copy=copy)
    A._is_shared |= A.device.is_cpu and not copy
    return result


def _check_pattern(function: str, nrow: int, ncol: int, offsets: np.ndarray, columns: np.ndarray, blocks: int) -> bool:
    """Raise unless the arrays describe a matrix. Returns whether the columns rise within each row."""
    room = min(len(columns), blocks)
    if offsets.shape != (nrow + 1,) or offsets[0] != 0 or offsets[-1] > room or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"{function} needs {nrow + 1} row offsets that rise from 0 to at most {room}")
    columns = columns[: offsets[-1]]
    if len(outside := np.flatnonzero((columns < 0) | (columns >= ncol))):
        raise IndexError(f"{function}: block {outside[0]} has column {columns[outside[0]]}, but there are {ncol}")
    may_follow = np.ones(len(columns) + 1, bool)
    may_follow[1:-1] = columns[1:] > columns[:-1]
    may_follow[offsets] = True
    return bool(may_follow.all())
