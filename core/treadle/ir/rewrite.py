"""The base of every pass that changes IR: it copies a function through a builder, which simplifies it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.nodes import Function, Op, Region, Value

Callees = dict[Function, Function]  # the functions to call in place of others


def rewrite_with_callees(kernel: Function, rewrite: Callable[[Function, Callees], Function]) -> Function:
    """Rewrite `kernel` and all that it reaches, once each. `rewrite` is also given what the callees have become."""
    callees: Callees = {}
    for function in kernel.with_callees():
        callees[function] = rewrite(function, callees)
    return callees[kernel]


class Rewriter:
    def __init__(self, callees: Callees | None = None) -> None:
        self.callees = {} if callees is None else callees
        self.builder = Builder()
        self.copies: dict[Value, Value] = {}

    def rewrite(self, function: Function) -> Function:
        return replace(function, body=self.copy_region(function.body))

    def copy_of(self, values: Sequence[Value]) -> list[Value]:
        return [value if value.const is not None else self.copies[value] for value in values]

    def copy_region(self, region: Region) -> Region:
        with self.builder.region([param.type for param in region.params]) as copy:
            copy.yields = self.splice(region, copy.params)
        return copy

    def splice(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Copy the ops of `region` to where the builder is, and give its yields."""
        self.copies.update(zip(region.params, arguments, strict=True))
        caller = self.builder.location
        for op in region.ops:
            self.builder.location = op.location or caller
            self.copies.update(zip(op.results, self.copy_op(op, self.copy_of(op.args)), strict=True))
        self.builder.location = caller
        return self.copy_of(region.yields)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        """Give the new results of `op`, whose new arguments are `args`. Passes override this."""
        builder = self.builder
        if op.name in ops.PURE:
            return (builder.pure(op.name, *args, attr=op.attr),)
        if op.name == "index":
            return (builder.index(args[0], args[1], op.attr),)
        if op.name == "require":
            builder.require(args[0], args[1:], op.attr)
            return ()
        if op.name == "if":
            if args[0].const is not None:
                return self.splice(op.regions[not args[0].const], ())
            return builder.branch(args[0], self.copy_region(op.regions[0]), self.copy_region(op.regions[1]))
        if op.name in ops.LOOPS:
            return self._copy_loop(op, args[0], args[1:])
        attr = self.callees.get(op.attr, op.attr) if op.name == "call" else op.attr
        return builder.emit(op.name, args, [result.type for result in op.results], attr)

    def _copy_loop(self, op: Op, control: Value, initial: list[Value]) -> list[Value]:
        """Values that the loop hands on unchanged stop being carried."""
        body = op.regions[0]
        changing = [k for k, param in enumerate(ops.carried_params(op)) if body.yields[k + 1] is not param]
        values = list(initial)
        with self.builder.region() as copy:
            counter = [self.builder.param(control.type)] if op.name == "for" else []
            for k in changing:
                values[k] = self.builder.param(initial[k].type)
            go, *updated = self.splice(body, counter + values)
            copy.yields = [go, *(updated[k] for k in changing)]
        results = self.builder.loop(op.name, control, [initial[k] for k in changing], copy, op.attr)
        for k, result in zip(changing, results, strict=True):
            values[k] = result
        return values
