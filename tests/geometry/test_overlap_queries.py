import mesh_oracles as oracle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_oracles import integers, make_mesh, soup, vectors
from numpy.testing import assert_array_equal

import treadle as wp

Points, Counts = wp.array[wp.vec3], wp.array2d[int]
BOX, SPHERE, RAY, CAPSULE = range(4)


@wp.kernel
def mark_boxes(bvh: wp.uint64, kind: int, group: int, a: Points, b: Points, radius: float, limit: float, seen: Counts):
    i = wp.tid()
    root = wp.bvh_get_group_root(bvh, group)
    query = wp.bvh_query_aabb(bvh, a[i], b[i], root)
    if kind == SPHERE:
        query = wp.bvh_query_sphere(bvh, a[i], radius, root)
    elif kind == RAY:
        query = wp.bvh_query_ray(bvh, a[i], b[i], root)
    elif kind == CAPSULE:
        query = wp.bvh_query_capsule(bvh, a[i], b[i], radius, root)
    index = -1
    while wp.bvh_query_next(query, index, limit):
        seen[i, index] += 1


@wp.kernel
def mark_faces(mesh: wp.uint64, low: Points, high: Points, radius: float, in_box: Counts, in_sphere: Counts):
    i = wp.tid()
    for face in wp.mesh_query_aabb(mesh, low[i], high[i]):
        in_box[i, face] += 1
    query = wp.mesh_query_sphere(mesh, low[i], radius)
    while wp.mesh_query_aabb_next(query, face):
        in_sphere[i, face] += 1


def random_boxes(rng, count, size=4):
    """On a lattice, so that the arithmetic is exact and many only touch."""
    lowers = rng.integers(-12, 12, (count, 3)).astype(float)
    return lowers, lowers + rng.integers(0, size, (count, 3))


def marked(bvh, kind, a, b, radius=0.0, limit=np.inf, group=-1):
    seen = wp.zeros((len(a), len(bvh.lowers)), dtype=int)
    wp.launch(mark_boxes, len(a), [bvh.id, kind, group, vectors(a), vectors(b), radius, limit, seen])
    return seen.numpy()


def overlapping(lowers, uppers, low, high):
    return ((lowers <= high[:, None]) & (low[:, None] <= uppers)).all(-1)


def met_by_rays(lowers, uppers, starts, directions, limit):
    start, direction = starts[:, None], directions[:, None]
    with np.errstate(all="ignore"):
        times = np.sort([(lowers - start) / direction, (uppers - start) / direction], axis=0)
    is_between = (lowers <= start) & (start <= uppers)
    enters = np.where(direction == 0, np.where(is_between, 0, np.inf), times[0]).max(-1).clip(0)
    return (enters <= np.where(direction == 0, np.inf, times[1]).min(-1)) & (enters <= min(limit, 1e30))


def check(bvh, lowers, uppers, rng, group=-1, among=True):
    low, high = random_boxes(rng, 40, 9)
    assert_array_equal(marked(bvh, BOX, low, high, group=group), overlapping(lowers, uppers, low, high) & among)
    gaps = np.maximum(np.maximum(lowers - low[:, None], low[:, None] - uppers), 0)
    assert_array_equal(marked(bvh, SPHERE, low, high, 5.0, group=group), ((gaps**2).sum(-1) <= 25) & among)
    directions = rng.choice([-2, -1, -0.0, 0.0, 0.5, 1], (40, 3))
    for kind, radius, limit in ((RAY, 0, np.inf), (RAY, 0, 6), (CAPSULE, 2, 6)):
        expected = met_by_rays(lowers - radius, uppers + radius, low, directions, limit)
        assert_array_equal(marked(bvh, kind, low, directions, radius, limit, group), expected & among)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(0, 900), st.sampled_from([None, "sah", "median", "lbvh"]))
def test_queries_find_each_box_once(seed, count, constructor):
    rng = np.random.default_rng(seed)
    lowers, uppers = random_boxes(rng, count)
    check(wp.Bvh(vectors(lowers), vectors(uppers), constructor), lowers, uppers, rng)


def test_refit_and_rebuild_follow_the_boxes(device):
    rng = np.random.default_rng(0)
    bvh = wp.Bvh(*map(vectors, random_boxes(rng, 150)))
    id_ = bvh.id
    for update in (bvh.refit, bvh.rebuild, lambda: bvh.rebuild("median"), bvh.refit):
        lowers, uppers = random_boxes(rng, 150)
        bvh.lowers.assign(vectors(lowers))
        bvh.uppers.assign(vectors(uppers))
        update()
        check(bvh, lowers, uppers, rng)
    assert bvh.id == id_


