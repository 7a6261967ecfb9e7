"""NVIDIA's assembler accepts the PTX of every built-in and of random kernels. No GPU is needed."""

import functools
import itertools
import re
import runpy
from collections import defaultdict

import pytest
from programs import assert_assembles
from random_kernels import Generator

import treadle as wp
from treadle.frontend.library import BUILTINS
from treadle.frontend.patterns import CompileTime, is_reference, matches
from treadle.frontend.values import zero
from treadle.types.arrays import ArrayType
from treadle.types.describe import as_type


@pytest.fixture
def assemble(tmp_path):
    def run(kernel, arch=75):
        assert_assembles(text := wp.dump(kernel, "ptx", arch=arch), arch, tmp_path)
        assert ".extern" not in text  # Nothing is left for a linker, as the driver has none of libm.

    return run


def kernel_from(source, folder, **names):
    path = folder / "generated.py"
    path.write_text(source)
    return runpy.run_path(str(path), {"wp": wp, **names})["kernel"]


def test_ptx_needs_no_gpu():
    @wp.kernel
    def total(x: wp.array2d(dtype=float), rows: wp.array(dtype=float), out: wp.array(dtype=float)):
        i, j = wp.tid()
        rows[i] += x[i, j]
        out[0] += x[i, j]

    text = wp.dump(total, "ptx", arch=90)
    assert ".target sm_90" in text and "%nctaid.x" in text and "ld.global" in text
    assert len(re.findall(r"shfl\.sync\.bfly", text)) == 2 * 5  # Both atomics are reduced across the warp.
    assert ".target sm_90" in wp.dump(total, "ptx", arch=120)
    with pytest.raises(wp.CompileError, match="sm_75 or newer, not sm_70"):
        wp.dump(total, "ptx", arch=70)


def test_words_shared_with_the_host_are_never_split():
    @wp.kernel
    def say(x: wp.array(dtype=float)):
        while x[0] > 0.0:
            print(x[wp.tid()])

    assert set(re.findall(r"\.volatile\S*\.[bu](\d+)", wp.dump(say, "ptx"))) == {"64"}


def test_arguments_past_the_limit_are_refused():
    @wp.kernel
    def first(v: wp.types.vector(1100, float), out: wp.array(dtype=float)):
        out[0] = v[0]

    with pytest.raises(wp.CompileError, match="4488 bytes of arguments"):
        wp.dump(first, "ptx")


@pytest.mark.parametrize("seed", range(6))
def test_random_kernels_assemble(seed, assemble, tmp_path):
    assemble(kernel_from(Generator(seed, inexact=seed % 2).source, tmp_path), arch=(75, 90, 120)[seed % 3])


@pytest.mark.parametrize(
    "dtype", [wp.int8, wp.uint16, wp.int32, wp.uint64, wp.float16, wp.bfloat16, wp.float32, wp.float64]
)
def test_atomics_and_reports_assemble(dtype, assemble):
    @wp.kernel
    def kernel(a: wp.array(dtype=dtype), lowest: wp.array(dtype=dtype), order: wp.array(dtype=int)):
        i = wp.tid()
        x = wp.atomic_add(a, order[i], a[i]) + wp.atomic_sub(a, 1, a[i])
        x += wp.atomic_min(a, order[i], x) + wp.atomic_max(a, order[i], x) + wp.atomic_exch(a, 0, x)
        while wp.atomic_cas(a, 0, x, x + x) != x:
            wp.atomic_add(a, order[0], x)
        if wp.static(wp.types.type_is_int(dtype)):
            x += wp.atomic_and(a, i, x) + wp.atomic_or(a, i, x) + wp.atomic_xor(a, i, x)
        wp.atomic_min(lowest, 0, x)
        print(x)
        wp.expect_eq(x, a[i])

    assemble(kernel)


def builtins_by_module():
    modules = defaultdict(list)
    for function in BUILTINS.values():
        if isinstance(function, wp.Function) and not function._overloads[0].is_intrinsic:
            modules[function.__module__.rpartition(".")[2]].append(function)
    return modules


@functools.cache  # A function that is not generic is tried with the same types for each scalar.
def lowers(function, types, folder):
    try:
        calling([(function, types)], folder).lower()
    except wp.CompileError:
        return False
    return True


def compiling_call(function, scalar, folder):
    """Types of arguments with which `function` compiles, found from its annotations, or None."""
    shapes = [wp.types.vector(n, scalar) for n in (3, 2, 4, 6)] + [
        wp.types.matrix((n, n), scalar) for n in (3, 2, 4, 6)
    ]
    candidates = [scalar, *shapes, wp.types.quaternion(scalar), wp.types.transformation(scalar), wp.int32, wp.uint32]
    candidates += [ArrayType(each) for each in (*candidates, wp.float32)] + [wp.float32, wp.vec3, wp.bool]
    candidates += [wp.uint64, wp.HashGridQuery, wp.BvhQuery, wp.MeshQuery]
    required = [each for each in function._overloads[0].parameters if each.default is function.__signature__.empty]

    def options_for(parameter):
        if parameter.name == "dtype":
            return [f"wp.{scalar.__name__}"]
        return [None] if parameter.type is CompileTime else [t for t in candidates if matches(parameter.type, zero(t))]

    options = list(map(options_for, required))
    alike = [[type_] * len(required) for type_ in candidates if all(type_ in each for each in options)]
    for types in itertools.islice(itertools.chain(alike, itertools.product(*options)), 60):
        if lowers(function, tuple(types), folder):
            return types
    return None


def calling(calls, folder):
    """A kernel that makes each call on values from memory, and prints all that comes back or changes."""
    types = list(dict.fromkeys(type_ for _, each in calls for type_ in each if isinstance(type_, type | ArrayType)))
    arrays = [type_ if isinstance(type_, ArrayType) else ArrayType(as_type(type_)) for type_ in types]
    lines = [
        "@wp.kernel",
        f"def kernel({', '.join(f'x{k}: arrays[{k}]' for k in range(len(types)))}):",
        "    i = wp.tid()",
    ]
    for n, (function, arguments) in enumerate(calls):
        names = [f"v{n}_{k}" for k in range(len(arguments))]
        for k, (name, type_) in enumerate(zip(names, arguments, strict=True)):
            source = f"x{types.index(type_)}" if type_ in types else type_ or k
            lines.append(f"    {name} = {source}" + f"[i + {k}]" * isinstance(type_, type))
        parameters = function._overloads[0].parameters
        changed = [name for name, parameter in zip(names, parameters, strict=False) if is_reference(parameter.type)]
        lines.append(f"    print((functions[{n}]({', '.join(names)}), {', '.join(changed)}))")
    return kernel_from("\n".join(lines) + "\n", folder, arrays=arrays, functions=[function for function, _ in calls])


@pytest.mark.parametrize("module", sorted(builtins_by_module()))
def test_every_builtin_assembles(module, assemble, tmp_path):
    functions, calls = builtins_by_module()[module], []
    for function in functions:
        found = {
            tuple(types)
            for scalar in (wp.float32, wp.float64)
            if (types := compiling_call(function, scalar, tmp_path)) is not None
        }
        assert found, f"found no way to call {function.key}"
        calls += [(function, types) for types in found]
    assemble(calling(calls, tmp_path))
