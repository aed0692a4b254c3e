"""Gives each grid, tree, mesh, texture and volume an id and a record. `library/geometry/records.py` describes both."""

import collections
import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import treadle as wp
from treadle._core.library.geometry.records import ADDRESS_BITS, RECORD_SIZE, seal
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import handles, references
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.memory import Region
from treadle._core.types import layout, scalars

_RECORDS_PER_ALLOCATION = 128


class _Slot:
    """A record's memory on a GPU, which is cleared and used again when this is collected."""

    # The low bits of ids: the address of a record, plus how often it has been used.
    _free: ClassVar[dict[Device, collections.deque[int]]] = collections.defaultdict(collections.deque)

    def __init__(self, device: Device, kind: Any) -> None:
        free = self._free[device]
        while True:
            try:
                low_bits = free.popleft()
                break
            except IndexError:
                free.extend(_new_records(device))
        self.id = id = seal(low_bits, kind, False) << ADDRESS_BITS | low_bits
        self.address = low_bits & -RECORD_SIZE

        def release() -> None:
            live.pop(id, None)
            if (low_bits + 1) % RECORD_SIZE:  # No id is given out twice.
                free.append(low_bits + 1)

        live = handles.live
        device.clear_with(self, self.address, RECORD_SIZE, release)


class _HostSlot:
    """The same on the CPU, where finalisers and calls of `ctypes` would be most of the time to build a small mesh."""

    __slots__ = ("_low_bits", "address", "id", "memory")
    _low_bits: int
    address: int
    id: int
    memory: memoryview
    _free: ClassVar[collections.deque[tuple[int, memoryview]]] = collections.deque()
    # `__del__` may run when the globals of this module have been cleared.
    _is_exiting, _live, _zeros = staticmethod(sys.is_finalizing), handles.live, bytes(RECORD_SIZE)

    def __new__(cls, device: Device, kind: Any) -> Self:
        while True:
            try:
                low_bits, memory = cls._free.popleft()
                break
            except IndexError:
                records = ((at, (ctypes.c_char * RECORD_SIZE).from_address(at)) for at in _new_records(device))
                cls._free.extend([(at, memoryview(record).cast("B")) for at, record in records])
        id = seal(low_bits, kind, True) << ADDRESS_BITS | low_bits
        self = object.__new__(cls)
        self._low_bits, self.address, self.id, self.memory = low_bits, low_bits & -RECORD_SIZE, id, memory
        return self

    def __del__(self) -> None:
        if not self._is_exiting():  # Daemon threads and other finalisers may still launch.
            self.memory[:] = self._zeros
            self._live.pop(self.id, None)
            if (self._low_bits + 1) % RECORD_SIZE:
                self._free.append((self._low_bits + 1, self.memory))


def _new_records(device: Device) -> range:
    start, owner = device.allocate((_RECORDS_PER_ALLOCATION + 1) * RECORD_SIZE)
    start += -start % RECORD_SIZE
    if (start + _RECORDS_PER_ALLOCATION * RECORD_SIZE) >> ADDRESS_BITS:
        raise MemoryError(f"the addresses of device '{device}' are too large for geometry ids") from None
    # Never freed, not even at exit, because a kernel may look at a record with any id that there ever was.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return range(start, start + _RECORDS_PER_ALLOCATION * RECORD_SIZE, RECORD_SIZE)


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
    _slot: Any = None
    _has_record = False
    _live = handles.live

    def _take_id(self, device: Device, kind: Any, during_capture: bool = False) -> None:
        """`during_capture` allows for a capture on the CPU."""
        if recordings.active and device.is_cpu and device.is_capturing and not during_capture:
            raise NotImplementedError(f"a wp.{kind.cls._owner_} cannot be made during a capture; make it before")
        self._slot = slot = (_HostSlot if device.is_cpu else _Slot)(device, kind)
        self.device, self._kind, self.id = device, kind, slot.id
        handles.add(self)

    @functools.cached_property
    def _record(self) -> wp.array:
        """Only tapes, graphs and GPUs need it as an array."""
        region = Region(self._slot.address, (layout.size_of(self._kind),), (1,), None)
        record = wp.array._over(region, wp.uint8, self.device)
        record._is_foreign, record._referenced = False, self._referenced or {}
        vars(record)["_slot"], self._has_record = self._slot, True
        return record

    def _refer_to(self, arrays: references.Table) -> None:
        """Those whose descriptors the record holds. A tape updates their gradients in it."""
        self._referenced = arrays
        if self._has_record:
            self._record._referenced = arrays

    def _publish(self, record: bytes) -> None:
        """Have kernels see this record, from this point of the device's work on."""
        if self.device.is_cpu and not (observers.active or recordings.active):
            self._slot.memory[: len(record)] = record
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
        if self._has_record:
            self._has_record = False
            del self._record
        if self._slot is not None:
            self._slot = None
            self._live.pop(self.id, None)
