import os
from pathlib import Path

import mesh_oracles as oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_kernels import cast, cast_rays, closest, find_closest, find_signs, furthest, signs
from mesh_oracles import cube, integers, make_mesh, soup, torus, vectors
from numpy.testing import assert_allclose, assert_array_equal
from programs import assert_assembles

import treadle as wp

seeds, counts, sizes = st.integers(0, 2**32), st.integers(1, 700), st.sampled_from([0.02, 0.2, 1.5])
constructors = st.sampled_from([None, "median"])


def uniform(rng, count=100, size=1.3):
    return rng.uniform(-size, size, (count, 3)).astype(np.float32)


def check_closest(mesh, points, faces, queries, max_dist=np.inf):
    found, least = closest(mesh, queries, max_dist), oracle.distances(points, faces, queries).min(1)
    is_clear = np.abs(least - max_dist) > 1e-5
    assert_array_equal(found["result"][is_clear], (least < max_dist)[is_clear])
    reached = np.linalg.norm(oracle.position(points, faces, found) - queries, axis=1)
    assert_allclose(reached[found["result"]], least[found["result"]], atol=2e-6)
    assert np.min([found["u"], found["v"], 1 - found["u"] - found["v"]]) > -1e-6


def check_rays(mesh, points, faces, starts, directions, max_t=np.inf, group=-1, among=slice(None)):
    casts = cast(mesh, starts, directions, max_t, group)
    times, margins = oracle.ray_times(points, faces[among], starts, directions)
    least = times.min(1)
    is_clear = (margins.min(1) > 1e-4) & ~np.isclose(least, min(max_t, 1e30), rtol=1e-4)
    assert is_clear.mean() > 0.8
    assert_array_equal(casts["first"]["result"][is_clear], (least < max_t)[is_clear])
    assert_array_equal(casts["hits_any"], casts["first"]["result"])
    assert_array_equal(casts["crossings"][is_clear], np.isfinite(times).sum(1)[is_clear])

    hit = is_clear & (least < max_t)
    first, (a, b, c) = casts["first"][hit], oracle.corners_of(points, faces[casts["first"]["face"][hit]])
    assert_allclose(first["t"], least[hit], rtol=1e-4, atol=1e-5)
    assert_allclose(
        oracle.position(points, faces, first), (starts + casts["first"]["t"][:, None] * directions)[hit], atol=1e-5
    )
    normals = np.cross(b - a, c - a)
    assert_allclose(first["normal"], normals / np.linalg.norm(normals, axis=1, keepdims=True), atol=1e-4)
    assert_array_equal(np.sign(first["sign"]), -np.sign(oracle.dot(normals, directions[hit])))


@settings(max_examples=20)
@given(seeds, counts, sizes, st.sampled_from([0.1, 0.5, np.inf]), constructors)
def test_closest_points_agree_with_brute_force(seed, count, size, max_dist, constructor):
    rng = np.random.default_rng(seed)
    points, faces = soup(rng, count, size)
    check_closest(make_mesh(points, faces, bvh_constructor=constructor), points, faces, uniform(rng), max_dist)


@settings(max_examples=20)
@given(seeds, counts, sizes, st.sampled_from([0.7, np.inf]), constructors)
def test_rays_agree_with_brute_force(seed, count, size, max_t, constructor):
    rng = np.random.default_rng(seed)
    points, faces = soup(rng, count, size)
    directions = uniform(rng)
    directions[:30, :2] *= rng.random((30, 2)) < 0.5  # zeros of both signs
    check_rays(make_mesh(points, faces, bvh_constructor=constructor), points, faces, uniform(rng), directions, max_t)


@settings(max_examples=15)
@given(seeds, counts, st.sampled_from([-1.0, 0.0, 2.5]))
def test_furthest_points_agree_with_brute_force(seed, count, min_dist):
    rng = np.random.default_rng(seed)
    (points, faces), queries = soup(rng, count, 0.2), uniform(rng)
    found = furthest(make_mesh(points, faces), queries, min_dist)
    most = np.linalg.norm(points - queries[:, None].astype(float), axis=-1).max(1)
    assert_array_equal(found["result"], most > min_dist)
    reached = np.linalg.norm(oracle.position(points, faces, found) - queries, axis=1)
    assert_allclose(reached[found["result"]], most[found["result"]], rtol=1e-6)


