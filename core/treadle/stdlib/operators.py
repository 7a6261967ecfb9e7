"""The operators as functions. Python's operators on vectors and matrices call these too."""

from typing import Any

from treadle.frontend.function import builtin


@builtin
def add(a: Any, b: Any) -> Any:
    """`a + b`."""
    return a + b


@builtin
def sub(a: Any, b: Any) -> Any:
    """`a - b`."""
    return a - b


@builtin
def mul(a: Any, b: Any) -> Any:
    """`a * b`: a product of scalars, matrices, quaternions or transforms, or a scaling."""
    return a * b


@builtin
def div(a: Any, b: Any) -> Any:
    """`a / b`, which truncates for integers."""
    return a / b


@builtin
def floordiv(a: Any, b: Any) -> Any:
    """`a // b`, which rounds down."""
    return a // b


@builtin
def mod(a: Any, b: Any) -> Any:
    """`a % b`, which has the sign of `a`."""
    return a % b


@builtin
def bit_and(a: Any, b: Any) -> Any:
    """`a & b`."""
    return a & b


@builtin
def bit_or(a: Any, b: Any) -> Any:
    """`a | b`."""
    return a | b


@builtin
def bit_xor(a: Any, b: Any) -> Any:
    """`a ^ b`."""
    return a ^ b


@builtin
def lshift(a: Any, b: Any) -> Any:
    """`a << b`."""
    return a << b


@builtin
def rshift(a: Any, b: Any) -> Any:
    """`a >> b`, which keeps the sign."""
    return a >> b


@builtin
def neg(x: Any) -> Any:
    """`-x`."""
    return -x


@builtin
def pos(x: Any) -> Any:
    """`+x`."""
    return +x


@builtin
def invert(a: Any) -> Any:
    """`~a`."""
    return ~a


@builtin
def unot(a: Any) -> Any:
    """`not a`."""
    return not a
