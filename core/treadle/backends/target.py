"""The processor that code is generated for."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """The float32 values in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def has_mask_registers(self) -> bool:
        return self.has("avx512f")

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    def masks_memory(self, item_size: int) -> bool:
        """Whether one instruction loads or stores adjacent items under a mask."""
        return self.has("avx2" if item_size >= 4 else "avx512bw")

    def gathers(self, item_size: int) -> bool:
        """AVX2 has a gather too, but separate loads are as fast or faster on most processors."""
        return item_size >= 4 and self.has("avx512f")


@functools.cache
def host_target() -> Target:
    import llvmlite.binding as llvm  # Slow to load, and programs that only use arrays never need it.

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def llvm_version() -> str:
    import llvmlite.binding as llvm

    return ".".join(map(str, llvm.llvm_version_info))
