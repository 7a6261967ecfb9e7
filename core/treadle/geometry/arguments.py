"""The checks on arguments that the four kinds of object have in common."""

import operator
from typing import Any

import numpy as np

from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.tensors import as_array
from treadle.types.arrays import ArrayType


def as_count(value: Any, what: str, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if operator.index(value) < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return operator.index(value)


def require_device(given: array, device: Device, what: str) -> None:
    if given.device is not device:
        raise ValueError(f"{what} must be on {device}, where its object is, not on {given.device}")


def one_for_each(value: Any, dtype: Any, count: int, device: Device, what: str, each: str) -> array:
    """`value` as an array of `count` elements on `device`."""
    given = as_array(value, ArrayType(dtype), False, what)
    require_device(given, device, what)
    if len(given) != count:
        raise ValueError(f"{what} must have {count} elements, one for each {each}, not {len(given)}")
    return given


def host_copy(values: array) -> np.ndarray:
    """Contiguous, and out of the reach of other threads, so that it stays as it was checked."""
    return np.array(values._values(), order="C")


def refuse_capture(device: Device, name: str, remedy: str) -> None:
    """For what is built on the host. `remedy` is what a graph can capture in its place."""
    if device.is_capturing:
        raise NotImplementedError(
            f"a {name} is built on the host, which a graph cannot capture; build it first, and capture {remedy}"
        )
