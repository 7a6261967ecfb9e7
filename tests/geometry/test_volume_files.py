"""`.nvdb` files: what is saved comes back, and no file can do harm."""

import gzip
import io
import os
import struct
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from volume_probes import bytes_of, in_sequence, indices_at, records_of, sample, store, values_at, with_feature

import treadle as wp
from treadle import Volume
from treadle.geometry.nanovdb import layout

STORED = Path(__file__).parent / "data" / "two_grids.nvdb"
DENSE = np.arange(2 * 3 * 9, dtype=np.float32).reshape(2, 3, 9)
VOXELS = [[1, 2, 3], [1, 2, 5], [17, 2, 3]]
ENTRY_AT, BODY_AT = 16, 16 + 176 + 1  # in a file of one grid that has no name


def two_grids():
    values = bytes_of(Volume.load_from_numpy(DENSE, (1, 2, 3), 0.25, -1.0))
    indices = bytes_of(Volume.allocate_by_voxels(VOXELS, transform=[[0, 1, 0], [2, 0, 0], [0, 0.5, 4]]))
    return in_sequence(values, with_feature(indices, "mass", [0.5, 1.5, 2.5]))


def check_two_grids(first):
    second = first.load_next_grid()
    np.testing.assert_array_equal(values_at(first, [*np.ndindex(DENSE.shape), (-1, 0, 0)]), [*DENSE.flat, -1])
    assert first.get_grid_info()[:5] == ("grid 0", 309376, 0, 2, "float") and first.get_voxel_size() == (0.25,) * 3
    assert list(first.get_grid_info().translation) == [1, 2, 3] and first.get_feature_array_count() == 0
    assert second.get_grid_info()[2:5] == (1, 2, "OnIndex") and second.load_next_grid() is None
    np.testing.assert_array_equal(second.get_grid_info().transform_matrix, [[0, 1, 0], [2, 0, 0], [0, 0.5, 4]])
    assert second.get_voxels().numpy().tolist() == VOXELS and indices_at(second, VOXELS).tolist() == [0, 1, 2]
    masses = second.feature_array(0)
    assert masses.numpy().tolist() == [0.5, 1.5, 2.5]
    assert second.get_feature_array_info(0) == ("mass", masses.ptr, 4, 3, "float")


def saved(tmp_path, codec, volume=None):
    volume = volume or Volume.load_from_numpy(DENSE)
    return bytearray(volume.save_to_nvdb(tmp_path / "saved.nvdb", codec).read_bytes())


@pytest.fixture(params=["none", "zip", "blosc"])
def codec(request):
    if request.param == "blosc":
        pytest.importorskip("blosc")
    return request.param


def test_a_file_of_the_first_release_still_opens(device):
    """Never write this file again: it stands for the ones that users have."""
    check_two_grids(Volume.load_from_nvdb(STORED))


def test_what_is_saved_comes_back(codec, tmp_path):
    grids = two_grids()
    loaded = Volume.load_from_nvdb(saved(tmp_path, codec, Volume(grids)))
    np.testing.assert_array_equal(bytes_of(loaded), grids)
    check_two_grids(loaded)


def test_stores_later_grids_and_empty_grids_are_saved(device, tmp_path):
    first = Volume.load_from_nvdb(STORED)
    store(first, [[1, 1, 1]], [99.0])
    assert values_at(Volume.load_from_nvdb(saved(tmp_path, "zip", first)), [[1, 1, 1]]) == 99
    alone = Volume.load_from_nvdb(saved(tmp_path, "none", first.load_next_grid()))
    assert alone.get_grid_info()[2:5] == (0, 1, "OnIndex") and first.load_next_grid().get_grid_info().grid_index == 1
    empty = Volume.load_from_nvdb(saved(tmp_path, "zip", Volume.allocate_by_tiles([], 1.0, 4.0)))
    assert values_at(empty, [[0, 0, 0]]) == 4


def test_paths_buffers_slow_streams_and_joined_files_are_read(tmp_path):
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 5))

    data = STORED.read_bytes()
    for source in (str(STORED), data, memoryview(data), np.frombuffer(data, np.uint8), Trickle(data)):
        assert Volume.load_from_nvdb(source).get_tile_count() == 2
    joined = Volume.load_from_nvdb(data + saved(tmp_path, "none"))
    assert joined.load_next_grid().load_next_grid().get_grid_info()[2:5] == (2, 3, "float")
    with STORED.open() as text, pytest.raises(TypeError, match="binary mode"):
        Volume.load_from_nvdb(text)
    with pytest.raises(TypeError, match="a path, a binary file or bytes"):
        Volume.load_from_nvdb(None)


