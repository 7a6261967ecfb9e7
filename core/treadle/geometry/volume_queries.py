"""The built-ins that read and write volumes."""

from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.function import intrinsic
from treadle.frontend.gradients import cuts_derivative
from treadle.frontend.literals import coerce
from treadle.geometry.voxels.sampling import (
    CLOSEST,
    NO_GRADIENT,
    jacobian_of,
    sample_with_slopes,
    value_type,
    volume_of,
    voxel_index,
    voxel_link,
    voxel_value,
)
from treadle.geometry.voxels.tables import (
    VolumeRecord,
    slot_in_leaf,
    store_at,
)
from treadle.runtime.array import array
from treadle.runtime.handles import record_of
from treadle.stdlib.toolkit import (
    FloatVector3,
    builtin,
    nondifferentiable,
    ref,
)
from treadle.types.aliases import vec3d, vec3f
from treadle.types.numbers import float32, int32, uint64

# ---- Grids of values ----


@builtin
def volume_lookup(id: uint64, i: int, j: int, k: int, dtype: Any) -> Any:
    """The value of a voxel, or the background where the grid has none. `dtype` must be the volume's."""
    return voxel_value(id, i, j, k, value_type(dtype))


@builtin
def volume_lookup_f(id: uint64, i: int, j: int, k: int) -> float:
    """`volume_lookup` for a volume of float32."""
    return voxel_value(id, i, j, k, float32)


@builtin
def volume_lookup_i(id: uint64, i: int, j: int, k: int) -> int:
    """`volume_lookup` for a volume of int32."""
    return voxel_value(id, i, j, k, int32)


@builtin
def volume_lookup_v(id: uint64, i: int, j: int, k: int) -> vec3f:
    """`volume_lookup` for a volume of vec3f."""
    return voxel_value(id, i, j, k, vec3f)


@cuts_derivative(f"the gradient stops at volume_store(): {NO_GRADIENT}")
def _stored(value: Any) -> Any:
    return value


@builtin
def volume_store(id: uint64, i: int, j: int, k: int, value: Any) -> None:
    """Set a voxel to `value`, which must have the volume's dtype. Outside the allocated tiles, it does nothing.

    No gradient passes through it, and a tape warns if `value` has one.
    """
    volume = volume_of(id, value_type(type(value)))
    store_at(volume, voxel_link(volume, i, j, k), slot_in_leaf(i, j, k), _stored(value))


@builtin
def volume_store_f(id: uint64, i: int, j: int, k: int, value: float) -> None:
    """`volume_store` for a volume of float32."""
    volume_store(id, i, j, k, value)


@builtin
def volume_store_i(id: uint64, i: int, j: int, k: int, value: int) -> None:
    """`volume_store` for a volume of int32."""
    volume_store(id, i, j, k, value)


@builtin
def volume_store_v(id: uint64, i: int, j: int, k: int, value: vec3f) -> None:
    """`volume_store` for a volume of vec3f."""
    volume_store(id, i, j, k, value)


@builtin
def volume_sample(id: uint64, uvw: vec3f, sampling_mode: int, dtype: Any) -> Any:
    """The volume's value at the point `uvw` of index space. `dtype` must be the volume's.

    `Volume.CLOSEST` takes the nearest voxel, and rounds halves away from zero. `Volume.LINEAR` interpolates floats
    between the eight voxels around `uvw`, and is differentiable in `uvw`.
    """
    return sample_with_slopes(id, uvw, sampling_mode, None, value_type(dtype)(0))[0]


@builtin
def volume_sample_f(id: uint64, uvw: vec3f, sampling_mode: int) -> float:
    """`volume_sample` for a volume of float32."""
    return volume_sample(id, uvw, sampling_mode, float32)


@builtin
def volume_sample_i(id: uint64, uvw: vec3f) -> int:
    """The voxel that is nearest to `uvw` in a volume of int32."""
    return volume_sample(id, uvw, CLOSEST, int32)


