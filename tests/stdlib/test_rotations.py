"""Quaternions, Euler angles, transforms and spatial vectors, against SciPy's rotations."""

import itertools

import numpy as np
import pytest
from expression_kernels import (
    FLOATS,
    ROWS,
    check,
    check_same_everywhere,
    epsilon,
    evaluate,
    indices,
    quats,
    rounded,
    transforms,
    type_name,
)
from scipy.spatial.transform import Rotation

import treadle as tr

pytestmark = pytest.mark.usefixtures("any_device")

SEQUENCES = [(i, j, k) for i, j, k in itertools.product(range(3), repeat=3) if i != j != k]


def _unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def _random(seed, scalar):
    """Makers of vectors and of unit vectors."""
    rng = np.random.default_rng(seed)
    return (
        lambda *shape: rounded(rng.uniform(-1, 1, (ROWS, *shape)), scalar),
        lambda size: rounded(_unit(rng.normal(size=(ROWS, size))), scalar),
    )


def _check_rotations(scalar, inputs, expected):
    """Rounding takes a unit quaternion off the unit sphere, which SciPy corrects and the built-ins do not."""
    got = evaluate(scalar, inputs, expected)
    for expression, want in expected.items():
        tolerance = (12 if scalar in (tr.float32, tr.float64) else 4) * epsilon(scalar)
        np.testing.assert_allclose(got[expression].astype(float), want, tolerance, tolerance, err_msg=expression)


def _skew(v):
    return np.cross(np.eye(3), v[:, None])


def _apply(m, v):
    return np.einsum("nij,nj->ni", m, v)


def _signed_as_from_matrix(rotation):
    """`w` is positive for up to a third of a turn, and beyond that the largest component is."""
    q = rotation.as_quat()
    leader = np.where(rotation.magnitude() <= 2 * np.pi / 3, 3, np.abs(q[:, :3]).argmax(1))
    return q * np.sign(q[np.arange(len(q)), leader])[:, None]


def quaternions(scalar):
    numbers, units = _random(1, scalar)
    a, b, v, w, axis, angle, t = units(4), units(4), numbers(3), numbers(3), units(3), 4 * numbers(), abs(numbers())
    first, second = Rotation.from_quat(a), Rotation.from_quat(b)
    m = rounded(first.as_matrix(), scalar)
    m4 = numbers(4, 4)
    m4[:, :3, :3] = m
    twist = 2 * np.arctan2((a[:, :3] * axis).sum(1), a[:, 3])
    normal = np.cross(v, w)
    between = _unit(normal) * np.arctan2(np.linalg.norm(normal, axis=1), (v * w).sum(1))[:, None]
    inputs = {"a": quats(a), "b": quats(b), "v": v, "w": w, "axis": axis, "angle": angle, "t": t, "m": m, "m4": m4}
    return inputs, {
        "quat_identity(dtype=T)": quats(np.tile([0.0, 0, 0, 1], (ROWS, 1))),
        "a * b": quats((first * second).as_quat()),
        "dot(a, b)": (a * b).sum(1),
        "quat_inverse(a)": quats(a * [-1, -1, -1, 1]),
        "quat_rotate(a, v)": first.apply(v),
        "quat_rotate_inv(a, v)": first.apply(v, inverse=True),
        "quat_from_axis_angle(axis, angle)": quats(Rotation.from_rotvec(_unit(axis) * angle[:, None]).as_quat()),
        "quat_to_axis_angle(a)[0]": _unit(first.as_rotvec()),
        "quat_to_axis_angle(a)[1]": first.magnitude(),
        "quat_to_matrix(a)": first.as_matrix(),
        "quat_from_matrix(m)": quats(_signed_as_from_matrix(first)),
        "quat_from_matrix(m4)": quats(_signed_as_from_matrix(first)),
        "quat_slerp(a, b, t)": quats(
            (first * Rotation.from_rotvec((first.inv() * second).as_rotvec() * t[:, None])).as_quat()
        ),
        "quat_between_vectors(v, w)": quats(Rotation.from_rotvec(between).as_quat()),
        "quat_twist(axis, a)": quats(Rotation.from_rotvec(_unit(axis) * twist[:, None]).as_quat()),
        "quat_twist_angle_signed(axis, a)": twist,
        "quat_twist_angle(axis, a)": abs(twist),
    }


