"""Free lists for small blocks of the pool, which spare a temporary array nearly all its calls of the driver.

A freed block may still be in use on any stream. So blocks gather, and one wait of the shared stream for all others
makes a batch of them ready for it. Those that are left when the next batch comes go back to the pool.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.releases import Releases

_T = TypeVar("_T")
LARGEST = 64 << 10  # bytes
LEAST_BATCH, MOST_BATCH = 32, 64  # blocks


class FreeLists:
    """Any thread may use them, and a collection may do so at any point."""

    def __init__(self, releases: Releases) -> None:
        self._releases = releases
        self._freed: collections.deque[tuple[int, int]] = collections.deque()  # addresses and sizes
        self._ready: dict[int, collections.deque[int]] = {}  # by size

    @property
    def kept_bytes(self) -> int:
        ready = sum(size * len(addresses) for size, addresses in self._ready.items())
        return ready + sum(size for _, size in self._freed.copy())

    def give(self, address: int, size: int) -> None:
        if len(self._freed) < MOST_BATCH:
            self._freed.append((address, size))
        elif not sys.is_finalizing():
            self._releases.collected((self._releases.return_to_pool, (address,)))

    def take(self, size: int) -> int | None:
        """For the shared stream, which must be the current one."""
        if len(self._freed) >= LEAST_BATCH and not self._ready.get(size):
            self._releases.outside_captures(self._next_batch)
        try:
            return self._ready[size].popleft()
        except (KeyError, IndexError):
            return None

    def _next_batch(self) -> None:
        self._return_ready()
        batch, ready = list(_drain(self._freed)), dict[int, collections.deque[int]]()
        self._releases.device.stream.wait_stream(self._releases.after_all_work())
        for address, size in batch:
            ready.setdefault(size, collections.deque()).append(address)
        self._ready = ready

    def _return_ready(self) -> None:
        for addresses in self._ready.values():
            for address in _drain(addresses):
                self._releases.return_to_pool(address)

    def return_all(self) -> None:
        """Outside captures."""
        self._return_ready()
        for address, _ in _drain(self._freed):
            self._releases.return_to_pool(address)


def _drain(items: collections.deque[_T]) -> Iterator[_T]:
    with contextlib.suppress(IndexError):
        while True:
            yield items.popleft()
