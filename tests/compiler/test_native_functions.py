import os
import shutil
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from programs import run_python

import treadle as wp

pytestmark = pytest.mark.skipif(
    not any(map(shutil.which, ["c++", "g++", "clang++"])), reason="native functions need a C++ compiler"
)

COUNT = 37


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def read_only(values):
    values.flags.writeable = False
    return values


@wp.func_native("out[i] = a * x[i] + std::sqrt(4.0f);  // with no newline", adj_snippet="adj_x[i] += a * adj_out[i];")
def scale(a: float, x: wp.array[float], out: wp.array[float], i: int): ...


@wp.kernel
def scale_odd(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    if i % 2 == 1:
        scale(3.0, x, out, i)


@pytest.mark.parametrize("width", [None, 1])
def test_arrays_with_strides_in_some_lanes(width):
    wp.config.simd_width = width
    x, out = floats(2 * COUNT)[::-2], np.zeros(COUNT, np.float32)
    wp.launch(scale_odd, COUNT, [x, out])
    assert np.array_equal(out, np.where(np.arange(COUNT) % 2, 3 * x + 2, 0))


def test_plain_python():
    out = wp.zeros(3)
    scale(2.0, wp.array([1.0, 2.0, 3.0], float), out, -1)
    assert out.numpy().tolist() == [0, 0, 8]


def test_a_bad_index_raises_at_the_call_and_the_next_launch_works():
    out = np.zeros(COUNT, np.float32)
    with pytest.raises(IndexError) as caught:
        wp.launch(scale_odd, COUNT, [floats(20), out])
    message = str(caught.value)
    assert "index 21 is out of bounds for axis 0 of `x`, which has size 20, in the snippet of `scale`" in message
    assert "kernel `scale_odd`, thread 21" in message and message.endswith("scale(3.0, x, out, i)")
    with pytest.raises(IndexError, match="`out`, which has size 0"):
        wp.launch(scale_odd, COUNT, [out, None])
    wp.launch(scale_odd, COUNT, [np.ones(COUNT, np.float32), out])
    assert out[35] == 5


def test_read_only_arrays_can_be_read_but_not_written():
    x, out = read_only(floats(COUNT)), np.zeros(COUNT, np.float32)
    wp.launch(scale_odd, COUNT, [x, out])
    assert out[1] == 3 * x[1] + 2
    with pytest.raises(ValueError, match=r"`out` of kernel `scale_odd`.*read-only"):
        wp.launch(scale_odd, COUNT, [out, x])


def test_frameworks_learn_what_is_written():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    x, out = torch.ones(COUNT), torch.zeros(COUNT)
    wp.launch(scale_odd, COUNT, [x, out])
    assert x._version == 0 and out._version > 0
    wp.launch(scale_odd, COUNT, [jax.numpy.zeros(COUNT), out])
    assert out[1] == 2


@pytest.mark.parametrize(
    "snippet",
    ["x.data[0] = 1;", "*(int*)x.data = 1;", "*const_cast<float*>(&x[0]) = 1;", "wp::atomic_add(x, 0, 1);"],
)
def test_indirect_writes_are_seen(snippet):
    @wp.func_native(snippet)
    def write(x: wp.array[float]): ...

    with pytest.raises(ValueError, match="read-only"):
        write(read_only(floats(1)))


def test_several_axes_and_atomics():
    @wp.func_native("""
        out(i, j) = x(j, i) + wp::index(x, -1, 0) + x[1] + x.shape[0] * x.ndim;
        wp::atomic_add(totals, 0, wp::vec2i(1, j));
        wp::atomic_max(&totals[1][0], i);
    """)
    def visit(x: wp.array2d[float], out: wp.array2d[float], totals: wp.array[wp.vec2i], i: int, j: int): ...

    @wp.kernel
    def visit_all(x: wp.array2d[float], out: wp.array2d[float], totals: wp.array[wp.vec2i]):
        i, j = wp.tid()
        visit(x, out, totals, i, j)

    x, out, totals = floats(3000, 50).T, np.zeros((3000, 50), np.float32), np.zeros((2, 2), np.int32)
    wp.launch(visit_all, out.shape, [x, out, totals])
    assert np.array_equal(out, x.T + x[-1, 0] + x[0, 1] + 100)
    assert totals.tolist() == [[out.size, 3000 * sum(range(50))], [2999, 0]]


def test_composites_agree_with_the_built_ins():
    @wp.func_native("""
        wp::vec3 u = wp::normalize(cross(v, wp::vec3(1, 2.0, 3.0f))) * 2 - v / 4.0f;
        u += m * wp::transpose(m) * -v + 0.5f * wp::quat_rotate(q * t.q, t.p);
        u[-1] += wp::length(v) + m.data[0][1] + wp::extract(m, 2, 0) + q.w + wp::max(v, u)[0] + (u != v);
        return u;
    """)
    def native(v: wp.vec3, m: wp.mat33, q: wp.quat, t: wp.transform) -> wp.vec3: ...

    v, m, q, t = wp.vec3(floats(3)), wp.mat33(floats(3, 3)), wp.quat(floats(4)), wp.transform(*floats(7))
    u = wp.normalize(wp.cross(v, wp.vec3(1, 2, 3))) * 2 - v / 4
    u += m * wp.transpose(m) * -v + 0.5 * wp.quat_rotate(wp.normalize(q) * wp.normalize(t.q), t.p)
    t.q, q = wp.normalize(t.q), wp.normalize(q)
    u[2] += wp.length(v) + m[0, 1] + m[2, 0] + q.w + max(v[0], u[0]) + 1
    np.testing.assert_allclose(native(v, m, q, t), u, atol=1e-5)


@pytest.mark.parametrize("dtype", [wp.bool, wp.int8, wp.uint64, wp.float64])
def test_generic_parameters_and_references(dtype):
    @wp.func_native("auto kept = a; a = b; b = kept;")
    def swap(a: wp.ref[Any], b: wp.ref[Any]): ...

    @wp.kernel
    def swap_with_one(x: wp.array[dtype], out: wp.array[dtype]):
        i = wp.tid()
        mine = dtype(1)
        swap(mine, x[i])
        out[i] = mine

    values = (np.arange(COUNT) % 3).astype(wp.dtype_to_numpy(dtype))
    x, out = values.copy(), np.zeros_like(values)
    wp.launch(swap_with_one, COUNT, [x, out])
    assert np.array_equal(out, values) and (x == 1).all()


def test_references_to_memory_are_the_memory_itself():
    @wp.func_native("wp::atomic_add(&total, step); column[1] = total > 0;")
    def count(total: wp.ref[int], step: wp.ref[int], column: wp.ref[wp.vec2]): ...

    @wp.kernel
    def count_all(total: wp.array[int], step: wp.array[int], matrices: wp.array[wp.mat22]):
        count(total[0], step[0], matrices[wp.tid()][:, 0])

    total, matrices = np.zeros(1, np.int32), np.full((100_000, 2, 2), 5, np.float32)
    wp.launch(count_all, len(matrices), [total, read_only(np.int32([3])), matrices])
    assert total[0] == 300_000 and (matrices == [[5, 5], [1, 5]]).all()


def test_local_arrays():
    @wp.func_native("for (int k = 0; k < x.shape[0]; ++k) x[k] += k * i;")
    def ramp(x: wp.array[int], i: int): ...

    @wp.kernel
    def use_ramp(out: wp.array[int]):
        i = wp.tid()
        mine = wp.zeros(4, dtype=int)
        mine[3] = 1
        ramp(mine, i)
        out[i] = mine[3] + mine[1]

    out = np.zeros(COUNT, np.int32)
    wp.launch(use_ramp, COUNT, [out])
    assert np.array_equal(out, 4 * np.arange(COUNT) + 1)


@pytest.mark.parametrize(("dtype", "numpy"), [(wp.float16, np.float16), (wp.bfloat16, ml_dtypes.bfloat16)])
def test_half_floats_round_as_numpy_does(dtype, numpy):
    @wp.func_native("return x * 1.7f;")
    def grow(x: dtype) -> dtype: ...

    @wp.kernel
    def grow_all(x: wp.array[dtype], out: wp.array[dtype]):
        out[wp.tid()] = grow(x[wp.tid()])

    x, out = np.arange(2**16).astype(np.uint16).view(numpy), wp.zeros(2**16, dtype)
    wp.launch(grow_all, len(x), [wp.array(x, dtype), out])
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * np.float32(1.7)).astype(numpy).astype(np.float32)
    np.testing.assert_array_equal(out.numpy().astype(np.float32), expected)


