"""Products that are asked for again and again, as by an iterative solver, run as a graph.

A sweep spends far longer in Python than a small launch takes. But for tangents of the same arrays it always asks for
the same work, so that can be captured.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.tape.forward.shadows import Shadows, copy_of
from treadle._core.runtime.tape.forward.steps import Steps
from treadle._core.runtime.tape.forward.tangents import TangentSweep
from treadle._core.runtime.tape.versions import Captured

_CALLS_BEFORE_CAPTURE = 3  # They cost about as much as the capture.
_MOST_REPLAYS = 3  # A caller often holds the last result while it asks for the next.
_MOST_BYTES = 64 << 20  # of gradients and of all that the steps write. A graph keeps its memory between calls.
_SEED_BYTES_PER_STEP = 256 << 10  # Copying this much takes about as long as a step's Python.

Seeds = Mapping[array, array]
"""By gradient."""


class Swept(NamedTuple):
    sweep: TangentSweep
    results: Sequence[Shadows]


class _Replay:
    def __init__(self, key: Hashable, sweeps: Callable[..., Swept], steps: Steps, seeds: Sequence[Seeds]) -> None:
        """It will read its seeds from these arrays."""
        self.key, self._seeds = key, _values(seeds)
        CPU.begin_capture(None, False, 0)
        try:
            self._swept = sweeps(steps, *seeds)
        finally:
            self._graph, recording = CPU.end_capture(None)
        self._sources = [(version, used) for version, (used, _) in Captured.of(recording.notes).assumed.items()]
        self._borrower: Callable[[], object] = lambda: None

    @property
    def is_current(self) -> bool:
        """Whether the values that it reads are still where they were."""
        return all(version.snapshot is used and not version.is_lost for version, used in self._sources)

    @property
    def is_free(self) -> bool:
        """Whether nothing shows its last results any more."""
        return self._borrower() is None

    def run(self, seeds: Sequence[Seeds]) -> Swept:
        for own, given in zip(self._seeds, _values(seeds), strict=True):
            if own._ptr != given._ptr:
                copying.transfer(own, given)
        self._graph.launch()
        loan = _Loan()
        self._borrower = weakref.ref(loan)
        return Swept(self._swept.sweep, [shadows.on_loan(loan) for shadows in self._swept.results])


class _Loan:
    """It lives for as long as anything shows the results of one run."""


class Replays:
    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._calls = collections.Counter[Hashable]()
        self._replays: list[_Replay] = []  # the latest last

    def run(self, sweeps: Callable[..., Swept], *seeds: Seeds) -> Swept:
        """As `sweeps(steps, *seeds)`."""
        # Small seeds are copied for a graph. Large ones are read where they lie, so it serves only for those arrays.
        given = _values(seeds)
        large = dict.fromkeys(seed for seed in given if _bytes([seed]) > _SEED_BYTES_PER_STEP * len(self.steps.all))
        key = sweeps, *map(_places, seeds), _places(large)
        if not all(replay.is_current for replay in self._replays):
            self._replays.clear()
            self._calls.clear()
        if replay := next((each for each in self._replays if each.key == key and each.is_free), None):
            return replay.run(seeds)
        self._calls[key] += 1
        if self._calls[key] <= _CALLS_BEFORE_CAPTURE or not self._can_capture(given):
            return sweeps(self.steps, *seeds)
        del self._calls[key], self._replays[: 1 - _MOST_REPLAYS]
        own = [{held: seed if seed in large else copy_of(held) for held, seed in each.items()} for each in seeds]
        self._replays.append(replay := _Replay(key, sweeps, self.steps, own))
        return replay.run(seeds)

    def _can_capture(self, seeds: Sequence[array]) -> bool:
        """A captured tape's values move with each replay, and tangents behind pointers need a table from the host."""
        steps = self.steps
        if steps.indirect or any(step.inputs.capture or not step.inputs.device.is_cpu for step in steps.launches):
            return False
        written = sum(area.size for step in steps.launches for area in step.traffic.written)
        is_on_cpu = all(held.device.is_cpu for held in (*steps.gradients, *seeds))
        return is_on_cpu and _bytes(steps.gradients) + written <= _MOST_BYTES


def _values(seeds: Sequence[Seeds]) -> list[array]:
    return [seed for each in seeds for seed in each.values()]


def _places(arrays: Iterable[array]) -> Hashable:
    return tuple((held._ptr, held.dtype, held.shape, held.strides) for held in arrays)


def _bytes(arrays: Sequence[array]) -> int:
    return sum(held.size * held._element_size for held in arrays)
