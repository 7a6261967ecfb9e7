"""The passes that fit a kernel to one kind of launch, in their order."""

from collections.abc import Callable
from dataclasses import dataclass

from treadle.backends.target import Target
from treadle.backends.unit import Specialised
from treadle.compiler.signature import Signature
from treadle.ir.nodes import Function, Op
from treadle.ir.verifier import verify
from treadle.passes.cell_order import follow_cell_order
from treadle.passes.convoys import form_convoys
from treadle.passes.facts import Facts
from treadle.passes.gathers import narrow_gathers
from treadle.passes.grids import reshape_launch
from treadle.passes.halves import expand_halves
from treadle.passes.interior import Interior, find_interior
from treadle.passes.joins import join_accesses
from treadle.passes.lookups import hoist_lookups
from treadle.passes.prologue import split_prologue
from treadle.passes.promotion import promote_elements
from treadle.passes.rows import unroll_row_walks
from treadle.passes.sharing import share_loads
from treadle.passes.specialise import specialise
from treadle.passes.walks import check_walks_once
from treadle.passes.width import choose_width
from treadle.passes.writes import cheapen_writes, summed_arrays


@dataclass
class Pipeline:
    signature: Signature
    facts: Facts
    target: Target
    simd_width: int | None  # the user's choice
    uses_handles: bool
    is_bold: bool  # whether to rely on facts that may well differ at the next launch, such as an offset's size

    def __post_init__(self) -> None:
        self.arrays = self.signature.as_addressed
        self.is_tuned = not self.target.is_gpu and self.simd_width != 1  # One lane by request is the plain form.

    def run(self, kernel: Function, site_number: Callable[[Op], int]) -> Specialised:
        facts, target, signature = self.facts, self.target, self.signature
        if self.is_tuned:
            kernel = share_loads(kernel, self.arrays, facts)
        kernel = specialise(kernel, self.arrays, facts)
        kernel = cheapen_writes(kernel, self.arrays, facts, self.is_tuned or target.is_gpu, target.is_x86)
        sums = () if target.is_gpu else summed_arrays(kernel, self.arrays, facts)

        # From here on there may be two forms, so no pass may reason about what other threads do.
        interior = None
        if self.is_tuned and self.is_bold and not self.uses_handles:
            kernel, interior = find_interior(reshape_launch(kernel, facts, target.lanes), facts, target.lanes)
        kernel = self._join(kernel)
        if interior:
            inner = self._join(interior.kernel)
            width = choose_width([kernel, inner], facts, target.lanes, self.simd_width)
            interior = Interior(self._finish(inner, width), interior.margins)
        else:
            kernel, width = self._choose_width(kernel)
        kernel = self._finish(kernel, width)

        guard = expand_halves(facts.guard(), converts_float16=False)
        shape = expand_halves(facts.shape(), converts_float16=False)
        return Specialised(
            kernel, guard, signature.leaf_offsets, signature.size, facts.rank, width, site_number, sums, shape, interior
        )

    def _join(self, kernel: Function) -> Function:
        if not self.is_tuned:
            return kernel
        kernel = promote_elements(kernel, self.arrays, self.facts)
        return join_accesses(unroll_row_walks(kernel, self.facts.axis), self.arrays, self.facts)

    def _choose_width(self, kernel: Function) -> tuple[Function, int]:
        """Also gives the kernel in the form that suits that width."""
        if self.uses_handles:
            kernel = hoist_lookups(kernel)
        if self.uses_handles and self.is_tuned:
            kernel = follow_cell_order(kernel, self.arrays, self.facts)
        for_gangs = form_convoys(kernel) if self.uses_handles and self.target.lanes > 1 else kernel
        width = choose_width([for_gangs], self.facts, self.target.lanes, self.simd_width)
        return for_gangs if width > 1 else kernel, width

    def _finish(self, kernel: Function, width: int) -> Function:
        if width == 1 and self.is_tuned:
            kernel = check_walks_once(kernel)
        if width > 1:
            kernel = narrow_gathers(kernel, self.arrays, self.facts, width)
        kernel = expand_halves(kernel, self.target.converts_float16)
        if self.is_tuned and not self.uses_handles:
            split_prologue(kernel, self.arrays, self.facts)
        verify(kernel)
        return kernel
