"""Checks of the arguments that are particular to sparse matrices."""

from typing import Any

from treadle.algorithms.operands import NUMBERS, Operands
from treadle.runtime.host_values import element_type
from treadle.sparse.matrix import NUMBER_TYPES, BsrMatrix
from treadle.types import scalars
from treadle.types.describe import type_name


class SparseOperands(Operands):
    def matrix(self, name: str, value: Any, values_written: bool = False) -> BsrMatrix:
        """Users may assign to a matrix's attributes, also other frameworks' tensors, which become arrays here."""
        if not isinstance(value, BsrMatrix):
            hint = "; `bsr_from_scipy` converts it" if hasattr(value, "tocsr") else ""
            raise TypeError(f"{self.what(name)} must be a BsrMatrix, not {type(value).__name__}{hint}")
        given = value._given_values()
        value.values = self.array(f"{name}.values", given, ndim=1, written=values_written)
        value._lent = None if given is value.values else (given, value.values)
        value.offsets = self.array(f"{name}.offsets", value.offsets, scalars.int32, 1)
        value.columns = self.array(f"{name}.columns", value.columns, scalars.int32, 1)
        for each in value.values, value.offsets, value.columns:
            each._retain()
        if not _is_block(value.values.dtype):
            self.block_type(f"{name}.values", value.values.dtype)
        nrow, ncol = value.nrow, value.ncol
        if not (type(nrow) is type(ncol) is int and 0 <= nrow < value.offsets.size and ncol >= 0):
            value.nrow, value.ncol = self.count(f"{name}.nrow", nrow), self.count(f"{name}.ncol", ncol)
            self.check_room(f"{name}.offsets", value.offsets, value.nrow + 1, "one more than the rows")
        return value

    def block_type(self, name: str, value: Any) -> Any:
        dtype = element_type(value)
        if not _is_block(dtype):
            raise TypeError(f"{self.what(name)} must give blocks that are numbers or matrices, not {type_name(dtype)}")
        return dtype

    def factor(self, name: str, value: Any, scalar: Any) -> Any:
        """A Python number that `scalar` can hold."""
        if not isinstance(value, NUMBER_TYPES):
            raise TypeError(f"{self.what(name)} must be a number, not {type(value).__name__}")
        number: Any = value
        if scalar in scalars.FLOATS:
            return float(number)
        if not scalar._ir_.lowest <= number <= scalar._ir_.highest or number != int(number):
            raise ValueError(f"{self.what(name)} is {value}, which a matrix of {type_name(scalar)} cannot be scaled by")
        return int(number)

    def is_masked(self, topology: Any) -> bool:
        """Whether the destination keeps its pattern."""
        if topology == "padded":
            raise NotImplementedError(f"{self.function} has no padded rows; use the topology 'compact' or 'masked'")
        if topology not in (None, "compact", "masked"):
            raise ValueError(f"{self.what('topology')} must be 'compact' or 'masked', not {topology!r}")
        return bool(topology == "masked")

    def check_blocks(self, name: str, value: BsrMatrix, shape: tuple[int, int], scalar: Any) -> None:
        if value.scalar_type is not scalar:
            raise TypeError(f"{self.what(name)} must hold {type_name(scalar)}, not {type_name(value.scalar_type)}")
        if value.block_shape != shape:
            raise ValueError(f"{self.what(name)} must have blocks of shape {shape}, not {value.block_shape}")

    def check_size(self, name: str, value: BsrMatrix, nrow: int, ncol: int) -> None:
        if (value.nrow, value.ncol) != (nrow, ncol):
            raise ValueError(f"{self.what(name)} must have {nrow} x {ncol} blocks, not {value.nrow} x {value.ncol}")

    def size(self, nrow: Any, ncol: Any) -> tuple[int, int]:
        most = scalars.int32._ir_.highest - 1
        return self.count("rows_of_blocks", nrow, most), self.count("cols_of_blocks", ncol, most)


def _is_block(dtype: Any) -> bool:
    return dtype._scalar_ in NUMBERS and len(dtype._shape_) != 1
