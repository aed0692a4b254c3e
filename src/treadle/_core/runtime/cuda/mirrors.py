"""Copies of pageable host memory in the branches and loops of a graph, where CUDA allows only pinned memory.

The body copies from and to a *mirror* on the device. The graph fills that ahead of the outermost branch or loop, and
afterwards copies back what the body may have written.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.streams import Stream


@dataclass
class _Mirror:
    start: int
    end: int
    address: int
    owner: Any
    is_written: bool = False


class Mirrors:
    """Those of one outermost branch or loop."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.all: list[_Mirror] = []

    def address_for(self, start: int, size: int, writes: bool) -> int:
        end = start + size
        near = [each for each in self.all if each.start < end and start < each.end]
        found = next((each for each in near if each.start <= start and end <= each.end), None)
        if any(writes or each.is_written for each in near if each is not found):
            raise RuntimeError(
                "a branch or loop of a CUDA graph cannot write host memory that partly overlaps another of its "
                "copies, unless that memory is pinned; make the array with pinned=True"
            )
        if found is None:
            self.all.append(found := _Mirror(start, end, *self.stream.device.allocate(size)))
        found.is_written |= writes
        return found.address + start - found.start

    def load(self) -> int:
        """Gives the number of copies, as `store` does."""
        for each in self.all:
            self._copy(each.address, each.start, each)
        return len(self.all)

    def store(self) -> int:
        written = [each for each in self.all if each.is_written]
        for each in written:
            self._copy(each.start, each.address, each)
        return len(written)

    def _copy(self, dest: int, src: int, mirror: _Mirror) -> None:
        self.stream.device.cu.cuMemcpyAsync(dest, src, mirror.end - mirror.start, self.stream.cuda_stream)
