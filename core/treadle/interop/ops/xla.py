"""Operators as XLA custom calls, for any framework that compiles through XLA."""

import itertools
from collections.abc import Sequence
from typing import Any

from treadle._native import core
from treadle.interop.ops.constants import Fixed
from treadle.interop.ops.eager import common_device
from treadle.interop.ops.operator import Operator
from treadle.interop.ops.specs import TensorSpec
from treadle.runtime.device import DeviceLike, get_device

_registered: dict[int, Any] = {}  # the native core only borrows them


class XlaCall:
    """An operator that takes only tensors, compiled for their shapes and for some devices of one kind.

    The custom call has `key` as its one attribute, an int64. Its arguments are the operands at the positions in
    `reads`. Its results are the operator's, then `scratch_bytes` bytes unless that is zero. All are row-major.

    The key comes from the content, so a program that another process cached finds the call under it. Until `release`,
    the call keeps its constants alive; `holds_memory` says whether there are arrays or objects among them.
    """

    def __init__(self, operator: Operator, specs: Sequence[TensorSpec], devices: Sequence[DeviceLike]) -> None:
        from treadle.interop.ops.recipes import Recipe

        operands: Sequence[Any] = specs
        if isinstance(operator, Fixed):
            operands, operator = operator.merged(specs), operator.inner
        targets = [get_device(device) for device in devices]
        if home := common_device(operator, operands):
            if home not in targets:
                raise RuntimeError(f"op `{operator._primal.name}` runs on {targets[0]}, but got an object on {home}")
            targets = [home]
        try:
            recipe = Recipe(operator, operands, targets[0])
        except Exception as error:
            error.add_note(f"This was while tracing op `{operator._primal.name}`, whose work is recorded and not run.")
            raise
        for device in targets:
            recipe.prepare(device.ordinal)
        tensors = [k for k, each in enumerate(operands) if isinstance(each, TensorSpec)]
        self.reads = tuple(map(tensors.index, recipe.reads))
        self.scratch_bytes: int = recipe.scratch_bytes
        self.holds_memory = bool(recipe.kept)
        # Calls that differ only in the memory that they hold take neighbouring keys.
        keys = itertools.count(int.from_bytes(recipe.digest(), "little") >> 2)
        self.key: int = next(key for key in keys if core.register_recipe(key, recipe))
        self._recipe = _registered[self.key] = recipe

    @staticmethod
    def handler(device: DeviceLike) -> Any:
        """A capsule of the FFI handler for that kind of device. It runs no Python, unless a kernel prints or faults."""
        return core.xla_handler(device == "cuda" or get_device(device).is_cuda)

    def release(self) -> bool:
        """Forget the call, unless it is running, and return whether it is gone."""
        if _registered.get(self.key) is self._recipe:
            if not core.unregister_recipe(self.key):
                return False
            del _registered[self.key]
        return True
