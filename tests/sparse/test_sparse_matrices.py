"""Sparse matrices, against SciPy and dense NumPy."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as wp
from treadle import sparse
from treadle.sparse import bsr_axpy, bsr_from_scipy, bsr_from_triplets, bsr_mm, bsr_mv, bsr_to_scipy

sizes, blocks = st.integers(0, 6), st.sampled_from([(), (2, 3)])
factors, rngs = st.sampled_from([0, 1, -2]), st.integers(0, 2**32 - 1).map(np.random.default_rng)


def numbers(rng, *shape):
    """Their sums and products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(np.float64)


def triplets(rng, nrow, ncol, block=(), count=None):
    count = rng.integers(nrow * ncol + 1) if count is None else count
    rows, columns = (rng.integers(size or 1, size=count, dtype=np.int32) for size in (nrow, ncol))
    return rows, columns, numbers(rng, count, *block)


def added_up(nrow, ncol, rows, columns, values):
    height, width = values.shape[1:] or (1, 1)
    result = np.zeros((nrow, ncol, height, width))
    np.add.at(result, (rows, columns), values.reshape(-1, height, width))
    return result.transpose(0, 2, 1, 3).reshape(nrow * height, ncol * width)


def random_matrix(rng, nrow, ncol, block=(), count=None):
    parts = triplets(rng, nrow, ncol, block, count)
    return bsr_from_triplets(nrow, ncol, *map(wp.array, parts)), added_up(nrow, ncol, *parts)


def check(matrix, expected):
    bound, converted = matrix.nnz, bsr_to_scipy(matrix, copy=True)
    assert converted.has_canonical_format and bound >= matrix.nnz and not matrix.values.numpy()[matrix.nnz :].any()
    assert_array_equal(converted.toarray(), expected)
    assert converted.shape == expected.shape


def mask_of(matrix):
    converted = bsr_to_scipy(matrix, copy=True)
    converted.data[...] = 1
    return converted.toarray()


@given(rngs, sizes, sizes, blocks, st.booleans())
def test_triplets_add_up(rng, nrow, ncol, block, prunes):
    rows, columns, values = parts = triplets(rng, nrow, ncol, block)
    A = bsr_from_triplets(nrow, ncol, *parts, prune_numerical_zeros=prunes)
    check(A, added_up(nrow, ncol, *parts))
    stored = sorted({(r, c) for r, c, v in zip(*parts, strict=True) if v.any() or not prunes})
    assert [*zip(A.uncompress_rows().list(), A.columns.list(), strict=True)] == stored
    count = len(rows) // 2
    rows[count:] = -1
    sparse.bsr_set_from_triplets(A, *parts, count=np.int32([count]))
    check(A, added_up(nrow, ncol, rows[:count], columns[:count], values[:count]))


def test_long_rows_and_many_threads_give_the_same_bits():
    rng, results = np.random.default_rng(0), []
    rows, columns, _ = triplets(rng, 5, 9000, count=60_001)
    values = rng.normal(size=len(rows))
    for wp.config.cpu_threads in 1, 3:
        A = bsr_from_triplets(5, 9000, rows.astype(np.int64), columns.astype(np.int64), values)
        results.append([*A.values.list(), *(values[:5] @ A).list()])
    assert results[0] == results[1]
    expected = scipy.sparse.csr_array((values, (rows, columns)), (5, 9000))
    assert A.nnz == expected.nnz and abs(bsr_to_scipy(A) - expected).max() < 1e-14


@given(rngs, sizes, sizes, blocks, factors, factors, st.booleans())
def test_products_with_vectors(rng, nrow, ncol, block, alpha, beta, transpose):
    A, a = random_matrix(rng, nrow, ncol, block)
    a = a.T if transpose else a
    x, y = numbers(rng, a.shape[1]), numbers(rng, 2 * a.shape[0])[::2]
    assert_array_equal((x @ A if transpose else A @ x).numpy().ravel(), a @ x)
    expected = alpha * a @ x + beta * y
    for unread in [x] * (not alpha) + [y] * (not beta):
        unread[:] = np.nan
    assert bsr_mv(A, x, y, alpha, beta, transpose) is y
    assert_array_equal(y, expected)


