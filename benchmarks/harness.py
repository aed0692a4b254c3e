"""What every workload uses. The environment variable CONTENDER says who runs the kernels in this process."""

import importlib
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CONTENDER = os.environ.get("CONTENDER", "treadle")
RUNS_KERNELS = CONTENDER in ("treadle", "warp", "export")

# The other contenders have functions of their own, which work on NumPy views of Treadle's arrays.
wp = importlib.import_module("warp" if CONTENDER == "warp" else "treadle")

WORKLOADS = {}


class Case(NamedTuple):
    run: Callable[[], object]  # The timed call.
    check: Callable[[], None]  # Runs once and raises if the result is wrong.


class NotEntered(Exception):
    """This contender has no version of the workload."""


def workload(make):
    WORKLOADS[make.__name__] = make
    return make


def uniform(seed, shape, low=0.0, high=1.0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


def integers(seed, shape, limit):
    return np.random.default_rng(seed).integers(0, limit, shape, dtype=np.int32)


def require_kernels():
    if not RUNS_KERNELS:
        raise NotEntered


def launcher(kernel, dim, args, clear=None, block_dim=None):
    """A call that zeroes the array `clear`, and then launches the kernel or runs the contender's equivalent."""
    if CONTENDER == "export":
        (function, args), keywords = importlib.import_module("with_export").call_of(kernel, dim, args, block_dim), {}
    elif RUNS_KERNELS:
        tiled = {} if block_dim is None else {"block_dim": block_dim}
        function, args, keywords = (
            wp.launch_tiled if tiled else wp.launch,
            (kernel,),
            {"dim": dim, "inputs": args} | tiled,
        )
    else:
        function = getattr(importlib.import_module(f"with_{CONTENDER}"), kernel.key.removesuffix("_kernel"), None)
        if function is None:
            raise NotEntered
        args, keywords = [arg.numpy() if isinstance(arg, wp.array) else arg for arg in args], {}

    def run():
        if clear is not None:
            clear.zero_()
        function(*args, **keywords)

    return run


def compare(run, result, expected, tolerance=1e-4):
    """A case whose `result()` must be near `expected()`, relative to its norm."""
    answers = []

    def check():
        run()
        answers[:] = answers or [np.asarray(expected(), np.float64)]
        error = np.linalg.norm(np.asarray(result(), np.float64) - answers[0]) / np.linalg.norm(answers[0])
        if not error <= tolerance:
            raise AssertionError(f"relative error {error:.2e}")

    return Case(run, check)
