import array as stdlib_array
import ctypes
import gc
import importlib.util
import threading
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from foreign_dlpack import IS_COPIED, READ_ONLY, Legacy, Producer, Versioned, consume, delete, new_capsule, peek
from numpy.testing import assert_array_equal
from programs import run_cpp_compiler, run_python

import treadle as tr

HERE = Path(__file__).parent
both_kinds = pytest.mark.parametrize("kind", [Legacy, Versioned])


def numbers(count=6):
    return np.arange(count, dtype=np.int32)


def export(a, kind, **request):
    return a.__dlpack__(max_version=(1, 3) if kind is Versioned else None, **request)


def test_struct_layouts_match_the_header_that_torch_installs():
    torch = importlib.util.find_spec("torch") or pytest.skip("needs torch")
    folders = [Path(torch.origin).parent / "include", HERE.parents[1] / "native/src"]
    run_cpp_compiler("-fsyntax-only", *(f"-I{folder}" for folder in folders), HERE / "dlpack_layout.cpp")


# ---- Import ----


@both_kinds
def test_import_applies_the_byte_offset_to_reads_and_writes(kind):
    base = numbers(8)
    producer = Producer(base, kind, shape=(5,), byte_offset=12)
    a = tr.from_dlpack(producer)
    assert a.list() == [3, 4, 5, 6, 7]
    tr.copy(a, tr.zeros(5, int))
    assert base.tolist() == [0, 1, 2, 0, 0, 0, 0, 0]
    del a


@both_kinds
def test_the_deleter_runs_once_after_the_last_view(kind):
    producer = Producer(numbers(), kind)
    view = tr.from_dlpack(producer)[1:][1:].numpy()
    gc.collect()
    assert (producer.deletions, view.tolist()) == (0, [2, 3, 4, 5])
    del view
    assert producer.deletions == 1


def test_a_deleter_may_be_null_or_run_while_an_exception_unwinds():
    producer = Producer(numbers())
    with pytest.raises(TypeError, match="unsupported operand"):
        tr.from_dlpack(producer) << None
    assert producer.deletions == 1
    producer.managed.deleter = type(producer.managed.deleter)()
    assert tr.from_dlpack(producer).size == 6


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"shape": (2, 3)}, [[0, 1, 2], [3, 4, 5]]), ({"shape": ()}, 0), ({"shape": (0, 3), "data": None}, [])],
)
def test_null_strides_shape_and_data(fields, expected):
    producer = Producer(numbers(), **fields)
    assert tr.from_dlpack(producer).numpy().tolist() == expected
    assert np.from_dlpack(tr.clone(tr.from_dlpack(producer))).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "flags", "writable"),
    [(Legacy, 0, True), (Versioned, 0, True), (Versioned, READ_ONLY, False), (Versioned, IS_COPIED, False)],
)
def test_flags_decide_whether_an_import_is_writable(kind, flags, writable):
    producer = Producer(numbers(), kind, flags=flags)
    assert tr.from_dlpack(producer).writable == writable


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"device_type": 10}, BufferError, "not in CPU or CUDA memory"),
        ({"major": 2}, BufferError, "DLPack 2.0"),
        ({"lanes": 2}, TypeError, "2 lanes"),
        ({"code": 3, "bits": 64}, TypeError, "type code 3"),
        ({"code": 5, "bits": 64}, TypeError, "complex64"),
        ({"code": 10, "bits": 8}, TypeError, "8-bit"),
        ({"bits": 0}, TypeError, "0-bit"),
        ({"data": None}, BufferError, "no memory"),
        ({"byte_offset": 2, "shape": (2,)}, ValueError, "misaligned"),
        ({"shape": (-1,)}, ValueError, "negative size"),
        ({"shape": (1,) * 5}, ValueError, "at most 4"),
        ({"shape": (1,) * 9}, ValueError, "at most 4"),
    ],
)
def test_tensors_that_cannot_be_arrays_are_refused(fields, error, message):
    producer = Producer(numbers(), **fields)
    with pytest.raises(error, match=message):
        tr.from_dlpack(producer)
    assert producer.deletions == 0  # the capsule is still the producer's


def test_only_a_successful_import_consumes_a_capsule():
    capsule = numbers().__dlpack__()
    with pytest.raises(TypeError, match="int32 data cannot be viewed as float32"):
        tr.from_dlpack(capsule, dtype=float)
    assert tr.from_dlpack(capsule).size == 6
    with pytest.raises(ValueError, match="unused"):
        tr.from_dlpack(capsule)


