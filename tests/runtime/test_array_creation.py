import copy
import gc
import pickle
import weakref
from typing import Any, Literal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import run_python

import treadle as tr
from treadle.types.arrays import ArrayType

pytestmark = pytest.mark.usefixtures("device")

NUMPY_OF = {
    tr.bool: np.bool_,
    tr.int8: np.int8,
    tr.int16: np.int16,
    tr.int32: np.int32,
    tr.int64: np.int64,
    tr.uint8: np.uint8,
    tr.uint16: np.uint16,
    tr.uint32: np.uint32,
    tr.uint64: np.uint64,
    tr.float16: np.float16,
    tr.bfloat16: ml_dtypes.bfloat16,
    tr.float32: np.float32,
    tr.float64: np.float64,
}


@tr.struct
class Particle:
    alive: tr.bool
    position: tr.vec3
    mass: tr.float64


@tr.struct
class Row:
    weights: tr.array(dtype=float)
    label: int


@pytest.mark.parametrize(("dtype", "theirs"), NUMPY_OF.items())
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3), (2, 3, 1, 2)])
def test_constructors_agree_with_numpy(dtype, theirs, shape, device):
    for a, expected in [
        (tr.zeros(shape, dtype), np.zeros(shape, theirs)),
        (tr.ones(shape, dtype), np.ones(shape, theirs)),
    ]:
        assert (a.dtype, a.shape, a.ndim, a.size) == (dtype, shape, len(shape), expected.size)
        assert (a.device, a.capacity, a.is_contiguous, a.writable) == (device, expected.nbytes, True, True)
        assert a.numpy().dtype == np.asarray(a).dtype == theirs
        assert_array_equal(a.numpy(), expected, strict=True)
        assert (a.ptr % 64, a.strides) == (0, expected.strides) if a.size else a.ptr is None
    assert tr.dtype_from_numpy(theirs) is dtype
    assert tr.dtype_to_numpy(dtype) is theirs


@pytest.mark.cpu_only
def test_data_is_copied_and_numpy_shares():
    source = np.arange(4, dtype=np.float32)
    a = tr.array(source)
    source[0] = 9
    a.numpy()[1] = 7
    np.asarray(a)[2] = 8
    assert a.list() == [0, 7, 8, 3]
    assert np.array(a).ctypes.data != a.ptr


@pytest.mark.parametrize(
    ("given", "dtype", "shape"),
    [
        ((4, 3), tr.vec3, (4,)),
        ((3,), tr.vec3, (1,)),
        ((6,), tr.vec3, (2,)),
        ((2, 6), tr.vec3, (2, 2)),
        ((0,), tr.vec3, (0,)),
        ((2, 9), tr.mat33, (2,)),
        ((3, 3), tr.mat33, (1,)),
        ((1, 2, 1, 2, 2, 2), tr.mat22, (1, 2, 1, 2)),
        ((2, 7), tr.transform, (2,)),
    ],
)
@pytest.mark.parametrize("copied", [True, False])
def test_trailing_axes_fold(given, dtype, shape, copied):
    source = np.arange(np.prod(given), dtype=np.float32).reshape(given)
    a = tr.array(source, dtype=dtype, copy=copied)
    assert (a.shape, a.dtype) == (shape, dtype)
    assert a.numpy().ravel().tolist() == source.ravel().tolist()
    assert not a.size or (a.ptr != source.ctypes.data) == copied


def test_shape_reshapes_the_data():
    assert tr.array(np.zeros(12), tr.vec2, shape=(3, -1)).shape == (3, 2)
    assert tr.array(np.zeros(6), shape=(2, 3), copy=False).shape == (2, 3)
    with pytest.raises(ValueError, match=r"6 elements the shape \(4,\)"):
        tr.array(np.zeros(6), shape=4)


def test_lists_of_treadle_values():
    assert tr.array([tr.vec2(1, 2), tr.vec2(3, 4)], dtype=tr.vec2).list() == [tr.vec2(1, 2), tr.vec2(3, 4)]
    assert tr.array([tr.float16(1.5), 2], dtype=tr.float16).list() == [1.5, 2]
    assert tr.array([tr.uint64(2**64 - 1), 1], dtype=tr.uint64).list() == [2**64 - 1, 1]


