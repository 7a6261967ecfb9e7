import hypothesis.extra.numpy as hnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as tr

pytestmark = pytest.mark.usefixtures("device")

shapes = hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4)


def counting(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@st.composite
def sliced(draw):
    shape = draw(shapes)
    key = draw(hnp.basic_indices(shape, max_dims=4, allow_newaxis=True))
    key = key if isinstance(key, tuple) else (key,)
    return shape, key if ... in key else (*key, ...)


@given(sliced(), st.data())
def test_slices_and_transposes_match_numpy_and_carry_the_gradient(case, data):
    shape, key = case
    a = tr.array(counting(shape), requires_grad=True)
    a.grad.assign(-counting(shape))
    values = a.numpy()
    expected = values[key]
    axes = data.draw(st.none() | st.permutations(range(-expected.ndim, 0)))
    view, expected = a[key].transpose(axes), expected.transpose(axes)

    assert_array_equal(view.numpy(), expected, strict=True)
    assert_array_equal(view.grad.numpy(), -expected)
    assert view.is_contiguous == expected.flags.c_contiguous
    assert view.ptr == (a.ptr + expected.ctypes.data - values.ctypes.data if expected.size else None)
    assert_array_equal(view.contiguous().flatten().numpy(), expected.ravel())


@given(sliced())
def test_writes_through_a_view_touch_only_its_elements(case):
    shape, key = case
    a, expected = tr.array(counting(shape)), counting(shape)
    a[key].fill_(0.5)
    expected[key] = 0.5
    assert_array_equal(a.numpy(), expected)
    values = -counting(expected[key].shape)
    a[key].assign(values)
    expected[key] = values
    assert_array_equal(a.numpy(), expected)


def test_reshape_and_view_carry_the_gradient():
    a = tr.array(counting((4, 3)), requires_grad=True, retain_grad=True)
    for view, shape in [
        (a.reshape((2, -1)), (2, 6)),
        (a.flatten(), (12,)),
        (a.view(tr.vec3), (4,)),
        (a.view(tr.vec3).view(float), (4, 3)),
        (a.view(tr.vec3)[::2].view(tr.uint32), (2, 3)),
        (a.reshape((3, 2, 2)).view(tr.mat22).view(tr.quat), (3,)),
    ]:
        assert (view.shape, view.ptr, view.retain_grad) == (shape, a.ptr, True)
        assert (view.grad.shape, view.grad.dtype, view.grad.ptr) == (shape, view.dtype, a.grad.ptr)
    assert_array_equal(a.view(tr.int32).numpy(), counting((4, 3)).view(np.int32))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: a[4], IndexError, "index 4 is out of bounds for axis 0"),
        (lambda a: a[:, -4], IndexError, "axis 1"),
        (lambda a: a[:, :, :], IndexError, "too many"),
        (lambda a: a[0, 0], TypeError, "numpy"),
        (lambda a: a[[0, 1]], TypeError, "list"),
        (lambda a: a[True], TypeError, "bool"),
        (lambda a: a[::0], ValueError, "zero"),
        (lambda a: a[None, None, None], ValueError, "at most 4"),
        (lambda a: a.reshape((5, -1)), ValueError, "12 elements"),
        (lambda a: a.reshape((-3, -4)), ValueError, "12 elements"),
        (lambda a: a.transpose().flatten(), ValueError, "not contiguous"),
        (lambda a: a.transpose((0, 0)), ValueError, "once"),
        (lambda a: a.view(tr.float64), TypeError, "4 and 8"),
        (lambda a: a.view(tr.vec4), ValueError, r"end in \(4,\)"),
        (lambda a: a.transpose().view(tr.vec4), ValueError, "contiguous"),
        (lambda a: a[:, 1:].view(tr.vec2).view(tr.float64), ValueError, "misaligned"),
    ],
)
def test_impossible_views_are_refused(use, error, message):
    with pytest.raises(error, match=message):
        use(tr.zeros((4, 3)))


