"""Constant and copy propagation for whole tiles. It takes a block that is one sequence, or `width` lanes in lockstep.

    parallel i: t[i] = 0; u[i] = s[i]
    parallel i: t[i] = t[i] + u[i]      ->   parallel i: t[i] = 0 + s[i]

Backward passes are full of both: each gradient starts as zeros, and what is overwritten is copied first.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from treadle._core.ir import Function, Node, Region, Value
from treadle._core.ir.blocks import tile_of
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.invariance import defined_in
from treadle._core.passes.blocks.contents import TileAccesses
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.blocks.variance import Variance
from treadle._core.passes.rewriter import Rewriter

Contents = Value | Node
"""The scalar that fills a tile, or the tile of which it is a copy."""


def propagate_tiles(function: Function, width: int = 1) -> Function:
    """The fills and copies stay, for `remove_dead_stores`. Gives the same function if it finds nothing."""
    analysis = _Analysis(function, Variance(function, width))
    return _Propagator(function, analysis.sources).run() if analysis.sources else function


def _without(known: dict[Node, Contents], nodes: Iterable[Node]) -> dict[Node, Contents]:
    """What still holds after these nodes."""
    written = {tile_of(node) for node in nodes_within(nodes) if node.op != "load"}
    return {tile: contents for tile, contents in known.items() if tile not in written and contents not in written}


class _Analysis:
    def __init__(self, function: Function, variance: Variance) -> None:
        self.variance = variance
        self.escaped = escaped_roots(function)
        self.sources: dict[Node, Contents] = {}  # of loads
        self.visit(function.body, {})

    def visit(self, region: Region, known: dict[Node, Contents]) -> None:
        for node in region.nodes:
            if node.op == "parallel":
                known = self.parallel(node, known)
            elif node.regions:
                after = _without(known, [node])
                for inner in node.regions:
                    self.visit(inner, known if node.op == "if" else after)
                known = after
            elif (tile := tile_of(node)) and node.op != "load":
                known = _without(known, [node])
            elif tile in known:
                self.note(node, known[tile])

    def note(self, load: Node, contents: Contents) -> None:
        if isinstance(contents, Node) or (contents.type is load.attr.type and not load.attr.checked):
            self.sources[load] = contents

    def parallel(self, loop: Node, known: dict[Node, Contents]) -> dict[Node, Contents]:
        accesses = TileAccesses(loop)
        for tile in accesses.by_tile.keys() & known.keys():
            contents = known[tile]
            if not (isinstance(contents, Node) and accesses.writes(contents)):
                for load in accesses.early_loads(tile):
                    self.note(load, contents)
        known, inner = _without(known, [loop]), defined_in(loop.regions[0])
        for tile in accesses.by_tile:
            if tile not in self.escaped and (left := self.left_in(tile, accesses, inner)):
                known[tile] = left
        return known

    def left_in(self, tile: Node, accesses: TileAccesses, inner: set[Value]) -> Contents | None:
        writes = accesses.writes(tile)
        if not writes or not accesses.replaces(tile) or len(set(map(accesses.place, writes))) > 1:
            return None
        values = writes[-1].args[-writes[-1].attr.count :]
        if len(set(values)) == 1 and values[0] not in inner and not self.variance.varies(values[0]):
            return values[0]
        load = values[0].node
        if load is None or load.op != "load" or load.results != values:
            return None
        if accesses.place(load) != accesses.place(writes[-1]):
            return None
        source = self.sources.get(load) or tile_of(load)
        is_unchanged = isinstance(source, Node) and source not in self.escaped and not accesses.writes(source)
        return source if is_unchanged else None


class _Propagator(Rewriter):
    def __init__(self, function: Function, sources: dict[Node, Contents]) -> None:
        super().__init__(function)
        self.sources = sources

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        source = self.sources.get(node)
        if isinstance(source, Value):
            return self.get([source] * len(node.results))
        if source is not None:
            args[0] = self.rebased(node.args[0], source)
        return super().rewrite(node, args)

    def rebased(self, pointer: Value, tile: Node) -> Value:
        assert pointer.node is not None
        if pointer.node.op == "shared":
            return self.get(tile.results)[0]
        base, offset = pointer.node.args
        return self.b.ptr_add(self.rebased(base, tile), self.get([offset])[0])
