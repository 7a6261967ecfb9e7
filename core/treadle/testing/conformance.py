"""`PluginConformance`."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pytest

import treadle as tr
from treadle.interop import plugin_states
from treadle.testing import samples
from treadle.testing.samples import DTYPES, LAYOUTS, aligned, random_bits

_POINTS = np.arange(57, dtype=np.float32).reshape(19, 3) / 8
_WEIGHTS = np.arange(1, 20, dtype=np.float32) / 4
_SQUARES = (_POINTS**2).sum(axis=1)
_ID_BITS = np.array([[0, 1, 2**31], [2**40 + 5, 2**63, 2**64 - 1]], np.uint64)
_REFUSALS = (TypeError, ValueError, BufferError)


class PluginConformance:
    """What every plugin must do on the CPU, as pytest tests.

    Subclass it under a name that begins with `Test`. Set `name`, define `view` and `values`, and override whichever of
    the other members do not describe your library.
    """

    name: str
    """The name of the plugin's entry point."""

    dtypes: Collection[str] = DTYPES
    """The scalar types that the library has. `to_x` must refuse the others."""

    ranks: Collection[int] = range(5)
    """The numbers of axes that its tensors can have. `to_x` must refuse the others."""

    read_only: bool = False
    """Its tensors are immutable."""

    def view(self, values: np.ndarray) -> Any:
        """A tensor that shares the memory of `values` and keeps it alive, made without Treadle."""
        raise NotImplementedError(f"{type(self).__name__} must define `view`")

    def values(self, tensor: Any) -> np.ndarray:
        """A NumPy array that shares the memory of `tensor`, made without Treadle."""
        raise NotImplementedError(f"{type(self).__name__} must define `values`")

    def can_share(self, values: np.ndarray) -> bool:
        """Whether a tensor can have this address and these strides. By default it can, unless a stride is negative."""
        return all(stride >= 0 for stride in values.strides)

    def gradients(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Sequence[Any]:
        """The library's own gradient of the sum of `function(*tensors)`, for each of `tensors`."""
        pytest.skip(f"{type(self).__name__} does not define `gradients`")

    def settle(self) -> None:
        """Make the library release the memory of dead tensors, if it puts that off."""

    # Discovery

    def test_the_entry_point_is_found(self) -> None:
        states = [state for state in plugin_states() if state.name == self.name]
        assert states, f"no installed distribution has an entry point {self.name!r} in the group `treadle`"
        assert states[0].available, states[0].detail

    def test_dtypes_and_devices_translate_both_ways(self) -> None:
        # As in Warp, `dtype_to_x` may give a signed type for an unsigned one.
        dtypes = [getattr(tr, name) for name in self.dtypes if not name.startswith("uint")]
        for kind, originals in {"dtype": dtypes, "device": [tr.get_device("cpu")]}.items():
            there, back = (getattr(tr, f"{kind}_{way}_{self.name}", None) for way in ("to", "from"))
            if there and back:
                assert [back(there(each)) for each in originals] == originals

    # Round trips

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_dtype_is_kept_or_refused(self, dtype: str) -> None:
        values = random_bits((3, 50), dtype)
        if dtype in self.dtypes:
            assert self._from(self.view(values)).dtype is getattr(tr, dtype)
            self._check_shared(values)
        else:
            self._check_refused(values)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_a_layout_is_shared_or_refused(self, layout: str) -> None:
        values = LAYOUTS[layout](random_bits((2, 3, 4, 16), "float32"))
        if values.ndim not in self.ranks:
            self._check_refused(values)
        elif not values.size or self.can_share(values):
            self._check_shared(values)
        else:
            with pytest.raises(BufferError, match="copy=True"):
                self._to(tr.from_dlpack(values))
            _assert_equal(self.values(self._to(tr.from_dlpack(values), copy=True)), values)

    @pytest.mark.parametrize(("dtype", "axes"), [(tr.vec3, (3,)), (tr.mat22, (2, 2))], ids=["vec3", "mat22"])
    def test_trailing_axes_fold_and_unfold(self, dtype: Any, axes: tuple[int, ...]) -> None:
        values = random_bits((5, *axes), "float32")
        a = self._from(self.view(values), dtype=dtype)
        assert (a.dtype, a.shape) == (dtype, (5,))
        _assert_shared(self.values(self._to(a)), values)

    def test_a_dtype_that_does_not_fit_is_refused(self) -> None:
        for dtype in (tr.int32, tr.float64, tr.vec4):
            with pytest.raises(_REFUSALS):
                self._from(self.view(aligned(_POINTS)), dtype=dtype)

    def test_a_copy_shares_nothing(self) -> None:
        values = aligned(_POINTS)
        imported, exported = self._from(self.view(values), copy=True), self._to(tr.from_dlpack(values), copy=True)
        for copy in (imported.numpy(), self.values(exported), tr.array(self.view(values)).numpy()):
            _assert_equal(copy, _POINTS)
            assert not np.shares_memory(copy, values)
        imported.zero_()  # A copy of a read-only tensor is writable.

    # Launches

    def test_a_kernel_reads_a_tensor(self) -> None:
        out = tr.zeros(19)
        tr.launch(samples.squared_lengths, 19, [self.view(aligned(_POINTS)), out])
        _assert_equal(out.numpy(), _SQUARES)

    @pytest.mark.parametrize("route", ["tensor", "from_x", "from_dlpack"])
    def test_a_kernel_writes_a_tensor_unless_it_is_read_only(self, route: str) -> None:
        tensor = self.view(aligned(np.zeros(19)))
        out = tensor if route == "tensor" else self._from(tensor) if route == "from_x" else tr.from_dlpack(tensor)
        if self.read_only:
            with pytest.raises(ValueError, match="read-only"):
                tr.launch(samples.squared_lengths, 19, [_POINTS, out])
            assert not self.values(tensor).any()
        else:
            tr.launch(samples.squared_lengths, 19, [_POINTS, out])
            _assert_equal(self.values(tensor), _SQUARES)

    # Ownership

    def test_an_array_holds_its_tensor_until_it_goes(self) -> None:
        self._check_held(lambda values: self._from(self.view(values)), tr.array.numpy)

    def test_a_tensor_holds_its_array_until_it_goes(self) -> None:
        self._check_held(lambda values: self._to(tr.from_dlpack(values)), self.values)

    def test_a_chain_of_conversions_is_released(self) -> None:
        self._check_held(lambda values: self._to(self._from(self._to(self._from(self.view(values))))), self.values)

    def test_a_recorded_launch_holds_its_tensor_until_it_goes(self) -> None:
        values, out = aligned(_POINTS), tr.zeros(19)
        owner = weakref.ref(values.base)
        launch = tr.launch(samples.squared_lengths, 19, [self.view(values), out], record_cmd=True)
        del values
        assert self._survives(owner, attempts=2), "the memory was released while a launch used it"
        launch.launch()
        _assert_equal(out.numpy(), _SQUARES)
        del launch
        assert not self._survives(owner), "the memory has leaked"

    def test_a_finished_launch_holds_nothing(self) -> None:
        values = aligned(_POINTS)
        owner = weakref.ref(values.base)
        tr.launch(samples.squared_lengths, 19, [self.view(values), tr.zeros(19)])
        del values
        assert not self._survives(owner), "the memory has leaked"

    # Handles

    @pytest.mark.parametrize("storage", ["int64", "uint64"])
    def test_64_bit_integers_are_handles_bit_for_bit(self, storage: str) -> None:
        self._require(storage)
        block = aligned(_ID_BITS.view(storage), storage)
        for values in filter(self.can_share, (block, block.T)):
            tensor = self.view(values)
            ids = self._from(tensor, dtype=tr.handle)
            assert (ids.dtype, ids.ptr) == (tr.handle, values.ctypes.data)
            for argument in (ids, tensor):
                out = tr.zeros(ids.shape, tr.uint64)
                tr.launch(samples.as_integers, ids.shape, [argument, out])
                _assert_equal(out.numpy(), values.view(np.uint64))

    def test_handles_leave_as_int64(self) -> None:
        self._require("int64")
        ids = tr.array(_ID_BITS, tr.handle)
        values = self.values(self._to(ids))
        _assert_equal(values, _ID_BITS.view(np.int64))
        assert values.ctypes.data == ids.ptr

    def test_a_tensor_of_ids_reaches_its_objects(self) -> None:
        self._require("int64")
        meshes = [tr.Mesh(_POINTS[k : k + 3], np.arange(3, dtype=np.int32)) for k in range(2)]
        ids, out = self.view(aligned([mesh.id for mesh in meshes], "int64")), tr.zeros(2, tr.vec3)
        tr.launch(samples.first_vertices, 2, [ids, out])
        _assert_equal(out.numpy(), _POINTS[:2])

    # Ops and gradients

    def test_an_op_returns_the_librarys_tensor(self) -> None:
        points = self.view(aligned(_POINTS))
        result = tr.op(samples.squared_lengths, outputs={"out": "points"})(points)
        assert type(result) is type(self.view(aligned(_SQUARES)))
        _assert_equal(self.values(result), _SQUARES)
        _assert_equal(self.values(points), _POINTS)

    def test_the_library_differentiates_an_op(self) -> None:
        weigh = tr.op(samples.weigh, outputs={"total": 1}, dim="points")
        tensors = [self.view(aligned(values)) for values in (_POINTS, _WEIGHTS)]
        by_points, by_weights = self.gradients(lambda points, weights: weigh(points, weights, 3.0), tensors)

        expected = 3 * _WEIGHTS[0] * _SQUARES
        expected[0] += 3 * _WEIGHTS @ _SQUARES
        np.testing.assert_allclose(self.values(by_weights), expected, rtol=1e-5)
        np.testing.assert_allclose(self.values(by_points), 6 * _WEIGHTS[0] * _WEIGHTS[:, None] * _POINTS, rtol=1e-5)

    def test_gradients_add_up_through_a_chain_of_ops(self) -> None:
        lengths = tr.op(samples.squared_lengths, outputs={"out": "points"})
        weigh = tr.op(samples.weigh, outputs={"total": 1}, dim="points")
        points = _POINTS + 1
        (gradient,) = self.gradients(lambda x: weigh(x, lengths(x), 1.0), [self.view(aligned(points))])

        squares = (points**2).sum(axis=1)
        by_squares = 2 * squares[0] * squares
        by_squares[0] += squares @ squares
        np.testing.assert_allclose(self.values(gradient), 2 * by_squares[:, None] * points, rtol=1e-5)

    @pytest.fixture(autouse=True)
    def _on_the_cpu(self) -> Iterator[None]:
        with tr.ScopedDevice("cpu"):
            yield

    def _from(self, tensor: Any, **options: Any) -> tr.array:
        return getattr(tr, f"from_{self.name}")(tensor, **options)

    def _to(self, a: tr.array, **options: Any) -> Any:
        return getattr(tr, f"to_{self.name}")(a, **options)

    def _require(self, dtype: str) -> None:
        if dtype not in self.dtypes:
            pytest.skip(f"the library has no {dtype}")

    def _check_shared(self, values: np.ndarray) -> None:
        """Each direction is checked by itself, so that two mistakes cannot cancel."""
        _assert_shared(self._from(self.view(values)).numpy(), values)
        _assert_shared(self.values(self._to(tr.array(values, copy=False))), values)

    def _check_refused(self, values: np.ndarray) -> None:
        a = tr.array(values, copy=False)
        for copy in (False, True):
            with pytest.raises(_REFUSALS):
                self._to(a, copy=copy)

    def _check_held(self, share: Callable[[np.ndarray], Any], read: Callable[[Any], np.ndarray]) -> None:
        values = aligned(_POINTS)
        owner, holder = weakref.ref(values.base), share(values)
        del values
        assert self._survives(owner, attempts=2), "the memory was released while it was in use"
        _assert_equal(read(holder), _POINTS)
        del holder
        assert not self._survives(owner), "the memory has leaked"

    def _survives(self, owner: Callable[[], Any], attempts: int = 8) -> bool:
        """Each link of a chain may let go one step later. Young generations go first, as a full collection is slow."""
        for attempt in range(attempts):
            self.settle()
            gc.collect(generation=attempt // 3)
            if owner() is None:
                return False
        return True


def _assert_equal(values: np.ndarray, expected: np.ndarray) -> None:
    assert (values.dtype, values.shape) == (expected.dtype, expected.shape)
    assert values.tobytes() == expected.tobytes(), "the values have changed"


def _assert_shared(values: np.ndarray, expected: np.ndarray) -> None:
    _assert_equal(values, expected)
    assert not values.size or values.ctypes.data == expected.ctypes.data, "the memory was copied"
