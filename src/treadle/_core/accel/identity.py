"""Gives each grid, tree, mesh, texture and volume an id and a record. `library/geometry/records.py` describes both."""

import collections
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable
from typing import Any

import treadle as wp
from treadle._core.library.geometry.records import ADDRESS_BITS, RECORD_SIZE, seal
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import handles, references
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.memory import Region
from treadle._core.types import layout, scalars

_RECORDS_PER_ALLOCATION = 128


# The low bits of ids: the address of a record, plus how often it has been used.
_free: dict[Device, collections.deque[int]] = collections.defaultdict(collections.deque)


def _add_slots(device: Device) -> None:
    start, owner = device.allocate((_RECORDS_PER_ALLOCATION + 1) * RECORD_SIZE)
    start += -start % RECORD_SIZE
    if (start + _RECORDS_PER_ALLOCATION * RECORD_SIZE) >> ADDRESS_BITS:
        raise MemoryError(f"the addresses of device '{device}' are too large for geometry ids") from None
    # Never freed, not even at exit, because a kernel may look at a record with any id that there ever was.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _free[device].extend(range(start, start + _RECORDS_PER_ALLOCATION * RECORD_SIZE, RECORD_SIZE))


class _Slot:
    """A record's memory, which is cleared and used again when this is collected."""

    def __init__(self, device: Device) -> None:
        free = _free[device]
        while True:
            try:
                self.low_bits = low_bits = free.popleft()
                break
            except IndexError:
                _add_slots(device)
        self.address = low_bits & -RECORD_SIZE
        following = [low_bits + 1] if (low_bits + 1) % RECORD_SIZE else []  # No id is given out twice.
        device.clear_with(self, self.address, RECORD_SIZE, functools.partial(free.extend, following))


def address(table: wp.array | None) -> int:
    return 0 if table is None else table._ptr or 0


@functools.cache
def record_packer(kind: Any, *names: str) -> Callable[..., bytes]:
    """As `pack_record`, for the values of these fields, which must be in the record's order."""
    offsets, codes, end = layout.field_offsets(kind), "=", 0
    for name in names:
        t, size = kind.fields[name], layout.size_of(kind.fields[name])
        codes += f"{offsets[name] - end}x" + (t._format_ if t in scalars.SCALAR_TYPES else f"{size}s")
        end = offsets[name] + size
    return struct.Struct(f"{codes}{layout.size_of(kind) - end}x").pack


def pack_record(kind: Any, **fields: Any) -> bytes:
    """The bytes of a record, several times quicker than through an instance. Fields that are left out are zero.

    Give a field that is not a scalar as its bytes.
    """
    names = [name for name in kind.fields if name in fields]
    return record_packer(kind, *names)(*map(fields.__getitem__, names))


class Identified:
    """An object that kernels reach through its `id`. The id stays good while this, or a user of it, exists."""

    id: int
    device: Device
    _latest: tuple[bytes, Any] = (b"", None)
    _referenced: references.Table | None = None
    _live = handles.live

    def _take_id(self, device: Device, kind: Any, during_capture: bool = False) -> None:
        """`during_capture` allows for a capture on the CPU."""
        if device.is_cpu and device.is_capturing and not during_capture:
            raise NotImplementedError(f"a wp.{kind.cls._owner_} cannot be made during a capture; make it before")
        self._slot = slot = _Slot(device)
        self.device, self._kind = device, kind
        self.id = seal(slot.low_bits, kind, device.is_cpu) << ADDRESS_BITS | slot.low_bits
        handles.add(self)

    @functools.cached_property
    def _record(self) -> wp.array:
        """Only tapes, graphs and GPUs need it as an array."""
        region = Region(self._slot.address, (layout.size_of(self._kind),), (1,), None)
        record = wp.array._over(region, wp.uint8, self.device)
        record._is_foreign, record._referenced = False, self._referenced or {}
        vars(record)["_slot"] = self._slot
        return record

    def _refer_to(self, arrays: references.Table) -> None:
        """Those whose descriptors the record holds. A tape updates their gradients in it."""
        self._referenced = arrays
        if "_record" in vars(self):
            self._record._referenced = arrays

    def _publish(self, record: bytes) -> None:
        """Have kernels see this record, from this point of the device's work on."""
        if self.device.is_cpu and not (observers.active or recordings.active):
            ctypes.memmove(self._slot.address, record, len(record))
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
        vars(self).pop("_record", None)
        if vars(self).pop("_slot", None) is not None:
            self._live.pop(self.id, None)
