"""The processor that code is generated for."""

import functools
from dataclasses import dataclass

from treadle.errors import CompileError

_GPU_TRIPLE = "nvptx64-nvidia-cuda"
# Drivers compile PTX for any later GPU, so newer ones use the last of these.
GPU_ARCHITECTURES = (75, 80, 86, 89, 90)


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
    def is_gpu(self) -> bool:
        return self.triple == _GPU_TRIPLE

    @property
    def arch(self) -> int:
        """Of a GPU: its compute capability, times ten."""
        return int(self.cpu.removeprefix("sm_"))

    @property
    def lanes(self) -> int:
        """The float32 values in a vector register."""
        if self.is_gpu:
            return 1
        return 16 if self.has("avx512f") else 8 if self.has("avx2") else 4

    @property
    def has_mask_registers(self) -> bool:
        return self.has("avx512f")

    @property
    def converts_float16(self) -> bool:
        return self.is_gpu or self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    def masks_memory(self, item_size: int) -> bool:
        """Whether one instruction loads or stores adjacent items under a mask."""
        return self.has("avx2" if item_size >= 4 else "avx512bw")

    @property
    def has_slow_masked_stores(self) -> bool:
        """AMD's processors run those of AVX2 in microcode."""
        return self.cpu.startswith(("znver", "bdver")) and not self.has_mask_registers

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


def gpu_target(arch: int) -> Target:
    """For a GPU whose compute capability, times ten, is `arch`."""
    if not isinstance(arch, int) or isinstance(arch, bool):
        raise TypeError(f"a GPU architecture is an integer such as 90, not {arch!r}")
    if arch < GPU_ARCHITECTURES[0]:
        raise CompileError(f"Treadle needs a GPU of sm_{GPU_ARCHITECTURES[0]} or newer, not sm_{arch}")
    return Target(_GPU_TRIPLE, f"sm_{max(known for known in GPU_ARCHITECTURES if known <= arch)}", "")


def llvm_version() -> str:
    import llvmlite.binding as llvm

    return ".".join(map(str, llvm.llvm_version_info))
