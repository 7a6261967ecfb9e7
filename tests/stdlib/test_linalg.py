import numpy as np
import pytest
from expression_kernels import (
    FLOATS,
    INTEGERS,
    ROWS,
    check,
    check_same_everywhere,
    indices,
    quats,
    rounded,
    type_name,
)
from scipy import special

import treadle as tr

pytestmark = pytest.mark.usefixtures("any_device")

NAN, INF = np.nan, np.inf


def _numbers(rng, scalar, *shape):
    """Integers span their type, so that results wrap."""
    if scalar in FLOATS:
        return rounded(rng.uniform(0.1, 1, (ROWS, *shape)) * rng.choice([-1, 1], (ROWS, *shape)), scalar)
    dtype = tr.dtype_to_numpy(scalar)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (ROWS, *shape), dtype) | 1


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def algebra(scalar, rows=5, columns=2):
    rng = np.random.default_rng(1)
    shapes = {"a": (3,), "b": (3,), "u": (rows,), "v": (rows,), "w": (columns,)}
    shapes |= {"m": (rows, columns), "n": (rows, columns), "k": (columns, 3), "s": (rows, rows)}
    inputs = {name: _numbers(rng, scalar, *shape) for name, shape in shapes.items()}
    a, b, u, v, w, m, n, k, s = inputs.values()
    return inputs, {
        "dot(u, v)": np.einsum("ni,ni->n", u, v),
        "length_sq(u)": np.einsum("ni,ni->n", u, u),
        "ddot(m, n)": np.einsum("nij,nij->n", m, n),
        "cross(a, b)": np.cross(a, b),
        "skew(a)": np.cross(np.eye(3, dtype=a.dtype), a[:, None]),
        "outer(u, w)": np.einsum("ni,nj->nij", u, w),
        "cw_mul(u, v)": u * v,
        "cw_mul(m, n)": m * n,
        "cw_div(u, v)": _quotient(u, v),
        "cw_div(m, n)": _quotient(m, n),
        "argmin(u)": indices(u.argmin(1).astype(np.uint32)),
        "argmax(u)": indices(u.argmax(1).astype(np.uint32)),
        "transpose(m)": m.swapaxes(1, 2),
        "diag(u)": u[:, None] * np.eye(rows, dtype=u.dtype),
        "get_diag(s)": np.einsum("nii->ni", s),
        "trace(s)": np.einsum("nii->n", s),
        "m * w": np.einsum("nij,nj->ni", m, w),
        "u * m": np.einsum("ni,nij->nj", u, m),
        "m * k": m @ k,
        "m @ w": np.einsum("nij,nj->ni", m, w),
        "mul(m, k)": m @ k,
    }


@pytest.mark.parametrize("scalar", FLOATS + INTEGERS, ids=type_name)
def test_algebra(scalar):
    check(scalar, *algebra(scalar), ulps=3)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 7), (7, 1), (4, 4)])
def test_algebra_at_other_sizes(rows, columns):
    check(tr.float64, *algebra(tr.float64, rows, columns), ulps=3)


def norms(scalar, size=5):
    rng = np.random.default_rng(2)
    v, q, delta = _numbers(rng, scalar, size), _numbers(rng, scalar, 4), rounded(rng.uniform(0.5, 2, ROWS), scalar)
    length = np.linalg.norm(v, axis=1)
    return {"v": v, "q": quats(q), "delta": delta}, {
        "length(v)": length,
        "length(q)": np.linalg.norm(q, axis=1),
        "length_sq(q)": (q * q).sum(1),
        "normalize(v)": v / length[:, None],
        "normalize(q)": quats(q / np.linalg.norm(q, axis=1, keepdims=True)),
        "norm_l1(v)": np.linalg.norm(v, 1, axis=1),
        "norm_l2(v)": length,
        "norm_huber(v)": special.huber(1.0, length),
        "norm_huber(v, delta)": special.huber(delta, length),
        "norm_pseudo_huber(v)": np.hypot(1.0, length),
        "norm_pseudo_huber(v, delta=delta)": np.hypot(delta, length),
        "smooth_normalize(v)": v / np.hypot(1.0, length)[:, None],
        "smooth_normalize(v, delta)": v / np.hypot(delta, length)[:, None],
    }


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
def test_norms(scalar, size):
    check(scalar, *norms(scalar, size), ulps=3)


