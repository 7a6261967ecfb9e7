"""Rotations as quaternions, which are stored as x, y, z, w."""

from typing import Any

from treadle.stdlib.constructors import matrix, quaternion, vector
from treadle.stdlib.language import where
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.norms import length, length_sq, normalize
from treadle.stdlib.precision import epsilon, narrow, wide
from treadle.stdlib.scalar import abs, sign, sqrt
from treadle.stdlib.toolkit import Float, FloatMatrix, FloatVector3, Quaternion, builtin, helper, ref
from treadle.stdlib.trigonometry import atan2, cos, sin


@builtin
def quat_identity(dtype: type = float) -> Any:
    """The quaternion (0, 0, 0, 1), which rotates by nothing."""
    return quaternion(0, 0, 0, 1, dtype=dtype)


@builtin
def quat_inverse(quat: Quaternion) -> Any:
    """The conjugate, which is the inverse of a unit quaternion."""
    return quaternion(-quat[:3], quat.w)


@builtin
def quat_rotate(quat: Quaternion, vec: FloatVector3) -> Any:
    """`vec` rotated by a unit quaternion."""
    q, v = wide(quat), wide(vec)
    axis, twice_w = q[:3], 2.0 * q.w
    return narrow(v * (twice_w * q.w - 1.0) + axis * (2.0 * dot(axis, v)) + cross(axis, v) * twice_w, vec)


@builtin
def quat_rotate_inv(quat: Quaternion, vec: FloatVector3) -> Any:
    """`vec` rotated by the inverse of a unit quaternion."""
    return quat_rotate(quat_inverse(quat), vec)


@builtin
def quat_from_axis_angle(axis: FloatVector3, angle: Float) -> Any:
    """The right-handed rotation by `angle` radians about a unit vector."""
    half = 0.5 * wide(angle)
    return narrow(quaternion(wide(axis) * sin(half), cos(half)), axis)


@builtin
def quat_to_axis_angle(quat: Quaternion, axis: ref[FloatVector3 | None] = None, angle: ref[Float | None] = None) -> Any:
    """`(axis, angle)` of a rotation, with the angle from 0 to pi; or, given variables for both, it sets them.

    The axis is a unit vector, or zero if the angle is.
    """
    assert (axis is None) == (angle is None), "needs both `axis` and `angle`, or neither"
    q = wide(quat)
    direction = narrow(normalize(q[:3]) * sign(q.w), quat)
    turn = narrow(2.0 * atan2(length(q[:3]), abs(q.w)), quat)
    if axis is None:
        return direction, turn
    axis, angle = direction, turn
    return None


@builtin
def quat_to_matrix(quat: Quaternion) -> Any:
    """The 3x3 matrix `m` of a unit quaternion, such that `m * v` is `quat_rotate(quat, v)`."""
    x, y, z, w = wide(quat)
    shared = w * w - 0.5
    half = matrix(
        x * x + shared, x * y - z * w, x * z + y * w,
        x * y + z * w, y * y + shared, y * z - x * w,
        x * z - y * w, y * z + x * w, z * z + shared,
        shape=(3, 3),
    )  # fmt: skip
    return narrow(2.0 * half, quat)


@builtin
def quat_from_matrix(mat: FloatMatrix) -> Any:
    """The unit quaternion of a 3x3 rotation matrix, or of the top left block of a 4x4 matrix."""
    assert len(mat) == len(mat[0]) and len(mat) in (3, 4), f"needs a 3x3 or 4x4 matrix, not {mat}"
    m = wide(mat)
    # Each candidate is the result times four times one of its components. One that is far from zero is taken.
    xx, yy, zz = m[0, 0], m[1, 1], m[2, 2]
    xy, xz, yz = m[1, 0] + m[0, 1], m[2, 0] + m[0, 2], m[2, 1] + m[1, 2]
    xw, yw, zw = m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]
    q = where(yy > xx, quaternion(xy, yy - zz - xx + 1.0, yz, yw), quaternion(xx - yy - zz + 1.0, xy, xz, xw))
    q = where((zz > xx) & (zz > yy), quaternion(xz, yz, zz - xx - yy + 1.0, zw), q)
    q = where(xx + yy + zz >= 0.0, quaternion(xw, yw, zw, xx + yy + zz + 1.0), q)
    return narrow(normalize(q), mat)


@helper
def _share_of_turn(q: Any, t: Any) -> Any:
    axis, angle = quat_to_axis_angle(q)
    # The axis has no derivative where the turn is nothing, but this series in the tangent of the half angle has.
    slope = q[:3] / q.w
    square = length_sq(slope)
    series = quaternion(slope * (t * (1.0 - square * (2.0 + t * t) * (1.0 / 6.0))), 1.0 - 0.5 * t * t * square)
    is_slight = square * (1.0 + t * t) < sqrt(epsilon(t))
    return where(is_slight, series, quat_from_axis_angle(axis, angle * t))


@builtin
def quat_slerp(a: Quaternion, b: Quaternion, t: Float) -> Any:
    """The rotation at the share `t` of the shorter arc from `a` to `b`."""
    start = wide(a)
    return narrow(start * _share_of_turn(quat_inverse(start) * wide(b), wide(t)), a)


@helper
def _perpendicular(v: Any) -> Any:
    return where(abs(v.x) > abs(v.z), vector(-v.y, v.x, 0), vector(0, -v.z, v.y))


@builtin
def quat_between_vectors(a: FloatVector3, b: FloatVector3) -> Any:
    """The smallest rotation from the direction of `a` to that of `b`; for opposite ones, a half turn."""
    start, end = normalize(wide(a)), normalize(wide(b))
    # Unlike 1 + dot(start, end), the sum keeps its accuracy where the directions are nearly opposite.
    middle = start + end
    axis = cross(start, middle)
    are_opposite = (dot(start, end) < 0.0) & (length_sq(axis) <= epsilon(axis) * epsilon(axis))
    q = where(are_opposite, quaternion(_perpendicular(start), 0), quaternion(axis, 0.5 * length_sq(middle)))
    return narrow(normalize(q), a)


@builtin
def quat_twist(axis: FloatVector3, q: Quaternion) -> Any:
    """The rotation about a unit vector that is left of `q` without its swing about a perpendicular axis."""
    direction, whole = wide(axis), wide(q)
    return narrow(normalize(quaternion(direction * dot(direction, whole[:3]), whole.w)), q)


@builtin
def quat_twist_angle_signed(axis: FloatVector3, q: Quaternion) -> Any:
    """The right-handed angle of `quat_twist(axis, q)`. It is beyond -pi to pi if `q.w` is negative."""
    whole = wide(q)
    return narrow(2.0 * atan2(dot(wide(axis), whole[:3]), whole.w), q)


@builtin
def quat_twist_angle(axis: FloatVector3, q: Quaternion) -> Any:
    """The absolute value of `quat_twist_angle_signed(axis, q)`."""
    return abs(quat_twist_angle_signed(axis, q))
