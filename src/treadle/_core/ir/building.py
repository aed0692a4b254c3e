"""`with build_lock:` goes around all compiling, because the compiler's caches are not made for several threads.

It also sets Python up for the passes' deep recursion. Launches that have been made before never take it.
"""

from __future__ import annotations

import os
import sys
import threading

from treadle._core.collector import collector_paused

_DEEPEST = 20_000  # Python frames; a long sum, a chain of `elif` or a run of early returns is a deep tree


class _BuildLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self.hold_during_forks()

    def hold_during_forks(self) -> None:
        """A child must not inherit a build from a thread that it does not have.

        Whoever does the same for a lock that builds take calls this afterwards, since the latest hook runs first.
        """
        if hasattr(os, "register_at_fork"):
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._limit, self._pause = sys.getrecursionlimit(), collector_paused()
            self._pause.__enter__()
            sys.setrecursionlimit(self._limit + _DEEPEST)

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                sys.setrecursionlimit(self._limit)
                self._pause.__exit__(None, None, None)
        finally:
            self._lock.release()


build_lock = _BuildLock()