def inverses(scalar):
    rng = np.random.default_rng(3)
    inputs, expected = {}, {}
    for size in (2, 3, 4):
        left, right = np.linalg.qr(rng.normal(size=(2, ROWS, size, size)))[0]
        m = inputs[f"m{size}"] = rounded(left * rng.uniform(0.5, 2, (ROWS, 1, size)) @ right, scalar)
        expected[f"determinant(m{size})"] = np.linalg.det(m)
        expected[f"inverse(m{size})"] = expected[f"inverse_approx(m{size})"] = np.linalg.inv(m)
    return inputs, expected


@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
def test_inverses(scalar):
    check(scalar, *inverses(scalar), ulps=6)


@pytest.mark.parametrize("table", [algebra, norms, inverses])
def test_same_results_everywhere(table):
    check_same_everywhere(tr.float32, *table(tr.float32))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_singular_matrix_has_the_inverse_zero(size):
    m = np.random.default_rng(4).integers(-9, 10, (ROWS, size, size)).astype(float)
    m[:, -1] = 2 * m[:, 0]
    m[0] = 0
    check(tr.float32, {"m": m}, {"inverse(m)": np.zeros_like(m), "determinant(m)": np.zeros(ROWS)})


def test_zero_normalises_to_zero_or_the_identity():
    zeros = np.zeros((1, 4))
    expected = {"normalize(v)": zeros, "smooth_normalize(v)": zeros, "normalize(q)": quats([[0.0, 0, 0, 1]])}
    check(tr.float32, {"v": zeros, "q": quats(zeros)}, expected)


def test_half_floats_do_not_overflow_on_the_way():
    assert tr.length(tr.vec2h(3000, 4000)) == 5000
    assert tr.inverse(tr.mat22h(1024, 0, 0, 2048)) == [[1 / 1024, 0], [0, 1 / 2048]]


def test_positions_of_extremes_skip_nan_and_take_the_first_of_a_tie():
    v = np.array([[NAN, 2, 2], [2, NAN, 2], [NAN, NAN, NAN], [NAN, INF, -INF], [1, 0, 0], [0, 1, 1], [NAN, NAN, 5]])
    lowest, highest = np.uint32([[1, 0, 0, 2, 1, 0, 2], [1, 0, 0, 1, 0, 1, 2]])
    check(tr.float32, {"v": v}, {"argmin(v)": indices(lowest), "argmax(v)": indices(highest)})


def test_integer_cw_div_by_zero_raises():
    with pytest.raises(ZeroDivisionError):
        tr.cw_div(tr.vec2i(1, 2), tr.vec2i(1, 0))


@tr.func
def mul(a: tr.vec2, b: tr.vec2):
    return tr.cw_mul(a, b)


def test_a_users_mul_gives_vectors_a_product():
    @tr.func
    def both(m: tr.mat22, v: tr.vec2):
        return (m * v) * v

    assert both(tr.mat22(1, 2, 3, 4), tr.vec2(5, 6)) == [85, 234]


def test_large_matrix_products():
    left, right, result = (tr.types.matrix(shape, tr.int32) for shape in ((11, 13), (13, 9), (11, 9)))

    @tr.kernel
    def multiply(a: tr.array[left], b: tr.array[right], out: tr.array[result]):
        i = tr.tid()
        out[i] = a[i] * b[i]

    a, b = (np.random.default_rng(0).integers(-99, 99, (19, *each._shape_), np.int32) for each in (left, right))
    out = np.zeros((19, 11, 9), np.int32)
    tr.launch(multiply, 19, [a, b, out])
    np.testing.assert_array_equal(out, a @ b)
