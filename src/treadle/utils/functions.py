"""Kernel functions from plain Python ones."""

from collections.abc import Callable
from typing import Any

import treadle as wp


def create_warp_function(func: Callable[..., Any]) -> tuple[wp.Function, wp.Module]:
    """Declare a function or lambda, whose parameters need no types, for use in kernels. Also returns its module."""
    function = wp.func(func, module="unique")
    return function, function.module
