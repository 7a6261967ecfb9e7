"""Snippets go through NVRTC into a kernel's PTX, which NVIDIA's assembler accepts. No GPU is needed."""

import re
import shutil
import sys

import numpy as np
import pytest
from programs import assert_assembles, run_ptxas

import treadle as wp
from treadle.backends import linking
from treadle.compiler.program import program_of
from treadle.compiler.snippets import nvrtc

floats = wp.array(dtype=float)


@pytest.fixture(autouse=True)
def require_nvrtc():
    try:
        nvrtc._load()
    except (ImportError, OSError, RuntimeError):
        pytest.skip("NVRTC is not installed")


@pytest.fixture
def no_host_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))


@pytest.fixture
def assembled(tmp_path):
    release = re.search(r"release (\d+)\.(\d+)", run_ptxas("--version").stdout)
    if tuple(map(int, release.groups())) < nvrtc._version(nvrtc._load()):
        pytest.skip("ptxas is older than NVRTC")

    def run(kernel, arch=75):
        assert_assembles(text := wp.dump(kernel, "ptx", arch=arch), arch, tmp_path, "--warning-as-error")
        assert set(re.findall(r"^\.extern .* (\w+)$", text, re.MULTILINE)) <= {"vprintf"}
        return text

    return run


def calling(*snippets):
    """A kernel that runs one or two snippets with the parameters `x`, `y` and `i`."""

    def native(snippet):
        @wp.func_native(snippet)
        def work(x: floats, y: floats, i: int): ...

        return work

    first, last = native(snippets[0]), native(snippets[-1])

    @wp.kernel
    def kernel(x: floats, y: floats):
        first(x, y, wp.tid())
        last(x, y, wp.tid() + 1)

    return kernel


def written(kernel):
    program = program_of(kernel)
    return "".join(name for name, offset in zip("xy", program.offsets, strict=True) if offset in program.written)


@wp.struct
class Body:
    mass: wp.float16
    velocity: wp.vec3
    is_fixed: bool


@wp.struct
class Model:
    count: wp.uint8
    bodies: wp.array(dtype=Body)


