"""`Tape`: its public methods, and the backward pass over its journal."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from treadle._native import core
from treadle.errors import GradientError
from treadle.frontend.kernel import Kernel
from treadle.runtime import recording
from treadle.runtime.arguments import listed, with_defaults
from treadle.runtime.array import array
from treadle.runtime.device import DeviceLike, get_device
from treadle.runtime.plan import Plan, instance_for, plan_of
from treadle.runtime.recording import Call, paused, recorded_by
from treadle.runtime.shared_gradients import reattach
from treadle.tape import arithmetic, seeds
from treadle.tape.aliases import overwritten_results
from treadle.tape.journal import Journal
from treadle.tape.launches import LaunchRecord
from treadle.tape.leftovers import Leftovers, in_backward
from treadle.tape.records import Callback
from treadle.tape.seeds import Seed
from treadle.tape.sweep import Sweep
from treadle.tape.turns import Turn
from treadle.types.arrays import ArrayType
from treadle.types.describe import has_pointers
from treadle.types.structs import Struct

_NOT_RECORDED = (
    "nothing on this tape computes the array that `backward` starts from, so no gradient comes of it; "
    "make those launches within the tape's `with` block, in the same thread"
)


class Scope(NamedTuple):
    """The start of a scope before the record at `position`, or with no name the end of one."""

    position: int
    name: str | None
    metadata: Any


class Tape(Journal):
    """Records the launches, copies and fills within a `with` block, so that `backward` can differentiate them.

    Gradients go to the `.grad` of each array that has `requires_grad`. Arrays may be overwritten, on the tape or after
    it: the tape first copies whatever its backward pass needs. Each thread or task records on its own tape.
    """

    def __init__(self) -> None:
        self._entry: recorded_by | None = None
        self._clear()

    def _clear(self) -> None:
        super()._clear()
        self.scopes: list[Scope] = []
        self.loss: array | None = None
        self._leftovers = Leftovers()
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        if recording.current_tape() is not None:
            raise RuntimeError("a tape is already recording; tapes cannot be nested")
        if self._entry is not None:
            raise RuntimeError("this tape is recording in another thread or task; each needs its own")
        try:
            self._entry = recorded_by(self)
            self._entry.__enter__()
        except BaseException:
            self._entry = None
            recording.stop_recording(self)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        entry, self._entry = self._entry, None
        try:
            if entry is not None:
                entry.__exit__()
        finally:
            recording.stop_recording(self)
        self._unseen.close()

    # ---- Recording by hand ----

    def record_launch(
        self,
        kernel: Kernel,
        dim: int | Sequence[int],
        max_blocks: int,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        device: DeviceLike,
        block_dim: int = 0,
        metadata: Any = None,
    ) -> None:
        """Record a launch that has just run unrecorded. Its arrays must still hold what it read."""
        values = with_defaults(kernel, listed(kernel, "inputs", inputs) + listed(kernel, "outputs", outputs))
        if kernel.is_generic:
            kernel, values = instance_for(kernel, values)
        ordinal = None if device is None else get_device(device).ordinal
        with recorded_by(_WithoutRunning(self)):
            core.Plan.launch(plan_of(kernel), dim, values, ordinal, None, max_blocks, block_dim)

    def record_func(self, backward: Callable[[], Any], arrays: Sequence[array]) -> None:
        """Call `backward()` at this point of the backward pass. `zero` will clear the gradients of `arrays`."""
        if not callable(backward):
            raise TypeError(f"`backward` must be callable, not {type(backward).__name__}")
        for a in (arrays := [*arrays]):
            if not isinstance(a, array) or a._grad is None:
                raise RuntimeError(
                    f"record_func takes Treadle arrays that have requires_grad=True, and {a!r} is not one"
                )
        self._note(Callback(backward, arrays), arrays, arrays)  # nothing says which are its results

    def record_scope_begin(self, scope_name: str, metadata: Any = None) -> None:
        """Begin a group of records, which `visualize` draws in a box."""
        self.scopes.append(Scope(len(self.launches), str(scope_name), metadata or {}))

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """End the innermost scope."""
        last = self.scopes[-1] if self.scopes else None
        if remove_scope_if_empty and last and last.name is not None and last.position == len(self.launches):
            self.scopes.pop()
        else:
            self.scopes.append(Scope(len(self.launches), None, None))

    # ---- Gradients ----

    def backward(self, loss: array | None = None, grads: Mapping[Any, Any] | None = None) -> None:
        """Run the records backwards, adding to the gradients of what they read.

        Args:
            loss: An array of one number, whose gradient is set to 1.
            grads: For some results, the gradient to start from, which is copied. Anything that was written into the
                `.grad` of a result counts too.
        """
        with paused():
            sweep = Sweep(retains=any(a._retain_grad for a in self._regions))
            sweep.warnings.update(dict.fromkeys(self._unseen.check(self.launches)))
            for stream in {record.stream for record in self.launches} if core.streams_in_use() else ():
                sweep.follow(stream)
            given = self._seeds(loss, grads)
            if given and self._wants_gradient_buffers and not any(self._has_used(seed.result) for seed in given):
                sweep.warnings[_NOT_RECORDED] = None
            self._reattach()
            self._look_for_cuts(sweep)
            self._run_backwards(sweep, given)
        for message in [message for message in sweep.warnings if message not in self._warned]:
            self._warned.add(message)
            warnings.warn(message, UserWarning, stacklevel=2)

    def _run_backwards(self, sweep: Sweep, given: list[Seed]) -> None:
        seeded = [self._gradient_of(seed.result) for seed in given]
        with Turn(self._changed_by_backward), contextlib.ExitStack() as stack:
            given = seeds.apart_from(given, seeded + self._leftovers.gradients())
            stack.callback(self._leftovers.note, self._regions.values(), self._gradient_of)
            self._leftovers.set_aside(stack, seeded)
            seeds.plant(given, seeded)
            stack.callback(sweep.restore_retained)
            stack.callback(in_backward.reset, in_backward.set(True))
            for record in self.launches[::-1]:
                record.backward(sweep)

    def _look_for_cuts(self, sweep: Sweep) -> None:
        gradient_of = self._gradient_of
        written = [region.array for region in self._regions.values() if region.is_written]
        sweep.gaps.are_possible = any(gradient_of(a) is None and arithmetic.float_leaves(a.dtype) for a in written)
        if sweep.gaps.are_possible:
            sweep.warnings.update(dict.fromkeys(overwritten_results(self.launches, written, gradient_of)))

    def _changed_by_backward(self) -> list[array]:
        """The gradients, and the records and structs whose pointers to gradients may be replaced for a while."""
        arrays = [*self._regions]
        gradients = [gradient for a in arrays if (gradient := self._gradient_of(a)) is not None]
        return gradients + [a for a in arrays if has_pointers(a.dtype)]

    def _has_used(self, a: array) -> bool:
        if (region := self._regions[a]).is_read or region.is_written:
            return True
        used = [each.array for each in self._regions.values() if each.is_read or each.is_written]
        return not a.size or bool(core.overlapping_pairs((a, *used), (0,)))

    def _reattach(self) -> None:
        reattach([*self._regions])

    def _seeds(self, loss: Any, grads: Mapping[Any, Any] | None) -> list[Seed]:
        found = []
        if loss is not None:
            self.loss = loss = self._as_array(loss, "`loss`")
            found.append(seeds.of_loss(loss))
            if not arithmetic.float_leaves(loss.dtype) or not self._accepts_loss(loss):
                raise GradientError("`loss` must be an array of floats with requires_grad=True")
        if grads is not None and not isinstance(grads, Mapping):
            raise TypeError(f"`grads` must be a dict from arrays to their gradients, not {type(grads).__name__}")
        for key, given in (grads or {}).items():
            found.append(seeds.of_result(self._as_array(key, "a key of `grads`"), given))
            self._give_gradient(found[-1].result)
        for seed in found:
            self._region(seed.result)
        return found

    def _accepts_loss(self, loss: array) -> bool:
        return loss.requires_grad

    def _give_gradient(self, a: array) -> None:
        a.requires_grad = True

    def _as_array(self, value: Any, what: str) -> array:
        if id(value) in self._tensors:
            return self._tensors[id(value)][1]
        if not isinstance(value, array):
            raise TypeError(
                f"{what} must be a Treadle array, or a tensor that required a gradient when it was recorded, "
                f"not {type(value).__name__}"
            )
        return value

    def _used_arrays(self) -> Iterable[array]:
        """Without those of the objects that were kept only because a launch's IDs could not be read at the time."""
        if not any(self._gradient_of(a) is not None for a in self._guesses):
            return self._regions
        used: set[array] = set()
        scanned: dict[array, list[Any]] = {}
        for record in self.launches:
            used.update(a for _, a in (*record.reads(), *record.writes()))
            if isinstance(record, LaunchRecord) and record.reach is not None:
                used |= record.reach.arrays.keys() - record.reach.guesses(scanned)
        return [a for a in self._regions if a in used or a not in self._guesses]

    @property
    def gradients(self) -> dict[Any, array]:
        """The gradient of each array on the tape that has one. Looking up a struct gives its `get_adjoint`."""
        named = [*((a, a) for a in self._used_arrays()), *self._tensors.values()]
        found = {key: gradient for key, a in named if (gradient := self._gradient_of(a)) is not None}
        return _Gradients(found, self.get_adjoint)

    def get_adjoint(self, a: Any) -> Any:
        """The gradient of a launch's argument: `.grad` for an array, and for a struct another that holds those."""
        if isinstance(a, Struct):
            adjoint = type(a)._from_bytes(bytes(a._size_))
            for name, field in a._fields_.items():
                if isinstance(value := getattr(a, name), Struct) or isinstance(field.type, ArrayType):
                    setattr(adjoint, name, self.get_adjoint(value))
            return adjoint
        if not isinstance(a, array) and id(a) not in self._tensors:
            return None
        return self._gradient_of(self._region(self._as_array(a, "`a`")).array)

    def zero(self) -> None:
        """Zero the gradient of every array on the tape."""
        with paused():
            self._leftovers.drop()
            self._reattach()
            for gradient in map(self._gradient_of, self._used_arrays()):
                if gradient is not None:
                    gradient.zero_()

    def reset(self) -> None:
        """Zero the gradients, and forget all records."""
        self.zero()
        self._clear()

    def visualize(
        self,
        filename: str | os.PathLike[str] | None = None,
        simplify_graph: bool = True,
        hide_readonly_arrays: bool = False,
        array_labels: Mapping[array, str] | None = None,
        choose_longest_node_name: bool = True,
        ignore_graph_scopes: bool = False,
        track_inputs: Sequence[array] | None = None,
        track_outputs: Sequence[array] | None = None,
        track_input_names: Sequence[str] | None = None,
        track_output_names: Sequence[str] | None = None,
        graph_direction: str = "LR",
    ) -> str:
        """Return the tape as a Graphviz diagram, and write it to `filename` if there is one.

        Args:
            simplify_graph: Draw a sequence of launches that repeats only once, with its count.
            hide_readonly_arrays: Leave out the arrays that nothing writes, unless they are tracked.
            array_labels: Names for arrays. Others are named after a parameter that took them.
            choose_longest_node_name: Take the longest such name, and not the first.
            ignore_graph_scopes: Do not draw scopes as boxes.
            track_inputs, track_outputs: Arrays to highlight.
            track_input_names, track_output_names: Their names.
            graph_direction: "LR", "RL", "TB" or "BT".
        """
        from treadle.tape.pictures import Picture, tracked  # few need it, and every import of Treadle would pay

        marked = tracked(track_inputs, track_input_names, "input") | tracked(
            track_outputs, track_output_names, "output"
        )
        picture = Picture(self.launches, marked, array_labels or {}, choose_longest_node_name, hide_readonly_arrays)
        text = picture.draw([] if ignore_graph_scopes else self.scopes, simplify_graph, graph_direction)
        if filename is not None:
            with open(filename, "w", encoding="utf-8") as file:
                file.write(text)
        return text


class _Gradients(dict[Any, Any]):
    def __init__(self, of_arrays: dict[Any, array], of_struct: Callable[[Struct], Any]) -> None:
        super().__init__(of_arrays)
        self._of_struct = of_struct

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, Struct):
            raise KeyError(key)
        return self._of_struct(key)


class _WithoutRunning(NamedTuple):
    tape: Tape

    def _launch(self, plan: Plan, call: Call) -> None:
        self.tape._launch(plan, call, runs=False)
