"""Derivatives that are given and not derived: `func_grad`, `func_replay`, and the rules of built-ins."""

import ast
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.caching import cached_property
from treadle.frontend.arrays import Array
from treadle.frontend.calls import Lowered
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Function, Overload, P, R, is_user_function
from treadle.frontend.patterns import matches, pattern_name
from treadle.frontend.places import Address
from treadle.frontend.source import Source, undecorated
from treadle.frontend.values import Typed, describe, leaves_of, outline, with_leaves
from treadle.ir import nodes
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Value, Zeroed, const
from treadle.ir.scalars import I64, PTR
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_generic
from treadle.types.structs import is_struct_type

Lower = Callable[[Overload, dict[str, Any]], Lowered]


def adjoint_name(parameter: str) -> str:
    """The variable that holds a parameter's gradient. No user can write this name."""
    return f"adjoint[{parameter}]"


class _NameAdjoints(ast.NodeTransformer):
    """Turns `adjoint[s.a]` into the field `a` of a variable, so that loops and branches treat it like any other."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if "adjoint" not in (getattr(node.value, "id", None), getattr(node.value, "attr", None)):
            return node
        root = part = copy.deepcopy(node.slice)
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not isinstance(root, ast.Name) or not isinstance(part, ast.Name | ast.Attribute | ast.Subscript):
            return node
        root.id, part.ctx = adjoint_name(root.id), node.ctx
        return part


def _overloads_like(forward: Any, given: Overload, decorator: str, takes_more: bool) -> list[Overload]:
    """The definitions of `forward` whose parameters `given` has."""
    types = [parameter.type for parameter in given.parameters]

    def fits(overload: Overload) -> bool:
        own = [parameter.type for parameter in overload.parameters]
        if len(types) < len(own) or (len(types) > len(own) and not takes_more):
            return False
        if overload.result not in (Any, None) and takes_more and len(types) == len(own):
            return False
        return all(a == b or is_generic(a) or is_generic(b) for a, b in zip(own, types, strict=False))

    fitting = [overload for overload in forward._overloads if fits(overload)]
    if not fitting:
        more = ", then one for the gradient of each result" * takes_more
        options = "".join(f"\n    {overload}" for overload in forward._overloads)
        raise TypeError(f"@{decorator}: {given} must have the parameters of one of these{more}:{options}")
    longest = max(len(overload.parameters) for overload in fitting)
    fitting = [overload for overload in fitting if len(overload.parameters) == longest]
    exact = [each for each in fitting if [parameter.type for parameter in each.parameters] == types[:longest]]
    return exact or fitting


def _check_forward(forward: Any, decorator: str) -> None:
    if not is_user_function(forward):
        name = getattr(forward, "__name__", type(forward).__name__)
        raise TypeError(f"@{decorator} takes a function that you decorated with @func, and `{name}` is not one")


def _replacing(known: list[Overload], new: Overload) -> list[Overload]:
    types = [parameter.type for parameter in new.parameters]
    return [new, *(old for old in known if [parameter.type for parameter in old.parameters] != types)]


def _warn_if_late(overload: Overload, decorator: str) -> None:
    if overload.is_differentiated:
        message = f"`{overload.name}` has been differentiated already, so kernels that call it may ignore this"
        warnings.warn(f"{message} @{decorator}; define the function and those kernels again", stacklevel=3)


def func_grad(forward_fn: Function[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a function its own reverse derivative.

    The decorated `def` takes the function's parameters, then the gradient of each value that it returns. It adds to
    `adjoint[x]` for each parameter `x`, and returns nothing.
    """
    _check_forward(forward_fn, "func_grad")

    def decorate(gradient: Callable[P, R]) -> Callable[P, R]:
        body = undecorated(gradient)
        given = Overload(body, source=Source(body, transformers=[_NameAdjoints()]))
        if given.result not in (Any, None):
            raise TypeError(f"@func_grad: `{given.name}` must return nothing; it adds to adjoint[...]")
        for overload in _overloads_like(forward_fn, given, "func_grad", takes_more=True):
            _warn_if_late(overload, "func_grad")
            overload.gradients = _replacing(overload.gradients, given)
        return gradient

    return decorate