def test_batches_and_a_vector_that_is_overwritten():
    rng = np.random.default_rng(0)
    (A, a), x = random_matrix(rng, 6, 4, (2, 3), 15), numbers(rng, 5, 12)
    expected = x @ a.T
    assert_array_equal(bsr_mv(A, x).numpy(), expected.reshape(5, 6, 2))
    assert bsr_mv(A, x[0].reshape(4, 3)).dtype is wp.vec2d
    expected += 3 * x
    bsr_mv(A, x, x, beta=3)
    assert_array_equal(x, expected)


@given(rngs, sizes, sizes, blocks, factors, factors, st.sampled_from(["compact", "masked"]))
def test_sums(rng, nrow, ncol, block, alpha, beta, topology):
    (X, x), (Y, y) = (random_matrix(rng, nrow, ncol, block) for _ in range(2))
    check(-(X - Y * 4) / 2 + np.float64(alpha) * X, 2 * y + (alpha - 0.5) * x)
    mask = mask_of(Y) if topology == "masked" else 1
    check(bsr_axpy(X, Y, alpha, beta, topology=topology), (alpha * x + beta * y) * mask)
    check(bsr_axpy(X, X, alpha, beta), (alpha + beta) * x)


@given(rngs, sizes, sizes, sizes, blocks, factors, factors, st.sampled_from(["compact", "masked"]))
def test_products_of_matrices(rng, nrow, inner, ncol, block, alpha, beta, topology):
    (X, x), (Y, y) = random_matrix(rng, nrow, inner, block), random_matrix(rng, inner, ncol, block[::-1])
    Z, z = random_matrix(rng, nrow, ncol, block[:1] * 2)
    check(X @ Y, x @ y)
    assert_array_equal(mask_of(X @ Y) > 0, mask_of(X) @ mask_of(Y) > 0)
    mask = mask_of(Z) if topology == "masked" else 1
    check(bsr_mm(X, Y, Z, alpha, beta, topology=topology), (alpha * x @ y + beta * z) * mask)


def test_operands_may_be_the_destination():
    A, a = random_matrix(np.random.default_rng(0), 6, 6, count=9)
    same = A
    A @= A
    sparse.bsr_set_transpose(A, A)
    A *= 6
    A /= 2
    A -= sparse.bsr_identity(6, wp.float64)
    sparse.bsr_assign(A, A)
    a = 3 * (a @ a).T - np.eye(6)
    assert A is same
    check(A, a)
    check(bsr_mm(A, A, A, beta=2, topology="masked"), (a @ a + 2 * a) * mask_of(A))


@settings(max_examples=25)
@given(rngs, sizes, sizes, blocks)
def test_transposes_and_masked_assignment(rng, nrow, ncol, block):
    (A, a), (B, _) = random_matrix(rng, nrow, ncol, block), random_matrix(rng, ncol, nrow, block[::-1])
    check(A.transpose(), a.T)
    sparse.bsr_set_transpose(B, A, "masked")
    check(B, a.T * mask_of(B))
    parts = triplets(rng, nrow, ncol, block)
    sparse.bsr_set_from_triplets(A, *parts, topology="masked")
    check(A, added_up(nrow, ncol, *parts) * mask_of(A))


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (4, 1), (1, 6)])
def test_copies_with_other_blocks(shape):
    A, a = random_matrix(np.random.default_rng(0), 6, 4, (2, 3), 9)
    B = sparse.bsr_copy(A, wp.float32, shape)
    assert (B.block_shape, B.scalar_type) == (shape, wp.float32)
    check(B, a)
    assert B.nnz == scipy.sparse.bsr_array(mask_of(A), blocksize=shape).indptr[-1]
    assert_array_equal(mask_of(sparse.bsr_copy(B, structure_only=True)), mask_of(B))


