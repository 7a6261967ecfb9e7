"""The kernels that differentiate a kernel, and what the tape has to know about the memory of both."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from treadle.autodiff.accesses import INDIRECT, Names
from treadle.autodiff.activity import Flows
from treadle.autodiff.adjoint import adjoint
from treadle.autodiff.flatten import flatten
from treadle.autodiff.forward import with_tangents
from treadle.autodiff.shadows import Request
from treadle.caching import cached_property
from treadle.compiler.lock import compiling
from treadle.compiler.program import Program, program_of
from treadle.compiler.signature import Signature
from treadle.errors import CompileError
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Parameter
from treadle.frontend.kernel import DerivedKernel, Kernel
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.nodes import FALSE, Function, Op, Region, Site, Value, const, located, verbatim
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I64
from treadle.passes.facts import ArrayParameter

__all__ = ["INDIRECT", "Adjoint", "DerivedKernel", "Tangent", "Usage", "adjoint_of", "tangent_of", "usage_of"]

T = TypeVar("T")
Aliases = frozenset[frozenset[str]]


class Usage:
    """What a kernel does to each array. They go by the names in its signature, and INDIRECT stands for the others."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, program = kernel, program_of(kernel)
        names = Names(program.inlined, _data_positions(program))
        reads, stores, accumulates = set[Any](), set[Any](), set[Any]()
        for op in program.inlined.body.walk():
            read, written = names.touched_by(op)
            is_reduction = op.name == "atomic" and op.attr.kind in ops.REDUCTIONS
            reads |= set() if is_reduction and op.attr.kind == "add" else read
            (accumulates if is_reduction else stores).update(written)
        self.reads, self.stores, self.accumulates = map(_named, (reads, stores, accumulates))
        self.writes = self.stores | self.accumulates
        self.uses_handles = program.uses_handles

    @cached_property
    def flows(self) -> dict[str, frozenset[str]]:
        """For each written array, those whose floats it depends on differentiably."""
        everything = frozenset({*program_of(self._kernel).signature.arrays, INDIRECT})
        return _memoised(self._kernel, "flows", lambda: self._find_flows(_Extended(self._kernel, everything, "shadow")))

    @cached_property
    def cuts(self) -> dict[str, frozenset[str]]:
        """For each place where a built-in drops a derivative: what to tell the user, and the arrays that flow there."""
        program = program_of(self._kernel)
        if not any(function.rules and function.rules.cut for function in program.lowered.with_callees()):
            return {}
        extended = _Extended(self._kernel, frozenset({*program.signature.arrays, INDIRECT}), "shadow")
        return _memoised(self._kernel, "cuts", lambda: _find_cuts(extended))

    def _find_flows(self, extended: "_Extended") -> dict[str, frozenset[str]]:
        function = flatten(extended.request()).function
        graph, names = Flows(function), Names(function, extended.shadow_names)
        found: dict[str, set[Any]] = {name: set() for name in self.writes}
        for memory in graph.memories:
            sources = graph.reached(graph.sources.get(memory, ()), backwards=True)
            found.setdefault(str(names.of_root(memory)), set()).update(map(names.of_root, graph.memories & sources))
        return {name: _named(found[name]) for name in self.writes}


def _find_cuts(extended: "_Extended") -> dict[str, frozenset[str]]:
    function = flatten(replace(extended.request(), marks_cuts=True)).function
    graph, names = Flows(function), Names(function, extended.shadow_names)
    cuts: dict[str, list[Op]] = {}
    for op in function.body.walk():
        if op.name == "cut":
            cuts.setdefault(located(op.attr, op.location), []).append(op)
    return {
        message: _named([*map(names.of_root, graph.memories & graph.reached(places, backwards=True))])
        for message, places in cuts.items()
    }


def _named(memories: Collection[Any]) -> frozenset[str]:
    return frozenset(memory for memory in memories if isinstance(memory, str))


def _data_positions(program: Program) -> dict[int, str]:
    return {array.data: name for name, array in program.signature.arrays.items()}


