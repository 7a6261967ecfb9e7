"""Cotangents that know where they are zero.

The side of a `where` that was not chosen has a zero cotangent, but may have infinite or NaN partials, and their product
would be NaN. So each cotangent carries the condition under which it counts. That costs a blend only where cotangents
with different conditions meet, or leave for memory.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from treadle.autodiff.partials import widened
from treadle.ir.builder import Builder
from treadle.ir.nodes import Value, const


class Cotangent(NamedTuple):
    value: Value
    counts: Value
    is_settled: bool  # `value` is zero wherever it does not count


def settled(builder: Builder, cotangent: Cotangent) -> Value:
    value, counts, is_settled = cotangent
    return value if is_settled else builder.pure("select", counts, value, const(value.type, 0))


def summed(builder: Builder, a: Cotangent, b: Cotangent) -> Cotangent:
    if a.counts is b.counts:
        return Cotangent(builder.pure("add", a.value, b.value), a.counts, a.is_settled and b.is_settled)
    total = builder.pure("add", settled(builder, a), settled(builder, b))
    return Cotangent(total, builder.pure("or", a.counts, b.counts), True)


def observed(builder: Builder, values: Sequence[Value]) -> list[Cotangent]:
    """Cotangents whose origin is unknown. They count, together, unless all are zero."""
    values = [builder.cast(value, widened(value.type)) for value in values]
    counts = reduce(partial(builder.pure, "or"), [builder.pure("ne", each, const(each.type, 0)) for each in values])
    return [Cotangent(value, counts, True) for value in values]
