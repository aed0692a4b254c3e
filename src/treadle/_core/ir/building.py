"""`with build_lock:` goes around all compiling, because the compiler's caches are not made for several threads.

It also sets Python up for the passes' deep recursion. Launches that have been made before never take it.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from treadle._core.collector import collector_paused

_DEEPEST = 20_000  # Python frames; a long sum, a chain of `elif` or a run of early returns is a deep tree
_RESERVED_WORDS = 1 << 15

_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_room_for_frames(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that recurses deeply, and goes up and down all the time.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one at each call that crosses the end of a chunk. That
    took a tenth of a build. For a frame that asks for just over a power of two, it maps twice that, and callees get
    the rest.
    """

    def roomy(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_RESERVED_WORDS)
    return functools.wraps(function)(roomy)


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
