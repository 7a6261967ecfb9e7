"""The same kernels on Treadle and on Warp give the same forward results."""

import itertools

import numpy as np
import pytest

import treadle

warp = pytest.importorskip("warp")

COUNT = 96
SEQUENCES = [(i, j, k) for i, j, k in itertools.product(range(3), repeat=3) if i != j != k]


def _inputs():
    """Random values, after a few that are zero, singular, tied or not of unit length."""
    rng = np.random.default_rng(0)
    v, q = rng.normal(size=(2, COUNT, 3)), rng.normal(size=(2, COUNT, 4))
    q[:, 8:] /= np.linalg.norm(q[:, 8:], axis=2, keepdims=True)
    m = rng.uniform(-1, 1, (COUNT, 4, 4)) + np.eye(4) * rng.choice([-3, 3], (COUNT, 4, 1))
    v[0, 0], v[0, 1], v[1, 2] = 0, 2, 3 * v[0, 2]
    q[0, 1], q[0, 2], q[1, 3], q[0, 4] = [0, 0, 0, 1], [0, 0, 0, -1], -q[0, 3], [0, 1, 0, 0]
    m[0], m[1], m[2] = 0, 1, np.diag([-1, -1, 1, 1])
    return {"v": v[0], "w": v[1], "p": q[0], "q": q[1], "m": m, "axes": np.resize(SEQUENCES, (COUNT, 3))}


def _run(wp, define):
    """`define` gives a kernel, and the element type and number of columns of each of its outputs."""
    types = {"v": wp.vec3, "w": wp.vec3, "p": wp.quat, "q": wp.quat, "m": wp.mat44, "axes": wp.vec3i}

    @wp.struct
    class Inputs:
        v: wp.array[wp.vec3]
        w: wp.array[wp.vec3]
        p: wp.array[wp.quat]
        q: wp.array[wp.quat]
        m: wp.array[wp.mat44]
        axes: wp.array[wp.vec3i]

    inputs = Inputs()
    for name, rows in _inputs().items():
        rows = rows.astype(np.int32 if name == "axes" else np.float32)
        setattr(inputs, name, wp.array(rows, dtype=types[name], device="cpu"))
    kernel, columns = define(wp, Inputs)
    outputs = [wp.zeros((COUNT, count), dtype=dtype, device="cpu") for dtype, count in columns]
    wp.launch(kernel, COUNT, [inputs, *outputs], device="cpu")
    return [output.numpy() for output in outputs]


def vectors_and_matrices(wp, Inputs):
    @wp.kernel(enable_backward=False, module="unique")
    def kernel(
        given: Inputs, x: wp.array2d[float], u: wp.array2d[wp.vec3], a: wp.array2d[wp.mat33], b: wp.array2d[wp.mat44]
    ):
        n = wp.tid()
        v, w, m4 = given.v[n], given.w[n], given.m[n]
        m = m4[:3, :3]
        x[n, 0] = wp.dot(v, w)
        x[n, 1] = wp.length(v)
        x[n, 2] = wp.length_sq(v)
        x[n, 3] = wp.ddot(m, wp.transpose(m))
        x[n, 4] = float(wp.argmin(v))
        x[n, 5] = float(wp.argmax(v))
        x[n, 6] = wp.trace(m4)
        x[n, 7] = wp.determinant(m4[:2, :2])
        x[n, 8] = wp.determinant(m)
        x[n, 9] = wp.determinant(m4)
        x[n, 10] = wp.norm_l1(v)
        x[n, 11] = wp.norm_l2(v)
        x[n, 12] = wp.norm_huber(v, 1.5)
        x[n, 13] = wp.norm_pseudo_huber(v, w[0])
        x[n, 14] = wp.inverse(m4[:2, :2])[0, 1]
        u[n, 0] = wp.cross(v, w)
        u[n, 1] = wp.normalize(v)
        u[n, 2] = wp.smooth_normalize(v)
        u[n, 3] = wp.cw_mul(v, w)
        u[n, 4] = wp.cw_div(v, w)
        u[n, 5] = wp.get_diag(m)
        u[n, 6] = m * v
        u[n, 7] = v * m
        a[n, 0] = wp.outer(v, w)
        a[n, 1] = wp.skew(v) @ m
        a[n, 2] = wp.diag(v)
        a[n, 3] = wp.inverse(m)
        a[n, 4] = wp.inverse_approx(m)
        b[n, 0] = wp.inverse(m4)

    return kernel, [(float, 15), (wp.vec3, 8), (wp.mat33, 5), (wp.mat44, 1)]