def test_indices_follow_the_file_even_with_gaps():
    grid = bytes_of(Volume.allocate_by_voxels(VOXELS, 1.0))
    records_of(grid)["leaf"]["first_index"] = 4, 2
    volume = Volume(grid)
    assert indices_at(volume, VOXELS).tolist() == [3, 4, 1] and volume.get_voxel_count() == 5
    assert volume.get_voxels().numpy()[[3, 4, 1]].tolist() == VOXELS


def test_feature_arrays_are_checked_views():
    volume = Volume.load_from_nvdb(STORED).load_next_grid()
    assert volume.feature_array(0, wp.vec3).numpy().tolist() == [[0.5, 1.5, 2.5]]
    with pytest.raises(TypeError, match="are not whole float64s"):
        volume.feature_array(0, wp.float64)
    with pytest.raises(IndexError, match="no feature array 1"):
        volume.feature_array(1)


# ---- Quantised grids ----


def quantised_file(tmp_path, code, widths):
    """A file of two leaves and a feature array, and its values. No writer here makes these."""
    grid = bytes_of(Volume.allocate([0, 0, 0], [7, 7, 15], 1.0, -1.0))
    parts, rng, leaves, values = records_of(grid), np.random.default_rng(0), [], []
    for width, leaf in zip(widths, parts["leaf"], strict=True):
        codes = rng.integers(2**width, size=512)
        flags = width.bit_length() - 1 << 5 if code == 16 else 0
        head = leaf.tobytes()[:15] + bytes([flags]) + b"\xff" * 64 + struct.pack("<ff8x", -3.0, 0.25)
        leaves.append(head + np.packbits(codes[:, None] >> np.arange(width) & 1, bitorder="little").tobytes())
        values.append(codes.reshape(8, 8, 8) / 4 - 3)
    parts["lower"]["slots"]["child"][0, 1] -= parts["leaf"].itemsize - len(leaves[0])
    packed = np.frombuffer(b"".join(leaves), np.uint8)
    whole = with_feature(grid, "mass", [1, 2, 3])
    whole = np.concatenate([grid[: -parts["leaf"].nbytes], packed, whole[len(grid) :]])
    header = whole[: layout.GRID.itemsize].view(layout.GRID)
    header["type"], header["size"], header["feature_count"] = code, len(whole), 1
    header["features_at"] = len(grid) - parts["leaf"].nbytes + len(packed)
    data = saved(tmp_path, "none")[:BODY_AT] + whole.tobytes()
    struct.pack_into("<Q", data, ENTRY_AT, len(whole))
    return data, np.concatenate(values, axis=2)


@pytest.mark.parametrize(("code", "widths"), [(13, (4, 4)), (14, (8, 8)), (15, (16, 16)), (16, (1, 16)), (16, (8, 2))])
def test_quantised_grids_become_floats(tmp_path, code, widths):
    data, values = quantised_file(tmp_path, code, widths)
    volume = Volume.load_from_nvdb(data + STORED.read_bytes())
    np.testing.assert_array_equal(values_at(volume, [*np.ndindex(values.shape), (8, 0, 0)]), [*values.flat, -1])
    assert volume.dtype is wp.float32 and volume.feature_array(0).numpy().tolist() == [1, 2, 3]
    assert volume.load_next_grid().get_grid_info().name == "grid 0"


@pytest.mark.filterwarnings("error")
def test_fuzzed_quantised_files_are_refused_or_safe(tmp_path):
    data = np.frombuffer(quantised_file(tmp_path, 16, (2, 4))[0], np.uint8)
    layout_alone = structural_offsets(bytes_of(Volume.allocate([0, 0, 0], [7, 7, 15], 1.0))) + BODY_AT
    offsets = [layout_alone[layout_alone < len(data)], np.arange(len(data) - 900, len(data))]
    fuzz(Volume.load_from_nvdb, [(data, each) for each in offsets])


