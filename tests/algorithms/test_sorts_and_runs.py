"""Sorts and run lengths, against NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as wp
from treadle.utils import radix_sort_pairs, runlength_encode, segmented_sort_pairs

KEY_TYPES = [np.int32, np.uint32, np.float32, np.int64, np.uint64, np.float64]


def pairs(keys):
    """Keys and their indices, with scratch space."""
    return wp.array(np.tile(keys, 2)), wp.array(np.arange(2 * len(keys), dtype=np.int32))


@given(
    st.sampled_from(KEY_TYPES), st.sampled_from([0, 1, 7, 8, 96, 301, 70_001]), st.integers(1, 999), st.integers(0, 99)
)
def test_sorts_are_stable_over_all_bit_patterns(dtype, n, distinct, seed):
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, 256, distinct * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    data = rng.choice(np.where(np.isnan(pool), 1, pool), n)
    keys, values = pairs(data)
    radix_sort_pairs(keys, values, n)
    assert_array_equal(keys.numpy()[:n], np.sort(data))
    assert_array_equal(values.numpy()[:n], np.argsort(data, kind="stable"))


@pytest.mark.parametrize(
    ("dtype", "extremes"),
    [
        (np.int32, [2**31 - 1, -(2**31)]),
        (np.int64, [2**40, -(2**40), -(2**63)]),
        (np.float32, [-0.25, np.inf, -np.inf]),
    ],
)
def test_negative_keys_come_first(device, dtype, extremes):
    data = np.array([6, -2, 0, -90, 6, 41, -2, -1, *extremes] * 31, dtype)
    keys, values = pairs(data)
    wp.utils.radix_sort_pairs(keys, values, len(data))
    assert_array_equal(keys.numpy()[: len(data)], np.sort(data))
    assert_array_equal(values.numpy()[: len(data)], np.argsort(data, kind="stable"))


def test_floats_have_a_total_order():
    keys, values = pairs(np.float32([0.0, np.nan, -0.0, -np.inf, -np.nan, np.inf]))
    radix_sort_pairs(keys, values, 6)
    assert values.list()[:6] == [4, 3, 2, 0, 5, 1]


@given(
    st.integers(0, 32), st.integers(0, 32), st.sampled_from([45, 301, 70_001]), st.sampled_from([2**32 - 1, 0xF0F00, 0])
)
def test_only_the_chosen_bits_count(one, other, n, varying):
    begin, end = sorted([one, other])
    data = np.random.default_rng(begin).integers(0, 2**32, n, np.uint32) & varying | 0x80000001 & ~varying
    keys, values = pairs(data)
    radix_sort_pairs(keys, values, n, begin, end)
    order = np.argsort(data.astype(np.int64) % 2**end >> begin, kind="stable")
    assert_array_equal([keys.numpy()[:n], values.numpy()[:n]], [data[order], order])


def test_wide_values_and_columns_of_one_table():
    table = np.array([[3, 30], [1, 10], [2, 20]] * 2 + [[9, 9]], np.int64)
    radix_sort_pairs(table[:, 0], table[:, 1], 3)
    assert table[:3].tolist() == [[1, 10], [2, 20], [3, 30]] and table[6].tolist() == [9, 9]


@given(st.lists(st.integers(0, 301), max_size=12), st.booleans(), st.integers(0, 99))
def test_segments_are_sorted_and_gaps_stay(cuts, has_ends, seed):
    rng, cuts = np.random.default_rng(seed), np.sort(np.int32(cuts))
    data = rng.integers(-9, 9, 301).astype(np.float32)
    segments = np.int32([*itertools.pairwise(cuts)]).reshape(-1, 2)
    if has_ends:
        segments = rng.permutation(segments[::2])
    keys, values = pairs(data)
    segmented_sort_pairs(keys, values, 301, *(segments.T.copy() if has_ends else [cuts.astype(np.int64)]))
    order = np.arange(301)
    for start, end in segments:
        order[start:end] = start + np.argsort(data[start:end], kind="stable")
    assert_array_equal([keys.numpy()[:301], values.numpy()[:301]], [data[order], order])


@given(st.lists(st.integers(-1, 1), max_size=40), st.sampled_from([1, 60]))
def test_run_lengths(numbers, repeats):
    data = np.repeat(np.int32(numbers), repeats)
    runs = [(value, len([*run])) for value, run in itertools.groupby(data)]
    lengths = np.full(len(data), -7, np.int32)
    count = runlength_encode(data, data, lengths)
    assert [*zip(data[:count], lengths[:count], strict=True)] == runs and (lengths[count:] == -7).all()


@pytest.mark.parametrize("chance", [0, 1e-5, 0.5, 1])
def test_runs_cross_the_parts_of_threads(chance):
    wp.config.cpu_threads = 3
    data = (np.random.default_rng(0).random(400_003) < chance).cumsum(dtype=np.int32)
    expected, run_values = np.unique_counts(data), np.empty_like(data)
    count = runlength_encode(data, run_values, data)
    assert_array_equal([run_values[:count], data[:count]], expected)


def test_a_graph_sorts_and_counts_new_data(device):
    (keys, values), cuts = pairs(np.zeros(301, np.int32)), wp.array([0, 100, 301], int)
    run_values, lengths, count = wp.zeros(301, int), wp.zeros(301, int), wp.zeros(1, int)
    with wp.ScopedCapture() as capture:
        segmented_sort_pairs(keys, values, 301, cuts)
        assert runlength_encode(keys, run_values, lengths, count, value_count=100) is count
    for seed in range(2):
        data = np.random.default_rng(seed).integers(0, 9 + seed, 301, np.int32)
        keys.assign(data)
        wp.capture_launch(capture.graph)
        runs = count.list()[0]
        assert_array_equal([run_values.numpy()[:runs], lengths.numpy()[:runs]], np.unique_counts(data[:100]))

    keys.assign(data)
    cuts.assign([0, 100, 302])
    with pytest.raises(ValueError, match="segment 1 of segmented_sort_pairs is from 100 to 302"):
        wp.capture_launch(capture.graph)
        wp.synchronize()
    assert_array_equal(keys.numpy()[:301], data)


def ints(*numbers):
    return np.int32(numbers)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k, v: radix_sort_pairs(k, v, 5), ValueError, "`keys` of radix_sort_pairs has 8 elements, but needs 10"),
        (lambda k, v: radix_sort_pairs(k, v[:7], 4), ValueError, "`values` of radix_sort_pairs has 7 elements"),
        (lambda k, v: radix_sort_pairs(k, v, -1), ValueError, "`count` of radix_sort_pairs must be from 0"),
        (lambda k, v: radix_sort_pairs(k, v, 4.0), TypeError, "`count` of radix_sort_pairs must be an integer"),
        (lambda k, v: radix_sort_pairs(k, k, 4), ValueError, "`values` of radix_sort_pairs overlaps `keys`"),
        (lambda k, v: radix_sort_pairs(k.view(np.int16), v, 4), TypeError, "`keys` of radix_sort_pairs.*not int16"),
        (lambda k, v: radix_sort_pairs(k, v.view(np.int16), 4), TypeError, "4 or 8 bytes, not int16"),
        (lambda k, v: radix_sort_pairs(k, v, 4, 0, 33), ValueError, "`end_bit` of radix_sort_pairs"),
        (lambda k, v: radix_sort_pairs(k, v, 4, 9, 8), ValueError, "`begin_bit` of radix_sort_pairs"),
        (lambda k, v: segmented_sort_pairs(k, v, 4, ints(0, 3, 2)), ValueError, "segment 1 .* is from 3 to 2"),
        (lambda k, v: segmented_sort_pairs(k, v, 4, np.int64([0, 2**32])), ValueError, "from 0 to 4294967296"),
        (lambda k, v: segmented_sort_pairs(k, v, 4, ints(-1, 3)), ValueError, "segment 0 .* is from -1 to 3"),
        (lambda k, v: segmented_sort_pairs(k, v, 4, ints(0, 2), ints(3, 4)), ValueError, "overlap at element 2"),
        (lambda k, v: segmented_sort_pairs(k, v, 4, ints(0, 2), ints(4)), ValueError, "has 1 ends for 2 starts"),
        (lambda k, v: runlength_encode(ints(1, 2), k, v[:1]), ValueError, "`run_lengths` of runlength_encode has 1"),
        (lambda k, v: runlength_encode(ints(1, 2), k, v, ints()), ValueError, "`run_count` of runlength_encode has 0"),
        (lambda k, v: runlength_encode(ints(1, 2), k, k), ValueError, "overlaps `run_values`"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, error, message):
    keys, values = -np.arange(8, dtype=np.int32), np.arange(8, dtype=np.int32)
    with pytest.raises(error, match=message):
        call(keys, values)
    assert_array_equal([-keys, values], [range(8)] * 2)
