"""Code that was fitted to one launch is never run on another that it does not fit."""

import re
import sys

import numpy as np
import pytest
from guard_pages import before_a_guard_page

import treadle as wp
from treadle.backends import jit
from treadle.backends.cpu import emit_module
from treadle.backends.target import Target, host_target
from treadle.compiler.program import program_of


def test_one_kernel_serves_every_layout():
    @wp.kernel
    def row_sums(a: wp.array2d(dtype=float), out: wp.array(dtype=float)):
        i = wp.tid()
        out[i] = a[i, 0] + a[i, 1]

    rng = np.random.default_rng(0)
    for columns in [*range(2, 20), 2, 3]:  # more kinds than get code of their own
        base = rng.random((5003, columns), np.float32)
        for a in base, np.asfortranarray(base), base[::-1], base[:7, ::-1]:
            out = np.zeros(len(a), np.float32)
            wp.launch(row_sums, len(a), [a, out])
            np.testing.assert_array_equal(out, a[:, 0] + a[:, 1])


@pytest.mark.parametrize("dim", [(5,), (3, 17), (2, 3, 9), (2, 1, 3, 21), (4, 1), (1, 1, 1, 1), (7, 40, 3, 2)])
@pytest.mark.parametrize("threads", [1, None])
def test_every_thread_runs_once(dim, threads):
    @wp.kernel
    def mark(out: wp.array4d(dtype=int)):
        i, j, k, m = wp.tid()
        out[i, j, k, m] += 1 + i + 10 * j + 1000 * k + 10000 * m

    wp.config.cpu_threads = threads
    out = np.zeros((*dim, 1, 1, 1)[:4], np.int32)
    wp.launch(mark, dim, [out])
    i, j, k, m = np.indices(out.shape)
    np.testing.assert_array_equal(out, 1 + i + 10 * j + 1000 * k + 10000 * m)


@wp.kernel
def add_own(a: wp.array(dtype=int), b: wp.array(dtype=int)):
    i = wp.tid()
    a[i] += 1
    b[i] += 1


def test_private_atomics_become_plain_updates():
    assert "atomic" not in wp.dump(add_own, "ir")


def test_atomics_stay_atomic_where_threads_share_elements():
    n = 200_001
    shifted, single = np.zeros(n + 1, np.int32), np.zeros(1, np.int32)
    wp.launch(add_own, n, [shifted[:-1], shifted[1:]])
    assert shifted.tolist() == [1] + [2] * (n - 1) + [1]
    wp.launch(add_own, n, [np.lib.stride_tricks.as_strided(single, (n,), (0,)), np.zeros(n, np.int32)])
    assert single[0] == n
    a, b = np.zeros(5, np.int32), np.zeros(5, np.int32)
    wp.launch(add_own, (5, 1001), [a, b])
    assert a.tolist() == b.tolist() == [1001] * 5


def test_neighbouring_atomics_are_not_private():
    @wp.kernel
    def spread(a: wp.array(dtype=int)):
        i = wp.tid()
        a[i] += 1
        a[i + 1] += 1

    a = np.zeros(300_001, np.int32)
    wp.launch(spread, len(a) - 1, [a])
    assert a.tolist() == [1] + [2] * (len(a) - 2) + [1]


def test_a_sum_in_registers_is_not_used_where_a_thread_could_tell():
    @wp.kernel
    def count(total: wp.array(dtype=int), watched: wp.array(dtype=int), seen: wp.array(dtype=int)):
        i = wp.tid()
        wp.atomic_add(total, 0, 1)
        seen[i] = watched[0]

    assert "accumulate" in wp.dump(count, "ir")
    total, seen = np.zeros(1, np.int32), np.zeros(100_003, np.int32)
    wp.launch(count, len(seen), [total, np.full(1, 7, np.int32), seen])
    assert total[0] == len(seen) and (seen == 7).all()
    total[0] = 0
    wp.launch(count, len(seen), [total, total, seen])
    assert total[0] == len(seen) and seen.min() >= 1


