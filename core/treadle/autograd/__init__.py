"""Forward mode, second derivatives, checkpoints, and checks of gradients against finite differences."""

from treadle.autograd.checkpoints import checkpoint
from treadle.autograd.checks import gradcheck, gradcheck_tape
from treadle.autograd.jacobians import jacobian, jacobian_fd
from treadle.autograd.plots import jacobian_plot
from treadle.autograd.products import hvp, jvp

__all__ = ["checkpoint", "gradcheck", "gradcheck_tape", "hvp", "jacobian", "jacobian_fd", "jacobian_plot", "jvp"]
