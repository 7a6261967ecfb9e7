import ml_dtypes
import numpy as np
import pytest

import treadle as wp

HALVES = [(wp.float16, np.float16), (wp.bfloat16, ml_dtypes.bfloat16)]


def converted(values, source, target, numpy_target):
    @wp.kernel
    def convert(x: wp.array(dtype=source), out: wp.array(dtype=target)):
        i = wp.tid()
        out[i] = target(x[i])

    out = wp.zeros(len(values), dtype=target)
    wp.launch(convert, len(values), [wp.array(values, dtype=source), out])
    return out.numpy().view(numpy_target).astype(np.float64)


def check_conversions(half, numpy_half):
    every = np.arange(2**16, dtype=np.uint16).view(numpy_half)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float64)
        np.testing.assert_array_equal(converted(every, half, wp.float32, np.float32), exact)

        # Just below, at and just above each midpoint between neighbours.
        positive = exact[: np.argmax(np.isinf(exact)) + 1]
        low, high = positive[:-1], positive[1:]
        middle = low + np.append(np.diff(low), low[-1] - low[-2]) / 2
        even = np.where(np.arange(len(low)) % 2, high, low)
        for source, numpy_source in (wp.float32, np.float32), (wp.float64, np.float64):
            at = middle.astype(numpy_source)
            values = np.concatenate([np.nextafter(at, 0), at, np.nextafter(at, np.inf), [np.inf, np.nan]])
            expected = np.concatenate([low, even, high, [np.inf, np.nan]])
            values, expected = np.append(values, -values).astype(numpy_source), np.append(expected, -expected)
            np.testing.assert_array_equal(converted(values, source, half, numpy_half), expected)
            np.testing.assert_array_equal([half(x).value for x in values[::97]], expected[::97])


@pytest.mark.parametrize(("half", "numpy_half"), HALVES)
def test_conversions_round_once_to_nearest_even(half, numpy_half, device):
    check_conversions(half, numpy_half)


def test_float16_without_hardware_support(other_processor):
    check_conversions(*HALVES[0])
