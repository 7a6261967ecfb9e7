"""Drives the lowering of a function, and of each function that it calls."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any

from treadle.caching import cached_property
from treadle.frontend import advice, assignments, calls, control, expressions, limits, local_arrays, loops, variables
from treadle.frontend.calls import Lowered
from treadle.frontend.context import Context, Lessons, Retry
from treadle.frontend.diagnostics import DoesNotFit, Problem
from treadle.frontend.function import Overload, is_user_function
from treadle.frontend.given_rules import GivenRules
from treadle.frontend.library import BUILTINS
from treadle.frontend.literals import settle, truth
from treadle.frontend.patterns import is_reference
from treadle.frontend.places import Address, Memory, value_of
from treadle.frontend.scope import Scope
from treadle.frontend.source import Source
from treadle.frontend.statics import evaluate_static
from treadle.frontend.values import is_literal, leaves_of, outline, with_leaves, zero
from treadle.frontend.variables import LIVE, RESULT, RETURNED, Conflict
from treadle.ir import nodes
from treadle.ir.nodes import Location, Site

_STATEMENTS: dict[type, Callable[[Context, Any], Any]] = {
    ast.Assign: assignments.plain,
    ast.AnnAssign: assignments.annotated,
    ast.AugAssign: assignments.augmented,
    ast.If: control.branch,
    ast.Break: control.leave_loop,
    ast.Continue: control.next_trip,
    ast.Return: control.leave_function,
    ast.Assert: control.assertion,
    ast.For: loops.for_loop,
    ast.While: loops.while_loop,
    ast.Expr: lambda ctx, node: ctx.evaluate(node.value),
    ast.Pass: lambda ctx, node: None,
}

_lowered_builtins: dict[Any, Lowered] = {}


class Session:
    """Lowers one kernel. Users' functions are lowered anew for each, so that each sees the globals of its time."""

    def __init__(self, max_unroll: int, captured: dict[tuple[Source, str], Any]) -> None:
        self.max_unroll = max_unroll
        self.captured = captured
        self.lowered: dict[Any, Lowered] = {}
        self.active: list[tuple[Overload, Any]] = []

    def lower(self, overload: Overload, arguments: dict[str, Any], is_kernel: bool = False) -> Lowered:
        key = (overload, outline(tuple(arguments.values())))
        # A built-in that was handed a user's function is as short-lived as that function's globals.
        is_shared = overload.is_library and not any(map(is_user_function, arguments.values()))
        memo = _lowered_builtins if is_shared else self.lowered
        try:
            known = memo.get(key)
        except TypeError as error:
            raise Problem(f"{overload.name}() cannot take these arguments: {error}") from None
        if known:
            return known
        if key in self.active:
            cycle = [each.name for each, _ in self.active[self.active.index(key) :]] + [overload.name]
            raise Problem(f"recursion is not supported: {' calls '.join(f'`{name}`' for name in cycle)}")
        if len(self.active) > limits.MAX_CALL_DEPTH:
            raise Problem(f"calls nest more than {limits.MAX_CALL_DEPTH} deep here; recursion is not supported")
        self.active.append(key)
        try:
            memo[key] = self._attempts(overload, arguments, is_kernel)
        finally:
            self.active.pop()
        memo[key].function.rules = GivenRules(overload, arguments, memo[key], self._lower_rule(is_shared))
        return memo[key]

    def _lower_rule(self, is_shared: bool) -> Callable[[Overload, dict[str, Any]], Lowered]:
        """A shared built-in outlives this session, and must not keep the user's globals alive."""
        return (Session(self.max_unroll, {}) if is_shared else self).lower

    def _attempts(self, overload: Overload, arguments: dict[str, Any], is_kernel: bool) -> Lowered:
        lessons = Lessons()
        while True:  # Each retry has learned something, and there is only so much to learn.
            lowering = Lowering(self, overload, lessons, is_kernel)
            try:
                lowered = lowering.function(arguments)
                if not lowering.must_retry:
                    return lowered
            except Retry:
                continue
            except Problem as problem:
                if lowering.must_retry:
                    continue
                if isinstance(problem, DoesNotFit) and not problem.locations:
                    problem.name(lowering.name_of(problem.number))
                if lowering.builder.location:
                    problem.locations.append(lowering.builder.location)
                elif overload.name in BUILTINS and not any(each.is_library for each, _ in self.active[-2:-1]):
                    problem.message = _in_builtin(overload.name, problem.message)
                raise


def lower_directly(overload: Overload, max_unroll: int, build: Callable[["Lowering"], None]) -> None:
    """Run `build`, which makes IR that has no source of its own, until it has learned all that it needs."""
    session, lessons = Session(max_unroll, {}), Lessons()
    while True:
        with contextlib.suppress(Retry):
            return build(Lowering(session, overload, lessons, is_kernel=False))


def _in_builtin(name: str, message: str) -> str:
    return message if name == "product" or message.startswith(f"{name}()") else f"{name}(): {message}"


