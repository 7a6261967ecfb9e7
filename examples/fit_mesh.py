"""Wrap a sphere around a target mesh. The loss is one op, which a torch, JAX or Paddle optimiser minimises."""

import argparse
import functools
import itertools
import re
from importlib.util import find_spec
from pathlib import Path

import charset_normalizer
import matplotlib.pyplot as plt
import numpy as np
import trimesh

import treadle as tr

RATE, MOMENTUM = 0.03, 0.9

Points = tr.array[tr.vec3]


@tr.kernel
def add_gaps(points: Points, surface: tr.handle, weight: float, loss: tr.array[float]):
    """Gradients reach both the points and the vertices of the surface."""
    point = points[tr.tid()]
    hit = tr.mesh_query_point_no_sign(surface, point, tr.inf)
    loss[0] += weight * tr.length_sq(point - tr.mesh_eval_position(surface, hit.face, hit.u, hit.v))


@tr.kernel
def add_strain(x: Points, hinges: tr.array[tr.vec4i], stiffness: float, loss: tr.array[float]):
    """Each edge `ab` should be short, and make a parallelogram with the corners `c` and `d` of its two faces."""
    hinge = hinges[tr.tid()]
    a, b, c, d = x[hinge[0]], x[hinge[1]], x[hinge[2]], x[hinge[3]]
    loss[0] += stiffness * (tr.length_sq(a - b) + tr.length_sq(a + b - c - d))


def make_loss(sphere, target):
    """The loss as a function of the sphere's vertices and stiffness, for any framework's tensors on the CPU."""
    on_cpu = functools.partial(tr.array, device="cpu")
    moving, fixed = (tr.Mesh(on_cpu(each.vertices, tr.vec3), on_cpu(each.faces, int)) for each in (sphere, target))
    hinges = on_cpu(np.hstack([sphere.face_adjacency_edges, sphere.face_adjacency_unshared]), tr.vec4i)
    samples = on_cpu(trimesh.sample.sample_surface(target, 2 * len(sphere.vertices), seed=0)[0], tr.vec3)

    def mismatch(vertices: Points, surface: tr.handle, stiffness: float, loss: tr.array[float]):
        tr.launch(add_gaps, len(vertices), [vertices, fixed, 1.0], [loss])
        tr.launch(add_gaps, len(samples), [samples, surface, 0.5], [loss])
        tr.launch(add_strain, len(hinges), [vertices, hinges, stiffness], [loss])

    op = tr.op(mismatch, outputs={"loss": ()})
    return lambda vertices, stiffness: op(vertices, moving.with_points(vertices), stiffness)


# Each of these takes a step for every stiffness in the schedule, and yields the loss and the vertices.


def with_torch(loss_of, start, schedule):
    import torch

    vertices = torch.tensor(start, requires_grad=True)
    optimiser = torch.optim.SGD([vertices], RATE, MOMENTUM)
    for stiffness in schedule:
        optimiser.zero_grad()
        loss = loss_of(vertices, stiffness)
        loss.backward()
        optimiser.step()
        yield loss.item(), vertices.detach()


def with_jax(loss_of, start, schedule):
    import jax
    from jax.example_libraries import optimizers

    initialise, update, vertices_of = optimizers.momentum(RATE, MOMENTUM)

    @jax.jit
    def step(state, stiffness):
        loss, gradient = jax.value_and_grad(loss_of)(vertices_of(state), stiffness)
        return loss, update(0, gradient, state)

    state = initialise(jax.device_put(start, jax.devices("cpu")[0]))
    for stiffness in schedule:
        loss, state = step(state, stiffness)
        yield loss.item(), vertices_of(state)


def with_paddle(loss_of, start, schedule):
    import paddle

    vertices = paddle.to_tensor(start, place="cpu", stop_gradient=False)
    optimiser = paddle.optimizer.Momentum(RATE, MOMENTUM, [vertices])
    for stiffness in schedule:
        optimiser.clear_grad()
        loss = loss_of(vertices, stiffness)
        loss.backward()
        optimiser.step()
        yield loss.item(), vertices.detach()