def test_diagonals():
    diagonal = numbers(np.random.default_rng(0), 3, 2, 3)
    A = sparse.bsr_diag(diagonal, 4, 3)
    check(A, added_up(4, 3, range(3), range(3), diagonal))
    assert_array_equal(sparse.bsr_get_diag(A).numpy(), diagonal)
    sparse.bsr_set_zero(A, 2, 5)
    assert (A.shape, A.nnz) == ((4, 15), 0) and not sparse.bsr_get_diag(A).numpy().any()
    sparse.bsr_set_diag(A, A.dtype(2))
    check(A, 2 * np.kron(np.eye(2, 5), np.ones((2, 3))))
    check(B := sparse.bsr_diag(wp.mat22d(1, 2, 3, 4), 2), np.kron(np.eye(2), [[1, 2], [3, 4]]))
    sparse.bsr_set_identity(B, 3)
    check(B, np.eye(6))


def test_arrays_can_be_filled_by_hand_and_compressed():
    A = sparse.bsr_zeros(2, 3, wp.float64)
    A.offsets.assign([0, 3, 4])
    A.notify_nnz_changed()
    A.columns.assign([2, 0, 2, 1])
    A.values = np.float64([1, 2, 3, 0])
    check(sparse.bsr_compress(A), np.array([[2, 0, 4], [0, 0, 0]]))
    assert A.nnz == 2


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, lambda a: scipy.sparse.bsr_array(a, blocksize=(2, 3))])
def test_scipy_shares_memory_until_the_pattern_changes(kind):
    a = numbers(np.random.default_rng(0), 4, 6)
    theirs = kind(a)
    theirs.sort_indices()
    A = bsr_from_scipy(theirs)
    back = bsr_to_scipy(A)
    assert back.format == theirs.format
    assert all(np.shares_memory(getattr(back, part), getattr(theirs, part)) for part in ("data", "indices", "indptr"))
    sparse.bsr_scale(bsr_from_scipy(theirs, copy=True), 5)
    A *= 2
    sparse.bsr_set_zero(A)
    assert_array_equal(theirs.toarray(), 2 * a)


def test_other_scipy_matrices_are_converted_and_broken_ones_refused():
    theirs = scipy.sparse.csr_array((np.float64([1, 2, 3]), np.int64([2, 0, 2]), np.int64([0, 3, 3])), (2, 3))
    for each in theirs, theirs.tocoo(), theirs.tocsc():
        check(bsr_from_scipy(each), np.array([[2, 0, 4], [0, 0, 0]]))
    assert theirs.indices.tolist() == [2, 0, 2]
    theirs.indices[1] = 3
    with pytest.raises(IndexError, match="block 1 has column 3"):
        bsr_from_scipy(theirs)
    theirs.indptr[1] = 9
    with pytest.raises(ValueError, match="row offsets that rise"):
        bsr_from_scipy(theirs)


def test_a_graph_follows_new_patterns_and_survives_a_wrong_triplet(device):
    rng = np.random.default_rng(0)
    arrays = [*map(wp.array, triplets(rng, 6, 6, count=9))]
    A, x, y = sparse.bsr_zeros(6, 6, wp.float64), wp.ones(6, wp.float64), wp.zeros(6, wp.float64)
    with wp.ScopedStream(wp.Stream(), sync_exit=True):
        with wp.ScopedCapture() as capture:
            sparse.bsr_set_from_triplets(A, *arrays)
            B = bsr_mm(A, A.transpose(), max_new_nnz=36) + A
            bsr_mv(B, x, y, transpose=True)
        for _ in range(2):
            for each, part in zip(arrays, parts := triplets(rng, 6, 6, count=9), strict=True):
                each.assign(part)
            wp.capture_launch(capture.graph)
            a = added_up(6, 6, *parts)
            assert_array_equal(y.numpy(), (a @ a.T + a).sum(0))
            assert_array_equal(bsr_to_scipy(B, copy=True).toarray(), a @ a.T + a)

        arrays[1][4:5].fill_(6)
        with pytest.raises(IndexError, match=r"triplet 4 has row \d and column 6"):
            sparse.bsr_set_from_triplets(A, *arrays)
        check(A, a)
        with pytest.raises(IndexError, match="triplet 4"):
            wp.capture_launch(capture.graph)
            wp.synchronize()
        check(A, a)


