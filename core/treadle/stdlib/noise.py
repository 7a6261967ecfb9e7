"""Perlin noise: a random gradient at each point of the integer lattice, blended smoothly in between.

Corner `c` of a cell lies at the upper end of axis `k` if bit `k` of `c` is set.
"""

from typing import Any

from treadle.frontend.function import also_named
from treadle.stdlib.linalg import dot
from treadle.stdlib.norms import normalize
from treadle.stdlib.random import rand_init, randf
from treadle.stdlib.scalar import floor
from treadle.stdlib.toolkit import builtin, components, fault_unless, helper, known
from treadle.types.aliases import vec2, vec3, vec4
from treadle.types.composites import vector
from treadle.types.numbers import float32, uint32

# With these multipliers and offsets, a state selects the same field as it does in Warp.
_AXIS_MULTIPLIERS = (73856093, 19349663, 53471161, 10000019)
_POTENTIAL_OFFSETS = (10019689, 13112221)


@helper
def _gradient(state: uint32, indices: Any) -> Any:
    """The gradient at a lattice point: a slope from -1 to 1 on a line, or else a unit vector."""
    count = len(indices)
    seed = uint32(indices[-1]) * _AXIS_MULTIPLIERS[count - 1] + state
    for k in range(count - 1):
        seed ^= uint32(indices[k]) * _AXIS_MULTIPLIERS[k]
    direction = known(vector, count, float32)(*[randf(seed) - 0.5 for _ in indices])
    return 2.0 * direction if count == 1 else normalize(direction)


@helper
def _ends(index: int, period: int | None) -> tuple[int, int]:
    """The lattice indices on both sides of a cell."""
    if period is None:
        return index, index + 1
    fault_unless(period > 0, ValueError, "pnoise() needs positive periods, but got %d", period)
    lower = index % period
    lower += period if lower < 0 else 0
    return lower, 0 if lower + 1 == period else lower + 1


@helper
def _cell(state: uint32, point: Any, periods: Any) -> tuple[Any, Any, Any]:
    """Where `point` is in its cell, then each corner's gradient, and the height at `point` of the plane it spans."""
    axes, corners = range(len(point)), range(1 << len(point))
    offsets = [x - floor(x) for x in point]
    ends = [_ends(int(floor(point[k])), periods[k]) for k in axes]
    gradients = [_gradient(state, [ends[k][c >> k & 1] for k in axes]) for c in corners]
    arms = [type(gradients[0])(*[offsets[k] - (c >> k & 1) for k in axes]) for c in corners]
    return offsets, gradients, [dot(gradients[c], arms[c]) for c in corners]


@helper
def _fade(t: float) -> float:
    """Rises from 0 to 1, with no first or second derivative at either end."""
    return t * t * t * (t * (6.0 * t - 15.0) + 10.0)


@helper
def _blend(values: Any, offsets: Any) -> Any:
    """Interpolate between the values at the corners."""
    if len(offsets) == 0:
        return values[0]
    weight = _fade(offsets[0])
    return _blend([values[c] + weight * (values[c + 1] - values[c]) for c in range(0, len(values), 2)], offsets[1:])


@helper
def _height(state: uint32, point: Any, periods: Any) -> float:
    offsets, _, heights = _cell(state, point, periods)
    return _blend(heights, offsets)


@helper
def _slope(state: uint32, point: Any) -> Any:
    """The derivatives of `_height`: the planes tilt, and the weights shift from one to the next."""
    offsets, gradients, heights = _cell(state, components(point), (None, None, None, None))
    slope = _blend(gradients, offsets)
    for k in range(len(point)):
        rises = [heights[c | 1 << k] - heights[c] for c in range(len(heights)) if not c >> k & 1]
        bump = offsets[k] * (1.0 - offsets[k])
        slope[k] += 30.0 * bump * bump * _blend(rises, offsets[:k] + offsets[k + 1 :])
    return slope


@also_named(xy="x", xyz="x", xyzt="x")
@builtin
def noise(state: uint32, x: float | vec2 | vec3 | vec4) -> float:
    """Perlin noise in 1 to 4 dimensions: smooth, within -1 to 1, and zero wherever all coordinates are integers.

    `state` selects the field, and is not advanced. A vector `x` can also be named `xy`, `xyz` or `xyzt`.
    """
    return _height(state, components(x), (None, None, None, None))


@also_named(xy="x", xyz="x", xyzt="x")
@builtin
def pnoise(
    state: uint32,
    x: float | vec2 | vec3 | vec4,
    px: int,
    py: int | None = None,
    pz: int | None = None,
    pt: int | None = None,
) -> float:
    """Like `noise`, but it repeats. Give one period for each coordinate; one that is not positive raises ValueError."""
    point, periods = components(x), (px, py, pz, pt)
    for k in range(4):
        assert (periods[k] is not None) == (k < len(point)), f"needs one period for each coordinate of {x}"
    return _height(state, point, periods)


@also_named(xyz="xy", xyzt="xy")
@builtin
def curlnoise(
    state: uint32, xy: vec2 | vec3 | vec4, octaves: uint32 | int = 1, lacunarity: float = 2.0, gain: float = 0.5
) -> Any:
    """A random flow without divergence: a vec2 at a vec2, or a vec3 at a vec3 or at a vec4 that ends with the time.

    Octave `i` has the frequency `lacunarity ** i` and the weight `gain ** i`. `state` selects the field, and is not
    advanced. The point can also be named `xyz` or `xyzt`.
    """
    fault_unless(octaves >= 0, ValueError, "curlnoise() cannot sum %d octaves", octaves)
    flow: Any = vec2() if len(xy) == 2 else vec3()
    frequency, weight = float(1.0), float(1.0)
    for _ in range(octaves):
        point = frequency * xy
        a = _slope(state, point)
        if len(xy) == 2:
            flow += weight * vec2(-a[1], a[0])
        else:
            state = rand_init(int(state), _POTENTIAL_OFFSETS[0])
            b = _slope(state, point)
            state = rand_init(int(state), _POTENTIAL_OFFSETS[1])
            c = _slope(state, point)
            flow += weight * vec3(c[1] - b[2], a[2] - c[0], b[0] - a[1])
        frequency *= lacunarity
        weight *= gain
    return flow
