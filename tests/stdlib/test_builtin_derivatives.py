"""The derivatives of every built-in, in both modes and to second order.

The oracles are finite differences of the float64 built-ins, whose values have their own tests, and mpmath.
"""

import math

import mpmath
import numpy as np
import pytest
from derivative_tables import COLUMNS, Table, difference, names_in, size_of
from expression_kernels import ROWS, epsilon, rounded, type_name
from scipy.spatial.transform import Rotation

import treadle as tr

# For each function of one scalar: mpmath's, and arguments at which a careless formula loses digits or range.
UNARY = {
    "exp": (mpmath.exp, [-80, -1e-9, 3, 80]),
    "log": (mpmath.log, [1e-15, 1, 1e15]),
    "log2": (lambda x: mpmath.log(x, 2), [1e-15, 1, 1e15]),
    "log10": (mpmath.log10, [1e-15, 1, 1e15]),
    "sinh": (mpmath.sinh, [-80, 0, 1e-9, 2]),
    "cosh": (mpmath.cosh, [-80, 0, 1e-9, 2]),
    "tanh": (mpmath.tanh, [-15, -4, 0, 1e-9, 9]),
    "sin": (mpmath.sin, [-1e6, 0, math.pi / 2, 3]),
    "cos": (mpmath.cos, [-1e6, 0, 1e-9, math.pi]),
    "tan": (mpmath.tan, [-1e6, 0, 1.57]),
    "asin": (mpmath.asin, [-1 + 2**-20, 0, 0.5, 0.999]),
    "acos": (mpmath.acos, [-1 + 2**-20, 0, 0.5, 0.999]),
    "atan": (mpmath.atan, [-1e9, 0, 1, 30]),
    "erf": (mpmath.erf, [-5, 0, 1, 3]),
    "erfc": (mpmath.erfc, [-3, 0, 1, 5]),
    "erfinv": (mpmath.erfinv, [-0.999, 0, 0.5, 1 - 2**-20]),
    "erfcinv": (lambda x: mpmath.erfinv(1 - x), [1e-9, 0.5, 1, 1.999]),
    "sqrt": (mpmath.sqrt, [1e-15, 2, 1e15]),
    "cbrt": (lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), [-8, 1e-15, 1e15]),
}
SVD2 = "U2, s2, V2 = svd2(m2); U2 * transpose(V2), dot(s2, s2), U2, s2, V2"
SVD3 = "U, s, V = svd3(m); U * transpose(V), dot(s, s), U, s, V"
# These have rules, or points that need care, and are tested in every float type.
RULED = [
    *(f"{name}(x)" for name in UNARY),
    *("x ** y", "x ** 2.0", "x % y", "atan2(y, x)", "abs(x)", "min(x, y)", "max(x, y)", "clamp(x, y, z)"),
    *("length(u)", "normalize(u)", "normalize(q)", "inverse(m2)", "lerp(x, y, z)"),
]
FACTORED = [SVD2, SVD3, "qr3(m)", "eig3(m)", "quat_slerp(p, q, x)"]
PLAIN = [
    "add(u, v), sub(u, v), mul(u, x), div(u, x), neg(u), pos(u), div_approx(x, u)",
    "mod(x, y), floordiv(x, y), pow(x, 3.0), pow(x, -1.0), pow(x, 0.5)",
    "floor(x), ceil(x), trunc(x), rint(x), round(x), frac(x), sign(x), step(x), nonzero(x)",
    "copysign(x, -y), degrees(x), radians(x), smoothstep(-x, y + 1.0, z), where(x < y, x, z)",
    "min(u), max(u), min(u, v), abs(u - v), lerp(u, v, x)",
    "dot(u, v), cross(u, v), outer(u, v), skew(u), cw_mul(u, v), cw_div(u, v)",
    "ddot(m, n), trace(m), get_diag(m), diag(m[0]), transpose(m), m * n",
    "m * u, u * m, matrix_from_rows(u, u * x), matrix_from_cols(u, u * x), vector(u, x), matrix(x, shape=(2, 2))",
    "length_sq(u), norm_l1(u), norm_l2(u), norm_huber(u, x), norm_huber(u, x + 2.0)",
    "norm_pseudo_huber(u, x), smooth_normalize(u, x)",
    "determinant(m), inverse_approx(m)",
    "determinant(m4), inverse(m4)",
    "p * q, quat_inverse(q), quat_to_matrix(q), quat_rotate(q, u), quat_rotate_inv(q, u)",
    "quat_from_axis_angle(u, x), quaternion(u, x)",
    "quat_to_axis_angle(q)",
    "quat_from_matrix(m), quat_from_matrix(-m)",
    "quat_between_vectors(u, v)",
    "quat_twist(u, q), quat_twist_angle(u, q), quat_twist_angle_signed(u, q)",
    "quat_rpy(x, y, z), quat_from_euler(vector(x, y, z), 2, 0, 1)",
    "quat_to_rpy(q * 0.5), quat_to_euler(q, 0, 1, 2)",
    "transform_multiply(frame, pose), transform_inverse(frame), transform_to_matrix(frame)",
    "transform_point(frame, u), transform_vector(frame, u), transform_get_translation(frame)",
    "transform_set_translation(frame, u * x); transform_set_rotation(frame, q); transform_get_rotation(frame), frame",
    "transform_compose(u, q, v), transformation(u, q)",
    "transform_decompose(m4), transform_from_matrix(m4)",
    "spatial_top(twist), spatial_bottom(twist), spatial_dot(twist, wrench), velocity_at_point(twist, u)",
    "spatial_cross(twist, wrench), spatial_cross_dual(twist, wrench)",
    "spatial_adjoint(m, n)",
    "transform_twist(frame, twist), transform_wrench(frame, twist)",
]
FLOAT32_ONLY = [
    "state = rand_init(1); randf(state, x, y) * z + x * randn(state) * float(poisson(state, floor(y) + 3.0))",
    "noise(uint32(3), x)",
    "pnoise(uint32(3), xy, 2, 3)",
    "curlnoise(uint32(3), xy * 0.5, 2, 1.0 + x, y)",
]
WITHOUT_DERIVATIVE = {
    *("argmax", "argmin", "bit_count", "isfinite", "isinf", "isnan", "len", "lower_bound", "sample_cdf", "unot"),
    *("bit_and", "bit_or", "bit_xor", "invert", "lshift", "rshift", "cast", "block_dim", "tid"),
    *("expect_eq", "expect_near", "expect_neq", "print", "printf", "rand_init", "randi", "randu"),
    *("identity", "quat_identity", "transform_identity"),
}