def test_the_exchange_table_of_our_major_version_is_preferred():
    export_function = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))

    class Table(ctypes.Structure):
        _fields_ = [
            ("version", ctypes.c_uint32 * 2),
            ("older", ctypes.c_void_p),
            ("allocate", ctypes.c_void_p),
            ("export", export_function),
        ]

    @export_function
    def by_table(producer, out):
        out[0] = ctypes.addressof(producer.managed)
        return 0

    class Modern(Producer):
        older = Table((1, 3), export=by_table)
        newer = Table((2, 0), ctypes.addressof(older))
        __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(newer), b"dlpack_exchange_api", None)
        __dlpack__ = None

    producer = Modern(numbers())
    assert tr.from_dlpack(producer).list() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(TypeError, match="float32"):
        tr.from_dlpack(producer, dtype=float)
    assert producer.deletions == 2


def test_dtype_folds_and_aliases():
    source = -numbers(24).reshape(2, 3, 2, 2)
    assert tr.from_dlpack(source[::-1], tr.types.matrix((2, 2), int)).shape == (2, 3)
    assert_array_equal(tr.from_dlpack(source[:, ::2], tr.vec2ui).numpy(), source[:, ::2].view(np.uint32))
    assert tr.from_dlpack(np.array([True]), tr.uint8).list() == [1]
    with pytest.raises(ValueError, match=r"must end in \(3,\)"):
        tr.from_dlpack(source, tr.vec3i)
    with pytest.raises(ValueError, match="contiguous"):
        tr.from_dlpack(source.swapaxes(2, 3), tr.vec2i)
    with pytest.raises(TypeError, match="int32 data cannot be viewed as int64"):
        tr.from_dlpack(source, tr.int64)
    with pytest.raises(TypeError, match="bool"):
        tr.from_dlpack(np.uint8([2]), bool)


def test_buffers_and_the_array_interface():
    class Described:
        def __init__(self, values):
            self.values, self.__array_interface__ = values, values.__array_interface__

    assert not tr.from_dlpack(b"ab").writable
    floats = stdlib_array.array("f", [1, 2])
    tr.from_dlpack(floats).fill_(3.0)
    assert floats.tolist() == [3, 3]
    a = tr.from_dlpack(Described(numbers().reshape(3, 2)[::-1]), tr.vec2i)
    gc.collect()
    assert a.numpy().tolist() == [[4, 5], [2, 3], [0, 1]]
    with pytest.raises(TypeError, match="not list"):
        tr.from_dlpack([1, 2])


@pytest.mark.parametrize("shape", [(3, 2), (1, 2, 1, 3, 2)])
def test_numpy_bfloat16_is_shared(shape):
    source = np.ones(shape, ml_dtypes.bfloat16)
    a = tr.from_dlpack(source, tr.types.vector(2, tr.bfloat16))
    assert (a.ptr, a.shape) == (source.ctypes.data, shape[:-1])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (np.zeros(2, ">f4"), TypeError, "byte order"),
        (np.zeros(2, "f4,i4"), TypeError, "struct"),
        (np.zeros(2, "f4,i1")["f0"], ValueError, "misaligned"),
        (np.zeros(2, np.complex64), TypeError, "complex64"),
        (np.zeros(2, np.longdouble), TypeError, "no Treadle dtype"),
        (np.zeros(2, object), TypeError, "object"),
    ],
)
def test_numpy_arrays_that_cannot_be_shared(source, error, message):
    with pytest.raises(error, match=message):
        tr.from_dlpack(source)


def test_an_import_keeps_numpy_memory_in_place_until_released():
    source = np.full(64, 2.5, np.float32)
    watch, a = weakref.ref(source), tr.from_dlpack(source)
    with pytest.raises(ValueError, match="resize"):
        source.resize(10_000)
    del source
    gc.collect()
    assert a.numpy().sum() == 160
    del a
    assert watch() is None


def test_booleans_cross_both_ways_without_a_copy():
    mask = np.arange(4) % 3 == 0
    a = tr.from_dlpack(mask)
    back, again = np.from_dlpack(a), tr.from_dlpack(tr.to_dlpack(a))
    mask[1] = True
    assert (a.dtype, again.dtype, back.dtype) == (tr.bool, tr.bool, np.bool_)
    assert back.tolist() == again.list() == [True, True, False, True]


