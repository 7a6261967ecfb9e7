"""How a volume is built from points, at first and at each rebuild."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.geometry.arguments import as_count
from treadle.geometry.nanovdb.build import Topology, build_grid
from treadle.geometry.nanovdb.layout import LEAF_VOXELS, GridType
from treadle.geometry.voxels.inputs import Frame, as_voxels, chosen_points
from treadle.runtime.array import array
from treadle.runtime.tensors import as_array
from treadle.types import scalars
from treadle.types.arrays import ArrayType

SUCCESS, TOO_MANY_LEAVES, TOO_MANY_LOWER_NODES, TOO_MANY_UPPER_NODES, TOO_MANY_VOXELS, INVALID = 0, 1, 2, 4, 8, 16

_LIMITS = (
    ("voxels", TOO_MANY_VOXELS),
    ("leaves", TOO_MANY_LEAVES),
    ("lower nodes", TOO_MANY_LOWER_NODES),
    ("upper nodes", TOO_MANY_UPPER_NODES),
)


class RebuildInfo(NamedTuple):
    """What `rebuild` takes ("tiles", "voxels" or None), and the most that it may make."""

    kind: str | None = None
    max_voxel_count: int = 0
    max_leaf_node_count: int = 0
    max_lower_node_count: int = 0
    max_upper_node_count: int = 0


def capacity(kind: str, points: Any, rebuildable: bool, limits: dict[str, int | None]) -> RebuildInfo:
    """`limits` go from the finest level up. Each defaults to the one before, and the first to the number of points."""
    if not rebuildable and all(limit is None for limit in limits.values()):
        return RebuildInfo()
    counts = [max(len(points), 1) if isinstance(points, Sized) else 1]  # Bad points are named when they are read.
    for name, limit in limits.items():
        counts.append(counts[-1] if limit is None else as_count(limit, f"`{name}` of a Volume", 1))
        if counts[-1] >= 2**32:
            raise ValueError(f"`{name}` of a Volume must fit in a uint32, but is {limit}")
    if kind == "tiles":
        return RebuildInfo(kind, counts[1] * LEAF_VOXELS, *counts[1:])
    return RebuildInfo(kind, *counts[1:])


def as_status(status: Any) -> array | None:
    if status is None:
        return None
    found = as_array(status, ArrayType(scalars.uint32, 1), True, "`status`")
    if found.size != 1:
        raise ValueError(f"`status` must have one element, not {found.size}")
    return found


@dataclass(frozen=True)
class Recipe:
    frame: Frame
    type: GridType
    background: Any
    capacity: RebuildInfo

    def build(self, points: Any, mask: Any, what: str, has_status: bool) -> tuple[np.ndarray, int]:
        """A grid and its status. A failure raises, unless the user asked for the status: then the grid is empty."""
        coordinates, nothing = chosen_points(points, mask, self.frame, what), np.zeros((0, 3), np.int32)
        try:
            voxels, status = as_voxels(coordinates, what), SUCCESS
        except ValueError:
            if not (has_status and self.capacity.kind):
                raise
            voxels, status = nothing, INVALID
        topology = (Topology.of_voxels if self.type.indexes_only_active else Topology.of_leaves)(voxels)
        if self.capacity.kind:
            for (name, flag), count, most in zip(_LIMITS, topology.counts(), self.capacity[1:], strict=True):
                if count > most and not has_status:
                    raise ValueError(f"`{what}` needs {count:,} {name}, but the volume has room for {most:,}")
                status |= flag * (count > most)
        topology = Topology.of_leaves(nothing) if status else topology
        return build_grid(topology, self.type, self.background, self.frame.matrix, self.frame.translation), status
