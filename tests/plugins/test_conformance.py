"""The built-in plugins pass the suite that others are given, and the suite notices the usual mistakes."""

import library_views as views
import numpy as np
import pytest
from library_views import jax, paddle, torch

import treadle as tr
from treadle.testing import PluginConformance


class TestTorch(PluginConformance):
    name = "torch"
    view, values = staticmethod(views.torch_view), staticmethod(views.torch_values)

    def gradients(self, function, tensors):
        return torch.autograd.grad(function(*[t.requires_grad_() for t in tensors]).sum(), tensors)


class TestPaddle(PluginConformance):
    name = "paddle"
    view, values = staticmethod(views.paddle_view), staticmethod(views.paddle_values)

    def gradients(self, function, tensors):
        for t in tensors:
            t.stop_gradient = False
        return paddle.grad(function(*tensors).sum(), tensors)


class TestJax(PluginConformance):
    name = "jax"
    read_only = True
    view, values = staticmethod(views.jax_view), staticmethod(views.jax_values)
    can_share = staticmethod(views.is_dense_and_aligned)

    @pytest.fixture(autouse=True)
    def with_64_bits(self):
        with jax.enable_x64(True):
            yield

    def gradients(self, function, tensors):
        return jax.grad(lambda tensors: function(*tensors).sum())(tensors)

    def settle(self):
        jax.device_put(0).block_until_ready()


def leaking(a, leaked=[]):  # noqa: B006
    leaked.append(a)
    return torch.from_dlpack(a)


def dangling(t):
    return tr.array(ptr=t.data_ptr(), shape=tuple(t.shape), dtype=float, device="cpu")


@pytest.mark.parametrize(
    ("converter", "mistake", "test", "arguments", "complaint"),
    [
        ("to_torch", lambda a: torch.tensor(a.numpy()), "a_layout_is_shared_or_refused", ["rank 2"], "copied"),
        ("to_torch", lambda a: torch.from_dlpack(a).float(), "a_dtype_is_kept_or_refused", ["float64"], "float32"),
        ("to_torch", lambda a: torch.tensor(a.numpy().copy()), "a_layout_is_shared_or_refused", ["reversed"], "RAISE"),
        ("to_torch", lambda a, copy: torch.from_dlpack(a), "a_copy_shares_nothing", [], "shares_memory"),
        ("to_torch", leaking, "a_tensor_holds_its_array_until_it_goes", [], "leaked"),
        ("from_torch", dangling, "an_array_holds_its_tensor_until_it_goes", [], "released while"),
        ("from_torch", lambda t: tr.from_dlpack(np.flip(t.numpy())), "a_dtype_is_kept_or_refused", ["int8"], "changed"),
    ],
)
def test_a_mistake_fails_the_suite(monkeypatch, converter, mistake, test, arguments, complaint):
    monkeypatch.setattr(tr, converter, mistake)
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        getattr(TestTorch(), f"test_{test}")(*arguments)
