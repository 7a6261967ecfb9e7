"""Half floats go through a formula as float32, so that its result is rounded to few bits only once."""

from collections.abc import Callable
from typing import Any

from treadle.stdlib.floats import format_of
from treadle.stdlib.toolkit import elementwise, helper, scalar_type
from treadle.types.scalars import bfloat16, float16, float32


@helper
def wide(x: Any) -> Any:
    """A scalar or composite of half floats as float32. Other types stay as they are."""
    return elementwise(float32, x) if scalar_type(x) in (float16, bfloat16) else x


@helper
def narrow(x: Any, like: Any) -> Any:
    """A scalar or composite with the scalar type of `like`."""
    return elementwise(scalar_type(like), x)


@helper
def chain(slope: Any, tangent: Any) -> Any:
    """A wide `slope` times a scalar `tangent`, in the type of the tangent."""
    return type(tangent)(slope * wide(tangent))


@helper
def unrounded(result: Any, function: Callable[..., Any], *args: Any) -> Any:
    """The `result` of `function(*args)` as a wide value. One that was rounded to half floats is computed again."""
    return function(*[wide(each) for each in args]) if scalar_type(result) in (float16, bfloat16) else result


@helper
def epsilon(like: Any) -> Any:
    """The gap between 1 and the next number, in the float32 or float64 that `like` is made of."""
    one = scalar_type(like)(1)
    return one / 2.0 ** format_of(one).fraction_bits
