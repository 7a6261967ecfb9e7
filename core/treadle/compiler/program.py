"""A kernel's IR, frozen at its first launch, and the machine code made from it for each kind of launch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import config
from treadle.backends.target import Target, gpu_target, host_target
from treadle.backends.unit import Specialised
from treadle.compiler.lock import compiling
from treadle.compiler.pipeline import Pipeline
from treadle.compiler.signature import Signature
from treadle.compiler.sites import Sites
from treadle.compiler.variants import DeviceVariant, Variant, build_for_cpu, build_for_gpu
from treadle.errors import CompileError
from treadle.frontend.diagnostics import describe_fault
from treadle.frontend.kernel import DerivedKernel, Kernel
from treadle.frontend.limits import MAX_LOCAL_BYTES
from treadle.ir import evaluate
from treadle.ir.nodes import Function
from treadle.ir.scalars import Number
from treadle.passes.escapes import refuse_escapes
from treadle.passes.facts import LARGE_LAUNCH, Facts
from treadle.passes.finite import check_finite
from treadle.passes.inline import inline
from treadle.passes.local_memory import local_bytes
from treadle.passes.provenance import Provenance, is_local

_MAX_VARIANTS = 12  # Launches of yet other kinds share code that assumes nothing.
_MAX_BOLD_VARIANTS = 3  # for large launches. After that, some fact must be changing all the time.


class _Known(NamedTuple):
    guard: Function
    variant: Variant | DeviceVariant
    is_large: bool


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.name = kernel.key
        self.signature = Signature(kernel.parameters, kernel.layouts if isinstance(kernel, DerivedKernel) else None)
        self.offsets, self.size = self.signature.offsets, self.signature.size
        self.lowered = kernel.lower()
        self.inlined = inline(self.lowered)
        self.rank = 1 + max((op.attr for op in self.lowered.body.walk() if op.name == "tid"), default=0)
        self._sites = Sites()
        self._variants: dict[tuple[Any, ...], list[_Known]] = {}
        if (size := local_bytes(self.inlined)) > MAX_LOCAL_BYTES:
            raise CompileError(f"kernel `{self.name}` has {size} bytes of local arrays; the limit is {MAX_LOCAL_BYTES}")
        if not isinstance(kernel, DerivedKernel):
            refuse_escapes(self.lowered)
        self.derived: dict[object, Any] = {}  # what derivatives.py has worked out
        self.uses_handles = any(op.name == "handles" for op in self.inlined.reachable_ops())
        roots = Provenance(self.inlined).written
        leaves = zip(self.inlined.body.params, self.signature.leaf_offsets, strict=True)
        self.written = frozenset(offset for param, offset in leaves if param in roots)
        # Through a pointer that was read from memory, as the array fields in an array of structs are.
        self.writes_indirectly = any(root.op is not None and not is_local(root) for root in roots)

    def specialise(self, extent: Sequence[int], block: bytes) -> Variant:
        """CPU code that admits this launch."""
        return self.variant_for(extent, self.signature.decode(block), host_target())

    def specialise_cuda(self, extent: Sequence[int], block: bytes, arch: int) -> DeviceVariant:
        """GPU code that admits this launch."""
        return self.variant_for(extent, self.signature.decode(block), gpu_target(arch))

    def variant_for(self, extent: Sequence[int], arguments: Sequence[Number], target: Target) -> Any:
        with compiling():
            known = self._variants.setdefault((target, len(extent), config.simd_width, config.verify_fp), [])
            for guard, variant, _ in known:
                if evaluate.run(guard, arguments, extent)[0]:
                    return variant
            observed = arguments if len(known) < _MAX_VARIANTS else None
            is_bold = sum(each.is_large for each in known) < _MAX_BOLD_VARIANTS
            specialised = self.prepare(extent, observed, target, is_bold)
            variant = (build_for_gpu if target.is_gpu else build_for_cpu)(specialised, target)
            known.append(_Known(specialised.guard, variant, math.prod(extent) >= LARGE_LAUNCH))
            return variant

    def prepare(
        self, extent: Sequence[int], arguments: Sequence[Number] | None, target: Target, is_bold: bool = True
    ) -> Specialised:
        """Run the passes for a launch like this one."""
        kernel = inline(check_finite(self.lowered)) if config.verify_fp else self.inlined
        facts = Facts(kernel, extent, arguments)
        pipeline = Pipeline(self.signature, facts, target, config.simd_width, self.uses_handles, is_bold)
        return pipeline.run(kernel, self._sites.number)

    def fault(
        self, site: int, thread: int, values: Sequence[int], extent: Sequence[int], block: bytes | None
    ) -> Exception:
        report = self._sites[site]
        error, message = report.explain(values)
        if block and report.site.array and self.signature.is_none(report.site.array, block):
            message += ", because it is None"
        index = []
        for size in extent[::-1]:
            thread, rest = divmod(thread, size)
            index.append(rest)
        position = str(index[0] if len(index) == 1 else tuple(index[::-1]))
        return error(describe_fault(message, self.name, position, report.location))

    def printed(self, site: int, values: Sequence[int]) -> str:
        return self._sites[site].explain(values)[1]


def program_of(kernel: Kernel) -> Program:
    with compiling():
        if kernel.compiled is None:
            kernel.compiled = Program(kernel)
        return kernel.compiled
