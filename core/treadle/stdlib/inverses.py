"""Determinants and inverses of small matrices, by cofactors."""

from typing import Any

from treadle.stdlib.constructors import matrix_from_cols, vector
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.precision import narrow, unrounded, wide
from treadle.stdlib.scalar import abs
from treadle.stdlib.toolkit import FloatMatrix, builtin, derivative, helper


@helper
def _cofactors_of_row(partner: Any, c: Any, d: Any) -> Any:
    """The cofactors of the first row of the 4x4 matrix whose other rows are these."""
    xy, xz, xw, yz, yw, zw = [c[i] * d[j] - c[j] * d[i] for i, j in ((0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3))]
    x, y, z, w = partner
    return vector(
        y * zw - z * yw + w * yz, z * xw - x * zw - w * xz, x * yw - y * xw + w * xy, y * xz - x * yz - z * xy
    )


@helper
def _working_copy(a: Any) -> Any:
    assert len(a) == len(a[0]) and 2 <= len(a) <= 4, f"needs a 2x2, 3x3 or 4x4 matrix, not {a}"
    return wide(a)


@helper
def _cofactors(m: Any) -> Any:
    """The cofactors of each row, as a tuple of vectors."""
    if len(m) == 2:
        return vector(m[1, 1], -m[1, 0]), vector(-m[0, 1], m[0, 0])
    if len(m) == 3:
        return cross(m[1], m[2]), cross(m[2], m[0]), cross(m[0], m[1])
    a, b, c, d = m
    return (
        _cofactors_of_row(b, c, d),
        -_cofactors_of_row(a, c, d),
        _cofactors_of_row(d, a, b),
        -_cofactors_of_row(c, a, b),
    )


@builtin
def determinant(a: FloatMatrix) -> Any:
    """The determinant of a 2x2, 3x3 or 4x4 matrix."""
    m = _working_copy(a)
    return narrow(dot(m[0], _cofactors(m)[0]), a)


@builtin
def inverse(a: FloatMatrix) -> Any:
    """The inverse of a 2x2, 3x3 or 4x4 matrix, or zeros if its determinant is zero."""
    m = _working_copy(a)
    cofactors = _cofactors(m)
    volume = dot(m[0], cofactors[0])
    return narrow(where(abs(volume) > 0.0, matrix_from_cols(*cofactors) * (1.0 / volume), type(m)(0)), a)


@derivative(inverse)
def _(a: Any, result: Any, da: Any) -> Any:
    m = unrounded(result, inverse, a)
    return narrow(-(m * wide(da) * m), a)


@builtin
def inverse_approx(a: FloatMatrix) -> Any:
    """`inverse(a)`. It allows an approximate result, but is the same on the CPU."""
    return inverse(a)
