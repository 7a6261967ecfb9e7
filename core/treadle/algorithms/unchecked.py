"""Elements of 1-D arrays without a check of the index, for loops whose whole range is known to be inside.

The range must follow from the arrays' lengths, or be checked in the same kernel: in a graph, launches go on after an
earlier one has found a fault.
"""

from dataclasses import replace
from typing import Any

from treadle.frontend.arrays import Array
from treadle.frontend.context import Context
from treadle.frontend.function import intrinsic
from treadle.frontend.literals import settle
from treadle.frontend.places import Memory
from treadle.ir.scalars import I64


@intrinsic
def load(ctx: Context, line: Any, index: Any) -> Any:
    """`line[index]`."""
    return _element(ctx, line, index).read(ctx)


@intrinsic
def store(ctx: Context, line: Any, index: Any, value: Any) -> None:
    """`line[index] = value`."""
    value = settle(value)
    assert value.type is line.type.dtype
    _element(ctx, line, index).write(ctx, value)


def _element(ctx: Context, line: Any, index: Any) -> Memory:
    view, builder = Array.of(line, "an output"), ctx.builder
    (stride,) = view.strides
    address = builder.pure("offset", view.data, builder.cast(settle(index).leaf, I64), stride)
    return Memory.element(replace(view, data=address))
