"""The partial derivatives of the primitives, which feed both modes."""

from collections.abc import Callable, Sequence

from treadle.ir.builder import Builder
from treadle.ir.nodes import Value, const
from treadle.ir.scalars import F32, Type

# A partial that is 1 or -1 stays an int, since it can neither round nor turn a zero into a NaN.
Partial = Value | int


def widened(type_: Type) -> Type:
    """The type of a value's derivative. Those of half floats are rounded only when they are stored."""
    return F32 if type_.is_half else type_


def zero_for(value: Value) -> Value:
    return const(widened(value.type), 0)


def _sign(builder: Builder, x: Value) -> Value:
    """1 at zero."""
    return builder.pure("select", builder.pure("lt", x, const(x.type, 0)), const(x.type, -1), const(x.type, 1))


def _quotient(builder: Builder, result: Value, x: Value, y: Value) -> Sequence[Partial]:
    inverse = builder.pure("div", const(y.type, 1), y)  # which the components of a vector share
    return inverse, builder.pure("neg", builder.pure("mul", result, inverse))


def _copied_sign(builder: Builder, result: Value, x: Value, y: Value) -> Sequence[Partial]:
    return (builder.pure("mul", _sign(builder, x), builder.pure("copysign", const(x.type, 1), y)),)


# From the result and the arguments, the partial for each of the leading arguments. Other ops, such as floor, are flat.
PARTIALS: dict[str, Callable[..., Sequence[Partial]]] = {
    "add": lambda builder, result, x, y: (1, 1),
    "sub": lambda builder, result, x, y: (1, -1),
    "neg": lambda builder, result, x: (-1,),
    "cast": lambda builder, result, x: (1,),
    "mul": lambda builder, result, x, y: (y, x),
    "fma": lambda builder, result, x, y, z: (y, x, 1),
    "div": _quotient,
    "sqrt": lambda builder, result, x: (builder.pure("div", const(x.type, 0.5), result),),
    "abs": lambda builder, result, x: (_sign(builder, x),),
    "copysign": _copied_sign,
}


def scaled(builder: Builder, derivative: Value, partial: Partial, target: Value) -> Value:
    """`derivative` times `partial`, as a derivative of `target`."""
    if isinstance(partial, Value):
        return builder.pure("mul", derivative, partial)
    return builder.cast(derivative if partial == 1 else builder.pure("neg", derivative), widened(target.type))
