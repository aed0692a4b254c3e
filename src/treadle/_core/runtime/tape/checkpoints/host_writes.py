"""Checksums of what the host writes through `.numpy()` and its kin, of which no observer hears."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.reachable import allocation

_SAMPLES = 1 << 10
_MOST_SUMMED = 1 << 20  # bytes of a computed array, which may be a whole history that each step shows


def _checksum(held: array, areas: Iterable[Area], may_sum: bool = True) -> int:
    """It has to be much quicker than a launch: a sum sees any one change, and a sample sees a new order."""
    parts = []
    for area in areas:
        words = memory.host_view(area.span(held.device))
        sample = words.flat[:: words.size // _SAMPLES | 1]
        parts.append((may_sum and int(words.sum(dtype=np.uint64)), zlib.crc32(sample.tobytes())))
    return hash(tuple(parts))


def _checksum_of_computed(held: array) -> int:
    area = Area.of_array(held)
    return _checksum(held, [area], may_sum=area.size <= _MOST_SUMMED)


class HostWrites:
    """In one run of a checkpoint's function, on the CPU.

    What launches have computed may differ between runs by rounding, so it counts only if the host has changed it.
    """

    def __init__(self, first: HostWrites | None = None) -> None:
        self._is_first = first is None
        # For the name of each array that is watched, from which step on. Only the first run decides that, because the
        # program may hold other views, or print other arrays, by the time of the second.
        self._watched: dict[Hashable, int] = {} if first is None else first._watched
        self.is_active = bool(self._watched)  # Until then, only an array that is lent needs `contents`.
        # By allocation.
        self._shown: set[int] = set()
        self._computed: set[int] = set()
        self._as_shown: dict[int, tuple[array, int]] = {}  # of computed arrays, each with its checksum

    def finish(self) -> None:
        self._shown, self._computed, self._as_shown = set(), set(), {}

    def note_allocation(self, made: array) -> None:
        self._shown.discard(key := allocation(made))
        self._computed.discard(key)

    def note_lending(self, lent: array) -> None:
        if lent.device.is_cpu:
            self.is_active = True
            self._shown.add(key := allocation(lent))
            if key in self._computed and key not in self._as_shown:
                self._as_shown[key] = lent, _checksum_of_computed(lent)

    def note_computing(self, held: array) -> None:
        self._computed.add(allocation(held))

    def changes(self) -> list[int]:
        """To computed arrays, since the last step."""
        shown, self._as_shown = self._as_shown, {}
        return [now for held, old in shown.values() if (now := _checksum_of_computed(held)) != old]

    def contents(self, held: array, name: Hashable, step: int, areas: Callable[[], Iterable[Area]]) -> int:
        """Of the areas of an array that a step reads, or 0 if the host cannot have put values there."""
        if (key := allocation(held)) in self._computed or not (held.size and held.device.is_cpu):
            return 0
        if self._is_first and (key in self._shown or held._is_lent):
            self.is_active = True
            self._watched.setdefault(name, step)
        return _checksum(held, areas()) if self._watched.get(name, step + 1) <= step else 0