@pytest.mark.parametrize("captured", ["refit", "rebuild"])
def test_a_captured_update_outlives_a_rebuild(device, captured):
    rng = np.random.default_rng(1)
    groups = rng.integers(0, 3, 150)
    bvh = wp.Bvh(*map(vectors, random_boxes(rng, 150)), groups=integers(groups))
    with wp.ScopedCapture() as capture:
        getattr(bvh, captured)()
    for update in (bvh.rebuild, lambda: wp.capture_launch(capture.graph)):
        lowers, uppers = random_boxes(rng, 150)
        bvh.lowers.assign(vectors(lowers))
        bvh.uppers.assign(vectors(uppers))
        update()
        check(bvh, lowers, uppers, rng, 1, groups == 1)


@pytest.mark.parametrize("kinds", [1, 2, 9, 300])
def test_each_group_has_a_root(kinds):
    rng = np.random.default_rng(kinds)
    (lowers, uppers), groups = random_boxes(rng, 400), 5 * rng.integers(0, kinds, 400)
    bvh = wp.Bvh(vectors(lowers), vectors(uppers), groups=integers(groups))
    for group in (groups.min(), groups[0], groups.max()):
        check(bvh, lowers, uppers, rng, int(group), groups == group)
    check(bvh, lowers, uppers, rng, 3)


def test_boxes_may_be_infinite_or_all_alike():
    rng = np.random.default_rng(2)
    lowers, uppers = random_boxes(rng, 300)
    lowers[:10, :2], uppers[5:15, 1:] = -np.inf, np.inf
    lowers[100:], uppers[100:] = lowers[99], uppers[99]
    bvh = wp.Bvh(vectors(lowers), vectors(uppers))
    check(bvh, lowers, uppers, rng)
    everywhere = np.full((40, 3), np.inf)
    assert_array_equal(marked(bvh, BOX, -everywhere, everywhere), 1)
    for kind in range(4):
        assert_array_equal(marked(bvh, kind, everywhere * np.nan, everywhere * np.nan, 1.0), 0)


def test_a_deep_tree_fits_the_trail():
    lowers = 1.02 ** np.arange(-2000, 2000.0)[:, None] * [1, 1, 1]
    bvh, origin = wp.Bvh(vectors(lowers), vectors(lowers * 1.01)), np.zeros((40, 3))
    assert len(bvh._built.shape.levels) > 8  # which is what one word holds
    assert_array_equal(marked(bvh, BOX, origin, origin + np.inf), 1)


def test_a_shrinking_limit_applies_to_boxes_that_were_already_tested():
    @wp.kernel
    def count_hits(bvh: wp.uint64, root: int, counts: wp.array[int]):
        query = wp.bvh_query_ray(bvh, wp.vec3(-1.0, 0.5, 0.5), wp.vec3(1.0, 0.0, 0.0), root)
        index, limit = -1, wp.inf
        while wp.bvh_query_next(query, index, limit):
            counts[0] += 1
            limit = 0.5
        counts[1] = index

    lowers, counts = np.arange(5)[:, None] * [1, 0, 0], wp.zeros(2, dtype=int)
    bvh = wp.Bvh(vectors(lowers), vectors(lowers + 1))
    wp.launch(count_hits, 1, [bvh.id, -1, counts])
    assert counts.numpy()[0] == 1 and counts.numpy()[1] in range(5)
    with pytest.raises(IndexError, match="1 is not a root in this tree, which has 1 nodes"):
        wp.launch(count_hits, 1, [bvh.id, 1, counts])
    with pytest.raises(wp.HandleError, match="belongs to a Mesh"):
        wp.launch(count_hits, 1, [(mesh := make_mesh(*oracle.cube())).id, -1, counts])
    del mesh


@pytest.mark.parametrize("count", [0, 5, 300])
def test_mesh_queries_find_each_face_once(device, count):
    rng = np.random.default_rng(count)
    points, faces = soup(rng, count, 0.3)
    low = rng.uniform(-1, 1, (40, 3)).astype(np.float32)
    mesh, (in_box, in_sphere) = make_mesh(points, faces), (wp.zeros((40, count), dtype=int) for _ in range(2))
    wp.launch(mark_faces, 40, [mesh.id, vectors(low), vectors(low + 0.5), 0.5, in_box, in_sphere])
    assert_array_equal(in_box.numpy(), overlapping(points[faces].min(1), points[faces].max(1), low, low + 0.5))
    assert_array_equal(in_sphere.numpy(), oracle.distances(points, faces, low) <= 0.5)


def test_bad_arguments_are_named():
    good = vectors(np.zeros((4, 3)))
    with pytest.raises(ValueError, match="`uppers` of a Bvh must have 4 elements, one for each box, not 3"):
        wp.Bvh(good, good[:3])
    with pytest.raises(ValueError, match="`uppers` of a Bvh has NaN in box 2"):
        wp.Bvh(good, vectors([0] * 7 + [np.nan] * 5))
    with pytest.raises(TypeError, match="`lowers` of a Bvh"):
        wp.Bvh(wp.zeros(4), good)
    with pytest.raises(ValueError, match="one of sah, median"):
        wp.Bvh(good, good).rebuild("octree")
    with pytest.raises(ValueError, match="leaf size"):
        wp.Bvh(good, good, leaf_size=0)