def test_one_lane_on_one_thread_adds_floats_in_order():
    @wp.kernel
    def total(x: wp.array(dtype=float), out: wp.array(dtype=float)):
        out[0] += x[wp.tid()]

    wp.config.cpu_threads = wp.config.simd_width = 1
    x, out = np.random.default_rng(1).random(100_000, np.float32), np.zeros(1, np.float32)
    wp.launch(total, len(x), [x, out])
    assert out[0] == np.cumsum(x)[-1]


def test_a_sum_that_no_thread_reaches_touches_no_memory():
    @wp.kernel
    def total(x: wp.array(dtype=int), out: wp.array(dtype=int), far: wp.array(dtype=int)):
        if out:
            out[0] += x[wp.tid()]
        if x[wp.tid()] < 0:
            far[2_000_000_000] += 1

    x, out = np.ones(100, np.int32), np.zeros(1, np.int32)
    for target in None, out:
        wp.launch(total, len(x), [x, target, wp.zeros(1, dtype=int)])
    assert out[0] == len(x)


def test_a_broadcast_element_can_be_read_and_added_to():
    @wp.kernel
    def add(x: wp.array(dtype=float), out: wp.array(dtype=float)):
        out[wp.tid()] += x[wp.tid()]

    out = np.zeros(100, np.float32)
    for x in np.broadcast_to(np.float32(2), 100), np.ones(100, np.float32):
        wp.launch(add, 100, [x, out])
    assert (out == 3).all()
    one = np.zeros(1, np.float32)
    wp.launch(add, 100, [out, np.lib.stride_tricks.as_strided(one, (100,), (0,))])
    assert one[0] == 300


def test_a_spin_lock_does_not_deadlock():
    @wp.kernel
    def locked_increment(lock: wp.array(dtype=int), counter: wp.array(dtype=int)):
        i = wp.tid()
        while wp.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        counter[0] = counter[0] + i % 2
        wp.atomic_exch(lock, 0, 0)

    counter = np.zeros(1, np.int32)
    wp.launch(locked_increment, 50_000, [wp.zeros(1, dtype=int), counter])
    assert counter[0] == 25_000


@pytest.mark.parametrize("skip", [0, 1])
def test_large_outputs_are_right_at_any_alignment(skip):
    @wp.kernel
    def ramp(out: wp.array(dtype=wp.vec3i)):
        i = wp.tid()
        out[i] = wp.vec3i(i, -i, 5)

    n = 1_500_001
    out = wp.zeros(n + 2, dtype=wp.vec3i)
    wp.launch(ramp, n, [out[skip:]])
    expected = np.zeros((n + 2, 3), np.int32)
    expected[skip : skip + n] = np.stack([np.arange(n), -np.arange(n), np.full(n, 5)], 1)
    np.testing.assert_array_equal(out.numpy(), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="protects a page through libc")
@pytest.mark.parametrize("n", [8, 16, 19, 64])
def test_vector_loads_stop_at_the_end_of_an_array(n):
    @wp.kernel
    def pick(p: wp.array(dtype=wp.vec3), x: wp.array(dtype=float), out: wp.array(dtype=float)):
        i = wp.tid()
        out[i] = p[i][1] + x[2 * i]

    floats = before_a_guard_page(3 * n)
    floats[:] = np.arange(len(floats))
    p, x, out = floats[-3 * n :].reshape(n, 3), floats[1 - 2 * n :], np.zeros(n, np.float32)
    wp.launch(pick, n, [p, x, out])
    np.testing.assert_array_equal(out, p[:, 1] + x[::2])


@wp.kernel
def mixed(
    x: wp.array(dtype=wp.vec3), order: wp.array(dtype=int), h: wp.array(dtype=wp.float16), out: wp.array(dtype=float)
):
    i = wp.tid()
    total, other = float(h[i]), x[order[i]]
    while total < 10.0:
        total += wp.sqrt(wp.dot(other, x[i]) + total)
    out[i] = total


