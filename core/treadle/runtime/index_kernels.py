"""What runs ahead of a write through arrays of indices: their check, and the choice among repeated ones."""

from typing import TYPE_CHECKING, Any

from treadle.frontend.function import helper
from treadle.frontend.kernel import kernel
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.stdlib.atomics import atomic_max
from treadle.stdlib.language import tid
from treadle.stdlib.toolkit import fault_unless
from treadle.types import scalars
from treadle.types.numbers import int64

if TYPE_CHECKING:
    from treadle.runtime.indirect import Selection

_OUT_OF_BOUNDS = "index %d, at position %d of its array, is out of bounds for axis %d, which has size %d"


@helper
def _require_in_range(index: Any, position: int, axis: int, size: int64) -> None:
    fault_unless(-size <= int64(index) < size, IndexError, _OUT_OF_BOUNDS, index, position, axis, size)


@kernel
def check_indices(indices: array[int], axis: int, size: int64) -> None:
    i = tid()
    _require_in_range(indices[i], i, axis, size)


@kernel
def claim_targets(indices: array[int], axis: int, owners: array[int], is_contested: array[bool]) -> None:
    """Of the positions that have one index, any may end up as its owner."""
    i = tid()
    _require_in_range(indices[i], i, axis, int64(owners.shape[0]))
    owners[indices[i]] = i
    if i == 0:
        is_contested[0] = False


@kernel
def contest_targets(indices: array[int], owners: array[int], is_last: array[bool], is_contested: array[bool]) -> None:
    i = tid()
    owner = owners[indices[i]]
    is_last[i] = owner == i
    if owner < i:
        atomic_max(owners, indices[i], i)
        is_contested[0] = True


@kernel
def award_targets(indices: array[int], owners: array[int], is_last: array[bool], is_contested: array[bool]) -> None:
    i = tid()
    if is_contested[0]:
        is_last[i] = owners[indices[i]] == i


def check(selection: "Selection") -> None:
    axis, indices, size = selection
    launch(check_indices, indices.size, [indices, axis, size], record_tape=False)


def last_occurrences(selection: "Selection") -> array:
    """Check the indices, and give for each position whether no later one has the same index.

    Writing only those keeps elements whole, makes the result that of a serial loop, and gives the gradient to the
    value that was kept. The work is in proportion to the indices, as other entries of `owners` are never touched.
    """
    axis, indices, size = selection
    owners, is_last, is_contested = (
        array._new(dtype, (count,), None, indices.device, False, zeroed=False)
        for dtype, count in ((scalars.int32, size), (scalars.bool, indices.size), (scalars.bool, 1))
    )
    launch(claim_targets, indices.size, [indices, axis, owners, is_contested], record_tape=False)
    for step in contest_targets, award_targets:
        launch(step, indices.size, [indices, owners, is_last, is_contested], record_tape=False)
    return is_last