def func_replay(forward_fn: Function[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a function a stand-in, which the backward pass calls when it needs the function's result again.

    The decorated `def` has the same parameters and result. It sees arrays as the forward launch left them.
    """
    _check_forward(forward_fn, "func_replay")

    def decorate(replay: Callable[P, R]) -> Callable[P, R]:
        given = Overload(undecorated(replay))
        for overload in _overloads_like(forward_fn, given, "func_replay", takes_more=False):
            _warn_if_late(overload, "func_replay")
            overload.replays = _replacing(overload.replays, given)
        return replay

    return decorate


def derivative(function: Function[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a library function a rule: from its arguments, its result and their tangents, the result's tangent.

    The rule must be linear in the tangents. Both modes come from it.
    """

    def decorate(rule: Callable[P, R]) -> Callable[P, R]:
        function._overloads[0].tangent = Overload(rule, is_library=True)
        return rule

    return decorate


def nondifferentiable(f: Callable[P, R]) -> Function[P, R]:
    """A helper whose results have no derivative, such as a search. It may write only to local arrays."""
    overload = Overload(f, is_library=True)
    overload.is_constant = True
    return Function(f.__name__, overload)


def cuts_derivative(reason: str) -> Callable[[Callable[P, R]], Function[P, R]]:
    """A nondifferentiable helper whose arguments may well have derivatives. Tapes warn with `reason` if they do."""

    def decorate(f: Callable[P, R]) -> Function[P, R]:
        function = nondifferentiable(f)
        function._overloads[0].cut = reason
        return function

    return decorate


@dataclass
class GivenRules:
    """`nodes.Rules` for one lowered function. They are read when first needed, so they may follow its first launch."""

    overload: Overload
    arguments: dict[str, Any]
    lowered: Lowered
    lower: Lower

    @property
    def is_constant(self) -> bool:
        return self.overload.is_constant

    @property
    def cut(self) -> str:
        return self.overload.cut

    @property
    def has_gradient(self) -> bool:
        self.overload.is_differentiated |= not self.overload.gradients
        return bool(self.overload.gradients)

    @property
    def stores_unseen(self) -> bool:
        return self.overload.stores_unseen

    def _lowered(self, overload: Overload, values: Sequence[Any], **hidden: Any) -> Lowered:
        names = [parameter.name for parameter in overload.parameters]
        return self.lower(overload, dict(zip(names, values, strict=True)) | hidden)

    def _pick(self, options: list[Overload], values: Sequence[Any], decorator: str) -> Overload:
        for option in options:
            patterns = [parameter.type for parameter in option.parameters]
            if len(patterns) == len(values) and all(map(matches, patterns, map(_as_passed, values))):
                return option
        wanted = ", ".join(describe(_as_passed(value)) for value in values)
        given = ", ".join(pattern_name(parameter.type) for parameter in options[0].parameters)
        problem = Problem(f"the {decorator} of `{self.overload.name}` must take ({wanted}), not ({given})")
        problem.locations.append(options[0].location)
        raise problem

    @cached_property
    def tangent(self) -> nodes.Function | None:
        if self.overload.tangent is None:
            return None
        values = list(self.arguments.values())
        rule = self._lowered(self.overload.tangent, [*values, self.lowered.result, *values])
        if outline(rule.result) != outline(self.lowered.result):
            given = f"{describe(rule.result)}, not {describe(self.lowered.result)}"
            raise Problem(f"the derivative of {self.overload.name}() gives {given}")
        return rule.function

    @property
    def replay(self) -> nodes.Function | None:
        if not self.overload.replays:
            return None
        values = list(self.arguments.values())
        option = self._pick(self.overload.replays, values, "func_replay")
        replay, names = self._lowered(option, values), [parameter.name for parameter in option.parameters]
        changed = [names.index(name) for name in replay.changed]
        if outline(replay.result) != outline(self.lowered.result) or changed != self._changed_positions():
            problem = Problem(
                f"the func_replay of `{self.overload.name}` must return {describe(self.lowered.result)} as it does, "
                "and assign the same references"
            )
            problem.locations.append(option.location)
            raise problem
        return replay.function

    def _changed_positions(self) -> list[int]:
        return [list(self.arguments).index(name) for name in self.lowered.changed]

    @cached_property
    def gradient(self) -> nodes.Function:
        builder, primal = Builder(), self.lowered.function.body
        leaves = [builder.param(param.type) for param in primal.params]
        shadows = iter([(builder.param(PTR), builder.param(TRUE.type)) for leaf in leaves if leaf.type is PTR])
        seeds = iter([builder.param(value.type) for value in primal.yields])

        values = with_leaves(tuple(self.arguments.values()), iter(leaves))
        result = with_leaves(self.lowered.result, seeds)
        passed = [*values, *(() if result is None else result if type(result) is tuple else (result,))]
        initial = [_initial_adjoint(builder, value, shadows) for value in values]
        for position in self._changed_positions():
            initial[position] = with_leaves(values[position], seeds)

        option = self._pick(self.overload.gradients, passed, "func_grad")
        names = [adjoint_name(parameter.name) for parameter in option.parameters]
        adjoints = dict(zip(names, initial, strict=False))
        lowered = self._lowered(option, passed, **adjoints)
        types = [value.type for value in lowered.function.body.yields]
        results = iter(builder.emit("call", leaves_of((*passed, *initial)), types, lowered.function))
        if lowered.result is not None:
            problem = Problem(f"`{option.name}` is a func_grad, so it must return nothing; it adds to adjoint[...]")
            problem.locations.append(option.location)
            raise problem
        everything = dict(zip((each.name for each in option.parameters), passed, strict=True)) | adjoints
        changed = {name: with_leaves(everything[name], results) for name in lowered.changed}
        final = leaves_of(tuple(changed.get(name, value) for name, value in adjoints.items()))
        builder.current.yields = [leaf for leaf in final if leaf.type.is_float]
        self.overload.is_differentiated = True
        return nodes.Function(option.name, builder.current)


def _as_passed(value: Any) -> Any:
    return Typed(value.type.target, ()) if isinstance(getattr(value, "type", None), Address) else value


def _initial_adjoint(builder: Builder, value: Any, shadows: Iterator[tuple[Value, Value]]) -> Any:
    """Zeros, with each array's gradient in place of the array. One that has none gets a scrap of zeros."""

    def pointer(size: int) -> tuple[Value, Value]:
        shadow, exists = next(shadows)
        (scrap,) = builder.emit("local", (), (PTR,), Zeroed(size))
        return builder.pure("select", exists, shadow, scrap), exists

    if type(value) is tuple:
        return tuple(_initial_adjoint(builder, item, shadows) for item in value)
    if not isinstance(value, Typed):
        return value
    if isinstance(value.type, Address):
        return Typed(value.type, (pointer(max(value.type.offsets) + 8)[0], TRUE))
    if isinstance(value.type, ArrayType):
        array = Array.of(value, "")
        data, exists = pointer(array.dtype._size_)
        next(shadows)  # that of its `grad` leaf
        strides = tuple(builder.pure("select", exists, stride, const(I64, 0)) for stride in array.strides)
        return replace(array, data=data, grad=const(PTR, 0), strides=strides, writable=TRUE).value()
    if is_struct_type(value.type):
        fields = tuple(map(value.field, value.type._fields_))
        return Typed(value.type, leaves_of(_initial_adjoint(builder, fields, shadows)))
    return Typed(value.type, [const(leaf.type, 0) for leaf in value.leaves])
