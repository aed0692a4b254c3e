"""Jacobians, and checks of gradients against finite differences."""

from treadle.autograd.checks import gradcheck, gradcheck_tape
from treadle.autograd.jacobians import jacobian, jacobian_fd
from treadle.autograd.plots import jacobian_plot
from treadle.autograd.subjects import FunctionMetadata

__all__ = ["FunctionMetadata", "gradcheck", "gradcheck_tape", "jacobian", "jacobian_fd", "jacobian_plot"]