def test_structs():
    @wp.struct
    class Particle:
        alive: bool
        mass: wp.float64
        position: wp.vec3

    @wp.struct
    class World:
        before: wp.array[Particle]
        wind: Particle
        after: wp.array[Particle]

    @wp.func_native("""
        auto particle = world.before[i];
        particle.position += world.wind.position;
        world.after[i] = particle;
        particle.mass *= 2;
        return particle;
    """)
    def blow(world: World, i: int) -> Particle: ...

    records = np.zeros(2, Particle.numpy_dtype())
    records[1] = (True, 1.5, (1, 2, 3))
    before, after = wp.array(read_only(records), Particle, copy=False), wp.zeros(2, Particle)
    heavier = blow(World(before, Particle(position=wp.vec3(10)), after), 1)
    assert (heavier.alive, heavier.mass, heavier.position) == (True, 3, (11, 12, 13))
    assert after.numpy()["position"].tolist() == [[0, 0, 0], [11, 12, 13]]
    with pytest.raises(IndexError, match=r"`world\.before`"):
        blow(World(before, Particle(), after), 2)
    with pytest.raises(ValueError, match="read-only"):
        blow(World(after, Particle(), before), 0)


def test_names_that_mean_something_in_cpp():
    @wp.func_native("double sum = double__ + 10 * double_ + 100 * errno + 1000 * größe[wp]; return sum + new_;")
    def delete(double: int, double_: int, errno: int, größe: wp.array[int], wp: int, new: int, NULL: int) -> int: ...

    assert delete(1, 2, 3, wp.array([4], int), 0, 50_000, 0) == 54321
    with pytest.raises(IndexError, match="`größe`"):
        delete(1, 2, 3, wp.array([4], int), 1, 0, 0)


