"""Makes launches from different Python threads take turns if their atomics may touch the same memory.

Most atomics take no lock, because a plan knows who else in its launch can reach an address. Nobody outside it may.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from treadle._core.cpu.launch.layouts import Layout
from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.cpu.pool import native

if TYPE_CHECKING:
    from treadle._core.passes.analysis.argument_use import ArgumentUse

T = TypeVar("T")
Ranges = Sequence[tuple[float, float]]

_SHORTEST_NAP, _LONGEST_NAP = 2e-5, 5e-3  # seconds

# In the order of arrival: a thread, a function that gives the ranges, and its argument. See `pool/turns.ll`.
_Claim = tuple[int, Callable[[Any], Ranges], Any]
_claims: dict[int, _Claim] = {}  # by `id`


def exclusive(cache: native.Cache, run: Callable[[Any], T], ranges_of: Callable[[Any], Ranges]) -> Callable[[Any], T]:
    """`run`, after those that came earlier. `ranges_of` gets the same argument, and only if two threads meet here."""
    return native.bind(cache, "turns", "run_in_turn", (run, ranges_of, _claims, _wait_for_turn))


def _wait_for_turn(claim: _Claim) -> None:
    thread, ranges_of, argument = claim
    earlier = list(itertools.takewhile(lambda other: other is not claim, _claims.copy().values()))
    # A part of a replay, or a signal handler, has its turn already. At exit, daemon threads stop where they are.
    if any(other[0] == thread for other in earlier) or sys.is_finalizing():
        return
    own, start = ranges_of(argument), time.perf_counter()
    for other in earlier:
        if any(low < end and begin < high for begin, end in other[1](other[2]) for low, high in own):
            while id(other) in _claims:
                time.sleep(min(_SHORTEST_NAP + (time.perf_counter() - start) / 16, _LONGEST_NAP))


def atomic_ranges(launches: Iterable[tuple[ArgumentUse, bytes]]) -> Ranges:
    ranges = set[tuple[float, float]]()
    for use, block in launches:
        if use.is_atomic_indirectly:
            return [(0, float("inf"))]
        for each in use.arrays:
            if each.is_atomic:
                address, shape, strides = each.locate(block, HEADER_BYTES)
                low, high = Layout(shape, strides, each.element_size).reach
                ranges.add((address + low, address + high))
    return list(ranges)


def _forget_other_threads() -> None:
    for key, (thread, _, _) in _claims.copy().items():
        if thread != threading.get_ident():
            del _claims[key]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_other_threads)
