"""Arrays of more than 2**31 elements. Real ones need 7 GB of memory, so only `TREADLE_STRESS=1` makes them."""

import os

import numpy as np
import pytest

import treadle as tr
from treadle.algorithms import operands
from treadle.runtime import arguments, elementwise

ROWS, COLUMNS = 32_771, 65_537
SIZE = ROWS * COLUMNS
EDGES = [0, 2**31 - 1, 2**31, 2**31 + 1, SIZE - 1]


@tr.kernel
def number(a: tr.array2d[tr.int8]):
    i, j = tr.tid()
    a[i, j] = tr.int8((i + j) % 3 - 1)


@tr.kernel
def gather(a: tr.array[tr.int8], places: tr.array[tr.int64], found: tr.array[tr.int8]):
    found[tr.tid()] = a[places[tr.tid()]]


@tr.kernel
def total(a: tr.array2d[tr.int8], sum_: tr.array[tr.int64]):
    i, j = tr.tid()
    tr.atomic_add(sum_, 0, tr.int64(a[i, j]))


@tr.kernel
def length(a: tr.array[tr.int8], found: tr.array[tr.int64]):
    found[0] = tr.int64(a.shape[0])
    found[1] = tr.int64(a.shape[0] - 1)


def numbered(places):
    return [sum(divmod(place, COLUMNS)) % 3 - 1 for place in places]


@pytest.fixture(scope="module")
def room():
    if not os.environ.get("TREADLE_STRESS"):
        pytest.skip("needs TREADLE_STRESS=1")


@pytest.fixture(scope="module")
def huge(room):
    a = tr.empty((ROWS, COLUMNS), tr.int8)
    tr.launch(number, a.shape, [a])
    return a


def test_a_launch_reaches_every_element(huge):
    pattern = (np.arange(ROWS + COLUMNS) % 3 - 1).astype(np.int8)
    assert huge.size == SIZE > 2**31
    assert all(np.array_equal(row, pattern[i : i + COLUMNS]) for i, row in enumerate(huge.numpy()))


def test_one_axis_takes_64_bit_indices(huge):
    flat, found = huge.flatten(), np.zeros(len(EDGES), np.int8)
    tr.launch(gather, len(EDGES), [flat, np.int64(EDGES), found])
    assert found.tolist() == numbered(EDGES)
    assert flat[2**31 :].numpy()[:2].tolist() == numbered([2**31, 2**31 + 1])
    with pytest.raises(IndexError, match=str(SIZE)):
        tr.launch(gather, 1, [flat, np.int64([SIZE]), found])


def test_what_an_int32_cannot_hold_is_refused(huge):
    with pytest.raises(ValueError, match="dim"):
        tr.launch(gather, SIZE, [huge.flatten(), np.int64([0]), np.int8([0])])
    found = np.zeros(2, np.int64)
    with pytest.raises(OverflowError, match="does not fit in int32"):
        tr.launch(length, 1, [huge.flatten(), found])
    assert found.tolist() == [SIZE, 0]


def test_fills_and_sums(room):
    a, sum_ = tr.full(SIZE, 1, tr.int8), np.zeros(1, np.int64)
    a[1::2].fill_(2)
    a[2**31 :].zero_()
    tr.launch(total, (ROWS, COLUMNS), [a.reshape((ROWS, COLUMNS)), sum_])
    assert sum_[0] == 3 * 2**30
    a[-1:].fill_(5)
    assert tr.utils.array_sum(a) == 5  # The rest wraps round to 0.


def test_copies(huge):
    flat, source = tr.clone(huge.flatten()), huge.flatten().numpy()
    assert np.array_equal(flat.numpy()[::4099], source[::4099])
    assert flat.numpy()[EDGES].tolist() == numbered(EDGES)
    tr.copy(flat, huge.flatten()[::-1])
    assert flat.numpy()[EDGES].tolist() == numbered([SIZE - 1 - place for place in EDGES])
    tr.copy(flat, tr.full(3, 9, tr.int8), dest_offset=2**31 + 1)
    assert flat.numpy()[2**31 + 1 :][:3].tolist() == [9, 9, 9]


def test_maps_and_casts(huge):
    assert (-huge).flatten().numpy()[EDGES].tolist() == [-each for each in numbered(EDGES)]
    assert (-huge.flatten()).numpy()[EDGES].tolist() == [-each for each in numbered(EDGES)]
    cast = tr.empty(SIZE, tr.uint8)
    tr.utils.array_cast(huge.flatten(), cast)
    assert cast.numpy()[EDGES].tolist() == [each % 256 for each in numbered(EDGES)]


@pytest.mark.parametrize("name", ["torch", "jax", "paddle"])
def test_conversions(huge, name):
    pytest.importorskip(name)
    for a in huge, huge.flatten():
        tensor = getattr(tr, f"to_{name}")(a)
        back = getattr(tr, f"from_{name}")(tensor)
        assert (tuple(tensor.shape), back.shape, back.ptr) == (a.shape, a.shape, a.ptr)


def test_axes_that_are_too_long_for_one_launch_are_cut(monkeypatch):
    for module in arguments, elementwise, operands:
        monkeypatch.setattr(module, "MAX_EXTENT", 9)
    values = np.arange(20, dtype=np.float32)
    row, column = tr.array(values, requires_grad=True), tr.array(np.float32([[1], [2]]), requires_grad=True)
    cast, loss = tr.zeros((2, 20), tr.float64, requires_grad=True), tr.zeros(1, tr.float64, requires_grad=True)
    with tr.Tape() as tape:
        tr.utils.array_cast(row * column, cast)
        tr.utils.array_sum(cast, loss)
    tape.backward(loss)
    assert np.array_equal(cast.numpy(), [values, 2 * values])
    assert row.grad.numpy().tolist() == [3] * 20
    assert column.grad.numpy().tolist() == [[values.sum()]] * 2
