"""Factorisations of small matrices, by plane rotations.

A matrix is held as a tuple of its columns or rows, so that a rotation mixes two vectors. The Jacobi iterations are
run-time loops that end when a thread's matrix has converged. Derivatives do not go through them: they follow from
the factors, each orthogonal one of which changes by itself times an antisymmetric matrix, its *spin*.
"""

from typing import Any

from treadle.stdlib.constants import INF
from treadle.stdlib.constructors import identity, matrix, matrix_from_cols, matrix_from_rows, vector
from treadle.stdlib.floats import bits_of, format_of, row_for
from treadle.stdlib.language import cast, where
from treadle.stdlib.linalg import dot, get_diag, transpose
from treadle.stdlib.norms import length, length_sq
from treadle.stdlib.precision import epsilon, narrow, wide
from treadle.stdlib.scalar import abs, clamp, copysign, max, sqrt
from treadle.stdlib.toolkit import (
    FloatMatrix22,
    FloatMatrix33,
    FloatVector2,
    FloatVector3,
    builtin,
    components,
    derivative,
    helper,
    ref,
    scalar_type,
)

# Convergence is quadratic, and five sweeps are enough in practice. This limit ends matrices that are not finite.
_MAX_SWEEPS = 10
# Values whose relative gap is below this count as repeated. Dividing by it would leave too few digits in a derivative.
_REPEATED = (2.0**-14, 2.0**-30)
_PAIRS = ((0, 1), (0, 2), (1, 2))


@helper
def _balanced(m: Any) -> tuple[Any, Any]:
    """`m` with its largest component near 1, so that squares stay in range, and the power of two that undoes this."""
    largest = scalar_type(m)(0)
    for each in components(m):
        largest = where(abs(each) > largest, abs(each), largest)
    tiny = format_of(largest).smallest_normal
    exponent_bits = bits_of(clamp(largest, tiny, 1.0 / tiny)) & bits_of(type(largest)(INF))
    unit = cast(exponent_bits, type(largest))
    return m * (1.0 / unit), unit


@helper
def _identity_rows(m: Any) -> Any:
    return (*identity(len(m), scalar_type(m)),)


