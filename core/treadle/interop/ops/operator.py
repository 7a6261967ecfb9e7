"""What an autograd adapter is given: a pure function on tensors whose derivatives and batches are the same again."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from treadle._native import core
from treadle.caching import cached_property
from treadle.interop.ops.shortcuts import KNOWN_TYPES, run_without
from treadle.interop.ops.specs import TensorSpec, unfolded
from treadle.runtime.array import array
from treadle.runtime.device import Device

if TYPE_CHECKING:
    from treadle.interop.ops.primal import Primal

Positions = tuple[int, ...]

_take_shortcut = core.take_shortcut


class Operator:
    """A function from operands to a tuple of new tensors, which changes no operand.

    An operand is a tensor or a constant, such as a Python number or a Mesh. Operands and results go by position. Equal
    operators compute the same, and asking again for a derivative or a batch gives an equal one.
    """

    name: str
    operand_count: int
    result_count: int
    _is_batch = False

    def __init__(self, name: str, operand_count: int, result_count: int, primal: "Primal") -> None:
        self.name, self.operand_count, self.result_count = name, operand_count, result_count
        self._primal = primal  # whose operands come first
        self._transforms: dict[tuple[Any, ...], Operator] = {}
        self._shortcuts: dict[bytes, Any] = {}
        declaration = primal.declaration
        self._shaping = bytes(name in declaration.shaping for name in declaration.inputs).ljust(operand_count, b"\0")

    @cached_property
    def operand_names(self) -> tuple[str, ...]:
        """For messages."""
        declaration = self._primal.declaration
        names = [*declaration.inputs, *(f"{declaration.inputs[k]}.points" for k in self._primal.with_points)]
        return (*names, *["tangent or gradient"] * (self.operand_count - len(names)))

    def run(self, *operands: Any) -> tuple[Any, ...]:
        """Compute the results from real tensors of one library, on its current stream and unseen by its autograd."""
        found = _take_shortcut(self._shortcuts, KNOWN_TYPES, self._shaping, operands)
        return found if type(found) is tuple else run_without(self, operands, found)

    def results(self, *operands: Any) -> tuple[TensorSpec, ...]:
        """The shapes and dtypes of the results, from operands with a `TensorSpec` in place of each tensor."""
        self._check_count(operands)
        return tuple(unfolded(spec, f"a result of op `{self.name}`") for spec in self._results(operands))

    def jvp(self, wrt: Iterable[int], of: Iterable[int]) -> "Operator":
        """Takes the operands, then a tangent for each operand in `wrt`. Gives the tangent of each result in `of`."""
        return self._transformed("_jvp", tuple(wrt), tuple(of))

    def vjp(self, wrt: Iterable[int], of: Iterable[int]) -> "Operator":
        """Takes the operands, then a cotangent for each result in `of`. Gives the gradient of each operand in `wrt`."""
        return self._transformed("_vjp", tuple(wrt), tuple(of))

    def batched(self, mapped: Iterable[int]) -> "Operator":
        """Maps over a leading axis of the operands in `mapped`. Every result has that axis."""
        return self._transformed("_batched", tuple(mapped), ())

    def watched(self) -> "Operator":
        """An operator for one eager call that may be differentiated.

        It warns of gradients that cannot reach what the call reads besides its tensors, such as a mesh behind an ID.
        Its derivatives raise `GradientError` if that has changed since it ran.
        """
        return self if self._primal.reads_only_tensors else self._primal.watch(self)

    def run_by(self, runner: Callable[..., Any], *operands: Any) -> Any:
        """Return `runner(operator, *operands)`, which stands for `run`, with an operator that is not `watched`."""
        return runner(self, *operands)

    def fix(self, *operands: Any, as_tensor: Callable[[Any], Any] | None = None) -> tuple["Operator", list[Any]]:
        """An operator that holds the constants among `operands`, and the tensors, which are all that it takes.

        `as_tensor` is offered each float or vector of floats that could as well be a tensor, as a NumPy array. It
        returns a tensor, so that one operator serves every value, or None.
        """
        from treadle.interop.ops.constants import fix

        self._check_count(operands)
        return fix(self, operands, as_tensor)

    def takes_float_tensor(self, position: int) -> bool:
        """Whether a float there could as well be a 0-d tensor, as `fix` offers it."""
        from treadle.interop.ops.constants import float_type

        return float_type(self, position) is not None

    def __repr__(self) -> str:
        return f"<treadle operator {self.name}>"

    def _check_count(self, operands: Sequence[Any]) -> None:
        if len(operands) != self.operand_count:
            raise TypeError(f"operator `{self.name}` takes {self.operand_count} operands, not {len(operands)}")

    def _transformed(self, method: str, operands: Positions, results: Positions) -> "Operator":
        key = method, operands, results
        if known := self._transforms.get(key):
            return known
        for positions, count in (operands, self.operand_count), (results, self.result_count):
            if len(set(positions)) < len(positions) or not set(positions) <= set(range(count)):
                raise ValueError(f"{positions} must be distinct positions below {count} in operator `{self.name}`")
        if not operands:
            raise ValueError(f"`{method[1:]}` of operator `{self.name}` needs the position of at least one operand")
        return self._transforms.setdefault(key, getattr(self, method)(operands, results))

    # ---- What subclasses define. `specs` are operands as `results` takes them. ----

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        """These may count vectors, matrices or structs."""
        raise NotImplementedError

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        """Queue the work. Tensors are arrays of any shape, contiguous for a derivative, and `results` hold zeros."""
        raise NotImplementedError

    def _item_specs(self, specs: Sequence[Any]) -> Sequence[Any]:
        """Without the axes of a batch."""
        return specs

    def _jvp(self, wrt: Positions, of: Positions) -> "Operator":
        from treadle.interop.ops.derivatives import Derivative

        return Derivative(self, False, wrt, of)

    def _vjp(self, wrt: Positions, of: Positions) -> "Operator":
        from treadle.interop.ops.derivatives import Derivative

        return Derivative(self, True, wrt, of)

    def _batched(self, mapped: Positions, summed: Positions) -> "Operator":
        from treadle.interop.ops.batching import Axis, Batched

        return Batched(self, (Axis(mapped, summed),))
