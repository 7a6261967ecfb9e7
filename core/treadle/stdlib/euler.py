"""Euler angles. They are in radians, and are applied in order about fixed axes."""

from typing import Any

from treadle.stdlib.constants import HALF_PI
from treadle.stdlib.constructors import quaternion, vector
from treadle.stdlib.language import where
from treadle.stdlib.norms import length
from treadle.stdlib.precision import epsilon, narrow, wide
from treadle.stdlib.toolkit import Float, FloatVector3, Quaternion, builtin, fault_unless, helper
from treadle.stdlib.trigonometry import asin, atan2, cos, sin


@builtin
def quat_rpy(roll: Float, pitch: Float, yaw: Float) -> Any:
    """The rotation by `roll` about x, then `pitch` about y, then `yaw` about z. The axes stay fixed."""
    halves = [0.5 * wide(angle) for angle in (roll, pitch, yaw)]
    sx, sy, sz = [sin(half) for half in halves]
    cx, cy, cz = [cos(half) for half in halves]
    x, y, z, w = sx * cy, cx * sy, -(sx * sy), cx * cy
    return narrow(quaternion(cz * x - sz * y, cz * y + sz * x, cz * z + sz * w, cz * w - sz * z), roll)


@builtin
def quat_to_rpy(q: Quaternion) -> Any:
    """The roll, pitch and yaw of a unit quaternion. For a pitch near a right angle, use `quat_to_euler(q, 0, 1, 2)`."""
    x, y, z, w = wide(q)
    roll = atan2(2.0 * (w * x + y * z), 1.0 - 2.0 * (x * x + y * y))
    yaw = atan2(2.0 * (w * z + x * y), 1.0 - 2.0 * (y * y + z * z))
    return narrow(vector(roll, asin(2.0 * (w * y - z * x)), yaw), q)


@helper
def _check_axes(i: int, j: int, k: int) -> None:
    holds = (i != j) & (j != k)
    for axis in (i, j, k):
        holds &= (axis >= 0) & (axis <= 2)
    fault_unless(
        holds, ValueError, "Euler axes are 0, 1 or 2, and none is used twice in a row, not %d, %d, %d", i, j, k
    )


@helper
def _about(axis: int, angle: Any) -> Any:
    sine = sin(0.5 * angle)
    return quaternion(*[where(axis == each, sine, 0) for each in range(3)], cos(0.5 * angle))


@builtin
def quat_from_euler(e: FloatVector3, i: int, j: int, k: int) -> Any:
    """The rotation by `e[i]` about axis `i`, then `e[j]` about `j`, then `e[k]` about `k`. The axes stay fixed."""
    _check_axes(i, j, k)
    angles = wide(e)
    return narrow(_about(k, angles[k]) * _about(j, angles[j]) * _about(i, angles[i]), e)


@builtin
def quat_to_euler(q: Quaternion, i: int, j: int, k: int) -> Any:
    """The angles about the fixed axes `i`, `j` and `k`, in that order, that make up `q`. Each is at its axis's index.

    If `k` is `i`, the third angle is at the index that is left. The second angle is from -pi/2 to pi/2, or from 0 to
    pi if `k` is `i`. The others are from -2 pi to 2 pi, and the first is 0 in gimbal lock.
    """
    _check_axes(i, j, k)
    r, other = wide(q), 3 - i - j
    handedness = where((j == i + 1) | (j == i - 2), type(r.w)(1), -1)
    # For the axes i, j, i, these pairs point at half the sum and half the difference of the outer angles.
    u, v = vector(r.w, r[i]), vector(r[j], r[other] * handedness)
    # Three different axes come to the same after a quarter turn about j.
    u, v = where(i == k, u, vector(u.x - v.x, u.y + v.y)), where(i == k, v, vector(v.x + u.x, v.y - u.y))
    half_sum, half_difference = atan2(u.y, u.x), atan2(v.y, v.x)
    # In gimbal lock, one pair is only rounding errors.
    noise = 4.0 * epsilon(r)
    half_difference = where(length(v) <= noise * length(u), half_sum, half_difference)
    half_sum = where(length(u) <= noise * length(v), half_difference, half_sum)
    second, third = 2.0 * atan2(length(v), length(u)), half_sum + half_difference

    angles = vector(half_sum - half_difference, length=3)
    angles[j] = where(i == k, second, second - HALF_PI)
    angles[other] = where(i == k, third, third * handedness)
    return narrow(angles, q)
