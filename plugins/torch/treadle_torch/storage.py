"""Keeping a tensor's memory in place, and its version counter in reach, while Treadle shares it."""

import functools
import weakref
from typing import Any

import torch
from torch import is_inference_mode_enabled

with torch.inference_mode(False):
    _NO_MEMORY = torch.empty(0, device="cpu")


class _Token:
    """Belongs to one storage, which is pinned while there is a weak reference to it."""


def version_counter_of(t: torch.Tensor) -> torch.Tensor:
    """A tensor without memory that shares the version counter of a new tensor and of all its views."""
    if is_inference_mode_enabled():  # in which tensors are made without a counter
        return _NO_MEMORY
    counter = t.detach()
    counter.data = _NO_MEMORY
    return counter


def retain(t: torch.Tensor) -> Any:
    """Something that holds the storage, which the tensor alone would let go on `t.data = ...`."""
    storage = t.untyped_storage()
    if (token := getattr(storage, "_treadle_token", None)) is None:
        if not t.is_cpu or not storage.nbytes():
            return storage
        _lock(t, storage)
        token = vars(storage).setdefault("_treadle_token", _Token())
    return storage, weakref.ref(token)


def _lock(t: torch.Tensor, storage: torch.UntypedStorage) -> None:
    if storage.resizable():
        # `resize_` would free the memory. torch forbids it for good once NumPy has seen a storage.
        data = t.detach() if t.requires_grad else t
        (data.view(torch.int16) if t.dtype == torch.bfloat16 else data).numpy()
    # `share_memory_` and multiprocessing move a storage through these methods.
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage, name, functools.partial(_share_unless_pinned, weakref.ref(storage), name))


def _share_unless_pinned(reference: weakref.ref[Any], name: str, *args: Any, **kwargs: Any) -> Any:
    storage: Any = reference()
    if weakref.getweakrefcount(getattr(storage, "_treadle_token", None)) and not storage.is_shared():
        raise RuntimeError(
            "this tensor cannot move to shared memory while a Treadle array, launch or graph uses it; "
            "call `share_memory_()` before giving it to Treadle, or share a `clone()`"
        )
    return getattr(type(storage), name)(storage, *args, **kwargs)
