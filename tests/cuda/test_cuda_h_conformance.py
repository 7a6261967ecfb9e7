"""Treadle and the double each declare the driver's API for themselves. Both must agree with NVIDIA's headers."""

import os
import re
import subprocess
from pathlib import Path

import cuda_double
import pytest

INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
DRIVER_H = Path(__file__).parents[2] / "native/src/cuda/driver.h"
OLDEST_DRIVER = 11040
SYMBOLS = dict(re.findall(r"X\((cu\w+), (cu\w+),", DRIVER_H.read_text()))
DOUBLE_EXPORTS = [
    name
    for path in cuda_double.SOURCES.glob("*.cpp")
    for name in re.findall(r"EXPORT CUresult (\w+)", path.read_text())
]

needs_cuda_h = pytest.mark.skipif(
    not (cuda_double.COMPILER and (INCLUDE / "cudaTypedefs.h").exists()), reason="needs cuda.h and a C++ compiler"
)

# `Abi<T>` is T with enumerations as int and Treadle's structs as NVIDIA's, whose layouts are compared separately.
BOTH_HEADERS = """
#include <type_traits>
struct CUctx_st; struct CUmod_st; struct CUfunc_st; struct CUstream_st; struct CUevent_st; struct CUgraph_st;
struct CUgraphExec_st; struct CUmemPoolHandle_st;
#include "driver.h"
#include <cudaTypedefs.h>
namespace ours = treadle::cuda;

template <class T, bool = std::is_enum_v<T>> struct Normal { using type = T; };
template <class T> using Abi = typename Normal<T>::type;
template <class T> struct Normal<T, true> { static_assert(sizeof(T) == sizeof(int)); using type = int; };
template <class T> struct Normal<T*> { using type = Abi<T>*; };
template <class R, class... P> struct Normal<R(P...)> { using type = Abi<R>(Abi<P>...); };
template <> struct Normal<ours::CUuuid> { using type = CUuuid; };
template <> struct Normal<const ours::CUmemAccessDesc> { using type = const CUmemAccessDesc; };
"""


def compiled(source, *options):
    folders = [f"-I{folder}" for folder in (INCLUDE, cuda_double.SOURCES, DRIVER_H.parent)]
    command = [cuda_double.COMPILER, "-std=c++17", *folders, *(options or ["-fsyntax-only"]), "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def versions_of(name):
    """The versions of CUDA that introduced a form of this call."""
    return sorted(map(int, re.findall(rf"\*PFN_{name}_v(\d+)\)", (INCLUDE / "cudaTypedefs.h").read_text())))


@needs_cuda_h
def test_each_symbol_is_the_one_that_cuda_h_maps_its_name_to():
    mapped = compiled("#include <cuda.h>\n" + " ".join(SYMBOLS), "-E", "-P").split()[-len(SYMBOLS) :]
    for (name, symbol), newest in zip(SYMBOLS.items(), mapped, strict=True):
        if symbol != newest:  # Only the first form may stand in for a second one that the oldest driver lacks.
            first, second = versions_of(name)
            assert (symbol, newest) == (name, f"{name}_v2")
            assert first <= OLDEST_DRIVER < second


@needs_cuda_h
def test_each_signature_is_the_one_that_the_oldest_supported_driver_has():
    checks = [
        f"static_assert(std::is_same_v<Abi<ours::{name}_type*>, Abi<PFN_{name}_v{version}>>);"
        for name in SYMBOLS
        for version in [max(each for each in versions_of(name) if each <= OLDEST_DRIVER)]
    ]
    types = """
    #define TYPE(name, symbol, parameters) using name##_type = CUresult parameters;
    namespace treadle::cuda { TREADLE_CUDA_FUNCTIONS(TYPE) }
    """
    compiled("\n".join([BOTH_HEADERS, types, *checks]))


@needs_cuda_h
def test_constants_and_struct_layouts():
    checks = ["#define SAME(name, value) static_assert(name == value, #name);", "TREADLE_CUDA_CONSTANTS(SAME)"]
    structs = re.findall(r"^struct (CU\w+) \{(.*?)\};", DRIVER_H.read_text(), re.DOTALL | re.MULTILINE)
    assert structs
    for name, body in structs:
        checks += [f"static_assert({of}(ours::{name}) == {of}(::{name}));" for of in ("sizeof", "alignof")]
        for field in re.findall(r"(\w+)(?:\[\d+\])?;", body):
            checks.append(f"static_assert(offsetof(ours::{name}, {field}) == offsetof(::{name}, {field}));")
            checks.append(f"static_assert(sizeof(ours::{name}::{field}) == sizeof(::{name}::{field}));")
    compiled("\n".join([BOTH_HEADERS, *checks]))


@needs_cuda_h
def test_the_double_defines_what_cuda_h_declares():
    """A definition whose signature differs from the header's does not compile."""
    declared = [f"static_assert(sizeof(&{name}));" for name in DOUBLE_EXPORTS]
    constants = [f"static_assert({name} == {value});" for name, value in cuda_double.CONSTANTS.items()]
    header = ["#define DOUBLE_USES_CUDA_H", "#include <cuda.h>"]
    compiled("\n".join([*header, *declared, *constants, cuda_double.all_sources()]))


def test_the_double_has_every_call_that_treadle_loads():
    assert set() < set(SYMBOLS.values()) <= set(DOUBLE_EXPORTS)
