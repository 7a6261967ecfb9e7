"""Exact functions of scalars."""

from treadle.stdlib.toolkit import Float, builtin, primitive


@builtin
def sqrt(x: Float) -> Float:
    """The square root of `x`."""
    return primitive("sqrt", x)
