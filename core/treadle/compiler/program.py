"""A kernel's IR, frozen at its first launch, and the machine code made from it for each kind of launch."""

from collections.abc import Sequence
from typing import Any

from treadle import config
from treadle.backends.target import Target, gpu_target, host_target
from treadle.backends.unit import Specialised
from treadle.compiler.lock import compiling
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
from treadle.ir.verifier import verify
from treadle.passes.cell_order import follow_cell_order
from treadle.passes.convoys import form_convoys
from treadle.passes.escapes import refuse_escapes
from treadle.passes.facts import Facts
from treadle.passes.finite import check_finite
from treadle.passes.halves import expand_halves
from treadle.passes.inline import inline
from treadle.passes.joins import join_accesses
from treadle.passes.local_memory import local_bytes
from treadle.passes.lookups import hoist_lookups
from treadle.passes.provenance import Provenance, is_local
from treadle.passes.rows import unroll_row_walks
from treadle.passes.sharing import share_loads
from treadle.passes.specialise import specialise
from treadle.passes.staggering import stagger_sums
from treadle.passes.walks import check_walks_once
from treadle.passes.width import choose_width
from treadle.passes.writes import cheapen_writes, summed_arrays

_MAX_VARIANTS = 12  # Launches of yet other kinds share code that assumes nothing.


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.name = kernel.key
        self.signature = Signature(kernel.parameters, kernel.layouts if isinstance(kernel, DerivedKernel) else None)
        self.offsets, self.size = self.signature.offsets, self.signature.size
        self.lowered = kernel.lower()
        self.inlined = inline(self.lowered)
        self.rank = 1 + max((op.attr for op in self.lowered.body.walk() if op.name == "tid"), default=0)
        self._sites = Sites()
        self._variants: dict[tuple[Any, ...], list[tuple[Function, Any]]] = {}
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
            for guard, variant in known:
                if evaluate.run(guard, arguments, extent)[0]:
                    return variant
            specialised = self.prepare(extent, arguments if len(known) < _MAX_VARIANTS else None, target)
            known.append((specialised.guard, (build_for_gpu if target.is_gpu else build_for_cpu)(specialised, target)))
            return known[-1][1]

    def prepare(self, extent: Sequence[int], arguments: Sequence[Number] | None, target: Target) -> Specialised:
        """Run the passes for a launch like this one."""
        kernel = inline(check_finite(self.lowered)) if config.verify_fp else self.inlined
        arrays, facts = self.signature.as_addressed, Facts(kernel, extent, arguments)
        is_tuned = not target.is_gpu and config.simd_width != 1  # One lane by request is the plain form.
        if is_tuned:
            kernel = share_loads(kernel, arrays, facts, target.lanes)
        kernel = specialise(kernel, arrays, facts)
        kernel = cheapen_writes(kernel, arrays, facts, is_tuned or target.is_gpu, target.is_x86)
        if is_tuned:
            kernel = join_accesses(unroll_row_walks(kernel, target.lanes, facts.rank - 1), arrays, facts)
        sums = () if target.is_gpu else summed_arrays(kernel, arrays, facts)
        if self.uses_handles:
            kernel = hoist_lookups(kernel)
        if self.uses_handles and is_tuned:
            kernel = follow_cell_order(kernel, arrays, facts)
        for_gangs = form_convoys(kernel) if self.uses_handles and target.lanes > 1 else kernel
        width = choose_width(for_gangs, facts, target.lanes, config.simd_width)
        if width == 1 and is_tuned:
            kernel = check_walks_once(kernel)
        kernel = expand_halves(for_gangs if width > 1 else kernel, target.converts_float16)
        if width > 1:
            stagger_sums(kernel, width, facts.rank - 1)
        guard = expand_halves(facts.guard(), converts_float16=False)
        verify(kernel)
        return Specialised(
            kernel, guard, self.signature.leaf_offsets, self.size, len(extent), width, self._sites.number, sums
        )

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
