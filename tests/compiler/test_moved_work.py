"""Work that leaves a loop, or the threads altogether, is done only where nobody can tell."""

import numpy as np
import pytest
from guard_pages import before_a_guard_page

import treadle as wp

N = 5000


def names_in(region):
    return [op.name for op in region.walk()]


@wp.kernel
def gather_forces(x: wp.array[wp.vec3], limit: float, force: wp.array[wp.vec3]):
    i = wp.tid()
    for j in range(x.shape[0]):
        if x[j][0] > limit + float(i % 3):
            force[i] += x[j]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_element_that_a_loop_updates(overlap, specialised):
    x = np.float32(np.arange(3 * 5).reshape(5, 3) % 4)
    force = x if overlap else np.ones((37, 3), np.float32)
    expected = force.copy()
    for i in range(threads := 1 if overlap else 37):
        for row in expected if overlap else x:
            expected[i] += row * (row[0] > -0.5 + i % 3)
    wp.config.simd_width = 8
    wp.launch(gather_forces, threads, [x, -0.5, force])
    np.testing.assert_array_equal(force, expected)
    assert ("local" in names_in(specialised[-1].kernel.body)) != overlap


def test_an_element_is_written_back_only_by_the_thread_that_changed_it():
    @wp.kernel
    def by_halves(trips: int, out: wp.array[wp.vec2]):
        i = wp.tid()
        for _ in range(trips):
            if i % 4 == 0:
                out[i // 4][0] = out[i // 4][0] + 1.0
            if i % 4 == 1:
                out[i // 4][1] = out[i // 4][1] + 2.0

    out = np.zeros((25, 2), np.float32)
    wp.launch(by_halves, 100, [7, out])
    np.testing.assert_array_equal(out, np.tile([7, 14], (25, 1)))


def test_an_element_that_is_out_of_range_is_not_read_ahead():
    @wp.kernel
    def first_few(trips: int, out: wp.array[float]):
        i = wp.tid()
        for _ in range(trips):
            if i < out.shape[0]:
                out[i] = out[i] + 1.0

    out = before_a_guard_page(30)
    wp.launch(first_few, 100, [3, out])
    np.testing.assert_array_equal(out, 3)


def test_work_for_the_whole_launch_is_done_once(specialised):
    @wp.kernel
    def project(camera: wp.array[wp.mat22], step: float, x: wp.array[wp.vec2]):
        x[wp.tid()] = wp.inverse(camera[0]) * x[wp.tid()] * wp.pow(0.5, step)

    camera, x = np.float32([[[2, 0], [1, 4]]]), np.float32(np.arange(2 * N).reshape(N, 2))
    expected = x @ np.linalg.inv(camera[0]).T / 8
    wp.launch(project, N, [camera, 3.0, x])
    np.testing.assert_allclose(x, expected, rtol=1e-6)
    names = names_in(specialised[-1].kernel.body)
    assert {"div", "call", "if"}.isdisjoint(names[names.index("threads") :])
    with pytest.raises(IndexError, match="camera"):
        wp.launch(project, N, [camera[:0], 3.0, x])


def test_a_long_call_stays_in_a_branch_that_no_thread_takes(specialised):
    @wp.func(inline=False)
    def settle(x: float):
        for _ in range(1_000_000):
            x = wp.cos(x)
        return x

    @wp.kernel
    def on_request(is_wanted: bool, x: float, out: wp.array[float]):
        if is_wanted:
            out[wp.tid()] = settle(x)

    wp.launch(on_request, 1, [False, 1.0, None])
    assert all(op.name != "call" for op in specialised[-1].kernel.body.ops)


def test_an_element_whose_index_is_a_long_hash_compiles():
    @wp.kernel
    def scramble(trips: int, seed: int, out: wp.array[int]):
        for _ in range(trips):
            h = seed
            for _a in range(8):
                for _b in range(8):
                    h ^= h >> 1
            out[h & 15] = out[h & 15] + 1

    wp.launch(scramble, 1, [1, 9, out := np.zeros(16, np.int32)])
    np.testing.assert_array_equal(out, np.arange(16) == 9)


def test_a_broadcast_element_is_read_ahead_only_if_there_is_one(specialised):
    @wp.kernel
    def copy(a: wp.array[float], out: wp.array[float]):
        out[wp.tid()] = a[wp.tid()]

    out = np.zeros(N, np.float32)
    wp.launch(copy, N, [np.broadcast_to(np.float32(3), N), out])
    np.testing.assert_array_equal(out, 3)
    assert names_in(specialised[-1].kernel.body)[:2] == ["load", "threads"]
    with pytest.raises(IndexError, match="because it is None"):
        wp.launch(copy, N, [None, out])


def test_a_shared_element_that_the_launch_changes_is_read_by_each_gang():
    @wp.kernel
    def relay(baton: wp.array[int], out: wp.array[int]):
        out[wp.tid() + 1] = baton[0]
        if wp.tid() == 0:
            out[0] = 5

    wp.config.cpu_threads = 1
    out = np.zeros(N + 1, np.int32)
    wp.launch(relay, N, [out[:1], out])
    assert (out[100:] == 5).all()


@pytest.mark.parametrize("width", [None, 4, 16])
def test_sums_stay_in_registers_while_a_long_loop_asks_whether_to_stop(width):
    @wp.kernel
    def count(trips: int, out: wp.array[wp.vec3i]):
        i, total = wp.tid(), wp.vec3i()
        for k in range(trips):
            total += wp.vec3i(i ^ k, total[0] >> 20, i)
        out[i] = total

    results = []
    for wp.config.simd_width in 1, width:
        wp.launch(count, 32, [1 << 20, out := np.zeros((32, 3), np.int32)])
        results.append(out)
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(out[:, 2], np.arange(32) << 20)
