"""Which parameters or local arrays a pointer can point into."""

from collections.abc import Iterator, Sequence

from treadle.caching import cached_property
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Value
from treadle.ir.scalars import PTR


class Provenance:
    """A root is a pointer parameter, a `local`, or a pointer of unknown origin, such as one read from memory."""

    def __init__(self, function: Function, callees: "dict[Function, Provenance] | None" = None) -> None:
        self.function = function
        self.callees = {} if callees is None else callees
        self.sources: dict[Value, list[Value]] = {}
        for op in function.body.walk():
            if op.name == "call" and op.attr not in self.callees:
                self.callees[op.attr] = Provenance(op.attr, self.callees)
            self.sources.update((value, flows) for value, flows in self._flows(op) if value.type is PTR)
        self._follow_local_memory()

    def _follow_local_memory(self) -> None:
        """A pointer that is read from a local array is one that was stored there, if nothing else can reach that."""
        stored: dict[Value, list[Value]] = {}
        accesses = [op for op in self.function.body.walk() if op.name in ("load", "store")]
        for op in accesses:
            if (pointers := [arg for arg in op.args[1:] if arg.type is PTR]) and is_local(offset_chain(op.args[0])[0]):
                stored.setdefault(offset_chain(op.args[0])[0], []).extend(pointers)
        private = private_locals(self.function) if stored else ()
        for op in accesses:
            if stored and (root := offset_chain(op.args[0])[0]) in private and root in stored:
                self.sources.update((result, stored[root]) for result in op.results if result.type is PTR)

    def _flows(self, op: Op) -> Iterator[tuple[Value, list[Value]]]:
        if op.name in ("offset", "select"):
            yield op.results[0], [arg for arg in op.args if arg.type is PTR]
        elif op.name == "if":
            yield from ((result, [region.yields[k] for region in op.regions]) for k, result in enumerate(op.results))
        elif op.name in ops.LOOPS:
            for k, param in enumerate(ops.carried_params(op)):
                yield param, [op.args[k + 1], op.regions[0].yields[k + 1]]
                yield op.results[k], [param]
        elif op.name == "call":
            callee, given = self.callees[op.attr], dict(zip(op.attr.body.params, op.args, strict=True))
            for result, yielded in zip(op.results, op.attr.body.yields, strict=True):
                yield result, [given.get(root, root) for root in callee.roots([yielded])]

    def of(self, function: Function) -> "Provenance":
        """That of this function or of one that it reaches."""
        return self if function is self.function else self.callees[function]

    def roots(self, pointers: Sequence[Value]) -> set[Value]:
        seen, pending = set(), list(pointers)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self.sources.get(value, ())
        return {value for value in seen if value not in self.sources and value.const is None}

    @cached_property
    def written(self) -> set[Value]:
        """The roots that the function may write through."""
        pointers = []
        for op in self.function.body.walk():
            if op.name in ops.WRITES:
                pointers.append(op.args[0])
            elif op.name == "extern":
                pointers += [op.args[k] for k in op.attr.written]
            elif op.name == "call":
                written = self.callees[op.attr].written
                pointers += [arg for param, arg in zip(op.attr.body.params, op.args, strict=True) if param in written]
        return self.roots(pointers)


def is_local(root: Value) -> bool:
    return root.op is not None and root.op.name in ("local", "heap")


def behind_handles(flows: Provenance) -> set[Value]:
    """The roots, in the function and its callees, that are the handle table or were read from memory behind it."""
    found: set[Value] = set()
    for function in flows.function.with_callees():
        for op in function.body.walk():
            if op.name == "handles" or (op.name == "load" and found >= flows.of(function).roots(op.args)):
                found.update(result for result in op.results if result.type is PTR)
    return found


def private_locals(function: Function) -> set[Value]:
    """Local arrays that are only ever indexed, loaded from and stored to."""
    found = {op.results[0] for op in function.body.walk() if op.name in ("local", "heap")}
    if found:
        escaping = list(function.body.yields)
        for op in function.body.walk():
            escaping += op.args[op.name in ("offset", "load", "store") :]
            escaping += [value for region in op.regions for value in region.yields]
        found -= {offset_chain(value)[0] for value in escaping}
    return found


def fixed_offset(pointer: Value) -> tuple[Value, int]:
    """The pointer that `pointer` is a constant number of bytes from, and that number."""
    distance = 0
    while (op := pointer.op) and op.name == "offset" and all(arg.const is not None for arg in op.args[1:]):
        pointer, distance = op.args[0], distance + op.args[1].const * op.args[2].const
    return pointer, distance


def offset_chain(pointer: Value) -> tuple[Value, list[tuple[Value, Value]]]:
    """The pointer that `pointer` is an offset from, and each (index, stride) that was added to it."""
    terms: list[tuple[Value, Value]] = []
    while pointer.op and pointer.op.name == "offset":
        pointer, index, stride = pointer.op.args
        terms.insert(0, (index, stride))
    return pointer, terms
