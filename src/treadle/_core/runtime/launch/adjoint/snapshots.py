"""Copies of areas of memory."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import treadle as wp
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory, tracking
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device, Span
from treadle._core.runtime.launch.adjoint.areas import Area

_SMALL = 256  # bytes between the ends of an area, which are not worth packing
_CHUNK = 1 << 16  # bytes that are compared while they are in the cache


class Snapshot:
    """The bytes of an area. They lie `shift` bytes from the originals, or if that is None, they are packed."""

    shift: int | None = None

    def __init__(self, area: Area, device: Device, stream: Any = None, at_once: bool = False) -> None:
        """`at_once` takes it now, on the CPU, even during a capture."""
        self.area, self.device = area, device
        low, high, _, axes = area
        is_packed = axes and high - low > _SMALL and area.is_sparse
        padding, size = (0, area.size) if is_packed else (low % memory.ALIGNMENT, high - low)
        ptr, owner = device.allocate(padding + size)
        if tracking.is_on():
            tracking.note(owner, padding + size, device.alias, "values that a tape saved")
        if is_packed:
            original = area.span(device)
            strides = memory.contiguous_strides(original.shape, original.element_size)
            self._copy = original._replace(ptr=ptr, strides=strides, owner=owner)
        else:
            self.shift = ptr + padding - low
            original = Span(device, low, (size,), (1,), 1, None)
            self._copy = Span(device, ptr + padding, (size,), (1,), 1, owner)
        if at_once:
            memory.host_view(self._copy)[...] = memory.host_view(original)
        else:
            device.copy(self._copy, original, stream)

    @property
    def owner(self) -> Any:
        """Of its memory, which its parts share."""
        return self._copy.owner

    @property
    def size(self) -> int:
        """Of that memory, in bytes."""
        return math.prod(self._copy.shape) * self._copy.element_size

    def part(self, area: Area) -> Snapshot:
        """Of one that is not packed."""
        part = copy.copy(self)
        part.area = area
        return part

    def span(self) -> Span:
        """With the shape of the area's own."""
        if self.shift is None:
            return self._copy
        return self.area.span(self.device, self._copy.owner)._replace(ptr=self.area.low + self.shift)

    def restore(self) -> None:
        self.device.copy(self.area.span(self.device), self.span())

    def matches(self, other: Snapshot | None = None) -> bool:
        """Whether another snapshot of the area, or else the area itself, holds the same now. It waits for a GPU."""
        mine, theirs = self.span(), self.area.span(self.device) if other is None else other.span()
        if not self.device.is_cpu:
            return _match_on_gpu(mine, theirs)
        if self.area.axes:
            return np.array_equal(memory.host_view(mine), memory.host_view(theirs))
        sizes = ((at, min(_CHUNK, self.area.run - at)) for at in range(0, self.area.run, _CHUNK))
        return all(ctypes.string_at(mine.ptr + at, n) == ctypes.string_at(theirs.ptr + at, n) for at, n in sizes)


WORDS = {1: wp.uint8, 2: wp.uint16, 4: wp.uint32, 8: wp.uint64}


@wp.kernel(enable_backward=False)
def _compare(a: wp.array4d[Any], b: wp.array4d[Any], differs: wp.array[int]) -> None:
    i, j, k, n = wp.tid()
    if a[i, j, k, n] != b[i, j, k, n]:
        differs[0] = 1


def as_words(span: Span, size: int) -> array:
    """Of an area or its snapshot: a four-dimensional array of unsigned integers, which may be smaller than its own."""
    shape = (1, 1, 1, *span.shape[:-1], span.shape[-1] * span.element_size // size)[-4:]
    strides = (0, 0, 0, *span.strides[:-1], size)[-4:]
    return array._over(
        memory.Region(span.ptr, memory.check_shape(shape), strides, span.owner), WORDS[size], span.device
    )


def _match_on_gpu(*spans: Span) -> bool:
    device, _, shape, _, size, _ = spans[0]
    if max(shape) > memory.MAX_EXTENT:
        return False
    views = [as_words(span, size) for span in spans]
    differs = wp.zeros(1, dtype=int, device=device)
    wp.launch(_compare, views[0].shape, [*views, differs], device=device, record_tape=False)
    return not differs.list()[0]


def is_zero(area: Area, device: Device) -> bool:
    """It waits for a GPU."""
    span = area.span(device)
    if device.is_cpu:
        return not memory.host_view(span).any()
    data = np.empty(span.shape, f"u{span.element_size}")
    device.copy(Span(CPU, memory.address_of(data), data.shape, data.strides, data.itemsize, data), span)
    device.synchronize()
    return not data.any()


class Scratch:
    """Room in which the backward pass of a launch lays snapshots out as their arrays are. The next one uses it again.

    A column of a table spans nearly all of it, so room of its own for each launch would grow with the square of their
    number.
    """

    def __init__(self) -> None:
        self._rooms: dict[tuple[Device, int], tuple[int, Any, int]] = {}
        self._taken = 0

    def clear(self) -> None:
        self._taken = 0

    def release(self) -> None:
        self._rooms.clear()

    def lay_out(
        self, whole: Area, parts: Sequence[Area], snapshots: Mapping[Area, Snapshot], device: Device
    ) -> tuple[int, Any]:
        """A stand-in for `whole`, with each part from its snapshot if there is one: its shift, and its owner."""
        key, size = (device, self._taken), memory.ALIGNMENT + whole.high - whole.low
        self._taken += 1
        if (room := self._rooms.get(key)) is None or room[2] < size:
            size = max(size, 2 * room[2]) if room else size
            room = self._rooms[key] = *device.allocate(size), size
        shift = room[0] + whole.low % memory.ALIGNMENT - whole.low
        for part in parts:
            source = snapshots[part].span() if part in snapshots else part.span(device)
            device.copy(part.moved(shift).span(device, room[1]), source)
        return shift, room[1]


@contextmanager
def turned_back(snapshots: Sequence[Snapshot], written: Sequence[Area], device: Device) -> Iterator[None]:
    """Give memory its old contents for a moment. What it and the `written` areas hold now is put back afterwards."""
    present = [Snapshot(area, device) for area in {*written, *(snapshot.area for snapshot in snapshots)}]
    try:
        for snapshot in snapshots:
            snapshot.restore()
        yield
    finally:
        for snapshot in present:
            snapshot.restore()
