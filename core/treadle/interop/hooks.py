"""The hook specifications, and the objects that hooks return.

A plugin implements any of the hooks. Treadle keeps their answers, so no launch or conversion goes through pluggy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import pluggy
from numpy import ndarray

from treadle.runtime import loans, shared_gradients
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.tensor_rules import rules_of

if TYPE_CHECKING:
    from treadle.interop.ops.operator import Operator
    from treadle.interop.ops.specs import TensorSpec

PROJECT = "treadle"  # also the entry-point group

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True, kw_only=True)
class Converter:
    """How one library's tensors cross into Treadle and back.

    For a plugin named x, the first six fields are `from_x`, `to_x`, `dtype_from_x`, `dtype_to_x`, `device_from_x` and
    `device_to_x`. The others apply by every route that sees a tensor of the plugin's, such as `launch` and
    `from_dlpack`, so they should be cheap.
    """

    from_tensor: Callable[..., Any]
    to_tensor: Callable[..., Any]
    dtype_from: Callable[[Any], Any] | None = None
    dtype_to: Callable[[Any], Any] | None = None
    device_from: Callable[[Any], Device] | None = None
    device_to: Callable[[Any], Any] | None = None

    read_only: bool = False
    """The tensors are immutable, whatever their exports say."""

    prepare: Callable[[Any], Any] | None = None
    """Given a tensor, raises if its memory must not be shared. Otherwise returns the tensor, or an object that shares
    its memory and offers DLPack, the buffer protocol or the array interface."""

    materialise: Callable[[Any], Any] | None = None
    """Given a tensor that is only to be copied, returns one with the same values that `prepare` accepts."""

    check_conversion: Callable[[Any], Any] | None = None
    """Given a tensor that is to become a shared array in the user's hands, raises if that would lose something."""

    retain: Callable[[Any], Any] | None = None
    """Given a tensor whose memory is in use after the current call, by an array, a recorded launch, a queue or a graph,
    keeps the library from moving that memory. Returns an object that keeps it valid for as long as it is held, or None
    to leave that to the tensor's export."""

    on_write: Callable[[Any], Any] | None = None
    """Called with a tensor after Treadle has written to its memory."""

    version: Callable[[Any], int] | None = None
    """Gives a count that grows whenever the library changes the tensor in place. A tape that needs the old values then
    raises."""

    storage_range: Callable[[Any], tuple[int, int] | None] | None = None
    """Gives the addresses at which the memory of all tensors with the same `version` count begins and ends."""

    with_gradient: Callable[[Any, Any], array | None] | None = None
    """Given a tensor in a taped launch and its parameter's dtype, returns an array that shares its memory and its
    gradient, or None if it does not require one."""


class StreamBridge(Protocol):
    """Orders Treadle's work with a library's work on a device that has streams."""

    def current_stream(self, device: Device) -> int:
        """The driver's handle of the stream on which the library now queues work for `device`."""

    def stream_from(self, stream: Any) -> Any:
        """The library's stream as Treadle's. For a plugin named x, this is `stream_from_x`."""

    def stream_to(self, stream: Any) -> Any:
        """Treadle's stream as the library's. For a plugin named x, this is `stream_to_x`."""


class AutogradAdapter(Protocol):
    """Makes a library's differentiation aware of kernels."""

    def wrap(self, operator: "Operator") -> Callable[..., Sequence[Any]]:
        """A function from the operands of `operator` to its results that the library can differentiate."""

    def allocator(self, spec: "TensorSpec", device: Device) -> Callable[[], Any] | None:
        """A function that makes uninitialised, contiguous tensors for `Operator.run`. With None, `to_tensor` does."""


class BytecodeTracer(Protocol):
    """Steers a compiler of Python's bytecode, which may meet an op before any other hook has been called.

    Only `untraced` is required. The others are for a compiler whose graphs can hold an op, through `wrap_traced`.
    """

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, in a form that the compiler runs as it is."""

    def trace_instead(self, function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
        """Make the compiler trace `stand_in` where it meets a call of `function`."""

    def run_while_tracing(self, function: Callable[..., Any]) -> None:
        """Make the compiler call `function` at once, and take its result as a constant."""


def report_writes(a: array, tensor: Any, *, while_alive: Any = None) -> None:
    """Call the converter's `on_write(tensor)` after each write to the memory of `a`, for as long as `tensor` lives.

    `to_tensor` uses this for the tensors that it makes. They must support weak references.

    If the memory can outlive `tensor`, in views or saved for a backward pass, `while_alive` is an object that lives as
    long as the library uses the memory. `tensor` is then kept for that long, so it must be a stand-in that keeps
    neither that object nor `a` alive.
    """
    a._watch(tensor, while_alive)
    if isinstance(while_alive, ndarray) and (rules := rules_of(type(tensor))) and rules.version is not None:
        loans.hand_over(a, while_alive)


def follow_gradient(gradient: array, tensor: Any, current: Callable[[Any, array], array]) -> None:
    """Say that `gradient` shares the gradient buffer of `tensor`, which its library may drop or replace.

    While `tensor` lives, a tape calls `current(tensor, gradient)` before it uses that memory. The result shares the
    buffer that the tensor has from then on, with the same layout. It is `gradient` itself if that still does.
    """
    shared_gradients.follow(gradient, tensor, current)


@_hookspec(firstresult=True)
def treadle_owns(tensor_type: type) -> Any:
    """Return whether this is one of the library's tensor types. Every plugin is asked, so import nothing here."""


@_hookspec(firstresult=True)
def treadle_converter() -> Any:
    """Return the plugin's `Converter`. This is the place to import the library."""


@_hookspec(firstresult=True)
def treadle_stream_bridge() -> Any:
    """Return the plugin's `StreamBridge`."""


@_hookspec(firstresult=True)
def treadle_autograd_adapter() -> Any:
    """Return the plugin's `AutogradAdapter`."""


@_hookspec(firstresult=True)
def treadle_bytecode_tracer() -> Any:
    """Return the plugin's `BytecodeTracer`. Every plugin is asked when the first op is declared, so import nothing."""
