"""`for` over a library's iterator behaves as Python's does."""

import pytest
from toy_handles import Bag, Cursor

import treadle as wp

VALUES = [1.0, 2.0, 3.0, 4.0]


@wp.func
def first_above(bag: wp.uint64, limit: float):
    for value in Cursor(bag):
        if value > limit:
            return value
    return -1.0


@wp.kernel
def walk(bag: wp.uint64, out: wp.array2d[float]):
    i = wp.tid()
    limit = float(i)
    cursor = Cursor(bag)
    for value in cursor:
        if value == 2.0:
            continue
        if value > limit:
            break
        out[i, 0] += value
    else:
        out[i, 1] = 1.0
    out[i, 2] = value
    for rest in cursor:
        out[i, 3] += rest
    for a in Cursor(bag):
        for b in Cursor(bag):
            if b < limit:
                out[i, 4] += a * b
    out[i, 5] = first_above(bag, limit)


def walk_in_python(values, limit):
    out, cursor, value = [0.0] * 6, iter(values), 0.0
    for value in cursor:
        if value == 2.0:
            continue
        if value > limit:
            break
        out[0] += value
    else:
        out[1] = 1.0
    out[2], out[3] = value, sum(cursor)
    out[4] = sum(a * b for a in values for b in values if b < limit)
    out[5] = next((each for each in values if each > limit), -1.0)
    return out


@pytest.mark.parametrize("values", [VALUES, []])
def test_exits_nesting_and_resuming_match_python(device, values):
    bag, out = Bag(values), wp.zeros((19, 6))
    wp.launch(walk, len(out), [bag.id, out])
    assert out.numpy().tolist() == [walk_in_python(values, limit) for limit in range(len(out))]
