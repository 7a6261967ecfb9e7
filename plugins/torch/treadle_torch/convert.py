"""torch tensors as Treadle arrays, and back."""

import os
import threading
import warnings
from typing import Any, cast

import torch
from torch._C import _from_dlpack as _from_capsule

import treadle as tr
from treadle import array, from_dlpack, to_dlpack
from treadle.interop import Converter, follow_gradient, report_writes
from treadle_torch.storage import retain, version_counter_of

_FROM_TORCH = {
    torch.bool: tr.bool,
    torch.int8: tr.int8,
    torch.int16: tr.int16,
    torch.int32: tr.int32,
    torch.int64: tr.int64,
    torch.uint8: tr.uint8,
    torch.uint16: tr.uint16,
    torch.uint32: tr.uint32,
    torch.uint64: tr.uint64,
    torch.float16: tr.float16,
    torch.bfloat16: tr.bfloat16,
    torch.float32: tr.float32,
    torch.float64: tr.float64,
}
_SIGNED_STAND_INS = {tr.uint16: torch.int16, tr.uint32: torch.int32, tr.uint64: torch.int64}
_EXACT = {ours: theirs for theirs, ours in _FROM_TORCH.items()}
_TO_TORCH = _EXACT | _SIGNED_STAND_INS

_CPU = tr.get_device("cpu")
_gradient_lock = threading.RLock()
os.register_at_fork(after_in_child=_gradient_lock._at_fork_reinit)  # type: ignore[attr-defined]


def from_torch(
    t: torch.Tensor,
    dtype: Any = None,
    requires_grad: bool | None = None,
    grad: Any = None,
    return_ctype: bool = False,
    retain_grad: bool = False,
    *,
    copy: bool = False,
) -> Any:
    """Return an array that shares the tensor's memory, or a contiguous copy with `copy=True`.

    `dtype` folds trailing axes into vectors or matrices, or views integers with the other signedness or as handles.
    With `requires_grad`, which defaults to the tensor's, the array's gradient shares `t.grad`, which is made if need
    be. `grad`, a tensor or an array, is shared instead if it is given. `return_ctype` gives a descriptor for `launch`.
    A copy has a copy of the gradient.
    """
    if not isinstance(t, torch.Tensor):
        raise TypeError(f"from_torch takes a torch.Tensor, not {type(t).__name__}")
    tracked = t.requires_grad
    data = t.detach() if tracked else t  # which shares the version counter
    a = _copied(data, dtype) if copy else from_dlpack(data, dtype)
    if grad is not None:
        a.grad = from_dlpack(grad.detach(), a.dtype) if isinstance(grad, torch.Tensor) else grad
    elif tracked if requires_grad is None else requires_grad:
        if not copy:
            _share_gradient(t, data, a)
            follow_gradient(cast(array, a.grad), t, _current_gradient)
        elif (current := _gradient_of(t)) is not None:
            a.grad = _copied(current.detach().to_dense(), a.dtype)
        else:
            a.requires_grad = True
    if retain_grad:
        a.retain_grad = True
    return a.__ctype__() if return_ctype else a


def _copied(t: torch.Tensor, dtype: Any) -> array:
    return from_dlpack(t.clone(memory_format=torch.contiguous_format), dtype)


def _share_gradient(t: torch.Tensor, data: torch.Tensor, a: array) -> None:
    """Make `t.grad` and `a.grad` one buffer with the strides of `data`, which is what kernels index it by."""
    if not _shares_present_gradient(t, data, a):
        with _gradient_lock:  # or one thread's new buffer could replace the one that another is adding to
            if not _shares_present_gradient(t, data, a):
                _share_new_gradient(t, data, a)


def _shares_present_gradient(t: torch.Tensor, data: torch.Tensor, a: array) -> bool:
    current = _gradient_of(t)
    if current is None or current.layout != torch.strided or current.stride() != data.stride():
        return False
    a.grad = from_dlpack(current.detach(), a.dtype)
    return True


def _share_new_gradient(t: torch.Tensor, data: torch.Tensor, a: array) -> None:
    current = _gradient_of(t)
    buffer = torch.empty_strided(data.shape, data.stride(), dtype=data.dtype, device=data.device)
    a.grad = from_dlpack(buffer, a.dtype)
    buffer.zero_()
    if current is not None:
        buffer.copy_(current.to_dense())
    if buffer.is_cuda:  # converting waits for the work queued so far
        a.grad = from_dlpack(buffer, a.dtype)
    t.grad = buffer


def _current_gradient(t: torch.Tensor, gradient: array) -> array:
    if _is_shared(t, gradient):
        return gradient
    a = from_dlpack(t.detach(), gradient.dtype)
    _share_gradient(t, t.detach(), a)
    return cast(array, a.grad)