def quaternions(wp, Inputs):
    @wp.kernel(enable_backward=False, module="unique")
    def kernel(
        given: Inputs, x: wp.array2d[float], u: wp.array2d[wp.vec3], r: wp.array2d[wp.quat], a: wp.array2d[wp.mat33]
    ):
        n = wp.tid()
        v, w, p, q, axes = given.v[n], given.w[n], given.p[n], given.q[n], given.axes[n]
        axis, angle = wp.quat_to_axis_angle(p)
        x[n, 0] = angle
        x[n, 1] = wp.quat_twist_angle(w, p)
        x[n, 2] = wp.quat_twist_angle_signed(w, p)
        u[n, 0] = axis
        u[n, 1] = wp.quat_rotate(p, v)
        u[n, 2] = wp.quat_rotate_inv(p, v)
        u[n, 3] = wp.quat_to_rpy(p)
        u[n, 4] = wp.quat_to_euler(p, axes[0], axes[1], axes[2])
        r[n, 0] = p * q
        r[n, 1] = wp.normalize(wp.quaternion(v, v[0]))
        r[n, 2] = wp.quat_inverse(p) * wp.quat_identity()
        r[n, 3] = wp.quat_from_axis_angle(v, w[0])
        r[n, 4] = wp.quat_from_matrix(wp.quat_to_matrix(p))
        r[n, 5] = wp.quat_from_matrix(given.m[n])
        r[n, 6] = wp.quat_rpy(v[0], v[1], v[2])
        r[n, 7] = wp.quat_from_euler(v, axes[0], axes[1], axes[2])
        r[n, 8] = wp.quat_slerp(p, q, w[0])
        r[n, 9] = wp.quat_between_vectors(v, w)
        r[n, 10] = wp.quat_twist(w, p)
        a[n, 0] = wp.quat_to_matrix(p)

    return kernel, [(float, 3), (wp.vec3, 5), (wp.quat, 11), (wp.mat33, 1)]


def transforms(wp, Inputs):
    @wp.kernel(enable_backward=False, module="unique")
    def kernel(
        given: Inputs,
        u: wp.array2d[wp.vec3],
        t: wp.array2d[wp.transform],
        b: wp.array2d[wp.mat44],
        s: wp.array2d[wp.spatial_vector],
    ):
        n = wp.tid()
        v, w, m = given.v[n], given.w[n], given.m[n]
        first, second = wp.transform(v, given.p[n]), wp.transform_identity()
        wp.transform_set_translation(second, w)
        wp.transform_set_rotation(second, given.q[n])
        position, rotation, scale = wp.transform_decompose(m)
        twist, wrench = wp.spatial_vector(v, w), wp.spatial_vector(w=wp.get_diag(m[:3, :3]), v=v)
        u[n, 0] = wp.transform_point(first, w)
        u[n, 1] = wp.transform_vector(first, w)
        u[n, 2] = wp.transform_point(m, w)
        u[n, 3] = wp.transform_vector(m, w)
        u[n, 4] = scale
        u[n, 5] = wp.velocity_at_point(twist, position)
        u[n, 6] = wp.spatial_top(twist) - wp.spatial_bottom(twist) * wp.spatial_dot(twist, wrench)
        t[n, 0] = first * second
        t[n, 1] = wp.transform_multiply(second, first)
        t[n, 2] = wp.transform_inverse(first)
        t[n, 3] = wp.transform_from_matrix(m)
        t[n, 4] = wp.transform(position, rotation)
        b[n, 0] = wp.transform_to_matrix(first)
        b[n, 1] = wp.transform_compose(wp.transform_get_translation(first), wp.transform_get_rotation(first), w)
        s[n, 0] = wp.spatial_cross(twist, wrench)
        s[n, 1] = wp.spatial_cross_dual(twist, wrench)
        s[n, 2] = wp.transform_twist(first, twist)
        s[n, 3] = wp.transform_wrench(first, wrench)
        s[n, 4] = wp.spatial_adjoint(m[:3, :3], m[1:, 1:]) * twist

    return kernel, [(wp.vec3, 7), (wp.transform, 5), (wp.mat44, 2), (wp.spatial_vector, 5)]


def decompositions(wp, Inputs):
    """Only what is unique: vectors may change sign, and eigenvalues may come in any order."""

    @wp.kernel(enable_backward=False, module="unique")
    def kernel(given: Inputs, u: wp.array2d[wp.vec3], a: wp.array2d[wp.mat33], c: wp.array2d[wp.mat22]):
        n = wp.tid()
        m = given.m[wp.max(n, 3)][:3, :3]
        U, sigma, V = wp.svd3(m)
        U2, sigma2, V2 = wp.svd2(m[:2, :2])
        Q, R = wp.qr3(m)
        axes, d = wp.eig3(m + wp.transpose(m))
        u[n, 0] = sigma
        u[n, 1] = wp.vec3(wp.determinant(U), wp.determinant(V), wp.determinant(axes))
        u[n, 2] = wp.vec3(sigma2[0], sigma2[1], wp.determinant(V2))
        u[n, 3] = wp.vec3(wp.min(d), wp.max(d), d[0] + d[1] + d[2])
        a[n, 0] = U * wp.diag(wp.sign(sigma)) * wp.transpose(V)
        a[n, 1] = Q
        a[n, 2] = R
        c[n, 0] = U2 * wp.transpose(V2)

    return kernel, [(wp.vec3, 4), (wp.mat33, 3), (wp.mat22, 1)]


@pytest.mark.parametrize(
    ("define", "tolerance"),
    [(vectors_and_matrices, 5e-6), (quaternions, 1e-5), (transforms, 1e-5), (decompositions, 1e-3)],
)
def test_beside_warp(define, tolerance):
    for number, (ours, theirs) in enumerate(zip(_run(treadle, define), _run(warp, define), strict=True)):
        for column in range(ours.shape[1]):
            message = f"output {number}, column {column}"
            np.testing.assert_allclose(ours[:, column], theirs[:, column], tolerance, tolerance, False, message)