@helper
def _turned(turn: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Two scalars or vectors, mixed by the rotation whose cosine and sine are `turn`."""
    return a * turn.x + b * turn.y, b * turn.x - a * turn.y


@helper
def _jacobi_turn(aa: Any, ab: Any, bb: Any) -> tuple[Any, Any]:
    """The smallest rotation that makes the symmetric [[aa, ab], [ab, bb]] diagonal, and its tangent."""
    gap = 0.5 * (aa - bb)
    radius = sqrt(gap * gap + ab * ab + format_of(gap).smallest_normal)  # so that 0 / 0 is no rotation
    tangent = ab / (gap + copysign(radius, gap))
    cosine = 1.0 / sqrt(1.0 + tangent * tangent)
    return vector(cosine, tangent * cosine), tangent


@helper
def _givens_turn(a: Any, b: Any) -> Any:
    """The rotation that makes `b` zero and leaves `a` not negative."""
    larger = where(abs(a) > abs(b), abs(a), abs(b))
    direction = where((a == 0.0) & (b == 0.0), vector(type(a)(1), 0), vector(a, b) / larger)
    return direction / length(direction)


@helper
def _spin(above: Any) -> Any:
    """The antisymmetric 2x2 or 3x3 matrix with these entries above its diagonal."""
    if len(above) == 1:
        return matrix(0, above[0], -above[0], 0, shape=(2, 2))
    xy, xz, yz = above
    return matrix(0, xy, xz, -xy, 0, yz, -xz, -yz, 0, shape=(3, 3))


@helper
def _over_gap(a: Any, b: Any, values: Any) -> Any:
    """`1 / (a - b)` for two of the `values`, or 0 if they are repeated: their axes are then free, and need not turn."""
    noise = row_for(a, _REPEATED) * abs(a) + 4.0 * epsilon(a) * max(abs(values)) + format_of(a).smallest_normal
    return where(abs(a - b) <= noise, 0.0, 1.0 / (a - b))


@helper
def _triangularised(m: Any) -> tuple[Any, Any]:
    r0, r1, r2 = m
    q0, q1, q2 = _identity_rows(m)
    turn = _givens_turn(r0.x, r1.x)
    (r0, r1), (q0, q1) = _turned(turn, r0, r1), _turned(turn, q0, q1)
    turn = _givens_turn(r0.x, r2.x)
    (r0, r2), (q0, q2) = _turned(turn, r0, r2), _turned(turn, q0, q2)
    turn = _givens_turn(r1.y, r2.y)
    (r1, r2), (q1, q2) = _turned(turn, r1, r2), _turned(turn, q1, q2)
    return matrix_from_cols(q0, q1, q2), matrix_from_rows(r0, vector(0, r1[1:]), vector(0, 0, r2.z))


@helper
def _qr3(given: Any) -> tuple[Any, Any]:
    m, unit = _balanced(given)
    rotation, triangle = _triangularised(m)
    return rotation, triangle * unit


@derivative(_qr3)
def _(given: Any, result: Any, change: Any) -> Any:
    """The spin is what keeps the triangle's lower part zero. A column that depends on those before it sets none."""
    q, r = result
    p = transpose(q) * change
    tiny = format_of(r[0, 0]).smallest_normal
    first = where(r[0, 0] <= tiny, 0.0, -1.0 / r[0, 0])
    second = where(r[1, 1] <= 4.0 * epsilon(r) * abs(r[0, 1]) + tiny, 0.0, -1.0 / r[1, 1])
    xy, xz = p[1, 0] * first, p[2, 0] * first
    spin = _spin((xy, xz, (p[2, 1] + xz * r[0, 1]) * second))
    rest = p - spin * r
    return q * spin, matrix_from_rows(rest[0], vector(0, rest[1, 1:]), vector(0, 0, rest[2, 2]))


@builtin
def qr3(A: FloatMatrix33, Q: ref[FloatMatrix33 | None] = None, R: ref[FloatMatrix33 | None] = None) -> Any:
    """`(Q, R)` with `A == Q * R`; or, given variables for both, it sets them.

    `Q` is a rotation. `R` is upper triangular, and only the last entry of its diagonal can be negative.
    """
    assert (Q is None) == (R is None), "needs both `Q` and `R`, or neither"
    factors = [narrow(factor, A) for factor in _qr3(wide(A))]
    if Q is None:
        return factors
    Q, R = factors
    return None


# The singular value decomposition rotates the columns of A * V until they are orthogonal, and so are U * diag(sigma).
# Unlike the eigenvectors of transpose(A) * A, this keeps small singular values accurate. Below, a column is a pair:
# one of A * V, and the same one of V.


@helper
def _columns(m: Any) -> Any:
    axes = _identity_rows(m)
    return [(m[:, k], axes[k]) for k in range(len(m))]


@helper
def _are_orthogonal(a: Any, b: Any) -> Any:
    """To within rounding. Columns that are only rounding errors themselves need not be."""
    overlap, gap = dot(a[0], b[0]), epsilon(a[0])
    return overlap * overlap <= 4.0 * gap * gap * (length_sq(a[0]) + gap) * (length_sq(b[0]) + gap)


@helper
def _orthogonalised(a: Any, b: Any) -> tuple[Any, Any]:
    turn, _ = _jacobi_turn(length_sq(a[0]), dot(a[0], b[0]), length_sq(b[0]))
    images, axes = _turned(turn, a[0], b[0]), _turned(turn, a[1], b[1])
    return (images[0], axes[0]), (images[1], axes[1])


@helper
def _longer_first(a: Any, b: Any) -> tuple[Any, Any]:
    """They change places by a quarter turn, so that V stays a rotation."""
    swap = length_sq(a[0]) < length_sq(b[0])
    return [where(swap, b[k], a[k]) for k in range(2)], [where(swap, -a[k], b[k]) for k in range(2)]


@helper
def _no_larger(x: Any, limit: Any) -> Any:
    """Rounding can put equal singular values out of order."""
    return where(abs(x) > abs(limit), copysign(limit, x), x)


@helper
def _svd_tangents(factors: Any, change: Any) -> Any:
    """U and V turn together, which repeated values leave free, and apart, which is all that `U * transpose(V)` sees."""
    u, sigma, v = factors
    p = transpose(u) * (change * v)
    pairs = _PAIRS[: 1 if len(sigma) == 2 else 3]
    together = _spin([(p[i, j] + p[j, i]) * (0.5 * _over_gap(sigma[j], sigma[i], sigma)) for i, j in pairs])
    apart = _spin([(p[i, j] - p[j, i]) * (0.5 * _over_gap(sigma[j], -sigma[i], sigma)) for i, j in pairs])
    return u * (together + apart), get_diag(p), v * (together - apart)


@helper
def _svd2(given: Any) -> Any:
    m, unit = _balanced(given)
    a, b = _longer_first(*_orthogonalised(*_columns(m)))
    u0 = _givens_turn(*a[0])
    u1 = vector(-u0.y, u0.x)
    first, second = dot(u0, a[0]), dot(u1, b[0])
    sigma = vector(first, abs(_no_larger(second, first)))
    return matrix_from_cols(u0, where(second < 0.0, -u1, u1)), sigma * unit, matrix_from_cols(a[1], b[1])


@derivative(_svd2)
def _(given: Any, result: Any, change: Any) -> Any:
    return _svd_tangents(result, change)


@builtin
def svd2(
    A: FloatMatrix22,
    U: ref[FloatMatrix22 | None] = None,
    sigma: ref[FloatVector2 | None] = None,
    V: ref[FloatMatrix22 | None] = None,
) -> Any:
    """`(U, sigma, V)` with `A == U * diag(sigma) * transpose(V)`; or, given variables for all three, it sets them.

    `sigma` is in descending order and not negative. `V` is a rotation, and so is `U` unless `A` mirrors.
    """
    assert (U is None) == (sigma is None) == (V is None), "needs all of `U`, `sigma` and `V`, or none"
    factors = [narrow(factor, A) for factor in _svd2(wide(A))]
    if U is None:
        return factors
    U, sigma, V = factors
    return None


@helper
def _svd3(given: Any) -> Any:
    m, unit = _balanced(given)
    a, b, c = _columns(m)
    sweeps = 0
    while (sweeps < _MAX_SWEEPS) & ~(_are_orthogonal(a, b) & _are_orthogonal(a, c) & _are_orthogonal(b, c)):
        a, b = _orthogonalised(a, b)
        a, c = _orthogonalised(a, c)
        b, c = _orthogonalised(b, c)
        sweeps += 1
    a, b = _longer_first(a, b)
    a, c = _longer_first(a, c)
    b, c = _longer_first(b, c)
    # Normalising the columns would not give a rotation where some are zero.
    u, r = _triangularised(matrix_from_cols(a[0], b[0], c[0]))
    second = _no_larger(r[1, 1], r[0, 0])
    return u, vector(r[0, 0], second, _no_larger(r[2, 2], second)) * unit, matrix_from_cols(a[1], b[1], c[1])


@derivative(_svd3)
def _(given: Any, result: Any, change: Any) -> Any:
    return _svd_tangents(result, change)


@builtin
def svd3(
    A: FloatMatrix33,
    U: ref[FloatMatrix33 | None] = None,
    sigma: ref[FloatVector3 | None] = None,
    V: ref[FloatMatrix33 | None] = None,
) -> Any:
    """`(U, sigma, V)` with `A == U * diag(sigma) * transpose(V)`; or, given variables for all three, it sets them.

    `U` and `V` are rotations. `sigma` descends in magnitude, and its last component is negative if `A` mirrors.
    """
    assert (U is None) == (sigma is None) == (V is None), "needs all of `U`, `sigma` and `V`, or none"
    factors = [narrow(factor, A) for factor in _svd3(wide(A))]
    if U is None:
        return factors
    U, sigma, V = factors
    return None


@helper
def _decoupled(aa: Any, ab: Any, bb: Any, ac: Any, bc: Any, a: Any, b: Any) -> Any:
    """Its arguments, after rotating the axes `a` and `b` of a symmetric matrix so that their entry `ab` is zero."""
    ab = where(abs(ab) < epsilon(ab) * epsilon(ab), 0, ab)  # subnormal numbers are slow
    turn, tangent = _jacobi_turn(aa, ab, bb)
    return aa + tangent * ab, type(ab)(0), bb - tangent * ab, *_turned(turn, ac, bc), *_turned(turn, a, b)


@helper
def _eig3(given: Any) -> Any:
    m, unit = _balanced(given)
    aa, bb, cc = get_diag(m)
    ab, ac, bc = [0.5 * (m[i, j] + m[j, i]) for i, j in _PAIRS]
    a, b, c = _identity_rows(m)
    sweeps = 0
    while (sweeps < _MAX_SWEEPS) & ~(abs(ab) + abs(ac) + abs(bc) <= 0.25 * epsilon(aa)):
        aa, ab, bb, ac, bc, a, b = _decoupled(aa, ab, bb, ac, bc, a, b)
        aa, ac, cc, ab, bc, a, c = _decoupled(aa, ac, cc, ab, bc, a, c)
        bb, bc, cc, ab, ac, b, c = _decoupled(bb, bc, cc, ab, ac, b, c)
        sweeps += 1
    return matrix_from_cols(a, b, c), vector(aa, bb, cc) * unit


@derivative(_eig3)
def _(given: Any, result: Any, change: Any) -> Any:
    q, d = result
    p = transpose(q) * (change * q)
    return q * _spin([(p[i, j] + p[j, i]) * (0.5 * _over_gap(d[j], d[i], d)) for i, j in _PAIRS]), get_diag(p)


@builtin
def eig3(A: FloatMatrix33, Q: ref[FloatMatrix33 | None] = None, d: ref[FloatVector3 | None] = None) -> Any:
    """`(Q, d)` with `A == Q * diag(d) * transpose(Q)`; or, given variables for both, it sets them.

    Only the symmetric part of `A` counts. `Q` is a rotation. The eigenvalues `d` are not sorted.
    """
    assert (Q is None) == (d is None), "needs both `Q` and `d`, or neither"
    factors = [narrow(factor, A) for factor in _eig3(wide(A))]
    if Q is None:
        return factors
    Q, d = factors
    return None