def euler_angles(scalar):
    e = _random(2, scalar)[0](3) * [2, 1, 2]
    q = Rotation.from_euler("xyz", e).as_quat()
    return {"e": e, "q": quats(q)}, {
        "quat_rpy(e[0], e[1], e[2])": quats(q),
        "quat_from_euler(e, 0, 1, 2)": quats(q),
        "quat_to_rpy(q)": e,
        "quat_to_euler(q, 0, 1, 2)": e,
    }


def _homogeneous(linear, p):
    m = np.tile(np.eye(4), (ROWS, 1, 1))
    m[:, :3, :3], m[:, :3, 3] = linear, p
    return m


def rigid_transforms(scalar):
    numbers, units = _random(3, scalar)
    p, q, r, s, v, any4 = numbers(3), units(4), numbers(3), units(4), numbers(3), numbers(4, 4)
    scale = rounded(1.25 + 0.5 * numbers(3), scalar)
    first, second = Rotation.from_quat(q), Rotation.from_quat(s)
    rigid, scaled = _homogeneous(first.as_matrix(), p), _homogeneous(first.as_matrix() * scale[:, None], p)
    both = transforms(np.hstack([(rigid @ _homogeneous(second.as_matrix(), r))[:, :3, 3], (first * second).as_quat()]))
    inputs = {"a": transforms(np.hstack([p, q])), "b": transforms(np.hstack([r, s])), "v": v, "scale": scale}
    return inputs | {"rigid": rigid, "scaled": scaled, "any4": any4}, {
        "transform_identity(dtype=T)": transforms(np.tile([0.0, 0, 0, 0, 0, 0, 1], (ROWS, 1))),
        "transform_get_translation(a)": p,
        "transform_get_rotation(a)": quats(q),
        "a * b": both,
        "transform_multiply(a, b)": both,
        "transform_inverse(a)": transforms(np.hstack([np.linalg.inv(rigid)[:, :3, 3], q * [-1, -1, -1, 1]])),
        "transform_point(a, v)": first.apply(v) + p,
        "transform_vector(a, v)": first.apply(v),
        "transform_point(any4, v)": _apply(any4, np.c_[v, np.ones(ROWS)])[:, :3],
        "transform_vector(any4, v)": _apply(any4, np.c_[v, np.zeros(ROWS)])[:, :3],
        "transform_to_matrix(a)": rigid,
        "transform_from_matrix(rigid)": transforms(np.hstack([p, _signed_as_from_matrix(first)])),
        "transform_compose(a.p, a.q, scale)": scaled,
        "transform_decompose(scaled)[0]": p,
        "transform_decompose(scaled)[1]": quats(_signed_as_from_matrix(first)),
        "transform_decompose(scaled)[2]": scale,
    }


def spatial_vectors(scalar):
    numbers, units = _random(4, scalar)
    a, b, p, q, r, s = numbers(6), numbers(6), numbers(3), units(4), numbers(3, 3), numbers(3, 3)
    nothing, turn = np.zeros((ROWS, 3, 3)), Rotation.from_quat(q).as_matrix()
    carried = np.block([[_skew(a[:, :3]), nothing], [_skew(a[:, 3:]), _skew(a[:, :3])]])
    adjoint = np.block([[turn, nothing], [_skew(p) @ turn, turn]])
    return {"a": a, "b": b, "t": transforms(np.hstack([p, q])), "r": r, "s": s}, {
        "spatial_top(a)": a[:, :3],
        "spatial_bottom(a)": a[:, 3:],
        "spatial_dot(a, b)": (a * b).sum(1),
        "spatial_cross(a, b)": _apply(carried, b),
        "spatial_cross_dual(a, b)": _apply(-carried.swapaxes(1, 2), b),
        "spatial_adjoint(r, s)": np.block([[r, nothing], [s, r]]),
        "transform_twist(t, a)": _apply(adjoint, a),
        "transform_wrench(t, a)": _apply(np.linalg.inv(adjoint).swapaxes(1, 2), a),
        "velocity_at_point(a, t.p)": a[:, 3:] + np.cross(a[:, :3], p),
    }