class _Extended:
    """A kernel's parameters, followed by a shadow of each active array."""

    def __init__(self, primal: Kernel, active: frozenset[str], role: str) -> None:
        self.program = program_of(primal)
        arrays = self.program.signature.arrays
        if unknown := active - {*arrays, INDIRECT}:
            raise ValueError(f"kernel `{primal.key}` has no array `{min(unknown)}`")
        self.follows_pointers = INDIRECT in active
        self.differentiated = tuple(name for name in arrays if name in active)
        self.layouts = {f"{role}[{name}]": name for name in self.differentiated}
        types = self.program.signature.array_types
        self.parameters = (
            *primal.parameters,
            *(Parameter(shadow, types[name]) for shadow, name in self.layouts.items()),
        )
        self.signature = Signature(self.parameters)
        self.shadow_names = {self.signature.arrays[shadow].data: name for shadow, name in self.layouts.items()}

    def request(self, level: int | None = None) -> Request:
        lowered, arrays = self.program.lowered, self.signature.arrays
        extra = [Value(scalar) for scalar, _ in self.signature.leaves[len(lowered.body.params) :]]
        body = Region([*lowered.body.params, *extra], lowered.body.ops)
        shadows = {arrays[name].data: position for position, name in self.shadow_names.items()}
        return Request(Function(lowered.name, body), shadows, self.follows_pointers, level)

    def checked(self, function: Function) -> Function:
        """`function` after a check that each shadow is laid out as its array is, since one offset serves both."""
        rewriter, arrays = Rewriter(), self.signature.arrays
        params = [rewriter.builder.param(param.type) for param in function.body.params]
        for shadow, name in self.layouts.items():
            site = Site(verbatim(f"`{shadow}` must have the shape and strides of `{name}`"), TypeError)
            rewriter.builder.require(_is_same_layout(rewriter.builder, params, arrays[name], arrays[shadow]), (), site)
        rewriter.splice(function.body, params)
        return Function(function.name, rewriter.builder.current)


def _is_same_layout(builder: Builder, params: Sequence[Value], first: ArrayParameter, second: ArrayParameter) -> Value:
    pure, is_empty, steps = builder.pure, FALSE, []
    for size, stride, other in zip(first.shape, first.strides, second.strides, strict=True):
        is_empty = pure("or", is_empty, pure("eq", params[size], const(I64, 0)))
        steps.append(pure("or", pure("eq", params[size], const(I64, 1)), pure("eq", params[stride], params[other])))
    sizes = [pure("eq", params[a], params[b]) for a, b in zip(first.shape, second.shape, strict=True)]
    return builder.all([*sizes, pure("or", is_empty, builder.all(steps))])


class Adjoint(DerivedKernel):
    """Takes the primal's arguments, then the gradient of each array in `differentiated`.

    It needs the arrays in `before` as they were before the forward launch, those in `after` as that left them, and of
    the others only the shape. It overwrites those in `scratch`, which must therefore be copies.
    """

    def __init__(self, primal: Kernel, active: frozenset[str], aliases: Aliases) -> None:
        extended = _Extended(primal, active, "adjoint")
        request = replace(extended.request(), unchanging=_unchanging(primal, aliases))
        code = adjoint(request, _data_positions(extended.program), aliases)
        super().__init__(primal, extended.parameters, lambda: extended.checked(code.function), extended.layouts)
        self.key = f"{primal.key} (adjoint)"
        self.differentiated = extended.differentiated
        self.before, self.after, self.scratch = code.before, code.after, code.scratch
        self.uncleared = code.uncleared


def _unchanging(kernel: Kernel, aliases: Aliases) -> tuple[int, ...]:
    """The positions of the arrays that no write reaches. A custom gradient or replay could reach any."""
    program, writes = program_of(kernel), usage_of(kernel).writes
    rules = [function.rules for function in program.lowered.with_callees() if function.rules]
    if INDIRECT in writes or any(each.has_gradient or each.replay for each in rules):
        return ()
    changing = writes.union(*(group for group in aliases if not writes.isdisjoint(group)))
    return tuple(position for position, name in _data_positions(program).items() if name not in changing)


class Tangent(DerivedKernel):
    """Takes the primal's arguments, then the tangent of each array in `differentiated`, and computes both."""

    def __init__(self, primal: Kernel, active: frozenset[str], level: int) -> None:
        extended = _Extended(primal, active, f"tangent{level or ''}")
        function = with_tangents(flatten(extended.request(level)).function)
        super().__init__(primal, extended.parameters, lambda: extended.checked(function), extended.layouts)
        self.differentiated = extended.differentiated


def _memoised(kernel: Kernel, key: object, make: Callable[[], T]) -> T:
    known = (kernel.compiled or program_of(kernel)).derived
    if key not in known:
        with compiling():
            try:
                known[key] = known.get(key) or make()
            except Problem as problem:
                raise problem.as_error() from None
            except RecursionError:
                raise CompileError(f"kernel `{kernel.key}` is nested too deeply to differentiate") from None
    return known[key]


def usage_of(kernel: Kernel) -> Usage:
    return _memoised(kernel, Usage, lambda: Usage(kernel))


def adjoint_of(kernel: Kernel, active: frozenset[str], aliases: Aliases = frozenset()) -> Adjoint:
    """`active` names the arrays that have gradients, and `aliases` the groups of arrays whose memory overlaps."""
    return _memoised(kernel, (Adjoint, active, aliases), lambda: Adjoint(kernel, active, aliases))


def tangent_of(kernel: Kernel, active: frozenset[str], level: int = 0) -> Tangent:
    """`level` counts the forward passes that made `kernel`. Tangents overlap as their arrays do, so need no care."""
    return _memoised(kernel, (Tangent, active, level), lambda: Tangent(kernel, active, level))
