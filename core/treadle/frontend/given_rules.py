"""Lowers the derivatives and replays that `gradients.py` attached to a function, when autodiff asks for them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.caching import cached_property
from treadle.frontend.arrays import Array
from treadle.frontend.calls import Lowered
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Overload
from treadle.frontend.gradients import adjoint_name
from treadle.frontend.patterns import matches, pattern_name
from treadle.frontend.places import Address
from treadle.frontend.values import Typed, describe, leaves_of, outline, with_leaves
from treadle.ir import nodes
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Value, Zeroed, const
from treadle.ir.scalars import I64, PTR
from treadle.types.arrays import ArrayType
from treadle.types.structs import is_struct_type

Lower = Callable[[Overload, dict[str, Any]], Lowered]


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
            if len(option.patterns) == len(values) and all(map(matches, option.patterns, map(_as_passed, values))):
                return option
        wanted = ", ".join(describe(_as_passed(value)) for value in values)
        given = ", ".join(pattern_name(parameter.type) for parameter in options[0].parameters)
        message = f"the {decorator} of `{self.overload.name}` must take ({wanted}), not ({given})"
        raise Problem(message, options[0].location)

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
            raise Problem(
                f"the func_replay of `{self.overload.name}` must return {describe(self.lowered.result)} as it does, "
                "and assign the same references",
                option.location,
            )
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
            message = f"`{option.name}` is a func_grad, so it must return nothing; it adds to adjoint[...]"
            raise Problem(message, option.location)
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
