"""Calls of built-ins, operators and users' functions from plain Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.compiler.lock import compiling
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Function
from treadle.frontend.host_kernel import HostKernel, typed_parts
from treadle.frontend.library import BUILTINS, STAND_INS
from treadle.frontend.patterns import CompileTime
from treadle.frontend.values import Typed, adopt, python_value, zero
from treadle.runtime.array import array
from treadle.runtime.creation import empty, zeros
from treadle.runtime.plan import plan_of
from treadle.runtime.tensor_rules import is_tensor
from treadle.runtime.tensors import as_array
from treadle.stdlib import constructors
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.composites import Composite
from treadle.types.describe import type_of
from treadle.types.host import Host
from treadle.types.packing import held_arrays, unpack_plain
from treadle.types.scalars import DataType, Identified, ScalarValue
from treadle.types.structs import is_struct_type


def call(callee: Function[..., Any] | str, /, *args: Any, **keywords: Any) -> Any:
    function: Function[..., Any] = BUILTINS[callee] if isinstance(callee, str) else callee
    # The usual arguments are numbers and vectors, whose classes are the whole key.
    caller = None if keywords else function._host_calls.get(tuple(map(type, args)))
    if caller is None:
        args = tuple(map(_normalised, args))
        keywords = {name: _normalised(value) for name, value in keywords.items()}
        caller = _caller_for(function, args, keywords)
    return caller(args, keywords)


class _Caller:
    """Runs one `HostKernel`."""

    def __init__(self, kernel: HostKernel, arity: int) -> None:
        self.kernel = kernel
        self.results = list(
            zip((part.type for part in typed_parts(kernel.outputs)), kernel.output_offsets, strict=True)
        )
        self.spare_outputs: list[tuple[array, memoryview]] = []  # one for each thread that has called at once
        sources = [kernel.binding.sources.get(name) for name in kernel.inputs]
        is_flat = all(isinstance(value, Typed) for value in (*kernel.inputs.values(), *kernel.outputs))
        self.is_simple = is_flat and sources == list(range(arity)) and not (kernel.changed or kernel.is_constant)

    def __call__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kernel = self.kernel
        if self.is_simple:
            return self._run([*args])[0]
        if kernel.is_constant:
            return _rebuilt(kernel.outputs[0], (python_value(part) for part in typed_parts(kernel.outputs)))
        given = {}
        for parameter in kernel.binding.overload.parameters:
            source = kernel.binding.sources.get(parameter.name)
            if parameter.name in kernel.inputs:
                given[parameter.name] = _argument(source, args, keywords, parameter.default)
        values = [value for name, sample in kernel.inputs.items() for value in _parts_like(sample, given[name])]
        result, *updates = _rebuilt(kernel.outputs, iter(self._run(values)))
        for name, update in zip(kernel.changed, updates, strict=True):
            _write_back(given[name], update, f"`{name}` of {kernel.key}()")
        return result

    def _run(self, values: list[Any]) -> list[Any]:
        try:
            output, data = self.spare_outputs.pop()
        except IndexError:
            memory = np.empty(self.kernel.output_size + 1, np.uint8)  # `numpy()` would wait for the CPU's streams
            output, data = as_array(memory, ArrayType(scalars.uint8), True, "the result"), memory.data
        plan_of(self.kernel).call([*values, output])
        results = [_unpacked(type_, data[offset : offset + type_._size_], values) for type_, offset in self.results]
        self.spare_outputs.append((output, data))
        return results


def _argument(source: Any, args: tuple[Any, ...], keywords: dict[str, Any], default: Any) -> Any:
    if source is None:
        return _normalised(default)
    if isinstance(source, tuple):
        return tuple(args[k] for k in source)
    return args[source] if isinstance(source, int) else keywords[source]


def _normalised(value: Any) -> Any:
    if type(value) in (int, float, bool) or isinstance(value, (DataType, Identified, array, type)):
        return value
    if scalars.is_numpy_number(value):
        return value
    if type(value) in (tuple, list):
        return tuple(map(_normalised, value))
    if (number := scalars.as_number(value)) is not None:
        return number
    return as_array(value, ArrayType(Any, Any), False, "an argument") if is_tensor(value) else value


def _kind(value: Any, keeps_integers: bool) -> Any:
    """What the code for an argument depends on."""
    if type(value) is tuple:
        return tuple([_kind(item, keeps_integers) for item in value])
    if isinstance(value, array):
        return value.__treadle_type__
    is_typed = isinstance(value, (DataType, Identified, int, float)) or scalars.is_numpy_number(value)
    if is_typed and not (keeps_integers and _is_integer(value)):
        return type(value)
    return (type(value), value, "known")


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (isinstance(value, ScalarValue) and not value._ir_.is_float)


def _sample(value: Any, trusts_numpy: bool) -> Any:
    if type(value) is tuple:
        return tuple(_sample(item, trusts_numpy) for item in value)
    if isinstance(value, Identified):
        return adopt(scalars.handle(value.id), "the argument")
    if isinstance(value, array) or (isinstance(value, DataType) and held_arrays(value)):
        return zero(type_of(value))
    try:
        return adopt(type_of(value)(value) if trusts_numpy and isinstance(value, np.generic) else value, "the argument")
    except Problem as problem:
        raise TypeError(problem.message) from None


def _caller_for(function: Function[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> _Caller:
    given = (*args, *keywords.values())
    keeps_integers = any(each.type is CompileTime for overload in function._overloads for each in overload.parameters)
    key = (*_kind(given, keeps_integers), *keywords)
    try:
        if known := function._host_calls.get(key):
            return known
    except TypeError as error:
        raise TypeError(f"{function.key}() cannot take these arguments: {error}") from None

    def lowered(trusts_numpy: bool) -> HostKernel:
        samples = _sample(given, trusts_numpy)
        with compiling():
            return HostKernel(function, samples[: len(args)], dict(zip(keywords, samples[len(args) :], strict=True)))

    kernel = None
    # A NumPy scalar keeps its type where the call allows that, and is otherwise as good as a Python number.
    if any(isinstance(value, np.generic) for value in given):
        with contextlib.suppress(TypeError):
            kernel = lowered(trusts_numpy=True)
    caller = _Caller(kernel or lowered(trusts_numpy=False), len(args))
    if not function._overloads[0].is_intrinsic:  # whose code holds the values of its arguments
        function._host_calls[key] = caller
    return caller


def _parts_like(sample: Any, value: Any) -> list[Any]:
    if type(sample) is tuple:
        return [part for pair in zip(sample, value, strict=False) for part in _parts_like(*pair)] if sample else []
    return [value] if isinstance(sample, Typed) else []


def _rebuilt(sample: Any, parts: Iterator[Any]) -> Any:
    if type(sample) is tuple:
        return tuple([_rebuilt(item, parts) for item in sample])
    return next(parts) if isinstance(sample, Typed) else sample


def _unpacked(type_: Any, data: Any, arguments: list[Any]) -> Any:
    if isinstance(type_, ArrayType):
        return _returned_array(type_, data, arguments)
    value = unpack_plain(type_, data)
    for name, field in () if type_._scalar_ else type_._fields_.items():
        if isinstance(field.type, ArrayType) or is_struct_type(field.type):
            piece = data[field.offset : field.offset + field.type._size_]
            setattr(value, name, _unpacked(field.type, piece, arguments))
    return value


def _returned_array(type_: ArrayType, data: bytes, arguments: list[Any]) -> array | None:
    def leaves(descriptor: bytes) -> list[Any]:
        return [scalar.from_bytes(descriptor, offset) for scalar, offset in type_._leaves_]

    wanted = leaves(data)
    if not wanted[-1]:
        return None
    held = [each for value in arguments if isinstance(value, DataType) for _, _, each in held_arrays(value)]
    for each in (*arguments, *held):
        if getattr(each, "__treadle_type__", None) == type_ and leaves(each.__treadle_descriptor__()) == wanted:
            each._retain()  # a tensor was imported for this call only
            return each
    raise TypeError("called from Python, a function can return only those arrays that it was given")


def _write_back(target: Any, update: Any, what: str) -> None:
    if isinstance(target, ScalarValue):
        target.value = scalars.as_number(update)
    elif isinstance(target, Composite):
        target._bytes[:] = update._bytes
    elif isinstance(target, DataType):
        vars(target).update(vars(update))
    else:
        raise TypeError(f"{what} is changed in place, so it must be a Treadle value such as uint32(1), not {target!r}")


def install() -> None:
    """Connect the layers below, which cannot import the runtime, to it."""
    Host.call = call
    STAND_INS.update({zeros: constructors.zeros, empty: constructors.zeros, array: constructors.array})
