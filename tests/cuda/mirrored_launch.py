"""A `launch` that lets tests written for the CPU run on the default CUDA device."""

import numpy as np

import treadle as wp
from treadle import launch


class Mirrors:
    """Device copies of the memory behind NumPy arrays. Views keep their strides, and go on sharing memory."""

    def __init__(self):
        self._copies = {}

    def of(self, value, parameter):
        if not isinstance(value, np.ndarray) or not hasattr(parameter.type, "ndim"):
            return value
        root = value
        while isinstance(root.base, np.ndarray):
            root = root.base
        if id(root) not in self._copies:
            host = root.ravel("K").view(np.uint8)
            self._copies[id(root)] = host, wp.array(host, dtype=wp.uint8)
        host, copy = self._copies[id(root)]
        address = (copy.ptr or 0) + value.ctypes.data - host.ctypes.data if value.size else 0
        return _Foreign(value, address)

    def copy_back(self):
        for host, copy in self._copies.values():
            if host.flags.writeable:
                host[:] = copy.numpy()


class _Foreign:
    def __init__(self, like, address):
        self.__cuda_array_interface__ = like.__array_interface__ | {"data": (address, not like.flags.writeable)}


def launch_as_on_the_cpu(kernel, dim, inputs=(), outputs=(), **options):
    """Takes NumPy arrays, and has finished, printed and raised any fault by the time that it returns."""
    mirrors, values = Mirrors(), [*inputs, *outputs]
    values[: len(kernel.parameters)] = map(mirrors.of, values, kernel.parameters)
    launch(kernel, dim, values, **options)
    try:
        wp.synchronize_device()
    finally:
        mirrors.copy_back()
