"""Which objects are other libraries' tensors, and what plugins say about them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.runtime.device import Device
from treadle.types.scalars import DataType

# Gives the handle of the stream on which a tensor's library queues work for a device, or None if it cannot say.
StreamFinder = Callable[[Any, Device], int | None]
Rule = Callable[[Any], Any]

_PROTOCOLS = ("__dlpack__", "__array_interface__", "__cuda_array_interface__")
_PLAIN_VALUES = (int, float, str, list, tuple, range, type, type(None), np.generic, DataType)


class TensorRules(NamedTuple):
    """What plugins add to the protocols for one type. `interop.Converter` explains them; tensor.cpp reads in order."""

    read_only: bool = False
    prepare: Rule | None = None
    check_conversion: Rule | None = None
    retain: Rule | None = None
    on_write: Rule | None = None
    current_stream: StreamFinder | None = None
    materialise: Rule | None = None
    version: Rule | None = None
    storage_range: Rule | None = None
    with_gradient: Callable[[Any, Any], Any] | None = None


# Each gives the rules of every owner of a type. It is asked on first meeting an instance.
rule_finders: list[Callable[[type], list[TensorRules]]] = []

_known: dict[type, TensorRules | None] = {np.ndarray: None}  # so that NumPy alone never pays for finding plugins


def rules_of(tensor_type: type) -> TensorRules | None:
    """The rules of all the plugins that own a type, so that one which claims too much takes nothing from another."""
    if tensor_type not in _known:
        _known[tensor_type] = _merged([rules for find in rule_finders for rules in find(tensor_type)])
    return _known[tensor_type]


def _merged(owners: list[TensorRules]) -> TensorRules | None:
    if not owners:
        return None
    return TensorRules(
        read_only=any(rules.read_only for rules in owners),
        prepare=_combined([rules.prepare for rules in owners], _first_replacement),
        check_conversion=_combined([rules.check_conversion for rules in owners], _all_results),
        retain=_combined([rules.retain for rules in owners], _all_results),
        on_write=_combined([rules.on_write for rules in owners], _all_results),
        current_stream=next((rules.current_stream for rules in owners if rules.current_stream), None),
        materialise=_combined([rules.materialise for rules in owners], _first_replacement),
        version=next((rules.version for rules in owners if rules.version), None),
        storage_range=next((rules.storage_range for rules in owners if rules.storage_range), None),
        with_gradient=next((rules.with_gradient for rules in owners if rules.with_gradient), None),
    )


def _combined(rules: Sequence[Rule | None], choose: Callable[[Any, list[Any]], Any]) -> Rule | None:
    given = [rule for rule in rules if rule is not None]
    if len(given) < 2:
        return given[0] if given else None
    return lambda tensor: choose(tensor, [rule(tensor) for rule in given])


def _first_replacement(tensor: Any, results: list[Any]) -> Any:
    return next((result for result in results if result is not tensor), tensor)


def _all_results(_: Any, results: list[Any]) -> Any:
    return [result for result in results if result is not None] or None


def is_tensor(value: Any) -> bool:
    """Whether `value` offers its memory by a tensor protocol, or through a plugin."""
    if isinstance(value, _PLAIN_VALUES):
        return False
    return any(hasattr(value, name) for name in _PROTOCOLS) or rules_of(type(value)) is not None


def materialised(tensor: Any) -> Any:
    """The values of a tensor that is about to be copied, in a form whose memory can be read."""
    rules = rules_of(type(tensor))
    return rules.materialise(tensor) if rules and rules.materialise else tensor
