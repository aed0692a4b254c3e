"""What one `parallel` loop does to each tile as a whole: does it replace all of it, and does it read what it found?

parallel i < 32: t[2 * i] = ...; t[2 * i + 1] = ...     replaces a tile of 64 elements
parallel i < 64: x = t[i]; t[i] = x + 1                  `x` is what the loop found
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from treadle._core.ir import AccessOperands, Node
from treadle._core.ir.blocks import tile_of
from treadle._core.passes.analysis.affine import Affine, affine


class Place(NamedTuple):
    """The bytes of a tile that each run reaches."""

    steps: tuple[int, ...]  # along each axis of the loop
    start: int
    size: int


class TileAccesses:
    """Of one `parallel` loop."""

    def __init__(self, loop: Node) -> None:
        self.loop = loop
        self.by_tile: dict[Node, list[Node]] = defaultdict(list)  # in program order
        self._unconditional = set(loop.regions[0].nodes)
        for node in loop.regions[0].walk():
            if tile := tile_of(node):
                self.by_tile[tile].append(node)

    def writes(self, tile: Node) -> list[Node]:
        return [node for node in self.by_tile.get(tile, ()) if node.op != "load"]

    def place(self, access: Node) -> Place | None:
        """If every run makes the access, at an address that follows from its index alone."""
        array, offset, indices, _ = AccessOperands.of(access)
        is_direct = array.data.node is not None and array.data.node.op == "shared" and offset.const is not None
        if not is_direct or access.attr.checked or access not in self._unconditional:
            return None
        address = Affine({}, offset.const)
        for index, stride in zip(indices, array.strides, strict=True):
            if stride.const is None:
                return None
            address = address.plus(stride.const, affine(index))
        steps = tuple(address.terms.pop(param, 0) for param in self.loop.regions[0].params)
        return None if address.terms else Place(steps, address.constant, access.attr.count * access.attr.type.size)

    def replaces(self, tile: Node) -> bool:
        """Whether its writes are stores that reach every byte, and each in only one run."""
        places = {self.place(node) if node.op == "store" else None for node in self.writes(tile)}
        known = sorted(place for place in places if place is not None)
        if not known or None in places or len({(place.steps, place.size) for place in known}) > 1:
            return False
        (steps, _, size), starts = known[0], [place.start for place in known]
        gap = starts[1] if len(starts) > 1 else 0
        if starts != [gap * n for n in range(len(starts))]:
            return False
        axes = [(gap, len(starts)), *zip(steps, (count.const or 0 for count in self.loop.args), strict=True)]
        for step, count in sorted(axes):
            if count != 1 and step != size:
                return False
            size *= count
        return bool(size == tile.attr)

    def early_loads(self, tile: Node) -> Iterator[Node]:
        """Those that surely give what the tile held before the loop."""
        accesses, writes = self.by_tile.get(tile, []), self.writes(tile)
        if not writes:
            yield from accesses
        elif len(writes) < len(accesses) and self.replaces(tile):
            unwritten = set(map(self.place, writes))
            for node in accesses:
                if node.op == "store":
                    unwritten.discard(self.place(node))
                elif self.place(node) in unwritten:
                    yield node
