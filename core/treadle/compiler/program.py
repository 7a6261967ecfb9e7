"""A kernel's IR, frozen at its first launch, and the machine code made from it for each kind of launch."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from treadle import config
from treadle.backends import jit
from treadle.backends.entry import Specialised, emit_module
from treadle.backends.target import Target, host_target, llvm_version
from treadle.compiler import cache
from treadle.compiler.lock import compiling
from treadle.compiler.signature import Signature
from treadle.compiler.sites import Sites
from treadle.errors import CompileError
from treadle.frontend.diagnostics import describe_fault
from treadle.frontend.kernel import Kernel
from treadle.frontend.limits import MAX_LOCAL_BYTES
from treadle.ir import evaluate
from treadle.ir.nodes import Function
from treadle.ir.printer import format_function
from treadle.ir.scalars import Number
from treadle.ir.verifier import verify
from treadle.passes import estimate
from treadle.passes.facts import Facts
from treadle.passes.finite import check_finite
from treadle.passes.halves import expand_halves
from treadle.passes.inline import inline
from treadle.passes.provenance import Provenance
from treadle.passes.specialise import specialise
from treadle.passes.writes import cheapen_writes

_logger = logging.getLogger("treadle")
_MAX_VARIANTS = 12  # Launches of yet other kinds share code that assumes nothing.
_loaded: dict[str, list[int]] = {}


@dataclass(frozen=True)
class Variant:
    """The fields of `tr_variant`."""

    admits: int
    run: int
    lanes: int
    has_loops: bool
    cost: float
    atomic_cost: float


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.name = kernel.key
        self.signature = Signature(kernel.parameters)
        self.offsets, self.size = self.signature.offsets, self.signature.size
        self._lowered = kernel.lower()
        self._inlined = inline(self._lowered)
        self.rank = 1 + max((op.attr for op in self._lowered.body.walk() if op.name == "tid"), default=0)
        self._sites = Sites()
        self._variants: dict[tuple[int, int | None, bool], list[tuple[Function, Variant]]] = {}
        if (size := estimate.local_bytes(self._inlined)) > MAX_LOCAL_BYTES:
            raise CompileError(f"kernel `{self.name}` has {size} bytes of local arrays; the limit is {MAX_LOCAL_BYTES}")
        roots = Provenance(self._inlined).written
        leaves = zip(self._inlined.body.params, self.signature.leaf_offsets, strict=True)
        self.written = frozenset(offset for param, offset in leaves if param in roots)

    def specialise(self, extent: Sequence[int], block: bytes) -> Variant:
        """Code that admits this launch."""
        return self.variant_for(extent, self.signature.decode(block))

    def variant_for(self, extent: Sequence[int], arguments: Sequence[Number]) -> Variant:
        with compiling():
            known = self._variants.setdefault((len(extent), config.simd_width, config.verify_fp), [])
            for guard, variant in known:
                if evaluate.run(guard, arguments, extent)[0]:
                    return variant
            specialised = self.prepare(extent, arguments if len(known) < _MAX_VARIANTS else None, host_target())
            work = estimate.work_of(specialised.kernel.body)
            variant = Variant(
                *self._load(specialised),
                lanes=specialised.width,
                has_loops=estimate.is_unbounded(specialised.kernel),
                cost=work.nanoseconds(specialised.width),
                atomic_cost=work.contention_nanoseconds(),
            )
            known.append((specialised.guard, variant))
            return variant

    def prepare(self, extent: Sequence[int], arguments: Sequence[Number] | None, target: Target) -> Specialised:
        """Run the passes for a launch like this one."""
        kernel = inline(check_finite(self._lowered)) if config.verify_fp else self._inlined
        arrays, facts = list(self.signature.arrays.values()), Facts(kernel, extent, arguments)
        width = self._width(kernel, facts, target)
        kernel = specialise(kernel, arrays, facts)
        kernel = cheapen_writes(kernel, arrays, facts, reorder=config.simd_width != 1)
        kernel = expand_halves(kernel, target.converts_float16)
        guard = expand_halves(facts.guard(), target.converts_float16)
        verify(kernel)
        return Specialised(kernel, guard, self.signature.leaf_offsets, len(extent), width, self._sites.number)

    def _width(self, kernel: Function, facts: Facts, target: Target) -> int:
        if estimate.may_wait_for_a_thread(kernel) or not any(op.name == "tid" for op in kernel.body.walk()):
            return 1
        width = config.simd_width or target.lanes
        while width > 1 and width * estimate.local_bytes(kernel) > MAX_LOCAL_BYTES:
            width //= 2
        return width

    def _load(self, specialised: Specialised) -> tuple[int, int]:
        target = host_target()
        texts = [format_function(function, self._sites.number) for function in (specialised.kernel, specialised.guard)]
        options = (specialised.offsets, specialised.rank, specialised.width, target, llvm_version())
        key = cache.key_of(*texts, repr(options))
        if key not in _loaded:
            code = cache.read(key)
            if code is None:
                start = time.perf_counter()
                code = jit.object_code(emit_module(specialised, target, f".{key}"), target)
                _logger.debug("compiled kernel %s in %.0f ms", self.name, 1e3 * (time.perf_counter() - start))
                cache.write(key, code)
            externs = [op.attr for op in specialised.kernel.reachable_ops() if op.name == "extern"]
            _loaded[key] = jit.load(
                code, [f"admits.{key}", f"run.{key}"], {each.symbol: each.address for each in externs}
            )
        admits, run = _loaded[key]
        return admits, run

    def fault(self, site: int, thread: int, values: Sequence[int], extent: Sequence[int], block: bytes) -> Exception:
        report = self._sites[site]
        message = report.message(values)
        if report.site.array and self.signature.is_none(report.site.array, block):
            message += ", because it is None"
        index = []
        for size in extent[::-1]:
            thread, rest = divmod(thread, size)
            index.append(rest)
        position = str(index[0] if len(index) == 1 else tuple(index[::-1]))
        return (report.site.error or RuntimeError)(describe_fault(message, self.name, position, report.location))

    def printed(self, site: int, values: Sequence[int]) -> str:
        return self._sites[site].message(values)


def program_of(kernel: Kernel) -> Program:
    with compiling():
        if kernel.compiled is None:
            kernel.compiled = Program(kernel)
        return kernel.compiled