def test_exceptions_and_assertions_become_python_errors():
    @wp.func_native("""
        if (k == 0) throw std::runtime_error("100%s wrong");
        if (k == 1) throw 7;
        assert(k != 2);
        return wp::vec2(1, 2)[k];
    """)
    def fail(k: int) -> float: ...

    for k, error, text in [
        (0, RuntimeError, r"uncaught C\+\+ exception: 100%s wrong, in the snippet of `fail`"),
        (1, RuntimeError, r"uncaught C\+\+ exception"),
        (2, AssertionError, "k != 2"),
        (3, IndexError, "index 3 is out of bounds for axis 0 of a vector"),
    ]:
        with pytest.raises(error, match=text):
            fail(k)
    assert fail(-1) == 2


def test_printf(capfd):
    @wp.func_native('printf("thread %d\\n", i);')
    def say(i: int): ...

    @wp.kernel
    def say_all():
        say(wp.tid())

    wp.config.cpu_threads = 1
    wp.launch(say_all, 3)
    assert capfd.readouterr().out == "thread 0\nthread 1\nthread 2\n"


@pytest.mark.parametrize(("snippet", "text"), [("\nreturn missing;", r"snippet:2:\d+.*missing"), ("", "return")])
def test_a_wrong_snippet_shows_the_diagnostics_and_the_call(snippet, text):
    @wp.func_native(snippet)
    def wrong() -> int: ...

    @wp.kernel
    def use_wrong():
        wrong()

    with pytest.raises(wp.CompileError, match=rf"(?s)snippet of `wrong` does not compile.*{text}.*kernel `use_wrong`"):
        wp.launch(use_wrong, 1)
    with pytest.raises(wp.CompileError, match="does not compile"):
        wrong()


@pytest.mark.parametrize(("compiler", "text"), [("", r"no c\+\+, g\+\+ or clang"), ("absent -O1", "`absent`")])
def test_no_compiler(monkeypatch, tmp_path, compiler, text):
    @wp.func_native("return 1;")
    def one() -> int: ...

    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(wp.CompileError, match=rf"`one` needs a C\+\+ compiler, but.*{text}"):
        one()


def test_mistaken_definitions():
    with pytest.raises(TypeError, match="needs the C"):
        wp.func_native(lambda: None)
    with pytest.raises(TypeError, match="`adj_snippet` must be a string"):
        wp.func_native("", 3)
    with pytest.raises(TypeError, match="can return one value"):

        @wp.func_native("return x;")
        def same(x: wp.array[float]) -> wp.array[float]: ...


PROGRAM = """
import sys
import treadle as wp

wp.config.cache_kernels = sys.argv[2] == "cache"

@wp.func_native(f"return {sys.argv[1]};")
def answer() -> int: ...

print(answer())
"""


def test_the_cache_serves_only_intact_libraries_of_the_same_snippet(tmp_path):
    def run(value, mode="cache", **changes):
        done = run_python("-c", PROGRAM, value, mode, check=False, TREADLE_CACHE_DIR=tmp_path, **changes)
        return done.stdout.strip() or done.stderr

    assert run("1", "no cache") == "1" and not list(tmp_path.iterdir())
    assert run("1") == "1"
    assert run("1", PATH=os.fspath(tmp_path)) == "1"
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert run("1") == "1"
    assert run("2") == "2"


def test_an_element_that_a_snippet_may_update_is_not_private():
    @wp.func_native("wp::atomic_add(&count, 1);")
    def increment(count: wp.ref[int]): ...

    @wp.kernel
    def both(counts: wp.array[int], other: wp.array[int]):
        counts[wp.tid()] += 1
        increment(other[0])

    @wp.kernel
    def same(counts: wp.array[int]):
        counts[wp.tid()] += 1
        increment(counts[0])

    assert "atomic" in wp.dump(same, "ir")
    counts = np.zeros(50_000, np.int32)
    wp.launch(both, len(counts), [counts, counts])
    assert counts.tolist() == [len(counts) + 1] + [1] * (len(counts) - 1)