def test_every_device_answers_alike(device):
    rng, (points, faces) = np.random.default_rng(0), torus()
    mesh, queries = make_mesh(points, faces, support_winding_number=True), uniform(rng, size=0.9)
    check_closest(mesh, points, faces, queries, 0.3)
    check_rays(mesh, points, faces, queries, uniform(rng))
    expected = np.where(oracle.winding_numbers(points, faces, queries) > 0.5, -1, 1)
    assert_array_equal(signs(mesh, queries), np.tile(expected[:, None], 4))


def test_results_do_not_depend_on_the_width():
    mesh, queries = make_mesh(*torus()), uniform(np.random.default_rng(1), 101)
    results = []
    for wp.config.simd_width in (1, 8):
        results.append(closest(mesh, queries, 0.4))
    assert_array_equal(*results)


def test_the_normal_sign_bridges_a_crack():
    wedge = [(0, 0, 0), (0, 1, 0), (-1, 0.5, 0.1), (0, 0, -1e-5), (-1, 0.5, -0.1), (0, 1, -1e-5)]
    angles = np.linspace(-1.4, 1.4, 100)
    queries = np.stack([np.cos(angles), 0.5 + 0 * angles, np.sin(angles)], -1)
    assert_array_equal(signs(make_mesh(wedge, np.arange(6)), queries)[:, 1], 1)


def test_signs_are_right_beside_sharp_edges_and_corners():
    points = np.array([(0, 0, 0), (3, 0.1, 0), (3, -0.1, 0.1), (2.5, 0, -0.3)], np.float32)
    faces = np.array([(0, 2, 1), (0, 3, 2), (0, 1, 3), (1, 2, 3)])
    rng = np.random.default_rng(2)
    queries = np.concatenate([corner + uniform(rng, 300, 0.2) for corner in (*points, points.mean(0))])
    winding = oracle.winding_numbers(points, faces, queries)
    assert winding.max() == pytest.approx(1)
    found = signs(make_mesh(points, faces, support_winding_number=True), queries)
    assert_array_equal(found, np.tile(np.where(winding > 0.5, -1, 1)[:, None], 4))


@pytest.mark.parametrize(("accuracy", "tolerance"), [(2.0, 0.02), (4.0, 0.003), (1e6, 1e-5)])
def test_winding_numbers_of_an_open_mesh(accuracy, tolerance):
    points, faces = torus(24)
    faces = faces[points[faces].mean(1)[:, 2] < 0.15]
    mesh = make_mesh(points / 2, faces, support_winding_number=True)
    mesh.points = vectors(points)  # so that the moments come from a refit
    queries = uniform(np.random.default_rng(3), 400, 0.8)
    exact = oracle.winding_numbers(points, faces, queries)
    for threshold in np.linspace(-0.3, 0.8, 23):
        is_clear = np.abs(exact - threshold) > tolerance
        assert_array_equal(
            (signs(mesh, queries, accuracy, threshold)[:, 3] < 0)[is_clear], (exact > threshold)[is_clear]
        )


def test_the_winding_sign_falls_back_to_rays():
    found = signs(make_mesh(*torus()), uniform(np.random.default_rng(4), size=0.8))
    assert_array_equal(found[:, 3], found[:, 0])
    assert set(found[:, 3]) == {-1, 1}


@pytest.mark.parametrize("shift", [0.0, 131072.0])
@pytest.mark.parametrize("axis", range(3))
def test_axis_aligned_rays_hit_shared_edges_and_vertices_once(shift, axis):
    side, offset = 9, np.array([shift, -shift, 0])
    points = np.array([(i, j, 0) for i in range(side) for j in range(side)]) + offset
    cells = [i * side + j for i in range(side - 1) for j in range(side - 1)]
    faces = [(c, c + side, c + side + 1, c, c + side + 1, c + 1) for c in cells]
    inner = np.arange(0.5, side - 1, 0.5)
    starts = np.array([(x, y, 2) for x in inner for y in inner]) + offset
    points, starts, directions = (np.roll(each, axis, 1) for each in (points, starts, 0 * starts - [0, 0, 1]))
    casts = cast(make_mesh(points, faces), starts, directions)
    assert_array_equal(casts["first"]["t"], 2)
    assert_array_equal(casts["crossings"], 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1000), (1e-6, 0), (1e6, 0)])
