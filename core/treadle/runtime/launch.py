"""`launch`."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from treadle._native import core
from treadle.frontend.kernel import Kernel
from treadle.runtime import fast_paths, recording
from treadle.runtime.arguments import block_limits, listed, with_defaults
from treadle.runtime.command import Launch
from treadle.runtime.device import CPU, KNOWN_DEVICES, DeviceLike, get_device
from treadle.runtime.plan import Plan, instance_for, plan_of
from treadle.runtime.streams import Stream, stream_on
from treadle.runtime.tensor_values import TensorValue, with_tensor_values

core.configure_launch(Kernel, Plan, CPU, KNOWN_DEVICES, TensorValue)


@fast_paths.behind(core.fast_launch)
def launch(
    kernel: Kernel,
    dim: int | Sequence[int],
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    adj_inputs: Sequence[Any] = (),
    adj_outputs: Sequence[Any] = (),
    device: DeviceLike = None,
    stream: Stream | None = None,
    adjoint: bool = False,
    record_tape: bool = True,
    record_cmd: bool = False,
    max_blocks: int = 0,
    block_dim: int | None = None,
) -> Any:
    """Run `kernel` once for each thread of a grid.

    On the CPU's default stream it returns when all have finished. On any other stream it returns once the launch is
    queued, and faults and prints arrive at the next synchronisation.

    Args:
        kernel: A function decorated with `@kernel`. Its first launch compiles it.
        dim: The number of threads, or one number for each of up to four axes.
        inputs: The leading arguments. An array argument may be any framework's tensor; it is never copied.
        outputs: The remaining arguments. Those that are left out take their defaults.
        adj_inputs, adj_outputs: With `adjoint`, the gradient of each argument. None means its `.grad`, if it has one.
        device: Where to run. None means the stream's device, else the arrays', else the default device.
        stream: The stream to queue on. None means the device's current stream.
        adjoint: Run the kernel's adjoint instead. The arrays must hold what they held before the forward launch, except
            that those which the kernel stores to and reads back hold what it left.
        record_tape: False hides the launch from the tape that is recording.
        record_cmd: Return a `Launch` to run later, and run nothing now.
        max_blocks: On CUDA, the most blocks, whose threads then stride over the grid. Zero or less chooses.
        block_dim: On CUDA, the threads of a block, rounded up to whole warps. None chooses.
    """
    if not isinstance(kernel, Kernel):
        name = f"`{kernel.__name__}`" if isinstance(kernel, FunctionType) else repr(kernel)
        raise TypeError(f"launch takes a function decorated with @kernel, and {name} is not one")
    if stream is not None:
        device = stream_on(device, stream).device
    elif device is not None:
        device = get_device(device)
    ordinal = None if device is None else device.ordinal
    limits = (0, 0) if max_blocks == 0 and block_dim is None else block_limits(kernel, max_blocks, block_dim)

    given = listed(kernel, "inputs", inputs)
    values = with_defaults(kernel, given + listed(kernel, "outputs", outputs))
    if TensorValue in map(type, values):
        kernel, values = with_tensor_values(kernel, values)
    elif kernel.is_generic:
        kernel, values = instance_for(kernel, values)
    if not record_cmd and not adjoint:
        if record_tape or recording.current_tape() is None:
            return plan_of(kernel).launch(dim, values, ordinal, stream, *limits)
        with recording.paused():
            return plan_of(kernel).launch(dim, values, ordinal, stream, *limits)
    command = Launch(kernel, device, max_blocks=max_blocks, block_dim=block_dim, adjoint=adjoint)
    command._is_recorded = record_tape
    command.set_dim(dim)
    command.set_params(values)
    if adjoint:
        for index, gradient in _gradients(kernel, len(given), adj_inputs, adj_outputs):
            command.set_param_at_index(index, gradient, adjoint=True)
    plan_of(kernel).place(ordinal, command._arguments)
    return command if record_cmd else command.launch(stream)


def _gradients(kernel: Kernel, input_count: int, adj_inputs: Any, adj_outputs: Any) -> list[tuple[int, Any]]:
    leading, rest = listed(kernel, "adj_inputs", adj_inputs), listed(kernel, "adj_outputs", adj_outputs)
    given = leading + [None] * (input_count - len(leading)) + rest
    if len(given) > len(kernel.parameters):
        raise TypeError(f"kernel `{kernel.key}` has {len(kernel.parameters)} parameters, but got {len(given)} adjoints")
    return list(enumerate(given))
