"""Derivatives of sums, scans, sorts and sparse values, against torch's of the same functions on dense tensors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle import sparse, utils
from treadle.tape import Forward

torch = pytest.importorskip("torch")

ROWS, COLUMNS = np.int32([0, 2, 2, 0, 3, 1, 2, 3]), np.int32([1, 0, 3, 1, 3, 2, 0, 0])


def matrix(values, rows=ROWS, columns=COLUMNS):
    return sparse.bsr_from_triplets(4, 4, wp.array(rows), wp.array(columns), values)


def dense(values, rows=ROWS, columns=COLUMNS):
    blocks = values if values.ndim == 3 else values[:, None, None]
    places = torch.tensor(rows).long(), torch.tensor(columns).long()
    grid = torch.zeros(4, 4, *blocks.shape[1:], dtype=values.dtype).index_put(places, blocks, accumulate=True)
    return grid.permute(0, 2, 1, 3).reshape(4 * blocks.shape[1], -1)


def scan_in_place(x):
    y = wp.clone(x)
    utils.array_scan(y, y, inclusive=False)
    return y


def sort(x):
    keys, values = wp.clone(x), wp.clone(x[::-1])
    utils.radix_sort_pairs(keys, values, 8)
    return utils.array_inner(keys[:8], values[:8], axis=0)


def update_in_place(v, x):
    A, y = matrix(v), wp.clone(x)
    sparse.bsr_mv(A, y, y, alpha=2, beta=3)
    sparse.bsr_set_from_triplets(A, wp.array(COLUMNS), wp.array(ROWS), v)  # into the arrays that the product read
    A *= 2
    A += sparse.bsr_diag(y)
    A @= A
    return sparse.bsr_mv(A, y, wp.clone(sparse.bsr_get_diag(A)), beta=1, transpose=True)


def dense_update(v, x):
    y = 2 * dense(v) @ x + 3 * x
    a = (2 * dense(v).T + y.diag()).matrix_power(2)
    return a.T @ y + a.diag()


def masked_product(v, x):
    A = matrix(v)
    return sparse.bsr_mm(A, A, A, alpha=2, beta=-1, topology="masked") @ x


def sum_of_one_pattern(v, x):
    A, B = matrix(v), matrix(v * v)
    return (sparse.bsr_axpy(A, B, 2, 3) - A) @ x


def block_product(v, x):
    A = matrix(v)
    return sparse.bsr_copy(A @ A.transpose(), block_shape=(1, 1)) @ x


CASES = {
    "sum": (lambda x: utils.array_sum(x[::2], axis=1), lambda x: x[::2].sum(1), [(3, 300)]),
    "inner": (lambda x, y: utils.array_inner(x, y, axis=0), torch.dot, [300, 300]),
    "square": (lambda x: utils.array_inner(x, x, count=9, axis=0), lambda x: x[:9] @ x[:9], [300]),
    "scan": (scan_in_place, lambda x: x.cumsum(0) - x, [1100]),
    "sort": (sort, lambda x: x[:8] @ x[8:].flip(0), [16]),
    "updates": (update_in_place, dense_update, [8, 4]),
    "masked": (
        masked_product,
        lambda v, x: (2 * dense(v) @ dense(v) - dense(v)) * (dense(torch.ones(8)) > 0) @ x,
        [8, 4],
    ),
    "one pattern": (sum_of_one_pattern, lambda v, x: dense(v + 3 * v * v) @ x, [8, 4]),
    "blocks": (block_product, lambda v, x: dense(v) @ dense(v).T @ x, [(8, 2, 3), 8]),
}


def sample(rng, shape):
    """Small whole numbers, so that results are exact. The first are zeros, which assembly must not prune."""
    values = rng.integers(-3, 4, shape).astype(np.float64)
    values[:1] = 0
    return values


def check_derivatives(ours, theirs, shapes):
    rng = np.random.default_rng(0)
    inputs, directions = ([sample(rng, shape) for shape in shapes] for _ in range(2))
    primals, tangents = (tuple(map(torch.tensor, each)) for each in (inputs, directions))
    expected, tangent = torch.autograd.functional.jvp(theirs, primals, tangents)
    seed = rng.integers(1, 4, expected.shape).astype(np.float64)
    gradients = torch.autograd.functional.vjp(theirs, primals, torch.tensor(seed))[1]
    curvatures = torch.autograd.functional.hvp(lambda *x: (theirs(*x) * torch.tensor(seed)).sum(), primals, tangents)[1]

    def check_backward(tape, out, arrays, wanted):
        for _ in range(2):
            tape.backward(grads={out: wp.array(seed.reshape(out.shape))})
            for each, gradient in zip(arrays, wanted, strict=True):
                assert_array_equal(each.grad.numpy(), gradient)
            tape.zero()

    arrays = [wp.array(each, requires_grad=True) for each in inputs]
    with wp.Tape() as tape:
        out = ours(*arrays)
    check_backward(tape, out, arrays, gradients)
    assert_array_equal(out.numpy().ravel(), expected.ravel())

    with wp.Tape() as tape, Forward() as forward:
        for each, direction in zip(arrays, directions, strict=True):
            forward.seed(each, wp.array(direction))
        out = forward.tangent(ours(*arrays))
    assert_array_equal(out.numpy().ravel(), tangent.ravel())
    if any(each.any() for each in curvatures):
        check_backward(tape, out, arrays, curvatures)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_both_modes_and_second_order(name):
    check_derivatives(*CASES[name])


def test_forward_and_backward_in_one_graph(device):
    values, x = (wp.ones(n, wp.float64, requires_grad=True) for n in (8, 4))
    rows, columns, loss = wp.array(ROWS), wp.array(COLUMNS), wp.zeros(1, wp.float64, requires_grad=True)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            utils.array_inner(x, sparse.bsr_from_triplets(4, 4, rows, columns, values) @ x, loss)
        tape.zero()
        tape.backward(loss)
    for data in np.float64([[1, 2, 3, 4], [5, 0, -1, 2]]):
        x.assign(data)
        wp.capture_launch(capture.graph)
        assert_array_equal(values.grad.numpy(), data[ROWS] * data[COLUMNS])
        a = dense(torch.ones(8)).numpy()
        assert_array_equal(x.grad.numpy(), (a + a.T) @ data)


@wp.struct
class Particle:
    mass: float
    kind: int


@pytest.mark.filterwarnings("error")
def test_gradients_follow_the_fields_of_structs_through_a_sort_and_a_cast():
    particles, copied = (wp.zeros(8, Particle, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        utils.radix_sort_pairs(np.int32([3, 0, 1, 2] * 2), particles, 4)
        utils.array_cast(particles[:4].reshape((2, 2)).transpose(), copied)
    copied.grad.numpy()["mass"][:4] = 1, 2, 3, 4
    tape.backward()
    assert particles.grad.numpy()["mass"][:4].tolist() == [4, 1, 3, 2]


def test_a_sum_that_returns_a_number_warns_of_the_lost_gradient():
    with wp.Tape(), pytest.warns(RuntimeWarning, match="array_sum returns a number"):
        utils.array_sum(wp.ones(3, requires_grad=True))


def test_tensors_that_require_gradients_get_them():
    values, x = (torch.ones(n, dtype=torch.float64, requires_grad=True) for n in (8, 4))
    with wp.Tape() as tape:
        loss = utils.array_sum(matrix(values) @ x, axis=0)
    tape.backward(loss)
    assert values.grad.tolist() == [1] * 8 and x.grad.tolist() == np.bincount(COLUMNS).tolist()


def test_a_checkpointed_rollout():
    def step(_, x):
        return A @ x

    values, x = (wp.ones(n, wp.float64, requires_grad=True) for n in (8, 4))
    with wp.Tape() as tape:
        A = matrix(values)
        loss = utils.array_sum(wp.autograd.checkpoint(step, x, 3), axis=0)
    tape.backward(loss)
    expected = torch.func.grad(lambda v: dense(v).matrix_power(3).sum())(torch.ones(8))
    assert_array_equal(values.grad.numpy(), expected)


def test_a_tensor_assigned_as_values_gets_gradients_after_a_use_without_a_tape():
    A, x = sparse.bsr_identity(3, wp.float64), np.float64([1, 2, 3])
    A.values = values = torch.ones(3, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        assert (A @ x).list() == [1, 2, 3]
        with wp.Tape() as tape:
            loss = utils.array_sum(A @ x, axis=0)
        tape.backward(loss)
        assert values.grad.tolist() == [1, 2, 3]
        values.grad = None


def conjugate_gradients(product, inner, b):
    x, r, p = b * 0.0, b * 1.0, b * 1.0
    for _ in range(4):
        q, before = product(p), inner(r, r)
        step = before / inner(p, q)
        x += step * p
        r -= step * q
        p = r + inner(r, r) / before * p
    return x


def test_a_solve_has_the_gradients_of_the_inverse():
    rows, columns = np.int32([0, 1, 2, 3, 0, 1, 2, 3]), np.int32([0, 1, 2, 3, 1, 0, 3, 2])
    values, b = np.float64([4, 5, 6, 9, 1, 1, 2, 2]), np.float64([1, -2, 3, 5])
    ours = wp.array(b, requires_grad=True)
    with wp.Tape() as tape:
        A = matrix(wp.array(values), rows, columns)
        x = conjugate_gradients(A.__matmul__, lambda u, v: utils.array_inner(u, v, axis=0), ours)
        loss = utils.array_sum(x, axis=0)
    tape.backward(loss)
    inverse = np.linalg.inv(dense(torch.tensor(values), rows, columns).numpy())
    np.testing.assert_allclose([x.numpy(), ours.grad.numpy()], [inverse @ b, inverse.sum(0)], rtol=1e-9)