def test_updates_in_a_graph_add_up():
    rng = np.random.default_rng(0)
    (X, x), (Y, y) = (random_matrix(rng, 6, 6, count=9) for _ in range(2))
    W, work = sparse.bsr_copy(Y), sparse.bsr_mm_work_arrays()
    with pytest.warns(RuntimeWarning, match="nnz_capacity"), wp.ScopedCapture():
        W += W.transpose()
    Z = bsr_mm(X, X, work_arrays=work)
    with wp.ScopedCapture() as capture:
        Y += X
        X *= 2
        bsr_mm(X, X, Z, work_arrays=work, reuse_topology=True)
        with pytest.raises(RuntimeError, match="needs `max_new_nnz`"):
            X @ X
    for _ in range(2):
        wp.capture_launch(capture.graph)
    check(Y, y + 3 * x)
    check(Z, 16 * x @ x)


def set_from(A, rows, columns, values=None, **keywords):
    values = np.ones(len(rows)) if values is None else values
    sparse.bsr_set_from_triplets(A, np.asarray(rows, np.int64), np.asarray(columns, np.int64), values, **keywords)


def by_hand(offsets, columns):
    return sparse.BsrMatrix(3, 3, wp.array(offsets, int), wp.array(columns, int), wp.ones(len(columns), wp.float64))


def eye(n, dtype=wp.float64):
    return sparse.bsr_identity(n, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: set_from(A, [0, 3], [0, 0]), IndexError, "triplet 1 has row 3 and column 0, .* of 3 x 3 blocks"),
        (lambda A: set_from(A, [0], [-1]), IndexError, "triplet 0 has row 0 and column -1"),
        (lambda A: set_from(A, [2**32], [0], np.zeros(1)), IndexError, "triplet 0 has row 4294967296"),
        (lambda A: set_from(A, [0], [0, 1]), ValueError, "`columns` of bsr_set_from_triplets has 2 elements"),
        (lambda A: set_from(A, [0], [0], np.ones(1, np.float32)), TypeError, "`values` .* float64, not of float32"),
        (lambda A: set_from(A, [0], [0], np.ones((1, 2))), ValueError, r"`values` .* has shape \(1, 2\)"),
        (lambda A: set_from(A, [0], [0], count=np.int32([2])), ValueError, "`count` is 2, but there are 1 triplets"),
        (lambda A: set_from(A, [0], [0], topology="padded"), NotImplementedError, "no padded rows"),
        (lambda A: set_from(A, [0], [0], topology="mask"), ValueError, "`topology` of bsr_set_from_triplets"),
        (lambda A: bsr_axpy(eye(2), A), ValueError, "`y` of bsr_axpy must have 2 x 2 blocks, not 3 x 3"),
        (lambda A: bsr_axpy(eye(3, float), A), TypeError, "`y` of bsr_axpy must hold float32"),
        (lambda A: bsr_axpy(scipy.sparse.eye(3).tocsr(), A), TypeError, "`bsr_from_scipy` converts it"),
        (lambda A: bsr_mm(A, eye(3, wp.mat22d), A), ValueError, r"`y` of bsr_mm must have blocks of shape \(1, 2\)"),
        (lambda A: bsr_mm(A, A, A, max_new_nnz=2), ValueError, "has 3 blocks, but there is room for only 2"),
        (lambda A: bsr_mm(A, A, A, reuse_topology=True), ValueError, "needs the `work_arrays` of an earlier call"),
        (lambda A: bsr_mv(A, np.ones(4), A.values), ValueError, "`x` of bsr_mv must have 3 scalars"),
        (lambda A: bsr_mv(A, np.ones(3), A.values[:2]), ValueError, "`y` of bsr_mv must have 3 scalars"),
        (lambda A: bsr_mv(A, wp.ones(3), A.values), TypeError, "`x` of bsr_mv must hold float64"),
        (lambda A: sparse.bsr_scale(A, "2"), TypeError, "`alpha` of bsr_scale must be a number"),
        (lambda A: A * A, TypeError, "not by BsrMatrix; `@` is the product"),
        (lambda A: A * np.ones(3), TypeError, "not by ndarray; `@` is the product"),
        (lambda A: bsr_axpy(by_hand([0, 2, 2, 2], [2, 0]), A), ValueError, "column 0 is out of order in row 0"),
        (lambda A: bsr_mv(A, A.values[A.columns], A.values), TypeError, "`x` of bsr_mv .* its `contiguous"),
        (lambda A: eye(3, int) / 2, ValueError, "a matrix of int32 cannot be scaled by"),
        (lambda A: sparse.bsr_assign(eye(1, wp.mat22d), A), ValueError, r"cannot divide a matrix of shape \(3, 3\)"),
        (lambda A: sparse.bsr_set_diag(A, np.ones(2), 3), ValueError, "`diag` of bsr_set_diag has 2 elements"),
        (lambda A: sparse.bsr_set_zero(A, -1), ValueError, "`rows_of_blocks` of bsr_set_zero"),
        (lambda A: sparse.bsr_copy(by_hand([0, 1, 2, 3], [0, 1])), ValueError, "end at 3, but it has 2 columns and 2"),
        (lambda A: by_hand([0, 1, 2, 3], []) @ np.ones(3), ValueError, "row 0 .* at most 0"),
        (lambda A: sparse.BsrMatrix(-1, 3, A.offsets, A.columns, A.values) @ A, ValueError, "`x.nrow` of bsr_mm"),
        (lambda A: sparse.BsrMatrix(3, 3, A.offsets, A.columns, wp.ones(3, wp.vec3)) @ A, TypeError, "`x.values`"),
        (lambda A: bsr_mm(A, A, A, work_arrays={}), TypeError, "`work_arrays` of bsr_mm must be .* not dict"),
        (lambda A: A / A, TypeError, "`/` divides a BsrMatrix by a number, not by BsrMatrix"),
        (lambda A: sparse.bsr_zeros(1, 1, wp.vec3), TypeError, "numbers or matrices, not vec3f"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, error, message):
    A = sparse.bsr_diag(np.float64([2, 3, 4]))
    with pytest.raises(error, match=message):
        call(A)
    check(A, np.diag([2, 3, 4]))


