"""Copies IR while following each pointer's shadow, and marks where derivatives enter and leave memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.autodiff.marks import Opaque
from treadle.autodiff.partials import widened
from treadle.ir import ops
from treadle.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, Zeroed, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import BOOL, I64, PTR
from treadle.passes.provenance import is_local, offset_chain

NULL = const(PTR, 0)
_TANGENT_LEVELS = 2  # that the table of handles has room for

_OLD_VALUE = (
    "the result of an atomic depends on the order of the threads, so it has no derivative; "
    "read the element in a later launch, or put the atomic in a @func that has a @func_grad"
)
_SWAP = "atomic_cas on floats has no derivative; put it in a @func that has a @func_grad"


@dataclass(frozen=True)
class Request:
    """What to differentiate."""

    kernel: Function
    shadows: dict[int, int]  # from the position of a pointer parameter to that of its shadow
    follows_pointers: bool  # whether pointers that are read from memory have shadows
    level: int | None = None  # how many forward passes came before this one; None for reverse mode
    inputs: tuple[int, ...] = ()  # positions of the float parameters to differentiate by
    marks_cuts: bool = False  # for a function that is only analysed
    unchanging: tuple[int, ...] = ()  # positions of the pointers to memory that the launch leaves alone


class Shadow(NamedTuple):
    pointer: Value
    exists: Value


NO_SHADOW = Shadow(NULL, FALSE)


class ShadowRewriter(Rewriter):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
        self.is_forward = request.level is not None
        self.is_frozen = False  # inside code whose derivative comes from elsewhere
        self.shadows: dict[Value, Shadow] = {}
        self.varying: set[Value] = set()  # at least the values that have a derivative
        self.unchanging: set[Value] = set()
        self.locals: list[Op] = []  # They go first, so that each later copy of a region means the same memory.
        self.final_reads: set[Op] = set()  # which want memory as the launch left it

    def shadow(self, pointer: Value) -> Shadow:
        return self.shadows.get(pointer, NO_SHADOW)

    def set_shadow(self, pointer: Value, shadow: Shadow) -> None:
        if shadow.exists is not FALSE:
            self.shadows[pointer] = shadow

    def attach(self, value: Value, source: Value) -> Value:
        if value not in self.varying and source not in self.varying:
            return value
        (result,) = self.builder.emit("attach", (value, source), (value.type,))
        if source in self.varying:
            self.varying.add(result)
        return result

    def stop(self, value: Value) -> Value:
        return self.attach(value, const(value.type, 0))

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        special = {"local": self._local, "load": self._load, "store": self._store, "atomic": self._atomic}
        if op.name in special:
            return special[op.name](op, args)
        if op.name == "if" and args[0].const is None:
            return self._branch(op, args[0])
        if op.name in ops.LOOPS:
            return self._loop(op, args[0], args[1:])
        results = super().copy_op(op, args)
        if op.name == "handles":
            self._shadow_table(results[0])
        elif op.name in ops.PURE and results[0].const is None:
            self._follow(op.name, args, results[0])
        return results

    def _follow(self, name: str, args: list[Value], result: Value) -> None:
        pure = self.builder.pure
        if result.type is not PTR:
            is_rounded = name == "cast" and args[0].type.is_float and not result.type.is_float
            if result.type is not BOOL and not is_rounded and not self.varying.isdisjoint(args):
                self.varying.update({result}.difference(args))
        elif name == "offset" and args[0] in self.shadows:
            pointer, exists = self.shadow(args[0])
            self.set_shadow(result, Shadow(pure("offset", pointer, *args[1:]), exists))
        elif name == "select":
            pairs = zip(self.shadow(args[1]), self.shadow(args[2]), strict=True)
            self.set_shadow(result, Shadow(*(pure("select", args[0], *pair) for pair in pairs)))

    def _shadow_table(self, table: Value) -> None:
        """An entry's tangent records follow its record."""
        level = self.request.level
        if self.request.follows_pointers and level is not None and level < _TANGENT_LEVELS:
            shifted = self.builder.pure("offset", table, const(I64, 1), const(I64, 8 << level))
            self.set_shadow(table, Shadow(shifted, TRUE))

    # ---- Regions hand on shadows with their pointers ----

    def _with_shadows(self, values: Sequence[Value]) -> list[Value]:
        return [*values, *(part for value in values if value.type is PTR for part in self.shadow(value))]

    def _bind_shadows(self, values: Sequence[Value], count: int) -> Sequence[Value]:
        extra = iter(values[count:])
        for value in values[:count]:
            if value.type is PTR:
                self.set_shadow(value, Shadow(next(extra), next(extra)))
        return values[:count]

    def _branch(self, op: Op, condition: Value) -> Sequence[Value]:
        sides = [self.copy_region(region) for region in op.regions]
        varies = [not self.varying.isdisjoint(pair) for pair in zip(sides[0].yields, sides[1].yields, strict=True)]
        for side in sides:
            side.yields = self._with_shadows(side.yields)
        results = self._bind_shadows(self.builder.branch(condition, *sides), len(op.results))
        self.varying.update(result for result, flag in zip(results, varies, strict=True) if flag)
        return results

    def _loop(self, op: Op, control: Value, values: list[Value]) -> Sequence[Value]:
        builder, body = self.builder, op.regions[0]
        changing = [k for k, param in enumerate(ops.carried_params(op)) if body.yields[k + 1] is not param]
        initial = self._with_shadows([values[k] for k in changing])

        def bind(carried: Sequence[Value]) -> None:
            for k, value in zip(changing, self._bind_shadows(carried, len(changing)), strict=True):
                values[k] = value
                if value.type.is_float and value.const is None and not self.is_frozen:
                    self.varying.add(value)

        with builder.region() as copy:
            counter = [builder.param(control.type)] if op.name == "for" else []
            bind([builder.param(value.type) for value in initial])
            go, *updated = self.splice(body, counter + values)
            copy.yields = [go, *self._with_shadows([updated[k] for k in changing])]
        bind(builder.loop(op.name, control, initial, copy))
        return values

    # ---- Memory ----

    def _when(self, condition: Value, emit: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """The results of `emit`, or zeros."""
        if condition is TRUE:
            return emit()
        with self.builder.region() as region:
            region.yields = list(emit())
        return self.builder.branch(condition, region, Region(yields=[const(each.type, 0) for each in region.yields]))

    def _local(self, op: Op, args: list[Value]) -> Sequence[Value]:
        self.locals += [Op("local", (), (PTR,), size) for size in (op.attr, Zeroed(op.attr))]
        memory, shadow = (each.results[0] for each in self.locals[-2:])
        self.set_shadow(memory, Shadow(shadow, TRUE))
        return (memory,)

    def _load(self, op: Op, args: list[Value]) -> Sequence[Value]:
        """An element that is read many times is then one value, whose gradient is summed before it goes to memory."""
        if self.is_frozen or offset_chain(args[0])[0] not in self.unchanging:
            return self._load_again(op, args)
        key = ("shadowed load", args[0], op.attr, *(result.type for result in op.results))
        return self.builder.once(key, lambda: self._load_again(op, args))

    def _load_again(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder, (shadow, exists) = self.builder, self.shadow(args[0])
        results = list(super().copy_op(op, args))
        if self.is_frozen:
            return results
        self._shadow_loaded_pointers(dict(zip(op.attr, results, strict=True)), args[0])
        floats = [k for k, result in enumerate(results) if result.type.is_float]
        if floats and exists is not FALSE:
            types, offsets = [results[k].type for k in floats], tuple(op.attr[k] for k in floats)
            sources = self._when(exists, lambda: builder.emit("shadow_load", (shadow,), types, offsets))
            self.varying.update(sources)
            for k, source in zip(floats, sources, strict=True):
                results[k] = self.attach(results[k], source)
        return results

    def _shadow_loaded_pointers(self, fields: dict[int, Value], source: Value) -> None:
        """A descriptor's gradient follows its data. Its tangent is at the same place in the shadow of its memory."""
        builder, (shadow, exists) = self.builder, self.shadow(source)
        pointers = {offset: value for offset, value in fields.items() if value.type is PTR}
        if not pointers or not (self.request.follows_pointers or is_local(offset_chain(source)[0])):
            return
        if not self.is_forward:
            pairs = [(value, pointers[offset + 8]) for offset, value in pointers.items() if offset + 8 in pointers]
        elif exists is not FALSE:
            types, offsets = [PTR] * len(pointers), tuple(pointers)
            loaded = self._when(exists, lambda: builder.emit("load", (shadow,), types, offsets))
            pairs = list(zip(pointers.values(), loaded, strict=True))
        else:
            return
        for pointer, found in pairs:
            self.set_shadow(pointer, Shadow(found, builder.pure("ne", found, NULL)))

    def _store(self, op: Op, args: list[Value]) -> Sequence[Value]:
        pointer, *values = args
        fields = dict(zip(op.attr, values, strict=True))
        pointers = {at: self._shadow_or_null(value) for at, value in fields.items() if value.type is PTR}
        if not self.is_forward:
            fields |= {at + 8: shadow for at, shadow in pointers.items() if at + 8 in pointers}
        elif pointers and pointer in self.shadows:
            shadow, exists = self.shadow(pointer)
            self._when(exists, lambda: self.builder.emit("store", (shadow, *pointers.values()), (), tuple(pointers)))
        self.builder.emit("store", (pointer, *fields.values()), (), op.attr)
        self._write_shadow("shadow_store", pointer, values, op.attr)
        return ()

    def _shadow_or_null(self, pointer: Value) -> Value:
        shadow, exists = self.shadow(pointer)
        return self.builder.pure("select", exists, shadow, NULL)

    def _write_shadow(self, name: str, pointer: Value, values: Sequence[Value], offsets: Sequence[int]) -> None:
        shadow, exists = self.shadow(pointer)
        floats = {offset: value for offset, value in zip(offsets, values, strict=True) if value.type.is_float}
        if floats and exists is not FALSE:
            self._when(exists, lambda: self.builder.emit(name, (shadow, *floats.values()), (), tuple(floats)))

    def _atomic(self, op: Op, args: list[Value]) -> Sequence[Value]:
        (pointer, *values), kind = args, op.attr.kind
        if pointer not in self.shadows or not values[0].type.is_float:
            return super().copy_op(op, args)
        shadow, types = self.shadow(pointer).pointer, [result.type for result in op.results]
        olds = self._contest(op, pointer, values) if kind in ("min", "max") else super().copy_op(op, args)
        if kind in ("add", "exch"):
            self._write_shadow("shadow_add" if kind == "add" else "shadow_store", pointer, values, op.attr.offsets)
        if self.is_frozen:
            return olds
        reason = Opaque((0,), (0,), refusal=_SWAP) if kind == "cas" else Opaque((0,), (), refusal=_OLD_VALUE)
        sources = self.builder.emit("opaque", (shadow, *values * (kind == "cas")), types, reason)
        self.varying.update(sources)
        return [self.attach(*pair) for pair in zip(olds, sources, strict=True)]

    def _contest(self, op: Op, pointer: Value, values: list[Value]) -> Sequence[Value]:
        builder, (shadow, exists) = self.builder, self.shadow(pointer)
        types = [value.type for value in values]
        if self.is_forward:
            with builder.region() as shadowed:
                shadowed.yields = list(builder.emit("contest", (pointer, shadow, *values), types, op.attr))
            with builder.region() as plain:
                plain.yields = list(builder.emit("atomic", (pointer, *values), types, op.attr))
            return builder.branch(exists, shadowed, plain)
        # The value that is left at the end was stored by its thread. Of several, the first to ask takes the gradient.
        olds = builder.emit("atomic", (pointer, *values), types, op.attr)
        winners = builder.emit("load", (pointer,), types, op.attr.offsets)
        self.final_reads.add(builder.current.ops[-1])
        for value, winner, offset in zip(values, winners, op.attr.offsets, strict=True):
            has_won = builder.pure("eq", *(builder.cast(each, widened(each.type)) for each in (value, winner)))
            with builder.region() as region:
                self._write_shadow("shadow_store", pointer, [value], [offset])
            builder.branch(has_won, region, Region())
        return olds
