"""What built-ins are written with: annotations, the IR's primitives, and questions answered at compile time.

A built-in may also use list comprehensions (which give tuples) and f-strings. Its loops over constant ranges are
always unrolled, an `if` on a compile-time value reads only one side, and an `assert` that fails at compile time
refuses the call with its message. Its generic parameters must agree on one scalar type, which literals take on.
"""

from collections.abc import Callable
from typing import Annotated, Any

from treadle.frontend import operators
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.function import builtin, helper, intrinsic, rare
from treadle.frontend.gradients import derivative, nondifferentiable
from treadle.frontend.literals import settle, truth, unify
from treadle.frontend.patterns import Static
from treadle.frontend.values import Typed, describe, is_composite_value
from treadle.ir.nodes import Site
from treadle.types import composites, scalars
from treadle.types.annotations import ref
from treadle.types.composites import matrix, quaternion, transformation, vector
from treadle.types.scalars import Float, Int, Scalar

__all__ = [
    "Float", "FloatMatrix", "FloatMatrix22", "FloatMatrix33", "FloatMatrix44", "FloatVector", "FloatVector2",
    "FloatVector3", "FloatVector6", "Int", "Matrix", "Quaternion", "Scalar", "Static", "Transformation", "Vector",
    "Vector3", "builtin", "components", "constant_part", "derivative", "elementwise",
    "fault_unless", "helper", "known", "nondifferentiable", "primitive", "rare", "ref", "scalar_type",
]  # fmt: skip

Vector = Annotated[composites.Vector, vector(Any, Scalar)]
Vector3 = Annotated[composites.Vector, vector(3, Scalar)]
FloatVector = Annotated[composites.Vector, vector(Any, Float)]
FloatVector2 = Annotated[composites.Vector, vector(2, Float)]
FloatVector3 = Annotated[composites.Vector, vector(3, Float)]
FloatVector6 = Annotated[composites.Vector, vector(6, Float)]
Matrix = Annotated[composites.Matrix, matrix((Any, Any), Scalar)]
FloatMatrix = Annotated[composites.Matrix, matrix((Any, Any), Float)]
FloatMatrix22 = Annotated[composites.Matrix, matrix((2, 2), Float)]
FloatMatrix33 = Annotated[composites.Matrix, matrix((3, 3), Float)]
FloatMatrix44 = Annotated[composites.Matrix, matrix((4, 4), Float)]
Quaternion = Annotated[composites.Quaternion, quaternion(Float)]
Transformation = Annotated[composites.Transformation, transformation(Float)]


@intrinsic
def primitive(ctx: Context, name: str, *operands: Any) -> Any:
    """The pure IR op `name` on scalars of one type."""
    if not (unified := unify(ctx, operands)):
        raise Problem(f"the operands must have one type, not {describe(operands)}")
    return Typed(unified[0].type, (operators.primitive(ctx.builder, name, *(each.leaf for each in unified)),))


@nondifferentiable
def constant_part(value: Any) -> Any:
    """`value` without its derivative."""
    return value


@intrinsic
def scalar_type(ctx: Context, value: Any) -> Any:
    """The type of a scalar, or of the components of a composite."""
    return settle(value).type._scalar_


@intrinsic
def components(ctx: Context, value: Any) -> tuple[Any, ...]:
    """The scalars of a composite in memory order, or a scalar alone."""
    return tuple(settle(value).components())


@intrinsic
def elementwise(ctx: Context, function: Any, *operands: Any) -> Any:
    """`function` of scalars, on each component of composites of one type. Scalar operands go to every component."""
    wholes = [operand for operand in operands if is_composite_value(operand)]
    if not wholes:
        return ctx.call(function, *operands)
    whole = wholes[0].type
    if any(other.type is not whole for other in wholes):
        raise Problem(f"the arguments must have one type, not {describe(operands)}")
    columns = [each.components() if is_composite_value(each) else [each] * whole._length_ for each in operands]
    results = [settle(ctx.call(function, *row)) for row in zip(*columns, strict=True)]
    return Typed(composites.composite(whole._kind_, whole._shape_, results[0].type), [each.leaf for each in results])


@intrinsic
def known(ctx: Context, function: Callable[..., Any], *args: Any) -> Any:
    """A plain Python function, run at compile time. It gets the type of each run-time value in place of the value.

    `known(type_is_vector, x)` asks about `x`, and `known(vector, 3, scalar_type(x))` makes a type.
    """
    with as_problem():
        result = function(*(arg.type if isinstance(arg, Typed) else arg for arg in args))
    return scalars.OF_PYTHON.get(result, result) if isinstance(result, type) else result


@intrinsic
def fault_unless(ctx: Context, condition: Any, error: type[Exception], template: str, *values: Any) -> None:
    """Stop the launch with `error(template % values)` at the user's line. The values are scalars."""
    ctx.builder.require(truth(ctx, condition), [settle(value).leaf for value in values], Site(template, error))
