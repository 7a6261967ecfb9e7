"""Builds a kernel's adjoint, and works out what memory it needs.

What the adjoint reads is known only once it is built and pruned. If some of that needs a replay or a log, it is built
again with those, until it asks for nothing new.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from treadle.autodiff.accesses import INDIRECT, Accesses, Group, Memory, Names
from treadle.autodiff.activity import Activity
from treadle.autodiff.flatten import Flat, flatten
from treadle.autodiff.liveness import liveness
from treadle.autodiff.marks import refusal
from treadle.autodiff.replay import Plan, without_effects
from treadle.autodiff.reverse import Reverse
from treadle.autodiff.shadows import Request
from treadle.frontend.diagnostics import Problem
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.nodes import Function, Op, Value
from treadle.ir.rewrite import Rewriter

_ATOMIC_RESULT = (
    "the gradient needs the result of this atomic, which cannot be had again because it depends on the order of the "
    "threads; put the atomic alone in a @func that stores the result in an array, and give it a @func_replay that "
    "reads it back"
)
_SNIPPET_RESULT = (
    "the gradient needs the result of this snippet, which also writes to memory, so it cannot run again; "
    "give func_native a replay_snippet"
)
_IN_PLACE = (
    "this function has a custom gradient, and writes to memory that it also takes as an input, so their gradients "
    "would mix; pass separate arrays, or have the custom gradient take and zero that of the output"
)
_OVERWRITTEN = (
    "the gradient needs {} as it is at this line, but {}; write the later values to another array, or in another launch"
)


@dataclass(frozen=True)
class AdjointCode:
    function: Function
    before: frozenset[str]  # the arrays whose contents it needs as they were before the launch
    after: frozenset[str]  # and as they were after it
    scratch: frozenset[str]  # those of `before` that it overwrites
    uncleared: frozenset[str]  # those to which a snippet stores, and whose gradients it leaves as they were


def adjoint(request: Request, parameters: dict[int, str], aliases: Collection[Collection[str]]) -> AdjointCode:
    """`parameters` has the name of the array at the position of each data pointer."""
    flat = flatten(request)
    accesses = Accesses(flat.function, Names(flat.function, parameters), aliases)
    plan = Plan(mirrors_threads=_threads_may_share_a_store(flat.function))
    while True:
        pure, originals = without_effects(flat.function, accesses, plan)
        inputs = [pure.body.params[k] for k in request.inputs]
        reverse = Reverse(Activity(pure, _shadow_groups(pure, request, parameters, accesses), inputs), bool(inputs))
        function = reverse.adjoint_of(pure, inputs)
        live = liveness(function)
        live.sweep(function.body)

        needs = _Needs(flat, accesses, plan)
        for op in originals.keys() & reverse.activity.ops:
            needs.gradient(originals[op])
        for op in function.body.walk():
            if op.name == "recall":
                used = [k for k, result in enumerate(op.results) if result in live.values]
                needs.recall(op.attr.origin, op.attr.is_recording, used)
        if not needs.changed_plan:
            shadows = {pure.body.params[at]: parameters[data] for data, at in request.shadows.items()}
            uncleared = _check_custom_stores(reverse.activity, shadows, accesses)
            return AdjointCode(Resolver().rewrite(function), *needs.names(), uncleared)


def gradient_of(function: Function) -> Function:
    """From the same arguments, the gradient of the one result by each float among them."""
    builder = Builder()
    params = [builder.param(param.type) for param in function.body.params]
    builder.current.yields = list(builder.emit("call", params, [function.body.yields[0].type], function))
    caller = Function(function.name, builder.current)
    if any(isinstance(memory, str) for memory in Names(caller, {}).touched_by(caller.body.ops[0])[1]):
        raise Problem(f"grad() cannot take `{function.name}`, because it writes to an array")
    inputs = tuple(k for k, param in enumerate(params) if param.type.is_float)
    return adjoint(Request(caller, {}, follows_pointers=False, inputs=inputs), {}, ()).function


def _shadow_groups(
    pure: Function, request: Request, parameters: dict[int, str], accesses: Accesses
) -> dict[Value | None, Group]:
    """Shadows overlap where their arrays do. None stands for those that are reached indirectly."""
    groups: dict[Value | None, Group] = {None: accesses.group_of(INDIRECT)}
    return groups | {pure.body.params[at]: accesses.group_of(parameters[data]) for data, at in request.shadows.items()}


def _check_custom_stores(activity: Activity, shadows: dict[Value, str], accesses: Accesses) -> frozenset[str]:
    """Refuses a custom gradient whose result would be cleared as its input's, and gives `AdjointCode.uncleared`."""

    def names(op: Op, position: int) -> set[str]:
        return {shadows[root] for root in activity.provenance.roots([op.args[position]]) if root in shadows}

    uncleared: set[str] = set()
    for op in (op for op in activity.ops if op.name == "opaque"):
        for sink in op.attr.left_alone:
            written = names(op, sink)
            uncleared |= written if op.attr.stores_unseen else set()
            aliases = frozenset().union(*accesses.groups_of(written)) - written
            for source in op.attr.sources:
                if source not in op.attr.sinks and (op.args[source] is op.args[sink] or aliases & names(op, source)):
                    raise refusal(_IN_PLACE, op.location)
    return frozenset(uncleared)


