"""What runs ahead of a write through arrays of indices: their check, and the choice among repeated ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.frontend.function import helper
from treadle.frontend.kernel import kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.creation import ones
from treadle.runtime.launch import launch
from treadle.runtime.recording import paused
from treadle.stdlib.atomics import atomic_max
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import fault_unless
from treadle.types import scalars
from treadle.types.numbers import int64

if TYPE_CHECKING:
    from treadle.runtime.indirect import Selection

# Indices seldom repeat. If there are many, and they cover enough of their axis, counting the positions that they reach
# shows that in one scattered pass instead of three.
_MANY, _DENSE = 4096, 32

_OUT_OF_BOUNDS = "index %d, at position %d of its array, is out of bounds for axis %d, which has size %d"


@helper
def _require_in_range(index: Any, position: int, axis: int, size: int64) -> None:
    fault_unless(-size <= int64(index) < size, IndexError, _OUT_OF_BOUNDS, index, position, axis, size)


@kernel
def check_indices(indices: array[int], axis: int, size: int64) -> None:
    i = tid()
    _require_in_range(indices[i], i, axis, size)


@kernel
def close_gate(indices: array[int], axis: int, size: int64, is_open: array[bool]) -> None:
    i = tid()
    if not -size <= int64(indices[i]) < size:
        is_open[0] = False
        _require_in_range(indices[i], i, axis, size)


@kernel
def mark_targets(indices: array[int], axis: int, is_target: array[bool]) -> None:
    i = tid()
    _require_in_range(indices[i], i, axis, int64(is_target.shape[0]))
    is_target[indices[i]] = True


@kernel
def count_targets(is_target: array[bool], distinct: array[int]) -> None:
    distinct[0] += int(is_target[tid()])


@kernel
def claim_targets(indices: array[int], axis: int, owners: array[int], distinct: array[int]) -> None:
    """Of the positions that have one index, any may end up as its owner."""
    i = tid()
    if distinct[0] < len(indices):
        _require_in_range(indices[i], i, axis, int64(owners.shape[0]))
        owners[indices[i]] = i


@kernel
def contest_targets(indices: array[int], owners: array[int], distinct: array[int]) -> None:
    i = tid()
    if distinct[0] < len(indices) and owners[indices[i]] < i:
        atomic_max(owners, indices[i], i)


@kernel
def award_targets(indices: array[int], owners: array[int], distinct: array[int], is_last: array[bool]) -> None:
    i = tid()
    is_last[i] = distinct[0] == len(indices) or owners[indices[i]] == i


def check(selection: "Selection") -> None:
    axis, indices, size = selection
    launch(check_indices, indices.size, [indices, axis, size], record_tape=False)


def gate(selections: Sequence["Selection"]) -> array:
    """Check the indices, and give one bool that is true if all are in range."""
    with paused():
        is_open = ones(1, scalars.bool, selections[0].indices.device)
        for axis, indices, size in selections:
            launch(close_gate, indices.size, [indices, axis, size, is_open])
    return is_open


def last_occurrences(selection: "Selection") -> array:
    """Check the indices, and give for each position whether no later one has the same index.

    Writing only those keeps elements whole, makes the result that of a serial loop, and gives the gradient to the
    value that was kept. The work is in proportion to the indices, as other entries of `owners` are never touched.
    """
    axis, indices, size = selection
    count = indices.size

    def scratch(dtype: Any, length: int, zeroed: bool = False) -> array:
        return array._new(dtype, (length,), None, indices.device, False, zeroed=zeroed)

    with paused():
        owners, is_last = scratch(scalars.int32, size), scratch(scalars.bool, count)
        distinct = scratch(scalars.int32, 1, zeroed=True)
        if count >= _MANY and size <= min(_DENSE * count, MAX_EXTENT):
            is_target = scratch(scalars.bool, size, zeroed=True)
            launch(mark_targets, count, [indices, axis, is_target])
            launch(count_targets, size, [is_target, distinct])
        launch(claim_targets, count, [indices, axis, owners, distinct])
        launch(contest_targets, count, [indices, owners, distinct])
        launch(award_targets, count, [indices, owners, distinct, is_last])
    return is_last
