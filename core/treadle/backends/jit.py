"""LLVM itself: optimising, generating object code, and loading it. Callers hold the compiler's lock."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.backends.target import Target, gpu_target, host_target

T = TypeVar("T")


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def _machine(target: Target) -> Any:
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small")
    )


def _optimised(text: str, target: Target) -> Any:
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    # Sinking drags a long sum past each bounds check in turn, in quadratic time, and keeps every term alive.
    with _option("instcombine-code-sinking", False):
        passes.getModulePassManager().run(module, passes)
    return module


@contextmanager
def _option(name: str, value: bool) -> Iterator[None]:
    """LLVM's options are global, so each is put back for its other users, such as Numba."""
    _llvm().set_option("treadle", f"-{name}={value:d}")
    try:
        yield
    finally:
        _llvm().set_option("treadle", f"-{name}={not value:d}")


def _generate(emit: Callable[[Any], T], text: str, target: Target) -> T:
    module = _optimised(text, target)
    # Scheduling again after register allocation is quadratic in a block's length, and processors reorder anyway.
    with _option("disable-post-ra", True):
        return emit(module)


def object_code(text: str, target: Target) -> bytes:
    return _generate(_machine(target).emit_object, text, target)


def assembly(text: str, target: Target) -> str:
    return _generate(_machine(target).emit_assembly, text, target)


def ptx(text: str, arch: int) -> str:
    return assembly(text, gpu_target(arch))


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's sections together, as the small code model needs, and raises where MCJIT aborts.
    return _llvm().create_lljit_compiler(_machine(host_target()), use_jit_link=True, suppress_errors=True)


_library_numbers = itertools.count()


def load(code: bytes, names: list[str], imports: dict[str, int]) -> list[int]:
    """The addresses of the functions `names` in `code`, which stays loaded for good."""
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol, address in imports.items():
        builder.import_symbol(symbol, address)
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"treadle{next(_library_numbers)}")
    addresses = [library[name] for name in names]
    library.detach()  # or collecting it would unload the code
    return addresses
