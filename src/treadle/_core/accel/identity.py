"""Gives each grid, tree, mesh, texture and volume an id and a record. `library/geometry/records.py` describes both."""

import collections
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import treadle as wp
from treadle._core.library.geometry.records import ADDRESS_BITS, RECORD_SIZE, seal
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import handles
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.memory import Region
from treadle._core.types import layout, scalars

_RECORDS_PER_ALLOCATION = 128


class _Slot(NamedTuple):
    address: int
    generation: int


_free: dict[Device, collections.deque[_Slot]] = collections.defaultdict(collections.deque)


def _take_slot(device: Device) -> _Slot:
    while True:
        try:
            return _free[device].popleft()
        except IndexError:
            start, owner = device.allocate((_RECORDS_PER_ALLOCATION + 1) * RECORD_SIZE)
            start += -start % RECORD_SIZE
            if (start + _RECORDS_PER_ALLOCATION * RECORD_SIZE) >> ADDRESS_BITS:
                raise MemoryError(f"the addresses of device '{device}' are too large for geometry ids") from None
            # Never freed, not even at exit, because a kernel may look at a record with any id that there ever was.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
            _free[device].extend(_Slot(start + k * RECORD_SIZE, 0) for k in range(_RECORDS_PER_ALLOCATION))


def _release_slot(device: Device, slot: _Slot) -> None:
    if slot.generation + 1 < RECORD_SIZE:
        _free[device].append(_Slot(slot.address, slot.generation + 1))


def address(table: wp.array | None) -> int:
    return 0 if table is None else table._ptr or 0


@functools.cache
def _record_packer(kind: Any, *names: str) -> Callable[[dict[str, Any]], bytes]:
    offsets, codes, end = layout.field_offsets(kind), "=", 0
    in_order = sorted(names, key=offsets.__getitem__)
    for name in in_order:
        t, size = kind.fields[name], layout.size_of(kind.fields[name])
        codes += f"{offsets[name] - end}x" + (t._format_ if t in scalars.SCALAR_TYPES else f"{size}s")
        end = offsets[name] + size
    pack = struct.Struct(f"{codes}{layout.size_of(kind) - end}x").pack
    return lambda fields: pack(*map(fields.__getitem__, in_order))


def pack_record(kind: Any, **fields: Any) -> bytes:
    """The bytes of a record, several times quicker than through an instance. Fields that are left out are zero.

    Give a field that is not a scalar as its bytes.
    """
    return _record_packer(kind, *fields)(fields)


class Identified:
    """An object that kernels reach through its `id`. The id stays good while this, or a user of it, exists."""

    id: int
    device: Device
    _latest: tuple[bytes, Any] = (b"", None)
    _live = handles.live

    def _take_id(self, device: Device, kind: Any, during_capture: bool = False) -> None:
        """`during_capture` allows for a capture on the CPU."""
        if device.is_capturing and device.is_cpu and not during_capture:
            raise NotImplementedError(f"a wp.{kind.cls._owner_} cannot be made during a capture; make it before")
        slot = _take_slot(device)
        low_bits = slot.address | slot.generation
        self.device, self.id = device, seal(low_bits, kind, device.is_cpu) << ADDRESS_BITS | low_bits
        self._record = wp.array._over(Region(slot.address, (layout.size_of(kind),), (1,), None), wp.uint8, device)
        self._record._is_foreign = False
        device.clear_with(self._record, slot.address, RECORD_SIZE, functools.partial(_release_slot, device, slot))
        handles.add(self)

    def _publish(self, record: bytes) -> None:
        """Have kernels see this record, from this point of the device's work on."""
        if self.device.is_cpu and not (observers.active or recordings.active):
            ctypes.memmove(address(self._record), record, len(record))
        else:
            self._copy_in(record)

    def _copy_in(self, record: bytes) -> None:
        # Pinning takes the driver far longer than a small build takes, so it is kept for graphs.
        pinned = self.device.is_cuda and self.device.stream.is_capturing
        if record != self._latest[0] or pinned > self._latest[1].pinned:  # Most builds of a grid repeat the last one.
            staged = wp.empty(len(record), dtype=wp.uint8, device="cpu", pinned=pinned)
            ctypes.memmove(address(staged), record, len(record))
            self._latest = record, staged
        wp.copy(self._record, self._latest[1])

    def _tables(self) -> Iterable[wp.array | None]:
        """The arrays that the record points to."""
        raise NotImplementedError

    def reachable_arrays(self) -> Iterable[wp.array | None]:
        return [self._record, *self._tables()]

    def __reduce__(self) -> Any:
        raise TypeError(f"a wp.{type(self).__name__} cannot be copied or pickled; make another from the same arrays")

    def __del__(self) -> None:
        # A program may call this itself. At exit it runs when the globals of this module have been cleared.
        if vars(self).pop("_record", None) is not None:
            self._live.pop(self.id, None)
