"""Calls of built-ins, operators and users' functions from plain Python."""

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
from treadle.runtime.creation import zeros
from treadle.runtime.plan import plan_of
from treadle.runtime.tensors import as_array
from treadle.stdlib import constructors
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.composites import Composite
from treadle.types.describe import type_of
from treadle.types.host import Host
from treadle.types.packing import held_arrays, unpack_plain
from treadle.types.scalars import DataType, ScalarValue
from treadle.types.structs import is_struct_type


def call(callee: Function[..., Any] | str, /, *args: Any, **keywords: Any) -> Any:
    function: Function[..., Any] = BUILTINS[callee] if isinstance(callee, str) else callee
    args = tuple(map(_normalised, args))
    keywords = {name: _normalised(value) for name, value in keywords.items()}
    kernel = _kernel_for(function, args, keywords)
    if kernel.is_constant:
        return _rebuilt(kernel.outputs[0], (python_value(part) for part in typed_parts(kernel.outputs)))

    given = {}
    for parameter in kernel.binding.overload.parameters:
        source = kernel.binding.sources.get(parameter.name)
        if parameter.name in kernel.inputs:
            given[parameter.name] = (
                _argument(source, args, keywords) if source is not None else _normalised(parameter.default)
            )
    values = [value for name, sample in kernel.inputs.items() for value in _parts_like(sample, given[name])]
    output = np.empty(kernel.output_size + 8, np.uint8)
    plan_of(kernel).call([*values, output])

    data, places = output.tobytes(), zip(typed_parts(kernel.outputs), kernel.output_offsets, strict=True)
    parts = (_unpacked(part.type, data[offset : offset + part.type._size_], values) for part, offset in places)
    result, *updates = _rebuilt(kernel.outputs, parts)
    for name, update in zip(kernel.changed, updates, strict=True):
        _write_back(given[name], update, f"`{name}` of {function.key}()")
    return result


def _argument(source: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if isinstance(source, tuple):
        return tuple(args[k] for k in source)
    return args[source] if isinstance(source, int) else keywords[source]


def _normalised(value: Any) -> Any:
    if type(value) in (int, float, bool) or isinstance(value, DataType | array | type):
        return value
    if type(value) in (tuple, list):
        return tuple(map(_normalised, value))
    if (number := scalars.as_number(value)) is not None:
        return number
    return as_array(value, ArrayType(Any, Any), False, "an argument") if hasattr(value, "__dlpack__") else value


def _kind(value: Any, keeps_integers: bool) -> Any:
    """What the code for an argument depends on."""
    if type(value) is tuple:
        return tuple([_kind(item, keeps_integers) for item in value])
    if isinstance(value, array):
        return value.__treadle_type__
    if isinstance(value, DataType | float) or (isinstance(value, int) and not keeps_integers):
        return type(value)
    return (type(value), value, "known")


def _sample(value: Any, keeps_values: bool, keeps_integers: bool) -> Any:
    if type(value) is tuple:
        return tuple(_sample(item, keeps_values, keeps_integers) for item in value)
    if isinstance(value, array) or (isinstance(value, DataType) and not keeps_values):
        return zero(type_of(value))
    if isinstance(value, int | float) and not keeps_values and not (keeps_integers and isinstance(value, int)):
        return type(value)(0)
    try:
        return adopt(value, "the argument")
    except Problem as problem:
        raise TypeError(problem.message) from None


def _kernel_for(function: Function[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> HostKernel:
    is_intrinsic = function._overloads[0].is_intrinsic
    keeps_integers = any(each.type is CompileTime for overload in function._overloads for each in overload.parameters)
    key = None if is_intrinsic else (_kind((*args, *keywords.values()), keeps_integers), *keywords)
    try:
        kernel = function._host_calls.get(key)
    except TypeError as error:
        raise TypeError(f"{function.key}() cannot take these arguments: {error}") from None
    if kernel is None:
        samples = _sample((args, tuple(keywords.values())), is_intrinsic, keeps_integers)
        with compiling():
            kernel = HostKernel(function, samples[0], dict(zip(keywords, samples[1], strict=True)))
        if key:
            function._host_calls[key] = kernel
    return kernel


def _parts_like(sample: Any, value: Any) -> list[Any]:
    if type(sample) is tuple:
        return [part for pair in zip(sample, value, strict=False) for part in _parts_like(*pair)] if sample else []
    return [value] if isinstance(sample, Typed) else []


def _rebuilt(sample: Any, parts: Iterator[Any]) -> Any:
    if type(sample) is tuple:
        return tuple([_rebuilt(item, parts) for item in sample])
    return next(parts) if isinstance(sample, Typed) else sample


def _unpacked(type_: Any, data: bytes, arguments: list[Any]) -> Any:
    if isinstance(type_, ArrayType):
        return _returned_array(type_, data, arguments)
    value = unpack_plain(type_, data)
    for name, field in type_._fields_.items() if is_struct_type(type_) else ():
        if isinstance(field.type, ArrayType) or is_struct_type(field.type):
            setattr(
                value, name, _unpacked(field.type, data[field.offset : field.offset + field.type._size_], arguments)
            )
    return value


def _returned_array(type_: ArrayType, data: bytes, arguments: list[Any]) -> array | None:
    def leaves(descriptor: bytes) -> list[Any]:
        return [scalar.from_bytes(descriptor, offset) for scalar, offset in type_._leaves_]

    if not leaves(data)[-1]:
        return None
    held = [each for value in arguments if isinstance(value, DataType) for _, _, each in held_arrays(value)]
    for candidate in (*arguments, *held):
        if getattr(candidate, "__treadle_type__", None) == type_ and leaves(
            candidate.__treadle_descriptor__()
        ) == leaves(data):
            return candidate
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
    STAND_INS.update({zeros: constructors.zeros, array: constructors.array})
