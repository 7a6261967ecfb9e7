"""Looking at what a kernel compiles to, and compiling ahead of the first launch."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Literal

from treadle.backends import jit
from treadle.backends.entry import emit_module
from treadle.backends.target import host_target
from treadle.compiler.lock import compiling
from treadle.compiler.program import Program, program_of
from treadle.frontend.kernel import Kernel
from treadle.frontend.module import MODULES, Module, as_module
from treadle.ir.printer import format_function

_TYPICAL_EXTENT = 1024


def _typical_launch(program: Program) -> tuple[Sequence[int], Sequence[Any]]:
    extent = (_TYPICAL_EXTENT,) * program.rank
    return extent, program.signature.typical_arguments(extent)


def dump(kernel: Kernel, stage: Literal["ir", "llvm", "asm"] = "ir") -> str:
    """The text of a kernel at one stage of compilation, for a launch on contiguous arrays that are large enough."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"dump() takes a kernel, not {type(kernel).__name__}")
    if stage not in ("ir", "llvm", "asm"):
        raise ValueError(f"the stage must be 'ir', 'llvm' or 'asm', not {stage!r}")
    if kernel.is_generic:
        raise TypeError(f"kernel `{kernel.key}` is generic; dump one of the forms that overload() gives")
    with compiling():
        program, target = program_of(kernel), host_target()
        specialised = program.prepare(*_typical_launch(program), target)
        if stage == "ir":
            return format_function(specialised.kernel)
        text = emit_module(specialised, target)
        return text if stage == "llvm" else jit.assembly(text, target)


def compile_modules(modules: Iterable[Module]) -> None:
    for module in modules:
        for kernel in list(module.kernels.values()):
            for concrete in list(kernel.overloads.values()) if kernel.is_generic else [kernel]:
                program = program_of(concrete)
                program.variant_for(*_typical_launch(program))


def modules_under(module: Module | ModuleType | str, recursive: bool) -> list[Module]:
    top = as_module(module)
    return [top, *(each for name, each in list(MODULES.items()) if recursive and name.startswith(f"{top.name}."))]
