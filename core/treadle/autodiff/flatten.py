"""Turns a kernel into one function in which each flow of a derivative is an op. See `marks.py` for those ops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.autodiff.marks import Opaque, refusal
from treadle.autodiff.shadows import Request, Shadow, ShadowRewriter
from treadle.frontend.limits import MAX_OPS
from treadle.ir.nodes import TRUE, Function, Op, Region, Value, const
from treadle.ir.scalars import I64, PTR
from treadle.passes.inline import inline
from treadle.passes.provenance import Provenance

_MAX_FLAT_OPS = 4 * MAX_OPS
_SNIPPET = "a native snippet has no derivative of its own; give func_native an adj_snippet"
_REVERSE_ONLY = (
    "`{}` has a custom gradient, which serves reverse mode only; "
    "for forward mode and second derivatives, call a plain @func with no @func_grad or snippet"
)


@dataclass(frozen=True)
class Flat:
    function: Function
    final_reads: set[Op]  # want memory as the launch left it
    vouched: set[Op]  # are inside a function whose own derivative or replay expects what they write to last
    replaced: set[Op]  # are inside a function that has a replay, so they must not run again


def flatten(request: Request) -> Flat:
    flattener = _Flattener(request)
    builder = flattener.builder
    params = [builder.param(param.type) for param in request.kernel.body.params]
    for data, shadow in request.shadows.items():
        flattener.set_shadow(params[data], Shadow(params[shadow], TRUE))
    flattener.varying.update(params[k] for k in request.inputs)
    flattener.unchanging.update(params[k] for k in request.unchanging)
    builder.current.yields = flattener.splice(request.kernel.body, params)
    builder.current.ops[:0] = flattener.locals
    function = Function(request.kernel.name, builder.current)
    return Flat(function, flattener.final_reads, flattener.vouched, flattener.replaced)


class _Flattener(ShadowRewriter):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.vouched: set[Op] = set()
        self.replaced: set[Op] = set()
        self._op_names: dict[Function, set[str]] = {}

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "call":
            return self._call(op, args)
        results = super().copy_op(op, args)
        if op.name == "extern" and not self.is_frozen:
            message = _REVERSE_ONLY.format(op.attr.site.template) if self.is_forward else _SNIPPET
            return self._opaque(args, results, op.attr.written, refusal=message)
        return results

    def _call(self, op: Op, args: list[Value]) -> Sequence[Value]:
        callee: Function = op.attr
        rules, is_reached = callee.rules, self._is_reached(callee, args)
        if rules and rules.cut and self.request.marks_cuts and not self.is_frozen:
            self.builder.emit("cut", [arg for arg in args if arg.type.is_float], (), rules.cut)
        if (rules and rules.is_constant) or (not is_reached and (self.is_forward or self._is_plain(callee))):
            return self._kept(callee, args)
        if self.builder.op_count > _MAX_FLAT_OPS:
            message = f"differentiating inlines every call, which passes the limit of {_MAX_FLAT_OPS} operations here"
            raise refusal(f"{message}; turn repeated calls into a loop", self.builder.location)
        if rules and rules.tangent:
            results = self._kept(callee, args)
            tangents = self.splice(rules.tangent.body, [*map(self.stop, args), *results, *args])
            return [self.attach(*pair) for pair in zip(results, tangents, strict=True)]
        if self.is_forward or not (rules and rules.replay):
            return self._differentiated(callee, args)
        with self._collecting(self.replaced, self.vouched):
            originals = self._differentiated(callee, args)
        with self._collecting(self.final_reads, self.vouched):
            replayed = self._frozen(rules.replay, [self._without_shadow(arg) for arg in args])
        return [self.attach(*pair) for pair in zip(replayed, originals, strict=True)]

    def _names_in(self, callee: Function) -> set[str]:
        """Of its ops at any depth, with "replay" if some callee has one."""
        if callee not in self._op_names:
            names = {"replay"} if callee.rules and callee.rules.replay else set()
            for op in callee.body.walk():
                names |= self._names_in(op.attr) if op.name == "call" else {op.name}
            self._op_names[callee] = names
        return self._op_names[callee]

    def _is_reached(self, callee: Function, args: list[Value]) -> bool:
        """Whether a derivative can get into this call."""
        if any(arg in self.varying or arg in self.shadows for arg in args):
            return True
        return self.request.follows_pointers and "handles" in self._names_in(callee)

    def _is_plain(self, callee: Function) -> bool:
        """Whether it only maps numbers to numbers."""
        if any(value.type is PTR for value in (*callee.body.params, *callee.body.yields)):
            return False
        return self._names_in(callee).isdisjoint({"handles", "print", "extern", "replay"})

    def _kept(self, callee: Function, args: list[Value]) -> list[Value]:
        results = self.builder.emit("call", args, [value.type for value in callee.body.yields], callee)
        pointers = {param: arg for param, arg in zip(callee.body.params, args, strict=True) if param.type is PTR}
        return [pointers.get(value, result) for value, result in zip(callee.body.yields, results, strict=True)]

    def _differentiated(self, callee: Function, args: list[Value]) -> Sequence[Value]:
        if not (callee.rules and callee.rules.has_gradient) or self.is_frozen:
            return self.splice(callee.body, args)
        if not self._is_reached(callee, args):
            return self._frozen(callee, args)
        roots = Provenance(callee).written
        written = [k for k, param in enumerate(callee.body.params) if param in roots]
        if self.is_forward:
            return self._opaque(args, self._kept(callee, args), written, refusal=_REVERSE_ONLY.format(callee.name))

        # Its stores still clear the gradients of what they overwrite, unless the custom gradient sets those itself.
        gradient = inline(callee.rules.gradient)
        pointers = [k for k, arg in enumerate(args) if arg.type is PTR]
        shadow_params, updated = gradient.body.params[len(args) :: 2], Provenance(gradient).written
        managed = {k for k, param in zip(pointers, shadow_params, strict=False) if param in updated}
        with self._collecting(self.vouched):
            passed = [self._without_shadow(arg) if k in managed else arg for k, arg in enumerate(args)]
            results = self._frozen(callee, passed)
        left_alone = [k for k in written if k not in managed]
        return self._opaque(args, results, written, gradient, "", left_alone, callee.rules.stores_unseen)

    def _frozen(self, function: Function, args: list[Value]) -> list[Value]:
        args = [self.stop(arg) for arg in args]
        was_frozen, self.is_frozen = self.is_frozen, True
        results = self.splice(function.body, args)
        self.is_frozen = was_frozen
        return results

    def _without_shadow(self, value: Value) -> Value:
        if value not in self.shadows:
            return value
        return self.builder.emit("offset", (value, const(I64, 0), const(I64, 0)), (PTR,))[0]

    def _opaque(
        self,
        args: list[Value],
        results: Sequence[Value],
        written: Sequence[int],
        gradient: Function | None = None,
        refusal: str = "",
        left_alone: Sequence[int] = (),
        stores_unseen: bool = False,
    ) -> list[Value]:
        """`results`, with the derivative that `gradient` gives them."""
        pointers = [k for k, arg in enumerate(args) if arg.type is PTR]
        places = {k: len(args) + 2 * number for number, k in enumerate(pointers) if args[k] in self.shadows}
        sinks, uncleared = (tuple(places[k] for k in each if k in places) for each in (written, left_alone))
        attr = Opaque(tuple(places.values()), sinks, gradient, refusal, uncleared, stores_unseen)
        shadows = [part for k in pointers for part in self.shadow(args[k])]
        sources = self.builder.emit("opaque", (*args, *shadows), [result.type for result in results], attr)
        self.final_reads.add(self.builder.current.ops[-1])
        self.varying.update(source for source in sources if source.type.is_float)
        return [self.attach(*pair) for pair in zip(results, sources, strict=True)]

    @contextmanager
    def _collecting(self, *collections: set[Op]) -> Iterator[None]:
        """Add the ops that are emitted meanwhile to each collection."""
        region, start = self.builder.current, len(self.builder.current.ops)
        yield
        emitted = list(Region(ops=region.ops[start:]).walk())
        for collection in collections:
            collection.update(emitted)