DOUBLES = [Table(tr.float64, expressions) for expressions in (RULED, FACTORED, PLAIN)]
SINGLES = [Table(tr.float32, expressions) for expressions in (RULED, FACTORED, FLOAT32_ONLY)]
HALVES = [Table(scalar, [*RULED, SVD2]) for scalar in (tr.float16, tr.bfloat16)]


def table_of(expression, scalar=tr.float64):
    return next(t for t in DOUBLES + SINGLES + HALVES if t.scalar is scalar and expression in t.expressions)


@pytest.fixture(autouse=True)
def one_lane():
    """It compiles fastest. Random programs compare the widths."""
    tr.config.simd_width = 1


def samples(expression, scalar=tr.float64):
    """Points inside every domain, whose matrices are well conditioned, then directions and weights."""
    rng, size = np.random.default_rng(7), size_of(expression)
    points = rng.uniform(0.2, 0.8, (ROWS, size))
    for name, rank in ("m2", 2), ("m", 3), ("m4", 4):
        if name in names_in(expression):  # A matrix always comes first.
            points[:, : rank * rank] += np.diag(np.arange(1.0, rank + 1)).ravel()
    return [rounded(rows, scalar) for rows in (points, *(rng.uniform(-1, 1, (ROWS, n)) for n in (size, COLUMNS)))]


def assert_near(actual, expected, tolerance):
    """Measured against the largest number of each row, or 1 if that is more."""
    size = np.abs(expected).max(axis=-1, keepdims=True, initial=1)
    np.testing.assert_allclose(actual / size, expected / size, 0, tolerance, equal_nan=False)


def check_by_differences(table, expression, points, directions, weights, step, tolerance):
    def slopes(along):
        return difference(lambda at: table.values(expression, at), points, along, step)

    assert_near(table.tangents(expression, points, directions), slopes(directions), tolerance)
    gradients = np.transpose([(slopes(axis) * weights).sum(axis=1) for axis in np.eye(points.shape[1])])
    assert_near(table.gradients(expression, points, weights), gradients, tolerance)
    curvatures = difference(lambda at: table.gradients(expression, at, weights), points, directions, step)
    assert_near(table.second(expression, points, directions, weights), curvatures, tolerance)


def check_jacobian(expression, point, expected, scalar=tr.float64):
    """Results that `expected` leaves out at the end are not checked."""
    expected = np.reshape(expected, (-1, len(point)))
    for jacobian in table_of(expression, scalar).jacobians(expression, point):
        np.testing.assert_allclose(jacobian[: len(expected)], expected, 8 * epsilon(scalar), equal_nan=False)


