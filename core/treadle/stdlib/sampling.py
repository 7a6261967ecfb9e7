"""Random points of shapes, and random bins of a distribution."""

import math
from typing import Annotated, Any

from treadle.stdlib.power import cbrt
from treadle.stdlib.random import randf
from treadle.stdlib.scalar import sqrt
from treadle.stdlib.search import lower_bound
from treadle.stdlib.toolkit import builtin, fault_unless, helper, ref
from treadle.stdlib.trigonometry import cos, sin
from treadle.types.aliases import vec2, vec3
from treadle.types.arrays import ArrayType
from treadle.types.numbers import float32, uint32

FloatArray = Annotated[Any, ArrayType(float32)]


@builtin
def sample_cdf(state: ref[uint32], cdf: FloatArray) -> int:
    """A random index, given cumulative probabilities that rise to 1. An empty `cdf` raises ValueError."""
    fault_unless(len(cdf) > 0, ValueError, "sample_cdf() needs at least one bin, but `cdf` is empty")
    return lower_bound(cdf, randf(state))


@builtin
def sample_triangle(state: ref[uint32]) -> vec2:
    """Two barycentric coordinates of a uniformly random point of a triangle. The third is 1 less their sum."""
    reach = sqrt(randf(state))
    return vec2(1.0 - reach, reach * randf(state))


@builtin
def sample_unit_ring(state: ref[uint32]) -> vec2:
    """A uniformly random point on the circle of radius 1."""
    angle = math.tau * randf(state)
    return vec2(cos(angle), sin(angle))


@builtin
def sample_unit_disk(state: ref[uint32]) -> vec2:
    """A uniformly random point inside the circle of radius 1."""
    return sqrt(randf(state)) * sample_unit_ring(state)


@helper
def _on_sphere_at_height(state: ref[uint32], z: float) -> vec3:
    """Bands of one thickness have one area, so a uniform height gives a uniform point."""
    x, y = sqrt((1.0 - z) * (1.0 + z)) * sample_unit_ring(state)
    return vec3(x, y, z)


@builtin
def sample_unit_sphere_surface(state: ref[uint32]) -> vec3:
    """A uniformly random point on the sphere of radius 1."""
    z = 1.0 - 2.0 * randf(state)
    return _on_sphere_at_height(state, z)


@builtin
def sample_unit_sphere(state: ref[uint32]) -> vec3:
    """A uniformly random point inside the sphere of radius 1."""
    return sample_unit_sphere_surface(state) * cbrt(randf(state))


@builtin
def sample_unit_hemisphere_surface(state: ref[uint32]) -> vec3:
    """A uniformly random point on the sphere of radius 1, with z >= 0."""
    z = 1.0 - randf(state)
    return _on_sphere_at_height(state, z)


@builtin
def sample_unit_hemisphere(state: ref[uint32]) -> vec3:
    """A uniformly random point inside the sphere of radius 1, with z >= 0."""
    return sample_unit_hemisphere_surface(state) * cbrt(randf(state))


@builtin
def sample_unit_square(state: ref[uint32]) -> vec2:
    """A uniformly random point whose two coordinates are in [-0.5, 0.5)."""
    return vec2(randf(state) - 0.5, randf(state) - 0.5)


@builtin
def sample_unit_cube(state: ref[uint32]) -> vec3:
    """A uniformly random point whose three coordinates are in [-0.5, 0.5)."""
    return vec3(randf(state) - 0.5, randf(state) - 0.5, randf(state) - 0.5)
