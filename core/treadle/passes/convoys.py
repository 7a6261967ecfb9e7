"""Lets the lanes of a gang go through overlapping ranges together.

Neighbouring threads of a spatial query visit nearly the same run of candidates, each from its own start. Lane by lane,
every access to a candidate is a gather. A convoy instead counts once through the union of the runs, with each
lane masked outside its own, so the candidate is uniform and one scalar load serves all. A thread's trips keep their
order.
"""

from collections.abc import Sequence

from treadle.ir import ops
from treadle.ir.nodes import TRUE, Function, Op, Value, const
from treadle.ir.rewrite import Rewriter, rewrite_with_callees
from treadle.passes.prune import prune

_GAP = 32  # So many idle trips cost about as much as another convoy.


def form_convoys(kernel: Function) -> Function:
    """Convoys of one lane are slower than plain loops, so only kernels whose threads are `ordered` get any."""
    found = list(kernel.reachable_ops())
    if all(op.name != "ordered" for op in found) or all(_marked_position(op) is None for op in found):
        return kernel
    return rewrite_with_callees(kernel, lambda each, callees: prune(_Convoyer(callees).rewrite(each)))


def _marked_position(loop: Op) -> int | None:
    """Which carried value of a `for` is marked, is of the count's unsigned type, and grows by one in each trip."""
    if loop.name != "for" or loop.args[0].type.is_signed:
        return None
    body = loop.regions[0]
    marked = {op.args[0] for op in body.ops if op.name == "overlapping"}
    for k, param in enumerate(ops.carried_params(loop)):
        step = body.yields[k + 1].op
        is_counter = step and step.name == "add" and step.args[0] is param and step.args[1].const == 1
        if is_counter and param in marked and param.type is loop.args[0].type:
            return k
    return None


class _Convoyer(Rewriter):
    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        marked = _marked_position(op)
        return super().copy_op(op, args) if marked is None else self._convoys(op, marked, args[0], args[1:])

    def _convoys(self, loop: Op, marked: int, count: Value, initial: list[Value]) -> list[Value]:
        """Each convoy serves the lanes whose ranges begin near the lowest. At worst, that is one lane."""
        builder, pure, begin = self.builder, self.builder.pure, initial[marked]
        end = pure("add", begin, count)
        with builder.region([value.type for value in (end, *initial)]) as convoy:
            own_end, *values = convoy.params
            position = values[marked]
            first = builder.least(position)
            is_near = pure("le", pure("sub", position, first), const(end.type, _GAP))
            stop = builder.greatest(pure("select", is_near, own_end, first))
            own_end, *values = self._convoy(loop, marked, begin, first, stop, convoy.params)
            values[marked] = builder.maximum(position, builder.minimum(stop, own_end))
            convoy.yields = [pure("lt", values[marked], own_end), own_end, *values]
        return list(builder.loop("while", pure("lt", begin, end), [end, *initial], convoy)[1:])

    def _convoy(
        self, loop: Op, marked: int, begin: Value, first: Value, stop: Value, initial: list[Value]
    ) -> Sequence[Value]:
        """The loop's trips at positions from `first` to `stop`. A lane that breaks out moves its end to where it is."""
        builder, pure, position = self.builder, self.builder.pure, initial[1 + marked]
        has_exit = loop.regions[0].yields[0] is not TRUE
        with builder.region([value.type for value in (first, *initial)]) as trip:
            counter, end, *values = trip.params
            here, end = pure("add", first, counter), end if has_exit else initial[0]
            is_own = pure("lt", pure("sub", here, position), pure("sub", end, position))
            with builder.region() as taken:
                arguments = [pure("sub", here, begin), *values[:marked], here, *values[marked + 1 :]]
                go, *updated = self.splice(loop.regions[0], arguments)
                updated[marked] = values[marked]
                taken.yields = [pure("select", go, end, pure("add", here, const(here.type, 1))), *updated]
            with builder.region() as skipped:
                skipped.yields = [end, *values]
            trip.yields = [TRUE, *builder.branch(is_own, taken, skipped)]
        end, *values = builder.loop("for", pure("sub", stop, first), initial, trip)
        return [end if has_exit else initial[0], *values]
