"""Reads the voxels at or around a point, and interpolates between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem, as_problem
from treadle.frontend.function import intrinsic
from treadle.geometry.nanovdb import layout
from treadle.geometry.voxels.tables import (
    VolumeRecord,
    index_at,
    link_at,
    links_around,
    slot_in_leaf,
    value_at,
)
from treadle.ir.nodes import Site, const
from treadle.ir.scalars import I32, Number
from treadle.runtime.handles import record_of
from treadle.stdlib.constructors import matrix_from_cols, vector
from treadle.stdlib.language import where
from treadle.stdlib.linalg import total
from treadle.stdlib.scalar import floor, round
from treadle.stdlib.toolkit import (
    constant_part,
    elementwise,
    fault_unless,
    helper,
    known,
    nondifferentiable,
    scalar_type,
)
from treadle.types.aliases import vec3f
from treadle.types.describe import as_type, type_name
from treadle.types.numbers import float64, int32, uint64
from treadle.types.predicates import type_is_array, type_is_float, type_is_scalar, type_is_vector

CLOSEST, LINEAR = 0, 1

NO_GRADIENT = (
    "the values in a Volume have no gradient. Keep them in an array, and use an index grid with "
    "volume_lookup_index() and volume_sample_index()"
)
_BAD_MODE = "%d is not a sampling mode; use Volume.CLOSEST or Volume.LINEAR"
_NOT_FLOAT = "only floats can be interpolated; sample other values with Volume.CLOSEST"


@dataclass(frozen=True)
class _WrongType(Site):
    """Its template is the name of the type that the kernel uses."""

    def explain(self, values: Sequence[Number]) -> tuple[type[Exception], str]:
        id_, held = values[0], layout.type_with_code(int(values[1]))
        if held.is_index:
            advice = "use volume_sample_index() or volume_lookup_index(), with the values in an array"
            return TypeError, f"the Volume with ID {id_} is an index grid, and has no {self.template} values; {advice}"
        return TypeError, f"the Volume with ID {id_} holds {type_name(held.dtype)} values, not {self.template}"


@intrinsic
def value_type(ctx: Context, dtype: Any) -> Any:
    with as_problem():
        dtype = as_type(dtype)
    if dtype not in layout.VALUE_TYPES:
        raise Problem(f"a volume holds one of {', '.join(map(type_name, layout.VALUE_TYPES))}, not {type_name(dtype)}")
    return dtype


@intrinsic
def _require_type(ctx: Context, id: Any, code: Any, dtype: Any) -> None:
    holds = ctx.builder.pure("eq", code.leaf, const(I32, layout.VALUE_TYPES[dtype].code))
    ctx.builder.require(holds, (id.leaf, code.leaf), _WrongType(type_name(dtype), TypeError))


# ---- Finding voxels. Nothing here has a derivative. ----
# A link is only good in the record that it came from, and two lookups may have a rebuild between them.


@helper
def volume_of(id: uint64, dtype: Any) -> Any:
    volume = record_of(id, VolumeRecord)
    _require_type(id, volume.type, dtype)
    return volume


@helper
def _slots_around(i: int, j: int, k: int) -> Any:
    return [slot_in_leaf(i + (n >> 2), j + (n >> 1 & 1), k + (n & 1)) for n in range(8)]


@nondifferentiable
def voxel_value(id: uint64, i: int, j: int, k: int, dtype: Any) -> Any:
    volume = volume_of(id, dtype)
    return value_at(volume, link_at(volume, i, j, k), slot_in_leaf(i, j, k), dtype)


@nondifferentiable
def _values_around(id: uint64, i: int, j: int, k: int, dtype: Any) -> Any:
    volume = volume_of(id, dtype)
    links, slots = links_around(volume, i, j, k), _slots_around(i, j, k)
    return [value_at(volume, links[n], slots[n], dtype) for n in range(8)]


@nondifferentiable
def voxel_link(volume: VolumeRecord, i: int, j: int, k: int) -> int:
    return link_at(volume, i, j, k)


@nondifferentiable
def voxel_index(id: uint64, i: int, j: int, k: int) -> int:
    volume = record_of(id, VolumeRecord)
    return index_at(volume, link_at(volume, i, j, k), slot_in_leaf(i, j, k))


@nondifferentiable
def _indices_around(id: uint64, i: int, j: int, k: int) -> Any:
    volume = record_of(id, VolumeRecord)
    links, slots = links_around(volume, i, j, k), _slots_around(i, j, k)
    return [index_at(volume, links[n], slots[n]) for n in range(8)]


# ---- Interpolating ----


@helper
def _read(id: uint64, i: int, j: int, k: int, voxel_data: Any, background: Any) -> Any:
    """A voxel of the grid if `voxel_data` is None, and then only the type of `background` matters."""
    if known(type_is_array, voxel_data):
        return _element(voxel_data, voxel_index(id, i, j, k), background)
    return voxel_value(id, i, j, k, type(background))


@helper
def _read_around(id: uint64, i: int, j: int, k: int, voxel_data: Any, background: Any) -> Any:
    if known(type_is_array, voxel_data):
        return [_element(voxel_data, index, background) for index in _indices_around(id, i, j, k)]
    return _values_around(id, i, j, k, type(background))


@helper
def _element(voxel_data: Any, index: int, background: Any) -> Any:
    if index >= 0:
        return voxel_data[index]
    return background


@helper
def _fraction(coordinate: float, real: Any) -> Any:
    if real is float64:  # Below zero, the difference is not exact in float32.
        return float64(coordinate) - float64(floor(coordinate))
    return real(coordinate - floor(coordinate))


@helper
def _halve(values: Any, weight: Any) -> Any:
    """Interpolate along the last axis. This form gives a constant region's value exactly."""
    return [values[n] + (values[n + 1] - values[n]) * weight for n in range(0, len(values), 2)]