OPTIMISERS = {"torch": with_torch, "jax": with_jax, "paddle": with_paddle}


def make_target():
    shape = trimesh.creation.icosphere(4)
    x, y, z = shape.vertices.T
    shape.vertices *= (1 + 2.5 * x * y * z + 0.5 * y**4)[:, None]
    return shape


def read_obj(path):
    """trimesh's reader silently misreads indented lines, relative indices and lines that were cut short."""
    vertices, faces = [], []
    lines = re.sub(r"\\\r?\n", " ", str(charset_normalizer.from_path(path).best())).splitlines()
    for line in lines:
        kind, *words = line.partition("#")[0].split() or [""]
        try:
            if kind in ("v", "f") and len(words) < 3:
                raise ValueError("it needs three numbers")
            if kind == "v":
                vertices.append([float(word) for word in words[:3]])
            elif kind == "f":
                numbers = [int(word.partition("/")[0]) for word in words]
                first, *rest = [number + len(vertices) if number < 0 else number - 1 for number in numbers]
                faces += [(first, *edge) for edge in itertools.pairwise(rest)]
        except ValueError as error:
            raise ValueError(f"the line {line.strip()!r} is wrong: {error}") from None
    if any(not 0 <= corner < len(vertices) for face in faces for corner in face):
        raise ValueError(f"a face uses a vertex that is not one of its {len(vertices)}")
    return trimesh.Trimesh(vertices, faces, process=False)


def load_target(path):
    if path.suffix.lower() == ".obj":
        shape = read_obj(path)
    else:
        shape = trimesh.load_mesh(path, process=False, skip_materials=True)  # `process` drops bad faces in silence.
    if not (len(shape.faces) and np.isfinite(shape.vertices).all() and shape.area > 0):
        raise ValueError("it has no faces with an area, or has a vertex that is not finite")
    return shape


def draw(shapes, picture):
    figure, panels = plt.subplots(1, len(shapes), figsize=(13, 5), subplot_kw={"projection": "3d", "azim": -30})
    for panel, (title, shape) in zip(panels, shapes.items(), strict=True):
        x, y, z = shape.vertices.T
        panel.plot_trisurf(x, -z, y, triangles=shape.faces, color="wheat", antialiased=False)  # Files have y up.
        panel.set(title=title, xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), zlim=(-0.7, 0.7), aspect="equal")
        panel.set_axis_off()
    figure.savefig(picture, bbox_inches="tight")


def main(argv=None):
    installed = [name for name in OPTIMISERS if find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", type=Path, help="an OBJ, STL, PLY, OFF or GLB file, or none for a blob")
    parser.add_argument("--framework", choices=OPTIMISERS, default=next(iter(installed), "torch"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--subdivisions", type=int, default=4, help="each one gives the sphere four times the faces")
    parser.add_argument("--picture", default="fit_mesh.png")
    args = parser.parse_args(argv)
    if args.framework not in installed:
        parser.error(f'{args.framework} is not installed; run `pip install ".[{args.framework}]"`')
    try:
        target = make_target() if args.target is None else load_target(args.target)
    except Exception as error:  # Each of trimesh's readers fails in its own way.
        parser.error(f"cannot read a mesh from {args.target}: {error}")
    print(f"the target has {len(target.faces)} faces and the area {target.area:.5g}")

    target.apply_translation(-target.bounds.mean(axis=0)).apply_scale(2 / target.extents.max())
    sphere = trimesh.creation.icosphere(args.subdivisions)
    vertices = np.float32(sphere.vertices)
    schedule = np.geomspace(1.5, 0.02, args.steps).tolist()  # Stiff at first, so that the surface does not fold.
    steps = OPTIMISERS[args.framework](make_loss(sphere, target), vertices, schedule)
    for count in range(1, args.steps + 1):
        loss, vertices = next(steps)
        if count in (1, args.steps) or count % 25 == 0:
            print(f"step {count:4}: loss {loss:.4f}", flush=True)
    draw({"Start": sphere, "Fit": trimesh.Trimesh(np.asarray(vertices), sphere.faces), "Target": target}, args.picture)


if __name__ == "__main__":
    main()
