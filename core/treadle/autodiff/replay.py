"""Removes a flat kernel's side effects, so that the adjoint may run any part of it any number of times.

A read of memory that the thread has already written needs more. For those, a first sweep replays the writes, on local
arrays and on scratch copies of the others. If the memory is written again later, that sweep also puts what was read in
a log, and the pure sweep reads the log. Its position there is one more carried integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.autodiff.accesses import Accesses, Group
from treadle.autodiff.marks import SHADOW_ACCESSES, Recall
from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Site, Value, const
from treadle.ir.rewrite import Rewriter
from treadle.ir.scalars import I32, I64, PTR, U32, U64, UNSIGNED, Type

_MAX_LOCAL_LOG = 4096  # bytes
_NO_ROOM = Site(
    "there is no memory left to record the values that this loop overwrites; split it into several launches",
    MemoryError,
)


@dataclass
class Plan:
    replayed: set[Group] = field(default_factory=set)
    logged: dict[Op, list[int]] = field(default_factory=dict)  # which results of each op
    mirrors_threads: bool = False


def without_effects(flat: Function, accesses: Accesses, plan: Plan) -> tuple[Function, dict[Op, Op]]:
    """Also gives the original of each `opaque` op."""
    replayer = _Replayer(flat, accesses, plan)
    builder = replayer.builder
    params = [builder.param(param.type) for param in flat.body.params]
    if plan.replayed:
        replayer.sweep(params, is_recording=True)
    builder.current.yields = replayer.sweep(params, is_recording=False)
    return Function(flat.name, builder.current), replayer.originals


class _Replayer(Rewriter):
    def __init__(self, flat: Function, accesses: Accesses, plan: Plan) -> None:
        super().__init__()
        self.flat, self.accesses, self.plan = flat, accesses, plan
        self.originals: dict[Op, Op] = {}
        self.is_recording = False
        self._locals: dict[Op, Sequence[Value]] = {}

        # Lanes alternate in the log and may be at different places, so all entries have one size.
        is_wide = any(op.results[k].type.size == 8 for op, positions in plan.logged.items() for k in positions)
        self.word = U64 if is_wide else U32
        self._lengths: dict[Op, int | None] = {}
        length = self._length_of(flat.body)
        self.grows = length is None or length * self.word.size > _MAX_LOCAL_LOG
        self.log = const(PTR, 0)
        if length and not self.grows:
            (self.log,) = self.builder.emit("local", (), (PTR,), length * self.word.size)
        self.base, self.ahead = const(I32, 0), 0  # The next entry is the sum of these.

    def sweep(self, params: list[Value], is_recording: bool) -> list[Value]:
        self.is_recording, self.base, self.ahead = is_recording, const(I32, 0), 0
        if self.grows and not is_recording:
            (self.log,) = self.builder.emit("heap", (const(I64, 0),), (PTR,), _NO_ROOM)
        return self.splice(self.flat.body, params)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.name == "local":
            return self._locals.get(op) or self._locals.setdefault(op, super().copy_op(op, args))
        if op.name == "tid" and self.plan.mirrors_threads:
            last = builder.pure("sub", builder.pure("extent", attr=op.attr), const(I64, 1))
            return (builder.pure("sub", last, builder.pure("tid", attr=op.attr)),)
        if op.name == "print" or (self.is_recording and (op.name in SHADOW_ACCESSES or op.name == "opaque")):
            return [const(result.type, 0) for result in op.results]
        if op.name == "attach" and self.is_recording:
            return args[:1]
        if op.name in ("load", "call", "extern") or op.name in ops.WRITES:
            return self._access(op, args)
        if op.regions and self._lengths[op] != 0:
            return self._logging_region(op, args)
        results = super().copy_op(op, args)
        if op.name == "opaque":
            self.originals[builder.current.ops[-1]] = op
        return results

    def _access(self, op: Op, args: list[Value]) -> Sequence[Value]:
        written = self.accesses.groups_of(self.accesses.writes[op])
        is_effect = self.is_recording and not written.isdisjoint(self.plan.replayed)
        recall = Recall(op, self.is_recording, is_effect)
        results = list(self.builder.emit("recall", args, [result.type for result in op.results], recall))
        if positions := self.plan.logged.get(op):
            if self.is_recording:
                self._push([results[k] for k in positions])
            else:
                for k, value in zip(positions, self._pop([results[k].type for k in positions]), strict=True):
                    results[k] = value
        return results

    # ---- The log ----

    def _length_of(self, region: Region) -> int | None:
        """The most entries that it makes, if that is known."""
        lengths = []
        for op in region.ops:
            inner = [self._length_of(each) for each in op.regions]
            length = None if None in inner else max(filter(None, inner), default=len(self.plan.logged.get(op, ())))
            if length and op.name in ops.LOOPS:
                trips = op.args[0].const if op.name == "for" else None
                length = trips * length if trips and trips * length <= _MAX_LOCAL_LOG else None
            lengths.append(self._lengths.setdefault(op, length))
        return None if None in lengths else sum(filter(None, lengths))

    def _cursor(self) -> Value:
        return self.builder.pure("add", self.base, const(I32, self.ahead))

    def _entries(self, count: int) -> tuple[Value, tuple[int, ...]]:
        builder, size = self.builder, self.word.size
        offsets = tuple(range(self.ahead * size, (self.ahead + count) * size, size))
        self.ahead += count
        if self.grows and self.is_recording:
            needed = builder.pure("mul", builder.cast(self._cursor(), I64), const(I64, size))
            (self.log,) = builder.emit("heap", (needed,), (PTR,), _NO_ROOM)
        return builder.pure("offset", self.log, self.base, const(I64, size)), offsets

    def _push(self, values: list[Value]) -> None:
        builder, (pointer, offsets) = self.builder, self._entries(len(values))
        bits = [
            builder.pure("bitcast", each, attr=UNSIGNED[each.type.size]) if _has_bits(each.type) else each
            for each in values
        ]
        builder.emit("store", (pointer, *(builder.cast(each, self.word) for each in bits)), (), offsets)

    def _pop(self, types: list[Type]) -> list[Value]:
        builder, (pointer, offsets) = self.builder, self._entries(len(types))
        words = builder.emit("load", (pointer,), [self.word] * len(types), offsets)
        return [
            builder.pure("bitcast", builder.cast(word, UNSIGNED[type_.size]), attr=type_)
            if _has_bits(type_)
            else builder.cast(word, type_)
            for word, type_ in zip(words, types, strict=True)
        ]

    def _logging_region(self, op: Op, args: list[Value]) -> Sequence[Value]:
        """A branch or loop that also hands on the position in the log."""
        builder, entry, start = self.builder, (self.base, self.ahead), self._cursor()
        copies = []
        for region in op.regions:
            with builder.region([param.type for param in region.params]) as copy:
                params = list(copy.params)
                self.base, self.ahead = entry if op.name == "if" else (builder.param(I32), 0)
                copy.yields = [*self.splice(region, params), self._cursor()]
            copies.append(copy)
        if op.name == "if":
            *results, end = builder.branch(args[0], *copies)
        else:
            *results, end = builder.loop(op.name, args[0], [*args[1:], start], copies[0])
        length = self._lengths[op]
        self.base, self.ahead = (end, 0) if length is None else (entry[0], entry[1] + length)
        return results


def _has_bits(type_: Type) -> bool:
    """Whether a cast would not keep it."""
    return type_.is_float or type_ is PTR
