"""Each framework's tensors from and to NumPy, in place and without Treadle, and the layouts that it can hold."""

import itertools

import ml_dtypes
import numpy as np
import pytest

jax = pytest.importorskip("jax")
paddle = pytest.importorskip("paddle")
torch = pytest.importorskip("torch")


def is_bfloat16(values):
    return values.dtype == ml_dtypes.bfloat16


def torch_view(values):
    return (
        torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        if is_bfloat16(values)
        else torch.from_numpy(values)
    )


def torch_values(t):
    return t.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if t.dtype == torch.bfloat16 else t.numpy()


def paddle_view(values):
    if is_bfloat16(values):
        return paddle.from_dlpack(values.view(np.int16)).view(paddle.bfloat16)
    return paddle.from_dlpack(values)


def paddle_values(t):
    if t.dtype == paddle.bfloat16:
        return np.from_dlpack(t.view(paddle.int16)).view(ml_dtypes.bfloat16)
    return np.from_dlpack(t)


def jax_view(values):
    return jax.dlpack.from_dlpack(torch_view(values), copy=False)


def jax_values(x):
    return torch_values(torch.from_dlpack(x))  # np.asarray would copy all but row-major arrays


def has_no_negative_step(values):
    return not values.size or all(stride >= 0 or n == 1 for stride, n in zip(values.strides, values.shape, strict=True))


def is_dense_and_aligned(values):
    orders = itertools.permutations(range(values.ndim))
    return values.ctypes.data % 64 == 0 and any(values.transpose(order).flags.c_contiguous for order in orders)
