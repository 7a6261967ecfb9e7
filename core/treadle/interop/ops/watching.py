"""What a call reads besides its tensors, which its derivatives read again and so need unchanged.

That is the objects that it names, the arrays in its structs, and whatever a function finds by itself.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from treadle._native import core
from treadle.errors import GradientError
from treadle.interop.ops import dtypes
from treadle.interop.ops.constants import Fixed, key_of
from treadle.interop.ops.objects import Stamped, Version, arrays_of, warn_of_lost_gradient
from treadle.interop.ops.operator import Operator, Positions
from treadle.interop.ops.specs import TensorSpec
from treadle.ir.scalars import I64, PTR, U64
from treadle.runtime import handle_ids, handles
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.runtime.plan import Plan
from treadle.runtime.recording import Call, current_tape, paused
from treadle.runtime.streams import Stream
from treadle.runtime.tensor_rules import is_tensor, materialised
from treadle.runtime.tensor_values import TensorValue
from treadle.tape import Forward, Tape
from treadle.tape.launches import LaunchRecord
from treadle.tape.uses import use_of
from treadle.types.arrays import MAX_RANK, ArrayType
from treadle.types.structs import Struct

_current: ContextVar["Watch | None"] = ContextVar("treadle_watch", default=None)
_traced: "weakref.WeakValueDictionary[tuple[Any, ...], Watch]" = weakref.WeakValueDictionary()


class Watch:
    """Belongs to one call, and to all its derivatives."""

    def __init__(self, primal: Any) -> None:
        self._primal = primal
        self._versions: dict[Any, Version] = {}  # by array or object
        self._found: dict[Any, str] = {}  # what a warning calls each, unless the op gives it a gradient
        self._unread_ids: list[array] = []  # on a GPU, so that any object there may be meant
        self._numbers: dict[Plan, set[tuple[Any, ...]]] = defaultdict(set)

    @contextlib.contextmanager
    def call(self, operands: Sequence[Any]) -> Iterator[None]:
        with _in_force(self):
            yield
        declaration = self._primal.declaration
        for k, name in enumerate(declaration.inputs):
            for each in self._behind(operands[k], declaration.parameters[name].type):
                self._found[each] = "" if k in self._primal.with_points else f"`{name}`"
        for each in handles.find(self._primal.captured_ids):
            self._found[each] = "a global"
        possible = [each for a in self._unread_ids for each in handles.live_on(a.device)]
        self._versions = {each: Version(each) for each in (*self._found, *possible)}
        self._warn()

    @contextlib.contextmanager
    def derivative(self) -> Iterator[None]:
        changed = [each for each, version in self._versions.items() if version.is_outdated]
        named = [each for a in self._unread_ids if changed for each in _objects_in(a)]
        suspects = {each: Version(each) for each in changed if each in self._found or each in named}
        with _in_force(self):
            yield
        for each, version in suspects.items():
            if not version.is_outdated:  # Otherwise the op builds it anew each time, as it might a hash grid.
                raise GradientError(
                    f"{each!r} has changed since op `{self._primal.name}` read it, or `numpy()` has opened it to "
                    "writes, and the derivative needs it as it was; take the derivative first, or pass what changes "
                    "as a tensor, and a mesh as `mesh.with_points(vertices)`"
                )

    def _warn(self) -> None:
        for each, what in self._found.items():
            if what:
                arrays = self._versions[each].arrays if each in self._versions else arrays_of(each)
                warn_of_lost_gradient(arrays, f"{what} of op `{self._primal.name}`")

    def _behind(self, operand: Any, type_: Any) -> list[Any]:
        """The objects and arrays that an operand leads to."""
        if isinstance(operand, Stamped | Handle):
            return [getattr(operand, "handle", operand)]
        if isinstance(operand, Struct):
            ids = [int(U64.from_bytes(operand._bytes, at)) for scalar, at in operand._leaves_ if scalar is U64]
            arrays = arrays_of(operand)
            named = [each for a in filter(handle_ids.may_hold_ids, arrays) for each in self._named_in(a)]
            return [*arrays, *handles.find(ids), *named]
        element = type_.dtype if isinstance(type_, ArrayType) else type_
        if operand is None or getattr(element, "_scalar_", None) not in dtypes.IDS:
            return []
        if not is_tensor(operand):
            return handles.find(map(int, operand) if element._shape_ else [int(operand)])
        flat = operand.reshape([-1]) if getattr(operand, "ndim", 0) > MAX_RANK else operand
        with paused():
            return self._named_in(core.as_array(materialised(flat), None, -1, False))

    def _named_in(self, ids: array) -> list[Handle]:
        if ids.device.is_cpu:
            return _objects_in(ids)
        self._unread_ids.append(ids)  # Reading them would make every call wait for the device.
        return []


class _Observer(Forward):
    """Notes what a function reads without having written it. With no seeds, forward mode adds no work."""

    def __init__(self, watch: Watch, own: Sequence[Any]) -> None:
        super().__init__()
        self._watch = watch
        self._own = weakref.WeakSet(each._root if isinstance(each, array) else each for each in own)

    def _note(self, reads: Iterable[Any], writes: Iterable[Any]) -> None:
        self._own.update(a._root for a in writes if a is not None)
        for each in reads:
            if each is not None and (each._root if isinstance(each, array) else each) not in self._own:
                self._watch._found.setdefault(each, "a value from outside the arguments")

    def _launch(self, plan: Plan, call: Call) -> None:
        use = use_of(plan)
        arrays = use.arrays.of(call.values)
        call.run(plan)
        lookups = use.arrays.handles(call, arrays)
        reads = [arrays[k] for k, is_read, _ in use.roles if is_read]
        self._note([*reads, *lookups.named], [arrays[k] for k in use.arrays.written])
        self._watch._numbers[plan].add(_numbers_in(plan, call))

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
    if watch is None or current_tape() is not None:
        return contextlib.nullcontext()
    values = (each.stored if type(each) is TensorValue else each for each in own)
    return _Observer(watch, [each for each in values if isinstance(each, array | Handle)])


@contextlib.contextmanager
def tracing(operator: Operator, specs: Sequence[Any]) -> Iterator[Watch | None]:
    """A function's derivative is traced apart from the function, and must match while the caller keeps that watch."""
    primal = operator._primal
    if primal.declaration.is_kernel:
        yield None
        return
    key = primal, *(each if isinstance(each, TensorSpec) else key_of(each) for each in specs[: primal.operand_count])
    if operator is primal:
        _traced[key] = watch = Watch(primal)
        with _in_force(watch):
            yield watch
        watch._warn()
    else:
        with _in_force(_traced.get(key)):
            yield None