def test_conversions_keep_every_value_that_fits():
    assert tr.array([2**64 - 1, 2**63 + 1, np.int8(1)], dtype=tr.uint64).list() == [2**64 - 1, 2**63 + 1, 1]
    assert tr.array([2**62 + 1, 2.0], dtype=tr.int64).list() == [2**62 + 1, 2]
    assert tr.array(np.array([-1.9, 127.9]), dtype=tr.int8).list() == [-1, 127]
    assert tr.array([0, 2], dtype=bool).list() == [False, True]
    assert tr.array([np.inf, 0.1, 10**30], dtype=float).list() == np.float32([np.inf, 0.1, 1e30]).tolist()
    assert tr.array(np.arange(3, dtype=">i4")).list() == [0, 1, 2]
    assert tr.array(tr.ones(2, tr.bfloat16), dtype=int).list() == [1, 1]
    assert tr.array(np.array([-1]), dtype=tr.handle).list() == [2**64 - 1]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([128], tr.int8),
        ([-1], tr.uint32),
        (np.array([2**31]), int),
        (np.array([2.0**63]), tr.int64),
        ([2**64], tr.uint64),
        ([2**64 - 1, -1], tr.uint64),
        (np.array([np.nan]), int),
        ([1, np.nan, 2], int),
        ([np.inf], int),
        ([1e39], float),
        ([1e39], tr.bfloat16),
        ([70000], tr.float16),
        ([[0, 0, 300]], tr.vec3ub),
    ],
)
def test_values_that_do_not_fit_are_refused(data, dtype):
    with pytest.raises(OverflowError, match="does not fit"):
        tr.array(data, dtype=dtype)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tr.array([1j], dtype=float), TypeError, "complex"),
        (lambda: tr.array(["1"], dtype=int), TypeError, "cannot be converted"),
        (lambda: tr.array([None], dtype=float), TypeError, "NoneType"),
        (lambda: tr.array([[1], [2, 3]]), ValueError, "rectangular"),
        (lambda: tr.array(np.zeros((2, 4)), dtype=tr.vec3), ValueError, "does not divide"),
        (lambda: tr.array(np.zeros((1,) * 5)), ValueError, "at most 4"),
        (lambda: tr.array(np.zeros(2), dtype=float, copy=False), TypeError, "copy=False.*float64"),
        (lambda: tr.array([1.0], copy=False), TypeError, "copy=False.*list"),
        (lambda: tr.array(tr.zeros(2), dtype=int, copy=False), TypeError, "copy=False.*float32"),
        (lambda: tr.array2d([1.0]), ValueError, "ndim=2"),
        (lambda: tr.array([1], ptr=64), ValueError, "cannot be combined"),
        (lambda: tr.array(shape=2), TypeError, "concrete"),
        (lambda: tr.array(ptr=0, shape=2, dtype=float), ValueError, "not the address"),
        (lambda: tr.array(ptr=66, shape=2, dtype=float), ValueError, "misaligned"),
        (lambda: tr.array(ptr=64, shape=2, dtype=float, capacity=4), ValueError, "needs 8 bytes"),
        (lambda: tr.array(dtype=float, ndim=5), ValueError, "ndim"),
        (lambda: tr.zeros(-1), ValueError, "negative"),
        (lambda: tr.zeros(2.0), TypeError, "shape must be an integer"),
        (lambda: tr.zeros((2**40, 2**40)), OverflowError, "64 bits"),
        (lambda: tr.zeros(2**58), MemoryError, "cannot allocate"),
        (lambda: tr.zeros(2, dtype=str), TypeError, "str"),
        (lambda: tr.zeros(2, device="tpu"), ValueError, "unknown device"),
        (lambda: tr.zeros(2, strides=(4, 4)), ValueError, "one entry for each axis"),
        (lambda: tr.zeros(2, retain_grad=True), ValueError, "requires_grad"),
        (lambda: tr.full(2, 256, tr.uint8), OverflowError, "256"),
        (lambda: tr.full(2, 2**31), OverflowError, "int32"),
        (lambda: tr.full(2, 0.5, int), TypeError, "float"),
        (lambda: tr.full(2, [1.0, 2.0], tr.vec3), TypeError, "vec3"),
        (lambda: tr.zeros_like(np.zeros(2)), TypeError, "Treadle array"),
        (lambda: tr.dtype_from_numpy(np.complex64), TypeError, "complex64"),
        (lambda: tr.dtype_to_numpy(tr.vec3), TypeError, "not a scalar"),
        (lambda: object.__new__(tr.array), TypeError, "not safe"),
    ],
)
def test_bad_arguments_name_their_cause(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_full_infers_and_spreads_its_value():
    values = [(True, tr.bool), (1, tr.int32), (1.0, tr.float32), (tr.quat(), tr.quat), ([1.0, 2.0], tr.vec2d)]
    assert all(tr.full(1, value).dtype is dtype for value, dtype in values)
    assert tr.full(1, [1, 2, 3, 4], tr.mat22).numpy().tolist() == [[[1, 2], [3, 4]]]
    assert tr.full(1, [[1, 2], [3, 4]], tr.mat22).numpy().tolist() == [[[1, 2], [3, 4]]]
    assert tr.ones(1, tr.transform).numpy().tolist() == [[1] * 7]


def test_from_numpy_infers_vectors_and_matrices():
    shapes = [((2,), tr.float32), ((2, 3), tr.vec3), ((2, 4, 4), tr.mat44), ((2, 2, 2, 2), tr.float32)]
    assert all(tr.from_numpy(np.zeros(shape, np.float32)).dtype is dtype for shape, dtype in shapes)
    assert tr.from_numpy(np.zeros((2, 3)), dtype=float).shape == (2, 3)


def test_like_forms_inherit_requires_grad():
    source = tr.full((2, 3), 5.0, tr.vec2, requires_grad=True).transpose()
    source.grad.fill_(1.0)
    made = [tr.zeros_like(source), tr.ones_like(source), tr.full_like(source, 3.0), tr.clone(source)]
    assert [a.numpy().sum() / 12 for a in made] == [0, 1, 3, 5]
    for a in [*made, tr.empty_like(source)]:
        assert (a.shape, a.dtype, a.is_contiguous) == ((3, 2), tr.vec2, True)
        assert not a.grad.numpy().any()
    assert tr.zeros_like(source, requires_grad=False).grad is None


def test_any_strides_can_be_allocated():
    a = tr.zeros((2, 3), int, strides=(-4, 16), requires_grad=True)
    a.assign([[1, 2, 3], [4, 5, 6]])
    assert a.strides == a.grad.strides == (-4, 16)
    assert a.list() == [1, 2, 3, 4, 5, 6]


def test_sizes_are_64_bit():
    a = tr.from_dlpack(np.broadcast_to(np.uint8(7), (2**33, 3)))
    assert a.size == 3 * 2**33
    assert a[2**32 + 1].list() == [7, 7, 7]


@pytest.mark.cpu_only
def test_deleter_runs_once_after_the_last_view():
    memory, calls = np.arange(6, dtype=np.int32), []
    settings = {"ptr": memory.ctypes.data, "dtype": int, "shape": 6, "deleter": lambda *args: calls.append(args)}
    with pytest.raises(ValueError, match="ndim"):
        tr.array(**settings, ndim=2)
    view = tr.array(**settings)[2:][1:].numpy()
    gc.collect()
    assert (view.tolist(), calls) == ([3, 4, 5], [])
    del view
    assert calls == [(memory.ctypes.data, 24)]


def test_annotations():
    assert tr.array[float] == tr.array(dtype=float).__treadle_type__ == ArrayType(tr.float32, 1)
    assert tr.array[tr.vec3, Literal[3]] == tr.array3d[tr.vec3] == tr.array3d(dtype=tr.vec3).__treadle_type__
    assert [form[int].ndim for form in (tr.array1d, tr.array2d, tr.array3d, tr.array4d)] == [1, 2, 3, 4]
    assert tr.array(dtype=Any, ndim=Any) == ArrayType(Any, Any)


@pytest.mark.cpu_only
def test_gradient_buffers():
    a = tr.zeros((2, 2))
    assert (a.grad, a.requires_grad) == (None, False)
    a.requires_grad = True
    first = a.grad
    a.requires_grad = True
    assert a.grad is first
    assert a.__ctype__().grad == first.ptr != a.ptr
    assert a.to("cpu") is a
    assert (a.to("cpu", requires_grad=False).grad, a.grad) == (None, first)
    a.grad = None
    assert (a.requires_grad, a.__ctype__().grad) == (False, 0)

    frozen = np.zeros((2, 2), np.float32)
    frozen.flags.writeable = False
    for grad, error, message in [
        (np.zeros((2, 2)), TypeError, "Treadle array"),
        (tr.zeros((2, 2), int), TypeError, "dtype"),
        (tr.zeros(4), ValueError, "shape"),
        (first.transpose(), ValueError, "strides"),
        (tr.from_dlpack(frozen), ValueError, "read-only"),
    ]:
        with pytest.raises(error, match=message):
            a.grad = grad
    with pytest.raises(ValueError, match="overlap"):
        tr.zeros(3, strides=(0,), requires_grad=True)


def test_cycles_are_collected():
    a = tr.zeros(2)
    a.grad, a.tail = a[...], a[1:]
    watch = weakref.ref(a)
    del a
    gc.collect()
    assert watch() is None


@pytest.mark.cpu_only
def test_struct_arrays_are_numpy_records():
    a = tr.array([Particle(True, tr.vec3(1, 2, 3), 4.0), Particle()])
    records = a.numpy()
    assert records.dtype == np.dtype([("alive", "?"), ("position", "3f4"), ("mass", "f8")], align=True)
    records["mass"][1] = 9
    assert [(p.alive, p.position[2], p.mass) for p in a[::-1].list()] == [(False, 0, 9), (True, 3, 4)]
    assert np.asarray(a)["mass"].tolist() == tr.array(records, dtype=Particle).numpy()["mass"].tolist() == [4, 9]
    assert tr.array(records, dtype=Particle, copy=False).ptr == a.ptr
    a.fill_(0)
    assert not records["position"].any()
    with pytest.raises(TypeError, match="Particle"):
        tr.array(np.zeros(3), dtype=Particle)
    with pytest.raises(TypeError, match="Particle"):
        tr.array([Row()], dtype=Particle)


def filled_through_a_view(row):
    rows = tr.zeros(2, Row)
    rows[:1].fill_(row)
    return rows


@pytest.mark.parametrize(
    "store",
    [
        lambda row: tr.array([row], dtype=Row),
        lambda row: tr.full(2, row),
        lambda row: tr.clone(tr.array([row])[:1]),
        lambda row: tr.array(tr.array([row])),
        filled_through_a_view,
    ],
)
def test_struct_arrays_keep_their_fields_arrays_alive(store):
    row = Row(tr.ones(3), 1)
    watch = weakref.ref(row.weights)
    rows = store(row)
    del row
    gc.collect()
    assert rows.numpy()["weights"]["data"][0] == watch().ptr
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(rows)
    del rows
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_pickles_and_deep_copies_have_their_own_memory(duplicate):
    a = tr.array(np.arange(12).reshape(4, 3), dtype=tr.vec3, requires_grad=True)[::-2]
    a.grad.fill_(2.0)
    b = duplicate(a)
    a.zero_()
    assert b.device is b.grad.device is a.device
    assert b.list() == [tr.vec3(9, 10, 11), tr.vec3(3, 4, 5)]
    assert b.grad.list() == [tr.vec3(2.0)] * 2


@pytest.mark.cpu_only
def test_text_and_length():
    a = tr.array([[1, 2]], dtype=int)
    assert (repr(a), str(a), len(a)) == ("array(shape=(1, 2), dtype=int32)", "[[1 2]]", 1)
    with pytest.raises(TypeError, match="no length"):
        len(tr.zeros(()))


@pytest.mark.parametrize("value", [5.0, 5, np.float32(5), tr.float32(5)])
def test_assign_leaves_single_values_to_fill(value):
    with pytest.raises(TypeError, match="fill_"):
        tr.zeros(3).assign(value)
    lone = tr.zeros(())
    lone.assign(value)
    assert lone[()].shape == () and lone[()].list() == [5]


def test_rank_zero_can_be_an_annotation():
    assert tr.array(dtype=float, ndim=0) == ArrayType(tr.float32, 0)


@pytest.mark.parametrize("shape", [(3, 5), (2, 5, 7)])
def test_arrays_of_unnamed_dtypes_can_be_pickled(shape):
    a = tr.from_numpy(np.random.default_rng(0).random(shape, np.float32))
    twin = pickle.loads(pickle.dumps(a))
    assert twin.dtype is a.dtype
    assert_array_equal(twin.numpy(), a.numpy())


@pytest.mark.parametrize(("dtype", "bits"), [(tr.uint8, 8), (tr.uint32, 32), (tr.vec2ui, 32), (tr.handle, 64)])
def test_a_negative_fill_value_keeps_its_bits_in_an_unsigned_dtype(dtype, bits):
    assert set(tr.full(2, -1, dtype).numpy().ravel().tolist()) == {2**bits - 1}
    with pytest.raises(OverflowError, match="does not fit"):
        tr.full(2, -(2 ** (bits - 1)) - 1, dtype)


def test_from_numpy_takes_a_list_with_a_dtype():
    assert tr.from_numpy([[1, 2, 3]], dtype=tr.vec3).list() == [tr.vec3(1, 2, 3)]


def test_common_slips_are_explained():
    with pytest.raises(TypeError, match="no keyword `dtyp`; did you mean `dtype`"):
        tr.zeros(2, dtyp=float)
    with pytest.raises(TypeError, match="fill_"):
        tr.zeros(2)[0] = 1.0


def test_forms_that_warp_takes():
    assert [make(n=3, dtype=tr.vec2).shape for make in (tr.empty, tr.zeros, tr.ones, tr.full)] == [(3,)] * 4
    with pytest.raises(TypeError, match="`n` is another name for `shape`"):
        tr.zeros(2, n=3)
    columns = tr.array(np.arange(6).reshape(2, 3, 1), dtype=tr.vec3)
    assert columns.list() == [tr.vec3(0, 1, 2), tr.vec3(3, 4, 5)]
    assert tr.full(1, tr.vec3(1, 2, 3), dtype=tr.vec3d).list() == [tr.vec3d(1, 2, 3)]
    assert tr.full(1, tr.vec4(1, 2, 3, 4), dtype=tr.quat).list() == [tr.quat(1, 2, 3, 4)]
    with pytest.raises(TypeError, match="is a float"):
        tr.full(1, tr.vec3(1.5), dtype=tr.vec3i)


def test_assign_from_numpy_memory_that_is_the_arrays_own_or_unaligned():
    a = tr.array([1, 2, 3, 4], dtype=float)
    a[1:].assign(a.numpy()[:3])
    assert a.list() == [1, 1, 2, 3]
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    unaligned[:] = 5, 6, 7, 8
    a.assign(unaligned)
    unaligned[:] = 0
    assert a.list() == [5, 6, 7, 8]


OVERWRITTEN_STRUCTS = """
import weakref
import treadle as tr

@tr.struct
class Row:
    weights: tr.array[float]

tr.set_device("cpu")
rows, watches = tr.zeros(2, Row), []
for write in rows.fill_, lambda row: rows.assign([row, row]), rows[:1].fill_:
    row = Row()
    row.weights = tr.ones(2)
    watches.append(weakref.ref(row.weights))
    write(row)
del row
assert [watch() is not None for watch in watches] == [False, True, True]
"""


@pytest.mark.cpu_only
def test_structs_that_are_all_overwritten_let_go_of_their_arrays():
    run_python("-c", OVERWRITTEN_STRUCTS)  # in a process that has queued nothing