def test_no_ray_escapes_a_closed_mesh_through_an_edge_or_a_vertex(scale, shift):
    points, faces = torus(32)
    points, inside = (points * scale + shift).astype(np.float32), np.float32([0.7 * scale + shift, shift, shift])
    along = np.random.default_rng(5).random((len(faces), 1), np.float32)
    targets = np.concatenate([points, along * points[faces[:, 0]] + (1 - along) * points[faces[:, 1]]])
    casts = cast(make_mesh(points, faces), np.tile(inside, (len(targets), 1)), targets - inside)
    assert casts["first"]["result"].all() and casts["hits_any"].all()
    assert_array_equal(casts["crossings"] % 2, 1)


def test_rays_are_precise_on_long_thin_faces():
    rng = np.random.default_rng(6)
    along, across, normal = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    points = np.float32([-5 * along, 5 * along - 1e-4 * across, 5 * along + 1e-4 * across])
    targets = rng.dirichlet([9, 9, 9], 100) @ points
    directions = normal + rng.uniform(-0.5, 0.5, (100, 3))
    hits = cast(make_mesh(points, [0, 1, 2]), targets - 0.01 * directions, directions)["first"]
    assert_allclose(hits["t"], 0.01, atol=1e-5)


def test_a_ray_starts_at_zero_and_stops_short_of_its_limit():
    mesh, down = make_mesh(*cube()), np.array([[0, 0, -1]] * 2)
    starts = np.array([[0.5, 0.2, 1], [0.5, 0.2, 3]])
    assert cast(mesh, starts, down, 2.0)["first"]["result"].tolist() == [True, False]
    assert cast(mesh, starts, down, 2.001)["first"]["t"].tolist() == [0, 2]
    assert closest(mesh, starts, 2.0)["result"].tolist() == [True, False]


def test_a_ray_in_the_plane_of_a_face_misses_what_it_passes():
    mesh = make_mesh([(0, 0, 0), (1, 1, 1), (0.3, 0.3, 1), (-9, -9, -9), (9, 9, 9)], [0, 1, 2, 3, 4, 4])
    heights = np.linspace(1.1, 3, 50)[:, None]
    assert not cast(mesh, heights * [0, 0, 1] - [2, 2, 0], 0 * heights + [1, 1, 0.1])["hits_any"].any()


def test_groups_confine_rays():
    rng = np.random.default_rng(6)
    points, faces = soup(rng, 400, 0.5)
    groups = np.concatenate([rng.choice([-7, 3, 1000], 380), np.arange(20, 40)])
    mesh = make_mesh(points, faces, groups=integers(groups))
    for group in (-7, 3, 1000, 20, 39):
        check_rays(mesh, points, faces, uniform(rng), uniform(rng), group=group, among=groups == group)
    check_rays(mesh, points, faces, uniform(rng), uniform(rng), group=4)  # no such group: the root is -1


# ---- Bad geometry ----


@pytest.mark.parametrize("vertices", [0, 3])
def test_an_empty_mesh_misses(device, vertices):
    mesh, here = make_mesh(np.eye(3)[:vertices], [], support_winding_number=True), np.ones((100, 3))
    mesh.refit()
    casts = cast(mesh, here, -here)
    assert not (casts["first"]["result"].any() or casts["hits_any"].any() or casts["crossings"].any())
    assert not (closest(mesh, here)["result"].any() or furthest(mesh, here)["result"].any() or signs(mesh, here).any())


def test_degenerate_faces_act_as_segments_and_points():
    rng = np.random.default_rng(7)
    points, faces = soup(rng, 60, 0.4)
    points[2:60:3] = 0.25 * points[0:60:3] + 0.75 * points[1:60:3]
    faces[20:30, 1], faces[30:40, 2], faces[40:50, 2] = faces[20:30, 0], faces[30:40, 0], faces[40:50, 1]
    faces[50:] = faces[50:, :1]
    check_closest(make_mesh(points, faces), points, faces, uniform(rng, 500))


