"""Collects the launches and compilations of a whole program, for `treadle profile`.

Code is instrumented as it is first made ready to run, so `active` is set before the program starts. Without a profile,
a launch pays nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

MOST_EVENTS = 1_000_000


class Tally:
    """The runs of one piece of code on one kind of launch. Times are in nanoseconds."""

    def __init__(
        self, name: str, threads: int = 0, width: int | None = None, explain: Callable[[], str] | None = None
    ) -> None:
        self.name, self.threads, self.width, self.explain = name, threads, width, explain
        self.runs = self.elapsed = 0
        self.work = 0  # of all cores together


class Event(NamedTuple):
    subject: Tally | str  # or the name of a kernel that is being compiled
    thread: int
    start: int
    elapsed: int


class _Nesting(threading.local):
    inner: int | None = None  # the processor time of the compilations within this thread's present one


class Profile:
    def __init__(self, keeps_events: bool) -> None:
        self.start = time.perf_counter_ns()
        self.tallies: list[Tally] = []
        self.compile_time = defaultdict[str, int](int)  # on the processor, of all threads
        self.compile_wait = 0  # on the clock, of the main thread
        self.events: list[Event] = []
        self._most_events = MOST_EVENTS * keeps_events
        self._nesting = _Nesting()

    def timed(self, run: Callable[[bytes], Any], tally: Tally, work_address: int) -> Callable[[bytes], Any]:
        """`work_address` is that of the pool's `Task`."""
        self.tallies.append(tally)
        work = ctypes.c_int64.from_address(work_address) if work_address else None

        def timed_run(block: bytes) -> Any:
            start = time.perf_counter_ns()
            result = run(block)
            elapsed = time.perf_counter_ns() - start
            tally.runs += 1
            tally.elapsed += elapsed
            tally.work += elapsed if work is None else max(work.value, elapsed)
            self._add_event(tally, start, elapsed)
            return result

        return timed_run

    @contextlib.contextmanager
    def compiling(self, kernel: str) -> Iterator[None]:
        """They nest, as when a thread that waits for one kernel compiles another meanwhile."""
        nesting, start, used = self._nesting, time.perf_counter_ns(), time.thread_time_ns()
        outer, nesting.inner = nesting.inner, 0
        try:
            yield
        finally:
            elapsed, used = time.perf_counter_ns() - start, time.thread_time_ns() - used
            self.compile_time[kernel] += used - nesting.inner
            nesting.inner = None if outer is None else outer + used
            if outer is None and threading.current_thread() is threading.main_thread():
                self.compile_wait += elapsed
            self._add_event(kernel, start, elapsed)

    def _add_event(self, subject: Tally | str, start: int, elapsed: int) -> None:
        if len(self.events) < self._most_events:
            self.events.append(Event(subject, threading.get_native_id(), start, elapsed))


active: Profile | None = None


@contextlib.contextmanager
def compiling(kernel: str) -> Iterator[None]:
    """Also a decorator."""
    with active.compiling(kernel) if active else contextlib.nullcontext():
        yield
