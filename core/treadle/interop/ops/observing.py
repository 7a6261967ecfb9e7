"""Watching an op that is a Python function, which can find arrays, objects and numbers by itself."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from treadle.compiler.widening import Widened
from treadle.errors import GradientError
from treadle.interop.ops import replacements
from treadle.interop.ops.constants import key_of
from treadle.interop.ops.objects import version_of, warn_of_lost_gradient
from treadle.interop.ops.operator import Operator
from treadle.interop.ops.replacements import Found, owner_of
from treadle.interop.ops.specs import TensorSpec
from treadle.interop.ops.watching import Watch
from treadle.ir.scalars import I64, PTR, U64
from treadle.runtime.array import array
from treadle.runtime.handles import Handle, live_on
from treadle.runtime.plan import Plan
from treadle.runtime.recording import Call, current_tape
from treadle.runtime.streams import Stream
from treadle.runtime.tensor_values import TensorValue
from treadle.tape import Forward, Tape
from treadle.tape.launches import LaunchRecord
from treadle.tape.uses import use_of

if TYPE_CHECKING:
    from treadle.interop.ops.primal import Primal

_current: ContextVar["FunctionWatch | None"] = ContextVar("treadle_watch", default=None)
_traced: "weakref.WeakValueDictionary[tuple[Any, ...], FunctionWatch]" = weakref.WeakValueDictionary()


class FunctionWatch(Watch):
    def __init__(self, primal: "Primal") -> None:
        super().__init__(primal)
        self.found: set[Found] = set()  # outside the arguments
        self.own: weakref.WeakSet[Found] = weakref.WeakSet()  # the owners of the arguments, and of what was written
        self.numbers: dict[Plan, set[tuple[Any, ...]]] = defaultdict(set)  # that each kernel was given
        self._suspects: list[tuple[Found, Callable[[], Any]]] | None = None  # during an eager derivative

    def note_reads(self, operands: Sequence[Any]) -> None:
        super().note_reads(operands)
        self.note_found()

    def note_found(self) -> None:
        for each in self.found - self._versions.keys():
            self._versions[each] = version = version_of(each)
            if version.requires_gradient:
                warn_of_lost_gradient(f"a value from outside the arguments of op `{self.primal.name}`")

    def run(self, run: Callable[..., Any], operands: Sequence[Any]) -> Any:
        with _in_force(self):
            return run(*operands)

    def repeat(self, run: Callable[..., Any], operands: Sequence[Any]) -> Any:
        devices = {each.device for each in self.found if isinstance(each, Handle)}
        objects = {each for device in devices for each in live_on(device)}
        suspects = self._suspects = []
        results = super().repeat(run, operands)
        self._suspects = None
        for old, new in suspects:
            if new() in objects if isinstance(old, Handle) else new() is not None:
                raise GradientError(
                    f"the function of op `{self.primal.name}` read {old!r}, but found another in its place when it ran "
                    "again for its derivative; pass what changes as an argument"
                )
        return results

    def check_inputs(self, tape: Tape, own: Iterable[Any]) -> None:
        if self.found and self._suspects is not None:
            inputs = replacements.inputs_of(tape, {*self.own, *_owners(own)})
            self._suspects += replacements.suspects(self.found, inputs)

    def check_numbers(self, tape: Tape) -> None:
        plans = {plan.kernel: plan for plan in self.numbers}
        for record in tape.launches:
            if not isinstance(record, LaunchRecord):
                continue
            kernel = record.use.kernel
            plan = plans.get(kernel.primal if isinstance(kernel, Widened) else kernel)
            if plan is not None and _numbers_in(plan, record.call) not in self.numbers[plan]:
                raise GradientError(
                    f"the function of op `{self.primal.name}` ran again for its derivative, and gave kernel "
                    f"`{record.name}` other numbers than before; pass what changes, such as a seed, as an argument"
                )


class _Observer(Forward):
    """Notes what a function reads without having written it. With no seeds, forward mode adds no work."""

    def __init__(self, watch: FunctionWatch) -> None:
        super().__init__()
        self._watch = watch

    def _note(self, reads: Iterable[Any], writes: Iterable[Any]) -> None:
        self._watch.own.update(a._root for a in writes if a is not None)
        for each in reads:
            if each is not None and owner_of(each) not in self._watch.own:
                self._watch.found.add(each)

    def _launch(self, plan: Plan, call: Call) -> None:
        use = use_of(plan)
        arrays = use.arrays.of(call.values)
        call.run(plan)
        lookups = use.arrays.handles(call, arrays)
        reads = [arrays[k] for k, is_read, _ in use.roles if is_read]
        self._note([*reads, *lookups.named], [arrays[k] for k in use.arrays.written])
        self._watch.numbers[plan].add(_numbers_in(plan, call))

    def _copied(self, target: array, source: array, stream: Stream | None = None) -> None:
        self._note([source], [target])

    def _filled(self, target: array) -> None:
        self._note((), [target])

    def _record_operation(
        self,
        name: str,
        *,
        reads: Sequence[array],
        writes: Sequence[array] = (),
        accumulates: Sequence[array] = (),
        **_: Any,
    ) -> None:
        self._note(reads, [*writes, *accumulates])

    def _adopt(self, tensor: Any, a: array) -> None:
        self._note([a], ())


def observing(own: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """For a run of a function whose operands and results are `own`."""
    watch = _current.get()
    if watch is None or watch.has_run or current_tape() is not None:
        return contextlib.nullcontext()
    watch.own.update(_owners(own))
    return _Observer(watch)


def _owners(operands: Iterable[Any]) -> list[Found]:
    values = (each.stored if type(each) is TensorValue else each for each in operands)
    return [owner_of(each) for each in values if isinstance(each, array | Handle)]


@contextlib.contextmanager
def tracing(operator: Operator, specs: Sequence[Any]) -> Iterator[FunctionWatch | None]:
    """A function's derivative is traced apart from the function, and must match while the caller keeps that watch."""
    primal = operator._primal
    if primal.declaration.is_kernel:
        yield None
        return
    key = primal, *(each if isinstance(each, TensorSpec) else key_of(each) for each in specs[: primal.operand_count])
    if operator is primal:
        _traced[key] = watch = FunctionWatch(primal)
        with _in_force(watch):
            yield watch
        watch.note_found()
    else:
        with _in_force(_traced.get(key)):
            yield None


@contextlib.contextmanager
def _in_force(watch: FunctionWatch | None) -> Iterator[None]:
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)


def check_repeated(tape: Tape, own: Iterable[Any]) -> None:
    """Compare what a function has just done for a derivative, on the operands and results `own`, with its call."""
    if (watch := _current.get()) is not None:
        watch.check_numbers(tape)
        watch.check_inputs(tape, own)


def _numbers_in(plan: Plan, call: Call) -> tuple[Any, ...]:
    """Without those that may be addresses, strides or the IDs of temporaries, which differ from run to run."""
    leaves = plan.program.signature.leaves
    return tuple(call.block[at : at + scalar.size] for scalar, at in leaves if scalar not in (PTR, I64, U64))