@helper
def _rises(values: Any) -> Any:
    return [values[n + 1] - values[n] for n in range(0, len(values), 2)]


@helper
def _unless_nan(value: Any, corners: Any, weights: Any) -> Any:
    """An infinite corner makes differences NaN, but shows in the sum of the corners. A NaN point stays NaN."""
    return where(value == value, value, constant_part(corners + weights))


@helper
def sample_with_slopes(id: uint64, uvw: vec3f, mode: int, voxel_data: Any, background: Any) -> Any:
    """The value, then its slope along each axis."""
    fault_unless((mode == CLOSEST) | (mode == LINEAR), ValueError, _BAD_MODE, mode)
    real = scalar_type(background)
    if known(type_is_float, real):
        if mode == LINEAR:
            i, j, k = [int32(floor(each)) for each in uvw]
            x, y, z = [_fraction(each, real) for each in uvw]
            corners = _read_around(id, i, j, k, voxel_data, background)
            edges = _halve(corners, z)
            faces = _halve(edges, y)
            along_y, along_z = _halve(_rises(edges), x), _halve(_halve(_rises(corners), y), x)
            value = elementwise(_unless_nan, _halve(faces, x)[0], total(corners), x + y + z)
            return value, *_rises(faces), *along_y, *along_z
    else:
        fault_unless(mode == CLOSEST, ValueError, _NOT_FLOAT)
    i, j, k = [int32(round(each)) for each in uvw]
    zero = type(background)(0)
    return _read(id, i, j, k, voxel_data, background), zero, zero, zero


@helper
def jacobian_of(slopes: Any, grad: Any) -> Any:
    slope = slopes[0]
    assert known(type_is_scalar, slope) or known(type_is_vector, slope), f"needs scalars or vectors, not {slope}"
    jacobian = matrix_from_cols(*slopes) if known(type_is_vector, slope) else vector(*slopes)
    assert type(grad) is type(jacobian), f"needs `grad` to be {jacobian} for {slope} values, not {grad}"
    return jacobian
