"""Handles cross DLPack as 64-bit integers, bit for bit and in place. The conformance suite covers the plugins."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as tr
from treadle.testing.samples import as_integers

BITS = np.array([[0, 1, 2**31], [2**40 + 5, 2**63, 2**64 - 1]], dtype=np.uint64)


@pytest.mark.parametrize("storage", [np.int64, np.uint64])
def test_import(storage):
    source = BITS.view(storage)[:, ::2]
    ids = tr.from_dlpack(source, dtype=tr.handle)
    assert (ids.dtype, ids.ptr) == (tr.handle, source.ctypes.data)
    for argument in (ids, source):
        out = tr.zeros(ids.shape, dtype=tr.uint64)
        tr.launch(as_integers, dim=ids.shape, inputs=[argument, out])
        assert_array_equal(out.numpy(), BITS[:, ::2])


def test_export():
    handles = tr.array(BITS, dtype=tr.handle)
    values = np.from_dlpack(handles)
    assert (values.dtype, values.ctypes.data) == (np.int64, handles.ptr)
    assert_array_equal(values.view(np.uint64), BITS)


def test_integers_stay_integers():
    assert tr.from_dlpack(BITS.view(np.int64)).dtype is tr.int64
    assert tr.from_dlpack(BITS).dtype is tr.uint64
    assert np.from_dlpack(tr.from_dlpack(BITS)).dtype == np.uint64


@pytest.mark.parametrize("storage", [np.int32, np.float64])
def test_other_storage_is_refused(storage):
    with pytest.raises(TypeError, match="handle, which needs int64 or uint64"):
        tr.from_dlpack(np.zeros(2, storage), dtype=tr.handle)
