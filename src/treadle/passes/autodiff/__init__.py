"""Reverse-mode differentiation, from IR to IR. `sweep.py` is the core, and `backward.py` has the entry points."""

from treadle.passes.autodiff.backward import Backward, Request, adjoint_of, differentiate

__all__ = ["Backward", "Request", "adjoint_of", "differentiate"]
