"""The contents that the launches on all tapes have read, and their saving before they are overwritten."""

from __future__ import annotations

import collections
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.launch.adjoint.areas import Area, neighbourhoods
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.tape.index import AreaIndex

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array
    from treadle._core.runtime.arrays.references import Table

    Holders = array | Sequence[array]  # the array that an area lies in, or those in which it may

_RECENT = 256
_MOST_DEAD = 256
_WORTH_WAITING = 1 << 18  # bytes; less is copied again sooner than a GPU can say whether it has changed


class Reader(Protocol):
    """A backward pass that is still to come."""

    def needs(self, name: str) -> bool: ...


class Version:
    """What an area holds from the time that a recorded launch reads it until it is overwritten.

    Only the launches that have read it keep it alive. If they were captured, each replay makes it anew.
    """

    __slots__ = (
        *("__weakref__", "area", "holders", "capture", "device"),
        *("is_interim", "is_lost", "reader", "snapshot", "spoiled_in", "uses"),
    )

    def __init__(self, area: Area, device: Device, holders: Holders, capture: Captured | None) -> None:
        self.area, self.device, self.holders, self.capture = area, device, holders, capture
        self.uses: tuple[tuple[Reader, str], ...] = ()  # the backward passes that may read it, and under what names
        self.snapshot: Snapshot | None = None
        self.is_lost = False  # overwritten, and not saved since no gradient seemed to need it
        self.is_interim = False  # What those two say holds only until the next replay.
        self.spoiled_in: Captured | None = None  # a capture, other than its own, that has overwritten it
        self.reader: object = None  # stands for the tape that read it last

    @property
    def arrays(self) -> Sequence[array]:
        return self.holders if isinstance(self.holders, Sequence) else (self.holders,)

    @property
    def is_needed(self) -> bool:
        return any(forecast.needs(name) for forecast, name in self.uses)


def _places(table: Table) -> set[bytes]:
    """The descriptors of its arrays, without their gradients."""
    return {descriptor[:8] + descriptor[16:] for descriptor in table}


class Captured:
    """What tapes have to do with one capture, and later with its graph."""

    def __init__(self) -> None:
        self.parts: weakref.WeakSet[Captured] = weakref.WeakSet([self])  # with those of the graphs in it
        self.unsaved: weakref.WeakSet[Version] = weakref.WeakSet()  # since the last branch or loop
        self.interim: weakref.WeakSet[Version] = weakref.WeakSet()  # to be looked at after the next replay
        # What its backward passes read of each version that is not its own, and the error if that is outdated.
        self.assumed: weakref.WeakKeyDictionary[Version, tuple[Snapshot | None, str]] = weakref.WeakKeyDictionary()
        self.has_backward = False
        # The tables of the arrays of structs that its recorded launches use, each with the arrays that it had then.
        self._tables: dict[int, tuple[Table, set[bytes]]] = {}
        self.has_new_arrays = False  # in any of them, at the last replay
        self.taped: set[Any] = set()  # what a tape has recorded: launches by their identity, copies by their areas

    def note_table(self, table: Table) -> None:
        if id(table) not in self._tables:
            self._tables[id(table)] = table, _places(table)

    def review_tables(self) -> None:
        """Its graph is about to run."""
        self.has_new_arrays = any(not known >= _places(table) for table, known in self._tables.values())

    def check_tables(self) -> None:
        if self.has_new_arrays:
            raise RuntimeError(
                "an array of structs has got other arrays since the tape was captured, so the graph does not save "
                "what their gradient needs. Capture the tape again, or launch a graph without one inside a tape"
            )

    @classmethod
    def of(cls, notes: dict[Any, Any]) -> Captured:
        return notes.get(cls) or notes.setdefault(cls, cls())

    @classmethod
    def now(cls, device: Device) -> Captured | None:
        recording = device.recording if recordings.active else None
        return None if recording is None else cls.of(recording.notes)


class _Reference(weakref.ref[Version]):
    """The versions of one area, which belong to different captures, form a chain."""

    __slots__ = ("area", "is_listed", "next")
    area: Area
    is_listed: bool
    next: _Reference | None


