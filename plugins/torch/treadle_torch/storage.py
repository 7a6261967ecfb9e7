"""Keeping a tensor's memory in place, and its version counter in reach, while Treadle shares it."""

import weakref
from typing import Any, NoReturn

import torch

with torch.inference_mode(False):
    _NO_MEMORY = torch.empty(0, device="cpu")


def version_counter_of(t: torch.Tensor) -> torch.Tensor:
    """A tensor without memory that shares the version counter of `t` and of all its views."""
    counter = t.detach()
    counter.data = _NO_MEMORY
    return counter


def _refuse_to_move(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "this tensor cannot move to shared memory while a Treadle array, launch or graph uses it; "
        "call `share_memory_()` before giving it to Treadle, or share a `clone()`"
    )


class _Pin:
    """Holds a CPU storage, and shadows the two methods by which `share_memory_` and multiprocessing would move it."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        storage._share_fd_cpu_ = storage._share_filename_cpu_ = _refuse_to_move
        storage._treadle_pin = weakref.ref(self)

    def __del__(self) -> None:
        state = self.storage.__dict__
        if (newer := state.get("_treadle_pin")) is not None and newer() in (None, self):
            del state["_share_fd_cpu_"], state["_share_filename_cpu_"], state["_treadle_pin"]


def retain(t: torch.Tensor) -> Any:
    """Something that holds the storage, which the tensor alone would let go on `t.data = ...`."""
    storage = t.untyped_storage()
    if not t.is_cpu:
        return storage
    if (known := storage.__dict__.get("_treadle_pin")) is not None and (pin := known()) is not None:
        return pin
    if storage.resizable() and storage.nbytes():
        # `resize_` would free the memory. torch forbids it for good once NumPy has seen a storage.
        data = t.detach() if t.requires_grad else t
        (data.view(torch.int16) if t.dtype == torch.bfloat16 else data).numpy()
    return storage if storage.is_shared() else _Pin(storage)
