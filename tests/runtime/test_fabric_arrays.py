import gc
import pickle
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from programs import run_python

import treadle as tr


class Provider:
    """Owns buckets on the default device, and describes them as the attribute "a"."""

    def __init__(self, buckets, type_, lengths=()):
        self.buckets, self.lengths = [tr.array(each) for each in buckets], [tr.array(each) for each in lengths]
        self.attribute = {
            "type": type_,
            "access": 2,
            "pointers": [each.ptr or 0 for each in self.buckets],
            "counts": [len(each) for each in buckets],
            "array_lengths": [each.ptr or 0 for each in self.lengths],
        }
        self.__fabric_arrays_interface__ = {
            "version": 1,
            "device": str(tr.get_device()),
            "attribs": {"a": self.attribute},
        }

    def values(self):
        return np.concatenate([each.numpy() for each in self.buckets])


def points(counts):
    values = np.arange(3 * sum(counts), dtype=np.float32).reshape(-1, 3)
    return values, Provider(np.split(values, np.cumsum(counts)[:-1]), (True, "f4", 3, 0, "position"))


def ints(values):
    return tr.array(np.array(values, np.int32))


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.data())
def test_copies_and_fills_agree_with_numpy(counts, data):
    values, provider = points(counts)
    fa = tr.fabricarray(provider, "a")
    assert (fa.shape, fa.dtype, fa.ndim, fa.access) == ((len(values),), tr.vec3, 1, 2)
    assert_array_equal(fa.numpy(), values)

    indices = data.draw(st.lists(st.integers(-len(values), len(values) - 1), max_size=9)) if len(values) else []
    view = fa[ints(indices)]
    assert_array_equal(view.numpy(), values[indices])
    view.fill_(-1.0)
    values[indices] = -1
    assert_array_equal(provider.values(), values)
    fa.assign(values[::-1])
    assert_array_equal(provider.values(), values[::-1])


@pytest.mark.cpu_only
def test_copies_in_a_process_that_has_queued_nothing():
    """The host then moves the buckets itself."""
    run_python("-c", "import test_fabric_arrays as tests; tests.copy_every_way()", PYTHONPATH=Path(__file__).parent)


def copy_every_way():
    tr.set_device("cpu")
    values, provider = points([3, 0, 7000, 1])
    fa, out = tr.fabricarray(provider, "a"), tr.zeros(len(values), tr.vec3)
    assert fa._can_copy_at_once()
    for target in out, out[::-1]:
        tr.copy(target, fa)
        assert_array_equal(target.numpy(), values)
    tr.copy(fa, out)
    assert_array_equal(provider.values(), values[::-1])
    tr.copy(fa, out[::-1])
    tr.copy(fa, fa, dest_offset=1, count=5)
    values[1:6] = values[:5]
    assert_array_equal(fa.numpy(), values)
    fa.fill_(2.0)
    assert (provider.values() == 2).all()
    with pytest.raises(ValueError, match="read-only"):
        tr.copy(np.broadcast_to(values, values.shape), fa)


def test_long_buckets_are_copied_one_by_one(device):
    values, provider = points([9000, 1, 16000])
    fa, out = tr.fabricarray(provider, "a"), tr.zeros(len(values), tr.vec3)
    tr.copy(out[::-1], fa)
    assert_array_equal(out.numpy()[::-1], values)
    tr.copy(fa, fa, dest_offset=9001, src_offset=8000, count=15000)
    values[9001:24001] = values[8000:23000]
    assert_array_equal(fa.numpy(), values)
    last = provider.buckets[2].view(tr.vec3)
    tr.copy(fa, last, dest_offset=5000)
    values[5000:21000] = values[9001:]
    assert_array_equal(provider.values(), values)
    fa.fill_(2.0)
    assert (provider.values() == 2).all()


@tr.kernel
def shift(positions: tr.fabricarray[tr.vec3], chosen: tr.indexedfabricarray[Any], total: tr.array[float]):
    i = tr.tid()
    total[0] += positions[i].x
    if i < len(chosen):
        tr.atomic_add(chosen, i, tr.vec3(0.0, 0.0, float(positions.shape[0])))


def test_kernels_read_and_write_buckets(device):
    values, provider = points([2, 0, 30, 1])
    fa, total = tr.fabricarray(data=provider.__fabric_arrays_interface__, attrib="a"), tr.zeros(1)
    tr.launch(shift, fa.size, [fa, tr.indexedfabricarray(fa, ints([32, 2, 32])), total])
    assert total.list() == [values[:, 0].sum()]
    np.add.at(values[:, 2], [32, 2, 32], 33)
    assert_array_equal(provider.values(), values)
    fa *= 2.0
    assert_array_equal(provider.values(), 2 * values)
    fa[ints([1])] -= tr.vec3(6, 8, 10)
    assert not provider.values()[1].any()
    fa.zero_()
    assert not provider.values().any()


@tr.kernel
def accumulate_rows(rows: Any, extra: int, sums: tr.array[int]):
    i = tr.tid()
    row = rows[i]
    for j in range(len(row) + extra):
        sums[i] += rows[i, j]
        row[j] = sums[i]


