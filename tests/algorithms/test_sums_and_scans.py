"""Sums, inner products, scans and casts, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp
from treadle.utils import array_cast, array_inner, array_scan, array_sum

# Around each length at which the algorithms add a pass.
lengths = st.sampled_from([0, 1, 2, 17, 255, 256, 263, 512, 1025, 2047, 4104, 16_384, 16_400, 40_011])
seeds = st.integers(0, 2**32 - 1)


def whole_numbers(seed, *shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(np.float32)


@given(lengths, seeds, st.floats(0, 1))
def test_sums_of_a_line(n, seed, share):
    x, y = whole_numbers(seed, 2, n)
    count = int(share * n)
    assert array_sum(x) == x.sum() and array_sum(x, value_count=count) == x[:count].sum()
    assert array_inner(x, y) == x @ y and array_inner(x, y, count=count) == x[:count] @ y[:count]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 2, 3]), min_size=0, max_size=3), st.sampled_from([1, 5, 300]), seeds, st.data())
def test_sums_along_any_axis_of_any_view(others, n, seed, data):
    axis = data.draw(st.integers(0, len(others)))
    shape = [*others[:axis], n, *others[axis:]]
    order = data.draw(st.permutations(range(len(shape))))
    base = whole_numbers(seed, *[2 * shape[k] for k in order])
    steps = [data.draw(st.sampled_from([slice(shape[k]), slice(None, None, -2)])) for k in order]
    x = base[tuple(steps)].transpose(np.argsort(order))
    assert_array_equal(array_sum(x, axis=axis - x.ndim).numpy(), x.sum(axis, keepdims=True), strict=True)
    assert array_sum(x, value_count=x.size // 2) == x.ravel()[: x.size // 2].sum()
    out = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), np.nan, np.float32, order="F")
    assert array_inner(x, x, out, axis=axis) is out
    assert_array_equal(out, (x * x).sum(axis, keepdims=True))


def test_vectors_on_every_device(device):
    x = whole_numbers(0, 3, 1100, 2)
    a = wp.array(x, wp.vec2)
    assert_array_equal(array_sum(a), x.sum((0, 1)), strict=True)
    assert array_inner(a, a) == (x * x).sum()
    array_scan(a, a, inclusive=False)
    assert_array_equal(a.numpy(), x.reshape(-1, 2).cumsum(0).reshape(x.shape) - x)


def test_matrices_and_half_floats_are_summed_in_float32():
    ones = wp.ones(250, wp.mat22h)
    ones.numpy()[0] = 2048  # after which adding one changes no half float
    assert_array_equal(array_sum(ones), np.full((2, 2), 2297, np.float16), strict=True)
    array_scan(ones, ones)
    assert_array_equal(ones.numpy()[:, 1, 0], np.arange(2048, 2298).astype(np.float16))


def test_rounding_errors_stay_small_and_do_not_depend_on_threads():
    x, results = np.random.default_rng(0).random(1_000_003, np.float32), []
    for wp.config.cpu_threads in 1, 3:
        sums = np.empty_like(x)
        array_scan(x, sums)
        results.append([array_sum(x), array_inner(x, x), *sums[::1001]])
    exact = x.astype(np.float64)
    assert results[0] == results[1]
    assert_allclose(results[0], [exact.sum(), exact @ exact, *exact.cumsum()[::1001]], rtol=4e-7)


@given(lengths | st.just(300_003), seeds, st.booleans(), st.sampled_from(["apart", "same", "shifted", "reversed"]))
def test_scans_wrap_and_may_overlap(n, seed, inclusive, place):
    wp.config.cpu_threads = 1 + seed % 4
    memory = np.random.default_rng(seed).integers(-(2**31), 2**31, n + 1, np.int32)
    x = memory[:n]
    out = {"apart": np.empty_like(x), "same": x, "shifted": memory[1:], "reversed": x[::-1]}[place]
    expected = x.cumsum(dtype=np.int32) - (0 if inclusive else x)
    array_scan(x, out, inclusive)
    assert_array_equal(out, expected)


def test_a_scan_follows_row_major_order_in_any_layout():
    x, out = whole_numbers(0, 4, 5).T, np.zeros((2, 10), np.float32, order="F")
    array_scan(x, out)
    assert_array_equal(out.ravel(), x.cumsum())


def test_a_sum_can_overwrite_its_input():
    x = whole_numbers(0, 3, 4)
    expected = x.sum(0)
    array_sum(x[:, ::-1], x[:1], axis=0)
    assert_array_equal(x[0], expected[::-1])


def test_casts(device):
    x = whole_numbers(0, 4, 3) / 2
    vectors, flat = wp.array(x, wp.vec3), wp.zeros(13, int)
    array_cast(vectors, flat, count=3)
    assert flat.list() == [*x[:3].astype(int).ravel(), 0, 0, 0, 0]
    wider = wp.zeros(8, wp.vec3d)
    array_cast(vectors, wider[::2])
    assert_array_equal(wider.numpy()[::2], x)
    array_cast(flat[:12], vectors)
    assert_array_equal(vectors.numpy().ravel(), flat.list()[:12])
    array_cast(flat[:0], vectors[:0])


def test_graphs_and_streams(device):
    x, sums, total = wp.zeros(1100, wp.vec2), wp.zeros(1100, wp.vec2), wp.zeros(1, wp.vec2)
    with wp.ScopedStream(wp.Stream(), sync_exit=True):
        with wp.ScopedCapture() as capture:
            array_scan(x, sums)
            array_sum(sums, total)
            with pytest.raises(RuntimeError, match="pass `out`"):
                array_sum(sums)
        for value in 1, 2:
            x.fill_(value)
            wp.capture_launch(capture.graph)
            assert total.numpy()[0, 1] == array_sum(sums)[0] == value * 1100 * 1101 / 2


def test_framework_tensors():
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    sums = torch.zeros(5)
    array_scan(jnp.ones(5), sums)
    assert sums.tolist() == [1, 2, 3, 4, 5] and array_inner(sums, jnp.ones(5)) == 15
    with pytest.raises(ValueError, match=r"`out_array` of array_scan.*read-only"):
        array_scan(sums, jnp.ones(5))


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: array_sum(ONES, out), ValueError, r"`out` of array_sum must have shape \(1,\), not \(4,\)"),
        (lambda out: array_sum(ONES, out[:1], axis=1), IndexError, "`axis` of array_sum is 1"),
        (lambda out: array_sum(ONES, out[:1], axis=0.0), TypeError, "`axis` of array_sum must be an integer"),
        (lambda out: array_sum(ONES, out[:1], 5), ValueError, "`value_count` of array_sum must be from 0 to 4"),
        (lambda out: array_sum(np.ones(4), out[:1]), TypeError, "`out` of array_sum.*float64"),
        (lambda out: array_sum(np.ones(4, bool), out[:1]), TypeError, "`values` of array_sum must hold numbers"),
        (lambda out: array_sum([1.0], out[:1]), TypeError, "`values` of array_sum.*not list"),
        (lambda out: array_inner(ONES, ONES[:3], out[:1]), ValueError, r"`b` of array_inner has shape \(3,\)"),
        (lambda out: array_inner(ONES, ONES, out[:1], -1), ValueError, "`count` of array_inner"),
        (lambda out: array_scan(ONES[:3], out), ValueError, "`out_array` of array_scan has 4 elements"),
        (lambda out: array_scan(np.ones(4, np.int32), out), TypeError, "`out_array` of array_scan.*int32"),
        (lambda out: array_cast(np.ones(5), out), ValueError, "`out_array` of array_cast has 4 elements, but needs 5"),
        (lambda out: array_cast(np.ones((1, 4)), out.reshape(2, 2)), ValueError, r"has shape \(2, 2\)"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, error, message):
    out = np.full(4, 7, np.float32)
    with pytest.raises(error, match=message):
        call(out)
    assert (out == 7).all()


def test_arrays_must_share_a_device(cuda):
    with pytest.raises(RuntimeError, match="`out_array` of array_scan is on cuda:0, but `in_array` is on cpu"):
        array_scan(ONES, wp.zeros(4))
