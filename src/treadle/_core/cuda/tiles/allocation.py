"""Storage allocation by live ranges: tiles that are never needed at the same time may overlap in shared memory.

    t = shared(64); use(t)                    t = bytes 0 to 64; use(t)
    u, v = shared(32), shared(32)       ->    u, v = bytes 0 to 32, 32 to 64
    use(u, v)                                 use(u, v)

The largest come first, each at the lowest offset that is free throughout its live range.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from treadle._core.cuda.facts import WIDEST
from treadle._core.cuda.tiles.nodes import BlockTarget
from treadle._core.ir import Function, Node
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.passes.blocks.shared_memory import live_ranges
from treadle._core.passes.rewriter import clone

_MOST_PRIVATE_BYTES = 1024  # in all, of the smallest tiles. They keep a place of their own, since reuse costs barriers.
_SMALL_BYTES = 256


class Allotment(NamedTuple):
    """The attribute of `shared` from here on."""

    start: int
    end: int

    def overlaps(self, other: Allotment) -> bool:
        return self.start < other.end and other.start < self.end


def allocate_shared_memory(function: Function, target: BlockTarget) -> Function:
    function = clone(function)
    for tile, allotment in _allot(function, ()).items():
        if tile.location is not None:
            target.notes.append((tile.location, f"{tile.attr} bytes of shared memory at offset {allotment.start}"))
        tile.attr = allotment
    return function


def lay_out_shared_memory(function: Function) -> tuple[dict[Node, int], int]:
    """The offset of each `shared` node, and the bytes that a block needs. Those without a place yet take turns."""
    tiles = [node for node in reachable_nodes(function) if node.op == "shared"]
    allotments = {tile: tile.attr for tile in tiles if isinstance(tile.attr, Allotment)}
    offsets = {tile: allotment.start for tile, allotment in allotments.items()}
    size = max((allotment.end for allotment in allotments.values()), default=0)
    for tile in tiles:
        if tile not in offsets:
            offsets[tile], size = size, size + padded(tile.attr)
    return offsets, size


def shared_bytes(function: Function, without: Container[Node] = ()) -> int:
    """What a block would need, ahead of the allocation."""
    return max((allotment.end for allotment in _allot(function, without).values()), default=0)


def padded(size: int) -> int:
    return size + -size % WIDEST


def _allot(function: Function, without: Container[Node]) -> dict[Node, Allotment]:
    ranges = {tile: span for tile, span in live_ranges(function).items() if tile not in without}
    small = {tile for tile in ranges if tile.attr <= _SMALL_BYTES}
    private = small if sum(padded(tile.attr) for tile in small) <= _MOST_PRIVATE_BYTES else set()
    allotments: dict[Node, Allotment] = {}
    for tile in sorted(ranges, key=lambda tile: -tile.attr):
        start, size, own = 0, padded(tile.attr), ranges[tile]
        busy = (x for x in allotments if tile in private or (ranges[x].start <= own.end and own.start <= ranges[x].end))
        for taken in sorted(allotments[other] for other in busy):
            if taken.overlaps(Allotment(start, start + size)):
                start = taken.end
        allotments[tile] = Allotment(start, start + size)
    return allotments
