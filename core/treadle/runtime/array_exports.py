"""The part of `array` that shows its elements to Python and to other libraries."""

import builtins
import ctypes
from typing import Any

import numpy as np

from treadle._native import core
from treadle.runtime import exports, loans, transfer
from treadle.types import scalars
from treadle.types.packing import unpack

_TYPESTRS = {char: np.dtype(char).str for char in "?bBhHiIlLefd"}  # Other types go to NumPy as raw bytes first.


class Exportable(core.ArrayBase):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        storage = self.dtype._numpy_
        if self.device.is_cuda or self.dtype._scalar_ is scalars.bfloat16:  # NumPy then calls `__array__`
            raise AttributeError("the array interface describes neither CUDA memory nor bfloat16; use `numpy()`")
        core.expose(self)
        transfer.wait_for_host(self)
        loans.lend(self)
        loans.note_host_use(self, is_shared=True)
        return exports.interface(self, storage.str) | {"descr": storage.descr}

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        described = exports.cuda_interface(self)
        loans.note_host_use(self, is_shared=True)
        return described

    @property
    def __numpy_dtype__(self) -> np.dtype:
        return self.dtype._numpy_  # `np.result_type(a)`, which `jnp.asarray` calls, would otherwise try `dtype`

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False and self.device.is_cuda:
            raise ValueError(f"NumPy cannot share the memory of an array on {self.device}; it needs a copy")
        values = self.numpy()
        return np.array(values, dtype, copy=copy) if copy is not None else np.asarray(values, dtype)

    def numpy(self) -> np.ndarray:
        """Return a NumPy view of CPU memory, or a copy of CUDA memory, after waiting for the work queued on it.

        Vectors and matrices add trailing axes, and structs are records.
        """
        if is_cpu := self.device.is_cpu:
            core.expose(self)
        loans.lend(self, values := self._host_view() if self._is_idle else self._values())
        loans.note_host_use(self, is_cpu)
        return values

    def _values(self) -> np.ndarray:
        """`numpy()` for a caller that only reads."""
        if not self._is_idle:
            if self.device.is_cuda:
                return transfer.download(self)._host_view()
            transfer.wait_for_host(self)
        return self._host_view()

    def _host_view(self) -> np.ndarray:
        storage = self.dtype._numpy_
        if typestr := _TYPESTRS.get(storage.char):
            return np.asarray(loans.HostMemory(self, exports.interface(self, typestr)))
        return np.asarray(loans.HostMemory(self, exports.interface(self, f"|V{storage.itemsize}"))).view(storage)

    def cptr(self) -> Any:
        """Return a ctypes pointer to the scalars of a contiguous CPU array. Nothing checks its indices."""
        if self.device.is_cuda or not self.is_contiguous or self.dtype._scalar_ is None:
            raise ValueError(f"cptr needs a contiguous CPU array of scalars, vectors or matrices, unlike {self!r}")
        return self.numpy().ctypes.data_as(ctypes.POINTER(self.dtype._scalar_._type_))

    def list(self) -> builtins.list[Any]:
        """Return copies of the elements, in row-major order. The array fields of structs come back as None."""
        loans.note_host_use(self, is_shared=False)
        if self.dtype._scalar_ is self.dtype:
            return self._values().ravel().tolist()
        data, size = self._values().tobytes(), self.dtype._size_
        return [unpack(self.dtype, data[start : start + size]) for start in range(0, len(data), size)]

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.dlpack_device(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export as the array API standard describes. It copies for `copy=True`, or to bring CUDA memory to the CPU."""
        capsule = exports.dlpack(self, stream, max_version, dl_device, copy)
        loans.note_host_use(self, is_shared=not copy)
        return capsule
