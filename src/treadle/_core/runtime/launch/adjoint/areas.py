"""Sets of bytes that work reads and writes, and whether two of them meet."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device, Span
from treadle._core.runtime.devices.memory import Shape

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array

Axes = tuple[tuple[int, int], ...]  # positive strides, from the least, each with its count

_MOST_AXES = 3  # With the run, that is all that a copy can have.
_MOST_WORK = 1000  # NumPy's measure; beyond it, two areas count as overlapping
_SPARSE = 4


class Area(NamedTuple):
    """A run of bytes that is repeated along each of `axes`, from the address `low` up to `high`. Never empty."""

    low: int
    high: int
    run: int
    axes: Axes = ()

    @classmethod
    def of(cls, ptr: int, shape: Shape, strides: Shape, element_size: int) -> Area:
        low, high, run, axes = _arranged(shape, strides, element_size)
        return tuple.__new__(cls, (ptr + low, ptr + high, run, axes))  # twice as quick

    @classmethod
    def of_array(cls, held: array) -> Area:
        return cls.of(held._ptr or 0, held.shape, held.strides, held._element_size)

    @classmethod
    def around(cls, areas: Iterable[Area]) -> Area:
        lows, highs, _, _ = zip(*areas, strict=True)
        return cls(min(lows), max(highs), max(highs) - min(lows))

    @property
    def size(self) -> int:
        return self.run * math.prod(count for _, count in self.axes)

    @property
    def is_sparse(self) -> bool:
        """Whether most of the bytes between its ends are not its own."""
        return bool(self.axes) and _SPARSE * self.size <= self.high - self.low

    @property
    def period(self) -> int:
        """A number by which its addresses leave few remainders, as a column of a table does. Zero if it has none."""
        return _period(self.run, self.axes) if self.axes else 0

    def remainders(self, period: int) -> tuple[int, int]:
        """The first remainder of its addresses, and how many follow. They may wrap around."""
        return self.low % period, self.run + sum(stride * (count - 1) for stride, count in self.axes if stride % period)

    def moved(self, shift: int) -> Area:
        low, high, run, axes = self
        return tuple.__new__(Area, (low + shift, high + shift, run, axes))

    def span(self, device: Device, owner: Any = None) -> Span:
        unit = math.gcd(8, self.low, self.run, *(stride for stride, _ in self.axes))
        strides, shape = zip(*self.axes[::-1], (unit, self.run // unit), strict=True)
        return Span(device, self.low, shape, strides, unit, owner)

    def overlaps(self, other: Area) -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        first, second = (self, other) if self.low <= other.low else (other, self)
        if second.low < first.low + first.run:
            return True
        for period in filter(None, (self.period, other.period)):
            (mine, count), (theirs, their_count) = self.remainders(period), other.remainders(period)
            if count <= (theirs - mine) % period <= period - their_count:
                return False
        # NumPy only does arithmetic on these views, so the memory may be a GPU's.
        own, others = (memory.host_view(area.span(CPU)) for area in (self, other))
        return np.may_share_memory(own, others, max_work=_MOST_WORK)  # type: ignore[arg-type]


EVERYWHERE = Area(0, 1 << 64, 1 << 64)


@functools.lru_cache(4096)
def _arranged(shape: Shape, strides: Shape, element_size: int) -> tuple[int, int, int, Axes]:
    run = element_size
    axes: list[tuple[int, int]] = []
    for stride, count in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if s and n > 1):
        if not axes and stride <= run:
            run += stride * (count - 1)
        elif axes and stride % axes[-1][0] == 0 and stride <= math.prod(axes[-1]):
            axes[-1] = axes[-1][0], axes[-1][1] + stride // axes[-1][0] * (count - 1)
        else:
            axes.append((stride, count))
    run += sum(stride * (count - 1) for stride, count in axes[:-_MOST_AXES])
    return *memory.byte_range(shape, strides, element_size), run, tuple(axes[-_MOST_AXES:])


@functools.lru_cache(4096)
def _period(run: int, axes: Axes) -> int:
    periods = [math.gcd(*(stride for stride, _ in axes[inner:])) for inner in range(len(axes))]
    share, period = min((Area(0, 0, run, axes).remainders(period)[1] / period, period) for period in periods)
    return period if _SPARSE * share <= 1 else 0


def neighbourhoods(areas: Iterable[Area]) -> list[list[Area]]:
    """Groups whose ranges of addresses are linked by overlaps. So each group lies in one allocation."""
    groups: list[list[Area]] = []
    end = 0
    for area in sorted(areas):
        if area.low >= end:
            groups.append([])
        groups[-1].append(area)
        end = max(end, area.high)
    return groups


def merged(areas: Iterable[Area]) -> tuple[Area, ...]:
    """Fewer areas with all the same bytes, and few more. Those of a stencil become one."""
    result: list[Area] = []
    for group in neighbourhoods(set(areas)):
        is_filled = len(group) > 1 and not any(area.is_sparse for area in group)
        result += [Area.around(group)] if is_filled else group
    return tuple(result)