@pytest.mark.parametrize(("dtype", "block"), [(np.float64, ()), (np.int8, (1, 3)), (np.float32, (2, 1))])
def test_rows_of_every_length_around_those_that_choose_the_sort(dtype, block):
    rng, lengths = np.random.default_rng(0), [*range(35), *range(247, 266), 700, 3]
    rows = rng.permutation(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))
    ncol, values = 2**31 - 2, numbers(rng, len(rows), *block).astype(dtype)
    columns = ncol - 1 - rng.integers(400, size=len(rows), dtype=np.int32)
    A = bsr_from_triplets(len(lengths), ncol, rows, columns, values, prune_numerical_zeros=False)
    places, owners = np.unique([rows, columns], axis=1, return_inverse=True)
    expected = np.zeros((places.shape[1], *block), dtype)
    np.add.at(expected, owners.ravel(), values)
    assert_array_equal([A.uncompress_rows().numpy(), A.columns.numpy()], places)
    assert_array_equal(A.values.numpy(), expected)


@pytest.mark.parametrize("ncol", [900, 2**31 - 2], ids=["tables", "heaps"])
def test_large_products_on_any_number_of_threads(ncol):
    rng = np.random.default_rng(0)
    rows, columns, values = triplets(rng, 500, 500, count=4000)
    rows[:400] = 7  # a long row
    X, x = bsr_from_triplets(500, 500, rows, columns, values), added_up(500, 500, rows, columns, values)
    Y = bsr_from_triplets(500, ncol, *(parts := triplets(rng, 500, 900, count=4000)))
    for wp.config.cpu_threads in 1, 3:
        Z = X @ Y
        Z.ncol = 900
        check(Z, x @ added_up(500, 900, *parts))