def test_dump_shows_each_stage():
    lanes = host_target().lanes
    assert " = while " in wp.dump(mixed, "ir")
    assert any(int(count) >= lanes for count in re.findall(r"fadd <(\d+) x float>", wp.dump(mixed, "llvm")))
    assert "sqrt" in wp.dump(mixed, "asm")
    wp.config.simd_width = 1
    assert " x float>" not in wp.dump(mixed, "llvm")
    with pytest.raises(ValueError, match="'ir', 'llvm', 'asm' or 'ptx'"):
        wp.dump(mixed, "c++")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+f16c,+avx512f,+avx512bw"), r"vsqrtps\s+%zmm"),
        (Target("x86_64-unknown-linux-gnu", "x86-64", ""), r"sqrtps\s+%xmm"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), r"fsqrt\s+v\d+\.4s"),
    ],
)
def test_other_processors_get_their_own_vectors(target, instruction):
    wp.config.simd_width = target.lanes
    program = program_of(mixed)
    specialised = program.prepare((1024,), program.signature.typical_arguments((1024,)), target)
    assert re.search(instruction, jit.assembly(emit_module(specialised, target), target))


def test_gangs_are_not_used_where_they_would_lose():
    @wp.kernel
    def sparse_rows(starts: wp.array(dtype=int), columns: wp.array(dtype=int), x: wp.array(dtype=float)):
        i = wp.tid()
        for k in range(starts[i], starts[i + 1]):
            x[k] = x[columns[k]]

    @wp.kernel
    def histograms(starts: wp.array(dtype=int), x: wp.array(dtype=int), out: wp.array(dtype=int)):
        counts = wp.zeros(2048, dtype=int)
        for k in range(starts[wp.tid()], starts[wp.tid() + 1]):
            out[k] = counts[x[k]]
            counts[x[k]] = k

    def width(kernel, extent):
        program = program_of(kernel)
        return program.prepare(extent, program.signature.typical_arguments(extent), host_target()).width

    assert width(sparse_rows, (10_000,)) == width(histograms, (10_000,)) == width(mixed, (1,)) == 1
    assert width(mixed, (10_000,)) >= host_target().lanes


def test_names_never_reach_generated_code():
    def body(out: wp.array(dtype=int)):
        wp.printf('"}\n@evil = global i32 0 %d\n', out[wp.tid()])

    text = wp.dump(wp.Kernel(body, key='x"\n@evil = global i32 0'), "llvm")
    assert "evil" not in text


@pytest.mark.parametrize("dtype", [wp.int8, wp.uint16, wp.int32, wp.uint32])
def test_integer_division_in_lanes_is_exact_around_whole_quotients(dtype):
    @wp.kernel
    def divide(a: wp.array[dtype], b: wp.array[dtype], quotients: wp.array[dtype], remainders: wp.array[dtype]):
        i = wp.tid()
        quotients[i], remainders[i] = a[i] / b[i], a[i] % b[i]

    wp.config.simd_width, rng, limits = 8, np.random.default_rng(0), np.iinfo(wp.dtype_to_numpy(dtype))
    b = rng.integers(limits.min, limits.max, 10**5, endpoint=True) >> rng.integers(0, limits.bits, 10**5)
    b = b[(b != 0) & (b != -1)]
    a = rng.integers(limits.min, limits.max, len(b), endpoint=True) // b * b + rng.integers(-1, 2, len(b))
    a = a.clip(limits.min, limits.max)
    quotients, remainders = np.zeros((2, len(a)), limits.dtype)
    wp.launch(divide, len(a), [a.astype(limits.dtype), b.astype(limits.dtype), quotients, remainders])
    np.testing.assert_array_equal(remainders, np.fmod(a, b))
    np.testing.assert_array_equal(quotients, (a - np.fmod(a, b)) // b)