def test_every_built_in_is_covered():
    built_ins = {name: each.__module__ for name, each in vars(tr).items() if isinstance(each, tr.Function)}
    # Atomics work on memory, and samplers take no floats.
    in_scope = {name for name, module in built_ins.items() if module.startswith("treadle.stdlib.")}
    in_scope -= {name for name, module in built_ins.items() if module.endswith((".atomics", ".sampling"))}
    covered = {name for table in DOUBLES + SINGLES for each in table.expressions for name in names_in(each)}
    assert in_scope - covered - WITHOUT_DERIVATIVE == set()


@pytest.mark.parametrize("expression", RULED + FACTORED + PLAIN)
def test_float64_matches_finite_differences(expression):
    check_by_differences(table_of(expression), expression, *samples(expression), 1e-5, 1e-8)


@pytest.mark.parametrize("expression", FLOAT32_ONLY)
def test_noise_and_random_numbers_match_finite_differences(expression):
    check_by_differences(SINGLES[-1], expression, *samples(expression, tr.float32), 2**-8, 1e-3)


@pytest.mark.parametrize("table", SINGLES[:2] + HALVES, ids=lambda table: type_name(table.scalar))
def test_narrow_floats_match_float64(table):
    """Half floats get the derivative in float32, rounded once. Only the SVD's expression has several steps."""
    for expression in table.expressions:
        points, directions, weights = samples(expression, table.scalar)
        ulps = 64 if table.scalar is tr.float32 else 8 if expression == SVD2 else 0.51
        for mode, seeds in (Table.tangents, directions), (Table.gradients, weights):
            expected = mode(table_of(expression), expression, points, seeds)
            assert_near(mode(table, expression, points, seeds), expected, ulps * epsilon(table.scalar))


@pytest.mark.parametrize("scalar", [tr.float32, tr.float64], ids=type_name)
@pytest.mark.parametrize("name", UNARY)
def test_scalar_functions_keep_their_digits(name, scalar):
    (function, arguments), expression = UNARY[name], f"{name}(x)"
    table, points, ones = (
        table_of(expression, scalar),
        rounded(arguments, scalar)[:, None],
        np.ones((len(arguments), 1)),
    )
    with mpmath.workdps(120):
        first, second = ([[float(mpmath.diff(function, x, n, h=1e-40))] for (x,) in points] for n in (1, 2))
    close = {"rtol": 64 * epsilon(scalar), "atol": 1e-37, "equal_nan": False}
    np.testing.assert_allclose(table.tangents(expression, points, ones)[:, :1], first, **close)
    np.testing.assert_allclose(table.gradients(expression, points, ones), first, **close)
    np.testing.assert_allclose(table.second(expression, points, ones, ones), second, **close)


KINKS = [
    ("length(u)", [0, 0, 0], [0, 0, 0]),
    ("normalize(u)", [0, 0, 0], np.zeros(9)),
    ("normalize(q)", [0, 0, 0, 0], np.zeros(16)),
    ("atan2(y, x)", [0, 0], [0, 0]),
    ("abs(x)", [0.0], [1]),
    ("abs(x)", [-0.0], [1]),
    ("clamp(x, y, z)", [1, 1, 2], [1, 0, 0]),
    ("clamp(x, y, z)", [2, 1, 2], [1, 0, 0]),
    ("clamp(x, y, z)", [0, 1, 2], [0, 1, 0]),
    ("clamp(x, y, z)", [3, 1, 2], [0, 0, 1]),
    ("min(x, y)", [1, 1], [0, 1]),
    ("max(x, y)", [1, 1], [0, 1]),
    ("min(x, y)", [1, math.nan], [1, 0]),
    ("max(x, y)", [math.nan, 1], [0, 1]),
    *((f"{name}(x)", [x], [0]) for name in ("asin", "acos") for x in (-2, -1, 1, 2)),
    ("tanh(x)", [1000], [0]),
    ("inverse(m2)", [1, 2, 2, 4], np.zeros(16)),
    ("x % y", [-7.5, 2], [1, 3]),
    ("x % y", [7.5, -2], [1, 3]),
    ("x % y", [3, math.inf], [1, 0]),
    ("x ** 2.0", [0], [0]),
    ("x ** 2.0", [-3], [-6]),
    ("x ** y", [0, 0], [0, 0]),
    ("x ** y", [0, 1], [1, 0]),
    ("x ** y", [0, 2], [0, 0]),
    ("x ** y", [0, 2.5], [0, 0]),
    ("x ** y", [2, 0], [0, math.log(2)]),
    ("x ** y", [2, 2], [4, 4 * math.log(2)]),
    ("x ** y", [-2, 3], [12, 0]),
    ("x ** y", [-2, 5], [80, 0]),
    ("x ** y", [-2, -2], [0.25, 0]),
]


