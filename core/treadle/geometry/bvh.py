"""`Bvh`."""

from typing import Any

import numpy as np

from treadle.geometry.arguments import host_copy, one_for_each, refuse_capture
from treadle.geometry.trees import tree
from treadle.geometry.trees.tree import Built, Shape, Tree
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.runtime.recording import paused
from treadle.runtime.tensors import as_array
from treadle.types.aliases import vec3
from treadle.types.arrays import ArrayType
from treadle.types.scalars import int32
from treadle.types.structs import Struct, struct


@struct
class BvhRecord(Struct):
    tree: Tree


class Bvh(Handle):
    """A tree of boxes that kernels query through `id`. It shares the memory of its arrays, and lives on their device.

    Args:
        lowers, uppers: The corners of the boxes, as vec3s or as any framework's float32 tensors of shape (n, 3).
            They may be infinite, but not NaN.
        constructor: "median" splits at medians. "sah", "lbvh", "cubql" and None all split by surface area.
        groups: An int32 for each box. Each group gets a subtree, which `bvh_get_group_root` finds.
        leaf_size: Has no effect: a leaf holds up to eight boxes, which are tested at once.
    """

    def __init__(
        self, lowers: Any, uppers: Any, constructor: str | None = None, groups: Any = None, leaf_size: int = 1
    ) -> None:
        constructor = tree.checked_constructor(constructor, leaf_size)
        self._lowers = as_array(lowers, ArrayType(vec3), False, "`lowers` of a Bvh")
        self.device = self._lowers.device
        refuse_capture(self.device, "Bvh", "`refit`")
        self._uppers = self._per_box(uppers, vec3, "uppers")
        self._lowers._retain()
        self._uppers._retain()
        self._groups = None if groups is None else host_copy(self._per_box(groups, int32, "groups"))
        self._is_in_graphs = False
        self._adopt(self._build(constructor))

    @property
    def lowers(self) -> array:
        """The lower corners. Change them in place, then call `refit` or `rebuild`."""
        return self._lowers

    @property
    def uppers(self) -> array:
        """The upper corners."""
        return self._uppers

    def refit(self) -> None:
        """Bring the tree up to date after the boxes have changed. It runs on the device, and can be captured."""
        from treadle.geometry.trees import fitting  # Defining kernels would slow down `import treadle`.

        self._is_in_graphs |= self.device.is_capturing
        built = self._built  # Another thread may rebuild.
        fitting.fit_boxes(built.shape, self._lowers, self._uppers, built.boxes)

    def rebuild(self, constructor: str | None = None) -> None:
        """Like `refit`, but also sort the boxes anew, which makes queries quicker after large movements.

        It runs on the host, so a graph captures a refit in its place. Queries find the same boxes either way.
        """
        constructor = tree.checked_constructor(constructor)
        if self.device.is_capturing:
            self.refit()
        elif self._is_in_graphs:  # They refit the present nodes, so those stay and only the items move.
            self._deal_items(self._build(constructor).shape)
            self.refit()
        else:
            self._adopt(self._build(constructor))

    def _per_box(self, value: Any, dtype: Any, name: str) -> array:
        return one_for_each(value, dtype, len(self._lowers), self.device, f"`{name}` of a Bvh", "box")

    def _build(self, constructor: str) -> Built:
        lowers, uppers = host_copy(self._lowers), host_copy(self._uppers)
        for name, corners in (("lowers", lowers), ("uppers", uppers)):
            if np.isnan(corners).any():
                raise ValueError(f"`{name}` of a Bvh has NaN in box {np.isnan(corners).any(axis=1).argmax()}")
        return tree.build_over_boxes(lowers, uppers, self._groups, constructor, self.device)

    def _adopt(self, built: Built) -> None:
        self._publish(BvhRecord(built.shape.tree_with(built.boxes)))
        self._built = built

    def _deal_items(self, model: Shape) -> None:
        """Fill the leaves in the order that `model` has its items in. Both have the groups in one order."""
        shape = self._built.shape
        leaves = shape.links[shape.leaves.start :]
        slots, items = host_copy(leaves), model.links._values()[model.leaves.start :]
        slots[slots >= 0] = items[items >= 0]
        with paused():
            leaves.assign(slots)
