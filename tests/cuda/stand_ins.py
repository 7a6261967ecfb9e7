"""Libraries that use the driver's double as the real frameworks use CUDA. Their tensors are float32 vectors."""

import ctypes as c
import importlib.util
from pathlib import Path

import numpy as np

_spec = importlib.util.spec_from_file_location(
    "foreign_dlpack", Path(__file__).parents[1] / "interop/foreign_dlpack.py"
)
dlpack = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(dlpack)

SIZE = 8
_live_exports = {}


class Library:
    """A current stream on one device, and a few operations on it."""

    def __init__(self, double, ordinal=0):
        self.double, self.ordinal = double, ordinal
        self.stream = double.create_stream(ordinal)

    def call(self, name, *arguments):
        with self.double.context(self.ordinal):
            self.double.call(name, *arguments)

    def allocate(self):
        with self.double.context(self.ordinal):
            return self.double.get("cuMemAlloc", 4 * SIZE)

    def fill(self, address, value):
        self.call("cuMemsetD32Async", address, int(np.float32(value).view(np.uint32)), SIZE, self.stream)

    def read(self, address):
        """Waits for this library's stream alone."""
        values = np.empty(SIZE, np.float32)
        self.call("cuMemcpyAsync", values.ctypes.data, address, values.nbytes, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return values.tolist()

    def hand_over(self, consumer):
        with self.double.context(self.ordinal):
            event = self.double.get("cuEventCreate", 2)
            self.double.call("cuEventRecordWithFlags", event, self.stream, 0)
            self.double.call("cuStreamWaitEvent", consumer, event, 0)
            self.double.call("cuEventDestroy", event)


@dlpack.Deleter
def _delete_export(address):
    del _live_exports[address]


class Tensor:
    def __init__(self, library, value=None, address=None):
        self.library, self.address = library, address or library.allocate()
        if value is not None:
            self.fill(value)

    def fill(self, value):
        self.library.fill(self.address, value)

    def read(self):
        return self.library.read(self.address)

    def export(self):
        """The address of a DLManagedTensorVersioned, which keeps the tensor alive."""
        shape = (c.c_int64 * 1)(SIZE)
        tensor = dlpack.Tensor(self.address, 2, self.library.ordinal, 1, 2, 32, 1, shape)
        managed = dlpack.Versioned(major=1, deleter=_delete_export, tensor=tensor)
        _live_exports[c.addressof(managed)] = managed, self
        return c.addressof(managed)


class LikeJax(Tensor):
    """Offers only `__dlpack__`, and remembers the streams that it was given."""

    def __dlpack_device__(self):
        return 2, self.library.ordinal

    def __dlpack__(self, *, stream=None, max_version=None):
        vars(self).setdefault("requests", []).append(stream)
        assert stream not in (None, 0)
        if stream != -1:
            self.library.hand_over(stream)
        return dlpack.new_capsule(self.export(), dlpack.NAMES[dlpack.Versioned], None)


class LikeNumba(Tensor):
    """Offers only version 3 of the array interface."""

    @property
    def __cuda_array_interface__(self):
        described = {"version": 3, "typestr": "<f4", "shape": (SIZE,), "data": (self.address, False)}
        return described | {"stream": self.library.stream or 1}


class LikeCuPy(LikeJax, LikeNumba):
    pass


class LikePlugin(LikeJax):
    """Its stream is known only to a plugin."""


_Export = c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(c.c_void_p))
_CurrentStream = c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p))


class _Table(c.Structure):
    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("previous", c.c_void_p),
        ("allocate", c.c_void_p),
        ("export", _Export),
        ("import", c.c_void_p),
        ("borrow", c.c_void_p),
        ("current_stream", _CurrentStream),
    ]


@_Export
def _export(tensor, result):
    result[0] = tensor.export()
    return 0


@_CurrentStream
def _current_stream(device_type, ordinal, result):
    result[0] = LikeTorch.libraries[ordinal].stream
    return 0 if device_type == 2 else -1


_TABLE, _TABLE_NAME = _Table((1, 3), export=_export, current_stream=_current_stream), b"dlpack_exchange_api"


class LikeTorch(LikeJax):
    """Also offers the C exchange table."""

    __dlpack_c_exchange_api__ = dlpack.new_capsule(c.addressof(_TABLE), _TABLE_NAME, None)
    libraries = {}  # noqa: RUF012 (the table's function gets no tensor)

    def __init__(self, library, *arguments, **keywords):
        self.libraries[library.ordinal] = library
        super().__init__(library, *arguments, **keywords)
