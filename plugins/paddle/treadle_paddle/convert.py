"""Paddle tensors as Treadle arrays, and back."""

import warnings
import weakref
from typing import Any, cast

import numpy as np
import paddle

import treadle as tr
from treadle.interop import Converter, follow_gradient, report_writes

_FROM_PADDLE = {
    paddle.bool: tr.bool,
    paddle.int8: tr.int8,
    paddle.int16: tr.int16,
    paddle.int32: tr.int32,
    paddle.int64: tr.int64,
    paddle.uint8: tr.uint8,
    paddle.uint16: tr.uint16,
    paddle.uint32: tr.uint32,
    paddle.uint64: tr.uint64,
    paddle.float16: tr.float16,
    paddle.bfloat16: tr.bfloat16,
    paddle.float32: tr.float32,
    paddle.float64: tr.float64,
}
_EXACT = {ours: theirs for theirs, ours in _FROM_PADDLE.items()}
_SIGNED_STAND_INS = {tr.uint16: paddle.int16, tr.uint32: paddle.int32, tr.uint64: paddle.int64}
# The dtypes that Paddle takes from NumPy only in disguise. It reads uint16 as bfloat16.
_DISGUISES = {
    np.dtype(tr.dtype_to_numpy(dtype)): disguise
    for dtype, disguise in [
        (tr.bfloat16, np.uint16),
        (tr.uint16, np.int16),
        (tr.uint32, np.int32),
        (tr.uint64, np.int64),
    ]
}
_UNVIEWABLE = (paddle.uint16, paddle.uint32, paddle.uint64)  # nor can a backward pass use them
_CPU = paddle.CPUPlace()
_imports: weakref.WeakValueDictionary[tuple[Any, ...], paddle.Tensor] = weakref.WeakValueDictionary()


