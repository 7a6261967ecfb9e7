"""LLVM itself: optimising, generating object code, and loading it. Callers hold the compiler's lock."""

import functools
from typing import Any

from treadle.backends.target import Target, gpu_target, host_target


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _new_machine(target: Target) -> Any:
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small")
    )


_machine = functools.cache(_new_machine)


def _optimised(text: str, target: Target) -> Any:
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def object_code(text: str, target: Target) -> bytes:
    return _machine(target).emit_object(_optimised(text, target))


def assembly(text: str, target: Target) -> str:
    return _machine(target).emit_assembly(_optimised(text, target))


def ptx(text: str, arch: int) -> str:
    return assembly(text, gpu_target(arch))


@functools.cache
def _engine() -> Any:
    llvm = _llvm()
    # llvmlite's memory manager keeps an object's sections together, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host_target()), use_lmm=True)
    engine.detach = engine.close = lambda: None  # Daemon threads may still be running kernels at exit.
    return engine


def load(code: bytes, names: list[str], imports: dict[str, int]) -> list[int]:
    """The addresses of the functions `names` in `code`, which stays loaded for good."""
    llvm, engine = _llvm(), _engine()
    for symbol, address in imports.items():
        llvm.add_symbol(symbol, address)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return [engine.get_function_address(name) for name in names]
