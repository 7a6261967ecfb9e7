"""Comparing adjoints with finite differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.autograd import plots
from treadle.autograd.jacobians import by_adjoints, by_differences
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

    The other arguments are those of the two functions.
    """
    subject = Subject(function, dim, inputs, outputs, device=device, max_blocks=max_blocks, block_dim=block_dim)
    limits, charts = (max_outputs_per_var, max_inputs_per_var), (plot_relative_error, plot_absolute_error)
    return _check(
        subject, input_output_mask, limits, eps, atol, rtol, charts, show_summary, raise_exception, restore_inputs
    )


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
    limits, charts = (max_outputs_per_var, max_inputs_per_var), (plot_relative_error, plot_absolute_error)
    passed = True
    for record in (records[::-1] if reverse_launches else records)[skip_to_launch_index:]:
        is_listed = record.name in (whitelist_kernels or [record.name]) and record.name not in (blacklist_kernels or ())
        if is_listed and (subject := _RecordedLaunch(record)).has_gradients:
            mask = (input_output_masks or {}).get(record.name)
            passed &= _check(subject, mask, limits, eps, atol, rtol, charts, show_summary, raise_exception, True)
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


def _check(
    subject: Subject,
    mask: Mask | None,
    limits: tuple[int, int],
    eps: float,
    atol: float,
    rtol: float,
    charts: tuple[bool, bool],
    shows_summary: bool,
    raises: bool,
    restores_inputs: bool,
) -> bool:
    computed = tuple(slice(limit if limit > 0 else None) for limit in limits)
    exact = {pair: m[computed] for pair, m in by_adjoints(subject, mask, limits[0], restores_inputs).items()}
    rough = {pair: m[computed] for pair, m in by_differences(subject, mask, limits[1], eps, restores_inputs).items()}
    errors = {pair: np.abs(exact[pair] - rough[pair]) for pair in exact if exact[pair].size}
    rows, failures = [_HEADINGS], []
    for pair, error in errors.items():
        excess = np.nan_to_num(error - atol - rtol * np.abs(rough[pair]), nan=np.inf)
        has_failed = excess.max() > 0
        worst = tuple(map(int, np.unravel_index((excess if has_failed else error).argmax(), error.shape)))
        source, target = subject.input_names[pair[0]], subject.output_name(pair[1])
        ours, theirs = f"{exact[pair][worst]:.6g}", f"{rough[pair][worst]:.6g}"
        rows.append((source, target, f"{error[worst]:.3e}", str(worst), ours, theirs, "FAIL" if has_failed else "pass"))
        if has_failed:
            failures.append(
                f"the derivative of scalar {worst[0]} of `{target}` by scalar {worst[1]} of `{source}` is {ours}, "
                f"but finite differences give {theirs}"
            )
    if shows_summary:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print(f"Gradient check of {subject.name}: {'FAILED' if failures else 'passed'}")
        print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    relative = {pair: error / np.maximum(np.abs(rough[pair]), atol or eps) for pair, error in errors.items()}
    for is_wanted, matrices, kind in zip(charts, (relative, errors), ("Relative", "Absolute"), strict=True):
        if is_wanted:
            plots.draw(matrices, subject.input_names, subject.output_name, f"{kind} error of {subject.name}")
    if failures and raises:
        raise ValueError(f"the gradient check of `{subject.name}` failed: {'; '.join(failures)}")
    return not failures
