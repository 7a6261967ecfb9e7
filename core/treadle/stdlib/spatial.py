"""Spatial vectors, with the angular part first: twists, which are velocities, and wrenches, which are forces."""

from typing import Any

from treadle.stdlib.constructors import matrix_from_rows, vector
from treadle.stdlib.linalg import cross, dot
from treadle.stdlib.precision import narrow, wide
from treadle.stdlib.quaternions import quat_rotate
from treadle.stdlib.toolkit import FloatMatrix33, FloatVector3, FloatVector6, Transformation, builtin


@builtin
def spatial_top(svec: FloatVector6) -> Any:
    """The angular part of a spatial vector: its first three components."""
    return svec[:3]


@builtin
def spatial_bottom(svec: FloatVector6) -> Any:
    """The linear part of a spatial vector: its last three components."""
    return svec[3:]


@builtin
def spatial_dot(a: FloatVector6, b: FloatVector6) -> Any:
    """The dot product of two spatial vectors; for a twist and a wrench, the power."""
    return dot(a, b)


@builtin
def spatial_cross(a: FloatVector6, b: FloatVector6) -> Any:
    """The rate of change of the twist `b` when it is carried along by the twist `a`."""
    x, y = wide(a), wide(b)
    return narrow(vector(cross(x[:3], y[:3]), cross(x[3:], y[:3]) + cross(x[:3], y[3:])), a)


@builtin
def spatial_cross_dual(a: FloatVector6, b: FloatVector6) -> Any:
    """The rate of change of the wrench `b` when it is carried along by the twist `a`."""
    x, y = wide(a), wide(b)
    return narrow(vector(cross(x[:3], y[:3]) + cross(x[3:], y[3:]), cross(x[:3], y[3:])), a)


@builtin
def spatial_adjoint(r: FloatMatrix33, s: FloatMatrix33) -> Any:
    """The 6x6 matrix with the blocks `[[r, 0], [s, r]]`."""
    return matrix_from_rows(*[vector(row, 0, 0, 0) for row in r], *[vector(s[k], r[k]) for k in range(3)])


@builtin
def transform_twist(t: Transformation, x: FloatVector6) -> Any:
    """A twist in the frame that `t` maps to."""
    frame, twist = wide(t), wide(x)
    angular = quat_rotate(frame.q, twist[:3])
    return narrow(vector(angular, quat_rotate(frame.q, twist[3:]) + cross(frame.p, angular)), x)


@builtin
def transform_wrench(t: Transformation, x: FloatVector6) -> Any:
    """A wrench in the frame that `t` maps to."""
    frame, wrench = wide(t), wide(x)
    force = quat_rotate(frame.q, wrench[3:])
    return narrow(vector(quat_rotate(frame.q, wrench[:3]) + cross(frame.p, force), force), x)


@builtin
def velocity_at_point(qd: FloatVector6, r: FloatVector3) -> Any:
    """The velocity of the point `r` of a body that moves with the twist `qd`."""
    twist = wide(qd)
    return narrow(twist[3:] + cross(twist[:3], wide(r)), r)