# ---- Saving is atomic ----


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch, step, error):
    def fail(*args):
        raise error

    path, volume = tmp_path / "old.nvdb", Volume.load_from_numpy(DENSE)
    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(error)):
        volume.save_to_nvdb(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_links_and_permissions_and_names_bad_targets(tmp_path):
    target, link, volume = tmp_path / "target", tmp_path / "link", Volume.load_from_numpy(DENSE)
    target.touch(0o600)
    link.symlink_to(target)
    volume.save_to_nvdb(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert Volume.load_from_nvdb(target).get_tile_count() == 2
    with pytest.raises(FileNotFoundError, match=r"missing/a\.nvdb"):
        volume.save_to_nvdb(tmp_path / "missing" / "a.nvdb")
    with pytest.raises(IsADirectoryError):
        volume.save_to_nvdb(tmp_path)
    with pytest.raises(ValueError, match="codec must be"):
        volume.save_to_nvdb(target, "gzip")


def test_blosc_says_how_to_install_it(tmp_path, monkeypatch):
    data = saved(tmp_path, "zip")
    data[14] = 2
    monkeypatch.setitem(sys.modules, "blosc", None)
    for use in (lambda: saved(tmp_path, "blosc"), lambda: Volume.load_from_nvdb(data)):
        with pytest.raises(ImportError, match=r"treadle\[blosc\]"):
            use()


# ---- Bad files ----


def test_a_truncated_or_overlong_file_is_refused(codec, tmp_path):
    data = saved(tmp_path, codec)
    for size in [*range(0, 230, 7), len(data) // 2, len(data) - 1]:
        with pytest.raises(ValueError, match=r"truncated|not a NanoVDB file"):
            Volume.load_from_nvdb(data[:size])
    with pytest.raises(ValueError, match="past its last grid"):
        Volume.load_from_nvdb(data + b"\n")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), "corrupt"),
        (lambda data: data.decode("latin-1").encode(), "NanoVDB"),
        (lambda data: b"\xef\xbb\xbf" + data, "not a NanoVDB file"),
        (lambda data: b"version https://git-lfs", "starts with b'version '"),
        (lambda data: b" BDV" + bytes(99), "convert OpenVDB files"),
        (gzip.compress, "unpack it first"),
        (lambda data: two_grids(), "open a bare grid"),
    ],
    ids=["line ends", "encoding", "byte order mark", "pointer", "OpenVDB", "gzip", "bare"],
)
def test_files_that_were_handled_as_text_and_other_formats_are_refused(damage, message):
    with pytest.raises(ValueError, match=message):
        Volume.load_from_nvdb(damage(STORED.read_bytes()))


def peak_memory_of_refusal(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            Volume.load_from_nvdb(data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "message"), [(2**63, "too large"), (2**28, "it lists 268,435,456 bytes|truncated")])
def test_a_false_size_costs_no_memory(codec, tmp_path, size, message):
    data = saved(tmp_path, codec)
    struct.pack_into("<Q", data, ENTRY_AT, size)
    assert peak_memory_of_refusal(data, message) < 2**23


def test_a_bomb_is_not_unpacked(tmp_path, monkeypatch):
    packed = zlib.compress(bytes(bytes_of(Volume.load_from_numpy(DENSE))) + bytes(2**25), 1)
    data = saved(tmp_path, "zip")[:BODY_AT] + struct.pack("<Q", len(packed)) + packed
    assert peak_memory_of_refusal(data, "there is more than") < 2**23
    monkeypatch.setattr(os, "sysconf", lambda name: 512)
    with pytest.raises(ValueError, match="too large: it unpacks to"):
        Volume.load_from_nvdb(STORED)


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        ("header", "version", 29 << 21, "version 29 is not supported"),
        ("header", "type", 15, r"\(Float16\) are not supported"),
        ("header", "size", 2**20, "only .* are there"),
        ("header", "index", 1, "number 1 of 1"),
        ("header", "double", np.nan, "transform is not finite"),
        ("header", "feature_count", 2**32 - 1, "feature table, are outside"),
        ("tree", "offsets", -1000, "are outside"),
        ("tree", "offsets", 68, "not aligned"),
        ("tree", "offsets", 64, "overlap"),
        ("tree", "counts", [1, 1, 1], "1 leaf nodes, but 2 links"),
        ("root", "tile_count", 2**32 - 1, "root tiles, are outside"),
        ("tiles", "key", 2**63, "key in its root"),
        ("tiles", "child", -(2**63), "outside its upper nodes"),
        ("upper", "has_child", 255, "1 lower nodes, but 32,768 links"),
        ("lower", "slots", 33856, "two parents"),
        ("leaf", "first_index", 1, "indices of its leaves overlap"),
        ("leaf", "first_index", [1, 2**40], "out of range"),
        ("features", "count", 2**62, "feature array 0, are outside"),
        ("features", "at", -320, "overlap"),
    ],
)
def test_each_offset_and_count_is_checked(part, field, value, message):
    grid = with_feature(bytes_of(Volume.allocate_by_voxels(VOXELS, 1.0)), "mass", [1, 2, 3])
    records_of(grid)[part][field] = value
    with pytest.raises(ValueError, match=message):
        Volume(grid)


