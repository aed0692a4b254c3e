"""Dead store elimination for tiles, by liveness. It takes a block that is one sequence, as `split_lanes` leaves it.

parallel i: t[i] = 0
parallel i: t[i] = a[i]               ->   parallel i: t[i] = a[i]
parallel i: b[i] = t[i]; t[i] = 0          parallel i: b[i] = t[i]
"""

from __future__ import annotations

from treadle._core.ir import Function, Node, Region
from treadle._core.ir.blocks import tile_of
from treadle._core.passes.blocks.contents import Place, TileAccesses
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import clone


def remove_dead_stores(function: Function) -> Function:
    """Each round may leave loads without a use, and so more stores dead."""
    function = clone(function)
    while dead := _Liveness(remove_dead_code(function)).dead:
        for region in (function.body, *(region for node in function.body.walk() for region in node.regions)):
            region.nodes = [node for node in region.nodes if node not in dead]
    return function


class _Liveness:
    """A tile is live where what it holds may yet be read."""

    def __init__(self, function: Function) -> None:
        self.escaped = escaped_roots(function)
        self.dead: set[Node] = set()
        self.effects: dict[Node, tuple[set[Node], set[Node]]] = {}
        self.accesses: dict[Node, TileAccesses] = {}
        self.exposed: dict[Region, set[Node]] = {}
        self.exposed_in(function.body)
        self.visit(function.body, set(), set())

    def exposed_in(self, region: Region) -> set[Node]:
        """The tiles that it may read before it has replaced them."""
        exposed, replaced = set[Node](), set[Node]()
        for node in region.nodes:
            reads, replaces = self.effects[node] = self.effect_of(node)
            exposed |= reads - replaced
            replaced |= replaces
        self.exposed[region] = exposed
        return exposed

    def effect_of(self, node: Node) -> tuple[set[Node], set[Node]]:
        """The tiles that it reads, and those of whose old contents it leaves nothing."""
        if node.op == "parallel":
            accesses = self.accesses[node] = TileAccesses(node)
            read = {tile for tile, each in accesses.by_tile.items() if any(x.op != "store" for x in each)}
            return read, set(filter(accesses.replaces, accesses.by_tile))
        if node.regions:
            return set().union(*map(self.exposed_in, node.regions)), set()
        tile = tile_of(node)
        return {tile} if tile and node.op != "store" else set(), {node} if node.op == "shared" else set()

    def visit(self, region: Region, live: set[Node], after_loop: set[Node]) -> None:
        """`live` at the region's end."""
        for node in reversed(region.nodes):
            reads, replaces = self.effects[node]
            if node.op == "parallel":
                self.parallel(self.accesses[node], live)
            elif node.op == "break_if":
                live = live | after_loop
            elif node.op == "store" and tile_of(node) not in live:
                self.drop(node)
            else:
                for inner in node.regions:
                    self.visit(inner, live | reads if node.op == "loop" else live, live)
            if reads or replaces:
                live = live - replaces | reads

    def drop(self, store: Node) -> None:
        tile = tile_of(store)
        if store.op == "store" and tile is not None and tile not in self.escaped and not store.attr.checked:
            self.dead.add(store)

    def parallel(self, accesses: TileAccesses, live: set[Node]) -> None:
        for tile, nodes in accesses.by_tile.items():
            if not (writes := accesses.writes(tile)):
                continue
            early = set(accesses.early_loads(tile))
            if tile not in live and all(node.op == "store" or node in early for node in nodes):
                for node in writes:
                    self.drop(node)
            elif len(writes) == 1 and _puts_back(writes[0], early, accesses):
                self.drop(writes[0])
            elif len(writes) > 1:
                overwritten: set[Place | None] = set()
                for node in reversed(nodes):
                    if node.op != "store":
                        overwritten.clear()
                    elif (place := accesses.place(node)) and place in overwritten:
                        self.drop(node)
                    else:
                        overwritten.add(place)


def _puts_back(store: Node, early: set[Node], accesses: TileAccesses) -> bool:
    values = store.args[-store.attr.count :]
    load = values[0].node
    return load in early and load.results == values and accesses.place(load) == accesses.place(store)
