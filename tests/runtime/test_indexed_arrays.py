import copy
import gc
import pickle
from typing import Any, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as tr


def ints(values):
    return tr.array(np.array(values, np.int32))


def counting(*shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return values, tr.array(values)


@st.composite
def selections(draw):
    """A shape, and for each axis None or indices, which may repeat, be negative or be none at all."""
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    return shape, [draw(st.none() | st.lists(st.integers(-size, size - 1), max_size=6)) for size in shape]


def select(shape, lists):
    values, data = counting(*shape)
    key = np.ix_(*(np.array(range(n) if each is None else each, int) for n, each in zip(shape, lists, strict=True)))
    return values, key, tr.indexedarray(data, [None if each is None else ints(each) for each in lists])


@given(selections())
def test_reading_agrees_with_numpy(selection):
    values, key, view = select(*selection)
    assert (view.shape, view.size, view.ndim) == (values[key].shape, values[key].size, values.ndim)
    assert_array_equal(view.numpy(), values[key])


@given(selections().filter(lambda selection: len(selection[0]) < 3))
def test_writing_agrees_with_numpy(selection):
    values, key, view = select(*selection)
    view.fill_(-1.0)
    values[key] = -1
    assert_array_equal(view.data.numpy(), values)
    values[key] = new = -counting(*view.shape)[0]
    view.assign(new)
    assert_array_equal(view.data.numpy(), values)


@pytest.mark.parametrize("repeats", ["many", "one", "none"])
def test_the_last_of_repeated_indices_wins_on_many_threads(device, repeats):
    count = 200_000 if device.is_cpu else 4096
    indices = np.random.default_rng(0).permutation(count).astype(np.int32)
    if repeats == "many":
        indices = indices % 100 - 50
    elif repeats == "one":
        indices[0] = indices[-1] - count
    source = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
    target, expected = tr.zeros(count, tr.vec3), np.zeros((count, 3), np.float32)
    tr.copy(target[tr.array(indices)], tr.array(source, tr.vec3))
    expected[indices] = source
    assert_array_equal(target.numpy(), expected)


def test_an_array_may_index_itself():
    cycle = np.roll(np.arange(100, dtype=np.int32), -30)
    a, b = tr.array(cycle), tr.array(cycle)
    a[a].assign(np.arange(100))
    assert_array_equal(a.numpy(), np.argsort(cycle))
    b[b].fill_(7)
    assert (b.numpy() == 7).all()


def test_subscripts_mix_arrays_of_indices_with_other_keys():
    values, a = counting(3, 4, 5)
    picks = np.array([2, 0], np.int32)
    for key in (picks,), (slice(1, None), picks), (..., picks), (1, picks), (None, picks, slice(None, None, -2)):
        assert_array_equal(a[key].numpy(), values[key])
    assert_array_equal(a[picks, :, ints([4])].numpy(), values[[2, 0]][:, :, [4]])


def test_a_view_shares_its_data_and_indices(device):
    values, a = counting(6)
    indices = ints([4, 1])
    view = a[indices]
    assert view.data.ptr == a.ptr
    assert view.indices == [indices, None, None, None]
    assert (view.device, view.dtype, len(view), view.is_contiguous) == (device, tr.float32, 2, False)
    assert isinstance(view, tr.indexedarray)
    assert tr.types.is_array(view)
    assert not tr.types.is_struct(view)
    assert view.to(device) is view
    indices.assign([5, 0])
    assert view.list() == view.to("cpu").list() == tr.clone(view).list() == [5, 0]
    assert str(view) == str(values[[5, 0]])
    assert tr.zeros_like(view).list() == [0, 0]
    view.zero_()
    assert a.list() == [0, 1, 2, 3, 4, 0]


def test_views_can_be_copied_and_pickled():
    view = counting(2, 3)[1][:, ints([2, 0])]
    assert copy.copy(view).data is view.data
    assert pickle.loads(pickle.dumps(view)).list() == [2, 0, 5, 3]


def test_annotations_name_one_type():
    assert tr.indexedarray(dtype=float) is tr.indexedarray[float] is tr.indexedarray1d(dtype=tr.float32)
    assert tr.indexedarray(dtype=int, ndim=2) is tr.indexedarray2d[int] is tr.indexedarray[int, Literal[2]]
    assert type(tr.zeros((1, 1, 1, 1))[ints([0])]) is tr.indexedarray4d[float]
    assert tr.indexedarray3d[tr.vec3].ndim == 3


@tr.func
def row_sum(row: tr.indexedarray[float]):
    total = 0.0
    for j in range(len(row)):
        total += row[j]
    return total


@tr.struct
class Holder:
    view: tr.indexedarray2d[float]
    scale: float


@tr.kernel
def sum_rows(holder: Holder, out: tr.indexedarray[tr.vec3] | None):
    i = tr.tid()
    if holder.view is not None:
        out[i].x = row_sum(holder.view[i]) * holder.scale
        out[i][1] = holder.view[i, -1]
        out[i].z += float(holder.view.shape[1] + holder.view.size + holder.view.ndim)


def test_kernels_reach_views_in_structs_and_functions(device):
    values, a = counting(3, 4)
    out = tr.zeros(4, tr.vec3)
    tr.launch(sum_rows, 2, [Holder(), None])
    tr.launch(sum_rows, 2, [Holder(a[ints([2, 0]), ints([3, 1, 1])], 2.0), out[ints([3, 1])]])
    assert out.numpy().tolist() == [[0, 0, 0], [10, 1, 11], [0, 0, 0], [58, 9, 11]]
    assert row_sum(tr.array(values[1], device="cpu")[np.array([0, 3], np.int32)]) == 11


@tr.kernel
def count_up(bins: tr.indexedarray[Any], highest: Any):
    i = tr.tid()
    bins[i] += bins.dtype(1)
    tr.atomic_max(highest, i, type(highest[i])(i))


def test_atomics_and_generic_kernels(device):
    indices = np.random.default_rng(1).integers(0, 7, 100_000 if device.is_cpu else 100, np.int32)
    bins, highest, expected = tr.zeros(7), tr.zeros(7, int), np.zeros(7, np.int32)
    tr.launch(count_up, len(indices), [bins[tr.array(indices)], highest[tr.array(indices)]])
    np.maximum.at(expected, indices, np.arange(len(indices)))
    assert_array_equal(bins.numpy(), np.bincount(indices))
    assert_array_equal(highest.numpy(), expected)


@tr.kernel
def read_at(view: tr.indexedarray2d[float], i: int, j: int, out: tr.array[float]):
    out[0] = view[i, j]


@pytest.mark.parametrize(
    ("i", "j", "message"),
    [
        (2, 0, "index 2 is out of bounds for axis 0 of `view`, which has size 2"),
        (1, 0, r"index 7 is out of bounds for axis 0 of `view\.data`, which has size 3"),
        (0, -5, "index -5 is out of bounds for axis 1 of `view`, which has size 4"),
    ],
)
def test_kernels_check_positions_and_indices(device, i, j, message):
    with pytest.raises(IndexError, match=message):
        tr.launch(read_at, 1, [tr.zeros((3, 4))[ints([0, 7])], i, j, tr.zeros(1)])
        tr.synchronize()


@pytest.mark.parametrize(
    "use",
    [
        lambda a, bad: a[bad].fill_(1.0),
        lambda a, bad: a[bad].assign(np.ones(bad.size)),
        lambda a, bad: tr.copy(a, tr.ones(100)[bad]),
        lambda a, bad: tr.map(tr.neg, tr.ones(100)[bad], out=a),
    ],
)
def test_a_bad_index_leaves_the_output_untouched(use):
    a = tr.zeros(100)
    with pytest.raises(IndexError, match=r"index -101, at position 99 .* axis 0, which has size 100"):
        use(a, ints([*range(99), -101]))
    assert not a.numpy().any()


@pytest.mark.parametrize(
    "use",
    [
        lambda a, indices: a[indices].fill_(1.0),
        lambda a, indices: tr.copy(a[indices], tr.ones(4)),
        lambda a, indices: tr.copy(a, tr.ones(4)[indices]),
        lambda a, indices: tr.copy(a.reshape((2, 2)), tr.ones(4)[indices]),
        lambda a, indices: tr.copy(a.reshape((4, 1))[indices], tr.ones(4), count=4),
        lambda a, indices: tr.map(lambda x: (x, x), tr.ones(4), out=[a, tr.zeros(4)[indices]]),
    ],
)
def test_so_it_does_on_a_queued_stream(device, use):
    a = tr.zeros(4)
    with tr.ScopedStream(tr.Stream(device)):
        use(a, ints([0, 1, 2, 4]))
        with pytest.raises(IndexError, match="index 4, at position 3 of its array"):
            tr.synchronize()
        assert a.list() == [0] * 4
        use(a, ints([0, 1, 2, 3]))
        assert a.list() == [1] * 4


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: a[np.array([0])], TypeError, "axis 0 must be int32, not int64"),
        (lambda a: a[:, ints([[0]])], ValueError, "axis 1 must have one dimension"),
        (lambda a: a[:, :, ints([0])], IndexError, "too many"),
        (lambda a: tr.indexedarray(a, [None, None, ints([0])]), ValueError, "3 axes"),
        (lambda a: tr.indexedarray(a, [0, 1]), TypeError, "array or a tensor, not int"),
        (lambda a: tr.indexedarray([1.0], ints([0])), TypeError, "not list"),
        (lambda a: tr.indexedarray(indices=ints([0])), ValueError, "need the `data`"),
        (lambda a: tr.indexedarray1d(a), ValueError, "ndim=1"),
        (lambda a: tr.indexedarray(a, dtype=int), TypeError, "float32"),
        (lambda a: tr.indexedarray(tr.zeros(())), ValueError, "1 to 4"),
        (lambda a: tr.zeros(1, tr.indexedarray[float]), TypeError, "needs a concrete"),
        (lambda a: Holder(a), TypeError, "field `view`"),
        (lambda a: tr.launch(read_at, 1, [a, 0, 0, a[0]]), TypeError, "`view` .* must be indexedarray"),
        (lambda a: tr.launch(read_at, 1, [None, 0, 0, a[0]]), IndexError, "size 0"),
        (lambda a: tr.indexedarray(np.broadcast_to(np.float32(0), (2,))).fill_(1.0), ValueError, "read-only"),
    ],
)
def test_mistakes_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use(tr.zeros((2, 2)))


def test_a_kernel_prints_a_view_as_python_does(capsys):
    @tr.kernel
    def show(view: tr.indexedarray2d[float]):
        print(view)

    view = tr.zeros((2, 3))[ints([1])]
    tr.launch(show, 1, [view])
    assert capsys.readouterr().out == f"{view!r}\n" == "indexedarray(shape=(1, 3), dtype=float32)\n"


def test_a_slice_in_a_kernel_is_refused():
    @tr.kernel
    def sliced(view: tr.indexedarray[float]):
        view[1:][0] = 1.0

    with pytest.raises(tr.CompileError, match="only integer indices"):
        tr.launch(sliced, 1, [None])


@tr.struct
class Pointing:
    values: tr.array[float]


def test_stored_structs_keep_their_arrays_alive():
    structs = tr.zeros(3, Pointing)
    structs[ints([2])].fill_(Pointing(tr.full(1 << 20, 7.0)))
    picked = structs[ints([2, 2])].contiguous()
    del structs
    gc.collect()
    assert tr.map(lambda s: s.values[-1], picked).list() == [7, 7]
