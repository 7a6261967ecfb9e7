"""What `op` was told, checked once, and what follows from it for the inputs of one call."""

import dis
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.frontend.function import Parameter
from treadle.frontend.kernel import Kernel
from treadle.interop.ops import dtypes
from treadle.interop.ops.shapes import ShapeRule
from treadle.interop.ops.specs import TensorSpec
from treadle.runtime.array import array
from treadle.types import scalars
from treadle.types.annotations import annotations_of
from treadle.types.arrays import ArrayType
from treadle.types.describe import accepts, as_type, is_generic, type_name, type_of
from treadle.types.scalars import Identified

_CAPACITY = 256  # resolutions that are remembered
_INT = frozenset({int})


class Resolution(NamedTuple):
    """All is by parameter name, and shapes count elements."""

    types: dict[str, Any]  # concrete
    arrays: dict[str, TensorSpec]  # inputs and outputs
    stored: dict[str, Any]  # the dtype of each plain value that came as a tensor
    dim: tuple[Any, ...]


class Declaration:
    def __init__(self, body: Any, outputs: Mapping[str, Any], dim: Any, inout: Iterable[str]) -> None:
        self.body = body
        self.is_kernel = isinstance(body, Kernel)
        if not self.is_kernel and not (inspect.isfunction(body) or inspect.ismethod(body)):
            raise TypeError(f"op takes a kernel or a Python function, not {type(body).__name__}")
        if not isinstance(outputs, Mapping):
            raise TypeError(f"`outputs` maps parameter names to shapes, so it cannot be a {type(outputs).__name__}")
        self.name: str = body.key if self.is_kernel else body.__name__
        parameters = body.parameters if self.is_kernel else _parameters_of(body)
        self.parameters: dict[str, Parameter] = {each.name: each for each in parameters}
        self.inputs = tuple(name for name in self.parameters if name not in outputs)
        self.inout = (inout,) if isinstance(inout, str) else tuple(inout)
        self.results = (*outputs, *self.inout)
        self._check_results()
        for name in () if self.is_kernel else filter(lambda name: _is_replaced_unused(body, name), self.results):
            message = f"the function of op `{self.name}` assigns to the name `{name}`, which does not change the result"
            warnings.warn(f"{message}; write to the array, as with `copy({name}, ...)`", stacklevel=3)

        self.outputs = {
            name: ShapeRule(rule, f"the shape of output `{name}` of op `{self.name}`", self.inputs)
            for name, rule in outputs.items()
        }
        if dim is not None and not self.is_kernel:
            raise TypeError(f"op `{self.name}` is a Python function, which gives each launch its own `dim`")
        first = self.outputs.get(self.results[0])
        self.defaults_to_one_thread = dim is None and first is not None and first.is_one_element
        dim = self.results[0] if dim is None else dim
        self.dim = ShapeRule(dim, f"`dim` of op `{self.name}`", tuple(self.parameters))
        self.shaping = frozenset(name for rule in (*self.outputs.values(), self.dim) for name in rule.names)
        self._resolutions: dict[tuple[Any, ...], Resolution] = {}

    def _check_results(self) -> None:
        if not self.results:
            raise ValueError(f"op `{self.name}` would return nothing: name a parameter in `outputs` or in `inout`")
        for name in self.results:
            if name not in self.parameters:
                raise ValueError(f"op `{self.name}` has no parameter `{name}`; it has {', '.join(self.parameters)}")
            if self.results.count(name) > 1:
                raise ValueError(f"`{name}` is named twice in `outputs` and `inout` of op `{self.name}`")
            if not self.takes_array(name) and self.parameters[name].type is not Any:
                raise TypeError(f"op `{self.name}` cannot return `{name}`, which is not annotated as an array")

    def takes_array(self, name: str) -> bool:
        return isinstance(self.parameters[name].type, ArrayType)

    def takes_value(self, name: str) -> bool:
        """Whether the parameter is a number, a vector or a matrix."""
        return getattr(self.parameters[name].type, "_scalar_", None) is not None

    def what(self, name: str) -> str:
        return f"argument `{name}` of op `{self.name}`"

    def resolve(self, inputs: Sequence[Any]) -> Resolution:
        """`inputs` has a `TensorSpec` for each tensor, and every other value itself."""
        key = tuple(map(self._kind_of, self.inputs, inputs))
        if None in key:
            return self._resolve(inputs)
        if (known := self._resolutions.get(key)) is None:
            if len(self._resolutions) >= _CAPACITY:
                self._resolutions.clear()
            known = self._resolutions[key] = self._resolve(inputs)
        return known

    def _kind_of(self, name: str, value: Any) -> Any:
        """What a resolution depends on in an input, or None if that cannot be a key, as symbolic sizes cannot."""
        if type(value) is TensorSpec:
            return value if type(value.shape) is tuple and _INT.issuperset(map(type, value.shape)) else None
        if name not in self.shaping:
            return type(value)
        return value if type(value) is int else None

    def _resolve(self, inputs: Sequence[Any]) -> Resolution:
        given = dict(zip(self.inputs, inputs, strict=False))
        found = Resolution({}, {}, {}, ())
        for name, value in given.items():
            if isinstance(value, TensorSpec):
                self._resolve_tensor(name, value, found)
            elif name in self.inout or (self.takes_array(name) and value is not None):
                raise TypeError(f"{self.what(name)} must be a tensor, not {type(value).__name__}")
        values = {name: value for name, value in given.items() if name not in found.stored} | found.arrays
        declared = self._declared_types(found.types)
        for name, rule in self.outputs.items():
            found.arrays[name] = self._resolve_output(name, rule.shape(values), declared[name], found.types)
        for name, type_ in declared.items():
            if name not in found.types:
                found.types[name] = self._type_of_other(name, type_, given.get(name), found)
        return found._replace(dim=self.dim.shape(values | found.arrays) if self.is_kernel else ())

    def _resolve_tensor(self, name: str, spec: TensorSpec, found: Resolution) -> None:
        wanted = self.parameters[name].type
        if wanted is None:
            raise TypeError(f"{self.what(name)} is a tensor, so it needs an annotation such as `array[float]`")
        if wanted is Any and (spec.shape or name in self.inout):
            wanted = ArrayType(Any, Any)
        if isinstance(wanted, ArrayType):
            elements = found.arrays[name] = dtypes.as_elements(spec, wanted, self.what(name))
            found.types[name] = ArrayType(elements.dtype, len(elements.shape))
        else:
            found.stored[name], declared = dtypes.as_value(spec, wanted, self.what(name))
            if not is_generic(wanted):  # otherwise it follows the arrays, as a Python number does
                found.types[name] = declared

    def _declared_types(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the first `overload` that fits the tensors, or else the annotations."""
        for instance in self.body.overloads.values() if self.is_kernel else ():
            types = {each.name: each.type for each in instance.parameters}
            if instance._is_declared and all(types[name] == type_ for name, type_ in known.items()):
                return types
        return {name: each.type for name, each in self.parameters.items()}

    def _leaders(self, known: Mapping[str, Any], first: Sequence[str] = ()) -> list[Any]:
        """The dtypes of the array inputs, from the one that generic parameters should most likely follow."""
        names = [name for name in self.inputs if isinstance(known.get(name), ArrayType)]
        names.sort(key=lambda name: (not is_generic(self.parameters[name].type), name not in first))
        return [known[name].dtype for name in names]

    def _resolve_output(self, name: str, shape: tuple[Any, ...], wanted: Any, known: Mapping[str, Any]) -> TensorSpec:
        wanted = ArrayType(Any, Any) if wanted is Any else wanted
        what, dtype = f"output `{name}` of op `{self.name}`", wanted.dtype
        if is_generic(dtype) and not (dtype := dtypes.following(dtype, self._leaders(known, self.outputs[name].names))):
            raise TypeError(f"{what} is {wanted}, and no input decides its dtype; declare it with `overload`")
        if not accepts(wanted, ArrayType(dtype, len(shape))) and (shape or wanted.ndim != 1):
            advice = "shapes count elements, without the axes of a vector or matrix"
            raise ValueError(f"{what} is {wanted}, so it cannot have the shape {shape}; {advice}")
        return TensorSpec(shape, dtype)

    def _type_of_other(self, name: str, wanted: Any, value: Any, found: Resolution) -> Any:
        if name in self.outputs:
            shape, dtype = found.arrays[name]
            return ArrayType(dtype, len(shape) if getattr(wanted, "ndim", Any) is Any else wanted.ndim)
        if wanted is None or not is_generic(wanted):
            return wanted
        if name not in found.stored and not self.is_kernel and scalars.as_number(value) is None:
            return None
        try:
            own = found.stored.get(name) or type_of(0 if _is_symbolic_integer(value) else value)
        except TypeError as error:
            raise TypeError(f"{self.what(name)} is generic, and {error}") from None
        if own in (*scalars.FLOATS, *scalars.INTEGERS) and not isinstance(value, scalars.ScalarValue):
            kinds = scalars.FLOATS if own in scalars.FLOATS else (*scalars.FLOATS, *scalars.INTEGERS)
            leaders = [dtype._scalar_ for dtype in self._leaders(found.types) if dtype._scalar_ in kinds]
            own = dtypes.following(wanted, [*leaders, own, scalars.float32]) or own
        if not accepts(wanted, own):
            raise TypeError(f"{self.what(name)} must be {type_name(wanted)}, not {type_name(own)}")
        return own


def _is_symbolic_integer(value: Any) -> bool:
    return hasattr(type(value), "__index__") and scalars.as_number(value) is None and not isinstance(value, Identified)


def _is_replaced_unused(function: Callable[..., Any], name: str) -> bool:
    """Whether the first thing that a function does with a parameter is to assign to it."""
    for instruction in dis.get_instructions(function):
        # Some instructions are two in one, such as STORE_FAST_LOAD_FAST.
        actions = re.findall("LOAD_(?:FAST|DEREF|CLOSURE)|STORE_(?:FAST|DEREF)", instruction.opname)
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        for action, each in zip(actions, names, strict=False):
            if each == name:
                return action.startswith("STORE")
    return False


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    annotations, found = annotations_of(function), []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"an op passes arguments by name, so `{function.__name__}` cannot have `{parameter}`")
        found.append(Parameter(name, _annotated_type(annotations.get(name)), parameter.default))
    return found


def _annotated_type(annotation: Any) -> Any:
    """None for a parameter that takes any Python object, and no tensor."""
    try:
        return ArrayType(Any, Any) if annotation is array else as_type(annotation)
    except TypeError:
        return None
