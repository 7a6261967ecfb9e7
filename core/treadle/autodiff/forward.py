"""Forward mode: a kernel that computes each value's tangent beside it, and keeps those of arrays in their shadows."""

import math
from collections.abc import Sequence

from treadle.autodiff.activity import Activity
from treadle.autodiff.marks import SHADOW_ACCESSES
from treadle.autodiff.partials import PARTIALS, scaled, widened, zero_for
from treadle.ir import ops
from treadle.ir.nodes import TRUE, Atomic, Function, Op, Region, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import UNSIGNED

_LOCKED = 0x7FFD_A7E1_5EED_1EAF  # At every size, its leading bits are a NaN that no arithmetic gives.


def with_tangents(flat: Function) -> Function:
    return Forward(Activity(flat, {})).rewrite(flat)


class Forward(Rewriter):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity
        self.tangents: dict[Value, Value] = {}  # by the original value; one that is absent is zero

    def tangents_of(self, values: Sequence[Value]) -> list[Value]:
        return [self.tangents.get(value) or zero_for(value) for value in values]

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in SHADOW_ACCESSES or op.name == "opaque":
            if op in self.activity.ops:
                self._access_shadow(op, args[0])
            return [const(result.type, 0) for result in op.results]
        if op.name == "contest":
            fields = zip(op.attr.offsets, args[2:], self.tangents_of(op.args[2:]), strict=True)
            return [self._contest(op.attr.kind, args[0], args[1], *field) for field in fields]
        if op.regions and op in self.activity.ops:
            return self._branch(op, args[0]) if op.name == "if" else self._loop(op, args[0], args[1:])
        results = args[:1] if op.name == "attach" else super().copy_op(op, args)
        if op in self.activity.ops:
            self.tangents.pop(op.results[0], None)
            if tangent := self._tangent(op, args, results[0]):
                self.tangents[op.results[0]] = tangent
        return results

    def _tangent(self, op: Op, args: list[Value], result: Value) -> Value | None:
        builder = self.builder
        if op.name == "attach":
            return self.tangents.get(op.args[1])
        if op.name == "select":
            return builder.pure("select", args[0], *self.tangents_of(op.args[1:]))
        total = None
        for arg, partial in zip(op.args, PARTIALS[op.name](builder, result, *args), strict=False):
            if arg in self.tangents:
                term = scaled(builder, self.tangents[arg], partial, result)
                total = builder.pure("add", total, term) if total else term
        return total

    def _access_shadow(self, op: Op, shadow: Value) -> None:
        builder, values = self.builder, op.args[1:]
        if op.name == "shadow_load":
            loaded = builder.emit("load", (shadow,), [result.type for result in op.results], op.attr)
            self.tangents.update(
                zip(op.results, [builder.cast(each, widened(each.type)) for each in loaded], strict=True)
            )
            return
        stored = [builder.cast(each, value.type) for each, value in zip(self.tangents_of(values), values, strict=True)]
        if op.name == "shadow_store":
            builder.emit("store", (shadow, *stored), (), op.attr)
        elif any(value in self.tangents for value in values):
            builder.emit("atomic", (shadow, *stored), [each.type for each in stored], Atomic("add", op.attr))

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        active = [k for k, result in enumerate(op.results) if result in self.activity]
        sides = []
        for region in op.regions:
            sides.append(self.copy_region(region))
            sides[-1].yields += self.tangents_of([region.yields[k] for k in active])
        merged = self.builder.branch(condition, *sides)
        self.tangents.update(zip([op.results[k] for k in active], merged[len(op.results) :], strict=True))
        return merged[: len(op.results)]

    def _loop(self, op: Op, control: Value, initial: list[Value]) -> Sequence[Value]:
        builder, body, params = self.builder, op.regions[0], ops.carried_params(op)
        active = [k for k, param in enumerate(params) if param in self.activity]
        initial = initial + self.tangents_of([op.args[k + 1] for k in active])
        with builder.region([param.type for param in body.params]) as copy:
            primal = list(copy.params)
            self.tangents.update({params[k]: builder.param(widened(params[k].type)) for k in active})
            copy.yields = self.splice(body, primal) + self.tangents_of([body.yields[k + 1] for k in active])
        results = builder.loop(op.name, control, initial, copy)
        self.tangents.update(zip([op.results[k] for k in active], results[len(params) :], strict=True))
        return results[: len(params)]

    def _contest(self, kind: str, pointer: Value, shadow: Value, offset: int, value: Value, tangent: Value) -> Value:
        """An element and its tangent must change together, so the tangent's place doubles as a lock."""
        builder, type_ = self.builder, value.type
        bits, swap = UNSIGNED[type_.size], Atomic("exch", (offset,))
        locked = const(bits, _LOCKED >> 64 - type_.bits)

        def is_lock(number: Value) -> Value:
            return builder.pure("eq", builder.pure("bitcast", number, attr=bits), locked)

        own = builder.cast(tangent, type_)
        own = builder.pure("select", is_lock(own), const(type_, math.nan), own)
        with builder.region([type_]) as attempt:
            # Swapping floats, and not their bits, lets a later pass see the derivative and refuse it.
            (held,) = builder.emit("atomic", (shadow, builder.pure("bitcast", locked, attr=type_)), (type_,), swap)
            is_busy = is_lock(held)
            with builder.region() as update:
                (old,) = builder.emit("atomic", (pointer, value), (type_,), Atomic(kind, (offset,)))
                pair = [builder.cast(each, widened(type_)) for each in (old, value)]
                keeps_old = builder.pure("lt", *(pair if kind == "min" else pair[::-1]))
                keeps_old = builder.pure("or", keeps_old, builder.pure("ne", pair[1], pair[1]))
                builder.emit("atomic", (shadow, builder.pure("select", keeps_old, held, own)), (type_,), swap)
                update.yields = [old]
            attempt.yields = [is_busy, *builder.branch(is_busy, Region(yields=[value]), update)]
        return builder.loop("while", TRUE, [value], attempt)[0]
