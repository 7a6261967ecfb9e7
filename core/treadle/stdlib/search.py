"""Searches of sorted arrays."""

from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import intrinsic, register
from treadle.frontend.literals import coerce
from treadle.frontend.values import describe, is_array
from treadle.stdlib.language import where
from treadle.stdlib.toolkit import fault_unless, helper
from treadle.types.scalars import SCALARS, int32

_BAD_RANGE = "lower_bound() cannot search from %d to %d in an array of size %d"


@register
@intrinsic
def lower_bound(ctx: Context, arr: Any, arr_begin: Any = None, arr_end: Any = None, value: Any = None) -> int:
    """The index of the first element of a sorted array that is at least `value`, or else of its last element.

    `lower_bound(arr, value)` searches all of `arr`, and `lower_bound(arr, arr_begin, arr_end, value)` searches
    `arr[arr_begin:arr_end]`. An empty range gives its start. One that is reversed or leaves `arr` raises IndexError.
    """
    if not is_array(arr) or arr.type.ndim != 1 or arr.type.dtype not in SCALARS:
        raise Problem(f"lower_bound() takes a 1-D array of scalars first, not {describe(arr)}")
    if arr_end is None and (arr_begin is None) != (value is None):
        arr_begin, arr_end, value = 0, ctx.call("len", arr), arr_begin if value is None else value
    if arr_begin is None or arr_end is None or value is None:
        raise Problem("lower_bound() takes (arr, value) or (arr, arr_begin, arr_end, value)")
    bounds = (coerce(ctx, bound, int32, "each bound of lower_bound()") for bound in (arr_begin, arr_end))
    return ctx.call(_bisect, arr, *bounds, coerce(ctx, value, arr.type.dtype, "the value of lower_bound()"))


@helper
def _bisect(arr: Any, first: int, end: int, value: Any) -> int:
    fault_unless(0 <= first <= end <= len(arr), IndexError, _BAD_RANGE, first, end, len(arr))
    count = end - first
    while count > 1:  # The number of trips does not depend on `value`, so the lanes of a gang stay together.
        half = count >> 1
        first = where(arr[first + half - 1] < value, first + half, first)
        count -= half
    return first


@helper
def first_at_least(items: Any, first: int, end: int, value: Any) -> int:
    """The first index of a sorted range whose item is at least `value`, or else `end`, unlike `lower_bound`."""
    while first < end:
        middle = first + ((end - first) >> 1)
        is_less = items[middle] < value
        first, end = where(is_less, middle + 1, first), where(is_less, end, middle)
    return first
