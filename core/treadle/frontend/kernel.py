"""`@kernel`, and the concrete kernels that a generic one stands for."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn
from typing import overload as typing_overload

from treadle.errors import CompileError
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Overload, Parameter
from treadle.frontend.lowering import Session
from treadle.frontend.module import Module, as_module, checked_options
from treadle.frontend.patterns import CompileTime, pattern_name
from treadle.frontend.source import Source, undecorated
from treadle.frontend.values import zero
from treadle.ir import nodes
from treadle.types import scalars
from treadle.types.annotations import annotations_of, defining_scope
from treadle.types.arrays import FixedArrayType
from treadle.types.describe import accepts, as_type, is_generic, type_name, type_of


class Kernel:
    """A function that `launch` runs once for each thread. Its body is read at its first launch.

    `code_transformers` rewrite its syntax tree first. `source` gives its text where Python has not kept it.
    """

    __name__: str

    def __init__(
        self,
        func: Callable[..., Any],
        key: str | None = None,
        module: Module | None = None,
        options: dict[str, Any] | None = None,
        code_transformers: Sequence[ast.NodeTransformer] | None = None,
        source: str | None = None,
    ) -> None:
        if not inspect.isfunction(func):
            raise TypeError(f"a kernel is made from a function, not from {type(func).__name__}")
        if key is not None and not isinstance(key, str):
            raise TypeError(f"a kernel's key is a string, not {type(key).__name__}")
        functools.update_wrapper(self, func, updated=())
        func = undecorated(func)
        self.func = func
        self.key = key or self.__name__
        self.module = as_module(module or func.__module__ or "__main__")
        self.options = checked_options(options or {})
        self._overload = Overload(func, source=Source(func, source, code_transformers or ()))
        self._overload.name = self.key
        self.parameters = _kernel_parameters(self._overload)
        self.is_generic = any(is_generic(parameter.type) for parameter in self.parameters)
        self.launch_state: Any = None  # the runtime's
        self.compiled: Any = None  # the compiler's
        self.overloads: dict[tuple[Any, ...], Kernel] = {}
        self._is_declared = False  # by `overload`
        self._captured: dict[Any, Any] = {}
        self.module.add(self)

    def instantiate(self, types: Sequence[Any]) -> "Kernel":
        """The concrete kernel for one type for each parameter."""
        if not self.is_generic:
            return self
        if known := self.overloads.get(tuple(types)):
            return known
        parameters = []
        for parameter, type_ in zip(self.parameters, types, strict=True):
            if is_generic(type_) or not accepts(parameter.type, type_):
                raise TypeError(f"{self._what(parameter)} must be {type_name(parameter.type)}, not {type_name(type_)}")
            parameters.append(replace(parameter, type=type_))
        instance = copy.copy(self)
        instance.parameters, instance.is_generic, instance.overloads = tuple(parameters), False, {}
        instance.launch_state = instance.compiled = None
        return self.overloads.setdefault(tuple(types), instance)

    def infer(self, values: Sequence[Any]) -> "Kernel":
        """The concrete kernel for these arguments."""
        types, numbers = [], []
        for k, (parameter, value) in enumerate(zip(self.parameters, values, strict=True)):
            try:
                types.append(type_of(value) if is_generic(parameter.type) else parameter.type)
            except TypeError as error:
                raise TypeError(f"{self._what(parameter)} is generic, and {error}") from None
            if type(value) in (int, float) and is_generic(parameter.type):
                numbers.append(k)
        # A Python number has no type of its own, so it follows an overload that the other arguments pick.
        if numbers and tuple(types) not in self.overloads:
            for known, instance in self.overloads.items():
                pairs = enumerate(zip(known, types, strict=True))
                fits = all(_is_same_kind(*pair) if k in numbers else pair[0] == pair[1] for k, pair in pairs)
                if fits and instance._is_declared:
                    return instance
        for k in numbers:
            if self.parameters[k].type is scalars.Float:
                types[k] = scalars.float32
        return self.instantiate(types)

    def add_overload(self, arg_types: Mapping[str, Any] | Sequence[Any]) -> "Kernel":
        """The same as `overload(kernel, arg_types)`."""
        if not self.is_generic:
            raise TypeError(f"kernel `{self.key}` is not generic, so it cannot be overloaded")
        instance = self.instantiate(self._in_order(arg_types))
        instance._is_declared = True
        return instance

    def get_overload(self, arg_types: Mapping[str, Any] | Sequence[Any]) -> "Kernel | None":
        """The concrete form with these types if it has been declared or launched, or else None."""
        return self.overloads.get(self._in_order(arg_types))

    def _in_order(self, arg_types: Mapping[str, Any] | Sequence[Any]) -> tuple[Any, ...]:
        types = {parameter.name: parameter.type for parameter in self.parameters}
        if not isinstance(arg_types, Mapping):
            if len(arg_types) != len(types):
                raise TypeError(
                    f"an overload of kernel `{self.key}` needs {len(types)} types, or a dict of them by name"
                )
            arg_types = dict(zip(types, arg_types, strict=True))
        if unknown := arg_types.keys() - types.keys():
            raise TypeError(f"kernel `{self.key}` has no parameter `{min(unknown)}`")
        return tuple(as_type(type_) for type_ in (types | dict(arg_types)).values())

    def lower(self) -> nodes.Function:
        """The IR of this concrete kernel, with one parameter for each leaf of each of its own."""
        session = Session((self.module.options | self.options)["max_unroll"], dict(self._captured))
        arguments = {parameter.name: zero(parameter.type) for parameter in self.parameters}
        try:
            function = session.lower(self._overload, arguments, is_kernel=True).function
        except Problem as problem:
            raise problem.as_error() from None
        except RecursionError:
            raise CompileError(f"kernel `{self.key}` has an expression that is nested too deeply") from None
        self._captured.update(session.captured)
        return function

    def _what(self, parameter: Parameter) -> str:
        return f"argument `{parameter.name}` of kernel `{self.key}`"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"kernel `{self.key}` cannot be called; use launch({self.key}, dim=..., inputs=[...])")

    def __repr__(self) -> str:
        return f"<treadle kernel {self.key}({', '.join(f'{p.name}: {type_name(p.type)}' for p in self.parameters)})>"


class DerivedKernel(Kernel):
    """A concrete kernel whose IR is made from another's. `layouts` is as `Signature` takes it."""

    def __init__(
        self,
        primal: Kernel,
        parameters: Sequence[Parameter],
        lower: Callable[[], nodes.Function],
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        vars(self).update({name: getattr(primal, name) for name in ("__name__", "func", "key", "module", "options")})
        self.primal, self.parameters, self._lower = primal, tuple(parameters), lower
        self.layouts: dict[str, str] = {**getattr(primal, "layouts", {}), **(layouts or {})}
        self.is_generic, self.overloads = False, {}
        self.launch_state = self.compiled = None

    def lower(self) -> nodes.Function:
        return self._lower()


def _is_same_kind(declared: Any, default: Any) -> bool:
    return declared in scalars.FLOATS or (declared in scalars.INTEGERS and default is scalars.int32)


def _unpassable(pattern: Any) -> str:
    if pattern is CompileTime:
        return "a string, type or function; define the kernel inside a function that takes it"
    return pattern_name(pattern) + "; use a vector or a struct" * isinstance(pattern, tuple)


def _kernel_parameters(definition: Overload) -> tuple[Parameter, ...]:
    for parameter in definition.parameters:
        what = f"parameter `{parameter.name}` of kernel `{definition.name}`"
        if parameter.name not in definition.func.__annotations__:
            remedy = "; a kernel cannot be a method, so pass it what it needs" * (parameter.name == "self")
            raise TypeError(f"{what} needs a type annotation{remedy}")
        try:
            is_passable = not isinstance(as_type(parameter.type), FixedArrayType)
        except TypeError:
            is_passable = False
        if not is_passable:
            raise TypeError(f"{what} cannot be {_unpassable(parameter.type)}")
    if definition.result not in (Any, None):
        raise TypeError(f"kernel `{definition.name}` cannot return a value; write it to an array")
    return definition.parameters


@typing_overload
def kernel(f: Callable[..., Any]) -> Kernel: ...
@typing_overload
def kernel(
    *,
    name: str | None = None,
    enable_backward: bool | None = None,
    launch_bounds: tuple[int, ...] | int | None = None,
    cuda_max_registers: int | None = None,
    enable_cuda_smem_spilling: bool | None = None,
    module: Module | str | None = None,
    module_options: dict[str, Any] | None = None,
    grid_stride: bool | None = None,
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    f: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    enable_backward: bool | None = None,
    launch_bounds: tuple[int, ...] | int | None = None,
    cuda_max_registers: int | None = None,
    enable_cuda_smem_spilling: bool | None = None,
    module: Module | str | None = None,
    module_options: dict[str, Any] | None = None,
    grid_stride: bool | None = None,
) -> Any:
    """Make a function a kernel. Every parameter needs a type annotation.

    `module="unique"` gives it a module of its own. `launch_bounds`, `cuda_max_registers`,
    `enable_cuda_smem_spilling` and `grid_stride` are tuning hints that have no effect.
    """

    def decorate(func: Callable[..., Any]) -> Kernel:
        options = dict(module_options or {})
        if enable_backward is not None:
            options["enable_backward"] = enable_backward
        owner = Module(name or getattr(func, "__name__", "")) if module == "unique" else module and as_module(module)
        return Kernel(func, name, owner or None, options)

    return decorate if f is None else decorate(f)


def overload(kernel: Kernel | Callable[..., Any], arg_types: Mapping[str, Any] | Sequence[Any] | None = None) -> Kernel:
    """Declare a concrete form of a generic kernel, and give that form.

    `arg_types` has every parameter's type in order, or the generic ones by name. As a decorator on a `def` with the
    kernel's name and an empty body, it reads the types from the annotations and gives the generic kernel back.
    """
    if isinstance(kernel, Kernel):
        return kernel.add_overload(arg_types or ())
    generic = defining_scope(kernel).get(kernel.__name__) if inspect.isfunction(kernel) else None
    if not isinstance(generic, Kernel) or arg_types is not None:
        raise TypeError("overload() takes a generic kernel and types, or decorates a stub with that kernel's name")
    generic.add_overload({name: type_ for name, type_ in annotations_of(kernel).items() if name != "return"})
    return generic