def test_a_long_chain_of_views_is_released():
    a = tr.ones(2)
    for _ in range(50_000):
        a = tr.from_dlpack(a)
    assert a.list() == [1, 1]


@given(st.integers(0, 11), st.integers(0, 11), st.integers(1, 12), st.sampled_from([1, -1]))
def test_copy_with_offsets_may_overlap(dest_offset, src_offset, count, step):
    a, expected = tr.array(counting((3, 4))), counting(12)
    if max(dest_offset, src_offset) + count > 12:
        with pytest.raises(ValueError, match="cannot copy"):
            tr.copy(a, a.flatten()[::step], dest_offset, src_offset, count)
    else:
        tr.copy(a, a.flatten()[::step], dest_offset, src_offset, count)
        expected[dest_offset : dest_offset + count] = counting(12)[::step][src_offset : src_offset + count]
    assert a.list() == expected.tolist()


def test_copy_between_shapes_and_kindred_dtypes():
    dest = tr.zeros(8)
    tr.copy(dest, tr.array(counting((2, 3))).transpose(), dest_offset=1)
    assert dest.list() == [0, 0, 3, 1, 4, 2, 5, 0]
    square = tr.array(counting((300, 300)))
    tr.copy(square, square.transpose())
    assert_array_equal(square.numpy(), counting((300, 300)).T)
    rotations = tr.zeros(1, tr.quat)
    tr.copy(rotations, tr.ones(1, tr.vec4))
    assert rotations.numpy().tolist() == [[1] * 4]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: tr.copy(a, tr.ones(4, int)), TypeError, "int32 into float32"),
        (lambda a: tr.copy(a, np.ones(4)), TypeError, "ndarray"),
        (lambda a: tr.copy(a, tr.ones(5)), ValueError, "`dest`, which has 4"),
        (lambda a: tr.copy(a, tr.ones(2), src_offset=3), ValueError, "`src`, which has 2"),
        (lambda a: tr.copy(a, tr.ones(2), dest_offset=-1), ValueError, "negative"),
        (lambda a: tr.copy(a.transpose(), tr.ones(2)), ValueError, "not contiguous"),
        (lambda a: tr.copy(a, tr.ones(4), stream=1), TypeError, "stream"),
        (lambda a: a.assign([[1, 2], [3, 1e99]]), OverflowError, "does not fit"),
        (lambda a: a.fill_("1"), TypeError, "str"),
    ],
)
def test_a_refused_write_changes_nothing(use, error, message):
    a = tr.zeros((2, 2))
    with pytest.raises(error, match=message):
        use(a)
    assert not a.numpy().any()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "write", [tr.array.zero_, lambda a: a.fill_(2.0), lambda a: a.assign([2.0]), lambda a: tr.copy(a, tr.zeros(1))]
)
def test_read_only_memory_is_never_written(write):
    source = np.ones(3, np.float32)
    source.flags.writeable = False
    a = tr.from_dlpack(source)
    for view in (a, a[1:], a.view(int).view(float), tr.array(a, copy=False), tr.from_dlpack(tr.to_dlpack(a))):
        assert not view.writable
        assert not view.numpy().flags.writeable
        with pytest.raises(ValueError, match="read-only"):
            write(view)
    assert source.tolist() == [1, 1, 1]
    assert tr.clone(a).writable


def test_writes_and_reads_follow_the_current_stream(device):
    with tr.ScopedStream(tr.Stream(device)):
        a = tr.zeros((300, 300))
        a[::2].fill_(2.0)
        a[1].assign(counting(300))
        b = tr.clone(a.transpose())
        a.zero_()
        del a
        assert b[7, :4].list() == [2, 7, 2, 0]


def test_cptr_points_to_the_scalars():
    a = tr.zeros(2, tr.vec2, "cpu")
    a.cptr()[3] = 5.0
    assert a.numpy().tolist() == [[0, 0], [0, 5]]
    with pytest.raises(ValueError, match="contiguous"):
        a[::-1].cptr()
