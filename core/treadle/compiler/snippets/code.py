"""A snippet for one set of argument types, compiled for a device only when a kernel is built for that device."""

import re

from treadle.backends import linking
from treadle.backends.target import GPU_ARCHITECTURES
from treadle.compiler.snippets import nvrtc, toolchain
from treadle.compiler.snippets.source import ENTRY, Source
from treadle.frontend.diagnostics import Problem

_CUDA_NAME = re.compile(r"\b(threadIdx|blockIdx|blockDim|gridDim|atomic[A-Z]|__(?!builtin))")


class Code:
    """The `NativeCode` of an `extern`. `accepted` says whether each probe compiles wherever the snippet does."""

    def __init__(self, source: Source) -> None:
        self.source, self.symbol = source, f"snippet_{source.key}"
        self._varies = bool(re.search(r"#\s*(el)?if", source.snippet))
        self.accepted = tuple(map(all, zip(*self._verdicts(), strict=True)))

    def _verdicts(self) -> list[tuple[bool, ...]]:
        """Any compiler that takes the snippet will do, unless the preprocessor can show each of them other code."""
        verdicts: list[tuple[bool, ...]] = []
        problems: dict[bool, str] = {}  # the first of each compiler
        gpus = (GPU_ARCHITECTURES[-1], GPU_ARCHITECTURES[0])
        # None is the host. A failure takes time and is not cached, so the likelier compiler goes first.
        for arch in (*gpus, None) if _CUDA_NAME.search(self.source.snippet) else (None, *gpus):
            try:
                built = toolchain.build(self.source) if arch is None else nvrtc.build(self.source, arch)
            except Problem as problem:
                problems.setdefault(arch is None, problem.message)
                continue
            verdicts.append(built.accepted)
            if not self._varies:
                break
        if not verdicts:
            raise Problem("\n".join(problems.values()))
        return verdicts

    def address(self) -> int:
        library = toolchain.build(self.source)
        self._require_no_more_writes(library.accepted)
        return library.address

    def ptx(self, arch: int) -> str:
        module = nvrtc.build(self.source, arch)
        self._require_no_more_writes(module.accepted)
        return linking.renamed(module.ptx, ENTRY, self.symbol)

    def _require_no_more_writes(self, accepted: tuple[bool, ...]) -> None:
        if self._varies and any(assumed and not found for assumed, found in zip(self.accepted, accepted, strict=True)):
            raise Problem(
                f"on this device, the snippet of `{self.source.name}` writes an array that it only reads on the "
                "others; let every branch of its `#if` write the same arrays"
            )
