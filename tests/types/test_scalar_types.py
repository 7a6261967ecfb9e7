import ctypes
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as wp
from treadle.types.packing import pack, unpack

INTEGERS = [wp.int8, wp.int16, wp.int32, wp.int64, wp.uint8, wp.uint16, wp.uint32, wp.uint64]
FLOATS = {wp.float16: np.float16, wp.bfloat16: ml_dtypes.bfloat16, wp.float32: np.float32, wp.float64: np.float64}


@given(st.sampled_from(INTEGERS), st.integers(-(2**63), 2**63 - 1))
def test_an_integer_cast_wraps_as_numpys_does(dtype, number):
    assert dtype(number).value == np.int64(number).astype(dtype.__name__)


@given(st.sampled_from(list(FLOATS)), st.floats(width=32, allow_nan=False))
def test_a_float_cast_rounds_as_numpys_does(dtype, number):
    with np.errstate(over="ignore"):
        expected = np.float32(number).astype(FLOATS[dtype])
    assert np.array(dtype(number)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_packing_refuses_integers_that_do_not_fit(dtype):
    info = np.iinfo(dtype.__name__)
    for number in info.min, info.max:
        assert pack(dtype, number, "it") == np.array(number, dtype.__name__).tobytes()
        assert unpack(dtype, pack(dtype, number, "it")) == number
    for number in info.min - 1, info.max + 1:
        with pytest.raises(OverflowError, match=f"it must be {dtype.__name__}, and {number} does not fit"):
            pack(dtype, number, "it")
    with pytest.raises(TypeError, match="is a float"):
        pack(dtype, 1.0, "it")


def test_scalars_act_as_python_numbers():
    half, three = wp.float16(1.5), wp.uint8(3)
    assert (float(half), int(half), round(half), math.floor(half), f"{half:.2f}") == (1.5, 1, 2, 1, "1.50")
    assert ("abcd"[three], list(range(three)), {3: "found"}[three]) == ("d", [0, 1, 2], "found")
    assert (repr(three), str(three), bool(wp.int8()), bool(wp.bool(2))) == ("uint8(3)", "3", False, True)
    assert half < three <= 3
    assert wp.float32(0.1) == 0.1
    assert pickle.loads(pickle.dumps(half)) == half
    with pytest.raises(TypeError, match="takes a number, not str"):
        wp.float32("1")


@pytest.mark.parametrize("dtype", [*INTEGERS, wp.bool, wp.float32, wp.float64, wp.handle])
def test_ctypes_equivalents(dtype):
    ctype = wp.types.type_ctype(dtype)
    assert ctype is dtype._type_
    assert ctypes.sizeof(ctype) == wp.types.type_size_in_bytes(dtype)
    assert bytes(ctype(1)) == pack(dtype, 1, "it")


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="NumPy asks for `__numpy_dtype__` since 2.4")
def test_numpy_takes_a_scalar_type_as_a_dtype():
    assert np.zeros(1, dtype=wp.float16).dtype == np.float16
    assert np.dtype(wp.bfloat16).name == "bfloat16"