def _restored_gradient(t: torch.Tensor, gradient: array) -> array:
    """Treadle's own buffer takes the place of the one that `t` has now, since other arrays may be views of it."""
    with _gradient_lock:
        if not _is_shared(t, gradient):
            current, ours = _gradient_of(t), to_torch(gradient, False)
            t.grad = ours.zero_() if current is None else ours.copy_(current.detach().to_dense())
    return gradient


def _is_shared(t: torch.Tensor, gradient: array) -> bool:
    current = _gradient_of(t)
    return current is not None and current.layout == torch.strided and current.data_ptr() == (gradient.ptr or 0)


def _gradient_of(t: torch.Tensor) -> torch.Tensor | None:
    if t.is_leaf:
        return t.grad
    # torch warns that its own backward pass will not fill it. Two threads in this block would leave the filter on.
    with _gradient_lock, warnings.catch_warnings(action="ignore"):
        return t.grad


def to_torch(a: array, requires_grad: bool | None = None, *, copy: bool = False) -> torch.Tensor:
    """Return a tensor that shares the array's memory, or a contiguous copy with `copy=True`.

    With `requires_grad`, which defaults to the array's, the tensor's `.grad` shares the array's gradient.
    torch has no read-only tensors, so it can write to memory that Treadle would not.
    """
    if not isinstance(a, array):
        raise TypeError(f"to_torch takes a Treadle array, not {type(a).__name__}")
    # Only the export holds this array, so it lives just as long as torch uses the memory.
    data = tr.clone(a, requires_grad=False) if copy else from_dlpack(a, a.dtype)
    # A capsule is quicker, but only an array can be told torch's stream.
    t = _from_capsule(to_dlpack(data)) if data.device is _CPU else torch.from_dlpack(data)
    if not copy:
        report_writes(a, version_counter_of(t), while_alive=data)
    grad = a.grad
    if (grad is not None and t.is_floating_point()) if requires_grad is None else requires_grad:
        t.requires_grad = True
        if grad is not None:
            t.grad = to_torch(grad, False, copy=copy)
            if not copy:
                follow_gradient(grad, t, _restored_gradient)
    return t


def dtype_from_torch(torch_dtype: torch.dtype) -> Any:
    """Return the scalar dtype that matches a torch dtype."""
    if torch_dtype not in _FROM_TORCH:
        raise TypeError(f"{torch_dtype!r} has no Treadle dtype")
    return _FROM_TORCH[torch_dtype]


def dtype_to_torch(warp_dtype: Any) -> torch.dtype:
    """Return the torch dtype to store a scalar dtype in: a signed one for the unsigned that torch can barely use."""
    return _TO_TORCH[tr.dtype_from_numpy(tr.dtype_to_numpy(warp_dtype))]


def exact_dtype(scalar: Any) -> torch.dtype:
    """That of the tensors that `to_torch` makes."""
    return _EXACT[scalar]


def device_from_torch(torch_device: torch.device | str) -> tr.Device:
    """Return the Treadle device that matches a torch device."""
    device = torch.device(torch_device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return tr.get_device("cpu" if device.type == "cpu" else str(device))


def device_to_torch(warp_device: tr.DeviceLike) -> str:
    """Return torch's name for a Treadle device."""
    return str(tr.get_device(warp_device))


def _prepare(t: torch.Tensor) -> torch.Tensor:
    if t.is_neg():
        raise BufferError("the tensor is a lazily negated view, whose memory has the wrong sign; use `resolve_neg()`")
    return t


def _check_conversion(t: torch.Tensor) -> None:
    if t.requires_grad:
        raise BufferError("the tensor requires a gradient, which would be lost; use `from_torch`, or `detach()` it")


def _storage_range(t: torch.Tensor) -> tuple[int, int] | None:
    storage = t.untyped_storage()
    return (storage.data_ptr(), storage.data_ptr() + size) if (size := storage.nbytes()) else None


def _with_gradient(t: torch.Tensor, dtype: Any) -> array | None:
    if not t.requires_grad:
        return None
    # In the `forward` of a `Function`, torch is not recording, and its author passes the gradient on.
    if not t.is_leaf and torch.is_grad_enabled():
        message = (
            "a tape's gradient stops at this tensor, because torch computed it from others; call the kernel through "
            "`treadle.op` to reach those, or convert the tensor with `from_torch` if it is the one that you want"
        )
        warnings.warn(message, stacklevel=2)
    return from_torch(t, dtype)


CONVERTER = Converter(
    from_tensor=from_torch,
    to_tensor=to_torch,
    dtype_from=dtype_from_torch,
    dtype_to=dtype_to_torch,
    device_from=device_from_torch,
    device_to=device_to_torch,
    prepare=_prepare,
    materialise=torch.Tensor.resolve_neg,
    check_conversion=_check_conversion,
    retain=retain,
    on_write=torch.autograd.graph.increment_version,
    version=lambda t: 0 if t.is_inference() else t._version,
    storage_range=_storage_range,
    with_gradient=_with_gradient,
)