def test_half_floats_are_added_as_float32():
    zeros = np.zeros(5000, np.int32)
    assert bsr_from_triplets(1, 1, zeros, zeros, np.ones(5000, np.float16)).values.list() == [5000]


def test_a_reused_pattern_that_lacks_a_block_raises(device):
    work, A = sparse.bsr_mm_work_arrays(), bsr_from_scipy(scipy.sparse.csr_array(np.tri(3)), device)
    Z = bsr_mm(eye(3), eye(3), work_arrays=work)
    with pytest.raises(ValueError, match=r"`reuse_topology` .* new block at [12], [01]"):
        bsr_mm(A, A, Z, work_arrays=work, reuse_topology=True)
    check(Z, np.eye(3))


def test_a_square_batch_warns_that_it_is_taken_by_rows():
    (A, a), x = random_matrix(np.random.default_rng(0), 3, 3, count=6), np.arange(9.0).reshape(3, 3)
    with pytest.warns(RuntimeWarning, match="each row"):
        assert_array_equal((A @ x).numpy(), x @ a.T)
    assert_array_equal(bsr_mv(A, x.transpose()).transpose().numpy(), a @ x)


def scattered(rng, nrow, ncol, count):
    rows, columns, values = triplets(rng, nrow, ncol, count=count)
    return scipy.sparse.csr_array((values + 4, (rows * rows // nrow, columns)), (nrow, ncol))  # Early rows are long.


def check_sparse(matrix, expected):
    expected.sort_indices()
    converted = bsr_to_scipy(matrix)
    for part in "indptr", "indices", "data":
        assert_array_equal(getattr(converted, part), getattr(expected, part))


@pytest.mark.parametrize("threads", [1, 3])
def test_large_sums_transposes_and_wide_products(threads):
    wp.config.cpu_threads, rng = threads, np.random.default_rng(0)
    x, y = (scattered(rng, 3000, 2000, 60_000) for _ in range(2))
    wide = scattered(rng, 2000, 900_000, 8000)
    X, Y, Wide = (bsr_from_scipy(each, copy=True) for each in (x, y, wide))
    check_sparse(X.transpose(), x.T.tocsr())
    check_sparse(X + Y, x + y)
    Wide.notify_nnz_changed(nnz_capacity=400_000)  # which lets threads have tables of so many columns
    check_sparse(X @ Wide, x @ wide)


def test_matrices_of_one_pattern_are_added_in_place_unless_scipy_shares_it():
    x = scattered(np.random.default_rng(0), 9, 7, 30)
    X, Y = bsr_from_scipy(x), bsr_from_scipy(3 * x, copy=True)
    values = Y.values
    check(bsr_axpy(X, Y, 2, -1), -x.toarray())
    assert Y.values is values
    check(bsr_axpy(Y, X, beta=4), 3 * x.toarray())
    check(Y - bsr_from_scipy(x), -2 * x.toarray())


def test_a_transpose_adds_up_duplicates():
    check(by_hand([0, 3, 3, 3], [2, 0, 2]).transpose(), np.array([[1, 0, 0], [0, 0, 0], [2, 0, 0]]))


@pytest.mark.parametrize(
    ("offsets", "columns", "error", "message"),
    [
        ([0, 1, 2, 3], [0, -1, 2], IndexError, "block 1 of a sparse matrix has column -1, but there are 3"),
        ([0, 1, 2, 3], [0, 1, 3], IndexError, "block 2 of a sparse matrix has column 3"),
        ([0, 2, 1, 3], [0, 1, 2], ValueError, "row 1 of a sparse matrix has the offsets 2 and 1"),
        ([0, 1, 2, 4], [0, 1, 2], ValueError, "offsets 2 and 4, but they must rise from 0 to at most 3|end at 4"),
    ],
)
def test_a_broken_pattern_is_named(offsets, columns, error, message):
    A, x = by_hand(offsets, columns), np.ones(3)
    for use in lambda: A @ x, lambda: x @ A, lambda: A @ eye(3), lambda: eye(3) @ A, A.transpose:
        with pytest.raises(error, match=message):
            use()
