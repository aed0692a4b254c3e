"""Runs a whole program in the model and in Treadle, and compares all that it shows."""

import contextlib
import ctypes
import functools
import gc
import random
import types
from collections import Counter

import numpy as np

import treadle as wp

from generated.graphs import timings
from generated.whole import kernels
from generated.whole.generator import Generator
from generated.whole.model import Model, Table, Undefined

_KERNELS = {name: each for name, each in vars(kernels).items() if isinstance(each, wp.Kernel)}
_COSTS = (100, 5000, 40_000)  # nanoseconds, which make graphs take different schedules


@functools.cache
def _data(seed, size):
    return np.random.default_rng(seed).uniform(-1.5, 1.5, size)


class _EndError(Exception):
    """The program has shown all that the model could follow."""


def _in_model(code):
    """For each `see`: the values, and the refusals that are allowed before it."""
    model, shown = Model(), []

    def see(*arrays):
        shown.append(([model.values[each.at] for each in arrays], model.refusals))
        model.refusals = set()

    names = {
        "wp": model,
        "kernels": model,
        "array": model.array,
        "indices": model.array,
        "weights": lambda seed, size: model.array(_data(seed, size)),
        "Pair": lambda x, y, k: types.SimpleNamespace(x=x, y=y, k=k),
        "table": Table,
        "at_pointer": lambda view: view.numpy(),
        "collect": lambda size: None,
    }
    with contextlib.suppress(Undefined):
        exec(code, {name: name for name in _KERNELS} | names | {"data": _data, "see": see, "see_gradients": see})
    return shown


def _at_pointer(view):
    """As a library that is given only the address."""
    block = (ctypes.c_double * view.size).from_address(view.ptr)
    block.owner = view
    return np.frombuffer(block)


def _in_treadle(code, expected, tally):
    bait = []

    def see(kind, *arrays):
        for number, (held, values) in enumerate(zip(arrays, expected.pop(0)[0], strict=True)):
            found, is_known = np.array(held.list()), ~np.isnan(values)  # A view would change what a tape saves.
            limit = 1e-7 * (1 + np.abs(values[is_known]).max(initial=0))
            assert (np.abs(found - values)[is_known] <= limit).all(), f"{kind} {number}:\n{found}\nand not\n{values}"
            tally.update({kind: int(np.count_nonzero(values[is_known])), "open": int((~is_known).sum())})
        if not expected:
            raise _EndError

    def collect(size):
        """Memory that was freed too soon is handed out again, and must then stay as it is."""
        gc.collect(1)
        bait.extend(wp.array(np.full(4 * size, 1e9)) for _ in range(3))

    def array(data, requires_grad=False, retain_grad=False):
        return wp.array(data, requires_grad=requires_grad, retain_grad=retain_grad)

    names = {
        "wp": wp,
        "kernels": kernels,
        "array": array,
        "indices": lambda values: wp.array(values, dtype=int),
        "weights": lambda seed, size: wp.array(_data(seed, size)),
        "Pair": kernels.Pair,
        "table": lambda pairs: wp.array(pairs, dtype=kernels.Pair),
        "at_pointer": _at_pointer,
        "collect": collect,
        "data": _data,
        "see": functools.partial(see, "values"),
        "see_gradients": functools.partial(see, "gradients"),
    } | _KERNELS
    try:
        exec(code, names)
    except _EndError:
        pass
    except RuntimeError as error:
        if not (allowed := [text for text in expected[0][1] if text in str(error)]):
            raise
        tally[f"refused: {allowed[0]}"] += 1
    finally:
        names.clear()
        kernels.GAIN = Model.GAIN
    assert all(set(each.list()) == {1e9} for each in bait), "freed memory was written"


def check_whole_program(seed):
    """Counts the values and gradients other than zero that were compared, and the refusals."""
    source, r, tally = Generator(seed).source, random.Random(seed), Counter()
    print(source)  # for the report of a failure
    code = compile(source, f"<program {seed}>", "exec")
    if expected := _in_model(code):
        with wp.ScopedDevice("cpu"), timings(lambda: r.choice(_COSTS)):
            _in_treadle(code, expected, tally)
    return tally
