"""Render a mesh by casting rays at it: one from the eye, and more towards the sun and the sky for shadows."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import trimesh

import treadle as tr

EYE, FOCUS = tr.vec3(2.5, -6.0, 4.5), tr.vec3(0.0, 0.0, 0.5)
SUN = tr.normalize(tr.vec3(-1.0, -0.4, 1.5))
SUNLIGHT, SKYLIGHT = tr.vec3(0.75, 0.65, 0.5), tr.vec3(0.3, 0.38, 0.5)


@tr.func
def view_ray(right: float, down: float):
    forward = tr.normalize(FOCUS - EYE)
    across = tr.normalize(tr.cross(forward, tr.vec3(0.0, 0.0, 1.0)))
    return tr.normalize(1.3 * forward + right * across + down * tr.cross(forward, across))


@tr.kernel
def render(mesh: tr.handle, colours: tr.array[tr.vec3], samples: int, image: tr.array2d[tr.vec3]):
    row, column = tr.tid()
    size = float(image.shape[0])
    random = tr.rand_init(0, row * image.shape[1] + column)
    total = tr.vec3()
    for _ in range(samples):
        ray = view_ray((float(column) + tr.randf(random)) / size - 0.5, (float(row) + tr.randf(random)) / size - 0.5)
        hit = tr.mesh_query_ray(mesh, EYE, ray, tr.inf)
        if not hit.result:
            total += SKYLIGHT
            continue
        point = EYE + hit.t * ray + 1e-3 * hit.normal  # just off the surface, so that it does not shade itself
        if not tr.mesh_query_ray_anyhit(mesh, point, SUN, tr.inf):
            total += tr.cw_mul(colours[hit.face], SUNLIGHT) * tr.max(tr.dot(hit.normal, SUN), 0.0)
        if not tr.mesh_query_ray_anyhit(mesh, point, hit.normal + tr.sample_unit_sphere_surface(random), tr.inf):
            total += tr.cw_mul(colours[hit.face], SKYLIGHT)
    image[row, column] = total / float(samples)


def make_scene():
    """One mesh, and a colour for each of its faces."""
    parts = [
        (trimesh.creation.box((40, 40, 1)).apply_translation((0, 0, -0.5)), (0.9, 0.9, 0.9)),
        (trimesh.creation.torus(1.5, 0.45, 192, 96).apply_translation((0, 0, 0.45)), (0.9, 0.25, 0.1)),
        (trimesh.creation.icosphere(5, radius=0.85).apply_translation((0, 0, 0.85)), (0.15, 0.5, 0.9)),
    ]
    scene = trimesh.util.concatenate([part for part, _ in parts])
    colours = np.concatenate([np.tile(colour, (len(part.faces), 1)) for part, colour in parts])
    return tr.Mesh(tr.array(scene.vertices, tr.vec3), tr.array(scene.faces, int)), tr.array(colours, tr.vec3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="pixels along each side")
    parser.add_argument("--samples", type=int, default=16, help="rays from the eye for each pixel")
    parser.add_argument("--picture", default="raycast.png")
    args = parser.parse_args(argv)

    mesh, colours = make_scene()
    image = tr.empty((args.size, args.size), tr.vec3)
    tr.launch(render, image.shape, [mesh, colours, args.samples], [image])
    plt.imsave(args.picture, image.numpy().clip(0, 1) ** (1 / 2.2))
    print(f"rendered {len(colours)} triangles to {args.picture}")


if __name__ == "__main__":
    main()