TABLES = [quaternions, euler_angles, rigid_transforms, spatial_vectors]


@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
@pytest.mark.parametrize("table", TABLES)
def test_against_scipy(table, scalar):
    _check_rotations(scalar, *table(scalar))


@pytest.mark.parametrize("table", TABLES)
def test_same_results_everywhere(table):
    check_same_everywhere(tr.float32, *table(tr.float32))


def _letters(sequence):
    return "".join("xyz"[axis] for axis in sequence)


def _axes(count):
    return dict(zip("ijk", map(indices, np.repeat(np.int32(SEQUENCES), count, axis=0).T), strict=True))


def test_quat_from_euler_in_every_sequence():
    e = np.random.default_rng(5).uniform(-3, 3, (len(SEQUENCES), 5, 3))
    q = [Rotation.from_euler(_letters(axes), e[n][:, axes]).as_quat() for n, axes in enumerate(SEQUENCES)]
    check(tr.float64, {"e": np.vstack(e), **_axes(5)}, {"quat_from_euler(e, i, j, k)": quats(np.vstack(q))}, ulps=4)


@pytest.mark.parametrize("scalar", [tr.float32, tr.float64], ids=type_name)
def test_quat_to_euler_in_every_sequence_and_in_gimbal_lock(scalar):
    middles = np.array([0, np.pi, 1e-9, 1e-4, np.pi - 1e-4, 0.3, 1.5, 2.9])
    rng, rotations = np.random.default_rng(6), []
    for i, j, k in SEQUENCES:
        angles = rng.uniform(-3, 3, (len(middles), 3))
        angles[:, 1] = middles - (i != k) * np.pi / 2
        rotations.append(Rotation.from_euler(_letters((i, j, k)), angles))
    q = np.vstack([each.as_quat() for each in rotations])
    (got,) = evaluate(scalar, {"q": quats(q), **_axes(len(middles))}, {"quat_to_euler(q, i, j, k)": q[:, :3]}).values()
    for (i, j, k), rotation, e in zip(SEQUENCES, rotations, np.split(got, len(SEQUENCES)), strict=True):
        angles = e[:, [i, j, 3 - i - j]]
        assert (Rotation.from_euler(_letters((i, j, k)), angles) * rotation.inv()).magnitude().max() < 16 * epsilon(
            scalar
        )
        np.testing.assert_allclose(angles[:, 1], middles - (i != k) * np.pi / 2, 0, 8 * epsilon(scalar))
        assert not angles[:2, 0].any()


@pytest.mark.parametrize("axes", [(0, 0, 1), (0, 1, 1), (0, 1, 3), (-1, 1, 2)])
def test_bad_euler_axes_raise(axes):
    for function, value in ((tr.quat_from_euler, tr.vec3()), (tr.quat_to_euler, tr.quat_identity())):
        with pytest.raises(ValueError, match=f"Euler axes .* not {axes[0]}, {axes[1]}, {axes[2]}"):
            function(value, *axes)