class Lowering(Context):
    def __init__(self, session: Session, overload: Overload, lessons: Lessons, is_kernel: bool) -> None:
        super().__init__(lessons, overload.is_library, session.max_unroll)
        self.session = session
        self.overload = overload
        self.is_kernel = is_kernel
        self.rules = expressions.LIBRARY_RULES if overload.is_library else expressions.RULES
        self.title = f"{'kernel' if is_kernel else 'function'} `{overload.name}`"
        self.locations: dict[int, Location] = {}
        self.statements = 0
        self.named_literals: dict[Any, ast.expr] = {}

    def function(self, arguments: dict[str, Any]) -> Lowered:
        builder, overload = self.builder, self.overload
        by_value = {each.name for each in overload.parameters if not is_reference(each.type)}
        self.references = frozenset(arguments.keys() - by_value)  # with the adjoints in a `func_grad`
        self.variables = {LIVE: True, RETURNED: False}
        self.memory = {name: Memory.local(self, type_) for name, type_ in self.lessons.in_memory.items()}
        for memory in self.memory.values():  # for the paths that do not assign them
            memory.write(self, zero(memory.type))
        for name, value in self.lessons.inherited.items():
            assignments.assign_variable(self, name, value)
        given = {}
        for name, value in arguments.items():
            given[name] = with_leaves(value, iter([builder.param(leaf.type) for leaf in leaves_of(value)]))
            if isinstance(getattr(value, "type", None), Address):
                self.memory[name] = Memory.from_address(given[name], name)
                self.variables[name] = zero(value.type.target)
                self.references -= {name}
            else:
                assignments.assign_variable(self, name, given[name])
        if overload.expand:
            result = overload.expand(self, given)
        else:
            tree = overload.source.tree
            self._move_to(tree)
            control.block(self, tree.body)
            result = self._result()
        final = {name: self.evaluate(ast.Name(name)) for name in given if name in self.references}
        changed = {name: value for name, value in final.items() if leaves_of(value) != leaves_of(given[name])}
        outputs = (result, *changed.values())
        builder.current.yields = leaves_of(outputs)
        views = tuple(k for k, is_view in enumerate(local_arrays.view_leaves(outputs)) if is_view)
        function = nodes.Function(overload.name, builder.current, self.is_library, overload.inline, views)
        function.is_traversal = overload.is_traversal
        return Lowered(function, result, tuple(changed))

    def _result(self) -> Any:
        result = self.variables.get(RESULT)
        if isinstance(result, Conflict):
            raise Problem(f"`{self.overload.name}` returns {result.explain()}")
        if result is None and self.overload.result not in (Any, None):
            raise Problem(f"`{self.overload.name}` is annotated with a result, but returns nothing")
        if result is not None:
            site = Site(f"`{self.overload.name}` reached its end without returning a value", RuntimeError)
            self.builder.require(truth(self, self.variables[RETURNED]), (), site)
        return settle(result)

    def _move_to(self, node: ast.AST) -> None:
        self.node = node
        line = getattr(node, "lineno", None)
        if line and not self.is_library:
            if line not in self.locations:
                source = self.overload.source
                self.locations[line] = Location(source.file, line, source.line_text(line), self.title)
            self.builder.location = self.locations[line]

    def _apply(self, rules: dict[type, Callable[[Context, Any], Any]], node: ast.AST) -> Any:
        outer = self.node, self.builder.location
        self._move_to(node)
        if type(node) not in rules:
            raise Problem(advice.unsupported(node))
        result = rules[type(node)](self, node)
        if is_literal(result) and isinstance(node, ast.Name | ast.Attribute):
            self.named_literals[result] = node
        if self.builder.op_count > limits.MAX_OPS:
            raise Problem(
                f"this function has more than {limits.MAX_OPS} operations after unrolling, which is the limit"
            )
        self.node, self.builder.location = outer  # After an error they stay, and say where it was.
        return result

    def name_of(self, number: Any) -> str | None:
        """The name that `number` has in the code that is being lowered."""
        node = self.named_literals.get(number)
        return expressions.text_of(node) if node and node in ast.walk(self.node) else None

    def locate(self, node: ast.expr) -> Any:
        return self._apply(self.rules, node)

    def evaluate(self, node: ast.expr) -> Any:
        return value_of(self, self._apply(self.rules, node))

    def execute(self, statement: ast.stmt) -> None:
        self.statements += 1
        if self.statements > limits.MAX_STATEMENTS:
            raise Problem(f"this function unrolls to more than {limits.MAX_STATEMENTS} statements, which is the limit")
        self._apply(_STATEMENTS, statement)

    def look_up(self, name: str) -> Any:
        if not name.isidentifier():
            raise Problem(f"`{name}` does not exist; adjoint[...] takes a parameter of the forward function")
        if name not in self.overload.source.local_names:
            return self.scope.value(name, self.variables)
        # As in Warp, `dt = dt * 0.5` reads the global. Loops and branches must see it as the variable's first value.
        if name not in self.lessons.inherited and (value := self.scope.constant(name)) is not None:
            self.lessons.inherited[name] = value
            raise Retry
        return variables.read(self, name)

    def function_named(self, name: str) -> Any:
        return self.scope.function(name)

    def outer_attribute(self, node: ast.Attribute) -> Any:
        return None if self.is_library else self.scope.attribute(node)

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.overload.source, self.session.captured)

    def static(self, call: ast.Call) -> Any:
        return evaluate_static(self, self.overload.source, call)

    def call(self, callee: Any, *args: Any, **keywords: Any) -> Any:
        return calls.call(self, BUILTINS[callee] if isinstance(callee, str) else callee, args, keywords, {})

    def lower_callee(self, overload: Overload, arguments: dict[str, Any]) -> Lowered:
        return self.session.lower(overload, arguments)

    def result_type(self) -> Any:
        return self.overload.result
