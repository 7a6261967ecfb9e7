import gc
import weakref

import numpy as np
import pytest
from programs import run_python

import treadle as tr

paddle = pytest.importorskip("paddle")


def leaf(shape):
    t = paddle.ones(shape)
    t.stop_gradient = False
    return t


def test_dtypes_and_devices():
    for name in ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]:
        assert tr.dtype_from_paddle(getattr(paddle, name)) is getattr(tr, name)
        assert tr.dtype_to_paddle(getattr(tr, name)) == getattr(paddle, name)
    assert [tr.dtype_to_paddle(dtype) for dtype in (tr.uint32, tr.handle)] == [paddle.int32, paddle.int64]
    for place in ("cpu", paddle.CPUPlace(), paddle.ones([1]).place):
        assert tr.device_from_paddle(place) is tr.get_device("cpu")
    assert tr.device_to_paddle("cpu") == "cpu"
    with pytest.raises(TypeError, match="no Treadle dtype"):
        tr.dtype_from_paddle(paddle.complex64)


def test_uint16_and_bfloat16_stay_apart_and_handles_are_usable():
    assert tr.to_paddle(tr.ones(2, tr.uint16)).dtype == paddle.uint16
    assert tr.to_paddle(tr.ones(2, tr.bfloat16)).astype("float32").tolist() == [1, 1]
    assert (tr.to_paddle(tr.array([2**40, 5], dtype=tr.handle))[:1].clone() + 1).tolist() == [2**40 + 1]


def test_offsets_and_negative_strides():
    a = tr.array([0, 1, 2, 3], dtype=int)
    assert tr.to_paddle(a[2:]).tolist() == paddle.from_dlpack(a[2:]).tolist() == [2, 3]
    for route in (tr.to_paddle, paddle.from_dlpack):
        with pytest.raises(BufferError, match="negative stride"):
            route(a[::-1])
    assert tr.to_paddle(a[::-1], copy=True).tolist() == [3, 2, 1, 0]
    reversed_tensor = paddle.arange(4)[::-1]
    assert tr.from_paddle(reversed_tensor).list() == tr.from_paddle(reversed_tensor, copy=True).list() == [3, 2, 1, 0]


def test_tensors_without_plain_memory_are_refused():
    with pytest.raises(BufferError, match="sparse"):
        tr.from_paddle(paddle.eye(2).to_sparse_coo(2))
    with pytest.raises(TypeError, match="ndarray"):
        tr.from_paddle(np.ones(2))


def test_exports_of_one_address_neither_leak_nor_release_early():
    a = tr.ones(8)
    watch = weakref.ref(a)
    for _ in range(5):
        t = tr.to_paddle(a)
    survivor, short = t[2:].detach(), tr.to_paddle(a[:2])
    del a, t, short
    assert watch() is not None
    assert survivor.tolist() == [1] * 6
    del survivor
    assert watch() is None


def test_a_write_bumps_the_version():
    a, t = tr.ones(2), leaf([2])
    exported = tr.to_paddle(a)
    a.zero_()
    tr.from_paddle(t)[1:].zero_()
    assert (exported.inplace_version, t.inplace_version) == (1, 1)


@pytest.mark.parametrize("earlier_backward", [False, True])
def test_one_gradient_buffer_is_shared_both_ways(earlier_backward):
    t = leaf([2, 3])
    if earlier_backward:
        (2 * t).sum().backward()
    a = tr.from_paddle(t, dtype=tr.vec3)
    (2 * t).sum().backward()
    assert a.grad.list() == [tr.vec3(2.0 + 2 * earlier_backward)] * 2
    a.grad.fill_(5.0)
    assert t.grad.tolist() == [[5] * 3] * 2


def test_gradient_options():
    t, given = leaf([2]), paddle.zeros([2])
    with pytest.raises(BufferError, match="from_paddle"):
        tr.from_dlpack(t)
    assert tr.from_paddle(t, requires_grad=False).grad is None
    assert tr.from_paddle(t, grad=given, return_ctype=True).grad == given.data_ptr()
    assert t.grad is None
    assert tr.from_paddle(t * 2, retain_grad=True).grad.list() == [0, 0]


def test_a_strided_gradient_is_refused_since_paddle_would_reorder_it():
    t = paddle.ones([2, 3]).T.detach()
    t.stop_gradient = False
    with pytest.raises(ValueError, match="contiguous"):
        tr.from_paddle(t)
    assert tr.from_paddle(t, copy=True).grad.list() == [0] * 6 and t.grad is None
    (t * paddle.arange(6.0).reshape([3, 2])).sum().backward()
    a = tr.from_paddle(t, copy=True)
    assert a.grad.list() == [0, 1, 2, 3, 4, 5]
    a.grad.zero_()
    assert t.grad.sum() == 15
    with pytest.raises(ValueError, match="contiguous"):
        tr.to_paddle(a.transpose())


def test_to_paddle_shares_the_gradient():
    a = tr.ones(2, tr.vec2, requires_grad=True)
    t = tr.to_paddle(a)
    (3 * t).sum().backward()
    assert a.grad.numpy().tolist() == [[3, 3]] * 2
    assert tr.to_paddle(a, requires_grad=False).stop_gradient


def test_nested_imports_and_exit_neither_hang_nor_crash():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    script = """if True:
        import weakref, jax, numpy as np, paddle, torch, treadle as tr
        for export in (tr.to_paddle, paddle.from_dlpack):
            source = np.ones(8, np.float32)
            watch = weakref.ref(source)
            outer = export(tr.from_paddle(paddle.from_dlpack(source))[1:])
            del source, outer  # the deleter of one Paddle import releases another
            tr.empty(1)
            assert watch() is None
        alive = [to(tr.ones(4)) for to in (tr.to_torch, tr.to_jax, tr.to_paddle, paddle.from_dlpack, np.from_dlpack)]
        alive += [tr.to_torch(tr.from_dlpack(tensor)) for tensor in alive]
        pending = alive[1] + 1
        print("done")
    """
    assert run_python("-c", script).stdout == "done\n"


def test_the_route_for_cuda_memory_releases_repeated_imports():
    from treadle_paddle.convert import _share_by_dlpack

    a = tr.array([1, 2, 3, 4], dtype=float)
    watch = weakref.ref(a)
    for _ in range(3):
        t = _share_by_dlpack(a[::2])
    del a
    assert (t.tolist(), t.data_ptr()) == ([1, 3], watch().ptr)
    del t
    gc.collect()
    tr.zeros(1)  # releases deleted exports
    assert watch() is None


def test_streams_need_cuda():
    for convert in (tr.stream_from_paddle, tr.stream_to_paddle):
        with pytest.raises(ValueError, match="only on CUDA"):
            convert("cpu")
    with pytest.raises(TypeError, match="not float"):
        tr.stream_from_paddle(1.5)


@pytest.mark.parametrize("key", [np.s_[:3], np.s_[::2]])
@pytest.mark.parametrize("route", ["to_paddle", "for CUDA"])
def test_a_write_is_reported_after_the_exported_tensor_is_gone(route, key):
    from treadle_paddle.convert import _share_by_dlpack

    a = tr.ones(6)
    loss = (leaf([3]) * (tr.to_paddle if route == "to_paddle" else _share_by_dlpack)(a[key])).sum()
    a.fill_(5.0)
    with pytest.raises(Exception, match="inplace"):
        loss.backward()
    watch = weakref.ref(a)
    del a, loss
    gc.collect()
    tr.zeros(1)  # releases deleted exports
    assert watch() is None