def from_paddle(
    t: paddle.Tensor,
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
    be; Paddle lets only leaves have one, so for other tensors the array has its own. `grad`, a tensor or an array, is
    shared instead if it is given. `return_ctype` gives a descriptor for `launch`. A copy has a copy of the gradient.
    """
    if not isinstance(t, paddle.Tensor):
        raise TypeError(f"from_paddle takes a paddle.Tensor, not {type(t).__name__}")
    tracked = not t.stop_gradient
    data = t.detach() if tracked else t  # which shares the version counter
    a = tr.from_dlpack(data.contiguous(), dtype, copy=True) if copy else tr.from_dlpack(data, dtype)
    if grad is not None:
        a.grad = tr.from_dlpack(grad.detach(), a.dtype) if isinstance(grad, paddle.Tensor) else grad
    elif tracked if requires_grad is None else requires_grad:
        (_copy_gradient if copy else _share_gradient)(t, a)
        if not copy and t.is_leaf:
            follow_gradient(cast(tr.array, a.grad), t, _current_gradient)
    if retain_grad:
        a.retain_grad = True
    return a.__ctype__() if return_ctype else a


def _copy_gradient(t: paddle.Tensor, a: tr.array) -> None:
    if t.is_leaf and (current := t.grad) is not None:
        a.grad = tr.from_dlpack(current.detach().contiguous(), a.dtype, copy=True)
    else:
        a.requires_grad = True


def _share_gradient(t: paddle.Tensor, a: tr.array) -> None:
    if not t.is_leaf:
        a.requires_grad = True
        return
    _check_gradient_layout(a)
    current = t.grad
    buffer = paddle.zeros_like(t) if current is None else current.detach().contiguous()
    a.grad = tr.from_dlpack(buffer, a.dtype)
    if current is None or not current.is_contiguous():
        t.grad_ = buffer  # assigning to `grad` would copy


def _current_gradient(t: paddle.Tensor, gradient: tr.array) -> tr.array:
    if _is_shared(t, gradient):
        return gradient
    a = tr.from_dlpack(t.detach(), gradient.dtype)
    _share_gradient(t, a)
    return cast(tr.array, a.grad)


def _restored_gradient(t: paddle.Tensor, gradient: tr.array) -> tr.array:
    """Treadle's own buffer takes the place of the one that `t` has now, since other arrays may be views of it."""
    if not _is_shared(t, gradient):
        if (current := t.grad) is None:
            gradient.zero_()
        else:
            gradient.assign(tr.from_dlpack(current.detach().contiguous(), gradient.dtype))
        t.grad_ = to_paddle(gradient, False)
    return gradient


def _is_shared(t: paddle.Tensor, gradient: tr.array) -> bool:
    return (current := t.grad) is not None and current.data_ptr() == (gradient.ptr or 0)


def _check_gradient_layout(a: tr.array) -> None:
    # Paddle's backward pass rewrites a strided gradient in row-major order, in the same memory.
    if not a.is_contiguous:
        raise ValueError(
            f"Paddle can share a gradient only for contiguous data, not for strides {a.strides}; "
            "pass copy=True or requires_grad=False"
        )


def to_paddle(a: tr.array, requires_grad: bool | None = None, *, copy: bool = False) -> paddle.Tensor:
    """Return a tensor that shares the array's memory, or a contiguous copy with `copy=True`.

    With `requires_grad`, which defaults to the array's, the tensor's `.grad` shares the array's gradient. Keep the
    tensor until `backward`, since Paddle skips leaves that are gone. Paddle has no read-only tensors, so it can write
    to memory that Treadle would not.
    """
    if not isinstance(a, tr.array):
        raise TypeError(f"to_paddle takes a Treadle array, not {type(a).__name__}")
    data = tr.clone(a, requires_grad=False) if copy else a
    t = _share_by_dlpack(data) if data.device.is_cuda else _share_by_numpy(data)
    grad = a.grad
    if (grad is not None and t.is_floating_point()) if requires_grad is None else requires_grad:
        t.stop_gradient = False
        if grad is not None:
            _check_gradient_layout(data)
            t.grad_ = to_paddle(grad, False, copy=copy)
            if not copy:
                follow_gradient(grad, t, _restored_gradient)
    return t


def _share_by_dlpack(a: tr.array) -> paddle.Tensor:
    """Paddle keeps one deleter for each address, so importing twice would leak. Derive from the live import instead."""
    key = a.device, a.ptr, a.dtype, a.shape, a.strides
    if (imported := _imports.get(key)) is None:
        lent = a[...]  # which only the export holds
        imported = _imports[key] = paddle.from_dlpack(lent)
        if imported.dtype not in _UNVIEWABLE:
            _report_writes_while(lent, a, imported)
    elif a.device.is_cuda:  # only to make Paddle's stream wait
        a.__dlpack__(stream=paddle.device.current_stream(device_to_paddle(a.device)).stream_base.raw_stream or None)
    t = imported.detach()
    t._treadle_import = imported
    report_writes(a, t)  # the import may have been made for another array
    return t


def _share_by_numpy(a: tr.array) -> paddle.Tensor:
    """Host memory can avoid Paddle's DLPack import, and so its leak."""
    values = a.numpy()
    if values.dtype.names:
        raise TypeError("an array of structs is not a tensor of scalars; `numpy()` gives a structured view")
    disguise = _DISGUISES.get(values.dtype)
    stored = values if disguise is None else values.view(disguise)
    if stored.flags.c_contiguous:
        t = _share_dense(stored, a)
    else:
        t = _share_strided(stored, a)
    if disguise is None or values.dtype.kind != "u" or _holds_handles(a):
        return t
    return t.view(_EXACT[tr.dtype_from_numpy(values.dtype)])


def _report_writes_while(export: Any, a: tr.array, t: paddle.Tensor) -> None:
    """A backward pass keeps the memory and the version counter of `t`, but not `t` itself."""
    counter = paddle._C_ops.view_dtype(t, t.dtype)  # unlike `detach`, a view can drop its memory without the others
    counter._clear_data()
    report_writes(a, counter, while_alive=export)


def _share_dense(values: np.ndarray, a: tr.array) -> paddle.Tensor:
    t = paddle._C_ops.empty([0], paddle.float32, _CPU)  # the Tensor constructor leaks a little on every call
    t.get_tensor().set(values, _CPU, zero_copy=True)
    _report_writes_while(values, a, t)
    return t


def _share_strided(values: np.ndarray, a: tr.array) -> paddle.Tensor:
    steps = [
        stride // values.itemsize if size > 1 else 1 for size, stride in zip(values.shape, values.strides, strict=True)
    ]
    if min(steps) < 0:
        raise BufferError(f"Paddle cannot share the negative stride in {values.strides}; pass copy=True for a copy")
    span = 1 + sum((size - 1) * step for size, step in zip(values.shape, steps, strict=True))
    flat = np.lib.stride_tricks.as_strided(values, (span,), (values.itemsize,))
    return paddle.as_strided(_share_dense(flat, a), values.shape, steps)


def _holds_handles(a: tr.array) -> bool:
    return np.from_dlpack(a).dtype == np.int64  # other unsigned arrays export as unsigned


def dtype_from_paddle(paddle_dtype: paddle.dtype) -> Any:
    """Return the scalar dtype that matches a Paddle dtype."""
    if paddle_dtype not in _FROM_PADDLE:
        raise TypeError(f"{paddle_dtype!r} has no Treadle dtype")
    return _FROM_PADDLE[paddle_dtype]


def dtype_to_paddle(warp_dtype: Any) -> paddle.dtype:
    """Return the Paddle dtype to store a scalar dtype in: a signed one for the unsigned that Paddle can barely use."""
    scalar = tr.dtype_from_numpy(tr.dtype_to_numpy(warp_dtype))
    return _SIGNED_STAND_INS.get(scalar, _EXACT[scalar])


def device_from_paddle(paddle_device: Any) -> tr.Device:
    """Return the Treadle device that matches a Paddle place, or a name such as "cpu" or "gpu:0"."""
    if isinstance(paddle_device, str):
        return tr.get_device(paddle_device.replace("gpu", "cuda"))
    if not hasattr(paddle_device, "is_cpu_place"):
        raise TypeError(f"device_from_paddle takes a Paddle place or a string, not {type(paddle_device).__name__}")
    if paddle_device.is_cpu_place() or paddle_device.is_cuda_pinned_place():
        return tr.get_device("cpu")
    return tr.get_device(
        f"cuda:{paddle_device.gpu_device_id()}" if paddle_device.is_gpu_place() else str(paddle_device)
    )


def device_to_paddle(warp_device: tr.DeviceLike) -> str:
    """Return Paddle's name for a Treadle device."""
    return str(tr.get_device(warp_device)).replace("cuda", "gpu")


def _prepare(t: paddle.Tensor) -> paddle.Tensor:
    if not t.is_dense():
        raise BufferError("only a dense Paddle tensor has memory to share, not a sparse or distributed one")
    return t


def _check_conversion(t: paddle.Tensor) -> None:
    if not t.stop_gradient:
        raise BufferError("the tensor requires a gradient, which would be lost; use `from_paddle`, or `detach()` it")


def _storage_range(t: paddle.Tensor) -> tuple[int, int] | None:
    if not t._is_initialized():
        return None
    start = t.data_ptr() - t.offset
    return start, start + t._holder_size()


def _with_gradient(t: paddle.Tensor, dtype: Any) -> tr.array | None:
    if t.stop_gradient:
        return None
    if not t.is_leaf and paddle.is_grad_enabled():
        message = (
            "a tape's gradient stops at this tensor, because paddle computed it from others; call the kernel through "
            "`treadle.op` to reach those, or convert the tensor with `from_paddle` if it is the one that you want"
        )
        warnings.warn(message, stacklevel=2)
    return from_paddle(t, dtype)


CONVERTER = Converter(
    from_tensor=from_paddle,
    to_tensor=to_paddle,
    dtype_from=dtype_from_paddle,
    dtype_to=dtype_to_paddle,
    device_from=device_from_paddle,
    device_to=device_to_paddle,
    prepare=_prepare,
    check_conversion=_check_conversion,
    on_write=paddle.Tensor._bump_inplace_version,
    version=lambda t: t.inplace_version,
    storage_range=_storage_range,
    with_gradient=_with_gradient,
)