@pytest.mark.parametrize("scalar", [tr.float16, tr.bfloat16, tr.float32, tr.float64], ids=type_name)
def test_kinks_and_edges(scalar):
    for expression, point, expected in KINKS:
        check_jacobian(expression, point, expected, scalar)
    for expression, point in ("sqrt(x)", [0]), ("cbrt(x)", [0]), ("log(x)", [0]), ("x ** y", [0, 0.5]):
        assert table_of(expression, scalar).gradients(expression, [point], [[1]])[0, 0] == math.inf


def test_second_derivatives_at_kinks_are_finite():
    for expression, point, _ in KINKS:
        if np.isfinite(point).all():
            ones = np.ones((1, COLUMNS))
            second = table_of(expression).second(expression, [point], ones[:, : len(point)], ones)
            assert np.isfinite(second).all(), (expression, point)


def test_results_beyond_the_range_of_squares_and_powers():
    for size in 2.0**-100, 2.0**100:
        check_jacobian("atan2(y, x)", [3 * size, 4 * size], [0.16 / size, -0.12 / size], tr.float32)
    check_jacobian("x ** y", [2.0**-100, 1.5], [1.5 * 2.0**-50, 0], tr.float32)
    check_jacobian("x % y", [1, 0.1], [1, -9])  # 1 / 0.1 rounds up to 10


TURN = Rotation.from_rotvec([0.3, -0.5, 0.8]).as_matrix()
REPEATED = [np.eye(3), TURN, 3 * TURN, TURN @ np.diag([2, 2, 0.5]) @ TURN, TURN @ np.diag([1 + 1e-7, 1, 1 - 1e-12])]


@pytest.mark.parametrize("scalar, tolerance", [(tr.float32, 1e-5), (tr.float64, 1e-7)], ids=["float32", "float64"])
@pytest.mark.parametrize("matrix", [*REPEATED, np.eye(2), np.array([[0.6, -0.8], [0.8, 0.6]]), np.diag([2.0, 1, 0])])
def test_the_polar_rotation_at_repeated_singular_values(matrix, scalar, tolerance):
    def by_numpy(points):
        u, sigma, vt = np.linalg.svd(points.reshape(-1, *matrix.shape))
        u[:, :, -1] *= np.linalg.det(u @ vt)[:, None]
        return np.c_[(u @ vt).reshape(len(u), -1), (sigma**2).sum(axis=1)]

    expression, point = SVD2 if len(matrix) == 2 else SVD3, matrix.ravel()
    expected = difference(by_numpy, point, np.eye(point.size), 1e-4).T
    for jacobian in table_of(expression, scalar).jacobians(expression, point):
        assert_near(jacobian[: len(expected)], expected, tolerance)


@pytest.mark.parametrize("scalar", [tr.float32, tr.float64], ids=type_name)
@pytest.mark.parametrize("expression", [SVD3, "qr3(m)", "eig3(m)"])
def test_factors_of_degenerate_matrices_have_moderate_derivatives(expression, scalar):
    for matrix in (
        np.zeros(9),
        np.eye(3),
        np.diag([1, 1, -1]),
        TURN @ TURN.T,
        np.ones(9),
        np.outer([1, 2, 3], [0, 1, 3]),
    ):
        for jacobian in table_of(expression, scalar).jacobians(expression, np.ravel(matrix)):
            assert np.abs(jacobian).max() < 20


@pytest.mark.parametrize("angle", [0, 1e-12, 1e-4, 3e-4, 2 * math.pi])
def test_slerp_between_equal_rotations(angle):
    expression, start = "quat_slerp(p, q, x)", Rotation.from_matrix(TURN)
    points, directions, weights = samples(expression)
    points[:, :8] = np.r_[start.as_quat(), (start * Rotation.from_rotvec([0, angle, 0])).as_quat()]
    check_by_differences(table_of(expression), expression, points, directions, weights, 1e-3, 1e-8)


def test_singular_rotations_have_finite_derivatives():
    half = math.sqrt(0.5)
    for start, point in [
        ("quat_to_axis_angle", [0, 0, 0, 1]),
        ("quat_to_axis_angle", [0, 1, 0, 0]),
        ("quat_between_vectors", [1, 0, 0, -1, 0, 0]),
        ("quat_between_vectors", [0, 0, 0, 1, 0, 0]),
        ("quat_twist", [1, 0, 0, 0, 1, 0, 0]),
        ("quat_to_rpy", [0, half, 0, half]),
        ("quat_to_rpy", [0, 2 * half, 0, 2 * half]),
        ("length_sq", [0, 0, 0, 1]),
        ("transform_decompose", np.zeros(16)),
    ]:
        expression = next(each for each in PLAIN if each.startswith(start))
        assert np.isfinite(table_of(expression).jacobians(expression, point)).all(), (start, point)
