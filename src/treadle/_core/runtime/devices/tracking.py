"""Memory tracking: which arrays were allocated, where in the program, and which of them are still alive."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TextIO

from treadle._core.errors import ArgumentValueError
from treadle._core.settings.scopes import global_values

_ORDERS = {"size": "largest first", "chronological": "oldest first"}


class _Allocation(NamedTuple):
    size: int
    place: str  # A device, or "pinned".
    label: str


class _Tally:
    count = size = 0

    def add(self, size: int, sign: int = 1) -> None:
        self.count += sign
        self.size += sign * size

    def __str__(self) -> str:
        return f"{self.count} ({describe_bytes(self.size)})"


def describe_bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.2f} {' KMG'[power]}iB" if power else f"{size} B"


class _Ledger:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may free an array in the middle of any method.
        self._numbers = itertools.count()
        self._live: dict[int, _Allocation] = {}
        self._total: dict[str, _Tally] = defaultdict(_Tally)
        self._current: dict[str, _Tally] = defaultdict(_Tally)
        self._peak: dict[str, int] = defaultdict(int)
        self._by_scope: dict[tuple[str, str], _Tally] = defaultdict(_Tally)

    def add(self, owner: object, allocation: _Allocation, scope: str) -> None:
        size, place, _ = allocation
        with self._lock:
            number = next(self._numbers)
            self._live[number] = allocation
            for tally in (self._total[place], self._current[place], self._by_scope[scope, place]):
                tally.add(size)
            self._peak[place] = max(self._peak[place], self._current[place].size)
        weakref.finalize(owner, self._remove, number).atexit = False

    def _remove(self, number: int) -> None:
        with self._lock:
            size, place, _ = self._live.pop(number)
            self._current[place].add(size, -1)

    def report(self, sort: str, max_items: int) -> str:
        if sort not in _ORDERS:
            raise ArgumentValueError(f"sort must be {' or '.join(map(repr, _ORDERS))}, got {sort!r}")
        with self._lock:
            live, places = list(self._live.copy().values()), sorted(self._total)
            sections = {
                "Total allocations": [f"{place}: {self._total[place]}" for place in places],
                "Peak usage": [f"{place}: {describe_bytes(self._peak[place])}" for place in places],
                "Live allocations": [f"{place}: {self._current[place]}" for place in places],
                "By scope": [
                    f"{scope}, {place}: {self._by_scope[scope, place]}" for scope, place in sorted(self._by_scope)
                ],
            }
        if sort == "size":
            live.sort(key=lambda allocation: -allocation.size)
        for place in places:
            lines = [f"{describe_bytes(each.size)} : {each.label}" for each in live if each.place == place]
            hidden = len(lines[max(max_items, 0) :])
            sections[f"Live on {place}, {_ORDERS[sort]}"] = lines[: len(lines) - hidden] + [f"and {hidden} more"] * (
                hidden > 0
            )
        parts = (
            f"  {title}:\n" + "".join(f"    {line}\n" for line in lines or ["none"])
            for title, lines in sections.items()
        )
        return "Allocation Tracking Report\n" + "".join(parts)


_ledger = _Ledger()
_trackers: list[ScopedMemoryTracker] = []  # Those that have been entered, on any thread.
# Each is told `after_allocation(array)` of new memory, and `after_data(array)` of an array that was made from data.
listeners: list[Any] = []


def is_on() -> bool:
    return bool(_trackers) or global_values["track_memory"]


def note(owner: object, size: int, place: str, what: str) -> None:
    """Record memory that is freed when `owner` is collected."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("treadle."):
        entry, frame = frame.f_code.co_qualname, frame.f_back
    caller = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} : {frame.f_code.co_name}()"
    scope = "/".join(tracker.name for tracker in _trackers[:] if tracker.thread == threading.get_ident())
    label = f"{what} : {caller} : {entry.removesuffix('.__init__')}"
    _ledger.add(owner, _Allocation(size, place, label), scope or "(no scope)")


def print_memory_report(file: TextIO | None = None, sort: str = "size", max_items: int = 10) -> None:
    """Print what has been tracked. `sort` is "size" or "chronological", and `max_items` is for each device."""
    report = _ledger.report(sort, max_items)
    if not is_on():
        raise RuntimeError("memory is not being tracked; set wp.config.track_memory, or use a wp.ScopedMemoryTracker")
    print(report, end="", file=file)


class ScopedMemoryTracker:
    """Tracks the allocations of all threads inside a `with` block, and with `print`, reports them at its end.

    Nested trackers share their records, and their names group the allocations of their own thread. `report_func` gets
    the text of each report in place of a file.
    """

    def __init__(
        self,
        name: str = "root",
        active: bool = True,
        print: bool = True,
        report_func: Callable[[str], None] | None = None,
    ) -> None:
        self.name, self.active, self.print, self.report_func = str(name), active, print, report_func
        self.thread: int | None = None

    def __enter__(self) -> Self:
        if self.active:
            if not is_on():
                self.clear()
            self.thread = threading.get_ident()
            _trackers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self in _trackers:
            _trackers.remove(self)
            if self.print:
                self.report()

    def report(self, file: TextIO | None = None, sort: str = "size", max_items: int = 10) -> None:
        """As `print_memory_report`. It also works after the block."""
        (self.report_func or (file or sys.stdout).write)(_ledger.report(sort, max_items))

    def clear(self) -> None:
        """Forget all that has been tracked."""
        global _ledger
        _ledger = _Ledger()
