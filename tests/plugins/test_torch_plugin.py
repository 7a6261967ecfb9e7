import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import treadle as tr

torch = pytest.importorskip("torch")

WRITES = [
    tr.array.zero_,
    lambda a: a.fill_(2.0),
    lambda a: a.assign([2.0]),
    lambda a: tr.copy(a[1:].view(int), tr.zeros(1, int)),
    lambda a: tr.from_dlpack(tr.to_dlpack(a))[1:].zero_(),
]


def test_dtypes_and_devices():
    for name in ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]:
        assert tr.dtype_from_torch(getattr(torch, name)) is getattr(tr, name)
        assert tr.dtype_to_torch(getattr(tr, name)) == getattr(torch, name)
    assert tr.dtype_from_torch(torch.uint32) is tr.uint32
    assert [tr.dtype_to_torch(dtype) for dtype in (tr.uint32, tr.handle)] == [torch.int32, torch.int64]
    assert tr.device_from_torch(torch.device("cpu", 0)) is tr.get_device("cpu")
    assert tr.device_to_torch("cpu") == "cpu"
    for convert, value in [(tr.dtype_from_torch, torch.complex64), (tr.dtype_to_torch, tr.vec3)]:
        with pytest.raises(TypeError, match="dtype"):
            convert(value)
    with pytest.raises(ValueError, match="meta"):
        tr.device_from_torch("meta")


def test_dtype_folds_and_aliases():
    t = -torch.arange(12, dtype=torch.int32).reshape(4, 3)
    a = tr.from_torch(t[::2], dtype=tr.vec3ui)
    assert (a.shape, a.strides, a.ptr) == ((2,), (24,), t.data_ptr())
    assert a.numpy()[0].tolist() == [0, 2**32 - 1, 2**32 - 2]
    assert tr.to_torch(tr.zeros((1, 1, 1, 2), tr.mat22)).shape == (1, 1, 1, 2, 2, 2)
    assert tr.array(t.T, dtype=tr.vec4).numpy().tolist() == t.T.tolist()


@pytest.mark.parametrize("route", [tr.from_torch, tr.from_dlpack, lambda t: tr.array(t, copy=False)])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, BufferError, "wrong sign"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), TypeError, "complex64"),
        (lambda: torch.ones(2, dtype=torch.float8_e4m3fn), TypeError, "8-bit"),
        (lambda: torch.ones(2).to_sparse(), BufferError, "storage"),
        (lambda: torch.ones(2, device="meta"), BufferError, "meta"),
        (lambda: torch._efficientzerotensor(2), BufferError, "no memory"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), BufferError, "memory"),
    ],
)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_tensors_whose_memory_is_not_their_value_are_refused(route, make, error, message):
    with pytest.raises(error, match=message):
        route(make())


def test_tensors_inside_a_function_transform_are_refused():
    with pytest.raises(BufferError, match="storage"):
        torch.func.vmap(tr.from_torch)(torch.ones(2, 2))


def test_copy_makes_the_unshareable_usable():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert tr.from_torch(negated, copy=True).list() == [-2]
    assert tr.from_torch(torch.eye(3).T[:2], tr.vec3, copy=True).is_contiguous
    with pytest.raises(TypeError, match="ndarray"):
        tr.from_torch(np.zeros(2))


