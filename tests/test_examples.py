"""Each example runs at a small size, gives the right answer, and saves a picture."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as tr

plt = pytest.importorskip("matplotlib.pyplot")
trimesh = pytest.importorskip("trimesh")
pytest.importorskip("jax")

import cloth  # noqa: E402
import fit_mesh  # noqa: E402
import jax_meshes  # noqa: E402
import quickstart  # noqa: E402
import raycast  # noqa: E402
import smoke  # noqa: E402
import sph  # noqa: E402

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture
def run(tmp_path, capsys):
    """Runs an example's command, and gives what it printed and its picture."""

    def run(example, *arguments):
        with plt.rc_context({"backend": "agg", "savefig.dpi": 30}):
            example.main([*map(str, arguments), "--picture", str(tmp_path / "picture.png")])
        picture = plt.imread(tmp_path / "picture.png")[..., :3]
        assert np.ptp(picture, axis=2).max() > 0.1, "nothing coloured was drawn"
        return capsys.readouterr().out, picture

    yield run
    plt.close("all")


def test_cloth_finds_the_wind(run):
    printed, _ = run(cloth, "--size", 6)
    assert_allclose(np.float64(re.findall(r"\[(.*)\]", printed)[-1].split()), cloth.WIND, atol=0.05)


def test_water_spreads_over_the_tank_and_gains_no_energy(run):
    run(sph, "--size", 8)
    (_, early), (x, v) = sph.simulate(12, [0.02, 6.0])
    assert_allclose(early[:, 1].mean(), -9.8 * 0.02, rtol=0.05)  # Pressures cancel until the floor is reached.
    assert (x > -0.05).all() and (x < np.array(sph.TANK) + 0.05).all()
    assert x[:, 0].max() > 2.9 and 0.08 < x[:, 1].mean() < 0.2  # A level layer would have 1/6, less a row on the floor.
    assert (9.8 * x[:, 1] + 0.5 * (v**2).sum(axis=1)).mean() < 9.8 * 0.5


def test_rays_find_the_scene_and_its_light(run):
    _, picture = run(raycast, "--size", 32, "--samples", 16)
    assert (picture[11, 16].argmax(), picture[21, 16].argmax()) == (2, 0)  # the blue ball, and the red ring
    open_floor = 0.9 * (np.array(raycast.SUNLIGHT) * raycast.SUN.z + np.array(raycast.SKYLIGHT))
    assert_allclose(picture[0].mean(axis=0) ** 2.2, open_floor, atol=0.02)


def test_smoke_is_a_ring(run):
    _, picture = run(smoke, "--size", 32, "--voxel-size", 0.05)
    assert_allclose(picture[[0, 16], [0, 16]] ** 2.2, [smoke.SKY] * 2, atol=0.002)
    assert picture[16, [4, 27]].min() > 0.25


def test_each_batch_of_points_settles_on_its_own_mesh(run):
    printed, _ = run(jax_meshes, "--points", 50)
    assert [float(gap) < 1e-3 for gap in re.findall(r"within (.*)", printed)] == [True] * 4

    boxes = [trimesh.creation.box((side, side, side)) for side in (1, 3)]
    meshes = [tr.Mesh(np.float32(box.vertices), np.int32(box.faces)) for box in boxes]
    points = np.random.default_rng(0).uniform(-2, 2, (2, 20, 3)).astype(np.float32)
    settled = jax_meshes.settle(points, np.int32([mesh.id for mesh in meshes]))
    assert_allclose(np.abs(settled).max(axis=2), [[0.5] * 20, [1.5] * 20], atol=1e-3)


@pytest.mark.parametrize("framework", fit_mesh.OPTIMISERS)
def test_a_sphere_fits_an_ellipsoid(framework):
    pytest.importorskip(framework)
    axes, sphere = [1.0, 0.6, 0.8], trimesh.creation.icosphere(2)
    loss_of = fit_mesh.make_loss(sphere, trimesh.creation.icosphere(3).apply_scale(axes))
    *_, (_, vertices) = fit_mesh.OPTIMISERS[framework](loss_of, np.float32(sphere.vertices), [0.01] * 80)
    assert_allclose(np.linalg.norm(np.asarray(vertices) / axes, axis=1), 1, atol=0.04)


def test_fitting_shows_its_progress(run):
    printed, _ = run(fit_mesh, "--framework", "jax", "--subdivisions", 1, "--steps", 50)
    first, _, last = map(float, re.findall(r"loss (.*)", printed))
    assert last < first / 10


@pytest.mark.parametrize("kind", ["obj", "stl", "ply", "off", "glb"])
def test_a_target_is_read_from_a_file(tmp_path, kind):
    trimesh.creation.box((1, 2, 3)).export(tmp_path / f"box.{kind}")
    assert fit_mesh.load_target(tmp_path / f"box.{kind}").area == 22


TRIANGLE = "v 0 0 0\nv 2 0 0\nv 0 1 0\nf 1 2 3\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("old", "new"), [("\n", "\r"), ("\n", "\r\n  "), (" ", "\t"), ("\n", " # pièce\n")])
def test_an_obj_file_is_read_however_it_was_saved(tmp_path, encoding, old, new):
    (tmp_path / "A.OBJ").write_bytes(f"{TRIANGLE}v 9 9 9\n".replace(old, new).encode(encoding))
    assert fit_mesh.load_target(tmp_path / "A.OBJ").triangles.tolist() == [[[0, 0, 0], [2, 0, 0], [0, 1, 0]]]


def test_an_obj_file_may_have_polygons_and_relative_indices(tmp_path):
    rectangle = "v 0 0 0\nv {0} 0 0\nv {0} 1 0\nv 0 1 0\nf -4//1 -3//1 \\\n-2//1 -1//1\n"
    (tmp_path / "a.obj").write_text(rectangle.format(2) + rectangle.format(5))
    assert fit_mesh.load_target(tmp_path / "a.obj").area == 7


DAMAGE = [("2 0", "nan 0"), ("2 0", "2,5 0"), ("2 0 0", "2 0"), ("2 3", "2 9"), ("2 3", "2 0"), ("3\n", "3\nf 1 3")]


@pytest.mark.parametrize("text", [None, "", "v 0 0 0\n", *(TRIANGLE.replace(*each) for each in DAMAGE)], ids=repr)
def test_a_bad_target_is_refused(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "bad.obj").write_text(text)
    with pytest.raises(SystemExit):
        fit_mesh.main([str(tmp_path / "bad.obj")])
    assert re.search(r"cannot read a mesh from .*bad\.obj", capsys.readouterr().err)


def test_examples_follow_the_frameworks_device_where_the_default_is_a_gpu(cuda, run):
    assert np.isfinite(quickstart.with_jax()).all()
    run(jax_meshes, "--points", 8)
    run(fit_mesh, "--framework", "jax", "--steps", 1, "--subdivisions", 1)
