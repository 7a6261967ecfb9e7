"""`BsrMatrix` and its storage.

An operation that changes the pattern builds a new matrix, and only then lets the destination `_take` it. So operands
may be the destination, and a failure leaves it as it was.
"""

import functools
import numbers
import warnings
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

from treadle.algorithms.linear import result_of
from treadle.algorithms.operands import Operands, as_dtype, first_of, read_integer, scratch, strided
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.creation import zeros
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.runtime.streams import get_stream
from treadle.runtime.tensor_rules import is_tensor
from treadle.sparse.rows import check_room, find_rows
from treadle.stdlib.language import tid
from treadle.types.composites import matrix
from treadle.types.describe import type_name
from treadle.types.scalars import ScalarValue, int32

NUMBER_TYPES = (float, int, numbers.Real, ScalarValue)  # The first two are quick to test.

_Block = TypeVar("_Block")
_SQUARE_BATCH = (
    "`A @ X` multiplies each row of a 2-D X, and not each column as SciPy does; "
    "`bsr_mv(A, X)` means the rows, and `bsr_mv(A, X.transpose()).transpose()` the columns"
)


class BsrMatrix(Generic[_Block]):
    """A matrix of `nrow` by `ncol` blocks, of which few are stored. Make one with `bsr_zeros` or the like.

    Row `r` has the blocks `values[offsets[r] : offsets[r + 1]]`, in the rising `columns` at the same indices. The
    arrays may be longer than that. `nnz` is the number of blocks, or after work in a graph an upper bound on it.
    """

    row_counts = None  # Rows have no padding.
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.

    def __init__(self, nrow: int, ncol: int, offsets: array, columns: array, values: array) -> None:
        self.nrow, self.ncol, self.nnz = nrow, ncol, len(columns)
        self.offsets, self.columns, self.values = offsets, columns, values
        self._is_shared = False  # with another library, which must not see the pattern change
        self._lent: tuple[Any, array] | None = None  # a tensor that was assigned to `values`, and its array
        self._moves, self._moves_done = 0, zeros(1, int32, values.device)  # to new arrays: captured, and launched

    @property
    def dtype(self) -> Any:
        """The type of a block: a scalar or a matrix."""
        return self.values.dtype

    @property
    def scalar_type(self) -> Any:
        return self.dtype._scalar_

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.dtype._shape_ or (1, 1)

    @property
    def block_size(self) -> int:
        """The number of scalars in a block."""
        return self.block_shape[0] * self.block_shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of scalars."""
        return self.nrow * self.block_shape[0], self.ncol * self.block_shape[1]

    @property
    def device(self) -> Device:
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        return self.values.requires_grad

    @property
    def scalar_values(self) -> array:
        """A view of `values` as scalars, with three dimensions."""
        (height, width), size = self.block_shape, self.scalar_type._size_
        axes = (len(self.values), self.values.strides[0]), (height, width * size), (width, size)
        return strided(self.values, *axes, dtype=self.scalar_type)

    def nnz_sync(self) -> int:
        """Wait for the exact number of blocks, and store it in `nnz`."""
        if self.device.is_capturing:
            raise RuntimeError("the number of blocks cannot be read while a graph is captured; `nnz` is a bound on it")
        self.nnz = read_integer(self.offsets, self.nrow)
        return self.nnz

    def notify_nnz_changed(self, nnz: int | None = None, nnz_capacity: int | None = None) -> None:
        """Set `nnz`, by default from `offsets`, and make room for that many blocks, or `nnz_capacity` if it is more."""
        operands = Operands("notify_nnz_changed")
        capacity = 0 if nnz_capacity is None else operands.count("nnz_capacity", nnz_capacity)
        if nnz is not None:
            self.nnz = operands.count("nnz", nnz)
        elif nnz_capacity is None:
            self.nnz_sync()
        if (capacity := max(capacity, self.nnz)) > self._capacity:
            self._grow(capacity)

    def uncompress_rows(self, out: Any = None) -> Any:
        """The row of each of the first `nnz` blocks, and -1 for those that are not in use."""
        if out is None:
            rows = out = scratch(self.nnz, int32, self.device)
        else:
            operands = Operands("uncompress_rows")
            operands.place("self", self.device)
            rows = operands.array("out", out, int32, 1, written=True)
            operands.check_room("out", rows, self.nnz, "one for each block")
        with paused():
            find_rows(self._pattern[0], rows[: self.nnz])
        return out

    def transpose(self) -> "BsrMatrix":
        """A transposed copy."""
        return _functions().bsr_transposed(self)

    def eval(self) -> Self:
        """The matrix itself, since operators are evaluated at once."""
        return self

    def __repr__(self) -> str:
        return f"<BsrMatrix of {self.nrow} x {self.ncol} {type_name(self.dtype)}, nnz={self.nnz}, on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lent": None}  # Copies of a tensor and of its array would not share memory.

    # ---- Storage ----

    @property
    def _capacity(self) -> int:
        return min(len(self.columns), len(self.values))

    @property
    def _pattern(self) -> tuple[array, array]:
        return first_of(self.offsets, self.nrow + 1), self.columns

    @property
    def _matrices(self) -> array:
        """`values` as matrices, even if they are scalars."""
        return self.values if self.dtype._shape_ else as_dtype(self.values, _one_by_one(self.dtype))

    def _given_values(self) -> Any:
        """The tensor behind `values`, until a tape has found its gradient; otherwise `values`."""
        if self._lent is not None and self._lent[1] is self.values and not self.values.requires_grad:
            return self._lent[0]
        return self.values

    def _bound(self) -> int:
        """How many blocks a launch must cover. A graph may meet other patterns when it is launched."""
        if self.device.is_capturing:
            return self._capacity
        if not 0 <= self.nnz_sync() <= self._capacity:
            lengths = f"{len(self.columns)} columns and {len(self.values)} values"
            raise ValueError(f"the offsets of a sparse matrix end at {self.nnz}, but it has {lengths}")
        return self.nnz

    def _fits(self, nrow: int, blocks: int) -> bool:
        is_writable = self.offsets.writable and self.columns.writable and self.values.writable
        return is_writable and not self._is_shared and len(self.offsets) > nrow and self._capacity >= blocks

    def _grow(self, capacity: int) -> None:
        """Move to new arrays. A graph does so only at its first launch, unless it has just computed the old ones."""
        skip, old = zeros(1, int32, self.device), (self.offsets, self.columns, self.values)
        if self.device.is_capturing and not _is_among(self.offsets, get_stream(self.device)._graph._writes):
            self._moves += 1
            launch(_begin_move, 1, [self._moves_done, self._moves, skip])
        self.offsets, self.columns = (
            scratch(len(self.offsets), int32, self.device),
            scratch(capacity, int32, self.device),
        )
        self.values, self._is_shared = result_of(capacity, self.dtype, self.values), False
        for new, each in zip((self.offsets, self.columns, self.values), old, strict=True):
            _overwrite(new, each[: len(new)], skip)

    def _prepare(self, blocks: int) -> None:
        """Ahead of captured work that will change the pattern, make room for its result."""
        if not self.device.is_capturing or self._fits(self.nrow, blocks):
            return
        graph = get_stream(self.device)._graph
        if _is_among(self.offsets, graph._kept) and not _is_among(self.offsets, graph._writes):
            message = (
                "a matrix needs new arrays in a graph that has already read the old ones, which later launches will "
                f"go on reading; call `notify_nnz_changed(nnz_capacity={blocks})` before the capture"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        self._grow(max(blocks, self._capacity))

    def _take(self, new: "BsrMatrix", failed: array | None = None) -> None:
        """Become `new`, which nothing else refers to, unless `failed[0]` is set when the work runs.

        The present arrays are kept if they are large enough, since graphs and users may hold them.
        """
        if self._fits(new.nrow, new.nnz):
            failed = zeros(1, int32, self.device) if failed is None else failed
            blocks = min(self._capacity, new._capacity)
            if new._capacity > blocks:
                launch(check_room, 1, [new.offsets[new.nrow :], blocks, failed])
            _overwrite(self.offsets, new._pattern[0], failed)
            _overwrite(self.columns, first_of(new.columns, blocks), failed)
            self._take_values(first_of(new.values, blocks), failed)
        else:
            new.values.requires_grad |= self.requires_grad
            self.offsets, self.columns, self.values, self._is_shared = new.offsets, new.columns, new.values, False
        self.nrow, self.ncol, self.nnz = new.nrow, new.ncol, new.nnz

    def _take_values(self, values: array, failed: array) -> None:
        self.values.requires_grad |= values.requires_grad
        _overwrite(self.values, values, failed)

    # ---- Operators ----

    def __add__(self, y: "BsrMatrix") -> "BsrMatrix":
        return _functions().sums.combined("+", self, y, 1, 1) if isinstance(y, BsrMatrix) else NotImplemented

    def __sub__(self, y: "BsrMatrix") -> "BsrMatrix":
        return _functions().sums.combined("-", self, y, 1, -1) if isinstance(y, BsrMatrix) else NotImplemented

    def __iadd__(self, x: "BsrMatrix") -> Self:
        return _functions().bsr_axpy(x, self)

    def __isub__(self, x: "BsrMatrix") -> Self:
        return _functions().bsr_axpy(x, self, alpha=-1)

    def __mul__(self, alpha: float) -> "BsrMatrix":
        return _functions().bsr_axpy(self, alpha=_scalar_factor(alpha))

    __rmul__ = __mul__

    def __imul__(self, alpha: float) -> Self:
        return _functions().bsr_scale(self, _scalar_factor(alpha))

    def __truediv__(self, divisor: float) -> "BsrMatrix":
        return self * _reciprocal(divisor)

    def __itruediv__(self, divisor: float) -> Self:
        return self.__imul__(_reciprocal(divisor))

    def __neg__(self) -> "BsrMatrix":
        return self * -1

    def __matmul__(self, y: Any) -> Any:
        if isinstance(y, BsrMatrix):
            return _functions().bsr_mm(self, y)
        if not (isinstance(y, array) or is_tensor(y)):
            return NotImplemented
        product = _functions().bsr_mv(self, y)
        if product.ndim == 2 and len(product) == self.shape[1]:  # In other shapes, that mistake raises.
            warnings.warn(_SQUARE_BATCH, RuntimeWarning, stacklevel=2)
        return product

    def __rmatmul__(self, x: Any) -> Any:
        return _functions().bsr_mv(self, x, transpose=True) if isinstance(x, array) or is_tensor(x) else NotImplemented

    def __imatmul__(self, y: Any) -> Any:
        if not isinstance(y, BsrMatrix):
            raise TypeError(f"`@=` on a BsrMatrix takes another one, not {type(y).__name__}")
        product = self @ y
        if product.dtype is not self.dtype:
            return product
        self._take(product)
        return self


def empty_matrix(nrow: int, ncol: int, dtype: Any, device: Device, room: int = 0) -> BsrMatrix:
    result: BsrMatrix = BsrMatrix(
        nrow, ncol, zeros(nrow + 1, int32, device), zeros(room, int32, device), zeros(room, dtype, device)
    )
    result.nnz = 0
    return result


def _functions() -> ModuleType:
    # Not at the top, since they are all written in terms of the class.
    from treadle import sparse

    return sparse


def _scalar_factor(value: Any) -> Any:
    if tuple(getattr(value, "shape", ())):
        raise TypeError(f"`*` scales a BsrMatrix by a number, not by {type(value).__name__}; `@` is the product")
    return value


def _reciprocal(divisor: Any) -> float:
    if not isinstance(divisor, NUMBER_TYPES):
        raise TypeError(f"`/` divides a BsrMatrix by a number, not by {type(divisor).__name__}")
    return 1 / float(divisor)


@functools.cache
def _one_by_one(scalar: Any) -> Any:
    return matrix((1, 1), scalar)


def _is_among(a: array, held: dict[int, Any]) -> bool:
    return any(isinstance(each, array) and each._root is a._root for each in held.values())


def _overwrite(target: array, source: array, skip: array) -> None:
    """Copy, and clear the rest of `target`, unless `skip[0]` is set when the work runs."""
    count = len(source)
    launch(_copy_unless, count, [first_of(target, count), source, skip])
    if unused := len(target) - count:
        launch(_clear_unless, unused, [target[count:], skip])


@kernel
def _copy_unless(target: array[Any], source: array[Any], skip: array[int]) -> None:
    if skip[0] == 0:
        target[tid()] = source[tid()]


@kernel
def _clear_unless(target: array[Any], skip: array[int]) -> None:
    if skip[0] == 0:
        target[tid()] = target.dtype()


@kernel
def _begin_move(moves_done: array[int], move: int, skip: array[int]) -> None:
    skip[0], moves_done[0] = int(moves_done[0] >= move), max(moves_done[0], move)