def test_a_reversed_array_never_reaches_torch():
    a = tr.from_dlpack(np.arange(4.0).reshape(2, 2)[:, ::-1])
    for route in (tr.to_torch, torch.from_dlpack):
        with pytest.raises(BufferError, match="negative stride"):
            route(a)
    assert tr.to_torch(a, copy=True).tolist() == [[1, 0], [3, 2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", [tr.from_torch, tr.from_dlpack])
def test_torch_cannot_free_the_memory_under_an_array(route, dtype):
    t = torch.ones(100_000, dtype=dtype)
    a = route(t)
    with pytest.raises(RuntimeError, match="not resizable"):
        t.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not resizable"):
        t.resize_(1_000_000)
    storage = weakref.ref(t.untyped_storage())
    t.data = torch.zeros(1, dtype=dtype)
    gc.collect(generation=0)
    assert storage().data_ptr() == a.ptr
    assert a[-1:].list() == [1]
    del a
    assert storage() is None


def test_read_only_memory_is_still_shared():
    source = np.ones(2)
    source.flags.writeable = False
    assert tr.to_torch(tr.from_dlpack(source)).data_ptr() == source.ctypes.data


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("origin", ["torch", "dlpack", "treadle"])
def test_a_write_invalidates_what_autograd_saved(write, origin):
    if origin == "treadle":
        a = tr.ones(3)
        t = tr.to_torch(a)
    else:
        t = torch.ones(3)
        a = getattr(tr, f"from_{origin}")(t)
    loss = (torch.ones(3, requires_grad=True) * t).sum()
    tr.clone(a)
    loss.backward(retain_graph=True)
    write(a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_parameters_can_be_written():
    with torch.inference_mode():
        t = torch.ones(2)
    parameter = torch.nn.Parameter(torch.ones(2))
    for tensor in (t, parameter):
        tr.from_torch(tensor).zero_()
        assert not tensor.any()
    assert parameter._version == 1


def test_a_gradient_is_never_dropped_in_silence():
    t = torch.ones(2, requires_grad=True)
    with pytest.raises(BufferError, match="from_torch"):
        tr.from_dlpack(t)
    assert tr.from_torch(t, requires_grad=False).grad is None
    assert t.grad is None


@pytest.mark.parametrize("layout", [lambda t: t, lambda t: t[::2], lambda t: t.transpose(0, 1)])
@pytest.mark.parametrize("earlier_backward", [False, True])
@pytest.mark.filterwarnings("ignore:grad and param do not obey")  # torch would rather have no gaps in a gradient
def test_one_gradient_buffer_is_shared_both_ways(layout, earlier_backward):
    t = layout(torch.ones(4, 2, 3)).requires_grad_()
    weights = torch.arange(t.numel()).reshape(t.shape).float()
    if earlier_backward:
        (t * weights).sum().backward()
    a = tr.from_torch(t, dtype=tr.vec3)
    (t * weights).sum().backward()
    assert a.grad.numpy().tolist() == (weights * (1 + earlier_backward)).tolist()
    a.grad.fill_(5.0)
    assert (t.grad == 5).all()
    assert tr.from_torch(t).grad.ptr == a.grad.ptr


@pytest.mark.filterwarnings("error")
def test_gradient_options():
    leaf = torch.ones(2, requires_grad=True)
    given = torch.zeros(2)
    assert tr.from_torch(leaf, grad=given).grad.ptr == given.data_ptr()
    ours = tr.zeros(2)
    assert tr.from_torch(leaf, grad=ours, retain_grad=True).grad is ours
    assert leaf.grad is None
    for t in (leaf * 2, torch.ones(2)):
        assert tr.from_torch(t, requires_grad=True).grad.ptr == t.grad.data_ptr()
    descriptor = tr.from_torch(leaf, return_ctype=True)
    assert (descriptor.data, descriptor.grad) == (leaf.data_ptr(), leaf.grad.data_ptr())
    assert (descriptor.ndim, descriptor.shape, descriptor.strides) == (1, (2,), (4,))
    with pytest.raises(ValueError, match="strides"):
        tr.from_torch(leaf, grad=torch.zeros(4)[::2])
    with pytest.raises(ValueError, match="overlap"):
        tr.from_torch(torch.ones(1).expand(3).requires_grad_())


def test_to_torch_shares_the_gradient():
    a = tr.ones(2, tr.vec2, requires_grad=True)
    (3 * tr.to_torch(a)).sum().backward()
    assert a.grad.numpy().tolist() == [[3, 3]] * 2
    assert tr.to_torch(a[::-1], copy=True).grad.tolist() == [[3, 3]] * 2
    assert not tr.to_torch(a, requires_grad=False).requires_grad
    assert tr.to_torch(tr.ones(2), requires_grad=True).requires_grad


def test_streams_need_cuda():
    with pytest.raises(ValueError, match="only on CUDA"):
        tr.stream_to_torch(tr.Stream("cpu"))
    with pytest.raises(TypeError, match="not Stream"):
        tr.stream_from_torch(tr.Stream("cpu"))


@pytest.mark.parametrize("derive", [torch.Tensor.detach, torch.nn.Parameter, lambda t: t[:]])
def test_a_write_is_reported_after_the_exported_tensor_is_gone(derive):
    a = tr.ones(3)
    loss = (torch.ones(3, requires_grad=True) * derive(tr.to_torch(a))).sum()
    for _ in range(40):  # the records of these are pruned
        tr.to_torch(a)
    a.fill_(5.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_export_does_not_keep_its_array_for_ever():
    a = tr.ones(3)
    t, watch = tr.to_torch(a).detach(), weakref.ref(a)
    del a, t
    tr.zeros(1)  # releases deleted exports
    assert watch() is None


def test_a_tensor_that_holds_its_own_array_is_collected():
    t = torch.ones(3)
    t.array, watch = tr.from_torch(t), weakref.ref(t)
    del t
    gc.collect()
    assert watch() is None


def test_a_shared_tensor_cannot_move_to_shared_memory():
    t = torch.ones(1000)
    arrays = [tr.from_torch(t), tr.from_dlpack(t[1:])]
    while arrays:
        with pytest.raises(RuntimeError, match="before giving it to Treadle"):
            t.share_memory_()
        arrays.pop().fill_(2.0)
    a = tr.from_torch(t.share_memory_())
    assert t.share_memory_().data_ptr() == a.ptr and a.list() == [2] * 1000


def assigned(t):
    a = tr.zeros(2)
    a.assign(t)
    return a


@pytest.mark.parametrize("copied", [tr.array, assigned, lambda t: tr.from_dlpack(t, copy=True)])
def test_copying_takes_the_values_and_leaves_the_tensor_alone(copied):
    t = torch.ones(2)
    assert copied(t).list() == copied(torch.ones(2, requires_grad=True)).list() == [1, 1]
    assert t.resize_(1000).numel() == 1000
    assert copied(torch.tensor([1 + 2j, 3j]).conj().imag).list() == [-2, -3]


def test_a_copy_has_its_own_gradient():
    t = torch.ones(2, 3, requires_grad=True)
    assert not tr.from_torch(t, tr.vec3, copy=True).grad.numpy().any() and t.grad is None
    (2 * t).sum().backward()
    a = tr.from_torch(t, tr.vec3, copy=True)
    assert a.grad.list() == [tr.vec3(2.0)] * 2
    a.grad.zero_()
    assert (t.grad == 2).all()


def test_a_torch_dtype_points_to_its_translation():
    with pytest.raises(TypeError, match="dtype_from_torch"):
        tr.from_torch(torch.ones(2), dtype=torch.float32)


def test_a_tensor_that_was_converted_can_still_be_saved_and_copied():
    t = torch.arange(3.0)
    a = tr.from_torch(t)
    for twin in (pickle.loads(pickle.dumps(t)), copy.deepcopy(t)):
        assert twin.share_memory_().tolist() == a.list()


def test_an_array_can_be_written_after_an_export_in_inference_mode():
    a = tr.ones(2)
    with torch.inference_mode():
        t = tr.to_torch(a)
    a.fill_(3.0)
    assert t.tolist() == [3, 3]
