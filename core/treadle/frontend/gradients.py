"""Derivatives that are given and not derived: `func_grad`, `func_replay`, and the rules of built-ins."""

import ast
import copy
import warnings
from collections.abc import Callable
from typing import Any

from treadle.frontend.function import Function, Overload, P, R, is_user_function, not_replaced
from treadle.frontend.source import Source, undecorated
from treadle.types.describe import is_generic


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
    types = given.patterns

    def fits(overload: Overload) -> bool:
        own = overload.patterns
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
    exact = [each for each in fitting if each.patterns == types[:longest]]
    return exact or fitting


def _check_forward(forward: Any, decorator: str) -> None:
    if not is_user_function(forward):
        name = getattr(forward, "__name__", type(forward).__name__)
        raise TypeError(f"@{decorator} takes a function that you decorated with @func, and `{name}` is not one")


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
            overload.gradients = [given, *not_replaced(overload.gradients, given)]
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
            overload.replays = [given, *not_replaced(overload.replays, given)]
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