@pytest.mark.usefixtures("no_host_compiler")
class TestWithoutAHostCompiler:
    @pytest.mark.parametrize("arch", [75, 120])
    def test_every_kind_of_parameter_assembles(self, arch, assembled):
        @wp.func_native("""
            assert(flag || small < 0);
            grid(i, 1) = wp::length(m * v) + wp::quat_rotate(t.q * q, t.p)[i] + half + brain + grid.shape[0];
            model.bodies[i].velocity = wp::normalize(wp::cross(v, body.velocity));
            model.bodies[i].mass += std::sin(wide) + model.count;
            local += big;
            element = wp::max(element, v);
            return body;
        """)
        def everything(
            i: int,
            flag: bool,
            small: wp.int8,
            big: wp.uint64,
            half: wp.float16,
            brain: wp.bfloat16,
            wide: wp.float64,
            v: wp.vec3,
            m: wp.mat33,
            q: wp.quat,
            t: wp.transform,
            body: Body,
            model: Model,
            grid: wp.array2d(dtype=float),
            local: wp.ref[float],
            element: wp.ref[wp.vec3],
        ) -> Body: ...

        @wp.kernel
        def kernel(model: Model, grid: wp.array2d(dtype=float), vs: wp.array(dtype=wp.vec3), t: wp.transform):
            i = wp.tid()
            x, v, body = grid[i, 0], vs[0], model.bodies[0]
            small, big, half, brain, wide = wp.int8(i), wp.uint64(i), wp.float16(x), wp.bfloat16(x), wp.float64(x)
            m, q = wp.outer(v, v), wp.quat(v, x)
            body = everything(i, x > 0.0, small, big, half, brain, wide, v, m, q, t, body, model, grid, x, vs[i])
            model.bodies[i] = body
            grid[i, 0] = x

        assert assembled(kernel, arch).count(".version") == 1

    @pytest.mark.parametrize("dtype", [wp.int8, wp.int32, wp.uint64, wp.float16, wp.float32, wp.vec3d])
    def test_atomics_are_real(self, dtype, assembled):
        @wp.func_native("""
            v = wp::atomic_add(a, 0, v) + wp::atomic_sub(a, 1, v) + wp::atomic_min(a, 2, v) + wp::atomic_max(a, 3, v);
            return wp::atomic_exch(&a[4], v);
        """)
        def update(a: wp.array(dtype=dtype), v: dtype) -> dtype: ...

        @wp.kernel
        def kernel(a: wp.array(dtype=dtype), out: wp.array(dtype=dtype)):
            out[wp.tid()] = update(a, out[0])

        snippet = assembled(kernel).partition("report_fault")[0]
        adds, swaps = (len(re.findall(rf"atom\.(?:global\.)?{kind}\.", snippet)) for kind in ("add", "cas"))
        assert swaps >= 3 and (adds >= 2 if dtype._scalar_._size_ >= 4 else swaps >= 5)

    def test_a_fault_returns_from_the_snippet_with_its_message(self, assembled):
        text = assembled(calling("auto at = [&](int k) { return x[k]; }; while (at(i) > 0) ++i; y[0] = at(i + 1);"))
        (entry,) = (body for name, body in linking.functions(text) if "[func_retval0], 1; ret;" in body)
        assert entry.lstrip("(\n\t ").startswith(".param .b64 treadle_entry_param_0")
        assert ", ".join(map(str, b"is out of bounds for axis")) in text and "trap" not in text
        assert "ld.u8" not in entry  # It reads its frame in whole words.

    def test_cuda_only_snippet(self, assembled):
        kernel = calling("""
            __shared__ float part[256];
            part[threadIdx.x] = x[i] * __popc(i);
            __syncthreads();
            atomicAdd(&y[blockIdx.x], part[255 - threadIdx.x] + __shfl_down_sync(~0u, x[i], 1));
        """)
        text = assembled(kernel, 90)
        assert all(part in text for part in (".shared", "bar.sync", "popc.b32", "shfl.sync.down", "add.f32"))
        assert re.search(r"declare i32 @snippet_\w+\(ptr\) #0", wp.dump(kernel, "llvm", arch=90))  # convergent
        assert written(kernel) == "y"

    def test_snippets_with_the_same_symbols_share_a_kernel(self, assembled):
        text = """
            static const float table[] = {%d, 5, 7};
            static int calls;
            struct Steps { static __noinline__ int of(int n) { return n < 2 ? %d : of(n - 1) + of(n / 2); } };
            printf("%%d\\n", atomicAdd(&calls, 1));
            y[i] = sin(double(x[i])) * table[i %% 3] + Steps::of(i);
        """
        ptx = assembled(calling(text % (1, 1), text % (2, 2)))
        assert len(set(re.findall(r"\bsnippet_[0-9a-f]{40}\b", ptx))) == 2

    def test_the_variant_of_a_launch_holds_the_snippet(self):
        kernel = calling("y[i] = __popc(i);")
        x = wp.zeros(4, dtype=float, device="cpu")
        variant = program_of(kernel).specialise_cuda((4,), 2 * x.__treadle_descriptor__(), 90)
        assert variant.entry in variant.ptx and "popc.b32" in variant.ptx and ".extern" not in variant.ptx

    @pytest.mark.parametrize(
        ("snippet", "expected"),
        [
            ("y[i] = x[i];", "y"),
            ("float z = x[i] + y[i];", ""),
            ("float* p = x; *p = y[0];", "x"),
            ("wp::atomic_max(x, i, y[i]);", "x"),
            ("*const_cast<float*>(&x[0]) = y[0];", "x"),
            ("((float2*)y.data)[i] = ((const float2*)x.data)[i];", "y"),
            ("(int&)x[i] = y[i] + sizeof(float*) * 2;", "x"),
            ("atomicAdd((int*)&y[i], int(x[i]));", "y"),
        ],
    )
    def test_written_arrays(self, snippet, expected):
        assert written(calling(snippet)) == expected

    @pytest.mark.parametrize(
        ("snippet", "message"),
        [
            ("y[i] = 1;\ny[i] = oops;", r'snippet\(2\): error: identifier "oops" is undefined'),
            ("throw 1;", "exception"),
            ("y[i] = [&]() -> int {}();", "missing return"),
            ("y[i] = 1;\0y[i] = 2;", "NUL"),
            ("extern __shared__ float rest[]; y[i] = rest[i];", "declares `rest` but does not define it"),
            ("float elsewhere(); y[i] = elsewhere();", "elsewhere.* but does not define it"),
            (
                "auto f = [&](auto& f, int n) -> float { return n ? f(f, n - 1) * f(f, n / 2) + x[n] : 0; };"
                "y[0] = f(f, i);",
                "not inlined",
            ),
        ],
    )
    def test_mistakes(self, snippet, message):
        with pytest.raises(wp.CompileError, match=rf"(?s){message}.*first\(x, y, wp.tid\(\)\)"):
            wp.dump(calling(snippet), "ptx")

    def test_results_are_cached_by_content_architecture_and_version(self, monkeypatch, tmp_path):
        wp.config.kernel_cache_dir = str(tmp_path / "cache")
        compiled, compile_ = [], nvrtc._compile
        monkeypatch.setattr(nvrtc, "_compile", lambda *args: compiled.append(args[-1]) or compile_(*args))

        def compiles(snippet, arch):
            compiled.clear()
            monkeypatch.setattr(nvrtc, "_built", {})
            assert f".target sm_{arch}" in wp.dump(calling(snippet), "ptx", arch=arch)
            return compiled

        assert compiles("y[i] = 1;", 90) == [90]
        assert compiles("y[i] = 1;", 90) == []
        assert compiles("y[i] = 1;", 80) == [80]
        assert compiles("y[i] = 2;", 90) == [90]
        monkeypatch.setattr(nvrtc, "_version", lambda library: (99, 0))
        assert compiles("y[i] = 1;", 90) == [90]


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
class TestWithBothCompilers:
    def launch(self, kernel):
        x, y = np.zeros(2, np.float32), np.zeros(2, np.float32)
        wp.launch(kernel, 1, [x, y], device="cpu")
        return x.tolist(), y.tolist()

    def test_the_cpu_gives_the_error_of_its_own_compiler(self):
        kernel = calling("y[i] = threadIdx.x;")
        assert "%tid.x" in wp.dump(kernel, "ptx")
        with pytest.raises(wp.CompileError, match=r"(?s)does not compile:.*threadIdx.*first\(x, y, wp.tid\(\)\)"):
            self.launch(kernel)

    def test_a_gpu_gives_the_error_of_nvrtc(self):
        kernel = calling("if (i > 5) throw 1; y[i] = 2;")
        assert self.launch(kernel) == ([0, 0], [2, 2])
        with pytest.raises(wp.CompileError, match="does not compile for sm_80"):
            wp.dump(kernel, "ptx", arch=80)

    def test_writes_in_either_branch_count(self):
        kernel = calling("#if defined(__CUDA_ARCH__)\nx[i] = __clz(i);\n#else\ny[i] = 3;\n#endif")
        assert written(kernel) == "xy"
        assert "clz.b32" in wp.dump(kernel, "ptx")
        assert self.launch(kernel) == ([0, 0], [3, 3])

    def test_a_write_that_only_one_architecture_makes_is_refused(self):
        with pytest.raises(wp.CompileError, match="writes an array that it only reads"):
            wp.dump(calling("#if __CUDA_ARCH__ == 860\nx[i] = 1;\n#endif"), "ptx", arch=86)

    def test_only_gpus_need_nvrtc(self, monkeypatch):
        monkeypatch.setattr(nvrtc, "_load", nvrtc._load.__wrapped__)
        monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
        kernel = calling("y[i] = 4;")
        assert self.launch(kernel) == ([0, 0], [4, 4])
        with pytest.raises(wp.CompileError, match=r"needs NVRTC.*`nvrtc` extra"):
            wp.dump(kernel, "ptx")
