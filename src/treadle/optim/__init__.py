"""Optimisers that update arrays from their gradients."""

import importlib as _importlib
from typing import Any as _Any

from treadle._core.optim.adam import Adam
from treadle._core.optim.sgd import SGD

__all__ = ["SGD", "Adam"]


def __getattr__(name: str) -> _Any:
    if name == "linear":
        return _importlib.import_module("treadle.optim.linear")
    raise AttributeError(f"module 'treadle.optim' has no attribute '{name}'")
