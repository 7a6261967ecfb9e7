"""The gradients that a backward pass starts from."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle._native import core
from treadle.errors import GradientError
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import ones_like
from treadle.tape import arithmetic
from treadle.tape.aliases import meeting
from treadle.tape.snapshots import copied, stream_of
from treadle.types.describe import type_name


class Seed(NamedTuple):
    result: array
    values: array | None  # with the shape of `result`. None stands for ones.


def of_loss(loss: array) -> Seed:
    if loss.size != 1 or loss.dtype._size_ != getattr(loss.dtype._scalar_, "_size_", 0):
        raise GradientError(
            f"`loss` must hold one number, not {loss.size} of {type_name(loss.dtype)}; "
            "for other results, pass their gradients as `grads`"
        )
    return Seed(loss, None)


def of_result(result: array, given: Any) -> Seed:
    values = given if isinstance(given, array) else array(given, result.dtype, device=result.device)
    if values.size != result.size or not _has_same_floats(values.dtype, result.dtype):
        raise ValueError(f"`grads` gives {values!r} as the gradient of {result!r}")
    return Seed(result, values if values.shape == result.shape else _copy_of(values).reshape(result.shape))


def apart_from(seeds: Sequence[Seed], gradients: Sequence[array]) -> list[Seed]:
    """The seeds, with copies of the values that lie in these gradients, which are about to change."""
    given = [seed.values for seed in seeds if seed.values is not None]
    endangered = meeting(given, gradients) if given else set()
    return [Seed(result, _copy_of(values) if values in endangered else values) for result, values in seeds]


def plant(seeds: Sequence[Seed], gradients: Sequence[array]) -> None:
    """Set the gradient of each result. Where results share elements, their seeds add up."""
    ranges = sorted(map(core.address_range, gradients))
    if all(high <= low for (_, high), (low, _) in itertools.pairwise(ranges)):
        for gradient, (_, values) in zip(gradients, seeds, strict=True):
            gradient.fill_(1) if values is None else copy(gradient, values)
        return
    for gradient in gradients:
        gradient.zero_()
    for gradient, (_, values) in zip(gradients, seeds, strict=True):
        arithmetic.apply(arithmetic.add_gradient, gradient, ones_like(gradient) if values is None else values)


def _has_same_floats(dtype: Any, other: Any) -> bool:
    return dtype._size_ == other._size_ and dtype._numpy_ == other._numpy_


def _copy_of(values: Any) -> array:
    return copied(values, stream_of(values))
