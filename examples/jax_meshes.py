"""Settle points onto a batch of different meshes, which JAX addresses by an array of IDs under jit, vmap and grad."""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import trimesh

import treadle as tr


@tr.kernel
def distance_kernel(mesh: tr.handle, points: tr.array[tr.vec3], distances: tr.array[float]):
    i = tr.tid()
    nearest = tr.mesh_query_point_no_sign(mesh, points[i], tr.inf)
    distances[i] = tr.length(points[i] - tr.mesh_eval_position(mesh, nearest.face, nearest.u, nearest.v))


distance = tr.op(distance_kernel, outputs={"distances": "points"})


def energy(points, mesh_id):
    return 0.5 * jnp.sum(distance(mesh_id, points) ** 2)


@jax.jit
@jax.vmap
def settle(points, mesh_id):
    """Gradient descent for one mesh. The meshes differ in size, but their IDs make a regular batch."""
    return jax.lax.fori_loop(0, 12, lambda _, x: x - 0.5 * jax.grad(energy)(x, mesh_id), points)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4000, help="for each mesh")
    parser.add_argument("--picture", default="jax_meshes.png")
    args = parser.parse_args(argv)

    shapes = {
        "sphere": trimesh.creation.icosphere(radius=0.9),
        "torus": trimesh.creation.torus(0.75, 0.25),
        "box": trimesh.creation.box((1.6, 1.2, 0.8)),
        "cone": trimesh.creation.cone(0.8, 1.8).apply_translation((0, 0, -0.9)),
    }
    # An ID does not keep its mesh alive. This list does.
    meshes = [tr.Mesh(jnp.float32(shape.vertices), jnp.int32(shape.faces)) for shape in shapes.values()]
    ids = jnp.array([mesh.id for mesh in meshes])

    before = jax.random.uniform(jax.random.key(0), (len(ids), args.points, 3), minval=-1, maxval=1)
    after = settle(before, ids)

    figure, panels = plt.subplots(1, len(ids), figsize=(14, 4), subplot_kw={"projection": "3d"})
    for panel, name, points, gaps in zip(panels, shapes, after, jax.vmap(distance)(ids, after), strict=True):
        print(f"{name:6} {len(shapes[name].faces):4} faces: every point is within {gaps.max():.5f}")
        panel.scatter(*points.T, s=2, c=points[:, 2], vmin=-1, vmax=1)
        panel.set(title=name, xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1), xticks=[], yticks=[], zticks=[], aspect="equal")
    figure.savefig(args.picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
