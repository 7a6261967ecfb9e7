"""`launch`."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from treadle._native import core
from treadle.frontend.kernel import Kernel
from treadle.runtime.arguments import listed, with_defaults
from treadle.runtime.command import Launch, refuse_adjoint, refuse_stream
from treadle.runtime.device import CPU, DeviceLike, get_device
from treadle.runtime.plan import Plan, instance_for, plan_of

MAX_BLOCK_DIM = 1024

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _behind_fast_path(general: _Function) -> _Function:
    """A native function with the signature and docstring of `general`, to which it passes all but plain launches."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(general).parameters.values()]
    doc = f"{general.__name__}{inspect.Signature(parameters)}\n--\n\n{inspect.getdoc(general)}"
    return core.make_launch(general, doc, __name__, Kernel, Plan, CPU)


@_behind_fast_path
def launch(
    kernel: Kernel,
    dim: int | Sequence[int],
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    adj_inputs: Sequence[Any] = (),
    adj_outputs: Sequence[Any] = (),
    device: DeviceLike = None,
    stream: None = None,
    adjoint: bool = False,
    record_tape: bool = True,
    record_cmd: bool = False,
    max_blocks: int = 0,
    block_dim: int | None = None,
) -> Any:
    """Run `kernel` once for each thread of a grid, and return when all have finished.

    Args:
        kernel: A function decorated with `@kernel`. Its first launch compiles it.
        dim: The number of threads, or one number for each of up to four axes.
        inputs: The leading arguments. An array argument may be any framework's tensor; it is never copied.
        outputs: The remaining arguments. Those that are left out take their defaults.
        adj_inputs, adj_outputs, stream, adjoint: Refused unless they keep their defaults.
        device: Where to run. None means the arrays' device.
        record_tape: Has no effect, as there is no tape.
        record_cmd: Return a `Launch` to run later, and run nothing now.
        max_blocks, block_dim: Checked, but have no effect on the CPU.
    """
    if not isinstance(kernel, Kernel):
        name = getattr(kernel, "__name__", None) or repr(kernel)
        raise TypeError(f"launch takes a function decorated with @kernel, and `{name}` is not one")
    refuse_adjoint(adjoint or adj_inputs or adj_outputs)
    refuse_stream(stream)
    device = get_device(device)
    if max_blocks != 0 or block_dim is not None:
        _check_blocks(kernel, max_blocks, block_dim)

    values = with_defaults(kernel, listed(kernel, "inputs", inputs) + listed(kernel, "outputs", outputs))
    if kernel.is_generic:
        kernel, values = instance_for(kernel, values)
    if not record_cmd:
        return plan_of(kernel).launch(dim, values)
    command = Launch(kernel, device)
    command.set_dim(dim)
    command.set_params(values)
    return command


def _check_blocks(kernel: Kernel, max_blocks: Any, block_dim: Any) -> None:
    # Zero or less asks for the default of each.
    for name, value in ("max_blocks", max_blocks), ("block_dim", 0 if block_dim is None else block_dim):
        if not hasattr(value, "__index__"):
            raise TypeError(f"`{name}` of kernel `{kernel.key}` must be an integer, not {type(value).__name__}")
    if block_dim is not None and operator.index(block_dim) > MAX_BLOCK_DIM:
        raise ValueError(f"`block_dim` of kernel `{kernel.key}` must be at most {MAX_BLOCK_DIM}, not {block_dim}")
