"""The kernel of `map`: each thread reads its element of every input, calls a function, and stores the results."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.frontend import access
from treadle.frontend.context import Lessons, Retry
from treadle.frontend.diagnostics import Problem, as_python_error
from treadle.frontend.function import Function, Overload, Parameter
from treadle.frontend.kernel import Kernel
from treadle.frontend.lambdas import LambdaSource
from treadle.frontend.library import builtin_for
from treadle.frontend.literals import settle, try_coerce
from treadle.frontend.lowering import Lowering, Session, lower_directly
from treadle.frontend.module import as_module
from treadle.frontend.overloads import resolve, typed_arguments
from treadle.frontend.places import value_of
from treadle.frontend.source import undecorated
from treadle.frontend.values import Typed, describe, zero
from treadle.ir import nodes
from treadle.types import scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_array_type, type_name

MASK = ArrayType(scalars.bool)


class Operand(NamedTuple):
    """An input as the code depends on it."""

    type: Any
    stretched: tuple[int, ...] = ()  # the axes of an array that are broadcast from size 1
    literal: Any = None  # stands for a plain number, whose `type` is only a default


class Mapping(NamedTuple):
    """All that a map's code depends on, apart from its function."""

    rank: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Any, ...] | None  # None makes arrays of whatever the function returns
    masked: tuple[int, ...] = ()  # the axes that have an array of bools, to say which threads along them run


def elementwise() -> None:
    """Stands for the source of a map's kernel, which is built as IR."""


class MapKernel(Kernel):
    """Its parameters are the inputs, the outputs, then the masks. With no function, it copies its input."""

    def __init__(self, function: Any, mapping: Mapping) -> None:
        self.name = "copy" if function is None else getattr(function, "__name__", "function").strip("<>")
        module = as_module(getattr(function, "__module__", None) or __name__)
        self.key = self.__name__ = "copy" if function is None else f"map_{self.name}"
        self.func, self.module, self.options, self.overloads = elementwise, module, {}, {}
        self.is_generic, self.launch_state, self.compiled = False, None, None
        self.mapping, callee = mapping, _as_callee(function)
        with as_python_error(self.name):
            self._build(callee)

    def _build(self, callee: Any) -> None:
        """With the first types for the plain numbers that work."""
        problems = []
        for types in _typings(callee, self.mapping.inputs):
            build = functools.partial(self._lower_body, callee=callee, types=types)
            try:
                return lower_directly(_BODY, self.module.options["max_unroll"], build)
            except Problem as problem:
                problems.append(problem)
        raise problems[0]

    def _lower_body(self, ctx: Lowering, callee: Any, types: Sequence[Any]) -> None:
        builder, mapping, body = ctx.builder, self.mapping, ctx.builder.current
        thread = [access.thread_index(ctx, axis) for axis in range(mapping.rank)]
        parameters: list[Parameter] = []

        def parameter(name: str, type_: Any) -> Typed:
            parameters.append(Parameter(name, type_))
            leaves = [nodes.Value(scalar) for scalar, _ in type_._leaves_]
            body.params += leaves
            return Typed(type_, leaves)

        def element(name: str, type_: Any, keys: Sequence[Any]) -> Any:
            return access.subscript(ctx, parameter(name, type_), keys, name)

        with builder.region() as work:
            arguments = []
            for number, (operand, type_) in enumerate(zip(mapping.inputs, types, strict=True)):
                name = "src" if callee is None else f"input{number}"
                if not is_array_type(type_):
                    arguments.append(parameter(name, type_))
                    continue
                own_axes = thread[mapping.rank - type_.ndim :]
                keys = [0 if axis in operand.stretched else index for axis, index in enumerate(own_axes)]
                arguments.append(value_of(ctx, element(name, type_, keys)))
            results = self._results(arguments[0] if callee is None else ctx.call(callee, *arguments))
            self.outputs = mapping.outputs or tuple(ArrayType(settle(each).type, mapping.rank) for each in results)
            for number, (result, type_) in enumerate(zip(results, self.outputs, strict=True)):
                if not (value := try_coerce(ctx, result, type_.dtype)):
                    wanted = type_name(type_.dtype)
                    raise Problem(f"`{self.name}` gives {describe(result)}, but its output array holds {wanted}")
                element("dest" if callee is None else f"output{number}", type_, thread).write(ctx, value)
        masks = [element(f"mask{k}", MASK, [thread[axis]]).read(ctx).leaf for k, axis in enumerate(mapping.masked)]
        builder.branch(builder.all(masks), work, nodes.Region())
        self.parameters, self._function = tuple(parameters), nodes.Function(self.key, body)

    def _results(self, returned: Any) -> tuple[Any, ...]:
        results = returned if type(returned) is tuple else (returned,)
        if not results or any(not isinstance(each, Typed) or is_array_type(each.type) for each in settle(results)):
            raise Problem(f"map needs values to store, but `{self.name}` returns {describe(returned)}")
        if self.mapping.outputs is not None and (count := len(self.mapping.outputs)) != len(results):
            raise Problem(
                f"`{self.name}` returns {describe(returned)}, but `out` has {count} array{'s' * (count != 1)}"
            )
        return results

    def lower(self) -> nodes.Function:
        return self._function


_BODY = Overload(elementwise, is_library=True)


def _as_callee(function: Any) -> Any:
    if function is None or isinstance(function, Function):
        return function
    if inspect.isfunction(plain := undecorated(function)) and not builtin_for(function):
        source = LambdaSource(plain) if plain.__code__.co_name == "<lambda>" else None
        return Function(plain.__name__, Overload(plain, source=source))
    return builtin_for(function) or function


def _typings(callee: Any, inputs: Sequence[Operand]) -> Iterator[tuple[Any, ...]]:
    """The types of the inputs, best guess first. A plain number is an argument, yet adapts as a literal does."""
    defaults = tuple(each.type for each in inputs)
    if all(each.literal is None for each in inputs):
        yield defaults
        return
    guesses = [_annotated(callee, inputs) or defaults]
    met = [_element(each.type)._scalar_ for each in inputs if each.literal is None]
    for kinds in (float,), (int, float):
        for scalar in (scalar for scalar in met if scalar in scalars.FLOATS or scalar in scalars.INTEGERS):
            adapts = set(kinds) - ({float} if scalar in scalars.INTEGERS else set())
            guesses.append(tuple(scalar if type(each.literal) in adapts else each.type for each in inputs))
    yield from dict.fromkeys(guesses)


def _element(type_: Any) -> Any:
    return type_.dtype if is_array_type(type_) else type_


def _annotated(callee: Any, inputs: Sequence[Operand]) -> tuple[Any, ...] | None:
    """The types that a call with literals for the plain numbers would give them."""
    if not isinstance(callee, Function) or callee._overloads[0].is_intrinsic:
        return None
    samples = tuple(zero(_element(each.type)) if each.literal is None else each.literal for each in inputs)
    try:
        binding = resolve(callee, samples, {})
        arguments = typed_arguments(Lowering(Session(0, {}), _BODY, Lessons(), False), binding)[0]
    except (Problem, Retry):
        return None
    found = {source: getattr(arguments[name], "type", None) for name, source in binding.sources.items()}
    return tuple(each.type if each.literal is None else found.get(k) or each.type for k, each in enumerate(inputs))
