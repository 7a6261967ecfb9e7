"""A DLPack producer and consumer made of ctypes, which can do what real libraries never would."""

import ctypes as c

Deleter = c.CFUNCTYPE(None, c.c_void_p)  # calling one releases the GIL


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


class Legacy(c.Structure):
    _fields_ = [("tensor", Tensor), ("manager_ctx", c.c_void_p), ("deleter", Deleter)]


class Versioned(c.Structure):
    _fields_ = [
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("manager_ctx", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    ]


NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
USED_NAMES = {kind: b"used_" + name for kind, name in NAMES.items()}
READ_ONLY, IS_COPIED = 1, 2

new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
_rename = c.PYFUNCTYPE(c.c_int, c.py_object, c.c_char_p)(("PyCapsule_SetName", c.pythonapi))


def peek(capsule, kind):
    """The struct in a capsule, which the caller must keep alive."""
    return kind.from_address(_pointer(capsule, NAMES[kind]))


def consume(capsule, kind):
    managed = peek(capsule, kind)
    _rename(capsule, USED_NAMES[kind])
    return managed


def delete(managed):
    managed.deleter(c.addressof(managed))


class Producer:
    """Exports a NumPy int32 vector, with any field overridden, and counts calls of its deleter."""

    def __init__(self, values, kind=Versioned, *, shape=None, major=1, flags=0, **fields):
        self.values, self.kind, self.deletions = values, kind, 0
        shape = values.shape if shape is None else shape
        defaults = {"data": values.ctypes.data, "device_type": 1, "ndim": len(shape), "bits": 32, "lanes": 1}
        tensor = Tensor(shape=(c.c_int64 * len(shape))(*shape) if shape else None, **defaults | fields)
        self.managed = kind(tensor=tensor, deleter=Deleter(self._delete))
        if kind is Versioned:
            self.managed.major, self.managed.flags = major, flags

    def _delete(self, _):
        self.deletions += 1

    def __dlpack__(self, **request):
        if request and self.kind is Legacy:
            raise TypeError("unexpected keyword")
        return new_capsule(c.addressof(self.managed), NAMES[self.kind], None)

    def __dlpack_device__(self):
        return self.managed.tensor.device_type, 0
