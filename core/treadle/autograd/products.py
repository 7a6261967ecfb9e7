"""Products of the Jacobian or the Hessian with a vector."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.autograd.subjects import Differentiable, Subject, has_floats
from treadle.errors import GradientError
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import clone
from treadle.runtime.device import DeviceLike
from treadle.runtime.recording import current_tape, paused
from treadle.tape import Forward, ShadowTape

Tangents = Sequence[Any] | Mapping[array, Any]


def jvp(
    function: Differentiable,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    *,
    tangents: Tangents,
    device: DeviceLike = None,
) -> tuple[Any, Any]:
    """Run a kernel or function once, and return its results and their derivatives in one direction.

    No array needs `requires_grad`. A tape, or another `jvp`, around the call differentiates both.

    Args:
        function: A kernel, or a function of `inputs` that makes launches, copies and fills and returns arrays.
        dim, outputs, device: For a kernel, as `launch` takes them.
        tangents: The direction: one array or None for each input. As a dict from arrays to their tangents, it can
            also name arrays in structs, meshes and closures.

    Returns:
        Two lists, or two arrays if the function returns one. A result that holds no floats has the tangent None.
    """
    subject = Subject(function, dim, inputs, outputs, device=device)
    results, slopes = _push_forward(subject, _directions(subject, tangents))
    return (results[0], slopes[0]) if subject.returns_one else (results, slopes)


def hvp(
    function: Differentiable,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    *,
    tangents: Tangents,
    device: DeviceLike = None,
) -> tuple[array, Any]:
    """Return the one number that a kernel or function computes, and the product of its Hessian with `tangents`.

    The arguments are those of `jvp`, and the Hessian is with respect to the arrays that have a tangent. The products
    come in the form of `tangents`: a list with None where that has None, or a dict. No `.grad` is touched.
    """
    if current_tape() is not None:
        raise GradientError("`hvp` cannot itself be differentiated; call it outside the tape or `jvp`")
    subject, tape = Subject(function, dim, inputs, outputs, device=device), ShadowTape()
    directions = _directions(subject, tangents)
    for a in directions:
        tape.watch(a)
    with tape:
        results, slopes = _push_forward(subject, directions)
    if len(results) != 1 or slopes[0] is None or slopes[0].size != 1 or slopes[0].dtype._scalar_ is not slopes[0].dtype:
        raise ValueError(f"`hvp` needs one result of one float, but `{subject.name}` gives {results}")
    tape.backward(slopes[0])
    products = {a: tape.gradient(a) for a in directions}
    if isinstance(tangents, Mapping):
        return results[0], products
    return results[0], [None if v is None else products[a] for a, v in zip(subject.inputs, tangents, strict=True)]


def _push_forward(subject: Subject, directions: dict[array, array]) -> tuple[list[Any], list[Any]]:
    with (forward := Forward()):
        for a, direction in directions.items():
            with forward.outside():
                copy(forward.tangent(a), direction)
        results = subject.evaluate()
    # Copies, since a tangent may be part of a larger buffer, or shared by two results.
    return results, [clone(forward.tangent(a)) if has_floats(a) else None for a in results]


def _directions(subject: Subject, tangents: Tangents) -> dict[array, array]:
    if not isinstance(tangents, Mapping) and (
        not isinstance(tangents, list | tuple) or len(tangents) != len(subject.inputs)
    ):
        raise ValueError(
            f"`tangents` must be a dict, or a list with an item for each of the {len(subject.inputs)} inputs"
        )
    directions: dict[array, array] = {}
    for a, given in tangents.items() if isinstance(tangents, Mapping) else zip(subject.inputs, tangents, strict=True):
        if given is None:
            continue
        if not has_floats(a):
            raise TypeError(f"only a Treadle array of floats can have a tangent, and {a!r} is not one")
        with paused():
            direction = given if isinstance(given, array) else array(given, a.dtype, device=a.device)
        if direction.shape != a.shape or direction.dtype._numpy_ != a.dtype._numpy_:
            raise ValueError(f"{direction!r} cannot be the tangent of {a!r}")
        if directions.setdefault(a, direction) is not direction:
            raise ValueError(f"{a!r} is passed twice, with different tangents; pass a clone")
    return directions
