"""Optimisers that update arrays from their gradients."""

from treadle.optim.adam import Adam
from treadle.optim.sgd import SGD

__all__ = ["SGD", "Adam"]
