"""Comparing adjoints with finite differences."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.autograd import plots
from treadle.autograd.jacobians import Pair, by_adjoints, by_differences
from treadle.autograd.subjects import Differentiable, Mask, Subject
from treadle.runtime.device import DeviceLike
from treadle.runtime.plan import plan_of
from treadle.tape import Tape
from treadle.tape.launches import LaunchRecord

_HEADINGS = ("Input", "Output", "Largest error", "At", "Adjoint", "Differences", "Result")


def gradcheck(
    function: Differentiable,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    restore_inputs: bool = True,
) -> bool:
    """Return whether `jacobian` is within `atol + rtol * abs(fd)` of `jacobian_fd` everywhere, and has no NaN.

    Args:
        raise_exception: Raise ValueError if not, naming the worst entry.
        plot_relative_error, plot_absolute_error: Show the errors with matplotlib.
        show_summary: Print a table with the worst entry for each pair of arrays.

    The other arguments are those of the two functions. Unlike those, it also covers the arrays in struct arguments.
    """
    subject = Subject(function, dim, inputs, outputs, device=device, max_blocks=max_blocks, block_dim=block_dim)
    subject.include_fields()
    check = _Check(eps, atol, rtol, max_inputs_per_var, max_outputs_per_var, restore_inputs)
    report = _Report(show_summary, plot_relative_error, plot_absolute_error, raise_exception)
    return report.give(subject, check.compare(subject, input_output_mask))


def gradcheck_tape(
    tape: Tape,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_masks: Mapping[str, Mask] | None = None,
    blacklist_kernels: Sequence[str] | None = None,
    whitelist_kernels: Sequence[str] | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    reverse_launches: bool = False,
    skip_to_launch_index: int = 0,
) -> bool:
    """Apply `gradcheck` to each launch on a tape that reads and writes arrays with gradients, at their present values.

    A launch's outputs are the arrays that it writes, in order.

    Args:
        input_output_masks: A mask for each kernel's key.
        blacklist_kernels, whitelist_kernels: The keys of the kernels to leave out, or of the only ones to check.
        reverse_launches: Start with the last launch.
        skip_to_launch_index: Leave out this many launches, in that order.
    """
    records = [record for record in tape.launches if isinstance(record, LaunchRecord)]
    check = _Check(eps, atol, rtol, max_inputs_per_var, max_outputs_per_var, restores_inputs=True)
    report = _Report(show_summary, plot_relative_error, plot_absolute_error, raise_exception)
    passed = True
    for record in (records[::-1] if reverse_launches else records)[skip_to_launch_index:]:
        is_listed = record.name in (whitelist_kernels or [record.name]) and record.name not in (blacklist_kernels or ())
        if is_listed and (subject := _RecordedLaunch(record)).has_gradients:
            mask = (input_output_masks or {}).get(record.name)
            passed &= report.give(subject, check.compare(subject, mask))
    return passed


class _RecordedLaunch(Subject):
    """Its inputs are the arrays that it reads, numbered as its parameters are, and then those in structs."""

    def __init__(self, record: LaunchRecord) -> None:
        kernel, reads, writes = record.use.kernel, dict(record.reads()), dict(record.writes())
        names = [*dict.fromkeys([*(parameter.name for parameter in kernel.parameters), *reads])]
        super().__init__(kernel, record.call.extent, [reads.get(name) for name in names], [*writes.values()] or [None])
        self.input_names, self._output_names, self._call = names, [*writes], record.call
        self._plan = plan_of(kernel)
        self.has_gradients = all(any(map(self.is_checked, side.values())) for side in (reads, writes))

    def evaluate(self) -> list[Any]:
        self._call.launch(self._plan, self._call.values, None)
        return self.outputs


class _Comparison(NamedTuple):
    """Of the two Jacobians for one pair of arrays."""

    by_adjoints: np.ndarray
    by_differences: np.ndarray
    error: np.ndarray
    relative_error: np.ndarray
    worst: tuple[int, ...]
    has_failed: bool


class _Check(NamedTuple):
    eps: float
    atol: float
    rtol: float
    max_columns: int
    max_rows: int
    restores_inputs: bool

    def compare(self, subject: Subject, mask: Mask | None) -> dict[Pair, _Comparison]:
        computed = tuple(slice(limit if limit > 0 else None) for limit in (self.max_rows, self.max_columns))
        exact = by_adjoints(subject, mask, self.max_rows, self.restores_inputs)
        rough = by_differences(subject, mask, self.max_columns, self.eps, self.restores_inputs)
        pairs = [pair for pair in exact if exact[pair].size]
        return {pair: self._compare_matrices(exact[pair][computed], rough[pair][computed]) for pair in pairs}

    def _compare_matrices(self, exact: np.ndarray, rough: np.ndarray) -> _Comparison:
        error = np.abs(exact - rough)
        excess = np.nan_to_num(error - self.atol - self.rtol * np.abs(rough), nan=np.inf)
        has_failed = bool(excess.max() > 0)
        worst = tuple(map(int, np.unravel_index((excess if has_failed else error).argmax(), error.shape)))
        relative_error = error / np.maximum(np.abs(rough), self.atol or self.eps)
        return _Comparison(exact, rough, error, relative_error, worst, has_failed)


class _Report(NamedTuple):
    shows_summary: bool
    plots_relative_error: bool
    plots_absolute_error: bool
    raises: bool

    def give(self, subject: Subject, comparisons: dict[Pair, _Comparison]) -> bool:
        """Return whether all passed."""
        rows, failures = [_HEADINGS], []
        for (source, target), each in comparisons.items():
            names, worst = (subject.input_names[source], subject.output_name(target)), each.worst
            exact, rough = f"{each.by_adjoints[worst]:.6g}", f"{each.by_differences[worst]:.6g}"
            verdict = "FAIL" if each.has_failed else "pass"
            rows.append((*names, f"{each.error[worst]:.3e}", str(worst), exact, rough, verdict))
            if each.has_failed:
                failures.append(
                    f"the derivative of scalar {worst[0]} of `{names[1]}` by scalar {worst[1]} of `{names[0]}` is "
                    f"{exact}, but finite differences give {rough}"
                )
        if self.shows_summary:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            print(f"Gradient check of {subject.name}: {'FAILED' if failures else 'passed'}")
            print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
        if self.plots_relative_error:
            _plot(subject, "Relative", {pair: each.relative_error for pair, each in comparisons.items()})
        if self.plots_absolute_error:
            _plot(subject, "Absolute", {pair: each.error for pair, each in comparisons.items()})
        if failures and self.raises:
            raise ValueError(f"the gradient check of `{subject.name}` failed: {'; '.join(failures)}")
        return not failures


def _plot(subject: Subject, kind: str, errors: dict[Pair, np.ndarray]) -> None:
    plots.draw(errors, subject.input_names, subject.output_name, f"{kind} error of {subject.name}")
