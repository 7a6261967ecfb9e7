"""Accesses that are joined, shared, unrolled or reordered. Whole numbers keep every sum exact."""

import numpy as np
import pytest

import treadle as wp

THREADS = 4099
pytestmark = pytest.mark.usefixtures("unoptimised")


def whole(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


@wp.kernel
def shuffled(a: wp.array2d[float], b: wp.array2d[float]):
    i = wp.tid()
    a[i, 0] = 7.0
    first = a[i, 2]
    a[i, 1] = b[i, 0] + first
    second = a[i, 0]
    b[i, 1] = b[i, 0] + second
    a[i, 3] += b[i, 1]
    a[i, 1] = a[i, 1] + b[i, 3]
    a[i, 2] = b[i, 3]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_thread_sees_its_own_writes(overlap):
    def operands():
        a = whole(THREADS, 4)
        return a, a if overlap else whole(THREADS, 4, seed=1)

    (a, b), got = operands(), operands()
    a[:, 0] = 7
    a[:, 1] = b[:, 0] + a[:, 2]
    b[:, 1] = b[:, 0] + a[:, 0]
    a[:, 3] += b[:, 1]
    a[:, 1] += b[:, 3]
    a[:, 2] = b[:, 3]
    wp.launch(shuffled, THREADS, got)
    np.testing.assert_array_equal(got, (a, b))


def test_fields_of_a_row_move_together():
    @wp.kernel
    def reverse(a: wp.array2d[float], b: wp.array2d[float]):
        i = wp.tid()
        for k in range(3):
            b[i, k] = a[i, 2 - k] * a[i, 0]

    text = wp.dump(reverse)
    assert (text.count("load["), text.count("store[")) == (1, 1)


@wp.kernel
def dense(x: wp.array2d[float], weights: wp.array2d[float], first: int, last: int, out: wp.array2d[float]):
    i, j = wp.tid()
    total = float(0.0)
    for k in range(first, last):
        total += weights[j, k] * x[i, k] + float(k)
    out[i, j] = total


@pytest.mark.parametrize(("first", "last"), [(0, 11), (2, 10), (1, 4), (5, 5), (7, 2)])
def test_walks_along_rows_of_any_length(first, last):
    x, weights, seed = whole(6, 11), whole(21, 11, seed=1), whole(6, 21, seed=2)
    arrays = [wp.array(each, requires_grad=True) for each in (x, weights, 0 * seed)]
    with wp.Tape() as tape:
        wp.launch(dense, seed.shape, [*arrays[:2], first, last, arrays[2]])
    used = np.isin(np.arange(11), range(first, last))
    np.testing.assert_array_equal(arrays[2].numpy(), x * used @ weights.T + sum(range(first, last)))
    tape.backward(grads={arrays[2]: seed})
    np.testing.assert_array_equal(arrays[0].grad.numpy(), seed @ weights * used)
    np.testing.assert_array_equal(arrays[1].grad.numpy(), seed.T @ x * used)
    assert "load[(0, 4, 8, 12)]" in wp.dump(dense)


@pytest.mark.parametrize("width", [None, 4, 32])
def test_the_gradient_of_a_clamped_filter(width):
    @wp.kernel
    def blur(image: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        for di in range(2):
            for dj in range(-1, 2):
                if (i + j) % 50 > di:
                    out[i, j] += image[wp.min(i + di, image.shape[0] - 1), wp.clamp(j + dj, 0, image.shape[1] - 1)]

    wp.config.simd_width, seed = width, whole(40, 107)
    image, out = (wp.zeros(seed.shape, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(blur, seed.shape, [image, out])
    tape.backward(grads={out: seed})
    want, (i, j) = 0 * seed, np.indices(seed.shape)
    for di in range(2):
        for dj in range(-1, 2):
            np.add.at(want, (np.minimum(i + di, 39), np.clip(j + dj, 0, 106)), seed * ((i + j) % 50 > di))
    np.testing.assert_array_equal(image.grad.numpy(), want)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_element_that_is_read_again_after_a_write(overlap):
    @wp.kernel
    def twice(x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        y[i] = 3.0 * x[i]
        out[i] = x[i] * x[i]

    values = whole(19)
    x, y, out = (wp.array(values, requires_grad=True) for _ in range(3))
    with wp.Tape() as tape:
        wp.launch(twice, 19, [x, x if overlap else y, out])
    tape.backward(grads={out: np.ones(19, np.float32)})
    np.testing.assert_array_equal(x.grad.numpy(), 2 * values * (9 if overlap else 1))


@wp.kernel
def looped(x: wp.array[wp.vec3], places: wp.array[int], trips: wp.array[int], out: wp.array[wp.vec3]):
    i = wp.tid()
    place = places[i]
    for k in range(trips[i]):
        if k > 0:
            out[i] += x[place]


def test_a_read_that_leaves_its_loop_faults_only_if_it_is_reached():
    x, places, trips = whole(50, 3), np.arange(-50, 50, dtype=np.int32), np.arange(100, dtype=np.int32) % 4
    want = x[places] * np.maximum(trips - 1, 0)[:, None]
    places[trips < 2], out = np.resize([2**31 - 1, -(2**31), 50, -51], 50), np.zeros((100, 3), np.float32)
    wp.launch(looped, 100, [x, places, trips, out])
    np.testing.assert_array_equal(out, want)
    wp.launch(looped, 100, [None, places, np.minimum(trips, 1), out])
    places[38] = 50
    with pytest.raises(IndexError, match="index 50 is out of bounds"):
        wp.launch(looped, 100, [x, places, trips, out])


def test_a_read_stays_in_a_loop_that_changes_it():
    x = whole(100, 3)
    want = 8 * x
    wp.launch(looped, 100, [x, np.arange(100, dtype=np.int32), np.full(100, 4, np.int32), x])
    np.testing.assert_array_equal(x, want)


@pytest.mark.parametrize("columns", [4, 16, 19])  # Rows shorter than a gang, and a partial gang.
def test_lanes_that_take_a_column_each(columns):
    table = wp.types.matrix((3, columns), float)

    @wp.kernel
    def turn(a: wp.array[table], b: wp.array[table], sums: wp.array[table]):
        i, j = wp.tid()
        x, y, z = a[i][0, j], a[i][1, j], a[i][2, j]
        if i > 0 or x > 0.0:
            b[i][0, j], b[i][1, j], b[i][2, j] = y, z, x
        for row in range(3):
            sums[i][row, j] += x

    a, b, sums = whole(300, 3, columns), whole(300, 3, columns, seed=1), np.ones((300, 3, columns), np.float32)
    expected = np.roll(a, -1, 1)
    expected[0] = np.where(a[0, 0] > 0, expected[0], b[0])
    wp.config.simd_width = 8
    wp.launch(turn, (300, columns), [a, b, sums])
    np.testing.assert_array_equal(b, expected)
    np.testing.assert_array_equal(sums, 1 + a[:, [0, 0, 0]])


def test_only_whole_elements_bypass_the_cache():
    table = wp.types.matrix((16, 8), float)

    @wp.kernel
    def fill(parts: wp.array[table], wholes: wp.array[table]):
        parts[wp.tid()][3, 0] = 1.0
        wholes[wp.tid()] = table(2.0)

    writes = [line.strip() for line in wp.dump(fill, "ir").splitlines() if "f32(" in line]
    assert {(line.split("[")[0], line[-8:]) for line in writes} == {("store", "f32(1.0)"), ("stream", "f32(2.0)")}
