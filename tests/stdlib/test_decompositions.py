import itertools

import numpy as np
import pytest
from expression_kernels import FLOATS, check_same_everywhere, epsilon, evaluate, rounded, type_name
from ml_dtypes import finfo

import treadle as tr

pytestmark = pytest.mark.usefixtures("any_device")


def _matrices(scalar, size, symmetric=False):
    """Random, rank-deficient, repeated, clustered and graded spectra, and sparse patterns, from tiny to huge."""
    rng, gap, limits = np.random.default_rng(size), epsilon(scalar), finfo(tr.dtype_to_numpy(scalar))
    values = [0, 1, -1, 0.5, 1 + 3 * gap, 1 - gap**0.5, gap**0.5, gap, gap**2]
    spectra = np.array(list(itertools.product(values, repeat=size)))
    left, right = np.linalg.qr(rng.normal(size=(2, len(spectra), size, size)))[0]
    kinds = [
        left * spectra[:, None] @ (left.swapaxes(1, 2) if symmetric else right),
        left * spectra[:, None],
        left * spectra[..., None],
        np.eye(size) * spectra[:, None],
        rng.uniform(-1, 1, (500, size, size)),
        rng.integers(-1, 2, (500, size, size)),
    ]
    m = np.concatenate(kinds)
    m = (m + m.swapaxes(1, 2)) / 2 if symmetric else m
    scales = [1, float(limits.max) / 8, float(limits.tiny) * 4]
    return rounded(np.concatenate([m * scale for scale in scales]), scalar)


class Factors:
    """Measures errors against each matrix's largest component, or against the smallest normal number."""

    def __init__(self, scalar, m, call, **samples):
        got = evaluate(scalar, {"m": m}, samples, setup=f"{', '.join(samples)} = {call}(m)")
        self.parts = [each.astype(np.float64) for each in got.values()]
        self.unit = np.abs(m).max((1, 2), initial=float(finfo(tr.dtype_to_numpy(scalar)).tiny))
        self.tolerance = {tr.float32: 12, tr.float64: 16}.get(scalar, 3) * epsilon(scalar)

    def relative(self, rows):
        return (rows.T / self.unit).T

    def assert_close(self, got, want):
        np.testing.assert_allclose(got, np.broadcast_to(want, got.shape), 0, self.tolerance, equal_nan=False)

    def assert_orthogonal(self, q):
        self.assert_close(q @ q.swapaxes(1, 2), np.eye(q.shape[1]))

    def assert_rotation(self, q):
        self.assert_orthogonal(q)
        assert (np.linalg.det(q) > 0).all()


@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
@pytest.mark.parametrize("size", [2, 3])
def test_svd(size, scalar):
    m = _matrices(scalar, size)
    factors = Factors(scalar, m, f"svd{size}", u=m, sigma=m[:, 0], v=m)
    u, sigma, v = factors.parts
    m, sigma = factors.relative(m), factors.relative(sigma)
    factors.assert_close(u * sigma[:, None] @ v.swapaxes(1, 2), m)
    factors.assert_close(abs(sigma), np.linalg.svd(m, compute_uv=False))
    factors.assert_rotation(v)
    (factors.assert_rotation if size == 3 else factors.assert_orthogonal)(u)
    assert (sigma[:, :2] >= 0).all() and (np.diff(abs(sigma)) <= 0).all()


@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
def test_qr3(scalar):
    m = _matrices(scalar, 3)
    factors = Factors(scalar, m, "qr3", q=m, r=m)
    q, r = factors.parts
    factors.assert_close(q @ factors.relative(r), factors.relative(m))
    factors.assert_rotation(q)
    assert not np.tril(r, -1).any() and (r[:, [0, 1], [0, 1]] >= 0).all()


@pytest.mark.parametrize("scalar", FLOATS, ids=type_name)
def test_eig3(scalar):
    m = _matrices(scalar, 3, symmetric=True)
    factors = Factors(scalar, m, "eig3", q=m, d=m[:, 0])
    q, d = factors.parts
    m, d = factors.relative(m), factors.relative(d)
    factors.assert_close(q * d[:, None] @ q.swapaxes(1, 2), m)
    factors.assert_close(np.sort(d), np.linalg.eigvalsh(m))
    factors.assert_rotation(q)


def test_same_results_everywhere():
    m = _matrices(tr.float32, 3)[1::101]  # so that the lanes of a gang need different numbers of sweeps
    samples = {"svd3(m)[0]": m, "svd3(m)[1]": m[:, 0], "eig3(m)[0]": m, "qr3(m)[1]": m}
    check_same_everywhere(tr.float32, {"m": m}, samples | {"svd2(m[:2, :2])[0]": m[:, :2, :2]})


def test_diagonal_matrices_are_exact():
    m, eye = tr.diag(tr.vec3(7, 0.3, -0.1)), np.eye(3)
    assert tr.svd3(m) == (eye, tr.get_diag(m), eye)
    assert tr.qr3(m) == (eye, m)
    assert tr.eig3(-m) == (eye, -tr.get_diag(m))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("function", "size"), [(tr.svd2, 2), (tr.svd3, 3), (tr.qr3, 3), (tr.eig3, 3)])
def test_a_matrix_that_is_not_finite_ends_and_shows(function, size, bad):
    for position in np.ndindex(size, size):
        m = tr.identity(size, float)
        m[position] = bad
        assert not np.isfinite(function(m)[1]).all()


def test_output_arguments_get_the_same_factors():
    def by_arguments(m: tr.mat33):
        u, sigma, v, u2, sigma2, v2 = tr.mat33(), tr.vec3(), tr.mat33(), tr.mat22(), tr.vec2(), tr.mat22()
        q, r, axes, d = tr.mat33(), tr.mat33(), tr.mat33(), tr.vec3()
        tr.svd3(m, u, sigma, v)
        tr.svd2(m[:2, :2], U=u2, sigma=sigma2, V=v2)
        tr.qr3(m, q, r)
        tr.eig3(m, axes, d)
        return (u, sigma, v), (u2, sigma2, v2), (q, r), (axes, d)

    m = tr.mat33(1, 2, 3, 2, -5, 6, 3, 6, 10)
    assert by_arguments(m) == tr.func(by_arguments)(m) == (tr.svd3(m), tr.svd2(m[:2, :2]), tr.qr3(m), tr.eig3(m))
