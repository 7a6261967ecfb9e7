"""Which memory each op of a flat kernel reads and writes, and in what order."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value
from treadle.ir.scalars import PTR
from treadle.passes.provenance import Provenance, is_local

INDIRECT = "*"  # all memory that is reached through pointers which were read from memory

Memory = str | Value  # an array's name, or a local array
Group = frozenset[Memory]  # that may overlap


class Names:
    """Names the memory behind the pointers of one function."""

    def __init__(self, function: Function, parameters: dict[int, str]) -> None:
        self.provenance = Provenance(function)
        self.parameters = {function.body.params[position]: name for position, name in parameters.items()}
        self._touched: dict[Function, tuple[set[Value], set[Value]]] = {}

    def of_root(self, root: Value) -> Memory:
        return root if is_local(root) else self.parameters.get(root, INDIRECT)

    def touched_by(self, op: Op) -> tuple[set[Memory], set[Memory]]:
        """What it reads, and what it writes. An atomic does both."""
        read, written = self._roots(op, self.provenance)
        return set(map(self.of_root, read)), set(map(self.of_root, written))

    def _roots(self, op: Op, provenance: Provenance) -> tuple[set[Value], set[Value]]:
        if op.name == "load" or op.name in ops.WRITES:
            roots = provenance.roots(op.args[:1])
            return roots if op.name in ("load", "atomic") else set(), set() if op.name == "load" else roots
        if op.name == "extern":
            written = provenance.roots([op.args[k] for k in op.attr.written])
            return provenance.roots([arg for arg in op.args if arg.type is PTR]), written
        if op.name == "call":
            return self._through(op.attr, op, provenance)
        if op.name == "opaque" and op.attr.gradient:
            shadows = provenance.roots([op.args[k] for k in op.attr.sources])
            return self._through(op.attr.gradient, op, provenance)[0] - shadows, set()
        return set(), set()

    def _through(self, callee: Function, op: Op, provenance: Provenance) -> tuple[set[Value], set[Value]]:
        if callee not in self._touched:
            inner, found = Provenance(callee, provenance.callees), (set[Value](), set[Value]())
            for each in callee.body.walk():
                for total, roots in zip(found, self._roots(each, inner), strict=True):
                    total.update(root for root in roots if not is_local(root))
            self._touched[callee] = found
        given = dict(zip(callee.body.params, op.args, strict=False))
        read, written = (provenance.roots([given.get(root, root) for root in each]) for each in self._touched[callee])
        return read, written


class Accesses:
    def __init__(self, function: Function, names: Names, aliases: Iterable[Collection[str]]) -> None:
        self.reads: dict[Op, set[Memory]] = {}
        self.writes: dict[Op, set[Memory]] = {}
        self.stored_pointers: set[Memory] = set()  # These can be reached indirectly too.
        self._positions: dict[Op, int] = {}
        self._spans: dict[Op, range] = {}  # the positions in the outermost loop around an op
        loop = range(0)
        for position, op in enumerate(function.body.walk()):
            if op.name in ops.LOOPS and position not in loop:
                loop = range(position, position + 1 + sum(1 for _ in op.regions[0].walk()))
            self._positions[op], self._spans[op] = position, loop if position in loop else range(0)
            self.reads[op], self.writes[op] = names.touched_by(op)
            if op.name == "store":
                roots = names.provenance.roots([value for value in op.args[1:] if value.type is PTR])
                self.stored_pointers.update(map(names.of_root, roots))

        self._groups: dict[Memory, Group] = {}
        for overlapping in (*aliases, {INDIRECT, *self.stored_pointers}):
            merged = frozenset().union(*map(self.group_of, overlapping))
            self._groups.update(dict.fromkeys(merged, merged))
        self.writers: dict[Group, list[Op]] = defaultdict(list)
        for op, written in self.writes.items():
            for group in self.groups_of(written):
                self.writers[group].append(op)

    def group_of(self, memory: Memory) -> Group:
        return self._groups.get(memory) or frozenset({memory})

    def groups_of(self, memories: Iterable[Memory]) -> set[Group]:
        return set(map(self.group_of, memories))

    def is_earlier(self, first: Op, second: Op) -> bool:
        return self._positions[first] < self._positions[second]

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether a thread can run `first` at some time before it runs `second`."""
        return self.is_earlier(first, second) or self._positions[first] in self._spans[second]

    def is_preceded(self, op: Op, group: Group) -> bool:
        """By a write to `group`."""
        return any(self.may_precede(writer, op) for writer in self.writers[group][:1])

    def is_followed(self, op: Op, group: Group) -> bool:
        return any(writer is op or self.may_precede(op, writer) for writer in self.writers[group][-1:])