@pytest.mark.parametrize("spacing", ["coincident", "geometric"])
def test_hostile_spacing_keeps_the_tree_shallow(spacing):
    count = 20_000
    centres = np.zeros(count) if spacing == "coincident" else 2.0 ** np.linspace(-60, 60, count)
    sizes = centres[:, None, None] / 4 if spacing == "geometric" else 1
    points = centres[:, None, None] * [1, 0, 0] + sizes * np.array([(0, -1, -1), (0, 1, -1), (0, 0, 1)])
    mesh = make_mesh(points, np.arange(3 * count))
    assert len(mesh._shape.levels) < 18
    start = np.tile([-1e-18, 0, 0], (100, 1))
    assert_array_equal(cast(mesh, start, start * 0 + [1, 0, 0])["crossings"], count)
    assert closest(mesh, start)["result"].all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_queries_that_are_not_finite_miss(bad):
    mesh, good = make_mesh(*torus(), support_winding_number=True), np.full((99, 3), 0.1)
    spoiled = np.where(np.tile(np.eye(3, dtype=bool), (33, 1)), bad, good)
    assert not (closest(mesh, spoiled)["result"].any() or furthest(mesh, spoiled)["result"].any())
    for start, direction in ((spoiled, good), (good, spoiled), (good, 0 * good)):
        casts = cast(mesh, start, direction)
        assert not (casts["hits_any"].any() or casts["crossings"].any())
    for limit in (np.nan, -1.0, 0.0):
        assert not (closest(mesh, good, limit)["result"].any() or cast(mesh, good, good, limit)["hits_any"].any())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_vertex_that_goes_bad_later_hides_no_other_face(bad):
    (points, faces), rng = soup(np.random.default_rng(8), 200, 0.3), np.random.default_rng(9)
    mesh = make_mesh(points, faces)
    mesh.points.numpy()[:3] = bad
    mesh.refit()
    queries = uniform(rng)
    points[:3] = 100
    check_closest(mesh, points, faces, queries)
    assert 0 not in closest(mesh, queries)["face"]


def test_indices_that_go_bad_later_raise():
    mesh = make_mesh(*cube())
    mesh.indices.fill_(1 << 30)
    for use in (mesh.refit, lambda: closest(mesh, np.ones((100, 3)))):
        with pytest.raises(IndexError, match=f"index {1 << 30} is out of bounds"):
            use()


# ---- The other forms ----


@wp.kernel
def use_outputs(mesh: wp.uint64, p: wp.vec3, limit: float, outputs: wp.array2d[float], normals: wp.array[wp.vec3]):
    for form in range(7):
        found, inside, face, u, v, t, normal = False, 9.0, 9, 9.0, 9.0, 9.0, wp.vec3(9.0)
        if wp.static(form == 0):
            found = wp.mesh_query_point(mesh, p, limit, inside, face, u, v)
        elif wp.static(form == 1):
            found = wp.mesh_query_point_sign_normal(mesh, p, limit, inside, face, u, v)
        elif wp.static(form == 2):
            found = wp.mesh_query_point_sign_parity(mesh, p, limit, inside, face, u, v, 3, 0.2)
        elif wp.static(form == 3):
            found = wp.mesh_query_point_sign_winding_number(mesh, p, limit, inside, face, u, v, threshold=0.4)
        elif wp.static(form == 4):
            found = wp.mesh_query_point_no_sign(mesh, p, limit, face=face, bary_u=u, bary_v=v)
        elif wp.static(form == 5):
            found = wp.mesh_query_furthest_point_no_sign(mesh, p, 1.0 / limit, face, u, v)
        else:
            found = wp.mesh_query_ray(mesh, p, wp.vec3(0.0, 0.0, 1.0), limit, t, u, v, inside, normal, face)
            normals[0] = normal
        for k, value in ((0, float(found)), (1, inside), (2, float(face)), (3, u), (4, v), (5, t)):
            outputs[form, k] = value


