"""Vectors and matrices."""

from typing import Any

from treadle.stdlib.constructors import matrix, matrix_from_cols, matrix_from_rows, vector
from treadle.stdlib.language import where
from treadle.stdlib.operators import div, mul
from treadle.stdlib.precision import narrow, wide
from treadle.stdlib.toolkit import Matrix, Quaternion, Static, Vector, Vector3, builtin, components, elementwise, helper
from treadle.types.numbers import uint32


@helper
def total(terms: Any) -> Any:
    """The sum of a tuple, from first to last."""
    result = terms[0]
    for term in terms[1:]:
        result += term
    return result


@helper
def _inner(a: Any, b: Any) -> Any:
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    return narrow(total(components(elementwise(mul, wide(a), wide(b)))), a)


@builtin
def dot(a: Vector | Quaternion, b: Vector | Quaternion) -> Any:
    """The dot product of two vectors or quaternions."""
    return _inner(a, b)


@builtin
def ddot(a: Matrix, b: Matrix) -> Any:
    """The sum of the products of corresponding components of two matrices."""
    return _inner(a, b)


@builtin
def cross(a: Vector3, b: Vector3) -> Any:
    """The cross product of two 3-vectors."""
    u, v = wide(a), wide(b)
    return narrow(vector(u.y * v.z - u.z * v.y, u.z * v.x - u.x * v.z, u.x * v.y - u.y * v.x), a)


@builtin
def skew(vec: Vector3) -> Any:
    """The 3x3 matrix that multiplies as `cross(vec, ...)` does."""
    return matrix(0, -vec.z, vec.y, vec.z, 0, -vec.x, -vec.y, vec.x, 0, shape=(3, 3))


@builtin
def outer(a: Vector, b: Vector) -> Any:
    """The matrix that has `a[i] * b[j]` in row `i` and column `j`."""
    return matrix_from_rows(*[each * b for each in a])


@builtin
def cw_mul(a: Vector | Matrix, b: Vector | Matrix) -> Any:
    """The products of corresponding components of two vectors or matrices."""
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    return elementwise(mul, a, b)


@builtin
def cw_div(a: Vector | Matrix, b: Vector | Matrix) -> Any:
    """The quotients of corresponding components of two vectors or matrices."""
    assert type(a) is type(b), f"needs two values of one type, not {a} and {b}"
    return elementwise(div, a, b)


@helper
def _position_of_extreme(a: Any, is_largest: Static[bool]) -> Any:
    best, position = a[0], uint32(0)
    for k in range(1, len(a)):
        wins = (a[k] > best if is_largest else a[k] < best) | ((best != best) & (a[k] == a[k]))
        best, position = where(wins, a[k], best), where(wins, uint32(k), position)
    return position


@builtin
def argmin(a: Vector) -> uint32:
    """The index of the first smallest component. NaN is ignored unless there is nothing else."""
    return _position_of_extreme(a, False)


@builtin
def argmax(a: Vector) -> uint32:
    """The index of the first largest component. NaN is ignored unless there is nothing else."""
    return _position_of_extreme(a, True)


@builtin
def transpose(a: Matrix) -> Any:
    """The matrix whose columns are the rows of `a`."""
    return matrix_from_cols(*a)


@builtin
def diag(vec: Vector) -> Any:
    """The square matrix with `vec` on its diagonal and zeros elsewhere."""
    size = len(vec)
    return matrix(*[vec[k // size] if k % (size + 1) == 0 else 0 for k in range(size * size)], shape=(size, size))


@builtin
def get_diag(mat: Matrix) -> Any:
    """The diagonal of a square matrix, as a vector."""
    assert len(mat) == len(mat[0]), f"needs a square matrix, not {mat}"
    return vector(*[mat[k, k] for k in range(len(mat))], length=len(mat))


@builtin
def trace(a: Matrix) -> Any:
    """The sum of the diagonal of a square matrix."""
    return narrow(total(components(wide(get_diag(a)))), a)
