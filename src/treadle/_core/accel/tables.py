"""The tables of a tree, in one allocation. Each becomes an array on first use, which a small tree may never need."""

from collections.abc import Mapping
from typing import NamedTuple

import treadle as wp
from treadle._core.accel.tasks import Task, Visit
from treadle._core.library.geometry.nodes import Node
from treadle._core.library.geometry.sides import Dipole
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.runtime.devices import memory, tracking
from treadle._core.runtime.devices.device import Device
from treadle._core.types import layout

# `TreeRecord` describes these, and `tasks.py` the last two.
_ELEMENTS = {
    "nodes": Node,
    "links": wp.int32,
    "boxes": Node,
    "triangles": Triangle,
    "groups": wp.int32,
    "first_items": wp.int32,
    "dipoles": Dipole,
    "tasks": Task,
    "visits": Visit,
}
_SIZES = {name: layout.size_of(element) for name, element in _ELEMENTS.items()}


class Arrangement(NamedTuple):
    lengths: Mapping[str, int]  # of each table, which may be zero
    offsets: Mapping[str, int]  # of those that are not empty
    size: int


def arranged(lengths: Mapping[str, int]) -> Arrangement:
    offsets, size = {}, 0
    for name, length in lengths.items():
        if length:
            offsets[name] = size
            size += (length * _SIZES[name] + memory.ALIGNMENT - 1) & -memory.ALIGNMENT
    return Arrangement(lengths, offsets, size)


class Tables:
    """Each table is an attribute, and starts out undefined."""

    def __init__(self, device: Device, arrangement: Arrangement) -> None:
        self.lengths, self.offsets, size = arrangement
        slack = 15 * bool(size and device.custom_allocator)  # Kernels count on 16 bytes, and it promises nothing.
        start, self._owner = device.allocate_array(size + slack)
        self.start, self._device = start + -start % 16, device
        if tracking.is_on():
            tracking.note(self._owner, size, device.alias, f"tree[{self.lengths['links']}]")

    def __getattr__(self, name: str) -> wp.array:
        if name not in _ELEMENTS:
            raise AttributeError(name)
        address = self.start + self.offsets[name] if name in self.offsets else 0
        region = memory.Region(address, (self.lengths[name],), (_SIZES[name],), self._owner)
        table = wp.array._over(region, _ELEMENTS[name], self._device)
        table._is_foreign = False
        return vars(self).setdefault(name, table)