def test_output_arguments_are_set_by_a_hit_and_kept_by_a_miss():
    (points, faces), query = cube(), (0.25, -0.5, 0.75)
    mesh, outputs, normals = make_mesh(points, faces), np.zeros((7, 6), np.float32), np.zeros((1, 3), np.float32)
    wp.launch(use_outputs, 1, [mesh.id, query, 5.0, outputs, normals])
    found = {"face": outputs[:, 2].astype(int), "u": outputs[:, 3], "v": outputs[:, 4]}
    assert_allclose(oracle.position(points, faces, found), [(0.25, -0.5, 1)] * 5 + [(-1, 1, -1), (0.25, -0.5, 1)])
    assert outputs[:, :2].tolist() == [[1, -1]] * 4 + [[1, 9]] * 2 + [[1, -4]]
    assert (outputs[6, 5], normals.tolist()) == (0.25, [[0, 0, 1]])
    wp.launch(use_outputs, 1, [mesh.id, query, 0.125, outputs, normals])
    assert (outputs[:, 0] == 0).all() and (outputs[:, 1:] == 9).all() and (normals == 9).all()


def test_each_thread_can_query_its_own_mesh():
    @wp.kernel
    def probe(meshes: wp.array[wp.uint64], heights: wp.array[float]):
        i = wp.tid()
        if i % 3 != 0:
            heights[i] = wp.mesh_query_ray(meshes[i], wp.vec3(), wp.vec3(0.0, 0.0, 1.0), wp.inf).t

    points, faces = cube()
    meshes, heights = [make_mesh(points * (k + 1), faces) for k in range(21)], wp.zeros(21)
    wp.config.simd_width = 8
    wp.launch(probe, 21, [wp.array([mesh.id for mesh in meshes], dtype=wp.uint64), heights])
    assert heights.numpy().tolist() == [k + 1 if k % 3 else 0 for k in range(21)]


def test_the_cpu_tests_a_node_at_once_and_the_gpu_in_a_loop():
    text = wp.dump(find_signs, "llvm")
    assert "llvm.vector.reduce.smin.v8i32" in text
    assert text.count("call float @llvm.vector.reduce.fadd.v8f32") == 5  # a normal's three sums, and two of angles
    assert "<8 x" not in wp.dump(find_closest, "llvm", arch=90)


def test_the_searches_assemble(tmp_path):
    assert_assembles(wp.dump(cast_rays, "ptx", arch=80), 80, tmp_path)


def meshes_to_compare():
    """The .obj files in $TREADLE_TEST_MESHES, or else a torus."""
    folder = os.environ.get("TREADLE_TEST_MESHES")
    return sorted(Path(folder).glob("*.obj")) if folder else [None]


@pytest.mark.parametrize("path", meshes_to_compare(), ids=lambda path: path.stem if path else "torus")
def test_whole_meshes_agree_with_libigl(path):
    igl = pytest.importorskip("igl")
    points, faces = igl.read_triangle_mesh(str(path)) if path else torus(40)
    points = ((points - points.mean(0)) / np.ptp(points, axis=0).max()).astype(np.float32)
    mesh, rng = make_mesh(points, faces, support_winding_number=True), np.random.default_rng(10)
    queries = points[rng.integers(len(points), size=3000)] + uniform(rng, 3000, 0.15)
    exact = queries.astype(float), points.astype(float), faces.astype(np.int64)

    reached = np.linalg.norm(oracle.position(points, faces, closest(mesh, queries)) - queries, axis=1)
    assert_allclose(reached, np.sqrt(igl.point_mesh_squared_distance(*exact)[0]), atol=1e-6)
    winding, found = igl.winding_number(*exact[1:], exact[0]), signs(mesh, queries)
    is_clear = np.abs(winding - 0.5) > 0.05
    assert_array_equal(found[is_clear, 3] < 0, winding[is_clear] > 0.5)
    if np.isin(winding.round(6), (0, 1)).all():  # closed
        assert_array_equal(found < 0, np.tile(winding[:, None] > 0.5, 4))

    directions = uniform(rng, 200)
    casts = cast(mesh, queries[:200], directions)
    for start, direction, ours in zip(exact[0], directions.astype(float), casts, strict=False):
        times = [hit[1] for hit in igl.ray_mesh_intersect(start, direction, *exact[1:])]
        assert ours["crossings"] == len(times)
        assert ours["first"]["t"] == pytest.approx(min(times, default=0), rel=1e-4, abs=1e-6)
