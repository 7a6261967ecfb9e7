"""Batches. Each item runs by itself, so that any kernel is right, whatever it indexes and however it accumulates."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.compiler.widening import HALVES, widened_type
from treadle.interop.ops.kernels import add_to, convert
from treadle.interop.ops.operator import Operator, Positions
from treadle.interop.ops.specs import TensorSpec, flat_zeros, scalars_of, size_of, viewed
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.runtime.launch import launch


class Axis(NamedTuple):
    mapped: Positions  # operands that have the axis
    summed: Positions  # results that lack it, such as the gradient of an operand that all items share


class Loop(NamedTuple):
    trips: int
    strides: list[int]  # in items, for each operand and then each result


class _Adding(Operator):
    """Adds to some results, which may hold the sum of earlier items."""

    def __init__(self, inner: Operator, summed: set[int]) -> None:
        super().__init__(inner.name, inner.operand_count, inner.result_count, inner._primal)
        self.inner, self.summed = inner, summed

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return self.inner._results(specs)

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        wanted = self.inner._results(specs)
        parts = {k: flat_zeros(wanted[k], device) for k in sorted(self.summed)}
        self.inner._execute(specs, operands, [parts.get(k, result) for k, result in enumerate(results)], device)
        for k, part in parts.items():
            total = scalars_of(results[k])
            launch(add_to, total.size, [total, scalars_of(part)])


class Batched(Operator):
    _is_batch = True

    def __init__(self, inner: Operator, axes: tuple[Axis, ...]) -> None:
        super().__init__(f"{inner.name}_batched", inner.operand_count, inner.result_count, inner._primal)
        self.inner, self.axes = inner, axes  # outermost first
        self.summed = {k for axis in axes for k in axis.summed}
        self.item = _Adding(inner, self.summed) if self.summed else inner

    def _batched(self, mapped: Positions, summed: Positions) -> Operator:
        return Batched(self.inner, (Axis(mapped, summed), *self.axes))

    def _jvp(self, wrt: Positions, of: Positions) -> Operator:
        def derived(axis: Axis) -> Axis:
            tangents = [self.operand_count + k for k, operand in enumerate(wrt) if operand in axis.mapped]
            return Axis((*axis.mapped, *tangents), tuple(k for k, result in enumerate(of) if result in axis.summed))

        return Batched(self.inner.jvp(wrt, of), tuple(map(derived, self.axes)))

    def _vjp(self, wrt: Positions, of: Positions) -> Operator:
        def derived(axis: Axis) -> Axis:
            cotangents = [self.operand_count + k for k, result in enumerate(of) if result not in axis.summed]
            shared = tuple(k for k, operand in enumerate(wrt) if operand not in axis.mapped)
            return Axis((*axis.mapped, *cotangents), shared)

        return Batched(self.inner.vjp(wrt, of), tuple(map(derived, self.axes)))

    def items(self, specs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """The operands of one item, and the size of each axis."""
        specs, counts = list(specs), []
        for axis in self.axes:
            sizes = [specs[k].shape[0] for k in axis.mapped if isinstance(specs[k], TensorSpec) and specs[k].shape]
            if len(sizes) < len(axis.mapped) or any(size != sizes[0] for size in sizes):
                given = ", ".join(f"`{self.operand_names[k]}` is {specs[k]}" for k in axis.mapped)
                raise ValueError(f"a batch for op `{self._primal.name}` needs one leading size, but {given}")
            counts.append(sizes[0])
            for k in axis.mapped:
                specs[k] = specs[k]._replace(shape=specs[k].shape[1:])
        return specs, counts

    def _item_specs(self, specs: Sequence[Any]) -> Sequence[Any]:
        return self.items(specs)[0]

    def loops(self, counts: Sequence[int]) -> list[Loop]:
        loops, inside = [], [1] * (self.operand_count + self.result_count)
        for axis, count in zip(self.axes[::-1], counts[::-1], strict=True):
            moves = [k in axis.mapped for k in range(self.operand_count)]
            moves += [k not in axis.summed for k in range(self.result_count)]
            loops.append(Loop(count, [items * moving for items, moving in zip(inside, moves, strict=True)]))
            inside = [items * count if moving else items for items, moving in zip(inside, moves, strict=True)]
        return loops[::-1]

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        items, counts = self.items(specs)
        found = []
        for k, (shape, dtype) in enumerate(self.inner._results(items)):
            leading = [count for axis, count in zip(self.axes, counts, strict=True) if k not in axis.summed]
            found.append(TensorSpec((*leading, *shape), dtype))
        return found

    def summed_halves(self, specs: Sequence[Any]) -> list[int]:
        """The results whose sums would stop growing, and so are kept in float32 until the last item."""
        wanted = self._results(specs)
        return [k for k in sorted(self.summed) if wanted[k].dtype._scalar_ in HALVES]

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        items, counts = self.items(specs)
        item_results, totals = [*self.inner._results(items)], [*results]
        for k in (halves := self.summed_halves(specs)):
            item_results[k] = item_results[k]._replace(dtype=widened_type(item_results[k].dtype))
            totals[k] = flat_zeros(TensorSpec(results[k].shape, widened_type(results[k].dtype)), device)
        self._run_items([*items, *item_results], counts, [*operands, *totals], device)
        for k in halves:
            result = scalars_of(results[k])
            launch(convert, result.size, [scalars_of(totals[k]), result])

    def _run_items(self, parts: list[Any], counts: list[int], wholes: list[Any], device: Device) -> None:
        """`parts` describes one item's operands and results, and `wholes` has those of all."""
        items, loops = parts[: self.operand_count], self.loops(counts)
        for k, part in enumerate(parts):
            if isinstance(part, TensorSpec):
                count = wholes[k].size * wholes[k].dtype._size_ // part.dtype._size_
                wholes[k] = viewed(wholes[k], TensorSpec((count,), part.dtype))
        for index in itertools.product(*map(range, counts)):
            views = list(wholes)
            for k, part in enumerate(parts):
                if isinstance(part, TensorSpec):
                    start = sum(i * loop.strides[k] for i, loop in zip(index, loops, strict=True)) * size_of(part)
                    views[k] = wholes[k][start : start + size_of(part)]
            self.item._execute(items, views[: self.operand_count], views[self.operand_count :], device)