# ---- Export ----


@both_kinds
def test_exports_suit_every_consumer(kind):
    a = tr.zeros((4, 5), tr.vec3h)[1::2, 2:]
    capsule = export(a, kind)
    managed = peek(capsule, kind)
    tensor = managed.tensor
    assert (tensor.data, tensor.byte_offset, tensor.device_type, tensor.device_id) == (a.ptr, 0, 1, 0)
    assert (tensor.code, tensor.bits, tensor.lanes) == (2, 16, 1)
    assert (tensor.shape[: tensor.ndim], tensor.strides[:3]) == ([2, 3, 3], [30, 3, 1])
    assert managed.manager_ctx
    assert a.__dlpack_device__() == (1, 0)


def test_export_options():
    source = numbers()
    source.flags.writeable = False
    a = tr.from_dlpack(source)
    capsules = [export(a, Versioned, dl_device=(1, 0), copy=copied) for copied in (None, False, True)]
    shared, forced, copied = (peek(capsule, Versioned) for capsule in capsules)
    assert (shared.major, shared.flags, forced.flags, copied.flags) == (1, READ_ONLY, READ_ONLY, IS_COPIED)
    assert shared.tensor.data == forced.tensor.data == a.ptr != copied.tensor.data
    assert not np.from_dlpack(a).flags.writeable
    legacy = a.__dlpack__(max_version=(0, 8), stream=-1)
    assert peek(legacy, Legacy).tensor.data == a.ptr
    with pytest.raises(BufferError, match="stream"):
        a.__dlpack__(stream=1)
    with pytest.raises(BufferError, match="device"):
        a.__dlpack__(dl_device=(2, 0))


def test_negative_strides_leave_only_as_a_copy():
    a = tr.array(numbers(3))[::-1]
    with pytest.raises(BufferError, match="negative stride"):
        tr.to_dlpack(a)
    assert np.from_dlpack(a, copy=True).tolist() == tr.from_dlpack(a).list() == [2, 1, 0]
    assert np.from_dlpack(tr.from_dlpack(numbers(2).reshape(1, 2)[::-1])).tolist() == [[0, 1]]


def test_only_arrays_of_numbers_are_exported():
    @tr.struct
    class Pair:
        a: int

    with pytest.raises(TypeError, match="Pair"):
        tr.to_dlpack(tr.zeros(1, Pair))
    with pytest.raises(TypeError, match="Treadle array"):
        tr.to_dlpack(numbers())


@both_kinds
def test_an_unused_capsule_releases_its_array(kind):
    a = tr.zeros(2)
    watch, capsule = weakref.ref(a), export(a, kind)
    del a
    assert watch() is not None
    del capsule
    assert watch() is None


@both_kinds
def test_deleters_run_on_any_thread_without_the_gil(kind):
    watches = []

    def work():
        for _ in range(500):
            a = tr.zeros(2)
            watches.append(weakref.ref(a))
            delete(consume(export(a, kind), kind))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    tr.empty(1)  # any allocation releases what other threads have deleted
    assert (len(watches), sum(watch() is not None for watch in watches)) == (2000, 0)


def test_a_deleter_never_waits_for_the_gil():
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    managed, thread = consume(export(tr.zeros(2), Legacy), Legacy), ctypes.c_void_p()
    assert libc.pthread_create(ctypes.byref(thread), None, managed.deleter, ctypes.byref(managed)) == 0
    assert libc.pthread_join(thread, None) == 0


def test_deleters_run_during_and_after_interpreter_exit():
    script = """if True:
        import ctypes, numpy as np, treadle as tr
        from foreign_dlpack import Legacy, consume
        during = np.from_dlpack(tr.from_dlpack(np.from_dlpack(tr.zeros(4))))
        after = consume(tr.to_dlpack(tr.zeros(4)), Legacy)
        library = ctypes.byref(after)  # Any address will do. With null, ThreadSanitizer drops the argument.
        assert ctypes.CDLL(None)["__cxa_atexit"](after.deleter, ctypes.byref(after), library) == 0
    """
    assert run_python("-c", script).stderr == ""


def test_round_trips_through_our_own_capsules_do_not_pile_up():
    first = tr.from_dlpack(tr.to_dlpack(tr.ones(2)))
    watch, last = weakref.ref(first), tr.from_dlpack(tr.to_dlpack(first))
    del first
    gc.collect()
    assert watch() is None and last.numpy().tolist() == [1, 1]