@pytest.mark.parametrize("scalar", [tr.float32, tr.float64], ids=type_name)
def test_quat_between_opposite_and_nearly_opposite_vectors(scalar):
    rng = np.random.default_rng(7)
    a = rounded(np.vstack([np.eye(3), rng.normal(size=(400, 3))]), scalar)
    offsets = np.r_[np.zeros(100), np.geomspace(1e-18, 1, 303)]
    b = rounded(-3 * a + offsets[:, None] * rng.normal(size=a.shape), scalar)
    (q,) = evaluate(scalar, {"a": a, "b": b}, {"quat_between_vectors(a, b)": quats(np.zeros((1, 4)))}).values()
    np.testing.assert_allclose(Rotation.from_quat(q).apply(_unit(a)), _unit(b), 0, 8 * epsilon(scalar))


def test_degenerate_rotations():
    identity = tr.quat_identity()
    assert type(identity) is tr.quatf and type(tr.transform_identity()) is tr.transformf
    assert tr.quat_to_axis_angle(identity) == ([0, 0, 0], 0)
    assert tr.quat_slerp(identity, -identity, 0.3) == identity
    assert tr.quat_between_vectors(tr.vec3(), tr.vec3(1, 2, 3)) == identity
    assert tr.quat_twist(tr.vec3(1, 0, 0), tr.quat(0, 1, 0, 0)) == identity
    assert tr.quat_from_matrix(tr.mat33(-1, 0, 0, 0, 1, 0, 0, 0, -1)) == [0, 1, 0, 0]
    assert tr.transform_decompose(tr.diag(tr.vec4(1, 0, 3, 1))) == ([0, 0, 0], identity, [1, 0, 3])


def test_quat_to_axis_angle_sets_variables():
    @tr.func
    def rotation_vector(q: tr.quatd):
        axis = tr.vec3d()
        angle = 0.0
        tr.quat_to_axis_angle(q, axis, angle)
        return axis * angle

    rotation = Rotation.from_rotvec([0.1, -0.2, 0.3])
    np.testing.assert_allclose(rotation_vector(tr.quatd(rotation.as_quat())), rotation.as_rotvec(), 1e-15)


def test_setters_change_variables_array_elements_and_python_values():
    @tr.kernel
    def move(frames: tr.array[tr.transform]):
        local = frames[0]
        tr.transform_set_translation(local, tr.vec3(1, 2, 3))
        frames[0] = local
        tr.transform_set_rotation(frames[1], tr.quat(4, 5, 6, 7))

    frames = tr.array(np.full((2, 7), 9, np.float32), dtype=tr.transform)
    tr.launch(move, 1, [frames])
    assert frames.numpy().tolist() == [[1, 2, 3, 9, 9, 9, 9], [9, 9, 9, 4, 5, 6, 7]]

    frame = tr.transformh()
    tr.transform_set_translation(frame, tr.vec3h(1, 2, 3))
    tr.transform_set_rotation(frame, tr.quath(4, 5, 6, 7))
    assert frame == [1, 2, 3, 4, 5, 6, 7]


def test_constructors_take_their_parts_by_position_or_name():
    def parts(a: tr.vec3, b: tr.vec3):
        return (
            tr.spatial_vector(a, b),
            tr.spatial_vector(v=b, w=a),
            tr.spatial_vector(1, 2, 3, vx=4, vy=5, vz=6),
            tr.quaternion(ijk=a, real=b.x),
            tr.quaternion(x=a.x, y=a.y, z=a.z, w=4),
            tr.quaternion(quat=tr.quat(a, real=4), dtype=tr.float64),
        )

    for function in (parts, tr.func(parts)):
        assert function(tr.vec3(1, 2, 3), tr.vec3(4, 5, 6)) == ([1, 2, 3, 4, 5, 6],) * 3 + ([1, 2, 3, 4],) * 3


def test_transform_expand():
    assert tr.transform_expand(np.arange(7.0)) == tr.transform(tr.vec3(0, 1, 2), tr.quat(3, 4, 5, 6))
    with pytest.raises(ValueError, match="needs 7 numbers, not 8"):
        tr.transform_expand(range(8))
