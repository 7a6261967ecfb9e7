"""A kernel or a Python function, with its arguments: the thing that is to be differentiated."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.frontend.kernel import Kernel
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.tape.arithmetic import float_leaves
from treadle.types.packing import held_arrays
from treadle.types.structs import Struct

Differentiable = Kernel | Callable[..., Any]
Mask = Sequence[tuple[str | int, str | int]]


class Subject:
    """`placement` goes to the launch of a kernel."""

    def __init__(
        self, function: Differentiable, dim: Any, inputs: Sequence[Any] | None, outputs: Any, **placement: Any
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a kernel or a Python function, not {type(function).__name__}")
        self.function, self.dim, self.placement = function, dim, placement
        self.name: str = getattr(function, "key", None) or getattr(function, "__name__", repr(function))
        self.inputs, self.outputs = _listed("inputs", inputs), _listed("outputs", outputs)
        if isinstance(function, Kernel) and (dim is None or not self.outputs):
            raise ValueError(f"kernel `{self.name}` needs `dim` and `outputs`")
        self.input_names, self._output_names = labels_of(function, len(self.inputs))
        self.returns_one = False
        self._arguments = [*self.inputs], [*self.outputs]

    def include_fields(self) -> None:
        """Count the arrays in struct arguments as further inputs and outputs."""
        for values, names in (self.inputs, self.input_names), (self.outputs, self._output_names):
            del names[len(values) :]  # those of parameters that take their defaults
            for value, name in [*zip(values, names, strict=False)]:
                for _, field, a in held_arrays(value) if isinstance(value, Struct) else ():
                    values.append(a)
                    names.append(f"{name}.{field}")

    def output_name(self, number: int) -> str:
        return self._output_names[number] if number < len(self._output_names) else f"output_{number}"

    def evaluate(self) -> list[Any]:
        """Run it, and return its results."""
        if isinstance(self.function, Kernel):
            launch(self.function, self.dim, *self._arguments, **self.placement)
            return self.outputs
        results = self.function(*self._arguments[0])
        self.returns_one = isinstance(results, array)
        if results is None and self.outputs:
            return self.outputs
        if not isinstance(results, array | list | tuple):
            raise TypeError(
                f"`{self.name}` must return a Treadle array or a list of them, not {type(results).__name__}"
            )
        return [results] if isinstance(results, array) else [*results]

    @contextlib.contextmanager
    def repeatable(self, restores_inputs: bool) -> Iterator[Callable[[], None]]:
        """Gives a function that puts the arguments back as they are now. The end of the block calls it too."""
        restored = [*self.outputs, *self.inputs * (restores_inputs or isinstance(self.function, Kernel))]
        arrays = [a for value in restored for a in _arrays_in(value) if a.writable]
        with paused():
            saved = [(a, a._clone()) for a in arrays]

            def restore() -> None:
                for a, values in saved:
                    copy(a, values)

            try:
                yield restore
            finally:
                restore()

    def pairs(self, results: Sequence[Any], mask: Mask | None) -> list[tuple[int, int]]:
        """The numbers of the inputs and results that have gradients, in the pairs that `mask` allows."""
        sources = [k for k, a in enumerate(self.inputs) if self.is_checked(a)]
        targets = [k for k, a in enumerate(results) if self.is_checked(a)]
        if not sources or not targets:
            raise ValueError(f"`{self.name}` needs an input and an output that are arrays with requires_grad=True")
        pairs = [(source, target) for source in sources for target in targets]
        if not mask:
            return pairs
        names = self.input_names, [self.output_name(k) for k in range(len(results))]
        wanted = {tuple(map(self._number, pair, names, ("input", "output"))) for pair in mask}
        return [pair for pair in pairs if pair in wanted]

    @staticmethod
    def is_checked(value: Any) -> bool:
        return has_floats(value) and value.requires_grad and value.dtype._scalar_ is not None

    def _number(self, key: str | int, names: list[str], role: str) -> int:
        if key not in names and key not in range(len(names)):
            raise ValueError(f"`{self.name}` has no {role} {key!r}; its {role}s are {', '.join(names)}")
        return names.index(key) if isinstance(key, str) else key


def labels_of(function: Differentiable, input_count: int) -> tuple[list[str], list[str]]:
    """The names of the inputs, and for a kernel those of the outputs."""
    if isinstance(function, Kernel):
        names = [parameter.name for parameter in function.parameters]
        return names[:input_count], names[input_count:]
    try:
        names = [p.name for p in inspect.signature(function).parameters.values() if p.kind < p.VAR_POSITIONAL]
    except ValueError:  # which a function from C may raise
        names = []
    return [names[k] if k < len(names) else f"input_{k}" for k in range(input_count)], []


def has_floats(value: Any) -> bool:
    return isinstance(value, array) and bool(float_leaves(value.dtype))


def _arrays_in(value: Any) -> list[array]:
    if isinstance(value, Struct):
        return [a for _, _, a in held_arrays(value)]
    return [value] if isinstance(value, array) else []


def _listed(name: str, values: Any) -> list[Any]:
    if values is not None and not isinstance(values, list | tuple):
        raise TypeError(f"`{name}` must be a list of arguments, not {type(values).__name__}")
    return [*(values or ())]
