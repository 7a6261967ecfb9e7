"""Jacobians as pictures. matplotlib is imported only when one is drawn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.autograd.subjects import Differentiable, labels_of
from treadle.runtime.array import array


def jacobian_plot(
    jacobians: Mapping[tuple[int, int], array],
    kernel: Differentiable,
    inputs: Sequence[Any] | None = None,
    show_plot: bool = True,
    show_colorbar: bool = True,
    scale_colors_per_submatrix: bool = False,
    title: str | None = None,
    colormap: str = "coolwarm",
    log_scale: bool = False,
) -> Any:
    """Draw the results of `jacobian` or `jacobian_fd` side by side, and return the matplotlib figure.

    Args:
        kernel, inputs: The kernel or function and its inputs, which name the blocks.
        show_plot: Call `matplotlib.pyplot.show`.
        scale_colors_per_submatrix: Give each block its own range of colours.
        log_scale: Draw the base-10 logarithm of each magnitude.
    """
    if inputs is None:
        raise ValueError("`inputs` is needed to tell the names of the inputs from those of the outputs")
    sources, targets = labels_of(kernel, len(inputs))
    matrices = {pair: a._values().astype(np.float64).reshape(len(a), -1) for pair, a in jacobians.items() if a.size}
    if log_scale:
        matrices = {pair: np.ma.log10(np.abs(matrix)).filled(np.nan) for pair, matrix in matrices.items()}
    title = f"Jacobian of {getattr(kernel, '__name__', 'a function')}" if title is None else title

    def target_name(number: int) -> str:
        return targets[number] if number < len(targets) else f"output_{number}"

    return draw(matrices, sources, target_name, title, show_plot, show_colorbar, scale_colors_per_submatrix, colormap)


def draw(
    matrices: Mapping[tuple[int, int], np.ndarray],
    input_names: Sequence[str],
    output_name: Callable[[int], str],
    title: str,
    shows: bool = True,
    has_colorbar: bool = True,
    scales_each: bool = False,
    colormap: str = "coolwarm",
) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib; install it with `pip install treadle[plot]`") from error
    if not matrices:
        raise ValueError("there is no Jacobian to plot")
    sources, targets = (sorted(set(side)) for side in zip(*matrices, strict=True))
    figure, grid = pyplot.subplots(len(targets), len(sources), squeeze=False, layout="constrained")
    figure.suptitle(title, parse_math=False)
    everything = np.concatenate([matrix.ravel() for matrix in matrices.values()])
    for (row, column), axes in np.ndenumerate(grid):
        if (matrix := matrices.get((sources[column], targets[row]))) is None:
            axes.set_axis_off()
            continue
        scale = matrix if scales_each else everything
        finite = scale[np.isfinite(scale)]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        image = axes.imshow(matrix, cmap=colormap, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
        axes.set(xlabel=input_names[sources[column]], ylabel=output_name(targets[row]))
        axes.locator_params(integer=True)
        if has_colorbar and scales_each:
            figure.colorbar(image, ax=axes)
    if has_colorbar and not scales_each:
        figure.colorbar(image, ax=grid)
    if shows:
        pyplot.show()
    return figure
