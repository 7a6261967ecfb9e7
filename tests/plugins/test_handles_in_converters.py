"""The handle dtype crosses every converter as 64-bit integer storage, bit for bit and without a copy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as tr

BITS = np.array([[0, 1, 2**31], [2**40 + 5, 2**63, 2**64 - 1]], dtype=np.uint64)
either_storage = pytest.mark.parametrize("storage", [np.int64, np.uint64])


@tr.kernel
def as_integers(ids: tr.array2d[tr.handle], out: tr.array2d[tr.uint64]):
    i, j = tr.tid()
    out[i, j] = tr.uint64(ids[i, j])


def check_import(convert, source, expected, address):
    ids = convert(source, dtype=tr.handle)
    assert (ids.dtype, ids.ptr) == (tr.handle, address)
    for argument in (ids, source):
        out = tr.zeros(ids.shape, dtype=tr.uint64)
        tr.launch(as_integers, dim=ids.shape, inputs=[argument, out])
        assert_array_equal(out.numpy(), expected)


def check_export(convert):
    handles = tr.array(BITS, dtype=tr.handle)
    values = np.from_dlpack(convert(handles))
    assert (values.dtype, values.ctypes.data) == (np.int64, handles.ptr)
    assert_array_equal(values.view(np.uint64), BITS)


@either_storage
def test_dlpack(storage):
    source = BITS.view(storage)[:, ::2]
    check_import(tr.from_dlpack, source, BITS[:, ::2], source.ctypes.data)
    check_export(lambda handles: handles)


@either_storage
def test_torch(storage):
    source = pytest.importorskip("torch").from_numpy(BITS.view(storage).copy()).T
    check_import(tr.from_torch, source, BITS.T, source.data_ptr())
    check_export(tr.to_torch)


@either_storage
def test_jax(storage):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        source = jax.numpy.array(BITS.view(storage))
        check_import(tr.from_jax, source, BITS, source.unsafe_buffer_pointer())
        check_export(tr.to_jax)


@either_storage
def test_paddle(storage):
    source = pytest.importorskip("paddle").from_dlpack(BITS.view(storage).copy())
    check_import(tr.from_paddle, source, BITS, source.data_ptr())
    check_export(tr.to_paddle)


def test_integers_stay_integers():
    assert tr.from_dlpack(BITS.view(np.int64)).dtype is tr.int64
    assert tr.from_dlpack(BITS).dtype is tr.uint64
    assert np.from_dlpack(tr.from_dlpack(BITS)).dtype == np.uint64


@pytest.mark.parametrize("storage", [np.int32, np.float64])
def test_other_storage_is_refused(storage):
    with pytest.raises(TypeError, match="handle, which needs int64 or uint64"):
        tr.from_dlpack(np.zeros(2, storage), dtype=tr.handle)