def structural_offsets(grid):
    """Where the bytes that are not values, padding or empty slots lie."""
    found = []
    for name, records in records_of(grid).items():
        starts = records.ctypes.data - grid.ctypes.data + records.itemsize * np.arange(len(records))
        for start, record in zip(starts, records, strict=True):
            found += range(start, start + (records.itemsize if name == "header" else min(records.itemsize, 96)))
            if name in ("upper", "lower"):
                slots = np.flatnonzero(np.unpackbits(record["has_child"], bitorder="little"))
                found += [*(start + layout.offset_of(records.dtype, "has_child") + slots // 8)] * 8
                children = start + layout.offset_of(records.dtype, "slots") + slots * record["slots"].itemsize
                found += [*(children[:, None] + np.arange(8)).flat] * 4
    return np.array([at for at in found if not 40 <= at < 600] + [*range(600, 736)] * 2)


def mutated(rng, data, offsets):
    data = np.array(data)
    for at in rng.choice(offsets, rng.integers(1, 4)):
        size = rng.choice([1, 4, 8])
        word = data[at - at % size :][:size]
        old, bits = int.from_bytes(word.tobytes(), "little"), 8 * len(word)
        steps = [old + sign * step for sign in (1, -1) for step in (1, 8, 96, 2144, 33856)]
        options = [0, -1, 2 ** (bits - 1), old ^ 1 << int(rng.integers(bits)), int(rng.integers(2**62)), *steps]
        word[:] = list((options[rng.integers(len(options))] % 2**bits).to_bytes(len(word), "little"))
    return data


def exercise(volume):
    """Use everything. The double checks each access; on the CPU, a stray one may crash."""
    while volume:
        voxels = np.concatenate([volume.get_voxels().numpy(), [[0, 0, 0], [-5000, 9, 9]]])
        assert (indices_at(volume, voxels) < volume.get_voxel_count()).all()
        if volume.dtype is wp.float32:
            sample(volume, voxels + 0.5)
            store(volume, voxels[-2:], [1.0, 2.0])
        for index in range(volume.get_feature_array_count()):
            volume.feature_array(index, wp.uint8).numpy().sum()
        volume.get_grid_info()
        volume = volume.load_next_grid()


def fuzz(load, originals):
    """TREADLE_FUZZ=0:50000 runs those seeds instead of the quick set."""
    refused, seeds = 0, range(*map(int, os.environ.get("TREADLE_FUZZ", "0:100").split(":")))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        try:
            exercise(load(mutated(rng, *originals[seed % len(originals)])))
        except ValueError as error:
            assert "NanoVDB" in str(error) or "too large" in str(error), f"seed {seed}"
            refused += 1
    assert 0 < refused < len(seeds)


@pytest.mark.filterwarnings("error")
def test_fuzzed_grids_are_refused_or_safe(device):
    grids = [
        bytes_of(Volume.load_from_numpy(DENSE)),
        bytes_of(Volume.allocate_by_tiles([[0, 0, 0], [-(2**20)] * 3], 1.0)),
        with_feature(bytes_of(Volume.allocate_by_voxels(VOXELS, 1.0)), "mass", [1, 2, 3]),
        bytes_of(Volume.allocate_by_tiles([], 1.0)),
    ]
    fuzz(lambda grid: Volume(wp.array(grid)), [(grid, structural_offsets(grid)) for grid in grids])


@pytest.mark.filterwarnings("error")
def test_fuzzed_files_are_refused_or_safe(codec, tmp_path):
    data = np.frombuffer(saved(tmp_path, codec, Volume(two_grids())), np.uint8)
    fuzz(Volume.load_from_nvdb, [(data, np.arange(420)), (data, np.arange(min(len(data), 4000)))])
