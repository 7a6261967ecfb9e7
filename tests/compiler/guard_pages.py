import ctypes
import mmap

import numpy as np


def before_a_guard_page(count):
    """Zeroed floats that end where any access kills the process."""
    size = -(-4 * count // mmap.PAGESIZE) * mmap.PAGESIZE
    floats = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.float32, size // 4)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(floats.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    return floats[len(floats) - count :]
