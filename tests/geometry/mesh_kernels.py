"""Kernels that the tests of meshes share, so that each compiles once."""

from mesh_oracles import run

import treadle as wp

Points = wp.array[wp.vec3]


@wp.struct
class Cast:
    first: wp.MeshQueryRay
    hits_any: bool
    crossings: int


@wp.kernel
def find_closest(mesh: wp.uint64, points: Points, max_dist: float, found: wp.array[wp.MeshQueryPoint]):
    i = wp.tid()
    found[i] = wp.mesh_query_point_no_sign(mesh, points[i], max_dist)


@wp.kernel
def find_furthest(mesh: wp.uint64, points: Points, min_dist: float, found: wp.array[wp.MeshQueryPoint]):
    i = wp.tid()
    found[i] = wp.mesh_query_furthest_point_no_sign(mesh, points[i], min_dist)


@wp.kernel
def cast_rays(mesh: wp.uint64, starts: Points, directions: Points, max_t: float, group: int, casts: wp.array[Cast]):
    i = wp.tid()
    start, direction, root = starts[i], directions[i], wp.mesh_get_group_root(mesh, group)
    casts[i].first = wp.mesh_query_ray(mesh, start, direction, max_t, root)
    casts[i].hits_any = wp.mesh_query_ray_anyhit(mesh, start, direction, max_t, root)
    casts[i].crossings = wp.mesh_query_ray_count_intersections(mesh, start, direction, root)


@wp.kernel
def find_signs(mesh: wp.uint64, points: Points, accuracy: float, threshold: float, signs: wp.array[wp.vec4]):
    i = wp.tid()
    signs[i] = wp.vec4(
        wp.mesh_query_point(mesh, points[i], wp.inf).sign,
        wp.mesh_query_point_sign_normal(mesh, points[i], wp.inf).sign,
        wp.mesh_query_point_sign_parity(mesh, points[i], wp.inf, 3).sign,
        wp.mesh_query_point_sign_winding_number(mesh, points[i], wp.inf, accuracy, threshold).sign,
    )


def closest(mesh, points, max_dist=wp.inf):
    return run(find_closest, wp.MeshQueryPoint, mesh.id, points, max_dist)


def furthest(mesh, points, min_dist=0.0):
    return run(find_furthest, wp.MeshQueryPoint, mesh.id, points, min_dist)


def cast(mesh, starts, directions, max_t=wp.inf, group=-1):
    return run(cast_rays, Cast, mesh.id, starts, directions, max_t, group)


def signs(mesh, points, accuracy=2.0, threshold=0.5):
    """Columns: by three rays, by the normal, by parity and by the winding number."""
    return run(find_signs, wp.vec4, mesh.id, points, accuracy, threshold)
