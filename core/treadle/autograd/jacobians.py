"""Whole Jacobians, by reverse mode and by finite differences.

The one for a pair has a row for each scalar of the output, a column for each element of the input, and the input's
dtype. Entries that were not computed are NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.autograd import plots
from treadle.autograd.subjects import Differentiable, Mask, Subject
from treadle.runtime.array import array
from treadle.runtime.device import DeviceLike
from treadle.tape import ShadowTape

Pair = tuple[int, int]
Matrices = dict[Pair, np.ndarray]  # of float64, with a column for each scalar of the input


def jacobian(
    function: Differentiable,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_outputs_per_var: int = -1,
    plot_jacobians: bool = False,
    metadata: Any = None,
    restore_inputs: bool = True,
) -> dict[Pair, array]:
    """Return the Jacobian for each pair (input, output) of arrays with `requires_grad`, by one backward pass a row.

    The arguments and their gradients are left as they were.

    Args:
        function: A kernel whose inputs come before its outputs, or a function of `inputs` that returns arrays.
        dim, outputs, device, max_blocks, block_dim: For a kernel, as `launch` takes them.
        input_output_mask: The pairs to compute, by position or name. None means all.
        max_outputs_per_var: If positive, the most rows of each Jacobian to compute.
        plot_jacobians: Also show them with `jacobian_plot`.
        metadata: Has no effect, as names come from the function.
        restore_inputs: False keeps the changes that a Python function makes to its inputs.
    """
    subject = Subject(function, dim, inputs, outputs, device=device, max_blocks=max_blocks, block_dim=block_dim)
    return _published(
        subject, by_adjoints(subject, input_output_mask, max_outputs_per_var, restore_inputs), plot_jacobians
    )


def jacobian_fd(
    function: Differentiable,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask | None = None,
    device: DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    eps: float = 1e-4,
    plot_jacobians: bool = False,
    metadata: Any = None,
    restore_inputs: bool = True,
) -> dict[Pair, array]:
    """Like `jacobian`, but by central differences of step `eps`, for at most `max_inputs_per_var` scalars each."""
    subject = Subject(function, dim, inputs, outputs, device=device, max_blocks=max_blocks, block_dim=block_dim)
    matrices = by_differences(subject, input_output_mask, max_inputs_per_var, eps, restore_inputs)
    return _published(subject, matrices, plot_jacobians)


def by_adjoints(subject: Subject, mask: Mask | None, max_rows: int, restores_inputs: bool) -> Matrices:
    with subject.repeatable(restores_inputs):
        tape = ShadowTape()
        for a in subject.inputs:
            if isinstance(a, array) and a.requires_grad:
                tape.watch(a)
        with tape:
            results = subject.evaluate()
        matrices = _unknown(subject, results, mask)
        for target in dict.fromkeys(target for _, target in matrices):
            result = results[target]
            for row in _leading(_flat(result).size, max_rows):
                seed = np.zeros_like(result._values(), order="C")
                seed.flat[row] = 1
                tape.zero()
                tape.backward(grads={result: array(seed, result.dtype, result.shape, device=result.device)})
                for source in (source for source, each in matrices if each == target):
                    matrices[source, target][row] = _flat(tape.gradient(subject.inputs[source]))
    return matrices


def by_differences(
    subject: Subject, mask: Mask | None, max_columns: int, eps: float, restores_inputs: bool
) -> Matrices:
    if not eps > 0:
        raise ValueError(f"`eps` must be positive, not {eps!r}")
    with subject.repeatable(restores_inputs) as restore:
        matrices = _unknown(subject, subject.evaluate(), mask)

        def moved(source: int, column: int, step: float) -> tuple[float, dict[int, np.ndarray]]:
            """The value that the scalar really got, and the results."""
            restore()
            a = subject.inputs[source]
            original = np.array(a._values(), order="C")
            values = original.copy()
            values.flat[column] += step
            a.assign(values)
            results = subject.evaluate()
            found = {target: _flat(results[target]) for each, target in matrices if each == source}
            a.assign(original)
            return float(values.flat[column]), found

        for source in dict.fromkeys(source for source, _ in matrices):
            for column in _leading(_flat(subject.inputs[source]).size, max_columns):
                (low, below), (high, above) = moved(source, column, -eps), moved(source, column, eps)
                if low == high:
                    raise ValueError(
                        f"eps={eps} is lost in rounding when added to {low} in `{subject.input_names[source]}`"
                    )
                for target in above:
                    matrices[source, target][:, column] = (above[target] - below[target]) / (high - low)
    return matrices


def _unknown(subject: Subject, results: Sequence[Any], mask: Mask | None) -> Matrices:
    return {
        (source, target): np.full((_flat(results[target]).size, _flat(subject.inputs[source]).size), np.nan)
        for source, target in subject.pairs(results, mask)
    }


def _leading(count: int, limit: int) -> range:
    return range(min(count, limit) if limit > 0 else count)


def _flat(a: array) -> np.ndarray:
    return a._values().astype(np.float64).ravel()


def _published(subject: Subject, matrices: Matrices, plots_them: bool) -> dict[Pair, array]:
    if plots_them:
        plots.draw(matrices, subject.input_names, subject.output_name, f"Jacobian of {subject.name}")
    jacobians = {}
    for pair, matrix in matrices.items():
        a = subject.inputs[pair[0]]
        shape = (len(matrix), a.size)
        jacobians[pair] = array(matrix.reshape(*shape, *a.dtype._shape_), a.dtype, shape, device=a.device)
    return jacobians
