"""The shapes that a declaration gives for outputs and `dim`: names, constants, or functions of inputs."""

import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

from treadle.interop.ops.specs import TensorSpec
from treadle.types.arrays import MAX_RANK
from treadle.types.describe import type_name


class _Input:
    """What a shape function gets for an array."""

    def __init__(self, spec: TensorSpec) -> None:
        self.shape, self.dtype, self.ndim, self.size = spec.shape, spec.dtype, len(spec.shape), math.prod(spec.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"array(shape={self.shape}, dtype={type_name(self.dtype)})"


class ShapeRule:
    def __init__(self, rule: Any, what: str, known: Collection[str]) -> None:
        self.rule, self.what = rule, what
        self.names: tuple[str, ...] = ()
        if isinstance(rule, str):
            self.names = (rule,)
        elif callable(rule):
            named = inspect.signature(rule).parameters.values()
            self.names = tuple(each.name for each in named if each.name in known or each.default is each.empty)
        else:
            self.rule = self._checked(rule)
        for name in self.names:
            if name not in known:
                raise ValueError(f"{what} names `{name}`, which is not one of: {', '.join(known)}")

    @property
    def is_one_element(self) -> bool:
        """Whether the shape has one element whatever the inputs are."""
        return isinstance(self.rule, tuple) and math.prod(self.rule) == 1

    def shape(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """`values` has the `TensorSpec` of each array, in elements, and the value of each constant."""
        for name in self.names:
            if name not in values:
                raise TypeError(
                    f"{self.what} depends on `{name}`, so that must be a Python number and not a tensor "
                    "(under `jax.jit`, a static argument)"
                )
        if isinstance(self.rule, str):
            value = values[self.rule]
            if value is None:
                raise TypeError(f"{self.what} is that of `{self.rule}`, which is None")
            return value.shape if isinstance(value, TensorSpec) else self._checked(value)
        if not callable(self.rule):
            return self.rule
        given = {name: values[name] for name in self.names}
        inputs = {name: _Input(value) if isinstance(value, TensorSpec) else value for name, value in given.items()}
        return self._checked(self.rule(**inputs))

    def _checked(self, given: Any) -> tuple[Any, ...]:
        sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
        if not all(hasattr(size, "__index__") and not isinstance(size, bool) for size in sizes):
            raise TypeError(f"{self.what} must be an integer or a tuple of integers, not {given!r}")
        if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
            raise ValueError(f"{self.what} must have at most {MAX_RANK} sizes, none negative, but is {given!r}")
        return tuple(int(size) if type(size).__module__.startswith(("numpy", "treadle")) else size for size in sizes)
