"""The XLA handler, called as XLA would call it. Without a GPU for JAX, this is what runs its CUDA half."""

import ctypes
import struct

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled,
    gather,
    heights,
    heights_maths,
    operator_of,
    rollout,
    rollout_maths,
    scale,
    triangle_mesh,
)

import treadle as tr
from treadle.interop import TensorSpec, XlaCall
from treadle.interop.ops.primal import Primal

X = np.array([0.5, -1.0, 2.0, 0.25], np.float32)
W = np.array([1.0, 3.0, -2.0, 0.5], np.float32)
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
XLA_TYPES = {tr.uint8: 6, tr.int32: 4, tr.float32: 11}


class XlaError(Exception):
    pass


class Xla:
    """Its structs are 8-byte words, at the offsets that xla_layout.cpp checks."""

    def __init__(self):
        self.device = tr.get_device()
        self.stream = tr.Stream() if self.device.is_cuda else None
        self.kept, self.message = [], None
        functions = {6: self.create_error, 10: self.get_stream, 23: self.get_ordinal}
        self.callbacks = {place: Function(function) for place, function in functions.items()}
        addresses = {place: ctypes.cast(each, ctypes.c_void_p).value for place, each in self.callbacks.items()}
        self.api = self.words(*(addresses.get(place, 0) for place in range(24)))
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self.handler = Function(
            pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(XlaCall.handler(self.device), None)
        )

    def words(self, *values):
        self.kept.append(ctypes.create_string_buffer(struct.pack(f"{len(values)}q", *values)))
        return ctypes.addressof(self.kept[-1])

    def create_error(self, arguments):
        self.message = ctypes.c_char_p.from_address(arguments + 16).value.decode()
        return 1

    def get_stream(self, arguments):
        ctypes.c_void_p.from_address(arguments + 24).value = self.stream.cuda_stream

    def get_ordinal(self, arguments):
        ctypes.c_int32.from_address(arguments + 24).value = self.device.ordinal

    def buffers(self, arrays):
        items = [self.words(0, 0, XLA_TYPES[a.dtype], a.ptr, a.ndim, self.words(*a.shape)) for a in arrays]
        return 0, 0, len(items), 0, self.words(*items)

    def call(self, key, arguments, results):
        attributes = 0, 0, 1, self.words(3), 0, self.words(self.words(5, self.words(key)))
        if self.handler(
            self.words(0, 0, self.api, 0, 3, *self.buffers(arguments), *self.buffers(results), *attributes)
        ):
            raise XlaError(self.message)

    def compile(self, operator, *operands):
        """A function that queues the call, and its results."""
        operator, tensors = operator.fix(*operands)
        with tr.ScopedStream(self.stream):
            arrays = [tr.array(each) for each in tensors]
            specs = [TensorSpec(a.shape, a.dtype) for a in arrays]
            call = XlaCall(operator, specs, [self.device])
            results = [tr.full(shape, 77, dtype) for shape, dtype in operator.results(*specs)]
            scratch = [tr.full(call.scratch_bytes, 77, tr.uint8)] if call.scratch_bytes else []
        self.kept += [arrays, results, scratch]
        return lambda: self.call(call.key, [arrays[k] for k in call.reads], results + scratch), results

    def run(self, operator, *operands):
        call, results = self.compile(operator, *operands)
        call()
        with tr.ScopedStream(self.stream, sync_enter=False):
            return [result.numpy() for result in results]


@pytest.fixture
def xla(device):
    yield Xla()
    tr.synchronize()


def test_a_function_with_a_traced_scalar(xla):
    (final,) = xla.run(operator_of(rollout), X, np.array(0.3, np.float32), 3)
    np.testing.assert_allclose(final, rollout_maths(X, 0.3, 3), rtol=1e-6)


def test_the_gradient_of_a_batch(xla):
    xs = np.stack([X, W, X])
    (gradient,) = xla.run(operator_of(coupled).batched([0]).vjp([1], [1]), xs, W, 1.0, X[:3])
    np.testing.assert_allclose(gradient, X[:3] @ (xs * xs))


def test_the_gradient_of_a_mesh_with_points(xla):
    vjp, vertices = Primal(heights._declaration, (0,)).vjp([2], [0]), 2 * TRIANGLE
    (gradient,) = xla.run(vjp, triangle_mesh(), ORIGINS, vertices, np.ones(2, np.float32))
    steps = 1e-20j * np.eye(9).reshape(9, 3, 3)
    wanted = [1e20 * heights_maths(vertices + step, ORIGINS).sum().imag for step in steps]
    np.testing.assert_allclose(gradient.ravel(), wanted, rtol=1e-5, atol=1e-6)


def test_a_fault_reaches_xla(xla):
    faulty, _ = xla.compile(operator_of(gather), X, np.int32([0, 4]), 0)
    sound, _ = xla.compile(operator_of(scale), X, 2.0)
    with pytest.raises(XlaError, match="IndexError: index 4 is out of bounds"):
        faulty()
        while not xla.stream.is_complete:  # On CUDA, it is the next op that notices.
            pass
        sound()


def test_verify_cuda_makes_an_op_raise_its_own_fault(xla, monkeypatch):
    monkeypatch.setattr(tr.config, "verify_cuda", True)
    faulty, _ = xla.compile(operator_of(gather), X, np.int32([0, 4]), 0)
    with pytest.raises(XlaError, match="IndexError: index 4 is out of bounds"):
        faulty()


def test_memory_of_one_device_is_refused_on_another(double):
    with tr.ScopedDevice("cuda:0"):
        xla = Xla()
        call, _ = xla.compile(operator_of(heights), triangle_mesh(), ORIGINS)
    xla.device = tr.get_device("cuda:1")
    with pytest.raises(XlaError, match="objects of another device"):
        call()
    tr.synchronize()


def test_a_call_that_does_not_fit_is_refused(xla):
    operator, _ = operator_of(scale).fix(X, 2.0)
    call, x = XlaCall(operator, [TensorSpec((4,), tr.float32)], [xla.device]), tr.array(X)
    for arguments in [x[:3]], [x, x]:
        with pytest.raises(XlaError, match="not those that the Treadle op was compiled for"):
            xla.call(call.key, arguments, [x])
    assert call.release()
    with pytest.raises(XlaError, match="has not compiled"):
        xla.call(call.key, [x], [x])
