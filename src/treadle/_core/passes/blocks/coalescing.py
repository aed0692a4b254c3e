"""Copy coalescing, as in Chaitin's register allocator: tiles that are copied into each other become one tile.

    if c: u = f(x)            if c: t = f(x)
    else: u = t          ->
    t = u

The front end makes such copies wherever a tile variable passes through a branch or a loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle._core.ir import ACCESSES, AccessOperands, Function, Node, Region
from treadle._core.ir.blocks import tile_of
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.rewriter import clone

Tiles = frozenset[Node]


def coalesce_tiles(function: Function) -> Function:
    """Takes a kernel whose lanes have been split into `parallel` loops."""
    if not any(map(_copied, function.body.walk())):
        return function
    function = clone(function)
    escaped, interference = escaped_roots(function), _Interference(function.body).neighbours
    groups: dict[Node, set[Node]] = {}
    removed = set()
    for node in function.body.walk():
        if (tiles := _copied(node)) and escaped.isdisjoint(tiles):
            source, target = (groups.get(tile, {tile}) for tile in tiles)
            if source is target or all(interference[tile].isdisjoint(target) for tile in source):
                merged = source | target
                groups.update(dict.fromkeys(merged, merged))
                removed.add(node)
    in_order = [node for node in function.body.walk() if node in groups]
    hosts = {tile: next(other for other in in_order if other in groups[tile]) for tile in in_order}
    pointers = {tile.results[0]: host.results[0] for tile, host in hosts.items()}
    for region in (function.body, *(region for node in function.body.walk() for region in node.regions)):
        region.nodes = [node for node in region.nodes if node not in removed and node not in hosts]
        for node in region.nodes:
            node.args = [pointers.get(arg, arg) for arg in node.args]
    function.body.nodes[:0] = dict.fromkeys(hosts.values())
    return function


def _covered(loop: Node, access: Node) -> Node | None:
    """The tile of which the runs of a `parallel` loop reach each byte by this access, in row-major order."""
    array, offset, indices, _ = AccessOperands.of(access)
    tile, size = array.data.node, access.attr.count * access.attr.type.size
    if tile is None or tile.op != "shared" or access.attr.checked or offset.const != 0:
        return None
    if list(indices) != loop.regions[0].params:
        return None
    for count, stride in reversed(list(zip(loop.args, array.strides, strict=True))):
        if count.const is None or (stride.const != size and count.const != 1):
            return None
        size *= count.const
    return tile if size == tile.attr else None


def _copied(node: Node) -> tuple[Node, Node] | None:
    """The source and the target, if a node does nothing but copy a whole tile."""
    body = node.regions[0].nodes if node.op == "parallel" and not node.results else []
    if [inner.op for inner in body] != ["load", "store"] or list(AccessOperands.of(body[1]).values) != body[0].results:
        return None
    source, target = (_covered(node, access) for access in body)
    return (source, target) if source and target else None


class _Interference:
    """Two tiles interfere if one is written while the other is still needed, unless it becomes a copy of that."""

    def __init__(self, body: Region) -> None:
        self.neighbours: dict[Node, set[Node]] = defaultdict(set)
        self._at_heads: dict[Node, Tiles] = {}  # of loops, so far
        self._live_before(body.nodes, frozenset(), frozenset())

    def _live_before(self, nodes: Sequence[Node], live: Tiles, after_loop: Tiles) -> Tiles:
        for node in reversed(nodes):
            if node.op == "if":
                then, otherwise = (self._live_before(arm.nodes, live, after_loop) for arm in node.regions)
                live = then | otherwise
            elif node.op == "loop":
                live = self._live_at_head(node, live)
            elif node.op == "break_if":
                live |= after_loop
            elif node.op == "shared":
                live -= {node}
            elif node.op == "parallel" or node.op in ACCESSES:
                live = self._step(node, live)
        return live

    def _live_at_head(self, loop: Node, after: Tiles) -> Tiles:
        live = self._at_heads.get(loop, frozenset())
        while not (found := self._live_before(loop.regions[0].nodes, live, after)) <= live:
            live |= found
        self._at_heads[loop] = live
        return live

    def _step(self, node: Node, live: Tiles) -> Tiles:
        accesses = [(x, tile) for x in nodes_within([node]) if (tile := tile_of(x))]
        read = {tile for access, tile in accesses if access.op != "store"}
        written = {tile for access, tile in accesses if access.op != "load"}
        for tile in written:
            for other in (live | read | written).difference(_copied(node) or [tile]):
                self.neighbours[tile].add(other)
                self.neighbours[other].add(tile)
        stores = [inner for region in node.regions for inner in region.nodes if inner.op == "store"]
        return live.difference(_covered(node, store) for store in stores) | read
