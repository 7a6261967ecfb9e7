"""What `*` and `@` mean between two vectors, matrices, quaternions or transforms."""

from typing import Any

from treadle.stdlib.constructors import matrix, matrix_from_rows, quaternion, transformation, vector
from treadle.stdlib.linalg import dot, total
from treadle.stdlib.precision import narrow, wide
from treadle.stdlib.quaternions import quat_rotate
from treadle.stdlib.toolkit import builtin, helper, known
from treadle.types.predicates import type_is_matrix, type_is_quaternion, type_is_transformation, type_is_vector

_MAX_UNROLLED_TERMS = 1000


@helper
def _hamilton(a: Any, b: Any) -> Any:
    return quaternion(
        a.w * b.x + b.w * a.x + a.y * b.z - b.y * a.z,
        a.w * b.y + b.w * a.y + a.z * b.x - b.z * a.x,
        a.w * b.z + b.w * a.z + a.x * b.y - b.x * a.y,
        a.w * b.w - a.x * b.x - a.y * b.y - a.z * b.z,
    )


@helper
def _mixed_rows(weights: Any, rows: Any) -> Any:
    return total([rows[k] * weights[k] for k in range(len(rows))])


@helper
def _large_product(a: Any, b: Any) -> Any:
    """With `while` loops, which are not unrolled. Unrolling them would take seconds to compile."""
    result = matrix(shape=(len(a), len(b[0])), dtype=a.dtype)
    position = int(0)
    while position < len(a) * len(b[0]):
        row, column = position // len(b[0]), position % len(b[0])
        k, entry = int(1), a[row, 0] * b[0, column]
        while k < len(b):
            entry += a[row, k] * b[k, column]
            k += 1
        result[row, column] = entry
        position += 1
    return result


def _advice(a: Any, b: Any) -> str:
    if not type_is_vector(b):
        return ""
    if type_is_quaternion(a):
        return "; use quat_rotate()"
    if type_is_transformation(a):
        return "; use transform_point() or transform_vector()"
    return "; use dot(), cross() or cw_mul()"


@builtin
def product(a: Any, b: Any) -> Any:
    """`a * b` for two composites of one scalar type."""
    x, y = wide(a), wide(b)
    if known(type_is_matrix, a) and known(type_is_vector, b):
        assert len(a[0]) == len(b), f"{a} has {len(a[0])} columns, but {b} has {len(b)} components"
        return narrow(vector(*[dot(row, y) for row in x], length=len(a)), a)
    if known(type_is_vector, a) and known(type_is_matrix, b):
        assert len(a) == len(b), f"{a} has {len(a)} components, but {b} has {len(b)} rows"
        return narrow(_mixed_rows(x, y), a)
    if known(type_is_matrix, a) and known(type_is_matrix, b):
        assert len(a[0]) == len(b), f"{a} has {len(a[0])} columns, but {b} has {len(b)} rows"
        if len(a) * len(b) * len(b[0]) > _MAX_UNROLLED_TERMS:
            return narrow(_large_product(x, y), a)
        return narrow(matrix_from_rows(*[_mixed_rows(row, y) for row in x]), a)
    if known(type_is_quaternion, a) and known(type_is_quaternion, b):
        return narrow(_hamilton(x, y), a)
    assert known(type_is_transformation, a) and known(type_is_transformation, b), (
        f"cannot multiply {a} by {b}{known(_advice, a, b)}"
    )
    return narrow(transformation(quat_rotate(x.q, y.p) + x.p, _hamilton(x.q, y.q)), a)