class Versions:
    """Those that are still in their place."""

    def __init__(self) -> None:
        self.count = 0  # of the areas that were ever added
        self._recent: collections.deque[Area] = collections.deque(maxlen=_RECENT)
        self._index = AreaIndex()
        self._by_area: dict[Area, _Reference] = {}
        self._latest: weakref.WeakValueDictionary[Area, Snapshot] = weakref.WeakValueDictionary()  # of lent memory
        self._lock = threading.Lock()
        self._on_death = self._bury  # one bound method for all references
        self._dead: collections.deque[_Reference] = collections.deque()

    def read(self, area: Area, device: Device, holders: Holders, capture: Captured | None) -> Version:
        reference = self._by_area.get(area)
        while reference is not None and ((version := reference()) is None or version.capture is not capture):
            reference = reference.next
        if reference is None or version is None:
            self._add(version := Version(area, device, holders, capture))
        if capture is not None:
            capture.unsaved.add(version)
        return version

    def _add(self, version: Version) -> None:
        reference = _Reference(version, self._on_death)
        reference.area = area = version.area
        with self._lock:
            known = self._by_area.get(area)
            reference.next, reference.is_listed = known, True
            if known is not None and known() is None:
                reference.next, known.is_listed = known.next, False
            self._by_area[area] = reference
            if known is None:
                self._index.add(area)
            self._recent.append(area)
            self.count += 1

    def _bury(self, reference: _Reference, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The garbage collector may call this in the middle of another change, so it never waits for the lock.

        The dead stay in the index for a while, since the next tape of a training loop reads the same areas.
        """
        self._dead.append(reference)
        if not is_finalizing() and len(self._dead) > _MOST_DEAD and self._lock.acquire(blocking=False):
            try:
                while self._dead:
                    if (dead := self._dead.pop()).is_listed:
                        self._remove(dead.area, None)
            finally:
                self._lock.release()

    def _remove(self, area: Area, version: Version | None) -> None:
        """That version of the area, or else one that is gone."""
        previous, reference = None, self._by_area.get(area)
        while reference is not None and reference() is not version:
            previous, reference = reference, reference.next
        if reference is None:
            return
        if previous is not None:
            previous.next = reference.next
        elif reference.next is not None:
            self._by_area[area] = reference.next
        else:
            del self._by_area[area]
            self._index.remove(area)

    def added_since(self, count: int) -> list[Area] | None:
        """None if they are too many to tell."""
        with self._lock:
            news = self.count - count
            return list(itertools.islice(reversed(self._recent), news)) if news <= _RECENT else None

    def within(self, areas: Iterable[Area]) -> list[Version]:
        found: dict[Version, None] = {}
        with self._lock:
            for area in areas:
                for other in self._index.find(area):
                    reference: _Reference | None = self._by_area[other]
                    while reference is not None:
                        if (version := reference()) is not None:
                            found[version] = None
                        reference = reference.next
        return list(found)

    def save(self, versions: Iterable[Version], now: Captured | None, stream: Any = None) -> None:
        """Work is about to overwrite them. `now` is the capture that takes it."""
        needed = []
        for version in versions:
            if version.capture is now or now is None:
                self._take(version, is_interim=version.capture is not now)
                version.is_lost = not version.is_needed
                needed += [version] * (not version.is_lost)
            else:  # It is not known which will run first. A replay is seen in its turn, but not what happens inside it.
                version.spoiled_in = now
        if needed:
            _take_snapshots(needed, stream, at_once=False)

    def lend(self, areas: Iterable[Area], now: Captured | None) -> None:
        """Code that no observer hears of may write these areas from now on."""
        changed = []
        for version in self.within(areas):
            if now is not None and version.capture is now:
                now.interim.add(version)
            elif now is None or version.device.is_cpu:
                self._take(version, is_interim=version.capture is not None)
                # Weights that every step reads are kept once.
                earlier, area = self._latest.get(version.area), version.area
                if earlier and (version.device.is_cpu or area.size >= _WORTH_WAITING) and earlier.matches():
                    version.snapshot = earlier
                else:
                    changed.append(version)
        _take_snapshots(changed, None, at_once=now is not None)
        self._latest.update({version.area: version.snapshot for version in changed if version.snapshot})

    def _take(self, version: Version, is_interim: bool) -> None:
        with self._lock:
            self._remove(version.area, version)
        if is_interim and version.capture is not None:
            version.is_interim = True
            version.capture.interim.add(version)

    def renew(self, capture: Captured) -> None:
        """Its graph has just run."""
        versions = [version for version in capture.interim if version.is_interim or version.snapshot is None]
        capture.interim.clear()
        for version in versions:
            if version.is_interim:
                version.snapshot, version.is_lost, version.is_interim = None, False, False
                self._add(version)
        lent = [version for version in versions if any(held._is_lent for held in version.arrays)]
        self.lend([version.area for version in lent], None)


def _take_snapshots(versions: Sequence[Version], stream: Any, at_once: bool) -> None:
    """Areas that fill the range which they share, as the columns of a table do, are copied together."""
    if len(versions) == 1 and stream is None:
        versions[0].snapshot = Snapshot(versions[0].area, versions[0].device, None, at_once)
        return
    devices = {version.area: version.device for version in versions}
    made = {}
    for group in neighbourhoods(devices):
        whole, device = Area.around(group), devices[group[0]]
        own_stream = stream if stream is not None and stream.device is device else None
        if group[1:] and whole.size <= 2 * sum(area.size for area in group):
            snapshot = Snapshot(whole, device, own_stream, at_once)
            made.update({area: snapshot.part(area) for area in group})
        else:
            made.update({area: Snapshot(area, device, own_stream, at_once) for area in group})
    for version in versions:
        version.snapshot = made[version.area]


versions = Versions()