@builtin
def volume_sample_v(id: uint64, uvw: vec3f, sampling_mode: int) -> vec3f:
    """`volume_sample` for a volume of vec3f."""
    return volume_sample(id, uvw, sampling_mode, vec3f)


@builtin
def volume_sample_grad(id: uint64, uvw: vec3f, sampling_mode: int, grad: ref[Any], dtype: Any) -> Any:
    """`volume_sample`, which also sets `grad` to the slope in index space.

    That is a 3-vector for scalars, and a matrix with a row for each component for vectors. It is zero for
    `Volume.CLOSEST`. On a boundary between cells, it is that of the upper one.
    """
    sample = sample_with_slopes(id, uvw, sampling_mode, None, value_type(dtype)(0))
    grad = jacobian_of(sample[1:], grad)
    return sample[0]


@builtin
def volume_sample_grad_f(id: uint64, uvw: vec3f, sampling_mode: int, grad: ref[vec3f]) -> float:
    """`volume_sample_grad` for a volume of float32."""
    return volume_sample_grad(id, uvw, sampling_mode, grad, float32)


# ---- Indices ----


@intrinsic
def _as_element(ctx: Context, background: Any, voxel_data: Any) -> Any:
    return coerce(ctx, background, voxel_data.type.dtype, "`background`, like the elements of `voxel_data`,")


@builtin
def volume_lookup_index(id: uint64, i: int, j: int, k: int) -> int:
    """The index of a voxel, which is its place in `Volume.get_voxels()`, or -1 if it has none."""
    return voxel_index(id, i, j, k)


@builtin
def volume_voxel_count(id: uint64) -> int:
    """The number of voxels that have an index."""
    return record_of(id, VolumeRecord).voxel_count


@builtin
def volume_sample_index(id: uint64, uvw: vec3f, sampling_mode: int, voxel_data: array[Any], background: Any) -> Any:
    """`volume_sample` of the field that is `voxel_data[index]` at each voxel with an index, and `background` elsewhere.

    It is differentiable in `uvw`, `voxel_data` and `background`.
    """
    return sample_with_slopes(id, uvw, sampling_mode, voxel_data, _as_element(background, voxel_data))[0]


@builtin
def volume_sample_grad_index(
    id: uint64, uvw: vec3f, sampling_mode: int, voxel_data: array[Any], background: Any, grad: ref[Any]
) -> Any:
    """`volume_sample_index`, which also sets `grad` as `volume_sample_grad` does."""
    sample = sample_with_slopes(id, uvw, sampling_mode, voxel_data, _as_element(background, voxel_data))
    grad = jacobian_of(sample[1:], grad)
    return sample[0]


# ---- Transforms ----


@nondifferentiable
def _map_of(id: uint64, like: Any) -> Any:
    """The matrix, its inverse and the translation, in the precision of `like`."""
    assert type(like) is vec3f or type(like) is vec3d, f"needs a vec3f or a vec3d, not {like}"
    volume = record_of(id, VolumeRecord)
    if type(like) is vec3f:
        return volume.matrix, volume.inverse, volume.translation
    return volume.matrix64, volume.inverse64, volume.translation64


@builtin
def volume_index_to_world(id: uint64, uvw: FloatVector3) -> Any:
    """A point of index space in world space, as a vec3f or a vec3d."""
    matrix, _, translation = _map_of(id, uvw)
    return matrix @ uvw + translation


@builtin
def volume_world_to_index(id: uint64, xyz: FloatVector3) -> Any:
    """A point of world space in index space, as a vec3f or a vec3d."""
    _, inverse, translation = _map_of(id, xyz)
    return inverse @ (xyz - translation)


@builtin
def volume_index_to_world_dir(id: uint64, uvw: FloatVector3) -> Any:
    """A direction of index space in world space. It is not normalised."""
    return _map_of(id, uvw)[0] @ uvw


@builtin
def volume_world_to_index_dir(id: uint64, xyz: FloatVector3) -> Any:
    """A direction of world space in index space. It is not normalised."""
    return _map_of(id, xyz)[1] @ xyz