@contextlib.contextmanager
def _in_force(watch: Watch | None) -> Iterator[None]:
    token = _current.set(watch)
    try:
        yield
    finally:
        _current.reset(token)


def check_repeated(tape: Tape) -> None:
    """Raise if a function has given its kernels other numbers for a derivative than it did in the call."""
    if (watch := _current.get()) is None or not watch._numbers:
        return
    plans = {plan.use: plan for plan in watch._numbers}
    for record in tape.launches:
        if not isinstance(record, LaunchRecord) or (plan := plans.get(record.use)) is None:
            continue
        if _numbers_in(plan, record.call) not in watch._numbers[plan]:
            raise GradientError(
                f"the function of op `{watch._primal.name}` ran again for its derivative, and gave kernel "
                f"`{record.name}` other numbers than before; pass what changes, such as a seed, as an argument"
            )


def _numbers_in(plan: Plan, call: Call) -> tuple[Any, ...]:
    """Without those that may be addresses, strides or the IDs of temporaries, which differ from run to run."""
    leaves = plan.program.signature.leaves
    return tuple(call.block[at : at + scalar.size] for scalar, at in leaves if scalar not in (PTR, I64, U64))


def _objects_in(ids: array) -> list[Handle]:
    return handles.find(ids._values().ravel().tolist()) if ids.dtype in dtypes.SHORT_IDS else handle_ids.named_in(ids)


class Watched(Operator):
    """An operator for one call, or one of that call's derivatives."""

    def __init__(self, inner: Operator, watch: Watch, is_derivative: bool = False) -> None:
        super().__init__(inner.name, inner.operand_count, inner.result_count, inner._primal)
        self.inner, self._watch, self._is_derivative = inner, watch, is_derivative

    @functools.cached_property
    def operand_names(self) -> tuple[str, ...]:
        return self.inner.operand_names

    def watched(self) -> Operator:
        return self

    def run(self, *operands: Any) -> tuple[Any, ...]:
        return self.run_by(lambda inner, *operands: inner.run(*operands), *operands)

    def run_by(self, runner: Callable[..., Any], *operands: Any) -> Any:
        merged = self.inner.merged(operands) if isinstance(self.inner, Fixed) else operands
        with self._watch.derivative() if self._is_derivative else self._watch.call(merged):
            return runner(self.inner, *operands)

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return self.inner._results(specs)

    def _jvp(self, wrt: Positions, of: Positions) -> Operator:
        return Watched(self.inner.jvp(wrt, of), self._watch, is_derivative=True)

    def _vjp(self, wrt: Positions, of: Positions) -> Operator:
        return Watched(self.inner.vjp(wrt, of), self._watch, is_derivative=True)

    def _batched(self, mapped: Positions, summed: Positions) -> Operator:
        return Watched(self.inner.batched(mapped), self._watch, self._is_derivative)