def _threads_may_share_a_store(flat: Function) -> bool:
    """If so, the last of them wins when they run in order, so it must be the first to take the gradient."""
    own: set[Value] = set()  # computed from the thread's index, or its own memory
    for op in flat.body.walk():
        if op.name in ("tid", "local") or (op.name in (*ops.PURE, "index") and not own.isdisjoint(op.args)):
            own.update(op.results)
        elif op.name == "shadow_store" and op.args[0] not in own:
            return True
    return False


class Resolver(Rewriter):
    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return super().copy_op(op.attr.origin if op.name == "recall" else op, args)


class _Needs:
    """Decides where each read that the adjoint kept gets its memory from, and extends the plan to suit."""

    def __init__(self, flat: Flat, accesses: Accesses, plan: Plan) -> None:
        self.flat, self.accesses, self.plan = flat, accesses, plan
        self.changed_plan = False
        self.before: dict[Memory, Op] = {}
        self.after: dict[Memory, Op] = {}

    def recall(self, op: Op, is_recording: bool, used: list[int]) -> None:
        shared = [memory for memory in self.accesses.writes[op] if isinstance(memory, str)]
        if shared and used:
            raise refusal(_SNIPPET_RESULT if op.name == "extern" else _ATOMIC_RESULT, op.location)
        for group in self.accesses.groups_of(self.accesses.writes[op]):
            self._replay(group)
        self.before.update(dict.fromkeys(shared, op))
        if (self._read(op) or self.accesses.writes[op]) and not is_recording:
            self.plan.logged[op] = sorted({*self.plan.logged.get(op, ()), *used})
            self.changed_plan = True

    def gradient(self, op: Op) -> None:
        if self._read(op):
            raise refusal(_OVERWRITTEN.format("an array", "the kernel overwrites it afterwards"), op.location)

    def _replay(self, group: Group) -> None:
        self.changed_plan |= group not in self.plan.replayed
        self.plan.replayed.add(group)

    def _read(self, op: Op) -> bool:
        """Gives whether the replay overwrites what `op` reads."""
        accesses, is_lost = self.accesses, False
        for memory in accesses.reads[op]:
            group = accesses.group_of(memory)
            if isinstance(memory, str) and accesses.is_preceded(op, group) and self._wants_final_state(op, group):
                self._check_is_final(op, memory, group)
                self.after[memory] = op
                continue
            self.before[memory] = op
            if accesses.is_preceded(op, group):
                self._replay(group)
            is_lost |= group in self.plan.replayed and accesses.is_followed(op, group)
        return is_lost

    def _wants_final_state(self, op: Op, group: Group) -> bool:
        return op in self.flat.final_reads or not self.flat.replaced.isdisjoint(self.accesses.writers[group])

    def _check_is_final(self, op: Op, name: str, group: Group) -> None:
        for writer in self.accesses.writers[group]:
            if writer.name == "atomic" and writer.attr.kind in ("min", "max"):
                continue
            order = self.accesses.is_earlier if writer in self.flat.vouched else self.accesses.may_precede
            if order(op, writer):
                line = f" at line {writer.location.line}" if writer.location else ""
                raise refusal(_OVERWRITTEN.format(_title(name), f"it is written again{line}"), op.location)

    def names(self) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
        accesses = self.accesses
        earlier = accesses.groups_of(self.before)
        for memory, op in self.after.items():
            if accesses.group_of(memory) in earlier:
                both = "also as it was before the launch changed it"
                raise refusal(_OVERWRITTEN.format(_title(memory), both), op.location)
        before, after = (self._with_targets(each) for each in (self.before, self.after))
        return before, after, frozenset(name for name in before if accesses.group_of(name) in self.plan.replayed)

    def _with_targets(self, memories: Iterable[Memory]) -> frozenset[str]:
        reached = {*memories, *(self.accesses.stored_pointers if INDIRECT in memories else ())}
        return frozenset(memory for memory in reached if isinstance(memory, str))


def _title(memory: Memory) -> str:
    return "memory that is reached through a handle or a struct" if memory == INDIRECT else f"`{memory}`"
