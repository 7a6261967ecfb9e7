"""Nothing here imports the plugin, so Treadle has to find it through its entry point."""

from importlib.metadata import distributions

import numpy as np
import pytest

import treadle as tr
from treadle.testing import PluginConformance

if not any(distributions(name="treadle-arrow")):
    pytest.skip("treadle-arrow is not installed", allow_module_level=True)

import pyarrow as pa
import pyarrow.parquet as pq


class TestConformance(PluginConformance):
    name = "arrow"
    dtypes = frozenset(PluginConformance.dtypes) - {"bool", "bfloat16"}  # Arrow packs booleans into bits.
    ranks = range(1, 5)
    read_only = True

    def view(self, values):
        column = pa.array(values.reshape(-1))
        for axis in range(values.ndim - 1, 0, -1):
            lists, count = pa.list_(column.type, values.shape[axis]), np.prod(values.shape[:axis])
            column = pa.Array.from_buffers(lists, count, [None], children=[column])
        return column

    def values(self, column):
        if pa.types.is_fixed_size_list(column.type):
            inner = self.values(column.flatten())
            return inner.reshape(len(column), column.type.list_size, *inner.shape[1:])
        return column.to_numpy()

    def can_share(self, values):
        return values.flags.c_contiguous


@tr.kernel
def lengths(points: tr.array[tr.vec3], out: tr.array[float]):
    out[tr.tid()] = tr.length(points[tr.tid()])


POINTS = pa.array([[3, 4, 0], [0, 0, 2], [1, 2, 2]], pa.list_(pa.float32(), 3))
length_op = tr.op(lengths, outputs={"out": "points"})


def test_an_op_adds_a_column_to_a_parquet_table(tmp_path):
    pq.write_table(pa.table({"point": POINTS}), tmp_path / "cloud.parquet")
    table = pq.read_table(tmp_path / "cloud.parquet")
    assert table.append_column("length", length_op(table["point"]))["length"].to_pylist() == [5, 2, 3]


def test_a_slice_starts_at_its_own_row():
    assert length_op(POINTS[1:]).to_pylist() == [2, 3]


def test_chunks_can_be_copied_but_not_shared():
    column = pa.chunked_array([POINTS, POINTS])
    with pytest.raises(BufferError, match="2 chunks"):
        tr.from_arrow(column)
    assert tr.from_arrow(column, copy=True).numpy().tolist() == column.to_pylist()
    assert length_op(column).to_pylist() == [5, 2, 3] * 2
    assert tr.from_arrow(pa.chunked_array([], POINTS.type)).shape == (0, 3)


@pytest.mark.parametrize(
    ("column", "error", "cause"),
    [
        (pa.array([[1, 2, 3], None], POINTS.type), ValueError, "nulls"),
        (pa.array([[1, 2, 3], [4, None, 6]], POINTS.type), ValueError, "nulls"),
        (pa.array([[1.0, 2.0, 3.0]] * 2), TypeError, "not list<item: double>"),
        (pa.array([True, False]), TypeError, "not bool"),
    ],
)
def test_what_a_kernel_cannot_read_is_refused(column, error, cause):
    with pytest.raises(error, match=f"`points`.*{cause}"):
        tr.launch(lengths, 2, [column, np.zeros(2, np.float32)])
