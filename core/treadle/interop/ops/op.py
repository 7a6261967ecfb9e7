"""`op`."""

import copy
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.frontend.kernel import Kernel
from treadle.interop.ops import bytecode
from treadle.interop.ops.declaration import Declaration
from treadle.interop.ops.frameworks import Framework, common_framework
from treadle.interop.ops.objects import Stamped, meshes_with_points, settle, with_points_last
from treadle.runtime.handles import Handle
from treadle.runtime.tensor_rules import is_tensor

if TYPE_CHECKING:
    from treadle.interop.ops.primal import Primal

_Route = Callable[..., Sequence[Any]]


class Op:
    """A kernel or function as a function on tensors. `op` makes one."""

    def __init__(self, declaration: Declaration) -> None:
        functools.update_wrapper(self, declaration.body, ("__name__", "__qualname__", "__doc__"), ())
        del self.__wrapped__  # type: ignore[attr-defined]
        self.__module__ = _running_module() or declaration.body.__module__
        bytecode.prepare_tracers(Op.__call__)
        self._declaration = declaration
        self._names = declaration.inputs
        self._defaults = {
            name: default
            for name in self._names
            if (default := declaration.parameters[name].default) is not inspect.Parameter.empty
        }
        self._count, self._is_single = len(self._names), len(declaration.results) == 1
        self._operators: dict[tuple[int, ...], Primal] = {}  # by the positions of meshes that bring their points
        self._wrapped: dict[tuple[Framework, tuple[int, ...]], _Route] = {}
        self._routes: dict[tuple[Any, ...], _Route] = {}  # by the types of the arguments

    @property
    def __signature__(self) -> inspect.Signature:
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        parameters = [inspect.Parameter(name, kind, default=self._defaults.get(name, empty)) for name in self._names]
        # A function's keyword-only parameters can lack a default after one that has it.
        return inspect.Signature(parameters, __validate_parameters__=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._count:
            args = self._bound(args, kwargs)
        results = (self._routes.get(tuple(map(type, args))) or bytecode.call_untraced(self._route, args))(*args)
        return results[0] if self._is_single else tuple(results)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, named = self._names[len(args) :], {**self._defaults, **kwargs}
        unexpected = [name for name in kwargs if name not in rest]
        missing = [name for name in rest if name not in named]
        if len(args) <= self._count and not unexpected and not missing:
            return (*args, *[named[name] for name in rest])
        if unexpected:
            problem = f"got {'a second' if unexpected[0] in self._names else 'an unexpected'} `{unexpected[0]}`"
        else:
            problem = f"lacks `{'`, `'.join(missing)}`" if missing else f"got {len(args)} arguments"
        raise TypeError(f"op `{self._declaration.name}` takes ({', '.join(self._names)}), but {problem}")

    def _route(self, args: tuple[Any, ...]) -> _Route:
        """Everything that the types of the arguments decide."""
        types = tuple(map(type, args))
        if spelled := self._spelled_by_numpy(types):
            route: _Route = functools.partial(self._call_with_lists, spelled)
        elif meshes := meshes_with_points(args):
            route = functools.partial(self._call_with_points, meshes)
        else:
            route = self._route_of_operands((), args)
        return self._routes.setdefault(types, route)

    def _spelled_by_numpy(self, types: Sequence[type]) -> list[int]:
        """As in a launch, NumPy can spell out a number or a vector beside any framework's tensors."""
        takes_value = self._declaration.takes_value
        return [k for k, name in enumerate(self._names) if types[k] is np.ndarray and takes_value(name)]

    def _operator(self, meshes: tuple[int, ...]) -> "Primal":
        from treadle.interop.ops.primal import Primal  # which would slow down `import treadle`

        if meshes not in self._operators:
            self._operators[meshes] = Primal(self._declaration, meshes)
        return self._operators[meshes]

    def _route_of_operands(self, meshes: tuple[int, ...], operands: tuple[Any, ...]) -> _Route:
        operator = self._operator(meshes)
        tensors = [(name, each) for name, each in zip(operator.operand_names, operands, strict=True) if is_tensor(each)]
        framework = common_framework(operator.name, tensors)
        if framework.adapter is None:
            return operator.run
        if (framework, meshes) not in self._wrapped:
            self._wrapped[framework, meshes] = framework.adapter.wrap(operator)
        route = self._wrapped[framework, meshes]
        may_rebuild = not self._declaration.is_kernel and any(isinstance(each, Handle) for each in operands)
        return functools.partial(_call_stamped, route) if may_rebuild else route

    def _call_with_lists(self, positions: list[int], *args: Any) -> Sequence[Any]:
        args = tuple(each.tolist() if k in positions else each for k, each in enumerate(args))
        return (self._routes.get(tuple(map(type, args))) or bytecode.call_untraced(self._route, args))(*args)

    def _call_with_points(self, meshes: tuple[int, ...], *args: Any) -> Sequence[Any]:
        operands = with_points_last(args, meshes)
        key = (*meshes, *map(type, operands))
        if key not in self._routes:
            self._routes[key] = bytecode.call_untraced(self._route_of_operands, meshes, operands)
        return self._routes[key](*operands)

    # As with a function, a copy is the op itself, and a pickle is its module and its name there.

    def __copy__(self) -> "Op":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op":
        body = self._declaration.body
        if not inspect.ismethod(body) or id(body.__self__) not in memo:
            return self
        declaration = copy.copy(self._declaration)  # The op of a method follows its object, as the method would.
        declaration.body = copy.deepcopy(body, memo)
        return Op(declaration)

    def __reduce__(self) -> str:
        for name, value in _named_in(self.__module__):
            if value is self:
                return name
        raise pickle.PicklingError(
            f"op `{self._declaration.name}` is pickled by its name, as a function is, but has none in module "
            f"`{self.__module__}`; declare it at the top level of a module, or in the body of a class there"
        )

    def __repr__(self) -> str:
        return f"<treadle op {self._declaration.name}{self.__signature__} -> {', '.join(self._declaration.results)}>"


def _running_module() -> str | None:
    """The module whose top-level code is running, perhaps through functions that it calls."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame and frame.f_globals.get("__name__")


def _named_in(module: str) -> Iterator[tuple[str, Any]]:
    """A module's globals, then the attributes of its classes."""
    members = [*getattr(sys.modules.get(module), "__dict__", {}).items()]
    yield from members
    for name, value in members:
        if isinstance(value, type):
            yield from ((f"{name}.{attribute}", each) for attribute, each in vars(value).items())


def _call_stamped(route: _Route, *operands: Any) -> Sequence[Any]:
    """The adapter keeps these snapshots in place of its own, so they can allow for what the function rebuilds."""
    stamped = [Stamped(each) if isinstance(each, Handle) else each for each in operands]
    results = route(*stamped)
    settle(stamped)
    return results


def op(
    body: Kernel | Callable[..., None],
    /,
    outputs: Mapping[str, Any] | None = None,
    *,
    dim: Any = None,
    inout: Iterable[str] = (),
) -> Op:
    """Make a kernel a differentiable function on the tensors of any framework.

    The function takes the parameters that are not in `outputs`. It returns one tensor or a tuple, of the kind that it
    was given, and changes no input.

    Args:
        body: A kernel, or a Python function with annotated parameters that launches kernels.
        outputs: The shape of each array that starts at zero and is returned. A shape is the name of an input, an
            integer, a tuple, or a function whose parameters are named after inputs. It counts elements.
        dim: The threads of a kernel's launch, as a shape. It defaults to the shape of the first result.
        inout: Inputs of which an updated copy is returned, after the outputs.
    """
    return Op(Declaration(body, {} if outputs is None else outputs, dim, inout))
