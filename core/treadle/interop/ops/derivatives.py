"""Derivatives of any order, each as levels of forward mode inside at most one reverse pass.

No adjoint is ever differentiated. The jvp of a vjp is the vjp of a jvp with the seeds swapped, and the vjp of a vjp
follows in the same way from the symmetry of second derivatives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.interop.ops.halves import WideningTape
from treadle.interop.ops.objects import version_of, warn_of_lost_gradient
from treadle.interop.ops.observing import check_repeated
from treadle.interop.ops.operator import Operator, Positions
from treadle.interop.ops.specs import TensorSpec, bytes_of, flat_zeros, viewed_like
from treadle.runtime.array import array
from treadle.runtime.device import Device
from treadle.tape import Forward
from treadle.types import scalars
from treadle.types.describe import type_name


def _is_float(spec: Any) -> bool:
    return isinstance(spec, TensorSpec) and spec.dtype._scalar_ in scalars.FLOATS


class _Dual(Operator):
    """Takes the operands, then tangents for `wrt`. Gives the results, then a tangent for each."""

    def __init__(self, inner: Operator, wrt: Sequence[int]) -> None:
        super().__init__(inner.name, inner.operand_count + len(wrt), 2 * inner.result_count, inner._primal)
        self.inner, self.wrt = inner, wrt

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return [*self.inner._results(specs[: self.inner.operand_count])] * 2

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        n, m = self.inner.operand_count, self.inner.result_count
        pairs = zip([*(operands[k] for k in self.wrt), *results[:m]], [*operands[n:], *results[m:]], strict=True)
        with Forward() as forward:
            for value, tangent in pairs:
                if value.dtype._scalar_ in scalars.FLOATS:
                    forward.seed(value, viewed_like(tangent, value))
            self.inner._execute(specs[:n], operands[:n], results[:m], device)


class _Reverse(Operator):
    """Takes the operands, then cotangents for `of`. Gives the results, then gradients for `wrt`."""

    def __init__(self, inner: Operator, wrt: Sequence[int], of: Sequence[int]) -> None:
        super().__init__(inner.name, inner.operand_count + len(of), inner.result_count + len(wrt), inner._primal)
        self.inner, self.wrt, self.of = inner, wrt, of

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        return [*self.inner._results(specs[: self.inner.operand_count]), *(specs[k] for k in self.wrt)]

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        n, m = self.inner.operand_count, self.inner.result_count
        tape = WideningTape()
        for k, gradient in zip(self.wrt, results[m:], strict=True):
            tape.watch(operands[k], viewed_like(gradient, operands[k]))
        with tape:
            self.inner._execute(specs[:n], operands[:n], results[:m], device)
        check_repeated(tape, [*operands, *results])
        seeds = zip(self.of, operands[n:], strict=True)
        tape.backward(grads={results[k]: viewed_like(seed, results[k]) for k, seed in seeds})


class _Wiring(NamedTuple):
    """An operator in terms of `core`, which has no reverse pass, or one on the outside."""

    core: Operator
    sources: Sequence[int]  # for each operand of `core`, which of ours it is
    picks: Sequence[int | None]  # for each of our results, which of its it is; None stands for zeros


_Pairs = list[tuple[int, int]]  # a position in a core, and which of our operands is its tangent or cotangent


def _forward(wiring: _Wiring, tangents: _Pairs) -> _Wiring:
    """Its picks are as they were. The tangent of a result comes `result_count` places after it."""
    if not tangents:
        return wiring
    core = _Dual(wiring.core, [k for k, _ in tangents])
    return wiring._replace(core=core, sources=[*wiring.sources, *(source for _, source in tangents)])


def _backward(wiring: _Wiring, wrt: Sequence[int], cotangents: _Pairs) -> _Wiring:
    if not wrt or not cotangents:
        return wiring
    core = _Reverse(wiring.core, wrt, [k for k, _ in cotangents])
    return wiring._replace(core=core, sources=[*wiring.sources, *(source for _, source in cotangents)])


def _peeled(wiring: _Wiring) -> tuple[_Wiring, Sequence[int], _Pairs]:
    """What `_backward` was given."""
    core = wiring.core
    if not isinstance(core, _Reverse):
        return wiring, (), []
    n = core.inner.operand_count
    seeds = list(zip(core.of, wiring.sources[n:], strict=True))
    return wiring._replace(core=core.inner, sources=wiring.sources[:n]), core.wrt, seeds


def _jvp_wiring(wiring: _Wiring, first: int, wrt: Positions, of: Positions) -> _Wiring:
    """The new operands start at `first`."""
    inner, active, seeds = _peeled(wiring)
    m, tangent_of = inner.core.result_count, {source: first + k for k, source in enumerate(wrt)}
    moved = [(k, tangent_of[source]) for k, source in enumerate(inner.sources) if source in tangent_of]
    dual = _forward(inner, moved)
    cotangents = [(k, tangent_of[source]) for k, source in seeds if source in tangent_of]
    cotangents += [(m + k, source) for k, source in seeds if moved]

    def tangent(pick: int | None) -> int | None:
        if pick is None or not (moved if pick < m else cotangents):
            return None
        return m + pick if pick < m else dual.core.result_count + pick - m

    picks = [tangent(wiring.picks[k]) for k in of]
    needs_reverse = any(pick is not None and pick >= dual.core.result_count for pick in picks)
    return _backward(dual, active if needs_reverse else (), cotangents)._replace(picks=picks)


def _vjp_wiring(wiring: _Wiring, first: int, wrt: Positions, of: Positions) -> _Wiring:
    inner, active, seeds = _peeled(wiring)
    m = inner.core.result_count
    given = [(pick, first + k) for k, result in enumerate(of) if (pick := wiring.picks[result]) is not None]
    # Weighting the gradients by u gives <u, J'c> = <c, Ju>, so u is a tangent, and c the cotangent of Ju.
    moved = [(active[pick - m], source) for pick, source in given if pick >= m]
    dual = _forward(inner, moved)
    cotangents = [(pick, source) for pick, source in given if pick < m]
    cotangents += [(m + k, source) for k, source in seeds if moved]
    wanted = [k for k, source in enumerate(inner.sources) if source in wrt and cotangents]
    found = {inner.sources[k]: dual.core.result_count + place for place, k in enumerate(wanted)}
    found |= {source: m + k for k, source in seeds if moved}
    return _backward(dual, wanted, cotangents)._replace(picks=[found.get(source) for source in wrt])


class Derivative(Operator):
    def __init__(self, parent: Operator, is_reverse: bool, wrt: Positions, of: Positions) -> None:
        seeds, results = (of, wrt) if is_reverse else (wrt, of)
        name = f"{parent.name}_{'vjp' if is_reverse else 'jvp'}"
        super().__init__(name, parent.operand_count + len(seeds), len(results), parent._primal)
        self.parent, self.is_reverse, self.wrt, self.of = parent, is_reverse, wrt, of
        self.wiring: _Wiring = self._wire()

    def _wire(self) -> _Wiring:
        parent, first = self.parent, self.parent.operand_count
        if not isinstance(parent, Derivative):
            wiring = _Wiring(parent, range(first), range(parent.result_count))
        elif self.is_reverse and not parent.is_reverse and min(self.wrt) >= (n := parent.parent.operand_count):
            # A transposed jvp is a plain vjp, which needs neither the tangents nor forward mode.
            wrt, of = tuple(parent.wrt[k - n] for k in self.wrt), tuple(parent.of[k] for k in self.of)
            wiring = Derivative(parent.parent, True, wrt, of).wiring
            return wiring._replace(sources=[k if k < n else k - n + first for k in wiring.sources])
        else:
            wiring = parent.wiring
        return (_vjp_wiring if self.is_reverse else _jvp_wiring)(wiring, first, self.wrt, self.of)

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        first = self.parent.operand_count
        results = self.parent._results(specs[:first])
        inputs, outputs = [specs[k] for k in self.wrt], [results[k] for k in self.of]
        if not all(map(_is_float, (*inputs, *outputs))):
            raise TypeError(f"op `{self._primal.name}` has derivatives only of and with respect to tensors of floats")
        for seed, value in zip(specs[first:], outputs if self.is_reverse else inputs, strict=True):
            if (
                not _is_float(seed)
                or seed.dtype._scalar_ is not value.dtype._scalar_
                or bytes_of(seed) != bytes_of(value)
            ):
                wanted = f"{type_name(value.dtype)} of shape {value.shape}"
                raise TypeError(f"a tangent or gradient for op `{self._primal.name}` must be {wanted}, not {seed}")
        return inputs if self.is_reverse else outputs

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        for k, name in enumerate(self._primal.declaration.inputs):
            is_constant = not isinstance(specs[k], TensorSpec) and k not in self._primal.with_points
            if is_constant and version_of(operands[k]).requires_gradient:
                warn_of_lost_gradient(f"`{name}` of op `{self._primal.name}`")
        core, sources, picks = self.wiring
        targets = {pick: result for pick, result in zip(picks, results, strict=True) if pick is not None}
        if targets:
            specs = [specs[k] for k in sources]
            wanted = enumerate(core._results(specs))
            everything = [targets[k] if k in targets else flat_zeros(spec, device) for k, spec in wanted]
            core._execute(specs, _apart([operands[k] for k in sources]), everything, device)


def _apart(operands: Sequence[Any]) -> list[Any]:
    """Derivatives belong to memory, so operands that share some, as in f(x, x), get their own."""
    spans: list[range] = []
    found = list(operands)
    for k, a in enumerate(operands):
        if isinstance(a, array):
            span = range(a._address, a._address + a.size * a.dtype._size_)
            if not a.is_contiguous or any(span.start < other.stop and other.start < span.stop for other in spans):
                found[k] = a._clone()
            else:
                spans.append(span)
    return found
