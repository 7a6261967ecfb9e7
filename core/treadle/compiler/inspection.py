"""Looking at what a kernel compiles to, and compiling ahead of the first launch."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, Literal

from treadle.backends import cpu, jit, nvptx
from treadle.backends.target import gpu_target, host_target
from treadle.backends.unit import Specialised
from treadle.compiler.derivatives import INDIRECT, adjoint_of
from treadle.compiler.lock import compiling
from treadle.compiler.program import Program, program_of
from treadle.compiler.variants import with_native_code
from treadle.frontend.kernel import Kernel
from treadle.frontend.module import MODULES, Module, as_module
from treadle.ir.printer import format_function

_TYPICAL_THREADS = 1 << 16


def _typical_launch(program: Program) -> tuple[Sequence[int], Sequence[Any]]:
    extent = (round(_TYPICAL_THREADS ** (1 / program.rank)),) * program.rank
    return extent, program.signature.typical_arguments(extent)


def dump(
    kernel: Kernel, stage: Literal["ir", "llvm", "asm", "ptx"] = "ir", arch: int | None = None, *, adjoint: bool = False
) -> str:
    """The text of a kernel at one stage of compilation, for a launch on contiguous arrays that are large enough.

    `arch`, such as 90, asks for the code of a GPU, which need not be present. "ptx" alone takes the oldest, 75.
    `adjoint` gives the backward kernel, for arrays that all have gradients and do not overlap.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"dump() takes a kernel, not {type(kernel).__name__}")
    if stage not in ("ir", "llvm", "asm", "ptx"):
        raise ValueError(f"the stage must be 'ir', 'llvm', 'asm' or 'ptx', not {stage!r}")
    if kernel.is_generic:
        raise TypeError(f"kernel `{kernel.key}` is generic; dump one of the forms that overload() gives")
    arch = 75 if arch is None and stage == "ptx" else arch
    if adjoint:
        types = program_of(kernel).signature.array_types
        floats = [name for name in types if any(leaf.is_float for leaf, _ in types[name].dtype._leaves_)]
        kernel = adjoint_of(kernel, frozenset({*floats, INDIRECT}))
    with compiling():
        program, target = program_of(kernel), host_target() if arch is None else gpu_target(arch)
        specialised = program.prepare(*_typical_launch(program), target)
        if stage == "ir":
            return _format_forms(specialised)
        text = (nvptx if target.is_gpu else cpu).emit_module(specialised, target)
        if stage == "llvm":
            return text
        assembly = jit.assembly(text, target)
        return with_native_code(assembly, specialised, target) if target.is_gpu else assembly


def _format_forms(specialised: Specialised) -> str:
    if not (interior := specialised.interior):
        return format_function(specialised.kernel)
    inside = f"# Inside the margins {interior.margins}\n{format_function(interior.kernel)}"
    return f"{inside}\n# At the edges\n{format_function(specialised.kernel)}"


def compile_modules(modules: Iterable[Module], arch: int | None = None) -> list[Any]:
    """The variants for a typical launch of each kernel, on the CPU or on a GPU of `arch`."""
    target, variants = host_target() if arch is None else gpu_target(arch), []
    for module in modules:
        for kernel in module.live_kernels():
            for concrete in list(kernel.overloads.values()) if kernel.is_generic else [kernel]:
                program = program_of(concrete)
                variants.append(program.variant_for(*_typical_launch(program), target))
    return variants


def modules_under(module: Module | ModuleType | str, recursive: bool) -> list[Module]:
    top = as_module(module)
    return [top, *(each for name, each in list(MODULES.items()) if recursive and name.startswith(f"{top.name}."))]
