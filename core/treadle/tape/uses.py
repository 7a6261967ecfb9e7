"""What differentiation needs to know of a kernel, worked out once for each way in which it is launched."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.caching import cached_property
from treadle.compiler import derivatives
from treadle.compiler.derivatives import INDIRECT
from treadle.errors import CompileError, GradientError
from treadle.passes import footprints
from treadle.runtime.argument_arrays import Boxes
from treadle.runtime.plan import Plan, plan_of
from treadle.tape.arithmetic import float_leaves
from treadle.types.describe import has_pointers

Pairs = tuple[tuple[int, int], ...]  # of arrays that overlap, by number


class Use:
    """Arrays go by their numbers in `plan.arrays`, and all indirect memory by the number after the last."""

    def __init__(self, plan: Plan) -> None:
        self.kernel, self.arrays = plan.kernel, plan.arrays
        usage, program = derivatives.usage_of(self.kernel), plan.program
        self.names = (*self.arrays.names, INDIRECT)
        self.indirect = len(self.arrays.names)
        self.reads, self.stores, self.writes = map(self.numbers, (usage.reads, usage.stores, usage.writes))
        dtypes = [program.signature.array_types[name].dtype for name in self.arrays.names]
        self.floats = frozenset(k for k, dtype in enumerate(dtypes) if float_leaves(dtype)) | {self.indirect}
        self.pointers = frozenset(k for k, dtype in enumerate(dtypes) if has_pointers(dtype))
        self.is_indirect = bool(self.pointers) or program.uses_handles
        # The parameters whose arrays come in a `Packed`.
        self.packed_parameters = {at for k, (at, field) in enumerate(self.arrays.places) if field or k in self.pointers}
        # The old values in these may be needed, and the launch itself destroys them.
        self.updated = self.writes & self.reads
        self.roles = [(k, k in self.reads, k in self.writes) for k in range(self.indirect)]
        self.labels = [f"array `{name}` of kernel `{self.kernel.key}`" for name in self.arrays.names]
        self.labels.append(f"an array that kernel `{self.kernel.key}` reaches through a handle or a struct")
        self._recipes: dict[Any, Recipe] = {}

    @cached_property
    def flows(self) -> dict[int, frozenset[int]]:
        flows = derivatives.usage_of(self.kernel).flows
        return {self.names.index(name): self.numbers(sources) for name, sources in flows.items()}

    @cached_property
    def float_flows(self) -> list[tuple[int, int]]:
        """Each (target, source) that a gradient could pass between."""
        try:
            return [(target, source) for target, sources in self.flows.items() for source in sources & self.floats]
        except (GradientError, CompileError):  # if it matters, the adjoint says so
            return [(target, source) for target in self.writes & self.floats for source in self.reads & self.floats]

    def cuts(self, active: Iterable[int]) -> list[str]:
        """A warning for each place where a built-in drops a derivative that comes from these arrays."""
        cuts = derivatives.usage_of(self.kernel).cuts
        return [message for message, sources in cuts.items() if sources & self.named(active)]

    def numbers(self, names: Iterable[str]) -> frozenset[int]:
        return frozenset(map(self.names.index, names))

    def named(self, numbers: Iterable[int]) -> frozenset[str]:
        return frozenset(self.names[k] for k in numbers)

    def groups(self, pairs: Pairs) -> list[frozenset[int]]:
        """The sets of arrays that overlap, directly or through others."""
        groups: list[frozenset[int]] = []
        for pair in map(frozenset, pairs):
            groups = [group for group in groups if not group & pair] + [pair.union(*filter(pair.intersection, groups))]
        return groups

    def recipe(self, gradients: Sequence[Any], is_indirect_active: bool, pairs: Pairs) -> "Recipe":
        """`gradients` has an array or None for each array."""
        key = (is_indirect_active, pairs, *map(type, gradients))
        if (known := self._recipes.get(key)) is not None:
            return known
        active = {k for k, gradient in enumerate(gradients) if gradient is not None}
        if is_indirect_active:
            active.add(self.indirect)
        return self._recipes.setdefault(key, Recipe(self, self.floats & active, self.groups(pairs)))


class Recipe:
    """How to run a launch backwards when the arrays in `active` have gradients."""

    def __init__(self, use: Use, active: frozenset[int], groups: list[frozenset[int]]) -> None:
        self.use, self.active, self.groups = use, active, groups
        self.has_work = bool(active & use.writes)
        self.stored = sorted(active & use.stores - {use.indirect})
        self.is_enabled = (use.kernel.module.options | use.kernel.options)["enable_backward"]

    @cached_property
    def gaps(self) -> list[tuple[int, int]]:
        """The flows, as (target, source), in which an end has no gradient. They may be part of a broken chain."""
        use, active = self.use, self.active
        if (use.reads | use.writes) & use.floats <= active or not use.writes & use.floats:
            return []
        flows = [flow for flow in use.float_flows if flow[1] != use.indirect or use.indirect in active]
        return [flow for flow in flows if not active.issuperset(flow)]

    @cached_property
    def cuts(self) -> list[str]:
        return self.use.cuts(self.active) if self.active else []

    @cached_property
    def adjoint(self) -> "AdjointUse":
        use = self.use
        aliases = frozenset(map(use.named, self.groups))
        return AdjointUse(use, derivatives.adjoint_of(use.kernel, use.named(self.active), aliases), self.groups)

    @cached_property
    def adjoint_if_any(self) -> "AdjointUse | None":
        """A forward pass must not fail for the sake of a backward pass that may never come, and that raises itself."""
        try:
            return self.adjoint if self.has_work and self.is_enabled else None
        except (GradientError, CompileError):
            return None


class AdjointUse:
    def __init__(self, use: Use, kernel: Any, groups: list[frozenset[int]]) -> None:
        self.kernel = kernel
        self.differentiated = [use.names.index(name) for name in kernel.differentiated]
        self.before, self.after, self.scratch = map(use.numbers, (kernel.before, kernel.after, kernel.scratch))
        self.uncleared = use.numbers(kernel.uncleared)
        self.needed = self.before | self.after
        if any(use.indirect in group and group & self.scratch for group in groups):
            raise GradientError(
                f"kernel `{use.kernel.key}` updates an array that it gets both as an argument and through a handle or "
                "a struct, so it cannot be differentiated; write to another array"
            )
        # Those whose old values the launch itself may destroy.
        self.endangered = sorted(self.before & use.writes.union(*groups))
        # The arguments that may need a stand-in. Those that it writes to must overlap as their originals do.
        direct = self.needed - {use.indirect}
        shared = [group & direct for group in groups if group & self.scratch]
        alone = direct.difference(*shared)
        self.scratch_groups = [*map(sorted, shared), *([k] for k in alone & self.scratch)]
        self.only_read = sorted(alone - self.scratch)
        self._boxes: dict[int, Boxes] = {}

    def boxes(self, number: int) -> Boxes:
        if number not in self._boxes:
            self._boxes[number] = plan_of(self.kernel).arrays.boxes(number, footprints.READS)
        return self._boxes[number]


def use_of(plan: Plan) -> Use:
    if plan.use is None:
        plan.use = Use(plan)
    return plan.use
