"""The few kernels that operators add to their own."""

from typing import Any

from treadle.frontend.kernel import kernel
from treadle.stdlib.language import tid
from treadle.types.arrays import ArrayType

_Values: Any = ArrayType(Any)


@kernel
def add_to(total: _Values, part: _Values) -> None:
    i = tid()
    total[i] = total[i] + total.dtype(part[i])


@kernel
def convert(source: _Values, target: _Values) -> None:
    i = tid()
    target[i] = target.dtype(source[i])
