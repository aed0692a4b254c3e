"""Graphs without false dependencies: a node follows only those whose bytes it shares, if one of the two writes them.

A stream that captures has a set of nodes which its next one follows. That set is narrowed for one node at a time, and
then holds every leaf again. So all other work, also an event's or another library's, follows everything before it.
Such work shows as a set that is not the one left behind, and whatever comes later follows it too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from treadle._core.cuda.driver import plain_edges
from treadle._core.cuda.errors import CudaError
from treadle._core.runtime.cuda.streams import Stream
from treadle._core.runtime.devices.device import Span
from treadle._core.runtime.devices.memory import byte_range

ADD, REPLACE = 0, 1
_MOST_NODES, _MOST_RANGES = 512, 1024  # Then all is joined, which keeps the time of a capture linear.


def update_dependencies(stream: Stream, nodes: Sequence[Any], how: int) -> None:
    cu, count = stream.device.cu, len(nodes)
    cu.cuStreamUpdateCaptureDependencies(stream.cuda_stream, list(nodes), *plain_edges(count), count, how)


def _dependencies(stream: Stream) -> list[Any]:
    return list(stream.device.cu.cuStreamGetCaptureInfo(stream.cuda_stream)[3] or ())


class _Range:
    """Of bytes. A set of nodes is an integer, with a bit for each."""

    def __init__(self) -> None:
        self.readers = self.writers = 0
        self.overlapping = [self]


class Dependencies:
    """Of the work of one stream, since the last that was not seen here."""

    def __init__(self) -> None:
        self._restart()

    def _restart(self) -> None:
        self._nodes: list[Any] = []
        self._ancestors: list[int] = []  # of each node, with itself
        self._ranges: dict[tuple[int, int], _Range] = {}
        self._leaves = self._roots = self._writers = self._readers_of_all = 0

    @contextlib.contextmanager
    def adding(self, stream: Stream, reads: Iterable[Span], writes: Iterable[Span], reads_all: bool) -> Iterator[None]:
        """Around the calls that give the stream one node, or a chain of them."""
        before = _dependencies(stream)
        is_full = len(self._nodes) >= _MOST_NODES or len(self._ranges) >= _MOST_RANGES
        if is_full or set(map(int, before)) != set(map(int, self._latest(self._leaves)[0])):
            self._restart()
        read, written = [self._range(span) for span in reads], [self._range(span) for span in writes]
        parents, ancestors = self._latest(self._needed(read, written, reads_all))
        others = self._latest(self._leaves & ~ancestors)[0]
        if others:
            update_dependencies(stream, parents, REPLACE)
        try:
            yield
        except BaseException:
            with contextlib.suppress(CudaError):  # The capture may have failed too.
                update_dependencies(stream, before, ADD)
            self._restart()
            raise
        after = _dependencies(stream)
        if others:
            update_dependencies(stream, others, ADD)
        if len(after) != 1 or int(after[0]) in map(int, (*before, *parents)):
            return self._restart()
        own = 1 << len(self._nodes)
        if before and not self._nodes:
            self._roots = own  # It stands for the work that was not seen.
        self._nodes.append(after[0])
        self._ancestors.append(ancestors | own)
        self._leaves = self._leaves & ~ancestors | own
        self._readers_of_all |= own * reads_all
        self._writers |= own * bool(written)
        for each in read:
            each.readers |= own
        for each in written:
            each.writers |= own

    def _needed(self, read: Sequence[_Range], written: Sequence[_Range], reads_all: bool) -> int:
        needed = self._roots | self._writers * reads_all | self._readers_of_all * bool(written)
        for other in (other for each in read for other in each.overlapping):
            needed |= other.writers
        for other in (other for each in written for other in each.overlapping):
            needed |= other.writers | other.readers
        return needed

    def _latest(self, nodes: int) -> tuple[list[Any], int]:
        """Those that no other of them follows, and all the ancestors of those."""
        latest, ancestors = [], 0
        while nodes & ~ancestors:
            last = (nodes & ~ancestors).bit_length() - 1
            latest.append(self._nodes[last])
            ancestors |= self._ancestors[last]
        return latest, ancestors

    def _range(self, span: Span) -> _Range:
        low, high = (span.ptr + end for end in byte_range(span.shape, span.strides, span.element_size))
        if (low, high) not in self._ranges:
            new = _Range()
            for (start, end), other in self._ranges.items():
                if start < high and low < end:
                    new.overlapping.append(other)
                    other.overlapping.append(new)
            self._ranges[low, high] = new
        return self._ranges[low, high]
