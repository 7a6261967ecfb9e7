"""Which values and ops lie on a path from a differentiated input to a differentiated output."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from treadle.autodiff.marks import SHADOW_ACCESSES, SHADOW_WRITES, refusal
from treadle.autodiff.partials import PARTIALS
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.passes.provenance import Provenance, is_local

# The bits of a float can travel through these, and become a float again.
_BIT_CARRIERS = frozenset({"and", "or", "xor", "not", "shl", "shr", "add", "sub", "cast"})
_BITCAST = (
    "a derivative cannot pass through the bits of a float; "
    "compute with floats, or put this in a @func that has a @func_grad"
)

Node = Value | Op  # A shadow's root stands for its memory.


class Flows:
    """The graph of what has a derivative because of what."""

    def __init__(self, function: Function) -> None:
        self.provenance = Provenance(function)
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.sources: dict[Node, list[Node]] = defaultdict(list)
        self.memories: set[Value] = set()  # that outlive the thread
        for op in function.body.walk():
            for sources, user in self._edges(op):
                self.sources[user] += sources
                for source in sources:
                    self.users[source].append(user)

    def _roots(self, shadows: Iterable[Value]) -> list[Value]:
        roots = self.provenance.roots(list(shadows))
        self.memories.update(root for root in roots if not is_local(root))
        return list(roots)

    def _edges(self, op: Op) -> Iterator[tuple[Sequence[Node], Node]]:
        name, args, results = op.name, op.args, op.results
        if name in ("select", "attach"):
            yield args[1:], results[0]
        elif name == "bitcast":
            yield args, results[0]
        elif name in PARTIALS and args[0].type.is_float and results[0].type.is_float:
            yield args[: 1 if name == "copysign" else None], results[0]
        elif name in _BIT_CARRIERS and args[0].type.is_int and results[0].type.is_int:
            yield args, results[0]
        elif name == "if":
            yield from (([region.yields[k] for region in op.regions], each) for k, each in enumerate(results))
        elif name in ops.LOOPS:
            for k, param in enumerate(ops.carried_params(op)):
                yield (args[k + 1], op.regions[0].yields[k + 1]), param
                yield (param,), results[k]
        elif name == "shadow_load":
            yield from ((self._roots(args), result) for result in results)
        elif name in SHADOW_WRITES or name == "contest":
            shadow, *values = args[name == "contest" :]
            yield from ((values, root) for root in self._roots([shadow]))
        elif name == "cut":
            yield args, op
        elif name == "opaque":
            yield [arg for arg in args if arg.type.is_float], op
            yield self._roots(args[k] for k in op.attr.sources), op
            yield from (((op,), each) for each in (*results, *self._roots(args[k] for k in op.attr.sinks)))

    def reached(self, starts: Iterable[Node], backwards: bool = False) -> set[Node]:
        edges, found, pending = self.sources if backwards else self.users, set(), list(starts)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += edges.get(node, ())
        return found


class Activity:
    def __init__(
        self, function: Function, overlaps: Mapping[Value | None, Hashable], inputs: Sequence[Value] = ()
    ) -> None:
        """Derivatives come from shadows and `inputs`, and go to shadows and the function's yields.

        Shadow parameters that may overlap have one value in `overlaps`. None there stands for indirect memory.
        """
        self._overlaps = overlaps
        flows = Flows(function)
        self.provenance = flows.provenance
        varied = flows.reached([*flows.memories, *inputs])
        self._nodes = varied & flows.reached([*flows.memories, *function.body.yields], backwards=True)
        self.ops: set[Op] = set()
        self._mark(function.body)

    def __contains__(self, value: Value) -> bool:
        return value.type.is_float and value in self._nodes

    def may_alias(self, first: Sequence[Value], second: Sequence[Value]) -> bool:
        """Whether any of the first shadows can overlap any of the second."""

        def groups(shadows: Sequence[Value]) -> set[Hashable]:
            roots = self.provenance.roots(shadows)
            return {root if is_local(root) else self._overlaps.get(root, self._overlaps.get(None)) for root in roots}

        return not groups(first).isdisjoint(groups(second))

    def _mark(self, region: Region) -> bool:
        active = [op for op in region.ops if self._is_active(op)]
        self.ops.update(active)
        return bool(active)

    def _is_active(self, op: Op) -> bool:
        if op.name in SHADOW_ACCESSES and op.results == ():
            return not self._nodes.isdisjoint(self.provenance.roots(op.args[:1]))
        if op.name == "opaque":
            if op in self._nodes and op.attr.gradient is None:
                raise refusal(op.attr.refusal, op.location)
            return op in self._nodes
        marked = [self._mark(region) for region in op.regions]
        carried = ops.carried_params(op) if op.name in ops.LOOPS else ()
        is_active = any(marked) or any(value in self for value in (*op.results, *carried))
        if is_active and op.name == "bitcast":
            raise refusal(_BITCAST, op.location)
        return is_active