def test_arrays_of_arrays(device):
    rows = [ints(each) for each in ([1, 2, 3], [], [4], [5, 6])]
    addresses, lengths = (np.array(each, np.uint64) for each in ([r.ptr or 0 for r in rows], [r.size for r in rows]))
    provider = Provider(np.split(addresses, [3]), (True, "i4", 1, 1, ""), np.split(lengths, [3]))
    fa, sums = tr.fabricarrayarray(data=provider, attrib="a"), tr.zeros(4, int)
    assert type(fa) is tr.fabricarrayarray(dtype=int)
    assert type(fa[ints([0])]) is tr.indexedfabricarrayarray(dtype=int)
    tr.launch(accumulate_rows, 4, [fa, 0, sums])
    assert sums.list() == [6, 0, 4, 11]
    tr.launch(accumulate_rows, 1, [fa[ints([3])], 0, tr.zeros(1, int)])
    assert [row.list() for row in rows] == [[1, 3, 6], [], [4], [5, 16]]

    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 1 of `rows`, which has size 3"):
        tr.launch(accumulate_rows, 1, [fa, 1, sums])
        tr.synchronize()
    for use in fa.numpy, fa.zero_, lambda: tr.copy(sums, fa), lambda: fa + 1:
        with pytest.raises(TypeError, match="only a kernel"):
            use()


def test_kernels_check_positions_and_indices():
    fa = tr.fabricarray(points([2, 3])[1], "a")
    with pytest.raises(IndexError, match="index 5 is out of bounds for axis 0 of `positions`, which has size 5"):
        tr.launch(shift, 6, [fa, fa[ints([0])], tr.zeros(1)])
    with pytest.raises(IndexError, match=r"index 9 is out of bounds for axis 0 of `chosen\.fa`"):
        tr.launch(shift, 1, [fa, fa[ints([9])], tr.zeros(1)])
    with pytest.raises(IndexError, match="size 0"):
        tr.launch(shift, 1, [None, fa[ints([0])], tr.zeros(1)])


@pytest.mark.parametrize(
    ("code", "count", "role", "dtype"),
    [
        ("b", 1, "", tr.bool),
        ("u1", 1, "", tr.uint8),
        ("i8", 2, "", tr.vec2l),
        ("u8", 1, "", tr.uint64),
        ("f2", 4, "color", tr.vec4h),
        ("f4", 4, "quat", tr.quat),
        ("f8", 16, "transform", tr.mat44d),
        ("f4", 9, "matrix", tr.mat33),
        ("f4", 4, "frame", tr.mat22),
    ],
)
def test_types(code, count, role, dtype):
    assert tr.fabricarray(Provider([], (True, code, count, 0, role)), "a").dtype is dtype


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"type": (False, "f4", 3, 0, "")}, TypeError, "cannot be used"),
        ({"type": (True, "u1", 1, 1, "text")}, TypeError, "cannot be used"),
        ({"type": (True, "c8", 1, 0, "")}, TypeError, "'c8'"),
        ({"type": (True, "f4", 3, 2, "")}, ValueError, "depth 2"),
        ({"type": (True, "f4", 0, 0, "")}, ValueError, "0 scalars"),
        ({"type": (True, "f4", 3, 0, "matrix")}, ValueError, "'matrix'"),
        ({"type": "f4"}, ValueError, "five items"),
        ({"counts": [2]}, ValueError, "same length"),
        ({"counts": [2, -1]}, ValueError, "bucket 1 .* negative"),
        ({"pointers": [0, 0]}, ValueError, "bucket 0 .* not the address"),
        ({"pointers": [1025, 2048]}, ValueError, "bucket 0 .* misaligned"),
    ],
)
def test_a_bad_attribute_is_named(change, error, message):
    provider = points([2, 3])[1]
    provider.attribute.update(change)
    with pytest.raises(error, match=message):
        tr.fabricarray(provider, "a")


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda p: tr.fabricarray(p, "b"), ValueError, "no attribute 'b'; it has 'a'"),
        (lambda p: tr.fabricarray(3, "a"), TypeError, "__fabric_arrays_interface__"),
        (lambda p: tr.fabricarray({"version": 2}, "a"), ValueError, "version 2"),
        (lambda p: tr.fabricarray({"version": 1}, "a"), ValueError, "'attribs'"),
        (lambda p: tr.fabricarray(p, "a", dtype=float), TypeError, "vec3"),
        (lambda p: tr.fabricarrayarray(data=p, attrib="a"), ValueError, "ndim=2"),
        (lambda p: tr.fabricarray(p, "a")[0], TypeError, "array or a tensor"),
        (lambda p: tr.indexedfabricarray(tr.zeros(1), ints([0])), TypeError, "must be a fabricarray"),
        (lambda p: pickle.dumps(tr.fabricarray(p, "a")), TypeError, "pickled"),
    ],
)
def test_mistakes_are_named(use, error, message):
    with pytest.raises(error, match=message):
        use(points([2, 3])[1])


@tr.struct
class Scene:
    positions: tr.fabricarray[tr.vec3]
    chosen: tr.indexedarray[float]


def test_a_struct_moves_indexed_arrays_and_cannot_move_fabric_ones(cuda):
    scene = Scene(tr.fabricarray(points([2])[1], "a"), tr.array([1.0, 2.0], float)[ints([1])])
    assert scene.to(cuda).positions.numpy().shape == (2, 3)
    with pytest.raises(ValueError, match="cannot be moved to cpu"):
        scene.to("cpu")
    scene.positions = None
    chosen = scene.to("cpu").chosen
    assert (chosen.device, chosen.indices[0].device, chosen.list()) == ("cpu", "cpu", [2])


def test_a_graph_keeps_the_provider_alive():
    provider = points([2, 3])[1]
    alive, out = weakref.ref(provider), tr.zeros(5, tr.vec3)
    fa = tr.fabricarray(provider, "a")
    with tr.ScopedCapture() as capture:
        tr.copy(out, fa)
    del provider, fa
    gc.collect()
    tr.capture_launch(capture.graph)
    assert_array_equal(out.numpy(), alive().values())
