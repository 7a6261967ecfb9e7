"""Store a ring of smoke in a sparse volume, and render it by sampling the volume along rays."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import treadle as tr

RADIUS, THICKNESS = 1.0, 0.4
VIEW = tr.quat_from_axis_angle(tr.vec3(1.0, 0.0, 0.0), -2.3)  # from the picture's right, down and depth to the world
SUN = tr.normalize(tr.vec3(-1.0, 0.3, 1.0))
SUNLIGHT, SKYLIGHT, SKY = tr.vec3(1.2, 0.95, 0.7), tr.vec3(0.06, 0.08, 0.13), tr.vec3(0.01, 0.02, 0.05)
REACH = RADIUS + THICKNESS


@tr.kernel
def fill(volume: tr.handle, voxels: tr.array[tr.vec3i]):
    voxel = voxels[tr.tid()]
    p = tr.volume_index_to_world(volume, tr.vec3(voxel))
    depth = 1.0 - tr.length(tr.vec2(tr.length(tr.vec2(p.x, p.y)) - RADIUS, p.z)) / THICKNESS
    billows = tr.abs(tr.noise(tr.rand_init(1), 3.0 * p)) + 0.5 * tr.abs(tr.noise(tr.rand_init(2), 9.0 * p))
    tr.volume_store_f(volume, voxel.x, voxel.y, voxel.z, 20.0 * tr.smoothstep(0.0, 0.2, depth - 0.55 + 0.7 * billows))


@tr.func
def density(volume: tr.handle, point: tr.vec3):
    return tr.volume_sample_f(volume, tr.volume_world_to_index(volume, point), tr.Volume.LINEAR)


@tr.kernel
def render(volume: tr.handle, stride: float, image: tr.array2d[tr.vec3]):
    row, column = tr.tid()
    pixel = REACH * (2.0 * tr.vec2(float(column) + 0.5, float(row) + 0.5) / float(image.shape[0]) - tr.vec2(1.0))
    colour, visible, depth = tr.vec3(), 1.0, -REACH
    while depth < REACH and visible > 0.01:
        point = tr.quat_rotate(VIEW, tr.vec3(pixel.x, pixel.y, depth))
        opacity = 1.0 - tr.exp(-density(volume, point) * stride)
        if opacity > 0.0:
            shade = 0.0
            for k in range(1, 20):
                shade += 0.03 * density(volume, point + 0.03 * float(k) * SUN)
            colour += visible * opacity * (SKYLIGHT + SUNLIGHT * tr.exp(-shade))
            visible *= 1.0 - opacity
        depth += stride
    image[row, column] = colour + visible * SKY


def make_smoke(voxel_size):
    """Only the tiles of 8 x 8 x 8 voxels that the ring touches take memory."""
    x, y, z = points = np.mgrid[3 * [slice(-REACH, REACH, 2 * voxel_size)]].astype(np.float32)
    in_ring = np.hypot(np.hypot(x, y) - RADIUS, z) < THICKNESS
    volume = tr.Volume.allocate_by_tiles(tr.array(points[:, in_ring].T, tr.vec3), voxel_size, bg_value=0.0)
    voxels = volume.get_voxels().view(tr.vec3i)
    tr.launch(fill, len(voxels), [volume, voxels])
    print(f"{len(voxels)} voxels, where a dense cube would have {round(2 * REACH / voxel_size) ** 3}")
    return volume


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="pixels along each side")
    parser.add_argument("--voxel-size", type=float, default=0.012)
    parser.add_argument("--picture", default="smoke.png")
    args = parser.parse_args(argv)

    image = tr.empty((args.size, args.size), tr.vec3)
    tr.launch(render, image.shape, [make_smoke(args.voxel_size), args.voxel_size], [image])
    plt.imsave(args.picture, image.numpy().clip(0, 1) ** (1 / 2.2))


if __name__ == "__main__":
    main()
