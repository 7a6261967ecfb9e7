import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import treadle as tr

SIZE = 24
PICKS = np.array([3, 0, 0, -1, 2], np.int32)


def _fabric(memory):
    cuts = [0, 5, 6, SIZE]
    pointers = [memory.ptr + 4 * start for start in cuts[:-1]]
    attribute = {"type": (True, "i4", 1, 0, ""), "access": 2, "pointers": pointers, "counts": np.diff(cuts)}
    return tr.fabricarray({"version": 1, "device": str(memory.device), "attribs": {"a": attribute}}, "a")


def _picks(memory):
    return tr.array(PICKS, device=memory.device)


# Each kind of view of 24 integers, and the same of their positions in NumPy.
KINDS = {
    "dense": (lambda m: m.reshape((4, 6)), lambda p: p.reshape(4, 6)),
    "reversed": (lambda m: m[::-2], lambda p: p[::-2]),
    "transposed": (lambda m: m.reshape((2, 3, 4)).transpose(), lambda p: p.reshape(2, 3, 4).T),
    "indexed": (lambda m: m[_picks(m)], lambda p: p[PICKS]),
    "indexed rows": (lambda m: m.reshape((4, 6))[_picks(m), 1:], lambda p: p.reshape(4, 6)[PICKS, 1:]),
    "fabric": (_fabric, lambda p: p),
    "indexed fabric": (lambda m: _fabric(m)[_picks(m)], lambda p: p[PICKS]),
}
kinds = st.sampled_from(list(KINDS))


def check_copy(dest_kind, src_kind, dest_device, src_device, overlaps, choose_range, stream=None):
    values = np.arange(SIZE, dtype=np.int32)
    source = tr.array(values, device=src_device)
    expected = values.copy() if overlaps else -values
    target = source if overlaps else tr.array(expected, device=dest_device)
    written, read = (KINDS[kind][1](values).ravel() for kind in (dest_kind, src_kind))
    dest_offset, src_offset, count = choose_range(len(written), len(read))
    dest, src = KINDS[dest_kind][0](target), KINDS[src_kind][0](source)
    if stream:
        tr.synchronize()
    tr.copy(dest, src, dest_offset, src_offset, count, stream)
    if stream:
        tr.synchronize_stream(stream)
    expected[written[dest_offset : dest_offset + count]] = read[src_offset : src_offset + count]
    assert_array_equal(target.numpy(), expected)


@given(kinds, kinds, st.booleans(), st.data())
def test_any_run_between_any_kinds(dest_kind, src_kind, overlaps, data):
    def choose_range(dest_size, src_size):
        count = data.draw(st.integers(1, min(dest_size, src_size)))
        return data.draw(st.integers(0, dest_size - count)), data.draw(st.integers(0, src_size - count)), count

    check_copy(dest_kind, src_kind, "cpu", "cpu", overlaps, choose_range)


@pytest.mark.parametrize("kind", KINDS)
def test_whole_arrays_of_one_kind(kind):
    check_copy(kind, kind, "cpu", "cpu", False, lambda size, _: (0, 0, size))


@pytest.mark.parametrize("devices", ["cpu cuda:0", "cuda:0 cpu", "cuda:0 cuda:0", "cuda:0 cuda:1", "cuda:1 cuda:0"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_between_devices(double, devices, own_stream):
    stream = tr.Stream("cuda:0") if own_stream else None
    for dest_kind, src_kind in ("indexed", "fabric"), ("transposed", "indexed"):
        check_copy(dest_kind, src_kind, *devices.split(), False, lambda *_: (1, 1, 4), stream)
    check_copy("indexed", "indexed", *devices.split(), False, lambda *_: (0, 0, 5), stream)


def test_a_stream_orders_every_step(device):
    stream, memory = tr.Stream(), tr.array(np.arange(SIZE, dtype=np.int32))
    view = memory[_picks(memory)]
    tr.synchronize()
    with tr.ScopedStream(stream):
        memory += 1
    tr.copy(view, memory, src_offset=10, count=5, stream=stream)
    tr.synchronize_stream(stream)
    assert memory.numpy()[PICKS].tolist() == [11, 13, 13, 14, 15]


def test_a_graph_reads_the_indices_of_its_time(device):
    data, out, indices = tr.array([0, 10, 20, 30], int), tr.zeros(4, int), tr.array([0, 1], int)
    with tr.ScopedCapture() as capture:
        out[indices] += data[indices]
    for picks in [3, 1], [1, 1]:
        indices.assign(picks)
        tr.capture_launch(capture.graph)
    assert out.list() == [0, 20, 0, 30]


def test_a_graph_refuses_to_gather_on_another_device(cuda):
    view, out = tr.zeros(4, int, device="cpu")[PICKS], tr.zeros(5, int)
    with pytest.raises(ValueError, match="scattered elements on cpu"), tr.ScopedCapture():
        tr.copy(out, view)


def test_tensors_and_dtypes_with_the_same_bits():
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    rotations, out = tr.zeros(4, tr.quat), np.zeros((5, 4), np.float32)
    tr.copy(rotations, values)
    tr.copy(out, rotations[PICKS])
    assert_array_equal(out, values[PICKS])
    vectors = tr.zeros(5, tr.vec4)
    vectors.assign(rotations[PICKS])
    assert_array_equal(vectors.numpy(), values[PICKS])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda view: tr.copy(view, tr.ones((5, 2), int)), TypeError, "int32 into float32"),
        (lambda view: tr.copy(view, tr.ones((2, 5))), ValueError, r"shape \(5, 2\), not \(2, 5\)"),
        (lambda view: tr.copy(view, tr.ones(4), dest_offset=7), ValueError, "`dest`, which has 10"),
        (lambda view: tr.copy(view, [1.0]), TypeError, "list"),
        (lambda view: view.assign(1.0), TypeError, "fill_"),
        (lambda view: view.fill_("1"), TypeError, "str"),
    ],
)
def test_a_refused_copy_changes_nothing(use, error, message):
    a = tr.zeros((4, 2))
    with pytest.raises(error, match=message):
        use(a[PICKS])
    assert not a.numpy().any()


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_tape_follows_a_copy_to_the_gradient_of_a_tensor(is_indexed):
    torch = pytest.importorskip("torch")
    source, data = torch.ones(3, requires_grad=True), tr.zeros(3, requires_grad=True)
    with tr.Tape() as tape:
        tr.copy(data[np.int32([0, 1, 2])] if is_indexed else data, source)
    tape.backward(grads={data: tr.array([1, 2, 3], dtype=float)})
    assert source.grad.tolist() == [1, 2, 3]
